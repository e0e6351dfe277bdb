"""Blame from logs alone: a rank that logs a collective's timeout had arrived, and was waiting."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from meshwright.base.blame import Blame, RankWait, ranks_text
from meshwright.measure.blame.snapshots import MAX_RANKS
from meshwright.measure.blame.verdict import mismatch_blame

_TIMEOUT = re.compile(
    r"Work[NH]CCL\(SeqNum=(\d{1,12}), OpType=_?(\w+)(?:, NumelIn=(\d{1,15}), NumelOut=\d+)?"
)
_GLOBAL_RANK = re.compile(r"\[rank(\d{1,7})\]")
_GROUP_RANK = re.compile(r"[\[ ]Rank (\d{1,7})\]")
# A rank that has not timed out says this when another one asks all for their dumps.
_IDLE = re.compile(
    r"(?:dump signal|timeout signal).*last enqueued NCCL work: (-?\d{1,12}), "
    r"last completed NCCL work: \1\b",
    re.IGNORECASE,
)
_BARRIER = re.compile(r"Ranks? (\d{1,7}(?:, \d{1,7})*) failed to pass monitoredBarrier")
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "ALLGATHER_BASE", "REDUCE_SCATTER_BASE")
_NODE_RANKS = 8


class _Timeout(NamedTuple):
    number: int
    name: str
    elements: str
    first_rank: int
    """The rank less its place in the group. It tells consecutive groups apart."""

    @property
    def signature(self) -> str:
        sized = self.elements and self.name in _SAME_SIZE
        return self.name + (f" of {self.elements} elements" if sized else "")


def blame_from_lines(lines: Sequence[str], world_size: int | None = None) -> Blame | None:
    """Return what a job's timeout messages say of the cause, or None if there are none."""
    for line in lines:
        if barrier := _BARRIER.search(line):
            ranks = tuple(map(int, barrier[1].split(", ")))
            return Blame("absent", f"{ranks_text(ranks)} never reached a monitored barrier", ranks)
    timeouts, idle = _parse(lines)
    if not timeouts:
        return None
    by_call = defaultdict(list)
    for rank, timeout in sorted(timeouts.items()):
        by_call[f"{timeout.name} #{timeout.number}"].append(rank)
    waits = tuple(RankWait(tuple(ranks), call) for call, ranks in list(by_call.items())[:32])
    if any("across cluster]" in line and _TIMEOUT.search(line) for line in lines):
        summary = (
            "Ray left out the lines of other ranks that timed out; RAY_DEDUP_LOGS=0 keeps them"
        )
        return Blame("undecided", summary, waits=waits)
    found = _decide(timeouts, idle, world_size)
    if found.cause == "absent":
        waits = tuple(RankWait(wait.ranks, wait.operation, found.ranks) for wait in waits)
    return Blame(found.cause, found.summary, found.ranks, found.suspects, waits)


def _parse(lines: Sequence[str]) -> tuple[dict[int, _Timeout], dict[int, int]]:
    """Return each rank's first timeout, and the last call of each rank that reported none open."""
    timeouts: dict[int, _Timeout] = {}
    idle = {}
    # Older releases of PyTorch print only the rank within the group.
    prefixed = any(_GLOBAL_RANK.search(line) and _TIMEOUT.search(line) for line in lines)
    for line in lines:
        in_group = _GROUP_RANK.search(line)
        named = _GLOBAL_RANK.search(line) if prefixed else in_group
        if named is None or (rank := int(named[1])) >= MAX_RANKS:
            continue
        if match := _TIMEOUT.search(line):
            first_rank = rank - int(in_group[1]) if in_group else 0
            timeouts.setdefault(rank, _Timeout(int(match[1]), match[2], match[3], first_rank))
        elif match := _IDLE.search(line):
            idle[rank] = int(match[1])
    return timeouts, {rank: last for rank, last in idle.items() if rank not in timeouts}


def _decide(timeouts: dict[int, _Timeout], idle: dict[int, int], size: int | None) -> Blame:
    first = next(iter(timeouts.values()))
    label = f"{first.name} #{first.number}"
    one_call = len({(each.number, each.first_rank) for each in timeouts.values()}) == 1
    one_call &= not any(each.name in ("SEND", "RECV", "COALESCED") for each in timeouts.values())
    versions = defaultdict(list)
    for rank, timeout in timeouts.items():
        versions[timeout.signature].append(rank)
    if one_call and len(versions) > 1:
        return mismatch_blame(label, versions)
    start = first.first_rank if one_call else 0
    end = max(*timeouts, *idle, 0 if start else min(size or 0, MAX_RANKS) - 1) + 1
    silent = tuple(rank for rank in range(max(start, 0), end) if rank not in timeouts)
    behind = tuple(rank for rank in silent if idle.get(rank) == first.number - 1)
    if one_call and behind:
        summary = f"{ranks_text(behind)} had finished call #{first.number - 1}, and never reached"
        return Blame("absent", f"{summary} {label}", behind)
    # The launcher may end a waiting rank before it has logged its timeout.
    whole_node = len(silent) == _NODE_RANKS and len({r // _NODE_RANKS for r in silent}) == 1
    outnumbered = len(timeouts) > len(silent) or end == size == 2
    if (len(silent) == 1 or whole_node) and outnumbered and (one_call or end == size):
        waited = f"{ranks_text(timeouts)} timed out" + (f" in {label}" if one_call else "")
        return Blame("absent", f"{waited}, and {ranks_text(silent)} did not", silent)
    if silent:
        summary = f"{ranks_text(timeouts)} timed out, and the log does not show for whom"
        return Blame("undecided", summary, suspects=silent)
    if not one_call:
        return Blame("undecided", f"{ranks_text(timeouts)} timed out in different calls")
    if end == size and not start:
        summary = f"every rank timed out in {label}: a link is dead, or a device has hung"
        return Blame("link", summary)
    summary = (
        f"{ranks_text(timeouts)} timed out in {label}. If the group has more ranks, those never "
        "arrived; if not, a link is dead. `--gpus` gives the job's size"
    )
    return Blame("undecided", summary)
