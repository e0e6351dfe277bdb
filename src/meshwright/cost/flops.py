"""The model's own FLOPs, without recomputation: the count behind both estimates and MFU."""

from meshwright.spec.model import Model


def attended_keys(model: Model, seq_len: float) -> float:
    """Return how many keys a query attends to, averaged over a sequence and over the layers."""
    if model.architecture.encoder:
        return seq_len
    window = min(model.window or seq_len, seq_len)
    windowed = window * (1 - window / (2 * seq_len))
    share = model.window_layers / model.layers
    return share * windowed + (1 - share) * seq_len / 2


def tower_flops(model: Model) -> float:
    """Return the forward FLOPs that the vision tower spends on one sequence's images."""
    tower = model.vision
    if tower is None:
        return 0.0
    per_patch = 2 * tower.layer_matrices + 4 * tower.patches * tower.hidden
    return float(tower.patches * tower.layers * per_patch)


def forward_flops(model: Model, seq_len: int, *, causal: bool = False) -> float:
    """Return the FLOPs of one sequence's forward pass.

    MFU by convention counts the whole attention matrix; `causal` counts only what is unmasked.
    """
    moe = model.experts * model.hidden
    moe += model.mlp_matrices((model.top_k + model.shared_experts) * model.expert_ffn)
    matrices = model.layers * model.attention_matrices + model.moe_layers * moe
    matrices += (model.layers - model.moe_layers) * model.mlp_matrices(model.ffn)
    ends = model.hidden * model.vocab * seq_len
    if model.architecture.encoder:
        ends = model.hidden * (model.vocab + (seq_len - 1) * model.channels * model.patch_size**2)
    if causal:
        keys = attended_keys(model, seq_len)
    else:
        outside = max(0, seq_len - model.window) if model.window else 0
        keys = seq_len - outside * model.window_layers / model.layers
    attention = model.layers * model.heads * (model.qk_dim + model.v_dim) * keys
    return 2.0 * (seq_len * (matrices + attention) + ends) + tower_flops(model)


def train_flops(model: Model, seq_len: int, *, causal: bool = False) -> float:
    """Return the FLOPs of one sequence's forward and backward pass."""
    return 3 * forward_flops(model, seq_len, causal=causal)
