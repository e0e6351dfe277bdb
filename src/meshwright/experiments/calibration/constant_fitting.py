"""Fitting the shipped constants to a table of published runs."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from meshwright.cost.constants import scopes_of
from meshwright.experiments.calibration.least_squares import (
    FitProblem,
    fit_memory,
    fit_time,
    merged,
)
from meshwright.experiments.calibration.observations import Observation, RunColumns, fill_unknowns
from meshwright.spec.cost_constants import SPREADS, Factors

NOISE = 0.06
RUNS_PER_SOURCE = 30
"""A source's runs on one chip share their errors, so together they weigh no more than this many."""
SOURCE_SPREAD = 0.05
"""How far one cluster's tuning, cooling and software versions shift all of its times."""


def fit_defaults(observations: Sequence[Observation], untimed: Collection[str] = ()) -> Factors:
    """Return factors fitted to these runs, leaving out the times of the `untimed` sources."""
    memory = fit_memory_defaults(observations)
    timed = [row for row in observations if row.time_s and row.source not in untimed]
    trained = [row for row in timed if row.call.kind != "generate"]
    return merged(memory, _fit(fill_unknowns(trained, memory), memory, timing=True))


def fit_memory_defaults(observations: Sequence[Observation]) -> Factors:
    """Return the memory's factors alone. A run of unknown layout counts only if it has a peak."""
    rows = [row for row in observations if row.call.kind == "train" and not row.unknown]
    peaks = [row for row in observations if row.unknown and row.reserved_bytes]
    return _fit(rows + fill_unknowns(peaks, {}), {}, timing=False)


def _fit(rows: list[Observation], base: Factors, *, timing: bool) -> Factors:
    if not rows:
        return {}

    def spread(name: str, level: str) -> float:
        if name.startswith("decode_"):
            return 0.0
        # Each source's own offset is fitted and then dropped, so that no constant absorbs it.
        if level == "source":
            return SOURCE_SPREAD if name == "train_time" else 0.0
        return float(SPREADS[name][level])

    scopes = [
        scopes_of(row.cluster.device, row.framework_key) | {"source": f"source:{row.source}"}
        for row in rows
    ]
    groups = [(row.source, row.cluster.device.chip) for row in rows]
    sizes = Counter(groups)
    weights = np.array([min(1, RUNS_PER_SOURCE / sizes[group]) for group in groups])
    problem = FitProblem(RunColumns(rows, base=base), rows, scopes, spread, NOISE)
    factors = (fit_time if timing else fit_memory)(problem, weights)
    return {scope: values for scope, values in factors.items() if not scope.startswith("source:")}
