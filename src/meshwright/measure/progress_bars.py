"""Step numbers and times for the Trainer's loss dicts, from tqdm's bars or ms-swift's clock."""

from collections.abc import Mapping

import numpy as np

from meshwright.measure.clock import clock_times
from meshwright.measure.columns import Columns, Floats, changes
from meshwright.measure.dialect import NOT_FINITE

_IDENTITY = ("loss", "epoch", "lr", "grad_norm")
_SMOOTHING = 0.3
"""The weight of the latest update in tqdm's moving averages."""
_MIN_CLOCK_S = 30
"""The bar's clock shows whole seconds, so over a shorter time its rate is more exact."""


def trainer_records(rows: Mapping[str, Columns]) -> Columns:
    losses, summary, timer, bars = (rows[name] for name in ("loss", "summary", "timer", "bar"))
    if not (len(losses) or len(summary)):
        # Any program can draw a bar, and DeepSpeed's examples announce their start in these words.
        if not len(rows["start"]) or (len(timer) and not len(rows["total"])):
            return Columns()
        bars = bars.take(bars.get("position") > rows["start"]["position"][0])
    same = [np.diff(np.nan_to_num(losses.get(key), nan=-1), prepend=-2) == 0 for key in _IDENTITY]
    losses = losses.take(~np.all(same, axis=0))
    # The Trainer prints a NaN loss as zero.
    hidden = (losses.get("loss") == 0) & np.isinf(losses.get("grad_norm"))
    losses = losses.with_(loss=np.where(hidden, NOT_FINITE, losses.get("loss")))
    losses = losses.without("epoch", "lr", "grad_norm")
    bars = _training_bars(bars, rows["total"], losses)
    records = losses
    if len(bars):
        moved = bars.take((np.diff(bars["step"], prepend=-1) != 0) & (bars["step"] > 0))
        records = losses if len(losses) else Columns(position=moved["position"])
        records = records.with_(
            bar_step=np.broadcast_to(bars["step"][-1], len(records)),
            total_steps=np.broadcast_to(bars["total_steps"][-1], len(records)),
        )
        near = _bars_beside(losses, bars) if len(losses) else moved
        if near is not None:
            records = records.with_(step=near["step"], bar_s=_times(near, bars, losses))
        elif len(moved):
            # Nothing ties the dicts to steps, so spread them evenly over the bars.
            shares = np.arange(1, len(losses) + 1) / len(losses)
            spread = moved.take(np.ceil(shares * len(moved)).astype(np.intp) - 1)
            records = records.with_(bar_s=_rates(spread))
    if "bar_s" not in records and len(losses) and len(timer):
        records = _by_timer(losses, timer)
    if len(records) and "peak_bytes" in timer:
        latest = (timer["position"].searchsorted(records["position"]) - 1).clip(0)
        latest[-1] = len(timer) - 1
        records = records.with_(peak_bytes=np.fmax.accumulate(timer["peak_bytes"])[latest])
    if len(summary):
        run_s = 1 / max(summary["steps_per_s"][-1], 1e-9)
        records = records.with_(run_s=np.full(len(records), run_s))
    return records


def swift_records(steps: Columns) -> Columns:
    """Return ms-swift's records, timed by the elapsed time that each of them states."""
    parts = ("days_s", "hours_s", "minutes_s", "seconds_s")
    if not len(steps):
        return steps
    steps = steps.merge(changes(steps["step"]))
    step = steps["step"]
    elapsed_s = np.nansum([steps.get(part) for part in parts], axis=0)
    # That time is in whole seconds. The mean speed since step 0 is finer while the job is young.
    finer_s = step * np.fmax(steps.get("step_s"), 1 / steps.get("steps_per_s").clip(1e-9))
    from_start = abs(finer_s - elapsed_s) <= 1
    if from_start.all() and elapsed_s[-1] < _MIN_CLOCK_S * len(steps):
        elapsed_s = finer_s
    gaps = np.diff(step, prepend=0)
    gaps_s = np.diff(elapsed_s, prepend=0)
    timed = (gaps > 0) & (gaps_s > 0)
    # The first record of an excerpt would get the mean of all that went before.
    timed[0] &= bool(from_start[0]) and (len(step) == 1 or step[0] <= gaps[1:].max())
    steps = steps.without(*parts, "step_s", "steps_per_s")
    return steps.with_(elapsed_step_s=np.where(timed, gaps_s / gaps.clip(1), np.nan))


def _by_timer(losses: Columns, timer: Columns) -> Columns:
    """Take steps and times from DeepSpeed's timer lines, which have their own interval."""
    before = timer["position"].searchsorted(losses["position"]) - 1
    if before[0] >= 0 and (np.diff(timer["step"][before]) > 0).all():
        near = timer.take(before)
        if len(near) > 1 and timer["step"][0] == near["step"][0] and _regular(near["step"]):
            return losses.with_(step=near["step"], clock_s=near.get("clock_s"))
    steps = np.diff(timer["step"], prepend=np.nan)
    step_s, _ = clock_times(timer, np.flatnonzero(steps <= 0))
    usable = (steps > 0) & (step_s > 0)
    if not usable.any():
        return losses
    run_s = np.average(step_s[usable], weights=steps[usable])
    return losses.with_(run_s=np.full(len(losses), run_s))


