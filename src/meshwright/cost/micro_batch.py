"""The time that one rank spends on one micro-batch: in a layer, in the head and in the tower."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from meshwright.cost.call_setup import SELECTIVE, CallSetup
from meshwright.cost.collectives import all_to_all, exposed, ring
from meshwright.cost.columns import Num, Parts, pick, some, summed
from meshwright.spec.layers.attention import ATTENTION_OPERATORS
from meshwright.spec.layers.ends import Tower
from meshwright.spec.layers.experts import ROUTER_TENSORS
from meshwright.spec.layers.interface import AttentionKernel, ExpertRouting, Layer, LayerShard
from meshwright.spec.layers.mlp import MLP_OPERATORS

TILE_ROWS, TILE_COLUMNS = 128, 256
# Operators that one forward pass launches, besides the layers' own.
PLAIN_ATTENTION_OPERATORS, ROUTING_OPERATORS, HEAD_OPERATORS = 5, 18, 30
FP8_OPERATORS, SEQUENCE_PARALLEL_OPERATORS, RING_STEP_OPERATORS, FSDP_OPERATORS = 3, 3, 4, 3
GRAPH_OPERATORS, ROUTER_OPERATORS = 2, 6
"""Launches to feed and replay a layer's CUDA graph, and those of routing that the graph holds."""
STREAM_ACCESSES = 5
"""A layer's norm reads and writes the stream, and adding to it reads two and writes one."""
LORA_BACKWARD_PRODUCTS = 1.25
"""The input's gradient, and a quarter of a product in place of the weight's."""
FUSED_BACKWARD, PLAIN_BACKWARD = 2.5, 1.7
"""Attention's backward pass, in forward passes. The fused kernel computes the scores again."""
SOFTMAX_DEPTH, USUAL_DEPTH = 32, 256
"""A softmax costs as much as 32 more dimensions of a head. The fitted rate is for heads of 128."""
MERGE_BYTES = 5
"""Bytes moved per element of queries and outputs, to add a ring step's output to an fp32 sum."""


@dataclass(frozen=True)
class DeviceTime:
    """The time that some layers keep a device busy, before launch overhead."""

    parts: Parts
    """Seconds, by activity."""
    operators: Num
    """Operators run over all passes."""
    launches: Num
    """How many of them the host launches one by one, since no CUDA graph replays them."""

    def __add__(self, other: "DeviceTime") -> "DeviceTime":
        mine, theirs = self.parts, other.parts
        both = {name: mine[name] + theirs[name] for name in mine.keys() & theirs.keys()}
        launches = self.launches + other.launches
        return DeviceTime(mine | theirs | both, self.operators + other.operators, launches)

    def times(self, count: Num) -> "DeviceTime":
        parts = {name: count * seconds for name, seconds in self.parts.items()}
        return DeviceTime(parts, count * self.operators, count * self.launches)


