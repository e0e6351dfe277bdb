"""Random plans with random options, drawn from the declarations of options and layouts."""

from contextlib import suppress
from dataclasses import replace

from engines.cases import random_job, random_placements

from meshwright.base.errors import InputError
from meshwright.engines import find_engine
from meshwright.engines.shared.checked_plan import check_plan
from meshwright.spec.declaration import options_of
from meshwright.spec.flows import build_flow
from meshwright.spec.layout import DEGREE_KEYS, Layout
from meshwright.spec.options import CallOptions
from meshwright.spec.placement import Plan

_DRAWN_WITH_DEGREES = (*DEGREE_KEYS, "vpp", "zero", "micro_batch", "recompute")
_DRAWN_WITH_PLACEMENTS = ("regime", "rollout_gpus")


def _random_value(engine, option, rng):
    if option.value_type is bool:
        # Only an engine that has a switch can be told to turn it off.
        return option.name not in getattr(engine, "options", ()) or rng.random() < 0.7
    if isinstance(option.default, tuple):
        return tuple(rng.sample(option.choices, 2))
    if option.choices:
        return rng.choice(option.choices)
    return option.value_type(min(rng.choice((1, 2, 16, 16384)), option.most))


def _with_random_options(engine, job, rng):
    """Return the job with some more options, as far as the engine accepts them."""
    for option in options_of(CallOptions):
        if option.name not in _DRAWN_WITH_PLACEMENTS and rng.random() < 0.25:
            value = _random_value(engine, option, rng)
            if engine.name == "nemo-rl" and option.name == "packing":
                continue  # It packs exactly when it has a token budget.
            try:
                changed = engine.prepare(replace(job, **{option.name: value}))
                engine.space(build_flow(changed), job.cluster)
            except InputError:
                continue
            job = changed
    return job


def _with_random_keys(engine, plan, rng):
    """Return a plan of one call with the layout's other keys drawn, where the engine takes them."""
    [name] = plan.calls
    for option in options_of(Layout):
        if option.name in _DRAWN_WITH_DEGREES:
            continue
        layout = replace(plan.calls[name].layout, **{option.name: rng.choice((1, 2, 4))})
        changed = replace(plan, calls={name: replace(plan.calls[name], layout=layout)})
        # A group of one rank, or of all, is another way to write a plainer layout.
        if layout.fsdp_group not in (1, layout.dp * layout.cp):
            with suppress(InputError):
                plan = check_plan(engine, changed).plan
    return plan


def varied_plan(name, rng):
    """Return a job that the engine accepts, and a plan for it from anywhere in its space."""
    engine = find_engine(name)
    while True:
        job = _with_random_options(engine, random_job(name, rng), rng)
        flow = build_flow(job)
        space = engine.space(flow, job.cluster)
        if not (calls := random_placements(job, space, flow, rng)):
            continue
        # An engine is started on the GPUs that the plan uses.
        used = max(placement.span.stop for placement in calls.values())
        if name != "realhf":
            job = replace(job, cluster=replace(job.cluster, gpus=used))
        order = tuple(call.name for call in flow.calls)
        plan = Plan(calls, order, flow=flow, cluster=job.cluster, engine=name)
        return job, _with_random_keys(engine, plan, rng) if len(calls) == 1 else plan
