"""The results of sweeps and searches as text and CSV."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from meshwright.base.units import format_bytes, format_seconds
from meshwright.measure.text import plain
from meshwright.views.table import Table, counted, number, records_csv

Record = Mapping[str, Any]
Show = Callable[[Any], str]


@runtime_checkable
class SeriesResult(Protocol):
    """What the results of a sweep, a fit and a race of layouts have in common."""

    @property
    def name(self) -> str: ...
    @property
    def folder(self) -> Path: ...
    @property
    def succeeded(self) -> bool: ...
    def as_json(self) -> dict[str, Any]: ...


_COLUMNS: tuple[tuple[str, str, Show], ...] = (
    ("nodes", "nodes", str),
    ("GPUs", "gpus", str),
    ("queue", "queue", str),
    ("batch", "global_batch", "{:,}".format),
    ("state", "state", lambda state: str(state).replace("_", " ")),
    ("largest", "largest", str),
    ("predicted", "predicted", str),
    ("tight up to", "tight", str),
    ("too large", "too_large", str),
    ("trials", "trials", str),
    ("step", "mean_step_s", format_seconds),
    ("step", "median_step_s", format_seconds),
    ("predicted step", "predicted_step_s", format_seconds),
    ("samples/s", "samples_per_s", number),
    ("tokens/s", "tokens_per_s", number),
    ("MFU", "mfu", "{:.1%}".format),
    ("efficiency", "efficiency", "{:.0%}".format),
    ("predicted eff.", "predicted_efficiency", "{:.0%}".format),
    ("memory", "peak_bytes", format_bytes),
    ("predicted memory", "predicted_bytes", format_bytes),
    ("memory is", "memory_kind", str),
    ("loss", "last_loss", "{:.4g}".format),
    ("reward", "last_reward", "{:.4g}".format),
    ("eval loss", "last_eval_loss", "{:.4g}".format),
    ("best eval loss", "best_eval_loss", "{:.4g}".format),
    ("eval reward", "last_eval_reward", "{:.4g}".format),
    ("best eval reward", "best_eval_reward", "{:.4g}".format),
    ("took", "elapsed_s", format_seconds),
)
_NOTES_SHOWN = 20


def records(result: SeriesResult) -> list[Record]:
    document = result.as_json()
    rows: list[Record] = document.get("points") or document.get("results", [])
    return rows


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | list | bool) else str(value)


def results_table(rows: Sequence[Record]) -> Table:
    """Leave out the columns that no row fills, and those that a swept key repeats."""
    keys = list(dict.fromkeys(key for row in rows for key in row["values"]))
    repeated = {"nodes": "cluster.nodes" in keys or all(row.get("nodes") == 1 for row in rows)}
    columns = [
        column
        for column in _COLUMNS
        if any(row.get(column[1]) for row in rows) and not repeated.get(column[1])
    ]
    cells = [
        [
            *(_text(row["values"].get(key, "-"))[:60] for key in keys),
            *(_cell(row, key, show) for _, key, show in columns),
        ]
        for row in rows
    ]
    return Table([*keys, *(name for name, _, _ in columns)], cells)


def _cell(row: Record, key: str, show: Show) -> str:
    if key == "state" and row.get("failure"):
        kind: str = row["failure"]["kind"]
        return {"does_not_fit": "does not fit", "gate": "gate failed"}.get(kind, kind)
    if key == "state" and row.get("winner"):
        return "fastest"
    return "-" if row.get(key) is None else show(row[key])


def label(row: Record) -> str:
    return " ".join(f"{key}={_text(value)}" for key, value in row["values"].items())


def notes(rows: Sequence[Record]) -> list[str]:
    """Return why each point that failed did so, and which layout won."""
    found = []
    for row in rows:
        if why := (row.get("failure") or {}).get("evidence") or row.get("detail"):
            found.append(plain(f"{label(row)}: {why}".removeprefix(": "))[:600])
    if len(found) > _NOTES_SHOWN:
        found[_NOTES_SHOWN:] = [f"and {len(found) - _NOTES_SHOWN} more"]
    return found + [
        f"The fastest is {label(row).replace('layout=', '')}. Take it with '{row['pin']}'"
        for row in rows
        if row.get("winner")
    ]


def title(result: SeriesResult) -> str:
    document = result.as_json()
    if "key" in document:
        return f"{result.name}: the largest {document['key']}"
    noun = "layout" if "winners" in document else "point"
    return f"{result.name}: {counted(len(document['points']), noun)}"


def results_text(result: SeriesResult) -> str:
    rows = records(result)
    return "\n".join([plain(title(result)), results_table(rows).text(), *notes(rows)])


def results_csv(result: SeriesResult) -> str:
    rows = records(result)
    keys = list(dict.fromkeys(key for row in rows for key in row["values"]))
    return records_csv([_flat(row, keys) for row in rows])


def _flat(row: Record, keys: Sequence[str]) -> dict[str, Any]:
    # A swept key such as `name` must not hide the column of that name.
    cells = {f"{key} (swept)" if key in row else key: row["values"].get(key) for key in keys}
    for key, value in row.items():
        if key == "failure":
            cells |= {"failure": value and value["kind"], "evidence": value and value["evidence"]}
        elif key not in ("values", "history"):
            cells[key] = value
    return {key: _text(x) if isinstance(x, dict | list) else x for key, x in cells.items()}
