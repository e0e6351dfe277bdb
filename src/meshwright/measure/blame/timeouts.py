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
_STATUS = re.compile(
    r"last enqueued (?:NCCL )?work: (-?\d{1,12}), last completed (?:NCCL )?work: (-?\d{1,12})",
    re.IGNORECASE,
)
_ASKED = re.compile(r"(?:dump|timeout) signal(?!.{0,40}from this local rank)")
_ASKED_BY = re.compile(r"collective timeout from +rank (\d{1,7})")
# A group's first rank publishes the id of its communicator, at the group's first collective.
_NO_COMMUNICATOR = re.compile(
    r"\[(\d{1,7})\] is setting up NCCL communicator and \w+ ncclUniqueId from \[0\].* by key '\d+',"
)
_DEFAULT_GROUP_KEY = re.compile(r"default_pg/0/+(?:cuda/+)?0\b(?!/)")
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
    timeouts, idle, waiting = _parse(lines)
    if not timeouts:
        return _missing_communicator(lines)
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
    if not waiting.isdisjoint(found.ranks) and found.cause == "absent":
        summary = f"{ranks_text(timeouts)} timed out, and {ranks_text(waiting)} waited too"
        found = Blame("undecided", summary, suspects=found.ranks)
    if _mixes_groups(lines):
        summary = "ranks of several groups timed out, and the log numbers them within their groups"
        return Blame("undecided", summary)
    if found.cause == "absent":
        waits = tuple(RankWait(wait.ranks, wait.operation, found.ranks) for wait in waits)
    return Blame(found.cause, found.summary, found.ranks, found.suspects, waits)


def _missing_communicator(lines: Sequence[str]) -> Blame | None:
    """Find the rank that others waited for at the first collective of a group."""
    found = None
    for line in lines:
        if (match := _NO_COMMUNICATOR.search(line)) and "timeout" in line.lower():
            named = _GLOBAL_RANK.search(line)
            # If a rank's place in its group is its own number, the group begins with rank 0.
            if (named and named[1] == match[1]) or (not named and _DEFAULT_GROUP_KEY.search(line)):
                return Blame("absent", "rank 0 never reached its group's first collective", (0,))
            found = Blame("undecided", "a group's first rank never reached its first collective")
    return found


def _mixes_groups(lines: Sequence[str]) -> bool:
    """Whether one rank's number stands for several, in a log that has no global ranks."""
    durations = defaultdict(set)
    for line in lines:
        if call := _TIMEOUT.search(line):
            if _GLOBAL_RANK.search(line):
                return False
            if (rank := _GROUP_RANK.search(line)) and (ran := re.search(r"ran for (\d+)", line)):
                durations[rank[1], call[1]].add(ran[1])
    return sum(len(each) > 1 for each in durations.values()) > len(durations) / 2


def _parse(lines: Sequence[str]) -> tuple[dict[int, _Timeout], dict[int, int], set[int]]:
    """Return each rank's first timeout, the last call of each idle rank, and other waiting ones."""
    timeouts: dict[int, _Timeout] = {}
    unfinished: dict[int, _Timeout] = {}
    idle, waiting = {}, set[int]()
    # Older releases of PyTorch print only the rank within the group.
    reports = [line for line in lines if _TIMEOUT.search(line) or _STATUS.search(line)]
    prefixed = any(map(_GLOBAL_RANK.search, reports))
    for line in reports:
        in_group = _GROUP_RANK.search(line)
        named = _GLOBAL_RANK.search(line) if prefixed else in_group
        if named is None or (rank := int(named[1])) >= MAX_RANKS:
            continue
        first_rank = rank - int(in_group[1]) if in_group else 0
        waiting.update(map(int, _ASKED_BY.findall(line)))
        if match := _TIMEOUT.search(line):
            timeouts.setdefault(rank, _Timeout(int(match[1]), match[2], match[3], first_rank))
        elif (match := _STATUS.search(line)) and match[1] != match[2]:
            unfinished.setdefault(rank, _Timeout(max(int(match[2]), 0) + 1, "call", "", first_rank))
        elif match and _ASKED.search(line):
            idle[rank] = max(int(match[1]), 0)
        else:
            waiting.add(rank)
    # A rank that is asked for its dump before its own time is up logs only its unfinished call.
    known = {(each.number, each.first_rank): each for each in timeouts.values()}
    for rank, call in unfinished.items():
        if not known or (call.number, call.first_rank) in known:
            timeouts.setdefault(rank, known.get((call.number, call.first_rank), call))
    waiting = (waiting | unfinished.keys()) - timeouts.keys()
    return timeouts, {rank: n for rank, n in idle.items() if rank not in timeouts}, waiting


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
    if size is None and len({rank // _NODE_RANKS for rank in (*timeouts, *idle)}) == 1:
        start = max(start, min(timeouts) // _NODE_RANKS * _NODE_RANKS)  # This is one node's log.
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
