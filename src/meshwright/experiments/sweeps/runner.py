"""Running a series: submitting points as there is room, and waiting for their jobs to end."""

import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

from meshwright.assets.code_copies import SweepCode
from meshwright.backends.interface import Outage, QueueFull, Refused
from meshwright.backends.reservation import waiting_for
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import Launch
from meshwright.base.rundir import RunDir
from meshwright.compile.compiler import Compiled
from meshwright.experiments.sweeps.series import Point, Series
from meshwright.experiments.sweeps.slots import has_room
from meshwright.runs.control import cancel
from meshwright.runs.resume.apply import resuming
from meshwright.runs.start import prepare_run
from meshwright.runs.state import Failure, Status, read_statuses
from meshwright.runs.submit import Notice, submit

_QUICKEST_QUERY_S, _SLOWEST_QUERY_S = 0.5, 30


@dataclass
class _ActiveJob:
    point: Point
    driver: "subprocess.Popen[bytes] | None" = None
    state: str = ""


@dataclass
class Runner:
    """Runs a series' points. Jobs are detached, so the next runner can adopt them after Ctrl-C."""

    series: Series
    notice: Notice
    again: Callable[[Status], bool] = lambda _: False
    """Whether a run that ended before this start is to be submitted again."""
    launch_of: Callable[[Compiled], Launch] = lambda compiled: compiled.launch
    """Returns what to submit for a point. It may write to the run's directory."""
    on_wait: Callable[[Point], None] = lambda _: None
    """Called at each poll of an active point, and at its end."""
    stops: Callable[[Point, Status], bool] = lambda _, __: False
    """Whether no further point is to start after this one's end."""
    wait: bool = True
    """If false, submit what has room now, and return."""

    def __post_init__(self) -> None:
        self._points = [point for point in self.series.points if point.compiled]
        self._pending: list[Point] = []
        self._active: dict[RunDir, _ActiveJob] = {}
        self._statuses: dict[RunDir, Status] = {}
        self._prepared: dict[RunDir, tuple[Launch, Mapping[str, str]]] = {}
        self._code = SweepCode(self.series.folder, len(self._points))
        self._stopped = False
        self._again: set[RunDir] = set()
        self._full: set[str] = set()
        self._told: set[str] = set()
        self._query_at, self._query_pause_s = 0.0, _QUICKEST_QUERY_S

    def run(self) -> dict[RunDir, Status]:
        self.series.record()
        self._adopt_earlier_runs()
        with closing(self._code):
            self._submit_and_wait()
        unfinished = [point.run for point in self._points if point.run not in self._statuses]
        return self._statuses | dict(zip(unfinished, read_statuses(unfinished), strict=True))

    def _submit_and_wait(self) -> None:
        while True:
            self._submit_what_has_room()
            if not self.wait or not (self._active or (self._pending and not self._stopped)):
                break
            while not self._poll():
                own = any(job.driver for job in self._active.values())
                time.sleep(0.005 if own else 0.1)

    def _adopt_earlier_runs(self) -> None:
        statuses = read_statuses([point.run for point in self._points])
        for point, status in zip(self._points, statuses, strict=True):
            # A job that the scheduler refused never ran, so nothing is repeated.
            refused = status.state == "failed" and not (status.job_id or status.attempt)
            if status.state == "created" or refused or (status.ended and self.again(status)):
                self._pending.append(point)
                self._again |= {point.run} if status.ended else set()
            elif status.ended:
                self._statuses[point.run] = status
            else:
                self._active[point.run] = _ActiveJob(point)
        if self._statuses or self._active:
            self.notice(
                f"Of {len(self._points)} points, {len(self._statuses)} ended earlier and "
                f"{len(self._active)} in flight are adopted. --fresh would start all anew."
            )

    def _submit_what_has_room(self) -> None:
        """Keep the order within each queue; a full one holds up no other."""
        blocked, waiting = set(self._full), []
        for place, point in enumerate(self._pending):
            if self._stopped or len(self._active) >= (self.series.concurrency or len(self._points)):
                waiting += self._pending[place:]
                break
            queue = _queue_key(point)
            if queue in blocked or not self._has_room(point) or not self._submit(point):
                blocked.add(queue)
                waiting.append(point)
        self._pending = waiting

    def _has_room(self, point: Point) -> bool:
        if point.resolved.recipe.cluster.backend == "local":
            active = [job.point for job in self._active.values()]
            return has_room(point, active, limit_cpus=self.series.concurrency is None)
        # On Ray or inside an allocation, no queue of a scheduler's would keep the points apart.
        shared = point.keeper == "local" and not self.series.concurrency
        return not (shared and any(f.point.keeper == "local" for f in self._active.values()))

    def _submit(self, point: Point) -> bool:
        """Submit a point. Return False if its queue is full, so that it must wait."""
        driver, prepared = None, False
        try:
            with self._ready(point) as (launch, secrets):
                prepared, again = True, point.run in self._again
                job = submit(
                    launch, point.run, secrets=secrets, detach=True, wait=False, again=again
                )
            driver = job.driver
            if driver and (waiting := waiting_for(point.run.submissions()[-1])):
                self.notice(f"{point.label}: {waiting}")
        except QueueFull as full:
            self._full.add(_queue_key(point))
            self._notice_once(f"waiting for room in the queue: {full.message}")
            return False
        except Outage as outage:
            # The job may have been taken. If its status shows otherwise, it is sent again.
            self._notice_once(f"the scheduler does not answer: {outage.message}")
        except Refused as refusal:
            self._notice_once(f"{point.label}: {refusal}")
        except MeshwrightError as error:
            # What fails at the first point, such as a download, would fail at all.
            if prepared or not (self._active or self._statuses):
                raise
            self._end(point, Status(point.run, "failed", failure=Failure("error", str(error))))
            return True
        self._prepared.pop(point.run, None)
        self._active[point.run] = _ActiveJob(point, driver)
        return True

    @contextmanager
    def _ready(self, point: Point) -> Iterator[tuple[Launch, Mapping[str, str]]]:
        """Give the block a point's launch and secrets, to submit for the first time or again."""
        if point.run.submissions():
            with resuming(point.run, notice=self._notice_once) as ready:
                yield ready.launch, point.resolved.secrets.given
            return
        if point.run not in self._prepared:
            compiled = prepare_run(
                point.resolved, point.run, notice=self._notice_once, code=self._code
            )
            self._told |= set(compiled.notices)
            self._prepared[point.run] = self.launch_of(compiled), compiled.secrets
        yield self._prepared[point.run]

    def _notice_once(self, text: str) -> None:
        shown = (p.compiled.notices for p in self._points if p.compiled)
        if text not in self._told and not any(text in notices for notices in shown):
            self.notice(text)
        self._told.add(text)

    def _poll(self) -> bool:
        """Update the active jobs' states. Return whether there may be room to submit more."""
        now, jobs = time.monotonic(), self._active.values()
        due = now >= self._query_at
        asked = [f for f in jobs if (f.driver.poll() is not None if f.driver else due)]
        changed = False
        for job, status in zip(asked, read_statuses([f.point.run for f in asked]), strict=True):
            changed |= status.state != job.state
            self._update(job, status)
        if due:
            for job in self._active.values():
                self.on_wait(job.point)
            local = all(job.point.keeper == "local" for job in jobs) and not self._full
            slower_s = min(self._query_pause_s * 1.25, _SLOWEST_QUERY_S)
            self._query_pause_s = _QUICKEST_QUERY_S if changed or local else slower_s
            self._query_at = time.monotonic() + self._query_pause_s
            self._full.clear()
        return due or changed

    def _update(self, job: _ActiveJob, status: Status) -> None:
        point = job.point
        if status.state == "unknown" and not status.in_doubt:
            self._notice_once(f"the scheduler does not answer: {status.detail}")
        elif status.state == "queued" and job.state != "queued":
            where = f" in {status.queue}" if status.queue else ""
            queued = f"queued{where} as job {status.job_id}"
            self.notice(f"{point.label}: {queued if status.scheduler_id else status.detail}")
        job.state = status.state
        if not (status.ended or status.state == "created"):
            return
        del self._active[point.run]
        if status.ended:
            self._end(point, status)
        else:
            self._pending.insert(0, point)

    def _end(self, point: Point, status: Status) -> None:
        self.on_wait(point)
        self._statuses[point.run] = status
        self._stopped = self._stopped or self.stops(point, status)
        why = f" ({status.failure.kind})" if status.failure else ""
        progress = f"[{len(self._statuses)}/{len(self._points)}]"
        self.notice(f"{progress} {point.label}: {status.state}{why}")


def _queue_key(point: Point) -> str:
    return f"{point.resolved.recipe.cluster.backend} {point.queue}"


def cancel_series(series: Series) -> int:
    """Cancel the runs that are in flight, and return how many there were."""
    if series.is_remote:
        from meshwright.experiments.sweeps.far_series import ask_far_side

        return ask_far_side(series, "cancel", int)
    statuses = read_statuses([point.run for point in series.points])
    active = [status.run for status in statuses if status.state in ("queued", "running", "unknown")]
    for run in active:
        cancel(run)
    return len(active)
