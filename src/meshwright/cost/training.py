"""The time of a training or inference call: micro-batches through a pipeline, then the update."""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from meshwright.cost.activations import activations
from meshwright.cost.call_setup import FP32_BYTES, CallSetup
from meshwright.cost.collectives import exposed, ring, send_seconds
from meshwright.cost.columns import Num, Parts, larger, pick, smooth_max, some, summed, total
from meshwright.cost.micro_batch import DeviceTime, MicroBatch, head_time, layer_time, tower_time
from meshwright.cost.states import matrix_share
from meshwright.cost.weights import RankWeights, rank_weights, sharded

HOST_ADAM_PARAMETERS_PER_S = 1e9
NEWTON_SCHULZ_FLOPS = 25
"""Muon's five iterations, per parameter and per row of a matrix's shorter side."""
LEAST_BUCKET, BUCKET_PER_RANK = 4e7, 1e6
"""Parameters whose gradients are reduced in one message, as Megatron sizes its buckets."""


def passes_time(setup: CallSetup, *, logits: bool = True) -> Parts:
    """Return the time of all micro-batches of one step, on the slowest stage."""
    model, stages, x = setup.model, setup.stages, setup.layout
    count = setup.micro_batches
    batch = MicroBatch(setup, setup.sequences / count, setup.computed_len)
    layers = [layer_time(batch, *each) for each in zip(model.layers, setup.shards, strict=True)]
    blocks = [reduce(add, block) for block in model.by_block(layers)]
    head = head_time(batch).times(1 + setup.work.mtp_layers) if logits else None
    tower = tower_time(batch, model.tower) if model.tower else None
    times = []
    for stage in stages:
        ends = [(held, end) for held, end in ((stage.last, head), (stage.first, tower)) if end]
        counted = (*zip(stage.repeats, blocks, strict=True), *ends)
        timing = reduce(add, (each.times(count) for count, each in counted))
        times.append(_with_launch_time(setup, _with_ep_overlap(setup, timing)))
    slowest = reduce(larger, times)
    parts = {name: count * value for name, value in slowest.items()}
    if some(x.pp > 1):
        # The stages before the last share the other layers between them.
        body = total(times[-2]) / stages[0].depth * (model.depth - stages[-1].depth)
        parts |= _pipeline(batch, total(slowest), body + total(times[-1]), stages[0].depth)
    return parts


def _with_ep_overlap(setup: CallSetup, timing: DeviceTime) -> DeviceTime:
    """Hide part of the all-to-all behind the arithmetic of the micro-batch that runs beside it."""
    if not (some(setup.overlaps_ep) and "expert_parallel" in timing.parts):
        return timing
    traffic_s, count = timing.parts["expert_parallel"], setup.micro_batches
    hidden_s = np.minimum(traffic_s, total(timing.parts) - traffic_s)
    # The forward passes that fill a pipeline, and the backward passes that drain it, run alone.
    paired = np.maximum(1 - setup.layout.pp / count, 0) * setup.overlaps_ep
    left_s = traffic_s - paired * (1 - setup.constants.ep_exposed) * hidden_s
    return replace(timing, parts=timing.parts | {"expert_parallel": left_s})


def _with_launch_time(setup: CallSetup, timing: DeviceTime) -> Parts:
    """Add the launch overhead that shows. The host's launches overlap an accelerator's work."""
    k, hardware = setup.constants, setup.hardware
    busy = total(timing.parts)
    device, host = busy + timing.operators * k.kernel_s, timing.launches * k.launch_s
    elapsed = pick(hardware.cpu, busy + host * hardware.cpu, smooth_max(device, host))
    return timing.parts | {"launch": timing.parts.get("launch", 0.0) + elapsed - busy}


