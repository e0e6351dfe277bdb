"""What `mw plan` works out beside a plan, and does not store with it."""

from dataclasses import dataclass, replace
from typing import Any

from meshwright.runs.budget import Budget, Forecast, forecast_run, speed_as_json
from meshwright.runs.other_regimes import OtherRegime, other_regimes, regime_as_json
from meshwright.runs.planning import Request
from meshwright.runs.tuning import free_options, numerics_options
from meshwright.spec.flow import Call
from meshwright.spec.placement import Plan
from meshwright.spec.plan_file import plan_as_json


@dataclass(frozen=True)
class Outlook:
    """A plan with the answers to a user's other questions about it."""

    plan: Plan
    unrestricted: Plan | None = None
    """The best plan without the engine's limits."""
    price: float | None = None
    forecast: Forecast | None = None
    deadline_s: float | None = None
    """The deadline for which the number of GPUs was chosen."""
    other_regimes: tuple[OtherRegime, ...] = ()

    def as_json(self) -> dict[str, Any]:
        plan = self.plan
        document = plan_as_json(plan) | speed_as_json(plan)
        if self.forecast:
            document |= self.forecast.as_json()
        if self.deadline_s:
            document["deadline_s"] = self.deadline_s
        if self.unrestricted:
            best_s = min(self.unrestricted.iteration_s, plan.iteration_s)
            document["unrestricted_iteration_s"] = best_s
        if plan.phases:
            document |= regime_as_json(plan)
            document["other_regimes"] = [other.as_json() for other in self.other_regimes]
        if plan.flow and plan.flow.calls[0].assumes_lengths:
            document["lengths"] = _lengths_as_json(plan.flow.calls[0])
        if plan.is_one_step:
            document["free_options"] = free_options(plan)
        return document


def _lengths_as_json(call: Call) -> dict[str, Any]:
    assumed = {"mean_prompt_len": call.assumes_prompts, "mean_response_len": call.assumes_responses}
    return {
        "mean_prompt_len": call.prompt_lengths.mean,
        "mean_response_len": call.response_lengths.mean,
        "assumed": [key for key, is_assumed in assumed.items() if is_assumed],
    }


def outlook_for(
    plan: Plan,
    request: Request | None,
    price: float | None,
    budget: Budget | None,
    deadline_s: float | None,
) -> Outlook:
    """Return a plan's outlook. What needs the job is left out for a plan without its `request`."""
    if request:
        plan = replace(plan, numerics_options=tuple(numerics_options(request, plan)))
    return Outlook(
        plan,
        request.unrestricted_plan() if request and request.engine and not plan.phases else None,
        price,
        forecast_run(plan, budget) if budget else None,
        deadline_s,
        other_regimes(request, plan) if request else (),
    )
