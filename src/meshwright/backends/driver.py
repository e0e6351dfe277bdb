"""The driver, a job's first process. It makes attempts until one succeeds or no restart is left.

job.sh starts it as `python -m meshwright.backends.driver SUBMISSION`.
"""

import os
import signal
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from meshwright.agent import processes
from meshwright.agent.coordinator import STOP_MESSAGES, Coordinator, Stop
from meshwright.agent.groups import AgentGroup, ForkedAgents, LaunchedAgents
from meshwright.agent.guard import ORPHAN_GRACE_S, wait_for
from meshwright.agent.heartbeat import Heartbeat
from meshwright.agent.results import Failure, Result, load_result, save_result
from meshwright.backends import find_backend
from meshwright.backends.end_notice import EndNotice
from meshwright.backends.hang_watch import HangWatch
from meshwright.backends.interface import JobTracker, Scheduler
from meshwright.backends.local import process_job_id, receive_secrets
from meshwright.backends.loss_watch import LossWatch
from meshwright.backends.outcome import DELETED, OutcomeWriter, space_kept_for_results
from meshwright.backends.ray_services import with_ray_services
from meshwright.backends.records import SubmissionRecord, claim, claimant, load_record
from meshwright.backends.recovery import Recovery
from meshwright.backends.reservation import WaitCancelled, reserved_devices
from meshwright.base import shared_fs
from meshwright.base.errors import MeshwrightError
from meshwright.base.files import DamagedFile
from meshwright.base.launch import NODE_CHECK, Launch, load_launch, save_launch
from meshwright.base.private import read_secrets, remove_private
from meshwright.base.rundir import Attempt, SubmissionDir
from meshwright.base.secrets import Redactor
from meshwright.base.streams import say

EXIT_STATUS = {"succeeded": 0, "failed": 1, "cancelled": 3}
_RESUBMISSIONS_AFTER_CHECKS = 3


class _JobStops:
    """Turns signals, the clock, a cancel request and the submitter's death into stops."""

    def __init__(
        self, launch: Launch, place: SubmissionDir, tracker: JobTracker, private: Path | None
    ) -> None:
        self._launch, self._place, self._batch = launch, place, tracker.batch
        self._private, self._job_id = private, tracker.own_job_id()
        self._scheduler_to_ask = tracker if isinstance(tracker, Scheduler) else None
        self._signals = processes.Signals()
        attached = not tracker.batch and stat.S_ISFIFO(os.fstat(0).st_mode)
        self._lifeline = [0] if attached else []  # The submitter's pipe closes when it dies.
        warned_by_signal = isinstance(tracker, Scheduler) and tracker.warns(launch)
        self._warning_time = inf
        self.end_time: float | None = None
        if walltime_s := launch.target.walltime_s:
            # Set-up lines ran in this same process, on the job's time.
            left_s = walltime_s - processes.age_s()
            if tracker.batch:
                self.end_time = time.time() + left_s
                left_s -= launch.target.warning_lead_s
            if not warned_by_signal:
                self._warning_time = time.monotonic() + left_s
        self._heartbeat, self._next_look = Heartbeat(place), 0.0
        self.stop: Stop | None = None
        """The first stop that was requested."""

    def sources(self) -> list[Any]:
        return [self._signals, *self._lifeline]

    def requests(self) -> list[Stop | int]:
        now, launch = time.monotonic(), self._launch
        found = [self._meaning_of(number) for number in self._signals.take()]
        if self.stop and self._scheduler_to_ask:
            scheduler, self._scheduler_to_ask = self._scheduler_to_ask, None
            if scheduler.explain_signal(self.stop.kind).kind == "cancelled":
                remove_private(self._private)  # The scheduler may kill us before the ranks end.
                found.append(Stop("cancelled", signal.SIGTERM, launch.grace_s))
        if self._lifeline and wait_for(self._lifeline, 0):
            self._lifeline = []
            found.append(Stop("cancelled", signal.SIGTERM, ORPHAN_GRACE_S, patient=False))
        if now >= self._warning_time:
            self._warning_time = inf
            found.append(self._time_is_up())
        if found or now >= self._next_look:
            self._next_look = now + 1
            if self._place.cancel.exists():
                found.insert(0, Stop("cancelled", signal.SIGTERM, launch.grace_s))
            if _is_superseded(self._place):  # No save now: the checkpoints are the next job's.
                found.insert(0, Stop("cancelled", signal.SIGKILL, 0, patient=False))
            elif _is_deleted(self._place, self._job_id):
                found.insert(0, Stop("cancelled", signal.SIGTERM, launch.grace_s, patient=False))
        self._heartbeat.keep()
        self.stop = self.stop or next((each for each in found if isinstance(each, Stop)), None)
        return found

    @contextmanager
    def devices(self) -> Iterator[None]:
        """Hold the job's devices. As in a scheduler's queue, waiting takes no walltime."""

        def stopped() -> bool:
            self.requests()
            return self.stop is not None

        if self._batch:  # The scheduler has given the job devices of its own.
            yield
            return
        left_s, self._warning_time = self._warning_time - time.monotonic(), inf
        with reserved_devices(self._launch, self._place, stopped):
            self._warning_time = time.monotonic() + left_s
            yield

    def _time_is_up(self) -> Stop:
        lead_s = self._launch.target.warning_lead_s if self._batch else 0
        return Stop("time_limit", None, max(lead_s, self._launch.grace_s))

    def terminated(self) -> Stop:
        if self._batch:
            return Stop("preempted", None, self._launch.checkpoint_grace_s)
        return Stop("cancelled", signal.SIGTERM, self._launch.grace_s)

    def _meaning_of(self, number: int) -> Stop | int:
        if number == signal.SIGUSR2 and self._batch:
            return self._time_is_up()
        if number in processes.USER_SIGNALS:
            return number
        if number == signal.SIGINT and not self._batch:
            if self.stop:
                return Stop("cancelled", number, 0, patient=False)
            return Stop("cancelled", number, self._launch.grace_s)
        return self.terminated()


