"""Settings that a program printed into its log, each with its line. No text is evaluated."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.base.errors import InputError
from meshwright.base.terminal import COLOUR
from meshwright.base.units import MIB
from meshwright.readers.printed_values import flat_values, typed
from meshwright.readers.secrecy import concealed
from meshwright.readers.settings import Setting
from meshwright.readers.values import literal, shown

HEAD_BYTES = 16 * MIB
"""Programs print their settings as they start, so only this much of a log is read."""
MAX_LINES = 20_000
"""The most lines that one listing of settings may span, with those of other processes."""

_PREFIX = re.compile(
    r"""(?:\d{4}-\d\d-\d\dT[\d:.]+Z\ )?                  # kubectl logs --timestamps
    ( (?: \([\w.-]+,?\ (?:rank=\d+,\ )?pid=\d+[^)]*\)\   # Ray, SkyPilot
        | \[(?:rank|default)\ ?\d+\]:                    # torchrun
        | \ *\d+:\                                       # srun --label
        | \[\d+,\d+\]<std\w+>:                           # mpirun --tag-output
        | \[[\w-]+[.:]\d+\]\                             # ours
        | [\w-]+[\d.][\w.-]*(?:\ \d+)?:\                 # pdsh, PALS
      )* )""",
    re.VERBOSE,
)
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")


class PrintedLine(NamedTuple):
    number: int
    writer: str
    """The launcher's prefix, which tells the lines of one process from those of another."""
    text: str


class LogHead:
    """The start of a log, plain or gzipped, in which to look for settings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = _head(path).decode("utf-8-sig", errors="replace")
        self._text = text.replace("\xa0", " ")

    def lines_with(self, mark: str) -> Iterator[PrintedLine]:
        """Yield the lines that hold a literal."""
        number, counted, at = 1, 0, 0
        while (at := self._text.find(mark, at)) >= 0:
            start = self._text.rfind("\n", 0, at) + 1
            number += self._text.count("\n", counted, start)
            end = self._text.find("\n", at)
            counted, at = start, len(self._text) if end < 0 else end
            yield _line(number, self._text[start:at])

    def lines_from(self, number: int) -> Iterator[PrintedLine]:
        """Yield the lines from one on, as many as a listing may span."""
        rest = self._text.split("\n", number + MAX_LINES)[number - 1 : number - 1 + MAX_LINES]
        return (_line(each, text) for each, text in enumerate(rest, number))

    def first(self, mark: str, pattern: str = "") -> tuple[PrintedLine, re.Match[str]] | None:
        """Return the first line that holds `mark` and matches `pattern`, with the match."""
        for line in islice(self.lines_with(mark), MAX_LINES):
            if found := re.search(pattern or re.escape(mark), line.text):
                return line, found
        return None

    def setting(self, name: str, value: Any, line: int) -> Setting:
        """Return a printed value as a setting, with any secret in it masked."""
        if isinstance(value, list):
            value = [self.setting(name, item, line).value for item in value]
        elif isinstance(value, str):
            value = shown(concealed(literal(value), name.rpartition(".")[2]))
        return Setting(name, value, self.path, line)

    def value(self, name: str, mark: str, pattern: str) -> Setting | None:
        """Return the setting that the first group of `pattern` finds in a line with `mark`."""
        found = self.first(mark, pattern)
        return found and self.setting(name, typed(found[1][1]), found[0].number)

    def nested(self, mark: str, pattern: str) -> dict[str, Setting]:
        """Return, by dotted name, the dict, JSON or object that begins where `pattern` ends."""
        if not (found := self.first(mark, pattern)):
            return {}
        first, match = found
        later = (line for line in self.lines_from(first.number + 1) if line.writer == first.writer)
        lines = ((line.number, line.text) for line in later)
        rest = first.text[match.end() :]
        values = flat_values((first.number, rest) if rest else next(lines, (0, "")), lines)
        return {name: self.setting(name, value, number) for name, value, number in values}

    def listed(self, start: str, pattern: str, end: str = "") -> dict[str, Setting]:
        """Return the names and values that `pattern` finds in lines, from `start` up to `end`."""
        settings: dict[str, Setting] = {}
        first = next(self.lines_with(start), None)
        for line in self.lines_from(first.number) if first else ():
            if end and first and line.writer == first.writer and re.search(end, line.text):
                break
            if (found := re.search(pattern, line.text)) and found[1] not in settings:
                settings[found[1]] = self.setting(found[1], typed(found[2]), line.number)
        return settings


def _line(number: int, text: str) -> PrintedLine:
    # A progress bar may have been drawn on the same line before.
    text = text.rstrip("\r").rpartition("\r")[2]
    if "[" in text:
        text = _REPEATED.sub("", COLOUR.sub("", text))
    prefix = _PREFIX.match(text)
    writer, end = (prefix[1], prefix.end()) if prefix else ("", 0)
    return PrintedLine(number, writer, text[end:].rstrip())


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"\x1f\x8b"):
                return file.read(HEAD_BYTES)
            head, unzipped = bytearray(), gzip.GzipFile(fileobj=file)
            with suppress(EOFError, zlib.error, gzip.BadGzipFile):  # It may be cut short.
                while len(head) < HEAD_BYTES and (block := unzipped.read1(MIB)):
                    head += block
            return bytes(head)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", file=path) from None
