"""Deciding when a silent role has hung, from the agents' reports of its pace and its activity."""

import time
from dataclasses import dataclass, field, replace

from meshwright.agent.journal import JournalEntry
from meshwright.agent.results import Failure, Hang, save_hangs
from meshwright.base.blame import Blame
from meshwright.base.launch import Launch, LaunchRole
from meshwright.base.rundir import Attempt
from meshwright.base.streams import say
from meshwright.base.units import format_seconds

STOP_PAUSES, EXCUSED_PAUSES = 10, 120
"""A role is stopped after this many times its `least_pause_s` without work: the second figure
holds where a rank is busy, or its stacks or last lines show a save or an evaluation."""
_ANSWER_S = 90
"""How long nodes may take to answer, on a file system that shows their journals late."""


@dataclass
class _Pause:
    """A silence of a role. Times are monotonic."""

    limit_s: float
    began: float
    idle_since: float
    next_look: float = 0
    asked: float | None = None
    answers: dict[int, JournalEntry] = field(default_factory=dict)
    blame: Blame | None = None
    """The finding of the last look, if that saw no work."""
    told: bool = False
    working: bool = False
    excused: bool = False
    """Whether any look has seen a busy rank, or signs of a save or an evaluation."""


@dataclass
class _Watched:
    role: LaunchRole
    steady: set[int] = field(default_factory=set)
    quiet: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By node: since when it has been quiet, and its limit."""
    pause: _Pause | None = None

    @property
    def is_at_work(self) -> bool:
        """Whether it is making steps, or the last look at its pause saw work."""
        if not self.steady <= self.quiet.keys():
            return True
        # A role that has ended is no longer looked at.
        pause = self.pause
        return bool(pause and pause.working and time.monotonic() < pause.next_look + _ANSWER_S)


class HangWatch:
    """Follows each role's pauses. It does nothing, and touches no file, while steps come."""

    def __init__(self, launch: Launch, attempt: Attempt) -> None:
        self._launch, self._attempt = launch, attempt
        self._roles = {role.name: _Watched(role) for role in launch.roles if not role.service}
        self._hangs: list[Hang] = []

    def take(self, event: JournalEntry) -> None:
        watched, kind, node = self._roles.get(event["role"]), event["kind"], event["node"]
        if watched is None:
            return
        if kind == "steady":
            watched.steady.add(node)
        elif kind == "quiet":
            watched.quiet[node] = time.monotonic() - event["quiet_s"], event["limit_s"]
        elif kind == "resumed":
            watched.quiet.pop(node, None)
            self._end_hang(watched)
            watched.pause = None
        elif watched.pause:
            watched.pause.answers[node] = event

    def look(self, role: str) -> Failure | bool:
        """Return the failure for which to stop a running role, or whether to gather evidence."""
        watched, now = self._roles.get(role), time.monotonic()
        if watched is None or not watched.quiet or len(watched.quiet) < len(watched.steady):
            return False
        if watched.pause is None:
            times, limits = zip(*watched.quiet.values(), strict=True)
            watched.pause = _Pause(max(limits), max(times), max(times))
        pause = watched.pause
        if pause.asked is None:
            if now >= pause.next_look:
                pause.asked, pause.answers = now, {}
            return pause.asked is not None
        nodes = self._launch.nodes_of(replace(watched.role, per="node"))
        if not pause.answers.keys() >= set(nodes) and now < pause.asked + _ANSWER_S:
            return False
        pause.asked = None
        return self._judge(watched, pause, now) or False

    def _judge(self, watched: _Watched, pause: _Pause, now: float) -> Failure | None:
        from meshwright.backends.evidence import blame_for_role

        role, answers = watched.role, pause.answers.values()
        pause.working = any(answer.get("working") for answer in answers)
        # A look is one moment, and a long evaluation is not on a processor at every moment.
        pause.excused |= any(answer.get("excused") for answer in answers)
        found = None if pause.working else blame_for_role(self._attempt, role.name, failed=False)
        blame = found.blame if found else Blame("undecided", "no rank's stack could be read")
        # A role may wait for another, as an evaluator does for the trainer's next checkpoint.
        related = [watched] if blame.waits or role.stall_s else list(self._roles.values())
        if pause.working or any(each.is_at_work for each in related):
            self._end_hang(watched)
            pause.idle_since, pause.blame = now, None
            pause.next_look = now + max(pause.limit_s, (now - pause.began) / 4)
            return None
        # A job that was suspended has been silent for long, so one look is too few to stop it.
        is_first_look = pause.blame is None
        # Ranks that disagree on a call, and still do at a second look, will never go on.
        proved = blame.cause in ("mismatch", "deadlock") and blame == pause.blame
        pause.blame = blame
        excused = any(each.pause and each.pause.excused for each in related)
        pauses = EXCUSED_PAUSES if excused else STOP_PAUSES
        stop_s = max(2 * pause.limit_s, pauses * role.least_pause_s)
        stop_s = max(pause.limit_s if proved and not excused else stop_s, role.stall_s or 0)
        idle_s = now - pause.idle_since
        stops = bool(role.stall_s or role.stop_on_hang or self._launch.restarts)
        what = f"{role.name} has done no work for {format_seconds(idle_s)}"
        if not pause.told and (not excused or idle_s >= STOP_PAUSES * role.least_pause_s):
            pause.told = True
            self._hangs.append(Hang(role.name, time.time() - idle_s, blame=blame))
            save_hangs(self._hangs, self._attempt)
            then = "`stall: auto` or `restarts` would stop it"
            if stops:
                key = "stall" if role.stall_s else "least_pause"
                then = f"It will be stopped by {format_seconds(stop_s)} (`{key}` sets that)"
            say(f"{what}, and seems to hang: {blame.summary}. {then}; `mw status` has the stacks")
        if stops and idle_s >= stop_s and not is_first_look:
            return Failure("stalled", what, role.name)
        left_s = stop_s - idle_s if idle_s < stop_s else pause.limit_s
        pause.next_look = now + (min(idle_s, left_s) if stops else idle_s)
        return None

    def _end_hang(self, watched: _Watched) -> None:
        if watched.pause and watched.pause.told:
            watched.pause.told, name = False, watched.role.name
            self._hangs = [
                replace(hang, ended=hang.ended or time.time()) if hang.role == name else hang
                for hang in self._hangs
            ]
            save_hangs(self._hangs, self._attempt)
            say(f"{name} is at work again")

    def stalled(self, role: str, quiet_s: float) -> None:
        """Record that a role is stopped for its silence."""
        if not any(hang.role == role and hang.ended is None for hang in self._hangs):
            self._hangs.append(Hang(role, time.time() - quiet_s))
            save_hangs(self._hangs, self._attempt)
