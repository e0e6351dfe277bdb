"""The fastest layouts and split of GPUs for an RL job, by branch and bound on the trainers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from meshwright.cost.columns import Floats
from meshwright.cost.layouts import Ints
from meshwright.cost.rl.regimes import step_seconds
from meshwright.cost.rl_step import actor_of
from meshwright.plan.rl.arrangements import call_groups, shares_gpus
from meshwright.plan.rl.servers import ServerGroup, Servers
from meshwright.plan.rl.trainers import TrainerChoices, TrainerGroup
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.placement import Placement
from meshwright.spec.profile import Profile
from meshwright.spec.regimes import ASYNCHRONOUS
from meshwright.spec.space import Group, Space

TOLERANCE = 0.005
"""So much of a step's time is given up for a trainer that is simpler or needs less memory."""
_HIDDEN_TOLERANCE = 0.05
"""So much of its own time, if it runs beside the rollout."""
_FIRST_ROUND, _GROWTH = 24, 8
"""The shardings that are tried first, and the factor by which each later round tries more."""


@dataclass(frozen=True)
class Candidate:
    """One way to run the step."""

    step_s: float
    trainer_s: float
    trainer_bytes: float
    flow: Flow
    token_budget: int
    placements: dict[str, Placement]


@dataclass
class Variant:
    """One arrangement of the calls, with the trainer asleep between its turns or not."""

    flow: Flow
    trainers: TrainerGroup
    shared: list[ServerGroup]
    """The servers on the trainers' GPUs."""
    apart: list[list[ServerGroup]]
    """The servers on each later span."""
    last_resort: bool = False
    """Whether it is searched only if no other has a plan."""

    def bounds(self, servers: Servers) -> tuple[Floats, Floats]:
        """Return the least step time of each sharding, and the least rollout by trainer GPUs."""
        seconds, sync_s, least_bytes = self.trainers.bounds
        gpus = self.trainers.shardings.gpus
        possible = least_bytes <= servers.ceiling
        rollout_s = np.full(gpus.max() + 1, np.inf)
        if not self.trainers.searches[0].pin.first_gpu:
            for size in np.unique(gpus[possible]).tolist():
                rollout_s[size] = servers.least_seconds(size)
        possible &= np.isfinite(rollout_s[gpus])
        bounds = np.full(len(gpus), np.inf)
        parts = rollout_s[gpus][possible], seconds[possible], sync_s[possible]
        bounds[possible] = step_seconds(actor_of(self.flow), *parts)
        return bounds, rollout_s


