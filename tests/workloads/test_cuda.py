"""The engines' CUDA branches, on emulated devices, give what their CPU branches give."""

import pytest
from workloads.ranks import TINY, assert_same_weights, at, run
from workloads.test_rl_plans import iterate

from meshwright import load_report

BATCH = {"global_batch": 4, "seq_len": 8}
SETTINGS = {"steps": 3, "save": True, "lr": 1e-3, "eps": 1e-6}


def train(folder, place, settings=None, **options):
    options = {"model": TINY, "batch": BATCH, "dtype": "fp32"} | options
    return run(folder, "train", place, SETTINGS | (settings or {}), **options)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return train(tmp_path_factory.mktemp("cpu") / "run", at(micro_batch=4))


def test_training_resumes_from_tp_to_an_offloaded_optimizer(on_cpu, tmp_path):
    split = at(tp=2, micro_batch=2, recompute="full")
    train(tmp_path / "run", split, {"steps": 1}, device="h100")
    sharded = at(dp=2, zero=3, micro_batch=1)
    resumed = train(tmp_path / "run", sharded, device="h100", offload_optimizer=True)
    assert resumed.figures("step") == [2, 3]
    assert resumed.figures("loss") == pytest.approx(on_cpu.figures("loss")[1:])
    assert_same_weights(resumed.weights(), on_cpu.weights())


def test_a_cap_makes_the_device_run_out_of_memory(tmp_path):
    ranks = train(tmp_path / "run", at(), {"memory_cap": "64KiB"}, device="h100", status=1)
    assert "OutOfMemoryError" in ranks.output()


def test_bf16_stays_close_to_fp32(on_cpu, tmp_path):
    ranks = train(tmp_path / "run", at(dp=2, zero=2, micro_batch=1), device="h100", dtype="bf16")
    assert ranks.figures("loss") == pytest.approx(on_cpu.figures("loss"), rel=2e-3)
    assert ranks.figures("loss") != on_cpu.figures("loss")
    summary = load_report(ranks.folder / "0.log").summary
    assert 0 < summary.peak_bytes < summary.reserved_bytes < summary.device_used_bytes
    assert summary.device_used_bytes < summary.device_total_bytes == 81_559 << 20


PPO = {
    "actor_generate": at(tp=2, micro_batch=16),
    "reward_score": at(1, micro_batch=16),
    "reference_score": at(dp=2, zero=3, micro_batch=8),
    "critic_score": at(dp=2, micro_batch=8),
    "*": at(dp=2, zero=3, micro_batch=4),
}


@pytest.fixture(scope="module")
def ppo_on_cpu(tmp_path_factory):
    return iterate(tmp_path_factory.mktemp("cpu") / "run", at(micro_batch=8), "ppo", {"steps": 2})


@pytest.mark.parametrize("offload", [False, True])
def test_ppo_moves_weights_generates_and_resumes(ppo_on_cpu, offload, tmp_path):
    options = {"device": "h100", "dtype": "fp32", "offload": offload, "offload_optimizer": offload}
    iterate(tmp_path / "run", PPO, "ppo", {"steps": 1}, **options)
    ranks = iterate(tmp_path / "run", PPO, "ppo", {"steps": 2}, **options)
    assert ranks.figures("reward") == pytest.approx(ppo_on_cpu.figures("reward")[1:], abs=1e-5)
    for name in ("model", "critic"):
        assert_same_weights(ranks.weights(name), ppo_on_cpu.weights(name))
