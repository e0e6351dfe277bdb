"""The page of one run, or of several side by side."""

from collections.abc import Iterator, Sequence

import numpy as np

from meshwright.base.units import GIB, MIB, format_seconds
from meshwright.measure.columns import Columns
from meshwright.measure.goodput import AttemptTimes
from meshwright.measure.metrics import SLOW_RANK
from meshwright.report.load import Report
from meshwright.views import comparison_text as compared
from meshwright.views import goodput_text
from meshwright.views import run_text as text
from meshwright.views.breakdown import TIME, parts_table
from meshwright.views.evaluation_page import evaluation_sections
from meshwright.views.failure_page import failure_sections
from meshwright.views.page import PageSection, render_page
from meshwright.views.phases_page import length_sections, phase_sections, step_bars
from meshwright.views.predicted_text import measured_plan, predicted_table
from meshwright.views.run_answer import comparison_answer, report_answer
from meshwright.views.search_report import search_sections
from meshwright.views.svg import BLUE, GREEN, ORANGE, RED, Box, Curve, Lane, box_chart, line_chart
from meshwright.views.table import Table

_RANKS_SHOWN, _ATTEMPTS_SHOWN = 8, 12


def report_page(reports: Sequence[Report], advice: Sequence[PageSection] = ()) -> str:
    """Return the page of one report, with the sections of any `advice`, or of several compared."""
    if len(reports) > 1:
        return _comparison_page(reports)
    report, summary = reports[0], reports[0].summary
    sections = failure_sections(summary.failure) if summary.failure else []
    sections += search_sections(report.run) if report.run else []
    sections += [*phase_sections(report), *advice, *_time_spent(report), *_charts(reports)]
    sections += [*length_sections(report), *_against_plan(report), *_ranks(report)]
    sections += [
        PageSection("Figures", [Table(("", ""), text.figures(summary))]),
        PageSection("Notes", text.notes(report)),
    ]
    return render_page(
        text.title(report),
        sections,
        subtitle=text.steps_used(report) if summary.steps else "",
        answer=report_answer(report),
        is_bad=summary.failure is not None,
        figures=list(text.formatted(summary, (*text.HEADLINES, "goodput")).items()),
    )


def _comparison_page(reports: Sequence[Report]) -> str:
    sections = [
        PageSection("A step of each", [step_bars(reports)]),
        PageSection(
            "Figures", [compared.comparison_table(reports), *compared.comparison_notes(reports)]
        ),
    ]
    for report in reports:
        if failure := report.summary.failure:
            sections += failure_sections(failure, f" ({report.name})")
    settings = compared.differences_table(reports)
    is_long = len(settings.rows) > compared.MAX_DIFFERENCES
    sections += [*_charts(reports), PageSection("Settings", [settings], folded=is_long)]
    return render_page(f"{len(reports)} runs compared", sections, answer=comparison_answer(reports))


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
    yield from evaluation_sections(reports)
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
        remarks.append("The shaded steps are left out of the figures.")
    if 0 < top < highest:
        y_max = top
        remarks.append(f"The slowest step, at the top edge, took {format_seconds(highest)}.")
    chart = line_chart(
        curves,
        x_label=axis,
        y_format=format_seconds,
        from_zero=True,
        y_max=y_max,
        shade_until=warm,
        caption=" ".join(remarks),
    )
    return PageSection("Step time", [chart])


def _time_spent(report: Report) -> Iterator[PageSection]:
    summary = report.summary
    if parts := goodput_text.time_parts(summary):
        colours = dict.fromkeys(parts, ORANGE) | {goodput_text.PART_NAMES["steps_s"]: GREEN}
        whole_s = sum(summary.time_spent.values())
        table = parts_table("time spent", parts, TIME, whole=whole_s, colours=colours)
        meaning = "Goodput is the share of the job's time that went into steps that were kept."
        yield PageSection(f"Goodput: {summary.goodput:.1%}", [meaning, table])
    yield PageSection("Attempts", [_attempts_chart(report.log.attempts)])


def _attempts_chart(attempts: Sequence[AttemptTimes]) -> str:
    """Return a timeline of the latest starts of a run's ranks, with their hangs."""
    shown = list(enumerate(attempts, 1))[-_ATTEMPTS_SHOWN:]
    if not shown:
        return ""
    began = shown[0][1].started
    unit, unit_s = ("hours", 3600) if attempts[-1].ended - began > 7200 else ("seconds", 1)
    colours, lanes = {"running": BLUE}, []
    for number, attempt in shown:
        spans = [("running", attempt.started, attempt.ended)]
        if attempt.hangs:
            colours["hung"] = RED
            spans += [("hung", *hang) for hang in attempt.hangs]
        boxes = [
            Box("", (start - began) / unit_s, (end - began) / unit_s, colours[name], name)
            for name, start, end in spans
        ]
        took = format_seconds(attempt.ended - attempt.started)
        label = f"attempt {number}: {'failed after ' if attempt.failed else ''}{took}"
        lanes.append(Lane(label, boxes, 16))
    return box_chart(lanes, x_label=unit, colours=colours)


def _against_plan(report: Report) -> Iterator[PageSection]:
    if not (report.plan and report.summary.used_steps):
        return
    yield PageSection("Predicted against measured", [predicted_table(report, lettered=False)])
    if measured := measured_plan(report):
        from meshwright.views.plan_charts import timeline_chart

        yield PageSection("Planned timeline", [timeline_chart(report.plan)])
        yield PageSection("Measured timeline", [timeline_chart(measured, "The median iteration.")])


def _ranks(report: Report) -> Iterator[PageSection]:
    times = report.log.rank_s
    usual = sorted(times.values())[(len(times) - 1) // 2] if times else 0
    if len(times) < 2 or not usual:
        return
    slowest = sorted(times, key=times.__getitem__, reverse=True)[:_RANKS_SHOWN]
    ratios = {rank: times[rank] / usual for rank in slowest}
    lanes = [
        Lane(f"rank {rank}", [Box(f"{x:.2f}", 0, x, RED if x >= SLOW_RANK else BLUE)], 18)
        for rank, x in ratios.items()
    ]
    if slow := len(report.summary.slow_ranks):
        chart = box_chart(lanes, x_label="step time over the median rank's")
        yield PageSection("Slow ranks", [f"{slow:,} of {len(times):,} ranks stand out.", chart])
    else:
        yield PageSection("Slow ranks", [f"None of the {len(times):,} ranks stands out."])
