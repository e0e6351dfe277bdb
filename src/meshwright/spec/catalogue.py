"""Finding a model: by catalogue name, by size, in a folder, on the Hub, or written inline."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError, nearest
from meshwright.base.files import read_json
from meshwright.base.units import MIB
from meshwright.spec.hf_config import model_from_config
from meshwright.spec.listed_models import find_listed
from meshwright.spec.listed_models import model_names as model_names
from meshwright.spec.model import Model
from meshwright.spec.shapes import model_from_shape, reshape
from meshwright.spec.sizes import sized_model

MAX_CONFIG_BYTES = 4 * MIB
MODELOPT_CONFIG = "hf_quant_config.json"
"""Where NVIDIA's Model Optimizer describes a quantisation that `config.json` may not mention."""
_QUANTISED_ID = re.compile(r"fp[48]|int[48]|awq|w[48]a|modelopt", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def resolve_model(value: str | Mapping[str, Any], base: Path | None = None) -> Model:
    """Return the model that a name, Hub id, folder, `config.json` or inline shape describes.

    Relative paths start at `base`. An inline shape may name another model as its `base`.
    """
    if isinstance(value, Mapping):
        shape = dict(value)
        parent = shape.pop("base", None)
        if parent is None:
            return model_from_shape(shape)
        return reshape(resolve_model(str(parent), base), shape)
    name = value.strip()
    path = (base or Path()) / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises for ~unknown)
    if name and (path / "config.json").is_file():
        return _read(path / "config.json", path.resolve().name, str(path.resolve()))
    if name.lower().endswith(".json"):
        source = str(path.resolve().parent) if path.name == "config.json" else ""
        return _read(path, Path(source).name or path.stem, source)
    if model := _from_catalogue(name) or sized_model(name.lower()):
        return model
    if name and path.is_dir():
        raise InputError("this folder has no config.json", file=path)
    if is_hub_id(name):
        return _read(_download_config(name), name, name)
    if "/" in name:
        raise InputError("no such model folder", file=path)
    raise InputError(
        f"unknown model {name!r}",
        remedy=f"{nearest(name, model_names())} A model is a catalogue name, a size such as "
        "llama-22b, a Hub id, a folder or a shape.",
    )


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name))


def _from_catalogue(name: str) -> Model | None:
    if not (listed := find_listed(name)):
        return None
    if "model_type" in listed.keys:
        model = model_from_config(listed.keys, listed.name, listed.source)
    else:
        model = model_from_shape(listed.keys | {"name": listed.name, "source": listed.source})
    if not listed.quantization_config:
        return model
    return _with_widths(model, {"quantization_config": listed.quantization_config})


def _read(path: Path, name: str, source: str) -> Model:
    config = read_json(path, MAX_CONFIG_BYTES)
    try:
        model = model_from_config(config, name, source)
        if source and (beside := path.with_name(MODELOPT_CONFIG)).is_file():
            config = {"quantization_config": read_json(beside, MAX_CONFIG_BYTES)} | config
        return _with_widths(model, config)
    except InputError as error:
        raise InputError(error.message, file=error.file or path, remedy=error.remedy) from None


def _with_widths(model: Model, config: Mapping[str, Any]) -> Model:
    from meshwright.spec.quantisation_config import read_quantisation

    return replace(model, quantisation=read_quantisation(config, model))


def _download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(hub_id, "config.json")
        path = Path(cached if isinstance(cached, str) else hf_hub_download(hub_id, "config.json"))
        if _QUANTISED_ID.search(hub_id) and "quantization_config" not in path.read_text():
            _download_modelopt_config(hub_id, path.parent.name)
        return path
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{hub_id!r} is not a folder here, and the Hub gave no config.json for it: {cause}",
            remedy="Check the id, set HF_TOKEN for a gated model, or give a folder or a catalogue "
            f"name. {nearest(hub_id.partition('/')[2], model_names())}",
        ) from None


def _download_modelopt_config(hub_id: str, commit: str) -> None:
    """Put the file beside the `config.json` of the same commit, if the repository has it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    if try_to_load_from_cache(hub_id, MODELOPT_CONFIG, revision=commit) is None:
        # Offline, too, the file counts as absent, and so the weights at full width.
        with suppress(EntryNotFoundError):
            hf_hub_download(hub_id, MODELOPT_CONFIG, revision=commit)
