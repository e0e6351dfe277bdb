"""A whole RL step in given layouts: its phases, its time and its memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from meshwright.cost.columns import Num
from meshwright.cost.estimate import estimate, usable_bytes
from meshwright.cost.host_memory import usable_host_bytes
from meshwright.cost.layouts import Layouts
from meshwright.cost.results import Term
from meshwright.cost.rl.regimes import ROLLOUT_PHASES, step_seconds
from meshwright.cost.rl.trainer import phase_of
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.options import Regime
from meshwright.spec.placement import Placement
from meshwright.spec.profile import Profile
from meshwright.spec.rl_constants import PHASES


@dataclass(frozen=True)
class RLStep:
    """The estimate of one step of an RL job."""

    flow: Flow
    """The job's flow, with its regime filled in."""
    cluster: Cluster
    calls: dict[str, Placement]
    """Each call's placement, with its costs."""
    terms: tuple[Term, ...]
    """The addends of the phases, each a plain number."""
    host_bytes: int
    """What the calls keep in the host memory of the fullest node."""
    allocated_bytes: int
    """The peak of the actor's training call, without the allocator's gaps."""

    @property
    def regime(self) -> Regime:
        return self.flow.regime or "colocated"

    @property
    def phases(self) -> dict[str, float]:
        """The seconds of each of `PHASES`. In an asynchronous regime some of them overlap."""
        return {phase: float(seconds) for phase, seconds in phase_seconds(self.terms).items()}

    @property
    def step_s(self) -> float:
        return float(whole_step_seconds(actor_of(self.flow), self.phases))

    @property
    def peak_bytes(self) -> int:
        """The peak of the fullest GPU."""
        placed = self.calls.values()
        shares = ([p for p in placed if first.first_gpu in p.span] for first in placed)
        return max(
            sum(p.static_bytes for p in here) + max(p.active_bytes for p in here) for here in shares
        )

    @property
    def fits(self) -> bool:
        """The best guess, for the GPUs and for their hosts."""
        on_host = self.host_bytes <= usable_host_bytes(self.cluster)
        return on_host and self.peak_bytes <= usable_bytes(self.cluster)


def actor_of(flow: Flow) -> Call:
    """Return the call that trains the model which generates."""
    sources = (call.weights_from for call in flow.calls if call.kind == "generate")
    trainers = (call.name for call in flow.calls if call.kind == "train")
    return flow.call(next(filter(None, sources), None) or next(trainers))


def phase_seconds(terms: Iterable[Term]) -> dict[str, Num]:
    phases: dict[str, Num] = dict.fromkeys(PHASES, 0.0)
    for term in terms:
        phases[term.phase] = phases[term.phase] + term.seconds
    return phases


def whole_step_seconds(actor: Call, phases: Mapping[str, Num]) -> Num:
    rollout_s = sum(phases[phase] for phase in ROLLOUT_PHASES)
    trainers_s = sum(phases[p] for p in PHASES if p not in (*ROLLOUT_PHASES, "sync_s"))
    return step_seconds(actor, rollout_s, trainers_s, phases["sync_s"])


def with_regime(flow: Flow, placements: Mapping[str, Placement]) -> Flow:
    """Return the flow with the regime that it states, or else that its placements show."""
    trainer = placements[actor_of(flow).name].span
    generators = (placements[call.name].span for call in flow.calls if call.kind == "generate")
    shared = any(span.start in trainer or trainer.start in span for span in generators)
    return flow.with_options(regime=flow.regime or ("colocated" if shared else "split"))


def estimate_step(
    flow: Flow,
    cluster: Cluster,
    placements: Mapping[str, Placement],
    *,
    framework: str = "",
    profile: Profile | None = None,
) -> RLStep:
    """Return the estimate of an RL flow whose calls are placed. It applies no layout rule."""
    flow = with_regime(flow, placements)
    calls, on_host, allocated, terms = {}, {}, {}, list[Term]()
    for call in flow.calls:
        placed = placements[call.name]
        one = Layouts.of([placed.layout])
        found = estimate(call, cluster, one, profile=profile, framework=framework)
        own = found.terms or [Term(phase_of(call), "", "", "", found.time_s)]
        terms += [t._replace(seconds=float((t.seconds + 0 * found.time_s)[0])) for t in own]
        on_host[call.name] = float(found.host_bytes[0])
        allocated[call.name] = int(found.allocated_bytes[0])
        calls[call.name] = replace(
            placed,
            time_us=round(found.time_s[0] * 1e6),
            static_bytes=int(found.static_bytes[0]),
            active_bytes=int(found.active_bytes[0]),
        )
    host_bytes = _fullest_host_bytes(cluster, calls, on_host)
    return RLStep(flow, cluster, calls, tuple(terms), host_bytes, allocated[actor_of(flow).name])


def _fullest_host_bytes(
    cluster: Cluster, calls: Mapping[str, Placement], rank_bytes: Mapping[str, float]
) -> int:
    node = cluster.gpus_per_node
    nodes = {gpu // node for placed in calls.values() for gpu in (placed.span[0], placed.span[-1])}

    def held(first: int) -> float:
        ranks = {
            n: min(p.span.stop, first + node) - max(p.first_gpu, first) for n, p in calls.items()
        }
        return sum(max(ranks[name], 0) * size for name, size in rank_bytes.items())

    return int(max(held(index * node) for index in nodes))
