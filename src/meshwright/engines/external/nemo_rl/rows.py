"""NeMo RL's table: what an export writes, and what a user's own YAML means.

A name with `++` in front is one that the example configs lack, so that Hydra has to add it.
"""

from functools import partial
from typing import Any

from meshwright.engines.shared import rl, rl_rows, rules, table
from meshwright.engines.shared.megatron_options import DISTRIBUTED_OPTIMIZER
from meshwright.engines.shared.megatron_stages import end_stages
from meshwright.engines.shared.rl import CRITIC, GENERATOR, REFERENCE
from meshwright.engines.shared.rl_rows import first_given, read_as
from meshwright.engines.shared.syntax import PROGRAM, Values
from meshwright.engines.shared.table import (
    NEGATED,
    PlannedCall,
    default,
    fixed,
    maps,
    reads,
)

GENERATION = "policy.generation"
VLLM, SGLANG = f"{GENERATION}.vllm_cfg", f"{GENERATION}.sglang_cfg"
COLOCATED, APART = f"{GENERATION}.colocated.enabled", f"{GENERATION}.colocated.resources"
ASYNCHRONOUS = "grpo.async_grpo"
KL = "loss_fn.reference_policy_kl_penalty"
LENGTH, PROMPT = "policy.max_total_sequence_length", "data.max_input_seq_length"
RESPONSE = f"{GENERATION}.max_new_tokens"
CORRECTION = "loss_fn.use_importance_sampling_correction"
_RUNNING = f"{GENERATION}.vllm_kwargs.max_num_seqs"
_PREFILL = f"{GENERATION}.vllm_kwargs.max_num_batched_tokens"
_USUAL_PROMPT_LEN = 1024
DEFAULTS = {
    "cluster.num_nodes": 1,
    "cluster.gpus_per_node": 1,
    **{f"{algorithm}.num_prompts_per_step": 32 for algorithm in ("grpo", "ppo")},
    **{f"{algorithm}.num_generations_per_prompt": 16 for algorithm in ("grpo", "ppo")},
    f"{ASYNCHRONOUS}.max_trajectory_age_steps": 1,
    KL: 0.01,
    LENGTH: 512,
    "policy.precision": "bfloat16",
    "policy.train_global_batch_size": 512,
    "policy.train_micro_batch_size": 4,
    "policy.sequence_packing.enabled": True,
    "policy.dtensor_cfg.lora_cfg.dim": 8,
    "policy.megatron_cfg.peft.dim": 8,
    "policy.megatron_cfg.optimizer.use_distributed_optimizer": True,
    "value.megatron_cfg.optimizer.use_distributed_optimizer": True,
    COLOCATED: True,
    f"{VLLM}.gpu_memory_utilization": 0.6,
    f"{VLLM}.enable_prefix_caching": True,
    _RUNNING: 1024,
}
"""Those of examples/configs/grpo_math_1B.yaml, from which its other configs inherit."""


def is_ppo(given: Values) -> bool:
    return "run_ppo" in str(given.get(PROGRAM)) or any(name.startswith("ppo.") for name in given)


def _stated_flow(c: PlannedCall) -> str:
    if any(name.startswith("sft.") for name in c.given):
        return "sft"
    if is_ppo(c.given):
        return "ppo"
    return "async-grpo" if c.setting(f"{ASYNCHRONOUS}.enabled") else "grpo"


def _stated_regime(c: PlannedCall) -> str:
    if c.given.get(f"{ASYNCHRONOUS}.enabled"):
        return "async"
    return "colocated" if c.setting(COLOCATED) else "split"


def _if_asynchronous(name: str, c: PlannedCall) -> Any:
    return c.setting(f"{ASYNCHRONOUS}.{name}") if c.given.get(f"{ASYNCHRONOUS}.enabled") else None


