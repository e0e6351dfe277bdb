"""Gemma 4's language model, whose sliding and full layers have heads of different sizes."""

from collections.abc import Mapping
from math import gcd

from meshwright.spec.families.config import ModelConfig, Reader, Shape
from meshwright.spec.families.shared import (
    FULL,
    SLIDING,
    attention,
    dimensions,
    full_every,
    patterned,
)
from meshwright.spec.layers.experts import Experts
from meshwright.spec.layers.interface import Layer
from meshwright.spec.layers.layer_embedding import LayerEmbedding
from meshwright.spec.layers.mlp import Mlp

FULL_ATTENTION_PERIOD, GLOBAL_HEAD_DIM = 6, 512
EXPERT_NORMS = 6
"""Before and after both the MLP and the experts, before the router, and after their sum."""


def _gemma4_text(config: ModelConfig) -> Shape:
    if config.get("use_bidirectional_attention") == "all":
        raise config.not_understood("bidirectional attention")
    shape = dimensions(config)
    layers = shape["layers"]
    types = config.per_layer("layer_types", layers, (FULL, SLIDING))
    types = types or full_every(FULL_ATTENTION_PERIOD, layers, SLIDING)
    types[-1] = FULL  # transformers enforces this.
    heads = _heads_by_layer(config, shape, types)
    first_sharing = layers - config.count("num_kv_shared_layers", limit=layers)
    blocks = []
    for index, (layer_type, (kv_heads, head_dim)) in enumerate(zip(types, heads, strict=True)):
        shares_kv = index >= first_sharing
        keys_are_values = layer_type == FULL and config.flag("attention_k_eq_v")
        mixer = attention(
            shape,
            bias=config.flag("attention_bias"),
            kv_heads=kv_heads,
            head_dim=head_dim,
            norms=2,
            window=config.size("sliding_window") if layer_type == SLIDING else 0,
            qk_norm_parameters=head_dim if shares_kv else 2 * head_dim,
            value_norm=True,
            kv_projections=0 if shares_kv else 2 - keys_are_values,
        )
        doubled = shares_kv and config.flag("use_double_wide_mlp")
        mlp = _feed_forward(config, config.size("intermediate_size") * (1 + doubled))
        blocks.append((mixer, mlp, *_layer_embedding(config, first=index == 0)))
    # Engines that cannot copy KV heads need a tp that divides those of every layer.
    shape["kv_heads"] = gcd(*(kv_heads for kv_heads, _ in heads))
    return patterned(shape, config.kind, blocks)


def _heads_by_layer(config: ModelConfig, shape: Shape, types: list[str]) -> list[tuple[int, int]]:
    """Return each layer's number of KV heads and their size."""
    kv_heads, head_dim = shape["kv_heads"], shape["head_dim"]
    if "per_layer_config" not in config.given:
        global_heads = config.count("num_global_key_value_heads") * config.flag("attention_k_eq_v")
        full = (global_heads or kv_heads, config.count("global_head_dim") or GLOBAL_HEAD_DIM)
        return [full if each == FULL else (kv_heads, head_dim) for each in types]
    heads = [(kv_heads, head_dim)] * len(types)
    overrides = config.section("per_layer_config", config.kind)
    for key, changes in overrides.given.items():
        if not str(key).isdecimal() or not isinstance(changes, Mapping):
            raise config.invalid("per_layer_config", "an object of changes by layer number")
        layer = ModelConfig(config.kind, changes, prefix=f"{overrides.prefix}{key}.")
        if others := changes.keys() - {"num_key_value_heads", "head_dim"}:
            raise config.not_understood(layer.prefix + min(others))
        if int(key) < len(types):
            own_heads, own_dim = layer.count("num_key_value_heads"), layer.count("head_dim")
            heads[int(key)] = (own_heads or kv_heads, own_dim or head_dim)
    return heads


def _feed_forward(config: ModelConfig, width: int) -> Layer:
    hidden = config.size("hidden_size")
    if not config.flag("enable_moe_block"):
        return Mlp(hidden=hidden, width=width, norms=2)
    return Experts(
        hidden=hidden,
        width=width,
        norms=EXPERT_NORMS,
        experts=config.size("num_experts"),
        top_k=config.size("top_k_experts"),
        expert_width=config.size("moe_intermediate_size"),
        expert_scales=True,
    )


def _layer_embedding(config: ModelConfig, *, first: bool) -> list[Layer]:
    if not (width := config.count("hidden_size_per_layer_input")):
        return []
    hidden, rows = config.size("hidden_size"), config.size("vocab_size_per_layer_input")
    return [LayerEmbedding(hidden=hidden, width=width, rows=rows, holds_shared_norm=first)]


READERS: dict[str, Reader] = {"gemma4_text": _gemma4_text}