class Driver:
    """Runs the attempts of one submission, and restarts or requeues it within its budgets."""

    def __init__(self, place: SubmissionDir, record: SubmissionRecord, tracker: JobTracker) -> None:
        self._place, self._record, self._tracker = place, record, tracker
        self._run, self._job_id = place.run, tracker.own_job_id()
        shared_fs.refresh(self._run.path)  # A resume may have replaced the launch.
        self._launch = with_ray_services(load_launch(self._run.launch))
        self._stops = _JobStops(self._launch, place, tracker, record.private)
        self._recovery = Recovery(self._launch, place, record.first_attempt, self._check_round)

    def run(self) -> Result | None:
        """Return the job's result, or None if it went back to the queue."""
        processes.adopt_orphans("driver")
        if self._spent("preempted") > self._launch.preemption_requeues:
            return Result("failed", Failure("preempted", STOP_MESSAGES["preempted"]))
        try:
            with self._stops.devices():
                return self._make_attempts()
        except WaitCancelled:
            return Result("cancelled")

    def _make_attempts(self) -> Result | None:
        while True:
            with space_kept_for_results(self._place):
                result, losses = self._attempt()
            if _is_deleted(self._place, self._job_id):
                return Result("failed", DELETED)
            requeued = False
            if isinstance(self._tracker, Scheduler) and _kind(result) in STOP_MESSAGES:
                result, requeued = self._explain(result, self._tracker)
            attempt = self._run.attempt(result.attempt or 0)
            if result.failure:
                from meshwright.backends.diagnosis import diagnose

                result = diagnose(result, attempt)
            result = losses.settle(result)
            has_restarts = self._spent("restart", before=attempt) < self._launch.restarts
            result = self._recovery.assess(result, attempt, has_restarts=has_restarts)
            with suppress(OSError):
                save_result(result, attempt.result)
            if result.failure is None:
                return result
            if _kind(result) in STOP_MESSAGES:
                return None if self._requeue(_kind(result), requeued) else result
            if _kind(result) == "nan_loss":
                return result  # The same checkpoint, data and settings would diverge again.
            self._stops.requests()
            if self._stops.stop or not self._restarts(result, result.failure, has_restarts):
                return result
            say(f"{result.failure.message}; restarting")

    def _restarts(self, result: Result, failure: Failure, has_restarts: bool) -> bool:
        """Return whether this job makes another attempt. It may hand the run to a new job."""
        if self._recovery.repeated or self._launch.node_check == "only":
            return False
        is_check = failure.role == NODE_CHECK
        may_go_on = has_restarts or result.replaced_by_spare
        if is_check:
            may_go_on = self._spent("check") <= _RESUBMISSIONS_AFTER_CHECKS
        can_resubmit = isinstance(self._tracker, Scheduler) and self._tracker.submits_from_inside
        if may_go_on and can_resubmit and not self._recovery.has_enough_nodes():
            say(f"{failure.message}; no spare node is left")
            if self._recovery.resubmit():
                return False
        return may_go_on and not is_check

    def _attempt(self) -> tuple[Result, LossWatch]:
        attempt, started = self._run.attempt(self._run.last_attempt_number() + 1), time.time()
        _begin(self._launch, attempt)
        shared_fs.make_folder(self._run.checkpoints, parents=False)
        losses = LossWatch(self._launch.log, attempt)
        if ended := self._recovery.check_before_attempt():
            return replace(
                ended, attempt=attempt.number, started=started, ended=time.time()
            ), losses
        launch = self._recovery.next_launch()
        if launch is not self._launch:
            save_launch(launch, attempt.launch)
        return self._coordinate(launch, attempt, losses), losses

    def _check_round(self, launch: Launch, attempt: Attempt) -> Result:
        _begin(launch, attempt)
        return self._coordinate(launch, attempt, LossWatch(launch.log, attempt))

    def _coordinate(self, launch: Launch, attempt: Attempt, losses: LossWatch) -> Result:
        private = self._record.private
        agents: AgentGroup
        if launchers := find_backend(launch.target.backend).launchers(launch, attempt, private):
            redactor = Redactor({**os.environ, **read_secrets(private)}, launch.secrets)
            agents = LaunchedAgents(launch, attempt, launchers, os.environ, redactor)
        else:
            agents = ForkedAgents(launch, attempt)
        hangs = HangWatch(launch, attempt)
        return Coordinator(launch, attempt, agents, self._stops, losses, hangs).run()

    def _explain(self, result: Result, scheduler: Scheduler) -> tuple[Result, bool]:
        """Ask the scheduler why it signalled. Return the result, and whether it has requeued us."""
        why = scheduler.explain_signal(_kind(result))
        if why.kind == "cancelled" or shared_fs.exists(self._place.cancel):
            return replace(result, state="cancelled", failure=None), False
        return replace(result, failure=Failure(why.kind, STOP_MESSAGES[why.kind])), why.requeued

    def _requeue(self, kind: str, already: bool) -> bool:
        launch = self._launch
        budget = launch.preemption_requeues if kind == "preempted" else launch.time_limit_requeues
        if not isinstance(self._tracker, Scheduler) or self._spent(kind) > budget:
            return False
        return already or self._tracker.requeue()

    def _spent(self, budget: str, before: Attempt | None = None) -> int:
        """Count this submission's attempts under one of the names that `_budget_of` gives."""
        first = self._record.first_attempt
        attempts = [a for a in self._run.attempts() if a.number >= first and a != before]
        return [self._budget_of(attempt) for attempt in attempts].count(budget)

    def _budget_of(self, attempt: Attempt) -> str:
        with suppress(DamagedFile):
            if result := load_result(attempt.result):
                if result.replaced_by_spare:
                    return "spare"
                if result.failure and result.failure.role == NODE_CHECK:
                    return "check"
                return _kind(result) if _kind(result) in STOP_MESSAGES else "restart"
        # A batch job that left no result, and yet runs again, lost its nodes.
        return "preempted" if self._tracker.batch else "restart"


