"""Handing a launch to its backend, exactly once."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from meshwright.agent.results import Failure, Result, save_result
from meshwright.backends import find_backend
from meshwright.backends.bad_nodes import without_bad_nodes
from meshwright.backends.interface import (
    Outage,
    QueueFull,
    Refused,
    Scheduler,
    SchedulerError,
    Submission,
)
from meshwright.backends.local import process_job_id, start_here
from meshwright.backends.queues import choose_queue
from meshwright.backends.ray_services import TOKEN, starts_ray, with_ray_services
from meshwright.backends.records import (
    SubmissionRecord,
    abandon,
    claimant,
    recover_record,
    save_record,
)
from meshwright.backends.reservation import await_arrival, devices_needed_here
from meshwright.base.errors import MeshwrightError
from meshwright.base.files import write_atomic
from meshwright.base.launch import Launch, save_launch
from meshwright.base.private import remove_orphaned_private, remove_private, write_private
from meshwright.base.rundir import RunDir, SubmissionDir
from meshwright.base.secrets import Redactor, secrets_in
from meshwright.base.shared_fs import make_folder
from meshwright.base.streams import open_standard_streams
from meshwright.compile.machine import whole_machine_mask
from meshwright.runs.state import Status, read_status

__all__ = ["QueueFull", "Submission", "SubmittedJob", "render", "submit"]

Notice = Callable[[str], None]
_LONGEST_PAUSE_S = 60
_remove_orphans_once = cache(remove_orphaned_private)  # Not for every point of a sweep.


@dataclass(frozen=True)
class SubmittedJob:
    """A run that has been submitted, for `follow` to wait for."""

    run: RunDir
    first_attempt: int = 1
    driver: "subprocess.Popen[bytes] | None" = None
    """Set if this process started the job on this machine."""
    queued: Status | None = None
    """Set if this process has just queued the job, which saves a query to the scheduler."""


def render(launch: Launch, run: RunDir, number: int = 1) -> Submission:
    """Return exactly what `submit` would hand over. It needs no scheduler and writes nothing."""
    submission = find_backend(launch.target.backend).render(launch, run.submission(number))
    driven = with_ray_services(launch)
    backend = find_backend(driven.target.backend)
    return replace(
        submission, launchers=backend.launchers(driven, run.attempt(1), submission.private)
    )


def submit(
    launch: Launch,
    run: RunDir,
    *,
    secrets: Mapping[str, str] | None = None,
    detach: bool = False,
    wait: bool = True,
    notice: Notice = lambda _: None,
    again: bool = False,
) -> SubmittedJob:
    """Start a run, or adopt it if it has been submitted already, even by a call that crashed.

    `secrets` adds to those in our environment. Unless detached, a job on this machine ends with
    this process. At a queue's limit we wait or, without `wait`, raise QueueFull. With `again`, a
    run that has ended gets a new submission.
    """
    if run.remote.exists():
        raise MeshwrightError(f"{run.id} mirrors a run on another machine", remedy="Use `resume`.")
    if sys.platform != "linux" and not launch.target.kubernetes:
        raise MeshwrightError(
            "jobs run on Linux only",
            remedy="Set cluster.ssh to a Linux machine. Plans and dry runs work anywhere.",
        )
    _remove_orphans_once()
    open_standard_streams()
    pause_s, last_message = 1.0, ""
    while True:
        number = _next_submission(run, again)
        if number is None:
            record, _ = recover_record(run.submissions()[-1])
            return SubmittedJob(run, record.first_attempt if record else 1)
        try:
            submission = render(launch, run, number)
            if submission.keeper != "local":
                queued, notices = without_bad_nodes(launch)
                submission = submission if queued is launch else render(queued, run, number)
                for text in () if last_message else notices:
                    notice(text)
            if submission.private and submission.keeper == "local":
                notice("running inside this allocation; cluster.allocation=new would submit a job")
            return hand_over(launch, submission, secrets or {}, detach, notice=notice)
        except FileExistsError:  # Another process got there first.
            again = False
        except QueueFull as full:
            if not wait:
                raise
            if full.message != last_message:
                notice(f"waiting for room in the queue: {full.message}")
            last_message = full.message
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)


def _next_submission(run: RunDir, again: bool) -> int | None:
    """Return the number of the submission to make, or None if the last one is still valid."""
    while submissions := run.submissions():
        started = claimant(submissions[-1])
        status = read_status(run)
        if status.state == "created" or (again and status.state == "lost" and not started):
            # Its job may yet turn up in the queue, and must then not run beside the next one.
            if abandon(submissions[-1]):
                return submissions[-1].number + 1
        elif not status.in_doubt:
            return submissions[-1].number + 1 if again and status.ended else None
        time.sleep(0.2)
    return 1


def hand_over(
    launch: Launch,
    submission: Submission,
    given: Mapping[str, str],
    detach: bool,
    budgets_from: int = 0,
    notice: Notice = lambda _: None,
) -> SubmittedJob:
    """Send a rendered submission. Its restarts count from the attempt `budgets_from`, if given."""
    place, run = submission.place, submission.place.run
    save_launch(launch, run.launch)
    secrets = secrets_in(os.environ, launch.secrets) | dict(given)
    if starts_ray(launch):
        secrets[TOKEN] = os.urandom(32).hex()
    plain = {name: value for name, value in os.environ.items() if name not in secrets}
    plain.pop("LD_PRELOAD", None)  # So that agents can keep one that a set-up line exports.
    if needed := devices_needed_here(launch):
        plain |= whole_machine_mask(launch.vendor, needed, os.environ)
    keeper = find_backend(submission.keeper)
    carried: dict[str, str] = {}
    if isinstance(keeper, Scheduler):
        _check_job_limit(keeper, launch)
        plain, carried = keeper.environment(launch, plain)
    private = submission.private if secrets or carried else None
    first_attempt = budgets_from or run.last_attempt_number() + 1
    record = SubmissionRecord(
        launch.target.backend,
        keeper.name,
        submission.queue,
        time.time(),
        first_attempt,
        process_job_id(os.getpid()),
        str(private or ""),
    )
    make_folder(place.path.parent)
    place.path.mkdir()
    write_atomic(run.script, submission.script, 0o777)
    save_record(record, place)
    driver = None
    try:
        if private:
            write_private(private, place.path, secrets, carried)
        if isinstance(keeper, Scheduler) and keeper.carries_secrets:
            job_id = keeper.send_with_secrets(submission, secrets, carried, notice)
        elif isinstance(keeper, Scheduler):
            job_id = keeper.send(submission, plain)
        else:
            driver = start_here(submission, plain, {} if private else secrets, detach)
            job_id = process_job_id(driver.pid)
    except MeshwrightError as error:
        error.message = Redactor(secrets, launch.secrets).text(error.message)
        _record_failure(error, record, place)
        raise
    with suppress(OSError):  # The job is on its way, and can be found without its id.
        save_record(replace(record, job_id=job_id), place)
    if driver:
        if detach:
            await_arrival(launch, place, driver)
        return SubmittedJob(run, first_attempt, driver)
    queued = Status(run, "queued", record.backend, job_id, record.queue, submitted=record.time)
    return SubmittedJob(run, first_attempt, queued=queued)


def _check_job_limit(scheduler: Scheduler, launch: Launch) -> None:
    """Enforce the queue's `max_jobs` here, since some schedulers drop a job past it silently."""
    queue = choose_queue(launch.target, launch.nodes_requested)
    with suppress(Outage):
        if queue.max_jobs and len(scheduler.own_jobs(queue.name)) >= queue.max_jobs:
            raise QueueFull(f"{queue.name} takes {queue.max_jobs} of your jobs at a time")


def _record_failure(error: MeshwrightError, record: SubmissionRecord, place: SubmissionDir) -> None:
    if isinstance(error, SchedulerError):
        error.run = place.run
    if isinstance(error, Outage):
        save_record(replace(record, sender="", time=time.time()), place)
        error.remedy = (
            "The job may have been taken all the same. Once the scheduler answers, "
            f"`mw resume {place.run.path}` finds it, or submits it if it is not there."
        )
        return
    remove_private(record.private)
    if isinstance(error, Refused):
        save_result(Result("failed", Failure("error", error.message)), place.outcome)
    else:
        shutil.rmtree(place.path)
