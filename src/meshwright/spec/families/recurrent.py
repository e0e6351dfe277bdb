"""Families with recurrent layers: Qwen3-Next, Qwen3.5, MiniMax-01, Nemotron-H and Mamba 2."""

from dataclasses import replace

from meshwright.base.errors import InputError
from meshwright.spec.families.config import ModelConfig, Reader, Shape
from meshwright.spec.families.shared import (
    FULL,
    LINEAR,
    attention,
    dimensions,
    export_constants,
    full_every,
    patterned,
    qwen_expert_layers,
)
from meshwright.spec.layers.experts import Experts
from meshwright.spec.layers.interface import Layer
from meshwright.spec.layers.latent_experts import LatentExperts
from meshwright.spec.layers.linear_attention import GatedDelta, LinearAttention, Mamba2
from meshwright.spec.layers.mlp import Mlp
from meshwright.spec.shapes import MOST_LAYERS

_NEMOTRON_LETTERS = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}


def _qwen(config: ModelConfig) -> Shape:
    config.require_unset("per_layer_config")
    shape = dimensions(config)
    hidden, layers = shape["hidden"], shape["layers"]
    mixers = {
        FULL: attention(
            shape,
            bias=config.flag("attention_bias"),
            qk_norm_parameters=2 * shape["head_dim"],
            output_gate=True,
        ),
        LINEAR: GatedDelta(
            hidden=hidden,
            heads=config.size("linear_num_value_heads"),
            head_dim=config.size("linear_value_head_dim"),
            key_heads=config.size("linear_num_key_heads"),
            key_dim=config.size("linear_key_head_dim"),
            conv_kernel=config.size("linear_conv_kernel_dim"),
        ),
    }
    period = config.count("full_attention_interval") or 4
    types = config.per_layer("layer_types", layers, mixers) or full_every(period, layers, LINEAR)
    routed = [config.kind == "qwen3_5_moe_text"] * layers
    if config.kind == "qwen3_next" and config.count("num_experts"):
        routed = qwen_expert_layers(config)
    feed_forward: dict[bool, Layer] = {}
    if not all(routed):
        feed_forward[False] = Mlp(hidden=hidden, width=config.size("intermediate_size"))
    if any(routed):
        feed_forward[True] = Experts(
            hidden=hidden,
            experts=config.size("num_experts"),
            top_k=config.size("num_experts_per_tok"),
            expert_width=config.size("moe_intermediate_size"),
            width=config.count("shared_expert_intermediate_size"),
            shared_gate=True,
        )
    blocks = [(mixers[t], feed_forward[routes]) for t, routes in zip(types, routed, strict=True)]
    return patterned(shape, config.kind, blocks)


def _minimax(config: ModelConfig) -> Shape:
    config.require_unset("per_layer_config")
    shape = dimensions(config)
    hidden, heads, head_dim = shape["hidden"], shape["heads"], shape["head_dim"]
    mixers = {
        FULL: attention(shape, window=config.count("sliding_window")),
        LINEAR: LinearAttention(
            hidden=hidden,
            heads=heads,
            head_dim=head_dim,
            key_heads=heads,
            key_dim=head_dim,
            chunk=config.size("block_size"),
        ),
    }
    types = config.per_layer("layer_types", config.layers, mixers) or [
        LINEAR if index % 2 else FULL for index in range(config.layers)
    ]
    experts = Experts(
        hidden=hidden,
        experts=config.size("num_local_experts", "num_experts"),
        top_k=config.size("num_experts_per_tok"),
        expert_width=config.size("intermediate_size"),
    )
    return patterned(shape, config.kind, [(mixers[each], experts) for each in types])


