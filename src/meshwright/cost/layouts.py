"""Many layouts as columns, which is how the cost model and the planner take them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshwright.spec.cluster import Cluster
from meshwright.spec.declaration import options_of
from meshwright.spec.flow import Call
from meshwright.spec.layout import LAYOUT_KEYS, Layout, LayoutKeys
from meshwright.spec.rules import Rule

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
_CHOICES = {each.name: each.choices for each in options_of(Layout) if each.choices}


def as_numbers(values: Mapping[str, Any]) -> dict[str, int]:
    """Return a layout's values as numbers: a choice, such as `recompute`, becomes its index."""
    return {key: _CHOICES[key].index(v) if key in _CHOICES else v for key, v in values.items()}


def as_columns(rows: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> dict[str, Ints]:
    """Return some keys of many layouts, a column for each."""
    columns = {key: [row[key] for row in rows] for key in keys}
    for key in _CHOICES.keys() & columns.keys():
        columns[key] = list(map(_CHOICES[key].index, columns[key]))
    return {key: np.array(values, np.int64) for key, values in columns.items()}


@dataclass(frozen=True)
class Layouts(LayoutKeys[Ints, Ints]):
    """Many layouts, as one array per key. `Layouts.of` makes them from a list of `Layout`.

    `recompute` holds positions in `RECOMPUTE`.
    """

    @classmethod
    def of(cls, layouts: Sequence[Layout]) -> "Layouts":
        return cls(**as_columns([vars(layout) for layout in layouts], LAYOUT_KEYS))

    @classmethod
    def with_defaults(cls, **columns: Ints) -> "Layouts":
        """Return layouts with these columns, which include `dp`, and the defaults elsewhere."""
        count, defaults = len(columns["dp"]), as_numbers(vars(Layout()))
        return cls(**{key: np.full(count, value) for key, value in defaults.items()} | columns)

    @classmethod
    def joined(cls, parts: Sequence["Layouts"]) -> "Layouts":
        return cls(*(np.concatenate([getattr(part, key) for part in parts]) for key in LAYOUT_KEYS))

    @property
    def gpus(self) -> Ints:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def lanes(self) -> Ints:
        """How many GPUs one copy of the weights is split over. They can receive it in parallel."""
        return np.where(self.zero == 3, self.gpus, np.maximum(self.tp, self.ep) * self.pp)

    @property
    def weight_keys(self) -> Ints:
        """A column per layout, equal where two layouts shard the weights in the same way."""
        return np.stack(
            (self.gpus, self.tp, self.pp, self.cp, self.ep, self.fsdp_group, self.zero == 3)
        )

    def __len__(self) -> int:
        return len(self.dp)

    def take(self, rows: Ints | Mask) -> "Layouts":
        if np.asarray(rows).dtype == np.bool_:
            rows = np.flatnonzero(rows)  # Positions are faster than a mask, for many columns.
        return Layouts(**{key: getattr(self, key).take(rows) for key in LAYOUT_KEYS})

    def distinct(self) -> tuple["Layouts", Ints]:
        """Return each layout once, and where each of these rows stands among those."""
        columns = np.stack([getattr(self, key) for key in LAYOUT_KEYS])
        varies = (columns != columns[:, :1]).any(axis=1)
        columns = columns[varies] if varies.any() else columns[:1]
        order = np.lexsort(columns)
        is_first = np.diff(columns[:, order], prepend=-1).any(axis=0)
        position = np.empty(len(self), np.int64)
        position[order] = np.cumsum(is_first) - 1
        return self.take(order[is_first]), position

    def rows(self) -> list[Layout]:
        columns = {key: getattr(self, key).tolist() for key in LAYOUT_KEYS}
        for key, choices in _CHOICES.items():
            columns[key] = [choices[index] for index in columns[key]]
        return list(map(Layout, *columns.values()))

    def row(self, index: int) -> Layout:
        return self.take(np.array([index])).rows()[0]


def allowed(rules: Iterable[Rule], call: Call, cluster: Cluster, layouts: Layouts) -> Mask:
    mask = np.ones(len(layouts), np.bool_)
    for rule in rules:
        mask &= rule.holds(call, cluster, layouts)
    return mask


def broken(rules: Iterable[Rule], call: Call, cluster: Cluster, layout: Layout) -> list[str]:
    """Return the explanation of each rule that `layout` breaks."""
    one = Layouts.of([layout])
    return [
        rule.explain(call, cluster, layout)
        for rule in rules
        if not np.all(rule.holds(call, cluster, one))
    ]