@dataclass(frozen=True)
class MicroBatch:
    setup: CallSetup
    sequences: Num
    seq_len: Num
    selected: Num = False
    """Whether selective recomputation repeats the whole of the layer being timed."""

    @cached_property
    def tokens(self) -> Num:
        return self.sequences * self.seq_len / self.setup.layout.cp

    @cached_property
    def recomputed(self) -> Num:
        """The share of the forward pass that the backward pass repeats whole."""
        share = self.setup.recomputed * self.setup.work.trains
        return share + self.selective * self.selected if some(self.selected) else share

    @cached_property
    def selective(self) -> Num:
        """Whether the backward pass repeats the cheap parts of the forward pass."""
        return (self.setup.layout.recompute == SELECTIVE) * (1.0 * self.setup.work.trains)

    @cached_property
    def elementwise_passes(self) -> Num:
        """The work of anything but a matrix product, in forward passes."""
        traits = self.setup.traits
        # Norms and activations are each about a quarter of a forward pass's elementwise work.
        named = (1.0 * traits.modules.layernorm + traits.modules.moe_act) / 4
        repeated = traits.selective_products + np.maximum(traits.selective_light / 2, named)
        return 1 + 2 * self.setup.work.trains + (self.recomputed + self.selective * repeated)

    @cached_property
    def product_passes(self) -> Num:
        """Products per matrix: forward, the input's gradient, the weight's, and any repeats."""
        work = self.setup.work
        again = self.recomputed + self.selective * (self.setup.traits.selective_products / 2)
        return 1 + work.trains * pick(work.lora_rank, LORA_BACKWARD_PRODUCTS, 2.0) + again

    @cached_property
    def product_rate(self) -> Num:
        setup = self.setup
        hardware, k = setup.hardware, setup.constants
        if not some(hardware.fp8):
            return setup.flop_rate
        burst = hardware.flops * hardware.fp8_speedup * k.fp8_gemm
        rate = setup.sustained(burst, k.flop_j * k.fp8_energy)
        rate = pick(setup.traits.fp8_by_tensor, rate, rate * k.fp8_block_gemm)
        return pick(hardware.fp8, rate, setup.flop_rate)

    def products_s(
        self, rows: Num, weights: Num, sides: Num, rate: Num, copies: Num = 1.0, width: Num = 1.0
    ) -> Num:
        """Return one pass's time for matrices whose inputs and outputs sum to `sides`.

        The rows are shared out among `copies` sets of these weights, which are stored at `width`
        times the call's `itemsize`.
        """
        setup, k = self.setup, self.setup.constants
        per_element = pick(setup.hardware.fp8, 1.0, setup.work.itemsize) / setup.memory_rate
        stored = np.minimum(per_element, width * setup.work.itemsize / setup.memory_rate)
        reading = copies * weights * stored
        traffic = rows * (k.gemm_traffic * per_element)
        # A wave of tiles lasts as long as the inner dimension is deep: about half of `sides`.
        wave = np.minimum(rows, TILE_ROWS) * (k.gemm_tail * setup.hardware.cores * TILE_COLUMNS)
        arithmetic = (2 * rows * weights + sides * wave) / rate
        seconds: Num = np.sqrt(arithmetic**2 + reading**2) + sides * traffic
        return seconds

    def dense_products_s(self, shard: LayerShard) -> Num:
        rate, width = self.product_rate, self.setup.work.widths.dense
        return self.products_s(self.tokens, shard.weights, shard.sides, rate, width=width)

    def expert_products(self, routing: ExpertRouting) -> tuple[Num, Num]:
        """Return one pass's time for a rank's routed experts, and the weights that it uses."""
        setup, hidden = self.setup, self.setup.model.hidden
        local = routing.experts / setup.layout.ep
        rows = self.tokens * routing.top_k * setup.etp / setup.layout.tp
        rows = rows * (1 + setup.expert_overload(routing))
        # With few tokens some experts get none, and each one's last tile is half empty.
        used = np.minimum(local * (1 - np.exp(-rows / local)) * (1 + 1 / (2 + rows)), local)
        padded = rows + np.minimum(rows, used * TILE_ROWS / 2)
        inner, rate = routing.columns / setup.etp, self.product_rate * setup.constants.expert_gemm
        width = setup.work.widths.routed
        once = self.products_s(padded, inner * hidden, inner + 2 * hidden, rate, used, width)
        return once, used * inner * hidden

    def elementwise_s(self, elements: Num, fp8_casts: Num) -> Num:
        """Return the time to read and write so many elements per token, and to cast to fp8."""
        setup = self.setup
        moved = elements * (setup.work.itemsize * (1 + setup.traits.eager))
        if some(setup.hardware.fp8):
            # Frameworks that store fp8 cast inside the kernel that made the value.
            per_cast = setup.hardware.fp8 * pick(setup.traits.fp8_storage, 0.5, 1.5)
            # A cast reads 2 bytes and writes 1, and may also transpose and seek the largest value.
            optional = setup.fp8_transposes + 2 * setup.traits.fp8_seeks_amax
            per_cast = per_cast * (3 + optional) / 6
            moved = moved + per_cast * fp8_casts
        per_byte = setup.constants.elementwise / setup.memory_rate
        return self.tokens * self.elementwise_passes * moved * per_byte

    def accumulation_s(self, weights: Num, product_s: Num = 0.0) -> Num:
        """Return the time to add a micro-batch's weight gradients to the step's.

        Where it is fused into their product, which takes `product_s`, arithmetic hides some of it.
        """
        setup = self.setup
        trained = setup.work.trains * (setup.work.lora_rank == 0)
        fused = setup.traits.fused_accumulation * setup.hardware.fuses_accumulation
        moved = 2 * setup.traits.gradient_bytes + (1 - fused) * setup.work.itemsize
        adding_s = weights * (trained * moved / setup.memory_rate)
        hiding_s = fused * product_s
        seconds: Num = np.sqrt(adding_s**2 + hiding_s**2) - hiding_s
        return seconds

    def dequantising_s(self, weights: Num) -> Num:
        """Return the time to widen QLoRA's weights, which each pass through them does anew."""
        setup = self.setup
        if not some(setup.work.qlora):
            return 0.0
        moved = (2 + self.recomputed) * (1 + setup.work.widths.dense) * setup.work.itemsize
        return weights * (setup.work.qlora * moved / setup.memory_rate)

    @cached_property
    def tp_traffic_s(self) -> Num:
        """One layer's all-reduces, or their halves under sequence parallelism."""
        setup = self.setup
        size = self.tokens * (setup.model.hidden * setup.work.itemsize)
        passes = 1 + self.recomputed + setup.work.trains * setup.constants.tp_backward
        return 2 * passes * ring(setup, setup.layout.tp, 1.0).seconds(size)

    def exposed_tp_s(self, products_s: Num) -> Num:
        traits, traffic = self.setup.traits, self.tp_traffic_s
        if not some(traits.tp_overlap):
            return traffic
        overlapped = np.maximum(self.setup.constants.tp_exposed * traffic, traffic - products_s)
        # The overlap writes into the peers' memory, which needs one scale-up domain.
        inside = self.setup.layout.tp <= self.setup.hardware.domain
        return pick(traits.tp_overlap * inside, overlapped, traffic)

    @cached_property
    def added_operators(self) -> Num:
        """What parallelism and precision add to the operators of every layer."""
        setup = self.setup
        return (
            SEQUENCE_PARALLEL_OPERATORS * (setup.stream_width < setup.model.hidden)
            + FSDP_OPERATORS * (setup.gathers_by_layer | (setup.layout.zero > 1))
            + FP8_OPERATORS * setup.hardware.fp8
        )


