"""Acting on a run that exists: cancelling it, resuming it, and borrowing from its pools."""

import socket
import time
from collections.abc import Sequence
from typing import Any, TypedDict

from meshwright.agent.journal import JournalReader
from meshwright.backends import find_backend
from meshwright.backends.interface import JobTracker, Outage
from meshwright.backends.records import recover_record
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import checking, write_document
from meshwright.base.json_types import from_json
from meshwright.base.launch import load_launch
from meshwright.base.private import remove_private
from meshwright.base.rundir import RunDir
from meshwright.runs.elsewhere import resume_elsewhere
from meshwright.runs.relocation import is_same_directory, submitted_from
from meshwright.runs.state import Status, read_status, status_from, tell_of_silent_end
from meshwright.runs.submit import Notice, SubmittedJob, submit

_UNSTARTED_S = 3
_SCHEDULER_GRACE_S = 10
"""PBS kills a deleted job's processes after this long by default, and Slurm after 30 s."""
_ANSWER_S = 10
_LEND_BY_ID = "Name the devices instead, as in `--gpus 6,7`."


class _Pool(TypedDict):
    ids: list[str]
    vendor: str
    variable: str


class _NodeEvent(TypedDict):
    host: str
    pools: dict[str, _Pool]


def cancel(run: RunDir, *, wait_s: float = 0) -> Status:
    """Stop a run, and wait up to `wait_s` for it to end. An ended run is left as it is."""
    if run.remote.exists():
        from meshwright.remote.mirror import act_on

        return status_from(run, act_on(run, "cancel", wait_s=wait_s))
    status = read_status(run)
    if status.ended or status.state == "created":
        return status
    place = run.submissions()[-1]
    record, _ = recover_record(place)
    # A local job reads the request itself, so no scheduler has to answer.
    unreachable = status.state == "unknown" and record is not None and record.keeper != "local"
    if record is None or status.job_id is None or unreachable:
        raise Outage(f"nothing was cancelled, since the run's state is unknown: {status.detail}")
    keeper, left_to_job = find_backend(record.keeper), False
    first_request = status.state == "running" and not place.cancel.exists()
    try:
        write_document(place.cancel, "cancel/1", {"time": time.time()})
        if isinstance(keeper, JobTracker):
            keeper.synchronise(place)
        if first_request and isinstance(keeper, JobTracker) and keeper.batch:
            left_to_job = _stops_by_itself(run, keeper)
    finally:  # The job must be cancelled even if the disk is full.
        if isinstance(keeper, JobTracker) and not left_to_job:
            keeper.cancel_submission(status.job_id, place)
    remove_private(record.private)
    # A job that has not started has no ranks to wait for, and would now end as it starts.
    deadline = time.monotonic() + (wait_s if place.claim.exists() else min(wait_s, _UNSTARTED_S))
    pause_s = 0.02
    while not (status := read_status(run)).ended and time.monotonic() < deadline:
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 2)
    tell_of_silent_end(status, lambda _: None)
    return status


def _stops_by_itself(run: RunDir, keeper: JobTracker) -> bool:
    """Wait for a batch job to act on the cancel request, and return whether it did.

    Only a job whose ranks may need long to save is waited for. Its scheduler would kill them.
    """
    try:
        attempt = run.attempts()[-1]
        launch = load_launch(attempt.launch)
    except (IndexError, InputError):
        return False
    built_in = any("meshwright.workloads." in word for role in launch.roles for word in role.argv)
    if not (built_in or launch.grace_s > _SCHEDULER_GRACE_S):
        return False
    orders, deadline = JournalReader(attempt.orders), time.monotonic() + _ANSWER_S
    while time.monotonic() < deadline:
        if any(order["kind"] == "stop" for order in orders.read()):
            return True
        time.sleep(0.2)
        keeper.synchronise(run.submissions()[-1])
    return False


def resume(
    run: RunDir,
    overrides: Sequence[str] = (),
    *,
    new_code: bool = False,
    detach: bool = False,
    notice: Notice = lambda _: None,
) -> SubmittedJob:
    """Make a new attempt in the same directory, from the recorded launch or a changed recipe.

    With `new_code`, frozen code is first updated from the checkout. If the run's job is still
    queued or running, that job is returned and nothing is submitted.
    """
    if run.remote.exists():
        return resume_elsewhere(run, overrides, new_code, notice)
    if is_same_directory(run, original := submitted_from(run)):
        run = original  # Its stored paths still hold.
    status = read_status(run)
    if status.state == "unknown" and not status.in_doubt:
        raise Outage(f"nothing was submitted, since the run's state is unknown: {status.detail}")
    if status.state in ("queued", "running", "unknown"):
        if overrides or new_code:
            raise MeshwrightError(f"{run.id} has not ended", remedy="Cancel it first.")
        return submit(load_launch(run.launch), run, detach=detach, notice=notice)
    if status.state == "succeeded" and not (overrides or new_code):
        notice(f"{run.id} has already succeeded, so nothing was started")
        return SubmittedJob(run, (status.attempt or 0) + 1)
    from meshwright.runs.resume.apply import resuming

    with resuming(run, overrides, new_code=new_code, notice=notice) as ready:
        return submit(
            ready.launch, run, secrets=ready.secrets, detach=detach, notice=notice, again=True
        )


def undo(run: RunDir, *, notice: Notice = lambda _: None) -> Status:
    """Undo the last resume's changes, and restore the state that the run had before them."""
    if run.remote.exists():
        from meshwright.remote.mirror import act_on, reopen

        reopen(run)
        return status_from(run, act_on(run, "undo", notice))
    from meshwright.runs.resume.apply import undo_change

    status = read_status(run)
    if not (status.ended or status.state == "created"):
        raise MeshwrightError(f"{run.id} has not ended", remedy="Cancel it first.")
    undo_change(run, notice)
    return read_status(run)


def pools_here(run: RunDir) -> dict[str, Any]:
    """Return the devices that a run's pools have on this host, for `leases.find_pool`."""
    pools: dict[str, Any] = {}
    for attempt in run.attempts()[-1:]:
        for node in range(load_launch(attempt.launch).nodes):
            events = JournalReader(attempt.events(node)).read(fresh=True)
            for event in (each for each in events if each["kind"] == "node"):
                with checking(attempt.events(node), _LEND_BY_ID):
                    from_json(_NodeEvent, event)
                if event["host"] == socket.gethostname():
                    pools |= {name: pool for name, pool in event["pools"].items() if pool["ids"]}
    if not pools:
        raise InputError(f"{run.id} has no pool on this host", remedy=_LEND_BY_ID)
    return pools
