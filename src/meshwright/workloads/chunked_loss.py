"""A language model's head and its log-probabilities, a chunk of tokens at a time.

The logits of all tokens would outweigh the rest of a long sequence's activations. Here only one
chunk's exist at once, and each is turned into its share of the gradients in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.workloads.linear import product
from meshwright.workloads.tensor_parallel import copy_to_ranks, gather_columns, local_ids
from meshwright.workloads.world import CallMesh

TokenLoss = Callable[[Tensor, slice], Tensor]
"""Maps the log-probabilities of a stretch of the targets, and that stretch, to each one's loss."""
_Slopes = Callable[[Tensor, slice], Tensor]
"""The same, to the derivative of the loss by each log-probability."""


@dataclass(frozen=True)
class ChunkedHead:
    """Scores `targets`, given the hidden states before them and this rank's rows of the head."""

    targets: Tensor
    config: Any
    """The model's, which may scale or cap its logits."""
    temperature: float
    mesh: CallMesh
    chunk_tokens: int

    def log_probs(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Return each target's log-probability. A backward pass computes the logits again."""
        result: Tensor = _LogProbs.apply(copy_to_ranks(hidden, self.mesh), weight, self)
        return result

    def loss(self, hidden: Tensor, weight: Tensor, loss_of: TokenLoss) -> tuple[Tensor, Tensor]:
        """Return the sum of the tokens' losses, and their log-probabilities without gradients.

        Since the loss is known, a chunk's gradients are taken at once, and no logit is made twice.
        """
        if not torch.is_grad_enabled():
            scores = self.log_probs(hidden, weight)
            return loss_of(scores, slice(None)).sum(), scores
        total, scores = _SummedLoss.apply(copy_to_ranks(hidden, self.mesh), weight, self, loss_of)
        return total, scores

    def run(
        self, hidden: Tensor, weight: Tensor, slopes: _Slopes | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the log-probabilities and, given `slopes`, the gradients of both arguments."""
        scores = hidden.new_empty(len(hidden), dtype=torch.float32)
        of_hidden = torch.empty_like(hidden) if slopes else None
        of_weight = None
        for first in range(0, len(hidden), self.chunk_tokens):
            at = slice(first, first + self.chunk_tokens)
            scores[at], of_logits = self._chunk(hidden[at], weight, at, slopes)
            if of_hidden is not None and of_logits is not None:
                of_hidden[at] = product(of_logits, weight.T)
                if weight.requires_grad and of_weight is None:
                    of_weight = product(of_logits.T, hidden[at].T).float()
                elif of_weight is not None:
                    of_weight += product(of_logits.T, hidden[at].T)
            # Otherwise two chunks' logits would be held at once.
            del of_logits
        return scores, of_hidden, None if of_weight is None else of_weight.to(weight.dtype)

    def _chunk(
        self, hidden: Tensor, weight: Tensor, at: slice, slopes: _Slopes | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return some tokens' log-probabilities and, given `slopes`, their logits' gradient."""
        logits = product(hidden, weight).float()
        scale: Any = 1 / (self.temperature * getattr(self.config, "logits_scaling", 1))
        if cap := getattr(self.config, "final_logit_softcapping", None):
            squashed = logits.div_(cap).tanh_()
            logits = squashed * (cap * scale)
            scale = squashed.square_().neg_().add_(1).mul_(scale)
        elif scale != 1:
            logits *= scale
        ids, is_here = local_ids(self.targets[at, None], len(weight), self.mesh)
        picked, largest = logits.gather(1, ids) * is_here, logits.amax(1, keepdim=True)
        odds = logits.sub_(largest).exp_()
        mine = torch.stack([picked, odds.sum(1, keepdim=True).log() + largest])
        picked, totals = gather_columns(mine, self.mesh).unbind()
        total = totals.logsumexp(1, keepdim=True)
        scores = picked.sum(1) - total[:, 0]
        if slopes is None:
            return scores, None
        slope = slopes(scores, at)[:, None]
        gradient = odds.mul_(-slope * (largest - total).exp()).scatter_add_(1, ids, slope * is_here)
        if cap or scale != 1:
            gradient *= scale
        return scores, gradient.to(hidden.dtype)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, head: ChunkedHead) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(hidden, weight)
        return head.run(hidden, weight)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, of_hidden, of_weight = ctx.head.run(*ctx.saved_tensors, lambda _, at: gradient[at])
        return of_hidden, of_weight, None


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: ChunkedHead, loss_of: TokenLoss
    ) -> tuple[Tensor, Tensor]:
        def slopes(scores: Tensor, at: slice) -> Tensor:
            with torch.enable_grad():
                scores = scores.detach().requires_grad_()
                return torch.autograd.grad(loss_of(scores, at).sum(), scores)[0]

        scores, *ctx.gradients = head.run(hidden, weight, slopes)
        ctx.mark_non_differentiable(scores)
        return loss_of(scores, slice(None)).sum(), scores

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Handing them over lets autograd keep the head's gradient without a copy.
        gradients = vars(ctx).pop("gradients")
        return *(None if each is None else each.mul_(gradient) for each in gradients), None, None
