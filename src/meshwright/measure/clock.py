"""Step times from a log's timestamps, on a clock that may be set forward or back meanwhile."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from meshwright.base.units import DAY_S, format_seconds
from meshwright.measure.columns import Columns, Floats, changes

_HALF_HOUR_S = 1800
"""Daylight saving and time zones move a clock by a multiple of this."""
_MAX_JUMPS = 2
"""More unexplained gaps than this count as normal for the job, like pauses for checkpoints."""
_MIN_GAPS = 5
"""Fewer gaps than this are too few to tell which are unusual."""
_RATES = ("tokens_per_gpu_s", "tokens_per_s", "samples_per_s")


def clock_times(steps: Columns, restarted: NDArray[np.intp]) -> tuple[Floats, dict[int, float]]:
    """Return each record's step time and, by step, the seconds by which the clock jumped.

    Records that bear the same timestamp share their time. One across a jump or a restart has none.
    """
    clock_s, step = steps.get("clock_s"), steps["step"]
    step_s = np.full(len(steps), np.nan)
    ticks = changes(clock_s)
    ticks = ticks[~np.isnan(clock_s[ticks])]
    if len(ticks) < 2:
        return step_s, {}
    counts = np.diff(step[ticks])
    gaps_s = _within_a_day(np.diff(clock_s[ticks]))
    gaps_s[np.diff(restarted.searchsorted(ticks, "right")) > 0] = np.nan
    jumps_s = _jumps(gaps_s, counts, _own_pace(steps)[ticks[1:]])
    jumped = np.flatnonzero(np.isfinite(jumps_s) & (jumps_s != 0))
    gaps_s[jumped] = np.nan
    step_s[ticks[0] + 1 : ticks[-1] + 1] = np.repeat(gaps_s / counts, np.diff(ticks))
    at = step[ticks[1:][jumped]].astype(int)
    return step_s, dict(zip(at.tolist(), jumps_s[jumped].tolist(), strict=True))


def describe_jumps(jumps_s: Mapping[str, float], subject: str = "The timestamps") -> str:
    """Return the remark that tells a reader which gaps were left out, and why."""
    each = [
        f"{'forward' if seconds > 0 else 'back'} by {format_seconds(abs(seconds))} at step {step}"
        for step, seconds in list(jumps_s.items())[:4]
    ]
    cause = "the clock was set"
    if max(jumps_s.values()) > 0:
        cause += ", or the job stood still for that long"
    return f"{subject} jump {', '.join(each)}: {cause}. The step time leaves that out."


def _within_a_day(seconds: Floats) -> Floats:
    """Return differences between times of day as the shorter way, across midnight if need be."""
    return (seconds + DAY_S / 2) % DAY_S - DAY_S / 2


def _own_pace(steps: Columns) -> Floats:
    """Return values proportional to each step's time, from the engine's own timers or rates."""
    if "phases_s" in steps:
        return steps["phases_s"]
    rate = next((name for name in _RATES if name in steps), "")
    pace: Floats = 1 / steps.get(rate).clip(1e-9)
    return pace


def _jumps(gaps_s: Floats, counts: Floats, pace: Floats) -> Floats:
    """Return the seconds by which the clock jumped in each gap between records, or zero."""
    forward = gaps_s > 0
    if not forward.any():
        return np.where(gaps_s < 0, gaps_s, 0.0)
    expected_s = usual_s = counts * _lower_median((gaps_s / counts)[forward])
    paced = np.isfinite(pace)
    if (forward & paced).any():
        # A stall that the engine's timer saw too is expected, and so it is no jump.
        scale = _lower_median((gaps_s / counts / pace)[forward & paced])
        expected_s = np.where(paced, counts * pace * scale, expected_s)
    excess_s = gaps_s - expected_s
    half_hours = np.round(excess_s / _HALF_HOUR_S)
    slack_s = np.clip(0.25 * expected_s, 2, 120)
    by_zone = (half_hours != 0) & (abs(excess_s - half_hours * _HALF_HOUR_S) <= slack_s)
    by_zone &= abs(excess_s) > expected_s / 2
    odd = (excess_s > np.maximum(10, np.where(paced, 1, 5) * expected_s)) & ~by_zone
    # A printed rate may be that of one slow step among many, so the gap must be short for both.
    least_s = np.minimum(expected_s, usual_s)
    odd |= paced & forward & ~by_zone & (least_s - gaps_s > np.maximum(2, least_s / 2))
    odd[0] &= excess_s[0] > _HALF_HOUR_S  # The first gap may be warm-up.
    if odd.sum() > _MAX_JUMPS or forward.sum() < _MIN_GAPS:
        odd[:] = False
    return np.where((gaps_s < 0) | by_zone | odd, excess_s, 0.0)


def _lower_median(values: Floats) -> float:
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])