class RLSearch:
    """The search for one job in one regime, or in the synchronous ones."""

    def __init__(self, job: Job, flow: Flow, space: Space, profile: Profile | None) -> None:
        self.job, self.space, self.profile = job, space, profile
        self._trainers: dict[bool, tuple[TrainerGroup, TrainerGroup]] = {}
        self._groups: dict[tuple[Group, str | None], ServerGroup] = {}
        self.variants = [each for way in space.arrangements for each in self._variants(flow, way)]

    def _variants(self, flow: Flow, arrangement: tuple[Group, ...]) -> Iterator[Variant]:
        colocated = shares_gpus(flow, arrangement)
        flow = flow.with_options(regime=flow.regime or ("colocated" if colocated else "split"))
        trainers, *served = call_groups(flow)
        shared, *apart = (
            [self._servers(flow, names) for names in served if names and names[0] in span]
            for span in arrangement
        )
        actor = actor_of(flow)
        # Whether a reward model has GPUs of its own changes nothing for the trainers.
        if colocated not in self._trainers:
            calls = sorted(map(flow.call, trainers), key=lambda call: call.name != actor.name)
            awake = TrainerGroup(calls, self.job, self.space, self.profile)
            self._trainers[colocated] = awake, awake.asleep()
        awake, asleep = self._trainers[colocated]
        yield Variant(flow, awake, shared, apart)
        takes_turns = colocated or sum(call.kind == "train" for call in flow.calls) > 1
        if takes_turns and actor.offload_trainer is None and self.space.may_offload_trainer:
            flow = flow.with_options(offload_trainer=True)
            yield Variant(flow, asleep, shared, apart, last_resort=not colocated)

    def _servers(self, flow: Flow, names: Group) -> ServerGroup:
        if (key := (names, flow.regime)) not in self._groups:
            calls = [flow.call(name) for name in names]
            self._groups[key] = ServerGroup(calls, self.job, self.space, self.profile)
        return self._groups[key]

    def best(self, ceiling: int) -> tuple[Candidate, float] | None:
        """Return the plan to take under a ceiling on memory, and the time of the fastest one."""
        usual = [each for each in self.variants if not each.last_resort]
        others = [each for each in self.variants if each.last_resort]
        return self._best_of(usual, ceiling) or self._best_of(others, ceiling)

    def _best_of(self, variants: list[Variant], ceiling: int) -> tuple[Candidate, float] | None:
        found: list[Candidate] = []
        bounded = []
        for variant in variants:
            servers = Servers(variant.shared, variant.apart, ceiling)
            bounded.append((variant, servers, *variant.bounds(servers)))
        for variant, servers, bounds, rollout_s in sorted(bounded, key=lambda each: each[2].min()):
            waiting, count = np.argsort(bounds, kind="stable"), _FIRST_ROUND
            while len(waiting := waiting[bounds[waiting] < _fastest_s(found)]):
                self._try(variant, servers, waiting[:count], rollout_s, found)
                waiting, count = waiting[count:], count * _GROWTH
        fastest_s = _fastest_s(found)
        close = [each for each in found if each.step_s <= fastest_s * (1 + TOLERANCE)]
        if not close:
            return None
        if close[0].flow.regime in ASYNCHRONOUS:
            # A rollout may be shorter than estimated, and then a trainer that it hid sets the pace.
            most_s = min(each.trainer_s for each in close) * (1 + _HIDDEN_TOLERANCE)
            close = [each for each in close if each.trainer_s <= most_s]
        taken = min(close, key=_preference)
        return replace(
            taken, flow=taken.flow.with_options(token_budget=taken.token_budget)
        ), fastest_s

    def _try(
        self,
        variant: Variant,
        servers: Servers,
        chosen: Ints,
        least_rollout_s: Floats,
        found: list[Candidate],
    ) -> None:
        """Add to `found` the ways with the `chosen` shardings that are about as fast as any."""
        actor = actor_of(variant.flow)
        for resident in servers.resident_sizes():
            x = variant.trainers.choices(
                variant.trainers.priced(chosen), servers.ceiling - resident
            )
            least_s = np.asarray(step_seconds(actor, least_rollout_s[x.gpus], x.seconds, x.sync_s))
            most_s = _fastest_s(found) * (1 + TOLERANCE)
            for row in np.argsort(least_s, kind="stable").tolist():
                if least_s[row] > most_s:
                    break
                if way := _with_servers(variant.flow, x, row, servers, resident, most_s):
                    found.append(way)
                    most_s = min(most_s, way.step_s * (1 + TOLERANCE))


def _with_servers(
    flow: Flow, x: TrainerChoices, row: int, servers: Servers, resident: int, most_s: float
) -> Candidate | None:
    """Return one row of trainers with the best servers beside it, unless that is over `most_s`."""

    def step_s(rollout_s: float) -> float:
        return float(step_seconds(actor_of(flow), rollout_s, x.seconds[row], x.sync_s[row]))

    size, taken = int(x.gpus[row]), int(x.static_bytes[row])
    least_s = servers.least_seconds(size, taken)
    if least_s == np.inf or step_s(least_s) > most_s:
        return None
    served = servers.fastest(size, taken, resident)
    if served is None or step_s(served.seconds) > most_s:
        return None
    placed = {name: Placement(0, own) for name, own in x.layouts(row).items()} | served.calls
    peak_bytes, budget = float(x.peak_bytes[row]), int(x.token_budget[row])
    return Candidate(step_s(served.seconds), x.seconds[row], peak_bytes, flow, budget, placed)


def _preference(way: Candidate) -> tuple[bool, int, float, float]:
    """Order ways that are about as fast: a trainer that never sleeps, a simpler, a smaller."""
    actor = actor_of(way.flow)
    x = way.placements[actor.name].layout
    return bool(actor.offload_trainer), x.pp * x.vpp * x.cp, way.trainer_bytes, way.step_s


def _fastest_s(found: list[Candidate]) -> float:
    return min((each.step_s for each in found), default=np.inf)
