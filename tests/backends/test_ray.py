"""Ray clusters that a job starts for itself, and requests that no cluster can serve."""

import sys

import pytest
from beds.bed import marked_processes
from beds.jobs import Project, shell
from beds.ray import require_ray

DRIVER = """
import os, ray
ray.init()
@ray.remote(num_gpus=2)
class Holder:
    def look(self):
        return sorted(ray.get_gpu_ids()), os.environ["SIDE"], os.uname().nodename
holders = [Holder.remote() for _ in range(int(ray.cluster_resources()["GPU"]) // 2)]
print("found", sorted(ray.get([holder.look.remote() for holder in holders])))
"""


@pytest.fixture(autouse=True)
def _ray():
    require_ray()


def ray_processes(bed):
    found = marked_processes(f"MESHWRIGHT_LEASE_DIR={bed.folder}/")
    return [command for command in found.values() if b"ray" in command]


def test_a_private_cluster_stays_on_loopback_and_ends_with_the_job(loopback, tmp_path):
    role = {"gpus": 2, "run": shell('echo "$CUDA_VISIBLE_DEVICES"; ss -Hltn')}
    cluster = {"backend": "ray", "device": "h100", "nodes": 2, "gpus_per_node": 1}
    project = Project(loopback, tmp_path).write(role, cluster=cluster)
    project.succeed(env={"CUDA_VISIBLE_DEVICES": "4,5"})
    (first, *sockets), (second, *_) = (project.log(rank).splitlines() for rank in (0, 1))
    assert {first, second} == {"4", "5"}
    assert sockets
    assert [line for line in sockets if "127.0.0.1" not in line.split()[3]] == []
    assert not [line for line in sockets if line.split()[3].endswith((":8265", ":10001"))]
    assert not ray_processes(loopback)


@pytest.mark.slow
def test_agents_start_through_ray_across_an_allocation(slurm, tmp_path):
    role = {"gpus": 4, "run": shell('echo "$(hostname) $CUDA_VISIBLE_DEVICES $HUB_TOKEN"')}
    cluster = {"ray": True, "device": "h100", "nodes": 2, "gpus_per_node": 2}
    project = Project(slurm, tmp_path).write(role, cluster=cluster)
    project.succeed(env={"HUB_TOKEN": "canary-value"})
    assert {project.log(rank) for rank in range(4)} == {f"n{n} 0,1 [redacted]\n" for n in (1, 2)}
    assert not ray_processes(slurm)


def test_a_role_gets_a_cluster_over_its_own_devices(slurm, tmp_path):
    roles = {
        "other": {"gpus": 2, "run": ["true"]},
        "work": {
            "gpus": 4,
            "ray": True,
            "run": [sys.executable, "-c", DRIVER],
            "env": {"SIDE": "x"},
        },
    }
    cluster = {"device": "h100", "nodes": 2, "gpus_per_node": 4}
    project = Project(slurm, tmp_path).write(roles, cluster=cluster)
    project.succeed()
    assert "found [(['0', '1'], 'x', 'n2'), (['2', '3'], 'x', 'n1')]" in project.log()
    assert not ray_processes(slurm)


def test_a_cluster_that_does_not_answer_fails_the_run(loopback, tmp_path):
    cluster = {"backend": "ray", "ray_address": "127.0.0.1:6379"}
    project = Project(loopback, tmp_path).write({"run": ["true"]}, cluster=cluster)
    assert project.run()["state"] == "failed"
    assert "Ray does not answer at 127.0.0.1:6379" in project.done.stderr


def test_a_ray_role_on_amd_gets_the_one_mask_that_ray_and_verl_both_accept(loopback, tmp_path):
    code = """if True:
        import os, ray
        def look():
            return [os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("HIP", "ROCR")]
        print("found", look(), ray.get(ray.remote(num_gpus=2)(look).remote()))
    """
    role = {"gpus": 2, "ray": True, "run": [sys.executable, "-c", code]}
    project = Project(loopback, tmp_path).write(role, cluster={"device": "mi300x"})
    project.succeed(env={"ROCR_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "4,5"})
    assert "found ['4,5', None] ['4,5', None]" in project.log()
