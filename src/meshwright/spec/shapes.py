"""Building a checked `Model` from a shape: a mapping of dimensions, some left to defaults."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, asdict, fields, replace
from itertools import cycle, islice
from typing import Any, TypeVar

from meshwright.base.errors import InputError, unknown
from meshwright.spec.architectures import ARCHITECTURES, architecture_of
from meshwright.spec.layers.attention import Attention
from meshwright.spec.layers.ends import Tower
from meshwright.spec.layers.experts import Experts
from meshwright.spec.layers.interface import Layer, layer_kind
from meshwright.spec.model import Block, Model
from meshwright.spec.quantisation import Quantisation, named_quantisation

Kind = TypeVar("Kind", bound=Layer)
LARGEST_DIMENSION = 2**24
LARGEST_COUNT = 2**40
MOST_LAYERS = 4096
_MLA = ("mla_kv_rank", "mla_nope_dim", "mla_rope_dim", "mla_v_dim")
_OUTSIDE_PATTERN = {"name", "source", "layers", "vocab", "tied_embeddings", "vision", "pattern"}
_OUTSIDE_PATTERN |= {"labels", "head_bias", "rope_theta", "rope_scaling", "norm_eps"}
EXPERT_KEYS = ("top_k", "expert_ffn", "shared_experts", "dense_layers")


def model_from_shape(shape: Mapping[str, Any]) -> Model:
    """Return the model of an inline shape, or of `dataclasses.asdict(model)`."""
    given = _typed(shape, Model)
    _require(given, ("layers", "hidden", "heads"), "a model's shape")
    family = given.setdefault("family", _family_for(given))
    if family not in ARCHITECTURES and not given.get("pattern"):
        raise unknown("model family", family, ARCHITECTURES)
    if given.get("vision"):
        tower = _typed(given["vision"], Tower)
        _require(tower, ("layers", "hidden", "heads", "ffn"), "a vision tower")
        given["vision"] = Tower(**tower)
    values = _defaults(given) | given
    _require(values, ("kv_heads", "head_dim", "vocab"), "a model's shape")
    model = Model(**values)
    _check(model)
    return model


def reshape(model: Model, changes: Mapping[str, Any]) -> Model:
    """Return `model` with some dimensions changed. Its pretrained weights no longer apply."""
    shape = asdict(model)
    changed = _typed(changes, Model)
    if model.vision and "vision" in changed:
        changed["vision"] = shape["vision"] | dict(changed["vision"])
    if changed.keys() - {"name", "source", "quantisation"}:
        shape |= {"source": "", "quantisation": None}
    routing: dict[str, Any] = {key: changed[key] for key in ("experts", "top_k") if key in changed}
    has_experts = any(_first(Experts, block) for block in model.pattern)
    free = _OUTSIDE_PATTERN | {"quantisation"} | (routing.keys() if has_experts else set())
    if model.pattern and (fixed := changed.keys() - free):
        raise InputError(
            f"{model.name} lists its layers one by one, so its {min(fixed)} cannot be changed",
            remedy="Change it in a copy of the model's config.json.",
        )
    pattern = [_with_routing(block, routing) for block in model.pattern]
    shape["pattern"] = pattern
    if layers := changed.get("layers"):
        shape["pattern"] = _first_blocks(pattern, layers)
        shape["window_layers"] = model.window_layers * layers // model.layers
        shape["dense_layers"] = min(model.dense_layers, layers)
        if pattern and not model.traced:
            shape |= pattern_summary(shape["pattern"])
    if changed.keys() & {"hidden", "heads"} and model.heads * model.head_dim == model.hidden:
        del shape["head_dim"]
    if "heads" in changed and model.kv_heads == model.heads:
        del shape["kv_heads"]
    return model_from_shape(shape | changed)


def pattern_from_shape(shape: object) -> list[Block]:
    """Return the checked blocks of a `pattern`, as users write it and plans store it."""
    if not isinstance(shape, list | tuple):
        raise InputError(f"the model's pattern must be a list of blocks, not {shape!r}")
    return [_block(block) for block in shape]


def pattern_summary(pattern: Sequence[Block]) -> dict[str, int]:
    """Return the dimensions that the planner and the engines read in place of a pattern."""
    summary = {"layers": 0, "window_layers": 0}
    summary |= dict.fromkeys(("experts", *EXPERT_KEYS), 0)
    for block in pattern:
        summary["layers"] += block.repeats
        if (attention := _first(Attention, block)) and attention.windowed_share:
            summary["window"] = attention.window
            summary["window_layers"] += round(block.repeats * attention.windowed_share)
        if experts := _first(Experts, block):
            summary |= {"experts": experts.experts, "top_k": experts.top_k}
            summary["expert_ffn"] = experts.expert_width
            summary["shared_experts"] = experts.width // experts.expert_width
        else:
            summary["dense_layers"] += block.repeats
    return summary if summary["experts"] else summary | {"dense_layers": 0}


def _first(kind: type[Kind], block: Block) -> Kind | None:
    return next((layer for layer in block.layers if isinstance(layer, kind)), None)


def _with_routing(block: Block, routing: Mapping[str, Any]) -> Block:
    layers = (replace(x, **routing) if isinstance(x, Experts) else x for x in block.layers)
    return replace(block, layers=tuple(layers))


def _layer(shape: object) -> Layer:
    if not isinstance(shape, Mapping) or "kind" not in shape:
        raise InputError(f"a layer must be a shape with a kind, not {shape!r}")
    kind = layer_kind(str(shape["kind"]))
    given = _typed(shape, kind)
    name = given.pop("kind")
    needed = tuple(each.name for each in fields(kind) if each.init and each.default is MISSING)
    _require(given, needed, f"a layer of kind {name}")
    return kind(**given)


def _block(shape: object) -> Block:
    if isinstance(shape, Block):
        return shape
    if not isinstance(shape, Mapping) or not isinstance(shape.get("layers"), list | tuple):
        raise InputError(f"a block of the model's pattern must list its layers, not {shape!r}")
    layers = tuple(map(_layer, shape["layers"]))
    block = Block(layers, **_typed({**shape, "layers": None}, Block))
    _require(vars(block), ("layers", "repeats"), "a block of the model's pattern")
    return block


def _first_blocks(pattern: Sequence[Block], count: int) -> list[Block]:
    """Return the first `count` blocks of a pattern, repeating it if it is too short."""
    singles = [replace(block, repeats=1) for block in pattern for _ in range(block.repeats)]
    return list(islice(cycle(singles), count))


def _typed(shape: Mapping[str, Any], target: type) -> dict[str, Any]:
    """Return the values of `shape`, checked against the types of the dataclass's fields."""
    types = {field.name: field.type for field in fields(target)}
    typed: dict[str, Any] = {}
    for key, value in shape.items():
        if key not in types:
            raise unknown("model key", str(key), types)
        if value is None:
            continue
        if key == "vision":
            if not isinstance(value, Mapping):
                raise InputError(f"the model's vision must be a shape, not {value!r}")
            typed[key] = value
        elif key == "quantisation":
            typed[key] = _quantisation(value)
        elif key == "pattern":
            typed[key] = tuple(pattern_from_shape(value))
        elif types[key] is str:
            typed[key] = str(value)
        elif types[key] in (float, float | None):
            typed[key] = _real(key, value)
        elif types[key] is bool:
            if value not in (0, 1):
                raise InputError(f"the model's {key} must be true or false, not {value!r}")
            typed[key] = bool(value)
        else:
            typed[key] = _dimension(key, value)
    return typed


