"""`mw run`."""

import gc
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.base.errors import InputError, unknown
from meshwright.cli.documents import FOLDER
from meshwright.cli.output import json_option, notice, print_json, print_result
from meshwright.cli.recipe_options import RECIPE_SECTIONS, RecipeCommand, recipe_options

if TYPE_CHECKING:
    from meshwright.recipe.load import Resolved


@click.command(
    "run",
    cls=RecipeCommand,
    examples=[
        "mw run examples/quickstart.yaml",
        "mw run job.yaml --site site.yaml cluster.nodes=4 --dry-run",
        "mw run job.yaml --detach -- --lr 1e-4",
    ],
    sections={"Starting the job": "--dry-run --detach --out --debug-rank", **RECIPE_SECTIONS},
)
@recipe_options
@click.option("--out", type=FOLDER, help="Where to make the run's directory. By default ./runs.")
@click.option("--dry-run", is_flag=True, help="Print what would be submitted, and start nothing.")
@click.option("--detach", is_flag=True, help="Return once the job is submitted.")
@click.option(
    "--debug-rank",
    metavar="[ROLE.]RANK",
    help="Stop at `breakpoint()` in this rank only. By default ranks take turns at the terminal.",
)
@json_option
def command(
    recipe: Path,
    overrides: tuple[str, ...],
    options: dict[str, Any],
    out: Path | None,
    dry_run: bool,
    detach: bool,
    debug_rank: str | None,
    as_json: bool,
) -> None:
    """Check a recipe, start its job, and follow it to its end.

    RECIPE is a YAML file, such as `mw init` writes. KEY=VALUE overrides one of its keys. ARGS are
    appended, untouched, to the job's command; `_env_NAME=VALUE` among them sets a variable.
    """
    from meshwright.cli.watch import reporting_failed_start, watch
    from meshwright.recipe.load import read_recipe
    from meshwright.runs.elsewhere import with_its_variables
    from meshwright.runs.start import start_run

    with reporting_failed_start(as_json):
        source = read_recipe(recipe, overrides, **options)
        far_side_renders = dry_run and _is_connected(source.ssh_host())
        resolved = with_its_variables(source, login=not dry_run).resolve()
        if far_side_renders:
            from meshwright.remote.requests import rehearse_remotely

            print_result(as_json, *rehearse_remotely(resolved, out, notice))
            return
        if dry_run:
            _dry_run(resolved, out, as_json)
            return
        _offer_terminal(resolved, debug_rank, detach)
        job = start_run(resolved, out=out, detach=detach, notice=notice)
    gc.freeze()  # Collecting pydantic's objects at exit would take a tenth of a short run's time.
    watch(job, detach=detach, as_json=as_json)


def _offer_terminal(resolved: "Resolved", rank: str | None, detach: bool) -> None:
    from meshwright.agent.terminal import offer_terminal

    role, _, number = (rank or "0").rpartition(".")
    if not number.isdecimal():
        raise InputError(f"--debug-rank is {rank!r}", remedy="Give a rank, such as 3 or train.3.")
    if role and role not in resolved.recipe.roles:
        raise unknown("role", role, resolved.recipe.roles)
    if resolved.recipe.cluster.ssh:
        if rank:
            remedy = "Log in there, and run it with cluster.ssh=null."
            raise InputError("--debug-rank does not reach through cluster.ssh", remedy=remedy)
        return
    if (detach or not offer_terminal(rank or "")) and rank:
        raise InputError(
            "--debug-rank needs a terminal as standard input",
            remedy="Run `mw run` in the foreground, without --detach.",
        )


def _is_connected(host: str) -> bool:
    """Return whether a far side can render a dry run, which never logs in."""
    if not host:
        return False
    from meshwright.transport.ssh import Ssh

    if Ssh(host).is_open():
        return True
    notice(f"This dry run has this machine's paths and variables, until `mw connect {host}`.")
    return False


def _dry_run(resolved: "Resolved", out: Path | None, as_json: bool) -> None:
    from meshwright.runs.start import dry_run
    from meshwright.views.launch_text import launch_json, launch_text

    compiled, submission = dry_run(resolved, out=out)
    for text in compiled.notices:
        notice(text)
    if as_json:
        print_json(launch_json(compiled, submission))
    else:
        click.echo(os.fsencode(launch_text(compiled, submission)))
