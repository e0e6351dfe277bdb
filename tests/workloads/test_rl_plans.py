"""Any plan gives the parameters that one process gives."""

from pathlib import Path

import numpy as np
import pytest
from workloads.ranks import TINY, assert_same_weights, at, run, start

TASK = Path(__file__).with_name("task.py")
MODEL = TINY | {"vocab": 16, "kv_heads": 4}
BATCH = {"global_batch": 4, "samples_per_prompt": 4, "prompt_len": 3, "response_len": 5}
SETTINGS = {"prompts": f"{TASK}:prompts", "steps": 3, "kl": 0.1, "lr": 1e-3, "eps": 1e-6}
WHOLE = at(micro_batch=8)


def iterate(folder, places, flow, settings=None, begin=run, **options):
    settings = SETTINGS | (settings or {})
    if flow.endswith("remax"):
        del settings["kl"]
    options = {"model": MODEL, "flow": flow, "batch": BATCH | {"minibatches": 2}} | options
    return begin(folder, "rl", places, settings, **options)


def assert_same_run(first, second, names=("model",)):
    for key in ("reward", "loss", "kl", "critic_loss"):
        assert first.figures(key) == pytest.approx(second.figures(key), abs=1e-5), key
    for name in names:
        assert_same_weights(first.weights(name), second.weights(name))


@pytest.fixture(scope="module")
def ppo_alone(tmp_path_factory):
    return iterate(tmp_path_factory.mktemp("alone") / "run", WHOLE, "ppo")


PLANS = {
    "colocated": {
        "*": at(dp=4, zero=3, micro_batch=1),
        "actor_generate": at(dp=4, micro_batch=4),
        "critic_train": at(dp=4, micro_batch=2),
    },
    "split": {
        "actor_generate": at(0, dp=3, micro_batch=4),
        "reward_score": at(3, micro_batch=16),
        "reference_score": at(0, dp=3, zero=3, micro_batch=1),
        "critic_score": at(1, dp=2, micro_batch=3),
        "actor_train": at(2, dp=2, zero=3, micro_batch=2),
        "critic_train": at(0, dp=2, zero=3, micro_batch=4, recompute="full"),
    },
    "changes tp": {
        "actor_generate": at(tp=4, micro_batch=16),
        "reward_score": at(2, tp=2, micro_batch=8),
        "reference_score": at(dp=2, tp=2, zero=3, micro_batch=4),
        "critic_score": at(dp=2, tp=2, micro_batch=8),
        "actor_train": at(dp=2, tp=2, zero=3, micro_batch=2),
        "critic_train": at(tp=4, micro_batch=8),
    },
}


@pytest.mark.parametrize("name", PLANS)
def test_four_ranks_give_the_parameters_of_one_process(ppo_alone, name, tmp_path):
    placed = iterate(tmp_path / "run", PLANS[name], "ppo")
    assert_same_run(placed, ppo_alone, ("model", "critic"))
    for step in placed.steps:
        calls = step["calls"]
        assert len(calls) == 6
        assert all(0 <= c["start_s"] < c["end_s"] <= step["step_s"] + 1 for c in calls.values())
        assert calls["actor_generate"]["move_s"] > 0


def test_the_tolerance_is_far_below_what_three_updates_change(ppo_alone, tmp_path):
    frozen = iterate(tmp_path / "run", WHOLE, "ppo", {"lr": 0}).weights()
    assert all(np.abs(frozen[k] - v).max() > 1e-3 for k, v in ppo_alone.weights().items())


def test_bf16_copies_stay_close_to_their_trainer(tmp_path):
    ranks = iterate(tmp_path / "run", at(dp=2, micro_batch=4), "ppo", {"lr": 1e-2}, dtype="bf16")
    assert ranks.figures("importance") == pytest.approx([1] * 3, abs=0.01)
    assert ranks.figures("kl")[-1] > 0.01


def test_a_fault_on_one_rank_gives_no_traceback_on_the_others(tmp_path):
    (tmp_path / "bad.py").write_text("def prompts():\n    return [[1], {'text': 'a'}]\n")
    ranks = iterate(tmp_path / "run", at(dp=2), "grpo", {"prompts": "bad.py:prompts"}, begin=start)
    for process in ranks.processes:
        process.join()
    assert "error: bad.py:prompts: row 2: the row has no 'prompt'" in ranks.output(0)
    assert ranks.output(1).startswith("stopping, as another rank has ended")


