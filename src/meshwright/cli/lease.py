"""`mw lease`."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import PurePath

import click

from meshwright.agent.guard import ProcessSpec, run_guarded
from meshwright.agent.leases import Lender, find_pool, listed_devices
from meshwright.base.errors import InputError
from meshwright.base.units import parse_duration
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import notice

_QUIET_WAIT_S = 1


@click.command(
    cls=HelpCommand,
    examples=[
        "mw lease eval -- python score.py",
        "mw lease --gpus 6,7 -n 2 --timeout 10m -- python score.py",
    ],
)
@click.argument("words", nargs=-1, metavar="[POOL] -- COMMAND...")
@click.option("--gpus", metavar="IDS", help="Borrow among these devices, such as 6,7.")
@click.option(
    "-n",
    "--count",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="How many devices to borrow. By default 1.",
)
@click.option(
    "--timeout",
    type=parse_duration,
    metavar="TIME",
    help="Stop waiting after this long, such as 10m. By default never.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    metavar="N",
    help="With --gpus, the most commands at once. By default one for each device.",
)
@click.option(
    "--run", metavar="RUN", help="The run that has the pool, when this is called from outside it."
)
def command(
    words: tuple[str, ...],
    gpus: str | None,
    count: int,
    timeout: float | None,
    concurrency: int | None,
    run: str | None,
) -> None:
    """Wait for a free GPU, run COMMAND on it, and exit with its status.

    Commands that share GPUs in this way take turns. POOL is one of the `pools` of a running recipe.
    Outside a run, list the GPUs with --gpus.
    """
    argv = words[1:] if gpus is None else words
    if not argv:
        raise InputError(
            "expected a pool or --gpus, and then a command",
            remedy="For example: mw lease eval -- python score.py",
        )
    if gpus is not None:
        lender = listed_devices([each.strip() for each in gpus.split(",")], concurrency)
    elif concurrency:
        raise InputError("a pool's concurrency is set in its recipe, not by --concurrency")
    else:
        lender = _pool(words[0], run)
    holder = f"a lease for {PurePath(argv[0]).name} (process {os.getpid()})"
    with lender.lend(count, timeout, guarded=True, holder=holder, on_wait=_announcer()) as held:
        status = run_guarded(
            ProcessSpec(argv, held.environment(os.environ), inherits=held.locks, foreground=True)
        )
    sys.exit(status)


def _announcer() -> Callable[[str], None]:
    """Return a function that says for whom we wait, once the wait is long enough to notice."""
    due, said = time.monotonic() + _QUIET_WAIT_S, ""

    def announce(waiting: str) -> None:
        nonlocal due, said
        if waiting != said and time.monotonic() >= due:
            due, said = time.monotonic() + _QUIET_WAIT_S, waiting
            notice(waiting)

    return announce


def _pool(name: str, run: str | None) -> Lender:
    if run is None:
        return find_pool(name)
    from meshwright.base.rundir import find_run
    from meshwright.runs.control import pools_here

    return find_pool(name, pools_here(find_run(run)))
