"""What the tools built on transformers' Trainer share: sharding, layout rules and files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from meshwright.engines.exporter import Exporter
from meshwright.engines.external.huggingface.rows import (
    ACCELERATE_FILE,
    ACCELERATE_KEYS,
    TRAINER_DEFAULTS,
)
from meshwright.engines.interface import SettingError, Settings
from meshwright.engines.shared import rules, user_settings
from meshwright.engines.shared.rl import GENERATOR, RLCalls
from meshwright.engines.shared.syntax import Values, flags, nested, yaml_document
from meshwright.engines.shared.table import find_call, training_call
from meshwright.engines.shared.user_settings import NAME_AS_CONFIG
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.job import Job, Pin
from meshwright.spec.model import Model
from meshwright.spec.options import Sharding
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

SECTION_FILES = {"deepspeed": "deepspeed.json", "fsdp_config": "fsdp.json"}
"""The settings whose value is a map, or the path of a file that holds one."""
_RENAMED = {"activation_checkpointing": "gradient_checkpointing", "torch_dtype": "dtype"}
_FSDP1_WORDS = {"full_shard", "shard_grad_op", "auto_wrap", "offload"}
_LIGER_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "phi3")
_USE_DEEPSPEED = "DeepSpeed can: set sharding to deepspeed"


class TrainerFamily(Exporter):
    """A tool that trains through transformers' Trainer, under DDP, FSDP2 or DeepSpeed."""

    dialect = "hf-trainer"
    reads_config = True
    engine_defaults: ClassVar[Mapping[str, Any]] = TRAINER_DEFAULTS
    prefers_bf16: bool = False
    """Whether it trains in bf16 where the settings name no precision."""
    fsdp_stages: tuple[int, ...] = (0, 2, 3)
    """The values of `zero` that it runs without DeepSpeed. With 0 it runs DDP."""
    parallel_keys: tuple[str, ...] = ()
    """The degrees besides dp that its training can have."""
    optimizers: tuple[str, ...] = ("adamw", "adamw_8bit")
    ddp_traits = "transformers"
    """The cost traits of training a whole model without DeepSpeed."""

    def key(self, name: str) -> str:
        name = name.lstrip("-").replace("-", "_").replace("fsdp_config.fsdp_", "fsdp_config.")
        return _RENAMED.get(name, name)

    def stated(self, words: Sequence[str]) -> Values:
        stated = super().stated(words)
        if "config" in stated:
            message = "a YAML file among the arguments would compete with the plan's settings"
            raise SettingError(("run",), message, remedy=NAME_AS_CONFIG)
        return stated

    def parse(self, args: Sequence[str], files: Mapping[str, str]) -> Values:
        values = self.for_fsdp2(super().parse(args, files))
        if self.prefers_bf16 and values.get("bf16") in (None, "auto"):
            values["bf16"] = not values.get("fp16")
        return values

    def for_fsdp2(self, values: Values) -> Values:
        """Return the settings with the older ways to ask for FSDP in the form that we export."""
        values, asked = dict(values), values.get("fsdp")
        if isinstance(asked, str | list):
            words = asked.split() if isinstance(asked, str) else asked
            if not set(map(str, words)) <= _FSDP1_WORDS:
                message = f"fsdp: {asked} has no counterpart in FSDP2"
                remedy = "Use `fsdp: true`, and pin zero to 2 or 3."
                raise SettingError(("settings", "fsdp"), message, remedy=remedy)
            values["fsdp"] = bool(words)
            if "shard_grad_op" in words:
                values["fsdp_config.reshard_after_forward"] = False
            if "offload" in words:
                values["fsdp_config.cpu_offload"] = True
        if values.get("fsdp_config.activation_checkpointing") is True:
            values |= {
                "fsdp_config.activation_checkpointing": False,
                "gradient_checkpointing": True,
            }
        return values

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        job, given = super().prepare(job, settings), self.by_name(settings)
        sections = {name.partition(".")[0] for name, value in given.items() if value}
        asks_for_fsdp = not sections.isdisjoint(("fsdp", "fsdp_config", "fsdp_version"))
        pins = [job.pins.get(name, Pin()).zero for name in ("train", "actor_train", "*")]
        zero = next((stage for stage in pins if stage is not None), None)
        if job.sharding:
            sharding = job.sharding
        elif "deepspeed" in sections:
            sharding = "deepspeed"
        else:
            sharding = "fsdp" if asks_for_fsdp else self.usual_sharding(job, zero)
        if sharding == "fsdp" and zero is None:
            if asks_for_fsdp:
                reshards = given.get("fsdp_config.reshard_after_forward", True)
                job = _with_zero(job, 3 if reshards else 2)
            elif job.cluster.device.vendor == "cpu" and not job.sharding:
                job = _with_zero(job, 0)
        if job.all_gpus and job.flow in ("dpo", "grpo"):
            job = self._on_all_gpus(job)
        return replace(job, sharding=sharding)

    def _on_all_gpus(self, job: Job) -> Job:
        """Pin every call to all GPUs. A role starts a rank on each, and each adds to the batch."""
        gpus = job.cluster.gpus
        if any(pin.gpus not in (None, gpus) for pin in job.pins.values()):
            what = f"run a call on part of the role's {gpus} GPUs"
            raise rules.cannot(self.name, what, "Give the role fewer.")
        return replace(job, pins={**job.pins, "*": job.pins.get("*", Pin()) | Pin(gpus=gpus)})

    def free(self, job: Job) -> Mapping[str, Any]:
        # Compiling recurs with each new length, packing changes what a batch holds, and Liger's
        # fused loss is a package of its own.
        return {"compile": False, "packing": False, "fused_loss": False}

    def usual_sharding(self, job: Job, zero: int | None) -> Sharding:
        """Return FSDP, which needs no further package, unless the job needs DeepSpeed."""
        # accelerate has no FSDP on CPUs.
        on_cpus = job.cluster.device.vendor == "cpu" and (zero or job.offload_parameters)
        optimizer_alone = job.offload_optimizer and not job.offload_parameters
        return "deepspeed" if zero in (1, 2) or optimizer_alone or on_cpus else "fsdp"

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        calls = RLCalls(self.name, flow)
        rules.refuse_conflicts(self.name, calls.other_shapes(calls.reference))
        self.check_options(flow)
        together = tuple(call.name for call in flow.calls if call.kind != "generate")
        several = len(flow.calls) > 1
        return Space(
            framework=self.training_traits(calls.actor),
            rules=(
                rules.EQUAL_NODES,
                *rules.when(lambda call, _: call.kind != "generate", *self._degree_rules()),
                *rules.for_kind("train", *self.training_rules(flow)),
            ),
            arrangements=((tuple(call.name for call in flow.calls),),) if several else (),
            same_degrees=(together,) if len(together) > 1 else (),
            sequential=several,
        )

    def training_traits(self, actor: Call) -> str:
        """Return the name of the cost traits of the calls that run in the Trainer."""
        name = "transformers-deepspeed" if actor.sharding == "deepspeed" else "transformers"
        if actor.lora_rank:
            return f"{name}-lora"
        return name if actor.sharding == "deepspeed" else self.ddp_traits

    def check_options(self, flow: Flow) -> None:
        """Refuse options that the tool cannot combine, whatever the layout."""
        actor = training_call(flow)
        if actor.optimizer not in self.optimizers:
            remedy = f"It has {' and '.join(self.optimizers)}; axolotl also has muon."
            raise rules.cannot(self.name, f"train with {actor.optimizer}", remedy)
        if actor.offload and not actor.offload_parameters and actor.sharding != "deepspeed":
            what = "offload the optimizer alone under FSDP, which offloads the weights with it"
            raise rules.cannot(self.name, what, f"Add offload_parameters. Or {_USE_DEEPSPEED}.")
        if actor.offload and actor.optimizer != "adamw":
            what = f"offload {actor.optimizer}: only AdamW has a step that runs on the host"
            raise rules.cannot(self.name, what, "Leave out one of the two.")
        if any(call.offload for call in flow.calls if call.kind != "train"):
            what = "keep an idle frozen model in host memory"
            raise rules.cannot(self.name, what, "Leave out offload. With LoRA, it takes no memory.")
        if actor.packing and flow.name in ("dpo", "grpo"):
            raise rules.cannot(self.name, f"pack in the {flow.name} flow", "Leave out packing.")

    def _degree_rules(self) -> list[Rule]:
        keys = [key for key in ("tp", "pp", "cp", "ep") if key not in self.parallel_keys]
        return [rules.only(self.name, key, 1) for key in keys]

    def training_rules(self, flow: Flow) -> list[Rule]:
        """Return the rules that the layout of the training call obeys."""
        actor = training_call(flow)
        found = [
            rules.recomputes(self.name, "none", "full"),
            *rules.offload_needs_zero(self.name, 1, 2, 3),
            Rule(
                lambda _, __, x: x.fsdp_group != 1,
                lambda *_: "accelerate refuses FSDP over groups of one rank; that is zero 0",
            ),
        ]
        if actor.sharding != "deepspeed":
            # A frozen model is wrapped as the actor is, so at zero 2 it would stay gathered.
            stages = self.fsdp_stages if len(flow.calls) == 1 else (0, 3)
            only = rules.only(f"{self.name} under FSDP", "zero", *stages)
            found.append(
                replace(only, explain=lambda *case: f"{only.explain(*case)}; {_USE_DEEPSPEED}")
            )
        if actor.sharding == "deepspeed" or flow.name in ("dpo", "grpo"):
            found.append(rules.only(f"{self.name} in DPO, GRPO or DeepSpeed", "fsdp_group", 0))
        if flow.name == "dpo":
            found.append(
                Rule(
                    lambda _, __, x: x.micro_batch % 2 == 0,
                    lambda _, __, x: (
                        f"{self.name} takes both sequences of a pair in one pass, so micro_batch "
                        f"must be even, not {x.micro_batch}"
                    ),
                )
            )
        return found

    def read_files(self, settings: Settings, workdir: Path) -> tuple[Settings, Values]:
        rest, in_files = super().read_files(settings, workdir)
        rest, in_files = dict(rest), {self.key(name): value for name, value in in_files.items()}
        for section in SECTION_FILES:
            name = in_files.pop(section, None)
            if isinstance(rest.get(section), str):
                name = rest.pop(section)
            if name and "${assets." not in str(name):
                found = user_settings.read_config(name, workdir)
                in_files |= {self.key(f"{section}.{key}"): value for key, value in found.items()}
        return self.for_fsdp2(rest), self.for_fsdp2(in_files)

    def tree(self, values: Values, folder: Path, *sections: str) -> tuple[Values, dict[str, str]]:
        """Return the settings as nested maps, and the files for `sections` and the launcher."""
        tree = nested({self.key(key): value for key, value in values.items() if value is not None})
        files = {}
        for section in sections:
            if isinstance(tree.get(section), dict):
                files[SECTION_FILES[section]] = json.dumps(tree[section], indent=2) + "\n"
                tree[section] = str(folder / SECTION_FILES[section])
        if for_launcher := {key: tree.pop(key) for key in ACCELERATE_KEYS if key in tree}:
            launcher = for_launcher | {"fsdp_config": {"fsdp_version": 2}}
            files[ACCELERATE_FILE] = yaml_document(launcher)
        return tree, files


