"""A model's shape."""

from dataclasses import dataclass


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
    gated: bool = True
    tied_embeddings: bool = False
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_experts: int = 0
    dense_layers: int = 0
    mla_q_rank: int = 0
    mla_kv_rank: int = 0
    mla_nope_dim: int = 0
    mla_rope_dim: int = 0
    mla_v_dim: int = 0
    family: str = "llama"
    """transformers' `model_type`."""
    source: str = ""
    """The Hub id or folder that holds pretrained weights; empty for a bare shape."""