def _pipeline(batch: MicroBatch, slowest_s: Num, through_s: Num, layers: Num) -> Parts:
    """Return 1F1B's bubble and sends, given one micro-batch's time through all stages."""
    setup, x = batch.setup, batch.setup.layout
    count, chunks = setup.micro_batches, np.minimum(x.vpp, layers)
    # Too few micro-batches cannot keep the stages busy, however finely the layers interleave.
    # Where the chunks differ, the pipeline fills and drains at the pace of the largest.
    filled = (through_s - slowest_s) * (np.ceil(layers / chunks) / layers)
    starved = through_s + slowest_s * ((count - 1) / chunks - count)
    token_bytes = setup.model.hidden * setup.model.residual_streams * setup.work.itemsize
    size = batch.tokens * token_bytes / x.tp
    send = send_seconds(setup, size, setup.gpus > setup.hardware.domain)
    # An interleaved stage sends during the forward pass of another chunk, a third of its time.
    send = pick(chunks > 1, exposed(setup, send, slowest_s / (3 * chunks)), send)
    send = send + setup.constants.handover_s
    sends = (1 + setup.work.trains) * (count * chunks + x.pp - 1)
    return {
        "bubble": pick(x.pp > 1, np.maximum(filled, starved), 0.0),
        "pipeline_sends": pick(x.pp > 1, sends * send, 0.0),
    }


def training_time(setup: CallSetup) -> Parts:
    """Return the time of a whole training or inference call."""
    k, work = setup.constants, setup.work
    parts = passes_time(setup)
    busy = total(parts) - parts.get("bubble", 0.0)
    # The first stage ends its backward pass last, so nothing hides its traffic or its update.
    held = rank_weights(setup, setup.stages[0])
    parts["data_parallel"] = _data_parallel(setup, held, busy / setup.micro_batches)
    # A stage's ranks wait for each other in every collective. Stages have slack between them.
    parts["stragglers"] = k.jitter * np.log2(setup.gpus / setup.layout.pp) * busy
    parts["optimizer"] = work.trains * _optimizer_step_s(setup, held)
    parts["offload"] = _offload_traffic_s(setup, held, busy / setup.micro_batches)
    scale = work.minibatches * pick(work.trains, k.train_time, k.inference_time)
    parts = {name: scale * value for name, value in parts.items()}
    parts["offload"] = parts["offload"] + reload_seconds(setup, held)
    return parts


def reload_seconds(setup: CallSetup, held: RankWeights) -> Num:
    """Return the time to bring back frozen weights that idled in host memory."""
    work = setup.work
    if not some(work.offload * (1 - work.trains)):
        return 0.0
    count = sharded(setup, held.stored_dense, held.stored_routed, setup.layout.zero == 3)
    return work.offload * (1 - work.trains) * count * work.itemsize / setup.hardware.host_rate


def _optimizer_step_s(setup: CallSetup, held: RankWeights) -> Num:
    k, hardware = setup.constants, setup.hardware
    own = sharded(setup, held.trained_dense, held.trained_routed, setup.layout.zero > 0)
    transfer_s = (FP32_BYTES + setup.work.itemsize) / hardware.host_rate
    on_host = transfer_s + 1 / HOST_ADAM_PARAMETERS_PER_S
    each_s = pick(setup.optimizer_on_host, on_host, k.optimizer_bytes / setup.memory_rate)
    if some(muon := setup.work.optimizer == "muon"):
        side = pick(setup.work.lora_rank, setup.work.lora_rank, setup.model.hidden)
        flops = muon * matrix_share(setup, held) * NEWTON_SCHULZ_FLOPS * side
        each_s = each_s + flops / setup.flop_rate
    return k.step_s + own * each_s


def _offload_traffic_s(setup: CallSetup, held: RankWeights, micro_batch_s: Num) -> Num:
    """Return the time that a step waits for what every micro-batch moves to and from the host."""
    if not (some(setup.optimizer_on_host) or some(setup.activations_on_host)):
        return 0.0
    x, work = setup.layout, setup.work
    width = pick(setup.traits.fsdp * (work.lora_rank == 0), FP32_BYTES, work.itemsize)
    # ZeRO 3 fetches the weights for the forward pass, and again for the backward pass.
    fetches = setup.weights_on_host * (1 + (x.zero == 3))
    weights = fetches * sharded(setup, held.stored_dense, held.stored_routed, x.zero > 1)
    trained = sharded(setup, held.trained_dense, held.trained_routed, x.zero > 1)
    moved = (weights + setup.gradients_on_host * trained) * width
    if some(setup.activations_on_host):
        blocks = zip(setup.stages[0].repeats, activations(setup).blocks, strict=True)
        per_token = summed([repeats * size for repeats, size in blocks])
        tokens = setup.micro_batch * setup.computed_len / x.cp
        moved = moved + 2 * setup.activations_on_host * tokens * per_token
    return setup.micro_batches * exposed(setup, moved / setup.hardware.host_rate, micro_batch_s)


