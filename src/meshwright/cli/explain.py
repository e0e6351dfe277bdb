"""`mw explain`."""

from pathlib import Path
from typing import Any

import click

from meshwright.cli.output import json_option, notice, print_result
from meshwright.cli.recipe_options import RECIPE_SECTIONS, RecipeCommand, recipe_options


@click.command(
    "explain",
    cls=RecipeCommand,
    examples=[
        "mw explain recipe.yaml",
        "mw explain recipe.yaml roles.train cluster.nodes=4",
        "mw explain recipe.yaml --env --role train",
    ],
    sections=RECIPE_SECTIONS,
)
@recipe_options
@click.option("--env", is_flag=True, help="Print the whole environment of a role's first rank.")
@json_option
def command(
    recipe: Path, overrides: tuple[str, ...], options: dict[str, Any], env: bool, as_json: bool
) -> None:
    """Show each value of a recipe, with its file and line and what it overrode.

    A KEY without a value shows only that part of the recipe.
    """
    from meshwright.compile.explain import explain_environment, explain_recipe
    from meshwright.recipe.explain import one_line
    from meshwright.recipe.load import load_recipe

    keys = [item for item in overrides if "=" not in item]
    resolved = load_recipe(recipe, [item for item in overrides if "=" in item], **options)
    if env:
        variables, notices = explain_environment(resolved)
        variables = [x for x in variables if not keys or x.name in keys]
        for text in notices:
            notice(text)
        document = {"env": {x.name: {"value": x.value, "from": x.origin} for x in variables}}
        lines = [f"{x.name}={one_line(x.value)}  # {x.origin}" for x in variables]
        print_result(as_json, document, "\n".join(lines))
        return
    found = [item for key in keys or [""] for item in explain_recipe(resolved, key)]
    values = {"values": [item.as_json() for item in found]}
    print_result(as_json, values, "\n".join(item.text() for item in found))
