"""The solver: the best placement and order for a cost table, with a bound on what is possible."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from meshwright.base.errors import InputError
from meshwright.plan.schedule import Choice, as_plan
from meshwright.plan.small_search import SearchTooLong, SmallSearch, is_small
from meshwright.plan.table import CostTable
from meshwright.spec.placement import Plan
from meshwright.spec.space import Group

DEFAULT_WORK = 2_000_000_000
"""Without a time limit the search stops after this much work, about two seconds' worth."""
_LEAST_WORK = 20_000_000
"""However short the limit, a search without any plan goes on for this long."""


@dataclass(frozen=True)
class Solution:
    plan: Plan | None
    finished: bool
    """Whether the plan is proved best or, without one, that none exists."""
    history: tuple[tuple[float, int], ...] = ()
    """Seconds into the search and makespan, at each better plan."""


def solve(
    table: CostTable, time_limit_s: float | None = None, *, any_plan: bool = False
) -> Solution:
    """Search a table. The time limit leaves out loading and compiling the search's code."""
    if is_small(table):
        with suppress(SearchTooLong):
            return _solve_small(table.fitting)
    return _solve_compiled(table, time_limit_s, any_plan)


def _solve_small(table: CostTable) -> Solution:
    began = time.perf_counter()
    searches = [SmallSearch(arranged, groups) for arranged, groups in _arrangements(table)]
    all_gpus_us = min((us for search in searches if (us := search.run()) is not None), default=None)
    winner = min(searches, key=lambda search: search.best_us, default=None)
    if not winner or not winner.best:
        return Solution(None, True)
    plan = as_plan(winner.table, winner.best)
    plan = replace(plan, lower_bound_us=plan.makespan_us, all_gpus_us=all_gpus_us)
    return Solution(plan, True, ((time.perf_counter() - began, plan.makespan_us),))


def _solve_compiled(table: CostTable, time_limit_s: float | None, any_plan: bool) -> Solution:
    # Only a real search for a placement pays for importing numba.
    from meshwright.plan.annealer import load_annealing
    from meshwright.plan.anytime import NEVER_US, AnytimeSearch, anneals, best_on_all_gpus
    from meshwright.plan.tree import load_kernels

    load_kernels()
    if anneals(table):
        load_annealing()
    began = time.perf_counter()
    searches = [AnytimeSearch(*each) for each in _arrangements(table.fitting)]
    all_gpus_us = None
    for search in searches if not any_plan else ():
        if len(search.groups) < 2 and (found := best_on_all_gpus(search.table, search.groups)):
            all_gpus_us = min(search.offer(found), all_gpus_us or NEVER_US)
    running = {search: search.steps() for search in searches}
    work = 0
    while running:
        for search, steps in list(running.items()):
            done = next(steps, 0)
            work += done
            if not done or search.bound_us >= min(other.best_us for other in searches):
                del running[search]
        has_plan = any(search.best for search in searches)
        if time_limit_s is None:
            over = work > DEFAULT_WORK
        else:
            late = time.perf_counter() - began > time_limit_s
            over = late and (has_plan or work > _LEAST_WORK)
        if over or (any_plan and has_plan):
            break
    bound_us = min((search.bound_us for search in searches), default=NEVER_US)
    winner = min(searches, key=lambda search: search.best_us, default=None)
    if not winner or not winner.best:
        return Solution(None, bound_us >= NEVER_US)
    plan = as_plan(winner.table, _in_group_order(winner.table, winner.groups, winner.best))
    plan = replace(plan, lower_bound_us=min(bound_us, plan.makespan_us), all_gpus_us=all_gpus_us)
    return Solution(plan, plan.optimal, tuple((at - began, us) for at, us in winner.history))


def _arrangements(table: CostTable) -> list[tuple[CostTable, tuple[Group, ...]]]:
    """Return the table and the groups of each arrangement that leaves every call a row."""
    found = [(_arranged(table, groups), groups) for groups in table.space.arrangements or ((),)]
    return [each for each in found if all(len(call.rows) for call in each[0].calls)]


def _arranged(table: CostTable, groups: tuple[Group, ...]) -> CostTable:
    """Keep the rows with which the groups can follow each other from GPU 0 without a gap."""
    if not groups:
        return table
    calls = {call.name: call for call in table.calls}
    masks = {name: np.ones(len(call.rows), np.bool_) for name, call in calls.items()}
    for number, group in enumerate(groups):
        for name in group:
            if table.gpus > table.gpus_per_node and number < len(groups) - 1:
                masks[name] &= calls[name].rows.layouts.gpus % table.gpus_per_node == 0
            if (first := calls[name].first_gpu) is None:
                continue
            if number > 1:
                raise InputError(
                    f"{table.space.engine} puts {name} after two other groups of GPUs",
                    remedy="Pin the `gpus` of the calls before it, not its `first_gpu`.",
                )
            leader = groups[0][0]
            masks[leader] &= (calls[leader].rows.layouts.gpus if number else 0) == first
    kept = (call.keeping(masks[call.name]) for call in table.calls)
    return replace(
        table,
        calls=tuple(
            replace(c, first_gpu=None, rows=replace(c.rows, align=np.ones_like(c.rows.align)))
            for c in kept
        ),
    )


def _in_group_order(table: CostTable, groups: tuple[Group, ...], choice: Choice) -> Choice:
    if not groups:
        return choice
    position = table.positions
    leaders = [position[group[0]] for group in groups]
    sizes = [table.calls[at].rows.layouts.row(choice.rows[at]).gpus for at in leaders]
    starts = accumulate(sizes, initial=0)
    first = {name: at for group, at in zip(groups, starts, strict=False) for name in group}
    return replace(choice, first_gpus=tuple(first[call.name] for call in table.calls))
