"""Vision towers. Each function takes a multimodal config and the language model's hidden size.

`other_parameters` counts all that is outside the encoder's layers: the patch embedding, the
positions, the outer norms and the projector. A tower with a fixed image size sees one image.
"""

from meshwright.spec.families.config import ModelConfig, Shape
from meshwright.spec.shapes import MOST_LAYERS

GEMMA4_IMAGE_TOKENS = 280
# The towers that transformers gives the configs that describe none.
_CLIP_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
_CLIP_LARGE |= {"num_attention_heads": 16, "patch_size": 14, "image_size": 336}


def _vision(config: ModelConfig, kind: str) -> ModelConfig:
    """Return the tower's config, for a family that lets it name its `model_type`."""
    vision = config.section("vision_config", kind)
    if (named := vision.get("model_type")) not in (None, kind):
        raise config.not_understood(f"a {named} vision tower")
    return vision


def _encoder(vision: ModelConfig) -> Shape:
    """Return the encoder's dimensions. Kimi's checkpoints prefix them with `vt_`."""
    layers = ("num_hidden_layers", "vt_num_hidden_layers", "depth")
    return {
        "layers": vision.size(*layers, limit=MOST_LAYERS),
        "hidden": vision.size("hidden_size", "vt_hidden_size"),
        "heads": vision.size("num_attention_heads", "vt_num_attention_heads", "num_heads"),
        "ffn": vision.size("intermediate_size", "vt_intermediate_size"),
    }


def _pixels(vision: ModelConfig) -> int:
    """Return the number of values in one patch."""
    channels = vision.count("num_channels", "in_channels") or 3
    return channels * vision.size("patch_size") ** 2 * (vision.count("temporal_patch_size") or 1)


