"""Fitting the factors of an RL step to measured runs: the shipped ones, or a profile's."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshwright.base.errors import InputError
from meshwright.cost.columns import Floats
from meshwright.cost.results import Term
from meshwright.cost.rl.constants import (
    constants_of,
    factor_on,
    own_scopes,
    profile_scope,
    shipped_scopes,
)
from meshwright.cost.rl_step import RLStep
from meshwright.experiments.calibration.least_squares import LONGEST_MOVE, STEP, merged
from meshwright.experiments.calibration.profile_fitting import MAX_TIME_RATIO, Calibration
from meshwright.experiments.calibration.rl_runs import MEASURED_TIMES, RLRun
from meshwright.spec.cost_constants import Factors
from meshwright.spec.rl_constants import PHASES, RL_CONSTANTS

PUBLISHED_NOISE, OWN_NOISE = 0.15, 0.04
"""The scatter of a time's logarithm about the model: across sources, and within one cluster."""
RUNS_PER_SOURCE = 5
"""A source's runs share their errors, so together they weigh no more than this many."""
FOLDS = 5
_MAIN_TIMES = ("step_s", "generate_s", "train_s")
_WEIGHTS = dict.fromkeys(MEASURED_TIMES, 0.3) | dict.fromkeys(_MAIN_TIMES, 1.0) | {"sync_s": 0.1}
"""The short phases scatter more, and weigh less by the square of that."""
_OUTLIER = 0.25
"""A time whose logarithm misses by more than this counts for less and less."""
_ITERATIONS = 15
_STEP = "RL step"

Unknown = tuple[str, str]
"""A scope and the name of a constant."""


@dataclass(frozen=True)
class TimedRun:
    """A measured run, with the terms of its estimate before the fit."""

    run: RLRun
    step: RLStep

    @classmethod
    def unfitted(cls, run: RLRun) -> "TimedRun":
        """Return the run with the shipped factors taken out of its terms."""
        step, device = run.estimate(), run.cluster.device
        terms = (
            term._replace(seconds=term.seconds / factor_on(term, run.framework, device, None))
            for term in step.terms
        )
        return cls(run, replace(step, terms=tuple(terms)))

    def scaled(self, factors: Factors, scopes: "ScopesOf") -> "TimedRun":
        terms = []
        for term in self.step.terms:
            own = (
                factors.get(scope, {}).get(name, 1.0)
                for scope, name in _unknowns(self, term, scopes)
            )
            terms.append(term._replace(seconds=term.seconds * float(np.prod(list(own)))))
        return replace(self, step=replace(self.step, terms=tuple(terms)))

    def ratios(self) -> dict[str, float]:
        """Return each estimated time over the measured one, where the estimate has that phase."""
        timed = self.run.as_timed(self.step.flow, self.step.phases)
        return {
            name: float(timed[name] / s) for name, s in self.run.measured.items() if timed[name]
        }


ScopesOf = Callable[[RLRun, Term], Mapping[str, str]]
"""Gives the scopes that apply to a term of a run, by their level."""


def published_scopes(run: RLRun, term: Term) -> dict[str, str]:
    """Return the shipped scopes, and a source's own, in which it may differ as a user's runs do."""
    own = {"user": f"source:{run.source}", "model": f"source:{run.source}:{term.shape}"}
    return shipped_scopes(run.framework, term.backend, run.cluster.device) | own


def users_scopes(run: RLRun, term: Term) -> dict[str, str]:
    return own_scopes(run.cluster.device, term.shape)


def _unknowns(timed: TimedRun, term: Term, scopes: ScopesOf) -> dict[Unknown, float]:
    """Return the factors that may move a term, each with its prior's standard deviation."""
    return {
        (scope, name): spread
        for level, scope in scopes(timed.run, term).items()
        for name in constants_of(term)
        if (spread := getattr(RL_CONSTANTS[name], level))
    }


def fit_rl_defaults(runs: Sequence[TimedRun]) -> Factors:
    """Return the factors to ship. Each source's own factors are fitted too, and then dropped."""
    sizes = Counter(timed.run.source for timed in runs)
    weights = [min(1, RUNS_PER_SOURCE / sizes[timed.run.source]) for timed in runs]
    factors = _fit(runs, weights, published_scopes, PUBLISHED_NOISE)
    return {scope: values for scope, values in factors.items() if not scope.startswith("source:")}


def fit_own_factors(runs: Sequence[TimedRun]) -> Factors:
    """Return the factors that a user's runs add to those in their terms."""
    return _fit(runs, [1.0] * len(runs), users_scopes, OWN_NOISE)


