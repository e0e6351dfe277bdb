"""The options of a one-call plan: the free ones that are on, and the gain from the others."""

from dataclasses import replace
from typing import Any

import numpy as np

from meshwright.base.errors import MeshwrightError
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts, allowed
from meshwright.engines import find_engine
from meshwright.plan.host_limit import overfills_host
from meshwright.runs.planning import Request
from meshwright.spec.declaration import options_of
from meshwright.spec.flows import build_flow
from meshwright.spec.layout import RECOMPUTE, Layout, Pin
from meshwright.spec.options import CallOptions
from meshwright.spec.placement import NumericsOption, Plan

NOTABLE = 0.01
"""The least share of time or memory that an option must save to be listed."""


def free_options(plan: Plan) -> dict[str, Any]:
    """Return the options that are on in a one-call plan, and gain without changing numerics."""
    if not (plan.flow and plan.engine and len(plan.calls) == 1):
        return {}
    call, x = plan.flow.calls[0], plan.calls[plan.order[0]].layout
    exported = getattr(find_engine(plan.engine), "options", ())
    repeats_experts = x.recompute == "selective" and "moe" in call.recompute_modules
    plain = x.zero < 3 and not repeats_experts
    takes_effect = {
        "fused_loss": True,
        "compile": True,
        "packing": True,
        "tp_overlap": x.tp > 1,
        "dp_overlap": x.dp * x.cp > 1 and "dp_overlap" in exported,
        "ep_overlap": plain and x.ep > 1 and (x.pp == 1 or x.vpp > 1),
        "training_graphs": plain and x.recompute != "full",
        "dispatcher": x.ep > 1 and call.dispatcher != "alltoall",
        "fp8_param_gather": call.dtype == "fp8",
    }
    values = {name: getattr(call, name) for name, used in takes_effect.items() if used}
    return {name: value for name, value in values.items() if value}


def numerics_options(request: Request, plan: Plan) -> list[NumericsOption]:
    """Return what fp8 and the other options that change the numerics would gain on a plan.

    A search for each would take too long, so only the layouts near the plan's are tried.
    """
    if not (plan.flow and [call.kind for call in plan.flow.calls] == ["train"]):
        return []
    call, peak_bytes = plan.flow.calls[0], plan.fullest_bytes
    near = _near_layouts(plan, request.prepared()[0].pin(call))
    found = []
    for option in options_of(CallOptions):
        if getattr(call, option.name) in option.numerics:
            continue
        for value in option.numerics:
            try:
                priced = _priced(request, plan, near, option.name, value)
            except MeshwrightError:
                continue  # The engine, the device or the user's own settings rule it out.
            if priced and (
                priced.iteration_s < (1 - NOTABLE) * plan.iteration_s
                or priced.peak_bytes < (1 - NOTABLE) * peak_bytes
            ):
                found.append(priced)
    return sorted(found, key=lambda each: (each.iteration_s, each.peak_bytes))


def _near_layouts(plan: Plan, pin: Pin) -> list[Layout]:
    """Return the plan's layout, then it and the runners-up with settings that need more memory."""
    own = plan.calls[plan.order[0]].layout
    near = [own]
    for x in (own, *(other.placement.layout for other in plan.runners_up)):
        lighter = RECOMPUTE[: RECOMPUTE.index(x.recompute)]
        recomputing = [x, *(replace(x, recompute=name, recompute_layers=0) for name in lighter)]
        for each in recomputing:
            near += [replace(each, micro_batch=each.micro_batch * times) for times in (1, 2)]
    pinned = {key: value for key, value in pin.given.items() if key in vars(own)}
    return [own, *(x for x in near[1:] if pinned.items() <= vars(x).items())]


def _priced(
    request: Request, plan: Plan, near: list[Layout], name: str, value: Any
) -> NumericsOption | None:
    job, space = replace(request, job=replace(request.job, **{name: value})).prepared()
    call, cluster, layouts = build_flow(job).calls[0], job.cluster, Layouts.of(near)
    if getattr(call, name) != value:
        return None
    usable = allowed(space.all_rules, call, cluster, layouts)
    if not usable.any():
        return None
    layouts = layouts.take(usable)
    found = estimate(call, cluster, layouts, profile=request.profile, framework=space.framework)
    ceiling = max(plan.memory_limit.most_fitting_bytes, plan.fullest_bytes)
    fits = (found.reserved_bytes <= ceiling) & ~overfills_host(cluster, layouts, found)
    if not fits.any():
        return None
    best = int(np.where(fits, found.time_s, np.inf).argmin())
    peak_bytes = int(found.reserved_bytes[0 if usable[0] else best])
    return NumericsOption(name, value, float(found.time_s[best]), peak_bytes)
