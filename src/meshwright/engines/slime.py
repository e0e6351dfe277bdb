"""slime: Megatron's flags for training, SGLang's for rollouts, and how the GPUs are split."""

import json
from dataclasses import replace
from pathlib import Path

from meshwright.engines import limits, megatron, rollout
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.interface import Settings
from meshwright.engines.planned import Planned
from meshwright.engines.rollout import Cast
from meshwright.engines.spelling import Values, flags
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.space import Space

CRITIC_FILE = "critic.yaml"
_CRITIC_FLAG = "megatron-config-path"


def _placement(planned: Planned, cast: Cast) -> Values:
    nodes, each = planned.nodes(planned.layout(cast.actor).gpus)
    server = planned.layout(cast.generate)
    replicas = max(server.ep // server.tp, 1)
    return {
        "actor-num-nodes": nodes,
        "actor-num-gpus-per-node": each,
        "num-gpus-per-node": planned.nodes(planned.gpus)[1],
        "colocate": planned.plan.calls[cast.generate.name].first_gpu == 0,
        "rollout-num-gpus": server.gpus,
        "rollout-num-gpus-per-engine": int(rollout.server_gpus(server)),
        "sglang-pp-size": server.pp if server.pp > 1 else None,
        "sglang-ep-size": server.ep if server.ep > 1 else None,
        "sglang-dp-size": replicas if replicas > 1 else None,
        "sglang-enable-dp-attention": replicas > 1,
        "sglang-max-running-requests": server.micro_batch * replicas,
    }


def _batch(cast: Cast) -> Values:
    return {
        "rollout-batch-size": cast.prompts,
        "n-samples-per-prompt": cast.flow.samples_per_prompt,
        "num-steps-per-rollout": cast.actor.minibatches,
        "rollout-max-prompt-len": cast.prompt_len,
        "rollout-max-response-len": cast.generate.response_len,
    }


def _algorithm(planned: Planned, cast: Cast, given: Values, draft: Draft) -> None:
    if cast.critic:
        draft.fixed["advantage-estimator"] = "ppo"
        recompute = megatron.recompute_flags(planned.layout(cast.critic))
        differs = recompute != megatron.recompute_flags(planned.layout(cast.actor))
        draft.fixed |= {_CRITIC_FLAG: recompute} if differs else {}
    elif given.get("advantage-estimator") == "ppo":
        draft.fixed["advantage-estimator"] = "grpo"
    else:
        draft.defaults["advantage-estimator"] = "grpo"
    # slime loads the reference only where some KL term asks for it.
    if not cast.reference:
        draft.fixed |= {"use-kl-loss": False, "kl-coef": 0}
    elif not given.get("kl-coef"):
        draft.fixed["use-kl-loss"] = True
        draft.defaults["kl-loss-coef"] = 0.001


class Slime(Exporter):
    name = "slime"
    version = "0.3.1"
    flows = ("grpo", "ppo", "async-grpo", "async-ppo")
    dtypes = ("bf16", "fp16")
    per = "job"

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        # The reference's weights always wait in host memory.
        return replace(rollout.without_reward_model(super().prepare(job)), offload=True)

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        cast = Cast(flow)
        cast.check_no_reward_model(self.name)
        megatron.check_model(self.name, cast.actor)
        cast.check_copy(self.name, cast.reference)
        cast.check_copy(self.name, cast.critic)
        # One cut of the batch serves every model, and a Space cannot tie their micro-batches.
        one_size = limits.only("slime with a critic", "micro_batch", 1)
        apart = (cast.trainers, cast.generators)
        together = (cast.trainers + cast.generators,)
        return Space(
            framework="megatron+sglang",
            rules=(
                limits.EQUAL_NODES,
                *rollout.server_rules(self.name),
                *rollout.trainer_rules(
                    self.name,
                    limits.only(self.name, "zero", 0, 1),
                    *megatron.RULES,
                    *limits.when(
                        lambda call, _: call.kind == "train",
                        limits.only(self.name, "zero", 1),
                        *[one_size] * bool(cast.critic),
                    ),
                ),
            ),
            arrangements=(apart,) if cast.asynchronous else (together, apart),
            same_degrees=(cast.trainers,),
            sequential=not cast.asynchronous,
        )

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "train_async.py" if Cast(flow).asynchronous else "train.py")

    def key(self, name: str) -> str:
        return megatron.flag_name(name)

    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        cast = Cast(planned.flow)
        draft = megatron.trainer_draft(cast.actor, planned.layout(cast.actor))
        draft.fixed = _placement(planned, cast) | _batch(cast) | draft.fixed
        _algorithm(planned, cast, given, draft)
        draft.defaults["sglang-mem-fraction-static"] = rollout.memory_share(planned, cast.generate)
        if source := cast.actor.model.source:
            draft.defaults["hf-checkpoint"] = source
        draft.needs += [
            ("hf-checkpoint",),
            ("ref-load",) if cast.reference else ("ref-load", "load"),
            ("prompt-data", "disable-rollout-global-dataset"),
            ("rm-type", "custom-rm-path", "rollout-function-path", "custom-generate-function-path"),
            ("num-rollout", "num-epoch"),
        ]
        draft.notes.append("Rewards come from a function, so the plan has no reward model.")
        draft.notes += megatron.switched_off(given, draft)
        return draft

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        values = {megatron.flag_name(name): value for name, value in values.items()}
        if not isinstance(critic := values.get(_CRITIC_FLAG), dict):
            return flags(values), {}
        overrides = {name.replace("-", "_"): value for name, value in critic.items()}
        roles = {"megatron": [{"name": "default", "role": "critic", "overrides": overrides}]}
        args = flags(values | {_CRITIC_FLAG: folder / CRITIC_FILE})
        return args, {CRITIC_FILE: json.dumps(roles, indent=2) + "\n"}


ENGINE = Slime()
