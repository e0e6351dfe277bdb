"""Evaluation on held-out data: right, equal on any layout, and without effect on training."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
from workloads.ranks import TINY, assert_same_weights, at, run, start

from meshwright.engines.interface import SettingError

TASK = Path(__file__).with_name("task.py")
MODEL = TINY | {"vocab": 16, "kv_heads": 4}
BATCH = {"global_batch": 2, "samples_per_prompt": 2, "prompt_len": 3, "response_len": 4}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def evaluations(ranks, key):
    return {line["step"]: line[key] for line in ranks.steps if key in line}


def tune(folder, places, begin=run, **settings):
    """Teach one answer, and hold out that answer with some others, so that it soon overfits."""
    write_rows(folder.parent / "train.jsonl", [{"prompt": [1, 2], "response": [3, 3, 3]}] * 8)
    held_out = [{"prompt": [1, 2], "response": [3, 3, 3 + n % 3][: 3 - n // 4]} for n in range(5)]
    write_rows(folder.parent / "held.jsonl", held_out)
    settings = {"data": "train.jsonl", "steps": 24, "lr": 3e-2, "eps": 1e-6} | settings
    batch = {"global_batch": 4, "seq_len": 6}
    return begin(folder, "train", places, settings, model=MODEL, flow="sft", batch=batch)


def loss_in_transformers(model_folder, rows_file):
    import torch
    from transformers import AutoModelForCausalLM

    model, total, terms = AutoModelForCausalLM.from_pretrained(model_folder), 0, 0
    for row in map(json.loads, rows_file.read_text().splitlines()):
        ids = torch.tensor([row["prompt"] + row["response"]])
        labels = torch.tensor([[-100] * len(row["prompt"]) + row["response"]])
        total += model(ids, labels=labels).loss.item() * len(row["response"])
        terms += len(row["response"])
    return total / terms


def test_the_best_model_outlasts_pruning_and_resumes(tmp_path):
    settings = {"eval_data": "held.jsonl", "eval_steps": 3, "keep_checkpoints": 1}
    folder = tmp_path / "run" / "checkpoints"
    losses = evaluations(tune(tmp_path / "run", at(micro_batch=2), **settings), "eval_loss")
    assert list(losses) == list(range(0, 25, 3))
    best = min(losses, key=losses.get)
    assert 0 < best < 24
    again = tune(tmp_path / "run", at(micro_batch=2), **settings, steps=26, checkpoint_steps=1)
    assert evaluations(again, "eval_best_step") == {26: best}
    assert {int(path.name[5:]) for path in folder.glob("step-*")} == {best, 26}
    found = loss_in_transformers(folder / "best/model", tmp_path / "held.jsonl")
    assert found == pytest.approx(losses[best], rel=1e-5)

    other = tune(tmp_path / "run", at(micro_batch=2), **settings, steps=26, eval_rows=1)
    assert evaluations(other, "eval_best_step") == {26: 26}
    kept = loss_in_transformers(folder / "best.kept/model", tmp_path / "held.jsonl")
    assert kept == found


def test_sharded_ranks_find_the_same_loss_and_train_as_without_it(tmp_path):
    settings, sharded = {"steps": 2, "lr": 1e-3}, at(dp=2, tp=2, zero=2, micro_batch=1)
    alone = tune(tmp_path / "alone", at(micro_batch=4), **settings, eval_data="held.jsonl")
    spread = tune(tmp_path / "spread", sharded, **settings, eval_data="held.jsonl")
    assert evaluations(spread, "eval_loss") == pytest.approx(evaluations(alone, "eval_loss"))
    without = tune(tmp_path / "without", at(micro_batch=4), **settings)
    assert_same_weights(alone.weights(), without.weights(), 0)
    assert_same_weights(spread.weights(), without.weights(), 1e-5)


def test_a_stop_does_not_wait_for_an_evaluation_which_the_resume_makes_up(tmp_path):
    (tmp_path / "stop.py").write_text(
        "import os, signal\n"
        "def reward(completions, trainer_state, held=(), **kwargs):\n"
        "    if held and trainer_state.global_step == 2 and not os.path.exists('stopped'):\n"
        "        open('stopped', 'w').close()\n"
        "        os.kill(os.getppid(), signal.SIGTERM)\n"
        "    return [trainer_state.global_step] * len(completions)\n"
    )
    write_rows(tmp_path / "held.jsonl", [{"prompt": [n], "held": 1} for n in range(9)])
    settings = {"prompts": f"{TASK}:prompts", "reward": "stop.py:reward", "steps": 2}
    arguments = tmp_path / "run", "rl", at(micro_batch=4), settings | {"eval_data": "held.jsonl"}
    stopped = start(*arguments, model=MODEL, batch=BATCH).wait(128 + signal.SIGTERM)
    assert evaluations(stopped, "eval_reward") == {0: 0, 1: 1}
    resumed = run(*arguments, model=MODEL, batch=BATCH)
    assert [(line["step"], line["eval_reward"]) for line in resumed.steps] == [(2, 2)]


GROUPWISE = """
def rank_in_group(prompts, completion_ids, **kwargs):
    assert len(prompts) == 2 and prompts[0] == prompts[1]
    return [float(ids == max(completion_ids)) * ids[0] for ids in completion_ids]
