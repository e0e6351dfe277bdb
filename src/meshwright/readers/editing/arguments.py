"""The ways to change, add or remove one of a command's arguments."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import takewhile

from meshwright.readers.editing.changes import (
    REMOVED,
    Attempt,
    Splice,
    line_around,
    places_of,
    spellings,
)
from meshwright.readers.settings import Setting, last_of
from meshwright.readers.values import Source, Span, Word, joined, text_of, vanishes

_EXPANSION = r"\$\{[^}]*\}|\$\(\(.*?\)\)+|\$\([^()]*\)|`[^`]*`"
_BARE = rf"""{_EXPANSION}|[^\s"'();&|<>\\]"""
_WORDS = (rf"(?:{_BARE})+", rf"""(?:"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|\\.|{_BARE})+""")
_GAP = r"(?:\s|\\\n)+"
_MAX_NEIGHBOURS = 4


def given_words(setting: Setting) -> list[Word]:
    return [word for word in setting.words if not vanishes(word.value)]


def wanted_texts(name: str, value: object, old: Setting | None) -> tuple[str, ...] | None:
    """Return the words that a value is written as, or None if the setting is to be absent."""
    is_flag = name.startswith("-")
    if value is REMOVED:
        return None
    if isinstance(value, bool):
        if is_flag and not (old and (given_words(old) or "=" in _label(old))):
            return () if value else None
        return (str(value).lower() if old and old.text in ("true", "false") else str(value),)
    if isinstance(value, list | tuple):
        texts = tuple(map(str, value))
        return texts if is_flag else (f"[{','.join(texts)}]",)
    return ("null" if value is None else str(value),)


def _label(setting: Setting) -> str:
    return text_of(setting.label.value) if setting.label else ""


def replacements(words: Sequence[Word], texts: Sequence[str], entry: Source) -> Iterator[Attempt]:
    """Yield new text for each place that gives a value, those in the entry file first."""
    value = joined(word.value for word in words)
    forms = spellings(texts[0]) if len(texts) == 1 else [shlex.join(texts)]
    for span in sorted(places_of(value), key=lambda span: span.source is not entry):
        for form in forms:
            yield [Splice(span.source, span.start, span.end, form)]


def attempts(
    settings: Sequence[Setting],
    last: Word,
    name: str,
    texts: tuple[str, ...] | None,
    entry: Source,
) -> Iterator[Attempt]:
    """Yield the edits that may give a setting these words, the most natural first."""
    old = last_of(settings, [name.lstrip("+")])
    if texts is None:
        yield from _removals(old) if old else ()
        return
    if old and old.words and texts:
        yield from replacements(old.words, texts, entry)
    is_flag = name.startswith("-")
    if old and not is_flag and _label(old).startswith("+"):
        name = f"++{old.name}"  # Hydra lets only this form repeat a key that was added.
    uses_equals = not is_flag or (len(texts) == 1 and all("=" in _label(s) for s in settings[-3:]))
    forms = spellings(texts[0]) if len(texts) == 1 else [shlex.join(texts)]
    for form in forms:
        text = f"{name}{'=' if (uses_equals and settings) or not is_flag else ' '}{form}".strip()
        yield from _additions([] if old else settings, last, name, text, entry)


def _start_of(setting: Setting) -> Span | None:
    return (
        next((piece.at for piece in setting.label.value if piece.text), None)
        if setting.label
        else None
    )


def _additions(
    settings: Sequence[Setting], last: Word, name: str, text: str, entry: Source
) -> Iterator[Attempt]:
    """Yield insertions: before the setting with the most similar name, or else at the end."""

    def likeness(setting: Setting) -> int:
        pairs = zip(setting.key, name.lstrip("+-"), strict=False)
        words = set(re.split("[-_.]", setting.key)) & set(re.split("[-_.]", name))
        return len([*takewhile(lambda pair: pair[0] == pair[1], pairs)]) + sum(map(len, words))

    places = [(likeness(s), at) for s in reversed(settings) if (at := _start_of(s))]
    places.sort(key=lambda place: (place[1].source is not entry, -place[0]))
    related = [at for score, at in places[:2] if score > 4 and at.source is entry]
    for at in related:
        yield from _before(at, text)
    for end in dict.fromkeys([last.written, *reversed([*places_of(last.value[-1:])])]):
        if end:
            yield from _after(end, text)
    for _, at in places[:_MAX_NEIGHBOURS]:
        yield from _before(at, text)


def _separators(source: Source, start: int, end: int) -> list[str]:
    """Return what may stand between two arguments there, in the style of the lines around."""
    first, _ = line_around(source.text, start, end)
    indent = re.match(r"[ \t]*", source.text[first:start])
    newline = "\n" + (indent[0] if indent else "")
    if source.text.endswith("\\\n", 0, first):
        return [f" \\{newline}", " "]
    return [" "] if source.text[first:start].strip(" \t\"'") else [newline, " "]


def _before(at: Span, text: str) -> Iterator[Attempt]:
    is_quoted = at.source.text[at.start - 1 : at.start] in ("'", '"')
    for start in (at.start, at.start - 1) if is_quoted else (at.start,):
        for separator in _separators(at.source, start, start):
            yield [Splice(at.source, start, start, text + separator)]


def _after(at: Span, text: str) -> Iterator[Attempt]:
    for separator in _separators(at.source, at.start, at.end):
        yield [Splice(at.source, at.end, at.end, separator + text)]


def _removals(setting: Setting) -> Iterator[Attempt]:
    at = _start_of(setting)
    if at is None:
        return
    text = at.source.text
    count = 0 if "=" in _label(setting) else len(given_words(setting))
    is_quoted = text[at.start - 1 : at.start] in ("'", '"')
    for start in (at.start - 1, at.start) if is_quoted else (at.start,):
        for word in _WORDS:
            for values in dict.fromkeys([count, min(count, 1), 0]):
                if found := re.compile(word + (_GAP + word) * values).match(text, start):
                    for first, end in _with_blanks(text, start, found.end()):
                        yield [Splice(at.source, first, end, "")]
    for use in setting.label.value[0].uses if setting.label else ():
        for first, end in _with_blanks(text := use.source.text, use.start, use.end):
            yield [Splice(use.source, first, end, "")]


def _with_blanks(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield a stretch with the line that it would leave empty, and then with less."""
    first, last = line_around(text, start, end)
    before, after = text[first:start], text[end:last]
    if not before.strip():
        if text.endswith("\\\n", 0, first) and not after.rstrip().endswith("\\"):
            yield len(text[: first - 2].rstrip(" \t")), end
        elif after.strip() in ("", "\\"):
            yield first, min(last + 1, len(text))
    elif before != before.rstrip():
        yield first + len(before.rstrip()), end
    yield start, end + len(after) - len(after.lstrip())
    yield start, end
