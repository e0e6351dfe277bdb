"""The memory of a call's fullest rank, at its peak."""

from dataclasses import dataclass

import numpy as np

from meshwright.base.units import GIB
from meshwright.cost.case import FULL, SELECTIVE, Case, Hardware
from meshwright.cost.columns import Num, Parts, larger, pick, some, total
from meshwright.cost.stages import Held, Stage, held_by, telling_stages
from meshwright.cost.training import sharded

CONTEXT_BYTES = 1.5 * GIB
"""The driver's context and the collectives' own buffers, which the allocator never sees."""
MARGIN = 0.02
"""Of a device's memory, kept free against the error of an estimate."""
TOWER_ELEMENTS = 16
"""Kept by a layer of a vision tower, per element of its input."""


@dataclass(frozen=True)
class Memory:
    parts: Parts
    """They sum to what is reserved."""
    static: Num

    @property
    def reserved(self) -> Num:
        return total(self.parts)

    @property
    def allocated(self) -> Num:
        return self.reserved - self.parts["fragmentation"]


def usable(hardware: Hardware) -> Num:
    context = pick(hardware.cpu, GIB / 2, CONTEXT_BYTES)
    return np.maximum(hardware.memory_bytes * (1 - MARGIN) - context, 0)


def training_memory(case: Case) -> Memory:
    """Return the memory of a call that trains or only scores."""
    kept = _kept_per_token(case)
    peak: Parts = {}
    for stage in telling_stages(case):
        parts = _stage_memory(case, stage, kept)
        peak = larger(peak, parts) if peak else parts
    work = case.work
    # FSDP frees its gradients after a step; the others keep theirs in one buffer.
    trained = peak["optimizer"] + pick(_fsdp(case), 0.0, peak["gradients"])
    return Memory(peak, pick(work.trains, peak["weights"] + trained, resident(case, peak)))


def resident(case: Case, parts: Parts) -> Num:
    """Return what a call that does not train holds while it is idle."""
    return parts["weights"] * (1 - np.maximum(case.work.offload, case.work.borrowed))


def with_overheads(case: Case, parts: Parts, passing: Num) -> Parts:
    """Add the libraries' scratch space, and the gaps that `passing` bytes leave behind."""
    k = case.constants
    buffers = parts.get("buffers", 0.0) + k.workspace_bytes
    return parts | {"buffers": buffers, "fragmentation": k.fragmentation * passing}


def _fsdp(case: Case) -> Num:
    return (case.degrees.zero == 3) | (case.traits.fsdp > 0)


@dataclass(frozen=True)
class _Kept:
    """Bytes per token of a micro-batch."""

    dense: Num
    """By one layer for its backward pass."""
    moe: Num
    working: Num
    """By the layer that is being computed, besides."""


def _kept_per_token(case: Case) -> _Kept:
    s, x, traits, size = case.shape, case.degrees, case.traits, case.work.size
    stream = s.hidden / case.stream_split
    # What enters a matrix product is kept in the product's precision.
    entering = pick(case.hardware.fp8 * traits.fp8_storage, 0.5, 1.0)
    # An eager RMSNorm keeps its input in fp32, and its output before scaling.
    norm = stream * pick(traits.eager * (s.mlp_inputs - 1), 1 + 4 / size, 1.0)
    norm = norm + entering * pick(traits.regathers, stream, s.hidden)
    attention = 2 * norm + case.head_width + case.kv_width + 2 * s.latent
    per_width = s.mlp_inputs + entering + traits.saves_activation * (s.mlp_inputs - 1)
    scores = (1 - traits.flash_attention) * 2.5 * s.heads * case.work.seq_len / x.tp
    dense_mlp = per_width * s.ffn / x.tp
    copies = s.top_k * (s.hidden * case.etp * (entering + traits.eager) + per_width * s.expert_ffn)
    moe_mlp = (copies + per_width * s.shared_ffn + 4 * s.experts + s.hidden) / x.tp
    widest = pick(
        s.experts > 0, np.maximum(moe_mlp, dense_mlp * (s.layers > s.moe_layers)), dense_mlp
    )

    latent = (s.latent > 0) * (case.kv_width + s.heads * s.qk_dim / x.tp)

    def kept(mlp: Num) -> Num:
        products = 2 * stream + case.head_width + case.kv_width / 2 + mlp / per_width
        light = traits.selective_light * (entering * (2 * stream + mlp / per_width) + latent)
        selective = pick(traits.selective_products, products, attention + mlp - light)
        stored = pick(x.recompute == SELECTIVE, selective, attention + scores + mlp)
        dropped = (x.recompute == FULL) * traits.recomputed * (stored - stream)
        return (stored - dropped) * (size * case.work.trains)

    rebuilt = pick(x.recompute == FULL, attention + widest, widest * traits.selective_products)
    rebuilt = (x.recompute > 0) * (rebuilt + scores)
    gradients = np.maximum(widest / 2, scores) + 2 * s.hidden
    working = pick(case.work.trains, rebuilt + gradients, np.maximum(widest, scores) + 4 * s.hidden)
    return _Kept(kept(dense_mlp), kept(moe_mlp) if some(s.experts) else 0.0, working * size)


