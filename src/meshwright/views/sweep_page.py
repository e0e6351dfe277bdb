"""The page of a sweep or a search: its table, and charts of predicted beside measured."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from meshwright.base.files import write_atomic, write_document
from meshwright.base.units import format_count, format_seconds
from meshwright.experiments.searches.jobs import trial_text
from meshwright.experiments.searches.trials import Trial
from meshwright.experiments.sweep import scaling_groups
from meshwright.experiments.sweeps.points import size_of
from meshwright.recipe.tree import Scalar
from meshwright.views import sweep_table
from meshwright.views.page import PageSection, render_page
from meshwright.views.svg import BLUE, ORANGE, Box, Curve, Lane, box_chart, line_chart
from meshwright.views.sweep_table import Record, SeriesResult
from meshwright.views.table import Table, counted, number

_CURVES, _BARS, _ANSWERS = 8, 40, 3


def results_page(result: SeriesResult) -> str:
    rows, key = sweep_table.records(result), result.as_json().get("key")
    sections = [PageSection("Results", [sweep_table.results_table(rows), *sweep_table.notes(rows)])]
    if key:
        charts = _by_size(rows, f"The largest {key}", "largest", _size)
        sections += _trials(rows, key)
    else:
        charts = _by_size(rows, "Samples per second", "samples_per_s", number)
        charts += _by_size(rows, "Scaling efficiency", "efficiency", "{:.0%}".format)
        charts = charts or [_step_times(rows)]
    answer = _largest_answer(rows, key) if key else _sweep_answer(rows)
    return render_page(
        sweep_table.title(result), [*charts, *sections], answer=answer, is_bad=not result.succeeded
    )


def _step_s(row: Record) -> float | None:
    return row.get("mean_step_s") or row.get("median_step_s")


def _sweep_answer(rows: Sequence[Record]) -> str:
    good = [row for row in rows if _ran(row)]
    done = sum(row["state"] == "succeeded" for row in good)
    outcome = f"{done:,} of {counted(len(rows), 'point')} succeeded."
    if winners := [row for row in rows if row.get("winner")]:
        return f"The fastest: {'; '.join(map(sweep_table.label, winners))}."
    timed = [row for row in good if _step_s(row)]
    if len(timed) < 2:
        return outcome
    for key, unit in (("tokens_per_s", "tokens/s"), ("samples_per_s", "samples/s")):
        if all(row.get(key) for row in timed):
            best = max(timed, key=itemgetter(key))
            speed = f"{number(best[key])} {unit}"
            return f"{outcome} The highest throughput, {speed}, is at {sweep_table.label(best)}."
    best = min(timed, key=lambda row: _step_s(row) or 0)
    step = format_seconds(_step_s(best) or 0)
    return f"{outcome} The shortest step, {step}, is at {sweep_table.label(best)}."


def _largest_answer(rows: Sequence[Record], key: str) -> str:
    for column, verb in (("largest", "fits"), ("predicted", "is predicted to fit")):
        found = [row for row in rows if row.get(column) is not None]
        each = [
            " at ".join(filter(None, [str(row[column]), sweep_table.label(row)])) for row in found
        ]
        if len(each) > _ANSWERS:
            each[1:-1] = ["..."]
        if each:
            return f"The largest {key} that {verb}: {'; '.join(each)}."
    return f"No value of {key} was found to fit."


def _size(value: float) -> str:
    return format_count(value) if value >= 1e6 else number(value)


def _by_size(
    rows: Sequence[Record], title: str, key: str, show: sweep_table.Show
) -> list[PageSection]:
    """Chart a column and its prediction, with a curve for rows that differ only in their size."""
    nodes = len({row.get("nodes") for row in rows}) == len({row.get("gpus") for row in rows})
    axis = "nodes" if nodes else "GPUs"
    columns = {
        "measured": key,
        "predicted": "predicted" if key == "largest" else f"predicted_{key}",
    }
    curves = []
    for colour, (label, group) in enumerate(list(scaling_groups(rows).items())[:_CURVES]):
        for kind, column in columns.items():
            known = [rows[i] for i in group if rows[i].get(column) is not None]
            known = [row for row in known if kind == "predicted" or _ran(row)]
            values = [row[column] for row in known]
            ys: Any = [y if isinstance(y, int | float) else size_of(Scalar(str(y))) for y in values]
            if known and None not in ys:
                xs = [row[axis.lower()] for row in known]
                curves.append(Curve(f"{label} {kind}".strip(), xs, ys, kind == "predicted", colour))
    if not curves:
        return []
    chart = line_chart(curves, x_label=axis, y_format=show, from_zero=True, log_x=True)
    return [PageSection(title, [chart])] if chart else []


def _ran(row: Record) -> bool:
    return not row.get("failure") and row["state"] != "predicted"


def _step_times(rows: Sequence[Record]) -> PageSection:
    timed = [row for row in rows if _step_s(row)]
    colours = {"measured": BLUE, "predicted": ORANGE}
    lanes = []
    for row in timed[:_BARS]:
        times = {"measured": _step_s(row), "predicted": row.get("predicted_step_s")}
        for kind, seconds in times.items():
            if seconds:
                box = Box(format_seconds(seconds), 0, seconds, colours[kind])
                lanes.append(Lane(f"{sweep_table.label(row)}, {kind}".lstrip(", "), [box], 18))
    caption = f"The first {_BARS} of {len(timed):,} points." if len(timed) > _BARS else ""
    return PageSection("Step time", [box_chart(lanes, x_label="seconds", caption=caption)])


def _trials(rows: Sequence[Record], key: str) -> Iterator[PageSection]:
    cells = [
        [sweep_table.label(row), str(trial["value"]), trial_text(Trial(**trial))]
        for row in rows
        for trial in row["history"]
    ]
    if cells:
        yield PageSection("Trials", [Table(("point", key, "outcome"), cells)])


def store_results(result: SeriesResult) -> None:
    """Keep the results in the series' folder, in each of their forms."""
    write_document(result.folder / "results.json", "results/1", result.as_json())
    write_atomic(result.folder / "results.csv", sweep_table.results_csv(result))
    write_atomic(result.folder / "results.html", results_page(result))
