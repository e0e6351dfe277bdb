"""Real DeepSpeed and real JAX, started by `mw run` with the settings that we export."""

import json
import sys
from pathlib import Path

import pytest
from beds.jobs import Project

REAL = Path(__file__).parent / "real"
MODEL = {"layers": 2, "hidden": 64, "heads": 4, "vocab": 32}


@pytest.fixture
def project(loopback, tmp_path):
    return Project(loopback, tmp_path)


def results(project, script, role, **recipe):
    """Run a recipe with one role, and return what each rank printed as its result."""
    project.write({"run": [sys.executable, str(REAL / script)], **role}, **recipe).succeed()
    logs = sorted(project.run_dir.glob("attempts/1/logs/work.*.log"))
    lines = [line for log in logs for line in log.read_text().splitlines()]
    return [json.loads(line[7:]) for line in lines if line.startswith("result ")]


def test_deepspeed_trains_with_zero_3_on_two_ranks(project):
    optimizer = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
    ranks = results(
        project,
        "train_deepspeed.py",
        {
            "engine": "deepspeed",
            "gpus": 2,
            "layout": {"zero": 3, "micro_batch": 2},
            "settings": {"optimizer": optimizer},
        },
        model=MODEL,
        batch={"global_batch": 8, "seq_len": 16},
    )
    assert len(ranks) == 2
    for rank in ranks:
        first, last = rank.pop("losses")
        assert last < first / 4
        assert rank == {"stage": 3, "ranks": 2, "share": 0.5, "samples": 20 * 8}
    report = json.loads(project.mw("report", "--json").stdout)
    assert report["last_step"] == 20 and report["mean_step_s"] > 0


def test_jax_sums_across_two_nodes_in_maxtexts_mesh(project):
    ranks = results(
        project,
        "sum_with_jax.py",
        {"engine": "maxtext", "gpus": 4, "layout": {"dp": 2, "tp": 2, "zero": 3}},
        model=MODEL,
        cluster={"nodes": 2, "gpus_per_node": 2},
        batch={"seq_len": 16},
    )
    assert ranks == [{"processes": 2, "mesh": [2, 2], "sum": 10}] * 2


def test_jax_finds_its_peers_in_a_plain_command(project):
    ranks = results(project, "sum_with_jax.py", {"gpus": 3}, env={"JAX_PLATFORMS": "cpu"})
    assert ranks == [{"processes": 3, "mesh": [3, 1], "sum": 6}] * 3
