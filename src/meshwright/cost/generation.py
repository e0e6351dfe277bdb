"""Generation: prefill, then decoding steps until the longest response ends."""

from collections.abc import Callable

import numpy as np

from meshwright.cost.batching import Batching, in_waves, steadily, until_the_last
from meshwright.cost.call_setup import CallSetup
from meshwright.cost.columns import Num, Parts, larger, largest_score, pick, some, total
from meshwright.cost.decoding import ForwardPasses
from meshwright.cost.kv_cache import CacheSize, prompt_samples
from meshwright.cost.memory import PeakMemory, idle_on_host, resident
from meshwright.cost.training import reload_seconds
from meshwright.cost.weights import rank_weights


def generation(setup: CallSetup) -> tuple[Parts, PeakMemory]:
    """Return the time and the memory of a call that generates."""
    cache, passes = CacheSize(setup), ForwardPasses(setup)
    continuous: Num = 1.0 * (setup.traits.refills > 0)
    steady: Num = 1.0 * (setup.work.in_flight > 0)
    parts: Parts = {}
    for applies, time_parts in (
        (1 - continuous, lambda: _time(passes, in_waves(setup))),
        (continuous * steady, lambda: _continuous_time(passes, cache, steadily)),
        (continuous * (1 - steady), lambda: _continuous_time(passes, cache, until_the_last)),
    ):
        if some(applies):
            for name, seconds in time_parts().items():
                seconds = setup.constants.generate_time * seconds
                parts[name] = pick(applies, seconds, parts.get(name, 0.0))
    parts["offload"] = reload_seconds(setup, rank_weights(setup, setup.stages[0]))
    memory = cache.memory()
    if some(setup.traits.own_process):
        return _beside_rank(cache, parts, memory)
    return parts, PeakMemory(memory, resident(setup, memory), idle_on_host(setup, memory, {}))


def _beside_rank(cache: CacheSize, parts: Parts, memory: Parts) -> tuple[Parts, PeakMemory]:
    """Add the way of the weights through host memory, where each node holds one whole copy.

    On an accelerator the engine sleeps between calls. On a CPU it cannot.
    """
    setup, weights = cache.setup, memory["weights"]
    x, hardware = setup.layout, setup.hardware
    written = weights * x.tp / np.minimum(x.dp * x.tp, hardware.node)
    copied = weights + setup.work.borrowed * written
    parts = parts | {
        "offload": copied / pick(hardware.cpu, hardware.memory_rate, hardware.host_rate)
    }
    memory = memory | {"buffers": memory["buffers"] + hardware.cpu * written}
    static = pick(hardware.cpu, total(memory), cache.process_bytes)
    return parts, PeakMemory(memory, static, {"weights": (hardware.cpu == 0) * written})


def _continuous_time(
    passes: ForwardPasses, cache: CacheSize, batching: Callable[[CacheSize, Num], Batching]
) -> Parts:
    """Return the time under the limit on running sequences, which is taken never to save any.

    A limit does avoid preemptions. But simulated, that rarely gains more than these formulas err,
    and vLLM finds part of a preempted sequence still in its prefix cache.
    """
    setup = cache.setup
    limited = _time(passes, batching(cache, setup.most_running))
    crowded = setup.offered * np.maximum(cache.peak_bytes, cache.running_bytes) > cache.size_bytes
    if not some(crowded & (setup.most_running < setup.offered)):
        return limited
    return larger(
        limited, _time(passes, batching(cache, pick(crowded, setup.offered, setup.most_running)))
    )


def _time(passes: ForwardPasses, batching: Batching) -> Parts:
    setup = passes.setup
    prompt = setup.mean_prompt_len
    parts: Parts = {}
    for stretch in batching.stretches:
        for name, seconds in passes.step(stretch.running, prompt + stretch.age).items():
            parts[name] = parts.get(name, 0.0) + stretch.steps * seconds
    if some(batching.tail_steps) or some(batching.straggler_steps):
        parts = _with_tail(passes, batching, parts)
    samples = prompt_samples(setup)
    prompts = batching.sequences / samples + batching.recomputed_tokens / prompt
    at_once = np.maximum(batching.at_once / samples, 1)
    return parts | {"prefill": passes.prefill_s(prompts, prompt, at_once)}


def _with_tail(passes: ForwardPasses, batching: Batching, parts: Parts) -> Parts:
    """Add the steps that hold one last sequence, and the wait for the slowest rank."""
    setup, responses = passes.setup, passes.setup.responses
    alone = passes.step(1.0, setup.mean_prompt_len + responses.longest(batching.sequences))
    parts = {name: parts[name] + batching.tail_steps * alone[name] for name in parts}
    steps = sum(stretch.steps for stretch in batching.stretches) + batching.tail_steps
    # A rank is late because it has the longest response, and because it has more tokens than most.
    by_length = batching.straggler_steps * total(alone)
    squared_s = parts["decode_cache"] * responses.age / (setup.mean_prompt_len + responses.age)
    unloaded_s = steps * (total(alone) - alone["decode_cache"])
    linear_s = np.maximum(total(parts) - squared_s - unloaded_s, 0)
    spread_s = linear_s * np.sqrt(responses.variation)
    spread_s = spread_s + squared_s * np.sqrt(responses.square_variation)
    by_load = largest_score(setup.layout.dp) * spread_s / np.sqrt(batching.sequences)
    return parts | {"stragglers": by_length + by_load}
