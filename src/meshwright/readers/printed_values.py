"""Parsing the values that programs print: Python's `pprint` and `repr`, and indented JSON.

A log may lack lines of a printout, or hold other lines among them. So the column of a key, and not
only the brackets, decides to which dict it belongs, and a key whose dict is lost is left out.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

MAX_DEPTH = 40
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(
    rf"""(?P<key>(?:{_STRING}|\d++):|[A-Za-z_]\w*+=)
    | (?P<open>[{{\[]|[\w.]*+\()
    | (?P<close>[}}\])])
    | (?P<comma>,)
    | (?P<word>{_STRING}|<[^<>]*+>|[^\s,()\[\]{{}}]++)""",
    re.VERBOSE,
)
_CONTINUATION = re.compile(r"""\s++(?:['"\d<{}\[\]()-]|\w++[=(]|\w++[,\])}]*+$)|[}\])],?$""")
_WORDS = {"True": True, "False": False, "None": None, "true": True, "false": False, "null": None}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}

Found = tuple[str, Any, int]
"""A dotted name, its value and its line."""


def typed(text: str) -> Any:
    """Return the number, truth value, None, list or dict that a text prints, or else the text."""
    text = text.strip()
    if text[:1] in ("[", "(", "{") and text[-1] in "])}":
        parser = _Parser()
        parser.feed(0, text)
        return parser.whole if parser.ended else text
    return _scalar(text)


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(r"-?\d{1,30}", text):
        return int(text)
    if re.fullmatch(r"-?(?:\d++\.?\d*+(?:[eE][-+]?\d+)?|inf)", text):
        return float(text)
    if member := re.fullmatch(r"<[\w.]+: ([^<>]*)>", text):  # Of an enumeration.
        return _scalar(member[1])
    if re.fullmatch(_STRING, text):
        return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text[1:-1])
    return text


def flat_values(first: tuple[int, str], later: Iterable[tuple[int, str]]) -> Iterator[Found]:
    """Yield the values of the printout that begins in the numbered line `first`. A list is one."""
    parser = _Parser()
    continued = (line for line in later if _CONTINUATION.match(line[1]))
    for number, text in chain([first], continued):
        parser.feed(number, text)
        if parser.ended:
            break
    for name, (value, line) in parser.found.items():
        yield name, value, line


@dataclass
class _Bracket:
    """A dict, list or call that is open."""

    name: str | None
    """Its dotted name; None inside a list."""
    items: list[Any] = field(default_factory=list)
    entries: dict[str, Any] = field(default_factory=dict)
    key: str | None = None
    key_line: int = 0
    key_column: int | None = None
    opening: str = ""
    has_comma: bool = False

    def name_of_key(self) -> str | None:
        if self.name is None or self.key is None:
            return None
        return f"{self.name}.{self.key}" if self.name else self.key

    def value(self) -> Any:
        if self.entries or (self.opening == "{" and not self.items):
            return self.entries
        # Parentheses wrap a long string, and a class such as `PosixPath` wraps its value.
        is_wrapped = self.opening.endswith("(") and len(self.items) == 1 and not self.has_comma
        return self.items[0] if is_wrapped else self.items


class _Parser:
    def __init__(self) -> None:
        self._open: list[_Bracket] = []
        self._joins_text = False
        self._lost = False
        """Whether the lines now read belong to a dict whose start is missing."""
        self.found: dict[str, tuple[Any, int]] = {}
        self.whole: Any = None
        self.ended = False

    def feed(self, number: int, text: str) -> None:
        tokens = list(_TOKEN.finditer(text))
        if tokens and tokens[0].lastgroup == "key" and self._open:
            self._lost = not self._realign(tokens[0].start())
        for token in () if self._lost else tokens:
            if token.lastgroup == "open":
                name = self._open[-1].name_of_key() if self._open else ""
                self._open.append(_Bracket(name, opening=token[0]))
                self._joins_text = False
            elif self._open:
                self._take(token, number)
            if self.ended or len(self._open) > MAX_DEPTH:
                self.ended = True
                return

    def _realign(self, column: int) -> bool:
        """Go back to the dict whose keys stand in this column. Return whether there is one."""
        if self._open[-1].key_column is None and not self._open[-1].items and not self._lost:
            return True  # JSON's first key has a line of its own.
        columns = [bracket.key_column for bracket in self._open]
        if column not in columns:
            return False
        del self._open[columns.index(column) + 1 :]
        return True

    def _take(self, token: re.Match[str], number: int) -> None:
        bracket, text = self._open[-1], token[0]
        is_text = token.lastgroup == "word" and text[0] in "'\""
        if token.lastgroup == "key":
            bracket.key, bracket.key_line = str(_scalar(text[:-1])), number
            if bracket.key_column is None:
                bracket.key_column = token.start()
        elif token.lastgroup == "comma":
            bracket.key, bracket.has_comma = None, True
        elif token.lastgroup == "close":
            self._open.pop()
            if self._open:
                self._put(bracket.value())
            else:
                self.whole, self.ended = bracket.value(), True
        elif is_text and self._joins_text:
            # pprint breaks a long string into several.
            before = bracket.items.pop() if bracket.key is None else bracket.entries[bracket.key]
            self._put(before + _scalar(text))
        else:
            self._put(_scalar(text))
        self._joins_text = is_text

    def _put(self, value: Any) -> None:
        bracket = self._open[-1]
        if bracket.key is None:
            bracket.items.append(value)
            return
        bracket.entries[bracket.key] = value
        if (name := bracket.name_of_key()) and not isinstance(value, dict):
            self.found[name] = value, bracket.key_line
