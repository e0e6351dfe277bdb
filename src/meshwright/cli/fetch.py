"""`mw fetch`."""

import click

from meshwright.base.rundir import find_run
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import json_option, print_result
from meshwright.remote.mirror import fetch_run


@click.command(cls=HelpCommand, examples=["mw fetch", "mw fetch latest checkpoints"])
@click.argument("run", required=False)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@json_option
def command(run: str | None, paths: tuple[str, ...], as_json: bool) -> None:
    """Copy a run's files from its ssh host or Kubernetes volume to this machine.

    PATH is a file, folder or pattern inside the run. Without one, everything is fetched. Only what
    has changed is copied. RUN is a run's folder, its id or a part of that, or a recipe's name. By
    default it is the latest run.
    """
    places = [str(place) for place in fetch_run(find_run(run), paths)]
    print_result(as_json, {"paths": places}, "\n".join(places))
