"""The sections of a report's page that show an RL step's phases and lengths."""

from collections.abc import Iterator, Mapping, Sequence

from markupsafe import Markup

from meshwright.base.units import format_seconds
from meshwright.measure.columns import Columns
from meshwright.report.load import Report
from meshwright.views.breakdown import TIME, parts_table, stacked_bars
from meshwright.views.page import PageSection
from meshwright.views.phases_text import (
    PHASE_NAMES,
    inner_phases,
    notable_parts,
    phase_name,
    phase_remarks,
    step_parts,
    whole_step_s,
)
from meshwright.views.svg import GREY, Curve, line_chart

_LENGTH_NAMES = {
    "mean_response_len": "mean response",
    "max_response_len": "longest response",
    "mean_prompt_len": "mean prompt",
}


def phase_sections(report: Report) -> Iterator[PageSection]:
    """Yield the phases of an RL report's mean step, and their times over its steps."""
    summary, records = report.summary, report.log.records
    if not (records and step_parts(summary)):
        return
    notable = notable_parts(summary)
    named = {phase_name(summary, key): time for key, time in notable.items()}
    table = parts_table("phase", named, TIME, whole=whole_step_s(summary))
    inner = [f"{name.capitalize()}: {time}." for name, time in inner_phases(summary)]
    # The page's answer has named the bottleneck.
    remarks = phase_remarks(summary)[1 if summary.bottleneck and not summary.failure else 0 :]
    yield PageSection("Phases of a step", [table, *inner, *remarks])
    longest = sorted(notable, key=notable.__getitem__, reverse=True)[:GREY]
    if curves := _curves(records.columns, {key: phase_name(summary, key) for key in longest}):
        chart = line_chart(curves, x_label="step", y_format=format_seconds, from_zero=True)
        yield PageSection("Phases over the run", [chart])


def length_sections(report: Report) -> Iterator[PageSection]:
    records = report.log.records
    if records and (curves := _curves(records.columns, _LENGTH_NAMES)):
        title = "Lengths" if len(curves) > 1 else curves[0].name.capitalize()
        chart = line_chart(curves, x_label="step", from_zero=True)
        yield PageSection(f"{title}, in tokens", [chart])


def _curves(steps: Columns, names: Mapping[str, str]) -> list[Curve]:
    """Return a curve for each column that has enough values to draw a line."""
    drawn = (column for column in names if len(steps.known(column)) > 1)
    return [Curve(names[column], steps["step"], steps[column]) for column in drawn]


def step_bars(reports: Sequence[Report]) -> Markup:
    """Return a bar for each report's mean step, divided into its phases where it has any."""
    steps = {}
    for number, report in enumerate(reports, 1):
        if step_s := report.summary.mean_step_s:
            parts = {PHASE_NAMES[key]: time for key, time in step_parts(report.summary).items()}
            steps[f"{number}. {report.name}: {format_seconds(step_s)}"] = parts or {"step": step_s}
    return stacked_bars(steps, TIME)
