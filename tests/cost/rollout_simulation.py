"""An event simulation of continuous batching, against which the rollout's formula is checked.

It follows vLLM's scheduler: sequences start in their order while the cache and the limit allow, a
prompt's samples share its pages, and when the cache is full the youngest sequence is preempted and
later prefilled again. It takes only the cost of one pass and the cache's size from the cost model.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from meshwright.cost.decoding import ForwardPasses
from meshwright.cost.estimate import call_setup, estimate
from meshwright.cost.kv_cache import PAGE_TOKENS, CacheSize
from meshwright.cost.layouts import Layouts
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import DEVICES
from meshwright.spec.flow import Call
from meshwright.spec.layout import Layout
from meshwright.spec.lengths import quantiles_text


class Rollout(NamedTuple):
    model: str
    sequences: int
    """On each data-parallel rank."""
    samples: int
    prompt: int
    layout: Layout


def _served(dp, limit, percent, tp=1):
    return Layout(dp=dp, tp=tp, micro_batch=limit, memory_percent=percent)


ROLLOUTS = {
    "roomy": Rollout("qwen3-8b", 64, 8, 256, _served(8, 64, 90)),
    "one rank": Rollout("qwen3-8b", 256, 8, 256, _served(1, 256, 80)),
    "small cache": Rollout("qwen3-8b", 512, 8, 256, _served(4, 512, 45)),
    "long prompts": Rollout("qwen3-8b", 256, 1, 2048, _served(2, 256, 60)),
    "low limit": Rollout("qwen3-8b", 256, 4, 512, _served(8, 48, 90, tp=2)),
    "experts": Rollout("qwen3-30b-a3b", 384, 16, 2048, _served(2, 256, 60, tp=2)),
    "long queue": Rollout("qwen3-1.7b", 1024, 8, 128, _served(2, 256, 90)),
}


@dataclass
class Trace:
    """One rank's decoding as (steps, running, mean age), and the tokens that it prefilled."""

    stretches: list = field(default_factory=list)
    prefilled: float = 0


def schedule(lengths, prompt, samples, room_tokens, limit):
    """Return the trace of one rank. Neighbouring `samples` of `lengths` have one prompt."""
    trace, places = Trace(), np.arange(1, limit + 1)
    # The unfinished sequences in their order, of which the first `running` run.
    ages, prompts, running = np.zeros(len(lengths)), np.arange(len(lengths)) // samples, 0
    while len(lengths):
        front = prompts[:limit]
        prefill = ages[:limit] + prompt
        prefill[1:] -= prompt * (front[1:] == front[:-1])
        held = (prefill + PAGE_TOKENS / 2).cumsum()
        fitting = max(int((held + places[: len(held)]).searchsorted(room_tokens, "right")), 1)
        trace.prefilled += prefill[running:fitting].sum()
        until_full = max((room_tokens - held[fitting - 1]) // fitting, 1)
        steps = min((lengths[:fitting] - ages[:fitting]).min(), until_full)
        trace.stretches.append((steps, fitting, ages[:fitting].sum() / fitting + steps / 2))
        ages[:fitting] += steps
        left = ages < lengths
        running = np.count_nonzero(left[:fitting])
        lengths, ages, prompts = lengths[left], ages[left], prompts[left]
    return trace


def simulated_s(call, cluster, layout, lengths, rng, draws):
    """Return the mean time of a rollout whose responses are drawn from `lengths`."""
    setup = call_setup(call, cluster, Layouts.of([layout]), framework="vllm")
    cache, passes = CacheSize(setup), ForwardPasses(setup)
    prompt = call.seq_len - call.response_len
    room_tokens = float(cache.size_bytes / cache.sequence_bytes(1.0))
    sequences = call.global_batch // layout.dp

    def rank_s(drawn):
        trace = schedule(drawn, prompt, call.samples_per_prompt, room_tokens, layout.micro_batch)
        steps, running, ages = np.array(trace.stretches).T
        decoding_s = steps @ sum(passes.step(running, prompt + ages).values())
        at_once = max(running[0] / call.samples_per_prompt, 1)
        return decoding_s + passes.prefill_s(trace.prefilled / prompt, prompt, at_once)

    # Over all draws each length occurs equally often, or a few long ones would decide by chance.
    dealt = draws * sequences
    shares = (rng.permutation(dealt) + 0.5) / dealt
    pool = np.sort(lengths)[(shares * len(lengths)).astype(int)].reshape(draws, sequences)
    # Ranks are independent, so the slowest of dp follows from the order of one rank's times.
    times = np.sort([rank_s(drawn) for drawn in pool])
    below = np.cumprod(np.r_[1, 1 - layout.dp / np.arange(draws, layout.dp - 1, -1)])[::-1]
    return float(times[layout.dp - 1 :] @ np.diff(below))


def formula_error(rollout, lengths, cap, draws):
    """Return the formula's relative error, given the mean and the quantiles of the lengths."""
    x = rollout.layout
    call = Call(
        "generate",
        "generate",
        resolve_model(rollout.model),
        rollout.sequences * x.dp,
        rollout.prompt + cap,
        cap,
        samples_per_prompt=rollout.samples,
        mean_response_len=round(lengths.mean()),
        response_quantiles=quantiles_text(lengths),
    )
    cluster = Cluster(DEVICES["h100"], x.gpus, 8)
    formula_s = estimate(call, cluster, Layouts.of([x]), framework="vllm").time_s[0]
    rng = np.random.default_rng(0)
    return formula_s / simulated_s(call, cluster, x, lengths, rng, max(draws, 2 * x.dp)) - 1
