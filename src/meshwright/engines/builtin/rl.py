"""The built-in RL engine, which runs every call where and when the plan says."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, FiniteFloat

from meshwright.engines.builtin import common, resuming
from meshwright.engines.builtin.data_checks import check_data
from meshwright.engines.builtin.data_rows import Kind
from meshwright.engines.builtin.data_sources import Data
from meshwright.engines.builtin.evaluation import EvalSettings, check_eval_data
from meshwright.engines.builtin.resuming import Traits
from meshwright.engines.builtin.reward_checks import check_rewards, check_weights
from meshwright.engines.builtin.rl_algorithm import Algorithm, read_algorithm
from meshwright.engines.builtin.rollout import RolloutSettings, check_vllm, with_rollout
from meshwright.engines.builtin.settings import (
    NotNegative,
    Positive,
    Share,
    Steps,
    parse_settings,
    planned,
)
from meshwright.engines.interface import Command, Role, SettingError, Settings
from meshwright.recipe.fields import Count, Duration
from meshwright.spec.pkpo import Estimator, allowed_k, explain_k

if TYPE_CHECKING:
    from meshwright.base.rundir import RunDir
    from meshwright.spec.cluster import Cluster
    from meshwright.spec.flow import Flow
    from meshwright.spec.job import Job
    from meshwright.spec.space import Space


def _as_list(value: object) -> object:
    if value == "":
        return []
    return [value] if isinstance(value, str | int | float) else value


class RLSettings(RolloutSettings, EvalSettings):
    """The settings of the rl engine, which docs/rl.md explains."""

    prompts: Data = None
    reward: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    reward_weights: Annotated[tuple[FiniteFloat, ...] | None, BeforeValidator(_as_list)] = None
    reward_timeout: Duration = 30
    reward_workers: Annotated[int, Field(ge=1, le=256)] = 1
    reward_pool: str = ""

    temperature: Positive = 1.0
    top_k: Steps = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    ignore_eos: bool = False
    keep_samples: Steps = 8
    eval_samples: Annotated[Count, Field(le=4096)] = 1
    eval_temperature: NotNegative | None = None

    advantage: Literal["grpo", "dr_grpo", "pkpo", "mix"] = "grpo"
    k: int = 2
    estimator: Estimator = "sloo_minus_one"
    mix: Share = 0.8
    mix_steps: Count = 200

    clip_low: Share = 0.2
    clip_high: NotNegative = 0.28
    kl: NotNegative = 0.0
    importance_cap: NotNegative = 2.0
    average: Literal["token", "sequence", "fixed"] | None = None

    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    critic_lr: NotNegative | None = None

    beta: Positive = 0.1

    @property
    def held_out_temperature(self) -> float:
        """By default one response is the likeliest, and several are drawn as in training."""
        if self.eval_temperature is not None:
            return self.eval_temperature
        return self.temperature if self.eval_samples > 1 else 0.0


_FUNCTION = ("reward_weights", "reward_timeout", "reward_workers", "reward_pool")
_PKPO, _MIX = ("k", "estimator"), ("mix", "mix_steps")
_CRITIC = ("gamma", "gae_lambda", "critic_lr")
_SAMPLING = (
    *("reward", "temperature", "top_k", "top_p", "ignore_eos", "keep_samples"),
    *("clip_low", "clip_high", "kl", "importance_cap", "average"),
    *("eval_samples", "eval_temperature"),
    *RolloutSettings.model_fields,
)
_NAME_A_REWARD = "Name a function, as in `reward: task.py:score`, or a classifier in models.reward."


def rl_traits(flow: Flow, settings: RLSettings, workdir: Path) -> Traits:
    """Return the settings and inputs to compare on a resume. The reward function may change."""
    traits, algorithm = resuming.training_traits(flow, settings, workdir), read_algorithm(flow)
    traits |= resuming.data_traits("settings.prompts", settings.prompts, workdir)
    if any(algorithm.ages.values()):
        # The checkpoint holds samples that are still to be learned from.
        traits |= {
            "batch.global_batch": resuming.plain_trait(flow.prompts),
            "batch.samples_per_prompt": resuming.plain_trait(flow.samples_per_prompt),
            "batch.seq_len": resuming.plain_trait(algorithm.actor.seq_len),
        }
    return traits


class RLEngine(common.BuiltinEngine):
    name = "rl"
    flows = ("grpo", "ppo", "dpo", "remax", "async-grpo", "async-ppo", "async-remax")
    # FSDP's ZeRO 2 keeps no whole weights between steps, which the planner would count on.
    zero_stages: ClassVar = {"train": (0, 3), "inference": (0, 3), "generate": (0,)}

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        job = super().prepare(job, settings)
        if isinstance(job.flow, str) and job.flow.lower() == "dpo":
            return job
        chosen = parse_settings(RLSettings, settings or {})
        job = with_rollout(job, chosen)
        if not isinstance(job.flow, str):
            return job
        if chosen.reward and "reward" in job.models:
            raise _two_rewards()
        if not chosen.kl and "reference" in job.models:
            raise _unused_reference()
        unused = ["reward"] if chosen.reward else []
        if not chosen.kl:
            unused.append("reference")
        return replace(job, without=tuple(dict.fromkeys([*job.without, *unused])))

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        from meshwright.spec.rules import Rule

        algorithm, space = read_algorithm(flow), super().space(flow, cluster)
        if algorithm.reference and algorithm.reference.is_lora_base:
            space = replace(space, same_degrees=((algorithm.reference.name, algorithm.actor.name),))
        if algorithm.sampler:
            return space
        whole_pairs = Rule(
            lambda call, _, x: (x.micro_batch % 2 == 0) | (call.kind != "train"),
            lambda _, __, x: f"micro_batch {x.micro_batch} would part one of DPO's pairs",
        )
        return replace(space, rules=(*space.rules, whole_pairs))

    def command(self, role: Role) -> Command:
        settings = parse_settings(RLSettings, role.settings)
        _, flow = planned(role)
        algorithm = read_algorithm(flow)
        _refuse_ignored_settings(settings, algorithm)
        if algorithm.sampler:
            _check_learning_signal(settings, algorithm, flow.samples_per_prompt)
        _check_inputs(role, settings, algorithm)
        start = common.start(self.name, role, settings)
        return replace(start, notes=(*start.notes, *check_vllm(role, flow, settings)))

    def check_resume(self, role: Role, run: RunDir, *, recompiled: bool) -> list[str]:
        return resuming.check_training(role, run.checkpoints, RLSettings, rl_traits, recompiled)


def _two_rewards() -> SettingError:
    return SettingError(
        ("settings", "reward"), "both a function and a model give the reward", remedy="Keep one."
    )


def _unused_reference() -> SettingError:
    return SettingError(
        ("settings", "kl"),
        "there is a reference model, but no KL term that would use it",
        remedy="Set `kl`, such as 0.02, or leave the reference out.",
    )


def _refuse_ignored_settings(settings: RLSettings, a: Algorithm) -> None:
    grouped = bool(a.sampler and not a.critic and not a.greedy)
    for keys, used, need in (
        (_SAMPLING, a.sampler, "a flow that generates"),
        (("beta",), not a.sampler, "the dpo flow"),
        (_CRITIC, a.critic, "a flow with a critic, such as ppo"),
        (("advantage",), grouped, "a grpo flow"),
        (_PKPO, settings.advantage in ("pkpo", "mix"), "`advantage: pkpo` or `mix`"),
        (_MIX, settings.advantage == "mix", "`advantage: mix`"),
        (_FUNCTION, settings.reward, "a function in `reward`"),
    ):
        for key in keys:
            if key in settings.model_fields_set and not used:
                raise SettingError(("settings", key), f"{key} has no effect without {need}")


def _check_learning_signal(settings: RLSettings, a: Algorithm, samples: int) -> None:
    """Refuse rewards, KL terms and group sizes that are missing or contradict each other."""
    if settings.reward and a.rewarders:
        raise _two_rewards()
    if not settings.reward and len(a.rewarders) < len(a.generations):
        raise SettingError(("settings", "reward"), "nothing gives a reward", remedy=_NAME_A_REWARD)
    for call in a.rewarders.values():
        if call.model.source and call.model.source == a.actor.model.source:
            raise SettingError(
                ("settings", "reward"),
                f"the reward would come from {call.model.name}, which is the policy",
                remedy=_NAME_A_REWARD,
            )
    if a.reference and not settings.kl:
        raise _unused_reference()
    if settings.kl and not a.reference:
        raise SettingError(("settings", "kl"), "kl needs a reference model, and the flow has none")
    pkpo = settings.advantage in ("pkpo", "mix")
    if pkpo and settings.k not in allowed_k(samples, settings.estimator):
        raise SettingError(
            ("settings", "k"),
            explain_k(samples, settings.k, settings.estimator),
            remedy="Change k, or batch.samples_per_prompt.",
        )
    if samples < 2 and not (a.critic or a.greedy or settings.advantage == "pkpo"):
        raise SettingError(
            ("settings", "advantage"),
            f"{settings.advantage} compares the samples of a prompt, and there is only one",
            remedy="Set batch.samples_per_prompt to 2 or more.",
        )


def _check_inputs(role: Role, settings: RLSettings, algorithm: Algorithm) -> None:
    if not settings.prompts:
        raise SettingError(
            ("settings",),
            "the rl engine needs `prompts`",
            remedy="Name a data file, a Hub id, or a function as in `task.py:prompts`.",
        )
    kind: Kind = "prompts" if algorithm.sampler else "dpo"
    columns = {
        "prompts": check_data(role, "prompts", settings.prompts, kind),
        "eval_data": check_eval_data(role, settings, kind),
    }
    check_rewards(role, settings.reward, columns)
    check_weights(settings.reward, settings.reward_weights)


ENGINE = RLEngine()
