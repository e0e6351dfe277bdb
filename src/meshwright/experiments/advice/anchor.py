"""Tying predictions to what a job's log measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from meshwright.cost.columns import Num
from meshwright.cost.rl_step import actor_of, whole_step_seconds
from meshwright.spec.flow import Flow
from meshwright.spec.placement import Placement, Plan
from meshwright.spec.rl_constants import PHASES

if TYPE_CHECKING:
    from meshwright.measure.metrics import Summary

WHOLE_STEP = "train_s"
"""The one phase of a job that is not run by an RL engine."""
_MOST_TIME_FACTOR = 1.5
"""A phase that took longer than this also waits for something that no change shortens."""
_LEAST_MEMORY_FACTOR = 0.7
"""A peak far below the prediction is more likely another rank's, or that of a smaller batch."""
_AFTER_OOM = 1.05


@dataclass(frozen=True)
class Anchor:
    """Corrections under which the job as it is gets its measured time and memory."""

    factors: Mapping[str, float] = field(default_factory=dict)
    """By phase."""
    fixed_s: Mapping[str, float] = field(default_factory=dict)
    """By phase, the seconds that no change affects."""
    step_factor: float = 1.0
    memory_factor: float = 1.0
    """For the calls that do not generate."""
    step_s: float | None = None
    """The measured step."""
    peak_bytes: int | None = None
    """The measured peak, if the memory factor follows from it."""
    ran: bool = False
    ran_out: bool = False
    """Whether the job ended for lack of device memory."""

    def phases(self, predicted: Mapping[str, Num]) -> dict[str, Num]:
        return {
            name: self.step_factor
            * (self.factors.get(name, 1) * predicted.get(name, 0.0) + self.fixed_s.get(name, 0))
            for name in PHASES
        }

    def applied(self, plan: Plan) -> Plan:
        """Return a plan with the corrections. If the job ran, no call exceeds the memory."""
        if not (plan.flow and (self.ran or self.ran_out)):
            return plan
        phases = self.phases(plan.phases or {WHOLE_STEP: plan.iteration_s})
        step_us = round(1e6 * float(step_seconds(plan.flow, phases)))
        stretch = step_us / max(plan.makespan_us, 1)
        calls = {}
        for call in plan.flow.calls:
            factor, old = (
                1 if call.kind == "generate" else self.memory_factor,
                plan.calls[call.name],
            )
            sizes = round(factor * old.static_bytes), round(factor * old.active_bytes)
            calls[call.name] = Placement(
                old.first_gpu, old.layout, round(stretch * old.time_us), *sizes
            )
        plan = replace(
            plan,
            calls={name: _within(plan.memory_bytes, x, calls) for name, x in calls.items()}
            if self.ran
            else calls,
            makespan_us=step_us,
            timeline=tuple(
                replace(e, start_us=round(stretch * e.start_us), end_us=round(stretch * e.end_us))
                for e in plan.timeline
            ),
            phases={name: float(phases[name]) for name in plan.phases},
            time_parts={name: stretch * seconds for name, seconds in plan.time_parts.items()},
            memory_parts={
                name: round(self.memory_factor * size) for name, size in plan.memory_parts.items()
            },
        )
        overfills_host = plan.verdict == "does_not_fit" and plan.host_bytes and not self.ran
        return plan if overfills_host else plan.judged_by(plan.memory_limit)


def _within(limit_bytes: int, own: Placement, calls: Mapping[str, Placement]) -> Placement:
    kept = sum(each.static_bytes for each in calls.values() if own.first_gpu in each.span)
    return replace(own, active_bytes=max(min(own.active_bytes, limit_bytes - kept), 0))


def step_seconds(flow: Flow, phases: Mapping[str, Num]) -> Num:
    if flow.regime:
        return whole_step_seconds(actor_of(flow), phases)
    return sum(phases.values())


def anchor_on(summary: "Summary", plan: Plan, gaps_bytes: int) -> Anchor:
    """Return the corrections for a job's plan. `gaps_bytes` is the fragmentation in its peak."""
    ran_out = summary.failure is not None and summary.failure.kind == "device_oom"
    ran = bool(summary.steps) and not ran_out
    anchor = Anchor(ran=ran, ran_out=ran_out)
    if plan.flow and summary.mean_step_s:
        anchor = _with_time(anchor, summary, plan, plan.flow)
    return _with_memory(anchor, summary, plan, gaps_bytes)


def _with_time(anchor: Anchor, summary: "Summary", plan: Plan, flow: Flow) -> Anchor:
    from meshwright.measure.metrics import timed_phases

    step_s = summary.mean_step_s or 0.0
    predicted = plan.phases or {WHOLE_STEP: plan.iteration_s}
    groups = {k: v for k, v in timed_phases(summary).items() if k[0] in plan.phases}
    factors, fixed_s = dict[str, float](), dict[str, float]()
    for names, seconds in (groups or {tuple(predicted): step_s}).items():
        ours = sum(predicted[name] for name in names) if groups else plan.iteration_s
        factor = min(seconds / ours, _MOST_TIME_FACTOR) if ours else 1
        factors |= dict.fromkeys(names, factor)
        fixed_s[names[0]] = (seconds - factor * ours) if groups else 0.0
    anchor = replace(anchor, factors=factors, fixed_s=fixed_s, step_s=step_s)
    explained_s = float(step_seconds(flow, anchor.phases(predicted)))
    if explained_s >= step_s:
        return replace(anchor, step_factor=step_s / explained_s)
    # Nothing overlaps the weight sync, so time that is counted there adds to the step as it is.
    rest = "sync_s" if flow.asynchronous else "other_s"
    return replace(anchor, fixed_s=fixed_s | {rest: fixed_s.get(rest, 0) + step_s - explained_s})


def _with_memory(anchor: Anchor, summary: "Summary", plan: Plan, gaps_bytes: int) -> Anchor:
    calls = [
        plan.calls[c.name] for c in (plan.flow.calls if plan.flow else ()) if c.kind != "generate"
    ]
    peak = sum(each.static_bytes for each in calls) + max(each.active_bytes for each in calls)
    factor, measured = 1.0, summary.peak_bytes or summary.reserved_bytes
    # Such a release of verl also counts the memory that its sleeping rollout has given back.
    if (
        not measured
        or summary.generate_includes_sync
        or measured > plan.memory_limit.most_tight_bytes
    ):
        measured = None
    else:
        factor = max(
            measured / (peak - gaps_bytes if summary.peak_bytes else peak), _LEAST_MEMORY_FACTOR
        )
    if measured and summary.reserved_bytes:  # The allocator may have needed more than its tensors.
        factor = max(factor, min(summary.reserved_bytes / peak, 1))
    if anchor.ran:
        factor = min(factor, plan.memory_bytes / peak)
    if anchor.ran_out:
        factor = max(factor, _AFTER_OOM * plan.memory_limit.most_tight_bytes / peak)
    return replace(anchor, memory_factor=factor, peak_bytes=measured)
