"""`mw sweep --best`: timing the planner's best layouts for a few steps each, in one allocation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import MeshwrightError
from meshwright.base.files import check_destination, write_atomic
from meshwright.base.rundir import RunDir
from meshwright.compile.jobs import load_recipe_profile, main_role
from meshwright.experiments.calibrating import UnusableRun, calibrate_from
from meshwright.experiments.searches import jobs
from meshwright.experiments.searches.trials import SearchState
from meshwright.experiments.sweeps.series import Options, Point, Series
from meshwright.plan.ranking import best_layouts
from meshwright.recipe.load import ParsedRecipe
from meshwright.runs.elsewhere import with_its_variables
from meshwright.runs.planning import main_request
from meshwright.runs.state import Status
from meshwright.spec.flows import build_flow
from meshwright.spec.placement import Placement

STEPS = 8


@dataclass(frozen=True)
class RacedLayout:
    """One layout's line in the results: its prediction and, once it has run, its measurements."""

    values: Mapping[str, Any]
    """The values of the sweep's point, and the `layout`."""
    queue: str | None
    predicted_step_s: float
    predicted_bytes: int | None
    state: str = "planned"
    median_step_s: float | None = None
    samples_per_s: float | None = None
    peak_bytes: int | None = None
    memory_kind: str = "reserved"
    """What both `peak_bytes` and `predicted_bytes` count."""
    winner: bool = False
    detail: str = ""
    run_dir: str | None = None
    pin: str = ""
    """The command-line override that selects this layout."""


@dataclass(frozen=True)
class BestResult:
    name: str
    folder: Path
    entrants: list[RacedLayout]
    profile: Path | None = None

    @property
    def succeeded(self) -> bool:
        return any(entrant.winner or entrant.state == "planned" for entrant in self.entrants)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "folder": str(self.folder),
            "points": list(map(asdict, self.entrants)),
            "winners": [entrant.values for entrant in self.entrants if entrant.winner],
            "profile": self.profile and str(self.profile),
        }


@dataclass(frozen=True)
class BestPlan:
    series: Series
    layouts: Mapping[RunDir, Sequence[Placement]]


def plan_best(source: ParsedRecipe, count: int, options: Options | None = None) -> BestPlan:
    """Prepare `mw sweep --best`: choose the `count` layouts to time. Nothing is written or run."""
    options = options or Options()
    source = with_its_variables(source, login=not options.rehearsal)
    series = jobs.search_series(source, f"best{count}", options, {})
    if series.is_remote and not options.rehearsal:
        return BestPlan(series, {})
    return BestPlan(series, {point.run: _layouts(point, count) for point in series.points})


def _layouts(point: Point, count: int) -> list[Placement]:
    resolved = point.resolved
    if point.compiled is None:
        raise MeshwrightError(f"{point.label}: {point.refusal}")
    request = main_request(resolved)
    job, space = request.prepared()
    role, flow = main_role(resolved) or "", build_flow(job)
    passes_layout = any(name.startswith(f"roles.{role}.layout.") for name in resolved.late)
    if not (request.engine or passes_layout):
        raise resolved.origin("roles", role).error(
            f"no layout reaches the command of {role}",
            f"Give it an engine, or pass ${{roles.{role}.layout.tp}} and the like in `run`.",
        )
    if len(flow.calls) > 1:
        message = (
            f"--best times the layouts of one training call, and {flow.name} has several calls"
        )
        raise resolved.origin("flow").error(message)
    return best_layouts(job, count, space=space, profile=request.profile)


def _pin(point: Point, placement: Placement) -> tuple[str, str]:
    return f"roles.{main_role(point.resolved)}.layout", json.dumps(asdict(placement.layout))


def planned_best(plan: BestPlan) -> BestResult:
    """Return the layouts with their predictions, as a dry run shows them."""
    entrants = [each for point in plan.series.points for each in _entrants(plan, point)]
    return BestResult(plan.series.name, plan.series.folder, entrants)


def _entrants(plan: BestPlan, point: Point) -> list[RacedLayout]:
    return [
        RacedLayout(
            point.values | {"layout": str(each.layout)},
            point.queue or None,
            each.time_us / 1e6,
            each.static_bytes + each.active_bytes,
            pin="=".join(_pin(point, each)).replace('"', ""),
        )
        for each in plan.layouts[point.run]
    ]


def run_best(
    plan: BestPlan,
    options: Options | None = None,
    *,
    steps: int = STEPS,
    profile: Path | None = None,
) -> BestResult:
    """Run each layout from `plan_best` for `steps` steps, and calibrate a `profile` on them."""
    from meshwright.spec.profile import save_profile

    options, series = options or Options(), plan.series
    if series.is_remote:
        return _raced_elsewhere(series, steps, profile)
    profile = profile or series.folder / "profile.json"
    check_destination(profile, "profile")

    def search_of(point: Point) -> SearchState:
        keys, texts = zip(*(_pin(point, each) for each in plan.layouts[point.run]), strict=True)
        return SearchState("best", keys[0], list(texts), jobs.trial_limit_s(point.resolved), steps)

    # Races on one machine would slow each other.
    local = any(point.keeper == "local" for point in series.points)
    statuses = jobs.run_searches(
        replace(series, concurrency=1) if local else series, search_of, options
    )
    entrants = [each for p in series.points for each in _raced(plan, p, statuses[p.run])]
    result = BestResult(series.name, series.folder, entrants)
    runs = [RunDir(Path(x.run_dir)) for x in entrants if x.run_dir and x.state != "inconclusive"]
    try:
        if result.succeeded:
            start = load_recipe_profile(series.points[0].resolved)
            save_profile(calibrate_from(runs, start, options.notice).profile, profile)
            return replace(result, profile=profile)
    except UnusableRun as error:
        options.notice(f"warning: no profile was written: {error}")
    return result


def _raced_elsewhere(series: Series, steps: int, profile: Path | None) -> BestResult:
    from meshwright.experiments.sweeps.far_series import ask_far_side

    if profile:
        check_destination(profile, "profile")
    result = ask_far_side(series, "run", BestResult, steps=steps)
    if profile and result.profile:
        write_atomic(profile, result.profile.read_text())
        return replace(result, profile=profile)
    return result


def _raced(plan: BestPlan, point: Point, status: Status) -> list[RacedLayout]:
    entrants = [
        replace(each, state="not run", detail=jobs.unfinished(status))
        for each in _entrants(plan, point)
    ]
    search = SearchState.load(point.run)
    for trial in search.trials[: len(entrants)] if search else ():
        ran, planned = trial.outcome == "fits", entrants[trial.index]
        entrants[trial.index] = replace(
            planned,
            state="succeeded" if ran else trial.outcome,
            median_step_s=trial.median_step_s if ran else None,
            samples_per_s=trial.samples_per_s if ran else None,
            peak_bytes=trial.peak_bytes,
            predicted_bytes=trial.predicted_bytes if trial.memory_kind else planned.predicted_bytes,
            memory_kind=trial.memory_kind or planned.memory_kind,
            detail=trial.evidence or ("" if trial.median_step_s else "its log has no step time"),
            run_dir=trial.run_dir,
        )
    timed = [each for each in entrants if each.median_step_s]
    fastest = min(timed, key=lambda each: each.median_step_s or 0, default=None)
    return [replace(each, winner=each is fastest) for each in entrants]
