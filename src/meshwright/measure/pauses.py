"""Validation and saving: which record each pause belongs to, and the step's time without it."""

import numpy as np

from meshwright.measure.columns import Columns, Floats
from meshwright.measure.phases import PHASES, is_rl, phases_on_path_s

PAUSES = ("validation_s", "save_s")
_NEGLIGIBLE = 0.01


def with_pauses(steps: Columns, pauses: Columns, starts: Floats) -> Columns:
    """Give each pause to the record after it.

    One that ends an attempt goes to the record before it, in a column such as `later_save_s`. A
    line without a duration says that a checkpoint was written, and sets the column `saved`.
    """
    if not len(steps):
        return steps
    positions, starts = steps["position"], np.sort(starts)
    following = positions.searchsorted(pauses["position"])
    next_position = np.append(positions, np.inf)[following]
    ends_attempt = np.isinf(next_position) | (
        starts.searchsorted(next_position, "right")
        > starts.searchsorted(pauses["position"], "right")
    )
    timed = [name for name in PAUSES if name in pauses]
    values = {name: pauses[name] for name in timed} or {"saved": np.ones(len(pauses))}
    for prefix, chosen, owners in (
        ("", ~ends_attempt, following),
        ("later_", ends_attempt & (following > 0), following - 1),
    ):
        for name, seconds in values.items():
            if (told := chosen & np.isfinite(seconds)).any():
                column = steps.get(prefix + name).copy()
                np.fmax.at(column, owners[told], seconds[told])  # Every rank may print it.
                steps = steps.with_(**{prefix + name: column})
    return steps


def with_usable_timers(steps: Columns) -> Columns:
    """Return the steps without the times of phases and pauses that are negative or not finite."""
    timers = (*PHASES, "wait_s", *PAUSES, *(f"later_{name}" for name in PAUSES))
    usable = {name: (steps[name] >= 0) & (steps[name] < np.inf) for name in timers if name in steps}
    return steps.with_(**{name: np.where(ok, steps[name], np.nan) for name, ok in usable.items()})


def pause_s(steps: Columns) -> Floats:
    """Return the seconds of validation and saving that belong to each record."""
    parts = (np.nan_to_num(steps[name]) for name in PAUSES if name in steps)
    return sum(parts, np.zeros(len(steps)))


def steps_spanned(step: Floats) -> Floats:
    """Return how many steps each record stands for, in a log that may print only every nth."""
    gaps = np.diff(step, prepend=np.inf)
    forward = gaps[:200][gaps[:200] > 0]
    interval = np.median(forward) // 1 if len(forward) else 1
    return np.where(gaps > 0, gaps, np.minimum(interval, step).clip(1))


def without_pauses(steps: Columns, by_clock: bool) -> Columns:
    """Take validation and saving out of the step times, and keep those in `gross_step_s`.

    A time read `by_clock` holds every pause. An engine's own timer holds them in some releases only
    (verl's until 0.5), which shows in the time that the step's phases leave unexplained.
    """
    if "step_s" not in steps or not any(name in steps for name in PAUSES):
        return steps
    if "pauses_outside_timer" in steps and not by_clock:
        return steps
    step_s, paused_s = steps["step_s"], pause_s(steps) / steps_spanned(steps["step"])
    unexplained_s = step_s - phases_on_path_s(steps)
    inside = (paused_s < step_s) & (unexplained_s >= 0.9 * paused_s)
    if not by_clock:
        undisturbed = paused_s < _NEGLIGIBLE * step_s
        if undisturbed.any():
            inside &= unexplained_s - np.median(unexplained_s[undisturbed]) > paused_s / 2
        elif not is_rl(steps):
            return steps
    return steps.with_(gross_step_s=step_s, step_s=np.where(inside, step_s - paused_s, step_s))
