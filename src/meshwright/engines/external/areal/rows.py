"""AReaL's table: what an export writes, and what a user's own YAML means."""

from functools import partial
from typing import Any

from meshwright.engines.external import megatron
from meshwright.engines.external.areal import backends
from meshwright.engines.external.areal.backends import ArealBackend, uses_vllm
from meshwright.engines.shared import rl, rl_rows, table
from meshwright.engines.shared.megatron_options import DISTRIBUTED_OPTIMIZER
from meshwright.engines.shared.rl import CRITIC, GENERATOR, REFERENCE
from meshwright.engines.shared.rl_rows import generates, read_as
from meshwright.engines.shared.table import (
    NEGATED,
    PlannedCall,
    default,
    fixed,
    maps,
    reads,
    required,
)
from meshwright.spec.layout import DEGREE_KEYS

TOKENS = "mb_spec.max_tokens_per_mb"
_CONCURRENT_PROMPTS = "rollout.max_concurrent_rollouts"
_SGLANG_MOST_RUNNING = 4096
DEFAULTS = {
    "cluster.n_nodes": 32,
    "cluster.n_gpus_per_node": 8,
    "train_dataset.batch_size": 1,
    "gconfig.n_samples": 1,
    "gconfig.max_new_tokens": 16384,
    "rollout.max_head_offpolicyness": 0,
    "actor.kl_ctl": 0.1,
    "actor.lora_rank": 32,
    "sglang.mem_fraction_static": 0.9,
    "sglang.disable_radix_cache": True,
    "sglang.max_prefill_tokens": 32768,
    "vllm.gpu_memory_utilization": 0.9,
    "vllm.max_num_seqs": 256,
    "vllm.no_enable_prefix_caching": True,
    **{
        f"{section}.{name}": value
        for section in ("actor", "critic")
        for name, value in {
            "dtype": "bfloat16",
            "ppo_n_minibatches": 4,
            "megatron.ddp.use_distributed_optimizer": True,
            "megatron.recompute_granularity": "full",
        }.items()
    },
}


def _backend(section: str, c: PlannedCall) -> ArealBackend | None:
    c.setting(backends.setting_of(section, c.given))
    return backends.stated_backend(section, c.given)


def _stated_degree(section: str, key: str, c: PlannedCall) -> int | None:
    return backend.degrees[key[0]] if (backend := _backend(section, c)) else None


def _stated_zero(section: str, c: PlannedCall) -> int | set[int] | None:
    if not (backend := _backend(section, c)):
        return None
    return 3 if backend.name != "megatron" else {0, 1} if c.trains else 0


def _stated_recompute(section: str, c: PlannedCall) -> Any:
    if not c.setting(f"{section}.gradient_checkpointing"):
        return "none"
    return "full" if c.fsdp else c.setting(f"{section}.megatron.recompute_granularity") or "none"


def _stated_server(key: str, c: PlannedCall) -> int | None:
    if not (server := _backend("rollout", c)):
        return None
    if key in ("pp", "gpus"):
        return server.degrees["p"] if key == "pp" else server.gpus
    if uses_vllm(c.given):
        return server.degrees["t"] if key == "tp" else 1
    replicas, ep = (c.given.get(f"sglang.{name}_size") or 1 for name in ("dp", "ep"))
    return rl_rows.server_degree(c, key, server.degrees["t"], replicas, ep)


