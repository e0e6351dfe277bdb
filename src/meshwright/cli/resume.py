"""`mw resume`."""

import click

from meshwright.base.rundir import find_run
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import json_option, notice, print_json
from meshwright.cli.watch import reporting_failed_start, watch
from meshwright.runs import control
from meshwright.views.status_text import status_text


@click.command(
    cls=HelpCommand, examples=["mw resume", "mw resume latest roles.train.gpus=4 --new-code"]
)
@click.argument("words", nargs=-1, metavar="[RUN] [KEY=VALUE]...")
@click.option(
    "--new-code",
    is_flag=True,
    help="Run your code as it is now, and not the copy that was made at the first start.",
)
@click.option("--undo", is_flag=True, help="Take back the last resume's changes; start nothing.")
@click.option("--detach", is_flag=True, help="Return once the job is submitted.")
@json_option
def command(
    words: tuple[str, ...], new_code: bool, undo: bool, detach: bool, as_json: bool
) -> None:
    """Start a run again, from its last checkpoint.

    KEY=VALUE changes a key of its recipe. RUN is a run's folder, its id or a part of that, or a
    recipe's name. By default it is the latest run.
    """
    named = bool(words) and ("=" not in words[0] or "/" in words[0].partition("=")[0])
    overrides = words[1:] if named else words
    if undo and (overrides or new_code):
        raise click.UsageError("--undo goes with neither KEY=VALUE nor --new-code")
    with reporting_failed_start(as_json):
        run = find_run(words[0] if named else None)
        if undo:
            status = control.undo(run, notice=notice)
            notice(status_text(status))
            if as_json:
                print_json(status.as_json())
            return
        job = control.resume(run, overrides, new_code=new_code, detach=detach, notice=notice)
    watch(job, detach=detach, as_json=as_json)
