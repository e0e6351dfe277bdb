"""Real MaxText across two real Slurm nodes, through `mw run`. `make check-maxtext` runs this."""

import json
import os
import re
from pathlib import Path

import pytest
from beds.jobs import Project

BIN = Path(__file__).parents[3] / ".venv-maxtext/bin"
DENSE = {"layers": 2, "hidden": 64, "heads": 4, "ffn": 128, "vocab": 256}
STEPS = 8

pytestmark = pytest.mark.timeout(1200)


def train(bed, folder, layout, *, model=DENSE, nodes=2, gpus_per_node=2):
    """Return the losses, once every node has printed the same ones."""
    folder.mkdir(exist_ok=True)
    settings = {
        "steps": STEPS,
        "learning_rate": 0.01,
        "enable_checkpointing": False,
        "jax_cache_dir": "",
        "log_config": False,
    }
    project = Project(bed, folder).write(
        {"work": {"engine": "maxtext", "gpus": "all", "layout": layout, "settings": settings}},
        model=model,
        batch={"global_batch": 8, "seq_len": 64},
        cluster={"nodes": nodes, "gpus_per_node": gpus_per_node},
        env={"DECOUPLE_GCLOUD": "TRUE", "PATH": f"{BIN}:{os.environ['PATH']}"},
    )
    project.succeed()
    pattern = re.compile(r"completed step: .*?, loss: ([\d.]+)")
    first, *others = ([*map(float, pattern.findall(project.log(rank)))] for rank in range(nodes))
    assert len(first) == STEPS and others == [first] * (nodes - 1)
    assert first[-1] < first[0] - 0.5
    assert json.loads(project.mw("report", "--json").stdout)["steps"] == STEPS
    return first


def test_two_nodes_give_one_devices_losses(slurm, tmp_path):
    alone = train(slurm, tmp_path / "one", {"micro_batch": 8}, nodes=1, gpus_per_node=1)
    spread = train(slurm, tmp_path / "four", {"dp": 2, "tp": 2, "zero": 3, "micro_batch": 2})
    assert spread == pytest.approx(alone, abs=0.01)


def test_a_pipeline_trains(slurm, tmp_path):
    train(slurm, tmp_path, {"dp": 2, "pp": 2, "zero": 1, "micro_batch": 2})


def test_spread_experts_train(slurm, tmp_path):
    model = DENSE | {"family": "qwen3_moe", "experts": 4}
    train(slurm, tmp_path, {"dp": 4, "ep": 2, "zero": 3}, model=model)


@pytest.mark.parametrize("mode", ["roles.train.per=gpu", "cluster.ray=true"])
def test_the_example_trains_in_its_other_modes(slurm, tmp_path, mode):
    recipe = BIN.parents[1] / "examples/small/maxtext-amd.yaml"
    words = ["cluster.backend=slurm", "code.snapshot=false", "roles.train.run=null", mode]
    slurm.mw("run", recipe, *words, "-e", f"PATH={BIN}:/usr/bin:/bin", cwd=tmp_path, check=True)
    (log,) = tmp_path.glob("runs/*/attempts/1/logs/train.0.log")
    losses = [*map(float, re.findall(r"completed step: .*?, loss: ([\d.]+)", log.read_text()))]
    assert len(losses) == 15 and losses[-1] < losses[0] - 0.5
