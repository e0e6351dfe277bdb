"""NeMo RL: overrides for one of its YAML configs, over DTensor (zero 3) or Megatron."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from meshwright.engines import rl_exporter
from meshwright.engines.external import megatron
from meshwright.engines.external.nemo_rl import rows
from meshwright.engines.interface import Settings
from meshwright.engines.rl_exporter import RLExporter
from meshwright.engines.shared import rules
from meshwright.engines.shared.rl import VLLM_PASS_HOLDS_SEQUENCES, RLCalls
from meshwright.engines.shared.rules import Conflict
from meshwright.engines.shared.syntax import Values
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

_DTENSOR = "nemo-rl with zero 3"
_TRAINER_RULES = (
    rules.only("nemo-rl", "zero", 0, 1, 3),
    *rules.when(
        lambda _, x: x.zero == 3,
        *(rules.only(_DTENSOR, key, 1) for key in ("pp", "ep")),
        rules.recomputes(_DTENSOR, "none", "full"),
        rules.TP_DIVIDES_KV_HEADS,
        rules.TP_DIVIDES_MLP,
        *rules.when(lambda call, _: call.model.experts > 0, rules.only(_DTENSOR, "tp", 1)),
        Rule(
            lambda call, _, x: (x.cp == 1) | ((x.tp == 1) & (call.packing is False)),
            lambda *_: f"{_DTENSOR} combines cp with neither packing nor tp",
        ),
        Rule(
            lambda call, _, x: not (call.offload and call.kind == "train") or x.gpus > 1,
            lambda *_: f"{_DTENSOR} cannot offload the optimizer of a single GPU",
        ),
        Rule(
            lambda call, *_: call.weights != "critic" or call.packing is False,
            lambda *_: f"{_DTENSOR} cannot pack a critic's micro-batches",
        ),
        *rules.when(lambda call, _: call.weights == "critic", rules.only(_DTENSOR, "cp", 1)),
    ),
    *rules.when(
        lambda _, x: x.zero < 3,
        *megatron.RULES,
        *rules.when(lambda call, _: call.packing is False, rules.only("padded Megatron", "cp", 1)),
    ),
    *rules.offload_needs_zero("nemo-rl", 1, 3),
    Rule(
        lambda call, _, x: (
            (x.tp < 4) | (not call.logprob_micro_batch or x.micro_batch == call.logprob_micro_batch)
        ),
        lambda *_: "from tp 4, nemo-rl scores and trains in micro-batches of one size",
    ),
)
_FP8_CACHE_RULES = (
    rules.only("nemo-rl with an fp8 cache", "zero", 0, 1),
    rules.only("nemo-rl with an fp8 cache", "pp", 1),
)
_WHOLE_NODES = Rule(
    lambda _, cluster, x: cluster.nodes == 1 or x.gpus % cluster.gpus_per_node == 0,
    lambda _, cluster, x: f"{x.gpus} GPUs are not whole nodes of {cluster.gpus_per_node}",
)
_NO_SERVER_REPLICAS = Rule(
    lambda _, __, x: x.ep <= x.tp,
    lambda _, __, x: f"nemo-rl's asynchronous server needs ep {x.ep} to be at most tp {x.tp}",
)


class NemoRL(RLExporter):
    name = dialect = framework = "nemo-rl"
    version = "0.7"
    flows = ("grpo", "ppo", "async-grpo")
    regimes = ("colocated", "split", "async")
    table = rows.TABLE
    engine_defaults: ClassVar = rows.DEFAULTS
    script_options = ("offload_trainer", "frozen_dtype")
    budget_switch = "policy.sequence_packing.enabled"
    budget_settings = tuple(f"policy.sequence_packing.{x}_mb_tokens" for x in ("train", "logprob"))
    model_settings: ClassVar = {"actor": ("policy.model_name",), "critic": ("value.model_name",)}
    unpriced_switches: ClassVar = {
        r"draft\.enabled$|speculative_config": rl_exporter.SPECULATION,
        r"^on_policy_distillation\.|^teacher\.": rl_exporter.TEACHER,
        r"^env\.reward_model\.": "The reward model is left out.",
        r"fp8_cfg\.enabled$": "Training is priced in bf16.",
        r"^policy\.dynamic_batching\.enabled$": "Its padding is not counted.",
        r"logprob_chunk_size$|defer_fp32_logits$": "The memory that this saves is not counted.",
    }
    unpriced_counts: ClassVar = {
        r"\.ppo_epochs$": rl_exporter.EPOCHS,
        r"\.max_rollout_turns$": rl_exporter.TURNS,
    }

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        # The reference's weights always wait in host memory.
        job = replace(super().prepare(job), offload=True)
        trainers = ("*", "actor_train", "critic_train")
        counted = any(pin.micro_batch for name, pin in job.pins.items() if name in trainers)
        if counted and not job.token_budget and job.packing is None:
            job = replace(job, packing=False)  # It packs only by a budget of tokens.
        return job

    def conflicts(self, calls: RLCalls, cluster: Cluster) -> Iterator[Conflict]:
        yield from super().conflicts(calls, cluster)
        yield from calls.other_shapes(calls.reference)
        actor, generator, regime = calls.actor, calls.generator, calls.flow.regime
        if regime and actor.offload_trainer not in (None, regime == "colocated"):
            remedy = "It offloads the trainer exactly when colocated, so leave the option out."
            yield f"apply offload_trainer {str(actor.offload_trainer).lower()}", remedy
        if actor.recompute_logprobs is False and actor.minibatches > 1:
            yield "skip the actor's scoring pass with several minibatches", "Use one minibatch."
        if calls.critic and regime == "split":
            yield "run PPO's rollout on GPUs of its own", "Use the regime colocated."
        if actor.lora_rank and actor.frozen_dtype == "bf16":
            yield "store frozen weights in bf16 under DTensor", "Leave out frozen_dtype."
        if calls.critic and actor.lora_rank:
            yield rl_exporter.NO_CRITIC_ADAPTERS
        if generator.kv_cache_dtype == "fp8" and generator.rollout_dtype != "fp8":
            yield "keep an fp8 cache beside wider weights", "Set rollout_dtype to fp8 too."
        yield from rl_exporter.staleness_conflicts(calls)
        if not calls.flow.asynchronous:
            return
        if generator.oversample > 1:
            yield "oversample in asynchronous GRPO", "Leave out oversample."
        if generator.kv_cache_dtype == "fp8":
            yield "keep an fp8 cache in asynchronous GRPO", "Leave out kv_cache_dtype."

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        calls = RLCalls(self.name, flow)
        trainer_rules, server_rules = [*_TRAINER_RULES], [VLLM_PASS_HOLDS_SEQUENCES]
        if any(call.kv_cache_dtype == "fp8" for call in flow.calls):
            trainer_rules += _FP8_CACHE_RULES
            server_rules.append(_FP8_CACHE_RULES[1])
        apart, colocated = (calls.trainers, calls.generators), (calls.trainers + calls.generators,)
        arrangements = [colocated, apart]
        if flow.asynchronous:
            arrangements = [apart]
            server_rules.append(_NO_SERVER_REPLICAS)
        elif calls.critic or calls.actor.offload_trainer:
            arrangements = [colocated]
        elif calls.actor.offload_trainer is False:
            arrangements = [apart]
        return calls.space(arrangements, trainer_rules, server_rules, _WHOLE_NODES)

    def total_gpus(self, values: Values) -> tuple[int, int]:
        each = self.count(values, "cluster.gpus_per_node")
        return self.count(values, "cluster.num_nodes") * each, each

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", f"examples/run_{flow.name.removeprefix('async-')}.py")


ENGINE = NemoRL()
