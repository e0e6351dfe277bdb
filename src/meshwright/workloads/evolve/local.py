"""The local models of a search: generating answers, and training the advisor."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from meshwright.base.search_record import Body
from meshwright.engines.builtin.resuming import training_traits
from meshwright.engines.evolve import ROLLOUT, TRAIN
from meshwright.engines.evolve.settings import EvolveSettings
from meshwright.spec.flow import Call
from meshwright.workloads.advantages import Floats
from meshwright.workloads.checkpoints import Checkpoint, Checkpoints, export_model
from meshwright.workloads.evolve.credit import step_advantages
from meshwright.workloads.evolve.talk import Question, Reply
from meshwright.workloads.generation import Sampling
from meshwright.workloads.loop import RankContext, is_later_attempt
from meshwright.workloads.rl.calls import PRETRAINED_LR
from meshwright.workloads.rl.placed_models import PlacedModels
from meshwright.workloads.rollout.interface import check_agreement
from meshwright.workloads.sequences import Sequences
from meshwright.workloads.text import TextCodec
from meshwright.workloads.updates import Experience, update_policy

Trace = tuple[list[int], list[int], list[float]]
"""A prompt's tokens, its response's, and their log-probabilities when they were drawn."""


class LocalModels:
    """One rank's share of the models. Its methods are collective: every rank must call them."""

    def __init__(self, context: RankContext[EvolveSettings]) -> None:
        self._context, self._world, self._settings = context, context.world, context.settings
        settings, flow = context.settings, context.flow
        self._models = PlacedModels(self._world, context.plan, flow, settings)
        self._texts = {
            call.weights: TextCodec.of(call.model, settings)
            if call.weights == flow.calls[0].weights
            else TextCodec(call.model)
            for call in flow.calls
        }
        self._learner = self._models.learners.get(TRAIN)
        self._current: Call | None = None
        self._cut: set[str] = set()
        self._peak_bytes = 0
        self.schedule = context.new_save_schedule()
        if settings.trains:
            traits = partial(training_traits, flow, settings, Path())
            self._checkpoints = Checkpoints(self._world, context.folder, settings, traits)
            self._resume()

    def _resume(self) -> None:
        def load(checkpoint: Checkpoint, manifest: Body) -> None:
            if self._learner:
                checkpoint.load_learner(self._learner, manifest[TRAIN])

        if resumed := self._checkpoints.resume(load):
            self._world.say(f"the advisor resumed after step {resumed.step} from {resumed.path}")
            self.schedule.done = self.schedule.saved = resumed.step
        elif is_later_attempt():
            self._world.say("the advisor has no checkpoint, so it starts over")

    def _switch_to(self, name: str) -> Call:
        """Make a call the current one, resharding its weights from the trainer if need be."""
        call, before, meshes = self._context.flow.call(name), self._current, self._models.meshes
        if call is not before:
            if before and meshes[before.name].member:
                self._models.leave(before)
            self._models.move_before(call)
            if meshes[name].member:
                self._models.enter(call)
            self._current = call
        return call

    def answer(self, name: str, questions: list[Question]) -> list[Reply]:
        call, settings = self._switch_to(name), self._settings
        mesh, text = self._models.meshes[name], self._texts[call.weights]
        mine: list[tuple[int, Reply]] = []
        if mesh.member and (rows := mesh.rows(len(questions)).tolist()):
            rollout, asked = self._models.rollouts[name], [questions[row] for row in rows]
            sampling = Sampling(
                call.response_len,
                settings.temperature,
                settings.top_k,
                settings.top_p,
                (*rollout.end_tokens, *text.end),
                settings.stop,
                text.known_tokenizer,
            )
            prompts = [self._prompt(call, question) for question in asked]
            batch, log_probs = rollout.generate(prompts, [each.seed for each in asked], sampling)
            scores = (row[mask].tolist() for row, mask in zip(log_probs, batch.mask, strict=True))
            for row, (prompt, response), score in zip(rows, batch.pairs(), scores, strict=True):
                # Decoded after the opening, a response keeps the space that it starts with.
                answer = text.decode(text.encode(questions[row].opening) + response)
                mine.append((row, Reply(answer, (prompt, response, score))))
            held_bytes = self._context.memory.take_peak_bytes() + self._models.outside_bytes(call)
            self._peak_bytes = max(self._peak_bytes, held_bytes)
        replies = dict(self._world.concatenate(mine))
        return [replies[row] for row in range(len(questions))]

    def _prompt(self, call: Call, question: Question) -> list[int]:
        """Return a question's tokens, with the middle cut out if there are too many."""
        text, room = self._texts[call.weights], call.seq_len - call.response_len
        tokens: list[int] = text.prompt(question.text).tolist() + text.encode(question.opening)
        if len(tokens) <= room:
            return tokens
        if call.name not in self._cut:
            self._cut.add(call.name)
            warning = f"a prompt of {len(tokens)} tokens is cut to batch.prompt_len, {room}"
            print(f"warning: {warning}", flush=True)
        return tokens[: room // 2] + tokens[room // 2 - room :]

    def learn(self, step: int, traces: list[Trace], rewards: Floats) -> Body:
        call, settings, figures = self._switch_to(TRAIN), self._settings, {}
        if self._learner:
            batch = Sequences.of([(prompt, response) for prompt, response, _ in traces])
            drawn = torch.tensor([score for *_, scores in traces for score in scores])
            gains = torch.from_numpy(step_advantages(rewards, settings, step)).float()
            seen = Experience(
                batch,
                torch.from_numpy(np.isfinite(rewards)),
                gains[:, None] * batch.mask,
                torch.zeros(batch.tokens.shape).masked_scatter(batch.mask, drawn),
                stale=self._context.flow.call(ROLLOUT).rollout == "vllm",
            )
            lr = settings.peak_lr(call, PRETRAINED_LR) * settings.lr_share(step)
            figures = update_policy(self._learner, seen, settings, lr) | {"lr": lr}
            if seen.stale:
                check_agreement(figures, settings.temperature)
            figures["tokens"] = int(batch.ends.sum())
        peak_bytes = max(self._peak_bytes, self._context.memory.take_peak_bytes())
        self._peak_bytes = 0
        mine = (figures, peak_bytes, self.schedule.is_save_due())
        reports, peaks, dues = zip(*self._world.gather(mine), strict=True)
        self.schedule.done = step
        if any(dues) or (settings.checkpoint_steps and step % settings.checkpoint_steps == 0):
            self._save()
        return dict(next(filter(None, reports)), peak_bytes=max(peaks))

    def _save(self) -> None:
        def write(checkpoint: Checkpoint) -> Body:
            return {TRAIN: checkpoint.save_learner(self._learner)} if self._learner else {}

        with self.schedule.saving():
            self._checkpoints.save(self.schedule.done, write)

    def close(self) -> None:
        self._models.close()

    def finish(self, export: bool) -> None:
        """Save what the advisor has learnt since its last checkpoint and, at the end, the model."""
        if not self._settings.trains or (export and self._settings.save is False):
            return
        if self.schedule.done != self.schedule.saved:
            self._save()
        if export:
            context = self._context
            tokenizer = self._texts[context.flow.call(ROLLOUT).weights].known_tokenizer
            folder = context.folder / "model"
            with self.schedule.saving():
                place = context.plan.calls[TRAIN]
                export_model(self._world, place, self._learner, tokenizer, folder)
            self._world.say(f"trained advisor: {folder}")
