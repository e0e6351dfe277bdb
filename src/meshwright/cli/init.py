"""`mw init`."""

from pathlib import Path

import click

from meshwright.base.errors import InputError
from meshwright.cli.documents import refuse_flags
from meshwright.cli.output import notice, print_json
from meshwright.cli.recipe_options import RecipeCommand, passed_arguments


@click.command(
    "init",
    cls=RecipeCommand,
    examples=[
        "mw init",
        "mw init -- python train.py --lr 1e-4",
        "mw init --from train.sh",
        "mw init --site",
    ],
)
@click.argument(
    "file", required=False, type=click.Path(path_type=Path), metavar="[FILE] [-- COMMAND...]"
)
@click.option(
    "--from",
    "job",
    type=click.Path(path_type=Path),
    metavar="JOB",
    help="Write a recipe that runs this script or engine's config. Its arguments go after --.",
)
@click.option(
    "--gpus",
    type=click.IntRange(1),
    metavar="N",
    help="With --from, how many GPUs the job has, if it does not say.",
)
@click.option(
    "--job",
    "choice",
    type=click.IntRange(1),
    metavar="N",
    help="With --from, which job is meant, in a script that starts several.",
)
@click.option(
    "--site",
    is_flag=True,
    help="Instead, describe this cluster in site.yaml, from what sinfo or qstat says.",
)
@click.option("--schema", is_flag=True, help="Instead, print the JSON Schema of recipes.")
def command(
    file: Path | None,
    job: Path | None,
    gpus: int | None,
    choice: int | None,
    site: bool,
    schema: bool,
) -> None:
    """Write a first recipe: the YAML file that tells `mw run` what to start, and where.

    FILE is recipe.yaml by default. A JSON Schema is written beside it, with which editors check and
    complete the keys.
    """
    if job:
        refuse_flags("--from", site=site or None, schema=schema or None)
    elif gpus or choice:
        raise InputError("--gpus and --job describe a job", remedy="Name it with --from.")
    if schema:
        from meshwright.recipe.reference import json_schema

        print_json(json_schema())
        return
    from meshwright.recipe.starter import write_new, write_starter

    if site:
        from meshwright.backends.survey import draft_site

        file = _in_folder(file, "site.yaml")
        file = file if file.suffix else file.with_suffix(".yaml")
        write_new(file, draft_site())
        click.echo(f"Wrote {file}. Check it, then: mw run RECIPE --site {file}")
        return
    from meshwright.compile.launching import starter_role

    file = _in_folder(file, "recipe.yaml")
    if job:
        from meshwright.runs.user_jobs.flags import JobFlags
        from meshwright.runs.user_jobs.recipe_writing import role_for

        flags = JobFlags(gpus=gpus, choice=choice, arguments=passed_arguments())
        role = role_for(job, flags, file.absolute().parent)
    else:
        role = starter_role(passed_arguments(), file.absolute().parent)
    recipe, schema_file = write_starter(file, role)
    if role.note:
        notice(role.note)
    click.echo(f"Wrote {recipe} and {schema_file}. Next: mw run {recipe}")


def _in_folder(file: Path | None, usual_name: str) -> Path:
    """Return the file to write, which has its usual name if none or only a folder is given."""
    file = file or Path()
    return file / usual_name if file.is_dir() else file
