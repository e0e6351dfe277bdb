"""`mw plan JOB`, for a job that is already written for its engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from meshwright.base.errors import MeshwrightError
from meshwright.base.files import write_atomic
from meshwright.cli.documents import check_outputs
from meshwright.cli.job_argument import job_source
from meshwright.cli.output import notice, print_json
from meshwright.experiments.advice.advising import advise_with_flags
from meshwright.experiments.advice.job_advice import JobAdvice
from meshwright.runs.budget import Budget, forecast_run
from meshwright.runs.planning import Size
from meshwright.runs.user_jobs.reading import read_with_flags
from meshwright.runs.user_jobs.user_job import UserJob
from meshwright.spec.plan_file import save_plan
from meshwright.views.advice_text import advice_text
from meshwright.views.user_job_text import refused_json, user_job_json


@dataclass(frozen=True)
class AdviceOutputs:
    write: Path | None
    out: Path | None
    html: Path | None
    as_json: bool


def show_advice(
    user_job: UserJob,
    flags: dict[str, Any],
    gpus: int | None,
    budget: Budget | None,
    to: AdviceOutputs,
) -> None:
    reading = user_job.sheet.entry.reading if user_job.sheet else None
    check_outputs([to.out, to.html], [*reading.files.sources] if reading else [])
    if user_job.fault and to.as_json:
        print_json(refused_json(user_job, user_job.fault))
    advice = advise_with_flags(*job_source(flags, gpus), user_job)
    written = []
    try:
        if to.write and advice.outcome != "nothing_fits":
            written = advice.write(to.write)
    finally:  # The advice stands, even if the user has to make the changes.
        _print(advice, budget, written, to.as_json)
    if to.out:
        save_plan(advice.plan, to.out)
    if to.html:
        from meshwright.views.advice_page import advice_page

        write_atomic(to.html, advice_page(advice, budget))
    for path in filter(None, [*written, to.html]):
        notice(f"Wrote {path}")
    if written and (flagged := [k for k in advice.job.flagged if k not in ("model", "device")]):
        notice(f"The advice is for your {', '.join(flagged)}, which the copy does not set.")
    if advice.outcome == "nothing_fits":
        remedy = "Try more GPUs, as in --gpus {0},{1},{2}, or another --device."
        counts = (factor * advice.plan.gpus for factor in (2, 4, 8))
        raise MeshwrightError("nothing fits", remedy=remedy.format(*counts))


def _print(
    advice: JobAdvice, budget: Budget | None, written: Sequence[Path], as_json: bool
) -> None:
    if as_json:
        document = advice.as_json(budget) | user_job_json(advice.job)
        print_json(document | {"written": [str(path) for path in written]})
    else:
        click.echo(advice_text(advice, budget))


def advised_sizes(
    flags: dict[str, Any], counts: Sequence[int], price: float | None, budget: Budget | None
) -> list[Size]:
    """Return the advised job on each count of GPUs."""
    sizes = []
    for gpus in counts:
        source, on_top = job_source(flags, gpus)
        try:
            advice = advise_with_flags(source, on_top, read_with_flags(source, on_top))
            if advice.outcome == "nothing_fits":
                raise MeshwrightError("no change of its layout makes it fit")
            forecast = forecast_run(advice.plan, budget) if budget else None
            sizes.append(Size(gpus, advice.plan, price=price, forecast=forecast))
        except MeshwrightError as error:
            sizes.append(Size(gpus, None, error.message, price))
    return sizes
