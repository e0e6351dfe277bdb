"""verl: Hydra overrides for its PPO trainer, over FSDP2 (zero 3) or Megatron (zero 0 and 1)."""

from pathlib import Path

from meshwright.engines import limits, megatron, rollout
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.interface import Settings
from meshwright.engines.planned import Planned
from meshwright.engines.rollout import Cast
from meshwright.engines.spelling import Values, dotted, hydra_overrides, leaves, under
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.job import Job
from meshwright.spec.layout import Layout
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

_ESTIMATORS = {"grpo": "grpo", "ppo": "gae", "remax": "remax"}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_FSDP = "verl with zero 3"
_RULES = (
    limits.EQUAL_NODES,
    *rollout.server_rules("verl"),
    *limits.when(
        lambda call, _: rollout.is_served(call), limits.only("verl's inference server", "pp", 1)
    ),
    *rollout.trainer_rules(
        "verl",
        limits.only("verl", "zero", 0, 1, 3),
        *limits.when(
            lambda _, x: x.zero == 3,
            *(limits.only(_FSDP, key, 1) for key in ("tp", "pp", "ep")),
            limits.recomputes(_FSDP, "none", "full"),
            limits.ULYSSES,
            Rule(
                lambda call, _, x: call.global_batch % x.gpus == 0,
                lambda call, _, x: (
                    f"the batch of {call.global_batch} is no multiple of {x.gpus} GPUs"
                ),
            ),
        ),
        *limits.when(lambda _, x: x.zero < 3, *megatron.RULES),
        *limits.when(
            lambda call, _: call.kind == "train" and call.offload,
            limits.only("verl with an offloaded optimizer", "zero", 1, 3),
        ),
        Rule(
            lambda call, _, x: call.global_batch % (x.dp * x.micro_batch) == 0,
            lambda call, _, x: (
                f"the batch of {call.global_batch} is no multiple of dp {x.dp} x "
                f"micro_batch {x.micro_batch}"
            ),
        ),
    ),
)


def _fsdp(call: Call, layout: Layout) -> Values:
    """Return the engine's section for one model."""
    values = {
        "strategy": "fsdp2",
        "fsdp_size": -1,
        "ulysses_sequence_parallel_size": layout.cp,
        "dtype": _DTYPES[call.dtype],
    }
    return values | ({"offload_policy": call.offload} if call.kind == "train" else {})


def _megatron(call: Call, layout: Layout) -> Values:
    values: Values = {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        **(
            {"expert_tensor_parallel_size": megatron.expert_tp(layout)}
            if call.model.experts
            else {}
        ),
        "dtype": _DTYPES[call.dtype],
    }
    if call.kind != "train":
        # The reference inherits the actor's transformer config, and with it the stages.
        return values | {"param_offload": call.offload}
    config = {k.replace("-", "_"): v for k, v in megatron.recompute_flags(layout).items()}
    first, last = megatron.end_stages(call.model.layers, layout.pp)
    if first:
        config["+num_layers_in_first_pipeline_stage"] = first
        config["+num_layers_in_last_pipeline_stage"] = last
    values["use_distributed_optimizer"] = layout.zero == 1
    return values | under("override_transformer_config", config)


def _model(call: Call, layout: Layout, section: str, fsdp_key: str) -> Values:
    """Return the degrees of a model in the training processes, under its section."""
    if layout.zero == 3:
        values = {"strategy": "fsdp2", "ulysses_sequence_parallel_size": layout.cp}
        return under(section, values | under(fsdp_key, _fsdp(call, layout)))
    values = under("megatron", _megatron(call, layout))
    if call.kind == "train" and call.offload:
        offload = {"+optimizer_cpu_offload": True, "+optimizer_offload_fraction": 1.0}
        values |= under("optim.override_optimizer_config", offload)
        values["optim.use_precision_aware_optimizer"] = True
    return under(section, values)


