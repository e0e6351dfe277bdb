"""Reading text, JSON and CSV files piece by piece, for preflight and for the ranks alike.

`datasets` reads the other formats. It does not read these, since it guesses their types, which
turns "007" into 7 and "2024-01-01" into a timestamp, and its errors name no line.
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from meshwright.base.errors import InputError
from meshwright.base.files import parse_json
from meshwright.base.units import MIB, format_bytes
from meshwright.engines.builtin.data_formats import data_format, open_data
from meshwright.engines.builtin.data_rows import KEYS, Row, RowReader
from meshwright.engines.builtin.data_tables import table_rows

MAX_ARRAY_BYTES = 512 * MIB
"""A file that is one JSON array is parsed whole."""
MAX_LINE_BYTES = 64 * MIB

_PASSAGE_CHARACTERS = 2**16
_JSON_REMEDY = "Write one whole object on each line and nothing else, or one array of them."


def passages(path: Path) -> Iterator[str]:
    """Cut a long text, at line ends where it has any: a tokenizer needs many times its input."""
    with open_data(path, "rt") as file:
        text = ""
        while text := text + file.read(_PASSAGE_CHARACTERS + 1 - len(text)):
            is_last = len(text) <= _PASSAGE_CHARACTERS
            end = 0 if is_last else text.rfind("\n", 0, _PASSAGE_CHARACTERS) + 1
            yield text[: end or _PASSAGE_CHARACTERS]
            text = text[end or _PASSAGE_CHARACTERS :]


def file_rows(path: Path, reader: RowReader) -> Iterator[Row]:
    """Yield the checked rows of a table or a JSON file."""
    read = _table_rows if data_format(path) == "table" else _json_rows
    with open_data(path, "rt") as file:
        yield from read(file, path, reader)


def row_at(
    item: object, reader: RowReader, file: str | Path, line: int = 0, number: int = 0
) -> Row:
    """Return a checked row. An error names its `line` or else its `number`."""
    try:
        return reader.read(item)
    except InputError as error:
        message = error.message if line else f"row {number}: {error.message}"
        raise InputError(message, file=file, line=line or None, remedy=error.remedy) from None


def is_json_array(path: Path) -> bool:
    """Return whether a file is one JSON array, and refuse it if that is too large to parse."""
    with open_data(path, "rt") as file:
        is_array = bool(re.match(r"\s*\[", file.read(_PASSAGE_CHARACTERS)))
    if is_array and path.stat().st_size > MAX_ARRAY_BYTES:
        raise _too_large_an_array(path)
    return is_array


def _too_large_an_array(path: Path) -> InputError:
    return InputError(
        f"one JSON array, larger than the limit of {format_bytes(MAX_ARRAY_BYTES)}",
        file=path,
        remedy="Save it as JSON Lines or Parquet, which may have any size.",
    )


def _table_rows(file: TextIO, path: Path, reader: RowReader) -> Iterator[Row]:
    for line, cells in table_rows(file, path, reader.kind, reader.columns):
        row = row_at(cells, reader, path, line)
        if empty := [key for key in KEYS[reader.kind] if key != "text" and row.get(key) == ""]:
            remedy = "Fill it in, or remove the row."
            raise InputError(f"the {empty[0]} cell is empty", file=path, line=line, remedy=remedy)
        if reader.kind == "prompts" or row.get("text") != "":
            yield row


def _json_rows(file: TextIO, path: Path, reader: RowReader) -> Iterator[Row]:
    if is_json_array(path):
        if len(text := file.read(MAX_ARRAY_BYTES + 1)) > MAX_ARRAY_BYTES:
            raise _too_large_an_array(path)
        for number, item in enumerate(parse_json(text, path, 1, _JSON_REMEDY), 1):
            yield row_at(item, reader, path, number=number)
        return
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), ""), 1):
        if len(line) > MAX_LINE_BYTES:
            message = f"a line longer than the limit of {format_bytes(MAX_LINE_BYTES)}"
            raise InputError(message, file=path, line=number, remedy=_JSON_REMEDY)
        if line.strip():
            item = parse_json(line.rstrip("\n"), path, number, _JSON_REMEDY)
            yield row_at(item, reader, path, number)