def _fit(
    runs: Sequence[TimedRun], weights: Sequence[float], scopes: ScopesOf, noise: float
) -> Factors:
    """Run Gauss-Newton with Cauchy weights on the logarithms, pulled toward factors of 1."""
    applying = [[_unknowns(timed, term, scopes) for term in timed.step.terms] for timed in runs]
    spreads = {key: spread for run in applying for term in run for key, spread in term.items()}
    fitted = [_RunFit(timed, own, list(spreads)) for timed, own in zip(runs, applying, strict=True)]
    precision, logs = np.array(list(spreads.values())) ** -2.0, np.zeros(len(spreads))
    models = {scopes(each.run, term).get("model") for each in runs for term in each.step.terms}
    of_one_model = np.array([scope in models for scope, _ in spreads])
    for iteration in range(_ITERATIONS):
        rows = [
            (weight * _WEIGHTS[name], misses)
            for run, weight in zip(fitted, weights, strict=True)
            for name, misses in run.log_ratios(logs).items()
        ]
        if not rows:
            break
        values = np.array([misses for _, misses in rows])
        errors, slopes = values[:, 0], (values[:, 1:] - values[:, :1]) / STEP
        # Far from the answer every time looks like an outlier, so the first steps trust them all.
        scale = max(_OUTLIER, float(np.median(np.abs(errors))), float(iteration < 2))
        trust = np.array([weight for weight, _ in rows]) / noise**2 / (1 + (errors / scale) ** 2)
        # A model's own part stays small: a large miss comes from the cluster or the software.
        stiffness = of_one_model * precision * logs**2
        curvature = np.diag(precision * (1 + 3 * stiffness)) + (slopes.T * trust) @ slopes
        gradient = precision * (1 + stiffness) * logs + slopes.T @ (trust * errors)
        move = -np.linalg.solve(curvature, gradient)
        longest = np.abs(move).max()
        logs += move * min(1, LONGEST_MOVE / max(longest, 1e-12))
        if longest < 0.01 and iteration >= 2:
            break
    moved = [(key, log) for key, log in zip(spreads, logs, strict=True) if abs(log) > 1e-3]
    return merged(*({scope: {name: float(f"{np.exp(log):.4g}")}} for (scope, name), log in moved))


class _RunFit:
    """A run's terms as matrices, which give its times under any factors."""

    def __init__(
        self, timed: TimedRun, applying: Sequence[Collection[Unknown]], unknowns: Sequence[Unknown]
    ) -> None:
        self.timed, terms = timed, timed.step.terms
        self.applies = np.array([[key in own for key in unknowns] for own in applying], np.float64)
        self.seconds = np.array(
            [[t.seconds * (t.phase == phase) for t in terms] for phase in PHASES]
        )

    def log_ratios(self, logs: Floats) -> dict[str, Floats]:
        """Return the logarithm of estimated over measured times, then with each factor nudged."""
        seconds = self.seconds * np.exp(self.applies @ logs)
        nudges = np.hstack([np.zeros((len(PHASES), 1)), STEP * seconds @ self.applies])
        phases = dict(zip(PHASES, seconds.sum(axis=1, keepdims=True) + nudges, strict=True))
        run = self.timed.run
        times: dict[str, Any] = run.as_timed(self.timed.step.flow, phases)
        return {name: np.log(times[name] / s) for name, s in run.measured.items() if times[name][0]}


def calibrate_rl(runs: Sequence[RLRun], earlier: Calibration) -> Calibration:
    """Add to a calibration the factors that best explain these runs, and the errors of steps."""
    start = earlier.profile
    timed = [TimedRun(run, run.estimate(start)) for run in runs]
    for each in timed:
        for name, ratio in each.ratios().items():
            if name in _MAIN_TIMES and not 1 / MAX_TIME_RATIO < ratio < MAX_TIME_RATIO:
                raise InputError(
                    f"run {each.run.id!r} has a {name} of {1 / ratio:.3g} times the estimate",
                    remedy="Give times in seconds, with the job's prompts and lengths.",
                )
    # Repeats of one job share a fold, or the cross-validated error would be too low.
    keys = [repr((each.step.flow, each.run.cluster, each.run.placements)) for each in timed]
    distinct = {key: index % FOLDS for index, key in enumerate(dict.fromkeys(keys))}
    left_out = []
    for fold in set(distinct.values()) if len(distinct) > 1 else ():
        inside = [distinct[key] == fold for key in keys]
        factors = fit_own_factors([t for t, held in zip(timed, inside, strict=True) if not held])
        left_out += [
            t.scaled(factors, users_scopes) for t, held in zip(timed, inside, strict=True) if held
        ]
    devices = [run.cluster.device for run in runs]
    covered: Factors = {
        scope: {} for d in devices for scope in (f"device:{d.name}", profile_scope(d))
    }
    factors = merged(start.factors, covered, fit_own_factors(timed))
    profile = replace(
        start,
        factors=factors,
        errors=start.errors | _step_error(left_out),
        runs=start.runs + len(runs),
    )
    before, counts = earlier.errors_before | _step_error(timed), earlier.counts | {_STEP: len(runs)}
    return Calibration(profile.carrying(devices), before, counts)


def _step_error(runs: Sequence[TimedRun]) -> dict[str, float]:
    """Return the median relative error of the steps or, where only phases were timed, of those."""
    ratios = [each.ratios() for each in runs]
    found = [
        r for own in ratios for name, r in own.items() if name == "step_s" or "step_s" not in own
    ]
    return {_STEP: round(float(np.median(np.abs(np.array(found) - 1))), 4)} if found else {}
