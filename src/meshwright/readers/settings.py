"""Settings with their file and line, and how a command's arguments become them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.readers.secrecy import concealed
from meshwright.readers.values import (
    UNKNOWN,
    Unknown,
    Value,
    Word,
    any_words,
    literal,
    part,
    place_of,
    text_of,
    vanishes,
)

_FLAG = re.compile(rf"(--?[A-Za-z][\w.:{UNKNOWN}-]*)(=|\Z)")
_ASSIGNMENT = re.compile(rf"\+{{0,2}}(~?[A-Za-z_][\w.@/{UNKNOWN}-]*)(=)")


class Setting(NamedTuple):
    """A flag, a `key=value` argument, a variable or a config's key, with its value."""

    name: str
    value: Any
    """In a command: text, True for a bare flag, or a list of texts. None if it is unknown."""
    file: Path | None = None
    line: int = 0
    """Where the value is defined, which for `--tp $TP` is the line that assigns TP."""
    unknown: Unknown | None = None
    variable: str = ""
    words: tuple[Word, ...] = ()
    """The words of the value."""
    label: Word | None = None
    """The word that holds the name."""
    doubtful: bool = False
    """Whether it is there only if a branch is taken whose condition is unknown."""

    @property
    def key(self) -> str:
        return self.name.lstrip("-")

    @property
    def text(self) -> str:
        """What is known of the value, with UNKNOWN for the rest."""
        return " ".join(word.text for word in self.words)


class Arguments(NamedTuple):
    settings: list[Setting]
    positional: list[Word]
    opaque: list[Unknown]
    """Unknown words that could hold any flags."""


def setting_of(name: str, words: Sequence[Word], label: Word | None = None) -> Setting:
    """Return the setting that has these words as its value."""
    words = tuple(Word(concealed(word.value, name), word.written) for word in words)
    pieces = [piece for word in words for piece in word.value]
    unknown = Word(tuple(pieces)).unknown
    texts = [word.text for word in words]
    value = None if unknown else True if not texts else texts[0] if len(texts) == 1 else texts
    at = place_of(tuple(pieces)) or (label and (place_of(label.value) or label.written))
    file, line = (at.source.path, at.line) if at else (None, 0)
    variable = next((use.variable for p in pieces for use in p.uses if use.variable), "")
    return Setting(name, value, file, line, unknown, variable, words, label)


def last_of(settings: Sequence[Setting], names: Iterable[str]) -> Setting | None:
    wanted = set(names)
    return next((setting for setting in reversed(settings) if setting.name in wanted), None)


def _words_of(texts: Iterable[str]) -> list[Word]:
    return [Word(literal(text)) for text in texts]


def parse_arguments(words: Sequence[Word]) -> Arguments:
    """Read `--flag value...`, `--flag=value` and `key=value` from a program's arguments."""
    result = Arguments([], [], [])
    flag: tuple[str, Word, list[Word]] | None = None

    def close() -> None:
        nonlocal flag
        if flag:
            name, label, values = flag
            given = [word for word in values if not vanishes(word.value)]
            result.settings.append(setting_of(name, given or values[:1], label))
        flag = None

    for word in words:
        text, awaited = text_of(word.value), flag is not None and not flag[2]
        if UNKNOWN in text and (possible := _possible_settings(word)):
            if flag and awaited and _may_be_a_value(word):
                flag[2].append(word)
            close()
            result.settings.extend(possible)
            continue
        found = _FLAG.match(text) or _ASSIGNMENT.match(text)
        if found and (text[0] in "-+" or not awaited or "." in found[1]):
            close()
            name = _known_name(word.value, found, result.opaque)
            if name and found[2]:
                label = word.before(found.end())
                result.settings.append(setting_of(name, [word.after(found.end())], label))
            elif name:
                flag = name, word, []
        elif text == "--":
            close()
        else:
            unknown = any_words(word.value) or (word.unknown if vanishes(word.value) else None)
            is_opaque = unknown is not None and not unknown.options
            if unknown and is_opaque and (unknown.variable or not awaited):
                result.opaque.append(unknown)
            if flag and (awaited or not is_opaque):
                flag[2].append(word)
            elif not is_opaque:
                result.positional.append(Word(concealed(word.value), word.written))
    close()
    return result


def _known_name(value: Value, found: re.Match[str], opaque: list[Unknown]) -> str:
    unknown = Word(part(value, 0, found.end(1))).unknown if UNKNOWN in found[1] else None
    if unknown:
        opaque.append(unknown)
    return "" if unknown and not unknown.unset else found[1].replace(UNKNOWN, "")


def _alternatives(word: Word) -> tuple[Unknown | None, list[list[str]]]:
    """Return the arguments that a word becomes in each branch that it depends on."""
    for index, piece in enumerate(word.value):
        if piece.unknown and piece.unknown.options:
            before, after = Word(word.value[:index]).text, Word(word.value[index + 1 :]).text
            texts = [before + option + after for option in piece.unknown.options]
            return piece.unknown, [[text] if piece.quoted else text.split() for text in texts]
    return None, []


def _may_be_a_value(word: Word) -> bool:
    return any(
        texts and not (_FLAG.match(texts[0]) or _ASSIGNMENT.match(texts[0]))
        for texts in _alternatives(word)[1]
    )


def _possible_settings(word: Word) -> list[Setting]:
    """Return the settings that a word holds in some branch, each with an unknown value."""
    unknown, branches = _alternatives(word)
    found = [
        {each.name: each.value for each in parse_arguments(_words_of(texts)).settings}
        for texts in branches
    ]
    settings = []
    for name in dict.fromkeys(name for branch in found for name in branch):
        values = [branch.get(name) for branch in found]
        setting = Setting(name, None, word.file, word.line, unknown, "", (word,), word)
        first = values[0]
        if first is not None and UNKNOWN not in str(first) and values.count(first) == len(values):
            texts = [first] if isinstance(first, str) else first
            words = () if texts is True else tuple(_words_of(texts))
            setting = setting._replace(value=first, unknown=None, words=words)
        settings.append(setting._replace(doubtful=any(name not in branch for branch in found)))
    return settings
