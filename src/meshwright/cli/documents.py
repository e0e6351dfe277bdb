"""Options that name files, the checks between options, and writing to a file or standard output."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import click

from meshwright.base.errors import InputError
from meshwright.base.files import write_atomic

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


def csv_option(help: str) -> Callable[[Any], Any]:
    """Return the `--csv` option. Its value is optional, so it must not swallow an input's name."""

    def check(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
        if path and path.is_file() and path.stat().st_size and path.suffix.lower() != ".csv":
            remedy = "Name a .csv file or, for standard output, put --csv last."
            raise InputError("--csv would overwrite this file", file=path, remedy=remedy)
        return path

    return click.option(
        "--csv",
        type=OUTPUT,
        is_flag=False,
        flag_value="-",
        metavar="[FILE]",
        callback=check,
        help=help,
    )


def check_outputs(
    outputs: Sequence[Path | None], inputs: Sequence[str | Path | None], as_json: bool = False
) -> None:
    """Refuse to write over an input, or to mix two documents on standard output."""
    paths = [path for path in outputs if path]
    if sum(str(path) == "-" for path in paths) + as_json > 1:
        raise InputError("only one document can go to standard output")
    for path, other in product(paths, map(Path, filter(None, inputs))):
        linked = path.exists() and other.exists() and path.samefile(other)
        if linked or (str(path) != "-" and path.resolve() == other.resolve()):
            message = "this command uses it for something else, so it would be overwritten"
            raise InputError(message, file=path, remedy="Name another file.")


def refuse_flags(mode: str, remedy: str = "Leave one of them out.", /, **flags: object) -> None:
    """Refuse the first of `flags` that was given, since it has no meaning with `mode`."""
    for name, value in flags.items():
        if value not in (None, ()):
            flag = "a recipe" if name == "recipe" else f"--{name.replace('_', '-')}"
            raise InputError(f"{flag} has no meaning with {mode}", remedy=remedy)


def write_output(path: Path, text: str) -> None:
    if str(path) == "-":
        click.echo(text, nl=False)
    elif path.exists() and not path.is_file():
        path.write_text(text)  # A pipe or a device must not be replaced.
    else:
        write_atomic(path, text)
