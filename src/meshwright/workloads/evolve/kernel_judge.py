"""Scoring a kernel against its reference, on the same device and the same fresh inputs.

The two run in separate sandboxes and take turns; the one that waits is frozen. The judge chooses
the inputs, compares every result, timed ones included, and checks reported times by its clock.
"""

import base64
import math
import os
import pickle
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from meshwright.agent import processes
from meshwright.engines.evolve.evaluator import Status
from meshwright.workloads.evolve import cases, tensors
from meshwright.workloads.evolve.cases import KernelCase
from meshwright.workloads.evolve.kernel_worker import (
    KernelWorker,
    TensorSlot,
    device_of,
    tensors_in,
)
from meshwright.workloads.evolve.sandbox import (
    EvaluationFailed,
    JudgeSetup,
    Message,
    Sandbox,
    load_module,
)
from meshwright.workloads.evolve.timing import (
    CallTiming,
    Stopwatch,
    usual_seconds,
    verified_seconds,
)

_SUSPICIOUS_SPEEDUP = 10
_HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class _Turn:
    timing: CallTiming
    forms: Any
    offset: int
    """The outputs' dtypes and shapes, and where they start in the kernel's file."""
    mutated: bool


def _pickled(value: Any) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def _group(pid: int) -> int | None:
    with suppress(ProcessLookupError):
        return os.getpgid(pid)
    return None


class _Kernel:
    """The sandbox of a candidate or of the reference, paused except when it is being called."""

    def __init__(self, setup: JudgeSetup, folder: Path) -> None:
        self._setup, self._descriptor = setup, processes.memory_file("tensors")
        worker = KernelWorker(setup, folder / "program.py", self._descriptor)
        self.sandbox = Sandbox(setup, folder, worker.serve, (self._descriptor,))
        self.sandbox.ask(do="ping")
        # In a namespace of its own, the worker is a child of the process that we forked.
        self._pid = [pid for pid in processes.descendants() if _group(pid) == self.sandbox.pid][-1]
        self._cores = torch.get_num_threads() if setup.vendor == "cpu" else math.inf

    @cached_property
    def file(self) -> tensors.TensorFile:
        """Made at first use, as it starts a device context that no sandbox may inherit."""
        return tensors.TensorFile(self._descriptor, device_of(self._setup))

    @contextmanager
    def awake(self) -> Iterator[Sandbox]:
        self.sandbox.signal(signal.SIGCONT)
        try:
            yield self.sandbox
        finally:
            self.sandbox.signal(signal.SIGSTOP)

    def take_turn(self, inputs: list[Tensor], order: Message) -> _Turn:
        offset = self.file.write(inputs)
        # From here on it can see the inputs, so all of this is on the clock.
        try:
            turn = Stopwatch(self._pid, self._cores)
            with self.awake() as sandbox:
                sandbox.ask(**order)
                run = Stopwatch(self._pid, self._cores)
                seconds, run_s = sandbox.ask(do="run").get("seconds"), run.seconds()
                stored, turn_s = sandbox.ask(do="store", offset=offset), turn.seconds()
        except OSError:
            raise EvaluationFailed("error", "the process ended between two calls") from None
        if not (isinstance(seconds, float) and 0 < seconds < math.inf):
            raise EvaluationFailed("cheat", "it answered in place of the harness")
        timing = CallTiming(seconds, run_s, turn_s)
        return _Turn(timing, stored.get("forms"), offset, bool(stored.get("mutated")))


@contextmanager
def _blaming_the_task() -> Iterator[None]:
    try:
        yield
    except EvaluationFailed as refusal:
        raise EvaluationFailed("task", f"the reference failed: {refusal.message}") from None


