"""Reading and assigning variables, with the limits and the notes that one reading keeps."""

import re
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.readers.bash.arithmetic import Expression, NotComputable, Number
from meshwright.readers.bash.state import ShellVariable, State
from meshwright.readers.secrecy import concealed
from meshwright.readers.values import (
    UNKNOWN,
    Passage,
    Piece,
    Span,
    Unknown,
    Value,
    as_bash_sees,
    literal,
    may_split,
    text_of,
    unknown_in,
    unknown_value,
    vanishes,
)

MAX_STEPS = 30_000
MAX_DEPTH = 32
MAX_VALUE = 1 << 20
_ONLY_AT_RUN_TIME = {
    *("RANDOM", "SRANDOM", "SECONDS", "EPOCHSECONDS", "BASHPID", "PPID", "UID", "EUID"),
    *("HOSTNAME", "LINENO", "PIPESTATUS", "$", "!"),
}
_ELEMENT = re.compile(r"(\w+)\[(.*)\]", re.DOTALL)


class Variables:
    """The part of a shell that holds its variables."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.here: tuple[Passage, int] = (Passage(()), 0)
        """The command being read."""
        self.scripts: list[Value] = []
        """The name of each script that is being read, the innermost last."""
        self._given = state.exported()
        self.consulted: set[str] = set()
        """The caller's variables whose values the script has looked at."""
        self.replaced: dict[str, tuple[Path | None, int]] = {}
        """The caller's variables that the script has assigned, each with the place."""
        self.gaps: list[Unknown] = []
        self.self_references: dict[Span, str] = {}
        """Each expansion of a script's own name, with what it gave."""
        self.missing_source: Unknown | None = None
        """A sourced file that was not found, which may have set any variable that seems unset."""
        self.last_unset: Unknown | None = None
        """The last unset variable that a test looked at."""
        self.emptied: set[str] = set()
        """The variables that are empty only because the caller left one unset: `A=${B:-}`."""
        self.doubts_unset = False
        """Whether a test of an unset variable may go either way."""
        self.depth = self._steps = 0

    def place(self) -> tuple[Path | None, int]:
        return self.here[0].place(self.here[1])

    def unknown(self, cause: str, *, one_word: bool = False) -> Unknown:
        return Unknown(cause, *self.place(), one_word=one_word)

    def refuse(self, problem: str) -> InputError:
        file, line = self.place()
        remedy = "Give the command that it ends in after `--`, or give the job as flags."
        return InputError(problem, file=file, line=line or None, remedy=remedy)

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise self.refuse(
                f"the script takes more than the limit of {MAX_STEPS:,} steps to read"
            )
        if self.depth > MAX_DEPTH:
            raise self.refuse(f"functions and scripts nest deeper than the limit of {MAX_DEPTH}")

    def sized(self, value: Value) -> Value:
        """Return a value that is within the limit, counting a long one as several steps."""
        size = sum(len(piece.text) for piece in value)
        if size > MAX_VALUE:
            raise self.refuse(f"a value is longer than the limit of {MAX_VALUE:,} characters")
        self.spend(size // 4096 + len(value) // 128)
        return value

    def variable(self, name: str) -> ShellVariable | None:
        """Return a variable or a special parameter, or None if it is unset."""
        state = self.state
        if found := state.variables.get(name):
            if self._is_callers(name, found):
                self.consulted.add(name)
            return self.variable(self._target(name)) if "n" in found.attributes else found
        value: Value | None = None
        if name in ("@", "*"):
            return ShellVariable(dict(enumerate(state.arguments)), "a")
        if name.isdigit():
            arguments = ShellVariable(dict(enumerate([state.name, *state.arguments])), "a")
            value = self.element(arguments, int(name[:9]))
        elif name == "#":
            value = self.count(list(state.arguments))
            if not state.arguments and len(self.scripts) == 1 and not self.depth:
                self.last_unset = Unknown("no arguments are given", *self.place(), "#", True)
        elif name == "?":
            value = self.number_value(state.status)
        elif name == "PWD":
            value = state.folder
        elif name == "BASH_SOURCE":
            return ShellVariable(dict(enumerate(reversed(self.scripts))), "a")
        elif name in ("-", "BASH_VERSION", "OSTYPE"):
            value = literal({"-": "hB", "BASH_VERSION": "5.2", "OSTYPE": "linux-gnu"}[name])
        elif name in _ONLY_AT_RUN_TIME:
            unknown = self.unknown(f"${name} is known only at run time", one_word=True)
            value = unknown_value(unknown._replace(variable="" if "RANDOM" in name else name))
        return None if value is None else ShellVariable({0: value})

    def _is_callers(self, name: str, variable: ShellVariable) -> bool:
        return name in self._given and variable.items.get(0) is self._given[name]

    def _target(self, name: str) -> str:
        """Return the variable that a name reference leads to."""
        for _ in range(8):
            found = self.state.variables.get(name)
            if not (found and "n" in found.attributes):
                return name
            name = text_of(found.items.get(0, ()))
        return ""

    def missing(self, name: str, file: Path | None, line: int) -> Value:
        """Return what stands for an unset variable."""
        verb = "given" if name.isdigit() else "set"
        unknown = Unknown(f"${name} is not {verb}", file, line, name, unset=True)
        if self.missing_source and not name.isdigit():
            cause = f"${name} is not set, and {self.missing_source.cause}"
            return unknown_value(unknown._replace(cause=cause, unset=False))
        return unknown_value(unknown)

    def seen(self, value: Value) -> str | Unknown:
        """Return a value's text for a test, noting an unset variable that the test depends on."""
        unknown = unknown_in(value)
        if unknown and unknown.unset:
            if self.doubts_unset or re.search("RANK|PROCID|NODEID", unknown.variable):
                return unknown.derived()
            self.last_unset = unknown
        return as_bash_sees(value)

    def element(self, variable: ShellVariable, index: int | str) -> Value | None:
        if "a" in variable.attributes and isinstance(index, int):
            values = variable.elements()
            before = values if index < 0 else values[: index + 1]
            if unknown := next(filter(None, map(may_split, before)), None):
                return unknown_value(unknown.derived())
            if index < 0:
                index += max(map(int, variable.items), default=0) + 1
        return variable.items.get(index)

    def count(self, values: list[Value]) -> Value:
        unknown = next(filter(None, map(may_split, values)), None)
        return self.number_value(unknown or sum(not vanishes(value) for value in values))

    def number_value(self, number: Number) -> Value:
        if isinstance(number, Unknown):
            return unknown_value(number.derived(one_word=True))
        return literal(str(number))

    def index(self, name: str, subscript: Value) -> int | str | Unknown:
        variable = self.variable(name)
        if variable and "A" in variable.attributes:
            return self.seen(subscript)
        return self.evaluate(subscript)

    def assign(self, name: str, value: Value, index: int | str | Unknown = 0) -> None:
        name = self._target(name)
        old = self.state.variables.get(name) or ShellVariable({})
        if self._is_callers(name, old):
            self.replaced.setdefault(name, self.place())
        attributes = old.attributes
        if "i" in attributes:
            value = self.number_value(self.evaluate(value))
        elif "l" in attributes or "u" in attributes:
            change = str.lower if "l" in attributes else str.upper
            value = tuple(piece._replace(text=change(piece.text), at=None) for piece in value)
        value = concealed(self.sized(value), name.upper()) if len(value) < 8 else self.sized(value)
        if "a" in self.state.options and "x" not in attributes:
            attributes += "x"
        if "a" in attributes and isinstance(index, int):  # Which element is meant may be unknown.
            index = next(filter(None, map(may_split, old.items.values())), index)
        if isinstance(index, Unknown):
            items = dict.fromkeys(old.items or [0], unknown_value(index.derived()))
        else:
            if index != 0 and not old.is_array:
                attributes += "a"
            if isinstance(index, int) and index < 0:
                index += max(map(int, old.items), default=0) + 1
            self.spend(len(old.items) // 256)
            items = {**old.items, index: value}
        if "r" not in attributes or not old.items:
            self.state.variables[name] = ShellVariable(items, attributes)

    def assign_array(self, name: str, items: dict[int | str, Value]) -> None:
        name = self._target(name)
        old = self.state.variables.get(name) or ShellVariable({})
        self.spend(len(items) // 128)
        self.state.variables[name] = ShellVariable(
            items, old.attributes + ("" if old.is_array else "a")
        )

    def evaluate(self, value: Value, *, is_test: bool = False) -> Number:
        """Return the value of an arithmetic expression. In a test, an unset variable is 0."""
        unknown = unknown_in(value)
        text = text_of(value)
        if text.isascii() and text.isdigit() and text[0] != "0" and len(text) < 19:
            return int(text)

        def read(name: str, is_updated: bool) -> Number:
            number = unknown if unknown and name == "_unknown" else self._read(name, is_updated)
            if is_test and isinstance(number, Unknown) and self.seen(unknown_value(number)) == "":
                return 0
            return number

        self.depth += 1
        try:
            self.spend(len(text) // 64 + 1)
            text = re.sub(rf"[\w#]*{UNKNOWN}[\w{UNKNOWN}]*", "_unknown", text) if unknown else text
            return Expression(text, read, self._write).value()
        except NotComputable:
            return unknown or self.unknown("bash cannot work out this arithmetic", one_word=True)
        finally:
            self.depth -= 1

    def _read(self, name: str, is_updated: bool) -> Number:
        name, index = self.reference(name)
        if isinstance(index, Unknown):
            return index
        variable = self.variable(name)
        value = variable and self.element(variable, index)
        if value is None:
            # A counter may start unset. Elsewhere a 0 would hide that the caller owes a value.
            value = literal("0") if is_updated else self.missing(name, *self.place())
        return unknown_in(value) or self.evaluate(value)

    def _write(self, name: str, number: Number) -> None:
        name, index = self.reference(name)
        self.assign(name, self.computed_here(self.number_value(number)), index)

    def computed_here(self, value: Value) -> Value:
        """Return a value that names the command being read as the place of its definition."""
        at = self.here[0].span(self.here[1], self.here[1] + 1)
        uses = (at._replace(end=at.start),) if at else ()
        return tuple(piece._replace(uses=piece.uses or uses) for piece in value)

    def reference(self, text: str) -> tuple[str, int | str | Unknown]:
        """Split `name` or `name[subscript]` into the name and the index."""
        found = _ELEMENT.fullmatch(text)
        return (found[1], self.index(found[1], (Piece(found[2]),))) if found else (text, 0)
