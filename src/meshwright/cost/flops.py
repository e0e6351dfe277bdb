"""The model's own FLOPs, without recomputation: the count behind both estimates and MFU."""

from typing import Any

from meshwright.spec.model import Model


def attended_keys(seq_len: Any, window: Any, window_share: Any, encoder: Any) -> Any:
    """Return the keys that a query attends to, averaged over a sequence and over the layers.

    The arguments are numbers or arrays, and `window` is at most `seq_len`.
    """
    windowed = window * (1 - window / (2 * seq_len))
    return window_share * windowed + (1 - window_share) * seq_len * (1 + encoder) / 2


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
    window, share = min(model.window, seq_len), model.window_layers / model.layers
    keys = seq_len - share * (seq_len - window)
    if causal:
        keys = attended_keys(seq_len, window, share, model.architecture.encoder)
    attention = model.layers * model.heads * (model.qk_dim + model.v_dim) * keys
    return 2.0 * (seq_len * (matrices + attention) + ends) + tower_flops(model)


def train_flops(model: Model, seq_len: int, *, causal: bool = False) -> float:
    """Return the FLOPs of one sequence's forward and backward pass."""
    return 3 * forward_flops(model, seq_len, causal=causal)