def _data_parallel(setup: CallSetup, held: RankWeights, micro_batch_s: Num) -> Num:
    """Return the time that gathering weights and reducing gradients adds to a step."""
    x, traits, trains = setup.layout, setup.traits, setup.work.trains
    # Under FSDP and beyond ZeRO 1 each layer is a message; otherwise buckets grow with the group.
    buckets = np.ceil(
        held.trained_dense / np.maximum(LEAST_BUCKET, BUCKET_PER_RANK * setup.replicas)
    )
    messages = pick((x.zero > 1) | setup.gathers_by_layer, setup.stages[0].depth + 1, buckets)
    gather, reduce, across = _traffic(setup, held.stored_dense, held.trained_dense, x.tp, messages)
    if setup.has_experts:
        stride, some_experts = x.ep * setup.etp, messages * (held.routed > 0)
        more = _traffic(setup, held.stored_routed, held.trained_routed, stride, some_experts)
        gather, reduce, across = gather + more[0], reduce + more[1], across + more[2]
    # A pipeline keeps its gathered weights and its gradients for the whole step.
    per_pass = (x.zero > 1) & (x.pp == 1)
    gathers = pick(x.zero == 3, 1 + trains, traits.fsdp * trains)
    each = per_pass * (gathers * gather + trains * (reduce + traits.syncs_each_pass * across))
    across = across * (1 - per_pass * traits.syncs_each_pass)
    updated = gather * (held.trained_dense / held.stored_dense)
    per_step = pick(x.zero == 0, 2 * reduce, reduce + updated)
    if some(x.fsdp_group):
        # PyTorch's FSDP also reduces between the groups in every backward pass.
        every_pass = per_pass * traits.fsdp
        each, across = each + every_pass * trains * across, (1 - every_pass) * across
    once = trains * (across + pick(per_pass, (gathers == 0) * updated, per_step))
    once = once + (1 - trains) * ((x.zero == 3) & (x.pp > 1)) * gather
    # The first gather and the last reduction have nothing to hide behind.
    first = pick(setup.work.dp_overlap, 1 / messages, 1.0)
    each_s = each * first + exposed(setup, each * (1 - first), micro_batch_s)
    # Interleaved, a chunk's gradients are complete while the other chunks still run.
    rounds = 1 + np.minimum(x.pp - 1, setup.micro_batches - 1) * (1 - 1 / x.vpp)
    window = setup.constants.dp_window * micro_batch_s * rounds
    # FSDP copies each gathered weight out of its buffer, and each gradient into one.
    itemsize, weights = setup.work.itemsize, held.stored_dense + held.stored_routed
    copied = gathers * 2 * itemsize + trains * (itemsize + traits.reduce_bytes)
    each_s = each_s + (per_pass & setup.fsdp) * weights * copied / setup.memory_rate
    return setup.micro_batches * each_s + once * first + exposed(setup, once * (1 - first), window)


def _traffic(
    setup: CallSetup, weights: Num, trained: Num, stride: Num, messages: Num
) -> tuple[Num, ...]:
    """Return the times to gather weights, reduce gradients, and reduce between hybrid groups."""
    replicas = np.maximum(setup.replicas * setup.layout.tp / stride, 1)
    shards = setup.zero_shards(replicas)
    inside = ring(setup, shards, stride)
    gradients = trained * np.maximum(setup.traits.reduce_bytes, setup.work.itemsize)
    across: Num = 0.0
    if some(setup.layout.fsdp_group):
        between = ring(setup, replicas / shards, stride * shards)
        across = 2 * between.seconds(gradients / shards, messages)
    itemsize = pick(setup.hardware.fp8 * setup.traits.gathers_fp8, 1.0, setup.work.itemsize)
    gather = inside.seconds(weights * itemsize, messages)
    return gather, inside.seconds(gradients, messages), across
