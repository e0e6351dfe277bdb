"""The fastest layouts of an RL job's inference servers, on the GPUs that the trainers leave."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from meshwright.base.units import GIB
from meshwright.cost.columns import Floats
from meshwright.cost.layouts import Ints
from meshwright.cost.rl.engines import is_colocated
from meshwright.plan.candidates import Candidates
from meshwright.plan.layout_search import LayoutSearch
from meshwright.plan.rl.spans import group_sizes, may_follow, stays_in_nodes
from meshwright.plan.table import Rows
from meshwright.spec.flow import Call
from meshwright.spec.job import Job
from meshwright.spec.layout import DEGREE_KEYS
from meshwright.spec.placement import Placement
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

_LAYOUT_BUDGET = 60_000
_NEIGHBOURING_SIZES = 48
"""Servers on GPUs of their own are priced for so many sizes at once, as near ones are tried too."""
_RESIDENT_RATIO = 1.5
"""A reward model is tried in layouts whose weights on a GPU differ by at least this factor."""
_ROOM_STEPS = 100
"""A server's memory is a whole percentage of the device's, so finer differences do not matter."""


@dataclass(frozen=True)
class ServerChoice:
    """Placed calls of one or more server groups, which run one after another."""

    seconds: float
    calls: dict[str, Placement]

    def __add__(self, other: "ServerChoice") -> "ServerChoice":
        return ServerChoice(self.seconds + other.seconds, self.calls | other.calls)

    def starting_at(self, first: int) -> "ServerChoice":
        moved = {name: replace(placed, first_gpu=first) for name, placed in self.calls.items()}
        return ServerChoice(self.seconds, moved)

    @property
    def static_bytes(self) -> int:
        return sum(placed.static_bytes for placed in self.calls.values())


NO_SERVERS = ServerChoice(0.0, {})


class ServerGroup:
    """Calls that one kind of server runs, all with the same degrees."""

    def __init__(
        self, calls: Sequence[Call], job: Job, space: Space, profile: Profile | None
    ) -> None:
        self.calls, self.job, self.space, self.profile = calls, job, space, profile
        self.pins = [job.pin(call) for call in calls]
        self._rows: dict[tuple[int, bytes], list[Rows]] = {}
        self._residents: dict[int, list[int]] = {}
        self._alone_s: dict[int, Floats] = {}
        self._fastest: dict[tuple[int, int, int, float], ServerChoice | None] = {}

    @cached_property
    def sizes(self) -> Ints:
        each = zip(self.calls, self.pins, strict=True)
        cluster, space = self.job.cluster, self.space
        return min((group_sizes(call.name, pin, cluster, space) for call, pin in each), key=len)

    def rows(self, room_bytes: int, sizes: Ints | None = None) -> list[Rows]:
        """Return each call's candidates on some numbers of GPUs or, by default, on every one."""
        sizes = self.sizes if sizes is None else sizes
        if (key := (room_bytes, sizes.tobytes())) not in self._rows:
            cluster, found = self.job.cluster, []
            for call, pin in zip(self.calls, self.pins, strict=True):
                search = LayoutSearch(call, cluster, pin, sizes)
                rows = Candidates(search, self.space, self.profile, room_bytes).rows(_LAYOUT_BUDGET)
                found.append(rows.take(stays_in_nodes(cluster, rows.layouts)))
            self._rows[key] = found
        return self._rows[key]

    def _priced_with(self, size: int) -> Ints:
        """Return the sizes to price at once, when the rows of one are needed in less memory."""
        # Beside a trainer, what is taken differs from size to size; beside a reward model, hardly.
        if is_colocated(self.calls[0]):
            return np.array([size])
        start = np.searchsorted(self.sizes, size) // _NEIGHBOURING_SIZES * _NEIGHBOURING_SIZES
        return self.sizes[start : start + _NEIGHBOURING_SIZES]

    def resident_sizes(self, ceiling: int) -> list[int]:
        """Return what a reward model keeps in its fastest layout, and in some smaller ones."""
        if ceiling not in self._residents:
            rows = self.rows(ceiling)[0]
            rows = rows.take(rows.layouts.gpus == rows.layouts.gpus.max())
            static = rows.static_bytes[np.lexsort((rows.static_bytes, rows.time_us))]
            sizes = [int(static[0])]
            for size in np.minimum.accumulate(static).tolist():
                if size <= min(sizes[-1] / _RESIDENT_RATIO, sizes[-1] - GIB):
                    sizes.append(size)
            self._residents[ceiling] = [size * len(self.calls) for size in sizes]
        return self._residents[ceiling]

    def alone_seconds(self, ceiling: int) -> Floats:
        """Return the least time on GPUs that hold nothing else, indexed by their number."""
        if ceiling not in self._alone_s:
            total_s = np.zeros(self.job.cluster.gpus + 1)
            for rows in self.rows(ceiling):
                own_s, fits = np.full(len(total_s), np.inf), rows.peak_bytes <= ceiling
                np.minimum.at(own_s, rows.layouts.gpus[fits], rows.time_us[fits] / 1e6)
                total_s += own_s
            self._alone_s[ceiling] = total_s
        return self._alone_s[ceiling]

    def may_start_at(self, first: int) -> bool:
        return all(pin.first_gpu in (None, first) for pin in self.pins)

    def rounded_up(self, taken: int) -> int:
        """Round what others hold to a step of the server's share, unless that share is pinned."""
        if any(pin.memory_percent for pin in self.pins):
            return taken
        step = self.job.cluster.device.memory_bytes // _ROOM_STEPS
        return -(-taken // step) * step

    def fastest(
        self, size: int, ceiling: int, taken: int = 0, most_static: float = np.inf
    ) -> ServerChoice | None:
        """Return the best layouts on `size` GPUs, of each of which others hold `taken` bytes."""
        key = size, ceiling, self.rounded_up(taken), most_static
        if key not in self._fastest:
            self._fastest[key] = self._search(*key)
        return self._fastest[key]

    def least_seconds(self, size: int, ceiling: int, taken: int) -> float:
        """Return a time that `fastest` cannot beat, from what it found with more memory."""
        taken = self.rounded_up(taken)
        searched = [
            found.seconds if found else np.inf
            for key, found in self._fastest.items()
            if key[:2] == (size, ceiling) and key[2] <= taken and key[3] == np.inf
        ]
        return max([float(self.alone_seconds(ceiling)[size]), *searched])

    def _search(
        self, size: int, ceiling: int, taken: int, most_static: float
    ) -> ServerChoice | None:
        every = self.rows(ceiling)
        if taken >= ceiling or self.alone_seconds(ceiling)[size] == np.inf:
            return None
        resized = taken and self.calls[0].kind == "generate"
        candidates = self.rows(ceiling - taken, self._priced_with(size)) if resized else every
        fitting = []
        for rows in candidates:
            rows = rows.on(size)
            fits = rows.peak_bytes <= ceiling - taken
            fitting.append(rows.take(fits & (rows.static_bytes * len(self.calls) <= most_static)))
        by_degrees = [_fastest_by_degrees(rows, len(self.calls) > 1) for rows in fitting]
        shared = [key for key in by_degrees[0] if all(key in each for each in by_degrees)]
        if not shared:
            return None
        by_call = list(zip(self.calls, fitting, by_degrees, strict=True))
        best = min(shared, key=lambda key: sum(rows.time_us[at[key]] for _, rows, at in by_call))
        placed = {call.name: rows.placed(at[best], 0) for call, rows, at in by_call}
        return ServerChoice(sum(each.time_us for each in placed.values()) / 1e6, placed)


def _fastest_by_degrees(rows: Rows, every: bool) -> dict[tuple[int, ...], int]:
    """Return the fastest row of `every` combination of degrees, or else only of the best one."""
    order = np.lexsort((rows.peak_bytes, rows.time_us))[: None if every else 1]
    keys = zip(*(getattr(rows.layouts, key)[order].tolist() for key in DEGREE_KEYS), strict=True)
    return dict(reversed(list(zip(keys, order.tolist(), strict=True))))


class Servers:
    """The server groups of one arrangement: those on the trainers' GPUs, and those after them."""

    def __init__(
        self, shared: Sequence[ServerGroup], apart: Sequence[Sequence[ServerGroup]], ceiling: int
    ) -> None:
        self.shared, self.apart, self.ceiling = shared, apart, ceiling
        self._after: dict[tuple[int, int], ServerChoice | None] = {}
        self._least_after_s: dict[tuple[int, int], float] = {}

    def resident_sizes(self) -> list[int]:
        """Return the amounts that a reward model may keep on the trainers' GPUs."""
        return _resident_sizes(self.shared, self.ceiling)

    def fastest(
        self, trainer_gpus: int, taken: int = 0, resident: float = np.inf
    ) -> ServerChoice | None:
        """Return the best servers beside trainers that hold `taken` bytes of each of their GPUs."""
        beside = _on_one_span(self.shared, trainer_gpus, self.ceiling, taken, resident)
        after = beside and self._fastest_after(trainer_gpus, 0)
        return beside and after and beside + after

    def least_seconds(self, trainer_gpus: int, taken: int = 0) -> float:
        """Return a time that no servers beat beside such trainers, without a further search."""
        if not all(group.may_start_at(0) for group in self.shared):
            return np.inf
        beside = (group.least_seconds(trainer_gpus, self.ceiling, taken) for group in self.shared)
        return self._least_after(trainer_gpus, 0) + sum(beside)

    def _least_after(self, first: int, index: int) -> float:
        """Return a time that the spans from `index` on cannot beat, if they start at `first`."""
        if index == len(self.apart):
            return 0.0
        if (key := (first, index)) in self._after:
            return found.seconds if (found := self._after[key]) else np.inf
        if key not in self._least_after_s:
            self._least_after_s[key] = float(self._bounded_sizes(*key)[1].min(initial=np.inf))
        return self._least_after_s[key]

    def _bounded_sizes(self, first: int, index: int) -> tuple[Ints, Floats]:
        """Return a span's possible sizes, and times that it and later spans cannot beat."""
        groups = self.apart[index]
        sizes = groups[0].sizes[may_follow(groups[0].job.cluster, first, groups[0].sizes)]
        if not (len(sizes) and all(group.may_start_at(first) for group in groups)):
            return sizes[:0], np.zeros(0)
        least_s = np.sum([group.alone_seconds(self.ceiling)[sizes] for group in groups], axis=0)
        if index + 1 < len(self.apart):
            least_s += [self._least_after(first + size, index + 1) for size in sizes.tolist()]
        return sizes, least_s

    def _fastest_after(self, first: int, index: int) -> ServerChoice | None:
        if index == len(self.apart):
            return NO_SERVERS
        if (first, index) not in self._after:
            self._after[first, index] = _best(self._choices_after(first, index))
        return self._after[first, index]

    def _choices_after(self, first: int, index: int) -> Iterator[ServerChoice]:
        best_s = np.inf
        sizes, least_s = self._bounded_sizes(first, index)
        for at in np.lexsort((-sizes, least_s)):
            if least_s[at] >= best_s:
                break
            size = int(sizes[at])
            rest = self._fastest_after(first + size, index + 1)
            if rest and (own := self._on_own_span(index, size, best_s - rest.seconds)):
                best_s = own.seconds + rest.seconds
                yield own.starting_at(first) + rest

    def _on_own_span(self, index: int, size: int, most_s: float) -> ServerChoice | None:
        """Return the best servers on a span of their own, if they take less than `most_s`."""
        groups, ceiling, best = self.apart[index], self.ceiling, None
        for resident in _resident_sizes(groups, ceiling) if len(groups) > 1 else [np.inf]:
            if found := _on_one_span(groups, size, ceiling, 0, resident, most_s):
                best, most_s = found, found.seconds
        return best


def _best(choices: Iterable[ServerChoice | None]) -> ServerChoice | None:
    return min(filter(None, choices), key=lambda choice: choice.seconds, default=None)


def _resident_sizes(groups: Sequence[ServerGroup], ceiling: int) -> list[int]:
    scoring = next((group for group in groups if group.calls[0].kind != "generate"), None)
    return scoring.resident_sizes(ceiling) if scoring else [0]


def _on_one_span(
    groups: Sequence[ServerGroup],
    size: int,
    ceiling: int,
    taken: int,
    resident: float,
    most_s: float = np.inf,
) -> ServerChoice | None:
    """Place a reward model that keeps at most `resident` bytes, then the rollout in the rest.

    Return None unless they fit, and take less than `most_s`.
    """
    placed = NO_SERVERS
    for group in sorted(groups, key=lambda group: group.calls[0].kind == "generate"):
        limit = np.inf if group.calls[0].kind == "generate" else resident
        held = taken + placed.static_bytes
        if placed.seconds + group.least_seconds(size, ceiling, held) >= most_s:
            return None
        found = group.fastest(size, ceiling, held, limit)
        if found is None or placed.seconds + found.seconds >= most_s:
            return None
        placed += found
    return placed
