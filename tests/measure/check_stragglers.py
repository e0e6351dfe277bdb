"""Stragglers in real gloo jobs of four ranks. `make check-recovery` runs it."""

import sys

import pytest
from beds.bed import wait_until
from beds.jobs import Project

PROGRAM = """
import os, random, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, kind, slow = dist.get_rank(), sys.argv[1], int(sys.argv[2])
work = lambda s: time.sleep(s * random.uniform(0.8, 1.2) * (4 if rank == slow else 1))
x = torch.ones(64)
if kind == "pipeline":
    replicas = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
else:
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
for step in range(1, int(sys.argv[3])):
    if kind == "ddp":
        work(0.1)
        model(x).sum().backward()
    elif rank < 2:
        work(0.05); dist.send(x, rank + 2); dist.recv(x, rank + 2); work(0.15)
    else:
        dist.recv(x, rank - 2); work(0.1); dist.send(x, rank - 2)
    if kind == "pipeline":
        dist.all_reduce(x, group=replicas)
        dist.all_reduce(x)
    if rank == 0 and step % 12 == 0:
        time.sleep(1)
"""


def job(local, tmp_path, kind, slow, steps):
    (tmp_path / "train.py").write_text(PROGRAM)
    run = [sys.executable, "train.py", kind, str(slow), str(steps)]
    return Project(local, tmp_path).write({"gpus": 4, "run": run})


@pytest.mark.parametrize(
    ("kind", "slow", "named"), [("ddp", -1, []), ("pipeline", -1, []), ("pipeline", 3, [1, 3])]
)
def test_only_a_slow_ranks_pipeline_is_named(local, tmp_path, kind, slow, named):
    project = job(local, tmp_path, kind, slow, 25)
    project.succeed()
    assert list(project.run_dir.glob("attempts/1/arrivals/0.json"))
    assert sorted(x["rank"] for x in local.status(project.run_dir)["stragglers"]) == named


def test_a_running_job_shows_its_straggler(local, tmp_path):
    project = job(local, tmp_path, "ddp", 2, 10_000)
    project.run("--detach")
    try:
        found = wait_until(lambda: local.status(project.run_dir)["stragglers"])
        assert [each["rank"] for each in found] == [2]
    finally:
        project.mw("cancel")
