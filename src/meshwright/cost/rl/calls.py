"""One call of an RL step under many layouts, as an RL engine runs it."""

from dataclasses import replace

import numpy as np

from meshwright.cost.call_setup import Hardware
from meshwright.cost.columns import Floats, Num, total
from meshwright.cost.layouts import Layouts, Mask
from meshwright.cost.memory import usable
from meshwright.cost.results import Estimates
from meshwright.cost.rl.constants import factor_on
from meshwright.cost.rl.engines import RLTraits
from meshwright.cost.rl.rollout import rollout_estimate
from meshwright.cost.rl.trainer import PlainEstimator, TrainerCosts, phase_of
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.profile import Profile


def estimate_rl_call(
    call: Call,
    cluster: Cluster,
    layouts: Layouts,
    engine: RLTraits,
    profile: Profile | None,
    plain: PlainEstimator,
) -> Estimates:
    """Return a call's cost under each layout, with all that the engine does around it.

    The actor's training call includes its own scoring pass and the weight sync.
    """
    if call.kind == "generate":
        found = rollout_estimate(call, layouts, engine, engine.server, plain)
    else:
        found = _by_backend(call, cluster, layouts, engine, plain)
    shape = f"{call.model.layers}x{call.model.hidden}"
    terms = tuple(
        term._replace(seconds=term.seconds * factor_on(term, engine.name, cluster.device, profile))
        for term in (each._replace(shape=shape) for each in found.terms)
    )
    zeros = np.zeros(len(layouts))
    time_parts: dict[str, Floats] = {}
    for term in terms:
        part = "scoring_pass" if call.kind == "train" and term.phase == "logprob_s" else term.part
        time_parts[part] = time_parts.get(part, zeros) + term.seconds
    reserved = zeros + total(found.memory_parts)
    return replace(
        found,
        time_s=zeros + total(time_parts),
        active_bytes=reserved - found.static_bytes,
        allocated_bytes=reserved - found.memory_parts.get("fragmentation", 0.0),
        reserved_bytes=reserved,
        fits=reserved <= int(usable(Hardware.of(cluster, call.dtype))),
        time_parts=time_parts,
        terms=terms,
    )


def _by_backend(
    call: Call, cluster: Cluster, layouts: Layouts, engine: RLTraits, plain: PlainEstimator
) -> Estimates:
    """Price the layouts at ZeRO 3 as FSDP runs them, and the others as Megatron does."""
    sharded = layouts.zero == 3
    backends = engine.sharded_trainer, engine.trainer
    if phase_of(call) == "reward_s":
        backends = engine.server, engine.server
    with_fsdp, with_megatron = (TrainerCosts(engine, cluster, name, plain) for name in backends)
    if sharded.all() or backends[0] == backends[1]:
        return with_fsdp.estimate(call, layouts)
    if not sharded.any():
        return with_megatron.estimate(call, layouts)
    first = with_fsdp.estimate(call, layouts.take(sharded))
    second = with_megatron.estimate(call, layouts.take(~sharded))

    def merged(a: dict[str, Floats], b: dict[str, Floats]) -> dict[str, Floats]:
        return {name: _interleaved(sharded, a.get(name, 0.0), b.get(name, 0.0)) for name in a | b}

    return replace(
        first,
        static_bytes=_interleaved(sharded, first.static_bytes, second.static_bytes),
        memory_parts=merged(first.memory_parts, second.memory_parts),
        host_parts=merged(first.host_parts, second.host_parts),
        terms=(
            *(t._replace(seconds=_interleaved(sharded, t.seconds, 0.0)) for t in first.terms),
            *(t._replace(seconds=_interleaved(sharded, 0.0, t.seconds)) for t in second.terms),
        ),
    )


def _interleaved(rows: Mask, inside: Num, outside: Num) -> Floats:
    whole = np.empty(len(rows))
    whole[rows], whole[~rows] = inside, outside
    return whole
