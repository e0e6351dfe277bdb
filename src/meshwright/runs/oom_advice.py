"""Advice for a job that ran out of device memory: the nearest layout that would fit."""

import re
from collections.abc import Mapping
from dataclasses import replace

from meshwright.base.errors import MeshwrightError
from meshwright.base.units import format_bytes, parse_bytes
from meshwright.engines import engine_for_dialect, find_engine
from meshwright.measure.log import Log
from meshwright.measure.logged_job import logged_layout
from meshwright.measure.work import Work
from meshwright.plan.completion import nearest_fitting
from meshwright.spec.cluster import Cluster
from meshwright.spec.declaration import values_of
from meshwright.spec.devices import find_device
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job
from meshwright.spec.layout import LAYOUT_KEYS, Layout
from meshwright.spec.options import CallOptions
from meshwright.spec.placement import Plan
from meshwright.spec.space import Space

_SIZE = r"(?<![\d.])([1-9]\d{0,3}(?:\.\d{1,6})? GiB)"
_CAPACITY = rf"total capac\w+ of {_SIZE}|{_SIZE} total capacity"


def oom_advice(
    work: Work, plan: Plan | None, log: Log, settings: Mapping[str, str], evidence: str
) -> str | None:
    """Return what to change after running out of memory, or None if too little is known.

    `settings` are the recipe's dotted keys, and `evidence` is the error's text.
    """
    job = _failed_job(work, plan, evidence)
    if plan and len(plan.calls) > 1:
        return "Plan again with memory to spare, such as `plan.headroom=0.2`, or with more GPUs."
    if job is None:
        return None
    failed = next(iter(plan.calls.values())).layout if plan else logged_layout(log)
    cap = next((v for k, v in settings.items() if k.endswith("settings.memory_cap")), None)
    try:
        engine = find_engine(plan.engine) if plan and plan.engine else None
        if not plan and log.dialect:
            engine = engine_for_dialect(log.dialect.name)
        space = engine.space(build_flow(job), job.cluster) if engine else Space()
    except MeshwrightError:
        space = Space()
    try:
        return _advice(job, space, failed, parse_bytes(cap) if cap else None)
    except (MeshwrightError, ValueError):
        return None


def _failed_job(work: Work, plan: Plan | None, evidence: str) -> Job | None:
    device = work.device
    if device is None and (size := re.search(_CAPACITY, evidence)):
        # Only the memory decides what fits.
        device = replace(find_device("a100-80gb"), memory_bytes=parse_bytes(size[1] or size[2]))
    if not (work.model and work.gpus and device):
        return None
    cluster = plan and plan.cluster
    cluster = cluster or Cluster(device, work.gpus, min(work.gpus, device.gpus_per_node))
    job = Job(
        work.model, cluster, batch=Batch(work.global_batch, seq_len=work.seq_len), all_gpus=True
    )
    if plan and plan.flow:
        call = plan.flow.calls[0]
        return replace(job, **values_of(CallOptions, call), offload_optimizer=call.offload)
    return job


def _advice(job: Job, space: Space, failed: Layout | None, cap_bytes: int | None) -> str:
    found = nearest_fitting(job, space, failed, cap_bytes)
    if found is None:
        return (
            f"No layout on {job.cluster.gpus} GPUs is predicted to need enough less: take more "
            "GPUs, a shorter sequence or a smaller model, or offload the optimizer."
        )
    layout, memory = found[0], format_bytes(found[1])
    if failed is None:
        return f"The fastest layout with room to spare is {layout}, predicted at {memory} per GPU."
    changes = [
        f"{k}: {getattr(layout, k)}"
        for k in LAYOUT_KEYS
        if getattr(layout, k) != getattr(failed, k)
    ]
    return (
        f"The nearest layout that is predicted to fit is {layout}, at {memory} per GPU: "
        f"set {', '.join(changes)}."
    )
