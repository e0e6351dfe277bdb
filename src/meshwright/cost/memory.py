"""The memory of a call's fullest rank, at its peak."""

from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from meshwright.base.units import GIB
from meshwright.cost.activations import Activations, activations, tower_bytes
from meshwright.cost.builtin_memory import (
    StepMoments,
    is_sharded,
    runs_builtin,
    with_padded_experts,
)
from meshwright.cost.call_setup import FP32_BYTES, CallSetup, Hardware
from meshwright.cost.columns import (
    Num,
    Parts,
    larger,
    largest,
    pick,
    pick_parts,
    some,
    summed,
    total,
)
from meshwright.cost.stages import Stage
from meshwright.cost.states import ModelStates, model_states, staged_bytes
from meshwright.cost.weights import RankWeights, rank_weights, sharded

CONTEXT_BYTES = 1.5 * GIB
"""The driver's context and the collectives' own buffers, which the allocator never sees."""
PROCESS_BYTES = 0.5 * GIB
"""What Python and its libraries take on a CPU, in place of `CONTEXT_BYTES`."""
MARGIN = 0.02
"""The share of a device's memory that is kept free in case an estimate is too low."""
EXPANDABLE_FRAGMENTATION = 0.45
"""What expandable segments leave: torchtitan's fitted fragmentation, with them, over Megatron's."""
SCORING_LOGIT_SHARE = 5 / 6
"""The bytes per logit in inference, as a share of those in training."""


@dataclass(frozen=True)
class PeakMemory:
    parts: Parts
    """A breakdown of the reserved bytes."""
    static: Num
    """Held between calls."""
    host: Parts = field(default_factory=dict)
    """What one rank keeps in host memory."""

    @property
    def reserved(self) -> Num:
        return total(self.parts)

    @property
    def allocated(self) -> Num:
        return self.reserved - self.parts["fragmentation"]


def usable(hardware: Hardware) -> Num:
    """Return the bytes that the allocator can reserve on one device."""
    overhead = pick(hardware.cpu, PROCESS_BYTES, CONTEXT_BYTES)
    return np.maximum(hardware.memory_bytes * (1 - MARGIN) - overhead, 0)


def training_memory(setup: CallSetup) -> PeakMemory:
    """Return the peak memory of a training or inference call."""
    builtin = runs_builtin(setup)
    if not some(builtin):
        peak, host = _general_memory(setup)
    elif np.all(builtin):
        peak, host = _builtin_memory(setup)
    else:
        both = zip(_builtin_memory(setup), _general_memory(setup), strict=True)
        peak, host = (pick_parts(builtin, *each) for each in both)
    # FSDP frees its gradients after a step; the others keep theirs in one buffer.
    trained = peak["weights"] + peak["optimizer"] + pick(setup.fsdp, 0.0, peak["gradients"])
    static = pick(setup.work.trains, trained, resident(setup, peak))
    return PeakMemory(peak, static, host | idle_on_host(setup, peak, host))


def _idles_on_host(setup: CallSetup) -> Num:
    return setup.work.offload * (1 - setup.work.trains) * (setup.hardware.cpu == 0)


def idle_on_host(setup: CallSetup, parts: Parts, host: Parts) -> Parts:
    """Return the host's weights, with those of a frozen model that waits there between calls."""
    waits = _idles_on_host(setup)
    return {"weights": host.get("weights", 0.0) + waits * parts["weights"]} if some(waits) else {}


def resident(setup: CallSetup, parts: Parts) -> Num:
    """Return what a call that does not train holds while it is idle."""
    return parts["weights"] * ((1 - setup.work.offload) * (1 - setup.work.borrowed))


def with_overheads(setup: CallSetup, parts: Parts, transient_bytes: Num) -> Parts:
    """Add the libraries' scratch space, and the fragmentation that freed tensors leave behind."""
    k = setup.constants
    share = k.fragmentation * pick(setup.traits.expandable_segments, EXPANDABLE_FRAGMENTATION, 1.0)
    gaps = k.slack_bytes + share * transient_bytes
    return parts | {"buffers": parts["buffers"] + k.workspace_bytes, "fragmentation": gaps}


def _builtin_memory(setup: CallSetup) -> tuple[Parts, Parts]:
    """Return a built-in engine's bytes on the device at their peak, and those on the host."""
    held = with_padded_experts(setup, rank_weights(setup, setup.stages[0]))
    placed = model_states(setup, held)
    peak = StepMoments(setup, held, placed.device["gradients"]).peak()
    device, host = placed.device | peak, placed.host
    # FSDP fetches an offloaded frozen model block by block, so its shards never leave the host.
    if some(streamed := _idles_on_host(setup) * is_sharded(setup)):
        host = host | {"weights": host.get("weights", 0.0) + streamed * device["weights"]}
        device["weights"] = (1 - streamed) * device["weights"]
    return with_overheads(setup, device, total(peak) - peak["gradients"]), host


def _general_memory(setup: CallSetup) -> tuple[Parts, Parts]:
    """Return the bytes of the fullest stage on the device, and of the fullest on the host."""
    kept = activations(setup)
    stages = [_stage_memory(setup, stage, kept) for stage in setup.stages]
    device, host = (reduce(larger, each) for each in zip(*stages, strict=True))
    return device, host


