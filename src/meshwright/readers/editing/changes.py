"""A change that is asked for, the replacements of text that may make it, and its description."""

import re
import shlex
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from meshwright.readers.commands import ProgramStart, Wrapper
from meshwright.readers.configs import Config
from meshwright.readers.secrecy import masked
from meshwright.readers.values import Piece, Source, Span, Value, text_of


class _Removal(Enum):
    REMOVED = "removed"


REMOVED = _Removal.REMOVED
"""The value of a change that deletes a setting."""


class Change(NamedTuple):
    """A new value for a setting, which is added if the target lacks it."""

    target: ProgramStart | Wrapper | Config
    name: str
    value: object


class Edit(NamedTuple):
    """One edit as a person would make it. The line is that of the original file."""

    change: Change
    file: Path | None
    line: int
    old: str
    new: str


class Splice(NamedTuple):
    """New text for a stretch of a source."""

    source: Source
    start: int
    end: int
    text: str


Attempt = list[Splice]
"""Splices that together may make one change. The first is the one to show."""


def _places(piece: Piece) -> list[Span]:
    return [span for span in (piece.at, *piece.uses) if span and span.start < span.end]


def places_of(value: Value) -> Iterator[Span]:
    """Yield the stretches of text that may give a value, from its definition to its last use."""
    pieces = [piece for piece in value if piece.text]
    if len(pieces) == 1:
        yield from _places(pieces[0])
    elif pieces:
        lines = text_of(value).count("\n")
        for first in _places(pieces[0]):
            for last in _places(pieces[-1]):
                is_ordered = first.source is last.source and first.start <= last.start
                if is_ordered and last.source.text.count("\n", first.start, last.end) == lines:
                    yield Span(first.source, first.start, last.end)


def spellings(text: str) -> list[str]:
    """Return how a script may have to write some text: bare, in quotes, or inside quotes."""
    escaped = re.sub(r'(["$`\\])', r"\\\1", text)
    in_document = re.sub(r"([$`\\])", r"\\\1", text)
    inside = [text, escaped, in_document, text.replace("'", "'\\''")]
    is_plain = re.fullmatch(r"[\w@%+=:,./\[\]-]+", text) is not None
    return list(dict.fromkeys(inside if is_plain else [shlex.quote(text), *inside]))


def line_around(text: str, start: int, end: int) -> tuple[int, int]:
    """Return where the first line of a stretch begins and where its last line ends."""
    last = text.find("\n", end)
    return text.rfind("\n", 0, start) + 1, len(text) if last < 0 else last


def described(change: Change, splice: Splice, line: int) -> Edit:
    """Return a splice with the name in front of it, as in `TP=8` and `TP=4`."""
    text = splice.source.text
    old, new = text[splice.start : splice.end], splice.text
    if old and new:
        first, last = line_around(text, splice.start, splice.end)
        before = text[max(first, splice.start - 120) : splice.start]
        name = re.search(r"[^\s(;]*=\S*$", before) or re.search(r"\S+\s+(=\s+)?\S*$", before)
        rest = re.match(r"[^\s,;)]*", text[splice.end : last])
        old, new = (f"{name[0] if name else ''}{x}{rest[0] if rest else ''}" for x in (old, new))
    old, new = (" ".join(x.replace("\\\n", " ").split()).strip(", \\") for x in (old, new))
    return Edit(change, splice.source.path, line, masked(old), masked(new))
