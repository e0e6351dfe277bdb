"""Situations that span several parts of the product, and that launchers often get wrong."""

import json

import pytest
from beds.jobs import Project, shell


@pytest.mark.parametrize("order", [("train", "serve"), ("serve", "train")])
def test_roles_keep_their_variables_and_find_each_other_in_any_order(slurm, tmp_path, order):
    def role(own, other):
        said = shell('echo "$SIDE $(hostname) $0"')
        return {"gpus": 4, "env": {"SIDE": own}, "run": [*said, f"${{roles.{other}.host}}"]}

    first, second = order
    roles = {first: role(first, second), second: role(second, first)}
    project = Project(slurm, tmp_path).write(roles, cluster={"device": "h100", "gpus_per_node": 4})
    project.succeed()
    assert project.log(3, first) == f"{first} n1 n2\n"
    assert project.log(3, second) == f"{second} n2 n1\n"


def test_a_pool_lends_devices_whose_ids_are_not_numbers(local, tmp_path):
    work = {"gpus": 1, "run": ["mw", "lease", "eval", "--", *shell("echo $CUDA_VISIBLE_DEVICES")]}
    project = Project(local, tmp_path)
    project.write(work, cluster={"device": "h100"}, pools={"eval": {"gpus": 1}})
    project.succeed(env={"CUDA_VISIBLE_DEVICES": "GPU-8f1c,MIG-GPU-77ab/1/0"})
    assert project.log() == "MIG-GPU-77ab/1/0\n"


def test_only_jobs_in_the_same_queue_count_toward_its_limit(pbs, tmp_path):
    project = Project(pbs, tmp_path).write({"run": ["true"]})
    words = ["--site", "polaris", "cluster.options=[-h]", "--detach"]
    assert project.run(*words, "cluster.nodes=4")["queue"] == "debug-scaling"
    assert project.run(*words, "cluster.nodes=32")["queue"] == "prod"
    with project.start(*words, "cluster.nodes=8") as third:
        assert any("waiting for room in the queue" in line for line in third.stderr)
        assert len(pbs.jobs()) == 2
        pbs.run("qdel", pbs.jobs()[0]["id"], check=True)
        third.communicate()
    assert [job["queue"] for job in pbs.jobs()] == ["debug-scaling", "prod", "debug-scaling"]


def test_a_lost_node_in_a_trial_is_not_taken_for_a_lack_of_memory(local, tmp_path):
    lost = (
        "slurmstepd: error: *** STEP 7.0 ON n2 CANCELLED AT 2027-01-01T10:00:00 DUE TO NODE FAILURE"
    )
    work = {"run": [*shell(f"[ $0 = 1 ] || {{ echo '{lost}'; exit 1; }}"), "${vars.size}"]}
    fit = {"largest": "vars.size", "among": [1, 2]}
    project = Project(local, tmp_path).write(work, vars={"size": 1}, fit=fit)
    done = project.mw("fit", "job.yaml", "--json")
    (found,) = json.loads(done.stdout)["results"]
    assert (done.returncode, found["fits"], found["too_large"]) == (1, 1, None)
    assert "hardware" in found["detail"]
