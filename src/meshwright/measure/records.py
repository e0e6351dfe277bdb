"""Turning the parsed lines of a log into one record per step, across ranks and restarts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from meshwright.base.units import DAY_S
from meshwright.measure.clock import clock_times
from meshwright.measure.columns import Columns, Floats, changes, timed_rows
from meshwright.measure.dialect import Dialect, Line
from meshwright.measure.divergence import Divergence, find_divergence
from meshwright.measure.pauses import with_pauses, with_usable_timers, without_pauses
from meshwright.measure.phases import with_derived_figures

_BY_CLOCK = ("timestamps", "the progress bar", "the elapsed time")
"""The sources of step times that measure from one record to the next."""


@dataclass(frozen=True)
class Records:
    columns: Columns
    """One row per distinct step, in order. Of a step that was done again, the last counts."""
    numbered: bool
    """False if the log gives no step numbers, and `step` merely counts the records from 1."""
    restarted: NDArray[np.intp]
    """The rows with which the job began again."""
    time_source: str
    progress: Floats
    """The positions in the log at which the job reached a new step."""
    restart_positions: Floats
    reached: float
    """The highest step since the last restart."""
    announced_end: bool
    """Whether the job said that it had finished, or was leaving early on purpose."""
    divergence: Divergence | None
    clock_jumps: Mapping[int, float]
    """By step, the seconds by which the timestamps jumped. Those records have no time."""
    history: Columns
    """One row per step of each attempt, in the order of the log, so with the steps that were lost.
    It also has each row's `position`, its `attempt` from 0, and any time of day as `clock_s`."""
    evaluations: Columns
    """One row per `step` after which held-out data was evaluated. The start is step 0."""


def step_rows(dialect: Dialect, rows: Mapping[str, Columns]) -> Columns:
    if dialect.records:
        with np.errstate(all="ignore"):  # A log may print any number, or none.
            return dialect.records(rows)
    kinds = (
        rows[name].take(~(rows[name].get("step") < line.first_step))
        for name, line in dialect.lines.items()
        if line.role == "step"
    )
    return timed_rows(next((kind for kind in kinds if len(kind)), Columns()))


def assemble(
    steps: Columns,
    rows: Mapping[str, Columns],
    dialect: Dialect,
    starts: Floats,
    repeats: bool,
    known: Mapping[str, float],
) -> Records:
    """Return a log's records. `known` fills the columns that the log leaves out."""
    numbered = "step" in steps
    if numbered:
        steps = steps.take(np.isfinite(steps["step"]))
    else:
        steps = steps.with_(step=np.arange(1.0, len(steps) + 1))
    for name, line in dialect.lines.items():
        if len(rows[name]) and line.role in ("fact", "start"):
            steps = _with_facts(steps, rows[name])
        elif len(rows[name]) and len(steps) and line.role == "extra":
            steps = _with_extras(steps, rows[name], line)
        if len(rows[name]) and line.role == "start":
            starts = np.concatenate((starts, rows[name]["position"]))
    for name, line in dialect.lines.items():
        if len(rows[name]) and line.role == "pause":
            steps = with_pauses(steps, rows[name], starts)
            if line.outside_timer:
                steps = steps.with_(pauses_outside_timer=np.ones(len(steps)))
    steps = with_derived_figures(with_usable_timers(steps))
    absent = {name: value for name, value in known.items() if not len(steps.known(name))}
    steps = steps.with_(**{k: np.broadcast_to(float(v), len(steps)) for k, v in absent.items()})

    restarts = _restarts(steps, starts, repeats)
    progress, restart_positions = _progress(steps, restarts), steps["position"][restarts]
    reached = float(steps["step"][restarts[-1] if len(restarts) else 0 :].max(initial=0))
    # What an earlier attempt said of its own end does not count.
    since = max([*progress[-2:-1], *restart_positions[-1:]], default=-1)
    ends = (rows[name] for name, line in dialect.lines.items() if line.role == "end")
    announced_end = any((told.get("position") > since).any() for told in ends)
    divergence = find_divergence(steps, _attempts(steps, restarts))
    distinct, restarted = _distinct(steps.without("rank"), restarts)
    distinct, source, jumps = _with_net_time(distinct, restarted, numbered)
    history = distinct.with_(attempt=_attempts(distinct, restarted))
    if len(restarts):
        history = _history(steps.without("rank"), restarts, numbered)
    return Records(
        distinct.without("position", "clock_s"),
        numbered,
        restarted,
        source,
        progress,
        restart_positions,
        reached,
        announced_end,
        divergence,
        jumps,
        history,
        _evaluations(rows, dialect),
    )