def _on_megatron(c: PlannedCall) -> bool:
    if c.given.get("policy.dtensor_cfg.enabled") is not None:
        return not c.setting("policy.dtensor_cfg.enabled")
    usual = "megatron" in str(c.given.get("config"))
    return bool(rl_rows.setting_or(c, "policy.megatron_cfg.enabled", usual))


def _stated_zero(c: PlannedCall) -> int | set[int]:
    return {0, 1} if _on_megatron(c) else 3


def _stated_recompute(section: str, c: PlannedCall) -> Any:
    backend = f"{section}.{'dtensor_cfg' if c.fsdp else 'megatron_cfg'}"
    if not c.setting(f"{backend}.activation_checkpointing"):
        return "none"
    return c.given.get(f"{backend}.recompute_granularity") or "full"


def _batching(c: PlannedCall) -> str | None:
    """Return the section that fills micro-batches by their tokens, if one is on."""
    if c.given.get("policy.dynamic_batching.enabled"):
        return "policy.dynamic_batching"
    return "policy.sequence_packing" if c.setting("policy.sequence_packing.enabled") else None


def _stated_budget(c: PlannedCall) -> Any:
    if not (section := _batching(c)):
        return 0
    tokens = c.given.get(f"{section}.train_mb_tokens")
    if not isinstance(tokens, int):
        tokens = c.setting(LENGTH) * c.setting("policy.train_micro_batch_size")
    backend = "megatron_cfg" if c.given.get("policy.megatron_cfg.enabled") else "dtensor_cfg"
    return tokens // (c.given.get(f"policy.{backend}.context_parallel_size") or 1)


def _stated_sequences(name: str, c: PlannedCall) -> Any:
    by_tokens = any(
        c.given.get(f"policy.{x}.enabled") for x in ("sequence_packing", "dynamic_batching")
    )
    return None if by_tokens or _batching(c) else c.setting(name)


def _stated_lora_rank(c: PlannedCall) -> Any:
    for section in ("policy.dtensor_cfg.lora_cfg", "policy.megatron_cfg.peft"):
        if c.given.get(f"{section}.enabled"):
            return c.setting(f"{section}.dim")
    return None


def _stated_fsdp_group(c: PlannedCall) -> int | None:
    replicas = c.setting("policy.dtensor_cfg.dp_replicate_size") or 1
    return c.layout.dp * c.layout.cp // replicas if replicas > 1 else None


def _limit(c: PlannedCall, name: str) -> int:
    """Return a limit on prompts or responses, or 0 where only their sum is limited."""
    size, total = c.given.get(name), c.given.get(LENGTH)
    binds = isinstance(size, int) and not (isinstance(total, int) and size >= total)
    return c.setting(name) if binds else 0