def _in_flight(setup: CallSetup, stage: Stage) -> Num:
    """Return how many micro-batches' activations a stage holds under 1F1B."""
    x = setup.layout
    ahead = x.pp - stage.position
    chunks = np.clip(stage.depth, 1, x.vpp)
    # To pair its passes for the all-to-all's overlap, a stage runs one more chunk ahead.
    interleaved = (2 * ahead - 1 + setup.overlaps_ep + (chunks - 1) * x.pp) / chunks
    return np.minimum(pick(chunks > 1, interleaved, ahead), setup.micro_batches)


def _stage_memory(setup: CallSetup, stage: Stage, kept: Activations) -> tuple[Parts, Parts]:
    """Return a stage's bytes on the device at their fullest moment, and those on the host.

    The moments are the loss, a layer's backward pass, the end of that pass, and the update.
    """
    model, x, k, work = setup.model, setup.layout, setup.constants, setup.work
    held = rank_weights(setup, stage)
    placed = model_states(setup, held)
    states, host, tokens = placed.device, placed.host, setup.most_tokens
    blocks = zip(stage.repeats, kept.blocks, strict=True)
    stored = tokens * summed([repeats * size for repeats, size in blocks])
    if model.tower:
        stored = stored + setup.micro_batch * stage.first * tower_bytes(setup, model.tower)
    stored = stored * _in_flight(setup, stage) * k.activations
    if some(setup.activations_on_host):
        host = host | {"activations": stored * setup.activations_on_host}
        # One block's are on their way out, or on their way back.
        moving = np.minimum(stored, tokens * largest(kept.blocks) * k.activations)
        stored = pick(setup.activations_on_host, moving, stored)
    working = tokens * kept.working * k.activations
    logits = stage.last * _loss_bytes(setup)
    gathered = model.hidden * work.itemsize * k.gathered_copies
    buffers = states["buffers"] + (x.tp > 1) * tokens * gathered
    if some(setup.graphed):
        # The graphs have a pool of their own, which keeps a block's room and each one's input.
        inputs = stage.depth * setup.stream_width * work.itemsize
        buffers = buffers + setup.graphed * tokens * (kept.working + inputs)
    trains_all = work.trains * (work.lora_rank == 0)
    fsdp, gradients = setup.fsdp * trains_all, states["gradients"]
    # FSDP allocates a step's first gradients only as its activations are freed.
    early = gradients * (1 - fsdp * (setup.micro_batches == 1))
    at_loss = {"gradients": early, "activations": stored, "logits": logits, "buffers": buffers}
    # An embedding's gradient is allocated whole. FSDP also holds one block's gathered weights, and
    # the gradients of the block before while it reduces them.
    unit = (
        work.itemsize * trains_all * held.embedding
        + setup.gathers_by_layer * work.itemsize * held.block
    )
    unit = unit + fsdp * held.block * setup.traits.reduce_bytes
    # If the gradients outgrow the activations, the peak comes at the end of the backward pass.
    late = gradients - early > stored
    in_layer = {
        "gradients": pick(late, gradients, early),
        "activations": pick(late, 0.0, stored) + working,
        "buffers": buffers + unit + np.maximum(fsdp * work.itemsize * held.block - working, 0),
    }
    peak = larger(at_loss, in_layer)
    if some(fsdp):
        # The two ends are reduced last, from a copy in the type that is sent.
        own = sharded(setup, held.ends, 0.0, x.zero > 1)
        ends = fsdp * held.ends * (work.itemsize + setup.traits.reduce_bytes)
        peak = larger(
            peak, {"gradients": np.maximum(gradients - fsdp * FP32_BYTES * own, 0), "buffers": ends}
        )
    if some(placed.step_bytes):
        peak = larger(peak, _update(setup, placed, held))
    transient = stored + np.maximum(logits, working) + buffers
    return with_overheads(setup, states | peak, transient), host


def _update(setup: CallSetup, placed: ModelStates, held: RankWeights) -> Parts:
    """Return what the optimizer's step holds besides the weights and its own state."""
    # Only ZeRO 3 keeps a bucket for gradients after the backward pass.
    return {
        "gradients": placed.device["gradients"],
        "optimizer_step": placed.step_bytes,
        "buffers": (setup.layout.zero == 3) * staged_bytes(setup, held),
    }


def _loss_bytes(setup: CallSetup) -> Num:
    """Return what the logits and the loss take at their peak."""
    model, work, tokens = setup.model, setup.work, setup.most_tokens * setup.scored_share
    outputs = model.head.outputs_per_token / setup.layout.tp
    own = setup.traits.logprob_bytes * (work.response_len > 0)
    per_logit = pick(own, own, setup.traits.logit_bytes) * pick(
        work.trains, 1.0, SCORING_LOGIT_SHARE
    )
    whole = tokens * outputs * per_logit * (setup.constants.logits * (1 + work.mtp_layers))
    # An eager last norm keeps its input in fp32 and, for the weights' gradients, two outputs.
    outputs_kept = 2 * (work.lora_rank == 0)
    per_element = setup.traits.eager * work.trains * (FP32_BYTES + outputs_kept * work.itemsize)
    normed = tokens * setup.stream_width * per_element
    if not some(setup.fuses_loss):
        return whole + normed
    # The gradients of the head and of its input add up over the chunks, beside one chunk's own.
    head = (work.lora_rank == 0) * outputs * model.hidden * setup.traits.head_gradient_bytes
    gradients = work.trains * (head + tokens * model.hidden * FP32_BYTES)
    return pick(setup.fuses_loss, whole / setup.loss_chunks(tokens) + gradients, whole) + normed
