"""One call's time and memory under many layouts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np

from meshwright.cost.call_setup import CallSetup, CallWork, FloatLayouts, Hardware
from meshwright.cost.columns import Floats, Num, Parts, take, total
from meshwright.cost.constants import constants_for
from meshwright.cost.frameworks import FRAMEWORKS, key_for_call, serves_beside_rank
from meshwright.cost.generation import generation
from meshwright.cost.layouts import Ints, Layouts
from meshwright.cost.memory import PeakMemory, training_memory, usable
from meshwright.cost.results import Estimates as Estimates
from meshwright.cost.rl.calls import estimate_rl_call
from meshwright.cost.rl.engines import rl_traits
from meshwright.cost.stages import Stage, critical_stages, model_parts, stacked_stages
from meshwright.cost.training import training_time
from meshwright.cost.tuning import tuned_traits
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.layout import LAYOUT_KEYS
from meshwright.spec.model import Model
from meshwright.spec.multi_token import model_with_mtp
from meshwright.spec.profile import Profile

# Columns of this many rows stay in the processor's cache.
CHUNK_ROWS = 8192


def ranked_parts(parts: Mapping[str, Floats], kind: type) -> dict[str, Any]:
    """Return the first layout's parts as plain numbers, the largest first and without zeros."""
    values = sorted(parts.items(), key=lambda part: -part[1][0])
    return {name: kind(value[0]) for name, value in values if value[0] > 0}


def usable_bytes(cluster: Cluster) -> int:
    """Return the best guess at what the calls on one device may reserve."""
    return int(usable(Hardware.of(cluster, "bf16")))


def estimate(
    call: Call,
    cluster: Cluster,
    layouts: Layouts,
    *,
    profile: Profile | None = None,
    framework: str = "",
    switches: Mapping[str, Any] | None = None,
) -> Estimates:
    """Return a call's predicted time and memory in many layouts at once, as arrays.

    The call is taken to start at a node's first GPU. `switches` override the framework's `Traits`,
    such as `etp`.
    """
    plain = partial(_estimate_alone, cluster=cluster, profile=profile, switches=switches)
    if engine := rl_traits(framework, call, cluster):
        return estimate_rl_call(call, cluster, layouts, engine, profile, plain)
    return plain(call, layouts, framework)


def _estimate_alone(
    call: Call,
    layouts: Layouts,
    framework: str,
    *,
    cluster: Cluster,
    profile: Profile | None,
    switches: Mapping[str, Any] | None,
) -> Estimates:
    """Return the cost of the call's own passes, without what an RL engine does around them."""
    count = len(layouts)
    times: dict[str, Floats] = {}
    sizes: dict[str, Floats] = {}
    offloaded: dict[str, Floats] = {}
    static = np.zeros(count)
    for start in range(0, count, CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        setup = call_setup(
            call, cluster, layouts, rows, profile=profile, framework=framework, switches=switches
        )
        parts, memory = evaluate(setup, call.kind == "generate")
        static[rows] = memory.static
        for whole, chunk in ((times, parts), (sizes, memory.parts), (offloaded, memory.host)):
            for name, value in chunk.items():
                if name not in whole:
                    whole[name] = np.zeros(count)
                whole[name][rows] = value
    reserved = np.zeros(count) + total(sizes)
    return Estimates(
        time_s=np.zeros(count) + total(times),
        static_bytes=static,
        active_bytes=reserved - static,
        allocated_bytes=reserved - sizes.get("fragmentation", 0.0),
        reserved_bytes=reserved,
        fits=reserved <= usable_bytes(cluster),
        time_parts=times,
        memory_parts=sizes,
        host_parts=offloaded,
    )


def call_setup(
    call: Call,
    cluster: Cluster,
    layouts: Layouts,
    rows: slice = slice(None),
    *,
    profile: Profile | None = None,
    framework: str = "",
    switches: Mapping[str, Any] | None = None,
) -> CallSetup:
    """Return the inputs of the formulas, with a row for each of the `rows` of the layouts."""
    key = key_for_call(framework, call)
    traits = tuned_traits(FRAMEWORKS[key], call)
    if serves_beside_rank(framework, call):
        traits = replace(traits, own_process=True)
    traits = replace(traits, **switches) if switches else traits
    layout = FloatLayouts(*(_column(getattr(layouts, name)[rows]) for name in LAYOUT_KEYS))
    work = CallWork.of(call)
    if call.micro_batch_in_tokens:
        work = replace(work, token_budget=cast(int, layout.micro_batch))
    return CallSetup(
        model_parts(model_with_mtp(call), call.scalar_head),
        _stages(call, layouts.pp[rows], bool(traits.balanced_stages)),
        Hardware.of(cluster, call.dtype),
        work,
        layout,
        traits,
        constants_for(cluster.device, key, profile, generates=call.kind == "generate"),
    )


def _stages(call: Call, pp: Ints, balanced: bool) -> tuple[Stage, ...]:
    """Return each row's critical stages, dividing the model once for each distinct pp."""
    occurs = np.bincount(pp) > 0
    depths = tuple(np.flatnonzero(occurs).tolist())
    stages = _stages_by_depth(model_with_mtp(call), call.scalar_head, depths, balanced)
    return take(stages, (np.cumsum(occurs) - 1)[pp]) if len(depths) > 1 else stages


@lru_cache(maxsize=256)
def _stages_by_depth(
    model: Model, scalar_head: bool, depths: tuple[int, ...], balanced: bool
) -> tuple[Stage, ...]:
    return stacked_stages([critical_stages(model, scalar_head, pp, balanced) for pp in depths])


def _column(values: Ints) -> Num:
    """Return the values as floats, or as one scalar if all are equal, which is faster."""
    return np.float64(values[0]) if (values == values[0]).all() else values.astype(np.float64)


def evaluate(setup: CallSetup, generates: bool) -> tuple[Parts, PeakMemory]:
    return generation(setup) if generates else (training_time(setup), training_memory(setup))
