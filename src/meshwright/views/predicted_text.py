"""What a run measured, beside what its plan predicted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from string import ascii_letters
from typing import TYPE_CHECKING

from meshwright.base.units import format_bytes, format_seconds
from meshwright.measure.metrics import Summary, timed_phases
from meshwright.report.load import Report
from meshwright.views.part_names import task_name
from meshwright.views.phases_text import PHASE_NAMES
from meshwright.views.table import Table

if TYPE_CHECKING:
    from meshwright.spec.placement import Plan


def _call_figures(report: Report) -> dict[str, dict[str, float]]:
    """Return the median start, end and move of each call over the last records used."""
    first = report.summary.used_first_step or 0
    last = report.summary.used_last_step or 0
    records = [r for r in report.log.details if first <= r.get("step", -1) <= last]
    every = [r["calls"] for r in records if isinstance(r.get("calls"), dict)]
    keys = ("start_s", "end_s", "move_s", "peak_bytes")
    return {
        name: {key: median(calls[name].get(key) or 0 for calls in had) for key in keys}
        for name in (report.plan.calls if report.plan else ())
        if (had := [calls for calls in every if name in calls])
    }


def measured_plan(report: Report) -> Plan | None:
    """Return the plan with the timeline that was measured, where the engine logs its calls."""
    from meshwright.spec.placement import Event

    plan, calls = report.plan, _call_figures(report)
    if not (plan and plan.flow and calls):
        return None
    events = []
    for name, call in calls.items():
        start, end, move = (round(call[key] * 1e6) for key in ("start_s", "end_s", "move_s"))
        if move and (source := plan.flow.call(name).weights_from):
            events.append(Event(name, 0, max(start - move, 0), start, source))
        events.append(Event(name, 0, start, end))
    return replace(plan, timeline=tuple(events), iterations=1)


def predicted_table(report: Report, *, lettered: bool = True) -> Table:
    """Return predicted beside measured. `lettered` marks calls as the text timeline does."""
    s, plan = report.summary, report.plan
    rows = [_ratio_row("step time", report.predicted_step_s, s.mean_step_s, format_seconds)]
    rows += [
        _ratio_row(f"{each.kind} memory", each.predicted_bytes, each.measured_bytes, format_bytes)
        for each in report.memory
    ]
    if plan:
        rows += [
            _ratio_row(name, predicted, measured, format_seconds)
            for name, predicted, measured in _phase_pairs(plan, s)
        ]
        letters = dict(zip(plan.order, ascii_letters, strict=False))
        for name, call in sorted(_call_figures(report).items(), key=lambda x: letters[x[0]]):
            times = plan.calls[name].time_us / 1e6, call["end_s"] - call["start_s"]
            label = f"{letters[name]} {name}" if lettered else task_name(name)
            rows.append(_ratio_row(label, *times, format_seconds))
    how = "calibrated" if plan and plan.calibrated else "uncalibrated"
    return Table(("", f"predicted ({how})", "measured", "measured/predicted"), rows)


def _phase_pairs(plan: Plan, summary: Summary) -> list[tuple[str, float, float]]:
    """Return the predicted and the measured time of each phase that an RL log times."""
    return [
        (
            " and ".join(PHASE_NAMES[name] for name in names),
            sum(plan.phases[name] for name in names),
            seconds,
        )
        for names, seconds in timed_phases(summary).items()
        if plan.phases.get(names[0])
    ]


def _ratio_row(
    name: str, predicted: float | None, measured: float | None, show: Callable[[float], str]
) -> list[str]:
    ratio = f"{measured / predicted:.2f}" if predicted and measured else "-"
    return [name, *(show(value) if value else "-" for value in (predicted, measured)), ratio]
