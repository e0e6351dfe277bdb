"""What every backend must do, on two nodes: this machine, real Slurm, real Ray, PBS's stand-ins.

`ssh` is Slurm again, from a laptop through a real sshd.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from beds.bed import wait_until
from beds.jobs import LINGER, Project, python, shell
from beds.ssh import RemoteProject

from meshwright.backends import BUILT_IN

EXAMPLES = Path(__file__).parents[2] / "examples"
AWKWARD = ["I'm", '72" tall', "--k=a b", '{"a": [1, "b"]}', "$HOME", "`id`", "", "é\\", "%j"]
AWKWARD += ["a\nb", "\n#SBATCH --hold\n#PBS -h\n"]


# Kubernetes is too heavy for every test run, so check_kubernetes.py runs these tests on it.
@pytest.fixture(params=[*(name for name in BUILT_IN if name != "kubernetes"), "ssh"])
def project(request, tmp_path):
    kind = RemoteProject if request.param == "ssh" else Project
    return kind(request.getfixturevalue(request.param), tmp_path)


def two_nodes(size=1, **more):
    return {"nodes": 2, "gpus_per_node": size, **more}


def test_text_and_secrets_arrive_intact_and_secrets_nowhere_else(project, tmp_path):
    project.folder = tmp_path / 'it\'s a "folder" %j\n#SBATCH --hold'
    project.folder.mkdir()
    code = """
        import json, os, sys
        values = [os.environ[f"V{n}"] for n in range(len(sys.argv) - 1)]
        print(json.dumps([sys.argv[1:], values, os.environ["PLAIN"][::-1]]))
        print(os.environ["PLAIN"], os.environ["HUB_TOKEN"])
    """
    project.write(
        {"run": python(code), "gpus": 2},
        cluster=two_nodes(setup=["env"]),
        secrets=["PLAIN"],
        name="it's\n#SBATCH --hold",
    )
    variables = [word for n, text in enumerate(AWKWARD) for word in ("-e", f"V{n}={text}")]
    secrets = {"PLAIN": "canary-one", "HUB_TOKEN": "canary-two"}
    dry = project.mw("run", "job.yaml", "--dry-run", *variables, env=secrets, check=True)
    project.succeed(*variables, "--", *AWKWARD, env=secrets)
    for rank in range(2):
        first, second = project.log(rank).splitlines()
        assert json.loads(first) == [AWKWARD, AWKWARD, "eno-yranac"]
        assert second == "[redacted] [redacted]"
    shown = dry.stdout + dry.stderr + project.done.stdout + project.done.stderr
    assert "canary" not in shown
    assert b"canary" not in project.all_files()
    assert not list(project.bed.folder.glob(f"private/{project.run_dir.name}"))


def test_passwords_in_inherited_urls_reach_set_up_and_ranks_but_no_record(project):
    env = {"PIP_INDEX_URL": "https://me:canary-1@index.invalid/simple", "PGPASSWORD": "canary-2"}
    setup = ["sleep 0 & wait", "set -x", "env", 'export INDEX_LENGTH="$${#PIP_INDEX_URL}"']
    role = {"run": shell('echo "$PIP_INDEX_URL $PGPASSWORD" | rev; env')}
    project.write(role, cluster={"setup": setup}).succeed(env=env)
    assert "PIP_INDEX_URL=https://me:[redacted]@index" in (project.run_dir / "job.log").read_text()
    if "ray_address" not in project.bed.cluster:  # There, ranks inherit the node's environment.
        assert project.log().startswith(" ".join(env.values())[::-1])
        assert f"INDEX_LENGTH={len(env['PIP_INDEX_URL'])}" in project.log()
    assert b"canary" not in project.all_files()
    assert "canary" not in project.done.stdout + project.done.stderr


def test_a_split_of_two_four_and_two_with_leases(project):
    show = 'echo "$RANK/$WORLD_SIZE $LOCAL_RANK $GROUP_RANK $CUDA_VISIBLE_DEVICES $SIDE"'
    hold = 'mkdir "$0/$CUDA_VISIBLE_DEVICES" && sleep 0.2 && rmdir "$0/$CUDA_VISIBLE_DEVICES"'
    borrow = f"mw lease eval -- sh -c '{hold} && echo $CUDA_VISIBLE_DEVICES' $MESHWRIGHT_RUN_DIR"
    roles = {
        "train": {"gpus": 2, "run": shell(show), "env": {"SIDE": "t"}},
        "rollout": {
            "gpus": 4,
            "run": shell(f"{show}; [ $GROUP_RANK = 0 ] || {{ {borrow} & {borrow} && wait $!; }}"),
            "env": {"SIDE": "r"},
        },
    }
    project.write(roles, cluster=two_nodes(4, device="h100"), pools={"eval": {"gpus": 2}})
    local = project.bed.cluster["backend"] == "local"
    project.succeed(env={"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,2,1,0"} if local else {})
    first, second = (project.events("node", node)[0]["devices"] for node in (0, 1))
    assert len(set(first)) == len(set(second)) == 4
    assert not local or first + second == list("76543210")
    for rank in range(2):
        assert project.log(rank, "train") == f"{rank}/2 {rank} 0 {','.join(first[:2])} t\n"
    for rank in range(4):
        line, *leased = project.log(rank, "rollout").splitlines()
        mask = ",".join(first[2:] if rank < 2 else second[:2])
        assert line == f"{rank}/4 {rank % 2} {rank // 2} {mask} r"
        assert len(leased) == (0 if rank < 2 else 2)
        assert set(leased) <= set(second[2:])


def test_a_crash_ends_the_other_nodes_ranks(project):
    crash = 'until [ -e "$MESHWRIGHT_RUN_DIR/up.0" ]; do sleep 0.05; done; echo broke; exit 7'
    role = {"gpus": 4, "run": shell(f"{LINGER}; [ $RANK = 3 ] && {{ {crash}; }}; wait")}
    failure = project.write(role, cluster=two_nodes(2)).run()["failure"]
    assert project.done.returncode == 1
    assert (failure["kind"], failure["role"], failure["rank"]) == ("error", "work", 3)
    assert (failure["exit_status"], failure["last_lines"]) == (7, ["up", "broke"])
    assert not project.survivors()


def test_the_loss_of_an_agent_ends_every_node(project):
    role = {"gpus": 2, "run": shell(f"{LINGER}; wait")}
    with project.write(role, cluster=two_nodes()).start() as mw:
        project.wait_until_up(2)
        project.bed.run("sh", "-c", f"kill -9 {project.events('node', 1)[0]['pid']}", check=True)
        assert json.loads(mw.communicate()[0])["state"] == "failed"
    wait_until(lambda: not project.survivors())


def test_a_detached_run_can_be_cancelled(project):
    # Slurm signals every process, so the shell must not end just because its children did.
    script = f"trap 'echo told; exit' TERM; {LINGER}; while :; do sleep 1; done"
    role = {"gpus": 2, "run": shell(script)}
    run = project.write(role, cluster=two_nodes()).run("--detach")["run_dir"]
    project.wait_until_up(2)
    assert project.bed.status(run)["state"] == "running"
    assert json.loads(project.mw("cancel", run, "--json").stdout)["state"] == "cancelled"
    wait_until(lambda: not project.survivors())
    assert "told" in project.log(0)
    assert "told" in project.log(1)


def test_a_role_finds_a_service_on_another_node_by_name(project):
    fetch = """
        import sys, urllib.request as web
        print(web.build_opener(web.ProxyHandler({})).open(f"http://{sys.argv[1]}/").status)
    """
    server = [
        sys.executable,
        "-m",
        "http.server",
        "-b",
        "${roles.server.host}",
        "${roles.server.port}",
    ]
    roles = {
        "work": {"run": [*python(fetch), "${roles.server.address}"], "after": "server"},
        "server": {"run": server, "service": True, "ready": {"http": "/"}},
    }
    project.write(roles, cluster=two_nodes()).succeed()
    assert project.log() == "200\n"
    assert not project.survivors()


def test_the_trainer_learns_across_both_nodes(project):
    pytest.importorskip("transformers")
    for name in ("quickstart.yaml", "quickstart.txt"):
        shutil.copy(EXAMPLES / name, project.folder)
    train = {"train": {"settings": {"steps": 8}}}
    project.write(train, cluster=two_nodes(), extends="quickstart.yaml").succeed()
    losses = list(project.losses().values())
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 0.3
    assert project.events("started", node=1)[0]["guards"].keys() == {"1"}


def test_an_impossible_request_to_ray_fails_at_once(ray, tmp_path):
    project = Project(ray, tmp_path)
    project.write({"run": ["true"], "gpus": 16}, cluster=two_nodes(8, device="h100"))
    assert project.run()["state"] == "failed"
    assert "needs 2 nodes with 1 CPU and 8 GPU each, but Ray has 0" in project.done.stderr


def test_a_detached_job_stops_itself_when_its_loss_stays_nan(project):
    code = """
        import os, time
        for step in range(1, 30):
            loss = "NaN" if step >= 10 and os.environ["RANK"] == "1" else 2.5
            print(f'[meshwright] {{"step": {step}, "loss": {loss}}}', flush=True)
        time.sleep(300)
    """
    project.write({"run": python(code), "gpus": 2}, cluster=two_nodes(), restarts=1)
    project.run("--detach")
    (outcome,) = wait_until(lambda: list(project.run_dir.glob("submissions/*/outcome.json")))
    failure = json.loads(outcome.read_text())["failure"]
    assert (failure["kind"], failure["rank"], failure["step"]) == ("nan_loss", 1, 10)
    assert not (project.run_dir / "attempts/2").exists()
