"""Shell patterns, POSIX regular expressions and braces, in Python's terms."""

import re
import warnings
from collections.abc import Iterable
from itertools import islice, pairwise
from math import comb

from meshwright.readers.bash.words import Parts, Text
from meshwright.readers.values import Piece

MAX_BRACE_WORDS = 10_000
_MAX_BRACES = 32
_MAX_WORK = 5 * 10**7
_CLASSES = {
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "alnum": "a-zA-Z0-9",
    "upper": "A-Z",
    "lower": "a-z",
    "space": r"\s",
    "blank": r" \t",
    "xdigit": "0-9a-fA-F",
    "punct": r"!-/:-@\[-`{-~",
}
_GLOB_TOKEN = re.compile(r"\\(.)|(\[[!^]?\]?(?:\[:\w+:\]|[^\]])*\])|([?*+@!]\()|\*+|.", re.DOTALL)
_RANGE = re.compile(r"(-?\d{1,18}|[A-Za-z])\.\.(-?\d{1,18}|[A-Za-z])(?:\.\.-?(\d{1,18}))?")


def with_classes(text: str) -> str:
    """Return text in which each POSIX class, such as `[:digit:]`, is spelled out."""
    return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), text)


def glob_regex(stretches: Iterable[tuple[str, bool]]) -> str | None:
    """Return the regular expression for a pattern's stretches, each of which may be quoted."""
    pattern = "".join(
        re.sub(r"(\W)", r"\\\1", text) if quoted else text for text, quoted in stretches
    )
    regex, groups = [], []
    for token in _GLOB_TOKEN.finditer(pattern):
        text = token[0]
        if token[2]:
            regex.append(with_classes(re.sub(r"^\[!", "[^", text)))
        elif token[3]:
            if text[0] == "!":
                return None
            groups.append(text[0].strip("@"))
            regex.append("(?:")
        elif groups and text in "|)":
            regex.append("|" if text == "|" else ")" + groups.pop())
        else:
            regex.append(
                ".*" if text[0] == "*" else "." if text == "?" else re.escape(token[1] or text)
            )
    return "".join(regex)


def compiled(regex: str | None, size: int, *, searches: bool = True) -> re.Pattern[str] | None:
    """Compile a script's pattern, unless it is malformed or could be slow on text of this size."""
    if regex is None or len(regex) > 1000:
        return None
    bare = re.sub(r"\\.|\[[^\]]*\]|\(\?[:i]", "x", regex)
    # Backtracking tries every way to share the text among the repeats, and every start.
    repeats = len(re.findall(r"[*+{]", bare)) + (searches and not bare.startswith("^"))
    is_nested = re.search(r"[*+|?}].*\)[*+{]", bare) is not None
    work = 2 ** min(size, 64) if is_nested else comb(size + repeats, repeats)
    if work * 2 ** (bare.count("?") + bare.count("(") * ("|" in bare)) > _MAX_WORK:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(regex, re.DOTALL)
    except (re.error, OverflowError):
        return None


def brace_expansions(parts: Parts) -> list[Parts]:
    """Return the words that `a{b,c}` or `{1..4}` stands for, or some number past the limit."""
    atoms: list[object] = []
    for each in parts:
        if isinstance(each, Text) and not each.quoted:
            for piece in each.value:
                runs = re.finditer(r"[{},]|[^{},]+", piece.text)
                atoms += [piece.cut(*run.span()) for run in runs]
        else:
            atoms.append(each)
    if sum(isinstance(atom, Piece) and atom.text == "{" for atom in atoms) > _MAX_BRACES:
        return [()] * (MAX_BRACE_WORDS + 1) if _first_braces(atoms[:1000]) else [parts]
    done: list[Parts] = []
    pending = [atoms]
    while pending and len(done) + len(pending) <= MAX_BRACE_WORDS:
        word = pending.pop()
        if alternatives := _first_braces(word):
            pending += reversed(alternatives)
        else:
            done.append(tuple(Text((a,), False) if isinstance(a, Piece) else a for a in word))  # type: ignore[misc]
    return done + [()] * len(pending)


def _first_braces(atoms: list[object]) -> list[list[object]]:
    marks = [atom.text if isinstance(atom, Piece) else "" for atom in atoms]
    for start in (index for index, mark in enumerate(marks) if mark == "{"):
        depth, cuts = 0, [start]
        for index in range(start, len(marks)):
            depth += (marks[index] == "{") - (marks[index] == "}")
            if depth == 0 or (depth == 1 and marks[index] == ","):
                cuts.append(index)
            if depth == 0:
                break
        if depth:
            continue
        middles = [atoms[a + 1 : b] for a, b in pairwise(cuts)]
        if len(middles) == 1:
            is_plain = cuts[1] == start + 2
            middles = [[Piece(text)] for text in _sequence(marks[start + 1] if is_plain else "")]
        if middles:
            return [[*atoms[:start], *middle, *atoms[cuts[-1] + 1 :]] for middle in middles]
    return []


def _sequence(text: str) -> list[str]:
    found = _RANGE.fullmatch(text)
    if not found or found[1].isalpha() != found[2].isalpha():
        return []
    ends = found[1], found[2]
    first, last = (ord(end) if end.isalpha() else int(end) for end in ends)
    direction = 1 if last >= first else -1
    step = (int(found[3] or 1) or 1) * direction
    numbers = islice(range(first, last + direction, step), MAX_BRACE_WORDS + 1)
    width = max(map(len, ends)) if any(re.match(r"-?0\d", end) for end in ends) else 0
    return [chr(number) if ends[0].isalpha() else str(number).zfill(width) for number in numbers]
