"""Forks and early releases of RL engines whose settings have other names throughout."""

from math import gcd

from meshwright.engines.external.verl.reading import (
    ACTOR,
    KL_IN_LOSS,
    KL_IN_REWARD,
    MODEL,
    PROMPTS,
    REF,
    ROLLOUT,
    TOKEN_BUDGET,
)
from meshwright.engines.importers.sheet import SettingSheet

_UPDATE_BATCH = "worker.actor.micro_batch_size_per_device_for_update"
_SCORING_BATCH = "worker.actor.micro_batch_size_per_device_for_experience"
_EASY_R1 = {
    PROMPTS: ("data.rollout_batch_size", 512),
    f"{MODEL}.path": ("worker.actor.model.model_path", None),
    f"{MODEL}.enable_gradient_checkpointing": (
        "worker.actor.model.enable_gradient_checkpointing",
        True,
    ),
    f"{MODEL}.lora_rank": ("worker.actor.model.lora.rank", 0),
    f"{MODEL}.use_remove_padding": ("worker.actor.padding_free", True),
    f"{ACTOR}.ppo_mini_batch_size": ("worker.actor.global_batch_size", 256),
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": (_UPDATE_BATCH, 4),
    f"{ACTOR}.use_dynamic_bsz": ("worker.actor.dynamic_batching", True),
    f"{ACTOR}.ulysses_sequence_parallel_size": ("worker.actor.ulysses_size", None),
    f"{ACTOR}.fsdp_config.param_offload": ("worker.actor.offload.offload_params", False),
    f"{ACTOR}.fsdp_config.optimizer_offload": ("worker.actor.offload.offload_optimizer", False),
    f"{ROLLOUT}.name": ("worker.rollout.name", "vllm"),
    f"{ROLLOUT}.n": ("worker.rollout.n", 1),
    f"{ROLLOUT}.tensor_model_parallel_size": ("worker.rollout.tensor_parallel_size", 2),
    f"{ROLLOUT}.gpu_memory_utilization": ("worker.rollout.gpu_memory_utilization", 0.6),
    f"{ROLLOUT}.enforce_eager": ("worker.rollout.enforce_eager", False),
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": (_SCORING_BATCH, 16),
    f"{REF}.log_prob_micro_batch_size_per_gpu": (_SCORING_BATCH, 16),
    f"{REF}.fsdp_config.param_offload": ("worker.ref.fsdp.enable_cpu_offload", None),
}
"""Each of verl's settings, with its name and its default in EasyR1."""
_FIRST_AREAL = {
    "cluster.n_nodes": ("n_nodes", None),
    "cluster.n_gpus_per_node": ("n_gpus_per_node", None),
    "train_dataset.batch_size": ("dataset.train_bs_n_seqs", 256),
    "train_dataset.max_length": ("dataset.max_prompt_len", 256),
    "gconfig.n_samples": ("group_size", 1),
    "gconfig.max_new_tokens": ("ppo.gen.max_new_tokens", 16384),
    "rollout.max_head_offpolicyness": ("max_head_offpolicyness", 0),
    "actor.kl_ctl": ("ppo.kl_ctl", 0.1),
    "actor.ppo_n_minibatches": ("ppo.ppo_n_minibatches", 4),
    "actor.recompute_logprob": ("ppo.recompute_logprob", False),
    "actor.use_decoupled_loss": ("ppo.use_decoupled_loss", False),
    "actor.mb_spec.max_tokens_per_mb": ("actor_train.mb_spec.max_tokens_per_mb", None),
    "ref.mb_spec.max_tokens_per_mb": ("ref_inf.mb_spec.max_tokens_per_mb", None),
    "critic.mb_spec.max_tokens_per_mb": ("critic_train.mb_spec.max_tokens_per_mb", None),
    "sglang.mem_fraction_static": ("actor.sglang.mem_fraction_static", None),
    "sglang.max_running_requests": ("actor.sglang.max_running_requests", None),
    "sglang.disable_radix_cache": ("actor.sglang.disable_radix_cache", False),
}
"""Each of AReaL's settings, with its name and its default in the releases up to 0.3."""


def _restate(sheet: SettingSheet, name: str, other_name: str, default: object) -> None:
    sheet.derive(name, lambda value: value, other_name)
    if default is not None:
        sheet.default(name, default)


def restate_agent_forks(sheet: SettingSheet) -> None:
    """Restate what forks such as PRIME, verl-agent and RAGEN keep outside verl's own settings."""
    sheet.rename(PROMPTS, "es_manager.train.env_groups")
    group = sheet.first("data.n_samples", "env.rollout.n", "es_manager.train.group_size")
    if sheet.count(group, "its value, as NAME=N", 1) > 1:
        sheet.rename(f"{ROLLOUT}.n_agent", group)
        for minibatch in (f"{ACTOR}.ppo_mini_batch_size", "critic.ppo_mini_batch_size"):
            sheet.derive(minibatch, _minibatch_prompts, minibatch, group, PROMPTS)
    sheet.rename("data.max_response_length", f"{ROLLOUT}.response_length")
    switch = sheet.first(f"{ACTOR}.use_ref", f"{REF}.use_ref")
    sheet.derive(KL_IN_REWARD, bool, switch)


def _minibatch_prompts(samples: int | None, per_prompt: int, prompts: int | None) -> int | None:
    """Return the prompts in a minibatch that counts samples. An agent makes one in each turn."""
    return gcd(samples // per_prompt or 1, prompts) if samples and prompts else None


def restate_easy_r1(sheet: SettingSheet) -> None:
    """Restate the settings of EasyR1, a fork of verl."""
    for name, other in _EASY_R1.items():
        _restate(sheet, name, *other)
    sheet.default("algorithm.adv_estimator", "grpo")
    sheet.put(KL_IN_LOSS, not sheet.get("algorithm.disable_kl"), "algorithm.disable_kl")
    # Its dynamic batches hold as many tokens as a fixed one of the longest sequences.
    sheet.derive(
        TOKEN_BUDGET,
        lambda count, prompt, response: (count or 4) * ((prompt or 512) + (response or 512)),
        *(_UPDATE_BATCH, "data.max_prompt_length", "data.max_response_length"),
    )


def restate_first_areal(sheet: SettingSheet) -> None:
    """Restate the settings of AReaL up to 0.3, which built on ReaLHF and Megatron's optimizer."""
    mode = "allocation_mode"
    if not sheet.text(mode).startswith(("sglang", "vllm")):
        message = "of AReaL up to 0.3, only an allocation_mode like sglang.d4+d2p2 can be estimated"
        raise sheet.error(mode, message, "Describe the job with --model, --flow and other flags.")
    for name, other in _FIRST_AREAL.items():
        _restate(sheet, name, *other)
    sheet.derive(mode, lambda text: text.replace("+", "+megatron:"), mode)
    sheet.put("actor.dtype", "bfloat16" if sheet.get("actor.bf16") else "float16", "actor.bf16")
    sheet.default("actor.gradient_checkpointing", True)
    sheet.default("ref.path", sheet.text("actor.path"))
    if sheet.get("ppo.disable_value"):
        sheet.drop(*(name for name in sheet.sources if name.startswith("critic.")))
    else:
        sheet.default("critic.gradient_checkpointing", True)
