"""Vectorised parsing of many log lines of one kind.

Lines that differ only in their digits have the same shape. Their fields are located once, and each
number is then a weighted sum of its digits, for all the lines of the shape at once.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from meshwright.measure.columns import Columns, Floats
from meshwright.measure.dialect import SUFFIXES, Line, to_number

Offsets = NDArray[np.intp]
Bytes = NDArray[np.uint8]

MAX_WIDTH = 4096
"""Longer lines are read one by one."""
MAX_LINE_BYTES = 1 << 16
_MIN_ROWS = 10
_HASH = np.arange(1, MAX_WIDTH // 8 + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
_HASH = (_HASH ^ (_HASH >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9) | np.uint64(1)
_MAX_POWER = 308
_POWERS = 10.0 ** np.arange(_MAX_POWER + 1)


def read_lines(line: Line, data: Bytes, starts: Offsets, ends: Offsets) -> Columns:
    """Return the numbers in those of the lines `data[start:end]` that are of this kind.

    `data` must have MAX_WIDTH bytes of padding after its last line.
    """
    columns: dict[str, Floats] = {}
    found = np.zeros(len(starts), bool)
    single = np.ones(len(starts), bool)

    def column(name: str) -> Floats:
        if name not in columns:
            columns[name] = np.full(len(starts), np.nan)
        return columns[name]

    # A shape would lose the digits in the name of a column.
    if line.marks and len(starts) >= _MIN_ROWS and not any(each.named for each in line.fields):
        for rows, shape, digits in _by_shape(data, starts, ends):
            single[rows] = False
            if (numbers := _numbers(line, shape)) is not None:
                found[rows] = True
                sums: dict[str, Floats] = {}
                for number in numbers:
                    values, name = number.read(digits), number.column
                    sums[name] = sums[name] + values if name in sums else values
                for name, values in sums.items():
                    column(name)[rows] = values
    view, rest = data.data, np.flatnonzero(single)
    bounds = zip(rest.tolist(), starts[rest].tolist(), ends[rest].tolist(), strict=True)
    for row, start, end in bounds:
        text = str(view[max(start, end - MAX_LINE_BYTES) : end], "utf-8", "replace")
        if (read := line.read(text)) is not None:
            found[row] = True
            for name, value in read.items():
                column(name)[row] = value
    return Columns(position=starts.astype(float), **columns).take(found)


def _by_shape(data: Bytes, starts: Offsets, ends: Offsets) -> list[tuple[Offsets, bytes, Bytes]]:
    """Return the rows of each common shape, the shape, and the rows' digits."""
    # One long line must not widen the whole matrix.
    short = np.flatnonzero(ends - starts <= min(MAX_WIDTH, 3 * (ends - starts).mean()))
    if len(short) < _MIN_ROWS:
        return []
    lengths = (ends - starts)[short]
    width, least = -(-int(lengths.max()) // 8) * 8, int(lengths.min())
    text = sliding_window_view(data, width)[starts[short]]
    text[:, least:] *= np.arange(least, width) < lengths[:, None]
    digits = text - np.uint8(ord("0"))
    digits *= (digits < 10).view(np.uint8)
    text -= digits
    # Each word is folded first, or its high bytes would reach only the top of the sum.
    words = text.view(np.uint64)
    keys = (words ^ (words >> np.uint64(32))) @ _HASH[: width // 8]
    order = keys.argsort(kind="stable")
    edges = np.flatnonzero(np.diff(keys[order], prepend=~keys[order[:1]], append=~keys[order[-1:]]))
    groups = []
    for index in np.flatnonzero(np.diff(edges) >= _MIN_ROWS):
        rows = order[edges[index] : edges[index + 1]]
        shape = text[rows[0], : lengths[rows[0]]].tobytes()
        groups.append((short[rows], shape, digits if len(rows) == len(short) else digits[rows]))
    return groups


@dataclass(frozen=True)
class _Number:
    """How to compute one number from the digits of the lines that share a shape."""

    column: str
    mantissa: list[tuple[int, float]]
    """The offset and place value of each digit, ignoring the decimal point."""
    exponent: list[tuple[int, float]]
    decimals: int
    factors: tuple[float, float]
    constant: float
    """The value when every digit is zero: NaN and infinity have no digits."""

    def read(self, digits: Bytes) -> Floats:
        values = _weighted(digits, self.mantissa)
        if self.exponent:
            exponent = _weighted(digits, self.exponent) - self.decimals
            power = exponent.clip(-_MAX_POWER, _MAX_POWER).astype(int)
            with np.errstate(over="ignore"):
                values = np.where(power < 0, values / _POWERS[-power], values * _POWERS[power])
        elif self.decimals:
            values /= _POWERS[min(self.decimals, _MAX_POWER)]
        for factor in self.factors:
            if factor != 1:
                values *= factor
        return values + self.constant if self.constant else values


def _weighted(digits: Bytes, weights: list[tuple[int, float]]) -> Floats:
    total = np.zeros(len(digits))
    for place, weight in weights:
        total += digits[:, place] * weight
    return total


@lru_cache(maxsize=2048)
def _numbers(line: Line, shape: bytes) -> list[_Number] | None:
    text = shape.decode("latin-1")  # One character a byte, so that spans are offsets.
    spans = line.locate(text)
    if spans is None:
        return None
    numbers = []
    for column, start, end, scale in spans:
        word = text[start:end]
        mantissa, _, exponent = word.lower().partition("e")
        fraction = re.search(r"[.,](0*)$" if ":" in word else r"\.(0*)", mantissa)
        weights = _weights(mantissa, start), _weights(exponent, start + len(mantissa) + 1)
        decimals = len(fraction[1]) if fraction else 0
        factors = SUFFIXES.get(word[-1], 1.0), scale
        numbers.append(_Number(column, *weights, decimals, factors, to_number(word)))
    return numbers


def _weights(shape: str, start: int) -> list[tuple[int, float]]:
    weights = []
    value = -1.0 if shape.startswith("-") else 1.0
    for place in reversed(range(len(shape))):
        if shape[place] == "0":
            weights.append((start + place, value))
            value = min(max(value * 10, -1e300), 1e300)
        elif shape[place] == ":":
            value = value * 60 / 100
    return weights
