"""Text that remembers where each of its parts was written, and which parts are unknown."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from meshwright.base.secrets import MASK

UNKNOWN = "\ufffd"
"""Stands for text that only running the script would reveal."""


class Source:
    """A script or config as it is read: without a byte-order mark, and with Unix line ends."""

    def __init__(self, path: Path | None, text: str) -> None:
        self.path = path
        """None for a command that was given on the command line."""
        self.text = text

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self.text))]

    def line_of(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def value(self) -> "Value":
        return (Piece(self.text, Span(self, 0, len(self.text))),)


class Span(NamedTuple):
    """A stretch of a source. If it is an expansion such as `$TP`, `variable` is the name."""

    source: Source
    start: int
    end: int
    variable: str = ""

    @property
    def line(self) -> int:
        return self.source.line_of(self.start)


class Unknown(NamedTuple):
    """Why a value cannot be known without running the script, and where that begins."""

    cause: str
    file: Path | None = None
    line: int = 0
    variable: str = ""
    unset: bool = False
    """Whether it is a variable that nobody has set, which bash expands to nothing."""
    one_word: bool = False
    """Whether it is sure to be one word, as a host's name is."""
    options: tuple[str, ...] = ()
    """The texts that it may be, if it depends on which branch is taken."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.cause}" if self.file else self.cause

    def derived(self, *, one_word: bool = False) -> "Unknown":
        """Return the unknown for something that is computed from this one."""
        return self._replace(unset=False, one_word=one_word, options=())


class Piece(NamedTuple):
    """A part of a value. An unknown one has the text UNKNOWN."""

    text: str
    at: Span | None = None
    """Where the text stands letter for letter, unless it was computed or came from the caller."""
    uses: tuple[Span, ...] = ()
    """The expansions that it went through, from its definition onwards."""
    unknown: Unknown | None = None
    quoted: bool = False
    """Whether quotes keep an unknown piece from becoming several words, or none."""
    secret: bool = False

    def cut(self, start: int, end: int) -> "Piece":
        if start == 0 and end == len(self.text):
            return self
        at = self.at and Span(self.at.source, self.at.start + start, self.at.start + end)
        return Piece(self.text[start:end], at, self.uses, None, False, self.secret)


Value = tuple[Piece, ...]


def literal(text: str) -> Value:
    return (Piece(text),)


def unknown_value(unknown: Unknown) -> Value:
    return (Piece(UNKNOWN, None, (), unknown),)


def from_marked(text: str, unknown: Unknown) -> Value:
    """Return the value of a text in which UNKNOWN marks the parts that are unknown."""
    parts = filter(None, re.split(f"({UNKNOWN})", text))
    return tuple(Piece(each, unknown=unknown if each == UNKNOWN else None) for each in parts)


def text_of(value: Value) -> str:
    """Return a value's text, secrets included, with UNKNOWN for each unknown part."""
    return value[0].text if len(value) == 1 else "".join([piece.text for piece in value])


def shown(value: Value) -> str:
    """Return a value's text with its secrets masked."""
    return "".join([MASK if piece.secret else piece.text for piece in value])


def unknown_in(value: Iterable[Piece]) -> Unknown | None:
    """Return why a value is not wholly known. An unset variable is the last resort."""
    unset = None
    for piece in value:
        if piece.unknown:
            if not piece.unknown.unset:
                return piece.unknown
            unset = unset or piece.unknown
    return unset


def as_bash_sees(value: Value) -> str | Unknown:
    """Return a value's text with unset variables as nothing, or why it is unknown."""
    unknown = unknown_in(value)
    if unknown is None:
        return text_of(value)
    return "".join(piece.text for piece in value if not piece.unknown) if unknown.unset else unknown


def vanishes(value: Value) -> bool:
    """Return whether a word consists of unset variables without quotes, so that bash drops it."""
    return bool(value) and all(p.unknown and p.unknown.unset and not p.quoted for p in value)


