"""Lining up the ranks' calls across all groups: which are unfinished, and who has not made them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from meshwright.measure.blame.snapshots import Operation, RankGroup, RankSnapshot

# One rank can finish these before another has begun.
_ROOTED = re.compile(r"_?(?:broadcast|reduce|gather|scatter)(?:_oop)?$")


@dataclass(eq=False)
class OpenCall:
    """A collective, or a send with its receive, that some rank has not finished."""

    label: str
    members: Sequence[int]
    made: dict[int, Operation] = field(default_factory=dict)
    """The version of the call that each rank has made."""
    waiting: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    is_collective: bool = True

    @property
    def versions(self) -> dict[str, list[int]]:
        """The ranks that made each version of a collective. More than one is a mismatch."""
        found = defaultdict(list)
        for rank, operation in self.made.items():
            found[operation.signature if self.is_collective else ""].append(rank)
        return found


class CallTable:
    """The unfinished calls of a job. `pending` lists each rank's in the order that it made them."""

    def __init__(self, snapshots: Mapping[int, RankSnapshot]) -> None:
        self._snapshots = snapshots
        self.groups = _groups(snapshots)
        self._latest: dict[str, dict[int, int]] = defaultdict(dict)
        self._collectives: dict[tuple[str, int], OpenCall] = {}
        self._transfers: dict[tuple[str, int, int, int], OpenCall] = {}
        self._open = {rank: _open_operations(each) for rank, each in snapshots.items()}
        self._line_up_collectives()
        self._drop_what_peers_finished()
        self.pending: dict[int, list[OpenCall]] = {}
        for rank, operations in self._open.items():
            calls = [self._call_of(rank, operation) for operation in operations]
            self.pending[rank] = list(dict.fromkeys(call for call in calls if call))
            for call in self.pending[rank]:
                call.waiting.append(rank)
        self.calls = list(dict.fromkeys(c for calls in self.pending.values() for c in calls))

    def _line_up_collectives(self) -> None:
        for operations in self._open.values():
            for op in operations:
                if op.peer is None and (op.group, op.number) not in self._collectives:
                    label = f"{op.name} #{op.number} of {self._group_name(op.group)}"
                    members = self.groups[op.group].ranks
                    self._collectives[op.group, op.number] = OpenCall(label, members)
        for rank, snapshot in self._snapshots.items():
            for op in snapshot.operations or ():
                if op.peer is None:
                    self._latest[op.group][rank] = op.number
                    if call := self._collectives.get((op.group, op.number)):
                        call.made[rank] = op
        for (group, number), call in self._collectives.items():
            latest = self._latest[group]
            call.absent = [rank for rank in call.members if latest.get(rank, -1) < number]

    def _drop_what_peers_finished(self) -> None:
        """Correct the dumps of ranks that had stopped noticing the end of their calls."""
        over = {key for key, call in self._collectives.items() if self._is_over(call)}
        for operations in self._open.values():
            stale = [
                index
                for index, op in enumerate(operations)
                if op.peer is None and (op.group, op.number) in over
            ]
            if stale:
                del operations[: stale[-1] + 1]

    def _is_over(self, call: OpenCall) -> bool:
        if len(call.versions) > 1:
            return False
        if call.absent and _ROOTED.match(next(iter(call.made.values())).name):
            return False
        # A dump may hold only unfinished calls, so a later call alone shows this one's end.
        if len(call.made) + len(call.absent) < len(call.members):
            return True
        if any(op.finished and op not in self._open[rank][-1:] for rank, op in call.made.items()):
            return True
        in_doubt = all(
            op.finished and not self._snapshots[rank].lost_a_peer for rank, op in call.made.items()
        )
        return in_doubt and not call.absent

    def _call_of(self, rank: int, op: Operation) -> OpenCall | None:
        if op.peer is None:
            return self._collectives[op.group, op.number]
        members = self.groups[op.group].ranks
        if not 0 <= op.peer < len(members):
            others = [each for each in members if each != rank]
            label = f"recv from any rank of {self._group_name(op.group)}"
            return OpenCall(label, members, {rank: op}, absent=others, is_collective=False)
        peer = members[op.peer]
        sender, receiver = (rank, peer) if op.name == "send" else (peer, rank)
        key = op.group, sender, receiver, op.number
        if key not in self._transfers:
            label = f"send from rank {sender} to rank {receiver} in {self._group_name(op.group)}"
            absent = [] if self._has_answered(peer, rank, op) else [peer]
            self._transfers[key] = OpenCall(
                label, (sender, receiver), absent=absent, is_collective=False
            )
        call = self._transfers[key]
        call.made.setdefault(rank, op)
        # gloo learns of the end of a transfer only when the program waits for it.
        return call if call.absent or not op.number or self._is_open_on(peer, rank, op) else None

    def _counterparts(self, among: Sequence[Operation], rank: int, op: Operation) -> list[int]:
        """Return the numbers of a peer's calls that go with a send or a receive of `rank`."""
        members = self.groups[op.group].ranks
        return [
            other.number
            for other in among
            if other.peer is not None
            and other.group == op.group
            and other.name != op.name
            and 0 <= other.peer < len(members)
            and members[other.peer] == rank
        ]

    def _is_open_on(self, peer: int, rank: int, op: Operation) -> bool:
        return op.number in self._counterparts(self._open.get(peer, ()), rank, op)

    def _has_answered(self, peer: int, rank: int, op: Operation) -> bool:
        if not op.number or peer not in self._snapshots:
            return self._is_open_on(peer, rank, op)
        numbers = self._counterparts(self._snapshots[peer].operations or (), rank, op)
        return max(numbers, default=0) >= op.number

    def _group_name(self, name: str) -> str:
        description = self.groups[name].description
        if description == "default_pg":
            return "the default group"
        return f"group {name}" + ("" if description in ("", "undefined") else f" ({description})")


def _open_operations(snapshot: RankSnapshot) -> list[Operation]:
    """Return a rank's unfinished calls, and a last one that may have failed."""
    operations = snapshot.operations or []
    found = [op for op in operations if not op.finished]
    may_have_failed = snapshot.lost_a_peer or (
        snapshot.state in ("exited", "unknown") and snapshot.exit_status != 0 and not snapshot.error
    )
    if snapshot.retires_failures and may_have_failed and operations and operations[-1].finished:
        found.append(operations[-1])
    return found


def _groups(snapshots: Mapping[int, RankSnapshot]) -> dict[str, RankGroup]:
    """Return each group's ranks. gloo's dumps do not list them, so they are those who used it."""
    groups: dict[str, RankGroup] = {}
    users: dict[str, list[int]] = defaultdict(list)
    for rank, snapshot in sorted(snapshots.items()):
        for name, group in snapshot.groups.items():
            users[name].append(rank)
            if group.ranks or name not in groups:
                groups[name] = group
    for name, group in groups.items():
        if not group.ranks:
            everyone = group.description == "default_pg"
            ranks = range(max(snapshots) + 1) if everyone else users[name]
            groups[name] = group._replace(ranks=ranks)
    return groups