def layer_time(batch: MicroBatch, layer: Layer, shard: LayerShard) -> DeviceTime:
    setup, cp = batch.setup, batch.setup.layout.cp
    if some(selected := setup.traits.modules.whole(layer.kind)):
        batch = replace(batch, selected=selected)
    once = batch.dense_products_s(shard)
    products = batch.product_passes * once + batch.accumulation_s(shard.weights, once)
    products = products + batch.dequantising_s(shard.weights)
    parts = {"matmul": products}
    operators = shard.operators + batch.added_operators
    kernels = layer.attention_kernels(setup.rank, batch.seq_len)
    times = [_scores_s(batch, kernel) for kernel in kernels]
    if some(shard.other_flops):
        rate = setup.flop_rate * setup.constants.attention
        times.append(batch.tokens * batch.elementwise_passes * shard.other_flops / rate)
    if times:
        parts["attention"] = summed(times)
    elements = STREAM_ACCESSES * setup.stream_width + shard.elementwise
    parts["elementwise"] = batch.elementwise_s(elements, shard.fp8_casts)
    parts["tensor_parallel"] = batch.exposed_tp_s(products) * (shard.weights > 0)
    for kernel, seconds in zip(kernels, times, strict=False):
        operators = operators + PLAIN_ATTENTION_OPERATORS * (1 - setup.traits.flash_attention)
        if some(cp > 1):
            ring_s = _ring_attention_s(batch, kernel, seconds)
            parts["context_parallel"] = parts.get("context_parallel", 0.0) + ring_s
            operators = operators + RING_STEP_OPERATORS * (cp - 1)
    launches = pick(setup.graphed, GRAPH_OPERATORS, operators)
    passes = batch.elementwise_passes
    timing = DeviceTime(parts, operators * passes, launches * passes)
    return timing + _routed_time(batch, shard, shard.routing) if shard.routing else timing


def _scores_s(batch: MicroBatch, scores: AttentionKernel) -> Num:
    setup, k = batch.setup, batch.setup.constants
    trains, traits = setup.work.trains * scores.backward, setup.traits
    again = batch.recomputed + batch.selective * (
        (1 - traits.selective_products) * traits.modules.core_attn * scores.backward
    )
    portable = k.portable_attention ** (traits.portable_attention * setup.hardware.newer_cores)
    depth = (scores.depth + SOFTMAX_DEPTH) / (USUAL_DEPTH + SOFTMAX_DEPTH) * USUAL_DEPTH
    # The tiles on the diagonal are computed whole, although half of each is masked.
    keys = scores.keys + TILE_ROWS * setup.layout.cp * (setup.hardware.cpu == 0)
    queries = batch.tokens * scores.heads
    per_score = 2 * depth / (setup.flop_rate * k.attention * portable)
    fused = queries * keys * (1 + FUSED_BACKWARD * trains + again) * per_score
    flash = traits.flash_attention * (1 - scores.unfused)
    if not some(flash == 0):
        return fused
    per_score = 2 * scores.depth / setup.flop_rate
    per_score = per_score + k.score_bytes * setup.work.itemsize / 2 / setup.memory_rate
    every_key = batch.seq_len * scores.keys_per_token
    plain = queries * every_key * (1 + PLAIN_BACKWARD * trains + again) * per_score
    return pick(flash, fused, plain)


