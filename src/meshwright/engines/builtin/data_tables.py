"""Training rows from CSV and TSV files. Every cell stays text, but for a list of messages."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from meshwright.base.errors import InputError
from meshwright.base.spreadsheet import open_sheet
from meshwright.engines.builtin.data_rows import COLUMNS, Kind, Row, missing_column, usual_columns

_MESSAGE_KEYS = (("role", "content"), ("from", "value"))


def table_rows(
    lines: TextIO, path: Path, kind: Kind, columns: Mapping[str, str]
) -> Iterator[tuple[int, Row]]:
    """Yield each row's line and its cells by column. `columns` are the user's names for ours."""
    theirs = {name.lower(): name for name in columns.values()}

    def name_of(title: str) -> str:
        name = title.strip()
        return theirs.get(name.lower()) or (name.lower() if name.lower() in COLUMNS else name)

    wanted = {*usual_columns(kind), *columns.values()}
    opened = open_sheet(lines, path, lambda title: name_of(title) in wanted, verbatim=True)
    if opened is None:
        raise _no_header(lines, path, kind, columns)
    sheet, rows = opened
    names = [name_of(title) for title in sheet.header]
    while not names[-1]:
        names.pop()
    sheet.require_distinct(names)
    chats = [] if kind == "text" else [name for name in names if name in wanted]
    for line, cells in rows:
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise sheet.width_error(line, len(cells), len(names))
        row: Row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        row |= {name: _messages(row[name], path, line) for name in chats}
        yield line, row


def _no_header(lines: TextIO, path: Path, kind: Kind, columns: Mapping[str, str]) -> InputError:
    lines.seek(0)
    first = lines.read(4096).lstrip().partition("\n")[0].strip()
    column = next(iter(columns.values()), usual_columns(kind)[0])
    found = ["prompt"] if "prompt" in first.lower() else []
    return InputError(
        f"the table has no column {column!r}: it starts with {first[:80]!r}",
        file=path,
        remedy=missing_column(column, found, kind).remedy,
    )


def _messages(cell: str, path: Path, line: int) -> Any:
    """Return the messages that a cell spells in JSON or as pandas does, or else the cell."""
    is_chat = any(who in cell and what in cell for who, what in _MESSAGE_KEYS)
    if not (is_chat and cell.lstrip().startswith("[{")):
        return cell
    # NumPy leaves out the commas between the items of an array.
    for parse, spelled in ((json.loads, cell), (ast.literal_eval, cell.replace("}\n {", "}, {"))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(spelled.strip())
    raise InputError(
        f"a list of messages that cannot be read: {cell[:40]!r}",
        file=path,
        line=line,
        remedy="Write it as JSON.",
    )
