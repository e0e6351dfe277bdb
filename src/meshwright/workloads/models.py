"""Opening Hugging Face models, pretrained or fresh from a shape, and saving them again."""

import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from meshwright.base.errors import InputError
from meshwright.engines.builtin.checkpoint_folders import replace_export
from meshwright.spec.flow import Call
from meshwright.spec.hf_config import config_from_model
from meshwright.workloads.attention import IMPLEMENTATION


def seed_of(*parts: object) -> int:
    """Return a seed derived from `parts`, the same on every rank and after a resume."""
    return zlib.crc32(repr(parts).encode())


@contextmanager
def loading(what: str, source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the {what} of {source}: {cause}") from None


def _auto_class(call: Call) -> Any:
    if call.model.architecture.encoder:
        return transformers.AutoModelForImageClassification
    if call.scalar_head:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForCausalLM


def open_model(call: Call, *, trained: bool) -> Any:
    """Return a call's model without allocating its weights.

    Pretrained weights stay mapped from their files, which the ranks of a node share. Fresh ones
    are on the meta device, for `initialize`.
    """
    source = call.model.source
    attention = "sdpa" if call.model.architecture.encoder else IMPLEMENTATION
    labels = {"num_labels": 1} if call.scalar_head else {}
    if not source:
        config = transformers.AutoConfig.for_model(**config_from_model(call.model) | labels)
        with torch.device("meta"):
            model = _auto_class(call).from_config(config, attn_implementation=attention)
        return _with_fused_gelu(model)
    with loading("weights", source):
        model, report = _auto_class(call).from_pretrained(
            source,
            dtype="auto",
            attn_implementation=attention,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **labels,
        )
    missing = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    if trained and "score.weight" in missing:
        # A critic made from a language model starts by predicting zero, on every rank alike.
        nn.init.zeros_(model.score.weight)
        missing.remove("score.weight")
    if missing:
        raise InputError(
            f"{source} has no fitting weights for {', '.join(sorted(missing)[:3])}, "
            f"which the {call.weights} model needs",
            remedy="A reward model must be a sequence classifier with one output. Name one in "
            "models.reward, or a function in settings.reward."
            if "score.weight" in missing
            else "",
        )
    return _with_fused_gelu(model)


def _with_fused_gelu(model: Any) -> Any:
    """Give GPT-2's GELU one kernel. As separate operations, it saves three more wide tensors."""
    for path, part in list(model.named_modules()):
        if isinstance(part, NewGELUActivation):
            model.set_submodule(path, nn.GELU(approximate="tanh"))
    return model


def blocks_of(model: Any) -> list[nn.Module]:
    """Return the transformer layers."""
    return list(next(part for part in model.modules() if isinstance(part, nn.ModuleList)))


def initialize(model: Any, parts: list[nn.Module], device: torch.device, seed: int) -> None:
    """Give some modules of a fresh model their values, which depend on `seed` alone."""
    for part in parts:
        part.to_empty(device=device, recurse=False)
    if model in parts:
        model.tie_weights()
    torch.manual_seed(seed)
    # Children first: a parent's rule may refine theirs.
    for part in reversed(parts):
        model._init_weights(part)


@dataclass(frozen=True)
class ModelSkeleton:
    """A model without its parameters: what rank 0 needs to rebuild and save it."""

    kind: Any
    config: Any
    generation_config: Any
    buffers: dict[str, Tensor]

    @classmethod
    def of(cls, model: Any) -> "ModelSkeleton":
        buffers = {name: buffer.cpu() for name, buffer in model.named_buffers()}
        return cls(type(model), model.config, getattr(model, "generation_config", None), buffers)

    def save(
        self, weights: Mapping[str, Tensor], add_files: Callable[[Path], None], folder: Path
    ) -> Path | None:
        """Write what `from_pretrained` reads. The folder appears whole or not at all.

        If `folder` held anything but our last export, return the path that it was moved to.
        """
        with torch.device("meta"):
            model = self.kind(self.config)
        model.load_state_dict({**self.buffers, **weights}, strict=False, assign=True)
        model.tie_weights()
        if self.generation_config:
            model.generation_config = self.generation_config
        aside = folder.with_name(f".{folder.name}.new")
        shutil.rmtree(aside, ignore_errors=True)
        model.save_pretrained(aside)
        add_files(aside)
        return replace_export(aside, folder)
