"""Giving up a little time for memory, since the cost model cannot tell close times apart."""

from dataclasses import replace

import numpy as np

from meshwright.cost.columns import Floats
from meshwright.cost.layouts import Ints, Layouts
from meshwright.plan.schedule import Choice, as_plan
from meshwright.plan.table import CostTable
from meshwright.spec.placement import Plan

TIME_TOLERANCE = 0.01
"""Times that differ by no more than this share count as equal."""
_TRIES_PER_CALL = 3


def smallest_of_fastest(times: Floats | Ints, peak_bytes: Floats | Ints) -> int:
    """Return the position with the least memory among those that are about as fast as any."""
    close = np.flatnonzero(times <= times.min() * (1 + TIME_TOLERANCE))
    return int(close[np.lexsort((times[close], peak_bytes[close]))[0]])


def with_less_memory(fastest: Plan, table: CostTable) -> Plan:
    """Return the plan with smaller layouts, as far as the tolerance allows.

    Every call keeps its GPUs and its place in the order. The highest peaks are lowered first.
    """
    placed = [fastest.calls[call.name] for call in table.calls]
    choice = choice_of(fastest, table)
    most_us = int(fastest.makespan_us * (1 + TIME_TOLERANCE))
    plan = fastest
    peaks = [p.peak_bytes for p in placed]
    for at in sorted(range(len(placed)), key=peaks.__getitem__, reverse=True):
        spare_us = (most_us - plan.makespan_us) // table.iterations
        for row in _smaller_rows(plan, table, at, choice.rows[at], spare_us):
            other = replace(choice, rows=(*choice.rows[:at], row, *choice.rows[at + 1 :]))
            if (tried := as_plan(table, other)).makespan_us <= most_us:
                plan, choice = tried, other
                break
    return replace(fastest, calls=plan.calls, makespan_us=plan.makespan_us, timeline=plan.timeline)


def choice_of(plan: Plan, table: CostTable) -> Choice:
    """Return the rows of the table, the first GPUs and the order that a plan was made from."""
    placed = [plan.calls[call.name] for call in table.calls]
    rows = (_row_of(Layouts.of([p.layout]), table, at) for at, p in enumerate(placed))
    order = tuple(table.positions[name] for name in plan.order)
    return Choice(tuple(rows), tuple(p.first_gpu for p in placed), order)


def _row_of(wanted: Layouts, table: CostTable, at: int) -> int:
    columns = vars(table.calls[at].rows.layouts)
    return int(np.all([columns[key] == x for key, x in vars(wanted).items()], axis=0).argmax())


def _smaller_rows(plan: Plan, table: CostTable, at: int, row: int, spare_us: int) -> list[int]:
    """Return the best few rows that could replace a call's `row` and leave its GPUs emptier."""
    call = table.calls[at]
    rows, span = call.rows, plan.calls[call.name].span
    own_peaks = rows.peak_bytes
    fullest = np.zeros(len(rows), np.int64)
    others = [placed for name, placed in plan.calls.items() if name != call.name]
    for gpu in {span.start} | {other.first_gpu for other in others if other.first_gpu in span}:
        here = [other for other in others if gpu in other.span]
        static = rows.static_bytes + sum(other.static_bytes for other in here)
        active = np.maximum(rows.active_bytes, max((o.active_bytes for o in here), default=0))
        fullest = np.maximum(fullest, static + active)
    as_fast = rows.time_us <= rows.time_us[row] * (1 + TIME_TOLERANCE)
    better = (fullest < fullest[row]) & (as_fast | (rows.time_us <= rows.time_us[row] + spare_us))
    better |= (fullest == fullest[row]) & (own_peaks < own_peaks[row]) & as_fast
    better &= rows.layouts.gpus == len(span)
    if any(call.name in group for group in table.space.same_degrees):
        keys = rows.layouts.weight_keys
        better &= (keys == keys[:, [row]]).all(axis=0)
    found = np.flatnonzero(better)
    found = found[np.lexsort((rows.time_us[found], own_peaks[found], fullest[found]))]
    return [int(each) for each in found[:_TRIES_PER_CALL]]
