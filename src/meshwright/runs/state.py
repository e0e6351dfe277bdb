"""The state of runs, read from their own files and then with one query per scheduler."""

import os
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from meshwright.agent.results import Failure, Result, load_result
from meshwright.backends import find_backend
from meshwright.backends.interface import JobState, JobTracker, Outage, Scheduler
from meshwright.backends.outcome import load_outcome
from meshwright.backends.records import (
    SETTLE_S,
    SubmissionRecord,
    claimant,
    load_claim,
    recover_record,
)
from meshwright.base import shared_fs
from meshwright.base.errors import InputError
from meshwright.base.files import DamagedFile, checking
from meshwright.base.json_types import from_json
from meshwright.base.private import remove_private
from meshwright.base.rundir import RunDir, SubmissionDir, is_run
from meshwright.runs.record import is_frozen
from meshwright.runs.relocation import copied_from

__all__ = ["Failure", "Status", "live_runs", "read_status", "read_statuses"]

State = Literal[
    "created", "queued", "running", "succeeded", "failed", "cancelled", "lost", "unknown"
]

_SENDING_S = 180
"""How long a live process may take to hand a job to its scheduler."""


@dataclass(frozen=True)
class Status:
    """A run's state, and its failure if it has one, as `mw status` shows them."""

    run: RunDir
    state: State
    backend: str = ""
    job_id: str | None = None
    queue: str = ""
    attempt: int | None = None
    failure: Failure | None = None
    submitted: float | None = None
    elapsed_s: float | None = None
    """The duration of the last attempt, once it has ended."""
    detail: str = ""
    """Why it waits, or why its state is unknown."""
    warnings: tuple[str, ...] = ()
    in_doubt: bool = False
    """A submission is under way, or was until moments ago."""
    remote: str = ""
    """HOST:PATH of the run, if `run` only mirrors it."""
    unreachable: bool = False
    """The state is unknown because that host could not be asked."""

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled", "lost")

    @property
    def scheduler_id(self) -> str:
        """The scheduler's id for the job, or "" if the job is a local process."""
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
            **({"remote": self.remote} if self.remote else {}),
        }


@dataclass(frozen=True)
class _Unfinished:
    """A submission without a final outcome, so that its backend has to be asked."""

    status: Status
    place: SubmissionDir
    record: SubmissionRecord


def read_status(run: RunDir) -> Status:
    """Return whether a run is queued, running or ended, and why it failed if it did."""
    return read_statuses([run])[0]


def read_statuses(runs: Sequence[RunDir]) -> list[Status]:
    """Return each run's status. A scheduler that does not answer makes its jobs `unknown`."""
    statuses: dict[RunDir, Status] = {}
    if mirrors := [run for run in runs if os.path.exists(run.remote)]:  # noqa: PTH110 (unreadable)
        from meshwright.remote.mirror import remote_statuses

        statuses = {run: status_from(run, body) for run, body in remote_statuses(mirrors).items()}
    to_ask = defaultdict(list)
    for run in [run for run in runs if run not in statuses]:
        try:
            found = _from_files(run)
        except (InputError, OSError) as error:
            found = Status(run, "unknown", detail=str(error))
        if isinstance(found, Status):
            statuses[run] = found
        else:
            to_ask[found.record.keeper].append(found)
    for name, submissions in to_ask.items():
        statuses |= {status.run: status for status in _ask(name, submissions)}
    return [statuses[run] for run in runs]


def status_from(run: RunDir, body: Mapping[str, Any]) -> Status:
    """Return the status that a far side gave for the run that `run` mirrors."""
    with checking(run.remote_status, "Delete it."):
        status: Status = from_json(Status, {**body, "run": {"path": str(run.path)}})
    return status


