"""Finding the name that a user meant, without offering one that only looks like it."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

_LONGEST = 200
_LOOKALIKES = str.maketrans("ol", "01")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([bm])\b")


def closest(name: str, valid: Iterable[str]) -> str | None:
    """Return the choice that `name` mistypes, shortens or extends, if there is one."""
    typed = name.lower()[:_LONGEST]
    close = [choice for choice in valid if _is_close(typed, choice.lower()[:_LONGEST])]
    return max(close, key=lambda c: SequenceMatcher(None, typed, c.lower()).ratio(), default=None)


def same_family(name: str, valid: Iterable[str]) -> list[str]:
    """Return the choices that start with the same word, as `gemma-2-9b` does for `gemma-9`."""
    word = re.match(r"[^\W\d_]{3,}", name.lower())
    return [choice for choice in valid if word and choice.lower().startswith(word[0])]


def _is_close(typed: str, choice: str) -> bool:
    words = [re.findall(r"[^\W_]+", text) for text in (typed, choice)]
    short, long = sorted(("".join(each) for each in words), key=len)
    if not short:
        return False
    if short.translate(_LOOKALIKES) == long.translate(_LOOKALIKES):
        return True
    if _is_doubled_or_swapped(short, long):
        return True
    fewer, more = sorted(words, key=len)
    if len("".join(fewer)) >= 3 and len(fewer) < len(more) and _is_subsequence(fewer, more):
        return True
    # Another number is another product or version: an H30 is no misspelt H20.
    if not _have_same_numbers(typed, choice):
        return False
    if len(short) >= 3 and long.startswith(short):
        return True
    if len(long) < 3 or (len(long) < 5 and short[0] != long[0]):
        return False
    slips = 1 if len(long) < 7 else 2
    return len(long) - len(short) <= slips and _edits(short, long) <= slips


def _is_subsequence(some: list[str], words: list[str]) -> bool:
    remaining = iter(words)
    return all(word in remaining for word in some)


def _is_doubled_or_swapped(short: str, long: str) -> bool:
    """Whether the two differ by one repeated character, or by two neighbours changing places."""
    if len(long) == len(short):
        return sorted(short) == sorted(long) and _edits(short, long) == 1
    repeats = (i for i in range(1, len(long)) if long[i] == long[i - 1])
    return any(long[:i] + long[i + 1 :] == short for i in repeats)


def _have_same_numbers(first: str, second: str) -> bool:
    """Whether the digits agree. A model's size may be rounded another way, as 71b is to 70b."""
    one, other = _SIZE.search(first), _SIZE.search(second)
    if one and other and one[2] == other[2]:
        if abs(float(one[1]) - float(other[1])) > 0.15 * float(other[1]):
            return False
        first, second = _SIZE.sub("", first, count=1), _SIZE.sub("", second, count=1)
    return re.findall(r"\d", first) == re.findall(r"\d", second)


def _edits(first: str, second: str) -> int:
    """Return the fewest insertions, deletions, replacements and swaps between two texts."""
    rows = [list(range(len(second) + 1))]
    for i, a in enumerate(first):
        row = [i + 1]
        for j, b in enumerate(second):
            cost = min(rows[i][j + 1] + 1, row[j] + 1, rows[i][j] + (a != b))
            if i and j and (a, first[i - 1]) == (second[j - 1], b):
                cost = min(cost, rows[i - 1][j - 1] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the start that two texts or lists have in common."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
