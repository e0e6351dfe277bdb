"""The settings that the built-in engines share, and how a role's settings are read."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from meshwright.base.errors import nearest
from meshwright.base.files import cache_root, read_document
from meshwright.engines.interface import MissingInput, Role, SettingError, Settings
from meshwright.recipe.fields import Count, Duration, RecipeSection, Size

if TYPE_CHECKING:
    from meshwright.spec.flow import Call, Flow
    from meshwright.spec.placement import Plan

SETTINGS_FORMAT = "settings/1"
ALL_LINEAR = "all-linear"
# Adapters learn best at about ten times the rate of a whole model.
_LORA_LR_FACTOR = 10
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Steps = Annotated[int, Field(ge=0, le=10**9), BeforeValidator(_refuse_bool)]


def _as_names(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class LoraSettings(RecipeSection):
    """What shapes the adapters besides `plan.lora_rank`, under TRL's names and with its alpha."""

    lora_alpha: Positive = 32
    lora_dropout: Beta = 0.0
    lora_target_modules: Annotated[
        tuple[str, ...], Field(min_length=1), BeforeValidator(_as_names)
    ] = (ALL_LINEAR,)


class CommonSettings(LoraSettings):
    """The settings that all built-in engines take, which docs/training.md explains."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    steps: Count = 100
    seed: int = 0
    lr: NotNegative | None = None
    warmup_steps: Steps = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    weight_decay: NotNegative = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: Positive = 1e-8
    max_grad_norm: NotNegative = 1.0
    tokenizer: str = ""
    chat_template: bool = True
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    checkpoint_steps: Steps = 0
    checkpoint_interval: Duration = 1800
    keep_checkpoints: Count = 2
    save: bool | None = None
    accept_inputs: str = ""
    memory_cap: Size | None = None
    collective_timeout: Duration = 1800

    def lr_share(self, step: int) -> float:
        """Return the share of the peak learning rate at `step`, counted from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / max(1, self.steps - self.warmup_steps)
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return shares[self.schedule]

    def peak_lr(self, call: Call, pretrained: float) -> float:
        """Return `lr` or its default, which for a fresh model falls with its width, as GPT-3's."""
        if self.lr is not None:
            return self.lr
        if not call.model.source:
            return min(3e-3, 0.5 / call.model.hidden)
        return pretrained * _LORA_LR_FACTOR if call.lora_rank else pretrained


S = TypeVar("S", bound=CommonSettings)
AnySection = TypeVar("AnySection", bound=RecipeSection)


def parse_settings(kind: type[AnySection], settings: Settings) -> AnySection:
    try:
        return kind.model_validate(dict(settings))
    except ValidationError as invalid:
        error = invalid.errors()[0]
    name = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        remedy = nearest(name, kind.model_fields)
        raise SettingError(("settings", name), f"unknown setting {name!r}", remedy=remedy)
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise SettingError(("settings", name), f"{name} is {settings[name]!r}: {cause}")


def planned(role: Role) -> tuple[Plan, Flow]:
    if role.plan is None or role.plan.flow is None:
        raise SettingError(("engine",), f"the role {role.name!r} needs a plan for a model")
    return role.plan, role.plan.flow


def stored_role(role: Role) -> Role:
    """Return the role with the settings and the plan that were last written to its folder."""
    from meshwright.spec.plan_file import load_plan

    plan = role.folder / "plan.json"
    return replace(
        role,
        settings=read_document(role.folder / "settings.json", SETTINGS_FORMAT),
        plan=load_plan(plan) if plan.exists() else None,
    )


def find_input(role: Role, key: str, name: str) -> Path | None:
    """Return the file that a setting names, or None if it is an asset not staged yet."""
    path = role.workdir / Path(name).expanduser()
    if path.is_file():
        return path
    if not role.workdir.is_dir() or path.absolute().is_relative_to(cache_root()):
        return None
    fault = "a folder, not a file" if path.is_dir() else "no such file"
    raise MissingInput(("settings", key), path, fault)
