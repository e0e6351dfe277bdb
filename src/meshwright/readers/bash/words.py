"""Splitting a shell word into its literal text, its quotes and its expansions."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from meshwright.base.errors import InputError
from meshwright.readers.values import Passage, Span, Unknown, Value, literal, unknown_value

MAX_PARTS = 50_000


class BashSyntaxError(Exception):
    def __init__(self, problem: str, offset: int) -> None:
        super().__init__(problem)
        self.problem, self.offset = problem, offset


class Text(NamedTuple):
    value: Value
    quoted: bool


class DoubleQuoted(NamedTuple):
    parts: "Parts"


class Parameter(NamedTuple):
    """`$name`, or `${name...}` with its subscript, its operator and that operator's operands."""

    name: str
    at: Span | None
    prefix: str = ""
    subscript: "Parts | str | None" = None
    operator: str = ""
    operands: "tuple[Parts, ...]" = ()


class ArithmeticExpansion(NamedTuple):
    parts: "Parts"
    at: Span | None


class Substitution(NamedTuple):
    """`$(...)`, a command in backquotes, or with `is_file`, `<(...)`."""

    script: Any
    at: Span | None
    is_file: bool = False


class ArrayLiteral(NamedTuple):
    words: "tuple[ShellWord, ...]"


Part = Text | DoubleQuoted | Parameter | ArithmeticExpansion | Substitution | ArrayLiteral
Parts = tuple[Part, ...]


class ShellWord(NamedTuple):
    """A word as it is written."""

    parts: Parts
    text: str
    at: Span | None


