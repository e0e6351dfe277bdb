"""On a far side, doing for the user's machine what a function of a sweep or a search asks."""

from typing import Any

from meshwright.experiments.sweeps.runner import cancel_series
from meshwright.experiments.sweeps.series import Options
from meshwright.recipe.load import ParsedRecipe


def perform(
    source: ParsedRecipe, options: Options, kind: str, action: str, **arguments: Any
) -> Any:
    """Return the result of an `action`, which is run, status or cancel, on a series of a `kind`."""
    if kind == "sweep":
        from meshwright.experiments import sweep

        if action == "run":
            return sweep.run_sweep(source, options, **arguments)
        series = sweep.plan_sweep(source, options)
        return sweep.current_result(series) if action == "status" else cancel_series(series)
    if kind == "fit":
        from meshwright.experiments.fit import plan_fit, run_fit

        search = plan_fit(source, options)
        return run_fit(search, options) if action == "run" else cancel_series(search.series)
    from meshwright.experiments.best import plan_best, run_best

    race = plan_best(source, int(kind.removeprefix("best")), options)
    return run_best(race, options, **arguments) if action == "run" else cancel_series(race.series)
