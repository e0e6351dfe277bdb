"""The ways in which a regime lets an RL job's calls share GPUs."""

from dataclasses import replace

from meshwright.base.errors import InputError
from meshwright.cost.rl.engines import rl_traits
from meshwright.cost.rl_step import actor_of
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.options import Regime
from meshwright.spec.regimes import REGIMES, lacking_regime
from meshwright.spec.space import Group, Space

_ONLY_IN_RL_ENGINES = {"oversample": 1, "reward_s": 0, "turns": 1, "tool_s": 0}


def call_groups(flow: Flow) -> tuple[Group, Group, Group]:
    """Return the names of the calls in the training processes, the rollout and a reward server."""
    generators = tuple(call.name for call in flow.calls if call.kind == "generate")
    scorers = tuple(c.name for c in flow.calls if c.weights == "reward" and c.kind == "inference")
    trainers = tuple(c.name for c in flow.calls if c.name not in (*generators, *scorers))
    return trainers, generators, scorers


def shares_gpus(flow: Flow, arrangement: tuple[Group, ...]) -> bool:
    """Whether an arrangement has the rollout on the actor's GPUs."""
    own = next(group for group in arrangement if actor_of(flow).name in group)
    return any(flow.call(name).kind == "generate" for name in own)


def names_regime(job: Job) -> bool:
    """Whether a job's options, and not only its flow, ask for a regime."""
    return bool(job.regime or job.rollout_gpus or job.staleness or job.partial_rollout)


def arranged(job: Job, flow: Flow, space: Space) -> Space:
    """Return the part of `space` that the job's regime leaves. Raise if the engine lacks that."""
    if not flow.calls[0].in_rl_step:
        return space
    has_servers = rl_traits(space.framework, flow.calls[0], job.cluster) is not None
    engine = space.engine or "this framework"
    for name, default in _ONLY_IN_RL_ENGINES.items():
        if not has_servers and getattr(job, name) != default:
            raise InputError(f"{engine} cannot be planned with {name}", remedy="Leave it out.")
    if has_servers and not space.engine:
        space = replace(space, may_offload_trainer=True)
    if not (flow.regime and names_regime(job)):
        return space
    regimes = regimes_of(flow, space, has_servers)
    if flow.regime not in regimes:
        raise lacking_regime(engine, flow.regime, regimes)
    ways = space.arrangements or _usual_arrangements(flow)
    kept = tuple(way for way in ways if shares_gpus(flow, way) == (flow.regime == "colocated"))
    if not kept:
        raise lacking_regime(engine, flow.regime, [r for r in regimes if r != flow.regime])
    return replace(space, arrangements=kept)


def regimes_of(flow: Flow, space: Space, has_servers: bool) -> tuple[Regime, ...]:
    """Return the regimes that a flow can be planned in. A written flow has its own order."""
    if space.regimes:
        return space.regimes
    if flow.name == "custom":
        return "colocated", "split"
    return REGIMES if has_servers else ("colocated", "split", "one-step-off")


def _usual_arrangements(flow: Flow) -> tuple[tuple[Group, ...], ...]:
    trainers, generators, scorers = call_groups(flow)
    return (trainers + generators + scorers,), (trainers, generators + scorers)


def has_own_search(job: Job, flow: Flow, space: Space) -> bool:
    """Whether the job's only choices are the layouts and one split of the GPUs."""
    has_servers = rl_traits(space.framework, flow.calls[0], job.cluster) is not None
    return has_servers and bool(space.arrangements) and flow.name != "custom"
