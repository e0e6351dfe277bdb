import click

from meshwright.base.errors import MeshwrightError
from meshwright.base.rundir import find_run
from meshwright.cli.output import json_option, notice
from meshwright.cli.watch import print_not_started, watch
from meshwright.runs.control import resume


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [KEY=VALUE]...")
@click.option("--detach", is_flag=True, help="Return once it is submitted.")
@json_option
def command(words: tuple[str, ...], detach: bool, as_json: bool) -> None:
    """Start RUN again, by default the latest, with its checkpoints in place.

    KEY=VALUE changes its recipe, as in `mw resume latest roles.train.gpus=4`.
    """
    named = bool(words) and ("=" not in words[0] or "/" in words[0].partition("=")[0])
    try:
        run = find_run(words[0] if named else None)
        job = resume(run, words[1:] if named else words, detach=detach, notice=notice)
    except MeshwrightError as error:
        if as_json:
            print_not_started(error)
        raise
    watch(job, detach=detach, as_json=as_json)