def _in_flight(case: Case, stage: Stage) -> Num:
    """Return how many micro-batches' activations a stage holds under 1F1B."""
    x = case.degrees
    ahead = x.pp - stage.position
    chunks = np.clip(stage.layers, 1, x.vpp)
    interleaved = (2 * ahead - 1 + (chunks - 1) * x.pp) / chunks
    return np.minimum(pick(chunks > 1, interleaved, ahead), case.micro_batches)


def _stage_memory(case: Case, stage: Stage, kept: _Kept) -> Parts:
    s, x, k, work = case.shape, case.degrees, case.constants, case.work
    held = held_by(case, stage)
    tokens = case.micro_batch * work.seq_len / x.cp
    stored = tokens * ((stage.layers - stage.moe_layers) * kept.dense + stage.moe_layers * kept.moe)
    if some(s.tower_layers):
        per_input = pick(x.recompute == FULL, 1.0, TOWER_ELEMENTS) * s.tower_layers * work.trains
        images = case.micro_batch * s.tower_inputs * work.size * stage.first
        stored = stored + images * (per_input + TOWER_ELEMENTS)
    stored = stored * _in_flight(case, stage) * k.activations
    working = tokens * kept.working * k.activations
    per_logit = pick(work.trains, case.traits.logit_bytes, 0.75 * case.traits.logit_bytes)
    logits = tokens * s.outputs / x.tp * stage.last * (per_logit * k.logits)
    states = model_states(case, held)
    gathered = (x.tp > 1) * tokens * (s.hidden * work.size * k.gathered_copies)
    states["buffers"] = states["buffers"] + gathered
    # The logits are gone by the time that the layers' backward pass begins.
    at_loss = logits > working
    passing = {"activations": stored + pick(at_loss, 0.0, working), "logits": at_loss * logits}
    peak = states | passing
    if some(_fsdp(case) * work.trains):
        peak = _with_late_gradients(case, held, peak, working)
    return with_overheads(case, peak, stored + np.maximum(logits, working) + states["buffers"])


def _with_late_gradients(case: Case, held: Held, peak: Parts, working: Num) -> Parts:
    """FSDP allocates gradients as activations are freed, so either end of a pass is the peak."""
    fsdp = _fsdp(case) * case.work.trains
    early = peak | {"gradients": peak["gradients"] * (1 - fsdp * (case.micro_batches == 1))}
    # The last reduction holds a whole unit's gradients twice, the second time as they are sent.
    unit = np.maximum(held.ends, held.layer) * (case.work.lora_rank == 0)
    reducing = fsdp * unit * case.traits.reduce_bytes
    late = peak | {"activations": working, "logits": 0.0, "buffers": peak["buffers"] + reducing}
    return larger(early, late)


def model_states(case: Case, held: Held) -> Parts:
    x, work, traits = case.degrees, case.work, case.traits
    size, trains, lora = work.size, work.trains, work.lora_rank > 0
    fsdp, everything = _fsdp(case), held.dense + held.routed
    weights = sharded(
        case, held.dense, held.routed, (x.zero == 3) | (fsdp & (x.zero > 0) & (trains > 0))
    )
    trained = held.trained_dense + held.trained_routed
    shard = sharded(case, held.trained_dense, held.trained_routed, x.zero > 0)
    # FSDP's weights are the fp32 masters; the others count theirs as the optimizer's.
    masters = fsdp & (trains * (1 - lora) * (1 - work.offload) > 0)
    weight_bytes = pick(case.hardware.fp8 * (1 - traits.fp8_storage) * trains, size + 1, size)
    gradient_bytes = np.maximum(traits.gradient_bytes + traits.bucket_bytes * (x.dp > 1), size)
    gradients = pick(x.zero > 1, shard, trained) * pick(fsdp, 4.0, gradient_bytes)
    optimizer = shard * pick(masters | (size == 4), 8.0, 12.0) * (1 - work.offload)
    # ZeRO 3 gathers the two ends, the layer at work and the next; a pipeline keeps them all.
    window = np.minimum(held.ends + 2 * held.layer, everything)
    gathered = pick(x.zero == 3, pick(x.pp > 1, everything, window), masters * everything)
    gathered = gathered * size * ((x.zero > 0) | (size < 4))
    unreduced = (x.zero > 1) * trains * pick(x.pp > 1, trained * 4, 0.0)
    scale = case.constants.states
    return {
        "weights": scale * weights * pick(masters, 4.0, weight_bytes),
        "gradients": scale * trains * gradients,
        "optimizer": scale * trains * optimizer,
        "buffers": gathered + unreduced,
    }