def _evaluations(rows: Mapping[str, Columns], dialect: Dialect) -> Columns:
    """Return the evaluations in the order of their steps. Of a repeated one, the last counts."""
    kinds = [rows[name] for name, line in dialect.lines.items() if line.role == "evaluation"]
    found = Columns.join(kinds).in_order().without("position")
    if "step" not in found:
        return Columns()
    found = found.take(np.isfinite(found["step"]))
    _, from_the_end = np.unique(found["step"][::-1], return_index=True)
    return found.take(len(found) - 1 - from_the_end)


def _history(steps: Columns, restarts: NDArray[np.intp], numbered: bool) -> Columns:
    """Merge the rows of each step within each attempt, and time them."""
    attempt, step = _attempts(steps, restarts), steps["step"]
    key = step + attempt * (np.ptp(step) + 1)
    order = key.argsort(kind="stable")
    steps = steps.with_(attempt=attempt).merge(changes(key[order]), order)
    return _with_net_time(steps, changes(steps["attempt"])[1:], numbered)[0]


def _with_net_time(
    steps: Columns, restarted: NDArray[np.intp], numbered: bool
) -> tuple[Columns, str, dict[int, float]]:
    """Time the records, without their validation and saving."""
    steps, source, jumps = _with_time(steps, restarted)
    by_clock = source in _BY_CLOCK
    if by_clock and numbered and len(steps):
        # Such a time is the mean of all the steps since the record before.
        before = steps["step"][0] - 1 if source == "timestamps" else 0
        steps = steps.with_(covers=np.diff(steps["step"], prepend=before).clip(1))
    return without_pauses(steps, by_clock), source, jumps


def _with_facts(steps: Columns, facts: Columns) -> Columns:
    for name in facts.without("position"):
        told = facts.take(~np.isnan(facts[name]))
        own = steps.get(name)
        if not len(told) or (name in steps and not np.isnan(own).any()):
            continue
        values = np.broadcast_to(told[name][0], len(steps))
        if (told[name] != told[name][0]).any():
            values = told[name][(told["position"].searchsorted(steps["position"]) - 1).clip(0)]
        steps = steps.with_(
            **{name: np.where(np.isnan(own), values, own) if name in steps else values}
        )
    return steps


def _with_extras(steps: Columns, extras: Columns, line: Line) -> Columns:
    summed = {each.column for each in line.fields if each.total}
    summed.update(*(each.columns.values() for each in line.fields if each.columns))
    owners = (steps["position"].searchsorted(extras["position"], "right") - 1).clip(0)
    for name in extras.without("position"):
        told = np.isfinite(extras[name]) if name in summed else ~np.isnan(extras[name])
        at, values, column = owners[told], extras[name][told], steps.get(name).copy()
        if name.endswith("_bytes"):
            np.fmax.at(column, at, values)
        elif name in summed:
            once = np.unique(at + 1j * values)  # A line may be printed by several ranks.
            column[at] = np.bincount(once.real.astype(int), once.imag)[at]
        else:
            column[at] = values
        steps = steps.with_(**{name: column})
    return steps


