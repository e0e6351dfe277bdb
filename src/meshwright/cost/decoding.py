"""The time of a serving engine's forward passes: a decoding step, and the prefill of prompts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshwright.cost.call_setup import CallSetup
from meshwright.cost.collectives import AllToAll, Ring, all_to_all, ring, send_seconds
from meshwright.cost.columns import Condition, Num, Parts, pick, smooth_max, some, summed, total
from meshwright.cost.kv_cache import cache_itemsize
from meshwright.cost.micro_batch import STREAM_ACCESSES, TILE_ROWS, MicroBatch, tower_time
from meshwright.cost.weights import rank_weights
from meshwright.spec.layers.interface import ExpertRouting, Layer, LayerShard

LEAST_ROWS = 80
"""No dense product is faster than one of so many rows: a tile of 64, at 80% of the usual rate."""
PIGGYBACK_SHARE = 0.7
"""The share of a decoding step's least time that is saved when a chunk of prefill joins it."""
FP8_KERNELS = 1
"""In fp8, both products of a layer have their input scaled and cast. Servers fuse the first cast
into the norm before it."""
SERVER_LAUNCH_SHARE = 0.6
"""A server's host time for a kernel of a decoding step, over a trainer's: it has no autograd."""
EAGER_REDUCING = 0.15
"""What each doubling of tp adds to that: every all-reduce awaits the slowest rank's host."""


