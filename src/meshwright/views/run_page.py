"""The page of one run, or of several side by side."""

from collections.abc import Iterator, Sequence

import numpy as np

from meshwright.base.units import GIB, MIB, format_seconds
from meshwright.measure.columns import Columns
from meshwright.measure.metrics import SLOW_RANK
from meshwright.report.load import Report
from meshwright.views import goodput_text
from meshwright.views import run_text as text
from meshwright.views.failure_page import failure_sections
from meshwright.views.page import PageSection, render_page
from meshwright.views.phases_page import length_sections, phase_sections
from meshwright.views.search_report import search_sections
from meshwright.views.svg import Box, Curve, box_chart, legend, line_chart
from meshwright.views.table import Table

_RANKS_SHOWN = 16


def report_page(reports: Sequence[Report], advice: Sequence[PageSection] = ()) -> str:
    alone = reports[0] if len(reports) == 1 else None
    sections = [
        section
        for report in reports
        if (failure := report.summary.failure)
        for section in failure_sections(failure, "" if alone else f" ({report.name})")
    ]
    if alone is None:
        used = text.comparison_notes(reports)
        sections.append(PageSection("Figures", [text.comparison_table(reports), *used]))
        if (settings := text.differences_table(reports)).rows:
            sections.append(PageSection("Settings", [settings]))
        return render_page(
            f"{len(reports)} runs compared",
            [*sections, *phase_sections(reports), *_charts(reports)],
        )
    sections += search_sections(alone.run) if alone.run else []
    sections += [*phase_sections(reports), *_charts(reports), *length_sections(alone)]
    sections += [*_time_spent(alone), *_against_plan(alone), *advice, *_ranks(alone)]
    if figures := text.figures(alone.summary):
        sections.append(PageSection("Figures", [Table(("", ""), figures), *text.notes(alone)]))
    headlines = list(text.formatted(alone.summary, text.HEADLINES).items())
    subtitle = text.steps_used(alone)
    return render_page(text.title(alone), sections, subtitle=subtitle, figures=headlines)


def _charts(reports: Sequence[Report]) -> Iterator[PageSection]:
    logged = [(r, r.log.records.columns) for r in reports if r.log.records]
    alone = logged[0][0] if len(reports) == 1 and logged else None
    numbered = all(r.log.records and r.log.records.numbered for r, _ in logged)
    axis = "step" if numbered else "record"

    def lines(column: str, label: str, scale: float = 1) -> list[Curve]:
        if sum(len(steps.known(column)) for _, steps in logged) < 2:
            return []
        return [
            Curve(label if alone else report.name, steps["step"], steps.get(column) / scale)
            for report, steps in logged
        ]

    def level(value: float | None, label: str = "predicted") -> list[Curve]:
        steps: Columns = logged[0][1]
        return [Curve(label, steps["step"][[0, -1]], [value] * 2, True)] if value else []

    for name in ("loss", "reward"):
        if curves := lines(name, name):
            yield PageSection(name.capitalize(), [line_chart(curves, x_label=axis)])
    if curves := lines("step_s", "measured"):
        yield _step_times(curves + level(alone.predicted_step_s if alone else None), reports, axis)
    most = max(r.summary.reserved_bytes or r.summary.peak_bytes or 0 for r in reports)
    size, unit = (GIB, "GiB") if most > GIB else (MIB, "MiB")
    kind = alone.memory[-1].kind if alone and alone.memory else "allocated"
    curves = lines("peak_bytes", kind, size)
    curves += lines("reserved_bytes", "reserved", size) if alone or not curves else []
    if curves:
        for figure in alone.memory if alone else ():
            curves += level((figure.predicted_bytes or 0) / size, f"predicted {figure.kind}")
        chart = line_chart(curves, x_label=axis, from_zero=True)
        yield PageSection(f"Peak memory per GPU, in {unit}", [chart])


def _step_times(curves: list[Curve], reports: Sequence[Report], axis: str) -> PageSection:
    """Chart the step times. The axis is cut, so that one slow step does not flatten the rest."""
    usual = [(r.summary.p95_step_s or 0, r.predicted_step_s or 0) for r in reports]
    top = 2 * max(max(pair) if len(reports) == 1 else pair[0] for pair in usual)
    highest = max(float(np.fmax.reduce(np.asarray(curve.y, float), initial=0)) for curve in curves)
    first, warm, y_max, remarks = reports[0].summary, None, None, []
    if len(reports) == 1 and first.used_first_step not in (None, first.first_step):
        warm = first.used_first_step
        remarks.append("The shaded steps are left out.")
    if 0 < top < highest:
        y_max = top
        remarks.append(f"The slowest step, at the top edge, took {format_seconds(highest)}.")
    chart = line_chart(
        curves, x_label=axis, y_format=format_seconds, from_zero=True, y_max=y_max, shade_until=warm
    )
    return PageSection("Step time", [chart, " ".join(remarks)])


def _time_spent(report: Report) -> Iterator[PageSection]:
    parts, boxes, start = goodput_text.time_parts(report.summary), [], 0.0
    whole_s = sum(parts.values())
    for index, (name, seconds) in enumerate(parts.items()):
        end = start + 100 * seconds / whole_s
        boxes.append(
            Box(name, start, end, 0, colour=index, tip=f"{name}: {format_seconds(seconds)}")
        )
        start = end
    if parts:
        chart = box_chart(boxes, [], x_label="percent of the job's time") + legend(list(parts))
        title = f"Goodput: {report.summary.goodput:.1%}"
        yield PageSection(title, [chart, goodput_text.time_table(report.summary)])


def _against_plan(report: Report) -> Iterator[PageSection]:
    if not (report.plan and report.summary.used_steps):
        return
    yield PageSection("Predicted against measured", [text.predicted_table(report)])
    if measured := text.measured_plan(report):
        from meshwright.views.plan_page import timeline_chart

        yield PageSection("Planned timeline", [timeline_chart(report.plan)])
        yield PageSection("Measured timeline", [timeline_chart(measured), "The median iteration."])


def _ranks(report: Report) -> Iterator[PageSection]:
    times = report.log.rank_s
    usual = sorted(times.values())[(len(times) - 1) // 2] if times else 0
    if len(times) < 2 or not usual:
        return
    slowest = sorted(times, key=times.__getitem__, reverse=True)[:_RANKS_SHOWN]
    boxes = [
        Box(f"{ratio:.2f}", 0, ratio, lane, colour=3 if ratio >= SLOW_RANK else 0)
        for lane, ratio in enumerate(times[rank] / usual for rank in slowest)
    ]
    lanes = [(lane + 0.5, f"rank {rank}") for lane, rank in enumerate(slowest)]
    chart = box_chart(boxes, lanes, x_label="step time over the median rank's", lane_px=20)
    slow = len(report.summary.slow_ranks)
    yield PageSection("Slow ranks", [f"{slow or 'None'} of {len(times)} ranks stand out.", chart])
