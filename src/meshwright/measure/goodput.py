"""Goodput: the share of a job's time that went into steps that count, and where the rest went."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from meshwright.base.units import DAY_S
from meshwright.measure.columns import Columns, Floats, changes
from meshwright.measure.pauses import steps_spanned
from meshwright.measure.records import Records
from meshwright.measure.warmup import MAD_TO_STDEV, MAX_WARMUP, sampled, warmup_count

PARTS = ("steps_s", "startup_s", "saving_s", "validation_s", "lost_steps_s", "hangs_s", "waiting_s")
_HANG_STEPS = 5
"""A pause between steps is a hang from this many step times, unless it recurs or is a save."""
_STALL_STEPS = 2
"""A single step that takes this many step times longer than its neighbours has stalled."""
_LEAST_STALL_S, _LEAST_HANG_S, _LEAST_FINAL_HANG_S = 0.25, 2.0, 10.0
_HOUR_S = 3600


@dataclass(frozen=True)
class AttemptTimes:
    """What a run's supervisor saw of one attempt. Times are in seconds since the epoch."""

    started: float
    ended: float
    position: int
    """Where its log begins in the joined logs of all attempts."""
    log_times: Sequence[tuple[float, int]] = ()
    """Pairs of a time and the size that its log had then."""
    hangs: Sequence[tuple[float, float]] = ()
    """The start and end of each hang."""
    failed: bool = False


def divide_time(
    records: Records, attempts: Sequence[AttemptTimes] = (), began_s: float | None = None
) -> dict[str, float]:
    """Return the seconds in each of `PARTS`, or nothing if the log cannot tell.

    For a run, they add up to the time from the start of its first attempt to the end of its last.
    A plain log has only its timestamps and timers; `began_s` is the first time of day in it.
    """
    rows = records.history
    if not records.numbered and records.time_source != "printed":
        return {}  # A record may stand for any number of steps.
    times = _run_times(rows, attempts) if attempts else _elapsed(rows.get("clock_s"))
    step_s = rows["step_s"] if "step_s" in rows else _step_times(rows, times)
    if not np.isfinite(step_s).any():
        return {}
    account = _Account(rows.with_(step_s=step_s, time=times))
    if attempts:
        account.add_run(attempts)
    else:
        account.add_log(began_s)
    return account.parts()


def _run_times(rows: Columns, attempts: Sequence[AttemptTimes]) -> Floats:
    """Return when each record was written, or NaN where that was not noted."""
    times = np.full(len(rows), np.nan)
    for attempt, own in zip(attempts, _rows_of(rows, attempts), strict=True):
        if len(attempt.log_times):
            noted, sizes = np.array(attempt.log_times, float).T
            index = sizes.searchsorted(rows["position"][own] - attempt.position, "right")
            times[own] = np.append(noted.clip(attempt.started, attempt.ended), np.nan)[index]
    return times


def _rows_of(rows: Columns, attempts: Sequence[AttemptTimes]) -> list[slice]:
    edges = np.maximum.accumulate(rows["position"]).searchsorted([a.position for a in attempts])
    return [slice(*pair) for pair in zip(edges, [*edges[1:], len(rows)], strict=True)]


def _elapsed(clock_s: Floats) -> Floats:
    """Return times of day as a count that runs on past midnight, and past daylight saving."""
    dated = np.isfinite(clock_s)
    if dated.sum() < 2:
        return clock_s
    gaps_s = np.diff(clock_s[dated])
    odd = np.flatnonzero((gaps_s < 0) | (gaps_s > _HOUR_S))
    usual_s, wrapped_s = np.median(sampled(gaps_s)), gaps_s[odd] % DAY_S
    was_set = (wrapped_s > DAY_S - 2 * _HOUR_S) | (
        abs(wrapped_s - usual_s - _HOUR_S) <= max(2, usual_s / 4)
    )
    gaps_s[odd] = np.where(was_set, usual_s, wrapped_s)
    times = clock_s.copy()
    times[dated] = np.cumsum(np.concatenate((clock_s[dated][:1], gaps_s)))
    return times


def _step_times(rows: Columns, times: Floats) -> Floats:
    """Return the usual time from one step to the next, for a log that gives no step times."""
    ticks = changes(times)
    gaps = np.diff(rows["step"][ticks])
    each_s = (np.diff(times[ticks]) / gaps.clip(1))[gaps > 0]
    each_s = each_s[np.isfinite(each_s)]
    return np.full(len(rows), np.median(each_s) if len(each_s) else np.nan)


