"""The planner's entry points: the best plan for a job, or for a cost table."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.cost.profile import Profile, fingerprint
from meshwright.plan.cache import cached
from meshwright.plan.fill import fill_table
from meshwright.plan.ranking import by_time, runners_up
from meshwright.plan.schedule import Choice, as_plan
from meshwright.plan.shortfall import NothingFits, fewest_for_job, fewest_for_table
from meshwright.plan.table import CostTable
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job
from meshwright.spec.placement import Plan
from meshwright.spec.space import Space


def plan_job(
    job: Job,
    *,
    space: Space | None = None,
    profile: Profile | None = None,
    time_limit_s: float | None = None,
    use_cache: bool = True,
) -> Plan:
    """Return the fastest plan that fits, among those in an engine's `space`.

    Raises `NothingFits`, or `InputError` for a job or a pin that breaks a rule.
    """
    space = space or Space()

    def make() -> Plan:
        flow, table = build_flow(job), fill_table(job, space, profile)
        plan = _best(table, time_limit_s, partial(fewest_for_job, job, space, profile))
        if len(flow.calls) == 1:
            plan = replace(plan, runners_up=runners_up(table, flow.calls[0], job.cluster, profile))
        calibrated = bool(profile and profile.covers(job.cluster.device.name))
        return replace(
            plan, flow=flow, cluster=job.cluster, engine=space.engine, calibrated=calibrated
        )

    # Rules are code. An engine's are known by their source files; others cannot be hashed.
    sources = sorted({Path(rule.holds.__code__.co_filename) for rule in space.rules})
    if not use_cache or (sources and not space.engine) or not all(map(Path.is_file, sources)):
        return make()
    inputs = repr((job, replace(space, rules=()), fingerprint(profile), time_limit_s)).encode()
    return cached([inputs, *map(Path.read_bytes, sources)], make, timed=time_limit_s is not None)


def plan_table(
    table: CostTable, *, time_limit_s: float | None = None, use_cache: bool = True
) -> Plan:
    """Return the fastest plan for a cost table. Raises `NothingFits` if there is none."""
    make = partial(_best, table, time_limit_s, partial(fewest_for_table, table))
    if not use_cache:
        return make()
    inputs = [repr(time_limit_s).encode(), *_contents(table)]
    return cached(inputs, make, timed=time_limit_s is not None)


def _contents(table: CostTable) -> Iterator[bytes]:
    yield repr(replace(table, calls=())).encode()
    for call in table.calls:
        facts, rows = dict(vars(call)), dict(vars(call.rows))
        del facts["rows"], rows["layouts"]
        yield repr(facts).encode()
        yield from (column.tobytes() for column in (vars(call.rows.layouts) | rows).values())


def _best(table: CostTable, time_limit_s: float | None, fewest: Callable[[], int | None]) -> Plan:
    if time_limit_s is not None and not time_limit_s >= 0:
        raise InputError(f"the time limit is {time_limit_s}", remedy="Give seconds, 0 or more.")
    fitting = table.fitting()
    if not all(len(call.rows) for call in fitting.calls):
        raise NothingFits(table, fewest)
    if len(table.calls) == 1:
        return _fastest_row(fitting)
    # Only a flow of several calls pays for importing numba.
    from meshwright.plan.solver import solve

    solution = solve(fitting, time_limit_s)
    if solution.plan:
        return solution.plan
    if solution.finished:
        raise NothingFits(table, fewest)
    raise MeshwrightError(
        "the search stopped before it found a plan that fits, or proved that none does",
        remedy="Give it a longer --time-limit, or more GPUs.",
    )


def _fastest_row(table: CostTable) -> Plan:
    call = table.calls[0]
    plan = as_plan(table, Choice((int(by_time(call.rows)[0]),), (call.first_gpu or 0,), (0,)))
    on_all = call.rows.time_us[call.rows.layouts.gpus == table.gpus]
    all_gpus_us = int(on_all.min()) * table.iterations if len(on_all) else None
    return replace(plan, lower_bound_us=plan.makespan_us, all_gpus_us=all_gpus_us)
