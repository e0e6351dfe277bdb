"""What an RL job would gain or lose in the regimes that it did not ask for."""

from dataclasses import dataclass, replace
from typing import Any

from meshwright.base.errors import MeshwrightError
from meshwright.cost.rl.rollout import has_partial_rollout, staleness_of
from meshwright.cost.rl_step import actor_of, with_regime
from meshwright.plan.rl.arrangements import regimes_of
from meshwright.runs.planning import Request
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.options import Regime
from meshwright.spec.placement import Plan
from meshwright.spec.regimes import SYNCHRONOUS


@dataclass(frozen=True)
class OtherRegime:
    """The best plan of a job in another regime. It is None if nothing fits there."""

    regime: Regime
    plan: Plan | None
    speedup: float | None
    """The asked-for plan's step over this one's."""
    changes_algorithm: bool
    """Whether it trains on samples from other weights than the asked-for regime does."""
    refusal: str = ""
    """Why there is no plan."""

    def as_json(self) -> dict[str, Any]:
        found = {"iteration_s": self.plan and self.plan.iteration_s, "speedup": self.speedup}
        described = regime_as_json(self.plan) if self.plan else {"regime": self.regime}
        return (
            described
            | found
            | {"changes_algorithm": self.changes_algorithm, "refusal": self.refusal or None}
        )


def planned_flow(plan: Plan) -> Flow:
    """Return an RL plan's flow, with the regime that it states or that its placements show."""
    if plan.flow is None:
        raise ValueError("a plan made from a cost table has no regime")
    return with_regime(plan.flow, plan.calls)


def regime_as_json(plan: Plan) -> dict[str, Any]:
    """Return an RL plan's regime, and how it splits the GPUs."""
    flow = planned_flow(plan)
    actor = actor_of(flow)
    rollout = next(call for call in flow.calls if call.kind == "generate")
    return {
        "regime": flow.regime,
        "staleness": staleness_of(actor),
        "partial_rollout": has_partial_rollout(actor),
        "trainer_gpus": plan.calls[actor.name].layout.gpus,
        "rollout_gpus": plan.calls[rollout.name].layout.gpus,
    }


def other_regimes(request: Request, plan: Plan) -> tuple[OtherRegime, ...]:
    """Plan the job in each other regime that its engine has."""
    if not (plan.phases and plan.flow) or plan.flow.name == "custom":
        return ()
    job, space = request.prepared()
    own, found = planned_flow(plan).regime, []
    for regime in regimes_of(plan.flow, space, has_servers=True):
        if regime == own:
            continue
        asked = replace(
            request, job=_in_regime(job, request.job, regime), settings={}, arguments=()
        )
        try:
            other_job, other_space = asked.prepared()
            other = asked.plan_in(other_job, replace(other_space, coarse_splits=True))
        except MeshwrightError as error:
            changes = not {own, regime} <= {*SYNCHRONOUS}
            found.append(OtherRegime(regime, None, None, changes, error.message))
            continue
        speedup = plan.iteration_s / other.iteration_s
        found.append(OtherRegime(regime, other, speedup, _algorithm(other) != _algorithm(plan)))
    return tuple(found)


def _algorithm(plan: Plan) -> tuple[float, bool]:
    actor = actor_of(planned_flow(plan))
    return staleness_of(actor), has_partial_rollout(actor)


def _in_regime(prepared: Job, written: Job, regime: Regime) -> Job:
    """Return the job in another regime, without the pins and defaults that belong to its own."""
    freed = dict.fromkeys(("gpus", "first_gpu", "dp", "fsdp_group", "memory_percent"))
    return replace(
        prepared,
        flow=str(prepared.flow).lower().removeprefix("async-"),
        regime=regime,
        rollout_gpus=0,
        staleness=None,
        partial_rollout=None,
        gpu_memory_utilization=None,
        recompute_logprobs=written.recompute_logprobs,
        offload_trainer=written.offload_trainer,
        pins={name: replace(pin, **freed) for name, pin in prepared.pins.items()},
    )