"""
SPLIT = {"*": at(1, dp=2, zero=3, micro_batch=1), "actor_generate": at(dp=3, micro_batch=2)}


@pytest.mark.parametrize("flow", ["async-grpo", "ppo"])
def test_rl_evaluates_the_newest_weights_on_any_plan(tmp_path, flow):
    """async-grpo has a function that needs whole groups, and ppo a reward model."""
    (tmp_path / "group.py").write_text(GROUPWISE)
    write_rows(tmp_path / "held.jsonl", [{"prompt": [n, 1]} for n in range(5)])
    settings = {"prompts": f"{TASK}:prompts", "steps": 3, "lr": 2e-2, "eps": 1e-4}
    settings |= {"reward": "group.py:rank_in_group"} if flow != "ppo" else {}
    held_out = {"eval_data": "held.jsonl", "eval_samples": 2, "keep_best": False}

    def iterate(name, places, **more):
        return run(
            tmp_path / name, "rl", places, settings | more, model=MODEL, flow=flow, batch=BATCH
        )

    alone, split = (
        iterate("alone", at(micro_batch=4), **held_out),
        iterate("split", SPLIT, **held_out),
    )
    rewards = evaluations(alone, "eval_reward")
    assert list(rewards) == [0, 1, 2, 3] and rewards[3] != rewards[2]
    assert evaluations(split, "eval_reward") == pytest.approx(rewards, abs=1e-5)
    assert set(split.figures("failed_rewards") + split.figures("eval_failed_rewards")) == {0}
    assert_same_weights(alone.weights(), iterate("without", at(micro_batch=4)).weights(), 0)


def test_dpo_evaluates_the_loss_that_it_trains_on(tmp_path):
    settings = {"prompts": f"{TASK}:pairs", "eval_data": f"{TASK}:pairs", "steps": 3, "lr": 1e-2}
    places = {"*": at(dp=2, zero=3, micro_batch=2), "reference_score": at(1, micro_batch=3)}
    batch = {"global_batch": 8, "seq_len": 4}
    ranks = run(tmp_path / "run", "rl", places, settings, model=MODEL, flow="dpo", batch=batch)
    # Each step takes all eight pairs, so its loss is that of the evaluation before it.
    assert ranks.figures("eval_loss")[:-1] == pytest.approx(ranks.figures("loss"), abs=1e-5)
    assert ranks.figures("eval_loss")[0] == pytest.approx(np.log(2))
    assert ranks.figures("eval_accuracy")[-1] > 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_data": "bare.jsonl"}, "takes 'answer', which no sample of settings.eval_data"),
        ({"reward": "r.py:typo"}, "takes 'answers'"),
        ({"reward": "trl.rewards:accuracy_reward"}, "takes 'solution'"),
        ({"reward": ["r.py:right", "r.py:verl"]}, "r.py:verl takes 'data_source'"),
        ({"reward": ["r.py:right"] * 2, "reward_weights": [1]}, "1 reward weights for 2"),
        ({"eval_steps": 5}, "no effect without `eval_data`"),
    ],
)
def test_preflight_finds_what_no_row_supplies(tmp_path, settings, message):
    write_rows(tmp_path / "full.jsonl", [{"prompt": [1], "answer": 2}])
    write_rows(tmp_path / "bare.jsonl", [{"prompt": [1]}])
    (tmp_path / "r.py").write_text(
        "raise SystemExit('preflight must not run this')\n"
        "def right(prompts, completions, answer, trainer_state, **kwargs): ...\n"
        "def typo(completions, answers, **kwargs): ...\n"
        "def verl(data_source, solution_str, ground_truth, extra_info=None): ...\n"
    )
    settings = {"prompts": "full.jsonl", "reward": "r.py:right"} | settings
    with pytest.raises(SettingError, match=message):
        start(tmp_path / "run", "rl", at(micro_batch=4), settings, model=MODEL, batch=BATCH)
