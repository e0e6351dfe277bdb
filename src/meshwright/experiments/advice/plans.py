"""A job whose layouts are all given, as a plan."""

from collections.abc import Sequence
from dataclasses import replace

from meshwright.cost.time_range import time_range
from meshwright.runs.estimating import Breakdown
from meshwright.runs.user_jobs.user_job import UserJob
from meshwright.spec.placement import Event, Placement, Plan


def plan_of_job(user_job: UserJob, estimates: Sequence[Breakdown]) -> Plan:
    """Return a job's estimates as a plan. Unless an RL engine runs them, its calls take turns."""
    if step := estimates[0].step:
        return step
    job, cluster = user_job.job, user_job.job.cluster
    calls, events, end_us = {}, [], 0
    for each in estimates:
        name, time_us = each.call.name, round(each.time_s * 1e6)
        sizes = each.static_bytes, each.reserved_bytes - each.static_bytes
        calls[name] = Placement(job.pin(each.call).first_gpu or 0, each.layout, time_us, *sizes)
        events.append(Event(name, 0, end_us, end_us + time_us))
        end_us += time_us
    main, framework = (
        max(estimates, key=lambda each: each.time_s),
        user_job.request.prepared()[1].framework,
    )
    plan = Plan(
        calls,
        tuple(calls),
        end_us,
        flow=user_job.flow,
        cluster=cluster,
        engine=user_job.engine,
        calibrated=main.calibrated,
        gpus=cluster.gpus,
        gpus_per_node=cluster.gpus_per_node,
        timeline=tuple(events),
        host_bytes=sum(each.host.used_bytes for each in estimates),
        time_range=time_range(main.call, cluster.device, framework, user_job.request.profile),
        time_parts=main.time_parts if len(calls) == 1 else {},
        memory_parts=main.memory_parts if len(calls) == 1 else {},
    ).judged_by(main.limit)
    return (
        plan if all(each.host.fits for each in estimates) else replace(plan, verdict="does_not_fit")
    )