def _training_bars(bars: Columns, told: Columns, losses: Columns) -> Columns:
    """Keep the training bar, told by its length from those of evaluation and data loading."""
    if not len(bars):
        return bars
    lengths = bars["total_steps"]
    if len(told):
        lengths = told["total_steps"]
    elif len(losses):
        lengths = lengths[(bars["position"].searchsorted(losses["position"]) - 1).clip(0)]
    values, counts = np.unique(lengths, return_counts=True)
    bars = bars.take(bars["total_steps"] == values[counts.argmax()])
    # Each node may draw its own, and a launcher may hold them back until the end.
    _, firsts, index = np.unique(bars["step"], return_index=True, return_inverse=True)
    same_time = abs(bars["elapsed_s"] - bars["elapsed_s"][firsts][index]) <= 1
    return bars.take(~(same_time & (bars["step"] < np.maximum.accumulate(bars["step"]))))


def _bars_beside(losses: Columns, bars: Columns) -> Columns | None:
    """Return the bar that shows each loss's step, if that gives one logging interval."""
    following = bars["position"].searchsorted(losses["position"])
    # tqdm draws the bar again after each message; the one before it may be out of date.
    for index in (following.clip(max=len(bars) - 1), following - 1):
        if index[0] >= 0 and _regular(bars["step"][index]):
            return bars.take(index)
    # Standard output is buffered when it is a file, so the dicts may all come at the end. The
    # bars that were drawn twice still show where they belong.
    step = bars["step"]
    twice = np.unique(step[1:][(step[1:] == step[:-1]) & (step[1:] > 0)])
    last = step.max()
    for steps in (twice, twice[:-1], np.arange(1, len(losses) + 1) * (last // len(losses))):
        if len(steps) == len(losses) and _regular(steps) and np.isin(steps, step).all():
            _, firsts = np.unique(step, return_index=True)
            return bars.take(firsts[np.unique(step).searchsorted(steps)])
    return None


def _regular(steps: Floats) -> bool:
    """Whether the steps are evenly spaced, apart from the first, the last and restarts."""
    gaps = np.diff(steps)
    inner = gaps[1:-1] if len(gaps) > 3 else gaps[-2:-1] if len(gaps) == 3 else gaps[-1:]
    inner = inner[inner > 0]
    if not steps.all() or not gaps.all() or (len(gaps) and not len(inner)):
        return False
    return not len(inner) or bool((inner == inner[0]).all() and gaps.max() == inner[0])


def _rates(bars: Columns) -> Floats:
    per_s = bars.get("steps_per_s")
    return np.where(per_s > 0, 1 / np.fmax(per_s, 1e-9), bars.get("step_s"))


def _times(near: Columns, bars: Columns, losses: Columns) -> Floats:
    """Return the mean time of the steps that lead up to each of the bars `near`."""
    if (clock := _unsmoothed(bars, losses)) is not None and (np.diff(near["step"]) > 0).all():
        elapsed_s = np.interp(near["step"], *clock)
        return np.diff(elapsed_s, prepend=0) / np.diff(near["step"], prepend=0)
    elapsed_s = np.diff(near["elapsed_s"], prepend=np.nan)
    by_clock = elapsed_s / np.diff(near["step"], prepend=np.nan).clip(1)
    return np.where(elapsed_s >= _MIN_CLOCK_S, by_clock, _rates(near))


def _unsmoothed(bars: Columns, losses: Columns) -> tuple[Floats, Floats] | None:
    """Return steps and the exact time at each, by undoing tqdm's moving averages.

    In the rate as shown, a slow first step lingers for ten updates. This needs every update, and
    returns None where the bar's own clock disagrees.
    """
    step, rates = bars["step"], _rates(bars)
    if step[0] or (np.diff(step) < 0).any():
        return None
    after_message = np.diff(losses.get("position").searchsorted(bars["position"]), prepend=0) > 0
    redrawn = after_message & (np.diff(rates, prepend=np.nan) == 0)
    updates = (np.diff(step, prepend=0) > 0) & np.isfinite(rates) & ~redrawn
    steps, counts, count = step[updates], [], 0.0
    for gap in np.diff(steps, prepend=0).tolist():
        counts.append(count := _SMOOTHING * gap + (1 - _SMOOTHING) * count)
    spans = np.array(counts) * rates[updates]
    gaps_s = (spans - (1 - _SMOOTHING) * np.concatenate(([0], spans[:-1]))) / _SMOOTHING
    elapsed_s, shown_s = gaps_s.cumsum(), bars["elapsed_s"][updates] + 0.5
    disagrees = abs(elapsed_s - shown_s) > 1 + 0.02 * shown_s
    if not len(steps) or (gaps_s <= 0).any() or disagrees.any():
        return None
    # The last few steps may have had no update of their own.
    end = step[-1] + 1, elapsed_s[-1] + (step[-1] + 1 - steps[-1]) * rates[updates][-1]
    return np.concatenate(([0], steps, end[:1])), np.concatenate(([0], elapsed_s, end[1:]))
