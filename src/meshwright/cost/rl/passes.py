"""The time of a trainer's passes over an RL batch, given that of the same tokens in pretraining.

Pretraining has sequences of one length, a balanced router and a loop that never waits for the
device. An RL step has none of these.
"""

import numpy as np

from meshwright.cost.columns import Floats, Num, largest_score
from meshwright.cost.layouts import Layouts
from meshwright.cost.results import Estimates, Term
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.layers.interface import WHOLE
from meshwright.spec.layers.mlp import Mlp
from meshwright.spec.model import Model

LAYER_HOST_S = 5e-4
"""Host time per layer and forward pass that does not overlap the device's work, since the loop
reads lengths and metrics back from the device in every micro-batch."""
EXPERT_LOOP_S = 5e-4
"""Host time to train one expert on one micro-batch, where transformers loops over them."""
UPDATE_S = 0.1
"""Host time per optimizer step: splitting the minibatch, reducing metrics, the gradient's norm."""
ENTROPY_BYTES = 20
"""Moved per logit by the temperature, the softmax and the entropy of a scoring pass."""
BUDGETED_VARIATION = 0.25
"""What packing to a token budget leaves of the variation between micro-batches."""
PIPELINE_STALL = 0.04
"""Time lost per doubling of a pipeline's stages, which exchange each micro-batch's shape before its
activations, and so cannot overlap their sends."""

_CONSTANTS = {
    "matmul": "rl_arithmetic",
    "attention": "rl_arithmetic",
    "elementwise": "rl_elementwise",
    "launch": "rl_launch",
    "expert_parallel": "rl_all_to_all",
    **dict.fromkeys(("tensor_parallel", "context_parallel", "data_parallel"), "rl_communication"),
}
_ONCE_A_STEP = ("optimizer", "offload", "data_parallel", "bubble")


def pass_terms(
    call: Call, cluster: Cluster, x: Layouts, plain: Estimates, phase: str, backend: str
) -> list[Term]:
    """Return the terms of a call's passes. `plain` is its estimate as a pretraining call."""
    parts = dict(plain.time_parts)
    variation = length_variation(call)
    if "attention" in parts:
        # Attention goes with the mean square of the lengths, not with the square of their mean.
        parts["attention"] = parts["attention"] * (1 + variation**2)
    if call.kind == "train" and backend == "fsdp":
        parts["matmul"] = parts["matmul"] * (1 - (x.recompute == 2) * _unrepeated_share(call.model))
    found: list[tuple[str, str, Num]] = [
        (part, _CONSTANTS.get(part, "rl_arithmetic"), seconds) for part, seconds in parts.items()
    ]
    busy_s = sum(seconds for part, seconds in parts.items() if part not in _ONCE_A_STEP)
    # Launching kernels takes every rank as long, whatever its tokens.
    uneven_s = (busy_s - parts.get("launch", 0.0)) * variation
    for constant, share in _waiting(call, x).items():
        found.append(("imbalance", constant, uneven_s * share))
    found.append(("pipeline_sends", "rl_pipeline", busy_s * PIPELINE_STALL * np.log2(x.pp)))
    if call.model.experts:
        found.append(("imbalance", "rl_experts", parts["matmul"] * _routed_share(call.model) / 2))
    passes = 1 + (call.kind == "train") * (2 + (x.recompute == 2))
    layer_passes = micro_batches(call, x) * passes * call.model.layers / x.pp
    found.append(("launch", "rl_layer_host", layer_passes * LAYER_HOST_S))
    if call.kind == "train" and backend == "fsdp" and call.model.experts:
        looped_s = (
            micro_batches(call, x) * call.model.moe_layers * call.model.experts * EXPERT_LOOP_S
        )
        found.append(("launch", "rl_expert_loop", looped_s / x.ep))
    if call.kind == "train":
        found.append(("optimizer", "rl_update", call.minibatches * UPDATE_S))
    elif phase == "logprob_s":
        logits = call.global_batch * call.mean_tokens * call.model.vocab / x.gpus * x.pp
        rate = 1e9 * cluster.device.memory_gb_per_s
        found.append(("elementwise", "rl_entropy", logits * ENTROPY_BYTES / rate))
    return [Term(phase, part, constant, backend, seconds) for part, constant, seconds in found]


def length_variation(call: Call) -> float:
    """Return the standard deviation of a sequence's length, over its mean."""
    deviation = np.hypot(call.prompt_lengths.deviation, call.response_lengths.deviation)
    return float(deviation / call.mean_tokens)


def _rank_sequences(call: Call, x: Layouts) -> Floats:
    """Return the sequences of one data-parallel rank in one optimizer step."""
    return np.ceil(call.global_batch / call.minibatches / x.dp)


def _micro_batch_sequences(call: Call, x: Layouts) -> Floats:
    budget = x.micro_batch if call.micro_batch_in_tokens else call.token_budget
    budgeted = np.maximum(budget * x.cp / call.mean_tokens, 1)
    return np.minimum(budgeted if call.token_budget else x.micro_batch, _rank_sequences(call, x))


def micro_batches(call: Call, x: Layouts) -> Floats:
    """Return the micro-batches that a rank runs in the whole call."""
    return call.minibatches * np.ceil(_rank_sequences(call, x) / _micro_batch_sequences(call, x))


def _waiting(call: Call, x: Layouts) -> dict[str, Num]:
    """Return the shares of time spent waiting for other ranks, if lengths vary by their mean.

    All ranks meet at each optimizer step. Those that gather weights or exchange tokens meet in
    every micro-batch, and so do the stages of a pipeline.
    """
    in_lockstep = np.where(x.zero == 3, x.dp, np.maximum(x.ep / (x.tp * x.cp), 1)) * x.pp
    each_pass = largest_score(1.0 * in_lockstep) / np.sqrt(_micro_batch_sequences(call, x))
    return {
        "rl_step_imbalance": largest_score(1.0 * x.dp) / np.sqrt(_rank_sequences(call, x)),
        "rl_pass_imbalance": each_pass * (BUDGETED_VARIATION if call.token_budget else 1),
    }


def _unrepeated_share(model: Model) -> float:
    """Return the share of the products that PyTorch spares a fully recomputed model.

    Its checkpoint stops once it has every saved tensor again, before a dense MLP's last product.
    """
    layers = [(block.repeats, layer) for block in model.blocks for layer in block.layers]
    last = sum(n * layer.hidden * layer.width for n, layer in layers if isinstance(layer, Mlp))
    weights = sum(repeats * layer.active_weights for repeats, layer in layers)
    return float(last / (4 * weights + 3 * model.hidden * model.vocab))


def _routed_share(model: Model) -> float:
    """Return the share of a token's products that the routed experts compute."""
    layers = [(block.repeats, layer) for block in model.blocks for layer in block.layers]
    routed = sum(
        repeats * routing.weights * routing.top_k / routing.experts
        for repeats, layer in layers
        if (routing := layer.shard(WHOLE).routing)
    )
    return float(routed / sum(repeats * layer.active_weights for repeats, layer in layers))