def _stated_running(c: PlannedCall) -> Any:
    if uses_vllm(c.given):
        most = c.setting("vllm.max_num_seqs")
    else:
        running = c.setting("sglang.max_running_requests") or _SGLANG_MOST_RUNNING
        most = running // (c.given.get("sglang.dp_size") or 1)
    if prompts := c.given.get(_CONCURRENT_PROMPTS):
        most = min(most, -(-prompts * c.flow.samples_per_prompt // c.layout.dp))
    return max(most, 1)


def _has_section(section: str, c: PlannedCall) -> bool:
    return any(name.startswith(f"{section}.") for name in c.given)


def _stated_flow(c: PlannedCall) -> str:
    if c.given.get("train_dataset.type") == "sft":
        return "sft"
    flow = "ppo" if _has_section("critic", c) else "grpo"
    stale = c.setting("rollout.max_head_offpolicyness") and not backends.is_colocated(c.given)
    return f"async-{flow}" if stale else flow


def _lacks_reference(c: PlannedCall) -> str | None:
    if c.setting("actor.kl_ctl") == 0:
        return "reference"
    c.setting("ref")  # Only whole settings show that the section is missing.
    return None if _has_section("ref", c) else "reference"


def _stated_regime(c: PlannedCall) -> str:
    if backends.is_colocated(c.given):
        return "colocated"
    return "async" if c.setting("rollout.max_head_offpolicyness") else "split"


def _stated_staleness(c: PlannedCall) -> Any:
    return c.setting("rollout.max_head_offpolicyness") if _stated_regime(c) == "async" else None


def _stated_logprobs(c: PlannedCall) -> Any:
    if c.given.get("actor.use_decoupled_loss"):
        return c.given.get("actor.prox_logp_method") not in ("loglinear", "reuse_train_logp")
    return bool(c.setting("actor.recompute_logprob"))


def _micro_batches(c: PlannedCall, size: int) -> int:
    """Return how many micro-batches of `size` sequences one rank makes of a minibatch."""
    shares = c.layout.dp * (c.call.minibatches if c.trains else 1)
    return -(-c.flow.prompts * c.flow.samples_per_prompt // (shares * size))


def _counts_sequences(section: str, c: PlannedCall) -> bool:
    """Return whether `n_mbs` makes so many micro-batches that the limit on tokens never binds."""
    count, tokens = c.given.get(f"{section}.mb_spec.n_mbs"), c.given.get(f"{section}.{TOKENS}")
    if not (count and tokens):
        return False
    size, rest = divmod(tokens, c.call.seq_len)
    return bool(size and not rest and count == _micro_batches(c, size))


def _stated_budget(c: PlannedCall) -> Any:
    tokens, actor = c.setting(f"actor.{TOKENS}"), backends.stated_backend("actor", c.given)
    if not tokens or _counts_sequences("actor", c):
        return 0
    return tokens // (actor.degrees["c"] if actor else 1)


def _stated_micro_batch(section: str, c: PlannedCall) -> Any:
    if _counts_sequences(section, c):
        return c.setting(f"{section}.{TOKENS}") // c.call.seq_len
    if c.trains and not c.setting(f"{section}.{TOKENS}"):
        return _micro_batches(c, c.given.get(f"{section}.mb_spec.n_mbs") or 1)
    return None


def _stated_frozen_dtype(c: PlannedCall) -> str | None:
    if not (c.fsdp and (c.has(REFERENCE) or c.given.get("actor.use_lora"))):
        return None
    section = "ref" if c.has(REFERENCE) else "actor"
    return "bf16" if c.setting(f"{section}.optimizer_dtype") == "bfloat16" else "fp32"


def _trainer_reading(section: str) -> table.SettingsTable:
    return (
        *(reads(f"layout.{key}", partial(_stated_degree, section, key)) for key in DEGREE_KEYS),
        reads("layout.zero", partial(_stated_zero, section)),
        reads("layout.recompute", partial(_stated_recompute, section), when="trains"),
        reads("layout.micro_batch", partial(_stated_micro_batch, section)),
    )


_READING = (
    reads("job.flow", _stated_flow),
    reads("job.without", _lacks_reference),
    reads("call.token_budget", _stated_budget),
    reads(
        "call.lora_rank",
        lambda c: c.setting("actor.lora_rank") if c.setting("actor.use_lora") else 0,
    ),
    reads("call.frozen_dtype", _stated_frozen_dtype, when=generates),
    read_as("actor.megatron.virtual_pipeline_parallel_size", "layout.vpp"),
    *table.where(
        generates,
        reads("call.regime", _stated_regime),
        reads("call.staleness", _stated_staleness),
        reads("call.partial_rollout", lambda c: _stated_regime(c) == "async"),
        reads("call.recompute_logprobs", _stated_logprobs),
        reads(
            "call.offload_trainer",
            lambda c: backends.is_colocated(c.given) or bool(c.setting("actor.offload")),
        ),
    ),
    *_trainer_reading("actor"),
    *table.of_call(REFERENCE, *_trainer_reading("ref")),
    *table.of_call(CRITIC, *_trainer_reading("critic")),
    *table.of_call(
        GENERATOR,
        *(
            reads(f"layout.{key}", partial(_stated_server, key))
            for key in ("tp", "ep", "pp", "gpus")
        ),
        reads("layout.micro_batch", _stated_running),
        reads(
            "first_gpu", lambda c: 0 if backends.is_colocated(c.given) else rl_rows.after_trainer(c)
        ),
    ),
)


def _backend_row(name: str, text: table.Formula) -> table.SettingRow:
    return fixed(name, partial(backends.as_the_user_wrote, name, text))


def _stores_bf16(c: PlannedCall) -> bool:
    frozen = not c.trains or c.call.lora_rank > 0
    return c.fsdp and frozen and c.call.frozen_dtype != "fp32" and c.call.dtype == "bf16"


_MODEL = (
    maps("dtype", "call.dtype", rl.DTYPES),
    fixed(TOKENS, rl_rows.micro_batch_tokens, when="trains"),
    default(TOKENS, rl_rows.micro_batch_tokens, when="not trains"),
    fixed(
        "mb_spec.n_mbs",
        lambda c: _micro_batches(c, c.layout.micro_batch),
        when="not call.token_budget",
    ),
    # FSDP stores even a model without an optimizer in this type, which is fp32 by default.
    default("optimizer_dtype", "bfloat16", when=_stores_bf16),
    maps("path", "model.source", overridable=True, when="model.source"),
)
_TRAINING = (
    maps("ppo_n_minibatches", "call.minibatches", when=generates),
    fixed("gradient_checkpointing", table.recomputes),
    maps("fsdp.offload_params", "call.offload", when="fsdp"),
    default("offload", True, when="call.offload_trainer"),
    *table.where(
        "not fsdp",
        maps("megatron.ddp.use_distributed_optimizer", "layout.zero", DISTRIBUTED_OPTIMIZER),
        *table.under(
            "megatron",
            fixed(
                "recompute_granularity",
                lambda c: None if c.layout.recompute == "none" else c.layout.recompute,
            ),
            *rl_rows.without(megatron.RECOMPUTE, "recompute_granularity"),
        ),
    ),
)
_BESIDE_ACTOR = (
    fixed("scheduling_strategy.type", "colocation"),
    fixed("scheduling_strategy.target", "actor"),
    # The script's YAML may lack the section, which cannot do without these.
    default("experiment_name", "${actor.experiment_name}"),
    default("trial_name", "${actor.trial_name}"),
)


def _concurrent_prompts(c: PlannedCall) -> int:
    return -(-c.layout.micro_batch * c.layout.dp // c.flow.samples_per_prompt)


def _stated_prefill(c: PlannedCall) -> Any:
    chunk = c.setting("sglang.chunked_prefill_size") or -1
    return chunk if chunk > 0 else c.setting("sglang.max_prefill_tokens")


_SGLANG = (
    fixed("sglang.ep_size", lambda c: c.layout.ep),
    fixed("sglang.dp_size", lambda c: c.server_replicas),
    fixed("sglang.enable_dp_attention", lambda c: c.server_replicas > 1),
    default("sglang.max_running_requests", rl_rows.running_per_server),
    *rl_rows.share_rows("sglang.mem_fraction_static"),
    *rl_rows.cache_rows("sglang.kv_cache_dtype", "fp8_e4m3"),
    default("sglang.context_length", None),  # The model's own, in place of 32768.
    maps("sglang.disable_cuda_graph", "call.cuda_graphs", NEGATED, overridable=True),
    maps("sglang.disable_radix_cache", "call.prefix_caching", NEGATED, overridable=True),
    default("sglang.chunked_prefill_size", lambda c: c.call.max_num_batched_tokens),
    reads("call.max_num_batched_tokens", _stated_prefill),
    *table.where(
        "call.lora_rank",
        fixed("sglang.enable_lora", True),
        default("sglang.max_lora_rank", lambda c: c.call.lora_rank),
    ),
)
_VLLM = (
    default("vllm.max_num_seqs", rl_rows.running_per_server),
    *rl_rows.share_rows("vllm.gpu_memory_utilization"),
    maps("vllm.max_model_len", "call.seq_len", overridable=True),
    maps("vllm.enforce_eager", "call.cuda_graphs", NEGATED, overridable=True),
    maps("vllm.no_enable_prefix_caching", "call.prefix_caching", NEGATED, overridable=True),
    reads("call.kv_cache_dtype", lambda c: c.setting("rollout.backend") and "bf16"),
    *table.where(
        "call.lora_rank",
        fixed("vllm.enable_lora", True),
        default("vllm.max_lora_rank", lambda c: c.call.lora_rank),
    ),
)
_GENERATION = (
    _backend_row("allocation_mode", backends.allocation_mode),
    _backend_row("rollout.backend", backends.server_text),
    maps("train_dataset.max_length", "prompt_len"),
    maps("gconfig.n_samples", "flow.samples_per_prompt"),
    maps("gconfig.max_new_tokens", "call.response_len"),
    # By default a response stops where its sequence reaches 32768 tokens.
    maps("gconfig.max_tokens", "call.seq_len", overridable=True),
    fixed("rollout.max_head_offpolicyness", lambda c: int(rl_rows.staleness(c))),
    default(_CONCURRENT_PROMPTS, _concurrent_prompts),
    *table.where(lambda c: not uses_vllm(c.given), *_SGLANG),
    *table.where(lambda c: uses_vllm(c.given), *_VLLM),
    table.note(
        "Oversampling needs a filter in your script: trainer.train(dynamic_filter_fn=...).",
        when=lambda c: c.call.oversample > 1,
    ),
)
_LORA = table.where(
    "call.lora_rank",
    fixed("actor.use_lora", True),
    fixed("rollout.use_lora", True),
    fixed("actor.lora_rank", lambda c: c.call.lora_rank),
    default("actor.target_modules", ["all-linear"]),
    fixed("actor.weight_update_mode", "disk"),
)
TABLE = (
    *_READING,
    maps("cluster.n_nodes", "job_nodes"),
    maps("cluster.n_gpus_per_node", "job_gpus_per_node"),
    default("scheduler.type", lambda c: "local" if c.job_nodes == 1 else "ray"),
    required("config"),
    rl.NO_REWARD_MODEL,
    maps("train_dataset.batch_size", "flow.prompts"),
    *table.of_call(GENERATOR, *_GENERATION),
    _backend_row("actor.backend", backends.trainer_text),
    *table.under("actor", *_MODEL, *_TRAINING),
    *rl_rows.dispatcher_rows(
        "actor.megatron.moe_token_dispatcher_type", "actor.megatron.moe_enable_deepep"
    ),
    *_LORA,
    default("actor.recompute_logprob", rl_rows.recomputes_logprobs),
    # The decoupled loss takes the recomputed log-probabilities, and corrects for stale samples.
    default(
        "actor.use_decoupled_loss",
        True,
        lambda c: c.flow.asynchronous and rl_rows.recomputes_logprobs(c),
    ),
    default("actor.use_decoupled_loss", False, lambda c: not rl_rows.recomputes_logprobs(c)),
    fixed("enable_offload", True, when="call.offload_trainer"),
    *table.of_call(
        REFERENCE,
        _backend_row("ref.backend", backends.trainer_text),
        *table.under("ref", *_MODEL, maps("offload", "call.offload"), *_BESIDE_ACTOR),
        fixed("enable_offload", True, when="call.offload"),
        table.note(
            "AReaL loads the reference only if your actor.kl_ctl is above 0.",
            when=lambda c: "actor.kl_ctl" not in c.given,
        ),
    ),
    *table.where(lambda c: not c.has(REFERENCE), fixed("ref", None), fixed("actor.kl_ctl", 0.0)),
    *table.of_call(
        CRITIC,
        _backend_row("critic.backend", backends.trainer_text),
        *table.under("critic", *_MODEL, *_TRAINING, *_BESIDE_ACTOR),
    ),
    fixed("critic.is_critic", True, when=lambda c: c.has(CRITIC)),
    fixed("critic", None, when=lambda c: not c.has(CRITIC)),
)
