"""`mw fetch`."""

import click

from meshwright.base.rundir import find_run
from meshwright.cli.output import json_option, print_result
from meshwright.remote.mirror import fetch_run


@click.command()
@click.argument("run", required=False)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@json_option
def command(run: str | None, paths: tuple[str, ...], as_json: bool) -> None:
    """Copy the files of RUN, by default the latest, from its ssh host or Kubernetes volume.

    PATH is a file, folder or pattern inside the run, as in `mw fetch latest checkpoints`. Without
    one, everything is fetched. Only what has changed is copied.
    """
    places = [str(place) for place in fetch_run(find_run(run), paths)]
    print_result(as_json, {"paths": places}, "\n".join(places))
