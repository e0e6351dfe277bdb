"""What the built-in engines share: the models and layouts that they run, and their command."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar

from meshwright.base.errors import InputError
from meshwright.base.files import document_text
from meshwright.engines.builtin.rollout import VLLM_OPTIONS, uses_vllm, with_vllm
from meshwright.engines.builtin.settings import (
    SETTINGS_FORMAT,
    CommonSettings,
    LoraSettings,
    planned,
)
from meshwright.engines.interface import Command, Engine, Role, SettingError, Settings

if TYPE_CHECKING:
    from meshwright.spec.cluster import Cluster
    from meshwright.spec.declaration import Kind
    from meshwright.spec.flow import Call, Flow
    from meshwright.spec.job import Job
    from meshwright.spec.space import Space

TP_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Their attention needs more than a causal mask: soft caps, sinks and ALiBi.
_OTHER_ATTENTION = ("gemma2", "gpt_oss", "mpt")


class BuiltinEngine(Engine):
    """An engine whose program is the package of the same name in `meshwright.workloads`."""

    dialect = framework = "meshwright"
    zero_stages: ClassVar[Mapping[Kind, tuple[int, ...]]]
    """The ZeRO stages that it runs, by kind of call."""
    options: ClassVar[tuple[str, ...]] = ("dtype", "lora_rank", "offload")
    """The options of a call that it applies."""
    barrier = True
    """Whether an iteration ends on all GPUs before the next begins."""

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        job = job.unquantised()
        # fp16 would need loss scaling, which the built-in engines do not have.
        if job.dtype is None and job.cluster.device.default_dtype == "fp16":
            return replace(job, dtype="fp32")
        return job

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        from meshwright.engines.shared import rules
        from meshwright.spec.space import Space

        for call in flow.calls:
            _check_call(self.name, call, self.options)
        engine = f"the {self.name} engine"
        layout_rules = [
            *(rules.only(engine, key, 1) for key in ("pp", "cp", "ep")),
            rules.shards_over_all(engine),
            rules.recomputes(engine, "none", "full"),
            *rules.when(
                lambda call, _: call.model.family not in TP_FAMILIES,
                rules.only(f"except for {', '.join(TP_FAMILIES)} models, {engine}", "tp", 1),
            ),
            rules.TP_DIVIDES_KV_HEADS,
            rules.tp_divides("the MLP's width", lambda call: [call.model.ffn]),
            rules.tp_divides("the vocabulary", lambda call: [call.model.vocab]),
        ]
        for kind, stages in self.zero_stages.items():
            layout_rules += rules.for_kind(
                kind, rules.only(f"{engine}'s {kind} call", "zero", *stages)
            )
        space = Space(self.name, self.framework, tuple(layout_rules), barrier=self.barrier)
        return with_vllm(space) if uses_vllm(flow) else space


def _check_call(engine: str, call: Call, options: tuple[str, ...]) -> None:
    """Refuse a model or an option that no built-in engine runs."""
    from meshwright.engines.shared.rules import cannot, refuse_options
    from meshwright.spec.architectures import ARCHITECTURES
    from meshwright.spec.hf_config import config_from_model

    model, export = call.model, "Export the plan to an engine that can, with `mw plan --engine`."
    if call.dtype not in ("bf16", "fp32"):
        raise cannot(engine, f"compute in {call.dtype}", "Use bf16 or fp32.")
    if call.lora_rank and model.architecture.encoder:
        raise cannot(engine, f"train LoRA adapters on the image model {model.name}", export)
    by_vllm = VLLM_OPTIONS if call.rollout == "vllm" else ()
    refuse_options(engine, call, ("rollout", *by_vllm, *options))
    if model.family in _OTHER_ATTENTION or model.vision:
        kind = "multimodal" if model.vision else model.family
        raise cannot(engine, f"run {kind} models such as {model.name}", export)
    if model.labels and not call.scalar_head:
        raise cannot(engine, f"run the classifier {model.name} in {call.name}")
    if model.pattern and model.family not in ARCHITECTURES:
        remedy = "Choose an engine that loads the model itself, such as trl."
        raise cannot(engine, f"run {model.family} models such as {model.name}", remedy)
    if not (model.pattern and model.source):
        config_from_model(model)  # Refuses what transformers cannot build.
    if model.fixed_seq_len not in (None, call.seq_len):
        raise InputError(
            f"an image of {model.name} has {model.fixed_seq_len} tokens, not {call.seq_len}",
            remedy="Leave batch.seq_len out, and set the model's image_size or patch_size.",
        )
    if 0 < model.positions < call.seq_len and not model.fixed_seq_len:
        raise InputError(
            f"{model.name} has {model.positions} positions, fewer than seq_len {call.seq_len}",
            remedy="Shorten the sequences under `batch`.",
        )


def _check_lora(role: Role, flow: Flow, settings: CommonSettings) -> None:
    if any(call.lora_rank for call in flow.calls if call.kind == "train"):
        if not role.run and not find_spec("peft"):
            remedy = "Install meshwright with its `train` extra."
            raise SettingError(("engine",), "LoRA needs the peft package", remedy=remedy)
        return
    for key in LoraSettings.model_fields:
        if key in settings.model_fields_set:
            raise SettingError(
                ("settings", key),
                f"{key} has no effect without adapters to train",
                remedy="Set plan.lora_rank, such as 16.",
            )


def start(engine: str, role: Role, settings: CommonSettings) -> Command:
    """Return the command that runs `meshwright.workloads.<engine>` on the role's folder."""
    from meshwright.spec.plan_file import plan_as_json

    if role.per not in (None, "gpu"):
        raise SettingError(("per",), f"the {engine} engine starts one process per gpu")
    if role.args:
        raise SettingError(
            ("engine",),
            f"the {engine} engine takes no arguments after `--`",
            remedy=f"Write roles.{role.name}.settings.KEY=VALUE before it.",
        )
    if not role.run and not (find_spec("torch") and find_spec("transformers")):
        raise SettingError(
            ("engine",),
            f"the {engine} engine needs torch and transformers",
            remedy="Install meshwright with its `train` extra.",
        )
    # -P: a random.py beside the recipe must not stand in for the standard library's.
    program = role.run or (sys.executable, "-P", "-m", f"meshwright.workloads.{engine}")
    plan, flow = planned(role)
    _check_lora(role, flow, settings)
    fresh = {call.weights: call.model.name for call in flow.calls if not call.model.source}
    files = {
        "plan.json": json.dumps(plan_as_json(plan), indent=1) + "\n",
        "settings.json": document_text(SETTINGS_FORMAT, settings.model_dump(exclude_unset=True)),
    }
    return Command(
        (*program, str(role.folder)),
        files=files,
        notes=tuple(
            f"the {weights} model, {name}, is a bare shape and starts from random weights"
            for weights, name in fresh.items()
            if flow.name != "train"
        ),
    )
