"""Recovery with real torch jobs on real Slurm. `make check-recovery` runs it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from beds.bed import wait_until
from beds.jobs import Project, shell

from meshwright.backends.bad_nodes import BadNodeList

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO = {"nodes": 2, "gpus_per_node": 1}
FAULTY_NODE = """
import os, socket, sys
if socket.gethostname() == "n2" and "RANK" in os.environ:
    import glob, threading, time

    def fail():
        logs = os.environ["MESHWRIGHT_RUN_DIR"] + "/attempts/1/logs/*.0.log"
        while not any('"step": 25,' in open(log).read() for log in glob.glob(logs)):
            time.sleep(0.01)
        print("RuntimeError: CUDA error: uncorrectable ECC error encountered", flush=True)
        os._exit(1)

    threading.Thread(target=fail, daemon=True).start()
"""
SLOW_NODE = """
import os, socket, sys, time
if socket.gethostname() == "n2" and "pair_test" in " ".join(sys.orig_argv):
    import torch.distributed as dist
    real = dist.all_reduce
    dist.all_reduce = lambda *a: (time.sleep(1), real(*a))
"""


@pytest.fixture
def project(wide_slurm, tmp_path):
    yield Project(wide_slurm, tmp_path)
    wide_slurm.clear()


def with_fault(project, code):
    (project.folder / "fault").mkdir()
    (project.folder / "fault/sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(project.folder / "fault")}


def trainer(project, cluster, **keys):
    for name in ("quickstart.yaml", "quickstart.txt"):
        shutil.copy(EXAMPLES / name, project.folder)
    train = {"train": {"settings": {"steps": 60, "checkpoint_steps": 10}}}
    return project.write(train, cluster=TWO | cluster, extends="quickstart.yaml", **keys)


@pytest.fixture(scope="module")
def undisturbed(wide_slurm, tmp_path_factory):
    project = trainer(Project(wide_slurm, tmp_path_factory.mktemp("alone")), {})
    project.succeed()
    assert wide_slurm.status(project.run_dir)["stragglers"] == []
    return project.losses()


@pytest.mark.parametrize(("spares", "restarts", "jobs"), [(1, 0, 1), (0, 1, 2)])
def test_the_losses_are_those_of_an_undisturbed_run(project, undisturbed, spares, restarts, jobs):
    env = with_fault(project, FAULTY_NODE)
    trainer(project, {"spares": spares}, restarts=restarts, env=env).succeed()
    assert len(list(project.run_dir.glob("submissions/*"))) == jobs
    assert "n2" not in [project.events("node", node, 2)[0]["host"] for node in range(2)]
    assert min(project.losses(2)) > 20
    assert project.losses(1) | project.losses(2) == pytest.approx(undisturbed, rel=1e-6)


def test_the_check_finds_a_slow_node_and_a_spare_takes_its_place(project):
    role = {"gpus": 3, "run": [sys.executable, "-c", "pass"]}
    cluster, env = {"nodes": 3, "gpus_per_node": 1, "spares": 1}, with_fault(project, SLOW_NODE)
    status = project.write(role, cluster=cluster, env=env, node_check="before").succeed()
    assert status["attempt"] == 1 and list(BadNodeList("bed").nodes()) == ["n2"]
    assert len(list(project.run_dir.glob("node-checks/attempts/*"))) == 2
    assert [project.events("node", n)[0]["host"] for n in range(3)] == ["n1", "n3", "n4"]


def test_the_command_checks_a_recipes_nodes_and_starts_no_role(project):
    project.write({"gpus": 2, "run": ["false"]}, cluster=TWO)
    done = project.mw("nodes", "check", "job.yaml", "--json", check=True)
    assert json.loads(done.stdout)["warnings"] == [] and "no fault found on n1, n2" in done.stderr


def test_a_spare_replaces_a_node_that_goes_down(project):
    script = 'touch "$MESHWRIGHT_RUN_DIR/up.$RANK"; [ $MESHWRIGHT_ATTEMPT = 2 ] || sleep 300'
    project.write({"gpus": 2, "run": shell(script)}, cluster=TWO | {"spares": 1}).run("--detach")
    project.wait_until_up(2)
    project.bed.run("scontrol", "update", "node=n2", "state=down", "reason=test", check=True)
    try:
        wait_until(lambda: list(project.run_dir.glob("submissions/1/outcome.json")), 200)
        status = project.bed.wait_for_end(project.run_dir)
        assert (status["state"], status["attempt"]) == ("succeeded", 2)
    finally:
        project.bed.run("scontrol", "update", "node=n2", "state=resume")