def test_remax_on_two_spans(tmp_path):
    settings = {"reward": f"{TASK}:graded"}
    places = {"*": at(dp=2, zero=3, micro_batch=4), "greedy_generate": at(1, micro_batch=4)}
    places["sample_generate"] = at(0, micro_batch=16)
    alone = iterate(tmp_path / "alone", WHOLE, "remax", settings)
    assert_same_run(iterate(tmp_path / "split", places, "remax", settings), alone)
    assert len(alone.figures("greedy_reward")) == 3


def test_dpo_on_two_spans(tmp_path):
    def dpo(name, places):
        settings = {"prompts": f"{TASK}:pairs", "steps": 3, "eps": 1e-6}
        batch = {"global_batch": 4, "seq_len": 4}
        return run(tmp_path / name, "rl", places, settings, model=MODEL, flow="dpo", batch=batch)

    alone = dpo("alone", WHOLE)
    assert alone.figures("loss")[0] == pytest.approx(np.log(2))
    split = {"*": at(dp=2, zero=3, micro_batch=2), "reference_score": at(1, tp=2, micro_batch=3)}
    assert_same_run(dpo("split", split), alone)


ASYNC = {"*": at(0, dp=2, zero=3, micro_batch=2), "actor_generate": at(2, micro_batch=16)}
GRADED = {"reward": f"{TASK}:graded", "steps": 4}


@pytest.fixture(scope="module")
def async_alone(tmp_path_factory):
    return iterate(tmp_path_factory.mktemp("alone") / "run", WHOLE, "async-grpo", GRADED)


def test_one_step_off_means_the_same_in_any_order(async_alone, tmp_path):
    order = ["reference_score", "actor_train", "actor_generate"]
    assert_same_run(
        iterate(tmp_path / "run", WHOLE, "async-grpo", GRADED, order=order), async_alone
    )
    assert list(async_alone.steps[0]["calls"]) == ["actor_generate"]
    # The first samples that it learns from are still those of its own weights.
    first, *later = async_alone.figures("importance")
    assert first == pytest.approx(1, abs=1e-5)
    assert all(abs(ratio - 1) > 1e-4 for ratio in later)


def test_calls_on_separate_spans_overlap(tmp_path):
    """A reward of iteration 2 is withheld until the trainer, on other ranks, has finished."""
    (tmp_path / "hook.py").write_text(
        "import os, time\n"
        "from meshwright.workloads.learner import Learner\n"
        "def prompts():\n"
        "    update = Learner.update\n"
        "    Learner.update = lambda *args: (update(*args), open('trained', 'w').close())[0]\n"
        "    return [[1]]\n"
    )
    (tmp_path / "wait.py").write_text(
        "import os, time\n"
        "calls = []\n"
        "def reward():\n"
        "    calls.append(1)\n"
        "    while len(calls) > 16 and not os.path.exists('trained'):\n"
        "        time.sleep(0.01)\n"
        "    return len(calls)\n"
    )
    settings = {"prompts": "hook.py:prompts", "reward": "wait.py:reward", "steps": 2}
    ranks = iterate(tmp_path / "run", ASYNC, "async-grpo", settings)
    assert ranks.figures("failed_rewards") == [0, 0]


def test_a_killed_run_resumes_to_the_same_result_on_another_plan(async_alone, tmp_path):
    (tmp_path / "stall.py").write_text(
        f"import os, sys, time\nsys.path.append({str(TASK.parent)!r})\nfrom task import graded\n"
        "def reward(response_ids):\n"
        "    while os.path.exists('run/checkpoints/step-000000002') and os.getppid() == parent:\n"
        "        time.sleep(0.01)\n"
        "    return graded(response_ids)\n"
        "parent = os.getppid()\n"
    )
    settings = GRADED | {"checkpoint_steps": 1, "reward": "stall.py:reward"}
    ranks = iterate(tmp_path / "run", ASYNC, "async-grpo", settings, begin=start)
    ranks.wait_for("checkpoint of step 2")
    ranks.kill()
    resumed = iterate(tmp_path / "run", at(tp=2, micro_batch=8), "async-grpo", GRADED)
    assert resumed.figures("step") == [3, 4]
    assert resumed.figures("reward") == pytest.approx(async_alone.figures("reward")[2:])
    assert_same_weights(resumed.weights(), async_alone.weights())
    other = iterate(tmp_path / "run", WHOLE, "grpo", GRADED, status=2)
    assert "flow was async-grpo, and now is grpo" in other.output()
