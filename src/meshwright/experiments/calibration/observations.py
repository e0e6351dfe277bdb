"""Observations (one call in one layout, measured or not), and estimating many in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from meshwright.cost.call_setup import CallSetup, CallWork, FloatLayouts, Hardware
from meshwright.cost.columns import Floats, Num, stack, take, total
from meshwright.cost.constants import constants_for
from meshwright.cost.estimate import evaluate
from meshwright.cost.frameworks import FRAMEWORKS, Traits, key_for_call
from meshwright.cost.layouts import Mask, as_columns, as_numbers
from meshwright.cost.memory import usable
from meshwright.cost.stages import critical_stages, model_parts, stacked_stages
from meshwright.cost.tuning import tuned_traits
from meshwright.spec.cluster import Cluster
from meshwright.spec.cost_constants import Constants, Factors
from meshwright.spec.flow import Call
from meshwright.spec.layout import Layout, enumerate_settings
from meshwright.spec.multi_token import model_with_mtp
from meshwright.spec.profile import Profile

TUNED_AT_ONCE = 100
MOST_CHUNKS = 8
LARGEST_MICRO_BATCH = 64
# A tuned run fully recomputes only as many of its layers as it must.
_RECOMPUTED_SHARES = (0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 1)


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
    unknown: tuple[str, ...] = ()
    """Which of micro_batch, vpp and recompute were not given."""
    ran: bool | None = None
    """False if it ran out of memory, None if nobody has tried."""
    time_s: float | None = None
    allocated_bytes: float | None = None
    reserved_bytes: float | None = None
    source: str = ""
    """Who measured it. The fit of the shipped constants uses it to weigh sources equally."""
    dated: bool = False
    """It ran on a release of its serving engine that is much slower than today's."""

    @property
    def framework_key(self) -> str:
        return key_for_call(self.framework, self.call)


@dataclass(frozen=True)
class Predictions:
    """Estimates as arrays, whose last axis has one entry for each observation."""

    time_s: Floats
    allocated_bytes: Floats
    reserved_bytes: Floats
    usable_bytes: Floats

    @property
    def fits(self) -> Mask:
        return self.reserved_bytes <= self.usable_bytes


_hardware = lru_cache(maxsize=1024)(Hardware.of)


@lru_cache(maxsize=1024)
def _traits(key: str, switches: tuple[tuple[str, Any], ...]) -> Traits:
    return replace(FRAMEWORKS[key], **dict(switches))


def _groups(rows: Sequence[Observation]) -> list[list[int]]:
    """Return the positions of the rows that one pass of the formulas can estimate together."""
    groups: dict[object, list[int]] = {}
    for index, row in enumerate(rows):
        structure = model_parts(model_with_mtp(row.call), row.call.scalar_head).structure
        groups.setdefault((structure, row.call.kind == "generate"), []).append(index)
    return list(groups.values())


def _constants(
    rows: Sequence[Observation], profile: Profile | None, base: Factors | None
) -> Constants:
    keys = [
        (row.cluster.device, row.framework_key, row.call.kind == "generate", row.dated)
        for row in rows
    ]
    in_force = {key: constants_for(*key[:2], profile, base, *key[2:]) for key in set(keys)}
    return stack([in_force[key] for key in keys])


def _stacked_setup(rows: Sequence[Observation], constants: Constants) -> CallSetup:
    traits = [tuned_traits(_traits(row.framework_key, row.switches), row.call) for row in rows]
    pipelines = [
        critical_stages(model_with_mtp(row.call), row.call.scalar_head, row.layout.pp, balanced)
        for row, balanced in zip(rows, (bool(t.balanced_stages) for t in traits), strict=True)
    ]
    return CallSetup(
        stack([model_parts(model_with_mtp(row.call), row.call.scalar_head) for row in rows]),
        stacked_stages(pipelines),
        stack([_hardware(row.cluster, row.call.dtype) for row in rows]),
        CallWork.stacked([row.call for row in rows]),
        stack([FloatLayouts(**as_numbers(vars(row.layout))) for row in rows]),
        stack(traits),
        constants,
    )


