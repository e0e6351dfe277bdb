"""The one reader of CSV and TSV files, as spreadsheets, pandas and people save them."""

import csv
import io
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TextIO

from meshwright.base.errors import InputError

_HEADER_WITHIN_LINES = 20
_QUOTING_WITHIN_ROWS = 100_000
# The first is a character that no text holds, for a file of one column.
_DELIMITERS = "\x1f,\t;|"
_DIGIT_SPACES = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3})")
_GROUPED = {mark: re.compile(rf"\+?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}
_CERTAIN_DECIMAL = re.compile(r"(?:0|\d{4,})([.,])\d+|[\d.,]*\d([.,])(?:\d{1,2}|\d{4,})")


@dataclass(frozen=True)
class Sheet:
    """A table's header and rows. Empty rows and repeats of the header are left out."""

    path: Path
    delimiter: str
    header_line: int
    header: list[str]
    rows: list[tuple[int, list[str]]]
    """Each row's line number and cells."""

    def require_distinct(self, names: Sequence[str]) -> None:
        """Refuse a header in which two columns have the same name."""
        for name in filter(None, names):
            if names.count(name) > 1:
                message, remedy = f"two columns are named {name}", "Rename or remove one of them."
                raise InputError(message, file=self.path, line=self.header_line, remedy=remedy)

    def width_error(self, line: int, cells: int, columns: int) -> InputError:
        return InputError(
            f"this row has {cells} cells, but the header has {columns}",
            file=self.path,
            line=line,
            remedy=f"Put double quotes around a cell with {self.delimiter!r} or a line break.",
        )

    @cached_property
    def decimal_mark(self) -> str:
        """The mark that the file's unmistakable fractions use; empty if there is no telling."""
        texts = set[str]().union(*(cells for _, cells in self.rows))
        found = map(_CERTAIN_DECIMAL.fullmatch, texts)
        marks = {match[1] or match[2] for match in found if match}
        return marks.pop() if len(marks) == 1 else ""

    def number(self, text: str, *, whole: bool = False) -> float:
        """Return a cell's value in any locale, or raise ValueError with what is wrong with it."""
        if text.isdecimal() and len(text) < 16:
            return int(text)
        # Without evidence, a point is the decimal mark, except in locales that use semicolons.
        likely = "." if self.delimiter != ";" and (whole or "," not in text) else ""
        mark = self.decimal_mark or likely
        if mark == "." and not whole and len(text) < 32 and text.replace(".", "", 1).isdecimal():
            return float(text)
        return _localised_number(text, mark, whole)


def _localised_number(text: str, decimal_mark: str, whole: bool) -> float:
    text = _DIGIT_SPACES.sub("", text)
    marks = [char for char in text if char in ",."]
    point = marks[-1] if marks else "."
    if _GROUPED[point].fullmatch(text):
        # 4,096 is a count in any locale; 1,250 seconds and a count of 4.000 depend on the locale.
        if len(marks) > 1 or (whole and not text.endswith("000")):
            point = ""
        elif decimal_mark:
            point = decimal_mark
        else:
            raise ValueError("could have a decimal mark or a thousands separator")
    before, found, after = text.rpartition(point) if point and point in text else (text, "", "")
    if re.search("[.,]", before) and not any(form.fullmatch(before) for form in _GROUPED.values()):
        raise ValueError("is not a number")
    try:
        value = float(re.sub("[.,]", "", before) + (f".{after}" if found else ""))
    except ValueError:
        raise ValueError("is not a number") from None
    if not math.isfinite(value) or (whole and value % 1):
        raise ValueError("is not a whole number" if whole else "is not a number")
    return value


def read_sheet(
    text: str, path: Path, is_column: Callable[[str], bool], *, max_rows: int
) -> Sheet | None:
    """Like `open_sheet`, with all the rows in the sheet."""
    opened = open_sheet(io.StringIO(text), path, is_column)
    if opened is None:
        return None
    sheet, rows = opened
    for row in rows:
        sheet.rows.append(row)
        if len(sheet.rows) > max_rows:
            raise InputError(f"more than the limit of {max_rows:,} rows", file=path)
    return sheet


def open_sheet(
    lines: TextIO, path: Path, is_column: Callable[[str], bool], *, verbatim: bool = False
) -> tuple[Sheet, Iterator[tuple[int, list[str]]]] | None:
    """Return an empty sheet and its rows, or None if no early line has a title of `is_column`.

    The header is the line with the most such titles. Cells are stripped, and rows that start with
    "# " are comments, unless the cells are text to be kept `verbatim`.
    """
    known, header_line, delimiter = _find_header(islice(lines, _HEADER_WITHIN_LINES), is_column)
    if not known:
        return None
    lines.seek(0)
    for _ in range(header_line - 1):
        lines.readline()
    records = _records(lines, path, header_line, delimiter, verbatim)
    _, header = next(records)
    rows = (
        (line, cells)
        for line, cells in records
        # Files that were joined repeat their header.
        if cells != header and any(map(str.strip, cells)) and (verbatim or cells[0][:2] != "# ")
    )
    return Sheet(path, delimiter, header_line, header, []), rows


def _find_header(lines: Iterable[str], is_column: Callable[[str], bool]) -> tuple[int, int, str]:
    """Return how many titles the best line has, its number, and the delimiter that splits it."""
    best, found = (0, 0, 0), (0, 0, "")
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            known = sum(map(is_column, cells))
            if (rank := (known, -number, len(cells))) > best:
                best, found = rank, (known, number, delimiter)
    return found


def _records(
    lines: TextIO, path: Path, first_line: int, delimiter: str, verbatim: bool
) -> Iterator[tuple[int, list[str]]]:
    start = lines.tell()
    # In a hand-written `a, "b"`, the space is no part of the second cell.
    padded = not verbatim or f"{delimiter} " in lines.readline()
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    lines.seek(start)
    reader = csv.reader(lines, delimiter=delimiter, strict=verbatim, skipinitialspace=padded)
    if verbatim and delimiter == "\t":
        # Many programs write TSV without quoting, so that a quote is a character like any other.
        try:
            deque(islice(reader, _QUOTING_WITHIN_ROWS), maxlen=0)
            reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded)
        except csv.Error:
            reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
        lines.seek(start)
    line = first_line
    try:
        for cells in reader:
            yield line, cells if verbatim else list(map(str.strip, cells))
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"a quoted cell does not end properly: {error}",
            file=path,
            line=line,
            remedy='Close the quote, and write a quote inside a cell as "".',
        ) from None
