"""`mw plan`."""

import atexit
import gc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import check_destination, write_atomic
from meshwright.base.units import format_duration
from meshwright.cli.budget_options import budget_options, take_budget
from meshwright.cli.documents import FILE, FOLDER, check_outputs, refuse_flags
from meshwright.cli.job_argument import (
    LAYOUT_OPTIONS,
    JobCommand,
    job_choice,
    names_a_job,
    read_job_argument,
)
from meshwright.cli.job_options import (
    COUNT,
    JOB_SECTIONS,
    Real,
    declared_flags,
    job_flags,
    job_options,
    read_request,
)
from meshwright.cli.output import json_option, notice, print_json, print_result
from meshwright.plan.planner import plan_table, with_default_margin
from meshwright.plan.ranking import candidates
from meshwright.plan.table import CostTable
from meshwright.plan.table_file import read_table
from meshwright.runs.budget import Budget
from meshwright.runs.outlook import Outlook, outlook_for
from meshwright.runs.planning import Request, Size, compare_sizes, export_plan, main_request
from meshwright.spec.placement import Plan
from meshwright.spec.plan_file import load_plan, placement_as_json, save_plan
from meshwright.views import plan_text

if TYPE_CHECKING:
    from meshwright.runs.user_jobs.user_job import UserJob

_SECTIONS = {
    **JOB_SECTIONS,
    "Time and cost of the whole run": "--tokens --steps --price --deadline --failure-rate "
    "--checkpoint-time --restart-time",
    "Output": "--write --export --html --out --candidates --json",
    "The search": "--time-limit --no-cache --table --load",
}


