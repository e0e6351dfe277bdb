"""A rank's weights, gradients and optimizer state: their sizes, and which are in host memory."""

from dataclasses import dataclass

import numpy as np

from meshwright.cost.call_setup import FP32_BYTES, CallSetup
from meshwright.cost.columns import Num, Parts, pick, some, summed
from meshwright.cost.weights import RankWeights, sharded

ADAM_8BIT_BYTES = 2 * (1 + FP32_BYTES / 256)
"""Two moments of one byte, each with an fp32 scale for every 256 parameters."""

SUB_GROUP_PARAMETERS = 1e9
"""DeepSpeed's default `sub_group_size`."""


@dataclass(frozen=True)
class ModelStates:
    """Bytes on one rank."""

    device: Parts
    """Weights, gradients, optimizer state and the buffers that they need."""
    host: Parts
    """What of them is offloaded. Empty if nothing is."""
    step_bytes: Num
    """What the optimizer's step needs on the device besides."""


def model_states(setup: CallSetup, held: RankWeights) -> ModelStates:
    x, work, traits = setup.layout, setup.work, setup.traits
    size, trains, fsdp = work.itemsize, work.trains, setup.fsdp
    stored = held.stored_dense, held.stored_routed
    everything, trained = summed(stored), held.trained_dense + held.trained_routed
    # FSDP's weights are the fp32 masters; the others count theirs as the optimizer's.
    with_optimizer = setup.optimizer_on_host * (1 - traits.fsdp)
    as_loaded = _trains_as_loaded(setup)
    masters = fsdp & (trains * (work.lora_rank == 0) * (1 - with_optimizer) * (1 - as_loaded) > 0)
    wide_bytes = pick(as_loaded, size, FP32_BYTES)
    weights = sharded(setup, *stored, (x.zero == 3) | (masters & (x.zero == 2)))
    fp8_bytes = traits.fp8_copy_bytes - (1 - setup.fp8_transposes)
    weight_bytes = size + setup.hardware.fp8 * fp8_bytes * trains
    shard = sharded(setup, held.trained_dense, held.trained_routed, x.zero > 0)
    gradient_bytes = np.maximum(traits.gradient_bytes + traits.bucket_bytes * (x.dp > 1), size)
    gradients = pick(x.zero > 1, shard, trained) * pick(fsdp, wide_bytes, gradient_bytes)
    if some(traits.deepspeed_zero):
        # ZeRO 2 holds a micro-batch's shard of the gradients beside the sum of the earlier ones.
        beside = traits.deepspeed_zero * ((x.zero == 2) & (setup.micro_batches > 1))
        gradients = gradients * (1 + beside)
    master_bytes = pick(masters | (size == wide_bytes), 0, FP32_BYTES)
    optimizer = shard * (_moment_bytes(setup, held) + master_bytes)
    # Gathering by layer holds the embedding, the head and one block; otherwise all stays whole.
    copied = (x.zero == 3) | (masters & ((size < FP32_BYTES) | (x.zero == 2)))
    gathered = pick(setup.gathers_by_layer, held.ends + held.block, copied * everything) * size
    unreduced = ((x.zero > 1) & (x.pp > 1)) * trains * trained * FP32_BYTES
    # DDP copies the gradients of fp32 weights into buckets that it keeps.
    buckets = fsdp * trains * ((x.zero == 0) & (x.dp > 1)) * traits.bucket_bytes * trained
    buckets = buckets * (wide_bytes / FP32_BYTES)
    staged = staged_bytes(setup, held)
    if some(muon := work.optimizer == "muon"):
        # DeepSpeed orthogonalises whole matrices as it reduces them, in about a block's room.
        matrices = pick(work.lora_rank, 0.0, held.block)
        staged = staged + muon * traits.deepspeed_zero * matrices * FP32_BYTES
    in_fp32 = masters | (traits.frozen_fp32 * (1 - trains) * (x.zero == 0) > 0)
    weights = weights * (1 - traits.shares_reference * work.is_lora_base)
    scale = setup.constants.states
    parts = {
        "weights": scale * weights * pick(in_fp32, FP32_BYTES, weight_bytes),
        "gradients": scale * trains * gradients,
        "optimizer": scale * trains * optimizer,
        "buffers": gathered + unreduced + staged + buckets,
    }
    step_bytes = _step_bytes(setup, shard, parts["gradients"])
    if not some(setup.optimizer_on_host):
        return ModelStates(parts, {}, step_bytes)
    # A gradient passes through a copy on the host, of which the embedding's is the largest.
    arriving = sharded(setup, held.embedding * (work.lora_rank == 0), 0.0, x.zero > 0)
    return _offloaded(setup, parts, shard + arriving, step_bytes)


