"""`mw fit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from meshwright.cli.recipe_options import RecipeCommand
from meshwright.cli.series_options import SERIES_SECTIONS, cancel_all, series_options

if TYPE_CHECKING:
    from meshwright.experiments.sweeps.series import Options
    from meshwright.recipe.load import ParsedRecipe
    from meshwright.views.sweep_table import SeriesResult


@click.command(
    "fit",
    cls=RecipeCommand,
    examples=["mw fit job.yaml", "mw fit examples/vit-frontier.yaml --predict"],
    sections={"What to do": "--predict --dry-run --fresh --cancel", **SERIES_SECTIONS},
)
@click.option("--predict", is_flag=True, help="Answer from the cost model, and run nothing.")
@series_options
def command(
    source: ParsedRecipe, options: Options, dry_run: bool, cancel: bool, predict: bool
) -> SeriesResult | None:
    """Find the largest batch, length or model that runs without running out of memory.

    The recipe's `fit` names the key to raise and its values. Short trial runs find the limit, once
    for each combination in the recipe's `sweep`. A trial that fails for another reason than memory
    is reported as inconclusive.
    """
    from meshwright.experiments import fit

    plan = fit.plan_fit(source, options)
    if cancel:
        cancel_all(plan.series)
        return None
    if predict:
        return fit.predict_fit(plan)
    return fit.planned_fit(plan) if dry_run else fit.run_fit(plan, options)
