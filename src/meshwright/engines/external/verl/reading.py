"""What the settings of a user's own verl job mean, in the releases from 0.1 to 0.9 and in forks."""

from functools import partial
from typing import Any

from meshwright.engines.rl_exporter import (
    DISAGGREGATION,
    EPOCHS,
    SPECULATION,
    TEACHER,
    TURNS,
)
from meshwright.engines.shared import rl_rows, table
from meshwright.engines.shared.rl import CRITIC, GENERATOR, REFERENCE, REWARD
from meshwright.engines.shared.rl_rows import first_given, read_as, setting_or
from meshwright.engines.shared.syntax import PROGRAM, Values
from meshwright.engines.shared.table import PlannedCall, reads

ACTOR, REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
MODEL, ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.rollout"
REWARD_MODEL = "reward.reward_model"
KL_IN_LOSS, KL_IN_REWARD = f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward"
DYNAMIC_BATCH, TOKEN_BUDGET = f"{ACTOR}.use_dynamic_bsz", f"{ACTOR}.ppo_max_token_len_per_gpu"
PROMPTS, STEP_PROMPTS = "data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size"
BYPASS = "algorithm.rollout_correction.bypass_mode"
MODE = "trainer.v1.trainer_mode"
SYNC_EVERY = "async_training.trigger_parameter_sync_step"
BATCHES_PER_UPDATE = "async_training.require_batches"
CONCURRENT_PROMPTS = "async_training.concurrent_samples_per_replica"

DEFAULTS = {
    "algorithm.adv_estimator": "gae",
    "trainer.nnodes": 1,
    "trainer.n_gpus_per_node": 8,
    "data.max_prompt_length": 512,
    "data.max_response_length": 512,
    PROMPTS: 1024,
    STEP_PROMPTS: 256,
    TOKEN_BUDGET: 16384,
    f"{ACTOR}.fsdp_config.dtype": "bfloat16",
    f"{ACTOR}.megatron.dtype": "bfloat16",
    f"{ACTOR}.megatron.use_distributed_optimizer": True,
    "critic.megatron.use_distributed_optimizer": True,
    "critic.model.enable_gradient_checkpointing": True,
    f"{ROLLOUT}.n": 1,
    f"{ROLLOUT}.tensor_model_parallel_size": 2,
    f"{ROLLOUT}.gpu_memory_utilization": 0.5,
    f"{ROLLOUT}.max_num_batched_tokens": 8192,
    f"{ROLLOUT}.enable_prefix_caching": True,
    f"{REWARD_MODEL}.n_gpus_per_node": 8,
    f"{REWARD_MODEL}.rollout.free_cache_engine": True,
    "rollout.nnodes": 1,
    "rollout.n_gpus_per_node": 8,
    "async_training.staleness_threshold": 0.1,
    SYNC_EVERY: 4,
    "async_training.partial_rollout": True,
    CONCURRENT_PROMPTS: 16,
    "trainer.v1.separate_async.num_warmup_batches": 1,
}
"""Those of 0.9. The formulas below hold the defaults that depend on the release."""
RENAMED = {
    "reward_model.model.path": f"{REWARD_MODEL}.model_path",
    **{
        f"reward_model.{name}": f"{REWARD_MODEL}.{name}"
        for name in ("enable", "enable_resource_pool", "nnodes", "n_gpus_per_node", "rollout")
    },
    "custom_reward_function": "reward.custom_reward_function",
    "critic.model.fsdp_config": "critic.fsdp",
}
"""Today's name of each setting or section that earlier releases named otherwise."""
UNPRICED_SWITCHES = {
    r"multi_turn\.enable$|agent_loop_config_path$|^max_turns$": TURNS,
    r"mtp\.enable_rollout$|engine_kwargs.*speculative": SPECULATION,
    r"disaggregation\.enabled$": DISAGGREGATION,
    r"^distillation\.enabled$": TEACHER,
    r"filter_groups\.enable$": "Filtered prompts are replaced; give the ratio as oversample.",
    r"over_sample_rate$": "Dropping the slowest responses is not priced.",
    r"model\.use_liger$|tiled_mlp\.enabled$": "These kernels save memory that is not counted.",
    r"entropy_(checkpointing|from_logits_with_chunking)$": "The entropy's memory is not counted.",
    r"override_transformer_config\.fp8$": "Training is priced in bf16.",
    r"qat\.enable$": "Quantisation-aware training is priced in bf16.",
    r"use_prefix_grouper$": "Training is priced with each sample's own copy of its prompt.",
    r"\.(veomni|torchtitan)\.": "This trainer is priced as FSDP.",
    r"use_dynamic_resource_scheduling$|enable_switch$": "Lending GPUs to the rollout is unpriced.",
}
UNPRICED_COUNTS = {r"\.ppo_epochs$": EPOCHS}
_FSDP_ONLY = {f"{ACTOR}.ulysses_sequence_parallel_size": 1, f"{MODEL}.lora_rank": 0}
"""Settings that Megatron's trainer ignores, each with the value at which it is off."""
_HALVES = ("bf16", "bfloat16", "fp16", "float16")


