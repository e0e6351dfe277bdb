"""The families of `ARCHITECTURES`, in which every block is attention and a feed-forward layer.

Their dimensions describe most configs. The rest, such as experts in every second layer, get a
pattern, so that no engine rebuilds them from the dimensions.
"""

from collections.abc import Callable
from dataclasses import replace

from meshwright.base.errors import InputError
from meshwright.spec.architectures import ARCHITECTURES
from meshwright.spec.families.config import ModelConfig, Reader, Shape
from meshwright.spec.families.shared import (
    FULL,
    SLIDING,
    dimensions,
    export_constants,
    full_every,
    patterned,
    qwen_expert_layers,
)
from meshwright.spec.layers.attention import Attention
from meshwright.spec.layers.experts import Experts
from meshwright.spec.layers.mlp import Mlp
from meshwright.spec.shapes import model_from_shape

MLA_NAMES = {
    "mla_q_rank": "q_lora_rank",
    "mla_kv_rank": "kv_lora_rank",
    "mla_nope_dim": "qk_nope_head_dim",
    "mla_rope_dim": "qk_rope_head_dim",
    "mla_v_dim": "v_head_dim",
}
VIT_NAMES = {"image_size": "image_size", "patch_size": "patch_size", "channels": "num_channels"}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_TOP_K = ("num_experts_per_tok", "experts_per_token")
# The `model_type`s that have the architecture of another family.
_SAME_AS = {
    "kimi_k2": "deepseek_v3",
    "ministral": "mistral",
    "exaone": "llama",
    "internlm2": "llama",
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
# A whole config.json always has these, so one that lacks them is damaged. A section may lack them.
_ESSENTIAL = {"num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"}
_ESSENTIAL |= {"n_layer", "n_embd", "n_head", "n_layers", "d_model", "n_heads", "vocab_size"}
_ESSENTIAL |= {*_EXPERTS, *_TOP_K}


def read_uniform(config: ModelConfig) -> Shape:
    family = _SAME_AS.get(config.kind, config.kind)
    features = ARCHITECTURES[family]
    if not config.prefix:
        optional = {key: value for key, value in config.defaults.items() if key not in _ESSENTIAL}
        config = replace(config, defaults=optional)
    _refuse_other_architectures(config, family)
    if features.encoder:
        return _vit(config)
    shape = dimensions(config) | {"family": family}
    if features.gated:
        shape["ffn"] = config.size("intermediate_size")
    # The defaults list a key only where the family reads it.
    bias = "bias" if config.kind == "internlm2" else "attention_bias"
    shape["attention_bias"] = _option(config, bias) and not features.qkv_bias
    shape["qk_norm"] = _option(config, "use_qk_norm")
    if features.moe:
        shape |= _experts(config, family)
    if features.mla:
        shape |= {ours: config.count(theirs) for ours, theirs in MLA_NAMES.items()}
        shape["head_dim"] = config.size("v_head_dim")
    if family == "gpt2":
        shape["positions"] = config.size("n_positions")
    if family == "mpt":
        shape["ffn"] = shape["hidden"] * config.size("expansion_ratio")
    if sliding := _sliding_layers(config, family).count(True):
        shape |= {"window": config.size("sliding_window"), "window_layers": sliding}
    return _with_irregular_layers(config, shape)


def _option(config: ModelConfig, key: str) -> bool:
    return key in config.defaults and config.flag(key)


def _refuse_other_architectures(config: ModelConfig, family: str) -> None:
    features = ARCHITECTURES[family]
    config.require_unset("per_layer_config", "add_cross_attention", "use_bidirectional_attention")
    if features.mla:
        config.require_unset("attention_bias", "mlp_bias")
    if family in ("gpt_neox", "vit") and not config.flag(
        "qkv_bias" if features.encoder else "attention_bias"
    ):
        raise config.not_understood("no attention biases")
    # transformers ignores the keys below, so only the repository's own code knows this model.
    foreign = [] if features.moe else [key for key in _EXPERTS if config.count(key) > 1]
    foreign += [key for key in ("index_topk", "hybrid_override_pattern") if config.get(key)]
    if config.get("kv_lora_rank") and not features.mla:
        foreign.append("kv_lora_rank")
    if config.get("moe_layer_freq") not in (None, 1):
        foreign.append("moe_layer_freq")
    if foreign:
        raise InputError(
            f"it sets {config.prefix}{foreign[0]}, which the {config.kind} architecture lacks",
            remedy="Correct its model_type, or write the model's shape inline.",
        )


def _vit(config: ModelConfig) -> Shape:
    return export_constants(config) | {
        "family": "vit",
        "layers": config.layers,
        "hidden": config.size("hidden_size"),
        "heads": config.size("num_attention_heads"),
        "head_dim": config.count("head_dim") or None,
        "ffn": config.count("intermediate_size") or None,
        "vocab": len(config.get("id2label") or ()) or config.count("num_labels") or 2,
        **{ours: config.size(theirs) for ours, theirs in VIT_NAMES.items()},
    }


def _expert_layers(config: ModelConfig, family: str) -> list[bool]:
    if not ARCHITECTURES[family].moe:
        return [False] * config.layers
    if family.startswith("qwen"):
        return qwen_expert_layers(config)
    dense = config.count("first_k_dense_replace") * ("first_k_dense_replace" in config.defaults)
    return [index >= dense for index in range(config.layers)]


def _experts(config: ModelConfig, family: str) -> Shape:
    own_width = "moe_intermediate_size" in config.defaults
    width = config.size("moe_intermediate_size" if own_width else "intermediate_size")
    shared = config.count("n_shared_experts") if "n_shared_experts" in config.defaults else 0
    if family == "qwen2_moe":
        shared = config.count("shared_expert_intermediate_size") // width
    return {
        "experts": config.size(*_EXPERTS),
        "top_k": config.size(*_TOP_K),
        "expert_ffn": width,
        "shared_experts": shared,
        "dense_layers": _expert_layers(config, family).count(False),
    }


def _smollm3_slides(config: ModelConfig) -> list[bool]:
    rotary = config.numbers("no_rope_layers") or [
        (index + 1) % config.size("no_rope_layer_interval") for index in range(config.layers)
    ]
    return [not each for each in rotary[: config.layers]]


def _slides_between_full(config: ModelConfig, period: int) -> list[bool]:
    return [each == SLIDING for each in full_every(period, config.layers, SLIDING)]


def _from_max_window_layers(config: ModelConfig) -> list[bool]:
    return [index >= config.count("max_window_layers") for index in range(config.layers)]


# Which layers slide, where a config has a window and lists no layer types.
_SLIDES: dict[str, Callable[[ModelConfig], list[bool]]] = {
    **dict.fromkeys(
        ("mistral", "ministral3", "mixtral", "phi3", "qwen3_moe"), lambda c: [True] * c.layers
    ),
    **dict.fromkeys(("gemma2", "gpt_oss"), lambda c: _slides_between_full(c, 2)),
    **dict.fromkeys(("qwen2", "qwen3"), _from_max_window_layers),
    "gemma3_text": lambda c: _slides_between_full(c, c.count("sliding_window_pattern") or 6),
    "qwen2_moe": lambda c: [
        index % 2 == 0 and index < c.count("max_window_layers") for index in range(c.layers)
    ],
    "smollm3": _smollm3_slides,
}


def _sliding_layers(config: ModelConfig, family: str) -> list[bool]:
    types = config.per_layer("layer_types", config.layers, (FULL, SLIDING))
    optional = family.startswith(("qwen", "smollm"))
    enabled = config.flag("use_sliding_window") or not optional
    if family not in _SLIDES or not enabled or not config.count("sliding_window"):
        return [False] * config.layers
    return [each == SLIDING for each in types] or _SLIDES[family](config)


def _with_irregular_layers(config: ModelConfig, shape: Shape) -> Shape:
    """Add a pattern to `shape` if the config has anything that the dimensions cannot say."""
    family = shape["family"]
    routed = _expert_layers(config, family)
    attention_changes: Shape = {}
    expert_changes: Shape = {}
    if family == "gpt_oss" and not config.flag("attention_bias"):
        attention_changes = {"qkv_bias": False, "out_bias": False}
    if family == "qwen2_moe":
        if not config.flag("qkv_bias"):
            attention_changes = {"qkv_bias": False}
        if (shared := config.count("shared_expert_intermediate_size")) % shape["expert_ffn"]:
            expert_changes = {"width": shared}
    mlp_bias = _option(config, "mlp_bias")
    if routed == sorted(routed) and not (attention_changes or expert_changes or mlp_bias):
        return shape
    regular = model_from_shape(shape).blocks
    mixer, mlp, experts = regular[0].layers[0], regular[0].layers[1], regular[-1].layers[1]
    if isinstance(experts, Experts):
        experts = replace(experts, **expert_changes)
    if isinstance(mlp, Mlp) and mlp_bias:
        mlp = replace(mlp, bias=True)
    mixers = dict.fromkeys((False, True), mixer)
    if isinstance(mixer, Attention):
        mixer = replace(mixer, window_share=1.0, **attention_changes)
        mixers = {False: replace(mixer, window=0), True: mixer}
    layers = zip(_sliding_layers(config, family), routed, strict=True)
    blocks = [(mixers[slides], experts if routes else mlp) for slides, routes in layers]
    return patterned(shape, family, blocks)


READERS: dict[str, Reader] = dict.fromkeys([*ARCHITECTURES, *_SAME_AS], read_uniform)
