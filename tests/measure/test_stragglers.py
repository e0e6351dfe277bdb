"""Stragglers, on simulated arrivals and on a real gloo job."""

import random
import sys

import pytest
from beds.jobs import Project

from meshwright.measure.stragglers import RankArrivals, find_stragglers

WORLD = {"world": range(8)}
GRID = {f"tp{n}": (2 * n, 2 * n + 1) for n in range(4)} | {f"dp{n}": range(n, 8, 2) for n in (0, 1)}


def named(work, groups=WORLD, linked=lambda rank: (), ahead=lambda rank: 0, seed=0):
    """Simulate steps of some work followed by a blocking collective in each group."""
    rng, now = random.Random(seed), [0.0] * 8
    calls = [{name: [] for name, ranks in groups.items() if rank in ranks} for rank in range(8)]
    for step in range(40):
        now = [now[rank] + work(rank, step) * rng.uniform(0.08, 0.12) for rank in range(8)]
        for name, ranks in groups.items():
            done = max(now[rank] for rank in ranks) + 0.002
            for rank in ranks:
                calls[rank][name].append((step, now[rank] + ahead(rank)))
                now[rank] = done
    sizes = {name: len(ranks) for name, ranks in groups.items()}
    records = [RankArrivals(r, "host", calls[r], sizes, (), linked(r)) for r in range(8)]
    return sorted(each.rank for each in find_stragglers(records))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("groups", [WORLD, GRID])
def test_only_the_slow_rank_is_named(groups, seed):
    assert named(lambda rank, _: 2 if rank == seed else 1, groups, seed=seed) == [seed]
    assert named(lambda *_: 1, groups, seed=seed) == []


def test_a_slow_node_of_two_is_named_whole():
    assert named(lambda rank, _: 3 if rank >= 4 else 1) == [4, 5, 6, 7]


def test_saves_turns_and_wrong_clocks_make_no_straggler():
    assert named(lambda rank, step: 300 if (rank, step) == (0, 20) else 1) == []
    assert named(lambda rank, step: 4 if rank == step % 8 else 1) == []
    assert named(lambda *_: 1, ahead=lambda rank: 1.5 * (rank == 5)) == []


def test_stages_are_compared_only_with_their_replicas():
    groups = {"first": range(4), "second": range(4, 8), "world": range(8)}

    def linked(rank):
        return ((rank + 4) % 8,)

    assert named(lambda rank, _: 4 if rank < 4 else 1, groups, linked) == []
    assert named(lambda rank, _: 4 if rank == 6 else 1, groups, linked) == [6]


JOB = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(8)
for step in range(1, 9):
    time.sleep(0.4 if rank == 1 else 0.1)
    dist.all_reduce(x)
    print("step", step, "loss 2.5", flush=True)
dist.destroy_process_group()
"""


def test_a_real_rank_with_four_times_the_work_is_named(local, tmp_path):
    pytest.importorskip("torch")
    project = Project(local, tmp_path).write({"gpus": 2, "run": [sys.executable, "-c", JOB]})
    project.succeed()
    (found,) = local.status(project.run_dir)["stragglers"]
    assert found["rank"] == 1 and 0.5 < found["waiting_share"] < 0.9
    assert "Straggler: work rank 1 on " in project.mw("report").stdout
