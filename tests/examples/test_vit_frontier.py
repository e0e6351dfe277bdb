import json
import re

import pytest
from examples.using import document, refusal, rehearsal, role

RECIPE = "examples/vit-frontier.yaml"


def test_each_size_has_its_own_queue_batch_and_name(home):
    points = document(f"sweep {RECIPE} --dry-run")["points"]
    assert [(x["values"]["cluster.nodes"], x["queue"], x["global_batch"]) for x in points] == [
        (32, "prod", 128),
        (16, "prod", 64),
        (8, "debug-scaling", 32),
        (4, "debug-scaling", 16),
        (2, "debug", 8),
        (1, "debug", 4),
    ]
    assert all(f"vit-n{x['values']['cluster.nodes']}-" in x["run_dir"] for x in points)


def test_the_predicted_frontier_is_where_the_planner_finds_memory_tight(home):
    results = document(f"fit {RECIPE} --predict")["results"]
    sizes = [result["largest"] for result in results]
    assert sizes == sorted(set(sizes), reverse=True)
    rehearsal("vit-frontier", f"cluster.nodes=32 vars.billions={sizes[0]}")
    size = f"run {RECIPE} --dry-run cluster.nodes=32 vars.billions="
    assert "memory is tight" not in refusal(f"{size}{sizes[0]}", status=0)
    assert "memory is tight" in refusal(f"{size}{sizes[0] + 1}", status=0)
    assert "nothing fits" in refusal(f"{size}{results[0]['tight'] + 1}", status=1)


def test_what_polaris_is_asked_for(home, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "canary-0123456789")
    rehearsed = rehearsal("vit-frontier", "cluster.nodes=32 cluster.account=lab")
    asked = re.findall(r"^#PBS (.*)", rehearsed["script"], re.M)
    wanted = {"-A lab", "-q prod", "-l select=32:system=polaris", "-l walltime=01:00:00"}
    assert wanted | {"-l filesystems=home:eagle"} <= set(asked)
    assert not [word for word in asked + rehearsed["command"] if word[:2] in ("-V", "-v")]
    assert "canary" not in str(rehearsed)


def test_a_point_that_no_queue_takes_stops_the_whole_search(home):
    assert "debug-scaling" in refusal(f"fit {RECIPE} cluster.walltime=2h")
    assert not (home / "runs").exists()


def test_deepspeed_can_take_the_trainers_place(home):
    own = "roles.train.engine=deepspeed roles.train.run=[python3,digits.py] plan.dtype=fp16"
    rehearsed = rehearsal("vit-frontier", f"cluster.nodes=16 vars.billions=22 {own}")
    config = json.loads(rehearsed["files"][role(rehearsed, "train")["argv"][-1]])
    assert config["zero_optimization"]["stage"] == 3 and config["fp16"]["enabled"]
    assert (config["train_batch_size"], config["train_micro_batch_size_per_gpu"]) == (64, 1)


@pytest.mark.slow
def test_the_small_one_finds_a_larger_model_for_more_nodes_in_one_job_each(home, pbs):
    done = pbs.mw(
        "fit", "examples/small/vit-frontier.yaml", "cluster.backend=pbs", "--json", cwd=home
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert [(x["largest"], x["too_large"]) for x in results] == [(0.008, 0.032), (0.002, 0.008)]
    assert len(pbs.jobs()) == 2 and all(result["trials"] >= 2 for result in results)
