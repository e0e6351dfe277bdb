"""The layouts that the planner proposes for a call.

A layout has degrees (dp, tp, pp, cp, ep), which divide the work, and settings (vpp, ZeRO,
micro-batch, recompute), which trade time for memory. A pinned key always takes the pin's value.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, prod
from typing import Any

import numpy as np

from meshwright.cost.layouts import Ints, Layouts, Mask, as_columns, as_numbers
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.job import Pin
from meshwright.spec.layout import DEGREE_KEYS, divisors, enumerate_settings
from meshwright.spec.rules import Rule

MIN_CP_TOKENS = 1024
THOROUGH_SPANS = 8
"""Unusual degrees are tried on so many of the largest spans."""
MAX_MICRO_BATCH_TOKENS = 32_768
MAX_RL_MICRO_BATCH_TOKENS = 131_072
MOST_SEQUENCES = 4096
WAVES = (*range(1, 17), 18, 20, 22, 24, 28, 32, 40, 48, 64, 96, 128, 256, 2**40)
"""The numbers of batches in which a rank without a paged cache may decode its sequences. The last
means one at a time."""

NO_EMPTY_STAGE = Rule(
    lambda call, _, x: x.pp * x.vpp <= call.model.layers,
    lambda call, _, x: (
        f"pp {x.pp} x vpp {x.vpp} = {x.pp * x.vpp} stages is more than the "
        f"model's {call.model.layers} layers"
    ),
)


Settings = dict[str, Any]
"""A layout's keys besides its degrees. In generation, an unpinned `micro_batch` is a wave count."""


