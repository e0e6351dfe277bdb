"""What one role's output on a node shows: that it is ready, makes steps, or has printed a NaN."""

import re
import time

from meshwright.agent.journal import JournalWriter
from meshwright.agent.pace import Pace
from meshwright.base.launch import LaunchRole

REPORTS_PER_STALL = 8
"""A role's progress is reported at most this often in each of its stall time-outs."""

# Each begins with literal text, which is what makes the search fast.
_NON_FINITE = (re.compile(rb"nan(?<![a-z]nan)\b"), re.compile(rb"inf(?<![a-z]inf)(?:inity)?\b"))


def mentions_non_finite(data: bytes) -> bool:
    lower = data.lower()
    return any(word.search(lower) for word in _NON_FINITE)


class RoleOutput:
    """Reads a role's lines, and writes what they show to the agent's journal."""

    def __init__(self, role: LaunchRole, events: JournalWriter, stop_on_nan: bool) -> None:
        self._role, self._events, self._stop_on_nan = role, events, stop_on_nan
        self._ready = _compile(role.ready.value if role.ready and role.ready.kind == "log" else "")
        self._progress = _compile(role.progress)
        self._stepping = False
        self._progress_time = self._reported_time = self._report_due = 0.0
        self.pace = Pace(role.least_pause_s, self._progress)
        self.non_finite: set[int] = set()
        """The ranks that have printed a NaN or an infinity."""

    def note_output(self) -> None:
        """Count any output as progress, until a line has matched the role's `progress`."""
        if not self._stepping:
            self._progress_time = time.monotonic()

    def read_lines(self, rank: int, data: bytes) -> None:
        self.pace.feed(data)
        if self._stop_on_nan and rank not in self.non_finite and mentions_non_finite(data):
            self.non_finite.add(rank)
            self._events.write("non_finite", role=self._role.name, rank=rank)
        if not (self._ready or self._progress):
            return
        lines = data.decode(errors="replace").replace("\r", "\n")
        if self._ready and self._ready.search(lines):
            self._ready = None
            self._events.write("ready", role=self._role.name)
        if self._progress and self._progress.search(lines):
            self._stepping, self._progress_time = True, time.monotonic()

    def report(self, *, is_debugging: bool) -> bool:
        """Report what is new, and return whether the role's pace has changed."""
        now, role, pace = time.monotonic(), self._role, self.pace
        if is_debugging:
            self._progress_time = pace.active_time = now
        if change := pace.look(now):
            quiet_s = now - pace.active_time
            self._events.write(change, role=role.name, quiet_s=quiet_s, limit_s=pace.limit_s)
        if role.stall_s and self._progress_time > self._reported_time and now >= self._report_due:
            self._reported_time = self._progress_time
            self._report_due = now + role.stall_s / REPORTS_PER_STALL
            self._events.write("progress", role=role.name, stepping=self._stepping)
        return bool(change)


def _compile(pattern: str) -> re.Pattern[str] | None:
    return re.compile(pattern, re.MULTILINE) if pattern else None
