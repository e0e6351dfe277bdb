"""`mw nodes`."""

import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import click

from meshwright.backends import find_backend
from meshwright.backends.bad_nodes import BadNodeList, listed_sites, lists_root
from meshwright.backends.interface import Scheduler
from meshwright.base.errors import InputError
from meshwright.base.launch import Target
from meshwright.base.units import parse_duration
from meshwright.cli.help_page import HelpGroup
from meshwright.cli.output import json_option, notice, print_result
from meshwright.cli.recipe_options import site_option
from meshwright.views.nodes_text import bad_nodes_text, health_text


@click.group(
    "nodes",
    invoke_without_command=True,
    cls=HelpGroup,
    examples=[
        "mw nodes",
        'mw nodes add gpu03 --for 7d --reason "slow disk"',
        "mw nodes check recipe.yaml",
    ],
)
@json_option
@click.pass_context
def command(ctx: click.Context, as_json: bool) -> None:
    """Keep the list of bad nodes that jobs leave out, or check nodes' health.

    Without a subcommand, the list is shown.
    """
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_command, as_json=as_json)


@command.command("list", examples=["mw nodes list --json"])
@json_option
def list_command(as_json: bool) -> None:
    """List the bad nodes, with each one's reason and time left."""
    lists = [BadNodeList(site) for site in listed_sites()]
    found = [(bad.site, node) for bad in lists for node in bad.nodes().values()]
    for damage in (text for bad in lists for text in bad.damaged):
        notice(damage)
    nodes = [{"cluster": site, **asdict(node)} for site, node in found]
    print_result(as_json, {"root": str(lists_root()), "nodes": nodes}, bad_nodes_text(found))


@command.command("add", examples=['mw nodes add gpu03 gpu04 --for 7d --reason "slow disk"'])
@click.argument("names", nargs=-1, required=True, metavar="NODE...")
@click.option(
    "--reason",
    default="added by hand",
    metavar="TEXT",
    help='What is wrong with them. By default "added by hand".',
)
@click.option(
    "--for",
    "duration_s",
    type=parse_duration,
    default=f"{Target.bad_node_s:.0f}",
    metavar="DURATION",
    help="How long to leave them out, such as 7d. By default a day.",
)
@click.option(
    "--cluster",
    metavar="NAME",
    help="The cluster, as `mw nodes` names it. By default this machine's.",
)
def add_command(
    names: tuple[str, ...], reason: str, duration_s: float, cluster: str | None
) -> None:
    """Leave nodes out of later jobs."""
    if duration_s <= 0:
        raise InputError("--for is zero", remedy="`mw nodes remove` takes a node off the list.")
    bad = BadNodeList(cluster or _this_site())
    for name in names:
        bad.add(name, reason, duration_s)
    click.echo(bad_nodes_text([(bad.site, node) for node in bad.nodes().values()]))


@command.command("remove", examples=["mw nodes remove gpu03"])
@click.argument("names", nargs=-1, required=True, metavar="NODE...")
@click.option(
    "--cluster", metavar="NAME", help="The cluster, as `mw nodes` names it. By default all."
)
def remove_command(names: tuple[str, ...], cluster: str | None) -> None:
    """Let later jobs use nodes again."""
    lists = [BadNodeList(site) for site in ([cluster] if cluster else listed_sites())]
    removed = {name for name in names for bad in lists if bad.remove(name)}
    if unlisted := [name for name in names if name not in removed]:
        raise InputError(f"not listed: {', '.join(unlisted)}", remedy="`mw nodes` shows the list.")


@command.command(
    "check", examples=["mw nodes check", "mw nodes check recipe.yaml cluster.nodes=16"]
)
@click.argument("recipe", required=False, type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@site_option
@json_option
def check_command(
    recipe: Path | None, overrides: tuple[str, ...], site: str | None, as_json: bool
) -> None:
    """Test the GPUs and links of this machine, or of a recipe's nodes.

    With a RECIPE, a job asks for its nodes and tests them, alone and in pairs. A bad node goes on
    the list. The recipe's own commands do not start.
    """
    if recipe is None:
        if site:
            raise InputError("--site needs a recipe", remedy="Write `mw nodes check RECIPE`.")
        _check_here(as_json)
        return
    from meshwright.cli.watch import reporting_failed_start, watch
    from meshwright.recipe.load import load_recipe
    from meshwright.runs.start import start_run

    only = ["node_check=only", "gate=null", "track=null"]
    with reporting_failed_start(as_json):
        job = start_run(load_recipe(recipe, [*overrides, *only], site=site), notice=notice)
    watch(job, as_json=as_json)


def _check_here(as_json: bool) -> None:
    from meshwright.agent.health import read_health
    from meshwright.compile.machine import present_devices

    present = present_devices(None, os.environ)
    health = read_health(present.vendor, present.count)
    print_result(as_json, asdict(health), health_text(health, present.count))
    sys.exit(1 if health.problems else 0)


def _this_site() -> str:
    for program, name in (("sbatch", "slurm"), ("qsub", "pbs"), ("kubectl", "kubernetes")):
        if shutil.which(program) and isinstance(scheduler := find_backend(name), Scheduler):
            return scheduler.site_name()
    raise InputError("found no Slurm, PBS or kubectl here", remedy="Name the site with --cluster.")
