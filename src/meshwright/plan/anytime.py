"""The anytime search: one worker finds better plans while another raises the bound.

Workers are generators that yield the work they did, and take turns by it. Work, unlike time, is
the same on every run, so the clock decides only where the search stops, never what it does.
"""

import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from random import Random

import numpy as np

from meshwright.plan.annealer import Annealer
from meshwright.plan.regions import Region, every_region, region_near, region_of
from meshwright.plan.relax import FlowStage, find_stages, plain_bound_us, stage_table
from meshwright.plan.schedule import Choice, makespan_us, overlaps
from meshwright.plan.table import CostTable
from meshwright.plan.tree import Tree
from meshwright.spec.space import Group

NEVER_US = 2**53

# In units of work, which are about a nanosecond.
_SLICE = 1_000_000
_HEAD_START = 60 * _SLICE
_STAGE = 100 * _SLICE
_NEIGHBOURHOOD = 4 * _SLICE
_SCORING = 100_000

_USUALLY_PROVED = 6
"""With up to this many calls the exhaustive search tends to finish, so it gets most work."""
_FEWEST_PLACED = 4
"""The first relaxation places this many of the heaviest calls."""
_PROMISING = 1.01
"""An annealed plan within this factor of the best is worth improving further."""
_PATIENCE = 15
"""Neighbourhoods without a gain, after which a plan is left as it is."""


def anneals(table: CostTable) -> bool:
    """Return whether a table is too large to exhaust, so that its search needs the annealing."""
    return len(table.calls) > _USUALLY_PROVED and not table.space.arrangements


