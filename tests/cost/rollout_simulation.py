"""An event simulation of continuous batching, against which the rollout's formula is checked.

It follows vLLM's scheduler: sequences start in their order while the cache and the limit allow, a
prompt's samples share its pages, and when the cache is full the youngest sequence is preempted and
later prefilled again. It takes only the cost of one pass and the cache's size from the cost model.
"""

from dataclasses import dataclass, field

import numpy as np

from meshwright.cost.decoding import ForwardPasses
from meshwright.cost.estimate import call_setup
from meshwright.cost.kv_cache import PAGE_TOKENS, KVCache
from meshwright.cost.layouts import Layouts


@dataclass
class Trace:
    """One rank's decoding as (steps, running, mean age), and the tokens that it prefilled."""

    stretches: list = field(default_factory=list)
    prefilled: float = 0
    preemptions: int = 0


def schedule(lengths, prompt, samples, room_tokens, limit):
    """Return the trace of one rank. Neighbouring `samples` of `lengths` have one prompt."""
    trace, ages = Trace(), np.zeros(len(lengths))
    # The unfinished sequences in their order, of which the first `running` run.
    left, running = np.arange(len(lengths)), 0
    while len(left):
        front = left[:limit]
        opens_prompt = np.diff(front // samples, prepend=-1) > 0
        prefill = ages[front] + prompt * opens_prompt
        held = np.cumsum(prefill + PAGE_TOKENS / 2)
        fitting = max(int((held + np.arange(1, len(front) + 1) <= room_tokens).sum()), 1)
        trace.prefilled += prefill[running:fitting].sum()
        trace.preemptions += max(running - fitting, 0)
        now = left[:fitting]
        until_full = max((room_tokens - held[fitting - 1]) // fitting, 1)
        steps = min((lengths[now] - ages[now]).min(), until_full)
        trace.stretches.append((steps, fitting, ages[now].mean() + steps / 2))
        ages[now] += steps
        running = int((ages[now] < lengths[now]).sum())
        left = left[ages[left] < lengths[left]]
    return trace


def simulated_s(call, cluster, layout, lengths, rng, draws):
    """Return the mean time of a rollout whose responses are drawn from `lengths`."""
    setup = call_setup(call, cluster, Layouts.of([layout]), framework="vllm")
    cache, passes = KVCache(setup), ForwardPasses(setup)
    prompt = call.seq_len - call.response_len
    room_tokens = float(cache.size_bytes / cache.sequence_bytes(1.0))
    sequences = call.global_batch // layout.dp

    def rank_s():
        drawn = rng.choice(lengths, sequences)
        trace = schedule(drawn, prompt, call.samples_per_prompt, room_tokens, layout.micro_batch)
        steps, running, ages = np.array(trace.stretches).T
        decoding_s = steps @ sum(passes.step(running, prompt + ages).values())
        at_once = max(running[0] / call.samples_per_prompt, 1)
        return decoding_s + passes.prefill_s(trace.prefilled / prompt, prompt, at_once)

    # Ranks are independent, so the slowest of dp follows from the order of one rank's times.
    times = np.sort([rank_s() for _ in range(draws)])
    below = np.cumprod(np.r_[1, 1 - layout.dp / np.arange(draws, layout.dp - 1, -1)])[::-1]
    return float(times[layout.dp - 1 :] @ np.diff(below))
