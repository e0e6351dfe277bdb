"""The time that one rank spends on one micro-batch in a layer, and in the model's two ends."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshwright.cost.case import FULL, SELECTIVE, Case
from meshwright.cost.collectives import Ring, all_to_all_seconds, exposed, ring
from meshwright.cost.columns import Num, Parts, mix, pick, some
from meshwright.cost.flops import attended_keys

TILE_ROWS, TILE_COLUMNS = 128, 256
# Operators that one forward pass launches.
ATTENTION_OPS, PLAIN_ATTENTION_OPS, LATENT_OPS = 8, 5, 6
MLP_OPS, ROUTING_OPS, END_OPS = 5, 18, 30
FP8_OPS, SEQUENCE_PARALLEL_OPS, RING_STEP_OPS, FSDP_OPS = 3, 3, 4, 3


@dataclass(frozen=True)
class Block:
    parts: Parts
    ops: Num
    """Launched over all passes."""

    def __add__(self, other: "Block") -> "Block":
        parts = {
            k: self.parts.get(k, 0.0) + other.parts.get(k, 0.0) for k in self.parts | other.parts
        }
        return Block(parts, self.ops + other.ops)


@dataclass(frozen=True)
class MicroBatch:
    case: Case
    sequences: Num
    seq_len: Num

    @cached_property
    def tokens(self) -> Num:
        return self.sequences * self.seq_len / self.case.degrees.cp

    @cached_property
    def redone(self) -> Num:
        """How much of the forward pass the backward pass repeats whole."""
        case = self.case
        return (case.degrees.recompute == FULL) * (case.traits.recomputed * case.work.trains)

    @cached_property
    def partly_redone(self) -> Num:
        return (self.case.degrees.recompute == SELECTIVE) * (1.0 * self.case.work.trains)

    @cached_property
    def light_passes(self) -> Num:
        """The work of anything but a matrix product, in forward passes."""
        traits = self.case.traits
        again = self.redone + self.partly_redone * (
            traits.selective_products + traits.selective_light / 2
        )
        return 1 + 2 * self.case.work.trains + again

    @cached_property
    def product_passes(self) -> Num:
        """Forward, the input's gradient, and the weight's, in whose place LoRA does a quarter."""
        work = self.case.work
        again = self.redone + self.partly_redone * (self.case.traits.selective_products / 2)
        return 1 + work.trains * pick(work.lora_rank > 0, 1.25, 2.0) + again

    @cached_property
    def tp_ring(self) -> Ring:
        return ring(self.case, self.case.degrees.tp, 1.0)

    @cached_property
    def product_rate(self) -> Num:
        case = self.case
        return case.flop_rate * pick(case.hardware.fp8, 2 * case.constants.fp8_gemm, 1.0)

    def products(self, rows: Num, weights: Num, sides: Num, rate: Num, copies: Num = 1.0) -> Num:
        """Return one pass's time for matrices whose inputs and outputs sum to `sides`.

        The rows are shared out among `copies` sets of these weights.
        """
        case, k = self.case, self.case.constants
        per_element = pick(case.hardware.fp8, 1.0, case.work.size) / case.memory_rate
        reading = copies * weights * per_element
        traffic = rows * (k.gemm_traffic * per_element)
        # A wave of tiles lasts as long as the inner dimension is deep: about half of `sides`.
        wave = np.minimum(rows, TILE_ROWS) * (k.gemm_tail * case.hardware.cores * TILE_COLUMNS)
        arithmetic = (2 * rows * weights + sides * wave) / rate
        return np.sqrt(arithmetic**2 + reading**2) + sides * traffic

    def light(self, elements: Num, product_sides: Num) -> Num:
        """Return the time to read and write so many elements per token, and to cast to fp8."""
        case = self.case
        moved = elements * (case.work.size * (1 + case.traits.eager))
        if some(case.hardware.fp8):
            # Frameworks that store fp8 cast inside the kernel that made the value.
            casts = case.hardware.fp8 * pick(case.traits.fp8_storage, 0.5, 1.5)
            moved = moved + casts * product_sides
        per_byte = case.constants.elementwise / case.memory_rate
        return self.tokens * self.light_passes * moved * per_byte

    def accumulating(self, weights: Num) -> Num:
        """Return the time to add a micro-batch's weight gradients to the step's."""
        case = self.case
        trained = case.work.trains * (case.work.lora_rank == 0)
        return weights * (trained * 2 * case.traits.gradient_bytes / case.memory_rate)

    @cached_property
    def tp_traffic(self) -> Num:
        """One block's all-reduces, or their halves under sequence parallelism."""
        case = self.case
        size = self.tokens * (case.shape.hidden * case.work.size)
        passes = 1 + self.redone + case.work.trains * case.constants.tp_backward
        return 2 * passes * self.tp_ring.seconds(size)

    def tensor_parallel(self, products_s: Num) -> Num:
        traits, traffic = self.case.traits, self.tp_traffic
        if not some(traits.tp_overlap):
            return traffic
        overlapped = np.maximum(self.case.constants.tp_exposed * traffic, traffic - products_s)
        return pick(traits.tp_overlap, overlapped, traffic)

    @cached_property
    def block_ops(self) -> Num:
        """What parallelism and precision add to the operators of every block."""
        case = self.case
        sharded = SEQUENCE_PARALLEL_OPS * (case.stream_split > 1)
        return (
            sharded
            + FSDP_OPS * (case.streams | (case.degrees.zero > 1))
            + FP8_OPS * case.hardware.fp8
        )

    @cached_property
    def stream_elements(self) -> Num:
        """A block's norm reads and writes the stream; adding to it reads two and writes one."""
        return 5 * self.case.shape.hidden / self.case.stream_split


