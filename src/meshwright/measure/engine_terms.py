"""What each engine calls the settings that advice mentions."""

import re
from collections.abc import Iterable

_GENERAL = {
    "micro_batch": "the micro-batch size",
    "recompute": "activation checkpointing",
    "workers": "the number of data-loader workers",
    "learning_rate": "learning rate",
    "timeout": "the `timeout` of `init_process_group`",
    "keep_checkpoints": "keep fewer checkpoints",
    "find_unused_parameters": "`find_unused_parameters=True`",
    "gpu_memory_utilization": "`gpu_memory_utilization`",
    "mem_fraction_static": "`--mem-fraction-static`",
    "max_model_len": "`max_model_len`",
    "rollout_tp": "the tensor-parallel size",
    "ray_gpus": "the job's nodes and GPUs per node",
    "cache_share": "`gpu_memory_utilization` (vLLM) or `--mem-fraction-static` (SGLang)",
    "batch": "the batch size",
}
_TRAINER = {
    "micro_batch": "`per_device_train_batch_size`",
    "recompute": "`gradient_checkpointing`",
    "workers": "`dataloader_num_workers`",
    "learning_rate": "`learning_rate`",
    "timeout": "`ddp_timeout`",
    "keep_checkpoints": "set `save_total_limit`",
    "find_unused_parameters": "`ddp_find_unused_parameters`",
    "gpu_memory_utilization": "`vllm_gpu_memory_utilization`",
    "max_model_len": "`vllm_max_model_length`",
    "rollout_tp": "`vllm_tensor_parallel_size`",
}
_MEGATRON = {
    "micro_batch": "`--micro-batch-size`",
    "recompute": "recomputation (`--recompute-granularity`)",
    "workers": "`--num-workers`",
    "learning_rate": "`--lr`",
    "timeout": "`--distributed-timeout-minutes`",
    "keep_checkpoints": "raise `--save-interval`",
    "batch": "`--global-batch-size`",
}
_BY_ENGINE = {
    "hf-trainer": _TRAINER,
    "swift": _TRAINER | {"max_model_len": "`vllm_max_model_len`"},
    "megatron": _MEGATRON,
    "slime": _MEGATRON
    | {
        "micro_batch": "`--max-tokens-per-gpu` or `--micro-batch-size`",
        "gpu_memory_utilization": "`--sglang-mem-fraction-static`",
        "mem_fraction_static": "`--sglang-mem-fraction-static`",
        "max_model_len": "`--sglang-context-length`",
        "rollout_tp": "`--rollout-num-gpus-per-engine`",
        "ray_gpus": "`--actor-num-nodes`, `--actor-num-gpus-per-node` and `--rollout-num-gpus`",
    },
    "deepspeed": {"micro_batch": "`train_micro_batch_size_per_gpu`", "batch": "`train_batch_size`"},
    "torchtitan": {
        "micro_batch": "`training.local_batch_size`",
        "learning_rate": "`lr` in `optimizer.param_groups` (earlier, `optimizer.lr`)",
        "batch": "`training.global_batch_size`",
        "timeout": "`comm.train_timeout_seconds`",
        "keep_checkpoints": "lower `checkpoint.keep_latest_k`",
    },
    "maxtext": {
        "micro_batch": "`per_device_batch_size`",
        "recompute": "`remat_policy=full`",
        "workers": "`grain_worker_count`",
        "learning_rate": "`learning_rate`",
        "timeout": "`jax_distributed_initialization_timeout`",
        "keep_checkpoints": "set `max_num_checkpoints_to_keep`",
    },
    "verl": {
        "micro_batch": "`actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu` (with dynamic "
        "batches, `ppo_max_token_len_per_gpu`)",
        "recompute": "`actor_rollout_ref.model.enable_gradient_checkpointing`",
        "workers": "`data.dataloader_num_workers`",
        "learning_rate": "`actor_rollout_ref.actor.optim.lr`",
        "timeout": "`actor_rollout_ref.nccl_timeout`",
        "keep_checkpoints": "set `trainer.max_actor_ckpt_to_keep`",
        "gpu_memory_utilization": "`actor_rollout_ref.rollout.gpu_memory_utilization`",
        "mem_fraction_static": "`actor_rollout_ref.rollout.gpu_memory_utilization`",
        "max_model_len": "`actor_rollout_ref.rollout.max_model_len`",
        "rollout_tp": "`actor_rollout_ref.rollout.tensor_model_parallel_size`",
        "ray_gpus": "`trainer.nnodes` and `trainer.n_gpus_per_node`",
        "batch": "`data.train_batch_size`",
    },
    "areal": {
        "micro_batch": "`actor.mb_spec.max_tokens_per_mb`",
        "recompute": "`actor.gradient_checkpointing`",
        "learning_rate": "`actor.optimizer.lr`",
        "gpu_memory_utilization": "`vllm.gpu_memory_utilization`",
        "mem_fraction_static": "`sglang.mem_fraction_static`",
        "max_model_len": "`vllm.max_model_len` or `sglang.context_length`",
        "cache_share": "`vllm.gpu_memory_utilization` or `sglang.mem_fraction_static`",
        "workers": "`train_dataset.num_workers`",
        "keep_checkpoints": "raise `saver.freq_steps`",
        "ray_gpus": "`cluster.n_nodes` and `cluster.n_gpus_per_node`",
        "batch": "`train_dataset.batch_size`",
    },
    "nemo-rl": {
        "micro_batch": "`policy.train_micro_batch_size`",
        "recompute": "`activation_checkpointing` in `policy.dtensor_cfg` or `policy.megatron_cfg`",
        "workers": "`data.num_workers`",
        "learning_rate": "`policy.optimizer.kwargs.lr` or `policy.megatron_cfg.optimizer.lr`",
        "batch": "`policy.train_global_batch_size`",
        "keep_checkpoints": "lower `checkpointing.keep_top_k`",
        "gpu_memory_utilization": "`policy.generation.vllm_cfg.gpu_memory_utilization`",
        "max_model_len": "`policy.max_total_sequence_length`",
        "rollout_tp": "`policy.generation.vllm_cfg.tensor_parallel_size`",
        "ray_gpus": "`cluster.num_nodes` and `cluster.gpus_per_node`",
    },
}
# An engine comes before those that it calls.
_PACKAGES = {
    "verl": "verl",
    "slime": "slime",
    "areal": "areal",
    "nemo_rl": "nemo-rl",
    "torchtitan": "torchtitan",
    "maxtext": "maxtext",
    "transformers/trainer.py": "hf-trainer",
    "trl": "hf-trainer",
    "megatron/training": "megatron",
    "deepspeed": "deepspeed",
}
# Ray names the class of the actor that raised an error.
_FRAME = re.compile(rf'(?:File "[^"]*/|repr=<)({"|".join(_PACKAGES)})[/".]')
_GENERATION = re.compile(
    r'File "[^"]*/(?:vllm|sglang/srt)/|\((?:EngineCore|VllmWorker|Worker_TP|SGLangEngine)'
    r"|Capture cuda graph failed"
)
ENGINES = (None, *_BY_ENGINE)


def terms_of(engine: str | None) -> dict[str, str]:
    """Return the names of the settings of an engine, which is named like its log dialect."""
    own = _BY_ENGINE.get(engine or "", {})
    cache_share = own.get("gpu_memory_utilization", _GENERAL["cache_share"])
    return _GENERAL | {"cache_share": cache_share} | own


def is_in_generation(lines: Iterable[str]) -> bool:
    """Whether a traceback passes through vLLM or SGLang, or is printed by one of them."""
    return any(map(_GENERATION.search, lines))


def engine_in_traceback(lines: Iterable[str]) -> str | None:
    """Return the engine whose files a traceback passes through."""
    found = {package for line in lines for package in _FRAME.findall(line)}
    return next((engine for package, engine in _PACKAGES.items() if package in found), None)
