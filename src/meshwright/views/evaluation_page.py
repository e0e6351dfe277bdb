"""The charts of evaluations on held-out data, and of each reward function."""

from collections.abc import Iterator, Sequence

from meshwright.measure.columns import Columns
from meshwright.measure.evaluation import SIGNS
from meshwright.report.load import Report
from meshwright.views.page import PageSection
from meshwright.views.svg import Curve, line_chart

_MOST_CURVES = 8


def evaluation_sections(reports: Sequence[Report]) -> Iterator[PageSection]:
    logged = [(report, report.log.records) for report in reports if report.log.records]
    for figure in SIGNS:
        name = figure.removeprefix("eval_")
        found = [(r, records) for r, records in logged if len(records.evaluations.known(figure))]
        if not found:
            continue
        if len(reports) > 1:
            curves = [_curve(r.name, records.evaluations, figure) for r, records in found]
            caption = ""
        else:
            ((report, records),) = found
            curves = [_curve("held-out", records.evaluations, figure)]
            curves += [_curve("training", records.columns, name)] if name in records.columns else []
            caption = f"The best evaluation is that of step {report.summary.best_eval_step}."
        yield PageSection(f"Held-out {name}", [line_chart(curves, x_label="step", caption=caption)])
    if len(reports) == 1 and logged:
        steps = logged[0][1].columns
        parts = [name for name in steps if name.startswith("reward/")][:_MOST_CURVES]
        if len(parts) > 1:
            curves = [_curve(name.removeprefix("reward/"), steps, name) for name in parts]
            chart = line_chart(curves, x_label="step", caption="Before their weights.")
            yield PageSection("Reward functions", [chart])


def _curve(label: str, rows: Columns, column: str) -> Curve:
    return Curve(label, rows["step"], rows[column])
