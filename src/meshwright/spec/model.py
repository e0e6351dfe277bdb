"""A model's shape, and the parameters that follow from it."""

from dataclasses import dataclass

from meshwright.spec.architectures import ARCHITECTURES, Architecture


@dataclass(frozen=True)
class Tower:
    """The vision encoder in front of a language model."""

    layers: int
    hidden: int
    heads: int
    ffn: int
    gated: bool = False
    patches: int = 1024
    """Image patches in an average sequence: by default one 448 x 448 image in patches of 14."""
    other_parameters: int = 0
    """The patch embedding, the positions and the projector."""

    @property
    def layer_matrices(self) -> int:
        return self.hidden * (4 * self.hidden + (3 if self.gated else 2) * self.ffn)

    @property
    def parameters(self) -> int:
        # The gated towers use RMSNorm, the others LayerNorm.
        vectors = 7 * self.hidden + 2 * self.ffn if self.gated else 9 * self.hidden + self.ffn
        return self.layers * (self.layer_matrices + vectors) + self.other_parameters


@dataclass(frozen=True)
class Model:
    """A transformer. The field names are those of an inline shape and of a run table's columns."""

    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    """For a ViT, the number of classes."""
    gated: bool = True
    tied_embeddings: bool = False
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_experts: int = 0
    dense_layers: int = 0
    """Of a model with experts, the first layers, which have none."""
    mla_q_rank: int = 0
    mla_kv_rank: int = 0
    mla_nope_dim: int = 0
    mla_rope_dim: int = 0
    mla_v_dim: int = 0
    family: str = "llama"
    """transformers' `model_type`."""
    source: str = ""
    """The Hub id or folder that holds pretrained weights; empty for a bare shape."""
    positions: int = 0
    """Rows of a learned position table, as GPT-2 has."""
    attention_bias: bool = False
    """Biases on the attention projections, in a family that usually has none."""
    window: int = 0
    window_layers: int = 0
    """The layers that attend to the last `window` tokens only."""
    image_size: int = 0
    patch_size: int = 0
    channels: int = 3
    vision: Tower | None = None
    rope_theta: float = 0.0
    """This and the next two cost nothing, but some engines need them. Zero where unknown."""
    rope_scaling: float = 0.0
    norm_eps: float = 0.0

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.family]

    @property
    def fixed_seq_len(self) -> int | None:
        """A ViT's patches and its class token; None for a language model."""
        return (self.image_size // self.patch_size) ** 2 + 1 if self.patch_size else None

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers if self.experts else 0

    @property
    def qk_dim(self) -> int:
        return self.mla_nope_dim + self.mla_rope_dim if self.mla_kv_rank else self.head_dim

    @property
    def v_dim(self) -> int:
        return self.mla_v_dim if self.mla_kv_rank else self.head_dim

    @property
    def attention_matrices(self) -> int:
        """Weights of one layer's attention projections."""
        out = self.heads * self.v_dim * self.hidden
        if not self.mla_kv_rank:
            return self.hidden * self.head_dim * (self.heads + 2 * self.kv_heads) + out
        queries = self.heads * self.qk_dim
        query = (self.hidden + queries) * self.mla_q_rank or self.hidden * queries
        down = self.hidden * (self.mla_kv_rank + self.mla_rope_dim)
        up = self.mla_kv_rank * self.heads * (self.mla_nope_dim + self.mla_v_dim)
        return query + down + up + out

    def mlp_matrices(self, width: int) -> int:
        return (3 if self.gated else 2) * self.hidden * width

    def mlp_parameters(self, width: int) -> int:
        biases = (2 if self.gated else 1) * width + self.hidden
        return self.mlp_matrices(width) + biases * self.architecture.mlp_bias

    @property
    def attention_parameters(self) -> int:
        """One layer's attention, with all of the layer's norms."""
        kind = self.architecture
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        vectors = kind.norms * kind.norm_vectors * self.hidden + kind.sinks * self.heads
        vectors += {"": 0, "head": 2 * self.head_dim, "full": queries + keys}[kind.qk_norm]
        vectors += (kind.qkv_bias or self.attention_bias) * (queries + 2 * keys)
        out_bias = kind.out_bias or (self.attention_bias and self.family != "glm4_moe")
        vectors += out_bias * self.hidden + self.mla_q_rank + self.mla_kv_rank
        return self.attention_matrices + vectors

    @property
    def dense_layer_parameters(self) -> int:
        return self.attention_parameters + self.mlp_parameters(self.ffn)

    @property
    def moe_layer_parameters(self) -> int:
        """One layer with experts, but for the routed experts themselves."""
        kind = self.architecture
        router = self.experts * (self.hidden + kind.mlp_bias) + kind.shared_gate * self.hidden
        shared = self.mlp_matrices(self.shared_experts * self.expert_ffn)
        return self.attention_parameters + router + shared

    @property
    def routed_parameters(self) -> int:
        """All routed experts of one layer."""
        return self.experts * self.mlp_parameters(self.expert_ffn)

    @property
    def embedding_parameters(self) -> int:
        if tokens := self.fixed_seq_len:
            # The patch projection and its bias, the class token and the positions.
            return self.hidden * (self.channels * self.patch_size**2 + 2 + tokens)
        return self.hidden * (self.vocab + self.positions)

    @property
    def head_parameters(self) -> int:
        """The output matrix, whether or not it is tied to the embeddings."""
        return self.vocab * (self.hidden + self.architecture.encoder)

    @property
    def parameters(self) -> int:
        return (
            self.embedding_parameters
            + (self.layers - self.moe_layers) * self.dense_layer_parameters
            + self.moe_layers * (self.moe_layer_parameters + self.routed_parameters)
            + self.architecture.norm_vectors * self.hidden
            + (0 if self.tied_embeddings else self.head_parameters)
            + (self.vision.parameters if self.vision else 0)
        )
