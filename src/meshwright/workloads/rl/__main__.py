"""The iterations of an RL flow, in the order and on the ranks that its plan gives.

Every rank walks through the plan's order and runs the calls whose span holds it. It waits only for
the data and the weights that those need, so calls on separate spans overlap.
"""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from meshwright.base.errors import MeshwrightError
from meshwright.engines.builtin.resuming import Traits
from meshwright.engines.builtin.rl import RLSettings, rl_traits
from meshwright.engines.builtin.rl_algorithm import read_algorithm
from meshwright.spec.flow import Call
from meshwright.workloads.checkpoints import Checkpoint, export_model
from meshwright.workloads.evaluation import Evaluator
from meshwright.workloads.loop import RankContext, Record, main, run_folder
from meshwright.workloads.rewards import Score
from meshwright.workloads.rl.calls import CallRunner, Inputs
from meshwright.workloads.rl.evaluation import PreferenceEvaluator, RewardEvaluator
from meshwright.workloads.rl.exchange import Exchange, Output
from meshwright.workloads.rl.placed_models import PlacedModels
from meshwright.workloads.rl.prompts import Prompts
from meshwright.workloads.rl.scoring import (
    MAX_FAILED_ITERATIONS,
    MeshScorer,
    keep_samples,
    part_means,
    warn_of_failures,
)
from meshwright.workloads.text import TextCodec
from meshwright.workloads.world import CallMesh


