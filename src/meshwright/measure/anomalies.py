"""Loss spikes and lasting slowdowns, told from the noise of a healthy job."""

from statistics import median

import numpy as np
from numpy.typing import NDArray

from meshwright.measure.columns import Columns, Floats
from meshwright.measure.phases import is_rl
from meshwright.measure.records import tokens_of
from meshwright.measure.warmup import MAD_TO_STDEV, sampled

_SPIKE_RISE = 0.25
_SPIKE_DEVIATIONS = 8
_HISTORY, _LEAST_HISTORY = 50, 4
_MAX_CANDIDATES, _MAX_SPIKES = 200, 8
_SLOWDOWN = 1.15
_RL_SLOWDOWN = 1.4
"""An RL step also varies with its longest response, which its count of tokens does not show."""
_BLOCKS, _LEAST_BLOCK = 60, 5


def find_loss_spikes(steps: Columns) -> list[dict[str, float | None]]:
    """Return the highest spikes in order: `step`, `loss`, the loss `before`, and `back_at_step`."""
    if is_rl(steps) or "reward" in steps:
        return []  # A policy's loss swings about zero, and says nothing of its health.
    logged = np.isfinite(steps.get("loss"))
    if logged.sum() <= _LEAST_HISTORY:
        return []
    loss, step = steps["loss"][logged], steps["step"][logged]
    # A loss that has fallen to near zero may multiply from one batch to the next.
    least_rise = 0.05 * abs(np.median(loss[:_LEAST_HISTORY]))
    rise = np.zeros(len(loss))
    rise[_LEAST_HISTORY:] = loss[_LEAST_HISTORY:] - loss[:-_LEAST_HISTORY]
    candidates = np.flatnonzero(rise > np.maximum(least_rise, _SPIKE_RISE / 2 * abs(loss)))
    highest = candidates[np.argsort(-rise[candidates])[:_MAX_CANDIDATES]]
    # The tails of a noisy loss are wider than its deviation suggests.
    jump = np.percentile(abs(np.diff(sampled(loss))), 90) if len(loss) > _HISTORY else 0
    spikes: list[tuple[float, dict[str, float | None]]] = []
    settled_at = 0
    for index in np.sort(highest).tolist():
        if index < settled_at:
            continue
        before = loss[max(0, index - _HISTORY) : index]
        level = float(np.median(before[-10:]))
        share = _SPIKE_RISE if len(before) >= 10 else 2 * _SPIKE_RISE
        margin = max(share * abs(level), least_rise, _SPIKE_DEVIATIONS * _noise(before), 4 * jump)
        if loss[index] <= level + margin:
            continue
        back = np.flatnonzero(loss[index:] <= level + margin / 2)
        settled_at = index + int(back[0]) if len(back) else len(loss)
        peak = index + int(loss[index:settled_at].argmax())
        spike = {"step": int(step[peak]), "loss": float(loss[peak]), "before": level}
        back_at = int(step[settled_at]) if len(back) else None
        spikes.append((loss[peak] - level, {**spike, "back_at_step": back_at}))
    tallest = sorted(range(len(spikes)), key=lambda place: -spikes[place][0])[:_MAX_SPIKES]
    return [spikes[place][1] for place in sorted(tallest)]


def _noise(values: Floats) -> float:
    """Return the deviation of a series about its trend."""
    return MAD_TO_STDEV * float(np.median(abs(np.diff(values)))) / 2**0.5


def find_slowdown(used: Columns) -> dict[str, float]:
    """Return the longest stretch of steps that are slower than those before, for the same work.

    It has `first_step`, `last_step`, `step_s` and `before_s`, and is empty if there is none.
    """
    used = used.take(np.isfinite(used.get("step_s")))
    blocks = min(_BLOCKS, len(used) // _LEAST_BLOCK)
    if blocks < 4:
        return {}
    used = used.take(slice(None, None, max(1, len(used) // 30_000)))
    step_s, work = used["step_s"], tokens_of(used)
    work = work if np.isfinite(work).all() else used.get("global_batch")
    has_work = bool((work > 0).all())
    if is_rl(used) and not has_work:
        return {}
    edges = np.linspace(0, len(used), blocks + 1).astype(int)
    least = _RL_SLOWDOWN if is_rl(used) else _SLOWDOWN
    slow = _slow_blocks(step_s, edges, least)
    if has_work:
        slow &= _slow_blocks(step_s / work, edges, least)
    starts, ends = np.flatnonzero(np.diff(slow, prepend=False, append=False)).reshape(-1, 2).T
    if not len(starts) or (ends - starts).max() < 2:
        return {}
    longest = (ends - starts).argmax()
    first, end = edges[starts[longest]], edges[ends[longest]]
    before_s, during_s = float(np.median(step_s[:first])), float(np.median(step_s[first:end]))
    if during_s < least * before_s:
        return {}
    # The stretch's exact ends lie within a block of these.
    low, high = edges[starts[longest] - 1], edges[min(ends[longest] + 1, blocks)]
    tally = np.cumsum(np.append(0, np.sign(step_s[low:high] - (before_s + during_s) / 2)))
    begin = int(tally[: len(tally) // 2].argmin())
    finish = begin + max(1, int(tally[begin:].argmax()))
    first_step, last_step = used["step"][[low + begin, low + finish - 1]].astype(int).tolist()
    return {
        "first_step": first_step,
        "last_step": last_step,
        "step_s": during_s,
        "before_s": before_s,
    }


def _slow_blocks(values: Floats, edges: NDArray[np.intp], least: float) -> NDArray[np.bool_]:
    """Return whether each block's median is well above that of the ordinary blocks before it."""
    medians = [float(np.median(block)) for block in np.split(values, edges[1:-1])]
    error = 1.25 * _noise(values) / edges[1] ** 0.5
    slow, ordinary = np.zeros(len(medians), bool), medians[:2]
    for index in range(2, len(medians)):
        level = median(ordinary)
        slow[index] = medians[index] > max(least * level, level + 4 * error)
        if not slow[index]:
            ordinary.append(medians[index])
    return slow
