"""The main loop of a rank of a built-in engine: start, resume, step, report and checkpoint."""

import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NoReturn, Protocol

import torch.distributed as dist
import transformers

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import read_document
from meshwright.engines.builtin.resuming import Traits, check_steps
from meshwright.engines.builtin.settings import SETTINGS_FORMAT, S, parse_settings
from meshwright.spec.flow import Flow
from meshwright.spec.placement import Plan
from meshwright.spec.plan_file import load_plan
from meshwright.workloads.checkpoints import Checkpoint, Checkpoints
from meshwright.workloads.communicators import start_communicators
from meshwright.workloads.evaluation import EvaluationHistory, Evaluator
from meshwright.workloads.memory import MemoryMeter, fullest, lift_cap
from meshwright.workloads.save_schedule import SaveSchedule
from meshwright.workloads.step_line import step_line
from meshwright.workloads.warm_up import warm_up
from meshwright.workloads.world import World

Record = dict[str, Any]
# gloo raises a plain RuntimeError for a lost peer, so only its text tells.
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer")


@dataclass(frozen=True)
class RankContext(Generic[S]):
    world: World
    memory: MemoryMeter
    plan: Plan
    flow: Flow
    settings: S
    folder: Path
    """Where the checkpoints and the trained model go."""

    def new_save_schedule(self) -> SaveSchedule:
        interval_s = self.settings.checkpoint_interval
        return SaveSchedule(
            self.flow, self.plan.iteration_s, interval_s, leads=self.world.rank == 0
        )


class Workload(Protocol):
    """What an engine's program supplies to `StepLoop`."""

    saves_by_default: bool
    evaluator: Evaluator | None

    def step(self, step: int) -> Record:
        """Do this rank's part of a step, counted from 1, and return what it has to report."""

    def summarize(self, reports: list[Record]) -> Record:
        """Return the figures of the step's line, from all ranks' reports."""

    def traits(self) -> Traits:
        """Return what must stay the same for a checkpoint to be resumed."""

    def save(self, checkpoint: Checkpoint) -> Record:
        """Write this rank's files, and return its entries for the manifest."""

    def load(self, checkpoint: Checkpoint, manifest: Record) -> None: ...

    def export(self, folder: Path) -> None: ...

    def close(self) -> None: ...


class StopRequest(ExitStack):
    """Records in `number` a signal that ends the job, so that the step can finish first."""

    number = 0

    def __enter__(self) -> "StopRequest":
        asked = signal.Signals[os.environ.get("MESHWRIGHT_CHECKPOINT_SIGNAL", "SIGTERM")]
        for number in {signal.SIGTERM, signal.SIGINT, asked}:
            previous_handler = signal.signal(number, self._note)
            self.callback(signal.signal, number, previous_handler)
        return self

    def _note(self, number: int, _frame: object) -> None:
        self.number = number


def open_context(folder: Path, kind: type[S]) -> RankContext[S]:
    """Join the other ranks, and read the plan and the settings that the engine left in `folder`."""
    plan = load_plan(folder / "plan.json")
    settings = parse_settings(kind, read_document(folder / "settings.json", SETTINGS_FORMAT))
    if plan.flow is None or plan.cluster is None:
        raise InputError("a plan for a cost table names no model to run", file=folder / "plan.json")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    world = World(plan.cluster.device.vendor, settings.collective_timeout)
    if (needed := max(call.span.stop for call in plan.calls.values())) > world.size:
        raise InputError(f"the plan needs {needed} ranks, and {world.size} were started")
    if world.device.type == "cpu":
        warm_up(world, plan, plan.flow)
    else:
        start_communicators(world, plan, plan.flow)
    memory = MemoryMeter(world.device)
    if settings.memory_cap:
        memory.cap(settings.memory_cap)
    if shared := os.environ.get("MESHWRIGHT_CHECKPOINT_DIR"):
        output = Path(shared) / os.environ.get("MESHWRIGHT_ROLE", "")
    else:
        output = folder / "checkpoints"
    return RankContext(world, memory, plan, plan.flow, settings, output)


class _SignalledError(Exception):
    """Raised on all ranks at once, with the number of a signal that one of them has received."""


