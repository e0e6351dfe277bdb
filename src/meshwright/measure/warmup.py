"""Telling a job's warm-up from its settled steps."""

import numpy as np

from meshwright.measure.columns import Columns, Floats

MAX_WARMUP = 20
MAD_TO_STDEV = 1.4826
"""The standard deviation of a normal distribution over its median absolute deviation."""
_SAMPLE = 10_000


def sampled(values: Floats) -> Floats:
    """Return enough of a long series, evenly spread, to take its median quickly."""
    return values[:: len(values) // _SAMPLE | 1]  # An odd stride misses no every-other pattern.


def warmup_count(steps: Columns) -> int:
    """Return how many records are warm-up: the first, and more until the step time settles."""
    if len(steps) < 2:
        return 0
    batch = steps.get("global_batch")
    changed = np.flatnonzero((batch != batch[0]) & np.isfinite(batch[0]))
    times = steps.get("step_s")[: changed[0] if len(changed) else None]
    late = times[len(times) // 2 :]
    late = late[np.isfinite(late)]
    if not len(late):
        return 1
    usual = np.median(late)
    margin = max(0.1 * usual, 4 * MAD_TO_STDEV * np.median(np.abs(late - usual)))
    # Asynchronous dispatch makes a step look fast, as MaxText's second does.
    odd = ((times > usual + margin) | (times < usual / 2))[: min(len(times) // 2, MAX_WARMUP)]
    count = 1
    while odd[count : count + 2].any() and (count < 3 or odd[count]):
        count += 1
    return count
