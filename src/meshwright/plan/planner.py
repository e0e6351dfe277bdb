"""The planner's entry points: the best plan for a job, or for a cost table."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.cost.margin import memory_limit
from meshwright.plan.cache import cached
from meshwright.plan.explanation import explained
from meshwright.plan.host_limit import checked_host_bytes, host_shortfall
from meshwright.plan.infeasible import NothingFits, fewest_for_job, fewest_for_table
from meshwright.plan.job_table import table_for_job
from meshwright.plan.memory_tradeoff import TIME_TOLERANCE, with_less_memory
from meshwright.plan.ranking import by_time, preferred_row, runners_up
from meshwright.plan.rl.arrangements import arranged, has_own_search
from meshwright.plan.rl.planner import plan_rl
from meshwright.plan.schedule import Choice, as_plan
from meshwright.plan.share_check import check_memory_shares
from meshwright.plan.solver import solve
from meshwright.plan.spare_memory import with_largest_caches
from meshwright.plan.table import CostTable
from meshwright.plan.working_layout import offer_layout
from meshwright.spec.flow import Flow
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job
from meshwright.spec.memory_limit import MemoryLimit
from meshwright.spec.placement import Plan
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

_LARGE_SYNC = 0.1
"""The share of a step from which a faster weight sync may make up for splitting the GPUs."""
_MOST_ENLARGEMENTS = 30


class SearchStopped(MeshwrightError):
    """The search ran out of time with neither a plan nor a proof that none exists."""


def plan_job(
    job: Job,
    *,
    space: Space | None = None,
    profile: Profile | None = None,
    time_limit_s: float | None = None,
    use_cache: bool = True,
) -> Plan:
    """Return the fastest plan that fits in memory. An engine's `space` limits the layouts.

    Up to 1% of time is traded for less memory. If none fits with a margin, the result is the best
    one without, and its `verdict` is `tight`. Raises `NothingFits`, or `InputError` for a job or a
    pin that breaks a rule.
    """
    space = space or Space()

    def make() -> Plan:
        flow = build_flow(job)
        narrowed = arranged(job, flow, space)
        check_memory_shares(job, flow, narrowed, profile)
        if has_own_search(job, flow, narrowed):
            return plan_rl(job, flow, narrowed, profile)
        try:
            plan = _plan_of_table(job, flow, narrowed, profile, time_limit_s)
        except NothingFits:
            if not (job.offload and job.offload_trainer is None and narrowed.may_offload_trainer):
                raise
            asleep = flow.with_options(offload_trainer=True)
            plan = _plan_of_table(job, asleep, narrowed, profile, time_limit_s)
        return _faster_split(plan, job, flow, narrowed, profile) or plan

    # Rules are code. An engine's are known by their source files; others cannot be hashed.
    sources = sorted({Path(rule.holds.__code__.co_filename) for rule in space.rules})
    if not use_cache or (sources and not space.engine) or not all(map(Path.is_file, sources)):
        return make()
    key = job, job.cluster.speed_scale, replace(space, rules=()), profile, time_limit_s
    inputs = repr(key).encode()
    return cached([inputs, *map(Path.read_bytes, sources)], make, timed=time_limit_s is not None)


def _faster_split(
    plan: Plan, job: Job, flow: Flow, space: Space, profile: Profile | None
) -> Plan | None:
    """Return an RL job's plan with servers on their own GPUs, if that beats the solver's `plan`.

    Such servers get their weights faster, but a table has one price for the sync in any placement.
    """
    if flow.regime or not space.may_offload_trainer or flow.name == "custom":
        return None
    if plan.phases.get("sync_s", 0) < _LARGE_SYNC * plan.iteration_s:
        return None
    job = replace(job, regime="split")
    with suppress(MeshwrightError):
        flow = build_flow(job)
        split = plan_rl(job, flow, arranged(job, flow, space), profile)
        is_faster = split.iteration_s * (1 + TIME_TOLERANCE) < plan.iteration_s
        if is_faster and split.verdict in ("fits", plan.verdict):
            return split
    return None


def _plan_of_table(
    job: Job, flow: Flow, space: Space, profile: Profile | None, time_limit_s: float | None
) -> Plan:
    """Return the best plan from a table of every call's layouts, which the solver places freely."""
    limit = memory_limit(job.cluster, job.headroom, profile)
    try:
        fastest, table = _fastest_safe(job, flow, space, profile, limit, time_limit_s)
    except NothingFits as error:
        if len(flow.calls) == 1:
            call, most = flow.calls[0], limit.most_fitting_bytes
            error.offer = partial(offer_layout, call, job, space, job.pin(call), profile, most)
        raise
    plan = _traded_for_memory(fastest, table.fitting)
    plan = with_largest_caches(plan, table.fitting, job, flow, profile).judged_by(limit)
    if len(flow.calls) == 1:
        others = runners_up(table, flow.calls[0], job.cluster, profile, limit)
        plan = replace(plan, runners_up=others)
    host_bytes = checked_host_bytes(plan, flow, job.cluster, space.framework, profile)
    plan = replace(plan, host_bytes=host_bytes)
    plan = explained(plan, flow, job.cluster, space.framework, profile)
    calibrated = bool(profile and profile.covers(job.cluster.device.name))
    return replace(plan, flow=flow, cluster=job.cluster, engine=space.engine, calibrated=calibrated)


