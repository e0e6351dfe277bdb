"""What every command's output shares: `--json`, and notices on standard error."""

import json
from contextlib import suppress
from typing import Any

import click

_OWES_JSON = "meshwright.owes_json"
"""A key of click's context, true while `--json` was given and no document has been printed."""


def _note_json(context: click.Context, _: click.Parameter, asked: bool) -> bool:
    context.meta[_OWES_JSON] = asked
    return asked


json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    callback=_note_json,
    help="Print the result as one JSON document, and all else to stderr.",
)


def print_json(document: Any, indent: int | None = 1) -> None:
    text = json.dumps(document, indent=indent, allow_nan=False)
    click.get_current_context().meta[_OWES_JSON] = False
    click.echo(text)


def print_result(as_json: bool, document: Any, text: str) -> None:
    """Print a command's result, as its JSON document or as its text."""
    if as_json:
        print_json(document)
    else:
        click.echo(text)


def print_error(text: str) -> None:
    """Print an error and, under `--json`, make it the document unless one has been printed."""
    notice(f"error: {text}")
    if click.get_current_context().meta.get(_OWES_JSON):
        print_json({"error": text})


def notice(text: str) -> None:
    """Print to standard error, ignoring a failure to write there."""
    with suppress(OSError):
        click.echo(text, err=True)
