"""The generation, inference and training calls of an RL iteration."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.engines.builtin.reward_arguments import FOR_TRL, GENERATED
from meshwright.engines.builtin.rl import RLSettings
from meshwright.engines.builtin.rl_algorithm import Algorithm
from meshwright.spec.flow import Call
from meshwright.spec.pkpo import allowed_k
from meshwright.workloads import advantages, updates
from meshwright.workloads.advantages import Floats
from meshwright.workloads.generation import Sampling
from meshwright.workloads.learner import Learner
from meshwright.workloads.models import seed_of
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.rewards import MAX_REWARD
from meshwright.workloads.rl.exchange import Output, join_rows
from meshwright.workloads.rl.prompts import Prompts
from meshwright.workloads.rollout.interface import Rollout, check_agreement
from meshwright.workloads.sequences import Ids, Sequences
from meshwright.workloads.text import TextCodec
from meshwright.workloads.updates import Experience, Figures
from meshwright.workloads.world import CallMesh

Inputs = dict[str, Output]
"""By the name of the call that wrote each."""

PRETRAINED_LR = 1e-6
_PRETRAINED_CRITIC_LR = 1e-5


def sequences_in(output: Output) -> Sequences:
    return Sequences(output["tokens"], output["starts"], output["ends"])


def group_advantages(rewards: Floats, settings: RLSettings, updates: int) -> Floats:
    """Return the advantages of one group's scored samples, as the settings ask."""
    if settings.advantage in ("grpo", "dr_grpo"):
        return (advantages.grpo if settings.advantage == "grpo" else advantages.dr_grpo)(rewards)
    # Failed samples may leave a group too small for k.
    if not (ks := allowed_k(len(rewards), settings.estimator)):
        return np.zeros_like(rewards)
    k = min(settings.k, ks[-1])
    if settings.advantage == "pkpo":
        return advantages.pkpo(rewards, k, settings.estimator)
    share = advantages.annealed_share(updates, settings.mix, settings.mix_steps)
    return advantages.annealed_mix(rewards, k, share, settings.estimator)


