import json

import pytest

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
