import json

import pytest
from click.testing import CliRunner

from meshwright.cli import main

MODEL = ("--model", "llama-3-70b")


def test_an_estimate_adds_up_and_names_its_bottleneck(mw):
    found = json.loads(mw("estimate", *MODEL, "--gpus", 64, "--tp", 4, "--pp", 4, "--json").stdout)
    assert found["layout"]["dp"] == 4 and found["fits"] and not found["calibrated"]
    assert found["time_s"] == pytest.approx(sum(found["time_parts"].values()))
    assert found["reserved_bytes"] == sum(found["memory_parts"].values())
    assert found["bottleneck"] == "matmul" and 0.3 < found["mfu"] < 0.55
    assert 0 < found["time_error"] < 0.2


def test_without_a_layout_it_is_the_planners(mw):
    job = ("--model", "qwen3-8b", "--gpus", 16, "--json")
    planned = json.loads(mw("plan", *job).stdout)
    found = json.loads(mw("estimate", *job).stdout)
    assert found["time_s"] == pytest.approx(planned["makespan_us"] / 1e6, rel=1e-4)


def test_a_job_that_cannot_fit_still_shows_what_takes_the_memory(mw):
    done = mw("estimate", *MODEL, "--gpus", 2)
    assert done.returncode == 0
    assert "does NOT fit" in done.stdout and "optimizer" in done.stdout
    assert "Not calibrated" in done.stdout


def test_a_flow_gets_an_estimate_for_each_call(mw):
    flags = ("--model", "qwen3-8b", "--flow", "grpo", "--tp", 2, "--zero", 3, "--json")
    calls = json.loads(mw("estimate", *flags).stdout)["calls"]
    assert "kv_cache" in calls["actor_generate"]["memory_parts"]
    assert (calls["actor_generate"]["layout"]["zero"], calls["actor_train"]["layout"]["zero"]) == (
        0,
        3,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--gpus", 64, "--tp", 8, "--pp", 3), "dp 2 x tp 8 x pp 3 x cp 1 = 48, but there are 64"),
        (("--gpus", 6, "--tp", 6), "tp 6 does not divide the 64 attention heads"),
        (("--batch", 30, "--dp", 4), "the batch of 30 is no multiple of dp 4"),
        (("--pp", 8, "--vpp", 16), "pp 8 x vpp 16 = 128 chunks"),
        (("--dp", 4, "--fsdp-group", 8), "the FSDP group of 8 does not divide dp 4"),
        (("--tp", 2, "--device", "a100", "--dtype", "fp8"), "a100-80gb has no fp8"),
        (("--call", "trian"), "Did you mean 'train'"),
        (("--runs", "x.csv"), "--model has no meaning with --runs"),
    ],
)
def test_an_impossible_layout_shows_its_arithmetic(mw, flags, message):
    done = mw("estimate", *MODEL, *flags)
    assert done.returncode == 2 and message in done.stderr


def estimated(*flags):
    """Run in this process, which is many times quicker."""
    done = CliRunner().invoke(main, ["estimate", *map(str, flags), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) | {"said": done.stderr}


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        (("--tp", 2), 8),
        (("--pp", 3), 3),
        (("--tp", 4, "--dp", 6), 24),
        (("--ep", 64, "--pp", 16), 1024),
    ],
)
def test_without_gpus_a_layout_gets_those_that_it_needs(flags, gpus):
    assert estimated("--model", "deepseek-v3", *flags)["gpus"] == gpus


@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize("flow", [("--flow", "sft"), ("--flow", "grpo", "--call", "actor_train")])
def test_a_batch_that_is_not_stated_suits_the_micro_batch(flow, size):
    found = estimated("--model", "qwen3-0.6b", *flow, "--micro-batch", size, "--minibatches", 2)
    assert found["layout"]["micro_batch"] == size and found["global_batch"] % (16 * size) == 0


def test_headroom_binds_an_estimate_as_it_does_a_plan():
    full, spare = (estimated("--model", "llama-3-8b", "--tp", 1, "--headroom", h) for h in (0, 0.4))
    assert spare["usable_bytes"] == pytest.approx(0.6 * full["usable_bytes"])
    assert spare["fits"] and full["reserved_bytes"] > spare["usable_bytes"]


def test_the_layout_is_planned_for_the_named_framework():
    job = ("--model", "llama-3-8b", "--framework", "transformers")
    assert estimated(*job)["fits"] and not estimated(*job)["said"]
    assert "generic constants" in estimated(*MODEL, "--framework", "megatorn")["said"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--pin", "tp=0"), "pinned to tp 0"),
        (("--pin", "zero=7"), "pinned to zero 7"),
        (("--pin", "recompute=x"), "unknown recompute"),
        (("--headroom", "7"), "headroom is 7"),
        (("--etp", "2"), "etp 2 cuts experts, and the model has none"),
        (("--ep", "2"), "ep 2 spreads experts, and the model has none"),
        (("--fsdp-group", "2", "--zero", "0"), "no meaning with --zero 0"),
    ],
)
def test_no_flag_beside_a_written_layout_goes_unchecked(flags, message):
    done = CliRunner().invoke(main, ["estimate", *MODEL, "--pp", "2", *flags])
    assert done.exit_code == 2 and message in done.stderr


def test_like_the_planner_it_leaves_out_gpus_that_the_engine_cannot_use():
    assert estimated("--model", "llama-3-8b", "--engine", "maxtext", "--gpus", 12)["gpus"] == 8


def test_a_shortfall_is_not_blamed_on_a_layout_that_nobody_wrote():
    flags = ["--model", "llama-3.1-405b", "--engine", "maxtext", "--gpus", "12"]
    done = CliRunner().invoke(main, ["estimate", *flags])
    assert done.exit_code == 1 and "nothing fits on 12 GPUs" in done.stderr