class CallRunner:
    def __init__(
        self, algorithm: Algorithm, settings: RLSettings, prompts: Prompts, text: TextCodec
    ) -> None:
        self._algorithm, self._settings = algorithm, settings
        self._prompts, self._text = prompts, text
        self._reward_texts = {
            call.name: TextCodec(call.model) for call in algorithm.rewarders.values()
        }

    def generate(self, call: Call, rollout: Rollout, step: int) -> Output:
        """Return the responses to this iteration's prompts."""
        rows = self._prompts.current(call.global_batch // self._prompts.count)
        seeds = [seed_of(self._settings.seed, "sample", step, index) for index in range(len(rows))]
        temperature = 0.0 if call is self._algorithm.greedy else self._settings.temperature
        return self.respond(call, rollout, rows, seeds, temperature)

    def respond(
        self, call: Call, rollout: Rollout, rows: list[int], seeds: list[int], temperature: float
    ) -> Output:
        """Return a response to the prompt of each of these rows, on every rank of the call."""
        settings = self._settings
        stop_tokens = (*rollout.end_tokens, *(self._text.end if self._text.known_tokenizer else ()))
        sampling = Sampling(
            call.response_len,
            temperature,
            settings.top_k,
            settings.top_p,
            () if settings.ignore_eos else stop_tokens,
            settings.stop,
            self._text.known_tokenizer,
        )
        mine = rollout.mesh.rows(len(rows)).tolist()
        rows, seeds = [rows[index] for index in mine], [seeds[index] for index in mine]
        prompts = [self._prompts.tokens[row] for row in rows]
        batch, log_probs = rollout.generate(prompts, seeds, sampling, call.seq_len)
        output = {"log_probs": log_probs, "rows": torch.tensor(rows, dtype=torch.long)}
        return join_rows(rollout.mesh, vars(batch) | output)

    def fields(self, output: Output, rows: slice) -> list[dict[str, Any]]:
        """Return what a reward function may ask for, for some rows of a generation."""
        pairs = sequences_in(output)[rows].pairs()
        readable = self._text.known_tokenizer
        samples = []
        for index, (prompt, response) in zip(output["rows"][rows].tolist(), pairs, strict=True):
            row = self._prompts.rows[index]
            hidden = {name: row[name] for name in GENERATED if name in row}
            text = self._text.decode(response) if readable else ""
            generated = {"response": text, "prompt_ids": prompt, "response_ids": response}
            absent = {name: None for name in self._prompts.columns if name not in row}
            samples.append(row | generated | {FOR_TRL: absent | hidden})
        return samples

    def infer(self, call: Call, net: ParallelModel, inputs: Inputs) -> Output:
        algorithm, mesh = self._algorithm, net.mesh
        rewarded = [name for name, rewarder in algorithm.rewarders.items() if rewarder is call]
        if not rewarded:
            score = partial(net.token_scores, temperature=self._settings.temperature)
            return {"scores": in_passes(mesh, self._batch(inputs), score)}
        rewards = in_passes(mesh, self._for_reward(call, inputs[rewarded[0]]), net.rewards)
        return {"rewards": rewards.double().where(rewards.abs() <= MAX_REWARD, torch.nan)}

    def _for_reward(self, call: Call, output: Output) -> Sequences:
        """Return the samples in a pretrained reward model's own tokens and chat template."""
        text = self._reward_texts[call.name]
        if not (call.model.source and text.known_tokenizer and self._text.known_tokenizer):
            batch = sequences_in(output)
            text.checked(batch.tokens.flatten().numpy())
            return batch
        pairs: list[tuple[Ids, Ids]] = []
        for sample in self.fields(output, slice(None)):
            prompt = sample["prompt"]
            prompt = self._text.decode(prompt) if isinstance(prompt[0], int) else prompt
            ids = np.concatenate([text.prompt(prompt), text.response(prompt, sample["response"])])
            # A sample longer than the model's context loses its start, not its end.
            pairs.append((ids[-call.model.positions :], []))
        return Sequences.of(pairs)

    def _batch(self, inputs: Inputs) -> Sequences:
        sampler = self._algorithm.sampler
        return sequences_in(inputs[sampler.name]) if sampler else self._prompts.pairs()

    def _rewards(self, generation: Call, inputs: Inputs) -> Floats:
        writer = self._algorithm.rewarders.get(generation.name, generation)
        return inputs[writer.name]["rewards"].numpy()

    def train(self, call: Call, learner: Learner, step: int, inputs: Inputs) -> Figures:
        a, settings, batch = self._algorithm, self._settings, self._batch(inputs)
        lr = settings.peak_lr(call, PRETRAINED_LR) * settings.lr_share(step)
        reference = inputs[a.reference.name]["scores"] if a.reference and call is a.actor else None
        if a.sampler is None:
            assert reference is not None  # `read_algorithm` requires one where nothing generates.
            figures = updates.update_preferences(learner, batch, reference, settings.beta, lr)
            return figures | {"lr": lr, "tokens": int(batch.ends.sum())}
        rewards = self._rewards(a.sampler, inputs)
        scored = torch.from_numpy(np.isfinite(rewards))
        if a.values:
            values, mask = inputs[a.values.name]["scores"].numpy(), batch.mask & scored[:, None]
            gains = advantages.gae(rewards, values, mask, settings.gamma, settings.gae_lambda)
            if call is a.critic:
                returns = torch.from_numpy(gains + values).float()
                return self._train_critic(learner, step, batch, scored, returns)
            gains[mask.numpy()] = advantages.standardize(gains[mask.numpy()])
        else:
            gains = self._sample_advantages(rewards, inputs, step)[:, None] * batch.mask.numpy()
        sampled = inputs[a.sampler.name]["log_probs"]
        # vLLM rounds otherwise than the trainer, so its numbers cannot stand in for the old policy.
        by_vllm, late = a.sampler.rollout == "vllm", a.ages[call.name] > 0
        stale = late or by_vllm
        seen = Experience(batch, scored, torch.from_numpy(gains).float(), sampled, reference, stale)
        figures = updates.update_policy(learner, seen, settings, lr)
        if by_vllm and not late:
            check_agreement(figures, settings.temperature)
        return figures | {"lr": lr}

    def _sample_advantages(self, rewards: Floats, inputs: Inputs, step: int) -> Floats:
        if greedy := self._algorithm.greedy:
            return advantages.remax(rewards, self._rewards(greedy, inputs))
        of_group = partial(group_advantages, settings=self._settings, updates=step - 1)
        return advantages.by_group(rewards, len(rewards) // self._prompts.count, of_group)

    def _train_critic(
        self, learner: Learner, step: int, batch: Sequences, scored: Tensor, returns: Tensor
    ) -> Figures:
        own = self._settings.model_copy(update={"lr": self._settings.critic_lr})
        lr = own.peak_lr(learner.net.call, _PRETRAINED_CRITIC_LR) * own.lr_share(step)
        figures = updates.update_critic(learner, batch, scored, returns, lr)
        return {f"critic_{key}": value for key, value in figures.items()}


@torch.no_grad()
def in_passes(mesh: CallMesh, batch: Sequences, score: Callable[[Sequences], Tensor]) -> Tensor:
    """Score all rows, and return the scores on every member."""
    scores = [
        score(batch[rows if len(rows) else slice(1)])[: len(rows)].cpu()
        for rows in mesh.passes(len(batch))
    ]
    return join_rows(mesh, {"scores": torch.cat(scores)})["scores"]
