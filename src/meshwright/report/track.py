"""Sending a log's steps to TensorBoard and Weights & Biases. Their errors never fail a job."""

import hashlib
import math
import os
import select
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypedDict

from meshwright.base.errors import MeshwrightError
from meshwright.base.files import DamagedFile, read_document, write_document
from meshwright.base.rundir import RunDir
from meshwright.measure.columns import Floats
from meshwright.measure.evaluation import evaluation_columns, part_columns
from meshwright.measure.records import tokens_of
from meshwright.report.load import Report, load_report

_EVERY_S = 10
_SENT_FORMAT = "tracked/1"

Point = tuple[int, dict[str, float]]


class Tracker(Protocol):
    def send(self, points: Sequence[Point]) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, report: Report, folder: Path, options: dict[str, Any]) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        given = options.get("folder")
        place = Path(given, Path(report.name).name) if given else folder / "tensorboard"
        self._writer = EventFileWriter(str(place), max_queue_size=1000)

    def send(self, points: Sequence[Point]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        for step, values in points:
            scalars = [
                Summary.Value(tag=name, simple_value=value) for name, value in values.items()
            ]
            event = Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
            self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WandB:
    def __init__(self, report: Report, folder: Path, options: dict[str, Any]) -> None:
        import wandb

        project = options.get("project") or os.environ.get("WANDB_PROJECT")
        self._run = wandb.init(
            project=str(project or report.settings.get("name") or "meshwright"),
            entity=options.get("entity") or None,
            name=report.name,
            # One id for all attempts, so that a resumed job continues its curves.
            id=hashlib.sha256(report.name.encode()).hexdigest()[:16] if report.run else None,
            resume="allow",
            dir=folder,
            config=dict(report.settings),
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_git=True,
                x_disable_stats=True,
                x_disable_meta=True,
                init_timeout=30,
            ),
        )

    def send(self, points: Sequence[Point]) -> None:
        for step, values in points:
            # The newest step stays open, since its evaluation may still follow.
            self._run.log(values, step=step, commit=step != points[-1][0])

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[Report, Path, dict[str, Any]], Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
}


class Tracking:
    """Sends each step once, to whichever trackers still work."""

    def __init__(
        self,
        names: Sequence[str],
        folder: Path,
        options: dict[str, Any] | None = None,
        warn: Callable[[str], None] = print,
    ) -> None:
        self._waiting = list(names)
        self._open: dict[str, Tracker] = {}
        self._folder, self._options, self._warn = folder, options or {}, warn
        self.last_step = self._last_evaluation = -1

    def update(self, report: Report) -> None:
        by_step = dict(_points(report, self.last_step))
        for step, values in _evaluations(report, max(self._last_evaluation, self.last_step - 1)):
            by_step[step] = by_step.get(step, {}) | values
            self._last_evaluation = step
        points = sorted(by_step.items())
        self.last_step = points[-1][0] if points else self.last_step
        for name in [*self._open, *self._waiting]:
            try:
                if name in self._waiting:
                    self._waiting.remove(name)
                    self._open[name] = TRACKERS[name](report, self._folder, self._options)
                self._open[name].send(points)
            except Exception as error:
                self._open.pop(name, None)
                self._give_up(name, error)

    def close(self) -> None:
        for name, tracker in self._open.items():
            try:
                tracker.close()
            except Exception as error:
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        missing = isinstance(error, ImportError)
        remedy = '; install the extra: pip install ".[track]"' if missing else ""
        self._warn(f"warning: nothing more goes to {name}: {error}{remedy}")


def _points(report: Report, after: int) -> Iterator[Point]:
    if report.log.records is None:
        return
    steps = report.log.records.columns
    steps = steps.take(steps["step"] > after)
    step_s = steps.get("step_s")
    tokens_per_s = tokens_of(steps) / step_s
    columns = {
        name: steps.get(name)
        for name in (
            "loss",
            "reward",
            "step_s",
            "peak_bytes",
            "reserved_bytes",
            *part_columns(steps),
        )
    }
    columns |= {"samples_per_s": steps.get("global_batch") / step_s, "tokens_per_s": tokens_per_s}
    if report.summary.mfu and report.summary.tokens_per_s:
        columns["mfu"] = tokens_per_s * (report.summary.mfu / report.summary.tokens_per_s)
    yield from _rows(steps["step"], columns)


def _evaluations(report: Report, after: int) -> Iterator[Point]:
    if report.log.records and len(found := report.log.records.evaluations):
        found = found.take(found["step"] > after)
        yield from _rows(found["step"], {name: found[name] for name in evaluation_columns(found)})


def _rows(steps: Floats, columns: dict[str, Floats]) -> Iterator[Point]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    for step, row in zip(steps.tolist(), rows, strict=False):
        # In the columns, NaN stands for a missing value, and infinity for a NaN in the log.
        known = [(name, x) for name, x in zip(columns, row, strict=True) if not math.isnan(x)]
        yield int(step), {name: math.nan if math.isinf(x) else x for name, x in known}


class _Sent(TypedDict):
    last_step: int


def main() -> None:
    """Follow the run named last on the command line, until standard input closes."""
    from meshwright.runs.progress import record_of
    from meshwright.runs.state import Status

    run = RunDir(Path(sys.argv[-1]))
    record = record_of(run)
    section = record["recipe"]["track"]
    options = section if isinstance(section, dict) else {"to": section}
    names = [options["to"]] if isinstance(options["to"], str) else options["to"]
    if options.get("folder"):
        options["folder"] = Path(record["path"]).parent / Path(options["folder"]).expanduser()
    tracking = Tracking(names, run.path, options, lambda text: print(text, flush=True))
    sent = run.path / "tracked.json"
    with suppress(DamagedFile):  # Without it, every step is sent.
        tracking.last_step = read_document(sent, _SENT_FORMAT, _Sent)["last_step"]
    pause_s, ended = 0.0, False
    while not ended:
        ended = bool(select.select([sys.stdin], [], [], pause_s)[0])
        started = time.process_time()
        try:
            tracking.update(load_report(run, status=Status(run, "running")))
        except MeshwrightError as error:
            print(f"warning: {error}", flush=True)
        write_document(sent, _SENT_FORMAT, {"last_step": tracking.last_step})
        # Each round reads the whole log, so a long one is read less often.
        pause_s = max(_EVERY_S, 20 * (time.process_time() - started)) if pause_s else _EVERY_S
    tracking.close()
