"""Arithmetic on values that are either one number or a column of them.

The planner varies the layout, a table of runs varies everything, and a fit adds an axis of
constants. Broadcasting lets one set of formulas serve all three.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import reduce
from numbers import Real
from operator import add, attrgetter
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from meshwright.spec.layers.interface import Num as Num

Floats = NDArray[np.float64]
Flag = bool | NDArray[np.bool_]
Condition: TypeAlias = "Num | Flag"
Parts = dict[str, Num]
"""A breakdown of a time or a size into named parts."""
Nested = TypeVar("Nested")
"""A number, or a dataclass or a tuple of such values."""


def pick(condition: Condition, yes: Num, no: Num) -> Num:
    """Return `np.where`, or one of the two unchanged if the condition is a scalar."""
    if isinstance(condition, np.ndarray):
        return np.where(condition, yes, no)
    return yes if condition else no


def some(condition: Condition) -> bool:
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def smooth_max(a: Num, b: Num) -> Num:
    """Return the 4-norm: the time of two overlapping activities that sometimes stall each other."""
    a, b = a * a, b * b
    fourth_root: Num = np.sqrt(np.sqrt(a * a + b * b))
    return fourth_root


def largest_score(count: Num) -> Num:
    """Return the expected largest of `count` standard normal draws, by Blom's approximation."""
    below = (count - 0.375) / (count + 0.25)
    score: Num = 5.063 * (below**0.135 - (1 - below) ** 0.135)
    return score


def summed(values: Iterable[Num]) -> Num:
    """Return the sum. Unlike `sum`, it spends no pass over an array on adding zero."""
    return reduce(add, values)


def largest(values: Sequence[Num]) -> Num:
    return reduce(np.maximum, values)


def total(parts: Mapping[str, Num]) -> Num:
    return summed(parts.values()) if parts else 0.0


def pick_parts(condition: Condition, yes: Parts, no: Parts) -> Parts:
    return {name: pick(condition, yes.get(name, 0.0), no.get(name, 0.0)) for name in yes | no}


def larger(a: Parts, b: Parts) -> Parts:
    """Return whichever has the larger total, row by row."""
    return pick_parts(total(a) >= total(b), a, b)


def stack(rows: Sequence[Nested]) -> Nested:
    """Turn a list of records into one record of arrays. A field equal in all stays a scalar."""
    distinct = {id(row): row for row in rows}
    position = {key: index for index, key in enumerate(distinct)}
    columns: Nested = to_columns(list(distinct.values()))
    return take(columns, np.array([position[id(row)] for row in rows]))


def to_columns(rows: Sequence[Any]) -> Any:
    """Return what `stack` does, without first looking for rows that are the same object."""
    first = rows[0]
    if isinstance(first, tuple):
        return tuple(map(to_columns, zip(*rows, strict=True)))
    if is_dataclass(first):
        names = [each.name for each in fields(first) if each.init]
        # `attrgetter` gives a tuple only for several names, and so gets the class too.
        values = zip(*map(attrgetter(*names, "__class__"), rows), strict=True)
        by_name = dict(zip(names, values, strict=False))
        return _rebuilt(first, lambda name: to_columns(by_name[name]))
    if rows.count(first) == len(rows):
        return first
    named = any(not isinstance(row, Real | np.bool_) for row in set(rows))
    return np.array(rows, object if named else np.float64)


def take(columns: Nested, rows: NDArray[np.integer[Any]]) -> Nested:
    """Return the given rows of a record of arrays."""
    taken: Any = columns
    if isinstance(columns, np.ndarray):
        taken = columns.take(rows, axis=-1)
    elif isinstance(columns, tuple):
        taken = tuple(take(each, rows) for each in columns)
    elif is_dataclass(columns):
        taken = _rebuilt(columns, lambda name: take(getattr(columns, name), rows))
    return cast(Nested, taken)


def _rebuilt(record: Any, value_of: Callable[[str], Any]) -> Any:
    return type(record)(**{each.name: value_of(each.name) for each in fields(record) if each.init})
