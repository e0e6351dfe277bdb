"""The rl engine's results on held-out data: the reward of fresh responses, or DPO's loss."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from meshwright.engines.builtin.digests import file_digest
from meshwright.engines.builtin.reward_checks import reward_file
from meshwright.engines.builtin.rl import RLSettings
from meshwright.engines.builtin.rl_algorithm import read_algorithm
from meshwright.readers.python_functions import PythonReference
from meshwright.spec.flow import Call
from meshwright.workloads.evaluation import HeldOutResult, evaluating
from meshwright.workloads.loop import RankContext
from meshwright.workloads.models import seed_of
from meshwright.workloads.rewards import Score
from meshwright.workloads.rl.calls import CallRunner, in_passes
from meshwright.workloads.rl.exchange import Output
from meshwright.workloads.rl.placed_models import PlacedModels
from meshwright.workloads.rl.prompts import Prompts
from meshwright.workloads.rl.scoring import MeshScorer, keep_samples, part_means, warn_of_failures
from meshwright.workloads.text import TextCodec
from meshwright.workloads.updates import preference_figures

_MOST_HASHED_BYTES = 1 << 24
_SAMPLING = {
    "eval_samples", "top_k", "top_p", "ignore_eos", "stop", "reward_weights", "chat_template",
    "chat_template_kwargs",
}  # fmt: skip


class _HeldOutRows:
    def __init__(
        self, context: RankContext[RLSettings], prompts: Prompts, models: PlacedModels
    ) -> None:
        self._context, self._world, self._settings = context, context.world, context.settings
        self._algorithm = read_algorithm(context.flow)
        self._prompts, self._models = prompts, models
        self._count = min(prompts.size, self._settings.eval_rows or prompts.size)

    def _batches(self, size: int) -> list[list[int]]:
        """Cut the rows into batches of a step's size, which the plan has found room for."""
        return [each.tolist() for each in torch.arange(self._count).split(size)]

    def _from_leader(self, call: Call, value: Any) -> Any:
        """Return on every rank what the call's first rank has."""
        mesh = self._models.meshes[call.name]
        return self._world.gather(value if mesh.leads else None)[mesh.placement.first_gpu]