def entry_point(given: Values) -> str:
    """Return `fully_async`, `one_step_off` or a mode of the usual trainer, such as `sync`."""
    started = f"{given.get(PROGRAM)} {given.get('config-name')}"
    if "fully_async" in started or any(name.startswith("async_training.") for name in given):
        return "fully_async"
    if "one_step_off" in started or given.get("rollout.nnodes"):
        return "one_step_off"
    return str(given.get(MODE) or "sync")


def _is_before_0_6(c: PlannedCall) -> bool:
    """Return whether the job leaves out the rollout's name, which later releases require."""
    return not c.given.get(f"{ROLLOUT}.name") and "model_engine" not in c.given


def _is_before_0_3(c: PlannedCall) -> bool:
    """Return whether it gives KL's weight and no switch for it, as when KL was always on."""
    switched = KL_IN_LOSS in c.given or KL_IN_REWARD in c.given
    return _is_before_0_6(c) and not switched and bool(c.given.get("algorithm.kl_ctrl.kl_coef"))


def _regime(c: PlannedCall) -> str:
    # Where none of its settings is given, only a whole command shows the regime.
    telling = (n for n in c.given if n.startswith(("async_training.", MODE)))
    c.setting(next(telling, PROGRAM))
    regimes = {"fully_async": "async", "separate_async": "async", "one_step_off": "one-step-off"}
    return regimes.get(entry_point(c.given), "colocated")


def _flow(c: PlannedCall) -> str:
    estimator = c.setting("algorithm.adv_estimator")
    critic = c.given.get("critic.enable")
    flow = "remax" if estimator == "remax" else "grpo"
    if critic or (critic is None and estimator == "gae"):
        flow = "ppo"
    return flow if entry_point(c.given) in ("sync", "colocate_async") else f"async-{flow}"


def _lacks_reference(c: PlannedCall) -> str | None:
    usual, other = (KL_IN_REWARD, KL_IN_LOSS) if c.has(CRITIC) else (KL_IN_LOSS, KL_IN_REWARD)
    return None if c.setting(usual) or c.given.get(other) or _is_before_0_3(c) else "reference"


def _staleness(c: PlannedCall) -> Any:
    names = {
        "fully_async": "async_training.staleness_threshold",
        "separate_async": "trainer.v1.separate_async.num_warmup_batches",
    }
    return c.setting(name) if (name := names.get(entry_point(c.given))) else None


def _partial_rollout(c: PlannedCall) -> Any:
    if entry_point(c.given) == "fully_async":
        return c.setting("async_training.partial_rollout")
    return c.setting(MODE) in ("separate_async", "colocate_async") or None


def _recomputes_logprobs(c: PlannedCall) -> bool:
    if c.given.get("async_training.compute_prox_log_prob"):
        return True
    # One-step-off training recomputed them while it was a recipe outside the package.
    bypasses = entry_point(c.given) == "fully_async" or (
        entry_point(c.given) == "one_step_off" and "recipe" not in str(c.given.get(PROGRAM))
    )
    return not setting_or(c, BYPASS, bypasses)


def _uses_megatron(c: PlannedCall) -> bool:
    for name in ("model_engine", f"{ACTOR}.strategy"):
        if c.given.get(name):
            return bool(c.setting(name) == "megatron")
    if "megatron" in str(c.given.get("config-name")):
        return True
    for name in c.given:
        if name.startswith((f"{ACTOR}.megatron.", f"{ACTOR}.fsdp_config.")):
            c.setting(name)
            return ".megatron." in name
    for name, off in _FSDP_ONLY.items():
        if c.given.get(name, off) != off:
            return not c.setting(name)
    return bool(c.setting("model_engine") == "megatron")


def _zero(c: PlannedCall) -> int | set[int]:
    if not _uses_megatron(c):
        return 3
    return {0, 1} if c.trains else 0


