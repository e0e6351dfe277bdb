"""Every algorithm improves its objective on a tiny model, even with a reward that misbehaves."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from workloads.ranks import TINY, at, run

from meshwright.spec.catalogue import resolve_model

TASK = Path(__file__).with_name("task.py")
MODEL = TINY | {"vocab": 16}
BATCH = {"global_batch": 4, "samples_per_prompt": 8, "prompt_len": 3, "response_len": 2}
SETTINGS = {"prompts": f"{TASK}:prompts", "reward": f"{TASK}:reward", "save": False}
SETTINGS |= {"steps": 60, "lr": 1e-2}


def learn(folder, flow="grpo", settings=None, **options):
    options = {"model": MODEL, "flow": flow, "batch": BATCH} | options
    return run(folder / "run", "rl", at(micro_batch=32), SETTINGS | (settings or {}), **options)


def assert_improves(ranks):
    rewards = ranks.figures("reward")
    assert fmean(rewards[:3]) < 0.2
    # Chance gives 1 / 16.
    assert fmean(rewards[-5:]) > 0.35


@pytest.mark.parametrize(
    ("flow", "settings"),
    [
        ("grpo", {}),
        ("grpo", {"kl": 0.02, "average": "sequence"}),
        ("grpo", {"advantage": "dr_grpo"}),
        ("grpo", {"advantage": "pkpo", "k": 2}),
        ("grpo", {"advantage": "mix", "k": 4, "mix_steps": 20}),
        ("ppo", {}),
        ("remax", {}),
        ("async-grpo", {}),
        ("async-ppo", {}),
        ("async-remax", {}),
    ],
    ids=str,
)
def test_the_reward_rises(flow, settings, tmp_path):
    assert_improves(learn(tmp_path, flow, settings))


def test_the_critic_learns_the_reward(tmp_path):
    (tmp_path / "one.py").write_text("def reward():\n    return 1\n")
    losses = learn(tmp_path, "ppo", {"reward": "one.py:reward", "steps": 20}).figures("critic_loss")
    assert losses[-1] < losses[0] / 10


def test_a_saved_reward_model_is_followed(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": "bc"}\n{"prompt": "long"}')
    options = {"model": TINY, "batch": BATCH}
    first = {"prompts": "prompts.jsonl", "steps": 1}
    critic = run(tmp_path / "ppo", "rl", at(micro_batch=32), first, flow="ppo", **options)
    assert "skipping 1 of 3 rows, which lack a prompt within prompt_len 3" in critic.output()
    # A saved critic is a classifier with one output, and has a tokenizer of its own.
    options["models"] = {"reward": resolve_model(str(critic.folder / "checkpoints/critic"))}
    ranks = run(
        tmp_path / "grpo", "rl", at(micro_batch=32), first | {"steps": 25, "lr": 1e-2}, **options
    )
    rewards = ranks.figures("reward")
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.03


def test_dpo_learns_the_preferences(tmp_path):
    settings = {"prompts": f"{TASK}:pairs", "steps": 20, "save": False}
    options = {"model": MODEL, "flow": "dpo", "batch": {"global_batch": 8, "seq_len": 4}}
    ranks = run(tmp_path / "run", "rl", at(micro_batch=16), settings, **options)
    assert ranks.figures("loss")[-1] < 0.5
    assert ranks.figures("accuracy")[-1] == 1


@pytest.mark.parametrize(
    ("flow", "settings"), [("grpo", {"advantage": "pkpo", "k": 8}), ("ppo", {})], ids=str
)
def test_failed_rewards_are_counted_and_poison_nothing(flow, settings, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "calls = []\n"
        "def reward(response_ids, wanted):\n"
        "    calls.append(1)\n"
        "    if len(calls) <= 32 or len(calls) % 8 == 0:\n"
        "        return float('nan') if len(calls) % 16 else 1 / 0\n"
        "    return response_ids.count(wanted) / 2\n"
    )
    ranks = learn(tmp_path, flow, settings | {"reward": "flaky.py:reward", "save": True})
    assert ranks.figures("failed_rewards") == [32] + [4] * 59
    assert "loss" not in ranks.steps[0]
    assert "4 of 32 rewards failed; first, flaky.py:reward returned nan" in ranks.output()
    assert all(np.isfinite(weight).all() for weight in ranks.weights().values())
    assert fmean(ranks.figures("reward")[-5:]) > 2 * fmean(ranks.figures("reward")[:3])
    kept = json.loads((ranks.folder / "checkpoints/samples/step-000000002.json").read_text())
    assert [sample["reward"] is None for sample in kept["samples"]] == [False] * 7 + [True]


def test_a_reward_that_always_fails_ends_the_run(tmp_path):
    (tmp_path / "broken.py").write_text("def reward():\n    return {}['answer']\n")
    ranks = learn(tmp_path, settings={"reward": "broken.py:reward"}, status=1)
    assert "every reward failed in 5 iterations: broken.py:reward raised KeyError" in ranks.output()


def test_an_endless_generator_gives_its_prompts_in_order(tmp_path):
    (tmp_path / "stream.py").write_text(
        "import itertools\n"
        "def prompts():\n"
        "    return ({'prompt': [1], 'number': n} for n in itertools.count())\n"
        "def reward(number):\n"
        "    return number\n"
    )
    settings = {"prompts": "stream.py:prompts", "reward": "stream.py:reward", "steps": 3}
    assert learn(tmp_path, settings=settings).figures("reward") == [1.5, 5.5, 9.5]