@dataclass(frozen=True)
class ForwardPasses:
    """One replica's passes through the whole model. What no batch changes is worked out once."""

    setup: CallSetup

    @cached_property
    def _layers(self) -> list[tuple[Num, Layer, LayerShard]]:
        model = self.setup.model
        return list(zip(model.layer_counts, model.layers, self.setup.shards, strict=True))

    @cached_property
    def _flop_rate(self) -> Num:
        """Serving leaves the tensor cores idle often enough to stay under the power limit."""
        k = self.setup.constants
        return self.setup.hardware.flops * k.gemm * k.decode_gemm

    @cached_property
    def _layer_rate(self) -> Num:
        """The rate of the layers' matrix products, which run in fp8 if their weights are fp8."""
        setup = self.setup
        gain = np.maximum(setup.hardware.fp8_speedup * setup.constants.fp8_gemm, 1)
        return self._flop_rate * pick(setup.work.fp8_rollout, gain, 1.0)

    @cached_property
    def _element_s(self) -> Num:
        """The time to read one weight or activation of full width."""
        setup = self.setup
        return setup.work.itemsize / (setup.hardware.memory_rate * setup.constants.decode_memory)

    @cached_property
    def _dense_weights(self) -> Num:
        return summed([count * shard.weights for count, _, shard in self._layers])

    @cached_property
    def _token_s(self) -> Num:
        """A token's time in norms, activations and scans."""
        hidden, k = self.setup.model.hidden, self.setup.constants
        seconds: Num = 0.0
        for count, _, shard in self._layers:
            # The products' inputs are half of `fp8_casts`. Each is read whole and written narrow.
            cast = 0.75 * shard.fp8_casts * self.setup.work.fp8_rollout
            moved = shard.elementwise + cast + STREAM_ACCESSES * hidden
            if routing := shard.routing:
                copies = routing.top_k * self.setup.etp / self.setup.layout.tp
                moved = moved + 2 * k.routing * copies * hidden * routing.width_share
            own = moved * k.elementwise * self._element_s + shard.other_flops / self._flop_rate
            seconds = seconds + count * own
        return seconds

    @cached_property
    def _kernels(self) -> Num:
        casts = FP8_KERNELS * self.setup.work.fp8_rollout
        return summed([count * (shard.decode_kernels + casts) for count, _, shard in self._layers])

    @cached_property
    def _all_reduces(self) -> Ring:
        """The all-reduces of a whole pass, per byte of the residual stream."""
        setup, x, k = self.setup, self.setup.layout, self.setup.constants
        ranks, count = x.tp * x.cp, summed(setup.model.layer_counts)
        one = ring(setup, ranks, 1.0)
        latency_s = one.latency_s * k.decode_reduce_s / k.link_latency_s
        return Ring(2 * count * one.seconds_per_byte, count * latency_s)

    @cached_property
    def lockstep_ranks(self) -> Num:
        """The data-parallel ranks that share experts, and so take every step together."""
        setup = self.setup
        return np.maximum(setup.layout.ep * setup.etp / setup.layout.tp, 1)

    @cached_property
    def _exchanges(self) -> AllToAll | None:
        """A whole pass's all-to-alls. Ranks of one tp group already hold each other's tokens."""
        routed = [(count, shard.routing) for count, _, shard in self._layers if shard.routing]
        if not (routed and some(spread := self.lockstep_ranks > 1)):
            return None
        token_s: Num = 0.0
        latency_s: Num = 0.0
        for count, routing in routed:
            one, both_ways = all_to_all(self.setup, routing.top_k), 2 * count * spread
            token_s = token_s + both_ways * one.seconds_per_token * routing.width_share
            latency_s = latency_s + both_ways * one.latency_s
        return AllToAll(token_s / self.setup.layout.tp, latency_s)

    @cached_property
    def _gathering_s(self) -> Num:
        """The time to gather sharded weights, which every pass does anew."""
        setup, x, stage = self.setup, self.setup.layout, self.setup.stages[0]
        whole = rank_weights(setup, stage)
        size = (whole.stored_dense + whole.stored_routed) * setup.work.itemsize
        gather = ring(setup, setup.replicas, x.tp).seconds(size, stage.depth)
        return (x.zero == 3) * (x.pp == 1) * gather

    def _products_s(self, rows: Num, weights: Num, rate: Num, read: Num) -> Num:
        """Return the time to multiply `rows` by `weights`, while reading `read` at full width."""
        return smooth_max(2 * rows * weights / rate, read * self._element_s)

    def _padded(self, rows: Num) -> Num:
        """Return the rows that tensor cores compute. That bounds decoding on chips like the H20."""
        return pick(self.setup.hardware.cpu, rows, np.maximum(rows, LEAST_ROWS))

    def _experts_s(self, routing: ExpertRouting, tokens: Num) -> Num:
        """Return the busiest rank's time in one layer's routed experts."""
        setup, k, ep = self.setup, self.setup.constants, self.setup.layout.ep
        tokens, local = tokens * self.lockstep_ranks, routing.experts / ep
        chance = routing.top_k / routing.experts
        # Routers favour some experts, so a batch reaches fewer than even chances would give.
        missed = (1 - chance) * (1 + k.decode_skew * (tokens - 1) * chance) ** (-1 / k.decode_skew)
        reached = local * (1 - missed)
        used = np.minimum(reached + np.sqrt(np.log(ep) * reached * missed), local)
        rows = tokens * chance * local
        rows = rows + np.minimum(rows, used * TILE_ROWS / 2)
        each = routing.weights / local
        read = used * each * setup.work.widths.routed
        return self._products_s(rows, each, self._layer_rate * k.expert_gemm, read)

    def _layers_s(self, tokens: Num) -> Parts:
        """Return the time of `tokens` in all layers, without attention."""
        setup, x, dense = self.setup, self.setup.layout, self._dense_weights
        read = dense * setup.work.widths.dense
        products = (
            self._products_s(self._padded(tokens), dense, self._layer_rate, read)
            + tokens * self._token_s
        )
        stream = tokens * (setup.model.hidden * setup.work.itemsize)
        parts = {"tensor_parallel": self._all_reduces.seconds(stream)}
        for count, _, shard in self._layers:
            if routing := shard.routing:
                products = products + count * self._experts_s(routing, tokens)
        if self._exchanges:
            parts["expert_parallel"] = self._exchanges.seconds(tokens)
        if some(x.zero == 3):
            parts["data_parallel"] = self._gathering_s
        if some(x.pp > 1):
            handed = stream * setup.model.residual_streams
            send_s = send_seconds(setup, handed, setup.gpus > setup.hardware.domain)
            parts["pipeline_sends"] = (x.pp > 1) * x.pp * (setup.constants.handover_s + send_s)
        return parts | {"decode_weights": products}

    @cached_property
    def _eager_share(self) -> Num:
        """The share of the usual host time for its kernels that a decoding step takes."""
        setup = self.setup
        eager = SERVER_LAUNCH_SHARE * (1 + EAGER_REDUCING * np.log2(setup.layout.tp))
        return pick(setup.traits.graphs, pick(setup.work.cuda_graphs, 0.0, eager), 1.0)

    def _launch_s(self, busy_s: Num, eager_share: Num) -> Num:
        """Return what kernels' own latency, and launching them without a graph, add to a pass."""
        k, cpu = self.setup.constants, self.setup.hardware.cpu
        host_s = self._kernels * k.launch_s
        elapsed = busy_s + self._kernels * k.decode_kernel_s
        if some(eager_share):
            elapsed = smooth_max(elapsed, eager_share * host_s)
        return pick(cpu, host_s * cpu, elapsed - busy_s)

    def _cache_s(self, context: Num) -> Num:
        """Return the time to read one sequence's cache, and to compute with it."""
        setup, k = self.setup, self.setup.constants
        element_s = cache_itemsize(setup) / (setup.hardware.memory_rate * k.decode_cache)
        flop_rate = setup.hardware.flops * k.attention
        seconds: Num = 0.0
        for count, layer, _ in self._layers:
            if cache := layer.cache(setup.rank, context):
                seconds = seconds + count * smooth_max(
                    cache.read * element_s, cache.flops / flop_rate
                )
        return seconds / setup.layout.cp

    def _pipelined(self, parts: Parts, full: Condition) -> Parts:
        """Scale a pass through all stages: in a full pipeline, each is as slow as the longest."""
        setup, pp = self.setup, self.setup.layout.pp
        if not some(pp > 1):
            return parts
        stretch = pick(full, setup.stages[0].depth * pp / setup.model.depth, 1.0)
        return {name: stretch * seconds for name, seconds in parts.items()}

    def step(self, running: Num, context: Num) -> Parts:
        """Return the time for `running` sequences of `context` tokens to gain one token each."""
        setup, x, k = self.setup, self.setup.layout, self.setup.constants
        # A pipeline works on pp groups at once, and each group passes through every layer.
        group = np.maximum(running / x.pp, 1)
        parts = self._layers_s(group) | {"decode_cache": group * self._cache_s(context)}
        parts = self._pipelined(parts, running >= x.pp)
        head = setup.model.head.outputs_per_token * setup.model.hidden / x.tp
        head_s = self._products_s(
            self._padded(group), head, self._flop_rate, head * setup.work.widths.head
        )
        parts["decode_weights"] = parts["decode_weights"] + head_s
        return parts | {
            "launch": self._launch_s(total(parts), self._eager_share),
            # Every stage of a pipeline schedules the step for itself.
            "sampling": x.pp * k.decode_step_s + running * k.decode_sequence_s,
        }

    def prefill_s(self, prompts: Num, length: Num, at_once: Num) -> Num:
        """Return the time to prefill `prompts` of `length` tokens, which arrive `at_once`."""
        setup, x, k = self.setup, self.setup.layout, self.setup.constants
        tokens = at_once * length
        chunk = np.minimum(tokens, setup.work.max_num_batched_tokens)
        chunk = np.maximum(pick(setup.traits.refills, chunk, tokens), 1)
        scores = sum(
            count * 2 * kernel.heads * kernel.depth * kernel.keys
            for count, layer, _ in self._layers
            for kernel in layer.attention_kernels(setup.rank, length)
        )
        parts = self._layers_s(np.maximum(chunk / x.cp, 1))
        parts["attention"] = chunk * scores / (setup.hardware.flops * k.attention * x.cp)
        if tower := setup.model.tower:
            parts["vision"] = total(
                tower_time(MicroBatch(setup, chunk / length, length), tower).parts
            )
        passes = prompts * length / chunk
        busy_s = total(self._pipelined(parts, passes >= x.pp))
        one_s = busy_s + self._launch_s(busy_s, eager_share=1.0) + k.decode_step_s
        if some(steady := setup.work.in_flight > 0):
            one_s = one_s - steady * PIGGYBACK_SHARE * total(self._layers_s(1.0))
        return one_s * (passes + np.minimum(passes, 1) * (x.pp - 1)) / x.pp
