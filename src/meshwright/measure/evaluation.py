"""Results on held-out data: the best evaluation, and a decline from it that is more than noise."""

import math
from dataclasses import dataclass

import numpy as np

from meshwright.measure.columns import Columns, Floats

SIGNS = {"eval_reward": 1, "eval_loss": -1}
"""The figures by which evaluations are ranked, each with the direction in which it improves."""
PART_PREFIXES = ("reward/", "metric/")
"""The columns of each reward function's own reward, and of what the functions log."""

_COUNTS = ("step", "eval_best_step", "eval_rows")
_MOST_LISTED = 1000
_LEAST_DEVIATIONS = 2
# Where a log gives no standard error, a decline must be this share of the best value.
_LEAST_SHARE = {"eval_reward": 0.1, "eval_loss": 0.02}


@dataclass(frozen=True)
class Decline:
    """The last evaluation is worse than the best, beyond noise."""

    figure: str
    """`eval_reward` or `eval_loss`."""
    best_step: int
    best: float
    last_step: int
    last: float
    training: tuple[float, float] | None
    """The training reward or loss at those two steps, if it improved meanwhile beyond noise."""


def figure_of(evaluations: Columns) -> str | None:
    return next((name for name in SIGNS if len(evaluations.known(name))), None)


def best_row(evaluations: Columns, figure: str) -> int:
    """Return the row of the best evaluation, as the log names it, since its data may change."""
    named = np.flatnonzero(evaluations["step"] == evaluations.get("eval_best_step")[-1])
    if len(named) and np.isfinite(evaluations[figure][named[0]]):
        return int(named[0])
    values = SIGNS[figure] * evaluations[figure]
    return int(np.where(np.isfinite(values), values, -np.inf).argmax())


def listed(evaluations: Columns) -> list[dict[str, float]]:
    """Return the latest evaluations, each with its `step` and its finite figures."""
    rows = range(len(evaluations))[-_MOST_LISTED:]
    return [
        {
            name: int(value) if name in _COUNTS else float(value)
            for name in evaluations
            if math.isfinite(value := evaluations[name][row])
        }
        for row in rows
    ]


def find_decline(evaluations: Columns, steps: Columns) -> Decline | None:
    if not (figure := figure_of(evaluations)):
        return None
    evaluations = evaluations.take(np.isfinite(evaluations[figure]))
    row, sign = best_row(evaluations, figure), SIGNS[figure]
    best, last = evaluations[figure][[row, -1]].tolist()
    # The best of many evaluations is partly luck, so it takes more to fall from it.
    deviations = max(_LEAST_DEVIATIONS, math.sqrt(2 * math.log(len(evaluations))))
    noise = deviations * evaluations.get("eval_change_stderr")[-1]
    if math.isnan(noise):
        noise = _LEAST_SHARE[figure] * abs(best)
    if sign * (best - last) <= noise:
        return None
    best_step, last_step = evaluations["step"][[row, -1]].astype(int).tolist()
    trained = steps.get(figure.removeprefix("eval_"))
    between = (steps["step"] >= best_step) & (steps["step"] <= last_step) & np.isfinite(trained)
    training = _improvement(steps["step"][between], trained[between], sign)
    return Decline(figure, best_step, best, last_step, last, training)


def _improvement(step: Floats, values: Floats, sign: int) -> tuple[float, float] | None:
    """Return the means of the first and the last fifth, if the trend improves beyond its error."""
    if len(values) < 3:
        return None
    offsets = step - step.mean()
    slope = offsets @ values / (offsets @ offsets)
    residuals = values - values.mean() - slope * offsets
    error = math.sqrt(residuals @ residuals / (len(values) - 2) / (offsets @ offsets))
    fifth = max(1, len(values) // 5)
    first, last = float(values[:fifth].mean()), float(values[-fifth:].mean())
    improves = sign * slope > _LEAST_DEVIATIONS * error and sign * (last - first) > 0
    return (first, last) if improves else None


def part_columns(steps: Columns) -> list[str]:
    return [name for name in steps if name.startswith(PART_PREFIXES)]


def evaluation_columns(evaluations: Columns) -> list[str]:
    """Return the figures of the evaluations, without those that only compare one with another."""
    comparisons = ("eval_best_step", "eval_change_stderr")
    return [name for name in evaluations if name.startswith("eval_") and name not in comparisons]
