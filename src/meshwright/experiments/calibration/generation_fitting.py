"""Fitting the shipped constants of generation to published runs of serving engines."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from meshwright.cost.constants import scopes_of
from meshwright.experiments.calibration.least_squares import FitProblem, fit_time
from meshwright.experiments.calibration.observations import Observation, RunColumns
from meshwright.spec.cost_constants import SPREADS, Factors

NOISE = 0.08
RUNS_PER_GROUP = 30
"""A source's runs of one engine on one chip share their errors, and weigh at most this many."""
SOURCE_SPREAD = 0.02
"""How far one source's tuning and versions shift all of its times."""
SHARED_SPREADS = {
    "fp8_gemm": {"all": 0.15},
    "expert_gemm": {"all": 0.3, "framework": 0.3},
    "attention": {"all": 0.2, "chip": 0.15},
    "elementwise": {"all": 0.3},
    "link": {"all": 0.2, "chip": 0.15},
    "launch_s": {"all": 0.2},
}
"""The constants that training has too, with how far generation's own values may move."""
_OVERHEADS = ("decode_kernel_s", "decode_reduce_s", "decode_step_s", "decode_sequence_s")
DATED_SPREADS = {
    "dated chip": dict.fromkeys(("decode_gemm", "decode_cache", *_OVERHEADS), 0.8),
    "dated framework": dict.fromkeys(("decode_skew", *_OVERHEADS), 0.8),
}
"""How far the engines from before September 2024 may differ from today's."""


def _spread(name: str, level: str) -> float:
    if level == "source":
        return SOURCE_SPREAD if name == "generate_time" else 0.0
    if level.startswith("dated"):
        return DATED_SPREADS.get(level, {}).get(name, 0.0)
    if name.startswith("decode_"):
        return float(SPREADS[name][level])
    return SHARED_SPREADS.get(name, {}).get(level, 0.0)


def fit_generation(observations: Sequence[Observation]) -> Factors:
    """Return the factors of generation's scopes, fitted to the runs that generate."""
    rows = [row for row in observations if row.time_s and row.call.kind == "generate"]
    # Each source's own offset is fitted and then dropped, so that no constant absorbs it.
    scopes = [
        scopes_of(row.cluster.device, row.framework_key, generates=True, dated=row.dated)
        | {"source": f"source:{row.source}"}
        for row in rows
    ]
    groups = [(row.source, row.cluster.device.chip, row.framework_key) for row in rows]
    sizes = Counter(groups)
    weights = np.array([min(1, RUNS_PER_GROUP / sizes[group]) for group in groups])
    problem = FitProblem(RunColumns(rows, base={}), rows, scopes, _spread, NOISE)
    factors = sorted(fit_time(problem, weights).items())
    return {scope: values for scope, values in factors if not scope.startswith("source:")}
