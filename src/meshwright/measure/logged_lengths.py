"""The lengths of prompts and responses that a run had, as keys of a job's `batch`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from meshwright.base.errors import InputError
from meshwright.base.files import parse_json, read_text
from meshwright.base.spreadsheet import Sheet, read_sheet
from meshwright.measure.log import LogReader
from meshwright.measure.metrics import Summary, summarise
from meshwright.spec.lengths import quantiles_text

_LARGEST_LIST_BYTES = 2**24
_MOST_ROWS = 2_000_000
_LONGEST = 10**9
_JSON_ARRAY = re.compile(r"""\s*\[\s*"?[\d.]+"?\s*(,|]\s*\Z)""")
_TITLE = re.compile(r"(?i)((response|completion|output)[ _]?)?(len|lengths?|tokens)")
_REMEDY = (
    "Give the log of an RL job, one length to a line, a JSON array of them, or a table with the "
    "column response_len."
)
_SHARE_ABOVE_LONGEST = 0.56
"""The longest of n lengths is expected where about 0.56 / n of all lengths lie above it."""
_USUAL_COUNT = 1024


def logged_lengths(path: Path) -> dict[str, int | str]:
    """Return the means and quantiles in an RL log, or in a list of responses' lengths."""
    if not path.is_file():
        raise InputError("no such log", file=path)
    log = LogReader().read(path)
    if log.records:
        return summarised_lengths(summarise(log), path)
    try:
        lengths = _listed_lengths(read_text(path, _LARGEST_LIST_BYTES), path)
    except InputError as error:
        error.remedy = error.remedy or _REMEDY
        raise
    if not lengths:
        raise InputError("it holds no lengths", file=path, remedy=_REMEDY)
    lengths = [max(length, 1) for length in lengths]
    mean = round(fmean(lengths))
    return {"mean_response_len": mean, "response_quantiles": quantiles_text(lengths)}


def _listed_lengths(text: str, path: Path) -> list[float]:
    """Return the lengths in a JSON array, in a table's column, or on lines of their own."""
    if _JSON_ARRAY.match(text):
        items = parse_json(text, path)
        for number, item in enumerate(items, 1):
            if type(item) not in (int, float) or not 0 <= item < _LONGEST:
                raise InputError(f"item {number}, {item!r:.40}, is no length", file=path)
        return list(items)
    sheet = read_sheet(text, path, _is_title, max_rows=_MOST_ROWS)
    if sheet is None:
        lines = enumerate((line.strip().strip('",') for line in text.split("\n")), 1)
        rows = [(number, [line]) for number, line in lines if line and line[:2] != "# "]
        sheet = Sheet(path, ",", 0, ["length"], rows)
    column, *others = (index for index, title in enumerate(sheet.header) if _is_title(title))
    if others:
        both = f"{sheet.header[column]} and {sheet.header[others[0]]}"
        raise InputError(
            f"both {both} could be the responses' lengths",
            file=path,
            line=sheet.header_line,
            remedy="Rename or remove one of them.",
        )
    return [_length(sheet, line, "".join(cells[column : column + 1])) for line, cells in sheet.rows]


def _is_title(text: str) -> bool:
    return bool(_TITLE.fullmatch(text.strip()))


def _length(sheet: Sheet, line: int, cell: str) -> float:
    with suppress(ValueError):
        # A tab parts two numbers, where a space may group the digits of one.
        if "\t" not in cell and 0 <= (length := sheet.number(cell, whole=True)) < _LONGEST:
            return length
    # The line is not quoted, since it may be one of a log that holds a secret.
    raise InputError("this is no length, nor a step of an RL log", file=sheet.path, line=line)


def summarised_lengths(summary: Summary, path: Path) -> dict[str, int | str]:
    """Return the means and quantiles in the summary of the log or run at `path`."""
    logged = summary.lengths
    if not logged.get("mean_response_len"):
        raise InputError("it logs no lengths of responses", file=path, remedy=_REMEDY)
    count = max((summary.global_batch or _USUAL_COUNT) * summary.used_steps, 1)
    found: dict[str, int | str] = {}
    for name in ("prompt", "response"):
        if mean := round(logged.get(f"mean_{name}_len", 0)):
            found[f"mean_{name}_len"] = mean
    if "max_response_len" in logged:
        found["response_quantiles"] = _tail(logged, count)
    return found


def _tail(logged: Mapping[str, float], count: float) -> str:
    """Return the quantile of the longest response, at which many may have been cut off."""
    longest = max(round(logged["max_response_len"]), 1)
    above = max(logged.get("clip_ratio", 0), _SHARE_ABOVE_LONGEST / count, 1e-6)
    # Rounding in the log must not put more responses at the cap than their mean allows.
    above = min(above, logged["mean_response_len"] / longest, 1)
    return f"p{100 * (1 - above):.4f}={longest}"
