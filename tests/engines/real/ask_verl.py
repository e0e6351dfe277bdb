"""Compose each case with verl's own configs, then run its `validate_config` and dataclasses."""

from pathlib import Path

import verl
from answering import answer
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

CONFIGS = {
    "trainer": "ppo_trainer",
    "one_step_off_policy": "one_step_off_ppo_trainer",
    "fully_async_policy": "fully_async_ppo_trainer",
}


def trainer(engine, gpus):
    if engine.strategy == "fsdp2":
        cp = engine.ulysses_sequence_parallel_size
        return {"dp": gpus // cp, "tp": 1, "pp": 1, "cp": cp, "ep": 1, "first_gpu": 0}
    tp, pp = engine.tensor_model_parallel_size, engine.pipeline_model_parallel_size
    cp, ep = engine.context_parallel_size, engine.expert_model_parallel_size
    return {"dp": gpus // (tp * pp * cp), "tp": tp, "pp": pp, "cp": cp, "ep": ep, "first_gpu": 0}


def trained(section, model, gpus, samples):
    engine = section.engine
    if engine.strategy == "fsdp2":
        zero, recompute = 3, "full" if model.enable_gradient_checkpointing else "none"
    else:
        zero = int(engine.use_distributed_optimizer)
        recompute = engine.override_transformer_config["recompute_granularity"] or "none"
    return trainer(engine, gpus) | {
        "zero": zero,
        "recompute": recompute,
        "micro_batch": 1 if section.use_dynamic_bsz else section.ppo_micro_batch_size_per_gpu,
        "step_batch": section.ppo_mini_batch_size * samples,
        "lora_rank": model.lora_rank or model.lora.rank,
        "token_budget": section.ppo_max_token_len_per_gpu if section.use_dynamic_bsz else 0,
        "offload_activations": model.enable_activation_offload,
    }


def server(section, gpus, first_gpu):
    rollout = omega_conf_to_dataclass(section)
    tp = rollout.tensor_model_parallel_size
    assert gpus % (tp * rollout.data_parallel_size) == 0
    return {
        "dp": gpus // tp,
        "tp": tp,
        "pp": rollout.pipeline_model_parallel_size,
        "ep": rollout.expert_parallel_size,
        "micro_batch": rollout.max_num_seqs,
        "first_gpu": first_gpu,
    }


def composed(case):
    """Return the config of the case's entry point, which lies in a folder beside that."""
    package = Path(verl.__file__).parent.joinpath(*case["program"][-1].split(".")[1:-1])
    with initialize_config_dir(str(package / "config"), version_base=None):
        return compose(CONFIGS[package.name], case["args"])


def understand(case):
    config = composed(case)
    if "echo" in case:
        return OmegaConf.select(config, case["echo"])
    if "rollout" in config:
        assert not config.actor_rollout_ref.hybrid_engine
        config.actor_rollout_ref.rollout.nnodes = config.rollout.nnodes
        config.actor_rollout_ref.rollout.n_gpus_per_node = config.rollout.n_gpus_per_node
    if "async_training" in config:
        assert (config.data.train_batch_size, config.data.gen_batch_size) == (0, 1)
        steps = config.async_training.trigger_parameter_sync_step
        steps *= config.async_training.require_batches
        config.data.train_batch_size = steps * config.actor_rollout_ref.actor.ppo_mini_batch_size
    validate_config(config, need_reference_policy(config), need_critic(config))
    worker, reward = config.actor_rollout_ref, config.reward.reward_model
    gpus, samples = config.trainer.nnodes * config.trainer.n_gpus_per_node, worker.rollout.n
    actor = trained(omega_conf_to_dataclass(worker.actor), worker.model, gpus, samples)
    calls = {"actor_train": actor | {"batch": config.data.train_batch_size * samples}}
    apart = worker.rollout.nnodes * worker.rollout.n_gpus_per_node
    remax = config.algorithm.adv_estimator == "remax"
    for name in ("sample_generate", "greedy_generate") if remax else ("actor_generate",):
        calls[name] = server(worker.rollout, apart or gpus, gpus if apart else 0)
        calls[name]["memory_percent"] = round(100 * worker.rollout.gpu_memory_utilization)
        calls[name]["seq_len"] = worker.rollout.prompt_length + worker.rollout.response_length
    if need_reference_policy(config):
        engine = (
            worker.ref.megatron if worker.ref.strategy == "megatron" else worker.ref.fsdp_config
        )
        calls["reference_score"] = trainer(omega_conf_to_dataclass(engine), gpus)
        calls["reference_score"]["micro_batch"] = worker.ref.log_prob_micro_batch_size_per_gpu or 1
    if need_critic(config):
        critic = omega_conf_to_dataclass(config.critic)
        calls["critic_train"] = trained(critic, config.critic.model, gpus, samples)
        calls["critic_score"] = trainer(critic.engine, gpus)
        tokens = critic.ppo_infer_max_token_len_per_gpu * calls["critic_train"]["cp"]
        seq_len = config.data.max_prompt_length + config.data.max_response_length
        if not critic.use_dynamic_bsz:
            calls["critic_train"]["micro_batch"] = tokens / seq_len
    if reward.enable:
        own = reward.nnodes * reward.n_gpus_per_node * reward.enable_resource_pool
        for name in ("sample_score", "greedy_score") if remax else ("reward_score",):
            calls[name] = server(reward.rollout, own or gpus, gpus + apart if own else 0)
    if remax:
        # One server takes both kinds of request, so there is one limit on how many at once.
        for name in ("greedy_generate", "greedy_score"):
            calls.get(name, {}).pop("micro_batch", None)
    return calls


answer(understand)