def _stated_prompt_len(c: PlannedCall) -> int | None:
    if _limit(c, PROMPT) or _limit(c, RESPONSE):
        return _limit(c, PROMPT) or None
    c.setting(PROGRAM)  # A recipe may have lengths of its own.
    total: int = c.setting(LENGTH)
    return min(c.call.mean_prompt_len or min(_USUAL_PROMPT_LEN, total // 4), total - 1)


def _stated_response_len(c: PlannedCall) -> int | None:
    response, total = _limit(c, RESPONSE), c.given.get(LENGTH)
    return (min(response, total - _limit(c, PROMPT)) if total else response) or None


def _stated_seq_len(c: PlannedCall) -> Any:
    if rl_rows.generates(c) and _limit(c, PROMPT) and _limit(c, RESPONSE):
        return None
    return c.setting(LENGTH)


def rollout_gpus(given: Values) -> Any:
    """Return the GPUs of a rollout that is not colocated. On one node it takes part of that."""
    return (given.get(f"{APART}.num_nodes") or 1) * (given.get(f"{APART}.gpus_per_node") or 0)


def _stated_trainer_gpus(c: PlannedCall) -> Any:
    gpus = c.setting("cluster.num_nodes") * c.setting("cluster.gpus_per_node")
    return gpus if c.setting(COLOCATED) else gpus - rollout_gpus(c.given)


def _stated_server(key: str, c: PlannedCall) -> Any:
    if c.given.get(f"{GENERATION}.backend") == "sglang":
        return (
            first_given(c, f"{SGLANG}.tp_size", f"{SGLANG}.gpus_per_server") if key == "tp" else 1
        )
    if key == "ep" and not c.model.experts:
        return None
    name = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}[key]
    return c.setting(f"{VLLM}.{name}_parallel_size")


_READING = (
    reads("job.flow", _stated_flow),
    reads("job.without", lambda c: None if c.setting(KL) else "reference"),
    reads("layout.zero", _stated_zero),
    reads("layout.gpus", _stated_trainer_gpus),
    reads("layout.recompute", partial(_stated_recompute, "policy")),
    reads("layout.micro_batch", partial(_stated_sequences, "policy.train_micro_batch_size")),
    reads("layout.fsdp_group", _stated_fsdp_group, when="fsdp"),
    *table.where(
        lambda c: c.fsdp and c.model.experts,
        read_as("policy.dtensor_cfg.expert_parallel_size", "layout.ep"),
    ),
    *table.where(
        "not fsdp",
        read_as("policy.megatron_cfg.virtual_pipeline_model_parallel_size", "layout.vpp"),
    ),
    reads("call.token_budget", _stated_budget),
    reads("call.packing", lambda c: _batching(c) is not None),
    reads("call.lora_rank", _stated_lora_rank),
    reads("call.seq_len", _stated_seq_len),
    *table.where(
        rl_rows.generates,
        reads("call.regime", _stated_regime),
        reads("call.staleness", partial(_if_asynchronous, "max_trajectory_age_steps")),
        reads("call.partial_rollout", partial(_if_asynchronous, "in_flight_weight_updates")),
        reads("call.recompute_logprobs", lambda c: not c.setting("loss_fn.force_on_policy_ratio")),
        reads("call.logprob_micro_batch", partial(_stated_sequences, "policy.logprob_batch_size")),
    ),
    *table.of_call(
        CRITIC,
        reads("layout.zero", _stated_zero),
        reads("layout.recompute", partial(_stated_recompute, "value")),
        reads("layout.micro_batch", partial(_stated_sequences, "value.train_micro_batch_size")),
    ),
    *table.of_call(
        GENERATOR,
        reads("prompt_len", _stated_prompt_len),
        reads("call.response_len", _stated_response_len),
        reads("first_gpu", lambda c: 0 if c.setting(COLOCATED) else rl_rows.after_trainer(c)),
        reads(
            "layout.gpus", lambda c: None if c.setting(COLOCATED) else rollout_gpus(c.given) or None
        ),
        *(reads(f"layout.{key}", partial(_stated_server, key)) for key in ("tp", "pp", "ep")),
        read_as(_RUNNING, "layout.micro_batch"),
        reads(
            "call.rollout_dtype",
            lambda c: "fp8" if c.setting(f"{VLLM}.precision") == "fp8" else None,
        ),
    ),
)
_DTENSOR = table.under(
    "dtensor_cfg",
    maps("tensor_parallel_size", "layout.tp"),
    maps("context_parallel_size", "layout.cp"),
    fixed("activation_checkpointing", table.recomputes),
    maps("cpu_offload", "call.offload"),
    default("sequence_parallel", lambda c: c.layout.tp > 1),
    *table.where(
        "call.lora_rank",
        fixed("lora_cfg.enabled", True),
        fixed("lora_cfg.dim", lambda c: c.call.lora_rank),
        default("lora_cfg.use_triton", lambda c: c.layout.tp == 1),
    ),
)
_MEGATRON = table.under(
    "megatron_cfg",
    maps("tensor_model_parallel_size", "layout.tp"),
    maps("pipeline_model_parallel_size", "layout.pp"),
    maps("context_parallel_size", "layout.cp"),
    maps("expert_model_parallel_size", "layout.ep"),
    fixed("expert_tensor_parallel_size", lambda c: c.expert_tp, when="model.experts"),
    rl_rows.steady_routing("moe_router_bias_update_rate"),
    fixed("sequence_parallel", lambda c: c.layout.tp > 1),
    fixed("num_layers_in_first_pipeline_stage", lambda c: end_stages(c)[0]),
    fixed("num_layers_in_last_pipeline_stage", lambda c: end_stages(c)[1]),
    fixed("activation_checkpointing", table.recomputes),
    fixed("++recompute_granularity", lambda c: c.layout.recompute, when=table.recomputes),
    maps("optimizer.use_distributed_optimizer", "layout.zero", DISTRIBUTED_OPTIMIZER),
    maps("optimizer.optimizer_cpu_offload", "call.offload"),
    fixed("optimizer.optimizer_offload_fraction", 1.0, when="call.offload"),
    *table.where(
        lambda c: c.layout.zero == 0,
        fixed("optimizer.use_precision_aware_optimizer", False),
        fixed("distributed_data_parallel_config.overlap_param_gather", False),
    ),
    *table.where(
        lambda c: c.call.dtype == "fp16",
        fixed("optimizer.bf16", False),
        fixed("optimizer.fp16", True),
    ),
    *table.where(
        "call.lora_rank", fixed("peft.enabled", True), fixed("peft.dim", lambda c: c.call.lora_rank)
    ),
)


_MODEL = (
    *table.model_path("model_name"),
    fixed("dtensor_cfg.enabled", lambda c: c.fsdp),
    fixed("megatron_cfg.enabled", lambda c: not c.fsdp),
    *table.where("fsdp", *_DTENSOR),
    *table.where("not fsdp", *_MEGATRON),
    maps("precision", "call.dtype", rl.DTYPES),
    maps("train_global_batch_size", "step_batch"),
    default("train_micro_batch_size", lambda c: c.layout.micro_batch),
    default("make_sequence_length_divisible_by", lambda c: int(rules.sequence_pieces(c.layout))),
    fixed("dynamic_batching.enabled", False),
    fixed("sequence_packing.enabled", lambda c: c.call.packing is not False),
    *table.where(
        lambda c: c.call.packing is not False,
        fixed("sequence_packing.train_mb_tokens", rl_rows.micro_batch_tokens),
        default("sequence_packing.logprob_mb_tokens", rl_rows.micro_batch_tokens),
    ),
)


def _algorithm(section: str) -> table.SettingsTable:
    def stated_oversample(c: PlannedCall) -> Any:
        filters = c.setting(f"{section}.use_dynamic_sampling")
        return max(c.given.get(f"{section}.batch_multiplier") or 1, 1) if filters else None

    oversampling = table.where(
        lambda c: c.call.oversample > 1,
        fixed("use_dynamic_sampling", True),
        default("batch_multiplier", lambda c: c.call.oversample),
    )
    return table.under(
        section,
        maps("num_prompts_per_step", "flow.prompts"),
        maps("num_generations_per_prompt", "flow.samples_per_prompt"),
        *table.of_call(GENERATOR, *oversampling, reads("call.oversample", stated_oversample)),
    )


def _needs_correction(c: PlannedCall) -> bool:
    """Return whether it insists on importance weights, since another policy made the samples."""
    return c.flow.asynchronous or c.call.rollout_dtype == "fp8"


_GENERATION = (
    default(LENGTH, lambda c: c.call.seq_len),
    default(PROMPT, lambda c: c.prompt_len),
    default(RESPONSE, lambda c: c.call.response_len),
    fixed(f"{GENERATION}.backend", "vllm"),
    fixed(COLOCATED, lambda c: c.first_gpu == 0),
    *table.where(
        "first_gpu",
        fixed(f"{APART}.num_nodes", lambda c: c.nodes),
        fixed(f"{APART}.gpus_per_node", lambda c: c.gpus_per_node),
    ),
    *table.under(
        VLLM,
        fixed("tensor_parallel_size", lambda c: c.layout.tp),
        fixed("pipeline_parallel_size", lambda c: c.layout.pp),
        fixed("expert_parallel_size", lambda c: c.layout.ep),
        default("async_engine", lambda c: c.flow.asynchronous or c.layout.pp > 1),
        maps("max_model_len", "call.seq_len", overridable=True),
        maps("enforce_eager", "call.cuda_graphs", NEGATED, overridable=True),
        maps("++enable_prefix_caching", "call.prefix_caching", overridable=True),
        default("precision", "fp8", when=lambda c: c.call.rollout_dtype == "fp8"),
    ),
    *rl_rows.share_rows(f"{VLLM}.gpu_memory_utilization"),
    *rl_rows.cache_rows(f"{VLLM}.kv_cache_dtype"),
    default(f"++{_RUNNING}", lambda c: c.layout.micro_batch),
    maps(f"++{_PREFILL}", "call.max_num_batched_tokens", overridable=True),
    fixed(CORRECTION, True, when=_needs_correction),
)


def _example_config(c: PlannedCall) -> str:
    backend = "" if c.fsdp else "_megatron"
    return f"examples/configs/{'ppo' if c.has(CRITIC) else 'grpo'}_math_1B{backend}.yaml"


def _scoring_sequences(c: PlannedCall) -> int:
    if c.call.token_budget:  # Then it has no effect, but must equal training's from tp 4.
        return int(c.given.get("policy.train_micro_batch_size") or 1)
    return c.call.logprob_micro_batch or c.layout.micro_batch


TABLE = (
    *_READING,
    default("config", _example_config),
    table.note(
        "The data, the reward and the optimizer are the example config's; set `config` for yours.",
        when=lambda c: "config" not in c.given,
    ),
    fixed("cluster.num_nodes", lambda c: c.job_nodes),
    fixed("cluster.gpus_per_node", lambda c: c.job_gpus_per_node),
    *table.where(
        lambda c: rl_rows.generates(c) and not c.has(CRITIC),
        *_algorithm("grpo"),
        fixed(f"{ASYNCHRONOUS}.enabled", lambda c: c.flow.asynchronous),
        *table.where(
            "flow.asynchronous",
            fixed(f"{ASYNCHRONOUS}.max_trajectory_age_steps", lambda c: int(rl_rows.staleness(c))),
            fixed(f"{ASYNCHRONOUS}.in_flight_weight_updates", rl_rows.interrupts),
        ),
    ),
    *table.where(
        lambda c: c.has(CRITIC),
        *_algorithm("ppo"),
        fixed("ppo.ppo_epochs", 1),
        fixed("ppo.skip_reference_policy_logprobs_calculation", lambda c: not c.has(REFERENCE)),
    ),
    fixed(KL, 0, when=lambda c: not c.has(REFERENCE)),
    default(KL, 0.01, when=lambda c: c.has(REFERENCE)),
    fixed("loss_fn.force_on_policy_ratio", lambda c: not rl_rows.recomputes_logprobs(c)),
    *table.under("policy", *_MODEL, default("logprob_batch_size", _scoring_sequences)),
    *rl_rows.dispatcher_rows(
        "policy.megatron_cfg.moe_token_dispatcher_type", "policy.megatron_cfg.moe_enable_deepep"
    ),
    *table.of_call(CRITIC, *table.under("value", *_MODEL)),
    *table.of_call(GENERATOR, *_GENERATION),
    default("checkpointing.enabled", True),
    default("checkpointing.checkpoint_dir", table.checkpoint_folder),
    default("logger.log_dir", lambda c: str(c.folder / "logs")),
    rl.NO_REWARD_MODEL,
)
