"""`mw estimate`."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.base.errors import InputError
from meshwright.cli.documents import FILE, refuse_flags
from meshwright.cli.job_argument import LAYOUT_OPTIONS, JobCommand, job_choice, read_job_argument
from meshwright.cli.job_options import (
    JOB_SECTIONS,
    declared_flags,
    given_options,
    job_options,
    read_request,
)
from meshwright.cli.output import json_option, notice, print_json, print_result
from meshwright.cost.frameworks import framework_key
from meshwright.cost.rl.engines import RL_ENGINES
from meshwright.cost.switches import Switches
from meshwright.spec.declaration import options_of
from meshwright.spec.layout import MAX_DEGREE, Pin
from meshwright.spec.profile import load_profile
from meshwright.views.table import csv_text

if TYPE_CHECKING:
    from meshwright.runs.user_jobs.user_job import UserJob


@click.command(
    "estimate",
    cls=JobCommand,
    examples=[
        "mw estimate train.sh",
        "mw estimate --gpus 16 -- axolotl train qlora.yaml",
        "mw estimate --model llama-3-70b --gpus 64 --tp 4 --pp 4 --vpp 5",
        "mw estimate --runs runs.csv > predictions.csv",
    ],
    sections={
        **JOB_SECTIONS,
        "Overriding the framework": "--framework --etp --sequence-parallel --flash-attention",
    },
)
@job_options
@job_choice
@click.option(
    "--gpus",
    type=click.IntRange(1, MAX_DEGREE),
    metavar="N",
    help="How many GPUs. By default as many as the layout needs, or one node.",
)
@declared_flags([*LAYOUT_OPTIONS, *options_of(Switches)])
@click.option(
    "--framework",
    metavar="NAME",
    help="Predict for this framework, such as megatron. By default the engine's.",
)
@click.option(
    "--call",
    metavar="NAME",
    help="Estimate only this stage of an RL step, such as actor_train. By default all.",
)
@click.option(
    "--runs", type=FILE, help="Estimate each row of a CSV table of jobs, and print a CSV."
)
@json_option
def command(runs: Path | None, as_json: bool, **flags: Any) -> None:
    """Predict a job's step time and memory, and say whether it fits.

    JOB is a shell or sbatch script, an engine's config, a log, a run or a recipe. Scripts are read,
    never run. After --, give a script's arguments, or a command in place of JOB. Flags override
    what JOB says, and KEY=VALUE sets a script's variable, an engine's setting or a recipe's key.
    The defaults below hold where neither says anything.

    For a recipe or --model, the planner chooses the layout. With any layout flag, dp takes the GPUs
    that the other degrees leave, and ZeRO, micro-batch and recomputation are the fastest that fit.
    """
    if runs:
        _table(runs, flags, as_json)
        return
    from meshwright.runs.estimating import estimate_request, gpus_for
    from meshwright.views.estimate_text import estimates_json, estimates_text

    gpus, framework = flags.pop("gpus"), flags.pop("framework")
    switches = {name: int(value) for name, value in given_options(Switches, flags).items()}
    how = {"only": flags.pop("call"), "framework": framework, "switches": switches}
    written = Pin(**{option.name: flags[option.name] for option in LAYOUT_OPTIONS})
    if written.fsdp_group and written.zero is None:
        written = replace(written, zero=3)
    if written.fsdp_group and written.zero == 0:
        raise InputError("--fsdp-group has no meaning with --zero 0", remedy="Leave one out.")
    is_known = not framework or framework.lower() in ("generic", *RL_ENGINES)
    if not (is_known or framework_key(framework)):
        notice(f"The framework {framework!r} is not known, so the generic constants are used.")
    if user_job := read_job_argument(flags, gpus, written):
        _estimate_job(user_job, how, as_json)
        return
    request = read_request(flags, gpus)
    if not gpus:
        request = read_request(flags, gpus_for(written, request.job.cluster.gpus))
    found = estimate_request(request, written, **how)
    print_result(as_json, estimates_json(found), estimates_text(found))


def _estimate_job(user_job: "UserJob", how: dict[str, Any], as_json: bool) -> None:
    """Print what was read and then its estimate, or the error of a job that cannot start."""
    from meshwright.views.estimate_text import estimates_json
    from meshwright.views.user_job_text import (
        job_estimate_text,
        refused_json,
        user_job_json,
        user_job_text,
    )

    try:
        found = user_job.estimate(**how)
    except InputError as error:
        if user_job.sheet:
            print_result(as_json, refused_json(user_job, error), user_job_text(user_job) + "\n")
        raise
    if as_json:
        print_json(estimates_json(found) | user_job_json(user_job, found))
    else:
        click.echo(job_estimate_text(user_job, found))


def _table(path: Path, flags: dict[str, Any], as_json: bool) -> None:
    from meshwright.experiments.calibration import run_table
    from meshwright.measure.phases import MAIN_PHASES

    profile = flags.pop("profile")
    refuse_flags("--runs", "Give it as a column.", **flags)
    profile = profile and load_profile(profile)
    # A long table makes many objects and no cycles, which the collector would scan over and over.
    gc.disable()
    try:
        table = run_table.read_run_table(path)
        rows = run_table.estimate_table(table, profile)
        gc.freeze()
    finally:
        gc.enable()
    for text in table.notices:
        notice(text)
    notice(f"{sum(row['calibrated'] for row in rows)} of {len(rows)} estimates are calibrated")
    if as_json:
        print_json({"runs": rows})
    else:
        columns = (*run_table.PREDICTION_COLUMNS, *(MAIN_PHASES if table.rl_runs else ()))
        cells = ([row.get(name, "") for name in columns] for row in rows)
        click.echo(csv_text(columns, cells), nl=False)
