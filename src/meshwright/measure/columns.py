"""A table of numbers, stored by column. NaN marks a missing value."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Rows = NDArray[np.intp] | NDArray[np.bool_] | slice


class Columns:
    def __init__(self, **columns: Floats) -> None:
        self._columns = columns

    @classmethod
    def join(cls, parts: Sequence["Columns"]) -> "Columns":
        """Return the parts' rows, one part after another."""
        parts = [part for part in parts if len(part)]
        if len(parts) == 1:
            return parts[0]
        names = dict.fromkeys(name for part in parts for name in part)
        return cls(**{name: _joined([part.get(name) for part in parts]) for name in names})

    def __getstate__(self) -> tuple[int, dict[str, Floats]]:
        """Pickle a constant column as one value, so that workers send less."""
        return len(self), {k: v[:1] if (v == v[:1]).all() else v for k, v in self._columns.items()}

    def __setstate__(self, state: tuple[int, dict[str, Floats]]) -> None:
        self._columns = {name: np.broadcast_to(v, state[0]) for name, v in state[1].items()}

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __getitem__(self, name: str) -> Floats:
        return self._columns[name]

    def get(self, name: str) -> Floats:
        """Return a column, all NaN if no row has it."""
        found = self._columns.get(name)
        return np.broadcast_to(np.nan, len(self)) if found is None else found

    def known(self, name: str) -> Floats:
        """Return a column's finite values."""
        values = self._columns.get(name, np.empty(0))
        finite = np.isfinite(values)
        return values if finite.all() else values[finite]

    def take(self, rows: Rows) -> "Columns":
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            return self
        return Columns(**{name: values[rows] for name, values in self._columns.items()})

    def with_(self, **columns: Floats) -> "Columns":
        return Columns(**self._columns | columns)

    def filled(self, **columns: Floats) -> "Columns":
        """Return a copy whose missing values are taken from the finite ones given."""
        added = {
            name: np.where(np.isnan(self.get(name)) & finite, values, self.get(name))
            for name, values in columns.items()
            if (finite := np.isfinite(values)).any()
        }
        return self.with_(**added)

    def without(self, *names: str) -> "Columns":
        return Columns(**{k: values for k, values in self._columns.items() if k not in names})

    def in_order(self) -> "Columns":
        """Return the rows in the order of the log."""
        position = self.get("position")
        ordered = (position[1:] >= position[:-1]).all()
        return self if ordered else self.take(position.argsort(kind="stable"))

    def merge(self, firsts: NDArray[np.intp], order: Rows = slice(None)) -> "Columns":
        """Sort the rows by `order`, and merge each run that starts at one of `firsts`.

        Memory takes the highest value, and every other column the last that is present.
        """
        if len(firsts) == len(self):
            return self.take(order)
        lasts = np.append(firsts[1:], len(self)) - 1
        merged = {}
        for name, column in self._columns.items():
            if column.strides == (0,):  # A broadcast constant.
                merged[name] = column[: len(firsts)]
            elif name.endswith("_bytes"):
                merged[name] = np.fmax.reduceat(column[order], firsts)
            elif (absent := np.isnan(values := column[order])).any():
                last = np.maximum.reduceat(np.where(absent, -1, np.arange(len(self))), firsts)
                merged[name] = np.where(last < 0, np.nan, values[last])
            else:
                merged[name] = values[lasts]
        return Columns(**merged)


def _joined(parts: Sequence[Floats]) -> Floats:
    if all(part.strides == (0,) and part[0] == parts[0][0] for part in parts):
        return np.broadcast_to(parts[0][0], sum(map(len, parts)))
    return np.concatenate(parts)


def timed_rows(steps: Columns) -> Columns:
    """Return the rows that have a time, if any has. The others were cut, or are no training."""
    for time in ("step_s", "phases_s"):
        if len(steps.known(time)):
            return steps.take(~np.isnan(steps[time]))
    return steps


def changes(values: Floats) -> NDArray[np.intp]:
    """Return the index at which each run of equal values starts."""
    return np.flatnonzero(np.concatenate(([True], values[1:] != values[:-1]))[: len(values)])
