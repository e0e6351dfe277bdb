"""Layers whose work and memory were measured by a trace. `spec.tracing` makes them.

A trace shows what a layer does on one device, but not how it could be split. So these kinds allow
no tensor, context or expert parallelism.
"""

from dataclasses import dataclass, replace

from meshwright.spec.layers.attention import Attention
from meshwright.spec.layers.experts import ROUTER_DECODE_KERNELS
from meshwright.spec.layers.interface import (
    AttentionKernel,
    DecodeCache,
    ExpertRouting,
    Layer,
    LayerShard,
    Num,
    RankConfig,
    SavedTensors,
    SplitLimit,
    minimum,
)
from meshwright.spec.layers.mlp import MLP_OPERATORS

OPERATORS_PER_PRODUCT = 2
STATE_FLOPS = 6
"""A decoding step's FLOPs for each element of a state, which it decays, updates and reads out."""


@dataclass(frozen=True, kw_only=True)
class Traced(Layer, kind="traced"):
    """Sizes are for one token, in elements of 16 bits. `spec.tracing.record` describes them."""

    own_parameters: int = 0
    weights: float = 0.0
    products: int = 0
    sides: float = 0.0
    lora_sides: float = 0.0
    token_flops: float = 0.0
    sequence_flops: float = 0.0
    saved_elements: float = 0.0
    """Kept for the backward pass by eager code, besides the layer's input and its norms."""
    saved_inputs: float = 0.0
    saved_gates: float = 0.0
    normed: float = 0.0
    cached: float = 0.0
    state: float = 0.0
    streams: int = 1
    linked: bool = False
    """Whether blocks share weights or caches, and so must stay on one device."""

    @property
    def parameters(self) -> int:
        return self.own_parameters

    @property
    def active_weights(self) -> int:
        return round(self.weights)

    @property
    def residual_streams(self) -> int:
        return self.streams

    @property
    def splits(self) -> tuple[SplitLimit, ...]:
        unsafe = "{} is not known to be safe for a traced model, which allows dp, ZeRO and pp"
        splits = [SplitLimit(degree, 1, f"{degree} {unsafe}") for degree in ("tp", "cp", "ep")]
        if self.linked:
            splits.append(SplitLimit("pp", 1, "pp {} would part blocks that share their tensors"))
        return tuple(splits)

    def flops(self, seq_len: int, *, causal: bool) -> float:
        return seq_len * (2.0 * self.active_weights + self.token_flops) + self.sequence_flops

    def shard(self, rank: RankConfig) -> LayerShard:
        inner = self.sides - minimum(self.sides, 2 * self.hidden)
        operators = OPERATORS_PER_PRODUCT * self.products
        return LayerShard(
            weights=self.weights,
            sides=self.sides,
            elementwise=inner + 2 * self.normed,
            operators=operators,
            decode_kernels=operators,
            # Below zero for a layer that multiplies by weights which another one holds.
            other_weights=self.own_parameters - self.weights,
            other_flops=self.token_flops,
            fp8_casts=self.sides,
            lora_sides=self.lora_sides,
            prefill_elements=inner,
        )

    def saved(self, rank: RankConfig) -> SavedTensors:
        elements = self.saved_elements - (1 - rank.saves_activation) * self.saved_gates
        elements = elements - (1 - rank.input_scale) * self.saved_inputs
        cheap = self.saved_inputs * rank.input_scale
        return SavedTensors(elements, self.saved_inputs, cheap, elements, self.normed)

    def cache(self, rank: RankConfig, length: Num) -> DecodeCache:
        elements = self.state + length * self.cached
        return DecodeCache(elements, read=elements, flops=STATE_FLOPS * self.state)


@dataclass(frozen=True, kw_only=True)
class TracedAttention(Traced, kind="traced_attention"):
    """A traced layer with work for each pair of tokens."""

    heads: int
    pair_flops: float
    """FLOPs for one query and one key."""
    window: int = 0
    window_share: float = 0.0
    """The share of `pair_flops` that is spent on the last `window` tokens only."""
    selected_tokens: int = 0
    selected_share: float = 0.0
    """The share that is spent on the keys that an indexer selects, of `selected_tokens` at most."""
    window_cached: float = 0.0
    repeated: float = 0.0

    def _keys(self, seq_len: Num, *, causal: bool) -> Num:
        """Return the tokens that an average query sees or, unless `causal`, the last one."""

        def within(window: int) -> Num:
            plain = Attention(hidden=1, heads=1, kv_heads=1, head_dim=1, window=window)
            return plain.attended_keys(seq_len) if causal else plain.visible_keys(seq_len)

        limited = self.window_share * within(self.window)
        limited = limited + self.selected_share * within(self.selected_tokens)
        return limited + (1 - self.window_share - self.selected_share) * within(0)

    def flops(self, seq_len: int, *, causal: bool) -> float:
        keys = float(self._keys(seq_len, causal=causal))
        return super().flops(seq_len, causal=causal) + seq_len * self.pair_flops * keys

    def saved(self, rank: RankConfig) -> SavedTensors:
        elements = self.saved_elements + rank.repeats_kv * self.repeated
        return SavedTensors(elements, self.saved_elements, cheap=0, normed=self.normed)

    def attention_kernels(self, rank: RankConfig, seq_len: Num) -> tuple[AttentionKernel, ...]:
        depth, keys = self.pair_flops / (2 * self.heads), self._keys(seq_len, causal=True)
        return (AttentionKernel(self.heads, depth, keys, self.cached + self.window_cached),)

    def cache(self, rank: RankConfig, length: Num) -> DecodeCache:
        plain = super().cache(rank, length)
        elements = plain.elements + minimum(self.window, length) * self.window_cached
        flops = plain.flops + self._keys(length, causal=False) * self.pair_flops
        return DecodeCache(elements, read=elements, flops=flops)


@dataclass(frozen=True, kw_only=True)
class TracedExperts(Traced, kind="traced_experts"):
    """A traced layer that routes each token to `top_k` of its experts."""

    experts: int
    top_k: int
    routed_weights: int

    @property
    def active_weights(self) -> int:
        return super().active_weights + self.routed_weights * self.top_k // self.experts

    def shard(self, rank: RankConfig) -> LayerShard:
        plain, columns = super().shard(rank), self.routed_weights / (self.experts * self.hidden)
        lora_sides = self.experts * (columns + 3 * self.hidden)
        return replace(
            plain,
            decode_kernels=MLP_OPERATORS + ROUTER_DECODE_KERNELS,
            other_weights=plain.other_weights - self.routed_weights,
            prefill_elements=plain.prefill_elements + self.top_k * (columns + 3 * self.hidden),
            routing=ExpertRouting(
                self.experts, self.top_k, columns, self.routed_weights, lora_sides
            ),
        )

    def saved(self, rank: RankConfig) -> SavedTensors:
        plain = super().saved(rank)
        # Only eager code keeps each expert's output to weight it, and transformers does so twice.
        copies = rank.eager + rank.transformers_code - 1
        elements = plain.elements + copies * self.top_k * self.hidden
        # As in native experts, selective recomputation keeps one of an expert's tensors.
        one = elements / (2 + (self.saved_gates > 0) * (1 + rank.saves_activation))
        return SavedTensors(elements, one, one * rank.input_scale, elements, self.normed)