def tell_of_silent_end(status: Status, warn: Callable[[str], None]) -> None:
    """Call the recipe's `notify` for a job that could not, as one that was killed or never ran."""
    if status.run.remote.exists():  # The hooks and their secrets are on the far side.
        return
    for place in status.run.submissions()[-1:]:
        if status.ended and status.job_id and not shared_fs.exists(place.outcome):
            from meshwright.backends.end_notice import EndNotice

            if (notice := EndNotice(place)).claim(is_job=False):
                notice.send(status.state, status.failure, warn)


def live_runs(folders: Iterable[Path]) -> dict[Path, bool]:
    """Return whether each run has yet to end. Folders without a submitted run are left out."""
    statuses = read_statuses([RunDir(folder) for folder in folders if is_run(folder)])
    return {each.run.path: not each.ended for each in statuses if each.state != "created"}


def _from_files(run: RunDir) -> Status | _Unfinished:
    submissions = run.submissions()
    record, damage = recover_record(submissions[-1]) if submissions else (None, "")
    if record is None:
        if submissions and abs(shared_fs.age_s(submissions[-1].path)) < SETTLE_S:
            return Status(run, "unknown", detail="it is being submitted", in_doubt=True)
        return Status(run, "created")
    place = submissions[-1]
    job_id = record.job_id or claimant(place)
    status = Status(run, "unknown", record.backend, job_id, record.queue, submitted=record.time)
    submission = _Unfinished(replace(status, warnings=(damage,) if damage else ()), place, record)
    try:
        result = load_outcome(place)
    except DamagedFile as error:
        return _despite_damaged_outcome(submission, error)
    # From inside a job, a scheduler's own SIGTERM can look like somebody's cancel.
    if result is None or (result.state == "cancelled" and not shared_fs.exists(place.cancel)):
        return _of_copy(submission, result) or submission
    return _with_result(submission.status, result)


def _of_copy(submission: _Unfinished, result: Result | None) -> Status | None:
    """Return the status of a copied run, whose job belongs to the original; otherwise None."""
    original = copied_from(submission.status.run)
    if original is None:
        return None
    detail = f"it was copied from {original.path} before that run had ended, and has no job"
    status = replace(submission.status, state="lost", job_id=None, detail=detail)
    return _with_result(replace(status, attempt=status.run.last_attempt_number() or None), result)


def _despite_damaged_outcome(submission: _Unfinished, error: DamagedFile) -> Status:
    """Return the status of a job that ended with a damaged outcome, from its last attempt."""
    status, damage = submission.status, f"{error.file}: {error.message}"
    if result := _last_result(submission):
        warning = f"{damage}; the last attempt's result was used in its place"
        return _with_result(replace(status, warnings=(*status.warnings, warning)), result)
    return replace(status, state="lost", detail=f"{damage}. {error.remedy}")


def _ask(keeper_name: str, submissions: list[_Unfinished]) -> list[Status]:
    try:
        keeper = find_backend(keeper_name)
        if not isinstance(keeper, JobTracker):
            return [_never_seen(each) for each in submissions]
        unnamed = [each.place for each in submissions if not each.status.job_id]
        found = keeper.find_jobs(unnamed) if unnamed and isinstance(keeper, Scheduler) else {}
        ids = [
            each.status.job_id or found.get(each.place) or claimant(each.place)
            for each in submissions
        ]
        jobs = {job_id: s.place for job_id, s in zip(ids, submissions, strict=True) if job_id}
        states = keeper.query(jobs) if jobs else {}
    except (Outage, InputError) as error:
        return [
            _with_result(replace(each.status, detail=error.message), _own_outcome(each.place))
            for each in submissions
        ]
    return [
        _reconcile(replace(each, status=replace(each.status, job_id=job_id)), states[job_id])
        if job_id
        else _never_seen(each)
        for job_id, each in zip(ids, submissions, strict=True)
    ]