def _nemotron_types(config: ModelConfig) -> list[str]:
    """Return the layer types. As in transformers, they overrule `num_hidden_layers`."""
    key = "layer_types" if config.get("layer_types") else "layers_block_type"
    if listed := config.get(key):
        types = config.per_layer(key, len(listed), _NEMOTRON_LETTERS.values())
    else:
        letters = config.get("hybrid_override_pattern")
        if letters is None:
            letters = "ME*-"
            if config.count("num_hidden_layers", limit=MOST_LAYERS) > len(letters):
                raise InputError(f"it lacks {config.prefix}hybrid_override_pattern")
        if not letters or not isinstance(letters, str) or set(letters) - _NEMOTRON_LETTERS.keys():
            raise config.invalid("hybrid_override_pattern", "made of M, E, * and -")
        types = [_NEMOTRON_LETTERS[letter] for letter in letters]
    if len(types) > MOST_LAYERS:
        raise InputError(f"it lists {len(types)} layers, more than the limit of {MOST_LAYERS}")
    return types


def _nemotron_experts(config: ModelConfig, hidden: int) -> Experts:
    config.require_unset("mlp_bias")
    shape: Shape = {
        "hidden": hidden,
        "experts": config.size("n_routed_experts", "num_local_experts"),
        "top_k": config.size("num_experts_per_tok"),
        "expert_width": config.size("moe_intermediate_size"),
        "width": config.count("moe_shared_expert_intermediate_size")
        or config.size("intermediate_size"),
        "gated": False,
    }
    if latent := config.count("moe_latent_size"):
        return LatentExperts(latent=latent, **shape)
    return Experts(**shape)


def _nemotron_h(config: ModelConfig) -> Shape:
    config.require_unset("per_layer_config")
    types = _nemotron_types(config)
    shape = dimensions(replace(config, given={**config.given, "num_hidden_layers": len(types)}))
    hidden, old_bias = shape["hidden"], "mamba_conv_bias" in config.given
    layers: dict[str, Layer] = {
        FULL: attention(shape, rotary=False),
        LINEAR: Mamba2(
            hidden=hidden,
            heads=config.size("mamba_num_heads"),
            head_dim=config.size("mamba_head_dim"),
            key_heads=config.size("mamba_n_groups", "n_groups"),
            key_dim=config.size("ssm_state_size"),
            conv_kernel=config.size("mamba_d_conv", "conv_kernel"),
            chunk=config.size("mamba_chunk_size", "chunk_size"),
            conv_bias=config.flag("mamba_conv_bias" if old_bias else "use_conv_bias"),
            bias=config.flag("use_bias"),
        ),
    }
    if "mlp" in types:
        width = config.size("intermediate_size")
        layers["mlp"] = Mlp(hidden=hidden, width=width, gated=False, bias=config.flag("mlp_bias"))
    if "moe" in types:
        layers["moe"] = _nemotron_experts(config, hidden)
    # transformers never ties this family's embeddings.
    shape |= {"gated": False, "tied_embeddings": False}
    return patterned(shape, config.kind, [(layers[each],) for each in types])


def _mamba2(config: ModelConfig) -> Shape:
    config.require_unset("per_layer_config")
    mixer = Mamba2(
        hidden=config.size("hidden_size"),
        heads=config.size("num_heads"),
        head_dim=config.size("head_dim"),
        key_heads=config.size("n_groups"),
        key_dim=config.size("state_size"),
        conv_kernel=config.size("conv_kernel"),
        chunk=config.size("chunk_size"),
        conv_bias=config.flag("use_conv_bias"),
        bias=config.flag("use_bias"),
    )
    if mixer.value_width != config.get("expand") * mixer.hidden:
        raise InputError("its num_heads x head_dim must equal its expand x hidden_size")
    shape = export_constants(config) | {
        "hidden": mixer.hidden,
        "heads": mixer.heads,
        "head_dim": mixer.head_dim,
        "vocab": config.size("vocab_size"),
        "tied_embeddings": config.flag("tie_word_embeddings"),
    }
    return patterned(shape, config.kind, [(mixer,)] * config.layers)


READERS: dict[str, Reader] = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _qwen),
    "minimax": _minimax,
    "nemotron_h": _nemotron_h,
    "mamba2": _mamba2,
}
