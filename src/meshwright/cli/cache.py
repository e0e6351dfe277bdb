"""`mw cache`."""

from dataclasses import asdict

import click

from meshwright.base.files import cache_root
from meshwright.base.units import parse_duration
from meshwright.cli.help_page import HelpGroup
from meshwright.cli.output import json_option, print_result


@click.group(
    "cache",
    invoke_without_command=True,
    cls=HelpGroup,
    examples=["mw cache", "mw cache prune --older-than 30d --dry-run"],
)
@json_option
@click.pass_context
def command(ctx: click.Context, as_json: bool) -> None:
    """List or prune the cached models, data sets and other assets of recipes.

    They are kept under MESHWRIGHT_CACHE. Without a subcommand, they are listed.
    """
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_command, as_json=as_json)


@command.command("list", examples=["mw cache list --json"])
@json_option
def list_command(as_json: bool) -> None:
    """List the cached assets, and the runs that still need each."""
    from meshwright.assets.pruning import list_entries
    from meshwright.runs.state import live_runs
    from meshwright.views.cache_text import entries_text

    entries = list_entries(live_runs)
    document = {"root": str(cache_root()), "entries": [asdict(entry) for entry in entries]}
    print_result(as_json, document, entries_text(entries))


@command.command("prune", examples=["mw cache prune --older-than 30d --dry-run"])
@click.argument("names", nargs=-1, metavar="[ASSET_OR_KEY]...")
@click.option(
    "--older-than",
    type=parse_duration,
    default="0",
    metavar="DURATION",
    help="Remove only what has not been used for this long, such as 7d. By default any age.",
)
@click.option("--dry-run", is_flag=True, help="List what would be removed; remove nothing.")
@json_option
def prune_command(names: tuple[str, ...], older_than: float, dry_run: bool, as_json: bool) -> None:
    """Delete cached assets that no queued or running job needs.

    Unfinished downloads and builds are deleted too. Without names, so are cached plans.
    """
    from meshwright.assets.cache import AssetCache
    from meshwright.assets.pruning import kept_plans, prune
    from meshwright.runs.state import live_runs
    from meshwright.views.cache_text import pruned_text

    plans = [] if names else [str(path) for path in kept_plans(older_than)]
    unfinished = [str(path) for path in AssetCache.default().abandoned()]
    removed, spared = prune(live_runs, names, older_than_s=older_than, dry_run=dry_run)
    assets = {"removed": [*map(asdict, removed)], "spared": [*map(asdict, spared)]}
    text = pruned_text(removed, spared, unfinished, plans, dry_run)
    print_result(as_json, assets | {"plans": plans, "unfinished": unfinished}, text)