def _restarts(steps: Columns, starts: Floats, repeats: bool) -> NDArray[np.intp]:
    """Return the rows at which the job restarted: after a start line, or where steps go back."""
    step = steps["step"]
    back = np.flatnonzero(step[1:] < step[:-1]) + 1
    if len(back) and "rank" in steps:
        _, firsts = np.unique(steps["rank"], return_index=True)
        back = np.setdiff1d(back, firsts)  # Another rank's log begins.
    if len(back) and repeats:
        # Ranks print out of turn. A real restart is slow, and takes time.
        time_s, clock_s = steps.get("step_s"), steps.get("clock_s")
        usual_s = np.median(steps.known("step_s")) if len(steps.known("step_s")) else np.nan
        first_time = np.isin(time_s[back], time_s[: back[0]], invert=True) & (step[back] > step[1])
        slow = (time_s[back] > 1.5 * usual_s) & first_time
        waited_s = (clock_s[back] - clock_s[back - 1]) % DAY_S
        back = back[slow | ((waited_s > 10) & (waited_s < DAY_S - 7200))]
    announced = steps["position"].searchsorted(starts)
    return np.unique(np.concatenate((back, announced[(announced > 0) & (announced < len(step))])))


def _progress(steps: Columns, restarts: NDArray[np.intp]) -> Floats:
    """Return the positions in the log at which the job reached a new step."""
    step = steps["step"]
    if (step[1:] > step[:-1]).all():
        return steps["position"]
    reached = np.maximum.accumulate(step + _attempts(steps, restarts) * (np.ptp(step) + 1))
    return steps["position"][changes(reached)]


def _distinct(steps: Columns, restarts: NDArray[np.intp]) -> tuple[Columns, NDArray[np.intp]]:
    """Merge the rows of each step. Return the result, and its rows that follow a restart."""
    step = steps["step"]
    if (step[1:] > step[:-1]).all():
        return steps, restarts
    order = slice(None) if (step[1:] >= step[:-1]).all() else step.argsort(kind="stable")
    steps = steps.with_(attempt=_attempts(steps, restarts)).merge(changes(step[order]), order)
    return steps.without("attempt"), changes(steps["attempt"])[1:]


def _attempts(steps: Columns, restarts: NDArray[np.intp]) -> Floats:
    """Return how many restarts came before each row."""
    if not len(restarts):
        return np.broadcast_to(0.0, len(steps))
    return np.repeat(
        np.arange(len(restarts) + 1.0), np.diff(restarts, prepend=0, append=len(steps))
    )


def _with_time(
    steps: Columns, restarted: NDArray[np.intp]
) -> tuple[Columns, str, dict[int, float]]:
    """Use the best source of step times that the log has, and only that one."""
    rest = steps.without("phases_s", "bar_s", "run_s", "elapsed_step_s")
    with np.errstate(divide="ignore", invalid="ignore"):
        for source, times in _TIMES.items():
            step_s, jumps = (times(steps), {}) if times else clock_times(steps, restarted)
            usable = (step_s > 0) & (step_s < np.inf)
            if usable.any():
                step_s = step_s if usable.all() else np.where(usable, step_s, np.nan)
                return rest.with_(step_s=step_s), source, jumps
    return rest.without("step_s"), "", {}


def tokens_of(steps: Columns) -> Floats:
    """Return the tokens in each step."""
    if "tokens" in steps:
        return steps["tokens"]
    length = steps["mean_seq_len"] if "mean_seq_len" in steps else steps.get("seq_len")
    return steps.get("global_batch") * length


_TIMES: dict[str, Callable[[Columns], Floats] | None] = {
    "printed": lambda steps: steps.get("step_s"),
    "the progress bar": lambda steps: steps.get("bar_s"),
    "the elapsed time": lambda steps: steps.get("elapsed_step_s"),
    "the whole run's average": lambda steps: steps.get("run_s"),
    "timestamps": None,
    "the sum of the phases": lambda steps: steps.get("phases_s"),
    "the printed samples per second": lambda steps: (
        steps.get("global_batch") / steps.get("samples_per_s")
    ),
    "the printed tokens per second": lambda steps: (
        tokens_of(steps)
        / np.fmax(steps.get("tokens_per_s"), steps.get("tokens_per_gpu_s") * steps.get("gpus"))
    ),
}