def _ring_attention_s(batch: MicroBatch, scores: AttentionKernel, scores_s: Num) -> Num:
    setup, x = batch.setup, batch.setup.layout
    # Keys and values go round forward, and again with their gradients backward.
    passes = 1 + batch.recomputed + 2 * setup.work.trains * scores.backward
    whole = batch.tokens * x.cp * scores.kv_width * setup.work.itemsize
    # Each step is a send to one peer, so the node's other adapters cannot help.
    crosses = x.tp * x.cp > setup.hardware.domain
    cp_ring = ring(setup, x.cp, pick(crosses, setup.hardware.domain, x.tp))
    latency = (x.cp - 1) * setup.constants.link_latency_s
    traffic = passes * (whole * cp_ring.seconds_per_byte + latency)
    merged = batch.tokens * scores.heads * (scores.depth * MERGE_BYTES)
    return exposed(setup, traffic, scores_s) + passes * (x.cp - 1) * merged / setup.memory_rate


def _routed_time(batch: MicroBatch, shard: LayerShard, routing: ExpertRouting) -> DeviceTime:
    setup, x, hidden = batch.setup, batch.setup.layout, batch.setup.model.hidden
    once, weights = batch.expert_products(routing)
    # Every rank waits for the one whose experts got the most tokens.
    load = 1 + setup.expert_overload(routing)
    copies = load * routing.top_k / x.tp
    # In a rack-wide domain the fused dispatcher is HybridEP, which permutes tokens as it sends.
    rack = setup.hardware.domain > setup.hardware.node
    permutes = 1 - setup.traits.fused_dispatch * rack * (x.ep > 1)
    sent = hidden * routing.width_share
    moved = copies * (routing.columns + 2 * permutes * setup.constants.routing * sent * setup.etp)
    moved = moved + ROUTER_TENSORS * routing.experts / x.tp
    exchanges = 2 * (1 + batch.recomputed + setup.work.trains)
    sent_tokens = load * batch.tokens * routing.width_share / x.tp
    exchange_s = all_to_all(setup, routing.top_k).seconds(sent_tokens)
    # Split experts gather their inputs: once a token, or once a copy after an all-to-all. Shared
    # experts have gathered each token already.
    gathers = (setup.etp > 1) * pick(x.ep > 1, copies * setup.etp, shard.weights == 0)
    parts = {
        "matmul": batch.product_passes * once
        + batch.accumulation_s(weights, once)
        + batch.dequantising_s(weights),
        "elementwise": batch.elementwise_s(moved, copies * (routing.columns + 2 * sent)),
        "tensor_parallel": gathers * batch.tp_traffic_s,
        "expert_parallel": exchanges * exchange_s,
    }
    if some(setup.work.trains):
        # In fp8 the host also launches each expert's padding and casts.
        waits = setup.work.trains * batch.product_passes * (1 + setup.hardware.fp8)
        parts["launch"] = waits * setup.constants.routing_wait_s
    operators = ROUTING_OPERATORS * (1 + permutes) / 2 + MLP_OPERATORS
    launches = operators - setup.graphed * ROUTER_OPERATORS
    passes = batch.elementwise_passes
    return DeviceTime(parts, operators * passes, launches * passes)


def head_time(batch: MicroBatch) -> DeviceTime:
    """Return the time of the head and the loss, which stay out of fp8 and are never recomputed."""
    setup, hidden, trains = batch.setup, batch.setup.model.hidden, batch.setup.work.trains
    outputs = setup.model.head.outputs_per_token * setup.scored_share / setup.layout.tp
    passes = 1 + 2 * trains
    products = batch.products_s(batch.tokens, outputs * hidden, hidden, setup.flop_rate)
    # The forward pass moves half of the loss's bytes.
    loss_bytes = setup.constants.loss_bytes * (1 + trains) / 2
    chunks = pick(setup.fuses_loss, setup.loss_chunks(batch.tokens), 1.0)
    parts = {
        "matmul": passes * products + chunks * batch.accumulation_s(outputs * hidden),
        "elementwise": batch.tokens * outputs * (loss_bytes / setup.memory_rate),
        "tensor_parallel": batch.tp_traffic_s,
    }
    return DeviceTime(parts, HEAD_OPERATORS * passes, HEAD_OPERATORS * passes)


def tower_time(batch: MicroBatch, tower: Tower) -> DeviceTime:
    """Return the tower's time. Each rank of the first stage runs it whole, at half the rate."""
    seconds = batch.product_passes * batch.sequences * tower.flops / (batch.setup.flop_rate / 2)
    operators = tower.layers * (ATTENTION_OPERATORS + MLP_OPERATORS) * batch.elementwise_passes
    return DeviceTime({"vision": seconds}, operators, operators)
