"""How far a measured RL step is likely to lie from its estimate."""

from math import exp, log, sqrt

from meshwright.cost.constants import is_measured
from meshwright.cost.rl.constants import profile_scope, shipped_rl
from meshwright.cost.rl_step import actor_of
from meshwright.spec.cluster import Device
from meshwright.spec.flow import Flow
from meshwright.spec.placement import TimeRange
from meshwright.spec.profile import Profile

_DOUBT = log(1.25)
"""What each unmeasured part of a job adds to the range, in quadrature."""


def step_range(flow: Flow, device: Device, framework: str, profile: Profile | None) -> TimeRange:
    """Return the range that holds four in five published steps, held out by their source."""
    actor, shipped = actor_of(flow), shipped_rl()
    engine = framework.partition("+")[0]
    calibrated = bool(profile and profile_scope(device) in profile.factors)
    doubts = {
        "this chip": not calibrated and not is_measured(device),
        "this engine" if engine else "the engine (none is named)": not calibrated
        and f"engine:{engine}" not in shipped["factors"],
        "partial rollout": actor.regime == "async" or bool(actor.partial_rollout),
        "tools": any(call.turns > 1 for call in flow.calls),
    }
    unmeasured = tuple(name for name, applies in doubts.items() if applies)
    width = log(shipped["spreads"]["calibrated" if calibrated else "step_s"])
    return TimeRange(round(exp(sqrt(width**2 + len(unmeasured) * _DOUBT**2)), 3), unmeasured)
