"""The base class of the external RL engines."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from meshwright.engines.exporter import Exporter
from meshwright.engines.interface import Places, Role, Settings
from meshwright.engines.shared import megatron_options, rules
from meshwright.engines.shared.rl import RLCalls, without_reward_model
from meshwright.engines.shared.rules import Conflict
from meshwright.engines.shared.syntax import Values, hydra_overrides
from meshwright.engines.shared.user_settings import UserSettings
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.options import Regime
from meshwright.spec.regimes import stated_regime
from meshwright.spec.space import Space

ALWAYS_PACKS: Conflict = ("pad its micro-batches", "It always packs them, so leave out packing.")
NO_CRITIC_ADAPTERS: Conflict = ("give a critic adapters", "Use GRPO, or leave out lora_rank.")
SPECULATION = "Speculative decoding is not priced, so generation may be faster."
TURNS = "Time in tools counts only if you give turns and tool_s."
DISAGGREGATION = "Separate prefill and decoding servers are priced as ordinary ones."
TEACHER = "A teacher model's time and memory are left out."
EPOCHS = "Each further epoch repeats the training, and the estimate counts one."
_OFF = (None, False, "", "none", "disabled", "auto")


class RLExporter(Exporter):
    """An engine with one group of training processes, and inference servers that generate."""

    per = "job"
    # A table may only read it from users' jobs, so an engine that exports it says so.
    hybrid_sharding = False
    budget_switch: str = ""
    """The setting that fills micro-batches by their tokens, if the engine can do otherwise."""
    budget_settings: tuple[str, ...] = ()
    """The setting for the token budget of training, then those for the scoring passes."""
    model_settings: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The settings that can name each model, such as `actor`, the most telling first."""
    unpriced_switches: ClassVar[Mapping[str, str]] = {}
    """For a pattern of settings' names, what an estimate leaves out when one of them is on."""
    unpriced_counts: ClassVar[Mapping[str, str]] = {}
    """The same for settings that matter when they are above 1."""

    def total_gpus(self, values: Values) -> tuple[int, int]:
        """Return the GPUs of a job that has these settings, and how many of them a node has."""
        raise NotImplementedError

    def conflicts(self, calls: RLCalls, cluster: Cluster) -> Iterator[Conflict]:
        """Yield what the job asks for that this engine's export cannot do under any layout."""
        actor, generator = calls.actor, calls.generator
        if actor.dispatcher == "hybridep":
            yield "be set up for hybridep", "Set dispatcher to deepep or alltoall."
        if actor.logprob_micro_batch and actor.token_budget:
            yield "combine logprob_micro_batch with a token budget", "The budget holds for both."
        if generator.rollout_dtype == "bf16" and actor.dtype == "fp16":
            yield "generate in bf16 for a model that trains in fp16", "Leave out rollout_dtype."
        if generator.rollout_dtype == "fp8" and not cluster.device.fp8_tflops:
            yield f"generate in fp8 on {cluster.device.name}", "Leave out rollout_dtype."
        if calls.reward and "reward" not in self.model_settings:
            yield (
                f"run a reward model ({calls.reward.model.name}): its rewards come from a function",
                "Plan without `reward`, and serve the model from a role of its own.",
            )

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        space = super().space(flow, cluster)
        calls = RLCalls(self.name, flow)
        rules.refuse_conflicts(self.name, self.conflicts(calls, cluster))
        if calls.actor.dispatcher:
            megatron_options.check_options(calls.actor, cluster, self.name)
        return space

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        job = without_reward_model(super().prepare(job))
        is_implied = job.regime is None and job_regime(job) == "one-step-off"
        if is_implied and "one-step-off" not in self.regimes:
            job = replace(job, regime="async")
        if job.lora_rank and job.frozen_dtype is None and job.flow != "sft":
            # Under FSDP the adapters get the frozen weights' type, and bf16 loses small updates.
            job = replace(job, frozen_dtype="fp32")
        return job

    def apply_settings(self, job: Job, role: Role, places: Places) -> tuple[Job, Space]:
        job, space = super().apply_settings(job, role, places)
        if self._user_settings(role).given.get(self.budget_switch) is False:
            return job, replace(space, plans_token_budget=False)
        return job, space

    def implied(self, given: Values) -> Values:
        """Return the settings without which those of a recipe would have no effect."""
        sized = self.budget_switch and self.budget_settings[0] in given
        return {self.budget_switch: True} if sized else {}

    def _user_settings(self, role: Role) -> UserSettings:
        user = super()._user_settings(role)
        implied = {k: v for k, v in self.implied(user.given).items() if k not in user.given}
        return replace(user, in_file=implied | user.in_file)

    def key(self, name: str) -> str:
        return name.lstrip("+")

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        """Write the settings as Hydra's overrides of a config, with each section's together."""
        config = values.pop("config", None)
        names = sorted(values, key=lambda name: self.key(name).split(".")[:-1])
        overrides = hydra_overrides({name: values[name] for name in names})
        return [*(["--config", str(config)] if config else []), *overrides], {}

    def unpriced(self, values: Values) -> dict[str, str]:
        """Return a sentence for each setting that affects time or memory and is not estimated."""
        on = [name for name, value in values.items() if value not in _OFF]
        several = [name for name in on if isinstance(values[name], int) and values[name] > 1]
        training, *scoring = (self.count(values, name) for name in self.budget_settings)
        found = {
            name: "Scoring is priced with the budget of training, so it may need more memory."
            for name, tokens in zip(self.budget_settings[1:], scoring, strict=True)
            if tokens > training > 0 and values.get(self.budget_switch, not self.budget_switch)
        }
        for patterns, names in ((self.unpriced_switches, on), (self.unpriced_counts, several)):
            for pattern, sentence in patterns.items():
                if name := next((name for name in names if re.search(pattern, name)), None):
                    found[name] = sentence
        return found

    def count(self, values: Values, name: str, usual: int = 0) -> int:
        """Return a setting that is a whole number, or its default where it has no such value."""
        value = values.get(name)
        return value if isinstance(value, int) else int(self.engine_defaults.get(name, usual))


def staleness_conflicts(calls: RLCalls) -> Iterator[Conflict]:
    """Yield the conflicts of an engine whose rollout is either in step or whole steps ahead."""
    actor = calls.actor
    if not calls.flow.asynchronous:
        if actor.partial_rollout:
            yield "interrupt responses in a synchronous step", "Use the regime async."
    elif actor.staleness is not None and (actor.staleness % 1 or actor.staleness < 1):
        yield f"run {actor.staleness:g} steps ahead", "Give a whole staleness of 1 or more."


def job_regime(job: Job) -> Regime | None:
    """Return the regime that a job names or implies, before its flow is built."""
    return stated_regime(job, str(job.flow).lower().startswith("async-"))