def _begin(launch: Launch, attempt: Attempt) -> None:
    shared_fs.make_folder(attempt.path.parent, parents=False)
    attempt.path.mkdir()
    save_launch(launch, attempt.launch)


def _is_superseded(place: SubmissionDir) -> bool:
    """Return whether the run was resumed because this job seemed lost, as after a long freeze."""
    return os.path.lexists(place.run.submission(place.number + 1).path)


def _is_deleted(place: SubmissionDir, job_id: str) -> bool:
    """Return whether the job's folder is gone, even if a sweep has made another in its place."""
    try:
        place.path.stat()
    except OSError as error:  # Any other error may be a file server's bad moment.
        return isinstance(error, FileNotFoundError)
    return claimant(place) not in (job_id, None)


def _kind(result: Result) -> str:
    return result.failure.kind if result.failure else ""


def main(folder: str) -> int:
    place = SubmissionDir(Path(folder))
    receive_secrets()
    try:
        record = load_record(place)
    except DamagedFile as error:
        OutcomeWriter(place).write(Result("failed", Failure("error", str(error))))
        return EXIT_STATUS["failed"]
    if record is None or shared_fs.exists(place.outcome):
        return 0
    tracker = find_backend(record.keeper)
    if not isinstance(tracker, JobTracker):
        return 0
    job_id = tracker.own_job_id()
    try:
        if not claim(place, job_id, process_job_id(os.getpid())):
            say("another job is running this submission")
            return 0
    except OSError as error:
        say(f"the run directory could not be written: {error.strerror}")
        return EXIT_STATUS["failed"]
    outcome = OutcomeWriter(place)
    result: Result | None = Result("cancelled")
    notice = EndNotice(place, record.private)
    try:
        if not (shared_fs.exists(place.cancel) or _is_superseded(place)):
            result = Driver(place, record, tracker).run()
    except (MeshwrightError, OSError) as error:
        result = Result("failed", Failure("error", str(error)))
    if result is None:
        return 0
    remove_private(record.private)
    if _is_deleted(place, job_id):  # To store the result would bring back a part of it.
        notice.send("failed", DELETED)
        return EXIT_STATUS["failed"]
    # A later submission goes on with the run, and tells of its end.
    is_ours_to_tell = not _is_superseded(place) and notice.claim()
    outcome.write(result)
    if is_ours_to_tell:
        notice.send(result.state, result.failure)
    return EXIT_STATUS[result.state]


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
