"""The life of a rank under either engine: start, resume, step, report, checkpoint, save."""

import json
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Generic, NoReturn, Protocol

import torch.distributed as dist
import transformers
from safetensors import SafetensorError

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import read_document
from meshwright.engines.builtin import SETTINGS_FORMAT, S, parse_settings
from meshwright.spec.flow import Flow
from meshwright.spec.placement import Plan
from meshwright.spec.plan_file import load_plan
from meshwright.workloads.checkpoints import Checkpoint, Checkpoints
from meshwright.workloads.memory import Memory
from meshwright.workloads.rehearsal import rehearse
from meshwright.workloads.world import World

Record = dict[str, Any]
STEP_PREFIX = "[meshwright] "
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer")


@dataclass(frozen=True)
class Context(Generic[S]):
    world: World
    memory: Memory
    plan: Plan
    flow: Flow
    settings: S
    folder: Path
    """Where the checkpoints and the trained model go."""


class Work(Protocol):
    saves_by_default: bool

    def step(self, step: int) -> Record:
        """Do this rank's part of a step, counted from 1, and return what it has to report."""

    def summarize(self, reports: list[Record]) -> Record:
        """Return the figures of the step's line, from all ranks' reports."""

    def save(self, checkpoint: Checkpoint) -> Record:
        """Write this rank's files, and return its entries for the manifest."""

    def load(self, checkpoint: Checkpoint, manifest: Record) -> None: ...

    def export(self, folder: Path) -> None: ...

    def close(self) -> None: ...


class StopRequest:
    """Turns the signals that end a job into a flag, so that the step can finish first."""

    def __init__(self) -> None:
        self.number = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        asked = signal.Signals[os.environ.get("MESHWRIGHT_CHECKPOINT_SIGNAL", "SIGTERM")]
        for number in {signal.SIGTERM, signal.SIGINT, asked}:
            self._before[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: FrameType | None) -> None:
        self.number = number

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)


def open_context(folder: Path, kind: type[S]) -> Context[S]:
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
        rehearse(world, plan, plan.flow)
    memory = Memory(world.device)
    if settings.memory_cap:
        memory.cap(settings.memory_cap)
    if shared := os.environ.get("MESHWRIGHT_CHECKPOINT_DIR"):
        output = Path(shared) / os.environ.get("MESHWRIGHT_ROLE", "")
    else:
        output = folder / "checkpoints"
    return Context(world, memory, plan, plan.flow, settings, output)


def run_steps(context: Context[Any], work: Work) -> int:
    """Run from the latest checkpoint to the last step, or to a signal. Return the exit status."""
    world, settings = context.world, context.settings
    checkpoints = Checkpoints(world, context.folder, settings.keep_checkpoints)
    saves = work.saves_by_default if settings.save is None else settings.save
    done = _resume(world, checkpoints, work)
    saved_at = time.monotonic()
    context.memory.take_peak_bytes()
    with StopRequest() as request:
        for step in range(done + 1, settings.steps + 1):
            started = time.perf_counter()
            report = work.step(step)
            overdue = time.monotonic() - saved_at > settings.checkpoint_interval
            # Signals and clocks differ between ranks, which must all decide alike.
            reports, numbers, dues = zip(
                *world.gather((report, request.number, overdue)), strict=True
            )
            times = {"step": step, "steps": settings.steps, "step_s": time.perf_counter() - started}
            world.say(STEP_PREFIX + json.dumps(_rounded(times | work.summarize(list(reports)))))

            last = step == settings.steps
            stops = any(numbers) and not last
            regular = settings.checkpoint_steps and step % settings.checkpoint_steps == 0
            if stops or regular or any(dues) or (last and saves):
                checkpoints.commit(step, work.save(checkpoints.at(step)))
                world.say(f"checkpoint of step {step}: {checkpoints.at(step).path}")
                saved_at = time.monotonic()
                context.memory.take_peak_bytes()
            if stops:
                return int(128 + max(numbers))
    if saves:
        work.export(context.folder)
        world.say(f"trained model: {context.folder / 'model'}")
    return 0


def _resume(world: World, checkpoints: Checkpoints, work: Work) -> int:
    if (checkpoint := checkpoints.latest()) is None:
        return 0
    manifest = checkpoint.read()
    try:
        work.load(checkpoint, manifest)
    except (SafetensorError, FileNotFoundError, KeyError) as error:
        raise InputError(
            f"a damaged checkpoint: {error}",
            file=checkpoint.path,
            remedy="Delete this folder to resume from the one before it.",
        ) from None
    world.say(f"resumed after step {manifest['step']} from {checkpoint.path}")
    return int(manifest["step"])


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.7g}") if isinstance(value, float) else value


def run_folder(folder: Path, kind: type[S], make: Callable[[Context[S]], Work]) -> int:
    context = open_context(folder, kind)
    work = make(context)
    try:
        return run_steps(context, work)
    finally:
        work.close()


def main(run: Callable[[Path], int]) -> NoReturn:
    """Be the program of one rank: `python -m meshwright.workloads.ENGINE FOLDER`."""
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
