"""Reading a run's logs as they grow. The job writes files, so no reader can hold it up."""

import re
import select
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from meshwright.agent.capture import end_of_whole_lines
from meshwright.agent.results import Failure, Result
from meshwright.backends.outcome import DELETED, with_unwritable
from meshwright.backends.records import recover_record
from meshwright.base import shared_fs
from meshwright.base.files import DamagedFile
from meshwright.base.launch import load_launch
from meshwright.base.rundir import Attempt, RunDir
from meshwright.base.units import format_seconds
from meshwright.runs.state import Status, read_status, status_from, tell_of_silent_end
from meshwright.runs.submit import Notice, SubmittedJob

_CHUNK_BYTES = 1 << 20
_SILENCE_S = 300
_NOT_STARTED = Failure("error", "the job ended before its first attempt")
MANY_RANKS = 64
"""Past this many, only the first and last rank of each role are shown unless others are named."""


@dataclass(frozen=True)
class Lines:
    """A piece of one rank's log."""

    role: str
    rank: int
    attempt: int
    data: bytes
    """Whole lines, as the rank wrote them. Those of a progress bar end in a carriage return."""


def role_sizes(attempt: Attempt) -> dict[str, int]:
    """Return each role's number of ranks in an attempt: by its launch, else by its logs."""
    with suppress(DamagedFile):
        launch = load_launch(attempt.launch)
        return {role.name: launch.world_size(role) for role in launch.roles}
    return {role: rank + 1 for role, rank in attempt.logs()}


class LogTail:
    """The logs of a run's attempts, from `first_attempt` on, in bounded pieces."""

    def __init__(
        self, run: RunDir, first_attempt: int, role: str | None = None, rank: int | None = None
    ) -> None:
        self._run, self._role, self._rank = run, role, rank
        self._attempt = run.attempt(first_attempt)
        self._offsets: dict[tuple[str, int], int] = {}
        resumed = first_attempt > 1 and shared_fs.refresh(run.job_log)
        self._notices_offset = run.job_log.stat().st_size if resumed else 0
        self._last_output = time.monotonic()
        self._patience_s = _SILENCE_S
        self.thinned = False
        """Whether ranks are left out because there are so many."""
        self.every_rank = rank is not None

    def read(self, final: bool = False) -> Iterator[Lines]:
        """Yield what is new. With `final`, the writers are gone and unfinished lines count."""
        while True:
            following = self._run.attempt(self._attempt.number + 1)
            over = shared_fs.exists(following.path) if final else following.path.exists()
            yield from self._read_attempt(self._attempt, final or over)
            if not over:
                return
            self._attempt, self._offsets = following, {}

    def notices(self, final: bool = False) -> Iterator[str]:
        """Yield the job's own messages, such as why it restarts, and warn of long silences."""
        if final:
            shared_fs.refresh(self._run.job_log)
        for data in _pieces(self._run.job_log, self._notices_offset, final=False):
            self._notices_offset += len(data)
            yield from re.findall("^meshwright: (.*)", data.decode(errors="replace"), re.MULTILINE)
        silent_s = time.monotonic() - self._last_output
        if silent_s > self._patience_s and self._offsets and not self._attempt.result.exists():
            self._patience_s *= 4
            yield f"no output for {format_seconds(silent_s)}; a role's `stall` would end a hung job"

    def patterns(self) -> list[str]:
        """Return patterns for the logs that are shown, so that a mirror can leave out the rest."""
        attempts = [x for x in self._run.attempts()[-1:] if x.launch.exists()]
        shown = [key for attempt in attempts for key in self._shown(attempt)]
        if self.thinned or not attempts:
            return [f"attempts/*/logs/{role}.{rank}.log" for role, rank in shown]
        rank_name = "*" if self._rank is None else self._rank
        return [f"attempts/*/logs/{self._role or '*'}.{rank_name}.log"]

    def _read_attempt(self, attempt: Attempt, final: bool) -> Iterator[Lines]:
        if not self._offsets and (final or attempt.launch.exists()):
            self._last_output = time.monotonic()
            self._offsets = dict.fromkeys(self._shown(attempt), 0)
        if final:
            for key, log in attempt.logs().items():
                if key in self._offsets:
                    shared_fs.refresh(log)
        for (role, rank), offset in self._offsets.items():
            for data in _pieces(attempt.log(role, rank), offset, final):
                self._offsets[role, rank] += len(data)
                self._last_output, self._patience_s = time.monotonic(), _SILENCE_S
                whole = data.endswith((b"\n", b"\r"))
                yield Lines(role, rank, attempt.number, data if whole else data + b"\n")

    def _shown(self, attempt: Attempt) -> list[tuple[str, int]]:
        sizes = {role: n for role, n in role_sizes(attempt).items() if self._role in (None, role)}
        self.thinned = not self.every_rank and sum(sizes.values()) > MANY_RANKS
        return [
            (role, rank)
            for role, size in sizes.items()
            for rank in (sorted({0, size - 1}) if self.thinned else range(size))
            if self._rank in (None, rank)
        ]


def _pieces(path: Path, offset: int, final: bool) -> Iterator[bytes]:
    try:
        file = path.open("rb", buffering=0)
    except OSError:
        return
    with file:
        # Stop at the present size, or one fast rank would keep the others from being read.
        size = file.seek(0, 2)
        while offset < size:
            file.seek(offset)
            data = file.read(min(_CHUNK_BYTES, size - offset))
            end = end_of_whole_lines(data + b"." if data.endswith(b"\r") else data)
            if not end and (final or len(data) == _CHUNK_BYTES):
                end = len(data)
            if not end:
                return
            offset += end
            yield data[:end]


