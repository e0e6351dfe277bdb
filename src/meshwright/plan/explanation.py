"""What a plan stores to explain itself: its likely range, and where time and memory go."""

from dataclasses import replace
from math import prod

from meshwright.cost.estimate import estimate, ranked_parts
from meshwright.cost.layouts import Layouts
from meshwright.cost.rl.engines import rl_traits
from meshwright.cost.rl_range import step_range
from meshwright.cost.rl_step import estimate_step
from meshwright.cost.time_range import time_range
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.placement import Plan, TimeRange
from meshwright.spec.profile import Profile


def explained(
    plan: Plan, flow: Flow, cluster: Cluster, framework: str, profile: Profile | None
) -> Plan:
    """Return the plan with its likely range and, if it has one call, the parts of that."""
    plan = replace(plan, time_range=_flow_range(plan, flow, cluster, framework, profile))
    if rl_traits(framework, flow.calls[0], cluster):
        step = estimate_step(flow, cluster, plan.calls, framework=framework, profile=profile)
        likely = step_range(step.flow, cluster.device, framework, profile)
        return replace(plan, time_range=likely, phases=step.phases)
    if len(flow.calls) > 1:
        return plan
    call = flow.calls[0]
    layouts = Layouts.of([plan.calls[call.name].layout])
    found = estimate(call, cluster, layouts, profile=profile, framework=framework)
    return replace(
        plan,
        time_parts=ranked_parts(found.time_parts, float),
        memory_parts=ranked_parts(found.memory_parts, int),
    )


def _flow_range(
    plan: Plan, flow: Flow, cluster: Cluster, framework: str, profile: Profile | None
) -> TimeRange | None:
    """Weigh each call's range by its time, as if all of them erred in the same direction."""
    whole_us = max(sum(placed.time_us for placed in plan.calls.values()), 1)
    spreads, unmeasured = [], list[str]()
    for call in flow.calls:
        if not (own := time_range(call, cluster.device, framework, profile)):
            return None
        spreads.append(own.spread ** (plan.calls[call.name].time_us / whole_us))
        unmeasured += own.unmeasured
    return TimeRange(round(prod(spreads), 3), tuple(dict.fromkeys(unmeasured)))