_PLAIN = {
    "word": re.compile(r"""[^\s;&|()<>\\'"`$]+"""),
    "regex": re.compile(r"""[^\s()\\'"`$]+"""),
    '"': re.compile(r'[^\\"`$]+'),
    "document": re.compile(r"[^\\`$]+"),
    "inner": re.compile(r"""[^\\'"`$(){}\[\]/:;]+"""),
}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-]")
_HEAD = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_][A-Za-z0-9_]*|[0-9]+|[@*#?$!-])")
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|@|\*")
_ASSIGNED = re.compile(r"[A-Za-z_]\w*\+?=")
_PLACEHOLDER = re.compile(r"<[A-Za-z][^<>\n]*>")
PLACEHOLDER_WORD = re.compile(r"<[A-Za-z][^<>\n;|&$]*(?<!\s)(?<!\s\d)>(?![>&])")
"""A template's `<your path>` as an argument, which differs from `<in >out` and `<in 2>err`."""
_BETWEEN_ELEMENTS = re.compile(r"(?:\s|\\\n|#[^\n]*)*")
_ANSI_STRING = re.compile(r"\$'((?:[^\\']|\\.)*)'", re.DOTALL)
_BACKQUOTED = re.compile(r"`((?:[^\\`]|\\.)*)`", re.DOTALL)
_ESCAPES = dict(zip("abefnrtvE\\", "\a\b\x1b\f\n\r\t\v\x1b\\", strict=True))


def unescaped(text: str, also: str = "") -> str:
    """Return text with C's backslash escapes replaced, and those of the characters in `also`."""

    def character(found: re.Match[str]) -> str:
        code = found[1]
        if code[0] in "01234567":
            return chr(int(code, 8))
        if len(code) > 1:
            return chr(int(code[1:], 16))
        return code if code in also else _ESCAPES.get(code, found[0])

    return re.sub(
        r"\\(0?[0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-cA-C][0-9a-fA-F]{3}|.)", character, text
    )


class WordScanner:
    """Reads words from a passage. `script` reads the commands of a substitution up to its `)`."""

    def __init__(
        self, passage: Passage, script: "Callable[[WordScanner, int, bool], tuple[Any, int]]"
    ) -> None:
        self.passage, self._text, self._script = passage, passage.text, script
        self._count = 0

    def count(self, position: int) -> None:
        """Count a word, a part of one or an operator towards the limit."""
        self._count += 1
        if self._count > MAX_PARTS:
            file, line = self.passage.place(position)
            message = f"the script has more than the limit of {MAX_PARTS:,} words and operators"
            raise InputError(message, file=file, line=line or None)

    def word(self, start: int, mode: str = "word") -> tuple[ShellWord, int]:
        parts, end = self.parts(start, mode)
        return ShellWord(parts, self._text[start:end], self.passage.span(start, end)), end

    def parts(
        self, start: int, mode: str, stops: str = "", quoted: bool = False
    ) -> tuple[Parts, int]:
        """Read to the end of a word, or in the mode `inner`, to one of `stops` outside brackets."""
        text, plain, position, depth = self._text, _PLAIN[mode], start, 0
        parts: list[Part] = []
        while position < len(text):
            if run := plain.match(text, position):
                parts.append(Text(self.passage.part(position, run.end()), quoted))
                position = run.end()
                continue
            character = text[position]
            self.count(position)
            if character in stops and (not depth or character == "}"):
                return tuple(parts), position
            if character in "\\$`" or (character == '"' or (character == "'" and not quoted)):
                position = self._special(position, parts, mode, quoted)
            elif mode == "word" and not depth:
                if character == "(" and position > start and text[position - 1] in "?*+@!":
                    parts.append(Text(self.passage.part(position, position + 1), False))
                    depth, position = 1, position + 1
                elif end := self._bracketed(start, position, parts):
                    position = end
                else:
                    break
            elif mode == "regex" and not depth and character != "(":
                break
            else:
                if "}" not in stops or ":" in stops:
                    depth += (character in "([") - (character in ")]")
                parts.append(Text(self.passage.part(position, position + 1), quoted))
                position += 1
        if stops:
            raise BashSyntaxError(f"no closing {stops[-1]}", max(start - 1, 0))
        return tuple(parts), position

    def _bracketed(self, start: int, position: int, parts: list[Part]) -> int | None:
        """Read `<(...)`, `A=(...)` or a template's `A=<your path>`, and return where it ends."""
        text = self._text
        if text.startswith(("<(", ">("), position):
            script, end = self._script(self, position + 2, True)
            parts.append(Substitution(script, self.passage.span(position, end), True))
            return end
        is_assigned = _ASSIGNED.fullmatch(text, start, position)
        if not (is_assigned or position == start or text[position - 1] in "/="):
            return None
        if blank := (_PLACEHOLDER if is_assigned else PLACEHOLDER_WORD).match(text, position):
            name = text[start : position - 1] if is_assigned else blank[0]
            cause = f"{name} is a placeholder that is yet to be filled in"
            unknown = Unknown(cause, *self.passage.place(position), one_word=True)
            parts.append(Text(unknown_value(unknown), True))
            return blank.end()
        return self._array(position + 1, parts) if is_assigned and text[position] == "(" else None

    def _special(self, position: int, parts: list[Part], mode: str, quoted: bool) -> int:
        text, character = self._text, self._text[position]
        if character == "\\":
            following = text[position + 1 : position + 2]
            escapable = {"document": "$`\\", "inner": '$`\\"}'}.get(mode, '$`\\"')
            if following != "\n":
                first = (
                    position + 1
                    if following and (not quoted or following in escapable)
                    else position
                )
                parts.append(Text(self.passage.part(first, min(position + 2, len(text))), True))
            return min(position + 2, len(text))
        if character == "'":
            end = text.find("'", position + 1)
            if end < 0:
                raise BashSyntaxError("no closing '", position)
            parts.append(Text(self.passage.part(position + 1, end), True))
            return end + 1
        if character == '"':
            inner, end = self.parts(position + 1, '"', '"', True)
            parts.append(DoubleQuoted(inner))
            return end + 1
        if character == "`":
            return self._backquoted(position, parts)
        return self._dollar(position, parts, quoted)

    def _backquoted(self, position: int, parts: list[Part]) -> int:
        found = _BACKQUOTED.match(self._text, position)
        if not found:
            raise BashSyntaxError("no closing `", position)
        value: Value = ()
        start = position + 1
        for escape in re.finditer(r"\\[$`\\]", found[1]):
            value += self.passage.part(start, position + 1 + escape.start())
            start = position + 2 + escape.start()
        at = self.passage.span(position, found.end())
        inner = Passage(value + self.passage.part(start, found.end() - 1), at)
        parts.append(Substitution(self._script(WordScanner(inner, self._script), 0, False)[0], at))
        return found.end()

    def _dollar(self, start: int, parts: list[Part], quoted: bool) -> int:
        text, span = self._text, self.passage.span
        if name := _NAME.match(text, start + 1):
            parts.append(Parameter(name[0], span(start, name.end(), name[0])))
            return name.end()
        following = text[start + 1 : start + 2]
        if following == "{":
            return self._braced(start, parts, quoted)
        if text.startswith("((", start + 1) or following == "[":
            closer = "]" if following == "[" else "))"
            inner, end = self.parts(start + 1 + len(closer), "inner", closer[0])
            if text.startswith(closer, end):
                parts.append(ArithmeticExpansion(inner, span(start, end + len(closer))))
                return end + len(closer)
        if following == "(":
            script, end = self._script(self, start + 2, True)
            parts.append(Substitution(script, span(start, end)))
            return end
        if not quoted and (found := _ANSI_STRING.match(text, start)):
            parts.append(Text(literal(unescaped(found[1], "'\"?")), True))
            return found.end()
        if quoted or following != '"':
            parts.append(Text(self.passage.part(start, start + 1), quoted))
        return start + 1

    def _braced(self, start: int, parts: list[Part], quoted: bool) -> int:
        text = self._text
        head = _HEAD.match(text, start + 2)
        prefix, name, position = (
            (head[1] or "", head[2], head.end()) if head else ("", "", start + 2)
        )
        subscript: Parts | str | None = None
        if text.startswith(("[@]", "[*]"), position):
            subscript, position = text[position + 1], position + 3
        elif text.startswith("[", position):
            subscript, position = self.parts(position + 1, "inner", "]")
            position += 1
        operator, operands = "", []
        if not text.startswith("}", position):
            found = _OPERATOR.match(text, position)
            operator, position = (found[0], found.end()) if found else ("bad", position)
            middle = "/" if operator[0] == "/" else ":" if operator == ":" else ""
            # Patterns keep their special characters even inside double quotes.
            inherits = quoted and operator[-1] in "-=+?"
            operand, position = self.parts(position, "inner", middle + "}", inherits)
            operands.append(operand)
            if text[position] != "}":
                operand, position = self.parts(position + 1, "inner", "}")
                operands.append(operand)
        at = self.passage.span(start, position + 1, name)
        parts.append(Parameter(name, at, prefix, subscript, operator, tuple(operands)))
        return position + 1

    def _array(self, position: int, parts: list[Part]) -> int:
        words: list[ShellWord] = []
        start = position
        while True:
            between = _BETWEEN_ELEMENTS.match(self._text, position)
            position = between.end() if between else position
            if self._text.startswith(")", position):
                parts.append(ArrayLiteral(tuple(words)))
                return position + 1
            word, end = self.word(position)
            if end == position:
                raise BashSyntaxError("no closing ) for the array", start)
            words.append(word)
            position = end