class RewardEvaluator(_HeldOutRows):
    """Generates with the newest weights, on the sampling call's ranks, and scores as in a step."""

    def __init__(
        self,
        context: RankContext[RLSettings],
        prompts: Prompts,
        models: PlacedModels,
        text: TextCodec,
        scorer: MeshScorer | None,
    ) -> None:
        super().__init__(context, prompts, models)
        self._calls = CallRunner(self._algorithm, self._settings, prompts, text)
        self._sampler, self._scorer = self._algorithm.generations[0], scorer

    def basis(self) -> Any:
        settings, rewards = self._settings, []
        for reference in map(PythonReference.parse, settings.reward):
            path = reward_file(reference, Path())
            source = file_digest(path, _MOST_HASHED_BYTES) if path else reference.place
            rewards.append([source, reference.name, reference.call])
        rewarder = self._algorithm.rewarders.get(self._sampler.name)
        return [
            [self._prompts.data_name, self._count, self._sampler.response_len],
            [rewards, rewarder and rewarder.model.name, settings.held_out_temperature],
            settings.model_dump(include=_SAMPLING),
        ]

    def evaluate(self, step: int, check_stop: Callable[[], None]) -> HeldOutResult:
        repeats = self._settings.eval_samples
        scores: list[Score] = []
        lengths: list[int] = []
        for rows in self._batches(max(1, self._sampler.global_batch // repeats)):
            check_stop()
            output = self._generate(rows)
            new = self._score(output, step)
            if self._models.meshes[self._sampler.name].leads:
                if not scores:
                    samples = self._calls.fields(output, slice(self._settings.keep_samples))
                    keep_samples(self._context.folder, "eval", step, samples, new)
                scores += new
                lengths += (output["ends"] - output["starts"]).tolist()
        result: HeldOutResult = self._from_leader(
            self._sampler, self._summarize(scores, lengths) if scores else None
        )
        return result

    def _generate(self, rows: list[int]) -> Output:
        call, settings = self._sampler, self._settings
        self._models.refresh(call)
        if not self._models.meshes[call.name].member:
            return {}
        # Every evaluation draws with the same seeds, so that only the weights differ.
        draws = [(row, number) for row in rows for number in range(settings.eval_samples)]
        count = len(draws)
        draws += draws[-1:] * (self._models.meshes[call.name].layout.dp - count)
        self._models.enter(call)
        output = self._calls.respond(
            call,
            self._models.rollouts[call.name],
            [row for row, _ in draws],
            [seed_of(settings.seed, "evaluation", *draw) for draw in draws],
            settings.held_out_temperature,
        )
        self._models.leave(call)
        return {name: values[:count] for name, values in output.items()}

    def _score(self, output: Output, step: int) -> list[Score]:
        """Return the scores, at least on the sampling call's first rank."""
        if rewarder := self._algorithm.rewarders.get(self._sampler.name):
            inputs, rewards = {self._sampler.name: self._from_leader(self._sampler, output)}, None
            if self._models.meshes[rewarder.name].member:
                self._models.enter(rewarder)
                rewards = self._calls.infer(rewarder, self._models.nets[rewarder.name], inputs)
                self._models.leave(rewarder)
            return list(map(Score, self._from_leader(rewarder, rewards)["rewards"].tolist()))
        if self._scorer is None:
            return []
        fields = partial(self._calls.fields, output)
        return self._scorer.score(len(output["rows"]), self._settings.eval_samples, fields, step)

    def _summarize(self, scores: list[Score], lengths: list[int]) -> HeldOutResult:
        rewards = torch.tensor([score.reward for score in scores], dtype=torch.float64)
        by_row = rewards.view(self._count, -1).nanmean(1)
        warn_of_failures(scores, "held-out rewards")
        if by_row.isnan().all() and self._settings.eval_samples == 1 and self._scorer:
            print("A function that needs a whole group needs settings.eval_samples.", flush=True)
        others = {"failed_rewards": int(rewards.isnan().sum()), "response_len": fmean(lengths)}
        return HeldOutResult(
            "eval_reward",
            float(by_row.nanmean()),
            self._count,
            by_row.tolist(),
            others | part_means(scores),
        )


class PreferenceEvaluator(_HeldOutRows):
    """DPO's loss and accuracy. The reference never changes, so it scores each pair once."""

    def __init__(
        self, context: RankContext[RLSettings], prompts: Prompts, models: PlacedModels
    ) -> None:
        super().__init__(context, prompts, models)
        self._references: dict[int, Tensor] = {}

    def basis(self) -> Any:
        return [self._prompts.data_name, self._count, self._settings.beta]

    def evaluate(self, step: int, check_stop: Callable[[], None]) -> HeldOutResult:
        actor, reference = self._algorithm.actor, self._algorithm.reference
        gains = []
        for index, rows in enumerate(self._batches(self._prompts.count)):
            check_stop()
            if reference and index not in self._references:
                self._references[index] = self._log_probs(reference, rows)
            gains.append(self._log_probs(actor, rows) - self._references[index])
        figures = preference_figures(torch.cat(gains), self._settings.beta)
        losses = figures.pop("loss").tolist()
        others = {name: fmean(values.tolist()) for name, values in figures.items()}
        return HeldOutResult("eval_loss", fmean(losses), len(losses), losses, others)

    def _log_probs(self, call: Call, rows: list[int]) -> Tensor:
        """Return the log-probability of each response under a call's model, on every rank."""
        mesh, sums = self._models.meshes[call.name], None
        if mesh.member:
            net = self._models.nets[call.name]
            self._models.enter(call)
            with evaluating(net):
                sums = in_passes(mesh, self._prompts.pairs(rows), net.token_scores).double().sum(1)
            self._models.leave(call)
        found: Tensor = self._from_leader(call, sums)
        return found
