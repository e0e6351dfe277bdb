"""The order in which a run reads its samples, and which rows share a packed sequence."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from meshwright.workloads.models import seed_of

_ROWS_PACKED_TOGETHER = 4096


def visit(places: Sequence[int], count: int, seed: int | None) -> list[int]:
    """Return the indices of the items at these places of a run. A seed shuffles each epoch anew."""
    if seed is None:
        return [place % count for place in places]
    return [int(_epoch(count, seed, place // count)[place % count]) for place in places]


@lru_cache(maxsize=2)
def _epoch(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed_of(seed, "epoch", epoch)).permutation(count)


def pack(lengths: NDArray[np.int64], capacity: int) -> Iterator[list[int]]:
    """Yield groups of rows that fit `capacity` together, by best fit in order of falling length."""
    # Shuffled, so that a pack does not hold neighbours from a sorted file.
    shuffled = np.random.default_rng(0).permutation(len(lengths))
    for start in range(0, len(lengths), _ROWS_PACKED_TOGETHER):
        rows = shuffled[start : start + _ROWS_PACKED_TOGETHER]
        packs: list[list[int]] = []
        rooms: list[tuple[int, int]] = []
        for row in rows[np.argsort(-lengths[rows], kind="stable")].tolist():
            length = int(lengths[row])
            if (fit := bisect_left(rooms, (length, 0))) < len(rooms):
                room, index = rooms.pop(fit)
            else:
                room, index = capacity, len(packs)
                packs.append([])
            packs[index].append(row)
            insort(rooms, (room - length, index))
        yield from packs
