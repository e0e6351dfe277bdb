"""The backend contract, and what is particular to Kubernetes, on a real cluster of two nodes.

Run by `make check-kubernetes`. The contract's tests look at a run's files while it runs, so there
this machine mounts the volume. The tests that take `outside` share no run directory with the pods.
"""

import json
import time
from pathlib import Path

import pytest
from backends import test_contract as contract
from beds.bed import wait_until
from beds.fixtures import opened
from beds.jobs import Project, python, shell
from beds.kubernetes import PATIENCE_S, KubernetesBed

two_nodes = contract.two_nodes
CONTRACT = {
    name: test
    for name, test in vars(contract).items()
    if name.startswith("test_") and test.__code__.co_varnames[0] == "project"
}
globals().update(CONTRACT)

SAVES_WHEN_TOLD = """
    import os, pathlib, signal, sys, time
    saved = pathlib.Path(os.environ["MESHWRIGHT_CHECKPOINT_DIR"], os.environ["RANK"])
    if saved.exists():
        sys.exit(print("resumed from", saved.read_text()))
    def save(number, _):
        time.sleep(1)
        saved.write_text(signal.Signals(number).name)
        sys.exit(print("saved"))
    signal.signal(signal.SIGUSR1, save)
    signal.signal(signal.SIGTERM, save)
    print("up", flush=True)
    time.sleep(600)
"""
SAVING_ROLE = {"run": python(SAVES_WHEN_TOLD), "gpus": 2, "signal": "SIGUSR1"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with opened(KubernetesBed) as bed:
        (bed.folder / "volume").mkdir()
        bed.add_claim("far", bed.folder / "volume")
        bed.add_claim("near", tmp_path_factory.getbasetemp())
        yield bed


@pytest.fixture
def project(servers, tmp_path, tmp_path_factory):
    # With the host's process ids, a test can kill an agent by the id that it reported.
    servers.cluster = servers.cluster_keys(
        "near", pod={"hostPID": True}, mount=str(tmp_path_factory.getbasetemp()), mounted_here=True
    )
    yield Project(servers, tmp_path)
    servers.clear()


@pytest.fixture
def outside(servers, tmp_path):
    servers.cluster = servers.cluster_keys("far")
    yield Project(servers, tmp_path)
    servers.clear()


def status_of(project):
    return project.bed.status(project.run_dir)


def wait_for(project, condition):
    """Ask for the run's status, which updates its mirror, until the condition holds for it."""

    def look():
        status = status_of(project)
        return status if condition(status) else time.sleep(1)

    return wait_until(look, PATIENCE_S)


def wait_until_ranks_are_up(project):
    wait_for(project, lambda _: "up" in project.log(0) and "up" in project.log(1))


def job_objects(bed):
    items = bed.objects("jobs,pods,secrets")
    return [x for x in items if x["metadata"]["labels"]["app.kubernetes.io/component"] == "job"]


@pytest.mark.parametrize("word", ["text", "passwords", "split", "crash", "service", "trainer"])
def test_the_contract_from_outside(word, outside, tmp_path):
    (test,) = [test for name, test in CONTRACT.items() if f"_{word}_" in name]
    test(*(outside, tmp_path)[: test.__code__.co_argcount])


@pytest.mark.parametrize("index", [0, 1])
def test_a_drain_is_a_preemption(index, outside):
    bed = outside.bed
    outside.write(SAVING_ROLE, cluster=two_nodes(device="h100")).run("--detach")
    wait_until_ranks_are_up(outside)
    pods = [x for x in job_objects(bed) if x["kind"] == "Pod"]
    nodes = {x["metadata"]["annotations"][_INDEX]: x["spec"]["nodeName"] for x in pods}
    assert sorted(nodes.values()) == ["n1", "n2"]
    bed.kubectl("drain", nodes[str(index)], "--delete-emptydir-data")
    waiting = wait_for(outside, lambda status: "cannot be scheduled" in status["detail"])
    assert waiting["state"] == "queued"
    assert waiting["detail"].startswith("1 of 2 pods run")
    assert not (outside.run_dir / "attempts/2").exists()
    bed.kubectl("uncordon", nodes[str(index)])
    status = wait_for(outside, lambda status: status["state"] in ("succeeded", "failed"))
    assert (status["state"], status["attempt"]) == ("succeeded", 2)
    first = json.loads((outside.run_dir / "attempts/1/result.json").read_text())
    assert first["failure"]["kind"] == "preempted"
    for rank in range(2):
        assert outside.log(rank) == "up\nsaved\n"
        assert outside.log(rank, attempt=2) == "resumed from SIGUSR1\n"
    assert not (outside.run_dir / "checkpoints").exists()
    outside.mw("fetch", outside.run_dir, "checkpoints", check=True)
    assert (outside.run_dir / "checkpoints/1").read_text() == "SIGUSR1"


_INDEX = "batch.kubernetes.io/job-completion-index"


def test_logs_cancel_and_resume_from_outside(outside):
    run = outside.write(SAVING_ROLE, cluster=two_nodes()).run("--detach")["run_dir"]
    wait_until(lambda: outside.mw("logs", run, "--raw").stdout == "up\nup\n", PATIENCE_S)
    assert json.loads(outside.mw("cancel", run, "--json").stdout)["state"] == "cancelled"
    wait_until(lambda: not job_objects(outside.bed))
    resumed = outside.mw("resume", run, "--json", check=True)
    assert json.loads(resumed.stdout)["state"] == "succeeded"
    assert outside.log(1, attempt=2) == "resumed from SIGTERM\n"


def test_a_suspended_job_starts_whole_and_survives_another_suspension(outside):
    """This is all that Kueue does to a Job, when it admits it and when it preempts it."""
    outside.write(SAVING_ROLE, cluster=two_nodes(queue="team"))
    job = "job/" + outside.run("--detach")["job_id"]
    assert status_of(outside)["detail"] == "Kueue has not admitted it from team"

    def suspend(value):
        outside.bed.kubectl("patch", job, "-p", json.dumps({"spec": {"suspend": value}}))

    suspend(False)
    wait_until_ranks_are_up(outside)
    suspend(True)
    wait_until(lambda: "Pod" not in [x["kind"] for x in job_objects(outside.bed)])
    suspend(False)
    assert wait_for(outside, lambda x: x["state"] in ("succeeded", "failed"))["attempt"] == 2
    assert outside.log(1, attempt=2) == "resumed from SIGUSR1\n"


def test_code_and_assets_arrive_and_nothing_outlives_the_job(outside, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    (data / "rows").write_text("an asset\n")
    outside.folder = outside.folder / "$(MESHWRIGHT_NODE) $$"
    outside.folder.mkdir()
    (outside.folder / "notes").write_text("the checkout\n")
    settings = outside.bed.cluster["kubernetes"] | {
        "shared_memory": "1GiB",
        "rdma": {"rdma/hca": 1},
    }
    settings["patch"]["spec"]["ttlSecondsAfterFinished"] = 5
    script = 'cat notes "$FULL" "$0/rows"; df --output=size /dev/shm | tail -1; ls /volume'
    outside.write(
        {"run": [*shell(script), "${assets.data}"]},
        assets={"data": {"path": str(data)}},
        cluster={"kubernetes": settings},
    )
    outside.succeed("-e", f"FULL={outside.folder}/notes")
    assert outside.log().split("\n")[:3] == ["the checkout", "the checkout", "an asset"]
    assert outside.log().split()[-2:] == [str(2**20), "meshwright"]
    wait_until(lambda: not job_objects(outside.bed))


def test_no_rank_starts_unless_every_pod_does(outside):
    settings = outside.bed.cluster["kubernetes"] | {"start_timeout": "15s"}
    cluster = {"nodes": 3, "gpus_per_node": 1, "kubernetes": settings}
    failure = outside.write({"run": ["true"], "gpus": 3}, cluster=cluster).run()["failure"]
    assert "of 3 did not start within" in failure["message"]
    assert "didn't match pod anti-affinity rules" in outside.done.stderr
    assert not (outside.run_dir / "attempts").exists()
    assert all(
        x["status"]["phase"] != "Running" for x in job_objects(outside.bed) if x["kind"] == "Pod"
    )


def test_a_pod_that_cannot_be_scheduled_is_named(outside):
    cluster = {"device": "h100", "gpus_per_node": 8}
    run = outside.write({"run": ["true"], "gpus": 8}, cluster=cluster).run("--detach")["run_dir"]
    wait_for(outside, lambda status: "2 Insufficient nvidia.com/gpu" in status["detail"])
    assert json.loads(outside.mw("cancel", run, "--json").stdout)["state"] == "cancelled"


def test_a_node_that_a_job_finds_bad_is_avoided_by_the_next(outside, tmp_path):
    env = {"MESHWRIGHT_BAD_NODES": str(tmp_path / "lists")}
    fault = 'echo "CUDA error: uncorrectable ECC error encountered"; exit 1'
    role = {"run": shell(f"[ $MESHWRIGHT_NODE = n2 ] || {{ {fault}; }}; sleep 60"), "gpus": 2}
    assert outside.write(role, cluster=two_nodes()).run(env=env)["state"] == "failed"
    assert "n1" in outside.mw("nodes", env=env, check=True).stdout
    outside.write({"run": shell("echo $MESHWRIGHT_NODE")}).succeed(env=env)
    assert "leaving out the bad nodes n1" in outside.done.stderr
    assert outside.log() == "n2\n"


def test_a_sweep_needs_only_the_permissions_that_the_manual_lists(outside):
    bed, manual = outside.bed, (Path(__file__).parents[2] / "docs/kubernetes.md").read_text()
    rules = manual[manual.index("rules:") :].partition("```")[0]
    head = "apiVersion: rbac.authorization.k8s.io/v1\nkind: Role\nmetadata: {name: user}\n"
    (bed.folder / "role.yaml").write_text(head + rules)
    bed.kubectl("apply", "-f", bed.folder / "role.yaml")
    bed.kubectl("create", "rolebinding", "guest", "--role=user", "--user=guest")
    try:
        cluster = {"kubernetes": bed.cluster["kubernetes"] | {"context": "guest"}}
        role = {"run": shell("echo $N")}
        outside.write(role, cluster=cluster, env={"N": "0"}, sweep={"grid": {"env.N": [1, 2]}})
        outside.mw("sweep", "job.yaml", check=True)
    finally:
        bed.kubectl("delete", "rolebinding", "guest")
    logs = outside.folder.glob("runs/**/attempts/1/logs/work.0.log")
    assert sorted(log.read_text() for log in logs) == ["1\n", "2\n"]


def test_a_failed_set_up_line_ends_the_job(outside):
    cluster = two_nodes(setup=['[ "$JOB_COMPLETION_INDEX" = 0 ] || ls /absent'])
    failure = outside.write({"run": ["true"], "gpus": 2}, cluster=cluster).run()["failure"]
    assert "set-up line failed" in failure["message"]
    assert "/absent" in (outside.run_dir / "job.1.log").read_text()


def test_a_job_whose_id_was_never_recorded_is_not_sent_twice(outside):
    status = outside.write(SAVING_ROLE, cluster=two_nodes()).run("--detach")
    record = Path(status["run_dir"], "submissions/1/submission.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"job_id": None}))
    outside.mw("resume", status["run_dir"], "--detach", check=True)
    jobs = [x["metadata"]["name"] for x in job_objects(outside.bed) if x["kind"] == "Job"]
    assert jobs == [status["job_id"]]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.container.image=localhost/absent:1", "localhost/absent:1 cannot be pulled"),
        ("cluster.container.python=python2.9", '"python2.9": executable file not found'),
        ("cluster.volume=absent", "there is no volume claim 'absent' in the namespace lab"),
        ("cluster.kubernetes.context=guest", 'User "guest" cannot get resource'),
        ("cluster.kubernetes.context=absent", "absent"),
        ("cluster.kubernetes.patch.spec.bakoffLimit=1", 'unknown field "spec.bakoffLimit"'),
    ],
)
def test_what_keeps_a_job_from_starting_is_named_and_leaves_nothing(override, message, outside):
    done = outside.write({"run": ["true"]}).mw("run", "job.yaml", override)
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr
    assert status_of(outside)["state"] == "failed"
    wait_until(lambda: not job_objects(outside.bed))
