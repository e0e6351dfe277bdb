import json
import signal

import pytest
from beds.bed import wait_until
from beds.jobs import Project, shell

from meshwright.spec.profile import load_profile

OOM = "{ echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1; }"


def project_of(bed, folder, script, to=64, sweep=None, **fit):
    return Project(bed, folder).write(
        {"run": shell(f"echo $SIZE >> {folder}/ran; {script}")},
        env={"SIZE": "1", "LIMIT": "5"},
        sweep=sweep,
        fit={"largest": "env.SIZE", "among": {"from": 1, "to": to}} | fit,
    )


def fit(project, *args):
    project.done = project.mw("fit", "job.yaml", "--json", *args)
    assert project.done.stdout, project.done.stderr
    return json.loads(project.done.stdout)["results"]


def test_an_opaque_command_at_each_point(local, tmp_path):
    points = {"zip": {"roles.work.gpus": [1, 2, 3], "env.LIMIT": [0, 37, 99]}}
    project = project_of(local, tmp_path, f"[ $SIZE -le $LIMIT ] || {OOM}", sweep=points)
    found = fit(project, "--html", "fit.html")
    assert [(each["state"], each["largest"]) for each in found] == [
        ("none_fits", None),
        ("found", 37),
        ("all_fit", 64),
    ]
    assert max(each["trials"] for each in found) <= 7 and project.done.returncode == 1
    assert "<polyline" in (tmp_path / "fit.html").read_text()


def test_only_an_oom_moves_the_boundary(local, tmp_path):
    script = (
        "case $SIZE in 1) ;; 2) sleep 300;; 3) echo 'ImportError: no apex'; exit 1;; "
        f"*) {OOM};; esac"
    )
    project = project_of(local, tmp_path, script, to=4, time_limit=3)
    (found,) = fit(project)
    assert (found["state"], found["largest"], project.done.returncode) == ("inconclusive", None, 1)
    assert (found["fits"], found["too_large"]) == (1, 4)
    assert "whose trials are the runs in" in project.mw("report", found["run_dir"]).stderr
    assert "2: inconclusive, time_limit" in found["detail"] and "no apex" in found["detail"]


def test_a_trial_is_stopped_once_it_has_made_its_steps(local, tmp_path):
    steps = """for s in 1 2; do echo "[meshwright] {\\"step\\": $s}"; done; sleep 300"""
    project = project_of(local, tmp_path, f"[ $SIZE -le 2 ] || {OOM}; {steps}", to=3, steps=2)
    assert [(each["largest"], each["trials"]) for each in fit(project)] == [(2, 2)]


def test_an_interrupted_search_goes_on_and_a_finished_one_starts_anew(local, tmp_path):
    wait = f"cd {tmp_path}; [ $SIZE = 4 ] || until [ -e go ]; do sleep 0.05; done"
    project = project_of(
        local, tmp_path, f"{wait}; [ $SIZE -le $(cat go || echo 5) ] || {OOM}", to=7
    )
    tried = tmp_path / "ran"
    with local.start_mw("fit", "job.yaml", cwd=tmp_path) as first:
        wait_until(lambda: tried.exists() and len(tried.read_text().split()) == 2)
        local.send_signal(first, signal.SIGKILL)
    (tmp_path / "limit").write_text("5")
    (tmp_path / "limit").rename(tmp_path / "go")
    # Whether or not the search has ended meanwhile, its answer has not been seen yet.
    assert fit(project)[0]["largest"] == 5 and tried.read_text().split() == ["4", "6", "5"]
    (tmp_path / "go").write_text("2")
    assert fit(project)[0]["largest"] == 2


@pytest.mark.parametrize("backend", ["slurm", "pbs"])
def test_the_trials_share_one_allocation(request, backend, tmp_path):
    bed = request.getfixturevalue(backend)
    script = f"echo $SLURM_JOB_ID$PBS_JOBID >> {tmp_path}/jobs; [ $SIZE -le 2 ] || {OOM}"
    project = project_of(bed, tmp_path, script, to=3)
    (found,) = fit(project, "cluster.nodes=2", "roles.work.gpus=2", "cluster.walltime=20m")
    assert (found["largest"], found["trials"]) == (2, 2), project.done.stderr
    assert len(set((tmp_path / "jobs").read_text().split())) == 1


@pytest.mark.slow
def test_real_ooms_of_the_built_in_trainer(loopback, tmp_path):
    recipe = {
        "model": {"layers": 1, "hidden": 256, "heads": 4, "vocab": 256},
        "batch": {"global_batch": 2, "seq_len": 32},
        "roles": {"train": {"engine": "train", "gpus": 1, "settings": {"memory_cap": "115MiB"}}},
        "fit": {"largest": "model.layers", "among": {"from": 1, "to": 64}, "steps": 2},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(recipe))
    (found,) = fit(Project(loopback, tmp_path))
    assert found["state"] == "found" and found["too_large"] == found["largest"] + 1
    assert found["trials"] <= 4 and 90 * 2**20 < found["peak_bytes"] < 125 * 2**20


def test_racing_the_best_layouts(local, tmp_path):
    # The planner likes data parallelism most, and this program likes it least.
    step = '[meshwright] {\\"step\\": $s, \\"step_s\\": 0.$((6 + $0)), \\"global_batch\\": 64}'
    command = [*shell(f'for s in 1 2 3; do echo "{step}"; done'), "${roles.work.layout.dp}"]
    project = Project(local, tmp_path).write(
        {"run": command, "gpus": 2},
        cluster={"device": "h100"},
        model="llama-1b",
        batch={"global_batch": 64, "seq_len": 1024},
    )
    done = project.mw(
        "sweep", "job.yaml", "--best", 4, "--json", env={"CUDA_VISIBLE_DEVICES": "0,1"}
    )
    found = json.loads(done.stdout)
    assert len(found["points"]) == 4 and found["winners"][0]["layout"].startswith("dp1 ")
    assert not found["points"][0]["winner"]
    assert load_profile(tmp_path / found["profile"]).factors
