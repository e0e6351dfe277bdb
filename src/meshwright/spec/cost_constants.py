"""The cost model's fitted constants: what each means, its prior, and where it may vary.

A constant's value is its prior times one factor per scope that applies, such as `all`,
`chip:hopper` or `framework:megatron`. Stored profiles name the constants, so keep their names.
"""

# ruff: noqa: RUF009 (`_constant` returns a dataclass field)

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from meshwright.spec.layers.interface import Num

Factors = Mapping[str, Mapping[str, float]]
"""By scope, then by constant."""


def _constant(
    prior: float, spread: float, *, chip: float = 0, framework: float = 0, user: float = 0
) -> Any:
    """Declare a constant with its prior, and how far a fit may move it in each scope.

    The spreads are standard deviations of the factors' logarithms; `user` is that of a profile.
    """
    spreads = {"all": spread, "chip": chip, "framework": framework, "user": user}
    return field(default=prior, metadata=spreads)


@dataclass(frozen=True)
class Constants:
    gemm: Num = _constant(1.0, 0.1, chip=0.1, user=0.08)
    """Share of the device's best matrix product that a job reaches at the same clock."""
    fp8_gemm: Num = _constant(0.93, 0.03, chip=0.04, framework=0.1, user=0.12)
    """Share of the doubled fp8 rate that is gained. Frameworks scale by tensor, row or block."""
    flop_j: Num = _constant(1.1e-12, 0.1)
    """Energy per 16-bit FLOP at full clock. With a device's power limit it sets the real clock."""
    fp8_energy: Num = _constant(0.35, 0.2)
    """The same for an fp8 FLOP, as a share. A multiplier grows faster than its operands' width."""
    fp8_block_gemm: Num = _constant(0.92, 0, user=0.1)
    """Rate of fp8 products with a scale per block, relative to one per tensor. It is assumed."""
    expert_gemm: Num = _constant(0.8, 0.2, user=0.2)
    """Rate of the experts' grouped products, relative to dense ones."""
    gemm_traffic: Num = _constant(0.4, 0.5, user=0.4)
    """Share of a product's reading and writing of activations that arithmetic does not hide."""
    gemm_tail: Num = _constant(0.5, 0.5, user=0.4)
    """Waves of tiles lost per product, because the last wave does not fill the device."""
    attention: Num = _constant(0.7, 0.15, chip=0.15, framework=0.3, user=0.3)
    """Rate of fused attention, relative to matrix products. Frameworks use different kernels."""
    portable_attention: Num = _constant(0.6, 0.15)
    """What FlashAttention-2 keeps of that rate on Hopper and later."""
    score_bytes: Num = _constant(11, 0.25, user=0.3)
    """Moved per attention score and pass, without fused attention."""
    memory: Num = _constant(0.75, 0.1, chip=0.15, user=0.1)
    """Share of memory bandwidth that kernels reach."""
    elementwise: Num = _constant(1.3, 0.3, framework=0.3, user=0.4)
    """Traffic of norms and activations over the least possible. Frameworks fuse more or less."""
    loss_bytes: Num = _constant(40, 0.3, framework=0.4, user=0.5)
    """Moved per logit by the loss and its gradient, which frameworks fuse more or less."""
    routing: Num = _constant(2.0, 0.4, framework=0.4, user=0.5)
    """Times that a token is copied on its way to an expert. Some frameworks fuse the copies."""
    optimizer_bytes: Num = _constant(48, 0.3, user=0.5)
    """Moved per parameter by clipping, the update and zeroing."""
    launch_s: Num = _constant(45e-6, 0.15, framework=0.6, user=0.5)
    """Host time per operator. Frameworks wrap, compile or capture operators differently."""
    kernel_s: Num = _constant(5e-6, 0.4, user=0.4)
    """Device time that even an empty kernel takes."""
    routing_wait_s: Num = _constant(2e-4, 0.6, user=0.6)
    """Idle time per pass through the experts, while the host learns their loads to launch them."""
    step_s: Num = _constant(0.005, 0.6, user=0.8)
    """Host time per optimizer step: loading data, logging, waiting for the gradient norm."""
    link: Num = _constant(0.75, 0.1, chip=0.15, user=0.3)
    """Share of the link inside a node that collectives reach."""
    network: Num = _constant(0.8, 0.15, user=0.5)
    """Share of the network between nodes that collectives reach."""
    link_latency_s: Num = _constant(20e-6, 0.4, user=0.5)
    """Latency of a collective inside a node."""
    network_latency_s: Num = _constant(10e-6, 0.4, user=0.6)
    """Latency added by each node that a collective passes through."""
    all_to_all: Num = _constant(0.7, 0.3, user=0.4)
    """Rate of the experts' all-to-all, relative to a ring collective."""
    tp_backward: Num = _constant(0.7, 0.25, user=0.3)
    """Share of tp's backward traffic that the weight gradient's product does not hide."""
    tp_exposed: Num = _constant(0.45, 0.3, framework=0.3, user=0.4)
    """Share of tp's traffic left in view by overlap, which each framework does its own way."""
    ep_exposed: Num = _constant(0.6, 0.25, user=0.3)
    """Share of an overlapped all-to-all left in view. Its kernels take cores from arithmetic."""
    contention: Num = _constant(0.2, 0.4, user=0.6)
    """Compute time lost per second of communication that runs beside it."""
    dp_window: Num = _constant(0.7, 0.4, user=0.6)
    """Share of one micro-batch's time behind which a step's gradient traffic can hide."""
    handover_s: Num = _constant(3e-4, 0.6, user=0.8)
    """Wait when a pipeline stage passes a micro-batch on."""
    jitter: Num = _constant(0.008, 0.5, user=0.7)
    """Time lost to the slowest rank, per doubling of the ranks in a pipeline stage."""

    decode_memory: Num = _constant(0.75, 0.15, chip=0.15, framework=0.05, user=0.2)
    """Share of memory bandwidth at which decoding reads weights."""
    decode_cache: Num = _constant(0.7, 0.25, chip=0.3, framework=0.15, user=0.3)
    """Share of memory bandwidth at which decoding reads the KV cache, with the engine's kernels."""
    decode_gemm: Num = _constant(0.8, 0.15, chip=0.6, user=0.5)
    """Rate of a serving engine's products, relative to training's."""
    decode_skew: Num = _constant(0.4, 0.7, user=0.5)
    """The variance of experts' shares of the tokens, over the square of their mean share."""
    decode_kernel_s: Num = _constant(3e-6, 0.4, chip=0.3, framework=0.3, user=0.4)
    """Device time per kernel of a decoding step. Engines fuse more or fewer."""
    decode_reduce_s: Num = _constant(8.5e-6, 0.5, chip=0.3, framework=0.3, user=0.5)
    """Latency of an all-reduce in a decoding step. Engines bring their own."""
    decode_step_s: Num = _constant(7e-4, 0.6, framework=0.6, user=0.5)
    """The scheduler's time per step, in Python or in C++."""
    decode_sequence_s: Num = _constant(2e-5, 0.6, chip=0.3, framework=0.8, user=0.6)
    """Sampling and bookkeeping, per sequence and step."""

    activations: Num = _constant(1.0, 0, framework=0.1, user=0.15)
    """Activations kept, over those counted. Frameworks keep different intermediates."""
    logits: Num = _constant(1.0, 0, framework=0.3, user=0.4)
    """Bytes of the loss, over those counted. Each framework implements it in its own way."""
    gathered_copies: Num = _constant(2.0, 0.5, framework=0.8, user=0.6)
    """Copies of a micro-batch's stream in tp's buffers, which frameworks free early or late."""
    workspace_bytes: Num = _constant(7e7, 0, user=1.0)
    """Allocated for the libraries' scratch space."""
    slack_bytes: Num = _constant(5e8, 0.5, user=0.7)
    """Reserved in the allocator's partly filled blocks."""
    fragmentation: Num = _constant(0.1, 0.4, framework=0.7, user=0.7)
    """Reserved but unused, per byte that comes and goes. It follows the order of allocations."""

    # Only a profile moves these.
    states: Num = _constant(1.0, 0, user=0.1)
    """Weights, gradients and optimizer, over those counted."""
    train_time: Num = _constant(1.0, 0, user=0.2)
    inference_time: Num = _constant(1.0, 0, user=0.2)
    generate_time: Num = _constant(1.0, 0, user=0.25)
    move_time: Num = _constant(1.0, 0, user=0.5)


PRIORS = vars(Constants())
SPREADS = {constant.name: constant.metadata for constant in fields(Constants)}
MEMORY_CONSTANTS = (
    "activations",
    "logits",
    "gathered_copies",
    "workspace_bytes",
    "slack_bytes",
    "fragmentation",
    "states",
)
# Nothing measured on accelerators says anything about a CPU with gloo.
CPU_PRIORS = PRIORS | {
    "gemm_tail": 0.01,
    "launch_s": 1.5e-5,
    "link_latency_s": 1.5e-3,
    "network_latency_s": 3e-4,
    "step_s": 0.002,
    "routing_wait_s": 1e-6,
    "contention": 1.0,
    "decode_reduce_s": 6e-4,
    "decode_step_s": 3e-4,
    "workspace_bytes": 5e6,
    "slack_bytes": 8e6,
    "fragmentation": 0.7,
}
