"""Evaluating on held-out data between steps, and remembering the best result across resumes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict, cast

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from meshwright.base.files import DamagedFile, read_document, write_document
from meshwright.engines.builtin.checkpoint_folders import set_aside
from meshwright.engines.builtin.digests import json_digest
from meshwright.measure.evaluation import SIGNS
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.world import World

_FORMAT = "evaluation/1"


@dataclass(frozen=True)
class HeldOutResult:
    figure: Literal["eval_loss", "eval_reward"]
    value: float
    """NaN if no row could be scored."""
    rows: int
    by_row: Sequence[float] = ()
    """Each row's value, where `value` is their mean. NaN marks a row without one."""
    others: dict[str, Any] = field(default_factory=dict)
    """Further figures for the log, without their prefix `eval_`."""


class Evaluator(Protocol):
    def basis(self) -> Any:
        """Return, as JSON, all that must stay the same for two results to be comparable."""

    def evaluate(self, step: int, check_stop: Callable[[], None]) -> HeldOutResult:
        """Return the result on every rank. Before each batch, all call `check_stop`."""


@contextmanager
def evaluating(net: ParallelModel) -> Iterator[None]:
    """Use a model that is being trained without dropout or gradients, and leave it as it was."""
    modes = {module: module.training for module in net.root.modules()}
    net.root.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
            # It would otherwise keep its gathered weights for a backward pass that never comes.
            if isinstance(module, FSDPModule):
                module.reshard()


def standard_error(values: Sequence[float]) -> float | None:
    finite = np.array([value for value in values if math.isfinite(value)])
    return float(finite.std(ddof=1) / math.sqrt(len(finite))) if len(finite) > 1 else None


class _Best(TypedDict):
    step: int
    figure: str
    value: float
    by_row: list[float | None]


class _History(TypedDict):
    basis: str
    kept: bool
    """Whether the best step's model and checkpoint were saved."""
    evaluated: int | None
    best: _Best | None


class EvaluationHistory:
    """The last evaluated step and the best result, in `evaluation.json`. All ranks call alike.

    The file is written after the best model, so a run that dies in between repeats both.
    """

    def __init__(self, world: World, folder: Path) -> None:
        self._world, self._path = world, folder / "evaluation.json"
        self.best_folder = folder / "best"
        own = self._read() if world.rank == 0 else _new("", False)
        self._stored: _History = world.gather(own)[0]

    def _read(self) -> _History:
        if self._path.exists():
            with suppress(DamagedFile):
                return cast(_History, read_document(self._path, _FORMAT, _History))
            self._world.say(f"warning: {self._path} is damaged, so the best result is forgotten")
        return _new("", False)

    @property
    def kept_step(self) -> int | None:
        """The step whose checkpoint must not be pruned."""
        best = self._stored["best"]
        return best["step"] if best and self._stored["kept"] else None

    @property
    def evaluated_step(self) -> int | None:
        return self._stored["evaluated"]

    def begin(self, basis: Any, keeps: bool) -> None:
        """Forget earlier results unless they have this basis. Their best model is renamed."""
        digest = self._world.gather(json_digest(basis))[0]
        if (digest, keeps) == (self._stored["basis"], self._stored["kept"]):
            return
        if self._stored["best"] and digest != self._stored["basis"]:
            self._world.say("the evaluation has changed, so earlier results no longer count")
        if self._world.rank == 0 and self.best_folder.exists():
            self._world.say(f"the best model so far is now {set_aside(self.best_folder, 'kept')}")
        self._stored = _new(digest, keeps)

    def is_best(self, result: HeldOutResult) -> bool:
        best = self._stored["best"]
        improves = best is None or SIGNS[result.figure] * (result.value - best["value"]) > 0
        return math.isfinite(result.value) and improves

    def figures(self, step: int, result: HeldOutResult) -> dict[str, Any]:
        """Return the figures of an evaluation's line in the log."""
        name, best = result.figure.removeprefix("eval_"), self._stored["best"]
        figures = {name: result.value, "stderr": standard_error(result.by_row), "rows": result.rows}
        if name == "reward" and math.isnan(result.value):
            del figures[name]
        if self.is_best(result):
            figures["best_step"] = step
        elif best:
            # The rows are the same, so their changes vary far less than their values.
            before = (math.nan if value is None else value for value in best["by_row"])
            changes = [new - old for new, old in zip(result.by_row, before, strict=False)]
            figures |= {"best_step": best["step"], "change_stderr": standard_error(changes)}
        return {f"eval_{key}": x for key, x in (figures | result.others).items() if x is not None}

    def record(self, step: int, result: HeldOutResult) -> None:
        if self.is_best(result):
            by_row = [value if math.isfinite(value) else None for value in result.by_row]
            self._stored["best"] = _Best(
                step=step, figure=result.figure, value=result.value, by_row=by_row
            )
        self._stored["evaluated"] = step
        if self._world.rank == 0:
            write_document(self._path, _FORMAT, self._stored)

    def describe_best(self) -> str:
        best = self._stored["best"]
        if best is None or not self._stored["kept"]:
            return ""
        found = f"{best['figure']} {best['value']:.4g} at step {best['step']}"
        return f"best model ({found}): {self.best_folder / 'model'}"


def _new(basis: str, keeps: bool) -> _History:
    return _History(basis=basis, kept=keeps, evaluated=None, best=None)
