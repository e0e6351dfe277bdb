"""The largest value of a key that runs, at each point of a sweep."""

import json
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.compile.jobs import recipe_model
from meshwright.experiments.searches import jobs
from meshwright.experiments.searches.boundary import Tried, bracket
from meshwright.experiments.searches.memory_guide import make_guide
from meshwright.experiments.searches.trials import SearchState, Trial
from meshwright.experiments.sweeps.points import (
    by_number,
    on_command_line,
    read_points,
    read_values,
    resolve_point,
)
from meshwright.experiments.sweeps.series import Options, Point, Series
from meshwright.recipe.load import ParsedRecipe, Resolved, merged
from meshwright.recipe.tree import Node, Scalar, find, typed
from meshwright.runs.elsewhere import with_its_variables
from meshwright.runs.state import Status

State = Literal["found", "all_fit", "none_fits", "inconclusive", "predicted", "planned"]
_CHECKED = 256
"""Up to this many values are all checked before the search; of more, only the two ends."""


@dataclass(frozen=True)
class Fit:
    """The outcome of the search at one point."""

    values: Mapping[str, Any]
    nodes: int
    gpus: int
    queue: str | None
    state: State
    largest: Any = None
    """None unless the search was conclusive; with `--predict`, the prediction."""
    trials: int = 0
    predicted: Any = None
    """The largest value that is predicted to fit."""
    tight: Any = None
    """The largest value past `predicted` whose memory is predicted to be tight."""
    fits: Any = None
    """The largest value that was seen to run."""
    too_large: Any = None
    """The smallest that ran out of memory."""
    peak_bytes: int | None = None
    samples_per_s: float | None = None
    detail: str = ""
    run_dir: str | None = None
    history: Sequence[Trial] = ()


@dataclass(frozen=True)
class FitResult:
    name: str
    folder: Path
    key: str
    results: list[Fit]

    @property
    def succeeded(self) -> bool:
        return all(fit.largest is not None or fit.state == "planned" for fit in self.results)

    def as_json(self) -> dict[str, Any]:
        results = list(map(asdict, self.results))
        return {"name": self.name, "folder": str(self.folder), "key": self.key, "results": results}


@dataclass(frozen=True)
class FitPlan:
    source: ParsedRecipe
    key: str
    values: list[Node]
    series: Series


def plan_fit(source: ParsedRecipe, options: Options | None = None) -> FitPlan:
    """Prepare `mw fit`: check the recipe's `fit` and `sweep`. Nothing is written or run."""
    source = with_its_variables(source, login=not (options and options.rehearsal))
    written = merged([*source.files, source.command_line])
    key, among = find(written, ("fit", "largest")), find(written, ("fit", "among"))
    if not isinstance(key, Scalar) or among is None:
        remedy = "For example: fit: {largest: vars.size, among: {from: 1, to: 64}}"
        raise InputError(
            "the recipe needs `fit`, with `largest` and `among`", file=source.path, remedy=remedy
        )
    points = read_points(source)
    swept = points.values if points else [{}]
    if on_command_line(source, key) or any(key in each for each in swept):
        raise key.origin.error(f"{key} is what the search varies, so nothing else may set it")
    first = swept[0]
    if "${" in json.dumps(among):
        among = find(resolve_point(source, first).tree, ("fit", "among")) or among
    values = _candidates(among, lambda value: resolve_point(source, {**first, key: value}))
    # What is predicted not to fit must still be tried.
    fixed = {str(key): values[0], "plan.check_memory": False}
    series = jobs.search_series(source, "fit", options or Options(), fixed)
    return FitPlan(source, str(key), values, series)


def _candidates(among: Node, resolve: Callable[[Node], Resolved]) -> list[Node]:
    """Return the distinct values, sorted by their number, else by model size, else as written."""
    values = list({ascii(typed(value)): value for value in read_values(among)}.values())
    numbered = by_number(values)
    values = numbered or values
    few = len(values) <= _CHECKED
    recipes = [resolve(value) for value in (values if few else (values[0], values[-1]))]
    if numbered or not few or not all(each.recipe.model for each in recipes):
        return values
    try:
        sizes = [recipe_model(each, "model").parameters for each in recipes]
    except MeshwrightError:
        return values  # Only a label, or one that needs a download.
    return [values[index] for index in sorted(range(len(values)), key=sizes.__getitem__)]


