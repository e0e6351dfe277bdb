"""Following a run on a far side, with little load on its login node and on the connection."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from meshwright.base.errors import MeshwrightError
from meshwright.base.rundir import RunDir
from meshwright.remote.mirror import Original, StatusBody, ask_statuses, unknown_status
from meshwright.transport.session import FarSession, Unreachable
from meshwright.transport.ssh import Ssh

_SLOWEST_QUERY_S, _SLOWEST_PULL_S = 30, 5


class MirrorFeed:
    """Copies a run's files often, and asks for its state when they change or with backoff."""

    def __init__(self, run: RunDir, logs: Callable[[], Sequence[str]]) -> None:
        self._run, self._logs, self._original = run, logs, Original.of(run)
        self._sessions = ExitStack()
        self._far: FarSession | None = None
        self._started, self._first = time.monotonic(), True
        self._next_query, self._query_pause_s = 0.0, 2.0
        self._milestones: list[str] = []
        self.pause_s = 0.0
        """How long to wait before the next update."""

    def update(self) -> StatusBody | None:
        """Bring the mirror up to date, and return the run's status if it was asked for.

        A lost connection is opened again once, if that needs no prompt.
        """
        try:
            try:
                return self._update()
            except Unreachable:
                if self._first:
                    raise
                self.close()
                return self._update()
        except MeshwrightError as error:
            return unknown_status(self._run, error)

    def close(self) -> None:
        self._far = None
        self._sessions.close()

    def _update(self) -> StatusBody | None:
        began, host, lasting = time.monotonic(), self._original.host, True
        if self._far is None:
            lasting = self._sessions.enter_context(Ssh(host.name).long_session())
            self._far = self._sessions.enter_context(host.session(ask=self._first))
        self._first, status = False, None
        self._original.pull(self._far, self._run, self._logs())
        milestones = sorted(map(str, self._run.path.glob("submissions/*/*.json")))
        if milestones != self._milestones:
            self._milestones, self._next_query, self._query_pause_s = milestones, 0, 0.5
        if began >= self._next_query:
            status = ask_statuses(self._far, {self._run: self._original}, followed=True)[self._run]
            # Logs are copied after the state is known, so an ended run's are whole.
            self._original.pull(self._far, self._run, self._logs())
            self._query_pause_s = min(self._query_pause_s * 2, _SLOWEST_QUERY_S)
            self._next_query = time.monotonic() + self._query_pause_s
        if not lasting:
            self.close()
        now = time.monotonic()
        by_age_s = min((now - self._started) / 60, _SLOWEST_PULL_S)
        self.pause_s = max(0.3 if lasting else 2, by_age_s, 0 if status else 4 * (now - began))
        return status
