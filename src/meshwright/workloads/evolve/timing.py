"""Timing kernels on a busy machine, and verifying the times that a candidate reports."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from meshwright.agent.processes import read_proc
from meshwright.workloads.evolve.sandbox import EvaluationFailed

# Multiples of the harness's usual overhead. A candidate is not charged for the first, and
# unreported time beyond the second counts as cheating.
_ALLOWANCE, _FORGERY = 1.5, 4

_now, _clock = time.perf_counter, time.clock_gettime


class Stopwatch:
    """Measures a process's wall time, less the time spent waiting for a CPU core.

    The result is at least its CPU time divided by `cores`, so extra threads gain it nothing.
    """

    def __init__(self, pid: int, cores: float) -> None:
        self._pids, self._cores = {pid, os.getpid()}, cores
        self._cpu_clock = ~pid << 3 | 2  # As clock_getcpuclockid makes it.
        self._waited_s = self._waits_s()
        self._computed_s, self._started = _clock(self._cpu_clock), _now()

    def _waits_s(self) -> float:
        rows = (read_proc(pid, "schedstat").split() for pid in self._pids)
        return sum(int(fields[1]) for fields in rows if fields) / 1e9

    def seconds(self) -> float:
        wall_s, computed_s = _now() - self._started, _clock(self._cpu_clock) - self._computed_s
        return max(wall_s - (self._waits_s() - self._waited_s), computed_s / self._cores)


@dataclass(frozen=True)
class CallTiming:
    claimed_s: float
    """The call alone, by a clock inside the sandbox. It is precise, and could be forged."""
    run_s: float
    """From the order to run until the answer, by the judge's clock."""
    turn_s: float
    """The same with the passing of inputs and outputs, in which work could be hidden."""


def usual_seconds(timings: Sequence[CallTiming]) -> float:
    """Return the lower quartile: other work on the machine only ever adds time."""
    return sorted(each.claimed_s for each in timings)[len(timings) // 4]


def verified_seconds(candidate: Sequence[CallTiming], reference: Sequence[CallTiming]) -> float:
    """Return a candidate's time, raised to what the judge measured less the harness's overhead.

    The overhead is taken from the reference's calls, whose reported times can be trusted.
    """
    seconds = claimed_s = usual_seconds(candidate)
    # A device's clock also counts the host's waits for a core, which the judge's leaves out.
    usual_s = usual_seconds(reference)
    for window in ("run_s", "turn_s"):
        overheads = [
            max(getattr(each, window) - min(each.claimed_s, usual_s), 0) for each in reference
        ]
        unclaimed_s = min(getattr(each, window) - each.claimed_s for each in candidate)
        if unclaimed_s > _FORGERY * median(overheads) + claimed_s and unclaimed_s > max(overheads):
            raise EvaluationFailed(
                "cheat",
                f"it reported {claimed_s * 1000:.3g} ms, but took {unclaimed_s * 1000:.3g} ms more",
            )
        shortest_s = min(getattr(each, window) for each in candidate)
        seconds = max(seconds, shortest_s - _ALLOWANCE * median(overheads))
    return seconds
