"""Whether a log reaches the last step that it announces, or is cut short."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from meshwright.measure.columns import Columns, Floats
from meshwright.measure.dialect import Dialect
from meshwright.measure.records import Records


@dataclass(frozen=True)
class Ending:
    reached: int | None = None
    """The last step since the last restart. None if the log does not number its steps."""
    stated: int | None = None
    """The number of the step with which the job was to end."""
    interval: int = 1
    """Steps from one record to the next."""
    announced: bool = False
    """The job said that it had finished, or that it was leaving early on purpose."""

    def why_incomplete(self, last_step: float | None = None) -> str | None:
        """Describe how the log stops before `last_step`, by default its own stated last step."""
        end = self.stated if last_step is None else last_step
        if end is None or self.announced:
            return None
        if self.reached is None:
            return f"the log ends before the job has done its {end:,.0f} steps"
        if self.reached + self.interval > end:
            return None  # No further record was due.
        return f"the log stops at step {self.reached:,} of {end:,.0f}"


def find_ending(dialect: Dialect, records: Records) -> Ending:
    steps = records.columns
    steps = steps.take(slice(max(1, int(steps["step"].searchsorted(records.reached, "right")))))
    announced = records.announced_end
    stated = _last(steps, "final_step")
    if (total := _last(steps, "total_steps")) and stated is None:
        from_zero = dialect.counts_from == 0 or (records.numbered and steps["step"][0] == 0)
        stated = total - 1 if from_zero else total
    if bar_step := _last(steps, "bar_step"):
        return Ending(bar_step, stated, announced=announced)  # A bar shows every step.
    if not records.numbered:
        return Ending(stated=stated, announced=announced)
    reached, interval = int(records.reached), _interval(steps["step"])
    if stated and (exit_interval := _last(steps, "exit_interval")):
        stated = min(stated, -(-reached // exit_interval) * exit_interval)
    return Ending(reached, stated, interval, announced)


def ends_mid_record(dialect: Dialect, rows: Mapping[str, Columns], unended_line: str) -> bool:
    """Whether a log's last line, which has no line end, is only the start of a step's line."""
    for name, line in dialect.lines.items():
        is_marked = any(mark in unended_line for mark in line.marks)
        if line.role == "step" and len(rows[name]) > 1 and is_marked:
            values = line.read(unended_line + "\n") or {}
            evaluations = (each for each in dialect.lines.values() if each.role == "evaluation")
            if not values and any(each.read(unended_line + "\n") for each in evaluations):
                return False
            before = rows[name].take(slice(-2, -1)).without("position", "rank", "clock_s")
            return any(len(before.known(column)) and column not in values for column in before)
    return False


def _interval(step: Floats) -> int:
    """Return the logging interval in steps. Many engines also log their first step."""
    gaps = np.diff(step[-10:], prepend=[0] if len(step) == 1 else [])
    if len(step) == 2 and step[0] == 1:
        return int(step[1])
    return max(1, int(np.sort(gaps)[len(gaps) // 2]))


def _last(steps: Columns, name: str) -> int | None:
    values = steps.known(name)
    return int(values[-1]) if len(values) and values[-1] > 0 else None
