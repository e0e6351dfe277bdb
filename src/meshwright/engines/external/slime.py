"""slime: Megatron's flags for training, SGLang's for rollouts, and how the GPUs are split.

Its table also reads the flags of forks, such as Miles, for LoRA and for an FSDP trainer.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, ClassVar

from meshwright.engines import rl_exporter
from meshwright.engines.external import megatron
from meshwright.engines.interface import Settings
from meshwright.engines.rl_exporter import RLExporter
from meshwright.engines.shared import rl, rl_rows, rules, table
from meshwright.engines.shared.rl import CRITIC, GENERATOR, REFERENCE, RLCalls
from meshwright.engines.shared.rl_rows import read_as
from meshwright.engines.shared.rules import Conflict
from meshwright.engines.shared.syntax import PROGRAM, Values, flags
from meshwright.engines.shared.table import (
    NEGATED,
    PlannedCall,
    default,
    fixed,
    maps,
    reads,
    required,
)
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.space import Space

CRITIC_FILE = "critic.yaml"
CRITIC_FLAG = "megatron-config-path"
_FULLY_ASYNC = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
_FILTER = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
_MOST_GRAPHED = 512
_RENAMED = {
    "sglang-data-parallel-size": "sglang-dp-size",
    "sglang-expert-parallel-size": "sglang-ep-size",
    "sglang-pipeline-parallel-size": "sglang-pp-size",
}


def _reuses_logprobs(given: Values, minibatches: int, has_critic: bool) -> bool:
    """Return whether the training pass itself gives the old log-probabilities."""
    needing = ("kl-coef", "get-mismatch-metrics", "keep-old-actor", "use-opd", "use-routing-replay")
    needed = has_critic or given.get("advantage-estimator") == "gspo"
    return minibatches == 1 and not needed and not any(map(given.get, needing))


def _checkpoint_name(given: Values) -> str:
    """Return the name of the checkpoint that SGLang loads, which tells how it is quantised."""
    return Path(str(given.get("hf-checkpoint"))).name.lower()


def _critic_overrides(critic: PlannedCall) -> Values:
    """Return the critic's settings where they differ from the actor's."""
    overrides = {}
    if critic.layout.recompute != critic.planned.layout(critic.actor).recompute:
        overrides = table.translate(megatron.RECOMPUTE, critic).fixed
    if critic.given.get("save") and CRITIC_FLAG not in critic.given:
        # Otherwise the critic saves over the actor.
        overrides["save"] = f"{str(critic.given['save']).rstrip('/')}-critic"
    return overrides


def _on_megatron(c: PlannedCall) -> bool:
    return c.given.get("train-backend") != "fsdp"


def _stated_flow(c: PlannedCall) -> str:
    if c.given.get("loss-type") == "sft_loss":
        return "sft"
    flow = "ppo" if c.setting("advantage-estimator") == "ppo" else "grpo"
    return f"async-{flow}" if "train_async" in c.given.get(PROGRAM, "") else flow


def _stated_regime(c: PlannedCall) -> str:
    if "fully_async" in str(c.given.get("rollout-function-path")) and c.flow.asynchronous:
        return "async"
    if "train_async" in c.given.get(PROGRAM, ""):
        return "one-step-off"
    return "colocated" if c.setting("colocate") else "split"


def _stated_partial_rollout(c: PlannedCall) -> bool:
    return bool(c.setting("partial-rollout")) and _stated_regime(c) != "one-step-off"


def _lacks_reference(c: PlannedCall) -> str | None:
    return None if c.setting("use-kl-loss") or c.given.get("kl-coef") else "reference"


def _stated_offload(c: PlannedCall) -> bool:
    if c.given.get("offload-train") or c.given.get("offload"):
        return True
    return c.has(CRITIC) or not (c.setting("no-offload-train") or not c.given.get("colocate"))


def _stated_dtype(c: PlannedCall) -> str:
    return "fp8" if c.given.get("fp8-format") else "fp16" if c.setting("fp16") else "bf16"


def _stated_server(key: str, c: PlannedCall) -> int:
    pp, replicas, ep = (c.given.get(f"sglang-{name}-size") or 1 for name in ("pp", "dp", "ep"))
    gpus = max(c.setting("rollout-num-gpus-per-engine") // pp, 1)
    if key == "ep":
        c.setting("sglang-dp-size" if replicas > 1 else "sglang-ep-size")
    return rl_rows.server_degree(c, key, gpus, replicas, ep)


def _stated_running(c: PlannedCall) -> Any:
    limits = ("sglang-max-running-requests", "sglang-server-concurrency")
    most = min(c.setting(name) for name in [n for n in limits if c.given.get(n)] or limits[1:])
    return max(most // (c.given.get("sglang-dp-size") or 1), 1)


def _stated_critic_recompute(c: PlannedCall) -> str | None:
    roles = c.setting(f"{CRITIC_FLAG}-megatron") or ()
    for role in roles:
        overrides = role.get("overrides") or {}
        if role.get("role") == "critic" and "recompute_granularity" in overrides:
            return str(overrides["recompute_granularity"] or "none")
    return None


def _stated_vpp(c: PlannedCall) -> Any:
    if layers := c.given.get("num-layers-per-virtual-pipeline-stage"):
        return max(c.model.layers // (c.layout.pp * layers), 1)
    return c.setting("num-virtual-stages-per-pipeline-rank")


_READING = (
    reads("job.flow", _stated_flow),
    reads("job.without", _lacks_reference),
    reads("call.dtype", _stated_dtype),
    reads(
        "call.token_budget",
        lambda c: c.setting("max-tokens-per-gpu") if c.setting("use-dynamic-batch-size") else 0,
    ),
    reads(
        "layout.micro_batch",
        lambda c: None if c.given.get("use-dynamic-batch-size") else c.setting("micro-batch-size"),
    ),
    reads("layout.vpp", _stated_vpp),
    reads("layout.zero", lambda c: 3 if c.setting("train-backend") == "fsdp" else 1),
    read_as("lora-rank", "call.lora_rank"),
    *table.where(
        lambda c: not _on_megatron(c),
        reads(
            "layout.recompute", lambda c: "full" if c.setting("gradient-checkpointing") else "none"
        ),
        read_as("context-parallel-size", "layout.cp"),
        read_as("global-batch-size", "step_batch"),
    ),
    *table.where(
        rl_rows.generates,
        reads("call.regime", _stated_regime),
        reads("call.partial_rollout", _stated_partial_rollout),
        reads("call.offload_trainer", _stated_offload),
        reads("call.recompute_logprobs", lambda c: not c.setting("use-rollout-logprobs")),
    ),
    *table.of_call(
        GENERATOR,
        reads("first_gpu", lambda c: 0 if c.setting("colocate") else rl_rows.after_trainer(c)),
        *(reads(f"layout.{key}", partial(_stated_server, key)) for key in ("tp", "ep")),
        reads("layout.micro_batch", _stated_running),
        reads(
            "call.oversample",
            lambda c: c.setting("over-sampling-batch-size") / c.flow.prompts,
            when=lambda c: c.given.get("over-sampling-batch-size"),
        ),
        read_as(
            "sglang-chunked-prefill-size",
            "call.max_num_batched_tokens",
            lambda tokens: tokens if tokens > 0 else None,
        ),
    ),
    *table.of_call(CRITIC, reads("layout.recompute", _stated_critic_recompute)),
)
_GENERATION = (
    fixed("colocate", lambda c: c.first_gpu == 0),
    maps("rollout-num-gpus", "layout.gpus"),
    maps("rollout-batch-size", "flow.prompts"),
    maps("n-samples-per-prompt", "flow.samples_per_prompt"),
    maps("rollout-max-prompt-len", "prompt_len"),
    maps("rollout-max-response-len", "call.response_len"),
    *table.where(
        lambda c: c.call.oversample > 1,
        default("over-sampling-batch-size", lambda c: ceil(c.call.oversample * c.flow.prompts)),
        default("dynamic-sampling-filter-path", _FILTER),
    ),
    default("partial-rollout", rl_rows.interrupts),
    *table.where(
        rl_rows.fully_async,
        default("rollout-function-path", _FULLY_ASYNC),
        table.note("slime puts no bound on staleness; --sglang-server-concurrency limits it."),
    ),
    fixed("rollout-num-gpus-per-engine", lambda c: int(rl.server_gpus(c.layout))),
    maps("sglang-pp-size", "layout.pp", unset_at=1),
    fixed("sglang-ep-size", lambda c: c.layout.ep if c.layout.ep > 1 else None),
    fixed("sglang-dp-size", lambda c: c.server_replicas if c.server_replicas > 1 else None),
    fixed("sglang-enable-dp-attention", lambda c: c.server_replicas > 1),
    default("sglang-max-running-requests", rl_rows.running_per_server),
    # By default slime sends a server no more than 512 requests at once.
    default("sglang-server-concurrency", rl_rows.running_per_server),
    *rl_rows.share_rows("sglang-mem-fraction-static"),
    *rl_rows.cache_rows("sglang-kv-cache-dtype", "fp8_e4m3"),
    maps("sglang-disable-cuda-graph", "call.cuda_graphs", NEGATED, overridable=True),
    default(
        "sglang-cuda-graph-max-bs",
        lambda c: min(c.layout.micro_batch, _MOST_GRAPHED),
        when=lambda c: c.call.cuda_graphs and "sglang-cuda-graph-bs" not in c.given,
    ),
    maps("sglang-disable-radix-cache", "call.prefix_caching", NEGATED, overridable=True),
    default("sglang-chunked-prefill-size", lambda c: c.call.max_num_batched_tokens),
    *table.where(
        lambda c: c.call.rollout_dtype == "fp8",
        table.note("For an fp8 rollout, --hf-checkpoint must be the model's FP8 checkpoint."),
    ),
    maps(
        "hf-checkpoint",
        "model.source",
        overridable=True,
        when=lambda c: c.model.source and c.call.rollout_dtype != "fp8",
    ),
)
# slime sets the precision and the optimizer's sharding itself, and ignores the sequence length.
_OWN = ("bf16", "fp16", "fp8-format", "use-distributed-optimizer", "seq-length", "micro-batch-size")
_TRAINING = (
    *table.where(_on_megatron, *rl_rows.without(megatron.TRAINER, *_OWN)),
    fixed("fp16", lambda c: c.call.dtype == "fp16"),
    fixed("fp8-format", None),
    default("seq-length", lambda c: c.call.seq_len),
    fixed("use-dynamic-batch-size", True, when="call.token_budget"),
    required("max-tokens-per-gpu", when=lambda c: c.given.get("use-dynamic-batch-size")),
    fixed("max-tokens-per-gpu", lambda c: c.call.token_budget, when="call.token_budget"),
    fixed("micro-batch-size", lambda c: c.layout.micro_batch, when="not call.token_budget"),
    default("balance-data", True),
    default("accumulate-allreduce-grads-in-fp32", True),
    default("overlap-cpu-optimizer-d2h-h2d", lambda c: c.call.offload),
    rl_rows.steady_routing("moe-router-bias-update-rate"),
    *rl_rows.dispatcher_rows("moe-token-dispatcher-type", "moe-enable-deepep"),
    maps("num-steps-per-rollout", "call.minibatches", when=rl_rows.generates),
    default("offload-train", lambda c: bool(c.call.offload_trainer)),
    default("no-offload-train", lambda c: c.call.offload_trainer is False),
    default(
        "use-rollout-logprobs",
        lambda c: not _reuses_logprobs(c.given, c.call.minibatches, c.has(CRITIC)),
        when=lambda c: not rl_rows.recomputes_logprobs(c),
    ),
)
_TABLE = (
    *_READING,
    maps("actor-num-nodes", "nodes"),
    maps("actor-num-gpus-per-node", "gpus_per_node"),
    maps("num-gpus-per-node", "job_gpus_per_node"),
    *table.of_call(GENERATOR, *_GENERATION),
    *_TRAINING,
    *table.where(
        lambda c: not c.has(CRITIC),
        default("advantage-estimator", "grpo"),
        # Any other estimator is the user's choice, but ppo would need a critic.
        fixed("advantage-estimator", "grpo", lambda c: c.given.get("advantage-estimator") == "ppo"),
    ),
    fixed("advantage-estimator", "ppo", when=lambda c: c.has(CRITIC)),
    *table.of_call(CRITIC, fixed(CRITIC_FLAG, _critic_overrides, when=_critic_overrides)),
    # slime loads the reference only where some KL term asks for it.
    *table.where(lambda c: not c.has(REFERENCE), fixed("use-kl-loss", False), fixed("kl-coef", 0)),
    *table.where(
        lambda c: c.has(REFERENCE) and not c.given.get("kl-coef"),
        fixed("use-kl-loss", True),
        default("kl-loss-coef", 0.001),
    ),
    *table.where(
        lambda c: not c.has(CRITIC),
        # By default it saves nothing. While `load` holds no checkpoint, it starts from `ref-load`.
        default("save", table.checkpoint_folder),
        default("save-interval", rl_rows.SAVE_EVERY),
        default(
            "load",
            lambda c: c.given.get("save") or table.checkpoint_folder(c),
            when=lambda c: c.has(REFERENCE) or "ref-load" in c.given,
        ),
    ),
    table.note(
        "To save, set --save and --save-interval. To resume, the critic needs its own `load` in "
        f"--{CRITIC_FLAG}.",
        when=lambda c: c.has(CRITIC) and CRITIC_FLAG not in c.given,
    ),
    required("hf-checkpoint"),
    required("ref-load", when=lambda c: c.has(REFERENCE)),
    required("ref-load", "load", when=lambda c: not c.has(REFERENCE)),
    required("prompt-data", "disable-rollout-global-dataset"),
    required(
        *("rm-type", "custom-rm-path", "rollout-function-path", "custom-generate-function-path"),
        when=lambda c: not rl_rows.fully_async(c) or "rollout-function-path" in c.given,
    ),
    required(
        *("rm-type", "custom-rm-path", "custom-generate-function-path"),
        when=lambda c: rl_rows.fully_async(c) and "rollout-function-path" not in c.given,
    ),
    required("num-rollout", "num-epoch"),
    rl.NO_REWARD_MODEL,
)


class Slime(megatron.MegatronFlags, RLExporter):
    name = dialect = framework = "slime"
    version = "0.3.1"
    generation_framework = "sglang"
    flows = ("grpo", "ppo", "async-grpo", "async-ppo")
    regimes = ("colocated", "split", "one-step-off", "async")
    table = _TABLE
    dtypes = ("bf16", "fp16")
    lora = False
    script_options = ("packing", "staleness")
    budget_switch = "use-dynamic-batch-size"
    budget_settings = ("max-tokens-per-gpu", "log-probs-max-tokens-per-gpu")
    model_settings: ClassVar = {"actor": ("hf-checkpoint", "ref-load", "load")}
    engine_defaults: ClassVar = {
        "actor-num-nodes": 1,
        "actor-num-gpus-per-node": 8,
        "num-gpus-per-node": 8,
        "rollout-num-gpus-per-engine": 1,
        "n-samples-per-prompt": 1,
        "micro-batch-size": 1,
        "sglang-server-concurrency": 512,
    }
    unpriced_switches: ClassVar = {
        r"^sglang-speculative-algorithm$": rl_exporter.SPECULATION,
        r"^custom-generate-function-path$": rl_exporter.TURNS,
        r"^prefill-num-servers$|^sglang-config$": rl_exporter.DISAGGREGATION,
        r"^use-opd$": rl_exporter.TEACHER,
        r"^prm-enable$|^rm-url$": "The reward model's server is left out.",
        r"^rollout-external": "Servers outside the job are priced as the job's own.",
        r"^enable-mtp-training$": "Training the multi-token prediction layers is left out.",
        r"^(freeze|only-train)-params-name-list$": "All weights are priced as trained.",
        r"^custom-config-path$": "This file can replace any flag, and is not read.",
        r"^keep-old-actor$": "The host memory of the actor's older copies is left out.",
    }
    unpriced_counts: ClassVar = {
        r"^update-weights-interval$": "Weights are priced as sent after every step."
    }

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        # The reference's weights always wait in host memory.
        job, given = replace(super().prepare(job), offload=True), self.by_name(settings)
        if job.flow != "sft" and "fp8" in _checkpoint_name(given):
            job = replace(job, rollout_dtype=job.rollout_dtype or "fp8")
        has_critic = str(job.flow).lower().endswith("ppo")
        if _reuses_logprobs(given, job.batch.minibatches, has_critic):
            job = replace(job, recompute_logprobs=False)
        if has_critic and job.offload_trainer is None:
            job = replace(job, offload_trainer=True)
        return job

    def conflicts(self, calls: RLCalls, cluster: Cluster) -> Iterator[Conflict]:
        yield from super().conflicts(calls, cluster)
        yield from calls.other_shapes(calls.reference, calls.critic)
        actor, oversamples = calls.actor, calls.generator.oversample > 1
        megatron.check_attention(self.name, actor)
        if actor.packing is False:
            yield rl_exporter.ALWAYS_PACKS
        if calls.critic and actor.offload_trainer is False:
            yield "keep actor and critic on the GPUs at once", "Leave out offload_trainer."
        if calls.flow.regime != "async":
            if actor.partial_rollout and not oversamples:
                remedy = "It stops once enough prompts are done, so set oversample above 1."
                yield "interrupt responses without oversampling", remedy
        elif actor.staleness not in (None, 1):
            yield "bound the staleness of its fully asynchronous rollout", "Leave out staleness."
        elif oversamples:
            yield "oversample in its fully asynchronous rollout", "Use the regime one-step-off."

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        calls = RLCalls(self.name, flow)
        training = [rules.only(self.name, "zero", 1)]
        if calls.critic:
            # Actor and critic share one micro-batch size, which a Space can ensure only at 1.
            training.append(rules.only("slime with a critic", "micro_batch", 1))
        trainer_rules = [rules.only(self.name, "zero", 0, 1), *megatron.RULES]
        trainer_rules += rules.for_kind("train", *training)
        apart, colocated = (calls.trainers, calls.generators), (calls.trainers + calls.generators,)
        return calls.space([apart] if flow.asynchronous else [colocated, apart], trainer_rules)

    def unpriced(self, values: Values) -> dict[str, str]:
        found = super().unpriced(values)
        if "int4" in _checkpoint_name(values):
            found["hf-checkpoint"] = "Its 4-bit weights count only if its config.json is read."
        return found

    def total_gpus(self, values: Values) -> tuple[int, int]:
        nodes = self.count(values, "actor-num-nodes")
        trainer = nodes * self.count(values, "actor-num-gpus-per-node")
        rollout = 0 if values.get("debug-train-only") else self.count(values, "rollout-num-gpus")
        gpus = max(trainer, rollout) if values.get("colocate") else trainer + rollout
        return gpus, min(gpus, self.count(values, "num-gpus-per-node"))

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "train_async.py" if flow.asynchronous else "train.py")

    def key(self, name: str) -> str:
        name = super().key(name)
        return _RENAMED.get(name, name)

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        values = {self.key(name): value for name, value in values.items()}
        if not isinstance(overrides := values.get(CRITIC_FLAG), dict):
            return flags(values), {}
        roles = {"megatron": [{"name": "default", "role": "critic", "overrides": overrides}]}
        args = flags(values | {CRITIC_FLAG: folder / CRITIC_FILE})
        return args, {CRITIC_FILE: json.dumps(roles, indent=2) + "\n"}


ENGINE = Slime()
