"""An exact search without compiled code, for tables that leave little choice of placement.

Those are the tables of one or two GPUs, and of engines that put all calls on the same GPUs. Every
placement and order is listed, and a branch and bound over arrays then picks each call's row.
"""

from dataclasses import dataclass, fields
from functools import reduce
from itertools import combinations, product

import numpy as np

from meshwright.cost.layouts import Ints, Mask
from meshwright.plan.regions import every_region
from meshwright.plan.schedule import Choice, list_tasks, move_us
from meshwright.plan.table import CostTable, TableCall, ranked_keys
from meshwright.spec.space import Group

_MOST_CALLS_APART = 6
"""With more calls on two GPUs, there are too many placements and orders to list."""
_MOST_COMPARED_ROWS = 2000
_BUDGET = 60_000_000
"""The search gives up after so many tasks are simulated, which takes about half a second."""
_ARRAY_WORK = 1500
"""What one task counts for besides its array's length."""
_MOST_BRANCHED = 256
_OPEN = -1


class SearchTooLong(Exception):
    """The table is better left to the compiled search."""


def is_small(table: CostTable) -> bool:
    """Return whether the use of the first two GPUs tells all about a table's placements."""
    moves = {(call.weights_from, call.weight_bytes) for call in table.calls if call.weights_from}
    if len(moves) > len(dict(moves)):
        return False  # The order decides how much one trainer sends, even on one GPU.
    ways = table.space.arrangements
    if table.gpus == 1 or (ways and all(len(groups) == 1 for groups in ways)):
        return True
    return table.gpus == 2 and len(table.calls) <= _MOST_CALLS_APART


@dataclass(frozen=True)
class _Ways:
    """A call's ways to run, as parallel arrays: each is a row on a span.

    Each span's ways follow an open one, whose `row` and `key` are `_OPEN`. It stands for a choice
    not yet made, so its costs are the best that any of them has.
    """

    row: Ints
    key: Ints
    first_gpu: Ints
    gpus: Ints
    time_us: Ints
    static_bytes: Ints
    active_bytes: Ints
    lanes: Ints
    count: Ints
    """For an open way, how many follow it."""

    def holds(self, gpu: int) -> Mask:
        return (self.first_gpu <= gpu) & (gpu < self.first_gpu + self.gpus)

    def open_by_span(self) -> dict[tuple[int, int], int]:
        found = np.flatnonzero(self.row == _OPEN).tolist()
        return {(int(self.first_gpu[at]), int(self.gpus[at])): at for at in found}


def _ways(call: TableCall, keys: Ints, firsts: list[int], gpus: int) -> _Ways:
    """List a call's useful rows from each first GPU. `keys` differ where a tie would care."""
    rows, sizes = call.rows, call.rows.layouts.gpus
    lanes = rows.layouts.lanes if call.weights_from else np.ones_like(sizes)
    costs = np.stack((rows.time_us, rows.static_bytes, rows.active_bytes, -lanes), axis=1)
    parts = [np.zeros((0, len(fields(_Ways))), np.int64)]
    for first, size in product(firsts, np.unique(sizes).tolist()):
        here = np.flatnonzero((sizes == size) & (first % rows.align == 0))
        if first + size > gpus or not len(here):
            continue
        here = here[np.lexsort(costs[here].T[::-1])]
        if len(here) <= _MOST_COMPARED_ROWS:
            beaten = keys[here, None] == keys[here]
            for column in costs[here].T[1:]:
                beaten &= column[:, None] >= column
            here = here[~np.tril(beaten, -1).any(axis=1)]
        parts.append(np.array([[_OPEN, _OPEN, first, size, *costs[here].min(axis=0), len(here)]]))
        span = np.broadcast_to((first, size), (len(here), 2))
        parts.append(np.column_stack((here, keys[here], span, costs[here], 0 * here)))
    *columns, negative_lanes, count = np.ascontiguousarray(np.concatenate(parts).T)
    return _Ways(*columns, -negative_lanes, count)  # type: ignore[call-arg]