def _ulysses(section: str, fsdp: str, c: PlannedCall) -> Any:
    names = [f"{part}.ulysses_sequence_parallel_size" for part in (section, f"{section}.{fsdp}")]
    sizes = [c.setting(name) for name in names if c.given.get(name)]
    return max(sizes) if sizes else None


def _fsdp_group(section: str, c: PlannedCall) -> int:
    size = c.setting(f"{section}.fsdp_size") or -1
    return 0 if size <= 1 or size >= c.layout.gpus else int(size)


def _token_budget(c: PlannedCall) -> Any:
    return c.setting(TOKEN_BUDGET) if c.setting(DYNAMIC_BATCH) else 0


def _packing(c: PlannedCall) -> bool:
    if c.given.get(DYNAMIC_BATCH):
        return True
    if (stated := c.setting(f"{MODEL}.use_remove_padding")) is not None:
        return bool(stated)
    # Megatron's trainer did not look at the model's switch before it was on by default.
    return not _is_before_0_6(c) or _uses_megatron(c)


def _micro_batch(name: str, c: PlannedCall) -> Any:
    """Return the sequences per pass on one rank. The older setting counts them over all ranks."""
    if c.given.get(DYNAMIC_BATCH):
        return None
    if c.given.get(f"{name}_per_gpu") is None and c.given.get(name):
        return max(c.setting(name) // c.layout.dp, 1)
    return c.setting(f"{name}_per_gpu")


def _actor_recompute(c: PlannedCall) -> str:
    checkpointing = setting_or(c, f"{MODEL}.enable_gradient_checkpointing", not _is_before_0_3(c))
    return "full" if checkpointing else "none"


def _lora_rank(c: PlannedCall) -> Any:
    names = (f"{MODEL}.lora_rank", f"{MODEL}.lora.rank")
    return c.setting(next((name for name in names if c.given.get(name)), names[0]))


def _frozen_dtype(c: PlannedCall) -> str | None:
    if not (c.fsdp and (c.given.get(f"{MODEL}.lora_rank") or c.has(REFERENCE))):
        return None
    section = ACTOR if c.given.get(f"{MODEL}.lora_rank") else REF
    return "bf16" if c.setting(f"{section}.fsdp_config.model_dtype") in _HALVES else "fp32"


def _offloads_trainer(c: PlannedCall) -> bool:
    names = [
        f"{ACTOR}.{section}.{part}_offload"
        for section in ("fsdp_config", "megatron")
        for part in ("param", "optimizer")
    ]
    return any(c.setting(name) for name in [n for n in names if n in c.given] or names[:1])


def has_uneven_minibatches(c: PlannedCall) -> bool:
    """Return whether the last minibatch is short, which the trainers before 0.9 allow."""
    prompts, each = c.given.get(PROMPTS), c.given.get(STEP_PROMPTS)
    if not (isinstance(prompts, int) and isinstance(each, int) and min(prompts, each) > 0):
        return False
    return prompts % each > 0 and (each < prompts or bool(c.given.get(DYNAMIC_BATCH)))


def _nearest_even_minibatches(c: PlannedCall) -> int:
    prompts = c.setting(PROMPTS)
    steps = -(-prompts // c.setting(STEP_PROMPTS))
    return next(count for count in range(steps, 0, -1) if prompts % count == 0)


def _steps_between_syncs(c: PlannedCall) -> Any:
    return c.setting(SYNC_EVERY) * (c.given.get(BATCHES_PER_UPDATE) or 1)


def _rollout_gpus(c: PlannedCall) -> Any:
    if c.given.get(f"{ROLLOUT}.nnodes") and not c.given.get("rollout.nnodes"):
        each = first_given(c, f"{ROLLOUT}.n_gpus_per_node", "trainer.n_gpus_per_node") or 8
        return c.setting(f"{ROLLOUT}.nnodes") * each
    return c.setting("rollout.nnodes") * c.setting("rollout.n_gpus_per_node")


def _server_degree(section: str, key: str, c: PlannedCall) -> int | None:
    replicas = c.given.get(f"{section}.data_parallel_size") or 1
    ep = c.given.get(f"{section}.expert_parallel_size") or 1
    if key == "ep" and replicas == 1:
        return c.setting(f"{section}.expert_parallel_size") if c.model.experts else None
    if (tp := c.setting(f"{section}.tensor_model_parallel_size")) is None:
        return None
    return rl_rows.server_degree(c, key, tp * replicas, replicas, ep)


def _running_sequences(c: PlannedCall) -> Any:
    most = setting_or(c, f"{ROLLOUT}.max_num_seqs", 1024 if _is_before_0_6(c) else 256)
    if entry_point(c.given) != "fully_async":
        return most
    fed = c.setting(CONCURRENT_PROMPTS) * c.flow.samples_per_prompt
    return min(most, max(fed // (c.given.get(f"{ROLLOUT}.data_parallel_size") or 1), 1))


def _cuda_graphs(c: PlannedCall) -> bool:
    return not setting_or(c, f"{ROLLOUT}.enforce_eager", _is_before_0_6(c))


def _oversample(c: PlannedCall) -> float | None:
    if not (c.given.get("data.gen_batch_size") and c.given.get("algorithm.filter_groups.enable")):
        return None
    return float(max(c.setting("data.gen_batch_size") / c.flow.prompts, 1))


def _reward_first_gpu(c: PlannedCall) -> int:
    if not c.setting(f"{REWARD_MODEL}.enable_resource_pool"):
        return 0
    apart = [c.actor, *(x for x in c.flow.calls if x.kind == "generate" and c.flow.asynchronous)]
    return sum(c.for_call(call).layout.gpus for call in apart)


def _reward_micro_batch(c: PlannedCall) -> Any:
    names = (f"{REWARD_MODEL}.rollout.max_num_seqs", "reward_model.micro_batch_size_per_gpu")
    most = first_given(c, *names)
    # Under a generous limit, the server's tokens per pass decide.
    return most if most and most < 256 else max(8192 // c.call.seq_len, 1)


def _server(section: str) -> table.SettingsTable:
    return tuple(reads(f"layout.{k}", partial(_server_degree, section, k)) for k in ("tp", "ep"))


def _trainer(section: str, fsdp: str, micro_batch: str) -> table.SettingsTable:
    return (
        reads("layout.zero", _zero),
        reads("layout.cp", partial(_ulysses, section, fsdp)),
        reads("layout.fsdp_group", partial(_fsdp_group, f"{section}.{fsdp}"), when="fsdp"),
        reads("layout.micro_batch", partial(_micro_batch, f"{section}.{micro_batch}")),
    )


ROWS = (
    reads("job.flow", _flow),
    reads("job.without", _lacks_reference),
    reads("job.without", lambda c: None if c.setting(f"{REWARD_MODEL}.enable") else "reward"),
    reads("call.regime", _regime),
    reads("call.staleness", _staleness),
    reads("call.partial_rollout", _partial_rollout),
    reads("call.recompute_logprobs", _recomputes_logprobs),
    reads("call.token_budget", _token_budget),
    reads("call.packing", _packing),
    reads("call.lora_rank", _lora_rank),
    reads("call.frozen_dtype", _frozen_dtype),
    reads("call.offload_trainer", _offloads_trainer),
    reads(
        "call.logprob_micro_batch", partial(_micro_batch, f"{ROLLOUT}.log_prob_micro_batch_size")
    ),
    # Search-R1 and its forks repeat each prompt for several agents.
    reads(
        "flow.samples_per_prompt",
        lambda c: c.setting(f"{ROLLOUT}.n_agent") * (c.given.get(f"{ROLLOUT}.n") or 1),
        when=lambda c: c.given.get(f"{ROLLOUT}.n_agent"),
    ),
    reads("call.minibatches", _nearest_even_minibatches, when=has_uneven_minibatches),
    reads(
        "call.minibatches", _steps_between_syncs, lambda c: entry_point(c.given) == "fully_async"
    ),
    *_trainer(ACTOR, "fsdp_config", "ppo_micro_batch_size"),
    reads("layout.recompute", _actor_recompute, when="fsdp"),
    *table.of_call(REFERENCE, *_trainer(REF, "fsdp_config", "log_prob_micro_batch_size")),
    *table.of_call(CRITIC, *_trainer("critic", "fsdp", "ppo_micro_batch_size")),
    *table.of_call(
        GENERATOR,
        *_server(ROLLOUT),
        reads("first_gpu", rl_rows.after_trainer, when="flow.asynchronous"),
        reads("layout.gpus", _rollout_gpus, when="flow.asynchronous"),
        reads("layout.micro_batch", _running_sequences),
        reads("call.cuda_graphs", _cuda_graphs),
        reads("call.oversample", _oversample),
        read_as(f"{ROLLOUT}.quantization", "call.rollout_dtype", rl_rows.precision),
    ),
    *table.of_call(
        REWARD,
        *_server(f"{REWARD_MODEL}.rollout"),
        reads("first_gpu", _reward_first_gpu),
        reads("layout.micro_batch", _reward_micro_batch),
    ),
)
