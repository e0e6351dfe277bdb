"""Reading the cells of a row in a table of runs: numbers, options, the device and the model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import gcd
from typing import Any, TypeVar

from meshwright.base.errors import InputError, nearest
from meshwright.base.spreadsheet import Sheet
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Device
from meshwright.spec.declaration import Option
from meshwright.spec.devices import find_device
from meshwright.spec.model import Model
from meshwright.spec.shapes import EXPERT_KEYS, model_from_shape, reshape

Choice = TypeVar("Choice")
LARGEST_COUNT = 2**31
SHAPE_COLUMNS = (
    *("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab", "experts", *EXPERT_KEYS),
    *("mla_q_rank", "mla_kv_rank", "mla_nope_dim", "mla_rope_dim", "mla_v_dim"),
    *("window", "window_layers", "image_size", "patch_size"),
)
SHAPE_FLAGS = ("gated", "tied_embeddings")
YES_NO = dict.fromkeys(("1", "1.0", "true", "yes", "y", "on"), True)
YES_NO |= dict.fromkeys(("0", "0.0", "false", "no", "n", "off"), False)
_PERCENT_IN_ONE = {"memory_percent": 1, "gpu_memory_utilization": 100, "clip_ratio": 100}
"""The columns that a spreadsheet may save as percentages, with the percent that 1 stands for."""
# What people write for an option's choices, besides our own names for them.
_SPELLINGS = {
    "dtype": {"bfloat16": "bf16", "float16": "fp16", "float8": "fp8", "float32": "fp32"},
    "recompute": {text: "full" if on else "none" for text, on in YES_NO.items()},
}


@dataclass
class TableContext:
    """What the rows of one table share."""

    sheet: Sheet
    models: dict[tuple[str | None, ...], Model] = field(default_factory=dict)
    devices: dict[str, Device] = field(default_factory=dict)
    values: dict[tuple[str, str], Any] = field(default_factory=dict)
    """Options already read, by column and text, since rows repeat them."""
    assumed: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class RowCells:
    """One row's cells that are not empty."""

    table: TableContext
    cells: dict[str, str]

    def number(self, name: str, least: float, *, whole: bool = False) -> float | None:
        text = self.cells.get(name)
        if text is None:
            return None
        try:
            if text.endswith("%") and name in _PERCENT_IN_ONE:
                value = self.table.sheet.number(text[:-1].strip(), whole=whole)
                value /= _PERCENT_IN_ONE[name]
            else:
                value = self.table.sheet.number(text, whole=whole)
        except ValueError as error:
            raise InputError(f"{name} is {text!r}, which {error}") from None
        if not least <= value <= LARGEST_COUNT:
            raise InputError(f"{name} is {text}, outside {least:g} to {LARGEST_COUNT:,}")
        return value

    def count(self, name: str, default: int = 0, least: int = 1) -> int:
        value = self.number(name, least, whole=True)
        return default if value is None else int(value)

    def choice(self, name: str, choices: Mapping[str, Choice], default: Choice) -> Choice:
        text = self.cells.get(name)
        if text is None:
            return default
        if text.lower() not in choices:
            raise InputError(f"{name} is {text!r}", remedy=nearest(text, choices))
        return choices[text.lower()]

    def options(self, options: Iterable[Option]) -> dict[str, Any]:
        """Return the values of those declared options that the row has a cell for."""
        found, known = {}, self.table.values
        for each in options:
            if (text := self.cells.get(each.name)) is not None:
                if (each.name, text) not in known:
                    known[each.name, text] = self.option(each)
                found[each.name] = known[each.name, text]
        return found

    def option(self, option: Option) -> Any:
        name = option.name
        value: float | None
        if option.value_type is bool:
            return self.choice(name, YES_NO, False)
        if option.choices:
            names = {choice: choice for choice in option.choices} | _SPELLINGS.get(name, {})
            return self.choice(name, names, option.default)
        # Published tables write 0 for no interleaving and for no experts.
        if name in ("vpp", "ep"):
            value = max(1, self.count(name, least=0))
        elif option.value_type is int:
            value = self.count(name, least=int(option.least))
        else:
            value = self.number(name, option.least)
        option.check(value)
        return value

    def assume(self, name: str, default: Choice) -> Choice:
        """Return the default for an empty cell, and count that for the notices."""
        self.table.assumed[f"give no {name}; {default} is assumed"] += 1
        return default

    def device(self, text: str) -> Device:
        if text not in self.table.devices:
            self.table.devices[text] = find_device(text, self.table.sheet.path.parent)
        return self.table.devices[text]

    def model(self) -> Model:
        key = tuple(map(self.cells.get, ("model", *SHAPE_COLUMNS, *SHAPE_FLAGS)))
        if key not in self.table.models:
            self.table.models[key] = self.new_model()
        return self.table.models[key]

    def new_model(self) -> Model:
        cells = self.cells
        shape = {name: self.count(name, least=0) for name in SHAPE_COLUMNS if name in cells}
        shape |= {name: self.choice(name, YES_NO, False) for name in SHAPE_FLAGS if name in cells}
        if "model" in cells and not {"layers", "hidden"} <= shape.keys():
            return reshape(resolve_model(cells["model"], self.table.sheet.path.parent), shape)
        if not shape:
            raise InputError("it has no model", remedy="Give model, or layers and hidden.")
        if shape.get("experts", 0) <= 1:
            shape = {
                name: value
                for name, value in shape.items()
                if name not in ("experts", *EXPERT_KEYS)
            }
        if "hidden" in shape and "heads" not in shape:
            width = shape.get("head_dim") or gcd(shape["hidden"], 128)
            shape["heads"] = max(1, shape["hidden"] // width)
        return model_from_shape({"name": cells.get("model"), **shape})