def predict_fit(plan: FitPlan) -> FitResult:
    """Answer from the cost model alone."""
    results = []
    for point in plan.series.points:
        fit, known = _prediction(plan, point)
        if not known:
            raise InputError(
                f"the cost model cannot tell what {plan.key} does to memory",
                file=plan.source.path,
                remedy="It needs a `model`, and a key that changes the model, batch or layout.",
            )
        state: State = "predicted" if fit.predicted is not None else "none_fits"
        results.append(replace(fit, state=state, largest=fit.predicted))
    return _result(plan, results)


def planned_fit(plan: FitPlan) -> FitResult:
    """Return each point with its prediction, as a dry run shows them."""
    return _result(plan, [_prediction(plan, point)[0] for point in plan.series.points])


def run_fit(plan: FitPlan, options: Options | None = None) -> FitResult:
    """Run the trials of a search from `plan_fit`, and return the largest values that ran."""
    if plan.series.is_remote:
        from meshwright.experiments.sweeps.far_series import ask_far_side

        return ask_far_side(plan.series, "run", FitResult)

    def search_of(point: Point) -> SearchState:
        texts = [x if isinstance(x, str) else json.dumps(typed(x)) for x in plan.values]
        steps = point.resolved.recipe.fit.steps if point.resolved.recipe.fit else None
        return SearchState("fit", plan.key, texts, jobs.trial_limit_s(point.resolved), steps)

    statuses = jobs.run_searches(plan.series, search_of, options or Options())
    return _result(plan, [_found(plan, x, statuses.get(x.run)) for x in plan.series.points])


def _result(plan: FitPlan, results: list[Fit]) -> FitResult:
    return FitResult(plan.series.name, plan.series.folder, plan.key, results)


def _prediction(plan: FitPlan, point: Point) -> tuple[Fit, bool]:
    """Return a point's predicted fit, and whether the cost model could predict it."""
    guide = make_guide(
        plan.values, lambda value: resolve_point(plan.source, {**point.written, plan.key: value})
    )
    fit = Fit(
        point.values, point.nodes, point.gpus, point.queue or None, "planned", detail=point.refusal
    )
    if not (guide and guide.limit):
        return fit, False
    limit, need = guide.limit, guide.need

    def last_under(ceiling_bytes: float) -> Any:
        count = bisect_right(range(len(plan.values)), ceiling_bytes, key=need)
        return typed(plan.values[count - 1]) if count else None

    fitting, tight = last_under(limit.most_fitting_bytes), last_under(limit.most_tight_bytes)
    return replace(fit, predicted=fitting, tight=None if tight == fitting else tight), True


def _found(plan: FitPlan, point: Point, status: Status | None) -> Fit:
    search, count = SearchState.load(point.run), len(plan.values)
    trials = [
        replace(t, value=typed(plan.values[t.index])) for t in (search.trials if search else ())
    ]
    low, high = bracket(count, [Tried(trial.index, trial.outcome) for trial in trials])
    at = {trial.index: trial for trial in trials}
    best, worst = at.get(low), at.get(high)
    state: State = "none_fits" if high == 0 else "all_fit" if low == count - 1 else "found"
    detail = ""
    if high - low > 1:
        state = "inconclusive"
        unclear = [trial for trial in trials if low < trial.index < high]
        detail = "; ".join(f"{trial.value}: {jobs.trial_text(trial)}" for trial in unclear)
        detail = detail if search and search.done else point.refusal or jobs.unfinished(status)
    return replace(
        _prediction(plan, point)[0],
        state=state,
        largest=best.value if best and state != "inconclusive" else None,
        trials=len(trials),
        fits=best and best.value,
        too_large=worst and worst.value,
        peak_bytes=best.peak_bytes if best else None,
        samples_per_s=best.samples_per_s if best else None,
        detail=detail,
        run_dir=str(point.run.path),
        history=trials,
    )
