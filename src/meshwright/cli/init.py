"""`mw init`."""

from pathlib import Path

import click

from meshwright.cli.output import print_json
from meshwright.cli.recipe_options import RecipeCommand, passed_arguments


@click.command("init", cls=RecipeCommand)
@click.argument(
    "file", required=False, type=click.Path(path_type=Path), metavar="[FILE] [-- COMMAND...]"
)
@click.option("--schema", is_flag=True, help="Print the JSON Schema of recipes instead.")
def command(file: Path | None, schema: bool) -> None:
    """Write a first recipe, by default recipe.yaml, and a JSON Schema for editors."""
    if schema:
        from meshwright.recipe.reference import json_schema

        print_json(json_schema())
        return
    from meshwright.recipe.starter import write_starter

    recipe, schema_file = write_starter(file or Path("recipe.yaml"), passed_arguments())
    click.echo(f"Wrote {recipe} and {schema_file}. Next: mw run {recipe}")
