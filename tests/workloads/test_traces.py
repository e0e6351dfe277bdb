"""The plan's memory against the engines' own, at real widths and a few layers."""

import pytest
from workloads.traced import planned_peaks, rl, trace, train

WIDE = {"layers": 3, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 128256}
SHARDED = {"tp": 1, "dp": 4, "zero": 3, "micro_batch": 8, "first_gpu": 0}
PPO_PINS = {
    "actor_generate": {"tp": 2, "dp": 2, "micro_batch": 16, "first_gpu": 0},
    "actor_train": SHARDED | {"recompute": "full"},
    "critic_train": SHARDED | {"recompute": "none", "tp": 2, "dp": 2},
    "reward_score": SHARDED | {"zero": 0},
    **dict.fromkeys(("reference_score", "critic_score"), SHARDED),
}
CASES = {
    "tp": train(WIDE, 8, 8192, 2, tp=4, zero=3, micro_batch=2, recompute="full"),
    "offload": train(
        WIDE, 1, 4096, 1, {"offload_optimizer": True}, zero=0, micro_batch=1, recompute="none"
    ),
    "lora": train(WIDE, 2, 4096, 1, {"lora_rank": 16}, zero=3, micro_batch=2, recompute="none"),
    "fewer experts than ranks": train(
        WIDE | {"experts": 4, "vocab": 4096}, 8, 4096, 1, zero=3, micro_batch=1, recompute="full"
    ),
    "ppo": rl(WIDE, 4, "ppo", 8, 4, (1024, 32), PPO_PINS, offload=True),
}


@pytest.mark.parametrize("name", CASES)
def test_each_calls_peak_is_as_planned_and_communicators_start_first(name):
    plan = CASES[name].plan()
    traced = trace(CASES[name], plan)
    assert planned_peaks(plan) == pytest.approx(traced.peaks, rel=0.05)
    assert bool(traced.started_at_bytes) == (plan.cluster.gpus > 1)
    assert all(size < 64 << 20 for size in traced.started_at_bytes)
