"""What the formulas of generation need to know of a distribution of lengths, as arrays."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshwright.cost.columns import Floats, Num
from meshwright.spec.lengths import SHARES, Lengths

_SHARES = np.array(SHARES)
_BELOW = np.minimum(np.concatenate([[0], np.cumsum(_SHARES)]), 1)
_BAND_ENDS = [*np.searchsorted(_BELOW, (0.25, 0.55, 0.82, 0.96)), len(SHARES) - 1]
"""A batch's life is cut into bands, which end when these shares of its responses have ended."""
_PEAK_AT = np.searchsorted(_BELOW, (0.03, 0.15, 0.3, 0.45, 0.6, 0.75))
"""The same for the moments at which its cache may be fullest."""
_PER_DOUBLING, _DOUBLINGS = 2, 20
_COUNTS = 2 ** (np.arange(_PER_DOUBLING * _DOUBLINGS + 1) / _PER_DOUBLING)
_LONGEST_CHANCES = np.diff(_BELOW[:, np.newaxis] ** _COUNTS, axis=0)
"""The chance that each length is the longest among each of `_COUNTS` sequences."""


@dataclass(frozen=True)
class LengthBand:
    """A part of the decoding of sequences that start together."""

    tokens: Num
    """The tokens that an average sequence gains in it."""
    age: Num
    """How many it has generated before one of those tokens, on average."""


@dataclass(frozen=True)
class LengthTables:
    """One distribution's figures, or a column of each where the rows of a table have their own."""

    mean: Num
    age: Num
    """The tokens that a running sequence has generated so far, on average over all steps."""
    variation: Num
    """The variance over the square of the mean."""
    square_variation: Num
    """The same of the squared lengths, by which the reading of the cache grows."""
    bands: tuple[LengthBand, ...]
    moments: tuple[tuple[Num, Num], ...]
    """Pairs of a step and the share of the sequences that are still running in it."""
    reach: Floats
    """The expected longest sequence, cut off at a band's end: by band, distribution and count."""
    which: "int | NDArray[np.intp]"

    def longest(self, count: Num) -> Num:
        """Return the expected length of the longest of `count` sequences."""
        return self.band_ends(count, last_only=True)[0]

    def band_ends(self, count: Num, *, last_only: bool = False) -> list[Num]:
        """Return the expected steps that `count` sequences take until each band's end."""
        at = np.log2(np.clip(count, 1, _COUNTS[-1] - 1)) * _PER_DOUBLING
        whole = at.astype(np.intp)
        index, part = whole + self.which * len(_COUNTS), at - whole
        ends = []
        for table in self.reach[-1:] if last_only else self.reach:
            low = table.take(index)
            ends.append(low + part * (table.take(index + 1) - low))
        return ends


def length_tables(lengths: "Lengths | NDArray[Any]") -> LengthTables:
    """Return the tables of one distribution, or of a column of them."""
    if isinstance(lengths, Lengths):
        return _single_tables(lengths)
    places: dict[Lengths, int] = {}
    which = np.array([places.setdefault(each, len(places)) for each in lengths])
    return _tables(list(places), which)


@lru_cache(maxsize=64)
def _single_tables(lengths: Lengths) -> LengthTables:
    return _tables([lengths], 0)


def _tables(distinct: list[Lengths], which: "int | NDArray[np.intp]") -> LengthTables:
    tokens = np.maximum(np.array([each.tokens for each in distinct]), 1)
    equal = all(each.all_equal for each in distinct)
    cut = [np.minimum(tokens, tokens[:, [end]]) for end in _BAND_ENDS[-1 if equal else 0 :]]
    means = np.array([each @ _SHARES for each in cut])
    squares = np.array([each**2 @ _SHARES for each in cut])
    gained, aged = np.diff(means, axis=0, prepend=0), np.diff(squares, axis=0, prepend=0) / 2
    moments = [
        (tokens[which, at], ((tokens >= tokens[:, [at]]) @ _SHARES)[which])
        for at in _PEAK_AT[-1 if equal else 0 :]
    ]
    return LengthTables(
        mean=means[-1, which],
        age=(squares[-1] / means[-1] / 2)[which],
        variation=np.maximum(squares[-1] / means[-1] ** 2 - 1, 0)[which],
        square_variation=np.maximum(tokens**4 @ _SHARES / squares[-1] ** 2 - 1, 0)[which],
        bands=tuple(
            LengthBand(each[which], (total / np.maximum(each, 1e-9))[which])
            for each, total in zip(gained, aged, strict=True)
        ),
        moments=tuple(moments),
        reach=np.array([each @ _LONGEST_CHANCES for each in cut]),
        which=which,
    )
