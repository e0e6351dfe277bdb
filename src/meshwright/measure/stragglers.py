"""Finding the ranks that the others wait for, from when each arrived at the same collectives.

Synchronous steps take equally long on every rank, so step times cannot show a slow one.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

LEAST_SHARE = 0.3
"""Of the time that its peers must wait for a rank. That is a rank about 1.4 times as slow."""
_PARTS = 4
"""The wait must show in each of this many parts of the record, which a save or a pause does not."""
_FEWEST_CALLS = _PARTS + 1
_LEAST_WAIT_S, _LEAST_SPAN_S = 0.01, 0.5


@dataclass(frozen=True)
class RankArrivals:
    """When one rank made its latest collective calls."""

    rank: int
    host: str
    calls: Mapping[str, Sequence[tuple[int, float]]]
    """By process group: each call's number, and its time in seconds."""
    sizes: Mapping[str, int]
    """The number of ranks in each of those groups."""
    operations: tuple[str, ...] = ()
    """The kinds of call that it makes. Only ranks that make the same kinds are compared."""
    linked: tuple[int, ...] = ()
    """The ranks with which it sends and receives, such as the neighbouring pipeline stages."""


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    waiting_share: float
    """The share of their time that its peers spend waiting for it."""
    in_pipeline: bool = False
    """Its whole pipeline is late, and any of that pipeline's stages may be the cause."""
    role: str = ""


def find_stragglers(records: Iterable[RankArrivals], role: str = "") -> list[Straggler]:
    """Return the stragglers among the ranks of one world, the worst first."""
    ranks = {record.rank: record for record in records}
    pipeline = _pipelines(ranks.values())
    groups = defaultdict(list)
    for record in ranks.values():
        for name in record.calls:
            groups[name].append(record)
    shares: dict[int, float] = {}
    held_up: set[int] = set()
    for name, members in groups.items():
        # Stages of one pipeline arrive at different times by design, as do ranks with other tasks.
        is_alike = len({member.operations for member in members}) == 1
        if not is_alike or len({pipeline[member.rank] for member in members}) < len(members):
            continue
        late = _late_members(name, members)
        for rank, share in late.items():
            shares[rank] = max(share, shares.get(rank, 0))
        if late:
            held_up |= {member.rank for member in members} - late.keys()
    # A rank that is kept waiting in one group is late in its others through no fault of its own.
    found = [
        Straggler(rank, ranks[rank].host, round(share, 3), bool(ranks[rank].linked), role)
        for rank, share in shares.items()
        if rank not in held_up
    ]
    return sorted(found, key=lambda each: (-each.waiting_share, each.rank))


def _pipelines(records: Iterable[RankArrivals]) -> dict[int, int]:
    """Return a label for each rank, which all that are connected by sends and receives share."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    for record in records:
        neighbours[record.rank].update(record.linked)
        for other in record.linked:
            neighbours[other].add(record.rank)
    labels: dict[int, int] = {}
    for first in neighbours:
        pending = [first]
        while pending:
            if (rank := pending.pop()) not in labels:
                labels[rank] = first
                pending += neighbours[rank]
    return labels


def _late_members(group: str, members: Sequence[RankArrivals]) -> dict[int, float]:
    """Return the members for which the median one waits steadily, with the share of its time."""
    calls = [dict(member.calls[group]) for member in members]
    common = sorted(set(calls[0]).intersection(*calls[1:]))
    if len(members) < max(members[0].sizes[group], 2) or len(common) < _FEWEST_CALLS:
        return {}
    times = np.array([[each[number] for number in common] for each in calls])
    usual = np.sort(times, axis=0)[(len(members) - 1) // 2]
    if usual[-1] - usual[0] < _LEAST_SPAN_S:
        return {}
    waits = times[:, :-1] - usual[:-1]
    # Peers that made their next call before the late rank arrived were not waiting for it.
    waits[(waits < _LEAST_WAIT_S) | (times[:, :-1] > usual[1:] + _LEAST_WAIT_S)] = 0
    gaps = np.diff(usual)
    steady = np.ones(len(members), bool)
    for part in np.array_split(np.arange(len(gaps)), _PARTS):
        steady &= waits[:, part].sum(axis=1) > LEAST_SHARE * gaps[part].sum()
    shares = np.minimum(waits.sum(axis=1) / gaps.sum(), 1)
    return {members[index].rank: float(shares[index]) for index in np.flatnonzero(steady).tolist()}