def _counts(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    parts = text.split(",") if text is not None else []
    if any(part.startswith("0") and len(part) == 3 for part in parts[1:]):
        raise click.BadParameter("commas separate sizes, so write 1024, not 1,024")
    return list(dict.fromkeys(COUNT(part, option, context) for part in parts))


@click.command(
    "plan",
    cls=JobCommand,
    examples=[
        "mw plan train.sh --write faster.sh",
        "mw plan --model qwen3-8b --engine megatron --gpus 8,16,32 --price 2.5",
        "mw plan --model llama-3-8b --batch 1024 --tokens 1T --deadline 30d",
        "mw plan --model qwen3-8b --flow grpo --engine verl --gpus 16",
        "mw plan recipe.yaml cluster.nodes=4",
    ],
    sections=_SECTIONS,
)
@job_options
@job_choice
@declared_flags(LAYOUT_OPTIONS)
@click.option(
    "--gpus",
    callback=_counts,
    metavar="N[,N...]",
    help="How many GPUs. Give several counts to compare them. By default one node.",
)
@click.option(
    "--price", type=Real(0, 10**9), metavar="X", help="The price of one GPU hour, to show costs."
)
@budget_options
@click.option("--table", type=FILE, help="Plan from your own JSON table of times and memory.")
@click.option("--load", type=FILE, help="Show a plan that --out stored, without searching.")
@click.option(
    "--time-limit",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="The longest that the search may take. By default a fixed amount of work, about 2 s.",
)
@click.option(
    "--candidates",
    "listed",
    is_flag=True,
    help="Also list the layouts that fit: the fastest 20, or all with --json.",
)
@click.option("--write", type=FILE, help="Write a copy of JOB with the advised changes.")
@click.option("--out", type=FILE, help="Store the plan as JSON, for --load.")
@click.option("--html", type=FILE, help="Write the plan as a web page.")
@click.option("--export", type=FOLDER, help="Write the engine's config files into this folder.")
@click.option("--no-cache", is_flag=True, help="Search again, even if this plan is cached.")
@json_option
def command(
    gpus: list[int],
    price: float | None,
    deadline_s: float | None,
    table: Path | None,
    load: Path | None,
    time_limit: float | None,
    listed: bool,
    write: Path | None,
    out: Path | None,
    html: Path | None,
    export: Path | None,
    no_cache: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the fastest settings that fit, for a job that you have or for a new one.

    JOB is a shell or sbatch script, an engine's config, a log, a run or a recipe. Scripts are read,
    never run. After --, give a script's arguments, or a command in place of JOB. For a new job,
    give --model instead.

    Flags override what JOB says, and KEY=VALUE sets a script's variable, an engine's setting or a
    recipe's key. The defaults below hold where neither says anything. A layout flag such as --tp 4
    fixes that value, and the planner chooses the rest.
    """
    # Collecting the objects that numba's import makes would slow this short process's exit.
    atexit.register(gc.freeze)
    check_outputs([out, html, write], [table, flags["recipe"], flags["profile"]])
    check_outputs([html], [load, out])
    check_outputs([write], [out, html])
    if out:
        check_destination(out, "plan")
    _pin_layout_flags(flags)
    budget = take_budget(flags, price, deadline_s)
    costs: CostTable | None = None
    first = gpus[0] if gpus else None
    request, user_job = (None, None) if table or load else _read(flags, first, len(gpus) > 1)
    if request is None and not (table or load):
        remedy = "To change the job's own settings, give --write."
        refuse_flags("a job that is not a recipe", remedy, export=export, candidates=listed or None)
        _advise(user_job, flags, gpus, price, budget, deadline_s, write, out, html, as_json)
        return
    refuse_flags(
        "a plan that is not of a script or a config", "Give --export or --out.", write=write
    )
    if (table or load) and not flags["recipe"] and names_a_job(flags):
        raise InputError("a command has no meaning with --table or --load")
    if table:
        refuse_flags(
            "--table", **flags, gpus=gpus or None, load=load, export=export, deadline=deadline_s
        )
        costs = read_table(table)
        plan = plan_table(costs, time_limit_s=time_limit, use_cache=not no_cache)
    elif load:
        refuse_flags(
            "--load", **flags, gpus=gpus or None, candidates=listed or None, deadline=deadline_s
        )
        plan = with_default_margin(load_plan(load))
    elif request:
        limit = request.time_limit_s if time_limit is None else time_limit
        request = replace(request, time_limit_s=limit, use_cache=not no_cache)
        if len(gpus) > 1:
            refuse_flags(
                "several counts of GPUs", out=out, export=export, candidates=listed or None
            )
            _compare(compare_sizes(request, gpus, price, budget), deadline_s, html, as_json)
            return
        if budget and deadline_s:
            plan = _plan_in_time(request, budget, deadline_s, first)
            request = request.with_gpus(plan.gpus)
        else:
            plan = request.plan()
        costs = request.table(plan) if listed else None
    outlook = outlook_for(plan, request, price, budget, deadline_s)
    if out:
        save_plan(outlook.plan, out)
    _show(outlook, request, costs if listed else None, html, export, as_json, bool(flags["recipe"]))


def _advise(
    user_job: "UserJob | None",
    flags: dict[str, Any],
    gpus: list[int],
    price: float | None,
    budget: Budget | None,
    deadline_s: float | None,
    write: Path | None,
    out: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Show the advice on a job or, without one, on each of several counts of GPUs."""
    from meshwright.cli.plan_advice import AdviceOutputs, advised_sizes, show_advice

    if user_job:
        remedy = "Give the sizes to compare, as in --gpus 64,128,256."
        refuse_flags("one size of this job", remedy, deadline=deadline_s)
        outputs = AdviceOutputs(write, out, html, as_json)
        show_advice(user_job, flags, gpus[0] if gpus else None, budget, outputs)
    else:
        refuse_flags("several counts of GPUs", out=out, write=write)
        _compare(advised_sizes(flags, gpus, price, budget), deadline_s, html, as_json)


def _pin_layout_flags(flags: dict[str, Any]) -> None:
    """Turn flags such as `--tp 4` into the pins for which they stand."""
    values = {option.name: flags.pop(option.name) for option in LAYOUT_OPTIONS}
    flags["pin"] += tuple(f"{key}={value}" for key, value in values.items() if value is not None)


def _read(
    flags: dict[str, Any], gpus: int | None, several: bool
) -> "tuple[Request | None, UserJob | None]":
    """Return what is to be planned, or else the job to advise on unless it has `several` sizes."""
    user_job = read_job_argument(flags, gpus)
    if user_job is None:
        return read_request(flags, gpus), None
    if request := _planned_beside_command(user_job, flags, gpus):
        return request, None
    if type(user_job.request) is Request:
        return user_job.request, None
    return None, None if several else user_job


def _planned_beside_command(
    user_job: "UserJob", flags: dict[str, Any], gpus: int | None
) -> Request | None:
    """Return the job to plan, if `user_job` is the command of a recipe that also has a model."""
    reading = user_job.sheet.entry.reading if user_job.sheet else None
    if not (reading and reading.path is None and flags["recipe"] and flags["recipe"].is_file()):
        return None
    from meshwright.recipe.load import load_recipe

    resolved = load_recipe(flags["recipe"], flags["overrides"])
    if not resolved.recipe.model:
        return None
    return job_flags(flags, gpus).on_request(main_request(resolved))


def _plan_in_time(request: Request, budget: Budget, deadline_s: float, most: int | None) -> Plan:
    from meshwright.runs.deadline import plan_for_deadline

    plan = plan_for_deadline(request, budget, deadline_s)
    if most and plan.gpus > most:
        raise MeshwrightError(
            f"ending the run in {format_duration(deadline_s)} takes {plan.gpus:,} GPUs, and "
            f"--gpus allows {most:,}",
            remedy="Leave out --gpus to see that plan, or --deadline to see how long these take.",
        )
    return plan


def _show(
    outlook: Outlook,
    request: Request | None,
    costs: CostTable | None,
    html: Path | None,
    folder: Path | None,
    as_json: bool,
    is_recipe: bool,
) -> None:
    plan = outlook.plan
    settings = export_plan(plan, request, folder or Path())
    if folder and not settings:
        raise InputError("there are no settings to export", remedy="Name one with --engine.")
    if settings and folder:
        from meshwright.base.backups import keep_users_files

        keep_users_files({folder / name: text for name, text in settings.files.items()}, notice)
        for path in settings.write(folder):
            notice(f"Wrote {path}")
    if html:
        from meshwright.views.plan_page import plan_page

        write_atomic(html, plan_page(outlook, settings.text() if settings else ""))
        notice(f"Wrote {html}")
    if as_json:
        document = outlook.as_json()
        if is_recipe:  # Its layout is ours to choose, so there is nothing to change.
            document["current"] = {"iteration_s": plan.iteration_s, "verdict": plan.verdict}
            document["changes"] = []
        if settings:
            document["export"] = settings.as_json()
        if costs:
            document["candidates"] = {
                name: list(map(placement_as_json, rows)) for name, rows in candidates(costs).items()
            }
        # Indenting 100,000s of rows takes longer, and far more memory, than planning did.
        print_json(document, indent=None if costs else 1)
        return
    click.echo(plan_text.plan_text(outlook))
    if costs:
        click.echo(f"\n{plan_text.candidates_text(plan, costs)}")
    if settings:
        click.echo(f"\n{settings.text()}")


def _compare(sizes: list[Size], deadline_s: float | None, html: Path | None, as_json: bool) -> None:
    from meshwright.runs.deadline import fewest_in_time
    from meshwright.views.sizes_text import sizes_text

    if html:
        from meshwright.views.plan_page import sizes_page

        write_atomic(html, sizes_page(sizes, deadline_s))
        notice(f"Wrote {html}")
    document: dict[str, Any] = {"sizes": [size.as_json() for size in sizes]}
    if deadline_s:
        document |= {"deadline_s": deadline_s, "fewest_gpus": fewest_in_time(sizes, deadline_s)}
    print_result(as_json, document, sizes_text(sizes, deadline_s))
    if not any(size.plan for size in sizes):
        raise MeshwrightError("nothing fits at any of these sizes")
    if deadline_s and not document["fewest_gpus"]:
        raise MeshwrightError(
            f"none of these sizes fits and ends the run in {format_duration(deadline_s)}",
            remedy="Leave out --gpus to find the fewest that do.",
        )
