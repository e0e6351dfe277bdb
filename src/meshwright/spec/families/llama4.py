"""Llama 4's language model: chunked attention and experts, each in a pattern of its own."""

from meshwright.spec.families.config import ModelConfig, Reader, Shape
from meshwright.spec.families.shared import FULL, attention, dimensions, patterned
from meshwright.spec.layers.experts import Experts
from meshwright.spec.layers.mlp import Mlp

CHUNKED = "chunked_attention"


def _llama4_text(config: ModelConfig) -> Shape:
    config.require_unset("per_layer_config")
    shape = dimensions(config) | {"ffn": config.size("intermediate_size_mlp")}
    hidden, layers, chunk = shape["hidden"], shape["layers"], config.count("attention_chunk_size")
    # Despite its name, `no_rope_layers` marks the layers that have rotary embeddings.
    rotary = config.numbers("no_rope_layers") or [
        (index + 1) % config.size("no_rope_layer_interval") for index in range(layers)
    ]
    if len(rotary) < layers:
        raise config.invalid("no_rope_layers", f"a list for {layers} layers")
    types = config.per_layer("layer_types", layers, (FULL, CHUNKED)) or [
        CHUNKED if each else FULL for each in rotary
    ]
    routed = set(config.numbers("moe_layers"))
    if config.get("moe_layers") is None:
        step = config.size("interleave_moe_layer_step")
        routed = set(range(step - 1, layers, step))
    mlp = Mlp(hidden=hidden, width=shape["ffn"])
    experts = Experts(
        hidden=hidden,
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        expert_width=config.size("intermediate_size"),
        width=config.size("intermediate_size"),
        dense_in_transformers=True,
    )
    blocks = []
    for index in range(layers):
        chunked = types[index] == CHUNKED and chunk > 0
        mixer = attention(
            shape,
            bias=config.flag("attention_bias"),
            rotary=bool(rotary[index]),
            weightless_qk_norm=bool(rotary[index]) and config.flag("use_qk_norm"),
            window=chunk if chunked else 0,
            chunked=chunked,
        )
        blocks.append((mixer, experts if index in routed else mlp))
    return patterned(shape, config.kind, blocks)


READERS: dict[str, Reader] = {"llama4_text": _llama4_text}
