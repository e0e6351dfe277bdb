"""How far a run has come, from the two ends of its newest log, however long that is."""

import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from meshwright.agent.log_times import load_log_times
from meshwright.base import shared_fs
from meshwright.base.errors import InputError
from meshwright.base.launch import load_launch
from meshwright.base.units import MIB
from meshwright.measure.log import Log, LogReader
from meshwright.measure.loss_log import loss_readers
from meshwright.measure.metrics import Steps, summarise
from meshwright.measure.work import Work
from meshwright.runs.progress import planned_work, record_of, stated_dialect
from meshwright.runs.state import Status

_HEAD_BYTES = MIB // 4
"""Engines state their batch and their last step as they start."""
_TAIL_BYTES = (MIB // 4, 2 * MIB, 16 * MIB)
"""Tried in turn, since much else may be printed between two steps."""
_RECENT_RECORDS = 50


@dataclass(frozen=True)
class Standing:
    """A run's latest step, and its pace over the last few. None means that the log does not say."""

    step: int | None
    last_step: int | None
    """The step with which it is to end."""
    loss: float | None
    reward: float | None
    step_s: float | None
    samples_per_s: float | None
    tokens_per_s: float | None
    mfu: float | None
    time_left_s: float | None
    quiet_s: float | None
    """While it runs, how long ago it last printed anything."""
    eval_loss: float | None = None
    eval_reward: float | None = None


def read_standing(status: Status) -> Standing | None:
    """Return where a run stands, or None if it has logged no step that we can read."""
    with suppress(InputError, OSError):  # The status itself says what is wrong with the run.
        record = record_of(status.run)
        work = planned_work(status.run, record)
        readers = loss_readers(stated_dialect(record), work.known())
        # An attempt that is still starting has no step, and the one before it then tells most.
        for attempt in reversed(status.run.attempts()[-2:]):
            if not shared_fs.exists(attempt.launch):
                continue
            launch = load_launch(attempt.launch)
            for role in sorted(launch.roles, key=lambda role: role.name != record.get("role")):
                for rank in dict.fromkeys((0, launch.world_size(role) - 1)):
                    path = attempt.log(role.name, rank)
                    head_of = attempt.log(role.name, 0)
                    if shared_fs.exists(path) and (found := _read_ends(path, head_of, readers)):
                        return _standing(
                            status, *found, work, path, attempt.log_times(role.name, rank)
                        )
    return None


def _read_ends(path: Path, head_of: Path, readers: list[LogReader]) -> tuple[Log, int] | None:
    """Return a log without its middle, and what to add to a position to get that in the file."""
    shared_fs.refresh(path)
    size = path.stat().st_size
    for tail_bytes in _TAIL_BYTES:
        whole = size <= _HEAD_BYTES + tail_bytes
        # Megatron prints its settings on the first rank and its steps on the last.
        head = b"" if whole and path == head_of else _read(head_of, 0, _HEAD_BYTES)
        head = head[: head.rfind(b"\n") + 1]
        tail = _read(path, 0, size) if whole else _read(path, size - tail_bytes, tail_bytes)
        tail = tail if whole else tail[tail.find(b"\n") + 1 :]
        for reader in readers:
            log = reader.read(io.BytesIO(head + tail))
            if log.records and log.records.history["position"][-1] >= len(head):
                return log, size - len(head) - len(tail)
        if whole:
            break
    return None


def _read(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


def _standing(
    status: Status, log: Log, shift: int, work: Work, path: Path, times: Path
) -> Standing | None:
    if log.records is None:
        return None
    steps, which = log.records.columns, Steps()
    if len(steps) > 2 * _RECENT_RECORDS:
        which = Steps(window=(steps["step"][-_RECENT_RECORDS], np.inf))
    summary = summarise(log, which, work)
    step = int(log.records.reached) if log.records.numbered else None
    step_s = summary.mean_step_s or _pace_s(log, shift, times)
    running, time_left_s = status.state == "running", None
    if running and step_s and step is not None and summary.planned_last_step:
        # Validation and saving will go on taking their share.
        spent = summary.time_spent
        paused_s = spent.get("saving_s", 0) + spent.get("validation_s", 0)
        slowed = 1 + paused_s / spent["steps_s"] if spent.get("steps_s") else 1
        time_left_s = max(0, summary.planned_last_step - step) * step_s * slowed
    return Standing(
        step,
        summary.planned_last_step,
        summary.last_loss,
        summary.last_reward,
        step_s,
        summary.samples_per_s,
        summary.tokens_per_s,
        summary.mfu,
        time_left_s,
        max(0.0, shared_fs.age_s(path)) if running else None,
        summary.last_eval_loss,
        summary.last_eval_reward,
    )


def _pace_s(log: Log, shift: int, times: Path) -> float | None:
    """Return the recent step time by when the lines were written, for a log that gives none."""
    if not (log.records and log.records.numbered and (samples := load_log_times(times))):
        return None
    noted, sizes = np.array(samples, float).T
    rows = log.records.history
    index = sizes.searchsorted(rows["position"] + shift, "right")
    dated = np.flatnonzero(index < len(sizes))[-_RECENT_RECORDS:]
    if len(dated) < 2 or not (steps := rows["step"][dated[-1]] - rows["step"][dated[0]]) > 0:
        return None
    return float((noted[index[dated[-1]]] - noted[index[dated[0]]]) / steps) or None
