"""The plan of an RL job whose engine has one group of trainers, and inference servers."""

from dataclasses import replace
from functools import partial

import numpy as np

from meshwright.base.units import format_bytes
from meshwright.cost.host_memory import HostUse, on_fullest_node
from meshwright.cost.margin import memory_limit
from meshwright.cost.rl_step import estimate_step
from meshwright.plan.infeasible import NothingFits, fewest_gpus
from meshwright.plan.rl.search import RLSearch, Variant
from meshwright.plan.rl.step_plan import plan_of_step
from meshwright.plan.table import CostTable
from meshwright.spec.flow import Flow
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job
from meshwright.spec.memory_limit import MemoryLimit
from meshwright.spec.placement import Plan
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

_EXPLAINED_SHARDINGS = 64


def plan_rl(job: Job, flow: Flow, space: Space, profile: Profile | None) -> Plan:
    """Return the fastest plan under the lowest of the memory limit's ceilings that has one."""
    cluster, limit = job.cluster, memory_limit(job.cluster, job.headroom, profile)
    search = RLSearch(job, flow, space, profile)
    safest, *others = limit.ceilings_bytes()
    found = search.best(safest)
    # The highest ceiling goes first, so that a hopeless job is refused after one more search.
    if not found and others and search.best(others[-1]):
        found = next(filter(None, map(search.best, others)))
    if not found:
        empty = CostTable((), cluster.gpus, cluster.gpus_per_node, limit.usable_bytes)
        fewest = partial(fewest_gpus, job, partial(_has_plan, space=space, profile=profile))
        raise NothingFits(empty, fewest, cause=_cause(search, limit))
    taken, fastest_s = found
    framework = space.framework
    step = estimate_step(
        taken.flow, cluster, taken.placements, framework=framework, profile=profile
    )
    plan = plan_of_step(step, limit, framework, profile)
    traded_us = min(round((taken.step_s - fastest_s) * 1e6), plan.makespan_us)
    bound_us = plan.makespan_us - traded_us
    return replace(plan, engine=space.engine, lower_bound_us=bound_us, traded_us=traded_us)


def _has_plan(job: Job, space: Space, profile: Profile | None) -> bool:
    ceiling = memory_limit(job.cluster, job.headroom, profile).most_fitting_bytes
    return RLSearch(job, build_flow(job), space, profile).best(ceiling) is not None


def _cause(search: RLSearch, limit: MemoryLimit) -> str:
    """Say what keeps the job from fitting, in the variant that needs the least memory."""
    variant, ceiling = search.variants[-1], limit.most_tight_bytes
    room = f"and a GPU has {format_bytes(limit.usable_bytes)} to give"
    for group in (*variant.shared, *(group for span in variant.apart for group in span)):
        for call, rows in zip(group.calls, group.rows(ceiling), strict=True):
            if len(rows) and rows.peak_bytes.min() > ceiling:
                least = rows.placed(int(rows.peak_bytes.argmin()), 0)
                size = format_bytes(least.peak_bytes)
                return f"{call.name} needs at least {size} per GPU ({least.layout}), {room}"
    if shortfall := _trainer_shortfall(variant, ceiling, room):
        return shortfall
    how = f"{search.space.engine} places them" if search.space.engine else "its regime places them"
    pinned = " with their pins" if search.job.pins or search.job.rollout_gpus else ""
    return f"each call fits alone, but not all together as {how}{pinned}"


def _trainer_shortfall(variant: Variant, ceiling: int, room: str) -> str:
    group, cluster = variant.trainers, variant.trainers.job.cluster
    leanest = np.argsort(group.bounds[2], kind="stable")[:_EXPLAINED_SHARDINGS]
    priced = group.priced(leanest)
    if len(group.choices(priced, ceiling).seconds):
        return ""
    for call, rows in zip(group.calls, priced, strict=True):
        if not len(rows.slot):
            continue
        peaks = rows.static_bytes + rows.active_bytes
        if peaks.min() > ceiling:
            layout = rows.layouts.row(int(peaks.argmin()))
            how = replace(layout, micro_batch=1) if group.plans_budget else layout
            return f"{call.name} needs at least {format_bytes(peaks.min())} per GPU ({how}), {room}"
    names = " and ".join(call.name for call in group.calls)
    on_host = sum(
        np.min(on_fullest_node(cluster, rows.layouts.gpus, rows.host_bytes), initial=np.inf)
        for rows in priced
    )
    if np.isfinite(on_host) and not (use := HostUse(cluster, int(on_host))).fits:
        return f"{names} would keep at least {use}"
    return f"each call fits alone, but {names} do not fit together, {room}"
