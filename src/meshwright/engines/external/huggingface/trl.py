"""TRL: the arguments of its scripts for SFT, DPO and GRPO, which users' own scripts share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.engines.external.huggingface import rows
from meshwright.engines.external.huggingface.family import (
    SECTION_FILES,
    TrainerFamily,
    parser_arguments,
    with_generation_traits,
    without_reference,
)
from meshwright.engines.interface import Command, Role, SettingError, Settings
from meshwright.engines.shared import rl, rl_rows, rules, table
from meshwright.engines.shared.rl import GENERATOR, REFERENCE, REWARD
from meshwright.engines.shared.syntax import Values, yaml_document
from meshwright.engines.shared.table import PlannedCall, default, fixed, maps, reads, required
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

FILE = "trl.yaml"
_ONLY_IN_A_FILE = ("datasets", "env")
_DTYPES = rl.DTYPES | {"fp32": "float32"}
_DEFAULTS: Mapping[str, Any] = rows.TRAINER_DEFAULTS | {
    "gradient_checkpointing": True,
    "max_length": 1024,
    "lora_r": 16,
    "num_generations": 8,
    "max_completion_length": 512,
    "vllm_tensor_parallel_size": 1,
}
_ONLY_IN_GRPO = ("num_generations", "max_completion_length", "reward_funcs", "use_vllm")
_SCRIPT = "trl.scripts"
"""The name under which the arguments `-m trl.scripts.dpo` count as a setting."""
_USUAL_BETA = 0.04
"""The weight of the KL term in DeepSeekMath, which introduced GRPO."""


def _read_flow(c: PlannedCall) -> str | None:
    """Return the flow of TRL's script or, for a user's own, the one that the settings imply."""
    if _SCRIPT in c.given:
        return str(c.given[_SCRIPT])
    if any(name in c.given for name in _ONLY_IN_GRPO):
        return "grpo"
    return "dpo" if "precompute_ref_log_probs" in c.given else None


def _read_missing_reference(c: PlannedCall) -> str | None:
    grpo = (_read_flow(c) or c.flow.name) == "grpo"
    return "reference" if grpo and not c.setting("beta") else None


def _read_prompts(c: PlannedCall) -> int | None:
    completions = c.setting("generation_batch_size")
    return completions // c.flow.samples_per_prompt if completions else None


def _refuse_server(c: PlannedCall) -> None:
    if c.setting("vllm_mode") == "server":
        message = "vllm_mode: server cannot be planned"
        raise SettingError(("settings", "vllm_mode"), message, remedy="Use colocate.")


_MODEL = (
    fixed("dtype", "float32", when=rows.updates_loaded_weights),
    fixed("dtype", lambda c: _DTYPES[c.call.dtype], when="call.lora_rank"),
    default("dtype", lambda c: _DTYPES[c.call.dtype]),
    fixed("use_peft", lambda c: c.call.lora_rank > 0),
    *rows.lora_rank("lora_r", lambda c: c.setting("use_peft")),
    *table.where(
        "call.lora_rank",
        default("lora_alpha", lambda c: 2 * c.call.lora_rank),
        # PEFT's default adapts only the queries and values.
        default("lora_target_modules", "all-linear"),
    ),
    maps("load_in_4bit", "call.qlora", unset_at=False),
    *table.where(
        "call.qlora",
        fixed("use_bnb_nested_quant", True),
        # Only weights that are stored as floats can be sharded.
        fixed("bnb_4bit_quant_storage", lambda c: _DTYPES[c.call.dtype], when="layout.zero"),
    ),
)
_SFT = table.where(
    rows.is_sft,
    # Packing fills each row of the batch. Where the batch counts examples of a stated mean length,
    # the rows are joined instead.
    maps("packing", "call.packing", when="not call.mean_seq_len"),
    *table.where(
        "call.mean_seq_len",
        fixed("packing", False),
        maps("padding_free", "call.packing"),
        default("attn_implementation", "flash_attention_2", when=lambda c: c.call.packing),
    ),
)
_DPO = table.where(rows.is_dpo, fixed("precompute_ref_log_probs", lambda c: not c.has(REFERENCE)))
_VLLM = table.where(
    lambda c: c.call.rollout == "vllm",
    fixed("vllm_mode", "colocate"),
    maps("vllm_tensor_parallel_size", "layout.tp"),
    maps("vllm_max_model_length", "call.seq_len"),
    # The plan gives the trainer the memory of vLLM's weights and cache between generations.
    fixed("vllm_enable_sleep_mode", True),
    *rl_rows.share_rows("vllm_gpu_memory_utilization"),
    table.note("This needs the package vllm. Without it, set rollout to generate."),
)
_GRPO = (
    *table.where(
        rl_rows.generates,
        maps("num_generations", "flow.samples_per_prompt"),
        maps("steps_per_generation", "call.minibatches", times="micro_batches"),
        fixed("generation_batch_size", None),
        reads("flow.prompts", _read_prompts),
        fixed("num_iterations", 1),
        fixed("beta", 0.0, when=lambda c: not c.has(REFERENCE)),
        required("reward_funcs", when=lambda c: not c.has(REWARD)),
        fixed("reward_model_name_or_path", None, when=lambda c: not c.has(REWARD)),
        table.note(
            "With minibatches, TRL also scores the samples once, a pass that no call counts.",
            when=lambda c: c.call.minibatches > 1,
        ),
        *table.of_call(
            REFERENCE,
            default("beta", _USUAL_BETA),
            table.note("The plan has a reference, for a KL term. For beta 0, plan without it."),
        ),
    ),
    *table.of_call(
        GENERATOR,
        maps("max_completion_length", "call.response_len"),
        maps("use_vllm", "call.rollout", {"vllm": True, "generate": False}),
        reads("call.rollout", _refuse_server),
        # Older releases had this limit.
        reads("prompt_len", lambda c: c.setting("max_prompt_length")),
        *_VLLM,
        table.note(lambda c: f"TRL cuts no prompt: keep them to {c.prompt_len} tokens."),
    ),
    *table.of_call(REWARD, *table.model_path("reward_model_name_or_path")),
)
_TABLE = (
    reads("job.flow", _read_flow),
    reads("job.without", _read_missing_reference),
    *table.model_path("model_name_or_path"),
    *rows.TRAINING_ARGUMENTS,
    *_MODEL,
    maps("gradient_checkpointing", "layout.recompute", table.CHECKPOINTING),
    *table.where(
        lambda c: not c.has(GENERATOR),
        maps("max_length", "call.seq_len"),
        maps("activation_offloading", "call.offload_activations", unset_at=False),
    ),
    *_SFT,
    *_DPO,
    *_GRPO,
    required("dataset_name", "datasets"),
)

_ALL_AT_ONCE = Rule(
    lambda call, _, x: x.dp * x.micro_batch >= call.global_batch,
    lambda call, _, x: (
        f"trl gives each rank its whole share of the {call.global_batch} sequences at once, "
        f"which is more than micro_batch {x.micro_batch}"
    ),
)
_VLLM_RULES = (
    *(rules.only("trl's vLLM", key, 1) for key in ("pp", "cp", "ep")),
    rules.only("trl's vLLM", "zero", 0),
    rules.TP_DIVIDES_MLP,
)
_GENERATE_RULES = (
    *(rules.only("transformers' generate", key, 1) for key in ("tp", "pp", "cp", "ep")),
    rules.only("transformers' generate", "zero", 0),
    _ALL_AT_ONCE,
)


class Trl(TrainerFamily):
    name = "trl"
    version = "1.21"
    flows = ("sft", "dpo", "grpo")
    table = _TABLE
    script_options = ("fused_loss",)
    engine_defaults = _DEFAULTS
    prefers_bf16 = True
    ddp_traits = "trl"

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "-m", f"trl.scripts.{flow.name}")

    def stated(self, words: Sequence[str]) -> Values:
        return super().stated(words) | self._script_in(words)

    def parse(self, args: Sequence[str], files: Mapping[str, str]) -> Values:
        return super().parse(args, files) | self._script_in(args)

    def _script_in(self, words: Sequence[str]) -> Values:
        named = [flow for flow in self.flows if f"{_SCRIPT}.{flow}" in words]
        return {_SCRIPT: named[0]} if named else {}

    def command(self, role: Role) -> Command:
        script, flow = self._script_in(role.run).get(_SCRIPT), role.plan and role.plan.flow
        if script and flow and script != flow.name:
            message = f"the role runs TRL's {script} script, and the flow is {flow.name}"
            raise SettingError(("run",), message, remedy="Change one of them.")
        return super().command(role)

    def free(self, job: Job) -> Mapping[str, Any]:
        # Its trainers always compute the head and the loss in chunks.
        return {**super().free(job), "fused_loss": True}

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        job, given = super().prepare(job, settings), self.by_name(settings)
        if given.get("precompute_ref_log_probs") or (job.flow == "grpo" and given.get("beta") == 0):
            job = without_reference(job)
        if given.get("use_peft") and not job.lora_rank:
            job = replace(job, lora_rank=_DEFAULTS["lora_r"])
        if job.flow != "grpo":
            return job
        if not job.rollout:
            with_vllm = given.get("use_vllm", job.cluster.device.vendor != "cpu")
            job = replace(job, rollout="vllm" if with_vllm else "generate")
        return job if given.get("reward_model_name_or_path") else rl.without_reward_model(job)

    def check_options(self, flow: Flow) -> None:
        super().check_options(flow)
        actor = table.training_call(flow)
        if actor.fused_loss is False:
            what = "keep all logits: its trainers always compute the loss in chunks"
            raise rules.cannot(self.name, what, "Leave out fused_loss.")
        if flow.name == "grpo" and flow.samples_per_prompt < 2:
            what = "run GRPO with one sample per prompt: it needs 2 or more for the advantages"
            raise rules.cannot(self.name, what, "Raise samples_per_prompt.")
        if flow.name == "grpo" and actor.offload_activations:
            raise rules.cannot(self.name, "offload activations in GRPO", "Leave that option out.")

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        space, generator = super().narrow(flow, cluster), table.find_call(flow, GENERATOR)
        if not generator:
            return space
        with_vllm = generator.rollout == "vllm"
        return replace(
            space,
            framework=with_generation_traits(space.framework, flow),
            rules=(
                *space.rules,
                *rules.for_kind("generate", *(_VLLM_RULES if with_vllm else _GENERATE_RULES)),
                *rules.when(lambda call, _: call.weights == "reward", _ALL_AT_ONCE),
            ),
        )

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        tree, files = self.tree(values, folder, *SECTION_FILES)
        if in_file := {name: tree.pop(name) for name in _ONLY_IN_A_FILE if name in tree}:
            tree["config"], files[FILE] = str(folder / FILE), yaml_document(in_file)
        return parser_arguments(tree), files


ENGINE = Trl()