class SmallSearch:
    """The search of one table, in which each of `groups` shares a span.

    A batch of partial plans is an array with a line per call, which holds positions in its ways.
    """

    def __init__(self, table: CostTable, groups: tuple[Group, ...] = ()) -> None:
        self.table, self.groups = table, groups
        self.best: Choice | None = None
        self.best_us = 2**62
        self._work = 0
        position = table.positions
        self._ties = [
            (position[a], position[b])
            for group in table.space.same_degrees
            for a, b in combinations(group, 2)
        ]
        linked = {name for group in table.space.same_degrees for name in group}
        linked |= {name for c in table.calls if c.weights_from for name in (c.name, c.weights_from)}
        keys = ranked_keys([call.rows for call in table.calls])
        self._ways = [
            _ways(call, own if call.name in linked else 0 * own, self._firsts(call), table.gpus)
            for call, own in zip(table.calls, keys, strict=True)
        ]
        self._gpus = range(1 if len(groups) == 1 else table.gpus)
        self._holds = [[ways.holds(gpu) for ways in self._ways] for gpu in self._gpus]
        self._branching = np.argsort(table.importance(), kind="stable")[::-1].tolist()

    def _firsts(self, call: TableCall) -> list[int]:
        if self.groups:
            return [next(at for at, group in enumerate(self.groups) if call.name in group)]
        return [0, 1] if call.first_gpu is None else [call.first_gpu]

    def _placements(self) -> Ints:
        """Return a partial plan for each way to give every call a span."""
        calls, position = self.table.calls, self.table.positions
        spans = [ways.open_by_span() for ways in self._ways]
        units = [[position[n] for n in group] for group in self.groups or [[c.name] for c in calls]]
        offers = [[s for s in spans[u[0]] if all(s in spans[call] for call in u)] for u in units]
        if len(units) > 1 and self.groups:
            offers = [[(first, size) for first, size in offer if size == 1] for offer in offers]
        found = []
        for taken in product(*offers):
            span_of = {call: span for unit, span in zip(units, taken, strict=True) for call in unit}
            if all(span_of[a] == span_of[b] for a, b in self._ties):
                found.append([spans[call][span_of[call]] for call in range(len(calls))])
        return np.array(found, np.int64).reshape(-1, len(calls)).T

    def run(self) -> int | None:
        """Find the best plan. Return the least makespan with every call on every GPU, if any."""
        plans, in_turn = self._placements(), tuple(range(len(self.table.calls)))
        sizes = [ways.gpus[line] for ways, line in zip(self._ways, plans, strict=True)]
        on_all = np.all(np.equal(sizes, self.table.gpus), axis=0)
        self._descend(plans[:, on_all], in_turn, 0)
        all_gpus_us = self.best_us if self.best else None
        # Calls that all share a GPU take as long in any order.
        orders = [in_turn] if len(self._gpus) == 1 else [r.order for r in every_region(self.table)]
        for order in orders:
            self._descend(plans[:, ~on_all], order, 0)
        return all_gpus_us

    def _descend(self, plans: Ints, order: tuple[int, ...], depth: int) -> None:
        """Complete partial plans, the most promising first, and keep any that beats the best."""
        plans = plans[:, self._are_possible(plans)]
        if not plans.size:
            return
        bounds = self._makespans_us(plans, order)
        waiting, count = np.argsort(bounds, kind="stable"), 4
        while len(waiting := waiting[bounds[waiting] < self.best_us]):
            if depth == len(order):
                taken = list(zip(self._ways, plans[:, waiting[0]], strict=True))
                rows = tuple(int(ways.row[at]) for ways, at in taken)
                self.best = Choice(rows, tuple(int(w.first_gpu[at]) for w, at in taken), order)
                self.best_us = int(bounds[waiting[0]])
                return
            branches = self._branches(plans[:, waiting[:count]], self._branching[depth])
            self._descend(branches, order, depth + 1)
            waiting, count = waiting[count:], min(4 * count, _MOST_BRANCHED)

    def _branches(self, plans: Ints, call: int) -> Ints:
        """Replace a call's open way, in each plan, by each of the ways that it stands for."""
        counts = self._ways[call].count[plans[call]]
        branches = np.repeat(plans, counts, axis=1)
        branches[call] += 1 + np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return branches

    def _are_possible(self, plans: Ints) -> Mask:
        """Mark the plans that may still fit in memory and keep their ties."""
        possible = np.ones(plans.shape[1], np.bool_)
        for holds in self._holds:
            lines = list(zip(self._ways, holds, plans, strict=True))
            static = sum((ways.static_bytes * held)[line] for ways, held, line in lines)
            active = ((ways.active_bytes * held)[line] for ways, held, line in lines)
            possible &= static + reduce(np.maximum, active) <= self.table.memory_bytes
        for a, b in self._ties:
            possible &= self._may_be_alike(plans, a, b)
        return possible

    def _may_be_alike(self, plans: Ints, a: int, b: int) -> Mask:
        """Mark the plans in which two calls may hold their weights in the same way."""
        one, other, i, j = self._ways[a], self._ways[b], plans[a], plans[b]
        same_span = (one.first_gpu[i] == other.first_gpu[j]) & (one.gpus[i] == other.gpus[j])
        same_key = (one.key[i] == other.key[j]) | (np.minimum(one.key[i], other.key[j]) == _OPEN)
        return np.asarray(same_span & same_key)

    def _durations_us(self, plans: Ints, call: int, source: int, weight_bytes: int) -> Ints:
        ways, table = self._ways[call], self.table
        if call == source:
            return np.asarray(ways.time_us[plans[call]])
        lanes = np.minimum(self._ways[source].gpus[plans[source]], ways.lanes[plans[call]])
        moving_us = move_us(weight_bytes, lanes, table.move_latency_us, table.move_bytes_per_us)
        return np.where(self._may_be_alike(plans, call, source), 0, moving_us)

    def _makespans_us(self, plans: Ints, order: tuple[int, ...]) -> Ints:
        """Return each plan's makespan under `schedule`'s rules: a lower bound, if it is partial."""
        table, tasks = self.table, list_tasks(self.table, order)
        self._work += len(tasks) * table.iterations * (plans.shape[1] + _ARRAY_WORK)
        if self._work > _BUDGET:
            raise SearchTooLong
        durations = [self._durations_us(plans, *task[:3]) for task in tasks]
        if len(self._gpus) == 1:
            return np.asarray(table.iterations * sum(durations))
        held = [[h[c][plans[c]] | h[s][plans[s]] for h in self._holds] for c, s, *_ in tasks]
        free = [np.zeros(plans.shape[1], np.int64) for _ in self._gpus]
        ends: dict[int, Ints] = {}
        for _ in range(table.iterations):
            before, ends = ends, {}
            for task, duration, holds in zip(tasks, durations, held, strict=True):
                call, source, _, after, after_previous = task
                waits = [at * holding for at, holding in zip(free, holds, strict=True)]
                waits += [at for other, at in ends.items() if after >> other & 1]
                waits += [at for other, at in before.items() if after_previous >> other & 1]
                end = reduce(np.maximum, waits) + duration
                free = [np.where(holding, end, at) for at, holding in zip(free, holds, strict=True)]
                if call == source:
                    ends[call] = end
        return np.asarray(reduce(np.maximum, free))
