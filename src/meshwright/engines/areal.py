"""AReaL: Hydra overrides for a script's own YAML, over FSDP2 (zero 3) or Megatron."""

from dataclasses import replace
from pathlib import Path

from meshwright.engines import limits, megatron, rollout
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.interface import Command, Role, Settings
from meshwright.engines.planned import Planned
from meshwright.engines.rollout import Cast
from meshwright.engines.spelling import Values, hydra_overrides, under
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.job import Job
from meshwright.spec.layout import Layout
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_FSDP = "areal with zero 3"
_TRAINER_RULES = (
    limits.only("areal", "zero", 0, 1, 3),
    *limits.when(
        lambda _, x: x.zero == 3,
        limits.only(_FSDP, "pp", 1),
        limits.only(_FSDP, "ep", 1),
        limits.recomputes(_FSDP, "none", "full"),
        limits.TP_DIVIDES_KV_HEADS,
        limits.ULYSSES,
        *limits.when(lambda call, _: call.model.experts > 0, limits.only(_FSDP, "tp", 1)),
    ),
    *megatron.RULES,
    *limits.when(
        lambda call, _: call.kind == "train" and call.offload,
        limits.only("areal with an offloaded optimizer", "zero", 3),
    ),
)


def _trainer_backend(call: Call, x: Layout) -> str:
    degrees = f"d{x.dp}p{x.pp}t{x.tp}" + (f"c{x.cp}" if x.cp > 1 else "")
    if x.zero == 3:
        return f"fsdp:{degrees}"
    if not call.model.experts:
        return f"megatron:{degrees}"
    tp = megatron.expert_tp(x)
    return f"megatron:(attn:{degrees}|ffn:d{x.gpus // (x.pp * tp * x.ep)}p{x.pp}t{tp}e{x.ep})"


def _server_backend(x: Layout) -> str:
    gpus = int(rollout.server_gpus(x))
    return f"sglang:d{x.gpus // gpus}p{x.pp}t{gpus // x.pp}"


def _model(planned: Planned, call: Call, section: str, draft: Draft) -> None:
    layout = planned.layout(call)
    values: Values = {
        "backend": _trainer_backend(call, layout),
        "dtype": _DTYPES[call.dtype],
        "mb_spec.max_tokens_per_mb": layout.micro_batch * call.seq_len,
    }
    if call.kind != "train":
        values["offload"] = call.offload
    else:
        values["ppo_n_minibatches"] = call.minibatches
        values["gradient_checkpointing"] = layout.recompute != "none"
        if layout.zero == 3:
            values["fsdp.offload_params"] = call.offload
        else:
            values["megatron.ddp.use_distributed_optimizer"] = layout.zero == 1
            recompute = megatron.recompute_flags(layout)
            values |= under("megatron", {k.replace("-", "_"): v for k, v in recompute.items()})
    if section != "actor":
        values |= {"scheduling_strategy.type": "colocation", "scheduling_strategy.target": "actor"}
        # The script's YAML may lack the section, which cannot do without these.
        inherited = ("experiment_name", "trial_name")
        draft.defaults |= under(section, {key: f"${{actor.{key}}}" for key in inherited})
    draft.fixed |= under(section, values)
    if call.model.source:
        draft.defaults[f"{section}.path"] = call.model.source


def _server(planned: Planned, cast: Cast, draft: Draft) -> None:
    layout = planned.layout(cast.generate)
    replicas = max(layout.ep // layout.tp, 1)
    draft.fixed |= {
        "rollout.backend": _server_backend(layout),
        "rollout.max_head_offpolicyness": int(cast.asynchronous),
        "sglang.ep_size": layout.ep,
        "sglang.dp_size": replicas,
        "sglang.enable_dp_attention": replicas > 1,
        "sglang.max_running_requests": layout.micro_batch * replicas,
    }
    draft.defaults["sglang.mem_fraction_static"] = rollout.memory_share(planned, cast.generate)


class AReaL(Exporter):
    name = "areal"
    version = "1.0"
    flows = ("async-grpo", "async-ppo", "grpo", "ppo")
    dtypes = ("bf16", "fp16")
    per = "job"

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        return rollout.without_reward_model(super().prepare(job))

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        cast = Cast(flow)
        cast.check_no_reward_model(self.name)
        if cluster.gpus < 2:
            raise limits.cannot(
                self.name, "run on one GPU: it generates and trains on separate ones"
            )
        whole_groups = Rule(
            lambda _, __, x: cast.prompts % x.dp == 0,
            lambda _, __, x: f"dp {x.dp} does not divide the {cast.prompts} prompts",
        )
        return Space(
            framework="sglang",
            rules=(
                limits.EQUAL_NODES,
                *rollout.server_rules(self.name),
                *rollout.trainer_rules(self.name, *_TRAINER_RULES, whole_groups),
            ),
            arrangements=((cast.trainers, cast.generators),),
            same_degrees=(cast.trainers,),
            sequential=not cast.asynchronous,
        )

    def key(self, name: str) -> str:
        return name.lstrip("+")

    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        cast = Cast(planned.flow)
        nodes, each = planned.nodes(planned.gpus)
        server = _server_backend(planned.layout(cast.generate))
        trainer = _trainer_backend(cast.actor, planned.layout(cast.actor))
        draft = Draft(
            {
                "cluster.n_nodes": nodes,
                "cluster.n_gpus_per_node": each,
                # The older form of `rollout.backend` and `actor.backend`, which its launchers read.
                "allocation_mode": f"{server}+{trainer}",
                "train_dataset.batch_size": cast.prompts,
                "train_dataset.max_length": cast.prompt_len,
                "gconfig.n_samples": cast.flow.samples_per_prompt,
                "gconfig.max_new_tokens": cast.generate.response_len,
            },
            {"scheduler.type": "local" if nodes == 1 else "ray"},
            needs=[("config",)],
            notes=["Rewards come from a function, so the plan has no reward model."],
        )
        _server(planned, cast, draft)
        _model(planned, cast.actor, "actor", draft)
        if cast.reference:
            _model(planned, cast.reference, "ref", draft)
            draft.fixed |= {"enable_offload": True} if cast.reference.offload else {}
            draft.notes.append("AReaL loads the reference only if your actor.kl_ctl is above 0.")
        else:
            draft.fixed |= {"ref": None, "actor.kl_ctl": 0.0}
        if cast.critic:
            _model(planned, cast.critic, "critic", draft)
            draft.fixed["critic.is_critic"] = True
        else:
            draft.fixed["critic"] = None
        return draft

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        config = values.pop("config", None)
        # `++` sets a key whether or not the YAML has it; AReaL's dataclasses refuse a wrong one.
        overrides = hydra_overrides({f"++{self.key(k)}": v for k, v in values.items()})
        return [*(["--config", str(config)] if config else []), *overrides], {}

    def command(self, role: Role) -> Command:
        command = super().command(role)
        on_ray = any(word.lstrip("+") == "scheduler.type=ray" for word in command.argv)
        return replace(command, ray=on_ray)


ENGINE = AReaL()