def follow(
    job: SubmittedJob,
    on_lines: Callable[[Lines], None] | None = None,
    notice: Notice = lambda _: None,
    reader: LogTail | None = None,
) -> Status:
    """Wait for a job's end. `on_lines` gets its logs, and `notice` each change of state."""
    reader = reader or LogTail(job.run, job.first_attempt)
    with closing(
        _MirrorWatcher(job, reader) if job.run.remote.exists() else _Watcher(job)
    ) as watcher:
        return _follow(job, watcher, reader, on_lines, notice)


def _follow(
    job: SubmittedJob,
    watcher: "_Watcher",
    reader: LogTail,
    on_lines: Callable[[Lines], None] | None,
    notice: Notice,
) -> Status:
    last = None
    while True:
        status = watcher.look()
        over = status is not None and (
            status.ended or status.state == "created" or status.unreachable
        )
        if on_lines:
            for lines in reader.read(final=over and not (status and status.unreachable)):
                on_lines(lines)
        for text in reader.notices(final=over):
            notice(text)
        if status and over:
            tell_of_silent_end(status, notice)
            return status
        if status and last != (status.state, status.detail):
            last = (status.state, status.detail)
            name = f"job {status.scheduler_id}" if status.scheduler_id else job.run.id
            notice(f"{name} is {status.state}" + (f": {status.detail}" if status.detail else ""))
        watcher.pause()


def _readers_exit(pipe: IO[bytes], timeout_ms: int) -> bool:
    """Wait until no process reads from a pipe, which `poll` reports as an error on it."""
    poller = select.poll()
    poller.register(pipe, 0)
    return bool(poller.poll(timeout_ms))


class _Watcher:
    """Polls a job's state: its files often, and its scheduler with exponential backoff."""

    def __init__(self, job: SubmittedJob) -> None:
        self._job = job
        submissions = job.run.submissions()
        self._place = submissions[-1] if submissions else job.run.submission(1)
        self._submitted = bool(submissions or job.driver or job.queued)
        record, _ = recover_record(self._place)
        self._batch = record is not None and record.keeper != "local"
        self._next_query, self._query_pause_s = 0.0, 0.5
        self._files_seen = (False, False)

    def look(self) -> Status | None:
        if driver := self._job.driver:
            return None if driver.poll() is None else self._after_driver(driver.returncode)
        following = self._job.run.submission(self._place.number + 1)
        if self._files_seen[1] and following.record.exists():  # The job has queued another.
            self._place = following
        files_seen = (self._place.claim.exists(), self._place.outcome.exists())
        if files_seen != self._files_seen:
            self._files_seen, self._next_query, self._query_pause_s = files_seen, 0, 0.5
        if self._batch and time.monotonic() < self._next_query:
            return None
        # Where the logs here are copies, it is the query that updates them.
        longest_s = 4 if self._place.address.exists() else 30
        self._query_pause_s = min(self._query_pause_s * 1.25, longest_s)
        self._next_query = time.monotonic() + self._query_pause_s
        return self._status()

    def _status(self) -> Status:
        status = read_status(self._job.run)
        if self._submitted and not shared_fs.exists(self._place.path):
            return replace(self._job.queued or status, state="failed", failure=DELETED, detail="")
        unexplained = status.state in ("failed", "lost") and not self._place.outcome.exists()
        # Another user who follows the run may never have been allowed to write there.
        if self._job.queued and unexplained and not status.attempt:
            reason = shared_fs.why_unwritable(self._place.path)
            if reason:
                result = with_unwritable(Result("failed", status.failure or _NOT_STARTED), reason)
                return replace(status, state="failed", failure=result.failure, detail="")
        return status

    def close(self) -> None:
        pass

    def pause(self) -> None:
        driver = self._job.driver
        if driver and driver.stdin and not driver.stdin.closed:
            if _readers_exit(driver.stdin, timeout_ms=50):
                driver.stdin.close()
                driver.wait()
        else:
            time.sleep(0.25 if self._batch else 0.05)

    def _after_driver(self, exit_status: int) -> Status:
        if (driver := self._job.driver) and driver.stdin:
            # A killed driver leaves agents, which hold the pipe until their ranks are gone.
            if not driver.stdin.closed:
                _readers_exit(driver.stdin, timeout_ms=10_000)
            driver.stdin.close()
        status = self._status()
        if status.state != "lost" or exit_status < 0:
            return status
        failure = Failure("error", f"the job ended with status {exit_status} and left no result")
        result = Result("failed", failure) if exit_status else Result("succeeded")
        reason = shared_fs.why_unwritable(self._place.path)
        if reason:
            result = with_unwritable(result, reason)
        elif not exit_status:
            result = replace(result, warnings=("the result could not be stored",))
        return replace(
            status, state=result.state, failure=result.failure, detail="", warnings=result.warnings
        )


class _MirrorWatcher(_Watcher):
    """Polls a job on a far side, and keeps its mirror's logs growing."""

    def __init__(self, job: SubmittedJob, reader: LogTail) -> None:
        from meshwright.remote.feed import MirrorFeed

        self._job, self._feed = job, MirrorFeed(job.run, reader.patterns)

    def look(self) -> Status | None:
        body = self._feed.update()
        return None if body is None else status_from(self._job.run, body)

    def pause(self) -> None:
        time.sleep(self._feed.pause_s)

    def close(self) -> None:
        self._feed.close()
