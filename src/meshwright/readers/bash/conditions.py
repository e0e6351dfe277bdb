"""`test`, `[` and `[[`, each true, false or unknown."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from meshwright.readers.bash import patterns
from meshwright.readers.bash.arithmetic import COMPARISONS
from meshwright.readers.bash.state import Status
from meshwright.readers.bash.words import Parts, ShellWord
from meshwright.readers.values import (
    Unknown,
    Value,
    any_words,
    literal,
    part,
    text_of,
    unknown_in,
    unknown_value,
    vanishes,
)

if TYPE_CHECKING:
    from meshwright.readers.bash.interpreter import Shell

Truth = bool | Unknown
_Test = Callable[[], Truth]
_NUMERIC = {"-eq": "==", "-ne": "!=", "-lt": "<", "-gt": ">", "-le": "<=", "-ge": ">="}
_BINARY = {*_NUMERIC, "=", "==", "!=", "<", ">", "=~", "-nt", "-ot", "-ef"}
_UNARY = re.compile("-[a-hknoprstuvwxzGLNORS]")


class _Malformed(Exception):
    pass


def negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, Unknown) else not truth


def status_of(truth: Truth) -> Status:
    return truth if isinstance(truth, Unknown) else int(not truth)


def truth_of(status: Status) -> Truth:
    return status if isinstance(status, Unknown) else status == 0


def matches(shell: "Shell", value: Value, pattern: Parts) -> Truth:
    """Return whether a value matches a pattern, as in `case` and `[[ a == b ]]`."""
    regex, text = shell.expander.pattern(pattern), shell.seen(value)
    if isinstance(regex, Unknown):
        return regex
    compiled = patterns.compiled(regex, len(text_of(value)), searches=False)
    if compiled is None:
        return shell.unknown("this pattern is not read")
    if not isinstance(text, Unknown):
        return compiled.fullmatch(text) is not None
    # Only a wildcard can match the mark of an unknown part, so `*` matches whatever that holds.
    only_stars = not re.search(r"(?<!\\)[\[(]|(?<!\\)\.(?!\*)", compiled.pattern)
    return True if only_stars and compiled.fullmatch(text_of(value)) else text


def bracket_test(shell: "Shell", values: list[Value]) -> Status:
    """Return the status of `test` or `[`, given its arguments."""
    for value in values:
        if unknown := any_words(value):
            return unknown
        if vanishes(value) and isinstance(seen := shell.seen(value), Unknown):
            return seen
    kept = [value for value in values if not vanishes(value)]
    try:
        return status_of(_Parser(shell, [text_of(value) for value in kept], kept, []).truth())
    except _Malformed:
        return unknown_in(piece for value in kept for piece in value if not vanishes((piece,))) or 2


def double_bracket_test(shell: "Shell", words: list[ShellWord]) -> Status:
    try:
        return status_of(_Parser(shell, [word.text for word in words], [], words).truth())
    except _Malformed:
        return 2


class _Parser:
    """Reads a test whose operands are either expanded `values` or, for `[[`, `words`."""

    def __init__(
        self, shell: "Shell", tokens: list[str], values: list[Value], words: list[ShellWord]
    ) -> None:
        self._shell, self._tokens, self._values, self._words = shell, tokens, values, words
        self._signs = ("||", "&&") if words else ("-o", "-a")
        self._next = 0

    def truth(self) -> Truth:
        test = self._joined(0) if self._tokens else lambda: False
        if self._next != len(self._tokens):
            raise _Malformed
        return test()

    def _peek(self, ahead: int = 0) -> str | None:
        index = self._next + ahead
        return self._tokens[index] if index < len(self._tokens) else None

    def _joined(self, level: int) -> _Test:
        tests = [self._primary() if level else self._joined(1)]
        while self._peek() == self._signs[level]:
            self._next += 1
            tests.append(self._primary() if level else self._joined(1))

        def evaluate() -> Truth:
            deciding, result = level == 0, None
            for test in tests:
                truth = test()
                if truth is deciding:
                    return deciding
                result = result or (truth if isinstance(truth, Unknown) else None)
            return result or not deciding

        return evaluate

    def _primary(self) -> _Test:
        token, at = self._peek(), self._next
        if token is None:
            raise _Malformed
        if self._peek(1) in _BINARY and self._peek(2) is not None:
            self._next += 3
            return lambda: self._binary(at, self._tokens[at + 1], at + 2)
        self._next += 1
        if self._peek() is not None:
            if token == "!":
                inner = self._primary()
                return lambda: negated(inner())
            if token == "(":
                inner = self._joined(0)
                self._next += 1
                return inner
            if _UNARY.fullmatch(token):
                self._next += 1
                return lambda: self._unary(token, self._operand(at + 1))
        return lambda: self._unary("-n", self._operand(at))

    def _operand(self, index: int) -> Value:
        if self._words:
            return self._shell.expander.value(self._words[index].parts)
        return self._values[index]

    def _unary(self, operator: str, value: Value) -> Truth:
        shell = self._shell
        text = shell.seen(value)
        if operator in ("-n", "-z"):
            is_sure = any(p.unknown.one_word if p.unknown else p.text for p in value)
            filled: Truth = True if is_sure else text if isinstance(text, Unknown) else False
            return filled if operator == "-n" else negated(filled)
        if operator == "-v" and isinstance(text, str):
            name, index = shell.reference(text)
            variable = shell.variable(name)
            if variable and (unknown := any_words(variable.items.get(0, literal("")))):
                return unknown
            return (
                index if isinstance(index, Unknown) else bool(variable and index in variable.items)
            )
        if text == "":
            return False
        if operator in ("-e", "-f", "-r", "-s") and shell.has_file(value):
            return True
        # The job's machine may have other files than this one.
        return shell.unknown(f"`[ {operator} ... ]` tests a file where the job runs")

    def _binary(self, left: int, operator: str, right: int) -> Truth:
        shell, first = self._shell, self._operand(left)
        if self._words and operator in ("=", "==", "!="):
            truth = matches(shell, first, self._words[right].parts)
            return negated(truth) if operator == "!=" else truth
        if self._words and operator == "=~":
            return self._search(first, self._words[right].parts)
        a, b = shell.seen(first), shell.seen(self._operand(right))
        if isinstance(a, Unknown) or isinstance(b, Unknown):
            return a if isinstance(a, Unknown) else b  # type: ignore[return-value]
        if operator in _NUMERIC:
            if not self._words and not all(re.fullmatch(r"\s*[-+]?\d{1,18}\s*", x) for x in (a, b)):
                raise _Malformed
            numbers = [
                shell.evaluate(literal(x), is_test=True) if self._words else int(x) for x in (a, b)
            ]
            unknown = next((number for number in numbers if isinstance(number, Unknown)), None)
            return unknown or COMPARISONS[_NUMERIC[operator]](*numbers)
        if operator == "=~":
            raise _Malformed
        if operator.startswith("-"):
            return shell.unknown(f"`[ {operator} ]` compares files where the job runs")
        return COMPARISONS["==" if operator == "=" else operator](a, b)

    def _search(self, value: Value, parts: Parts) -> Truth:
        shell = self._shell
        text, regex = shell.seen(value), shell.expander.pattern(parts, is_regex=True)
        if isinstance(text, str) and isinstance(regex, str):
            pattern = patterns.compiled(regex, len(text))
            if pattern:
                found = pattern.search(text)
                known = tuple(piece for piece in value if not piece.unknown)
                spans = [found.span(group) for group in range(pattern.groups + 1)] if found else []
                groups = [part(known, *span) for span in spans]
                shell.assign_array("BASH_REMATCH", dict(enumerate(groups)))
                return found is not None
        unknown = next((x for x in (text, regex) if isinstance(x, Unknown)), None)
        unknown = unknown or shell.unknown("this regular expression is not read")
        shell.assign_array("BASH_REMATCH", {0: unknown_value(unknown.derived())})
        return unknown
