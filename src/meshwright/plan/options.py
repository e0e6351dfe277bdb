"""The layouts that the planner proposes for a call.

A layout has degrees (dp, tp, pp, cp, ep), which cut the work, and settings (vpp, ZeRO, micro-batch,
recompute), which trade time for memory. A pinned key takes the pin's value, however unusual.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from math import ceil

import numpy as np

from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.job import Pin
from meshwright.spec.layout import RECOMPUTE, Ints, Layouts, Mask
from meshwright.spec.rules import Rule

MIN_CP_TOKENS = 1024
MAX_MICRO_BATCH_TOKENS = 32_768
WAVES = (1, 2, 3, 4, 6, 8, 16, 64, 2**40)
"""Into how many batches generation may cut a rank's sequences; the last means one at a time."""

NO_EMPTY_STAGE = Rule(
    lambda call, _, x: x.pp * x.vpp <= call.model.layers,
    lambda call, _, x: (
        f"pp {x.pp} x vpp {x.vpp} = {x.pp * x.vpp} stages is more than the "
        f"model's {call.model.layers} layers"
    ),
)


@dataclass(frozen=True)
class Setting:
    vpp: int
    zero: int
    batching: int
    """A micro-batch or, for generation without a pinned one, a count of waves."""
    recompute: int


@dataclass(frozen=True)
class Options:
    call: Call
    cluster: Cluster
    pin: Pin
    sizes: Ints
    leader: Layouts | None = None
    """The layouts of a call whose degrees this one must take."""

    def degrees(self) -> Layouts:
        """Return every way to cut a span, with the plainest settings."""
        if self.leader and len(followed := self._followed(self.leader)):
            return followed
        model, pin = self.call.model, self.pin
        node = min(self.cluster.gpus_per_node, self.cluster.gpus)
        tps = [tp for tp in _divisors(model.heads, node) if node % tp == 0 or tp & tp - 1 == 0]
        long = self.call.kind == "train" or (
            self.call.kind == "inference" and self.call.seq_len > 8192
        )
        cps = _doubling(self.call.seq_len // MIN_CP_TOKENS if long else 1)
        shapes = np.array(
            list(product(_or(pin.tp, tps), _or(pin.pp, self._depths()), _or(pin.cp, cps)))
        )
        shape, size = np.nonzero(self.sizes % shapes.prod(axis=1, keepdims=True) == 0)
        tp, pp, cp = shapes[shape].T
        dp = self.sizes[size] // (tp * pp * cp)
        keep = np.full(len(dp), True) if pin.dp is None else dp == pin.dp
        if self.call.kind == "train" and (divides := keep & (self._step_batch % dp == 0)).any():
            keep = divides
        eps = np.array(_or(pin.ep, _divisors(max(model.experts, 1), self.cluster.gpus)))
        spread = ((dp * tp * cp)[:, None] % eps == 0) | (pin.ep is not None)
        at, ep = np.nonzero(spread & keep[:, None])
        return _plain(dp[at], tp[at], pp[at], cp[at], eps[ep])

    def _followed(self, leader: Layouts) -> Layouts:
        keys = ("dp", "tp", "pp", "cp", "ep")
        keep = np.isin(leader.gpus, self.sizes)
        for key in keys:
            if pinned := getattr(self.pin, key):
                keep &= getattr(leader, key) == pinned
        degrees = np.stack([getattr(leader, key)[keep] for key in keys])
        degrees = degrees[:, np.lexsort(degrees)]
        return _plain(*degrees[:, np.diff(degrees, prepend=0).any(axis=0)])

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

    def settings(self) -> list[Setting]:
        """Return every setting, those that are usually fast first."""
        call, pin = self.call, self.pin
        vpps, zeros, recomputes = [1], [0], [0]
        most = max(MAX_MICRO_BATCH_TOKENS // call.seq_len, 1)
        if call.kind == "train":
            vpps = [v for v in range(1, 9) if v in (1, 2, 4) or call.model.layers % v == 0]
            zeros, recomputes = [1, 2, 3, 0], [0, 1, 2]
            batchings = _divisors(self._step_batch, most)
            if len(batchings) > 8:
                batchings = [b for b in batchings if b < 8 or b & b - 1 == 0]
        elif call.kind == "inference":
            zeros, batchings = [0, 3], _doubling(most)
        else:
            batchings = list(WAVES)
        recompute = RECOMPUTE.index(pin.recompute) if pin.recompute else None
        axes = (
            (pin.vpp, vpps),
            (pin.zero, zeros),
            (pin.micro_batch, batchings),
            (recompute, recomputes),
        )
        return [Setting(*values) for values in product(*(_or(*axis) for axis in axes))]

    def thrift(self, setting: Setting) -> tuple[int, ...]:
        """Sort settings by this to put those that need least memory first."""
        batching = -setting.batching if self._in_waves else setting.batching
        return -setting.zero, -setting.recompute, batching, setting.vpp

    @property
    def _in_waves(self) -> bool:
        return self.call.kind == "generate" and self.pin.micro_batch is None

    def apply(self, degrees: Layouts, setting: Setting) -> tuple[Layouts, Mask]:
        """Return the degrees with a setting, and where that is worth proposing."""
        count = len(degrees)
        share = -(-self._step_batch // degrees.dp)
        worth = np.ones(count, np.bool_)
        micro_batch = np.full(count, setting.batching)
        if self._in_waves:
            micro_batch = -(-share // setting.batching)
            if fewer := WAVES.index(setting.batching):
                worth &= micro_batch < -(-share // WAVES[fewer - 1])
        elif self.pin.micro_batch is None:
            worth &= micro_batch <= share
        if setting.vpp > 1 and self.pin.vpp is None:
            # The interleaved schedule takes micro-batches in groups of pp.
            worth &= (degrees.pp > 1) & (share % (micro_batch * degrees.pp) == 0)
        layouts = replace(
            degrees,
            vpp=np.full(count, setting.vpp),
            zero=np.full(count, setting.zero),
            micro_batch=micro_batch,
            recompute=np.full(count, setting.recompute),
        )
        return layouts, worth


def _plain(dp: Ints, tp: Ints, pp: Ints, cp: Ints, ep: Ints) -> Layouts:
    one = np.ones_like(dp)
    return Layouts(dp, tp, pp, one, cp, ep, 0 * one, one, 0 * one)


def _or(pinned: int | None, usual: Iterable[int]) -> list[int]:
    return list(usual) if pinned is None else [pinned]


def _divisors(number: int, most: int) -> list[int]:
    return [d for d in range(1, min(number, most) + 1) if number % d == 0]


def _doubling(most: int) -> list[int]:
    return [1 << power for power in range(max(most, 1).bit_length())]