def any_words(value: Value) -> Unknown | None:
    """Return the unknown that makes up a word, if that could be any number of words."""
    if all(piece.unknown and not piece.quoted for piece in value):
        for piece in value:
            if piece.unknown and not (piece.unknown.unset or piece.unknown.one_word):
                return piece.unknown
    return None


def may_split(value: Value) -> Unknown | None:
    """Return an unknown that leaves open how many words a word becomes. A path is taken as one."""
    for piece in value:
        if piece.unknown and not (piece.quoted or piece.unknown.unset or piece.unknown.one_word):
            return None if "/" in text_of(value) else piece.unknown
    return None


def identity(value: Value) -> str:
    """Return a text that two values share only if they are the same, unknown parts included."""
    return "".join([_mark(piece.unknown) if piece.unknown else piece.text for piece in value])


def _mark(unknown: Unknown) -> str:
    origin = unknown.variable or unknown.line
    return f"{UNKNOWN}{origin}{unknown.cause}{unknown.options}".replace("/", "|")


def joined(values: Iterable[Value], separator: str = " ") -> Value:
    pieces: list[Piece] = []
    for index, value in enumerate(values):
        if index and separator:
            pieces.append(Piece(separator))
        pieces += value
    return tuple(pieces)


def part(value: Value, start: int, end: int | None = None) -> Value:
    """Return the part of a value between two offsets of its text."""
    pieces, offset = [], 0
    for piece in value:
        size = len(piece.text)
        low, high = max(start - offset, 0), size if end is None else min(end - offset, size)
        if low < high:
            pieces.append(piece.cut(low, high))
        offset += size
    return tuple(pieces)


def place_of(value: Value) -> Span | None:
    """Return where a value is defined: its own text, or else the expansion that computed it."""
    for piece in value:
        if piece.text and (piece.at or piece.uses):
            return piece.at or piece.uses[0]
    return None


class Passage:
    """A value that is itself parsed, as a file, a here-document or the text of `eval` is."""

    def __init__(self, value: Value, fallback: Span | None = None) -> None:
        self._pieces = tuple(piece for piece in value if piece.text)
        self._starts = [0, *accumulate(len(piece.text) for piece in self._pieces)]
        self._fallback = fallback
        self.text = text_of(self._pieces)

    def part(self, start: int, end: int) -> Value:
        if start >= end:
            return ()
        if len(self._pieces) == 1:
            return (self._pieces[0].cut(start, end),)
        first = bisect_right(self._starts, start) - 1
        last = bisect_right(self._starts, end - 1)
        offset = self._starts[first]
        return part(self._pieces[first:last], start - offset, end - offset)

    def span(self, start: int, end: int, variable: str = "") -> Span | None:
        """Return where a stretch is written, if it stands in one place."""
        if len(self._pieces) == 1 and (whole := self._pieces[0].at) and start < end:
            return Span(whole.source, whole.start + start, whole.start + end, variable)
        pieces = self.part(start, end)
        at = pieces[0].at if len(pieces) == 1 else None
        return at and Span(at.source, at.start, at.end, variable)

    def place(self, offset: int) -> tuple[Path | None, int]:
        """Return the file and the line from which a character came."""
        at = place_of(self.part(offset, min(offset + 1, len(self.text)))) or self._fallback
        return (at.source.path, at.line) if at else (None, 0)


class Word(NamedTuple):
    """One argument of a command."""

    value: Value
    written: Span | None = None
    """The word of the command that it came from, such as `${ARGS[@]}`."""

    @property
    def text(self) -> str:
        return shown(self.value)

    @property
    def unknown(self) -> Unknown | None:
        return unknown_in(self.value)

    @property
    def file(self) -> Path | None:
        at = place_of(self.value) or self.written
        return at.source.path if at else None

    @property
    def line(self) -> int:
        at = place_of(self.value) or self.written
        return at.line if at else 0

    def before(self, offset: int) -> "Word":
        return Word(part(self.value, 0, offset), self.written)

    def after(self, offset: int) -> "Word":
        return Word(part(self.value, offset), self.written)

    def __repr__(self) -> str:
        return f"Word({self.text!r})"
