"""Showing a job while it runs, and how it ended. `mw run` and `resume` share it."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from types import FrameType
from typing import Any

import click

from meshwright.backends.interface import Outage, SchedulerError
from meshwright.backends.local import signal_driver
from meshwright.base.errors import MeshwrightError
from meshwright.cli.console import Console
from meshwright.cli.output import notice, print_json
from meshwright.runs.follow import LogTail, follow
from meshwright.runs.state import Failure, Status, read_status
from meshwright.runs.submit import SubmittedJob
from meshwright.views.run_summary import finish_run
from meshwright.views.status_text import status_text


def watch(job: SubmittedJob, *, detach: bool = False, as_json: bool = False) -> None:
    """Follow a job that we started, print how it ended, and exit with its status."""
    extra: dict[str, Any] = {}
    if detach:
        status, ok = job.queued or read_status(job.run), True
        notice(f"{job.run.id} is {status.state}; follow it with `mw logs -f {job.run.path}`")
        summary = "" if as_json else str(job.run.path)
    else:
        status = _follow_to_end(job, 2 if as_json else 1)
        summary, passed = f"The job goes on. Pick it up with `mw logs -f {job.run.path}`.", False
        if not status.unreachable:
            summary, passed, extra = finish_run(job.run)
        ok = passed and status.state == "succeeded"
        notice(status_text(status))
    try:
        if summary:
            click.echo(summary, err=as_json)
        if as_json:
            print_json(status.as_json() | extra)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(0 if ok else 1)


@contextmanager
def reporting_failed_start(as_json: bool) -> Iterator[None]:
    """Under `--json`, print a run's document if the block fails to start its job."""
    try:
        yield
    except MeshwrightError as error:
        if as_json:
            run = error.run if isinstance(error, SchedulerError) else None
            outcome: dict[str, Any] = {
                "state": "failed",
                "failure": asdict(Failure("error", str(error))),
            }
            if isinstance(error, Outage):  # The scheduler may have taken the job.
                outcome = {"state": "unknown", "failure": None}
            print_json({"run_dir": run and str(run.path), **outcome})
        raise


def _follow_to_end(job: SubmittedJob, descriptor: int) -> Status:
    sys.stdout.flush()
    console, reader = Console(job, descriptor), LogTail(job.run, job.first_attempt)
    with _forwarding_signals(job, console):
        status = follow(job, console.show, console.say, reader)
    console.clear()
    if reader.thinned:
        console.say("only the first and last rank of each role were shown; `mw logs` has all")
    return status


@contextmanager
def _forwarding_signals(job: SubmittedJob, console: Console) -> Iterator[None]:
    """Forward signals to a job on this machine. A scheduler's job is cancelled by Ctrl-C only."""
    presses = 0

    def forward(number: int, _: FrameType | None) -> None:
        nonlocal presses
        if job.driver and job.driver.poll() is None:
            signal_driver(job.driver.pid, number)
        if number != signal.SIGINT:
            return
        presses += 1
        if presses == 1:
            with suppress(OSError):
                os.write(2, b"\nstopping; Ctrl-C again will not wait\n")
        if job.driver is None:
            from meshwright.runs.control import cancel

            if presses > 1:
                raise click.Abort
            try:
                cancel(job.run)
            except MeshwrightError as error:
                console.say(str(error))

    numbers = [signal.SIGINT]
    if job.driver:
        numbers += [signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2]
        # Under nohup, a closed terminal is not meant to end the job.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
