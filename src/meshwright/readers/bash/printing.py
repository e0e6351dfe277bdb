"""What `echo` and `printf` print, and the lines of such output."""

import re
import shlex

from meshwright.readers.bash.words import unescaped
from meshwright.readers.values import (
    Passage,
    Piece,
    Value,
    joined,
    literal,
    text_of,
    unknown_in,
    unknown_value,
)

NEWLINE = literal("\n")
_FORMAT = re.compile(r"%([-+ 0#]*\d{,3}(?:\.\d{1,2})?)([a-zA-Z%])|(?:\\.|[^%\\])+|.", re.DOTALL)


def lines_of(value: Value) -> list[Value]:
    passage = Passage(value)
    found = re.finditer(r"([^\n]*)\n|([^\n]+)", passage.text)
    return [passage.part(*line.span(line.lastindex or 0)) for line in found]


def terminated(lines: list[Value]) -> Value:
    """Return lines as output, each with its line end."""
    return tuple(piece for line in lines for piece in (*line, *NEWLINE))


def _with_escapes(value: Value) -> Value:
    return tuple(
        piece._replace(text=unescaped(piece.text), at=None) if "\\" in piece.text else piece
        for piece in value
    )


def echo(arguments: list[Value]) -> Value:
    options = ""
    while arguments and re.fullmatch("-[neE]+", text_of(arguments[0])):
        options, arguments = options + text_of(arguments[0]), arguments[1:]
    line = _with_escapes(joined(arguments)) if "e" in options else joined(arguments)
    return line if "n" in options else line + NEWLINE


def printf(arguments: list[Value]) -> Value | None:
    arguments = arguments[1:] if arguments and text_of(arguments[0]) == "--" else arguments
    if not arguments or len(arguments) * len(text_of(arguments[0])) > 10**6:
        return None
    template, rest = Passage(arguments[0]), arguments[:0:-1]
    steps = [
        (token[1], token[2], _with_escapes(template.part(*token.span(2 if token[2] else 0))))
        for token in _FORMAT.finditer(template.text)
    ]
    output: list[Piece] = []
    while True:
        before = len(rest)
        for flags, kind, text in steps:
            if kind in (None, "%"):
                output += text
            elif (field := _formatted(flags, kind, rest.pop() if rest else ())) is None:
                return None
            else:
                output += field
        if len(rest) in (0, before):
            return tuple(output)


def _formatted(flags: str, kind: str, value: Value) -> Value | None:
    if (flags, kind) == (".0", "s"):
        return ()
    text, unknown = text_of(value), unknown_in(value)
    if kind in "sb" and not flags:
        return value if kind == "s" else _with_escapes(value)
    if kind == "q" and not flags and (unknown or shlex.quote(text) != text):
        return (
            value if unknown else (Piece(shlex.quote(text), secret=any(p.secret for p in value)),)
        )
    if unknown or any(piece.secret for piece in value):
        return unknown_value(unknown.derived()) if unknown else None
    try:
        number = (
            float(text or 0) if kind in "feEg" else int(text or "0", 0) if kind in "dixo" else text
        )
        result = f"%{flags}{'s' if kind == 'q' else kind}" % number
    except (ValueError, TypeError, OverflowError):
        return None
    return value if result == text else literal(result)
