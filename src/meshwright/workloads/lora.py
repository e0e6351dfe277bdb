"""LoRA adapters, through peft: adding them to a model, merging them, and saving them."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from meshwright.base.errors import InputError, nearest
from meshwright.engines.builtin.settings import ALL_LINEAR, LoraSettings
from meshwright.spec.flow import Call
from meshwright.workloads.models import blocks_of, seed_of

ADAPTER_FOLDER = "adapter"
_NAME = "default"


def base_name(parameter: str) -> str:
    """Return the name that a parameter has in the model without adapters."""
    return parameter.replace(".base_layer.", ".")


def _linear_layers(model: Any) -> dict[str, nn.Module]:
    """Return the linear layers inside the transformer layers, by their paths."""
    in_blocks = {part for block in blocks_of(model) for part in block.modules()}
    return {
        path: part
        for path, part in model.named_modules()
        if part in in_blocks and type(part) in (nn.Linear, Conv1D)
    }


def _targets(paths: list[str], wanted: tuple[str, ...], call: Call) -> list[str]:
    """Return the paths that end in one of the `wanted` names, as peft matches a list."""
    if wanted == (ALL_LINEAR,):
        return paths
    found = set()
    for name in wanted:
        if not (matches := [path for path in paths if f".{path}".endswith(f".{name}")]):
            known = sorted({path.rpartition(".")[2] for path in paths})
            raise InputError(
                f"settings.lora_target_modules names {name!r}, but the transformer layers of "
                f"{call.model.name} have no such linear layer",
                remedy=f"{nearest(name, known)} The embedding and the head stay frozen.",
            )
        found.update(matches)
    return [path for path in paths if path in found]


class Adapters:
    """The adapters of one model. Constructing it freezes all else but a critic's head."""

    def __init__(self, model: Any, call: Call, settings: LoraSettings) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        linear = _linear_layers(model)
        paths = _targets(list(linear), settings.lora_target_modules, call)
        source = Path(call.model.source)
        self.config = LoraConfig(
            r=call.lora_rank,
            lora_alpha=settings.lora_alpha,
            lora_dropout=settings.lora_dropout,
            target_modules=paths,
            fan_in_fan_out=isinstance(linear[paths[0]], Conv1D),
        )
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(self.config, model, _NAME, low_cpu_mem_usage=True)
        self.layers: dict[str, Any] = {path: model.get_submodule(path) for path in paths}
        self.config.task_type = "SEQ_CLS" if call.scalar_head else "CAUSAL_LM"
        if call.model.source:
            base = str(source.absolute()) if source.is_dir() else call.model.source
            self.config.base_model_name_or_path = base
        if call.scalar_head:
            self.config.modules_to_save = ["score"]
            model.score.requires_grad_(True)
        self._wrapping = {
            part
            for layer in self.layers.values()
            for part in layer.modules()
            if part is not layer.base_layer
        }

    def base_parts(self, parts: list[nn.Module]) -> list[nn.Module]:
        """Return those of `parts` that the model also has without adapters."""
        return [part for part in parts if part not in self._wrapping]

    def initialize(self, parts: list[nn.Module], seed: int) -> None:
        """Give the adapters among `parts` peft's usual start, which depends on `seed` alone."""
        among = set(parts)
        for path, layer in self.layers.items():
            if layer in among:
                down, up = layer.lora_A[_NAME], layer.lora_B[_NAME]
                generator = torch.Generator().manual_seed(seed_of(seed, path))
                values = torch.empty(down.weight.shape)
                nn.init.kaiming_uniform_(values, a=math.sqrt(5), generator=generator)
                down.weight = nn.Parameter(values)
                up.weight = nn.Parameter(torch.zeros(up.weight.shape))

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Run the base model alone. peft's own switch freezes the adapters, which FSDP records."""
        for layer in self.layers.values():
            layer.forward = layer.base_layer.forward
        try:
            yield
        finally:
            for layer in self.layers.values():
                del layer.forward

    @contextmanager
    def dropping_out(self) -> Iterator[None]:
        """Apply the adapters' dropout, even if the rest of the model is in evaluation mode."""
        for layer in self.layers.values():
            layer.lora_dropout.train()
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer.lora_dropout.train(layer.training)

    def change(self, parameter: str, trained: Mapping[str, Tensor], rows: slice) -> Tensor | None:
        """Return what `trained` adds to some rows of a base parameter, if that has an adapter."""
        path, _, kind = parameter.rpartition(".")
        if kind != "weight" or path not in self.layers:
            return None
        down, up = (trained[f"{path}.{side}.{_NAME}.weight"] for side in ("lora_A", "lora_B"))
        layer = self.layers[path]
        left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
        change: Tensor = (left[rows] * layer.scaling[_NAME]) @ right
        return change


class MergedWeights(Mapping[str, Tensor]):
    """A rank's shards of the base with the adapters added. Each is computed when it is read."""

    def __init__(
        self,
        adapters: Adapters,
        base: Mapping[str, Tensor],
        rows: Mapping[str, slice],
        trained: Mapping[str, Tensor],
    ) -> None:
        """Each of `base` holds these `rows` of a tensor-parallel slice; `trained` has all rows."""
        self._adapters, self._base, self._rows, self._trained = adapters, base, rows, trained

    def __getitem__(self, name: str) -> Tensor:
        base = self._base[name]
        change = self._adapters.change(name, self._trained, self._rows[name])
        return base if change is None else change.add_(base.to(change.device))

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


def save_adapter(config: Any, trained: Mapping[str, Tensor], folder: Path) -> None:
    """Write what `PeftModel.from_pretrained` reads."""
    config.save_pretrained(folder)
    named = {
        f"base_model.model.{name.replace(f'.{_NAME}.', '.')}": tensor
        for name, tensor in trained.items()
    }
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