def _with_zero(job: Job, stage: int) -> Job:
    name = "actor_train" if job.flow in ("dpo", "grpo") else "*"
    return replace(job, pins={**job.pins, name: job.pins.get(name, Pin()) | Pin(zero=stage)})


def has_liger_kernels(model: Model, cluster: Cluster) -> bool:
    """Return whether Liger can fuse the model's loss. Its kernels need Triton."""
    return model.family in _LIGER_FAMILIES and cluster.device.vendor in ("nvidia", "amd")


def with_generation_traits(training_traits: str, flow: Flow) -> str:
    """Return the name of a job's cost traits, given that of the calls in the Trainer."""
    generator = find_call(flow, GENERATOR)
    if not generator:
        return training_traits
    return f"{training_traits}+{'vllm' if generator.rollout == 'vllm' else 'transformers'}"


def without_reference(job: Job) -> Job:
    return replace(job, without=tuple(dict.fromkeys((*job.without, "reference"))))


def offloads_with_checkpointing(engine: str) -> tuple[Rule, ...]:
    """Return the rule of a tool that offloads only the inputs of recomputed layers."""
    rule = rules.recomputes(f"{engine} with offloaded activations", "full")
    return rules.when(lambda call, _: call.offload_activations, rule)


def parser_arguments(tree: Values) -> list[str]:
    """Return the settings as `HfArgumentParser` reads them, with switches and maps as JSON."""
    spelt = {
        name: json.dumps(value) if isinstance(value, bool | dict) else value
        for name, value in tree.items()
    }
    # `--fsdp` takes text, so it would read "true" as the name of a sharding strategy.
    return flags(spelt | ({"fsdp": True} if tree.get("fsdp") is True else {}))
