"""Simulated annealing over whole plans. A step's cost does not grow with the number of rows."""

from math import exp

from meshwright.cost.layouts import Ints
from meshwright.plan import schedule
from meshwright.plan.kernel.bounds import move_us, simulate
from meshwright.plan.kernel.compiled import entry, kernel
from meshwright.plan.kernel.perturbing import draw, held_bytes, is_tied, perturb
from meshwright.plan.kernel.relations import link_tasks
from meshwright.plan.kernel.state import AREA, GPUS, LANES, TIME, Record
from meshwright.plan.schedule import CALL, SOURCE, WEIGHT_BYTES

fill_tasks = kernel(schedule.fill_tasks)

CURRENT, TRIAL, BEST = range(3)
_MEMORY_PENALTY = 0.5
"""A plan that needs 10% too much memory counts as 5% slower, so the search can pass through it."""


@kernel
def score(s: Record, plan: Record, rows: Ints, area_weight: float) -> bool:
    """Set a plan's makespan and energy, and return whether it fits in memory.

    The energy includes GPU time, which guides the calls that are off the critical path.
    """
    excess = area = 0
    for a in range(s.calls):
        static, active = held_bytes(s, plan, rows, plan.start[a], -1)
        excess = max(excess, static + active - s.memory)
        area += rows[plan.row[a], AREA]
        s.seen_meets[a] = 0
        for b in range(s.calls):
            s.seen_meets[a] |= (plan.start[a] < plan.end[b] and plan.start[b] < plan.end[a]) << b
    count = fill_tasks(s.flow, plan.order, s.calls, 0, s.tasks)
    for task in range(count):
        call, source = s.tasks[task, CALL], s.tasks[task, SOURCE]
        if call == source:
            us = rows[plan.row[call], TIME]
        elif is_tied(plan, rows, call, source):
            us = 0
        else:
            lanes = min(rows[plan.row[source], GPUS], rows[plan.row[call], LANES])
            us = move_us(s.tasks[task, WEIGHT_BYTES], lanes, s.latency_us, s.bytes_per_us)
        s.durations[task] = us
    link_tasks(s.tasks, count, s.seen_meets, s.waits)
    plan.makespan_us = simulate(count, s.iterations, s.waits, s.durations, s.ends)
    time_us = 1 + plan.makespan_us + area_weight * area * s.iterations
    plan.energy = time_us * (1 + _MEMORY_PENALTY * excess / s.memory)
    return excess == 0


@entry
def anneal(
    searches: Record,
    plans: Record,
    rows: Ints,
    ties: int,
    steps: int,
    temperature: float,
    area_weight: float,
) -> None:
    """Take so many steps. The temperature is a share of the energy; `ties` is a mask of links."""
    s = searches[0]
    for _ in range(steps):
        plans[TRIAL] = plans[CURRENT]
        current, trial = plans[CURRENT], plans[TRIAL]
        s.work += 30 * s.calls
        if not perturb(s, trial, current, rows, ties):
            continue
        s.work += s.calls * s.calls * (10 + 2 * s.iterations)
        if score(s, trial, rows, area_weight) and trial.makespan_us < plans[BEST].makespan_us:
            plans[BEST] = trial
        if draw(s, 1 << 20) < exp((1 - trial.energy / current.energy) / temperature) * (1 << 20):
            plans[CURRENT] = trial
