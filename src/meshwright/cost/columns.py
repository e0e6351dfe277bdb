"""Arithmetic on values that are either one number or a column of them.

The planner varies the layout, a table of runs varies everything, and a fit adds an axis of
constants. Broadcasting lets one set of formulas serve all three.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Num: TypeAlias = Any
"""A number, or an array that broadcasts against the others."""
Parts = dict[str, Num]
Record = TypeVar("Record")


def pick(condition: Num, yes: Num, no: Num) -> Num:
    if isinstance(condition, np.ndarray):
        return np.where(condition, yes, no)
    return yes if condition else no


def some(condition: Num) -> bool:
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def smooth_max(a: Num, b: Num) -> Num:
    """Return the time of two things that run side by side, and sometimes wait for each other."""
    a, b = a * a, b * b
    return np.sqrt(np.sqrt(a * a + b * b))


def total(parts: Parts) -> Num:
    return sum(parts.values())


def mix(*terms: tuple[Num, Parts]) -> Parts:
    """Return the sum of weight x parts over the terms, part by part."""
    mixed: Parts = {}
    for weight, parts in terms:
        for name, value in parts.items():
            mixed[name] = mixed[name] + weight * value if name in mixed else weight * value
    return mixed


def larger(a: Parts, b: Parts) -> Parts:
    """Return whichever has the larger total, row by row."""
    first = total(a) >= total(b)
    return {name: pick(first, a.get(name, 0.0), b.get(name, 0.0)) for name in a | b}


def stack(records: Sequence[Record]) -> Record:
    """Turn records of numbers into one record of columns."""
    distinct = {id(record): record for record in records}
    position = {key: index for index, key in enumerate(distinct)}
    table = np.array([list(vars(record).values()) for record in distinct.values()], np.float64)
    rows = [position[id(record)] for record in records]
    return type(records[0])(*np.ascontiguousarray(table[rows].T))


def take(record: Record, index: Num) -> Record:
    """Return some rows of a record of columns."""
    return type(record)(*(column[..., index] for column in vars(record).values()))
