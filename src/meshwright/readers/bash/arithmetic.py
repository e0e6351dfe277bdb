"""Bash's arithmetic on 64-bit integers."""

import operator
import re
from collections.abc import Callable
from typing import Any

from meshwright.readers.values import Unknown

Number = int | Unknown
_TOKEN = re.compile(
    r"\s*(\d[\w#]*|[A-Za-z_]\w*(?:\[[^\]]*\])?|\*\*|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S)"
)
_LEVELS = "||,&&,|,^,&,== !=,< > <= >=,<< >>,+ -,* / %,**"
_PRECEDENCE = {sign: i for i, level in enumerate(_LEVELS.split(",")) for sign in level.split()}
_ASSIGNMENT = re.compile(r"(<<|>>|[-+*/%&|^])?=")
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}


class NotComputable(Exception):
    """The expression is malformed, or divides by zero."""


def quotient(a: int, b: int) -> int:
    """Divide as C does, rounding towards zero."""
    if b == 0:
        raise NotComputable
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise NotComputable
    return pow(a, b, 1 << 64)


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    **COMPARISONS,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": quotient,
    "%": lambda a, b: a - b * quotient(a, b),
    "**": _power,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << b % 64,
    ">>": lambda a, b: a >> b % 64,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}


def _apply(sign: str, a: Number, b: Number) -> Number:
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        return a if isinstance(a, Unknown) else b
    return (OPERATIONS[sign](a, b) + (1 << 63)) % (1 << 64) - (1 << 63)


def _constant(token: str) -> int:
    base, mark, digits = token.partition("#")
    try:
        if "_" in token:
            raise NotComputable
        if mark:
            return int(digits, int(base))
        return int(token, 16 if token[:2] in ("0x", "0X") else 8 if token[0] == "0" else 10)
    except ValueError:
        raise NotComputable from None


class Expression:
    """One evaluation. `read` is told whether the variable is about to be updated."""

    def __init__(
        self, text: str, read: Callable[[str, bool], Number], write: Callable[[str, Number], None]
    ) -> None:
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]
        self._read, self._write = read, write
        self._guard: bool | Unknown = True
        """Whether the part at hand is evaluated, as the right of `&&` may not be."""

    def value(self) -> Number:
        result = self._sequence() if self._tokens[-1] else 0
        self._expect("")
        return result

    def _take(self, token: str) -> bool:
        found = bool(self._tokens) and self._tokens[-1] == token
        if found:
            self._tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise NotComputable

    def _sequence(self) -> Number:
        result = self._assignment()
        while self._take(","):
            result = self._assignment()
        return result

    def _store(self, name: str, value: Number) -> Number:
        if self._guard:
            self._write(name, self._guard if isinstance(self._guard, Unknown) else value)
        return value

    def _guarded(self, test: Number, wanted: bool, parse: Callable[[], Number]) -> Number:
        outer = self._guard
        if isinstance(test, Unknown):
            self._guard = outer and test
        elif bool(test) != wanted:
            self._guard = False
        result = parse()
        self._guard = outer
        return result

    def _assignment(self) -> Number:
        tokens = self._tokens
        if len(tokens) > 2 and _is_name(tokens[-1]) and _ASSIGNMENT.fullmatch(tokens[-2]):
            name, sign = tokens.pop(), tokens.pop()[:-1]
            old = self._read(name, True) if sign else 0
            new = self._assignment()
            return self._store(name, self._combined(sign, old, new) if sign else new)
        test = self._binary(0)
        if not self._take("?"):
            return test
        chosen = self._guarded(test, True, self._sequence)
        self._expect(":")
        other = self._guarded(test, False, self._assignment)
        return test if isinstance(test, Unknown) else chosen if test else other

    def _combined(self, sign: str, left: Number, right: Number) -> Number:
        return _apply(sign, left, right) if self._guard else 0

    def _binary(self, lowest: int) -> Number:
        left = self._unary()
        while True:
            sign = self._tokens[-1]
            if sign in ("++", "--"):  # As in `1--1`.
                self._tokens[-1:] = [sign[0], sign[0]]
                continue
            level = _PRECEDENCE.get(sign, -1)
            if level < lowest:
                return left
            self._tokens.pop()
            if sign in ("&&", "||"):
                right = self._guarded(left, sign == "&&", lambda: self._binary(level + 1))  # noqa: B023
                decided = not isinstance(left, Unknown) and bool(left) != (sign == "&&")
                left = int(bool(left)) if decided else self._combined(sign, left, right)
            else:
                left = self._combined(sign, left, self._binary(level + (sign != "**")))

    def _unary(self) -> Number:
        token = self._tokens.pop()
        if not token:
            raise NotComputable
        if token in ("++", "--") and _is_name(self._tokens[-1]):
            name = self._tokens.pop()
            return self._store(name, _apply(token[0], self._read(name, True), 1))
        if token in ("+", "++", "--"):
            return self._unary()
        if token in ("-", "!", "~"):
            sign, other = {"-": ("*", -1), "!": ("==", 0), "~": ("^", -1)}[token]
            return _apply(sign, self._unary(), other)
        if token == "(":
            inner = self._sequence()
            self._expect(")")
            return inner
        if not _is_name(token):
            return _apply("+", _constant(token), 0)
        if self._tokens[-1] in ("++", "--"):
            old = self._read(token, True)
            self._store(token, _apply(self._tokens.pop()[0], old, 1))
            return old
        return self._read(token, False) if self._guard else 0


def _is_name(token: str) -> bool:
    return token[:1].isalpha() or token[:1] == "_"
