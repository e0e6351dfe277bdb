"""Multi-head and grouped-query attention, over all earlier tokens, a sliding window or a chunk."""

from dataclasses import dataclass

from meshwright.spec.layers.interface import (
    AttentionKernel,
    DecodeCache,
    Layer,
    LayerShard,
    Num,
    RankConfig,
    SavedTensors,
    SplitLimit,
    minimum,
)

ATTENTION_OPERATORS = 8


@dataclass(frozen=True, kw_only=True)
class Attention(Layer, kind="attention"):
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = True
    rotary: bool = True
    window: int = 0
    window_share: float = 1.0
    """The share of these layers that have the `window`, if there is one."""
    chunked: bool = False
    """Whether the windows are fixed chunks of the sequence, and do not slide."""
    output_gate: bool = False
    """Whether a projection as wide as the queries gates the output."""
    kv_projections: int = 2
    """1 if one projection gives both keys and values; 0 if it uses those of an earlier layer."""
    weightless_qk_norm: bool = False
    value_norm: bool = False
    qk_norm_parameters: int = 0
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False
    """Whether it has attention sinks: one learned logit per head."""

    @property
    def depth(self) -> int:
        """A head's query and value dimensions, summed."""
        return 2 * self.head_dim

    @property
    def windowed_share(self) -> float:
        return self.window_share * (self.window > 0)

    @property
    def has_qk_norm(self) -> bool:
        return self.qk_norm_parameters + self.weightless_qk_norm > 0

    @property
    def vectors(self) -> int:
        projected = self.heads * (1 + self.output_gate) + self.kv_projections * self.kv_heads
        biases = self.qkv_bias * projected * self.head_dim
        biases = biases + self.out_bias * self.hidden + self.sinks * self.heads
        return self.norm_parameters + self.qk_norm_parameters + biases

    @property
    def active_weights(self) -> int:
        heads = self.heads * (2 + self.output_gate) + self.kv_projections * self.kv_heads
        return self.hidden * self.depth * heads // 2

    @property
    def parameters(self) -> int:
        return self.active_weights + self.vectors

    @property
    def splits(self) -> tuple[SplitLimit, ...]:
        heads, kv_heads = self.heads, self.kv_heads
        neither = f"neither of tp {{}} and {kv_heads} KV heads divides the other"
        return (
            SplitLimit("tp", heads, f"tp {{}} does not divide the {heads} attention heads"),
            SplitLimit("tp", kv_heads, neither, replicated=True),
        )

    def attended_keys(self, seq_len: Num) -> Num:
        """Return the unmasked keys of an average query."""
        window = minimum(self.window, seq_len)
        windowed, full = window * (1 - window / (2 * seq_len)), seq_len / (1 + self.causal)
        # The last chunk may be short. The divisor is kept above zero where there is no window.
        rest = seq_len % (window + (window == 0))
        in_chunks = (window * (seq_len - rest) + rest**2) / (2 * seq_len)
        windowed = windowed + self.chunked * (in_chunks - windowed)
        return self.windowed_share * windowed + (1 - self.windowed_share) * full

    def visible_keys(self, seq_len: Num) -> Num:
        """Return the keys that the last query sees."""
        return seq_len - self.windowed_share * (seq_len - minimum(self.window, seq_len))

    def flops(self, seq_len: int, *, causal: bool) -> float:
        keys = self.attended_keys(seq_len) if causal else self.visible_keys(seq_len)
        return 2.0 * seq_len * (self.active_weights + self.heads * self.depth * float(keys))

    def head_width(self, rank: RankConfig) -> Num:
        """Return the elements of a token's queries and outputs on one rank."""
        return self.heads * self.depth / rank.tp

    def kv_width(self, rank: RankConfig) -> Num:
        """Return the elements of a token's keys and values on one rank."""
        return self.kv_heads * self.depth / minimum(rank.tp, self.kv_heads)

    def shard(self, rank: RankConfig) -> LayerShard:
        heads, kv = self.head_width(rank), self.kv_width(rank)
        gate = heads * (self.output_gate / 2)
        width = heads + gate + kv * (self.kv_projections / 2)
        sides = width + 2 * self.hidden
        return LayerShard(
            weights=self.hidden * width,
            sides=sides,
            # Rotary embeddings and QK norms each read and write the queries and the keys.
            elementwise=(heads + kv) * (1.0 * self.rotary + self.has_qk_norm) + 3 * gate,
            operators=ATTENTION_OPERATORS,
            decode_kernels=ATTENTION_OPERATORS,
            other_weights=self.vectors,
            fp8_casts=sides,
            lora_sides=width + 4 * self.hidden,
        )

    def saved(self, rank: RankConfig) -> SavedTensors:
        heads, kv = self.head_width(rank), self.kv_width(rank)
        gate, own_kv = heads * (self.output_gate / 2), kv * (self.kv_projections > 0)
        return SavedTensors(
            # A gate keeps its sigmoid and the gated output.
            elements=heads + own_kv + rank.repeats_kv * (heads - own_kv) + 2 * gate,
            product_outputs=heads + own_kv / 2 + gate,
            cheap=0,
            normed=(heads + own_kv) * (self.has_qk_norm / 2) + own_kv * (self.value_norm / 2),
        )

    def attention_kernels(self, rank: RankConfig, seq_len: Num) -> tuple[AttentionKernel, ...]:
        keys = self.attended_keys(seq_len)
        return (AttentionKernel(self.heads / rank.tp, self.depth, keys, self.kv_width(rank)),)

    def cache(self, rank: RankConfig, length: Num) -> DecodeCache:
        keys = self.visible_keys(length)
        read = keys * self.kv_width(rank)
        elements = read * (self.kv_projections > 0)
        return DecodeCache(elements, read=read, flops=2 * keys * self.head_width(rank))