def _patches(vision: ModelConfig) -> int:
    return (vision.size("image_size") // vision.size("patch_size")) ** 2


def _merger(merged: int, outputs: int) -> int:
    """Return the parameters of two biased projections, from merged patches to `outputs`."""
    return (merged + 1) * (merged + outputs)


def _projector(config: ModelConfig, hidden: int, text_hidden: int) -> int:
    """Return the parameters of LLaVA's two projections."""
    taps = config.get("vision_feature_layer")
    inputs = hidden * (len(taps) if isinstance(taps, list) else 1)
    return text_hidden * (inputs + text_hidden + 2 * config.flag("multimodal_projector_bias"))


def kimi(config: ModelConfig, text_hidden: int) -> Shape:
    vision = config.section("vision_config", "kimi_k25_vision")
    tower = _encoder(vision)
    rows, columns = vision.numbers("merge_kernel_size")
    positions = vision.size("pos_emb_height") * vision.size("pos_emb_width")
    # The patch embedding's bias and two LayerNorms make five more vectors.
    other = tower["hidden"] * (_pixels(vision) + positions + 5)
    other += _merger(tower["hidden"] * rows * columns, text_hidden)
    return tower | {"other_parameters": other}


def qwen2(config: ModelConfig, _text_hidden: int) -> Shape:
    vision = config.section("vision_config", "qwen2_vl_vision")
    hidden = vision.size("embed_dim")
    merger = _merger(hidden * vision.size("spatial_merge_size") ** 2, vision.size("hidden_size"))
    return {
        "layers": vision.size("depth"),
        "hidden": hidden,
        "heads": vision.size("num_heads"),
        "ffn": int(hidden * float(vision.get("mlp_ratio"))),
        "other_parameters": hidden * (_pixels(vision) + 2) + merger,
    }


def qwen2_5(config: ModelConfig, _text_hidden: int) -> Shape:
    vision = config.section("vision_config", "qwen2_5_vl_vision")
    tower = _encoder(vision)
    merged = tower["hidden"] * vision.size("spatial_merge_size") ** 2
    other = tower["hidden"] * (_pixels(vision) + 1)
    other += _merger(merged, vision.size("out_hidden_size"))
    return tower | {"gated": True, "other_parameters": other}


def qwen3(config: ModelConfig, _text_hidden: int) -> Shape:
    vision = config.section("vision_config", "qwen3_vl_vision")
    tower = _encoder(vision)
    merged = tower["hidden"] * vision.size("spatial_merge_size") ** 2
    merger = _merger(merged, vision.size("out_hidden_size"))
    vectors = _pixels(vision) + vision.size("num_position_embeddings") + 3
    other = tower["hidden"] * vectors + merger
    if config.kind.startswith("qwen3_vl"):
        other += len(vision.numbers("deepstack_visual_indexes")) * (merger + 2 * merged)
    return tower | {"other_parameters": other}


def gemma3(config: ModelConfig, text_hidden: int) -> Shape:
    vision = _vision(config, "siglip_vision_model")
    tower, patches = _encoder(vision), _patches(vision)
    hidden, ffn = tower["hidden"], tower["ffn"]
    other = hidden * (_pixels(vision) + patches + 4 + text_hidden)
    if vision.flag("vision_use_head"):
        # SigLIP's pooling head: a probe, an attention, a LayerNorm and an MLP.
        other += hidden * (4 * hidden + 2 * ffn + 8) + ffn
    return tower | {"patches": patches, "other_parameters": other}


def gemma4(config: ModelConfig, text_hidden: int) -> Shape | None:
    if config.get("vision_config") is None:
        return None
    vision = config.section("vision_config", "gemma4_vision")
    tower, head_dim = _encoder(vision), vision.size("head_dim")
    hidden, heads = tower["hidden"], tower["heads"]
    # Each layer has two more norms than usual, and QK norms. Its heads need not fill `hidden`.
    attention = 2 * hidden * head_dim * (heads + vision.size("num_key_value_heads"))
    if attention != 4 * hidden**2:
        raise config.not_understood("a tower whose heads do not add up to its hidden size")
    other = tower["layers"] * 2 * (hidden + head_dim)
    other += hidden * (_pixels(vision) + 2 * vision.size("position_embedding_size") + text_hidden)
    tokens = config.count("vision_soft_tokens_per_image") or GEMMA4_IMAGE_TOKENS
    patches = tokens * vision.size("pooling_kernel_size") ** 2
    return tower | {"gated": True, "bias": False, "patches": patches, "other_parameters": other}


def llama4(config: ModelConfig, text_hidden: int) -> Shape:
    vision = config.section("vision_config", "llama4_vision_model")
    tower, patches = _encoder(vision), _patches(vision) + 1
    adapter = tower["ffn"] * vision.size("projector_input_dim")
    adapter += vision.size("projector_output_dim") ** 2
    other = tower["hidden"] * (_pixels(vision) + patches + 5) + adapter
    other += vision.size("vision_output_dim") * text_hidden
    return tower | {"patches": patches, "other_parameters": other}


def mistral3(config: ModelConfig, text_hidden: int) -> Shape:
    vision = _vision(config, "pixtral")
    if config.get("vision_config") is None:
        vision = vision.with_defaults({"patch_size": 14})
    tower = _encoder(vision)
    hidden = tower["hidden"]
    other = hidden * (_pixels(vision) + 2 + hidden * config.size("spatial_merge_size") ** 2)
    other += _projector(config, hidden, text_hidden)
    return tower | {"gated": True, "bias": False, "other_parameters": other}


def llava(config: ModelConfig, text_hidden: int) -> Shape:
    vision = _vision(config, "clip_vision_model")
    if config.get("vision_config") is None:
        vision = vision.with_defaults(_CLIP_LARGE)
    tower, patches = _encoder(vision), _patches(vision) + 1
    other = tower["hidden"] * (_pixels(vision) + patches + 5)
    other += _projector(config, tower["hidden"], text_hidden)
    return tower | {"patches": patches, "other_parameters": other}
