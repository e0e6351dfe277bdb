"""How a rank's sequences are batched over time: the steps that it takes, and how full they are.

Continuous batching is modelled on vLLM's scheduler. It starts sequences in their order while the
cache has room, and preempts the youngest when the others have outgrown it. A full cache then
prefills about one token again for each that it generates. The bare numbers below shape the formulas
after an event simulation of that scheduler, `tests/cost/rollout_simulation.py`.
"""

from dataclasses import dataclass

import numpy as np

from meshwright.cost.call_setup import CallSetup
from meshwright.cost.columns import Num, largest, some
from meshwright.cost.kv_cache import CacheSize

LATE_SHARES = (1, 1 / 2, 1 / 4, 1 / 10, 1 / 30, 1 / 100)
"""The shares of the waiting sequences, counted from the last, among which the latest may be."""


@dataclass(frozen=True)
class Stretch:
    """Decoding steps that are about equally full."""

    steps: Num
    running: Num
    age: Num
    """The tokens that a running sequence has generated so far, on average."""


@dataclass(frozen=True)
class Batching:
    """The decoding of an average rank, and how much longer the slowest one goes on."""

    sequences: Num
    at_once: Num
    """The sequences that are started together."""
    stretches: list[Stretch]
    recomputed_tokens: Num = 0.0
    """The tokens of preempted sequences that are prefilled again."""
    tail_steps: Num = 0.0
    """Steps with one sequence left, to add to the stretches' for an average rank."""
    straggler_steps: Num = 0.0
    """The further such steps until the last rank ends."""


def in_waves(setup: CallSetup) -> Batching:
    """Decode one batch after another, each whole until its longest response ends."""
    waves, responses = setup.micro_batches, setup.responses
    size = setup.sequences / waves
    longest = responses.longest(size)
    slowest = responses.longest(size * setup.layout.dp)
    # The ranks' sums over several waves differ by less than their single waves do.
    steps = waves * longest + np.sqrt(waves) * (slowest - longest)
    return Batching(setup.sequences, size, [Stretch(steps, size, longest / 2)])


def steadily(cache: CacheSize, limit: Num) -> Batching:
    """Start a sequence whenever one ends, and never wait for the last."""
    setup, responses = cache.setup, cache.setup.responses
    ranks = np.clip(setup.work.in_flight, 1, setup.layout.dp)
    sequences = setup.work.sequences / ranks
    offered = np.clip(setup.work.in_flight / ranks, 1, limit)
    running = np.clip(cache.size_bytes / cache.running_bytes, 1, offered)
    tokens = sequences * responses.mean
    crowded = np.minimum(4 * (offered / running - 1), 1)
    stretch = Stretch(tokens / running, running, responses.age)
    return Batching(sequences, running, [stretch], crowded * tokens)


def until_the_last(cache: CacheSize, limit: Num) -> Batching:
    """Start all sequences as room allows, and go on until the last one ends.

    Those that never wait decode as one batch that thins out. The others add steps at full load.
    """
    setup, responses = cache.setup, cache.setup.responses
    sequences, dp = setup.sequences, setup.layout.dp
    first = np.clip(cache.size_bytes / cache.peak_bytes, 1, limit)
    ends = responses.band_ends(first)
    stretches = []
    for band, start, end in zip(responses.bands, [0.0, *ends], ends, strict=False):
        steps = np.maximum(end - start, 1e-9)
        stretches.append(Stretch(steps, np.maximum(first * band.tokens / steps, 1), band.age))
    waiting = sequences - first
    if not some(waiting > 1e-6):
        straggling = responses.longest(sequences * dp) - ends[-1]
        return Batching(sequences, first, stretches, straggler_steps=straggling)
    running = np.clip(cache.size_bytes / cache.running_bytes, 1, limit)
    # Long responses take time to gather in the batch, and a short queue is gone before they have.
    young = np.exp(-2 * waiting / first * responses.mean / responses.age)
    running = running + young * np.maximum(first - running, 0)
    crowded = np.minimum(4 * (limit / np.minimum(first, running) - 1), 1)
    tokens = waiting * responses.mean
    delay = responses.mean * _turns(cache, waiting / running, crowded)
    stretches.append(Stretch(delay, np.maximum(tokens / np.maximum(delay, 1e-9), 1), responses.age))
    paused = _paused_steps(cache, limit / first)
    own, slowest = (_last_step(setup, first, delay + paused, ranks) for ranks in (1.0, dp))
    recomputed = crowded * (tokens + paused * running / 5)
    return Batching(sequences, first, stretches, recomputed, own - delay - ends[-1], slowest - own)


def _turns(cache: CacheSize, turns: Num, crowded: Num) -> Num:
    """Return the last sequence's wait in mean responses, when the waiting fill `turns` batches."""
    variation, whole = cache.setup.responses.variation, np.ceil(turns - 1e-6)
    # Sequences of one length end together, so they run in waves until their lengths blur them.
    waves = np.exp(-20 * variation * whole)
    blurred = np.maximum(1 - variation, 0) / 2 * np.minimum(2 * turns, 1) ** 0.5
    extra = waves * (whole - turns) + (1 - waves) * blurred
    # A sequence that is preempted keeps the tokens that it has generated.
    waited: Num = turns + extra * (1 - crowded * cache.growing_share)
    return waited


def _paused_steps(cache: CacheSize, overload: Num) -> Num:
    """Return the further wait of the youngest sequences, in a batch that outgrows its cache.

    They are preempted when it fills, and resume only once the others are well past their peak.
    `overload` is that peak over the cache's size.
    """
    responses = cache.setup.responses
    full_steps = responses.mean * cache.running_bytes / cache.peak_bytes
    uneven = np.minimum(4 * responses.variation, 1)
    shape = (1 - 1 / overload) ** 0.4 / overload**0.25
    return 1.3 * full_steps * uneven * cache.growing_share * shape


def _last_step(setup: CallSetup, first: Num, delay: Num, ranks: Num) -> Num:
    """Return the step in which the last response on `ranks` ranks ends."""
    responses, waiting = setup.responses, setup.sequences - first
    uneven = np.minimum(4 * responses.variation, 1)
    ends = [
        delay * (1 - share / np.e * uneven) + responses.longest(share * waiting * ranks)
        for share in LATE_SHARES
    ]
    # The longest of all may have any place in the queue.
    start = delay * uneven * waiting / setup.sequences / 2
    return largest([start + responses.longest(setup.sequences * ranks), *ends])
