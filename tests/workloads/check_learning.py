"""A TRL script's data and rewards raise a real model's held-out reward: `make check-learning`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RECIPE = Path(__file__).parents[2] / "examples/trl-sums.yaml"
LORA = ["plan.lora_rank=16", "roles.rl.settings.lr=5e-4"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("overrides", [[], LORA], ids=["whole", "lora"])
def test_the_held_out_reward_rises(tmp_path, overrides):
    def mw(*words):
        command = [sys.executable, "-m", "meshwright", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    mw("run", RECIPE, "roles.rl.settings.save=false", *overrides)
    first, *_, last = json.loads(mw("report", "--json"))["evaluations"]
    for key in ("eval_reward", "eval_reward/correct", "eval_reward/brief"):
        print(f"\n{key}: {first[key]:.3f} to {last[key]:.3f}", end="")
    noise = (first["eval_stderr"] ** 2 + last["eval_stderr"] ** 2) ** 0.5
    assert last["eval_reward"] - first["eval_reward"] > 2 * noise
    assert not (tmp_path / "sums").exists() and not RECIPE.with_name("sums").exists()
