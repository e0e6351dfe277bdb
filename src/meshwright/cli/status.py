"""`mw status`."""

from __future__ import annotations

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.base.private import remove_orphaned_private
from meshwright.base.rundir import RunDir, find_run, is_run, list_runs, runs_root
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import json_option, print_result
from meshwright.runs.state import Status, read_statuses
from meshwright.views.status_text import status_text, statuses_text

if TYPE_CHECKING:
    from meshwright.report.standing import Standing

_LOCAL_EVERY_S, _SCHEDULER_EVERY_S = 2, 30


@click.command(cls=HelpCommand, examples=["mw status", "mw status latest --watch"])
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option("--watch", "-w", is_flag=True, help="Keep showing it until the runs have ended.")
@click.option(
    "--every",
    type=click.FloatRange(0.1, 86400),
    metavar="SECONDS",
    help="Watch at this interval. By default 2, or 30 under a scheduler.",
)
@json_option
def command(runs: tuple[str, ...], watch: bool, every: float | None, as_json: bool) -> None:
    """Show whether runs are queued, running or ended, and how far they have got.

    RUN is a run's folder, its id or a part of that, a recipe's name, `latest`, or a folder of runs.
    One run is shown in full, and several as a table. Without RUN, every run in ./runs is listed.
    """
    remove_orphaned_private()
    folders = {name: _runs_in(name) for name in runs}
    alone = len(runs) == 1 and not folders[runs[0]]
    named = [run for name in runs for run in folders[name] or [find_run(name)]]
    shown = ""
    while True:
        statuses = read_statuses(named or list_runs())
        document, text = _one(statuses[0]) if alone else _several(statuses)
        live = [status for status in statuses if not status.ended and status.state != "created"]
        if (watch or every) and shown and not as_json and sys.stdout.isatty():
            click.clear()
        if not ((watch or every) and live):
            print_result(as_json, document, text)
            return
        if text != shown or sys.stdout.isatty():
            click.echo(text + "\n", err=as_json)
        shown = text
        scheduled = any(status.scheduler_id for status in live)
        time.sleep(every or (_SCHEDULER_EVERY_S if scheduled else _LOCAL_EVERY_S))


def _runs_in(name: str) -> list[RunDir]:
    return [] if is_run(Path(name)) else list_runs(Path(name))


def _one(status: Status) -> tuple[dict[str, Any], str]:
    standing, stragglers = None, []
    if status.attempt:
        from meshwright.report.stragglers import read_stragglers

        standing, stragglers = _standing(status), read_stragglers(status.run)
    document = _json(status, standing) | {"stragglers": list(map(asdict, stragglers))}
    return document, status_text(status, standing, stragglers)


def _several(statuses: list[Status]) -> tuple[dict[str, Any], str]:
    """List runs. Only those that are running have their logs read."""
    standings = [_standing(status) if status.state == "running" else None for status in statuses]
    text = statuses_text(statuses, standings) if statuses else f"there are no runs in {runs_root()}"
    return {"runs": list(map(_json, statuses, standings))}, text


def _standing(status: Status) -> Standing | None:
    from meshwright.report.standing import read_standing

    return read_standing(status)


def _json(status: Status, standing: Standing | None) -> dict[str, Any]:
    return status.as_json() | {"progress": standing and asdict(standing)}
