"""Fitting factors to measurements: robust least squares on logarithms, pulled toward the priors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshwright.cost.columns import Floats
from meshwright.cost.layouts import Ints, Mask
from meshwright.experiments.calibration.observations import Observation, Predictions, RunColumns
from meshwright.spec.cost_constants import MEMORY_CONSTANTS, PRIORS

STEP = 1e-4
"""The finite-difference step, in a factor's logarithm."""
LONGEST_MOVE = 0.5
MOST_ITERATIONS = 30
_ALL_NUDGED_EVERY = 8
"""Many constants bear on none of a user's runs. They are tried again after so many iterations."""
OUTLIER = 1.5
"""Residuals beyond so many standard deviations count for less and less."""
OOM_WEIGHT = 3.0
"""The weight of a run that ran out of memory, where one that ran has weight 1."""
OOM_EXCESS = 0.03
"""A run that ran out of memory is fitted to need at least this share more than there is."""
ALLOCATED_WEIGHT = 4
"""The weight of an allocated peak. A reserved peak is noisier, and has weight 1."""
TIME_CONSTANTS = tuple(name for name in PRIORS if name not in MEMORY_CONSTANTS)
Residuals = Callable[[Predictions], Floats]


@dataclass(frozen=True)
class FitProblem:
    """The runs to fit, and how freely each constant may move."""

    columns: RunColumns
    observations: Sequence[Observation]
    scopes: Sequence[Mapping[str, str]]
    """Each observation's scopes, by level."""
    spread: Callable[[str, str], float]
    """The prior's standard deviation, by constant and level. Zero keeps that factor at 1."""
    noise: float
    """Standard deviation of a measurement's logarithm about the model."""

    def measured(self, name: str) -> Floats:
        return np.array([getattr(row, name) for row in self.observations], np.float64)


def fit_time(problem: FitProblem, weights: Floats) -> dict[str, dict[str, float]]:
    measured = problem.measured("time_s")

    def residuals(found: Predictions) -> Floats:
        return np.log(found.time_s / measured)[np.newaxis]

    return _fit(problem, TIME_CONSTANTS, residuals, weights[np.newaxis])


def fit_memory(problem: FitProblem, weights: Floats) -> dict[str, dict[str, float]]:
    """Fit to the measured peaks or, for a run without one, to whether it fitted in memory."""
    allocated, reserved = problem.measured("allocated_bytes"), problem.measured("reserved_bytes")
    ran = problem.measured("ran")

    def residuals(found: Predictions) -> Floats:
        over = np.log(found.reserved_bytes / np.maximum(found.usable_bytes, 1))
        wrong_side = np.where(ran == 0, np.minimum(over - OOM_EXCESS, 0), np.maximum(over, 0))
        bounded = np.where(np.isnan(reserved) & ~np.isnan(ran), wrong_side, np.nan)
        peaks = np.log(found.allocated_bytes / allocated), np.log(found.reserved_bytes / reserved)
        return np.stack([*peaks, bounded])

    each = np.stack(
        [ALLOCATED_WEIGHT * weights, weights, weights * np.where(ran == 0, OOM_WEIGHT, 1)]
    )
    return _fit(problem, MEMORY_CONSTANTS, residuals, each)


def _fit(
    problem: FitProblem, names: Sequence[str], residuals: Residuals, weights: Floats
) -> dict[str, dict[str, float]]:
    """Run Gauss-Newton with Cauchy weights. Residuals are NaN where nothing was measured."""
    levels = {scope: level for row in problem.scopes for level, scope in row.items()}
    unknowns = [(s, n) for s, level in levels.items() for n in names if problem.spread(n, level)]
    if not unknowns:
        return {}
    member = {
        s: np.array([row.get(level) == s for row in problem.scopes]) for s, level in levels.items()
    }
    applies = np.array([member[scope] for scope, _ in unknowns], np.float64)
    blocks = _blocks(problem.scopes, applies)
    moves = np.array([names.index(name) for _, name in unknowns])
    precision = np.array([problem.spread(name, levels[scope]) ** -2 for scope, name in unknowns])
    by_name = np.eye(len(names))[moves].T
    logs, matter = np.zeros(len(unknowns)), np.ones(len(names), np.bool_)
    for iteration in range(MOST_ITERATIONS):
        per_row = by_name @ (logs[:, np.newaxis] * applies)
        nudged = matter | (iteration % _ALL_NUDGED_EVERY == 0 or not matter.any())
        errors, slopes = _linearised(
            problem, residuals, dict(zip(names, per_row, strict=True)), nudged
        )
        matter = np.asarray(slopes.any(axis=(0, 2)))
        # Far from the answer every run looks like an outlier, so judge them against each other.
        off = np.abs(errors[(errors != 0) & (weights > 0)])
        scale = max(OUTLIER * problem.noise, float(np.median(off)) if len(off) else 0)
        trust = weights / problem.noise**2 / (1 + (errors / scale) ** 2)
        curvature, gradient = np.diag(precision), precision * logs
        for rows, own in blocks:
            jacobian = np.hstack(list(slopes[..., rows][:, moves[own]]))
            weighted = jacobian * trust[:, rows].ravel()
            curvature[np.ix_(own, own)] += weighted @ jacobian.T
            gradient[own] += weighted @ errors[:, rows].ravel()
        move = -np.linalg.solve(curvature, gradient)
        longest = np.abs(move).max()
        logs += move * min(1, LONGEST_MOVE / max(longest, 1e-12)) / (1 + iteration // 15)
        if longest < 2e-3:
            break
    factors: dict[str, dict[str, float]] = {}
    for (scope, name), log in zip(unknowns, logs, strict=True):
        if abs(log) > 1e-3:
            factors.setdefault(scope, {})[name] = float(f"{np.exp(log):.4g}")
    return factors


def _linearised(
    problem: FitProblem, residuals: Residuals, logs: Mapping[str, Floats], nudged: Mask
) -> tuple[Floats, Floats]:
    """Return the residuals under factors with these logarithms, and their slope in each factor.

    The slope counts as zero for a constant that is not `nudged`.
    """
    base = problem.columns.constants
    # Row 0 is the current point; each further row nudges one constant.
    nudges = np.exp(STEP * np.vstack([0 * nudged, np.eye(len(logs))[nudged]]))
    varied = {
        name: getattr(base, name) * np.exp(log) * (nudges[:, i, np.newaxis] if nudged[i] else 1)
        for i, (name, log) in enumerate(logs.items())
    }
    values = np.nan_to_num(residuals(problem.columns.predict(replace(base, **varied))))
    slopes = np.zeros((len(values), len(logs), values.shape[-1]))
    slopes[:, nudged] = (values[:, 1:] - values[:, :1]) / STEP
    return values[:, 0], slopes


def _blocks(scopes: Sequence[Mapping[str, str]], applies: Floats) -> list[tuple[list[int], Ints]]:
    """Group the runs that share their scopes, each group with the few unknowns that bear on it."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for index, row in enumerate(scopes):
        groups.setdefault(tuple(row.values()), []).append(index)
    return [(rows, np.flatnonzero(applies[:, rows[0]])) for rows in groups.values()]


def merged(*all_factors: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """Return the product of several sets of factors."""
    product: dict[str, dict[str, float]] = {}
    for factors in all_factors:
        for scope, values in factors.items():
            own = product.setdefault(scope, {})
            for name, factor in values.items():
                own[name] = own.get(name, 1.0) * factor
    return dict(sorted(product.items()))
