"""Runs that were measured or are asked about, and their estimates, all at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import chain, product

import numpy as np

from meshwright.cost.case import Case, Degrees, Hardware, Shape, Work
from meshwright.cost.columns import Floats, stack, take, total
from meshwright.cost.constants import Constants, Factors
from meshwright.cost.estimate import evaluate
from meshwright.cost.frameworks import FRAMEWORKS, Traits, framework_key
from meshwright.cost.memory import usable
from meshwright.cost.profile import Profile, constants_for
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.layout import RECOMPUTE, Ints, Layout, Mask, Recompute

MOST_CHUNKS = 8
LARGEST_MICRO_BATCH = 64
# A tuned run recomputes only as many of its layers as it must.
_RECOMPUTE_CHOICES: tuple[tuple[Recompute, float], ...] = (
    ("none", 1),
    ("selective", 1),
    ("full", 0.25),
    ("full", 0.5),
    ("full", 1),
)


@dataclass(frozen=True)
class Observation:
    """One call in one layout, with whatever was measured of it."""

    id: str
    call: Call
    cluster: Cluster
    layout: Layout
    framework: str = ""
    switches: tuple[tuple[str, float], ...] = ()
    """Overrides of the framework's `Traits`."""
    open: tuple[str, ...] = ()
    """Of micro_batch, vpp and recompute, those that are not known."""
    ran: bool | None = None
    """False if it ran out of memory, None if nobody has tried."""
    time_s: float | None = None
    allocated_bytes: float | None = None
    reserved_bytes: float | None = None
    source: str = ""
    """Who measured it. Only the fit of the shipped constants looks, to weigh sources equally."""

    @property
    def framework_key(self) -> str:
        return framework_key(self.framework, self.call.kind)


@dataclass(frozen=True)
class Predictions:
    """The last axis runs over observations."""

    time_s: Floats
    allocated_bytes: Floats
    reserved_bytes: Floats
    usable_bytes: Floats

    @property
    def fits(self) -> Mask:
        return self.reserved_bytes <= self.usable_bytes


_shape = lru_cache(maxsize=1024)(Shape.of)
_hardware = lru_cache(maxsize=1024)(Hardware.of)


@lru_cache(maxsize=1024)
def _traits(key: str, switches: tuple[tuple[str, float], ...]) -> Traits:
    return replace(FRAMEWORKS[key], **dict(switches))


def _degrees(layout: Layout) -> Degrees:
    return Degrees(**vars(layout) | {"recompute": RECOMPUTE.index(layout.recompute)})


def _stacked_case(
    rows: Sequence[Observation], profile: Profile | None, base: Factors | None
) -> Case:
    keys = [(row.cluster.device, row.framework_key) for row in rows]
    in_force = {key: constants_for(*key, profile, base) for key in set(keys)}
    return Case(
        stack([_shape(row.call.model, row.call.scalar_head) for row in rows]),
        stack([_hardware(row.cluster, row.call.dtype) for row in rows]),
        stack([Work.of(row.call) for row in rows]),
        stack([_degrees(row.layout) for row in rows]),
        stack([_traits(row.framework_key, row.switches) for row in rows]),
        stack([in_force[key] for key in keys]),
    )


def _rows_of(case: Case, index: Ints) -> Case:
    return Case(*(take(getattr(case, field.name), index) for field in fields(Case)))


def _predict(case: Case, generates: bool) -> Predictions:
    parts, memory = evaluate(case, generates)
    return Predictions(total(parts), memory.allocated, memory.reserved, usable(case.hardware))


class Stacked:
    """Observations as columns, ready to be estimated under any constants."""

    def __init__(
        self,
        observations: Sequence[Observation],
        profile: Profile | None = None,
        base: Factors | None = None,
    ) -> None:
        case = _stacked_case(observations, profile, base)
        self.constants = case.constants
        generates = np.array([row.call.kind == "generate" for row in observations])
        self._groups = [
            (wanted, index, _rows_of(case, index))
            for wanted in (False, True)
            if len(index := np.flatnonzero(generates == wanted))
        ]

    def predict(self, constants: Constants | None = None) -> Predictions:
        """Return the estimates. `constants` may have a leading axis, which the result keeps."""
        constants = constants or self.constants
        out = np.zeros((4, *np.broadcast_shapes(*map(np.shape, vars(constants).values()))))
        for generates, index, case in self._groups:
            found = _predict(replace(case, constants=take(constants, index)), generates)
            for whole, column in zip(out, vars(found).values(), strict=True):
                whole[..., index] = column
        return Predictions(*out)


def settle(observations: Sequence[Observation], base: Factors | None = None) -> list[Observation]:
    """Fill in what is open as whoever tuned the run would: with the fastest choice that fits."""
    settled = list(observations)
    unsettled = [index for index, row in enumerate(settled) if row.open]
    # In batches, so that memory does not grow with the rows times their choices.
    for start in range(0, len(unsettled), 100):
        batch = unsettled[start : start + 100]
        for index, row in zip(batch, _tuned([settled[i] for i in batch], base), strict=True):
            settled[index] = row
    return settled


def _tuned(rows: Sequence[Observation], base: Factors | None) -> Iterator[Observation]:
    choices = [_choices(row) for row in rows]
    counts = [len(each) for each in choices]
    size, vpp, recompute, share = np.array(list(chain.from_iterable(choices))).T
    case = _rows_of(_stacked_case(rows, None, base), np.repeat(np.arange(len(rows)), counts))
    degrees = replace(case.degrees, micro_batch=size, vpp=vpp, recompute=recompute)
    case = replace(case, degrees=degrees, traits=replace(case.traits, recomputed=share))
    found = _predict(case, generates=False)
    ranks = np.split(preference(found.fits, found.time_s, found.reserved_bytes), np.cumsum(counts))
    for row, own, rank in zip(rows, choices, ranks, strict=False):
        size, vpp, recompute, share = own[np.argmin(rank)]
        layout = replace(row.layout, micro_batch=size, vpp=vpp, recompute=RECOMPUTE[recompute])
        yield replace(row, layout=layout, switches=(*row.switches, ("recomputed", share)), open=())


def preference(fits: Mask, time_s: Floats, reserved_bytes: Floats) -> Floats:
    """Return a key that is least for the fastest that fits or, if none does, for the smallest."""
    return np.where(fits, -1 / time_s, reserved_bytes)


def _choices(row: Observation) -> list[tuple[int, int, int, float]]:
    x, call = row.layout, row.call
    sequences = -(-call.global_batch // (x.dp * call.minibatches))
    sizes = [n for n in range(1, min(sequences, LARGEST_MICRO_BATCH) + 1) if sequences % n == 0]
    layers = -(-call.model.layers // x.pp)
    chunks = [n for n in range(1, MOST_CHUNKS + 1) if layers % n == 0]
    return [
        (size, vpp, RECOMPUTE.index(recompute), share)
        for size, vpp, (recompute, share) in product(
            sizes if "micro_batch" in row.open else [x.micro_batch],
            chunks if "vpp" in row.open else [x.vpp],
            _RECOMPUTE_CHOICES if "recompute" in row.open else [(x.recompute, 1.0)],
        )
        # Interleaving needs at least one round of micro-batches.
        if "vpp" not in row.open or vpp == 1 or sequences >= size * x.pp
    ]
