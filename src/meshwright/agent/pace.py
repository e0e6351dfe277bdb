"""Learning how often a role makes a step, and noticing a pause that is too long for that."""

import re
from collections import deque

STEADY_STEPS = 3
STEP_TIMES, PAUSE_TIMES = 10, 3
"""A pause is too long at this many usual steps, and this many times the longest one so far."""

_STEP = re.compile(
    rb"""(?i)(?<![a-z])(?:steps?|iter|iteration|batch|epoch|rollout)["' :=#(\[]{1,12}\d"""
    rb"""|(?<![a-z])loss["' :=]{1,6}-?\d"""
)
_BAR = re.compile(rb"\| *\d+/\d+ \[")
_CHATTER = re.compile(
    rb"(?i)retr(?:y|ies)|wait|warn|timed? ?out|heartbeat|reconnect|health|CCL INFO|Running: 0 req"
)
_TAIL_BYTES = 8192


class Pace:
    """Watches the end of a role's output on one node. Times are monotonic.

    Output is only stored as it comes, and is looked at once per poll, so a flood costs nothing.
    """

    def __init__(self, least_pause_s: float, step_pattern: re.Pattern[str] | None = None) -> None:
        self._least_pause_s, self._step_pattern = least_pause_s, step_pattern
        self._unread = b""
        self._intervals: deque[float] = deque(maxlen=32)
        self._longest_s = 0.0
        self._step_time: float | None = None
        self.active_time = 0.0
        """When it last printed anything but a warning or a retry."""
        self.last_lines: deque[bytes] = deque(maxlen=8)
        """The last step's line and those after it, which may announce a save."""
        self.is_quiet = False

    def feed(self, data: bytes) -> None:
        self._unread = (self._unread + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    @property
    def is_steady(self) -> bool:
        return len(self._intervals) >= STEADY_STEPS

    @property
    def limit_s(self) -> float:
        """The length from which a pause may be a hang."""
        usual_s = sorted(self._intervals)[len(self._intervals) // 2] if self._intervals else 0
        return max(self._least_pause_s, STEP_TIMES * usual_s, PAUSE_TIMES * self._longest_s)

    def look(self, now: float) -> str:
        """Return `steady`, `quiet` or `resumed` when the role has just become so, or else ""."""
        was_steady, was_quiet = self.is_steady, self.is_quiet
        if self._unread:
            self._read(now)
        self.is_quiet = self.is_steady and now - self.active_time > self.limit_s
        if self.is_quiet != was_quiet:
            return "quiet" if self.is_quiet else "resumed"
        return "steady" if self.is_steady and not was_steady else ""

    def _read(self, now: float) -> None:
        lines, self._unread = self._unread.splitlines()[::-1], b""
        since_step = []
        for recent in lines[: self.last_lines.maxlen]:
            since_step.append(recent)
            if self._is_step(recent):
                self.last_lines.clear()
                break
        self.last_lines.extend([x for x in reversed(since_step) if x not in self.last_lines])
        news = (x for x in lines if x.strip() and (not _CHATTER.search(x) or self._is_step(x)))
        if (line := next(news, None)) is None:
            return
        if self.is_steady:
            self._longest_s = max(self._longest_s, now - self.active_time)
        self.active_time = now
        if self._is_step(line) or any(map(self._is_step, news)):
            if self._step_time is not None:
                self._intervals.append(now - self._step_time)
            self._step_time = now

    def _is_step(self, line: bytes) -> bool:
        if self._step_pattern:
            return bool(self._step_pattern.search(line.decode(errors="replace")))
        # A bar with a title, such as that of a download, is not the training loop's.
        is_bar = _BAR.search(line) and re.match(rb"(?i)\W*(?:train[^:]*:\s*)?\d+%", line)
        return bool(is_bar or _STEP.search(line))