def plan_oversized(
    job: Job, space: Space, profile: Profile | None, time_limit_s: float | None
) -> Plan | None:
    """Return the plan with the best chance for a job that does not fit, if it has any.

    It enlarges the device's memory by half at a time, and returns the first plan that fits.
    """
    device = job.cluster.device
    for _ in range(_MOST_ENLARGEMENTS):
        device = replace(device, memory_bytes=device.memory_bytes * 3 // 2)
        larger = replace(job, cluster=replace(job.cluster, device=device))
        with suppress(MeshwrightError):
            plan = plan_job(larger, space=space, profile=profile, time_limit_s=time_limit_s)
            limit = memory_limit(job.cluster, job.headroom, profile)
            return replace(plan, cluster=job.cluster).judged_by(limit)
    return None


def _fastest_safe(
    job: Job,
    flow: Flow,
    space: Space,
    profile: Profile | None,
    limit: MemoryLimit,
    time_limit_s: float | None,
) -> tuple[Plan, CostTable]:
    """Return the fastest plan under the lowest of the limit's ceilings that has one."""
    fewest = partial(fewest_for_job, job, space, profile)
    build_table = partial(table_for_job, job, space, profile, flow=flow)
    table = build_table(ceiling_bytes=limit.most_fitting_bytes)
    if any(call.rows.peak_bytes.min() > limit.most_tight_bytes for call in table.calls):
        on_host = host_shortfall(flow, job.cluster, table, profile)
        raise NothingFits(table, fewest, limit.usable_bytes, on_host)
    with suppress(NothingFits, SearchStopped):
        return _best(table, time_limit_s, fewest), table
    table = build_table(ceiling_bytes=limit.most_tight_bytes)
    ceilings = limit.ceilings_bytes()[1:]
    if time_limit_s and ceilings:
        time_limit_s /= len(ceilings)
    # The highest ceiling goes first, so that a hopeless job is refused after one more search.
    try:
        plan = _best(table, time_limit_s, fewest)
    except NothingFits:
        raise NothingFits(table, fewest, limit.usable_bytes) from None
    for ceiling in ceilings:
        lower = replace(table, memory_bytes=ceiling)
        if plan.fullest_bytes <= ceiling:
            return plan, lower
        with suppress(NothingFits, SearchStopped):
            return _best(lower, time_limit_s, fewest), lower
    return plan, table


def _traded_for_memory(fastest: Plan, table: CostTable) -> Plan:
    if len(table.calls) == 1:
        plan = _plan_of_row(table, preferred_row(table.calls[0].rows))
    else:
        plan = with_less_memory(fastest, table)
    return replace(
        plan,
        lower_bound_us=fastest.lower_bound_us,
        traded_us=max(plan.makespan_us - fastest.makespan_us, 0),
        all_gpus_us=fastest.all_gpus_us and max(fastest.all_gpus_us, plan.makespan_us),
    )


def with_default_margin(plan: Plan) -> Plan:
    """Give a plan that was stored without a memory error band the default band, and a verdict."""
    if plan.cluster is None or plan.memory_error_bytes:
        return plan
    limit = memory_limit(plan.cluster)
    # A plan made with headroom has had its margin taken off already.
    return plan.judged_by(limit) if plan.memory_bytes >= limit.usable_bytes else plan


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
    fitting = table.fitting
    if not all(len(call.rows) for call in fitting.calls):
        raise NothingFits(table, fewest)
    if len(table.calls) == 1:
        return _plan_of_row(fitting, int(by_time(fitting.calls[0].rows)[0]))
    solution = solve(table, time_limit_s)
    if solution.plan:
        return solution.plan
    if solution.finished:
        raise NothingFits(table, fewest)
    raise SearchStopped(
        "the search stopped before it found a plan that fits, or proved that none does",
        remedy="Give it a longer --time-limit, or more GPUs.",
    )


def _plan_of_row(table: CostTable, row: int) -> Plan:
    call = table.calls[0]
    plan = as_plan(table, Choice((row,), (call.first_gpu or 0,), (0,)))
    on_all = call.rows.time_us[call.rows.layouts.gpus == table.gpus]
    all_gpus_us = int(on_all.min()) * table.iterations if len(on_all) else None
    return replace(plan, lower_bound_us=plan.makespan_us, all_gpus_us=all_gpus_us)
