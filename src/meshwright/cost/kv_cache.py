"""The memory of generation: the KV cache, and what must fit beside it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshwright.cost.activations import FORWARD_STREAMS
from meshwright.cost.builtin_memory import prefill_bytes
from meshwright.cost.call_setup import FP32_BYTES, CallSetup
from meshwright.cost.columns import Num, Parts, largest, pick, some, total
from meshwright.cost.memory import CONTEXT_BYTES, PROCESS_BYTES, with_overheads
from meshwright.cost.states import model_states
from meshwright.cost.weights import rank_weights

USUAL_PERCENT = 90
"""The percentage of a device's memory that serving engines take by default."""
SAMPLER_BYTES = 12
"""Bytes per logit. The sampler sees a sequence's whole vocabulary in fp32, and sorts a copy."""
PAGE_TOKENS = 16
BEYOND_SHARE = "beyond_memory_share"
"""The part that stands for an engine that cannot start, because its share is too small."""


def cache_itemsize(setup: CallSetup) -> Num:
    return pick(setup.work.kv_cache_dtype == "fp8", 1.0, setup.work.itemsize)


def prompt_samples(setup: CallSetup) -> Num:
    """Return how many of a rank's sequences share the prefill and the cache of one prompt."""
    work = setup.work
    shared = np.minimum(work.samples_per_prompt, setup.sequences)
    return pick(setup.traits.refills * work.prefix_caching, shared, 1.0)


@dataclass(frozen=True)
class CacheSize:
    """The cache of a call's fullest rank. It is paged if the framework batches continuously."""

    setup: CallSetup

    def _elements(self, tokens: Num) -> Num:
        setup, model = self.setup, self.setup.model
        caches = [layer.cache(setup.rank, tokens) for layer in model.layers]
        elements = [cache.elements if cache else 0 for cache in caches]
        return largest([model.weighted(stage.repeats, elements) for stage in setup.stages])

    @cached_property
    def _state_elements(self) -> Num:
        return self._elements(0.0)

    def sequence_bytes(self, tokens: Num) -> Num:
        """Return the cache of one sequence. A recurrent layer's state is never narrowed to fp8."""
        setup, state = self.setup, self._state_elements
        size = (self._elements(tokens) - state) * cache_itemsize(setup)
        return np.maximum((size + state * setup.work.itemsize) / setup.layout.cp, 1)

    @cached_property
    def _growth(self) -> tuple[Num, Num]:
        """A running sequence's mean bytes, and the bytes that a further token adds."""
        age = self.setup.responses.age
        tokens = self.setup.mean_prompt_len + age + PAGE_TOKENS / 2
        size = self.sequence_bytes(tokens)
        return size, (self.sequence_bytes(tokens + age) - size) / age

    @cached_property
    def _prompt_bytes(self) -> Num:
        """The part of a sequence's cache that it shares with the prompt's other samples."""
        return self._growth[1] * self.setup.mean_prompt_len

    @cached_property
    def running_bytes(self) -> Num:
        """The mean cache per running sequence, while new ones replace those that end."""
        responses, samples = self.setup.responses, prompt_samples(self.setup)
        # A prompt stays until the longest of its samples ends.
        held = responses.longest(samples) / (samples * responses.mean)
        return np.minimum(self._growth[0] - self._prompt_bytes * (1 - held), self.longest_bytes)

    @cached_property
    def peak_bytes(self) -> Num:
        """The cache at its fullest, for each of a number of sequences that start together."""
        (size, slope), responses = self._growth, self.setup.responses
        samples, prompt = prompt_samples(self.setup), self._prompt_bytes
        own = size - prompt
        fullest = largest(
            [
                running * (own + slope * (step - responses.age))
                + prompt * (1 - np.maximum(1 - running, 0) ** samples) / samples
                for step, running in responses.moments
            ]
        )
        return np.minimum(fullest, self.longest_bytes)

    @cached_property
    def growing_share(self) -> Num:
        """The share of a running sequence's cache that its own response takes."""
        return np.minimum(self._growth[1] * self.setup.responses.age / self.running_bytes, 1)

    @cached_property
    def longest_bytes(self) -> Num:
        return self.sequence_bytes(self.setup.work.seq_len)

    @cached_property
    def process_bytes(self) -> Num:
        """What an engine in a process of its own holds even in its sleep."""
        setup = self.setup
        return setup.traits.own_process * pick(setup.hardware.cpu, PROCESS_BYTES, CONTEXT_BYTES)

    @cached_property
    def others(self) -> Parts:
        """All that the call reserves besides the cache."""
        setup, model, work = self.setup, self.setup.model, self.setup.work
        states = [model_states(setup, rank_weights(setup, stage)).device for stage in setup.stages]
        widest = largest([shard.prefill_elements for shard in setup.shards])
        tokens = setup.most_running * (work.seq_len - work.response_len)
        tokens = pick(setup.traits.refills, np.minimum(tokens, work.max_num_batched_tokens), tokens)
        working = tokens * (work.itemsize * (widest + FORWARD_STREAMS * model.hidden))
        weights = largest([each["weights"] for each in states])
        buffers = 2 * states[0]["buffers"] + self.process_bytes
        if some(builtin := setup.traits.builtin):
            working = pick(builtin, prefill_bytes(setup), working)
            # On a CPU, fp32 weights are packed once more for oneDNN.
            buffers = (
                buffers + builtin * setup.hardware.cpu * (work.itemsize == FP32_BYTES) * weights
            )
        parts = {
            "weights": weights,
            "activations": working,
            "logits": setup.most_running * model.head.outputs_per_token * SAMPLER_BYTES,
            "buffers": buffers,
        }
        return with_overheads(setup, parts, parts["activations"] + parts["logits"])

    @cached_property
    def share_overhead_bytes(self) -> Num:
        """What counts against an engine's share of the memory besides the cache."""
        setup, others = self.setup, self.others
        counted = pick(setup.traits.profiles_memory, total(others), others["weights"])
        # The context of a second process is among the `others` already.
        return counted + CONTEXT_BYTES * (setup.hardware.cpu == 0) * (1 - setup.traits.own_process)

    @cached_property
    def room_bytes(self) -> Num:
        """What the engine's share leaves for the cache."""
        percent = self.setup.layout.memory_percent
        share = pick(percent, percent, USUAL_PERCENT) / 100
        return share * self.setup.hardware.memory_bytes - self.share_overhead_bytes

    @cached_property
    def wanted_bytes(self) -> Num:
        """The cache with which no sequence waits for room."""
        setup = self.setup
        refilled = (setup.work.in_flight > 0) | (setup.sequences > setup.most_running)
        each = np.maximum(self.peak_bytes, refilled * self.running_bytes)
        return np.maximum(setup.most_running * each, self.longest_bytes)

    @cached_property
    def size_bytes(self) -> Num:
        setup = self.setup
        taken = np.minimum(self.room_bytes, self.wanted_bytes)
        paged = pick(setup.layout.memory_percent, self.room_bytes, taken)
        whole = setup.most_running * self.longest_bytes
        by_share = setup.traits.refills * (1 - setup.traits.own_process * setup.hardware.cpu)
        return pick(by_share, np.maximum(paged, self.longest_bytes), whole)

    def memory(self) -> Parts:
        setup = self.setup
        parts = self.others | {"kv_cache": self.size_bytes}
        stated = setup.traits.refills * setup.layout.memory_percent > 0
        if some(starved := stated & (self.room_bytes < self.longest_bytes)):
            parts[BEYOND_SHARE] = starved * setup.hardware.memory_bytes
        return parts