class AnytimeSearch:
    """The search of one table, in which each of `groups` shares a span."""

    def __init__(self, table: CostTable, groups: tuple[Group, ...] = ()) -> None:
        self.table = table
        self.groups = groups
        self.best: Choice | None = None
        self.best_us = NEVER_US
        self.bound_us = plain_bound_us(table)
        self.history: list[tuple[float, int]] = []
        """The clock and the makespan at each better plan."""
        self._tree = Tree(table, groups)

    def offer(self, choice: Choice) -> int:
        """Keep a plan if it is the best so far, and return its makespan."""
        cost = makespan_us(self.table, choice)
        if cost < self.best_us:
            self.best, self.best_us = choice, cost
            self.history.append((time.perf_counter(), cost))
        return cost

    def best_sequential(self) -> Choice | None:
        """Return the best plan that runs the calls one after another, as if all shared a GPU."""
        count = len(self.table.calls)
        everyone = [(1 << count) - 1] * count
        self._tree.enter(Region(tuple(range(count)), everyone, [0] * count), everyone, NEVER_US, 0)
        return self._tree.advance(_HEAD_START)

    def steps(self) -> Iterator[int]:
        """Search until the best plan is proved, or no plan is proved to exist."""
        for work in self._take_turns():
            if self.bound_us >= self.best_us:
                return
            yield work

    def _take_turns(self) -> Iterator[int]:
        if first := self.best_sequential():
            self.offer(first)
        yield self._tree.work
        # Most flows are proved within the head start. For the rest, the proof starts again with
        # stronger bounds and a share of the work.
        if (yield from _within(self._exhaust(self._tree, 0), _HEAD_START)):
            return
        tree = Tree(self.table, self.groups, (yield from self._bound_stages()))
        proof = self._exhaust(tree, 0)
        # A worker's share of the work is inverse to its number.
        shares = (16, 3, 1) if anneals(self.table) else (1, 4, 4)
        workers = (proof, self._raise_bound(tree.fork()), self._improve(tree.fork()))
        turns = dict(zip(workers, shares, strict=True))
        used = dict.fromkeys(turns, 0)
        while proof in used:
            worker = min(used, key=used.__getitem__)
            work = next(worker, 0)
            used[worker] += work * turns[worker]
            if not work:
                del used[worker]
            yield work

    def _bound_stages(self) -> Generator[int, None, list[FlowStage]]:
        """Find the least time of each stage by searching it alone, as far as a budget allows."""
        stages = []
        for stage in find_stages(self.table):
            alone = AnytimeSearch(stage_table(self.table, stage))
            yield from _within(alone._exhaust(alone._tree, 0.003), _STAGE)
            stages.append(replace(stage, least_us=alone.bound_us))
        return stages

    def _exhaust(self, tree: Tree, tolerance: float, unplaced: int = 0) -> Iterator[int]:
        """Search all of the table, or of a relaxation, to within `tolerance` of its optimum."""
        hint = [-1] * len(self.table.calls)
        target_us = NEVER_US
        for region in every_region(self.table, unplaced):
            tree.enter(region, hint, target_us, tolerance)
            while not tree.exhausted:
                if self.best:
                    tree.stop_at(self.best_us - 1 - int(self.best_us * tolerance))
                before = tree.work
                if (found := tree.advance(_SLICE)) and not unplaced:
                    self.offer(found)
                yield tree.work - before + (_SCORING if found else 0)
            target_us = tree.target_us
            if unplaced and target_us < self.bound_us:
                return
        if tree.exact:
            self.bound_us = max(self.bound_us, target_us + 1)

    def _raise_bound(self, tree: Tree) -> Iterator[int]:
        importance = self.table.importance()
        lightest = sorted(range(len(importance)), key=importance.__getitem__)
        for left_out in range(len(lightest) - _FEWEST_PLACED, 0, -1):
            unplaced = sum(1 << call for call in lightest[:left_out])
            yield from self._exhaust(tree.fork(), 0.002, unplaced)
        for tolerance in (0.03, 0.008, 0.002):
            yield from self._exhaust(tree.fork(), tolerance)

    def _improve(self, tree: Tree) -> Iterator[int]:
        """Anneal again and again, and search the neighbourhoods of each promising result."""
        annealer = Annealer(self._tree) if anneals(self.table) else None
        random = Random(0)
        while True:
            found = (yield from annealer.run()) if annealer else None
            start = found or self.best
            if not start:
                yield _SLICE
            elif self.offer(start) <= self.best_us * _PROMISING:
                yield from self._descend(tree, start, random)

    def _descend(self, tree: Tree, plan: Choice, random: Random) -> Iterator[int]:
        """Find the best rows for a plan's pattern, then free a few calls at a time."""
        count, plan_us = len(self.table.calls), makespan_us(self.table, plan)
        meets = overlaps(self.table, plan)
        region, failures = region_of(plan.order, meets), 0
        while failures < _PATIENCE:
            hint = [met ^ (random.getrandbits(count) & random.getrandbits(count)) for met in meets]
            before = tree.work
            tree.enter(region, hint, plan_us - 1, 0)
            failures += 1
            if found := tree.advance(int(_NEIGHBOURHOOD * max(1, count / 9) ** 3)):
                plan, plan_us, failures = found, self.offer(found), 0
                meets = overlaps(self.table, plan)
            yield tree.work - before + _SCORING
            region = region_near(self.table, plan.order, meets, random)


def best_on_all_gpus(table: CostTable, groups: tuple[Group, ...]) -> Choice | None:
    """Return the best plan that gives every call every GPU."""
    kept = [np.flatnonzero(call.rows.layouts.gpus == table.gpus) for call in table.calls]
    if not all(map(len, kept)):
        return None
    calls = tuple(call.keeping(rows) for call, rows in zip(table.calls, kept, strict=True))
    best = AnytimeSearch(replace(table, calls=calls), groups).best_sequential()
    if not best:
        return None
    return replace(best, rows=tuple(int(k[row]) for k, row in zip(kept, best.rows, strict=True)))


def _within(worker: Iterator[int], budget: int) -> Generator[int, None, bool]:
    """Run a worker until it has used up the budget, and return whether it ended before that."""
    for work in worker:
        yield work
        if (budget := budget - work) < 0:
            return False
    return True