def attention_products(batch: MicroBatch) -> tuple[Num, Num]:
    """Return one pass's time for attention's projections, and the sum of their sides."""
    case, s = batch.case, batch.case.shape
    sides = case.head_width + case.kv_width + 2 * (s.hidden + s.latent)
    return batch.products(batch.tokens, case.attention_weights, sides, batch.product_rate), sides


def attention_block(batch: MicroBatch) -> Block:
    case, s, x = batch.case, batch.case.shape, batch.case.degrees
    once, sides = attention_products(batch)
    products = batch.product_passes * once + batch.accumulating(case.attention_weights)
    # Rotary embeddings read and write the queries and keys; latent attention also joins them up.
    rotated = (case.head_width + case.kv_width) * (
        pick(s.latent > 0, 2.0, s.mlp_inputs - 1) + s.qk_norm
    )
    parts = {
        "matmul": products,
        "attention": _scores(batch),
        "elementwise": batch.light(batch.stream_elements + rotated, sides),
        "tensor_parallel": batch.tensor_parallel(products),
    }
    ops = ATTENTION_OPS + PLAIN_ATTENTION_OPS * (1 - case.traits.flash_attention)
    ops = ops + LATENT_OPS * (s.latent > 0) + batch.block_ops
    if some(x.cp > 1):
        parts["context_parallel"] = _ring_attention(batch, parts["attention"])
        ops = ops + RING_STEP_OPS * (x.cp - 1)
    return Block(parts, ops * batch.light_passes)


def _scores(batch: MicroBatch) -> Num:
    case, s, k = batch.case, batch.case.shape, batch.case.constants
    trains, traits = case.work.trains, case.traits
    again = batch.redone + batch.partly_redone * (1 - traits.selective_products)
    portable = k.portable_attention ** (traits.portable_attention * case.hardware.newer_cores)
    # The softmax costs as much per score as 32 more dimensions would, and masked tiles count.
    depth = (s.qk_dim + s.v_dim + 32) / (256 + 32) * 256
    window = np.minimum(s.window, batch.seq_len)
    keys = attended_keys(batch.seq_len, window, s.window_share, s.encoder)
    keys = keys + TILE_ROWS * case.degrees.cp * (case.hardware.cpu == 0)
    queries = batch.tokens * s.heads / case.degrees.tp
    per_score = 2 * depth / (case.flop_rate * k.attention * portable)
    # Backward has four products to the forward two, and the fused kernel repeats one of those.
    fused = queries * keys * (1 + 2.5 * trains + again) * per_score
    if not some(traits.flash_attention == 0):
        return fused
    per_score = 2 * (s.qk_dim + s.v_dim) / case.flop_rate
    per_score = per_score + k.score_bytes * case.work.size / 2 / case.memory_rate
    plain = queries * batch.seq_len * (1 + 1.7 * trains + again) * per_score
    return pick(traits.flash_attention, fused, plain)


def _ring_attention(batch: MicroBatch, scores_s: Num) -> Num:
    case, x = batch.case, batch.case.degrees
    # Keys and values go round forward, and again with their gradients backward.
    passes = 1 + batch.redone + 2 * case.work.trains
    whole = batch.tokens * x.cp * case.kv_width * case.work.size
    # Each step is a send to one peer, so the node's other adapters cannot help.
    crosses = x.tp * x.cp > case.hardware.domain
    circle = ring(case, x.cp, pick(crosses, case.hardware.domain, x.tp))
    traffic = passes * (
        whole * circle.seconds_per_byte + (x.cp - 1) * case.constants.link_latency_s
    )
    # Each step's partial output is merged into an fp32 total.
    merging = passes * (x.cp - 1) * batch.tokens * case.head_width * 5 / case.memory_rate
    return exposed(case, traffic, scores_s) + merging


