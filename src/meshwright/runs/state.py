"""What has become of runs: their own records first, then one query to each scheduler."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from meshwright.agent.results import Failure, Result, load_result
from meshwright.backends import find_backend
from meshwright.backends.interface import JobState, Keeper, Outage, Scheduler
from meshwright.backends.records import Record, claimant, load_record
from meshwright.base.errors import InputError
from meshwright.base.private import remove_private
from meshwright.base.rundir import RunDir, SubmissionDir

__all__ = ["Failure", "Status", "read_status", "read_statuses"]

State = Literal[
    "created", "queued", "running", "succeeded", "failed", "cancelled", "lost", "unknown"
]

_SETTLE_S = 3.0
"""How long a submission may take to show in the queue."""
_SENDING_S = 180


@dataclass(frozen=True)
class Status:
    run: RunDir
    state: State
    backend: str = ""
    job_id: str | None = None
    queue: str = ""
    attempt: int | None = None
    failure: Failure | None = None
    submitted: float | None = None
    elapsed_s: float | None = None
    """Of the last attempt, once it has ended."""
    detail: str = ""
    """Why it waits, or why its state is unknown."""
    warnings: tuple[str, ...] = ()
    in_doubt: bool = False
    """A submission is under way, or was until moments ago."""

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled", "lost")

    @property
    def scheduler_id(self) -> str:
        """The job's id, unless it is only a process of ours."""
        return self.job_id if self.job_id and ":" not in self.job_id else ""

    def as_json(self) -> dict[str, Any]:
        return {
            "run_dir": str(self.run.path),
            "id": self.run.id,
            "state": self.state,
            "failure": self.failure and asdict(self.failure),
            "backend": self.backend or None,
            "job_id": self.job_id,
            "queue": self.queue or None,
            "attempt": self.attempt,
            "submitted": self.submitted,
            "elapsed_s": self.elapsed_s,
            "detail": self.detail,
            "warnings": list(self.warnings),
        }


@dataclass(frozen=True)
class _Open:
    """A submission about which its keeper has to be asked."""

    status: Status
    place: SubmissionDir
    record: Record


def read_status(run: RunDir) -> Status:
    return read_statuses([run])[0]


def read_statuses(runs: Sequence[RunDir]) -> list[Status]:
    """Return each run's status. A scheduler that does not answer makes its jobs `unknown`."""
    statuses: dict[RunDir, Status] = {}
    to_ask = defaultdict(list)
    for run in runs:
        try:
            found = _from_files(run)
        except (InputError, TypeError) as error:
            found = Status(run, "unknown", detail=str(error))
        if isinstance(found, Status):
            statuses[run] = found
        else:
            to_ask[found.record.keeper].append(found)
    for name, submissions in to_ask.items():
        keeper = find_backend(name)
        if isinstance(keeper, Keeper):
            statuses |= {status.run: status for status in _ask(keeper, submissions)}
    return [statuses[run] for run in runs]


def _from_files(run: RunDir) -> Status | _Open:
    submissions = run.submissions()
    record = load_record(submissions[-1]) if submissions else None
    if record is None:
        return _without_record(run, submissions)
    place = submissions[-1]
    job_id = record.job_id or claimant(place)
    status = Status(run, "unknown", record.backend, job_id, record.queue, submitted=record.time)
    result = load_result(place.outcome)
    # From inside a job, a scheduler's own SIGTERM can look like somebody's cancel.
    if result is None or (result.state == "cancelled" and not place.cancel.exists()):
        return _Open(status, place, record)
    return _with_result(status, result)


def _without_record(run: RunDir, submissions: list[SubmissionDir]) -> Status:
    with suppress(OSError):
        if submissions and abs(time.time() - submissions[-1].path.stat().st_mtime) < _SETTLE_S:
            return Status(run, "unknown", detail="it is being submitted", in_doubt=True)
    return Status(run, "created")


def _ask(keeper: Keeper, submissions: list[_Open]) -> list[Status]:
    try:
        if isinstance(keeper, Scheduler) and any(not s.status.job_id for s in submissions):
            by_name = {name: job_id for job_id, name in keeper.own_jobs().items()}
        else:
            by_name = {}
        ids = [
            each.status.job_id or by_name.get(each.place.job_name) or claimant(each.place)
            for each in submissions
        ]
        jobs = {job_id: s.place for job_id, s in zip(ids, submissions, strict=True) if job_id}
        states = keeper.query(jobs) if jobs else {}
    except Outage as outage:
        return [
            _with_result(replace(s.status, detail=outage.message), load_result(s.place.outcome))
            for s in submissions
        ]
    return [
        _settle(replace(each, status=replace(each.status, job_id=job_id)), states[job_id])
        if job_id
        else _never_seen(each)
        for job_id, each in zip(ids, submissions, strict=True)
    ]


def _never_seen(submission: _Open) -> Status:
    """The record has no job id, no job has claimed it, and the queue has none of its name."""
    from meshwright.backends.local import is_alive_here  # Reports import us on any system.

    record = submission.record
    age_s = abs(time.time() - record.time)
    if age_s < _SETTLE_S or (age_s < _SENDING_S and is_alive_here(record.sender)):
        return replace(submission.status, detail="it is being submitted", in_doubt=True)
    remove_private(record.private)
    return replace(submission.status, state="created", detail="its submission did not arrive")


def _settle(submission: _Open, job: JobState) -> Status:
    status, place, record = submission.status, submission.place, submission.record
    if job == JobState("ended") and record.keeper != "local":
        # A site's squeue or qstat may answer from a cache, which lacks a job submitted just now.
        while abs(time.time() - record.time) < _SETTLE_S and not claimant(place):
            time.sleep(0.1)
    with suppress(OSError):
        os.scandir(place.path).close()  # Makes NFS forget that the outcome was absent.
    own = load_result(place.outcome)
    if job.state != "ended" and not (own and record.keeper == "local"):
        return replace(status, state=job.state, detail=job.detail, attempt=_last_attempt(place))
    if not (own or job.result) and record.keeper != "local" and _seems_alive(place):
        detail = "the scheduler does not know the job, yet it was running a moment ago"
        return replace(status, state="unknown", detail=detail)
    remove_private(record.private)
    told = job.result
    imposed = told and told.failure and told.failure.kind != "error"
    if own and (own.state != "cancelled" or place.cancel.exists() or not imposed):
        return _with_result(status, own)
    status = replace(status, attempt=_last_attempt(place))
    if place.cancel.exists():
        return replace(status, state="cancelled")
    if told is None:
        return replace(status, state="lost", detail=f"it left no result; see {place.run.job_log}")
    return _with_result(status, told)


def _seems_alive(place: SubmissionDir) -> bool:
    """Clusters can share a file system, and then we may have asked the wrong scheduler."""
    from meshwright.backends.local import driver_lives

    driver = claimant(place, "driver")
    return bool(driver and driver_lives(driver, place))


def _last_attempt(place: SubmissionDir) -> int | None:
    return max((attempt.number for attempt in place.run.attempts()), default=None)


def _with_result(status: Status, result: Result | None) -> Status:
    if result is None:
        return status
    return replace(
        status,
        state=result.state,
        failure=result.failure,
        attempt=result.attempt or status.attempt,
        elapsed_s=result.ended - result.started if result.ended and result.started else None,
        warnings=result.warnings,
        detail="",
    )
