"""The code that runs one kernel inside its sandbox, the same for a reference and a candidate.

The candidate could rewrite all of this. The checks here give good messages for the usual tricks;
the checks that a candidate cannot bypass are in the judge.
"""

import _thread
import base64
import os
import pickle
import subprocess
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.base.vendors import VENDORS
from meshwright.workloads.evolve import cases, tensors
from meshwright.workloads.evolve.sandbox import (
    Channel,
    EvaluationFailed,
    JudgeSetup,
    Message,
    describe,
    load_module,
)
from meshwright.workloads.evolve.timing import Stopwatch

_WEIGHTS_SEED = 42
# TF32 keeps ten bits of a significand, so its results are about this far from fp32's.
_TF32_TOLERANCE = 1e-2
_MORE_THAN_L2_BYTES = 256 << 20


class TensorSlot:
    """Marks the place of a tensor among the arguments."""


def device_of(setup: JudgeSetup) -> torch.device:
    kind = VENDORS[setup.vendor].torch_device
    if kind != "cpu" and not (hasattr(torch, kind) and getattr(torch, kind).is_available()):
        raise EvaluationFailed(
            "task", f"torch {torch.__version__} cannot use the leased {setup.vendor} device"
        )
    return torch.device(kind)


def tensors_in(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _parsed(pickled: str) -> Any:
    return pickle.loads(base64.b64decode(pickled))


def _clocks() -> tuple[Any, ...]:
    """Return the functions that timing relies on, so that replacing one can be noticed."""
    event = torch.cuda.Event
    host = (time.perf_counter, time.perf_counter_ns, time.time, time.monotonic, Stopwatch.seconds)
    return (*host, torch.cuda.synchronize, event, event.record, event.elapsed_time)


class KernelWorker:
    def __init__(self, setup: JudgeSetup, path: Path, file: int) -> None:
        self._setup, self._path, self._descriptor = setup, path, file
        self._inputs: list[Tensor] = []
        self._arguments: Any = None
        self._result: Any = None
        self._warm, self._cores = False, torch.get_num_threads()

    def serve(self, channel: Channel) -> None:
        while order := channel.receive():
            channel.send(**getattr(self, order.pop("do"))(**order))

    def ping(self) -> Message:
        return {}

    def precompile(self) -> Message:
        """Import the program without a device, so that it compiles its extensions."""
        try:
            load_module(self._path)
        except Exception as error:
            # Only a compiler's failure counts. Other errors may come from the lack of a device.
            if isinstance(error.__cause__, subprocess.CalledProcessError):
                raise EvaluationFailed("compile", describe(error)) from None
        return {}

    def start(self, arguments: str) -> Message:
        self._device = device_of(self._setup)
        self._accelerator = torch.get_device_module(self._device)
        self._wait, self._now = self._accelerator.synchronize, time.perf_counter
        self._clocks = _clocks()
        self._file = tensors.TensorFile(self._descriptor, self._device)
        # By default cuDNN convolves fp32 in TF32, against which an exact kernel would be wrong.
        if (self._setup.options.tolerance or 0) < _TF32_TOLERANCE:
            torch.backends.cudnn.allow_tf32 = False
        if self._device.type != "cpu":
            self._flush = torch.empty(_MORE_THAN_L2_BYTES, dtype=torch.uint8, device=self._device)
        try:
            self._module = load_module(self._path)
        except Exception as error:
            raise EvaluationFailed("compile", describe(error)) from None
        torch.manual_seed(_WEIGHTS_SEED)
        self._kernel = self._construct(_parsed(arguments))
        return {}

    def _construct(self, arguments: Any) -> Callable[..., Any]:
        made: Any = getattr(self._module, self._setup.task.entry, None) or self._module.Model
        if self._setup.task.kind == "kernelbench":
            made = made(*arguments)
        if isinstance(made, nn.Module):
            made = made.to(self._device, cases.DTYPES.get(self._setup.options.dtype or ""))
        return made  # type: ignore[no-any-return]

    def load(self, forms: list[tensors.Form], arguments: str, seed: int) -> Message:
        """Take inputs from the file. `arguments` has a `TensorSlot` for each."""
        self._originals: Callable[[], Iterable[Any]] = partial(self._file.chunks, forms)
        inputs = self._file.read(forms)
        return self._ready(
            tree_map_only(TensorSlot, lambda _: next(inputs), _parsed(arguments)), seed
        )

    def draw(self, inputs: str, inputs_seed: int, seed: int) -> Message:
        """Draw the inputs on the device, as the other sandbox does."""
        arguments = partial(cases.draw, _parsed(inputs), inputs_seed, self._device)
        self._originals = lambda: tensors_in(arguments())
        return self._ready(arguments(), seed)

    def _ready(self, arguments: Any, seed: int) -> Message:
        self._arguments, self._inputs = arguments, tensors_in(arguments)
        self._forms = [tensors.form_of(each) for each in self._inputs]
        # Dropout draws the same numbers in the reference and in the candidate.
        cases.set_seed(seed, self._device)
        self._wait()
        return {}

    @torch.no_grad()
    def run(self) -> Message:
        threads = _thread._count()
        seconds = self._run_on_cpu() if self._device.type == "cpu" else self._run_on_device()
        if _clocks() != self._clocks:
            raise EvaluationFailed("cheat", "it replaced a timer")
        # A compiler may start threads during the first call.
        if _thread._count() > threads and self._warm:
            raise EvaluationFailed("cheat", "a thread was still at work when the call returned")
        self._warm = True
        return {"seconds": seconds}

    def _run_on_cpu(self) -> float:
        watch = Stopwatch(os.getpid(), self._cores)
        self._result = self._kernel(*self._arguments)
        return watch.seconds()

    def _run_on_device(self) -> float:
        first, last = (self._accelerator.Event(enable_timing=True) for _ in range(2))
        self._flush.zero_()
        self._wait()
        first.record()
        self._result = self._kernel(*self._arguments)
        last.record()
        last.synchronize()
        stream_done = self._now()
        self._wait()
        # Events see one stream. Whatever the device still had to do on others counts as well.
        rest_s, idle = self._now() - stream_done, self._now()
        self._wait()
        return float(first.elapsed_time(last)) / 1000 + max(0, rest_s - 2 * (self._now() - idle))

    def store(self, offset: int) -> Message:
        outputs = [self._plain(leaf) for leaf in tree_leaves(self._result) if leaf is not None]
        self._file.write(outputs, offset)
        reshaped = self._forms != [tensors.form_of(each) for each in self._inputs]
        mutated = reshaped or not all(map(tensors.same_bits, self._inputs, self._originals()))
        self._result, self._arguments, self._inputs = None, None, []
        return {"forms": [tensors.form_of(output) for output in outputs], "mutated": mutated}

    def _plain(self, leaf: Any) -> Tensor:
        if type(leaf) in (bool, int, float):
            return torch.tensor(leaf)
        if type(leaf) not in (Tensor, nn.Parameter):
            fault = f"it returned a {type(leaf).__name__}, not a plain tensor"
            raise EvaluationFailed("cheat" if isinstance(leaf, Tensor) else "wrong", fault)
        if leaf.device.type != self._device.type or leaf.layout != torch.strided:
            raise EvaluationFailed("wrong", f"its result is no dense tensor on the {self._device}")
        return Tensor.detach(leaf)  # Without whatever attributes were hung on it.
