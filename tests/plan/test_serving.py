"""The search over a serving engine's memory share and its limit on running sequences."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest

from meshwright.base.errors import MeshwrightError
from meshwright.engines import find_engine
from meshwright.plan.planner import plan_job
from meshwright.runs.planning import Request
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import DEVICES
from meshwright.spec.job import Batch, Job, Pin, WrittenCall
from meshwright.spec.space import Space

ALONE = (WrittenCall("generate", "generate", reads=("prompts",)),)
LONG = Batch(
    512, prompt_len=2048, response_len=32768, mean_response_len=10000, samples_per_prompt=16
)


def job(model="qwen3-8b", gpus=8, flow=ALONE, batch=LONG, **options):
    cluster = Cluster(DEVICES["h100"], gpus, 8)
    return Job(resolve_model(model), cluster, flow, batch=batch, **options)


def planned(job, framework="vllm"):
    return plan_job(job, space=Space(framework=framework), use_cache=False)


def random_job(rng):
    cap = rng.choice((512, 2048, 8192, 32768))
    batch = Batch(
        rng.choice((32, 256, 1024)),
        prompt_len=rng.choice((128, 1024, 4096)),
        response_len=cap,
        mean_response_len=int(cap * rng.choice((0.1, 0.3, 0.6, 1))),
        samples_per_prompt=rng.choice((1, 8, 16)),
    )
    model = rng.choice(("qwen3-1.7b", "qwen3-8b", "qwen3-32b", "qwen3-30b-a3b"))
    return job(model, rng.choice((2, 8, 32)), batch=batch)


@pytest.mark.parametrize("seed", range(6))
def test_no_pin_on_generation_beats_the_free_plan(seed):
    rng = random.Random(seed)
    free_job, framework = random_job(rng), rng.choice(("vllm", "sglang"))
    free = planned(free_job, framework)
    pins = [Pin(micro_batch=rng.randint(2, 9) * 2**power) for power in (2, 4, 6, 8)]
    pins += [Pin(memory_percent=rng.randint(40, 95)), Pin(tp=rng.choice((1, 2, 4, 8, 16)))]
    for pin in pins:
        with suppress(MeshwrightError):
            pinned = planned(replace(free_job, pins={"generate": pin}), framework)
            if pinned.verdict == "fits":
                assert pinned.makespan_us >= 0.99 * free.makespan_us, pin


def test_a_full_cache_fits_and_is_not_capped():
    plan = planned(job())
    layout = plan.calls["generate"].layout
    assert (plan.verdict, layout.memory_percent) == ("fits", 90)
    assert layout.micro_batch >= 256


def test_the_limit_rises_with_what_the_cache_holds():
    short = Batch(2048, prompt_len=128, response_len=256, samples_per_prompt=8)
    assert planned(job("qwen3-1.7b", batch=short)).calls["generate"].layout.micro_batch > 1024


def test_the_engines_own_names_pin_the_share_and_the_limit():
    plan = planned(job(gpu_memory_utilization=0.6, max_num_seqs=48))
    layout = plan.calls["generate"].layout
    assert (layout.memory_percent, layout.micro_batch) == (60, 48)


def test_a_server_gets_what_a_trainer_on_its_gpus_leaves():
    batch = Batch(64, prompt_len=256, response_len=256, samples_per_prompt=8)
    request = Request(job("qwen3-1.7b", 2, "grpo", batch), engine="trl")
    plan = request.plan_in(*request.prepared())
    server = plan.calls["actor_generate"]
    free = plan.memory_bytes - plan.memory_error_bytes - plan.fullest_bytes
    assert plan.verdict == "fits" and 0 <= free < 0.01 * DEVICES["h100"].memory_bytes
    share = f"{server.layout.memory_percent / 100}"
    assert share in find_engine("trl").export(plan).args


def test_a_share_too_small_for_one_sequence_is_named():
    with pytest.raises(MeshwrightError, match=r"may take 20% .* one sequence of 34,816 tokens"):
        planned(job(gpus=1, gpu_memory_utilization=0.2))
