"""What `mw fit` and `mw sweep --best` share: one job per point, whose trials are followed."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace

from meshwright.backends.script import quote_words
from meshwright.base.errors import InputError
from meshwright.base.launch import Launch
from meshwright.base.rundir import RunDir
from meshwright.base.units import format_bytes, format_seconds
from meshwright.experiments.searches.trials import SearchState, Trial
from meshwright.experiments.sweeps.points import Points, Values, read_points
from meshwright.experiments.sweeps.series import Options, Point, Series, make_series
from meshwright.recipe.load import ParsedRecipe, Resolved
from meshwright.runs.state import Status

_TRIAL_S = 900


def search_series(source: ParsedRecipe, kind: str, options: Options, fixed: Values) -> Series:
    return make_series(source, read_points(source) or Points([{}]), kind, options, fixed)


def trial_limit_s(resolved: Resolved) -> float:
    stated = resolved.recipe.fit and resolved.recipe.fit.time_limit
    return stated or min(_TRIAL_S, (resolved.recipe.cluster.walltime or 2 * _TRIAL_S) / 2)


def run_searches(
    series: Series, search_of: Callable[[Point], SearchState], options: Options
) -> Mapping[RunDir, Status]:
    """Run a search job at each point, announce its trials as they end, and wait for all."""
    from meshwright.experiments.sweeps.runner import Runner

    points = {point.run: point for point in series.points}
    told: dict[RunDir, int] = {}

    def tell(point: Point) -> None:
        search = SearchState.load(point.run)
        for trial in search.trials[told.get(point.run, 0) :] if search else ():
            where = f"{point.label}: " if point.values else ""
            options.notice(f"{where}{search and search.key}={trial.value}: {trial_text(trial)}")
            told[point.run] = told.get(point.run, 0) + 1

    statuses = Runner(
        series,
        options.notice,
        again=lambda status: status.state != "succeeded",
        launch_of=lambda each: _search_launch(each.launch, each.run, search_of(points[each.run])),
        on_wait=tell,
    ).run()
    # A finished search is not reused: the user repeats it because something may have changed.
    series.record(closed=all(status.state == "succeeded" for status in statuses.values()))
    return statuses


def _search_launch(launch: Launch, run: RunDir, search: SearchState) -> Launch:
    """Return a launch that asks for the same allocation, and runs the search job in it."""
    if launch.target.kubernetes:
        raise InputError(
            "a search runs its trials inside one allocation, which Kubernetes does not give",
            remedy="Run it inside a pod with cluster.backend=local, or use a plain `mw sweep`.",
        )
    search.save(run)
    start = quote_words([sys.executable, "-P", "-m", "meshwright.experiments.search_job", run.path])
    setup = (*launch.target.setup, f"exec {start}")
    return replace(launch, target=replace(launch.target, setup=setup))


def trial_text(trial: Trial) -> str:
    if trial.outcome == "oom":
        return "out of memory"
    if trial.outcome == "inconclusive":
        evidence = f": {trial.evidence[:200]}" if trial.evidence else ""
        return f"inconclusive, {trial.failure}{evidence}"
    facts = [
        trial.peak_bytes and format_bytes(trial.peak_bytes),
        trial.median_step_s and f"{format_seconds(trial.median_step_s)} a step",
    ]
    return ", ".join(["fits", *(str(fact) for fact in facts if fact)])


def unfinished(status: Status | None) -> str:
    """Say why a search's job did not reach the end."""
    if status is None:
        return ""
    why = f" ({status.failure.message})" if status.failure else ""
    return f"its job is {status.state}{why}; run the same command to continue"
