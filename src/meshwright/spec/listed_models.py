"""The models of `models.toml`, found by catalogue name or by Hub id.

Parsing the whole file would slow every start, so it is cut into its tables, and only the table
that is asked for is parsed.
"""

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

_GPTQ = {"quant_method": "gptq", "group_size": 128}
# What the ending of a listed id says of its weights. The others are as their entry says.
_QUANTIZATION_CONFIGS: dict[str, dict[str, Any] | None] = {
    "-bf16": None,
    "-fp8": {"quant_method": "fp8", "weight_block_size": [128, 128], "ignore": ["visual"]},
    "-awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "-gptq-int4": _GPTQ | {"bits": 4},
    "-gptq-int8": _GPTQ | {"bits": 8},
}


class ListedModel(NamedTuple):
    name: str
    source: str
    keys: dict[str, Any]
    """Those of a `config.json` if they include `model_type`, and else of an inline shape."""
    quantization_config: dict[str, Any] | None


@cache
def _tables() -> dict[str, str]:
    """Return the text of each entry, by its name."""
    text = Path(__file__).with_name("models.toml").read_text()
    return dict(table.split('"]\n', 1) for table in text.split('\n["')[1:])


def model_names() -> list[str]:
    return list(_tables())


def names_of_size(layers: int, hidden: int) -> list[str]:
    """Return the entries that state this depth and width, without parsing any."""
    depth, width = f"layers = {layers}\n", re.compile(rf"hidden(_size)? = {hidden}\n")
    return [name for name, table in _tables().items() if depth in table and width.search(table)]


def hub_ids() -> Iterator[tuple[str, str]]:
    """Yield each listed Hub id, with the name of its entry."""
    for name, table in _tables().items():
        for written in re.findall(r'"([\w.{},-]+/[\w.{},-]+)"', table.partition("hub = ")[2]):
            choices = [part.split(",") for part in re.split("[{}]", written)]
            yield from (("".join(parts), name) for parts in product(*choices))


def find_listed(name: str) -> ListedModel | None:
    """Return the model of a catalogue name, or of a listed id with or without its organisation."""
    if "/" in name:
        found = (each for each in hub_ids() if each[0].lower() == name.lower())
        return next((_listed(key, name, name, hub_id) for hub_id, key in found), None)
    wanted = _normalised(name)
    for key in _tables():
        if _normalised(key) == wanted:
            return _listed(key, key)
    for hub_id, key in hub_ids():
        if _normalised(hub_id.partition("/")[2]) == wanted:
            return _listed(key, name, hub_id=hub_id)
    return None


def _normalised(name: str) -> str:
    """Normalise case and separators, so that `Llama3-8B` matches `llama-3-8b`."""
    bare = name.lower().removeprefix("meta-").removeprefix("nvidia-").removesuffix("-hf")
    return re.sub(r"(?<=[a-z])[-_ ]", "", bare).replace("_", "-")


def _listed(key: str, name: str, source: str = "", hub_id: str = "") -> ListedModel:
    keys = _entry(key)
    quantization = keys.pop("quantization_config", None)
    for ending, config in _QUANTIZATION_CONFIGS.items():
        if hub_id.lower().endswith(ending):
            quantization = config
    return ListedModel(name, source, keys, quantization)


def _entry(key: str) -> dict[str, Any]:
    entry = tomllib.loads(_tables()[key])
    entry.pop("hub", None)
    return _entry(entry.pop("base")) | entry if "base" in entry else entry
