"""The PPO, critic and DPO updates. Every rank of the learner holds the whole batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.engines.builtin.rl import RLSettings
from meshwright.workloads.learner import Learner
from meshwright.workloads.sequences import Sequences

Figures = dict[str, float]
_Objective = Callable[[Tensor, Tensor], dict[str, Tensor]]
"""Maps the rows of a minibatch, and of one of its micro-batches, to the latter's metrics."""
# Log-ratios past this are noise, and their exponentials would swamp or overflow the gradient.
_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Experience:
    """A batch of rollouts. Each tensor but `scored` has the shape of `batch.tokens`."""

    batch: Sequences
    scored: Tensor
    """False for a sample whose reward failed. It takes no part in the update."""
    advantages: Tensor
    sampled_log_probs: Tensor
    reference_log_probs: Tensor | None = None
    stale: bool = False
    """Whether older weights or other kernels drew the samples, so that we must score them again."""


def _minibatches(learner: Learner, count: int) -> tuple[Tensor, ...]:
    return torch.arange(count).chunk(learner.net.call.minibatches)


def _learn(learner: Learner, scored: Tensor, objective: _Objective, lr: float) -> Figures:
    """Take a step on each minibatch that has a scored sample, and average their figures."""
    steps = [
        learner.update(rows, partial(objective, rows), lr)
        for rows in _minibatches(learner, len(scored))
        if scored[rows].any()
    ]
    return {key: fmean(step[key] for step in steps) for key in (steps[0] if steps else ())}


def _loss_divisor(lengths: Tensor, minibatch: Tensor, average: str, response_len: int) -> Tensor:
    """Return for each sample what its tokens' losses are divided by, within `minibatch`."""
    samples = (lengths[minibatch] > 0).sum()
    if average == "sequence":
        return lengths.clamp(min=1) * samples
    total = samples * response_len if average == "fixed" else lengths[minibatch].sum()
    return total.expand_as(lengths)


def clipped_loss(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Return PPO's loss per token, with the ratio held within 1 - clip_low and 1 + clip_high."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def _ratio(log_probs: Tensor, other: Tensor) -> Tensor:
    return (log_probs - other).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


@dataclass(frozen=True)
class _PolicyTerms:
    """What PPO's loss needs to know of each response token in a micro-batch."""

    settings: RLSettings
    advantages: Tensor
    sampled: Tensor
    before: Tensor | None
    """The log-probabilities before the iteration's first step; None during that step."""
    reference: Tensor | None
    shares: Tensor
    """Each token's weight in the minibatch's loss."""

    def figures(self, now: Tensor, at: slice) -> dict[str, Tensor]:
        """Return the loss and the metrics of the tokens `at`, which `now` gives scores."""
        settings = self.settings
        old = now.detach() if self.before is None else self.before[at]
        ratio = _ratio(now, old)
        loss = clipped_loss(ratio, self.advantages[at], settings.clip_low, settings.clip_high)
        importance = _ratio(old, self.sampled[at])
        if settings.importance_cap:
            loss = loss * importance.clamp(max=settings.importance_cap)
        clipped = (ratio < 1 - settings.clip_low) | (ratio > 1 + settings.clip_high)
        figures = {"loss": loss, "clipped": clipped, "importance": importance}
        figures["log_prob_gap"] = (old - self.sampled[at]).abs()
        if self.reference is not None:
            # The k3 estimator of the KL divergence: unbiased, and never negative.
            odds = _ratio(self.reference[at], now)
            figures["kl"] = odds - odds.log() - 1
            figures["loss"] = loss + settings.kl * figures["kl"]
        return figures

    def loss(self, now: Tensor, at: slice) -> Tensor:
        return self.figures(now, at)["loss"] * self.shares[at]


def update_policy(learner: Learner, seen: Experience, settings: RLSettings, lr: float) -> Figures:
    """Take PPO's clipped steps, importance-weighted for a sampler that lags the policy."""
    net, batch = learner.net, seen.batch
    mask = batch.mask & seen.scored[:, None]
    lengths = mask.sum(1, keepdim=True)
    average = settings.average or ("fixed" if settings.advantage == "dr_grpo" else "token")
    first_update, before = learner.updates, _log_probs_before(learner, seen, settings)

    def objective(minibatch: Tensor, rows: Tensor) -> dict[str, Tensor]:
        part, tokens = batch[rows], int(lengths[minibatch].sum())

        def of(values: Tensor) -> Tensor:
            """Return the values of the micro-batch's response tokens, in one row."""
            return values[rows][part.mask].to(net.device)

        shares = mask / _loss_divisor(lengths, minibatch, average, net.call.response_len)
        terms = _PolicyTerms(
            settings,
            of(seen.advantages),
            of(seen.sampled_log_probs),
            None if learner.updates == first_update else of(before),
            None if seen.reference_log_probs is None else of(seen.reference_log_probs),
            of(shares),
        )
        loss, now = net.token_loss(part, terms.loss, settings.temperature)
        figures, counted = terms.figures(now, slice(None)), of(mask)
        means = {key: (value * counted).sum() / tokens for key, value in figures.items()}
        return means | {"loss": loss}

    return _learn(learner, seen.scored, objective, lr)


@torch.no_grad()
def _log_probs_before(learner: Learner, seen: Experience, settings: RLSettings) -> Tensor:
    """Return the log-probabilities before the first step, for this rank's later minibatches."""
    before = seen.sampled_log_probs.clone()
    for minibatch in _minibatches(learner, len(before))[1:] if seen.stale else ():
        mine = minibatch[learner.mesh.rows(len(minibatch))]
        for rows in mine.split(learner.mesh.layout.micro_batch):
            before[rows] = learner.net.token_scores(seen.batch[rows], settings.temperature).cpu()
    return before


def update_critic(
    learner: Learner, batch: Sequences, scored: Tensor, returns: Tensor, lr: float
) -> Figures:
    net, mask = learner.net, batch.mask & scored[:, None]

    def objective(minibatch: Tensor, rows: Tensor) -> dict[str, Tensor]:
        errors = net.token_scores(batch[rows]) - returns[rows].to(net.device)
        weights = mask[rows] / mask[minibatch].sum()
        return {"loss": (errors.square() * weights.to(net.device)).sum() / 2}

    return _learn(learner, scored, objective, lr)


def preference_figures(gains: Tensor, beta: float) -> dict[str, Tensor]:
    """Return DPO's figures for each pair, from its responses' log-ratios to the reference."""
    chosen, rejected = gains.view(-1, 2).unbind(1)
    margins = beta * (chosen - rejected)
    return {"loss": -F.logsigmoid(margins), "margin": margins, "accuracy": margins > 0}


def update_preferences(
    learner: Learner, batch: Sequences, reference_log_probs: Tensor, beta: float, lr: float
) -> Figures:
    """Take DPO's steps, on a batch in which each chosen response precedes its rejected one."""
    net = learner.net

    def objective(minibatch: Tensor, rows: Tensor) -> dict[str, Tensor]:
        gains = net.token_scores(batch[rows]) - reference_log_probs[rows].to(net.device)
        figures = preference_figures(gains.sum(1), beta)
        return {key: value.sum() / (len(minibatch) // 2) for key, value in figures.items()}

    return _learn(learner, torch.ones(len(batch), dtype=torch.bool), objective, lr)
