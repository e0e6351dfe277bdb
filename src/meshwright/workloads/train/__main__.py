"""Pretraining and supervised fine-tuning of one model."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from meshwright.engines.builtin.resuming import Traits
from meshwright.engines.builtin.train import TrainSettings, train_traits
from meshwright.workloads.checkpoints import Checkpoint, export_model
from meshwright.workloads.data.prepared import data_version
from meshwright.workloads.evaluation import Evaluator
from meshwright.workloads.learner import Learner
from meshwright.workloads.loop import RankContext, Record, main, run_folder
from meshwright.workloads.models import seed_of
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.text import TextCodec
from meshwright.workloads.train.corpus import open_corpus
from meshwright.workloads.train.evaluation import LossEvaluator
from meshwright.workloads.world import CallMesh

_FINE_TUNING_LR = 2e-5


class TrainLoop:
    def __init__(self, context: RankContext[TrainSettings]) -> None:
        self._context, self._settings = context, context.settings
        settings, (call,) = context.settings, context.flow.calls
        self._call, self._mesh = call, CallMesh(context.world, context.plan.calls[call.name])
        self._text = TextCodec.of(call.model, settings)
        self._corpus = open_corpus(context, self._text)
        self._data_version = data_version(context.folder)
        self.saves_by_default = bool(settings.data)
        self._samples = 0
        self._learner = None
        held_out = LossEvaluator(context, self._text, self._mesh) if settings.eval_data else None
        self.evaluator: Evaluator | None = held_out
        if self._mesh.member:
            net = ParallelModel(call, self._mesh, settings.seed, settings)
            self._learner = Learner(net, settings)
            self._learner.net.model.train()
            if held_out:
                held_out.net = net

    def step(self, step: int) -> Record:
        call, settings = self._call, self._settings
        places = torch.arange(self._samples, self._samples + call.global_batch)
        self._samples += call.global_batch
        if self._learner is None:
            return {}
        lr = settings.peak_lr(call, _FINE_TUNING_LR) * settings.lr_share(step)
        # Dropout must be the same within a tensor-parallel group, and after a resume.
        self._context.world.seed(seed_of(settings.seed, "dropout", step, self._mesh.dp_rank))
        updates = [self._update(self._learner, part, lr) for part in places.chunk(call.minibatches)]
        self._context.world.synchronize()
        return {
            "loss": sum(update["loss"] for update in updates) / len(updates),
            "grad_norm": max(update["grad_norm"] for update in updates),
            "lr": lr,
            "global_batch": call.global_batch,
            "tokens": sum(update["tokens"] for update in updates),
            "peak_bytes": self._context.memory.take_peak_bytes(),
        }

    def _update(self, learner: Learner, places: Tensor, lr: float) -> Record:
        tokens, terms = self._corpus.sizes(places.tolist())

        def objective(some: Tensor) -> dict[str, Tensor]:
            return {"loss": self._corpus.loss(learner.net, some.tolist()) / terms}

        return {**learner.update(places, objective, lr), "tokens": tokens}

    def summarize(self, reports: list[Record]) -> Record:
        return max(reports, key=lambda report: report.get("peak_bytes", -1))

    def traits(self) -> Traits:
        return train_traits(self._context.flow, self._settings, Path())

    def save(self, checkpoint: Checkpoint) -> Record:
        if self._learner is None:
            return {}
        place = {"samples": self._samples, "data_version": self._data_version}
        return place | {"model": checkpoint.save_learner(self._learner)}

    def load(self, checkpoint: Checkpoint, manifest: Record) -> None:
        self._samples = manifest["samples"]
        if self._learner:
            checkpoint.load_learner(self._learner, manifest["model"])

    def export(self, folder: Path) -> None:
        tokenizer = self._text.known_tokenizer
        world, placement = self._context.world, self._mesh.placement
        export_model(world, placement, self._learner, tokenizer, folder / "model")

    def close(self) -> None:
        pass


run = partial(run_folder, TrainSettings, TrainLoop)

if __name__ == "__main__":
    main(run)
