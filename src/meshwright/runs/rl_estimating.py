"""The estimate of a whole RL job whose layouts are given, as `mw estimate` shows it."""

from collections.abc import Mapping
from dataclasses import replace

from meshwright.cost.margin import memory_limit
from meshwright.cost.rl_step import actor_of, estimate_step
from meshwright.plan.completion import complete_layout
from meshwright.plan.rl.step_plan import plan_of_step
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job, Pin
from meshwright.spec.layout import DEGREE_KEYS, Layout
from meshwright.spec.placement import Placement, Plan
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space


def completed_layouts(
    job: Job,
    flow: Flow,
    space: Space,
    written: Pin,
    profile: Profile | None,
    switches: Mapping[str, int] | None = None,
) -> dict[str, Layout]:
    """Return each call's layout. A call in the actor's processes follows the actor's degrees."""
    actor, total = actor_of(flow), job.cluster.gpus
    generator = next(call for call in flow.calls if call.kind == "generate")
    rollout_gpus = job.pin(generator).gpus or total
    trainer_gpus = job.pin(actor).gpus or total
    if flow.regime not in (None, "colocated"):
        rollout_gpus = job.pin(generator).gpus or total - trainer_gpus or max(total // 2, 1)
        trainer_gpus = job.pin(actor).gpus or max(total - rollout_gpus, 1)
    layouts: dict[str, Layout] = {}
    for call in sorted(flow.calls, key=lambda call: call is not actor):
        usual = Pin(gpus=rollout_gpus if call.kind == "generate" else trainer_gpus)
        if layouts and any({actor.name, call.name} <= set(tie) for tie in space.same_degrees):
            x = layouts[actor.name]
            usual |= Pin(**{key: getattr(x, key) for key in DEGREE_KEYS})
            # A call without an optimizer has only its weights to shard.
            usual |= Pin(zero=x.zero if call.kind == "train" or x.zero == 3 else 0)
        pinned = replace(job, pins={call.name: usual | job.pin(call)})
        layouts[call.name] = complete_layout(call, pinned, space, written, profile, switches)
    return layouts


def placed_step(
    job: Job, flow: Flow, layouts: Mapping[str, Layout], space: Space, profile: Profile | None
) -> Plan:
    """Return the step of calls in these layouts. A separate rollout follows the trainer's GPUs."""
    cluster, trainer_gpus = job.cluster, layouts[actor_of(flow).name].gpus
    placements = {}
    for call in flow.calls:
        layout, first = layouts[call.name], job.pin(call).first_gpu
        if first is None:
            apart = call.kind == "generate" and flow.regime not in (None, "colocated")
            first = min(trainer_gpus, cluster.gpus - layout.gpus) if apart else 0
        placements[call.name] = Placement(first, layout)
    step = estimate_step(flow, cluster, placements, framework=space.framework, profile=profile)
    limit = memory_limit(cluster, job.headroom, profile)
    return replace(plan_of_step(step, limit, space.framework, profile), engine=space.engine)
