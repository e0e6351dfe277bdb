"""Assignments, `declare` and its kin, and the scope of local variables."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from meshwright.readers.bash.expansion import Expander, quoting
from meshwright.readers.bash.state import ShellVariable
from meshwright.readers.bash.variables import Variables
from meshwright.readers.bash.words import ArrayLiteral, Parts, ShellWord, Text
from meshwright.readers.values import Unknown, Value, any_words, literal, part, text_of

_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\[.*?\])?(\+?)=", re.DOTALL)
_KEYED = re.compile(r"()(\[.*?\])(\+?)=", re.DOTALL)
assignment_in = _ASSIGNMENT.match


class _Assignment(NamedTuple):
    name: str
    subscript: Parts | None
    appends: bool
    parts: Parts


def _split(word: ShellWord, found: re.Match[str]) -> _Assignment:
    """Divide a word's parts at the `=` that ends its name or its subscript."""
    mark = re.compile(r"\]\+?=" if found[2] else r"\+?=")
    for index, each in enumerate(word.parts):
        if isinstance(each, Text) and not each.quoted and (end := mark.search(text_of(each.value))):
            before = (*word.parts[:index], Text(part(each.value, 0, end.start()), False))
            rest = part(each.value, end.end())
            after = (*([Text(rest, False)] if rest else []), *word.parts[index + 1 :])
            subscript = None
            if found[2] and isinstance(first := before[0], Text):
                subscript = (Text(part(first.value, len(found[1]) + 1), False), *before[1:])
            return _Assignment(found[1], subscript, bool(found[3]), after)
    return _Assignment(found[1], None, False, ())


class Assignments:
    def __init__(self, shell: Variables, expander: Expander) -> None:
        self._shell, self._expander = shell, expander
        self._scopes: list[dict[str, ShellVariable | None]] = []
        """For each function that is being read, the variables that its locals hide."""

    def perform(self, word: ShellWord, before: "Declaration | None" = None) -> None:
        """Carry out `name=value`. A declaration takes effect once the value is expanded."""
        shell, found = self._shell, assignment_in(word.text)
        if not found:
            return
        name, subscript, appends, parts = _split(word, found)
        if parts and isinstance(parts[0], ArrayLiteral):
            is_keyed = before is not None and "A" in before.added
            items = self._items(name, parts[0], appends, is_keyed)
            self._declare(name, before)
            shell.assign_array(name, items)
            return
        earlier = shell.last_unset
        value = self._expander.value(parts)
        if not value and shell.last_unset is earlier:
            shell.emptied.discard(name)
        elif not value:
            shell.emptied.add(name)
        self._declare(name, before)
        index = 0 if subscript is None else shell.index(name, self._expander.value(subscript))
        if appends and (old := shell.variable(name)) and not isinstance(index, Unknown):
            sign = literal("+") if "i" in old.attributes else ()
            value = old.items.get(index, ()) + sign + value
        if before and "n" in before.added:
            shell.state.variables[name] = ShellVariable({0: value}, "n")
        else:
            shell.assign(name, value if subscript is None else quoting(value, True), index)

    def _items(
        self, name: str, array: ArrayLiteral, appends: bool, is_keyed: bool
    ) -> dict[int | str, Value]:
        old = self._shell.variable(name) or ShellVariable({})
        items = dict(old.items) if appends else {}
        is_keyed = is_keyed or "A" in old.attributes
        position = 0 if is_keyed else max(map(int, items), default=-1) + 1
        for word in array.words:
            if found := _KEYED.match(word.text):
                _, subscript, _, parts = _split(word, found)
                key = self._expander.value(subscript or ())
                index = text_of(key) if is_keyed else self._shell.evaluate(key)
                if not isinstance(index, Unknown):
                    items[index] = quoting(self._expander.value(parts), True)
                    position = index + 1 if isinstance(index, int) else position
            else:
                for each in self._expander.words([word]):
                    items[position], position = each.value, position + 1
        return items

    def declare(self, keyword: str, words: list[ShellWord]) -> None:
        """Carry out `export`, `local`, `declare`, `typeset` or `readonly`."""
        options = [word.text for word in words if word.text[:1] in "-+"]
        added = "".join(option[1:] for option in options if option[0] == "-")
        removed = "".join(option[1:] for option in options if option[0] == "+")
        if keyword == "export":
            added, removed = ("", "x") if "n" in added else (added + "x", "")
        is_local = keyword in ("local", "declare", "typeset") and "g" not in added
        declaration = Declaration(added, removed, is_local)
        if any(letter in added for letter in "fFp"):  # These print, or concern functions.
            words = []
        for word in words:
            if found := assignment_in(word.text):
                self.perform(word, declaration)
                names = [found[1]]
            else:
                fields = [] if word.text in options else self._expander.words([word])
                names = [self._declare_field(field.value, declaration) for field in fields]
            if keyword == "readonly" or "r" in added:
                for name in filter(None, names):
                    self.mark(name, "r")
        self._shell.state.status = 0

    def _declare_field(self, value: Value, declaration: "Declaration") -> str:
        text = text_of(value)
        found = re.match(r"([A-Za-z_]\w*)(=|\Z)", text)
        if unknown := any_words(value):
            self._shell.gaps.append(unknown._replace(cause=f"variables are set by {unknown.cause}"))
        if not found:
            return ""
        self._declare(found[1], declaration)
        if found[2]:
            self._shell.assign(found[1], part(value, found.end()))
        return found[1]

    def _declare(self, name: str, declaration: "Declaration | None") -> None:
        if declaration is None:
            return
        variables = self._shell.state.variables
        if declaration.is_local and self._scopes and name not in self._scopes[-1]:
            hidden = self._scopes[-1][name] = variables.get(name)
            variables[name] = ShellVariable({}, "x" if hidden and "x" in hidden.attributes else "")
        added = "".join(letter for letter in declaration.added if letter in "aAilux")
        self.mark(name, added, declaration.removed)

    def mark(self, name: str, added: str, removed: str = "") -> None:
        """Give a variable some of `declare`'s attributes, and take others away."""
        variables = self._shell.state.variables
        old = variables.get(name) or ShellVariable({})
        attributes = "".join(sorted({*old.attributes, *added} - {*removed}))
        variables[name] = ShellVariable(old.items, attributes)

    def restore(self, saved: Mapping[str, ShellVariable | None]) -> None:
        variables = self._shell.state.variables
        for name, variable in saved.items():
            if variable is None:
                variables.pop(name, None)
            else:
                variables[name] = variable

    @contextmanager
    def local_scope(self) -> Iterator[None]:
        self._scopes.append({})
        try:
            yield
        finally:
            self.restore(self._scopes.pop())


class Declaration(NamedTuple):
    added: str
    removed: str
    is_local: bool
