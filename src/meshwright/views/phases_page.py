"""The sections of a report's page that show an RL step's phases and lengths."""

from collections.abc import Iterator, Mapping, Sequence

from meshwright.base.units import format_seconds
from meshwright.measure.columns import Columns
from meshwright.report.load import Report
from meshwright.views.page import PageSection
from meshwright.views.phases_text import PHASE_NAMES, phase_remarks, phases_table, step_parts
from meshwright.views.svg import Box, Curve, box_chart, legend, line_chart
from meshwright.views.table import Table

_LENGTH_NAMES = {
    "mean_response_len": "mean response",
    "max_response_len": "longest response",
    "mean_prompt_len": "mean prompt",
}


def phase_sections(reports: Sequence[Report]) -> Iterator[PageSection]:
    """Yield the phases of one RL report over its steps, or a bar for each of several reports."""
    timed = [report for report in reports if step_parts(report.summary)]
    if len(timed) > 1:
        yield PageSection("Phases of a step", [_bars(timed)])
    elif len(reports) == 1 and timed and (records := timed[0].log.records):
        summary = timed[0].summary
        names = {key: PHASE_NAMES[key] for key in step_parts(summary)}
        parts: list[str | Table] = [*phase_remarks(summary), phases_table(summary)]
        if curves := _curves(records.columns, names):
            parts.append(
                line_chart(curves, x_label="step", y_format=format_seconds, from_zero=True)
            )
        yield PageSection("Phases of a step", parts)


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


def _bars(reports: Sequence[Report]) -> str:
    steps = [step_parts(report.summary) for report in reports]
    keys = [key for key in PHASE_NAMES if any(key in parts for parts in steps)]
    boxes = []
    for lane, parts in enumerate(steps):
        start = 0.0
        for key, time in parts.items():
            name = PHASE_NAMES[key]
            tip = f"{name}: {format_seconds(time)}"
            boxes.append(Box(name, start, start + time, lane, colour=keys.index(key), tip=tip))
            start += time
    lanes = [(lane + 0.5, report.name[-40:]) for lane, report in enumerate(reports)]
    return box_chart(boxes, lanes, x_label="seconds") + legend([PHASE_NAMES[key] for key in keys])
