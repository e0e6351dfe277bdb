"""The JOB argument: a file or a run, or a command after `--`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.cli.job_options import job_flags
from meshwright.cli.recipe_options import RecipeCommand, passed_arguments
from meshwright.spec.declaration import options_of
from meshwright.spec.layout import LAYOUT_KEYS, Pin
from meshwright.spec.options import JobOptions

if TYPE_CHECKING:
    from meshwright.runs.user_jobs.flags import JobFlags
    from meshwright.runs.user_jobs.user_job import UserJob

# A key that is also an option of the job, as `recompute` is, has its flag from there.
_JOB_KEYS = {each.name for each in options_of(JobOptions)}
LAYOUT_OPTIONS = [o for o in options_of(Pin) if o.name in LAYOUT_KEYS and o.name not in _JOB_KEYS]

job_choice = click.option(
    "--job",
    "choice",
    type=click.IntRange(1),
    metavar="N",
    help="Which job is meant, in a script that starts several.",
)


class JobCommand(RecipeCommand):
    """A command whose job may stand after `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args[:-1]:
            at = args.index("--")
            if Path(args[at + 1]).suffix in (".yaml", ".yml") and _has_no_job(self, ctx, args[:at]):
                return click.Command.parse_args(self, ctx, args)  # `--` only ends the options.
        return super().parse_args(ctx, args)


def _has_no_job(command: click.Command, ctx: click.Context, args: list[str]) -> bool:
    values = command.make_parser(ctx).parse_args(list(args))[0]
    return not isinstance(values.get("recipe"), str)


def names_a_job(flags: dict[str, Any]) -> bool:
    return bool(flags["recipe"] or passed_arguments())


def job_source(
    flags: dict[str, Any], gpus: int | None, layout: Pin | None = None
) -> "tuple[Path | list[str], JobFlags]":
    """Return the file, the run or the command that is the job, and what goes on top of it."""
    words = passed_arguments()
    on_top = replace(job_flags(flags, gpus), layout=layout or Pin(), choice=flags["choice"])
    if not flags["recipe"]:
        return words, on_top
    return flags["recipe"], replace(on_top, arguments=words)


def read_job_argument(
    flags: dict[str, Any], gpus: int | None, layout: Pin | None = None
) -> "UserJob | None":
    """Return the job that the command line names, or None if it has only flags."""
    if not names_a_job(flags):
        return None
    from meshwright.runs.user_jobs.reading import read_with_flags

    return read_with_flags(*job_source(flags, gpus, layout))