class RLLoop:
    saves_by_default = True

    def __init__(self, context: RankContext[RLSettings]) -> None:
        world, flow, settings = context.world, context.flow, context.settings
        self._context, self._world = context, world
        self._order = [flow.call(name) for name in context.plan.order]
        self._algorithm = a = read_algorithm(flow)
        self._text = TextCodec.of(a.actor.model, settings)
        self._prompts = Prompts(context, self._text)
        held_out = Prompts(context, self._text, settings.eval_data) if settings.eval_data else None
        # A faulty reward function should fail before the models, which are slow to load.
        self._scorers: dict[str, MeshScorer] = {}
        for call in a.generations if settings.reward else ():
            if (mesh := CallMesh(world, context.plan.calls[call.name])).member:
                self._scorers[call.name] = MeshScorer(mesh, settings, self._prompts)
        scorer = self._scorers.get(a.sampler.name) if a.sampler else None
        if scorer and held_out:
            scorer.check("eval_data", held_out.columns)
        self._models = PlacedModels(world, context.plan, flow, settings)
        self.evaluator: Evaluator | None = None
        if held_out and a.sampler:
            self.evaluator = RewardEvaluator(context, held_out, self._models, self._text, scorer)
        elif held_out:
            self.evaluator = PreferenceEvaluator(context, held_out, self._models)
        self._calls = CallRunner(a, settings, self._prompts, self._text)
        self._exchange = Exchange(world.rank, context.plan, a.inputs)
        self._steps_without_reward = 0

    def step(self, step: int) -> Record:
        report: Record = {"calls": {}, "moves": {}, "figures": {}}
        # In an asynchronous flow, the calls that read older samples skip the first iteration.
        ran = [call.name for call in self._order if self._algorithm.ages[call.name] < step]
        started = time.perf_counter()
        for call in self._order:
            report["moves"] |= self._models.move_before(call)
            if not self._models.meshes[call.name].member:
                continue
            if call.name in ran:
                self._run(call, step, started, report)
            self._models.leave(call)
            # The weights that it has just freed are no part of the next call's peak.
            self._context.memory.take_peak_bytes()
        self._exchange.finish(ran)
        self._prompts.used += self._prompts.count
        return report

    def _run(self, call: Call, step: int, started: float, report: Record) -> None:
        mesh, sources = self._models.meshes[call.name], self._algorithm.inputs[call.name]
        inputs = {name: self._exchange.get(name, late) for name, late in sources.items()}
        # A call starts when all its ranks are free, and they wait for that on the host.
        dist.barrier(mesh.host_group)
        start_s = time.perf_counter() - started
        self._models.enter(call)
        output, figures = self._work(call, step, inputs)
        self._world.synchronize()
        end_s = time.perf_counter() - started
        peak_bytes = self._context.memory.take_peak_bytes() + self._models.outside_bytes(call)
        report["calls"][call.name] = {"start_s": start_s, "end_s": end_s, "peak_bytes": peak_bytes}
        scores: list[Score] = []
        if scorer := self._scorers.get(call.name):
            scores = self._score(scorer, call, step, output)
            output["rewards"] = torch.tensor([each.reward for each in scores], dtype=torch.float64)
            figures["reward_s"] = time.perf_counter() - started - end_s
        self._exchange.put(call.name, output)
        if mesh.leads:
            report["figures"][call.name] = figures | self._describe(call, output)
            if call is self._algorithm.sampler:
                report["figures"][call.name] |= part_means(scores)
                samples = self._calls.fields(output, slice(self._context.settings.keep_samples))
                keep_samples(self._context.folder, "step", step, samples, scores)

    def _score(self, scorer: MeshScorer, call: Call, step: int, output: Output) -> list[Score]:
        group_size = call.global_batch // self._prompts.count
        fields = partial(self._calls.fields, output)
        scores = scorer.score(call.global_batch, group_size, fields, step - 1)
        if self._models.meshes[call.name].leads:
            warn_of_failures(scores)
        # A baseline's rewards may all fail without harm.
        if call is self._algorithm.sampler:
            scorer.require_rewards(scores)
        return scores

    def _work(self, call: Call, step: int, inputs: Inputs) -> tuple[Output, Record]:
        if call.kind == "generate":
            return self._calls.generate(call, self._models.rollouts[call.name], step), {}
        if call.kind == "inference":
            return self._calls.infer(call, self._models.nets[call.name], inputs), {}
        return {}, self._calls.train(call, self._models.learners[call.name], step, inputs)

    def _describe(self, call: Call, output: Output) -> Record:
        """Return the figures of the samples or the rewards that a call has just written."""
        a, figures = self._algorithm, {}
        if call is a.sampler:
            lengths = (output["ends"] - output["starts"]).double()
            figures = {
                "tokens": int(output["ends"].sum()),
                "prompt_len": float(output["starts"].double().mean()),
                "response_len": float(lengths.mean()),
                "max_response_len": int(lengths.max()),
                "clip_ratio": float((lengths >= call.response_len).double().mean()),
            }
        if (rewards := output.get("rewards")) is not None:
            greedy = a.greedy and a.greedy.name in (call.name, *a.inputs[call.name])
            figures["failed_rewards"] = int(rewards.isnan().sum())
            if not rewards.isnan().all():
                figures["greedy_reward" if greedy else "reward"] = float(rewards.nanmean())
        return figures

    def summarize(self, reports: list[Record]) -> Record:
        line: Record = {"global_batch": self._algorithm.actor.global_batch}
        calls = {}
        for name in (call.name for call in self._order):
            if times := [report["calls"][name] for report in reports if name in report["calls"]]:
                calls[name] = {key: max(each[key] for each in times) for key in times[0]}
                calls[name]["move_s"] = max(report["moves"].get(name, 0.0) for report in reports)
            for report in reports:
                # ReMax scores twice, and its counts and times add up.
                for key, value in report["figures"].get(name, {}).items():
                    line[key] = line.get(key, 0) + value
        self._check_rewards(line)
        peak_bytes = max(call["peak_bytes"] for call in calls.values())
        self._add_phases(line, calls)
        return line | {"peak_bytes": peak_bytes, "calls": calls}

    def _add_phases(self, line: Record, calls: dict[str, Record]) -> None:
        """Add up the calls' times under the names that reports use for every RL engine."""
        a = self._algorithm
        phases: dict[str, Sequence[Call | None]] = {
            "generate_s": a.generations,
            "reward_s": list(a.rewarders.values()),
            "reference_s": [a.reference],
            "critic_score_s": [a.values],
            "critic_train_s": [a.critic],
            "train_s": [a.actor],
        }
        for phase, members in phases.items():
            for times in (calls[call.name] for call in members if call and call.name in calls):
                line[phase] = line.get(phase, 0) + times["end_s"] - times["start_s"]
        line["sync_s"] = sum(times["move_s"] for times in calls.values())

    def _check_rewards(self, line: Record) -> None:
        """Fail a run whose reward model gives no finite reward, since it would learn nothing."""
        failed = "failed_rewards" in line and "reward" not in line and self._algorithm.rewarders
        self._steps_without_reward = self._steps_without_reward + 1 if failed else 0
        if self._steps_without_reward == min(MAX_FAILED_ITERATIONS, self._context.settings.steps):
            raise MeshwrightError(
                f"non-finite loss: the reward model gave no finite reward in "
                f"{self._steps_without_reward} iterations",
                remedy="Check the weights of models.reward.",
            )

    def _carried(self) -> list[str]:
        """Return the calls whose output the next iteration reads."""
        late = (name for each in self._algorithm.inputs.values() for name in each if each[name])
        return list(dict.fromkeys(late))

    def traits(self) -> Traits:
        return rl_traits(self._context.flow, self._context.settings, Path())

    def save(self, checkpoint: Checkpoint) -> Record:
        entries: Record = {"flow": self._context.flow.name, "prompts": self._prompts.used}
        entries["data_version"] = self._prompts.data_version
        for name, learner in self._models.learners.items():
            entries[name] = checkpoint.save_learner(learner)
        for name in self._carried():
            if self._models.meshes[name].leads and name in self._exchange.previous:
                checkpoint.save_tensors(f"output.{name}", self._exchange.previous[name])
        return entries

    def load(self, checkpoint: Checkpoint, manifest: Record) -> None:
        if manifest.get("flow") != self._context.flow.name:
            raise checkpoint.mismatch(f"the flow {self._context.flow.name}")
        self._prompts.used = manifest["prompts"]
        self._exchange.previous.clear()
        for name, learner in self._models.learners.items():
            checkpoint.load_learner(learner, manifest.get(name))
        for name in self._carried():
            if self._algorithm.ages[name] < manifest["step"]:
                output = self._exchange.previous[name] = checkpoint.load_tensors(f"output.{name}")
                rows = len(next(iter(output.values())))
                if rows != self._context.flow.call(name).global_batch:
                    raise checkpoint.mismatch(
                        f"this batch: {name} left {rows} samples to learn from"
                    )

    def export(self, folder: Path) -> None:
        tokenizer = self._text.known_tokenizer
        for name, call in (("model", self._algorithm.actor), ("critic", self._algorithm.critic)):
            if call:
                place = self._context.plan.calls[call.name]
                learner = self._models.learners.get(call.name)
                export_model(self._world, place, learner, tokenizer, folder / name)

    def close(self) -> None:
        self._models.close()
        for scorer in self._scorers.values():
            scorer.close()


run = partial(run_folder, RLSettings, RLLoop)

if __name__ == "__main__":
    main(run)