def _predict(setup: CallSetup, generates: bool) -> tuple[Num, Num, Num, Num]:
    """Return the fields of `Predictions`."""
    parts, memory = evaluate(setup, generates)
    return total(parts), memory.allocated, memory.reserved, usable(setup.hardware)


class RunColumns:
    """Observations as columns, ready to be estimated under any constants."""

    def __init__(
        self,
        observations: Sequence[Observation],
        profile: Profile | None = None,
        base: Factors | None = None,
    ) -> None:
        self.constants = _constants(observations, profile, base)
        self._count = len(observations)
        self._groups = []
        for group in _groups(observations):
            rows = [observations[index] for index in group]
            setup = _stacked_setup(rows, self.constants)
            self._groups.append((np.array(group), setup, rows[0].call.kind == "generate"))

    def predict(self, constants: Constants | None = None) -> Predictions:
        """Return the estimates. `constants` may have a leading axis, which the result keeps."""
        constants = constants or self.constants
        shape = np.broadcast_shapes(self._count, *map(np.shape, vars(constants).values()))
        out = [np.zeros(shape) for _ in fields(Predictions)]
        for index, setup, generates in self._groups:
            found = _predict(replace(setup, constants=take(constants, index)), generates)
            for whole, column in zip(out, found, strict=True):
                whole[..., index] = column
        return Predictions(*out)


def fill_unknowns(
    observations: Sequence[Observation], base: Factors | None = None
) -> list[Observation]:
    """Complete each layout with the fastest choice that fits, as a tuned run would have."""
    filled = list(observations)
    incomplete = [index for index, row in enumerate(filled) if row.unknown]
    for group in _groups([filled[index] for index in incomplete]):
        # In batches, so that memory does not grow with the rows times their choices.
        for start in range(0, len(group), TUNED_AT_ONCE):
            batch = [incomplete[index] for index in group[start : start + TUNED_AT_ONCE]]
            for index, row in zip(batch, _tuned([filled[i] for i in batch], base), strict=True):
                filled[index] = row
    return filled


def _tuned(rows: Sequence[Observation], base: Factors | None) -> Iterator[Observation]:
    choices = [_choices(row) for row in rows]
    counts = [len(each) for each in choices]
    settings, shares = zip(*chain.from_iterable(choices), strict=True)
    setup = _stacked_setup(rows, _constants(rows, None, base))
    setup = take(setup, np.repeat(np.arange(len(rows)), counts))
    columns: dict[str, Any] = as_columns(settings, keys=settings[0])
    degrees = replace(setup.layout, **columns)
    setup = replace(
        setup, layout=degrees, traits=replace(setup.traits, recomputed=np.array(shares))
    )
    found = Predictions(*map(np.asarray, _predict(setup, generates=False)))
    # Least for the fastest choice that fits or, if none does, for the smallest.
    preference = np.where(found.fits, -1 / found.time_s, found.reserved_bytes)
    for row, own, rank in zip(rows, choices, np.split(preference, np.cumsum(counts)), strict=False):
        setting, share = own[np.argmin(rank)]
        layout = replace(row.layout, **setting)
        yield replace(
            row, layout=layout, switches=(*row.switches, ("recomputed", share)), unknown=()
        )


def _choices(row: Observation) -> list[tuple[dict[str, Any], float]]:
    """Return the settings that a run may have had, each with the share of layers it recomputes."""
    x, call = row.layout, row.call
    sequences = -(-call.global_batch // (x.dp * call.minibatches))
    sizes = [n for n in range(1, min(sequences, LARGEST_MICRO_BATCH) + 1) if sequences % n == 0]
    layers = -(-call.model.layers // x.pp)
    chunks = [n for n in range(1, MOST_CHUNKS + 1) if layers % n == 0]
    known = {key: value for key, value in vars(x).items() if key not in row.unknown}
    shares = {"full": _RECOMPUTED_SHARES} if "recompute" in row.unknown else {}
    return [
        (setting, share)
        for setting in enumerate_settings("train", known, micro_batch=sizes, vpp=chunks)
        # Interleaving needs at least one round of micro-batches.
        if "vpp" in known or setting["vpp"] == 1 or sequences >= setting["micro_batch"] * x.pp
        for share in shares.get(setting["recompute"], (1,))
    ]
