"""The options that say how to read a log, shared by `mw report` and `mw gate`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from meshwright.base.errors import InputError
from meshwright.measure.dialects import choose_dialect
from meshwright.measure.metrics import Steps

OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


def _window(_: click.Context, __: click.Parameter, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    first, colon, last = text.partition(":")
    try:
        window = float(int(first or 0)), float(int(last) if last else "inf")
    except (ValueError, OverflowError):
        window = (1, 0)
    if not colon or window[0] > window[1]:
        raise click.BadParameter(f"{text!r} is no range of steps, such as 101:200 or 101:")
    return window


def log_options(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the parameter `options`, for `load_report`."""

    @click.option(
        "--warmup",
        type=click.IntRange(0),
        metavar="N",
        help="Leave out the first N records [found from their times].",
    )
    @click.option(
        "--window", callback=_window, metavar="FIRST:LAST", help="Measure these step numbers only."
    )
    @click.option("--dialect", metavar="ENGINE", help="The log's format [detected].")
    @click.option(
        "--pattern", metavar="REGEX", help="Your own format, with groups such as (?P<step>...)."
    )
    @click.option("--role", metavar="ROLE", help="The role of a run to measure [the main one].")
    @wraps(function)
    def command(**given: Any) -> None:
        options = {
            "which": Steps(given.pop("warmup"), given.pop("window")),
            "dialect": choose_dialect(given.pop("dialect"), given.pop("pattern")),
            "role": given.pop("role"),
        }
        function(options=options, **given)

    return command


def check_outputs(outputs: list[Path | None], inputs: list[str], as_json: bool) -> None:
    """Refuse to write over an input, or to mix two documents on standard output."""
    paths = [path for path in outputs if path]
    if sum(str(path) == "-" for path in paths) + as_json > 1:
        raise InputError("only one document can go to standard output")
    for path in paths:
        if path.exists() and any(Path(name).exists() and path.samefile(name) for name in inputs):
            raise InputError("this is an input, and would be overwritten", file=path)


def write_output(path: Path, text: str) -> None:
    from meshwright.base.files import write_atomic

    if str(path) == "-":
        click.echo(text, nl=False)
    elif path.exists() and not path.is_file():
        path.write_text(text)  # A pipe or a device must not be replaced.
    else:
        write_atomic(path, text)