def mlp_products(batch: MicroBatch, width: Num) -> tuple[Num, Num]:
    s = batch.case.shape
    inner = (s.mlp_inputs + 1) * width / batch.case.degrees.tp
    sides = inner + 2 * s.hidden * (width > 0)
    return batch.products(batch.tokens, inner * s.hidden, sides, batch.product_rate), inner


def mlp_block(batch: MicroBatch, width: Num) -> Block:
    s = batch.case.shape
    once, inner = mlp_products(batch, width)
    products = batch.product_passes * once + batch.accumulating(inner * s.hidden)
    parts = {
        "matmul": products,
        "elementwise": batch.light(batch.stream_elements + inner, inner + 2 * s.hidden),
        "tensor_parallel": batch.tensor_parallel(products) * (width > 0),
    }
    return Block(parts, (MLP_OPS * (width > 0) + batch.block_ops) * batch.light_passes)


def expert_products(batch: MicroBatch) -> tuple[Num, Num]:
    """Return one pass's time for a rank's routed experts, and the weights that it uses."""
    case, s, x = batch.case, batch.case.shape, batch.case.degrees
    local = np.maximum(s.experts, 1) / x.ep
    rows = batch.tokens * s.top_k * case.etp / x.tp
    # With few tokens some experts get none, and each one's last tile is half empty.
    used = np.minimum(local * (1 - np.exp(-rows / local)) * (1 + 1 / (2 + rows)), local)
    padded = rows + np.minimum(rows, used * TILE_ROWS / 2)
    inner = (s.mlp_inputs + 1) * s.expert_ffn / case.etp
    rate = batch.product_rate * case.constants.expert_gemm
    once = batch.products(padded, inner * s.hidden, inner + 2 * s.hidden, rate, used)
    return once, used * inner * s.hidden


def expert_block(batch: MicroBatch) -> Block:
    case, s, x = batch.case, batch.case.shape, batch.case.degrees
    once, weights = expert_products(batch)
    copies = s.top_k / x.tp
    inner = (s.mlp_inputs + 1) * s.expert_ffn
    moved = (
        copies * (inner + 2 * case.constants.routing * s.hidden * case.etp) + 4 * s.experts / x.tp
    )
    exchanges = 2 * (1 + batch.redone + case.work.trains)
    # Split experts gather their inputs: once a token, or once a copy after an all-to-all.
    gathers = (case.etp > 1) * pick(x.ep > 1, copies * case.etp, 1.0 * (s.shared_ffn == 0))
    parts = {
        "matmul": batch.product_passes * once + batch.accumulating(weights),
        "elementwise": batch.light(moved, copies * (inner + 2 * s.hidden)),
        "tensor_parallel": gathers * batch.tp_traffic,
        "expert_parallel": exchanges * all_to_all_seconds(case, batch.tokens / x.tp),
    }
    routed = Block(parts, (ROUTING_OPS + MLP_OPS) * batch.light_passes)
    return routed + mlp_block(batch, s.shared_ffn)


def head_block(batch: MicroBatch) -> Block:
    """The output matrix and the loss, which stay out of fp8 and are never recomputed."""
    case, s = batch.case, batch.case.shape
    outputs, passes = s.outputs * case.scored_share / case.degrees.tp, 1 + 2 * case.work.trains
    products = batch.products(batch.tokens, outputs * s.hidden, s.hidden, case.flop_rate)
    loss = (
        batch.tokens * outputs * (case.constants.loss_bytes * (1 + passes) / 4 / case.memory_rate)
    )
    parts = {
        "matmul": passes * products + batch.accumulating(outputs * s.hidden),
        "elementwise": loss,
        "tensor_parallel": batch.tp_traffic,
    }
    return Block(parts, END_OPS * passes)


def tower_block(batch: MicroBatch) -> Block:
    """The vision tower, which every rank of the first stage runs whole, at half the best rate."""
    case, s = batch.case, batch.case.shape
    seconds = batch.product_passes * batch.sequences * s.tower_flops / (case.flop_rate / 2)
    ops = s.tower_layers * (ATTENTION_OPS + MLP_OPS) * batch.light_passes
    return Block({"vision": seconds}, ops)


def combine(*terms: tuple[Num, Block]) -> Block:
    parts = mix(*((count, block.parts) for count, block in terms))
    return Block(parts, sum(count * block.ops for count, block in terms))
