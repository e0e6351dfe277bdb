"""Naming the guilty ranks of a hang by following who waits for whom."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from meshwright.base.blame import OVERSIZED_MESSAGE, Blame, RankWait, StackGroup, ranks_text
from meshwright.measure.blame.calls import CallTable, OpenCall
from meshwright.measure.blame.dumps import no_garbage_collection
from meshwright.measure.blame.habits import deviants
from meshwright.measure.blame.snapshots import RankSnapshot

_WAITS_KEPT = _STACKS_KEPT = 32
_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3[^/]*/(?!(?:site|dist)-packages/)")
_STATES = {
    "stopped": "suspended by a signal or a debugger",
    "unresponsive": "not answering, as when a call holds the GIL",
    "exited": "exited",
}


def find_blame(snapshots: Iterable[RankSnapshot]) -> Blame:
    """Return why the ranks of one job hang. Nobody is named unless the evidence decides."""
    with no_garbage_collection():
        return _Inquiry({each.rank: each for each in snapshots}).blame()


class _Inquiry:
    """Tries each explanation of a hang in turn, from the most certain to the least."""

    def __init__(self, snapshots: dict[int, RankSnapshot]) -> None:
        self._snapshots = snapshots
        self._table = CallTable(snapshots)
        self._calls = self._table.calls

    def blame(self) -> Blame:
        found = (
            self._mismatch()
            or self._absent_with_evidence()
            or self._absent_without_dump()
            or self._all_arrived()
            or self._deadlock()
            or self._by_stacks()
        )
        times = [call.made[rank].time for call in self._calls for rank in call.waiting]
        return replace(
            found,
            ranks=tuple(sorted(found.ranks)),
            suspects=tuple(sorted(found.suspects)),
            waits=self._waits(found.ranks),
            stacks=self._stacks(found.ranks),
            since=min(filter(None, times), default=None),
        )

    def _snapshot(self, rank: int) -> RankSnapshot:
        return self._snapshots.get(rank) or RankSnapshot(rank)

    def _is_waiting(self, rank: int) -> bool:
        return bool(self._table.pending.get(rank)) or self._snapshot(rank).is_communicating

    def _left_nothing(self, rank: int) -> bool:
        snapshot = self._snapshot(rank)
        return snapshot.operations is None and snapshot.state in ("unknown", "exited")

    def _deviants(self, candidates: Collection[int], **options: int) -> list[int]:
        return deviants(candidates, self._snapshots, self._table.groups, **options)

    def _mismatch(self) -> Blame | None:
        mismatched = [call for call in self._calls if len(call.versions) > 1]
        if not mismatched:
            return self._mismatch_that_aborted()
        call = min(mismatched, key=lambda call: min(op.time for op in call.made.values()))
        return mismatch_blame(call.label, call.versions, self._deviants(call.made))

    def _mismatch_that_aborted(self) -> Blame | None:
        """gloo aborts a rank that is sent more than it expects, and that rank leaves no dump."""
        aborted = [r for r, each in self._snapshots.items() if OVERSIZED_MESSAGE in each.error]
        for call in self._calls:
            if not (victims := [rank for rank in aborted if rank in call.absent]):
                continue
            if odd := self._deviants(call.made, longest=1):
                summary = (
                    f"{ranks_text(odd)} called {call.made[odd[0]].signature} in {call.label}, "
                    f"which is more than {ranks_text(victims)} expected"
                )
                return Blame("mismatch", summary, tuple(odd))
        unheard = [r for r, each in self._snapshots.items() if each.operations is None]
        if len(aborted) == 1 and unheard == aborted:
            summary = f"{ranks_text(aborted)} passed a smaller tensor than the rest of its group"
            return Blame("mismatch", summary, tuple(aborted))
        if aborted:
            summary = f"{ranks_text(aborted)} got a larger tensor than expected"
            return Blame("mismatch", summary, suspects=tuple({*aborted, *unheard}))
        return None

    def _idle_absentees(self) -> set[int]:
        """Return the ranks that others wait for, and that themselves wait for nobody."""
        awaited = {rank for call in self._calls for rank in call.absent}
        return {rank for rank in awaited if not self._is_waiting(rank)}

    def _absent_with_evidence(self) -> Blame | None:
        idle = self._idle_absentees()
        guilty = {rank for rank in idle if not self._left_nothing(rank)}
        return self._absent(guilty, idle - guilty) if guilty else None

    def _absent_without_dump(self) -> Blame | None:
        """A missing dump may also be a waiting rank's, so it convicts only if nothing else does."""
        if not (idle := self._idle_absentees()):
            return None
        firsts = dict.fromkeys(calls[0] for calls in self._table.pending.values() if calls)
        guilty = {r for call in firsts if idle.issuperset(call.absent) for r in call.absent}
        dumped = sum(each.operations is not None for each in self._snapshots.values())
        if guilty and (len(idle) == 1 or 3 * len(idle) <= dumped):
            return self._absent(guilty, idle - guilty)
        summary = f"the waits end at {ranks_text(idle)}, of which there is no dump"
        return Blame("undecided", summary, suspects=tuple(idle))

    def _absent(self, guilty: set[int], suspects: Collection[int] = ()) -> Blame:
        missed = [call for call in self._calls if not guilty.isdisjoint(call.absent)]
        call = min(missed, key=lambda call: self._queue_place(call, guilty))
        together = guilty.issubset(call.absent)
        what = call.label if together else f"calls such as {call.label}"
        summary = f"{ranks_text(guilty)} never reached {what}{self._whereabouts(min(guilty))}"
        return Blame("absent", summary, tuple(guilty), tuple(suspects))

    def _queue_place(self, call: OpenCall, guilty: set[int]) -> tuple[int, bool, bool]:
        """Order calls so that the first is one that is held up by the guilty ranks alone."""
        ahead = min(self._table.pending[rank].index(call) for rank in call.waiting)
        return ahead, not guilty.issuperset(call.absent), not call.is_collective

    def _whereabouts(self, rank: int) -> str:
        snapshot = self._snapshot(rank)
        if snapshot.error:
            return f"; rank {rank} failed with {snapshot.error}"
        if snapshot.state == "exited":
            return f"; rank {rank} had exited"
        # A lock or a queue of the standard library does not say what the rank is waiting for.
        own = [frame for frame in snapshot.stack if not _STANDARD_LIBRARY.search(frame)]
        facts = [f"in {frame}" for frame in (own or snapshot.stack)[:1]]
        facts += [_STATES[snapshot.state]] if snapshot.state in _STATES else []
        if facts:
            return f"; rank {rank} is {', '.join(facts)}"
        return f"; rank {rank} left no dump" if snapshot.operations is None else ""

    def _all_arrived(self) -> Blame | None:
        """Find a call that all its ranks have made alike, and that none has another one before."""
        for call in self._calls:
            pending = (self._table.pending.get(rank) for rank in call.members)
            if call.absent or not all(calls and calls[0] is call for calls in pending):
                continue
            late = [rank for rank, op in call.made.items() if not op.started]
            if 0 < len(late) < len(call.members):
                summary = (
                    f"{ranks_text(late)} queued {call.label}, but the device never started it: "
                    "an earlier kernel has not ended"
                )
                return Blame("absent", summary, tuple(late))
            summary = (
                f"all of {ranks_text(call.members)} made the same call, {call.label}, and it did "
                "not finish: a link between them is dead, or a device has hung"
            )
            return Blame("link", summary, suspects=tuple(call.members))
        return None

    def _deadlock(self) -> Blame | None:
        calls = self._calls_in_cycles()
        if not calls:
            return None
        circle = {rank for call in calls for rank in call.absent}
        # A rank with a call in the background need not be waiting for it.
        asleep = {r for r in circle if self._snapshot(r).asleep}
        if asleep := {rank for rank in asleep if not self._snapshot(rank).is_communicating}:
            return self._absent(asleep)
        guilty = self._deviants(circle)
        if not guilty:
            fewest, *others = sorted({frozenset(call.absent) for call in calls}, key=len)
            guilty = list(fewest) if others and len(fewest) < len(others[0]) else []
        if not guilty:
            summary = (
                f"{ranks_text(circle)} wait for each other in different calls, and nothing shows "
                "which of them left the program's path"
            )
            return Blame("deadlock", summary, suspects=tuple(circle))
        skipped = next(call for call in calls if guilty[0] in call.absent)
        instead = self._table.pending[guilty[0]][0]
        site = instead.made[guilty[0]].site
        summary = f"{ranks_text(guilty)} skipped {skipped.label} and went on to {instead.label}"
        return Blame("deadlock", summary + (f", at {site}" if site else ""), tuple(guilty))

    def _calls_in_cycles(self) -> list[OpenCall]:
        """Drop the calls whose ranks nobody waits for, until only circles of waits are left."""
        blocked = {
            rank: first
            for rank, calls in self._table.pending.items()
            if (first := next((call for call in calls if call.absent), None))
        }
        waiters = Counter(blocked.values())
        awaited = Counter(rank for call in waiters for rank in call.absent)
        free = [rank for rank in blocked if not awaited[rank]]
        for rank in free:
            call = blocked[rank]
            waiters[call] -= 1
            if not waiters[call]:
                awaited.subtract(call.absent)
                free += [each for each in call.absent if not awaited[each] and each in blocked]
        left = [call for call, count in waiters.items() if count]
        return [call for call in left if all(rank in blocked for rank in call.absent)]

    def _by_stacks(self) -> Blame:
        """Decide without a record of calls, as when a rank never joins the rendezvous."""
        ranks = self._snapshots
        waiting = [rank for rank in ranks if self._is_waiting(rank)]
        if stopped := [rank for rank in ranks if ranks[rank].state == "stopped"]:
            return Blame("absent", f"{ranks_text(stopped)}: {_STATES['stopped']}", tuple(stopped))
        others = [rank for rank in ranks if not self._is_waiting(rank)]
        if waiting and 0 < len(others) <= len(waiting) and all(ranks[r].stack for r in others):
            summary = f"every rank but {ranks_text(others)} waits in a distributed call"
            return Blame("absent", summary + self._whereabouts(min(others)), tuple(others))
        if waiting:
            summary = f"nothing shows for whom {ranks_text(waiting)} waited"
            return Blame("undecided", summary, suspects=tuple(others))
        return Blame("undecided", "no rank is seen to wait for another")

    def _waits(self, guilty: Sequence[int]) -> tuple[RankWait, ...]:
        """Return each rank's first unfinished call, starting with those nearest to the cause."""
        firsts: dict[OpenCall, list[int]] = defaultdict(list)
        for rank, calls in sorted(self._table.pending.items()):
            if calls:
                firsts[next((call for call in calls if call.absent), calls[0])].append(rank)
        # A rank that has queued a call behind another one has not reached it either.
        awaited = {
            call: call.absent or sorted(set(call.members).difference(ranks))
            for call, ranks in firsts.items()
        }
        left, chain, reached = list(firsts), list[OpenCall](), set(guilty)
        while left and len(chain) < _WAITS_KEPT:
            nearest = [call for call in left if not reached.isdisjoint(awaited[call])] or left
            chain += nearest
            reached.update(rank for call in nearest for rank in firsts[call])
            taken = set(nearest)
            left = [call for call in left if call not in taken]
        return tuple(
            RankWait(tuple(firsts[call]), call.label, tuple(awaited[call]))
            for call in chain[:_WAITS_KEPT]
        )

    def _stacks(self, guilty: Sequence[int]) -> tuple[StackGroup, ...]:
        """Return the ranks grouped by stack: the guilty first, and then the smallest groups."""
        groups = defaultdict(list)
        for rank, snapshot in sorted(self._snapshots.items()):
            stack = snapshot.stack
            if not stack and (calls := self._table.pending.get(rank)):
                stack = tuple(filter(None, [calls[0].made[rank].site]))
            if stack or snapshot.state in _STATES:
                groups[stack, _STATES.get(snapshot.state, "")].append(rank)
        found = [StackGroup(tuple(ranks), *key) for key, ranks in groups.items()]
        named = set(guilty)
        found.sort(key=lambda group: (named.isdisjoint(group.ranks), len(group.ranks)))
        return tuple(found[:_STACKS_KEPT])


def mismatch_blame(label: str, versions: dict[str, list[int]], odd: Sequence[int] = ()) -> Blame:
    """Blame the ranks whose version of a call is not the majority's or, in a tie, the `odd` one."""
    ordered = sorted(versions.items(), key=lambda item: len(item[1]))
    everyone = [rank for ranks in versions.values() for rank in ranks]
    if 2 * len(ordered[-1][1]) > len(everyone):
        odd = [rank for _, ranks in ordered[:-1] for rank in ranks]
    each = "; ".join(f"{ranks_text(ranks)} called {version}" for version, ranks in ordered[:4])
    summary = f"the ranks disagree on call {label.partition(' ')[2]}: {each}"
    return Blame("mismatch", summary, tuple(sorted(odd)), () if odd else tuple(sorted(everyone)))