class _Account:
    """Adds up a job's seconds: first what its records time, then the gaps between them."""

    def __init__(self, rows: Columns) -> None:
        self._rows, self._totals = rows, dict.fromkeys(PARTS, 0.0)
        self._firsts = changes(rows["attempt"])
        warm = np.zeros(len(rows), bool)
        for first, end in zip(self._firsts, [*self._firsts[1:], len(rows)], strict=True):
            early = rows.take(slice(first, min(end, first + 5 * MAX_WARMUP)))
            warm[first : first + max(1, warmup_count(early))] = True
        step_s = rows["step_s"]
        timed = np.isfinite(step_s)
        settled = sampled(step_s[timed & ~warm] if (timed & ~warm).any() else step_s[timed])
        self._usual_s = float(np.median(settled))
        self._noise_s = MAD_TO_STDEV * float(np.median(abs(settled - self._usual_s)))
        self._busy_s = self._add_steps(np.where(timed, step_s, self._usual_s), warm)
        self._later_s = np.zeros(len(rows))
        for column, part in (("save_s", "saving_s"), ("validation_s", "validation_s")):
            for name, seconds in ((column, self._busy_s), (f"later_{column}", self._later_s)):
                if name in rows:
                    seconds += np.nan_to_num(rows[name])
                    self._totals[part] += float(rows.known(name).sum())

    def _add_steps(self, step_s: Floats, warm: NDArray[np.bool_]) -> Floats:
        """Add the steps' own time, and return how much of it each record holds."""
        step = self._rows["step"]
        lost = np.zeros(len(step), bool)
        redone_from = np.inf
        for start, first in zip(self._firsts[-2::-1], self._firsts[:0:-1], strict=True):
            redone_from = min(redone_from, step[first])
            lost[start:first] = step[start:first] >= redone_from
        spans = steps_spanned(step)
        if lost.any():
            spans[~lost] = steps_spanned(step[~lost])
        work_s = step_s * spans
        slow = np.flatnonzero(warm | (step_s > self._usual_s + 8 * self._noise_s))
        # A slowdown that lasts is step time, so a step is also held against its neighbours.
        beside_s = np.minimum(step_s[slow - 1], step_s[np.minimum(slow + 1, len(step) - 1)])
        level_s = np.where(warm[slow], self._usual_s, np.maximum(beside_s, self._usual_s))
        excess_s = (step_s[slow] - level_s).clip(0) * spans[slow]
        saved = self._rows.get("saved")[slow] > 0
        stalled = excess_s > np.maximum(_STALL_STEPS * level_s, _LEAST_STALL_S)
        excess_s *= warm[slow] | saved | stalled
        self._totals["startup_s"] += excess_s[warm[slow]].sum()
        self._totals["saving_s"] += excess_s[saved & ~warm[slow]].sum()
        self._add_long_pauses(excess_s[stalled & ~saved & ~warm[slow]])
        self._totals["lost_steps_s"] += work_s[lost].sum() - excess_s[lost[slow]].sum()
        self._totals["steps_s"] += work_s[~lost].sum() - excess_s[~lost[slow]].sum()
        return work_s

    def _add_long_pauses(self, pauses_s: Floats) -> None:
        """Add pauses that nothing explains. One that recurs, as evaluation does, is no hang."""
        usual_s = np.median(pauses_s) if len(pauses_s) else 0
        alike = (pauses_s > usual_s / 1.5) & (pauses_s < usual_s * 1.5)
        routine = (alike & (alike.sum() >= 3)) | (pauses_s < _LEAST_HANG_S)
        self._totals["waiting_s"] += pauses_s[routine].sum()
        self._totals["hangs_s"] += pauses_s[~routine].sum()

    def _gaps(self, own: slice) -> tuple[NDArray[np.intp], Floats]:
        """Return the last row of each timestamp, and the idle seconds before all but the first."""
        times = self._rows["time"][own]
        dated = np.flatnonzero(np.isfinite(times))
        lasts = dated[np.diff(times[dated], append=np.inf) != 0]
        later_s = self._later_s[own]
        done_s = np.cumsum(self._busy_s[own] + later_s) - later_s
        return lasts + own.start, np.diff(times[lasts] - done_s[lasts])

    def _add_gaps(self, lasts: NDArray[np.intp], idle_s: Floats) -> None:
        """Add the time between records that their steps and timed pauses leave over."""
        saved = np.zeros(len(idle_s), bool)
        if "saved" in self._rows:
            saved = np.diff(np.nancumsum(self._rows["saved"])[lasts]) > 0
        saving = saved & (idle_s > 0)
        long = ~saving & (idle_s > max(_HANG_STEPS * self._usual_s, _LEAST_HANG_S))
        self._totals["saving_s"] += idle_s[saving].sum()
        self._add_long_pauses(idle_s[long])
        # Rounded timestamps make these both too long and too short, which cancels out.
        self._totals["waiting_s"] += idle_s[~saving & ~long].sum()

    def add_log(self, began_s: float | None) -> None:
        lasts, idle_s = self._gaps(slice(0, len(self._rows)))
        if not len(lasts):
            return
        startup_s = 0.0
        if began_s is not None:
            until_first_s = (self._rows["time"][lasts[0]] - began_s) % DAY_S
            startup_s = max(0.0, until_first_s - self._busy_s[: lasts[0] + 1].sum())
            startup_s = startup_s if until_first_s < DAY_S / 2 else 0.0
        # A restart is taken to need as long as the first start did, and to have waited before.
        restarted = np.diff(self._rows["attempt"][lasts]) > 0
        again_s = idle_s[restarted].clip(0, startup_s).sum()
        self._totals["startup_s"] += startup_s + again_s
        self._totals["waiting_s"] += idle_s[restarted].clip(0).sum() - again_s
        self._add_gaps(lasts, np.where(restarted, 0, idle_s))

    def add_run(self, attempts: Sequence[AttemptTimes]) -> None:
        for attempt, own in zip(attempts, _rows_of(self._rows, attempts), strict=True):
            self._add_attempt(attempt, own)
        for earlier, later in pairwise(attempts):
            self._totals["waiting_s"] += max(0.0, later.started - earlier.ended)

    def _add_attempt(self, attempt: AttemptTimes, own: slice) -> None:
        left_s = attempt.ended - attempt.started - (self._busy_s + self._later_s)[own].sum()
        lasts, idle_s = self._gaps(own)
        if not len(lasts):
            hung_s = min(max(left_s, 0), sum(end - start for start, end in attempt.hangs))
            self._totals["hangs_s"] += hung_s
            self._totals["startup_s" if left_s > 0 else "waiting_s"] += left_s - hung_s
            return
        first_time, last_time = self._rows["time"][lasts[[0, -1]]]
        startup_s = max(
            0, first_time - attempt.started - self._busy_s[own.start : lasts[0] + 1].sum()
        )
        self._totals["startup_s"] += startup_s
        left_s -= startup_s + idle_s.sum()
        times = self._rows["time"][lasts]
        for start, end in attempt.hangs:
            # What the supervisor saw as a hang is one, however often it recurs.
            gap = times.searchsorted((start + end) / 2) - 1
            if 0 <= gap < len(idle_s) and idle_s[gap] > 0:
                self._totals["hangs_s"] += idle_s[gap]
                idle_s[gap] = 0
        self._add_gaps(lasts, idle_s)
        # What is left passed after the last step.
        ended_hung = any((start + end) / 2 > last_time for start, end in attempt.hangs)
        is_long = left_s > max(_HANG_STEPS * self._usual_s, _LEAST_FINAL_HANG_S)
        if left_s <= 0:
            part = "waiting_s"
        elif ended_hung:
            part = "hangs_s"
        elif self._rows.get("later_saved")[own.stop - 1] > 0:
            part = "saving_s"
        else:
            part = "hangs_s" if attempt.failed and is_long else "waiting_s"
        self._totals[part] += left_s

    def parts(self) -> dict[str, float]:
        totals = {part: float(seconds) for part, seconds in self._totals.items()}
        if totals["waiting_s"] < 0:  # The timers claim more than the clock saw.
            totals["steps_s"] = max(0.0, totals["steps_s"] + totals["waiting_s"])
            totals["waiting_s"] = 0.0
        return totals if 0 < sum(totals.values()) < np.inf else {}
