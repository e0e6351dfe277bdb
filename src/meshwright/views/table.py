"""A table of text, for the terminal, Markdown or a page; and rows of values as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from meshwright.measure.text import plain

_NUMBER = re.compile(r"[-+<>]?\d[\d,.e+-]*(?: ?[A-Za-z%/]{1,7})?|-|")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def numeric(self, column: int) -> bool:
        """Whether a column holds figures, which are set flush right."""
        return all(_NUMBER.fullmatch(row[column]) for row in self.rows)

    def text(self) -> str:
        rows = [[plain(cell) for cell in row] for row in (self.header, *self.rows)]
        rows = rows if any(self.header) else rows[1:]
        columns = [
            (str.rjust if self.numeric(index) else str.ljust, max(map(len, cells)))
            for index, cells in enumerate(zip(*rows, strict=True))
        ]
        return "\n".join(
            "  ".join(
                pad(cell, width) for cell, (pad, width) in zip(row, columns, strict=True)
            ).rstrip()
            for row in rows
        )

    def markdown(self) -> str:
        rule = ["--:" if self.numeric(index) else "---" for index in range(len(self.header))]
        head, *body = ([markdown_text(cell) for cell in row] for row in (self.header, *self.rows))
        return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def share_rows(
    parts: Mapping[str, float],
    name_of: Callable[[str], str],
    show: Callable[[float], str],
    whole: float | None = None,
) -> list[tuple[str, str, str]]:
    """Return each part's name, its size, and its share of `whole` or else of the parts' sum."""
    whole = whole or sum(parts.values())
    return [(name_of(part), show(size), f"{size / whole:.0%}") for part, size in parts.items()]


def listing(title: str, lines: Iterable[str]) -> str:
    return "\n".join((title, *(f"  {plain(line)}" for line in lines)))


def markdown_text(text: str) -> str:
    """Return `text` so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~#!@$])", r"\\\1", plain(text))


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return CSV in which no text can be taken for a spreadsheet's formula."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return out.getvalue()


def records_csv(records: Sequence[Mapping[str, object]]) -> str:
    """Return CSV with a column for each key that any record has."""
    header = list(dict.fromkeys(key for record in records for key in record))
    return csv_text(header, ([record.get(key) for key in header] for record in records))


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def number(value: float) -> str:
    """Format a figure: a whole number from 1,000 up, and four significant digits below that."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