@dataclass(frozen=True)
class LayoutSearch:
    """The degrees and settings that are open to one call, on spans of the given `sizes`."""

    call: Call
    cluster: Cluster
    pin: Pin
    sizes: Ints
    leader: Layouts | None = None
    """The layouts of a call whose degrees this one must take."""
    thorough: bool = False
    """Whether to try unusual degrees and settings too, as a flow of one call has the time to."""

    def degrees(self) -> Layouts:
        """Return every combination of degrees for the allowed sizes, with default settings."""
        if self.leader and len(followed := self._followed(self.leader)):
            return followed
        model, pin = self.call.model, self.pin
        node = min(self.cluster.gpus_per_node, self.cluster.gpus)
        tps = [tp for tp in divisors(model.heads, node) if node % tp == 0 or tp & tp - 1 == 0]
        if self.call.kind == "generate":
            tps += [
                tp
                for tp in divisors(model.heads, self.cluster.gpus)
                if tp > node and tp % node == 0
            ]
        long = self.call.kind == "train" or (
            self.call.kind == "inference" and self.call.seq_len > 8192
        )
        cps = _doubling(self.call.seq_len // MIN_CP_TOKENS if long else 1)
        usual = self._shapes(tps, self._depths(), cps)
        shapes = np.array(usual + (self._unusual_shapes(usual) if self.thorough else []))
        makes_span = self.sizes % shapes.prod(axis=1, keepdims=True) == 0
        makes_span[len(usual) :, :-THOROUGH_SPANS] = False
        shape, size = np.nonzero(makes_span)
        tp, pp, cp = shapes[shape].T
        dp = self.sizes[size] // (tp * pp * cp)
        keep = np.full(len(dp), True) if pin.dp is None else dp == pin.dp
        if self.call.kind == "train" and (divides := keep & (self._step_batch % dp == 0)).any():
            keep = divides
        eps = np.array(_pinned_or(pin.ep, divisors(max(model.experts, 1), self.cluster.gpus)))
        spread = ((dp * tp * cp)[:, None] % eps == 0) | (pin.ep is not None)
        at, ep = np.nonzero(spread & keep[:, None])
        return Layouts.with_defaults(dp=dp[at], tp=tp[at], pp=pp[at], cp=cp[at], ep=eps[ep])

    def _shapes(self, tps: list[int], pps: list[int], cps: list[int]) -> list[tuple[int, ...]]:
        """Return each combination of tp, pp and cp."""
        pin = self.pin
        return [*product(_pinned_or(pin.tp, tps), _pinned_or(pin.pp, pps), _pinned_or(pin.cp, cps))]

    def _unusual_shapes(self, usual: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Return the other combinations, such as tp across nodes, for the largest spans."""
        call, spans = self.call, self.sizes[-THOROUGH_SPANS:].tolist()
        factors = sorted({factor for size in spans for factor in divisors(size, size)})
        shapes = self._shapes(
            [tp for tp in factors if call.model.heads % tp == 0],
            [pp for pp in factors if pp <= call.model.layers + 2],
            [cp for cp in factors if cp == 1 or call.seq_len % (2 * cp) == 0],
        )
        return sorted({shape for shape in shapes if prod(shape) <= spans[-1]} - set(usual))

    def _followed(self, leader: Layouts) -> Layouts:
        keep = np.isin(leader.gpus, self.sizes)
        for key in DEGREE_KEYS:
            if pinned := getattr(self.pin, key):
                keep &= getattr(leader, key) == pinned
        degrees = np.stack([getattr(leader, key)[keep] for key in DEGREE_KEYS])
        degrees = degrees[:, np.lexsort(degrees)]
        distinct = degrees[:, np.diff(degrees, prepend=0).any(axis=0)]
        return Layouts.with_defaults(**dict(zip(DEGREE_KEYS, distinct, strict=True)))

    def _depths(self) -> list[int]:
        """Return pipeline depths: short ones, and those that shorten the longest stage."""
        layers, cluster = self.call.model.layers, self.cluster
        deepest = layers
        if self.call.kind != "train":
            node_bytes = cluster.device.memory_bytes * cluster.gpus_per_node
            deepest = min(layers, max(8, ceil(8 * self.call.model.parameters / node_bytes)))
        return [
            pp
            for pp in range(1, deepest + 1)
            if pp <= 8 or cluster.gpus % pp == 0 or ceil(layers / pp) < ceil(layers / (pp - 1))
        ]

    @property
    def _step_batch(self) -> int:
        return max(self.call.global_batch // self.call.minibatches, 1)

    def settings(self, of_degrees: Layouts | None = None) -> list[Settings]:
        """Return the usual combinations of settings, those that are usually fast first.

        Given `of_degrees`, it returns every vpp and micro-batch that those could train with.
        """
        call, vpps = self.call, [1]
        most = max(MAX_MICRO_BATCH_TOKENS // call.seq_len, 1)
        if call.in_rl_step and call.kind == "train":
            # Uneven lengths even out in large micro-batches, which tp and cp make room for.
            most = max(MAX_RL_MICRO_BATCH_TOKENS // call.mean_tokens, most)
        if of_degrees is not None:
            shallowest = of_degrees.pp[of_degrees.pp > 1].min(initial=call.model.layers)
            vpps = list(range(1, ceil(call.model.layers / shallowest) + 1))
            sequences = self._step_batch // int(of_degrees.dp.min())
            sizes = divisors(self._step_batch, min(max(sequences, 1), MOST_SEQUENCES))
        elif call.kind == "train":
            vpps = [v for v in range(1, 9) if v in (1, 2, 4) or call.model.layers % v == 0]
            # Long sequences are cut by tp and cp, which leaves room for a few of them.
            sizes = divisors(self._step_batch, max(most, 4) if self.thorough else most)
            if len(sizes) > 8:
                sizes = [size for size in sizes if size < 8 or size & size - 1 == 0]
            # Under ZeRO 3, a rank's whole batch in one pass gathers the weights least often.
            whole, rest = divmod(self._step_batch, int(self.sizes[-1]))
            if self.thorough and not rest and whole <= MOST_SEQUENCES:
                sizes = sorted({*sizes, whole})
        else:
            sizes = _doubling(most) if call.kind == "inference" else list(WAVES)
        if call.token_budget:
            sizes = [1]
        return enumerate_settings(call.kind, self.pin.given, vpp=vpps, micro_batch=sizes)

    def memory_order(self, settings: Settings) -> tuple[int, ...]:
        """Return a sort key that puts the settings which need least memory first."""
        x = as_numbers(settings)
        size = -x["micro_batch"] if self._in_waves else x["micro_batch"]
        return -x["zero"], -x["recompute"], size, x["vpp"]

    @property
    def _in_waves(self) -> bool:
        return self.call.kind == "generate" and self.pin.micro_batch is None

    def apply(self, degrees: Layouts, settings: Sequence[Settings]) -> tuple[Layouts, Mask]:
        """Return all degrees with each of the settings in turn, and which are worth proposing."""
        columns = {key: np.tile(getattr(degrees, key), len(settings)) for key in DEGREE_KEYS}
        for key, values in as_columns(settings, keys=settings[0]).items():
            columns[key] = values.repeat(len(degrees))
        x = Layouts(**columns)
        sequences = np.tile(-(-self._step_batch // degrees.dp), len(settings))
        worth = np.ones(len(x), np.bool_)
        if self._in_waves:
            waves = x.micro_batch
            x = replace(x, micro_batch=-(-sequences // waves))
            # More waves are of use only if they make each wave smaller.
            fewer_waves = np.take(WAVES, np.searchsorted(WAVES, waves) - 1)
            worth = (waves == 1) | (x.micro_batch < -(-sequences // fewer_waves))
        elif self.pin.micro_batch is None:
            worth = x.micro_batch <= sequences
        if self.pin.vpp is None and x.vpp.max(initial=1) > 1:
            # The interleaved schedule takes micro-batches in groups of pp.
            worth &= (x.vpp == 1) | ((x.pp > 1) & (sequences % (x.micro_batch * x.pp) == 0))
        return x, worth


def _pinned_or(pinned: int | None, usual: Iterable[int]) -> list[int]:
    return list(usual) if pinned is None else [pinned]


def _doubling(most: int) -> list[int]:
    return [1 << power for power in range(max(most, 1).bit_length())]
