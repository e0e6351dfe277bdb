"""The settings that a verl export writes."""

from meshwright.engines.external import megatron
from meshwright.engines.external.verl import reading
from meshwright.engines.external.verl.reading import (
    ACTOR,
    KL_IN_LOSS,
    KL_IN_REWARD,
    MODEL,
    REF,
    REWARD_MODEL,
    ROLLOUT,
)
from meshwright.engines.shared import rl, rl_rows, table
from meshwright.engines.shared.megatron_options import DISTRIBUTED_OPTIMIZER
from meshwright.engines.shared.megatron_stages import end_stages
from meshwright.engines.shared.rl import CRITIC, GENERATOR, REFERENCE, REWARD
from meshwright.engines.shared.rl_rows import SAVE_EVERY, fully_async, one_step_off
from meshwright.engines.shared.table import PlannedCall, default, fixed, maps, required

_ESTIMATORS = {"grpo": "grpo", "ppo": "gae", "remax": "remax"}
_ESTIMATORS |= {"async-grpo": "grpo", "async-ppo": "gae"}
_SLEEPS = table.where(
    lambda c: c.trains and c.call.offload_trainer,
    default("param_offload", True),
    default("optimizer_offload", True),
)


def _fsdp(section: str) -> table.SettingsTable:
    """Return the rows of a model under FSDP2, whose own section has several names in verl."""
    strategy = default("strategy", "fsdp2")
    ulysses = fixed("ulysses_sequence_parallel_size", lambda c: c.layout.cp)
    own = (
        strategy,
        fixed("fsdp_size", lambda c: c.layout.fsdp_group or -1),
        ulysses,
        maps("dtype", "call.dtype", rl.DTYPES),
        maps("offload_policy", "call.offload", when="trains"),
        maps("param_offload", "call.offload", when=lambda c: not c.trains and c.call.offload),
        *_SLEEPS,
        default(
            "model_dtype",
            lambda c: "fp32" if c.call.frozen_dtype == "fp32" else c.call.dtype,
            when=lambda c: not c.trains or c.call.lora_rank,
        ),
    )
    return table.where("fsdp", strategy, ulysses, *table.under(section, *own))


_TRANSFORMER_CONFIG = table.under(
    "megatron.override_transformer_config",
    *megatron.RECOMPUTE,
    *table.where(
        lambda c: c.model.layers % c.layout.pp,
        fixed("+num_layers_in_first_pipeline_stage", lambda c: end_stages(c)[0]),
        fixed("+num_layers_in_last_pipeline_stage", lambda c: end_stages(c)[1]),
    ),
)
_MEGATRON = table.where(
    "not fsdp",
    *table.under(
        "megatron",
        maps("tensor_model_parallel_size", "layout.tp"),
        maps("pipeline_model_parallel_size", "layout.pp"),
        maps("virtual_pipeline_model_parallel_size", "layout.vpp", unset_at=1, when="trains"),
        maps("context_parallel_size", "layout.cp"),
        maps("expert_model_parallel_size", "layout.ep"),
        maps("expert_tensor_parallel_size", "expert_tp", when="model.experts"),
        maps("dtype", "call.dtype", rl.DTYPES),
        maps("param_offload", "call.offload", when="not trains"),
        maps("use_distributed_optimizer", "layout.zero", DISTRIBUTED_OPTIMIZER, when="trains"),
        *_SLEEPS,
    ),
    # The reference inherits the actor's transformer config, and with it the stages.
    *table.where("trains", *_TRANSFORMER_CONFIG),
    *table.where(
        lambda c: c.trains and c.call.offload,
        maps("+optim.override_optimizer_config.optimizer_cpu_offload", "call.offload"),
        fixed("+optim.override_optimizer_config.optimizer_offload_fraction", 1.0),
        fixed("optim.use_precision_aware_optimizer", True),
    ),
)


def _sequences(c: PlannedCall) -> int:
    return c.layout.micro_batch


_TRAINING_BATCH = (
    maps(
        "ppo_mini_batch_size", "step_prompts", when=lambda c: not reading.has_uneven_minibatches(c)
    ),
    fixed("use_dynamic_bsz", lambda c: c.call.token_budget > 0),
    fixed("ppo_max_token_len_per_gpu", lambda c: c.call.token_budget, when="call.token_budget"),
    fixed("ppo_micro_batch_size_per_gpu", _sequences, when="not call.token_budget"),
)
_TRAINED_MODEL = table.under(
    "model",
    default("use_remove_padding", lambda c: c.call.packing is not False),
    maps("enable_activation_offload", "call.offload_activations", when="call.offload_activations"),
    fixed("lora_rank", lambda c: c.call.lora_rank, lambda c: c.call.lora_rank and c.fsdp),
    fixed("lora.rank", lambda c: c.call.lora_rank, lambda c: c.call.lora_rank and not c.fsdp),
)
_POOL = (maps("nnodes", "nodes"), maps("n_gpus_per_node", "gpus_per_node"))
_SERVER = (
    default("name", "vllm"),
    fixed("tensor_model_parallel_size", lambda c: c.layout.tp),
    fixed("data_parallel_size", lambda c: c.server_replicas),
    fixed("expert_parallel_size", lambda c: c.layout.ep),
    fixed("max_num_seqs", _sequences),
    maps("dtype", "call.dtype", rl.DTYPES),
    maps("max_model_len", "call.seq_len", overridable=True),
)