class StepLoop:
    """Takes a workload from its latest checkpoint to its last step, or to a signal."""

    def __init__(self, context: RankContext[Any], work: Workload) -> None:
        self._context, self._work = context, work
        self._world, self._settings = world, settings = context.world, context.settings
        self._checkpoints = Checkpoints(world, context.folder, settings, work.traits)
        self._history = EvaluationHistory(world, context.folder)
        self._schedule, self._request = context.new_save_schedule(), StopRequest()
        self._saves = work.saves_by_default if settings.save is None else settings.save
        self._keeps_best = self._saves if settings.keep_best is None else settings.keep_best

    def run(self) -> int:
        """Return the exit status."""
        self._resume()
        done, evaluated = self._schedule.done, self._history.evaluated_step
        with self._request:
            try:
                # A stop may have cut the last evaluation short, or its data may have changed.
                if evaluated is None or (
                    evaluated != done and self._settings.evaluates_after(done)
                ):
                    self._evaluate()
                for step in range(done + 1, self._settings.steps + 1):
                    self._step(step)
                    if self._settings.evaluates_after(step):
                        self._evaluate()
            except _SignalledError as signalled:
                self._save()
                return 128 + int(signalled.args[0])
        if self._saves:
            self._export(self._context.folder)
            self._world.say(f"trained model: {self._context.folder / 'model'}")
        if best := self._history.describe_best():
            self._world.say(best)
        self._schedule.end()
        return 0

    def _resume(self) -> None:
        if resumed := self._checkpoints.resume(self._work.load):
            check_steps(resumed.step, self._settings.steps, resumed.path)
            self._world.say(f"resumed after step {resumed.step} from {resumed.path}")
            self._schedule.done = self._schedule.saved = resumed.step
        elif is_later_attempt():
            self._world.say("there is no checkpoint, so training starts over at step 1")
        if self._work.evaluator:
            self._history.begin(self._work.evaluator.basis(), self._keeps_best)
        self._checkpoints.kept_step = self._history.kept_step
        self._context.memory.take_peak_bytes()

    def _step(self, step: int) -> None:
        settings, schedule, started = self._settings, self._schedule, time.perf_counter()
        with schedule.stepping():
            report, held = self._work.step(step), self._context.memory.take_device_figures()
            mine = (report, held, self._request.number, schedule.is_save_due())
            # Signals and clocks differ between ranks, which must all decide alike.
            reports, helds, numbers, dues = zip(*self._world.gather(mine), strict=True)
        times = {"step": step, "steps": settings.steps, "step_s": time.perf_counter() - started}
        self._log(times | self._work.summarize(list(reports)) | fullest(helds))
        schedule.done = step

        last = step == settings.steps
        if any(numbers) and not last:
            raise _SignalledError(max(numbers))
        regular = settings.checkpoint_steps and step % settings.checkpoint_steps == 0
        if regular or any(dues) or (last and self._saves):
            self._save()

    def _evaluate(self) -> None:
        """Evaluate the present weights on any held-out data, and keep them if they are best."""
        if self._work.evaluator is None:
            return
        step, started = self._schedule.done, time.perf_counter()
        with self._schedule.stepping("evaluation"):
            result = self._work.evaluator.evaluate(step, self._check_stop)
        figures = self._history.figures(step, result)
        self._log({"step": step, **figures, "validation_s": time.perf_counter() - started})
        if self._keeps_best and self._history.is_best(result):
            # The checkpoint goes first, so that no resume starts before the best model's step.
            self._save()
            self._export(self._history.best_folder)
        self._history.record(step, result)
        self._checkpoints.kept_step = self._history.kept_step
        self._context.memory.take_peak_bytes()
        self._context.memory.take_device_figures()

    def _check_stop(self) -> None:
        if number := max(self._world.gather(self._request.number)):
            raise _SignalledError(number)

    def _save(self) -> None:
        """Write a checkpoint, unless there is one of the present step."""
        if self._schedule.saved < self._schedule.done:
            with self._schedule.saving():
                self._checkpoints.save(self._schedule.done, self._work.save)
            self._context.memory.take_peak_bytes()

    def _export(self, folder: Path) -> None:
        # The export may start a communicator, which needs room outside the allocator.
        self._context.memory.release_cache()
        with self._schedule.saving():
            self._work.export(folder)

    def _log(self, line: Record) -> None:
        self._world.say(step_line(line))


def is_later_attempt() -> bool:
    return os.environ.get("MESHWRIGHT_ATTEMPT", "1") != "1"


def run_folder(kind: type[S], make: Callable[[RankContext[S]], Workload], folder: Path) -> int:
    """Run a workload as the plan and the settings in `folder` say, and return the exit status."""
    context = open_context(folder, kind)
    with closing(make(context)) as work:
        return StepLoop(context, work).run()


def main(run: Callable[[Path], int]) -> NoReturn:
    """Run one rank, as `python -m meshwright.workloads.ENGINE FOLDER`, and exit."""
    try:
        if len(sys.argv) != 2:
            raise InputError("give one argument, the folder with plan.json and settings.json")
        status = run(Path(sys.argv[1]))
        # Only after a clean end: NCCL would wait here for ranks that are stuck in a collective.
        dist.destroy_process_group()
    except MeshwrightError as error:
        print(f"error: {error}", file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        lift_cap()
        status = 1
        if isinstance(error, OSError) and error.errno:
            print(f"error: {error}", file=sys.stderr)
        elif lost := _PEER_LOST.search(str(error)):
            print(f"stopping, as another rank has ended: {lost[0]}", file=sys.stderr)
        else:
            traceback.print_exc()
    # Tearing down torch takes a second, during which peers that lost us would seem to fail first.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
