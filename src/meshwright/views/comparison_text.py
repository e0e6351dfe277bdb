"""The reports on several runs side by side, as text and CSV."""

from collections.abc import Sequence
from typing import Any

from meshwright.measure.text import plain
from meshwright.report.load import Report
from meshwright.views import phases_text
from meshwright.views.run_text import FIGURES, caveats, failure_text, steps_used
from meshwright.views.table import Table, records_csv

MAX_DIFFERENCES = 40


def _outcome(report: Report) -> str:
    if report.summary.failure:
        return report.summary.failure.kind
    if report.state in (None, "succeeded") and report.summary.incomplete:
        return "incomplete"
    return report.state or "-"


def comparison_notes(reports: Sequence[Report]) -> list[str]:
    return [f"{r.name}: {note}" for r in reports for note in (steps_used(r), *caveats(r))]


def comparison_table(reports: Sequence[Report]) -> Table:
    summaries = [report.summary for report in reports]
    rows = [
        ["outcome", *map(_outcome, reports)],
        ["records used", *(f"{s.used_steps:,} of {s.steps:,}" for s in summaries)],
    ]
    for name, key, show in FIGURES:
        values = [getattr(summary, key) for summary in summaries]
        cells = ["-" if value is None else show(value) for value in values]
        if values[0] and key in ("mean_step_s", "samples_per_s", "tokens_per_s", "peak_bytes"):
            cells[1:] = [
                f"{cell} ({value / values[0] - 1:+.1%})" if value else cell
                for cell, value in zip(cells[1:], values[1:], strict=True)
            ]
        if any(value is not None for value in values):
            rows.append([name, *cells])
    rows += phases_text.comparison_rows(summaries)
    return Table(("", *(report.name for report in reports)), rows)


def differences(reports: Sequence[Report]) -> dict[str, list[str | None]]:
    """Return the settings that differ, among the reports that have any."""
    told = [report.settings for report in reports if report.settings]
    keys = dict.fromkeys(key for settings in told for key in settings)
    return {
        key: [report.settings.get(key) for report in reports]
        for key in keys
        if len({settings.get(key) for settings in told}) > 1
    }


def differences_table(reports: Sequence[Report], limit: int | None = None) -> Table:
    rows = [
        [key, *((v or "-")[:60] for v in values)] for key, values in differences(reports).items()
    ]
    if limit and len(rows) > limit:
        rows[limit:] = [[f"and {len(rows) - limit} more", *[""] * len(reports)]]
    return Table(("settings that differ", *(report.name for report in reports)), rows)


def comparison_text(reports: Sequence[Report]) -> str:
    settings = differences_table(reports, MAX_DIFFERENCES)
    parts = [comparison_table(reports).text(), settings.text() if settings.rows else ""]
    parts.append("\n".join(map(plain, comparison_notes(reports))))
    parts += [
        f"{plain(r.name)}: {failure_text(r.summary.failure)}" for r in reports if r.summary.failure
    ]
    return "\n\n".join(filter(None, parts))


def summaries_csv(reports: Sequence[Report]) -> str:
    """Return a row per report: its figures, its failure and the settings that differ."""
    rows: list[dict[str, Any]] = []
    differing = differences(reports)
    for index, report in enumerate(reports):
        row = {k: v for k, v in report.as_json().items() if not isinstance(v, dict | list | tuple)}
        del row["format"]
        failure = report.summary.failure
        row |= {"failure": failure and failure.kind, "evidence": failure and failure.evidence}
        row |= {**report.summary.phases, **report.summary.lengths, **report.summary.time_spent}
        rows.append(row | {f"setting {key}": values[index] for key, values in differing.items()})
    return records_csv(rows)
