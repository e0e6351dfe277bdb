"""Checking that a built-in engine can resume a checkpoint with its current settings.

A checkpoint records its traits: the settings and inputs that it was trained with. `mw resume`
compares them before it writes anything, and the ranks compare them again whenever they start.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from meshwright.base.errors import InputError
from meshwright.base.files import DamagedFile
from meshwright.base.units import MIB
from meshwright.engines.builtin.checkpoint_folders import (
    CheckpointFolder,
    Manifest,
    our_folders,
    refuse_if_all_damaged,
)
from meshwright.engines.builtin.data_sources import DataLocation, DataSource, data_files, locate
from meshwright.engines.builtin.digests import file_digest, files_digest, json_digest
from meshwright.engines.builtin.settings import (
    CommonSettings,
    S,
    parse_settings,
    planned,
    stored_role,
)
from meshwright.engines.interface import MissingInput, Role

if TYPE_CHECKING:
    from meshwright.spec.flow import Call, Flow

_SAMPLED_MODEL_BYTES = 16 * MIB
_SAMPLED_DATA_BYTES = 512 * MIB
_MOST_READ_BYTES = 2048 * MIB
_MOST_LISTED = 6
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "merges.txt", "*.model")


class Trait(NamedTuple):
    value: Any
    shown: str
    """How messages print the value, which may be a digest."""
    kind: Literal["fixed", "input", "start", "noted"] = "fixed"
    """A change is refused if `fixed`, needs `accept_inputs` if `input`, and is only reported if
    `noted`. `start`, the pretrained weights, is an input that may also change under one name."""


Traits = dict[str, Trait]
"""By the setting's name."""
TraitsOf = Callable[["Flow", S, Path], Traits]
"""Maps a flow, an engine's settings and the working directory to their traits."""


def plain_trait(value: Any, kind: Literal["fixed", "input", "noted"] = "fixed") -> Trait:
    return Trait(value, "unset" if value in ("", None) else str(value), kind)


def data_traits(setting: str, source: DataSource | None, workdir: Path) -> Traits:
    """Return the trait of some data, which may move but not change. Missing data has none."""
    if source is None:
        return {setting: plain_trait("", "input")}
    try:
        location = locate(source, workdir)
    except MissingInput:
        return {}
    digest, files = data_digest(source, location), data_files(location)
    if not files:
        return {setting: Trait(digest, Path(str(source)).name, "input")}
    size = sum(path.stat().st_size for path in files)
    shown = f"{Path(str(source)).name} ({size} bytes, digest {digest[:8]})"
    return {setting: Trait(digest, shown, "input")}


