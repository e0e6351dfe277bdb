"""An estimated RL step as a plan, with its timeline, its phases and its likely range."""

from dataclasses import replace

from meshwright.cost.host_memory import usable_host_bytes
from meshwright.cost.rl_range import step_range
from meshwright.cost.rl_step import RLStep, actor_of
from meshwright.plan.rl.arrangements import call_groups
from meshwright.spec.memory_limit import MemoryLimit
from meshwright.spec.placement import Event, Plan
from meshwright.spec.profile import Profile
from meshwright.spec.regimes import ASYNCHRONOUS


def plan_of_step(step: RLStep, limit: MemoryLimit, framework: str, profile: Profile | None) -> Plan:
    """Return the plan of one step, as it runs once an asynchronous job has filled its pipeline."""
    flow, cluster, actor = step.flow, step.cluster, actor_of(step.flow)
    step_us, sync_us = round(step.step_s * 1e6), round(step.phases["sync_s"] * 1e6)
    calls = {call.name: step.calls[call.name] for call in flow.calls}
    calls[actor.name] = replace(calls[actor.name], time_us=calls[actor.name].time_us - sync_us)
    trainers, generators, _ = call_groups(flow)
    events, ends_us = [], [0, 0]
    for name, placed in calls.items():
        side = int(step.regime in ASYNCHRONOUS and name in trainers)
        events.append(Event(name, 0, ends_us[side], ends_us[side] + placed.time_us))
        ends_us[side] += placed.time_us
    end_us = max(step_us, max(ends_us))
    events += [Event(name, 0, end_us - sync_us, end_us, actor.name) for name in generators]
    plan = Plan(
        calls,
        tuple(calls),
        step_us,
        flow=flow,
        cluster=cluster,
        calibrated=bool(profile and profile.covers(cluster.device.name)),
        gpus=cluster.gpus,
        gpus_per_node=cluster.gpus_per_node,
        timeline=tuple(events),
        host_bytes=step.host_bytes,
        time_range=step_range(flow, cluster.device, framework, profile),
        phases=step.phases,
    ).judged_by(limit)
    overfills_host = step.host_bytes > usable_host_bytes(cluster)
    return replace(plan, verdict="does_not_fit") if overfills_host else plan
