"""Storing, now and then, when a node's ranks arrived at their latest collectives.

`measure/stragglers.py` compares the ranks. Nodes sample at the same times of day, so that their
records cover the same calls without any order being sent.
"""

import json
import math
import socket
import time
from contextlib import suppress
from typing import Any

from meshwright.agent.inspector import Inspector
from meshwright.base.files import write_atomic
from meshwright.base.launch import Launch
from meshwright.base.rundir import Attempt

FORMAT = "arrivals/1"
_SHORTEST_PERIOD_S, _USUAL_PERIOD_S = 8, 128
_NODES_PER_S = 4
"""In a large job the period grows, so that this many nodes write a file each second."""
_ANSWER_S = 1
_CALLS_IN_JOB, _FEWEST_CALLS = 1 << 19, 32
_STAMP_TOLERANCE_S = 0.01


def sampling_period_s(nodes: int, age_s: float) -> int:
    """Return a power of two, so that nodes that began at different times still sample together."""
    wanted_s = max(_SHORTEST_PERIOD_S, min(age_s / 8, _USUAL_PERIOD_S), nodes / _NODES_PER_S)
    return 1 << math.ceil(math.log2(wanted_s))


class ArrivalSampler:
    """Asks the ranks without waiting for them. A job without process groups gets no file."""

    def __init__(self, launch: Launch, attempt: Attempt, node: int, inspector: Inspector) -> None:
        self._path, self._inspector, self._nodes = attempt.arrivals(node), inspector, launch.nodes
        self._one_clock = launch.nodes == 1 or launch.target.backend == "local"
        self._calls_kept = max(_CALLS_IN_JOB // max(launch.devices_used, 1), _FEWEST_CALLS)
        self._started = time.monotonic()
        self._asked = False
        self._due = self._next_sample()
        self._clock_ahead_s: float | None = 0.0 if self._one_clock else None

    def _next_sample(self) -> float:
        period_s = sampling_period_s(self._nodes, time.monotonic() - self._started)
        return time.monotonic() + period_s - time.time() % period_s

    def wait_s(self) -> float:
        """Return how long it is until `update` has work."""
        return max(self._due - time.monotonic(), 0)

    def update(self) -> None:
        if self.wait_s():
            return
        self._asked = not self._asked
        if self._asked:
            self._inspector.ask_for_arrivals()
            self._due = time.monotonic() + _ANSWER_S
        else:
            self.store()
            self._due = self._next_sample()

    def store(self) -> None:
        """Write the ranks' latest answers, unless the file has them already."""
        records = [self._shortened(each) for each in self._inspector.new_arrivals()]
        with suppress(OSError):  # The job must go on, also on a full disk.
            if records and self._path.parents[1].exists():  # A deleted run must not come back.
                if self._clock_ahead_s is None:
                    self._clock_ahead_s = self._measure_clock()
                about = {"host": socket.gethostname(), "clock_ahead_s": self._clock_ahead_s}
                write_atomic(self._path, json.dumps({"format": FORMAT, **about, "ranks": records}))

    def _shortened(self, record: dict[str, Any]) -> dict[str, Any]:
        groups = {
            name: group | {"calls": group["calls"][-self._calls_kept :]}
            for name, group in record["groups"].items()
        }
        return record | {"groups": groups}

    def _measure_clock(self) -> float:
        """Return the least by which our clock must be ahead of the file server's."""
        before = time.time()
        write_atomic(self._path, json.dumps({"format": FORMAT, "host": "", "ranks": []}))
        after, stamped = time.time(), self._path.stat().st_mtime
        if self._path.stat().st_mtime_ns % 10**9 == 0:  # It stamps whole seconds, as Lustre does.
            before -= 1
        return max(before - stamped - _STAMP_TOLERANCE_S, min(after - stamped, 0))
