"""`mw cancel`."""

import click

from meshwright.base.rundir import find_run
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import json_option, print_result
from meshwright.runs.control import cancel
from meshwright.views.status_text import cancelled_text

_WAIT_S = 60


@click.command(cls=HelpCommand, examples=["mw cancel", "mw cancel quickstart --no-wait"])
@click.argument("run", required=False)
@click.option("--no-wait", is_flag=True, help="Return without waiting for the ranks to end.")
@json_option
def command(run: str | None, no_wait: bool, as_json: bool) -> None:
    """Stop a queued or running job.

    Its processes get SIGTERM, and then SIGKILL after the recipe's grace period. RUN is a run's
    folder, its id or a part of that, or a recipe's name. By default it is the latest run.
    """
    status = cancel(find_run(run), wait_s=0 if no_wait else _WAIT_S)
    print_result(as_json, status.as_json(), cancelled_text(status))
