"""Writing a command's documents to files, pipes or standard output."""

from pathlib import Path

import click

from meshwright.base.errors import InputError
from meshwright.base.files import write_atomic

OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


def check_outputs(outputs: list[Path | None], inputs: list[str], as_json: bool) -> None:
    """Refuse to write over an input, or to mix two documents on standard output."""
    paths = [path for path in outputs if path]
    if sum(str(path) == "-" for path in paths) + as_json > 1:
        raise InputError("only one document can go to standard output")
    for path in paths:
        if path.exists() and any(Path(name).exists() and path.samefile(name) for name in inputs):
            raise InputError("this is an input, and would be overwritten", file=path)


def write_output(path: Path, text: str) -> None:
    if str(path) == "-":
        click.echo(text, nl=False)
    elif path.exists() and not path.is_file():
        path.write_text(text)  # A pipe or a device must not be replaced.
    else:
        write_atomic(path, text)