def _trains_as_loaded(setup: CallSetup) -> Num:
    traits = setup.traits
    if not (some(traits.trains_as_loaded) or some(traits.pure_16_bit)):
        return 0
    under_ddp = traits.trains_as_loaded * (setup.layout.zero == 0) * (setup.work.lora_rank == 0)
    return pick(traits.pure_16_bit, 1, under_ddp)


def staged_bytes(setup: CallSetup, held: RankWeights) -> Num:
    """Return the framework's buckets. DeepSpeed has two at ZeRO 1 and 2, and one at ZeRO 3."""
    zero, traits = setup.layout.zero, setup.traits
    share = pick(traits.deepspeed_zero, (zero > 0) - (zero == 3) / 2, 1.0 * (zero > 1))
    trained = held.trained_dense + held.trained_routed
    return np.minimum(share * traits.staged, trained) * setup.work.itemsize


def _offloaded(setup: CallSetup, parts: Parts, shard: Num, step_bytes: Num) -> ModelStates:
    """Divide the states between device and host, which holds `shard` gradients."""
    host = {
        "weights": parts["weights"] * setup.weights_on_host,
        "gradients": parts["gradients"] * setup.gradients_on_host,
        "optimizer": parts["optimizer"] * setup.optimizer_on_host,
    }
    device = parts | {name: parts[name] - size for name, size in host.items()}
    # The host's optimizer needs its shard of the gradients in fp32, wherever they accumulate.
    host["gradients"] = setup.optimizer_on_host * shard * FP32_BYTES
    return ModelStates(device, host, step_bytes)


def matrix_share(setup: CallSetup, held: RankWeights) -> Num:
    """Return the share of the trained parameters that is not in the embedding or the head."""
    return pick(setup.work.lora_rank, 1.0, 1 - held.ends / (held.dense + held.routed))


def _moment_bytes(setup: CallSetup, held: RankWeights) -> Num:
    """Return the optimizer's mean bytes per trained parameter, without a master weight."""
    optimizer = setup.work.optimizer
    moment = pick(_trains_as_loaded(setup), setup.work.itemsize, setup.traits.moment_bytes)
    usual = pick(optimizer == "adamw_8bit", ADAM_8BIT_BYTES, 2 * moment)
    if not some(optimizer == "muon"):
        return usual
    # Muon keeps one moment for the layers' matrices, and leaves the two ends to Adam.
    return pick(optimizer == "muon", moment * (2 - matrix_share(setup, held)), usual)


def _step_bytes(setup: CallSetup, shard: Num, gradients: Num) -> Num:
    """Return what updating `shard` parameters takes beyond the `gradients` bytes already held."""
    traits = setup.traits
    if not some(traits.deepspeed_zero):
        return _widened_gradient_bytes(setup, shard)
    # The gradients are flattened into a copy, which is cast to fp32; at ZeRO 3, by sub-groups.
    by_group = np.minimum(shard, SUB_GROUP_PARAMETERS) * (setup.work.itemsize + FP32_BYTES)
    flattened = np.maximum(shard * (2 * setup.work.itemsize + FP32_BYTES) - gradients, 0)
    on_device = traits.deepspeed_zero * setup.work.trains * (1 - setup.optimizer_on_host)
    copies = on_device * pick(setup.layout.zero == 3, by_group, flattened)
    return copies + _widened_gradient_bytes(setup, shard)


def _widened_gradient_bytes(setup: CallSetup, shard: Num) -> Num:
    """Return Megatron's fp32 copy of 16-bit gradients. Its Adam with smaller states needs none."""
    traits, work = setup.traits, setup.work
    if not some(narrow := traits.steps_on_fp32 * (traits.gradient_bytes < FP32_BYTES)):
        return 0.0
    plain = (traits.moment_bytes == FP32_BYTES) * (work.optimizer != "adamw_8bit")
    on_device = work.trains * (1 - setup.optimizer_on_host) * (setup.layout.zero < 3)
    return narrow * plain * on_device * shard * FP32_BYTES