def _trained(cast: Cast, call: Call, layout: Layout, section: str, model: str) -> Values:
    """Return the batch, recompute and adapters of the actor or the critic."""
    values = {
        f"{section}.ppo_mini_batch_size": cast.prompts // call.minibatches,
        f"{section}.ppo_micro_batch_size_per_gpu": layout.micro_batch,
        f"{section}.use_dynamic_bsz": False,
        f"{model}.enable_gradient_checkpointing": layout.recompute != "none",
    }
    if call.lora_rank:
        values[f"{model}.lora_rank" if layout.zero == 3 else f"{model}.lora.rank"] = call.lora_rank
    return values


def _server(planned: Planned, call: Call, section: str, draft: Draft) -> None:
    layout = planned.layout(call)
    draft.fixed |= under(
        section,
        {
            "tensor_model_parallel_size": layout.tp,
            "data_parallel_size": max(layout.ep // layout.tp, 1),
            "expert_parallel_size": layout.ep,
            "max_num_seqs": layout.micro_batch,
            "dtype": _DTYPES[call.dtype],
        },
    )
    draft.defaults |= under(
        section,
        {
            "name": "vllm",
            "gpu_memory_utilization": rollout.memory_share(planned, call),
            "max_model_len": call.seq_len,
        },
    )


def _pool(planned: Planned, call: Call, section: str) -> Values:
    nodes, each = planned.nodes(planned.layout(call).gpus)
    return under(section, {"nnodes": nodes, "n_gpus_per_node": each})


def _weights(call: Call, key: str, draft: Draft) -> None:
    draft.needs.append((key,))
    if call.model.source:
        draft.defaults[key] = call.model.source


def _actor(planned: Planned, cast: Cast, draft: Draft) -> None:
    call, layout = cast.actor, planned.layout(cast.actor)
    section, model = "actor_rollout_ref.actor", "actor_rollout_ref.model"
    draft.fixed |= _model(call, layout, section, "fsdp_config")
    draft.fixed |= _trained(cast, call, layout, section, model)
    draft.defaults["actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu"] = (
        layout.micro_batch
    )
    _weights(call, f"{model}.path", draft)


def _reference(planned: Planned, cast: Cast, given: Values, draft: Draft) -> None:
    """verl loads the reference only where some KL term asks for it."""
    in_loss, in_reward = "actor_rollout_ref.actor.use_kl_loss", "algorithm.use_kl_in_reward"
    if not cast.reference:
        draft.fixed |= {in_loss: False, in_reward: False}
        return
    usual, other = (in_reward, in_loss) if cast.critic else (in_loss, in_reward)
    if not given.get(other):
        draft.fixed[usual] = True
    layout = planned.layout(cast.reference)
    draft.fixed |= _model(cast.reference, layout, "actor_rollout_ref.ref", "fsdp_config")
    draft.fixed["actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu"] = layout.micro_batch


def _critic(planned: Planned, cast: Cast, draft: Draft) -> None:
    draft.fixed["critic.enable"] = cast.critic is not None
    if cast.critic:
        layout = planned.layout(cast.critic)
        draft.fixed |= _model(cast.critic, layout, "critic", "fsdp")
        draft.fixed |= _trained(cast, cast.critic, layout, "critic", "critic.model")
        # The critic always packs by tokens, and this one limit holds for both of its passes.
        tokens = layout.micro_batch * cast.critic.seq_len // layout.cp
        draft.fixed["+critic.ppo_infer_max_token_len_per_gpu"] = tokens
        _weights(cast.critic, "critic.model.path", draft)


def _reward(planned: Planned, cast: Cast, draft: Draft) -> None:
    section = "reward.reward_model"
    draft.fixed[f"{section}.enable"] = cast.reward is not None
    if cast.reward:
        apart = planned.plan.calls[cast.reward.name].first_gpu > 0
        draft.fixed[f"{section}.enable_resource_pool"] = apart
        draft.fixed |= _pool(planned, cast.reward, section) if apart else {}
        _server(planned, cast.reward, f"{section}.rollout", draft)
        draft.needs.append((f"{section}.model_path",))
        # The actor's own checkpoint, which stands in for a model left unnamed, gives no rewards.
        if cast.reward.model.source not in ("", cast.actor.model.source):
            draft.defaults[f"{section}.model_path"] = cast.reward.model.source
        draft.notes.append("The plan has a reward model; for rule-based rewards, plan without it.")


def _schedule(planned: Planned, cast: Cast, draft: Draft) -> None:
    if not cast.asynchronous:
        # Only the older trainer takes ReMax's greedy samples.
        remax = cast.flow.name == "remax"
        draft.fixed |= {"trainer.use_v1": not remax, "trainer.v1.trainer_mode": "sync"}
        return
    draft.fixed |= _pool(planned, cast.generate, "actor_rollout_ref.rollout")
    draft.fixed |= {
        "trainer.use_v1": True,
        "trainer.v1.trainer_mode": "separate_async",
        "trainer.v1.separate_async.parameter_sync_step": cast.actor.minibatches,
        "trainer.v1.separate_async.num_warmup_batches": 1,
        "actor_rollout_ref.hybrid_engine": False,
    }
    draft.defaults["actor_rollout_ref.rollout.checkpoint_engine.backend"] = "nccl"


class Verl(Exporter):
    name = "verl"
    version = "0.9"
    flows = ("grpo", "ppo", "remax", "async-grpo", "async-ppo")
    dtypes = ("bf16", "fp16")
    lora = True
    per = "job"

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        names = [dotted(path) for path, value in leaves(settings or {}) if value]
        function = any("custom_reward_function" in name for name in names)
        model = any("reward_model" in name for name in names)
        job = super().prepare(job)
        return rollout.without_reward_model(job) if function and not model else job

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        cast = Cast(flow)
        cast.check_copy(self.name, cast.reference)
        if cast.prompts % cast.actor.minibatches:
            raise limits.cannot(
                self.name,
                f"cut {cast.prompts} prompts into {cast.actor.minibatches} minibatches",
                "It keeps a prompt's samples together, so the minibatches must divide the prompts.",
            )
        trainers, generators, scorers = cast.trainers, cast.generators, cast.scorers
        if cast.asynchronous:
            ways = [(trainers, generators, scorers)]
        else:
            ways = [(trainers + generators + scorers, (), ()), (trainers + generators, scorers, ())]
        return Space(
            framework="vllm",
            rules=_RULES,
            arrangements=tuple(dict.fromkeys(tuple(filter(None, groups)) for groups in ways)),
            same_degrees=tuple(
                group for group in (trainers, generators, scorers) if len(group) > 1
            ),
            sequential=not cast.asynchronous,
        )

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "-m", "verl.trainer.main_ppo")

    def key(self, name: str) -> str:
        return name.lstrip("+")

    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        cast = Cast(planned.flow)
        draft = Draft(
            {
                "model_engine": "dp" if planned.layout(cast.actor).zero == 3 else "megatron",
                **_pool(planned, cast.actor, "trainer"),
                "data.train_batch_size": cast.prompts,
                "data.max_prompt_length": cast.prompt_len,
                "data.max_response_length": cast.generate.response_len,
                "actor_rollout_ref.rollout.n": cast.flow.samples_per_prompt,
            },
            {
                "algorithm.adv_estimator": _ESTIMATORS[cast.flow.name.removeprefix("async-")],
                # Its own default also reports to Weights & Biases.
                "trainer.logger": ["console"],
                "trainer.default_local_dir": str(folder / "checkpoints"),
            },
            needs=[("data.train_files",), ("data.val_files",)],
            notes=[
                "verl also recomputes the actor's log-probabilities, a pass that no call counts."
            ],
        )
        if draft.fixed["model_engine"] == "megatron":
            draft.env["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        _schedule(planned, cast, draft)
        _actor(planned, cast, draft)
        _server(planned, cast.generate, "actor_rollout_ref.rollout", draft)
        _reference(planned, cast, given, draft)
        _critic(planned, cast, draft)
        _reward(planned, cast, draft)
        return draft

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        return hydra_overrides(values), {}


ENGINE = Verl()
