"""Families whose attention selects or compresses its keys: DeepSeek V3.2 and V4, and GLM-5.

Each reader returns an inline shape with a pattern, whose numbers `model_from_shape` checks.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from meshwright.base.errors import InputError
from meshwright.spec.families.config import ModelConfig, Reader, Shape
from meshwright.spec.families.shared import SLIDING, export_constants

SELECTED, COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"
_TYPES_BY_RATIO = {0: SLIDING, 4: SELECTED, 128: COMPRESSED}
_INDEXER_LETTERS = {"F": "full", "S": "shared"}


def _sizes(config: ModelConfig, **keys: str) -> Shape:
    return {ours: config.size(theirs) for ours, theirs in keys.items()}


def _decoded(config: ModelConfig, key: str, layers: int, names: Mapping[Any, str]) -> list[str]:
    """Return the layer types of a key that has a number or a letter for each layer."""
    codes = config.get(key) if isinstance(config.get(key), str) else config.numbers(key)
    if len(codes) < layers or not set(codes[:layers]) <= names.keys():
        raise config.invalid(key, f"{' or '.join(map(str, names))} for each of the {layers} layers")
    return [names[code] for code in codes[:layers]]


def _dimensions(config: ModelConfig, unsupported: str) -> Shape:
    config.require_unset(unsupported, "per_layer_config")
    return {
        "family": config.kind,
        "layers": config.layers,
        "tied_embeddings": config.flag("tie_word_embeddings"),
        "experts": config.size("num_experts", "num_local_experts", "n_routed_experts"),
        **_sizes(config, hidden="hidden_size", heads="num_attention_heads", vocab="vocab_size"),
        **_sizes(config, top_k="num_experts_per_tok", expert_ffn="moe_intermediate_size"),
    } | export_constants(config)


def _experts(shape: Shape) -> Shape:
    width = shape["expert_ffn"]
    routed = {"experts": shape["experts"], "top_k": shape["top_k"], "expert_width": width}
    return {"kind": "experts", "width": shape["shared_experts"] * width} | routed


def _indexer(config: ModelConfig) -> Shape:
    return _sizes(config, index_heads="index_n_heads", index_dim="index_head_dim")


def _with_pattern(shape: Shape, blocks: list[list[Shape]]) -> Shape:
    pattern = [
        {"layers": [each | {"hidden": shape["hidden"]} for each in layers], "repeats": len([*run])}
        for layers, run in groupby(blocks)
    ]
    return shape | {"pattern": pattern}


def _sparse_latent(config: ModelConfig) -> Shape:
    shape = _dimensions(config, "attention_bias") | _sizes(config, ffn="intermediate_size")
    shape["shared_experts"] = config.count("n_shared_experts")
    layers, heads = shape["layers"], shape["heads"]
    latent = _sizes(config, q_rank="q_lora_rank", kv_rank="kv_lora_rank")
    latent |= _sizes(config, nope_dim="qk_nope_head_dim", rope_dim="qk_rope_head_dim")
    shape |= {f"mla_{key}": size for key, size in latent.items()}
    shape |= _sizes(config, mla_v_dim="v_head_dim")
    attention = {"kind": "sparse_attention", "heads": heads, "kv_heads": heads} | latent
    attention |= _sizes(config, head_dim="v_head_dim", top_keys="index_topk")
    mixers = {"full": attention | _indexer(config), "shared": attention}
    indexers = _glm_indexers(config, layers) if shape["family"] == "glm_moe_dsa" else None
    feed_forward = {"dense": {"kind": "mlp", "width": shape["ffn"]}, "sparse": _experts(shape)}
    dense = config.count("first_k_dense_replace")
    usual = ["dense" if index < dense else "sparse" for index in range(layers)]
    types = config.per_layer("mlp_layer_types", layers, feed_forward) or usual
    shape["dense_layers"] = types.count("dense")
    pairs = zip(indexers or ["full"] * layers, types, strict=True)
    return _with_pattern(shape, [[mixers[a], feed_forward[b]] for a, b in pairs])


def _glm_indexers(config: ModelConfig, layers: int) -> list[str]:
    """Return for each layer whether it has an indexer ("full") or reuses one's ("shared")."""
    key = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
    if isinstance(config.get(key), str):
        types = _decoded(config, key, layers, _INDEXER_LETTERS)
    elif not (types := config.per_layer(key, layers, _INDEXER_LETTERS.values())):
        period = config.count("index_topk_freq") or 1
        offset = config.with_defaults({"index_skip_topk_offset": 2}).count("index_skip_topk_offset")
        types = ["shared" if max(n - offset + 1, 0) % period else "full" for n in range(layers)]
    if types[0] == "shared":
        raise InputError("its first layer shares an indexer, but no earlier layer has one")
    return types


def _deepseek_v4(config: ModelConfig) -> Shape:
    # transformers builds one shared expert whatever the config says. A layer that routes by hash
    # has a router's weights too, and does the same work.
    shape = _dimensions(config, "mlp_bias") | {"kv_heads": 1, "shared_experts": 1}
    shape |= _sizes(config, head_dim="head_dim", ffn="moe_intermediate_size")
    windowed: Shape = {"kind": "compressed_attention", "heads": shape["heads"]}
    windowed |= _sizes(config, head_dim="head_dim", window="sliding_window", q_rank="q_lora_rank")
    windowed |= _sizes(config, out_groups="o_groups", out_rank="o_lora_rank")
    if shape["heads"] * shape["head_dim"] % windowed["out_groups"]:
        raise config.invalid("o_groups", "a divisor of the heads' width")
    selecting = _indexer(config) | _sizes(config, top_keys="index_topk")
    mixers = {
        SLIDING: windowed,
        COMPRESSED: windowed | {"rate": _rate(config, COMPRESSED, "compress_rate_hca")},
        SELECTED: windowed | {"rate": _rate(config, SELECTED, "compress_rate_csa")} | selecting,
    }
    streams = {"kind": "hyper_connection"} | _sizes(config, streams="hc_mult")
    mix = streams | {"sinkhorn_steps": config.count("hc_sinkhorn_iters")}
    types = _v4_layer_types(config, shape["layers"])
    blocks = [[mix, mixers[each], mix, _experts(shape)] for each in types]
    blocks[-1].append(streams | {"final": True})
    return _with_pattern(shape, blocks)


def _rate(config: ModelConfig, layer_type: str, older_key: str) -> int:
    if config.get(older_key) is not None:
        return config.size(older_key)
    usual = {name: ratio for ratio, name in _TYPES_BY_RATIO.items()}
    return config.section("compress_rates", "").with_defaults(usual).size(layer_type)


def _v4_layer_types(config: ModelConfig, layers: int) -> list[str]:
    if config.get("layer_types"):
        return config.per_layer("layer_types", layers, _TYPES_BY_RATIO.values())
    if config.get("compress_ratios") is None:
        return [SELECTED if index > 2 and index % 2 else COMPRESSED for index in range(layers)]
    return _decoded(config, "compress_ratios", layers, _TYPES_BY_RATIO)


READERS: dict[str, Reader] = {
    "deepseek_v32": _sparse_latent,
    "glm_moe_dsa": _sparse_latent,
    "deepseek_v4": _deepseek_v4,
}