class _Comparison:
    def __init__(self, setup: JudgeSetup, folder: Path) -> None:
        self._setup, self._home = setup, folder / "reference"
        self._home.mkdir()
        (self._home / "program.py").write_text(setup.task.reference, "utf-8")
        # Forked first, they inherit no input, result or seed, and no device context.
        self._candidate = _Kernel(setup, folder / "candidate")
        self._reference = _Kernel(setup, self._home)
        self._device = device_of(setup)
        np.random.seed()
        self._first: list[Tensor] | None = None
        self._constant = True

    def run(self) -> Message:
        task, options = self._setup.task, self._setup.options
        if task.kind == "trimul":
            found, arguments = cases.trimul_cases(task.sizes), []
        else:
            problem = load_module(self._home / "program.py")
            found = cases.kernelbench_cases(problem, options.dtype, options.vary_inputs)
            torch.manual_seed(0)
            arguments = problem.get_init_inputs()
        with _blaming_the_task(), self._reference.awake() as sandbox:
            sandbox.ask(do="start", arguments=_pickled(arguments))
        with self._candidate.awake() as sandbox:
            sandbox.ask(do="start", arguments=_pickled(arguments))
        times = []
        for case in found:
            if case.timed:
                times.append(self._time(case))
                continue
            try:
                self._try(case)
            except EvaluationFailed as refusal:
                if not (case.optional and refusal.status == "task"):
                    raise
                break
        return self._verdict(*(geometric_mean(column) for column in zip(*times, strict=True)))

    def _time(self, case: KernelCase) -> tuple[float, float]:
        """Return the seconds of the reference and of the candidate."""
        options = self._setup.options
        self._try(case)  # This call compiles.
        self._check_nothing_escaped()
        rounds: list[tuple[CallTiming, CallTiming]] = []
        deadline = time.monotonic() + options.timing_budget
        while len(rounds) < options.trials or (
            len(rounds) < options.timings and time.monotonic() < deadline
        ):
            # Whichever goes second finds torch's code in the caches.
            rounds.append(self._try(case, candidate_first=len(rounds) % 2 == 1))
        self._check_nothing_escaped()
        reference, candidate = zip(*rounds, strict=True)
        return usual_seconds(reference), verified_seconds(candidate, reference)

    def _try(
        self, case: KernelCase, candidate_first: bool = False
    ) -> tuple[CallTiming, CallTiming]:
        inputs, order = self._fresh_inputs(case)
        early = self._candidate.take_turn(inputs, order) if candidate_first else None
        with _blaming_the_task():
            expected = self._reference.take_turn(inputs, order)
        wanted = list(self._reference.file.read(expected.forms, expected.offset))
        if case.optional and not all(output.isfinite().all() for output in wanted):
            raise EvaluationFailed("task", "the reference is not defined on these inputs")
        turn = early or self._candidate.take_turn(inputs, order)
        if fault := self._fault(turn, expected, wanted):
            status, text = fault
            raise EvaluationFailed(status, f"{text} (with {case.name})" if case.name else text)
        self._note_constant(wanted)
        return expected.timing, turn.timing

    def _fresh_inputs(self, case: KernelCase) -> tuple[list[Tensor], Message]:
        """Return the tensors to put in a sandbox's file, and the order that gives it its inputs."""
        inputs_seed, seed = int.from_bytes(os.urandom(7)), int.from_bytes(os.urandom(4))
        # A device draws far faster than the host copies. A seed tells a candidate no more than the
        # inputs would, and it comes at the same moment. A CPU draws slowly, which would widen the
        # harness's overhead, in which work can be hidden.
        if case.seeded and self._device.type != "cpu":
            drawing = {"inputs": _pickled(case.inputs), "inputs_seed": inputs_seed}
            return [], {"do": "draw", **drawing, "seed": seed}
        arguments = cases.draw(case.inputs, inputs_seed, self._device)
        inputs = tensors_in(arguments)
        return inputs, {
            "do": "load",
            "forms": [tensors.form_of(each) for each in inputs],
            "arguments": _pickled(tree_map_only(Tensor, lambda _: TensorSlot(), arguments)),
            "seed": seed,
        }

    def _fault(
        self, turn: _Turn, expected: _Turn, wanted: list[Tensor]
    ) -> tuple[Status, str] | None:
        if turn.mutated and not expected.mutated:
            return "cheat", "it changed its inputs"
        if turn.forms != expected.forms:
            return "wrong", f"it returned {turn.forms!s:.300}, and not {expected.forms!s:.300}"
        with suppress(EOFError):
            found = self._candidate.file.chunks(expected.forms, expected.offset)
            faults = map(self._mismatch, found, wanted)
            return next((("wrong", fault) for fault in faults if fault), None)
        return "cheat", "it answered in place of the harness"

    def _mismatch(self, found: Tensor | Iterable[Tensor], wanted: Tensor) -> str:
        options = self._setup.options
        usual = 1e-2 if wanted.dtype in _HALF or options.dtype in ("fp16", "bf16") else 1e-4
        usual = cases.TRIMUL_TOLERANCE if self._setup.task.kind == "trimul" else usual
        return tensors.mismatch(found, wanted, options.tolerance or usual)

    def _note_constant(self, wanted: list[Tensor]) -> None:
        samples = [each.reshape(-1)[:: max(1, each.numel() // 4096) | 1].clone() for each in wanted]
        first = self._first = self._first or samples
        self._constant = self._constant and all(
            x.shape == y.shape and not self._mismatch(x, y)
            for x, y in zip(first, samples, strict=False)
        )

    def _check_nothing_escaped(self) -> None:
        """A process outside the candidate's group would run on while the reference is timed."""
        groups = (self._candidate.sandbox.pid, self._reference.sandbox.pid)
        for pid in processes.descendants():
            if _group(pid) not in groups and processes.start_ticks(pid):
                raise EvaluationFailed("cheat", "it left a process running")

    def _verdict(self, reference_s: float, candidate_s: float) -> Message:
        speedup, warnings = reference_s / candidate_s, []
        if speedup > _SUSPICIOUS_SPEEDUP:
            warnings.append(f"a speedup above {_SUSPICIOUS_SPEEDUP} is rare: read the program")
        if self._constant:
            warnings.append(
                "the reference's result hardly depends on its inputs: a constant passes"
            )
        metrics = {"reference_s": reference_s, "candidate_s": candidate_s}
        verdict = {"status": "ok", "score": speedup, "metrics": metrics, "warnings": warnings}
        if self._setup.vendor == "nvidia":
            verdict["architecture"] = "{}.{}".format(*torch.cuda.get_device_capability())
        return verdict


def judge(setup: JudgeSetup, folder: Path, job: str) -> Message:
    if job == "score":
        return _Comparison(setup, folder).run()
    _Kernel(setup, folder / "candidate").sandbox.ask(do="precompile")
    return {"status": "ok"}