def data_digest(source: DataSource, location: DataLocation) -> str:
    """Return what identifies some data: its files' contents, or else its name, and its options."""
    files = data_files(location)
    most = max(_SAMPLED_DATA_BYTES // max(len(files), 1), MIB)
    parts = [file_digest(path, most) for path in files]
    if not files:
        parts = [Path(source.path[0]).name if location.kind == "function" else source.path[0]]
    options = {key: value for key, value in vars(source).items() if value and key != "path"}
    return parts[0] if len(parts) == 1 and not options else json_digest([parts, options])


def _folder_or_id(name: str, workdir: Path, patterns: tuple[str, ...]) -> str:
    """Return a digest of a folder's files, or else the name, which is a Hub id."""
    if not name or not (folder := workdir / name).is_dir():
        return name
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return files_digest(paths, _SAMPLED_MODEL_BYTES)


def _model_traits(call: Call, workdir: Path) -> Traits:
    key = "model" if call.weights == "actor" else f"models.{call.weights}"
    source = _folder_or_id(call.model.source, workdir, _WEIGHT_FILES)
    # A checkpoint of adapters does not hold their base, so the files of that still matter.
    kind: Literal["input", "start"] = "input" if call.lora_rank else "start"
    traits = {key: Trait(source, call.model.source or "a bare shape", kind)}
    for name in (field.name for field in fields(call.model)):
        value = getattr(call.model, name)
        if isinstance(value, int | float | str) and name not in ("name", "source"):
            traits[f"{key}.{name}"] = plain_trait(value)
    return traits


def training_traits(flow: Flow, settings: CommonSettings, workdir: Path) -> Traits:
    """Return the traits that all built-in engines share: the trained models and their tokens."""
    traits = {"flow": plain_trait(flow.name)}
    for call in flow.calls:
        if call.kind == "train":
            traits |= _model_traits(call, workdir)
    tokenizer = _folder_or_id(settings.tokenizer, workdir, _TOKENIZER_FILES)
    return traits | {
        "settings.tokenizer": Trait(tokenizer, settings.tokenizer or "the model's", "input"),
        "settings.chat_template": plain_trait(settings.chat_template, "noted"),
        "settings.chat_template_kwargs": plain_trait(
            json.dumps(settings.chat_template_kwargs, sort_keys=True), "noted"
        ),
        "settings.seed": plain_trait(settings.seed, "noted"),
        **_lora_traits(flow, settings),
    }


def _lora_traits(flow: Flow, settings: CommonSettings) -> Traits:
    adapted = [call for call in flow.calls if call.kind == "train" and call.lora_rank]
    if not adapted:
        return {"plan.lora_rank": plain_trait(0)}
    traits = {
        "plan.lora_rank": plain_trait(adapted[0].lora_rank),
        "settings.lora_alpha": plain_trait(settings.lora_alpha),
        "settings.lora_target_modules": plain_trait(
            ", ".join(sorted(set(settings.lora_target_modules)))
        ),
    }
    if not all(call.model.source for call in adapted):
        # The frozen base of a bare shape is drawn again from the seed.
        traits["settings.seed"] = plain_trait(settings.seed)
    return traits


def changes(stored: Mapping[str, Any], now: Traits) -> dict[str, str]:
    """Return a phrase for each trait that differs. One that either side lacks is not compared."""
    found = {}
    for name, new in now.items():
        if name in stored:
            old = Trait(*stored[name])
            if old.value != new.value and not (new.kind == "start" and old.shown == new.shown):
                shown = "has other contents" if old.shown == new.shown else f"is {new.shown}"
                found[name] = f"{name} was {old.shown}, and now {shown}"
    return found


def listed(phrases: list[str]) -> str:
    more = len(phrases) - _MOST_LISTED
    return "; ".join(phrases[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")


def check_traits(
    folder: CheckpointFolder, stored: Mapping[str, Any], now: Traits, settings: CommonSettings
) -> list[str]:
    """Refuse a change that would spoil this checkpoint. Return notes on those that are allowed."""
    found = changes(stored, now)
    fixed = [text for name, text in found.items() if now[name].kind == "fixed"]
    inputs = {name: text for name, text in found.items() if now[name].kind in ("input", "start")}
    # The token depends on the new inputs, so it does not accept a later change as well.
    token = "inputs-" + json_digest([now[name].value for name in inputs])[:8]
    remedy = "Resume it as it was, or start a new run with `mw run`."
    if not fixed and (not inputs or settings.accept_inputs == token):
        return list(found.values())
    if not fixed:
        role = folder.path.parent.name
        remedy = (
            "Put back what it had, or start a new run. To go on with the new input, resume with "
            f"roles.{role}.settings.accept_inputs={token}."
        )
    raise InputError(
        f"cannot resume after step {folder.step}: {listed([*fixed, *inputs.values()])}",
        file=folder.path,
        remedy=remedy,
    )


def check_steps(done: int, steps: int, record: Path) -> None:
    if steps < done:
        raise InputError(
            f"cannot resume with settings.steps at {steps}: {done} steps are already done",
            file=record,
            remedy=f"`steps` counts from the start of the run. Set it to {done} or more; "
            f"for {steps} further steps, to {done + steps}.",
        )


def check_checkpoint(
    role: Role, parent: Path, kind: type[S], traits_of: TraitsOf[S]
) -> tuple[CheckpointFolder | None, list[str]]:
    """Return the checkpoint in `parent` that the role would start from, and notes on it.

    To stay quick, it hashes only the modified files of a small checkpoint. The ranks hash all.
    """

    def traits(role: Role) -> Traits:
        return traits_of(planned(role)[1], parse_settings(kind, role.settings), role.workdir)

    faults: dict[CheckpointFolder, str] = {}
    notes: list[str] = []
    for folder in (each for each in our_folders(parent) if not each.unfinished):
        try:
            manifest = folder.read()
            size = sum(each["bytes"] for each in manifest.get("files", {}).values())
            folder.verify(manifest, "touched" if size <= _MOST_READ_BYTES else "none")
        except DamagedFile as error:
            faults[folder] = error.message
            notes.append(f"the checkpoint of step {folder.step} is damaged: {error.message}")
            continue
        if not (stored := manifest.get("traits")):
            stored = _inferred_traits(role, manifest, traits)
            notes.append("its checkpoint has no digest of the data, so an edit would go unnoticed")
        settings = parse_settings(kind, role.settings)
        return folder, notes + check_traits(folder, stored, traits(role), settings)
    refuse_if_all_damaged(faults)
    return None, notes


def _inferred_traits(role: Role, manifest: Manifest, traits: Callable[[Role], Traits]) -> Traits:
    """Return traits for a checkpoint that records none: those of the role as it last ran.

    They count only if that role's model has the checkpoint's size. Otherwise an earlier resume
    stored the wrong model, and the user must be able to go back to the right one.
    """
    with suppress(InputError, KeyError, ValueError):
        before = stored_role(role)
        saved = [each for each in manifest.values() if isinstance(each, dict) and "shapes" in each]
        sizes = [sum(map(_elements, each["shapes"].values())) for each in saved]
        actor = next(c for c in planned(before)[1].calls if c.kind == "train" and not c.scalar_head)
        if any(math.isclose(size, actor.model.parameters, rel_tol=1e-3) for size in sizes):
            # A model constant stored as 0.0 was unknown, and the catalogue may know it now.
            return {name: each for name, each in traits(before).items() if each.shown != "0.0"}
    return {}


def _elements(shape: str) -> int:
    return math.prod(map(int, shape.split("x")))


def check_training(
    role: Role, parent: Path, kind: type[S], traits_of: TraitsOf[S], recompiled: bool
) -> list[str]:
    """Refuse a resume of the train or rl engine, or return notes that say where it starts."""
    role = role if recompiled else stored_role(role)
    folder, notes = check_checkpoint(role, parent / role.name, kind, traits_of)
    if folder is None:
        return [*notes, "there is no checkpoint, so it starts over at step 1"]
    check_steps(folder.step, parse_settings(kind, role.settings).steps, folder.path)
    return [*notes, f"it resumes after step {folder.step}, from {folder.path}"]
