"""What every command that reads a recipe takes: overrides, variables, a site, and `-- ARGS`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from meshwright.cli.help_page import HelpCommand

RECIPE_SECTIONS = {"Reading the recipe": "--site -e --role --offline --refresh"}
_ARGS = "meshwright.args"

site_option = click.option(
    "--site",
    metavar="SITE",
    help="The cluster's description: a site file, or a shipped name such as slurm-nvidia.",
)


class RecipeCommand(HelpCommand):
    """Keeps what follows `--` apart from the overrides, which click would run together."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_ARGS] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


def passed_arguments() -> list[str]:
    return list(click.get_current_context().meta.get(_ARGS, ()))


def recipe_options(function: Callable[..., None]) -> Callable[..., None]:
    """Give a `RecipeCommand` the parameters `recipe`, `overrides` and `options`.

    All three are for `recipe.load.read_recipe(recipe, overrides, **options)`.
    """

    @click.argument("recipe", type=click.Path(path_type=Path))
    @click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]... [-- ARGS...]")
    @click.option(
        "-e",
        "variables",
        multiple=True,
        metavar="NAME=VALUE",
        help="Set an environment variable for the job. It can be repeated.",
    )
    @site_option
    @click.option(
        "--role",
        metavar="ROLE",
        help="The role whose command gets the ARGS, if the recipe has several.",
    )
    @click.option(
        "--offline",
        is_flag=True,
        help="Download nothing: take models and data from the cache or this machine.",
    )
    @click.option(
        "--refresh",
        is_flag=True,
        help="Check whether cached models and data have changed at their source.",
    )
    @wraps(function)
    def command(*, variables: tuple[str, ...], **parameters: Any) -> None:
        from meshwright.recipe.overrides import parse_assignments

        options = {name: parameters.pop(name) for name in ("site", "role", "offline", "refresh")}
        options["env"] = parse_assignments(variables)
        options["args"] = passed_arguments()
        function(options=options, **parameters)

    return command
