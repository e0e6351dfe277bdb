"""RL runs (whole jobs in given layouts, measured or not), and their estimates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from meshwright.base.units import GIB
from meshwright.cost.columns import Num
from meshwright.cost.rl.constants import profile_scope
from meshwright.cost.rl_step import RLStep, actor_of, estimate_step, whole_step_seconds
from meshwright.measure.phases import MAIN_PHASES
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.placement import Placement
from meshwright.spec.profile import Profile

MEASURED_TIMES = ("step_s", *MAIN_PHASES, "critic_score_s", "critic_train_s")


@dataclass(frozen=True)
class RLRun:
    """One RL job with every call placed, and whatever was measured of its steps."""

    id: str
    flow: Flow
    cluster: Cluster
    placements: Mapping[str, Placement]
    framework: str = ""
    measured: Mapping[str, float] = field(default_factory=dict)
    """Seconds, by any of `MEASURED_TIMES`."""
    generate_includes_sync: bool = False
    logprob_includes_reference: bool = False
    source: str = ""
    """Who measured it. The fit of the shipped constants uses it to weigh sources equally."""

    def estimate(self, profile: Profile | None = None) -> RLStep:
        flow, cluster, framework = self.flow, self.cluster, self.framework
        return estimate_step(flow, cluster, self.placements, framework=framework, profile=profile)

    def as_timed(self, flow: Flow, phases: Mapping[str, Num]) -> dict[str, Num]:
        """Return the step and its phases, added up as the run's own timers did."""
        timed = {**phases, "step_s": whole_step_seconds(actor_of(flow), phases)}
        if self.generate_includes_sync:
            timed["generate_s"] = timed["generate_s"] + phases["sync_s"]
        if self.logprob_includes_reference:
            timed["logprob_s"] = timed["logprob_s"] + phases["reference_s"]
        return timed


def estimate_rl_run(run: RLRun, profile: Profile | None = None) -> dict[str, Any]:
    """Return a run's row of predictions. Its memory is that of the actor's training call."""
    step = run.estimate(profile)
    actor = actor_of(step.flow).name
    times = {"step_s": step.step_s} | step.phases
    return {
        "id": run.id,
        **{name: float(f"{times[name]:.6g}") for name in MEASURED_TIMES},
        "allocated_gib": float(f"{step.allocated_bytes / GIB:.5g}"),
        "reserved_gib": float(f"{step.calls[actor].peak_bytes / GIB:.5g}"),
        "fits": int(step.fits),
        "regime": step.regime,
        "layout": vars(step.calls[actor].layout),
        "calibrated": bool(profile and profile_scope(run.cluster.device) in profile.factors),
    }
