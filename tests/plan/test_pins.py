"""Pins against the free plan: none is much faster, and a refused one is offered another."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from engines.cases import CATALOGUE, HUGGING_FACE, TRAINERS, job

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts, allowed
from meshwright.cost.margin import memory_limit
from meshwright.engines import find_engine
from meshwright.plan.completion import complete_layout
from meshwright.plan.host_limit import overfills_host
from meshwright.plan.planner import plan_job
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Pin

ENGINES = (*TRAINERS, *HUGGING_FACE, "train")
OPTIONS = (
    *({}, {}, {"lora_rank": 16}, {"dtype": "fp8"}, {"offload_optimizer": True}),
    *({"token_budget": 32768}, {"optimizer": "adamw_8bit"}, {"offload_activations": True}),
)


def prepared(drawn, name="megatron"):
    engine = find_engine(name)
    drawn = engine.prepare(drawn)
    return drawn, engine.space(build_flow(drawn), drawn.cluster)


def planned(drawn, **pin):
    drawn, space = prepared(replace(drawn, pins={"*": Pin(**pin)}))
    return plan_job(drawn, space=space, use_cache=False)


def random_layouts(call, gpus, rng, count=60_000):
    """Draw layouts from all that could be pinned, knowing nothing of the planner's habits."""

    def divisors(number):
        return rng.choice([d for d in range(1, number + 1) if number % d == 0], count)

    def often(usual, share, drawn):
        return np.where(rng.random(count) < share, usual, drawn)

    tp, pp = often(1, 0.3, divisors(np.gcd(gpus, call.model.heads))), often(1, 0.4, divisors(gpus))
    cp = often(1, 0.6, divisors(gpus))
    vpp = np.where(pp > 1, rng.integers(1, -(-call.model.layers // pp) + 1), 1)
    recompute = rng.integers(0, 3, count)
    some = (recompute == 2) * rng.integers(0, -(-call.model.layers // (pp * vpp)) + 1)
    group = divisors(gpus)
    layouts = Layouts.with_defaults(
        **{"dp": gpus // (tp * pp * cp), "tp": tp, "pp": pp, "cp": cp, "vpp": vpp},
        ep=often(1, 0.2, divisors(call.model.experts or 1)),
        zero=rng.integers(0, 4, count),
        fsdp_group=often(0, 0.5, group * (group > 1)),
        micro_batch=often(1, 0.4, divisors(call.global_batch)),
        recompute=recompute,
        recompute_layers=often(0, 0.5, some),
    )
    return layouts.take(layouts.gpus == gpus)


def largest_gain(seed, name):
    """Return the share of a random job's free plan that the best random pin saves."""
    rng = random.Random(seed)
    while True:
        batch = Batch(
            global_batch=rng.choice((48, 128, 512, 1536)), seq_len=rng.choice((1024, 4096, 32768))
        )
        device, node = rng.choice((("h100", 8), ("a100-80gb", 8), ("gb200", 4), ("b200", 8)))
        gpus, headroom = rng.choice((8, 24, 64, 96, 256, 1024)), rng.choice((None, 0, 0.2))
        drawn = job(rng.choice(CATALOGUE), find_engine(name).flows[0], gpus, device, node)
        drawn = replace(drawn, batch=batch, headroom=headroom)
        try:
            drawn, space = prepared(replace(drawn, **rng.choice(OPTIONS)), name)
            free = plan_job(drawn, space=space, use_cache=False)
        except MeshwrightError:
            continue
        [call] = free.flow.calls
        pins = random_layouts(call, gpus, np.random.default_rng(seed))
        pins = pins.take(allowed(space.all_rules, call, drawn.cluster, pins))
        found = estimate(call, drawn.cluster, pins, framework=space.framework)
        fits = found.reserved_bytes <= memory_limit(drawn.cluster, headroom).most_fitting_bytes
        fits &= ~overfills_host(drawn.cluster, pins, found)
        if fits.any():
            best = np.flatnonzero(fits)[found.time_s[fits].argmin()]
            gain = 1 - 1e6 * found.time_s[best] / free.makespan_us
            return gain, call.model.name, gpus, str(pins.row(best)), str(free.calls["train"].layout)


@pytest.mark.parametrize("name", ENGINES)
def test_no_pin_beats_the_free_plan_by_over_a_hundredth(name):
    for seed in range(20 if name == "megatron" else 4):
        gain, *case = largest_gain(seed, name)
        assert gain <= 0.01, (seed, case)


def test_a_layout_that_is_a_little_too_large_recomputes_only_as_many_layers_as_it_must():
    drawn = job("llama-3-8b", batch=Batch(global_batch=64, seq_len=8192))
    pin = {"tp": 1, "pp": 1, "cp": 1, "zero": 1, "micro_batch": 1}
    plan = planned(drawn, **pin)
    layout = plan.calls["train"].layout
    assert plan.verdict == "fits" and 1 < layout.recompute_layers < 32
    assert planned(drawn, **pin, recompute_layers=layout.recompute_layers - 1).verdict == "tight"
    whole = planned(drawn, **pin, recompute="full")
    assert whole.calls["train"].layout.recompute_layers == 0
    assert whole.makespan_us > plan.makespan_us
    assert complete_layout(plan.flow.calls[0], *prepared(drawn), Pin(**pin), None, None) == layout


@pytest.mark.parametrize("pin", [{"tp": 3}, {"pp": 8, "vpp": 5}, {"pp": 2, "zero": 3}])
def test_a_refused_pin_is_offered_a_layout_that_plans(pin):
    drawn = job("llama-3-8b", gpus=24, batch=Batch(global_batch=192))
    with pytest.raises(InputError) as refused:
        planned(drawn, **pin)
    offered = re.findall(r"\b(dp|tp|pp|vpp|cp|zero|mb)(\d+)", refused.value.remedy)
    keys = {"vpp": 1, "cp": 1, "zero": 0} | {key: int(value) for key, value in offered}
    keys["micro_batch"] = keys.pop("mb")
    assert sum(keys[key] != value for key, value in pin.items()) == 1
    assert planned(drawn, **keys).verdict == "fits"
