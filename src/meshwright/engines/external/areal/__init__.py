"""AReaL: Hydra overrides for a script's own YAML, over FSDP2 (zero 3) or Megatron."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from meshwright.engines import rl_exporter
from meshwright.engines.external import megatron
from meshwright.engines.external.areal import backends, rows
from meshwright.engines.interface import Command, Role, Settings
from meshwright.engines.rl_exporter import RLExporter
from meshwright.engines.shared import rules
from meshwright.engines.shared.rl import RLCalls
from meshwright.engines.shared.rules import Conflict
from meshwright.engines.shared.syntax import Values
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

_FSDP = "areal with zero 3"
_TRAINER_RULES = (
    rules.only("areal", "zero", 0, 1, 3),
    *rules.when(
        lambda _, x: x.zero == 3,
        *(rules.only(_FSDP, key, 1) for key in ("pp", "ep")),
        rules.recomputes(_FSDP, "none", "full"),
        rules.TP_DIVIDES_KV_HEADS,
        rules.ULYSSES_DIVIDES_HEADS,
        *rules.when(lambda call, _: call.model.experts > 0, rules.only(_FSDP, "tp", 1)),
    ),
    *megatron.RULES,
    *rules.offload_needs_zero("areal", 3),
    *rules.when(lambda call, _: call.lora_rank > 0, rules.only("areal with LoRA", "zero", 3)),
)


class AReaL(RLExporter):
    name = dialect = framework = "areal"
    version = "1.0"
    flows = ("async-grpo", "async-ppo", "grpo", "ppo")
    regimes = ("split", "async")
    table = rows.TABLE
    engine_defaults: ClassVar = rows.DEFAULTS
    script_options = ("packing",)
    budget_settings = (f"actor.{rows.TOKENS}", f"ref.{rows.TOKENS}")
    model_settings: ClassVar = {
        "actor": ("actor.path", "model.path"),
        "critic": ("critic.path",),
        "reference": ("ref.path",),
    }
    unpriced_switches: ClassVar = {
        r"^teacher\.": rl_exporter.TEACHER,
        r"max_turns$": rl_exporter.TURNS,
        r"\.fp8_config\.": "Training and generation are priced in bf16.",
        r"enable_tree_training$": "Training is priced with each sample's own copy of its prompt.",
        r"pad_to_maximum$": "Micro-batches are priced without this padding.",
        r"^dynamic_bs$": "Each step is priced with a full batch.",
    }

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        job = super().prepare(job)
        if job.frozen_dtype is None and job.dtype == "fp16" and job.flow != "sft":
            job = replace(job, frozen_dtype="fp32")
        return job

    def conflicts(self, calls: RLCalls, cluster: Cluster) -> Iterator[Conflict]:
        yield from super().conflicts(calls, cluster)
        actor, generator = calls.actor, calls.generator
        if cluster.gpus < 2:
            yield "run on one GPU: it generates and trains on separate ones", ""
        if actor.packing is False:
            yield rl_exporter.ALWAYS_PACKS
        if actor.lora_rank and calls.critic:
            yield rl_exporter.NO_CRITIC_ADAPTERS
        if actor.frozen_dtype == "bf16" and actor.dtype != "bf16":
            yield f"store {actor.dtype} models in bf16", "Leave out frozen_dtype."
        if generator.rollout_dtype == "fp8":
            yield "generate in fp8 for a model that trains in bf16", "Leave out rollout_dtype."
        if calls.flow.asynchronous and actor.partial_rollout is False:
            yield "hold new weights back until responses end", "Leave out partial_rollout."
        yield from rl_exporter.staleness_conflicts(calls)

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        calls = RLCalls(self.name, flow)
        whole_groups = Rule(
            lambda _, __, x: flow.prompts % x.dp == 0,
            lambda _, __, x: f"dp {x.dp} does not divide the {flow.prompts} prompts",
        )
        return calls.space([(calls.trainers, calls.generators)], [*_TRAINER_RULES, whole_groups])

    def total_gpus(self, values: Values) -> tuple[int, int]:
        each = self.count(values, "cluster.n_gpus_per_node")
        stated = (backends.stated_backend(section, values) for section in ("actor", "rollout"))
        sizes = [backend.gpus for backend in stated if backend]
        if not sizes:
            return self.count(values, "cluster.n_nodes") * each, each
        gpus = max(sizes) if backends.is_colocated(values) else sum(sizes)
        return gpus, min(gpus, each)

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        config = {"config": values.pop("config", None)}
        # `++` sets a key whether or not the YAML has it; AReaL's dataclasses refuse a wrong one.
        return super().spell(config | {f"++{self.key(k)}": v for k, v in values.items()}, folder)

    def command(self, role: Role) -> Command:
        command = super().command(role)
        on_ray = any(word.lstrip("+") == "scheduler.type=ray" for word in command.argv)
        return replace(command, ray=on_ray)


ENGINE = AReaL()
