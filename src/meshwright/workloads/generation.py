"""Batched generation with a KV cache.

Each response has its own seed, so it depends neither on the layout nor on the rest of the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.cost.frameworks import PREFILL_TOKENS
from meshwright.workloads.attention import KVCache, Prefill, without_cudnn
from meshwright.workloads.linear import packed_weights
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.sequences import Ids, Packed, Sequences
from meshwright.workloads.stop_strings import StopWatcher
from meshwright.workloads.tensor_parallel import gather_columns

# Dropping finished rows copies the cache, so it waits until this share of them has finished.
_FINISHED_SHARE = 0.25


@dataclass(frozen=True)
class Sampling:
    response_len: int
    temperature: float = 1.0
    """Zero takes the likeliest token."""
    top_k: int = 0
    top_p: float = 1.0
    stop_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    """A response ends with the token that completes one of these."""
    tokenizer: Any = None
    """A transformers tokenizer, which stop strings need."""

    def watcher(self, prompts: Sequence[Ids]) -> StopWatcher | None:
        """Return what looks for the stop strings in a batch's responses, if there are any."""
        if not self.stop_strings:
            return None
        return StopWatcher(self.stop_strings, self.tokenizer, prompts)


@torch.inference_mode()
def _generate_batch(
    net: ParallelModel, prompts: Sequence[Ids], seeds: Sequence[int], sampling: Sampling
) -> tuple[list[list[int]], list[float]]:
    device, count, most = net.device, len(prompts), sampling.response_len
    draws = torch.tensor(
        np.stack([np.random.default_rng(seed).random(most, np.float32) for seed in seeds], 1),
        device=device,
    )
    stop_tokens = torch.tensor(sampling.stop_tokens, dtype=torch.long, device=device)
    tokens = torch.zeros(count, most, dtype=torch.long, device=device)
    log_probs = torch.zeros(count, most, device=device)
    lengths = torch.zeros(count, dtype=torch.long, device=device)
    rows, running = torch.arange(count, device=device), torch.ones_like(lengths, dtype=torch.bool)
    watcher = sampling.watcher(prompts)

    cache, logits = _prefill(net, Sequences.of([(prompt, []) for prompt in prompts]), most)
    for index in range(most):
        token, log_prob = _choose(net, logits, draws[index, rows], sampling)
        tokens[rows, index], log_probs[rows, index] = token, log_prob
        lengths[rows] += running
        running &= ~torch.isin(token, stop_tokens)
        if watcher:
            ended = list(map(watcher.ends, rows.tolist(), token.tolist()))
            running &= ~torch.tensor(ended, device=device)
        left = int(running.sum()) if sampling.stop_tokens or watcher else count
        if not left or index + 1 == most:
            break
        if left <= (1 - _FINISHED_SHARE) * len(rows):
            kept = running.nonzero()[:, 0]
            rows, token, running = rows[kept], token[kept], running[kept]
            cache.narrow(kept)
        logits = net.run(token[:, None], cache.advance(), None, cache)
    responses = [row[:end] for row, end in zip(tokens.tolist(), lengths.tolist(), strict=True)]
    return responses, log_probs[torch.arange(most, device=device) < lengths[:, None]].tolist()


def generate(
    net: ParallelModel,
    prompts: Sequence[Ids],
    seeds: Sequence[int],
    sampling: Sampling,
    width: int = 0,
) -> tuple[Sequences, Tensor]:
    """Return each prompt with a response, and the log-probability of each token of it.

    Consecutive equal prompts are prefilled once. A stop token is part of its response.
    """
    responses: list[list[int]] = []
    scores: list[float] = []
    size = net.mesh.layout.micro_batch
    with without_cudnn(), packed_weights(net.model, max(1, min(size, len(prompts)))):
        for first in range(0, len(prompts), size):
            rows = slice(first, first + size)
            tokens, log_probs = _generate_batch(net, prompts[rows], seeds[rows], sampling)
            responses += tokens
            scores += log_probs
    return as_batch(prompts, responses, scores, width)


def as_batch(
    prompts: Sequence[Ids], responses: Sequence[Ids], scores: Sequence[float], width: int = 0
) -> tuple[Sequences, Tensor]:
    """Return the sequences, and the `scores` of all response tokens in the same shape."""
    batch = Sequences.of(list(zip(prompts, responses, strict=True)), width)
    return batch, torch.zeros(batch.tokens.shape).masked_scatter(batch.mask, torch.tensor(scores))


def _prefill(net: ParallelModel, batch: Sequences, new_tokens: int) -> tuple[KVCache, Tensor]:
    """Return the cache after the prompts, and the logits of each row's first new token."""
    lengths = batch.starts.to(net.device)
    cache = KVCache(lengths, new_tokens)
    is_new = ~batch.repeats()
    firsts, prompt_of = is_new.nonzero()[:, 0], (is_new.cumsum(0) - 1).to(net.device)
    edges = [*firsts.tolist(), len(batch)]
    at_once = max(1, PREFILL_TOKENS // cache.prompt_width)
    logits = []
    for first in range(0, len(firsts), at_once):
        some = firsts[first : first + at_once]
        rows = slice(edges[first], edges[first + len(some)])
        packed = Packed(batch[some], net.device, last_only=True)
        attend = Prefill(packed, cache, rows, prompt_of[rows] - first, lengths[rows])
        logits.append(net.run(packed.ids, packed.positions, packed.picks, attend))
    return cache, torch.cat(logits)[prompt_of]


def _choose(
    net: ParallelModel, logits: Tensor, draws: Tensor, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """Return the next tokens, and their log-probabilities before top-k and top-p."""
    logits = gather_columns(logits, net.mesh).float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probs = logits.softmax(-1)
    token = _draw(probs, draws, sampling) if sampling.temperature else probs.argmax(-1)
    if net.mesh.layout.tp > 1:
        # A GPU's running sum may round differently on each rank.
        dist.broadcast(token, group=net.mesh.tp_group, group_src=0)
    return token, probs.gather(-1, token[:, None])[:, 0].log()


def _draw(probs: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """Invert the cumulative distribution: one random number per row, not one per token."""
    ids = None
    if sampling.top_k or sampling.top_p < 1:
        vocab = probs.shape[-1]
        probs, ids = probs.topk(min(sampling.top_k or vocab, vocab))
        before = probs.cumsum(-1) - probs
        probs = probs * (before < sampling.top_p * probs.sum(-1, keepdim=True))
    totals = probs.cumsum(-1)
    # The threshold is above zero and at most the total, so no token of probability 0 is drawn.
    places = torch.searchsorted(totals, (1 - draws[:, None]) * totals[:, -1:])
    places = places.clamp(max=totals.shape[-1] - 1)
    return (places if ids is None else ids.gather(-1, places))[:, 0]
