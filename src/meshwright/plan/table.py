"""The cost table: what each call costs under each layout. It is all that the solver sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_

import numpy as np

from meshwright.cost.layouts import Ints, Layouts, Mask
from meshwright.spec.placement import Placement
from meshwright.spec.space import Space

# These keep every sum that the solver forms inside 64 bits.
MAX_GPUS = 2**20
MAX_ITERATIONS = 64
MAX_TIME_US = 10**12
MAX_BYTES = 2**50


@dataclass(frozen=True)
class Rows:
    """One call's candidate layouts and their costs, as parallel arrays."""

    layouts: Layouts
    align: Ints
    """A row's first GPU must be a multiple of this."""
    time_us: Ints
    static_bytes: Ints
    active_bytes: Ints

    def __len__(self) -> int:
        return len(self.align)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        costs = ("align", "time_us", "static_bytes", "active_bytes")
        return cls(
            Layouts.joined([part.layouts for part in parts]),
            *(np.concatenate([getattr(part, cost) for part in parts]) for cost in costs),
        )

    @property
    def peak_bytes(self) -> Ints:
        return self.static_bytes + self.active_bytes

    def take(self, rows: Ints | Mask) -> "Rows":
        columns = (self.align, self.time_us, self.static_bytes, self.active_bytes)
        return Rows(self.layouts.take(rows), *(column[rows] for column in columns))

    def on(self, gpus: int) -> "Rows":
        """Return the rows that use so many GPUs."""
        order, sizes = self._by_gpus
        return self.take(order[slice(*np.searchsorted(sizes, [gpus, gpus + 1]))])

    @cached_property
    def _by_gpus(self) -> tuple[Ints, Ints]:
        gpus = self.layouts.gpus
        order = np.argsort(gpus, kind="stable")
        return order, gpus[order]

    def placed(self, row: int, first_gpu: int) -> Placement:
        costs = (self.time_us, self.static_bytes, self.active_bytes)
        return Placement(first_gpu, self.layouts.row(row), *(int(cost[row]) for cost in costs))

    def placements(self) -> list[Placement]:
        """Return every row, from GPU 0."""
        costs = (self.time_us.tolist(), self.static_bytes.tolist(), self.active_bytes.tolist())
        return [Placement(0, *row) for row in zip(self.layouts.rows(), *costs, strict=True)]


def ranked_keys(parts: Sequence[Rows]) -> list[Ints]:
    """Give each distinct sharding a number, ordered by GPU count and the same in all `parts`."""
    degrees = np.concatenate([rows.layouts.weight_keys for rows in parts], axis=1)
    # Counting a degree's few distinct values packs all six into one word that sorts quickly.
    packed = np.zeros(degrees.shape[1], np.int64)
    for degree in degrees:
        rank = np.cumsum(np.bincount(degree) > 0)
        packed = packed * (rank[-1] + 1) + rank[degree]
        if packed.max() > 2**40:
            packed = np.unique(packed, return_inverse=True)[1]
    return np.split(packed, np.cumsum([len(rows) for rows in parts])[:-1])


@dataclass(frozen=True)
class TableCall:
    name: str
    rows: Rows
    after: tuple[str, ...] = ()
    after_previous: tuple[str, ...] = ()
    weights_from: str | None = None
    weight_bytes: int = 0
    first_gpu: int | None = None
    """Where the user pinned it."""

    def keeping(self, rows: Ints | Mask) -> "TableCall":
        return replace(self, rows=self.rows.take(rows))


@dataclass(frozen=True)
class CostTable:
    """The time and memory of each call in each of its layouts, from which the solver picks."""

    calls: tuple[TableCall, ...]
    """In an order that respects `after`."""
    gpus: int
    gpus_per_node: int
    memory_bytes: int
    iterations: int = 1
    move_latency_us: int = 0
    move_bytes_per_us: int = 1
    space: Space = Space()  # noqa: RUF009 (frozen)
    """Its arrangements and ties bind the solver. Its rules have already chosen the rows."""

    @cached_property
    def positions(self) -> dict[str, int]:
        return {call.name: position for position, call in enumerate(self.calls)}

    @cached_property
    def after_masks(self) -> list[int]:
        """For each call, a bit mask of the calls in its `after`."""
        return [sum({1 << self.positions[name] for name in call.after}) for call in self.calls]

    @cached_property
    def ancestors(self) -> list[int]:
        """For each call, a bit mask of the calls that it follows, directly or through others."""
        masks: list[int] = []
        for call, direct in zip(self.calls, self.after_masks, strict=True):
            masks.append(reduce(or_, (masks[self.positions[name]] for name in call.after), direct))
        return masks

    @cached_property
    def descendants(self) -> list[int]:
        """For each call, a bit mask of the calls that follow it, directly or through others."""
        calls = range(len(self.calls))
        return [sum((self.ancestors[b] >> a & 1) << b for b in calls) for a in calls]

    @cached_property
    def fitting(self) -> "CostTable":
        """The table without the rows that would not fit even with the cluster to themselves."""
        calls = (
            call.keeping(
                (call.rows.peak_bytes <= self.memory_bytes)
                & (call.rows.layouts.gpus <= self.gpus - (call.first_gpu or 0))
            )
            for call in self.calls
        )
        return replace(self, calls=tuple(calls))

    def importance(self) -> list[int]:
        """Rate how much each call matters: its least time, plus its least share of GPU time."""
        return [
            int(c.rows.time_us.min() + (c.rows.time_us * c.rows.layouts.gpus).min() // self.gpus)
            for c in self.calls
        ]