def _quantisation(value: object) -> Quantisation | None:
    if isinstance(value, Quantisation):
        return value
    if not isinstance(value, Mapping):
        return None if value == "none" else named_quantisation(str(value))
    given: dict[str, Any] = {"method": "custom"} | _typed(value, Quantisation)
    for key, bits in given.items():
        if isinstance(bits, float) and bits and not 1 <= bits <= 32:
            raise InputError(f"the model's {key} must be from 1 to 32, not {bits:g}")
    return Quantisation(**given)


def _real(key: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise InputError(f"the model's {key} must be a number, not {value!r}")


def _dimension(key: str, value: object) -> int:
    limit = MOST_LAYERS if key == "layers" else LARGEST_DIMENSION
    if key.endswith(("parameters", "weights", "flops")):
        limit = LARGEST_COUNT
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not (
        isinstance(value, int | float) and 0 <= value <= limit and value % 1 == 0
    ):
        raise InputError(f"the model's {key} must be a whole number up to {limit}, not {value!r}")
    return int(value)


def _require(values: Mapping[str, Any], keys: tuple[str, ...], what: str) -> None:
    if missing := [key for key in keys if not values.get(key)]:
        raise InputError(f"{what} needs {' and '.join(missing)}, above zero")


def _family_for(given: Mapping[str, Any]) -> str:
    if given.get("pattern"):
        return "custom"
    if given.get("patch_size") or given.get("image_size"):
        return "vit"
    if given.get("mla_kv_rank"):
        return "deepseek_v3"
    if given.get("experts"):
        plain = not (given.get("shared_experts") or given.get("dense_layers"))
        return "mixtral" if plain else "glm4_moe"
    return "llama" if given.get("gated", True) else "gpt2"


def shape_name(family: str, layers: int, hidden: int) -> str:
    """Return the name that a model gets when it is given by its shape alone."""
    return f"{family}-{layers}x{hidden}"


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    kind = architecture_of(given["family"])
    hidden, heads = given["hidden"], given["heads"]
    if hidden % heads and not (given.get("head_dim") or given.get("mla_kv_rank")):
        raise InputError(
            f"the model's {heads} heads do not divide its hidden size of {hidden}",
            remedy="Change one of them, or give head_dim.",
        )
    gated = given.get("gated", kind.gated)
    ffn = given.get("ffn", 16 * math.ceil(hidden / 6) if gated else 4 * hidden)
    defaults = {
        "name": shape_name(given["family"], given["layers"], hidden),
        "kv_heads": heads,
        "head_dim": given.get("mla_v_dim") or hidden // heads,
        "ffn": ffn,
        "vocab": 1000 if kind.encoder else 32000,
        "gated": gated,
        "tied_embeddings": kind.tied,
    }
    if given.get("experts"):
        defaults |= {"top_k": min(2, given["experts"]), "expert_ffn": ffn}
    if given.get("window"):
        defaults |= {"window_layers": given["layers"]}
    if kind.encoder:
        defaults |= {"image_size": 224, "patch_size": 16}
    if given["family"] == "gpt2":
        defaults |= {"positions": 2048}
    return defaults


def _check(model: Model) -> None:
    values, kind = vars(model), model.architecture
    if model.pattern and (listed := sum(block.repeats for block in model.pattern)) != model.layers:
        raise InputError(f"the model's pattern has {listed} layers, not {model.layers}")
    for block in model.pattern:
        if others := {layer.hidden for layer in block.layers} - {model.hidden}:
            raise InputError(f"a layer's hidden is {min(others)}, and the model's {model.hidden}")
    if model.heads % model.kv_heads:
        raise InputError(f"{model.kv_heads} KV heads do not divide {model.heads} attention heads")
    if model.moe_layers < model.layers and not model.pattern:
        _require(values, ("ffn",), "a model with dense layers")
    if model.experts:
        _require(values, ("top_k", "expert_ffn"), "a model with experts")
    elif stray := [key for key in EXPERT_KEYS if values[key]]:
        raise InputError(f"the model has {stray[0]} but no experts")
    if kind.mla or model.mla_q_rank or any(values[key] for key in _MLA):
        _require(values, _MLA, "latent attention")
    if model.window_layers:
        _require(values, ("window",), "a model with window_layers")
    if kind.encoder:
        _require(values, ("image_size", "patch_size", "channels"), "a ViT")
    for part, whole in (
        ("top_k", "experts"),
        ("dense_layers", "layers"),
        ("window_layers", "layers"),
        ("patch_size", "image_size"),
    ):
        if values[part] > values[whole]:
            raise InputError(
                f"the model's {part} of {values[part]} exceeds its {whole} of {values[whole]}"
            )
    for has, allowed, what in (
        (model.labels, not kind.encoder, "labels; its classes are its vocab"),
        (model.experts, kind.moe or model.pattern, "experts"),
        (model.mla_kv_rank, kind.mla or model.pattern, "latent attention"),
        (model.patch_size, kind.encoder, "image patches"),
    ):
        if has and not allowed:
            raise InputError(
                f"the {model.family} family has no {what}",
                remedy="Leave `family` out, and one is chosen that suits the shape.",
            )
