"""Telling which rank left the program's usual path, where the ranks' votes are tied.

A training loop repeats its calls, and most ranks make the same ones. So a short sequence of calls
that occurs only once in the whole job marks the rank that skipped or changed one.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from meshwright.measure.blame.snapshots import RankGroup, RankSnapshot

_RECENT_CALLS = 8
_LONGEST_SEQUENCE = 6
_OTHER_RANKS = 64
_Token = tuple[str, str, tuple[int, int]]


def deviants(
    candidates: Collection[int],
    snapshots: Mapping[int, RankSnapshot],
    groups: Mapping[str, RankGroup],
    *,
    longest: int = _LONGEST_SEQUENCE,
) -> list[int]:
    """Return the one candidate whose last calls have no precedent, or nobody."""
    compared = {*candidates, *list(snapshots)[:_OTHER_RANKS]} & snapshots.keys()
    tokens = {rank: _tokens(snapshots[rank], groups) for rank in compared}
    for length in range(1, longest + 1):
        counts = Counter(each for calls in tokens.values() for each in _sequences(calls, length))
        found = [
            rank
            for rank in candidates
            if any(
                counts[each] == 1
                for each in _sequences(tokens.get(rank, [])[-_RECENT_CALLS - length :], length)
            )
        ]
        if found:
            return found if len(found) == 1 else []
    return []


def _tokens(snapshot: RankSnapshot, groups: Mapping[str, RankGroup]) -> list[_Token]:
    operations = snapshot.operations or ()
    return [(op.signature, op.site, _shape(groups[op.group])) for op in operations]


def _shape(group: RankGroup) -> tuple[int, int]:
    """Return a group's size and stride, which are alike for all groups of one parallel axis."""
    ranks = group.ranks
    return len(ranks), ranks[1] - ranks[0] if len(ranks) > 1 else 0


def _sequences(tokens: list[_Token], length: int) -> Iterator[tuple[_Token, ...]]:
    return zip(*(tokens[start:] for start in range(length)), strict=False)