def _has_own_weights(c: PlannedCall) -> bool:
    """Return False for a reward model that is only a copy of the actor, and so has no head."""
    return c.model.source not in ("", c.actor.model.source)


_REWARD = table.under(
    REWARD_MODEL,
    fixed("enable_resource_pool", lambda c: c.first_gpu > 0),
    *table.where("first_gpu", *_POOL),
    *table.under("rollout", *_SERVER, default("gpu_memory_utilization", rl_rows.server_share)),
    maps("rollout.free_cache_engine", "call.offload"),
    maps("model_path", "model.source", overridable=True, when=_has_own_weights),
    required("model_path"),
)


def _merges_adapters(c: PlannedCall) -> bool:
    """Return whether the generators get merged weights. Separate ones are sent no adapters."""
    return c.call.lora_rank > 0 and (c.flow.asynchronous or c.call.rollout_dtype == "fp8")


def _uses_sglang(c: PlannedCall) -> bool:
    return c.given.get(f"{ROLLOUT}.name") == "sglang"


_GENERATION = (
    maps("data.max_prompt_length", "prompt_len"),
    maps("data.max_response_length", "call.response_len"),
    *table.under(
        ROLLOUT,
        *_SERVER,
        maps("enable_prefix_caching", "call.prefix_caching", overridable=True),
        default("enforce_eager", lambda c: not c.call.cuda_graphs),
        default("quantization", "fp8", when=lambda c: c.call.rollout_dtype == "fp8"),
    ),
    maps(f"{ROLLOUT}.max_num_batched_tokens", "call.max_num_batched_tokens", overridable=True),
    *rl_rows.share_rows(f"{ROLLOUT}.gpu_memory_utilization"),
    *table.where(
        lambda c: not _uses_sglang(c),
        *rl_rows.cache_rows(f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype"),
    ),
    *table.where(
        _uses_sglang,
        *rl_rows.cache_rows(f"+{ROLLOUT}.engine_kwargs.sglang.kv_cache_dtype", "fp8_e4m3"),
    ),
    # Importance weights make up for samples from a policy that is rounded otherwise.
    default(
        "algorithm.rollout_correction.rollout_is",
        "token",
        lambda c: (
            c.call.rollout_dtype == "fp8" and rl_rows.recomputes_logprobs(c.for_call(c.actor))
        ),
    ),
    fixed(f"{MODEL}.lora.merge", True, when=_merges_adapters),
    # Adapters are sent without the weights under them, which the server must load itself.
    default(
        f"{ROLLOUT}.load_format",
        "safetensors",
        when=lambda c: c.call.lora_rank and not _merges_adapters(c),
    ),
    *table.where(
        lambda c: c.call.oversample > 1,
        default("algorithm.filter_groups.enable", True),
        table.note("It replaces each prompt whose rewards are all equal, so oversample may vary."),
    ),
)


def _concurrent_prompts(c: PlannedCall) -> int:
    return -(-rl_rows.running_per_server(c) // c.flow.samples_per_prompt)


def _batches_per_update(c: PlannedCall) -> int:
    """Return how many minibatches the trainer waits for: the user's number, if that can be."""
    batches = c.given.get(reading.BATCHES_PER_UPDATE)
    if isinstance(batches, int) and batches > 0 and c.call.minibatches % batches == 0:
        return batches
    return 1


_REGIMES = (
    *table.where(
        "not flow.asynchronous",
        # Only the older trainer takes ReMax's greedy samples.
        fixed("trainer.use_v1", lambda c: c.flow.name != "remax"),
        fixed(reading.MODE, lambda c: "colocate_async" if c.call.partial_rollout else "sync"),
    ),
    *table.where(
        "flow.asynchronous",
        fixed("actor_rollout_ref.hybrid_engine", False),
        *table.of_call(
            GENERATOR,
            fixed("rollout.nnodes", lambda c: c.nodes),
            fixed("rollout.n_gpus_per_node", lambda c: c.gpus_per_node),
        ),
    ),
    # Its config looks for the trainer's in the working directory.
    default("hydra.searchpath", ["pkg://verl.trainer.config"], when=one_step_off),
    *table.where(
        fully_async,
        default("async_training.staleness_threshold", rl_rows.staleness),
        default("async_training.partial_rollout", rl_rows.interrupts),
        fixed(reading.SYNC_EVERY, lambda c: c.call.minibatches // _batches_per_update(c)),
        fixed(reading.BATCHES_PER_UPDATE, _batches_per_update),
        # By default it feeds a server 16 prompts at a time, and stops after 100 in all.
        *table.of_call(GENERATOR, default(reading.CONCURRENT_PROMPTS, _concurrent_prompts)),
        default("rollout.total_rollout_steps", None),
        default(reading.PROMPTS, 0),
    ),
    maps(
        reading.PROMPTS,
        "flow.prompts",
        when=lambda c: c.given.get(reading.PROMPTS) or not fully_async(c),
    ),
    default(reading.BYPASS, lambda c: not rl_rows.recomputes_logprobs(c)),
)
_RUN = (
    # Otherwise it cuts the start off a prompt that is too long.
    default("data.filter_overlong_prompts", True),
    # Its own default also reports to Weights & Biases.
    default("trainer.logger", ["console"]),
    default("trainer.default_local_dir", table.checkpoint_folder),
    # By default it saves nothing. With this it also saves after the last step.
    default("trainer.save_freq", SAVE_EVERY),
    *table.where(
        lambda c: "trainer.save_freq" not in c.given,
        default("trainer.max_actor_ckpt_to_keep", 2),
        default("trainer.max_critic_ckpt_to_keep", 2, when=lambda c: c.has(CRITIC)),
        table.note(f"It saves every {SAVE_EVERY} steps and keeps two; see trainer.save_freq."),
    ),
    required("data.train_files"),
    required("data.val_files"),
    table.env("CUDA_DEVICE_MAX_CONNECTIONS", "1", when="not fsdp"),
)
_OVERRIDES = f"+{ACTOR}.megatron.override_transformer_config"
_ACTOR = (
    *table.under(ACTOR, *_fsdp("fsdp_config"), *_MEGATRON, *_TRAINING_BATCH),
    *table.where("not fsdp", rl_rows.steady_routing(f"{_OVERRIDES}.moe_router_bias_update_rate")),
    *rl_rows.dispatcher_rows(
        f"{_OVERRIDES}.moe_token_dispatcher_type", f"{_OVERRIDES}.moe_enable_deepep"
    ),
    *table.under("actor_rollout_ref", *_TRAINED_MODEL),
    fixed(f"{MODEL}.enable_gradient_checkpointing", table.recomputes, when="fsdp"),
    maps(f"{MODEL}.use_fused_kernels", "call.fused_loss", when="call.fused_loss"),
    default(
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",
        lambda c: c.call.logprob_micro_batch or c.layout.micro_batch,
        when="not call.token_budget",
    ),
    *table.model_path(f"{MODEL}.path"),
    table.note(
        "With frozen_dtype bf16, verl keeps the adapters in bf16 too, which drops small updates.",
        when=lambda c: c.fsdp and c.call.lora_rank and c.call.frozen_dtype != "fp32",
    ),
)
_REFERENCE = (
    # verl loads the reference only where some KL term asks for it.
    fixed(KL_IN_LOSS, True, lambda c: not c.has(CRITIC) and not c.given.get(KL_IN_REWARD)),
    fixed(KL_IN_REWARD, True, lambda c: c.has(CRITIC) and not c.given.get(KL_IN_LOSS)),
    *table.under(REF, *_fsdp("fsdp_config"), *_MEGATRON),
    fixed(f"{REF}.log_prob_micro_batch_size_per_gpu", _sequences, when="not call.token_budget"),
)
_CRITIC = table.under(
    "critic",
    *_fsdp("fsdp"),
    *_MEGATRON,
    *_TRAINING_BATCH,
    *_TRAINED_MODEL,
    maps(
        "model.enable_gradient_checkpointing", "layout.recompute", table.CHECKPOINTING, when="fsdp"
    ),
    # The critic always packs by tokens, and this one limit holds for both of its passes.
    fixed(
        "+ppo_infer_max_token_len_per_gpu",
        lambda c: -(-rl_rows.micro_batch_tokens(c) // c.layout.cp),
    ),
    *table.model_path("model.path"),
)
TABLE = (
    *reading.ROWS,
    fixed("model_engine", lambda c: "dp" if c.fsdp else "megatron"),
    *table.under("trainer", *_POOL),
    maps("algorithm.adv_estimator", "flow.name", _ESTIMATORS, overridable=True),
    maps(
        f"{ROLLOUT}.n",
        "flow.samples_per_prompt",
        when=lambda c: not c.given.get(f"{ROLLOUT}.n_agent"),
    ),
    *_REGIMES,
    *_ACTOR,
    *table.of_call(GENERATOR, *_GENERATION),
    *table.where(
        lambda c: not c.has(REFERENCE), fixed(KL_IN_LOSS, False), fixed(KL_IN_REWARD, False)
    ),
    *table.of_call(REFERENCE, *_REFERENCE),
    fixed("critic.enable", lambda c: c.has(CRITIC)),
    *table.of_call(CRITIC, *_CRITIC),
    fixed(f"{REWARD_MODEL}.enable", lambda c: c.has(REWARD)),
    *table.of_call(REWARD, *_REWARD),
    *table.where(lambda c: not c.has(REWARD), rl.NO_REWARD_MODEL),
    *_RUN,
)
