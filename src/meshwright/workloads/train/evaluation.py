"""The train engine's loss on held-out data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from meshwright.engines.builtin.resuming import data_traits
from meshwright.engines.builtin.train import TrainSettings
from meshwright.workloads.evaluation import HeldOutResult, evaluating
from meshwright.workloads.loop import RankContext
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.text import TextCodec
from meshwright.workloads.train.corpus import open_corpus
from meshwright.workloads.world import CallMesh


class LossEvaluator:
    """Finds the mean loss per token. `net` stays None on a rank that the plan leaves idle."""

    net: ParallelModel | None = None

    def __init__(
        self, context: RankContext[TrainSettings], text: TextCodec, mesh: CallMesh
    ) -> None:
        self._context, self._mesh = context, mesh
        self._corpus = open_corpus(context, text, held_out=context.settings.eval_data)
        self._count = min(self._corpus.count, context.settings.eval_rows or self._corpus.count)

    def basis(self) -> Any:
        settings, call = self._context.settings, self._context.flow.calls[0]
        data = data_traits("eval_data", settings.eval_data, Path())
        sizes = self._count, call.seq_len, self._corpus.sizes([0])
        return [[each.value for each in data.values()], sizes, settings.assistant_turns]

    def evaluate(self, step: int, check_stop: Callable[[], None]) -> HeldOutResult:
        loss, terms = 0.0, 0
        for batch in torch.arange(self._count).split(self._context.flow.calls[0].global_batch):
            check_stop()
            if self.net is None:
                continue
            with evaluating(self.net):
                for rows in self._mesh.passes(len(batch)):
                    places = batch[rows].tolist()
                    summed = float(self._corpus.loss(self.net, places or [0]))
                    if places and self._mesh.tp_rank == 0:
                        loss, terms = loss + summed, terms + self._corpus.sizes(places)[1]
        loss, terms = map(sum, zip(*self._context.world.gather((loss, terms)), strict=True))
        return HeldOutResult("eval_loss", loss / terms, self._count, others={"tokens": terms})
