"""What every command's output shares: `--json`, and notices on standard error."""

import json
from typing import Any

import click

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document; all else goes to stderr."
)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=1, allow_nan=False))


def notice(text: str) -> None:
    click.echo(text, err=True)
