"""What the readers share: the usual dimensions, the usual layers, and patterns made of them."""

from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from itertools import groupby
from pkgutil import iter_modules
from typing import Any

from meshwright.spec.families.config import ModelConfig, Reader, Shape
from meshwright.spec.layers.attention import Attention
from meshwright.spec.layers.interface import Layer
from meshwright.spec.model import Block
from meshwright.spec.shapes import pattern_summary

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@cache
def readers() -> dict[str, Reader]:
    """Return the reader of each `model_type`, from all the modules of this package."""
    found: dict[str, Reader] = {}
    for module in iter_modules(import_module(__package__).__path__):
        found |= getattr(import_module(f"{__package__}.{module.name}"), "READERS", {})
    return found


def dimensions(config: ModelConfig) -> Shape:
    """Return the dimensions that most decoders name alike."""
    hidden = config.size("hidden_size", "n_embd", "d_model")
    heads = config.size("num_attention_heads", "n_head", "n_heads")
    return {
        "layers": config.layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.size_or("num_key_value_heads", heads),
        "head_dim": config.size_or("head_dim", hidden // heads),
        "ffn": config.count("intermediate_size", "n_inner") or None,
        "vocab": config.size("vocab_size"),
        "tied_embeddings": config.flag("tie_word_embeddings"),
    } | export_constants(config)


def export_constants(config: ModelConfig) -> Shape:
    """Return the constants that cost nothing, and that exports pass on."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, Mapping):
        raise config.invalid("rope_parameters", "an object")
    rope = rope.get(FULL) or rope
    return {
        "rope_theta": rope.get("rope_theta") or config.get("rope_theta", "rotary_emb_base"),
        "rope_scaling": rope.get("factor"),
        "norm_eps": config.get("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
        **(_rope_scheme(rope) if rope.get("factor") else {}),
        "balance_loss": config.get("router_aux_loss_coef", "aux_loss_alpha"),
        "router_scale": config.get("routed_scaling_factor"),
        "router_groups": config.get("n_group"),
        "router_top_groups": config.get("topk_group"),
    }


def _rope_scheme(rope: Mapping[str, Any]) -> Shape:
    constants = ["beta_fast", "beta_slow", "mscale", "mscale_all_dim"]
    constants += ["low_freq_factor", "high_freq_factor"]
    return {f"rope_{key}": rope.get(key) for key in constants} | {
        "rope_type": rope.get("rope_type") or rope.get("type"),
        "rope_original_len": rope.get("original_max_position_embeddings"),
    }


def attention(shape: Shape, *, bias: bool = False, **features: Any) -> Attention:
    """Return an attention layer with the model's heads, unless `features` gives others."""
    heads = {key: shape[key] for key in ("hidden", "heads", "kv_heads", "head_dim")}
    return Attention(**heads | {"qkv_bias": bias, "out_bias": bias} | features)


def full_every(period: int, layers: int, otherwise: str) -> list[str]:
    """Return the layer types of a model in which each period ends with full attention."""
    return [otherwise if (index + 1) % period else FULL for index in range(layers)]


def qwen_expert_layers(config: ModelConfig) -> list[bool]:
    """Return whether each layer has experts, by the rule of Qwen's configs."""
    dense, step = set(config.numbers("mlp_only_layers")), config.size("decoder_sparse_step")
    return [index not in dense and (index + 1) % step == 0 for index in range(config.layers)]


def patterned(shape: Shape, family: str, blocks: Iterable[tuple[Layer, ...]]) -> Shape:
    """Return `shape` with these blocks as its pattern, and the dimensions that follow from them."""
    pattern = [Block(layers, len(list(run))) for layers, run in groupby(blocks)]
    return shape | pattern_summary(pattern) | {"family": family, "pattern": pattern}
