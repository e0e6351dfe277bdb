"""`mw sweep`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from meshwright.cli.documents import FILE
from meshwright.cli.output import notice
from meshwright.cli.recipe_options import RecipeCommand
from meshwright.cli.series_options import SERIES_SECTIONS, cancel_all, series_options

if TYPE_CHECKING:
    from meshwright.experiments.sweeps.series import Options
    from meshwright.recipe.load import ParsedRecipe
    from meshwright.views.sweep_table import SeriesResult


@click.command(
    "sweep",
    cls=RecipeCommand,
    examples=[
        "mw sweep job.yaml --dry-run",
        "mw sweep job.yaml -j 4 --csv results.csv",
        "mw sweep job.yaml --best 5",
    ],
    sections={
        "What to do": "--dry-run --detach --status --retry --fresh --stop-on-failure --cancel",
        "Timing the planner's layouts": "--best --steps --save-profile",
        **SERIES_SECTIONS,
    },
)
@click.option("--retry", is_flag=True, help="Also run again the jobs that did not succeed.")
@click.option("--stop-on-failure", is_flag=True, help="Start no further job once one has failed.")
@click.option("--detach", is_flag=True, help="Submit the jobs that have room now, and return.")
@click.option("--status", is_flag=True, help="Show the results so far, and start nothing.")
@click.option(
    "--best",
    type=click.IntRange(1, 100),
    metavar="N",
    help="Run the N layouts that the planner expects to be fastest, and time each.",
)
@click.option(
    "--steps",
    type=click.IntRange(2),
    default=8,
    metavar="N",
    help="With --best, how many steps each layout runs. By default 8.",
)
@click.option(
    "--save-profile",
    type=FILE,
    help="With --best, where to store the calibration profile. By default beside the results.",
)
@series_options
def command(
    source: ParsedRecipe,
    options: Options,
    dry_run: bool,
    cancel: bool,
    retry: bool,
    stop_on_failure: bool,
    detach: bool,
    status: bool,
    best: int | None,
    steps: int,
    save_profile: Path | None,
) -> SeriesResult | None:
    """Run a recipe once for each combination of values in its `sweep`, and tabulate the results.

    The same command can be given again at any time. It follows the jobs that are still queued or
    running, and repeats none that has finished.
    """
    if best and (detach or status):
        raise click.UsageError("--best takes neither --detach nor --status")
    if best:
        from meshwright.experiments.best import plan_best, planned_best, run_best

        plan = plan_best(source, best, options)
        if cancel:
            cancel_all(plan.series)
            return None
        if dry_run:
            return planned_best(plan)
        race = run_best(plan, options, steps=steps, profile=save_profile)
        if race.profile:
            notice(f"calibrated: plan with `profile={race.profile}`")
        return race
    from meshwright.experiments import sweep

    if cancel:
        cancel_all(sweep.plan_sweep(source, options))
        return None
    if status:
        result = sweep.current_result(sweep.plan_sweep(source, options))
    elif dry_run:
        result = sweep.sweep_result(sweep.plan_sweep(source, options))
    else:
        result = sweep.run_sweep(
            source, options, retry=retry, wait=not detach, stop_on_failure=stop_on_failure
        )
    for run, verdict in result.verdicts.items():
        from meshwright.views.gate_text import store_verdict

        store_verdict(run, verdict)
    return result
