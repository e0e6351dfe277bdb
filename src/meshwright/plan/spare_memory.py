"""Giving a plan's serving engines the memory that its other calls leave free.

The search prefers small caches, since they fit more placements. A larger one is never slower, and
still serves when responses grow.
"""

from dataclasses import replace

import numpy as np

from meshwright.cost.layouts import Layouts
from meshwright.plan.candidates import Candidates
from meshwright.plan.layout_search import LayoutSearch
from meshwright.plan.memory_tradeoff import choice_of
from meshwright.plan.schedule import as_plan
from meshwright.plan.serving import has_paged_cache
from meshwright.plan.table import CostTable, Rows
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.placement import Plan
from meshwright.spec.profile import Profile


def with_largest_caches(
    plan: Plan, table: CostTable, job: Job, flow: Flow, profile: Profile | None
) -> Plan:
    """Return the plan with each generator's share raised as far as the table's ceiling allows."""
    for call in flow.calls:
        if not has_paged_cache(call, job.cluster, table.space.framework):
            continue
        at, placed = table.positions[call.name], plan.calls[call.name]
        choice, one = choice_of(plan, table), Layouts.of([placed.layout])
        others = [other for name, other in plan.calls.items() if name != call.name]
        starts = {placed.first_gpu} | {o.first_gpu for o in others if o.first_gpu in placed.span}
        held = max(sum(o.static_bytes for o in others if gpu in o.span) for gpu in starts)
        room_bytes = table.memory_bytes - held
        search = LayoutSearch(call, job.cluster, job.pin(call), one.gpus)
        candidates = Candidates(search, table.space, profile, room_bytes)
        before, after = candidates.estimated(one), candidates.serving_rows(one)
        if not len(after) or after.peak_bytes[0] > room_bytes:
            continue
        # The table's row also holds the time to fetch data, and any weights that wait.
        rows = table.calls[at].rows
        old = rows.take(np.array([choice.rows[at]]))
        new = replace(
            old,
            layouts=after.layouts,
            time_us=old.time_us + after.time_us - before.time_us,
            active_bytes=old.active_bytes + after.peak_bytes - before.peak_bytes,
        )
        grown = replace(table.calls[at], rows=Rows.joined([rows, new]))
        table = replace(table, calls=(*table.calls[:at], grown, *table.calls[at + 1 :]))
        choice = replace(choice, rows=(*choice.rows[:at], len(rows), *choice.rows[at + 1 :]))
        tried = as_plan(table, choice)
        plan = replace(
            plan,
            calls=tried.calls,
            makespan_us=tried.makespan_us,
            timeline=tried.timeline,
            lower_bound_us=min(plan.lower_bound_us, tried.makespan_us),
            traded_us=max(plan.traded_us + tried.makespan_us - plan.makespan_us, 0),
            all_gpus_us=plan.all_gpus_us and max(plan.all_gpus_us, tried.makespan_us),
        )
    return plan
