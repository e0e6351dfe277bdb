"""Checkpoints that any layout can resume, and the trained model in Hugging Face's format.

Each rank writes the parts that it owns. The manifest comes last, and makes the checkpoint exist.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import read_document, write_document
from meshwright.spec.layout import Layout
from meshwright.spec.placement import Placement
from meshwright.workloads.learner import Learner
from meshwright.workloads.models import Blank
from meshwright.workloads.moves import Move
from meshwright.workloads.shards import box_of, holders, inside, overlap
from meshwright.workloads.world import World

FORMAT = "checkpoint/1"
_MANIFEST = "checkpoint.json"


class Checkpoint:
    """The folder of one step."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Any]:
        return read_document(self.path / _MANIFEST, FORMAT)

    def mismatch(self, what: str) -> InputError:
        return InputError(
            f"this checkpoint is not of {what}",
            file=self.path,
            remedy="Resume it as it was, on any ranks, or start a new run.",
        )

    def save_tensors(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        path = self.path / f"{name}.safetensors"
        self.path.mkdir(parents=True, exist_ok=True)
        on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        try:
            save_file(on_host, path, {"format": FORMAT})
        except SafetensorError as error:
            raise MeshwrightError(f"cannot write it: {error}", file=path) from None
        _flush(path)

    def load_tensors(self, name: str) -> dict[str, Tensor]:
        return load_file(self.path / f"{name}.safetensors")

    def save_learner(self, learner: Learner) -> dict[str, Any]:
        """Write this rank's parts, and return what the manifest must say of them."""
        name, rank = learner.net.call.weights, learner.team.world.rank
        state = learner.state()
        if owned := {f"{kind}/{key}": state[kind][key] for kind in state for key in learner.owned}:
            self.save_tensors(f"{name}.{rank}", owned)
        return {
            "updates": learner.updates,
            "first_gpu": learner.team.placement.first_gpu,
            "layout": asdict(learner.team.layout),
            "shapes": _shapes(learner),
        }

    def load_learner(self, learner: Learner, saved: Mapping[str, Any] | None) -> None:
        """Read whatever parts overlap this rank's, in whichever layout they were written."""
        name, team = learner.net.call.weights, learner.team
        if saved is None or saved["shapes"] != _shapes(learner):
            raise self.mismatch(f"the {name} model {learner.net.call.model.name}")
        learner.updates = saved["updates"]
        written = Placement(saved["first_gpu"], Layout(**saved["layout"]))
        state = learner.state()
        with ExitStack() as stack:

            @cache
            def file_of(rank: int) -> Any:
                path = self.path / f"{name}.{rank}.safetensors"
                return stack.enter_context(safe_open(path, "pt"))

            for key in learner.net.cuts:
                mine = box_of(learner.net.cuts[key], team.placement, team.world.rank)
                for held, ranks in holders(learner.net.cuts[key], written).items():
                    if part := overlap(held, mine):
                        for kind, parts in state.items():
                            stored = file_of(ranks[0]).get_slice(f"{kind}/{key}")
                            parts[key][inside(part, mine)] = stored[inside(part, held)]


def _shapes(learner: Learner) -> dict[str, str]:
    return {name: "x".join(map(str, cut.shape)) for name, cut in learner.net.cuts.items()}


def _flush(path: Path) -> None:
    """A node may lose power right after the older checkpoints are deleted."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


class Checkpoints:
    """The checkpoints of one role, in a folder that all its ranks see."""

    def __init__(self, world: World, folder: Path, keep: int) -> None:
        self._world, self.folder, self._keep = world, folder, keep

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step:09d}")

    def _complete(self) -> list[Path]:
        return sorted(manifest.parent for manifest in self.folder.glob(f"step-*/{_MANIFEST}"))

    def latest(self) -> Checkpoint | None:
        # One rank decides, as a network file system may show the others an older listing.
        found = self._world.gather(self._complete() if self._world.rank == 0 else [])[0]
        return Checkpoint(found[-1]) if found else None

    def commit(self, step: int, entries: Mapping[str, Any]) -> None:
        """Wait for every rank's files, write their entries as the manifest, and drop old steps."""
        merged = {key: value for each in self._world.gather(entries) for key, value in each.items()}
        if self._world.rank == 0:
            manifest = self.at(step).path / _MANIFEST
            write_document(manifest, FORMAT, {"step": step, **merged})
            _flush(manifest)
            for path in set(self.folder.glob("step-*")) - set(self._complete()[-self._keep :]):
                (path / _MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(path, ignore_errors=True)
        # No rank may exit, and have the others stopped, before the manifest stands.
        self._world.gather(None)


def export_model(
    world: World, placement: Placement, learner: Learner | None, tokenizer: Any, folder: Path
) -> None:
    """Gather a model in the host memory of rank 0, the only one on which transformers writes.

    Every rank calls this.
    """
    move = Move(world, placement, Placement(0, Layout()))
    net = learner.net if learner else None
    mine = (Blank.of(net.model), net.cuts) if net and net.team.leads else None
    blank, cuts = next(filter(None, world.gather(mine)))
    whole = {name: torch.empty(cut.shape) for name, cut in cuts.items() if world.rank == 0}
    if move.involved:
        move.run(cuts, net.parts() if net else {}, whole, torch.float32)
    if world.rank == 0:
        blank.save(whole, tokenizer, folder)
    world.gather(None)
