"""Leaving bad nodes out, on real Slurm, and not retrying what would only fail again."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from beds.jobs import Project, shell

from meshwright.agent.check_round import RoundReport
from meshwright.agent.health import NodeHealth, read_health
from meshwright.backends.bad_nodes import BadNodeList
from meshwright.backends.node_check import judge_nodes

TWO = {"nodes": 2, "gpus_per_node": 1}
ECC = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; exit 1"


@pytest.fixture
def project(wide_slurm, tmp_path):
    yield Project(wide_slurm, tmp_path)
    wide_slurm.clear()


def role(fault, when='[ "$(hostname)" = n2 ]'):
    """Two ranks that log a step, of which one may then fail while the other works on."""
    script = f"echo step 7 loss 2.5; if {when}; then {fault}; fi; sleep 1"
    return {"gpus": 2, "run": shell(script)}


def hosts(project, attempt):
    return sorted(project.events("node", node, attempt)[0]["host"] for node in range(2))


def listed():
    return list(BadNodeList("bed").nodes())


def test_a_spare_replaces_a_node_with_a_hardware_fault(project):
    status = project.write(role(ECC), cluster=TWO | {"spares": 1}).succeed()
    assert (status["attempt"], hosts(project, 1), hosts(project, 2)) == (
        2,
        ["n1", "n2"],
        ["n1", "n3"],
    )
    assert len(list(project.run_dir.glob("submissions/*"))) == 1
    (node,) = json.loads(project.mw("nodes", "--json").stdout)["nodes"]
    assert (node["cluster"], node["name"]) == ("bed", "n2") and "ECC" in node["reason"]


def test_a_node_that_is_guilty_twice_is_left_out_of_a_new_job(project):
    notify = {"run": shell("echo $MESHWRIGHT_STATE >>" + str(project.folder / "told"))}
    status = project.write(role("kill -9 $$"), cluster=TWO, restarts=2, notify=notify).succeed()
    assert status["attempt"] == 3 and "n2" in hosts(project, 2) and "n2" not in hosts(project, 3)
    assert (
        listed() == ["n2"] and "#SBATCH --exclude=n2\n" in (project.run_dir / "job.sh").read_text()
    )
    project.bed.clear()
    assert (project.folder / "told").read_text() == "succeeded\n"


def test_a_fault_that_follows_its_rank_clears_the_node(project):
    project.write(role("kill -9 $$", "[ $RANK = 1 ]"), cluster=TWO | {"spares": 1}, restarts=9)
    status = project.run()
    assert (status["state"], status["attempt"], listed()) == ("failed", 3, [])


def test_an_error_of_the_program_blames_no_node_and_is_tried_once_more(project):
    fault = "echo 'ValueError: bad batch'; exit 1"
    status = project.write(role(fault), cluster=TWO | {"spares": 1}, restarts=9).run()
    assert (status["state"], status["attempt"], listed()) == ("failed", 2, [])
    assert "the same error came after step 7 twice, so it is not retried" in status["warnings"]


def test_a_node_that_fails_the_recipes_check_is_replaced(project):
    checks = {"disk": {"run": shell('[ "$(hostname)" != n1 ]'), "where": "nodes"}}
    project.write(role("true"), cluster=TWO | {"spares": 1}, checks=checks).succeed()
    assert (hosts(project, 2), listed()) == (["n2", "n3"], ["n1"])


def test_a_node_that_alone_cannot_be_set_up_is_replaced(project):
    (project.folder / "env.sh").write_text('[ "$(hostname)" != n2 ]')
    project.write(role("true"), cluster=TWO | {"spares": 1}, source=["env.sh"], restarts=1)
    assert (project.succeed()["attempt"], listed()) == (3, ["n2"])


def test_the_list_never_takes_the_nodes_that_a_job_needs(project):
    project.mw("nodes", "add", "n1", "n2", "gone", "n3", check=True)
    project.write(role("true"), cluster=TWO | {"options": ["--exclude=n[4]"]})
    done = project.mw("run", "job.yaml", "--dry-run", check=True)
    assert "#SBATCH --exclude=n[4],n3\n" in done.stdout
    assert "may run on the bad nodes n1, n2: without them" in done.stderr


def test_pbs_uses_a_spare_too(pbs, tmp_path):
    project = Project(pbs, tmp_path)
    project.write(role(ECC, "[ $MESHWRIGHT_NODE = x0 ]"), cluster=TWO | {"spares": 1})
    status = project.succeed(env={"PBS_CONF_FILE": "absent"})
    assert [project.events("node", node, 2)[0]["name"] for node in range(2)] == ["x1", "x2"]
    assert len(pbs.jobs()) == 1 and "x0 is a bad node" in status["warnings"][0]


@pytest.mark.parametrize(("step", "attempts"), [("7", 2), ("$MESHWRIGHT_ATTEMPT", 3)])
def test_only_an_error_at_the_same_step_ends_the_restarts(local, tmp_path, step, attempts):
    run = shell(f"echo step {step}; echo 'KeyError: 3'; exit 1")
    assert Project(local, tmp_path).write({"run": run}, restarts=2).run()["attempt"] == attempts


def test_entries_expire_and_survive_many_writers_and_damage(monkeypatch):
    bad = BadNodeList("site")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: bad.add(f"n{n % 20}", "ECC", 100 + 100 * (n % 2)), range(40)))
    (bad.folder / "cut.json").write_text('{"format": "bad-n')
    assert len(bad.nodes()) == 20 and bad.remove("n1") and not bad.remove("n1")
    later = time.time() + 150
    monkeypatch.setattr(time, "time", lambda: later)
    assert sorted(bad.nodes()) == sorted(f"n{n}" for n in range(3, 20, 2))


@pytest.mark.parametrize("name", ["../n1", "n[1-2]", "n1\n#SBATCH", ""])
def test_a_name_that_is_no_node_is_refused(mw, name):
    done = mw("nodes", "add", name, "--cluster", "site")
    assert done.returncode == 2 and "cannot be the name of a node" in done.stderr


def judged(nodes, time_of, seed=0):
    rng, rounds = random.Random(seed), []

    def run_round(pairs):
        rounds.append(pairs)
        reports = {node: RoundReport(NodeHealth()) for node in range(nodes)}
        for pair in pairs:
            times = [time_of(node) for node in pair]
            for node in pair if None not in times else ():
                reports[node].pair_s = max(times) * rng.uniform(0.8, 1.2)
        return reports

    found = judge_nodes(nodes, run_round)
    assert len(rounds) <= 2
    return sorted(found.bad)


@pytest.mark.parametrize("nodes", [4, 5, 8, 33, 2000])
@pytest.mark.parametrize("fault", [4, None])
def test_two_rounds_find_the_slow_or_broken_nodes(nodes, fault):
    for seed in range(10):
        bad = sorted(random.Random(seed).sample(range(nodes), 1 + nodes // 16))
        assert judged(nodes, lambda node, bad=bad: fault if node in bad else 1, seed) == bad
        assert judged(nodes, lambda _: 1, seed) == judged(nodes, lambda _: None) == []


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_three_nodes_never_get_an_innocent_one_named(bad):
    assert judged(3, lambda node: 4 if node == bad else 1) == ([bad] if bad else [])
    assert judged(2, lambda node: 4 if node == bad else 1) == []


def test_health_reads_the_driver_and_the_ports(tmp_path, monkeypatch):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("""#!/bin/sh
case $1 in
--query-gpu*) printf '0, 0\\n1, 2\\n2, [N/A]\\n';;
--query-remapped*) printf '00000000:19:00.0, 0\\n00000000:3B:00.0, 1\\n';;
*) printf 'GPU 0: H100\\n\\t Link 0: 26.562 GB/s\\n\\t Link 1: <inactive>\\n';;
esac""")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for card, state in enumerate(["4: ACTIVE", "1: DOWN", "4: ACTIVE"]):
        port = Path(tmp_path, f"sys/class/infiniband/mlx5_{card}/ports/1")
        port.mkdir(parents=True)
        (port / "state").write_text(state)
    health = read_health("nvidia", 4, tmp_path)
    assert health.links == {"NVLinks": (1, 1), "InfiniBand or RoCE ports": (2, 1)}
    assert health.problems == [
        "nvidia-smi shows 3 of 4 GPUs",
        "GPU 1 has 2 uncorrected ECC errors",
        "the GPU at 00000000:3B:00.0 has failed to remap a memory row",
    ]


def test_a_link_counts_as_down_only_where_other_nodes_have_it_up():
    links = [(8, 2), (8, 2), (7, 3), (4, 0)]
    reports = {n: RoundReport(NodeHealth(links={"ports": x}), 1) for n, x in enumerate(links)}
    assert list(judge_nodes(4, lambda _: reports).bad) == [2]
