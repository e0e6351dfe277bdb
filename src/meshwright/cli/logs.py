"""`mw logs`."""

import click

from meshwright.base.errors import InputError, unknown
from meshwright.base.launch import load_launch
from meshwright.base.rundir import RunDir, find_run
from meshwright.cli.console import Console
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import notice
from meshwright.runs.follow import Lines, LogTail, follow, role_sizes
from meshwright.runs.state import read_status
from meshwright.runs.submit import SubmittedJob
from meshwright.views.status_text import status_text


@click.command(cls=HelpCommand, examples=["mw logs -f", "mw logs quickstart --rank 0 --raw"])
@click.argument("run", required=False)
@click.option("-f", "--follow", "following", is_flag=True, help="Keep printing until the run ends.")
@click.option("--role", metavar="ROLE", help="Print only the logs of this role of the recipe.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="Print only this rank's log.")
@click.option(
    "--attempt",
    type=click.IntRange(1),
    metavar="N",
    help="If the job was restarted, print from this start on. By default the last.",
)
@click.option("--raw", is_flag=True, help="Leave out the [role.rank] before each line.")
def command(
    run: str | None,
    following: bool,
    role: str | None,
    rank: int | None,
    attempt: int | None,
    raw: bool,
) -> None:
    """Print or follow the output of a run's processes.

    Ctrl-C leaves the job running. RUN is a run's folder, its id or a part of that, or a recipe's
    name. By default it is the latest run.
    """
    found = find_run(run)
    mirrored = found.remote.exists()
    if mirrored or any(place.address.exists() for place in found.submissions()[-1:]):
        known = read_status(found)
        if (known.unreachable if mirrored else known.state == "unknown") and not following:
            notice(f"warning: these logs may be incomplete: {known.detail}")
    last = max((each.number for each in found.attempts()), default=1)
    if attempt and attempt > last:
        raise InputError(f"{found.id} has no attempt {attempt}", remedy=f"Its last is {last}.")
    _check_selection(found, attempt or last, role, rank)
    job = SubmittedJob(found, attempt or last)
    console = Console(job, 1, prefix=not raw)
    reader = LogTail(found, job.first_attempt, role, rank)
    reader.every_rank |= not following

    if mirrored and not (following or known.unreachable):
        from meshwright.remote.mirror import ALL_LOGS, update_logs

        update_logs(found, ALL_LOGS if role is None and rank is None else reader.patterns())

    def show(lines: Lines) -> None:
        console.show(lines)
        if console.closed:
            raise click.exceptions.Exit

    try:
        if following:
            status = follow(job, show, console.say, reader)
        else:
            for lines in reader.read(final=True):
                show(lines)
    finally:
        console.clear()
    if following or not found.attempts():
        notice(status_text(status if following else read_status(found)))
    if following and status.unreachable:
        raise click.exceptions.Exit(1)


def _check_selection(run: RunDir, attempt: int, role: str | None, rank: int | None) -> None:
    if role is None and rank is None:
        return
    sizes = role_sizes(run.attempt(attempt))
    if not sizes:
        launch = load_launch(run.launch)
        sizes = {each.name: launch.world_size(each) for each in launch.roles}
    if role is not None and role not in sizes:
        raise unknown("role", role, sizes)
    size = sizes[role] if role else max(sizes.values())
    if rank is not None and rank >= size:
        raise InputError(f"there is no rank {rank}", remedy=f"The last is {size - 1}.")