def _never_seen(submission: _Unfinished) -> Status:
    """Return the status of a submission for which no job can be found by id, claim or name."""
    from meshwright.backends.liveness import is_alive_here  # It imports only on Linux.

    record = submission.record
    age_s = abs(shared_fs.age_s(submission.place.record))
    may_be_sending = bool(record.sender) and is_alive_here(record.sender) is not False
    if age_s < (_SENDING_S if may_be_sending else SETTLE_S):
        return replace(submission.status, detail="it is being submitted", in_doubt=True)
    remove_private(record.private)
    return replace(submission.status, state="created", detail="its submission did not arrive")


def _reconcile(submission: _Unfinished, job: JobState) -> Status:
    """Combine the scheduler's answer with the job's own files, which usually say more."""
    status, place, record = submission.status, submission.place, submission.record
    batch = record.keeper != "local"
    if batch and job == JobState("ended"):
        # A site's squeue or qstat may answer from a cache, which lacks a job submitted just now.
        while abs(shared_fs.age_s(place.record)) < SETTLE_S and not claimant(place):
            time.sleep(0.1)
    status = replace(status, attempt=place.run.last_attempt_number() or None)
    own = None if batch and job.state != "ended" else _own_outcome(place)
    if job.state != "ended" and own is None:
        return replace(status, state=job.state, detail=job.detail)
    last = None if own else _last_result(submission)
    if last and last.state == "succeeded":  # No attempt follows a success.
        own = last
    if batch and not (own or job.result) and _seems_alive(place):
        detail = "the scheduler does not know the job, yet it was running a moment ago"
        return replace(status, state="unknown", detail=detail)
    remove_private(record.private)
    reported, cancelled = job.result, shared_fs.exists(place.cancel)
    imposed = reported and reported.failure and reported.failure.kind != "error"
    if own and (own.state != "cancelled" or cancelled or not imposed):
        return _with_result(status, own)
    if cancelled:
        return replace(status, state="cancelled")
    if last and reported and reported.failure and not imposed:
        reported = None  # The attempt names the rank that failed; the scheduler has only a status.
    if result := reported or last:
        return _with_result(status, result)
    return replace(status, state="lost", detail=f"it left no result; see {place.run.job_log}")


def _own_outcome(place: SubmissionDir) -> Result | None:
    with suppress(InputError):
        return load_outcome(place)
    return None


def _last_result(submission: _Unfinished) -> Result | None:
    """Return the result of the submission's last attempt, if it left one that can be read."""
    for attempt in submission.place.run.attempts()[-1:]:
        if attempt.number >= submission.record.first_attempt:
            with suppress(InputError):
                return load_result(attempt.result)
    return None


def _seems_alive(place: SubmissionDir) -> bool:
    """Return whether the job's driver still lives, as when we asked another cluster's scheduler."""
    from meshwright.backends.liveness import live_drivers

    claim = load_claim(place)
    return bool(claim and claim.driver and live_drivers({place: claim.driver}))


def _for_this_directory(failure: Failure, run: RunDir) -> Failure:
    """Point a failure at this directory's own log, and say if edits will need --new-code."""
    if failure.log and not Path(failure.log).is_relative_to(run.path):
        parts = Path(failure.log).parts  # It ends in attempts/N/logs/[FIRST/]ROLE.RANK.log.
        own = run.path.joinpath(*parts[-4 if parts[-2:-1] == ("logs",) else -5 :])
        failure = replace(failure, log=str(own)) if own.exists() else failure
    if failure.advice and failure.kind not in ("time_limit", "preempted") and is_frozen(run):
        command = f"mw resume {shlex.quote(str(run.path))} --new-code"
        advice = f"{failure.advice} The run's code is frozen: after an edit, use `{command}`."
        failure = replace(failure, advice=advice)
    return failure


def _with_result(status: Status, result: Result | None) -> Status:
    if result is None:
        return status
    return replace(
        status,
        state=result.state,
        failure=result.failure and _for_this_directory(result.failure, status.run),
        attempt=result.attempt or status.attempt,
        elapsed_s=result.ended - result.started if result.ended and result.started else None,
        warnings=(*status.warnings, *result.warnings),
        detail="",
    )
