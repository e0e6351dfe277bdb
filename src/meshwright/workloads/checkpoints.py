"""Checkpoints that any layout can resume, and the trained model in Hugging Face's format.

Each rank writes the shards that it owns. A checkpoint is complete once its manifest is written.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import DamagedFile
from meshwright.engines.builtin.checkpoint_folders import (
    FORMAT,
    CheckpointFolder,
    Manifest,
    flush,
    our_folders,
    refuse_if_all_damaged,
    set_aside,
)
from meshwright.engines.builtin.digests import Reading, describe_file
from meshwright.engines.builtin.resuming import Traits, check_traits
from meshwright.engines.builtin.settings import CommonSettings
from meshwright.spec.layout import Layout
from meshwright.spec.placement import Placement
from meshwright.workloads.learner import Learner
from meshwright.workloads.lora import ADAPTER_FOLDER, save_adapter
from meshwright.workloads.models import ModelSkeleton
from meshwright.workloads.parallel_model import weights_placement
from meshwright.workloads.resharding import Resharding
from meshwright.workloads.shards import ParameterShape, box_of, holders, inside, overlap
from meshwright.workloads.world import World

T = TypeVar("T")
Loader = Callable[["Checkpoint", Manifest], None]

# This many second moments of a parameter may be zero by chance, without any damage.
_CHANCE_ZEROS = 8


class Checkpoint:
    """Reads and writes one rank's tensors in the checkpoint of one step."""

    def __init__(self, path: Path, has_checksums: bool = True) -> None:
        self.path, self._has_checksums = path, has_checksums
        self.written: dict[str, dict[str, Any]] = {}
        """The size and the checksum of each file that this rank has saved."""

    def mismatch(self, what: str) -> InputError:
        return InputError(
            f"this checkpoint is not of {what}",
            file=self.path,
            remedy="Resume it as it was, on any ranks, or start a new run.",
        )

    def save_tensors(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        path = self.path / f"{name}.safetensors"
        on_host = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        try:
            save_file(on_host, path, {"format": FORMAT})
        except SafetensorError as error:
            raise MeshwrightError(f"cannot write it: {error}", file=path) from None
        flush(path)
        self.written[path.name] = describe_file(path)

    def load_tensors(self, name: str) -> dict[str, Tensor]:
        return load_file(self.path / f"{name}.safetensors")

    def save_learner(self, learner: Learner) -> dict[str, Any]:
        """Write this rank's shards of a model and its optimizer; return their manifest entry."""
        name, rank = learner.net.call.weights, learner.mesh.world.rank
        _refuse_overflow(learner)
        state = learner.state()
        if owned := {f"{kind}/{key}": state[kind][key] for kind in state for key in learner.owned}:
            self.save_tensors(f"{name}.{rank}", owned)
        return {
            "updates": learner.updates,
            "first_gpu": learner.mesh.placement.first_gpu,
            "layout": asdict(learner.mesh.layout),
            "shapes": _shapes(learner),
        }

    def load_learner(self, learner: Learner, saved: Mapping[str, Any] | None) -> None:
        """Load this rank's shards from the stored ones, which may be in any other layout."""
        name, mesh = learner.net.call.weights, learner.mesh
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

            for key in learner.net.shapes:
                mine = box_of(learner.net.shapes[key], mesh.placement, mesh.world.rank)
                for held, ranks in holders(learner.net.shapes[key], written).items():
                    if part := overlap(held, mine):
                        for kind, parts in state.items():
                            stored = file_of(ranks[0]).get_slice(f"{kind}/{key}")
                            parts[key][inside(part, mine)] = stored[inside(part, held)]
        if not self._has_checksums:
            _refuse_zeroed(state, learner.settings)


def _shapes(learner: Learner) -> dict[str, str]:
    return {name: "x".join(map(str, entry.shape)) for name, entry in learner.net.shapes.items()}


def _refuse_overflow(learner: Learner) -> None:
    """Refuse to save weights that have overflowed, which a finite last loss does not rule out."""
    parts = [part for part in learner.net.parts().values() if part.numel()]
    if parts and not all(norm.isfinite() for norm in torch._foreach_norm(parts)):
        raise MeshwrightError(
            f"non-finite loss ahead: update {learner.updates} made the weights overflow",
            remedy="They were not saved. Lower settings.lr, or add warmup_steps.",
        )


def _refuse_zeroed(state: Mapping[str, Mapping[str, Tensor]], settings: CommonSettings) -> None:
    """Detect zeroed bytes in a checkpoint without checksums, as a state that AdamW cannot reach."""
    # With these betas, the second moment cannot decay to zero before the first does.
    bounded = settings.betas[1] >= settings.betas[0] ** 2
    for key, weight in state["weight"].items():
        first, second = state["exp_avg"][key], state["exp_avg_sq"][key]
        moved = first.abs() > 1e-12
        lost_moment = bounded and (moved & (second == 0)).sum() > _CHANCE_ZEROS
        if lost_moment or (weight.ndim > 1 and (moved & (weight == 0)).sum() > weight.numel() / 2):
            raise DamagedFile(f"the state of {key} is zeroed")


def _load(load: Loader, folder: CheckpointFolder, manifest: Manifest) -> None:
    try:
        load(Checkpoint(folder.path, "files" in manifest), manifest)
    except KeyError as error:
        raise DamagedFile(f"it lacks {error}") from None
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedFile(str(error)) from None


class Checkpoints:
    """Saves, resumes and prunes a role's checkpoints. Every rank must call each method.

    Rank 0 alone lists, renames and deletes, as a network file system may show others an older view.
    """

    def __init__(
        self, world: World, folder: Path, settings: CommonSettings, traits: Callable[[], Traits]
    ) -> None:
        self._world, self._folder, self._settings = world, folder, settings
        self._traits = self._from_first(traits)
        self.kept_step: int | None = None
        """A step that is never pruned."""

    def _on_all(self, work: Callable[[], T]) -> T:
        """Run `work`, and return rank 0's result. Damage that one rank finds is raised on all."""
        try:
            mine: T | DamagedFile = work()
        except DamagedFile as error:
            mine = error
        results = self._world.gather(mine)
        for result in results:
            if isinstance(result, DamagedFile):
                raise result
        return cast(T, results[0])

    def _from_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and return its result on every rank."""
        return cast(T, self._on_all(lambda: work() if self._world.rank == 0 else None))

    def _complete(self) -> list[CheckpointFolder]:
        return self._from_first(lambda: [x for x in our_folders(self._folder) if not x.unfinished])

    def _verified(self, folder: CheckpointFolder, reading: Reading) -> Manifest:
        """Return the manifest, once each rank has checked its share of the files."""
        manifest = self._from_first(folder.read)
        share = slice(self._world.rank, None, self._world.size)
        self._on_all(lambda: folder.verify(manifest, reading, share))
        return manifest

    def resume(self, load: Loader) -> CheckpointFolder | None:
        """Load the newest whole checkpoint and return it. Damaged ones after it are set aside."""
        faults: dict[CheckpointFolder, str] = {}
        found = None
        for folder in self._complete():
            try:
                manifest = self._verified(folder, "all")
                stored = manifest.get("traits", {})
                for note in check_traits(folder, stored, self._traits, self._settings):
                    self._world.say(note)
                self._on_all(partial(_load, load, folder, manifest))
            except DamagedFile as error:
                faults[folder] = error.message
            else:
                found = folder
                break
        if found is None:
            refuse_if_all_damaged(faults)
        # The gather that ended each attempt has made sure that no rank still reads these.
        for folder, fault in faults.items() if self._world.rank == 0 else ():
            aside = set_aside(folder.path, "damaged")
            self._world.say(
                f"warning: the checkpoint of step {folder.step} is damaged ({fault}), "
                f"and is now {aside}"
            )
        return found

    def save(self, step: int, write: Callable[[Checkpoint], Mapping[str, Any]]) -> None:
        """Have every rank `write` its files and entries, add the manifest, and drop old steps."""
        folder = CheckpointFolder.of_step(self._folder, step)
        self._from_first(lambda: self._make_room(folder))
        checkpoint = Checkpoint(folder.path)
        entries: dict[str, Any] = {"files": {}, "traits": self._traits}
        for theirs, files in self._world.gather((write(checkpoint), checkpoint.written)):
            entries |= theirs
            entries["files"] |= files
        # All wait for the manifest, since the first rank to exit gets the others stopped.
        self._from_first(lambda: folder.finish(entries))
        self._world.say(f"checkpoint of step {step}: {folder.path}")
        self._prune(step)

    def _make_room(self, folder: CheckpointFolder) -> None:
        """Create the step's folder. Delete unfinished saves, and rename what else is in the way."""
        for other in our_folders(self._folder):
            if other.unfinished:
                other.delete()
            elif other.step > folder.step:
                self._keep_aside(other.path)
        if os.path.lexists(folder.path):
            self._keep_aside(folder.path)
        folder.begin()

    def _keep_aside(self, path: Path) -> None:
        self._world.say(f"warning: {path} was in the way, and is now {set_aside(path, 'kept')}")

    def _prune(self, step: int) -> None:
        """Delete what is older than the newest `keep_checkpoints` whole ones."""
        older = [folder for folder in self._complete() if folder.step < step]
        wanted = self._settings.keep_checkpoints - 1
        while 0 < wanted < len(older):
            folder = older.pop(0)
            try:
                self._verified(folder, "touched")
                wanted -= 1
            except DamagedFile as error:
                self._world.say(f"warning: {folder.path} is damaged: {error.message}")
        if self._world.rank == 0 and not wanted:
            linked = {path.resolve() for path in self._folder.iterdir() if path.is_symlink()}
            for folder in older:
                if folder.path.resolve() not in linked and folder.step != self.kept_step:
                    folder.delete()


def export_model(
    world: World, placement: Placement, learner: Learner | None, tokenizer: Any, folder: Path
) -> None:
    """Gather a model on rank 0's host, and save it for transformers. Every rank calls this.

    Adapters are merged into the model, and also saved for peft in a folder inside it.
    """
    net, mine = learner.net if learner else None, None
    if net and net.mesh.leads:
        adapter = (net.adapters.config, net.shapes) if net.adapters else None
        spread = weights_placement(net.call, placement)
        mine = (ModelSkeleton.of(net.model), spread, net.weight_shapes, adapter)
    skeleton, spread, shapes, adapter = next(filter(None, world.gather(mine)))
    whole = _on_first_rank(world, spread, shapes, net.weights() if net else {})
    if adapter:
        trained = _on_first_rank(world, placement, adapter[1], net.parts() if net else {})

    def add_files(path: Path) -> None:
        if tokenizer is not None:
            tokenizer.save_pretrained(path)
        if adapter:
            save_adapter(adapter[0], trained, path / ADAPTER_FOLDER)

    if world.rank == 0 and (kept := skeleton.save(whole, add_files, folder)):
        world.say(f"warning: {folder} was not as we had recorded it, and is now {kept}")
    world.gather(None)


def _on_first_rank(
    world: World,
    placement: Placement,
    shapes: Mapping[str, ParameterShape],
    parts: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    whole = {name: torch.empty(entry.shape) for name, entry in shapes.items() if world.rank == 0}
    Resharding(world, placement, Placement(0, Layout())).run(shapes, parts, whole, torch.float32)
    return whole
