"""What is particular to Slurm, on the real one."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from beds.bed import wait_until
from beds.jobs import Project, python, shell

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO_NODES = {"nodes": 2, "gpus_per_node": 1}
CHECKPOINTS_ONCE = python("""
    import os, pathlib, signal, sys, time
    if os.environ["MESHWRIGHT_ATTEMPT"] != "1":
        sys.exit()
    got = []
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
    pathlib.Path(os.environ["MESHWRIGHT_RUN_DIR"], "up." + os.environ["RANK"]).touch()
    while not got:
        time.sleep(0.02)
    time.sleep(1)
    print("saved after", len(got))
""")


@pytest.fixture
def project(slurm, tmp_path):
    return Project(slurm, tmp_path)


def shim(folder, name, script, bed):
    """Return variables that put a script in the place of one of Slurm's commands."""
    (folder / "bin").mkdir(exist_ok=True)
    real = shutil.which(name)
    (folder / "bin" / name).write_text(f"#!/bin/bash\nREAL={real}\n{script}\n")
    (folder / "bin" / name).chmod(0o755)
    return {"PATH": f"{folder / 'bin'}:{bed.env['PATH']}"}


def attempt_kinds(project):
    results = [
        json.loads(p.read_text()) for p in sorted(project.run_dir.glob("attempts/*/result.json"))
    ]
    return [result["failure"] and result["failure"]["kind"] for result in results]


@pytest.mark.slow
def test_a_preempted_trainer_is_requeued_and_resumes_to_the_same_losses(project, local, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "alone").mkdir()
    alone = Project(local, tmp_path / "alone")
    train = {"train": {"settings": {"steps": 100_000}}}
    for each in (alone, project):
        for name in ("quickstart.yaml", "quickstart.txt"):
            shutil.copy(EXAMPLES / name, each.folder)
        each.write(train, cluster=TWO_NODES, extends="quickstart.yaml")
    project.run("--detach")
    wait_until(project.losses)
    project.bed.run("sbatch", "-p", "urgent", "-N2", "--exclusive", "--wrap", "true", check=True)
    # The uninterrupted run fills the seconds for which Slurm holds a requeued job back.
    with alone.start(stderr=subprocess.DEVNULL) as mw:
        wait_until((project.run_dir / "attempts/1/result.json").exists)
        before = project.losses(1)
        last = max(before) + 10
        wait_until(lambda: last in alone.losses(), 200)
        mw.terminate()
        mw.communicate()
    wait_until(lambda: last in project.losses(2), 200)
    project.mw("cancel", check=True)
    assert attempt_kinds(project) == ["preempted", None]
    after = project.losses(2)
    assert min(after) == max(before) + 1
    resumed, expected = (
        {step: loss for step, loss in losses.items() if step <= last}
        for losses in (before | after, alone.losses())
    )
    assert resumed == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("sent", "kind"), [("--batch --signal=USR2", "time_limit"), ("--signal=TERM", "preempted")]
)
def test_each_rank_gets_one_checkpoint_signal_and_the_job_one_requeue(project, sent, kind):
    role = {"gpus": 2, "run": CHECKPOINTS_ONCE, "signal": "USR1"}
    budgets = {"preempted": 0, "time_limit": 0} | {kind: 1}
    project.write(role, cluster=TWO_NODES | {"walltime": "1h"}, requeue=budgets)
    status = project.run("--detach", env={"HUB_TOKEN": "canary-value"})
    assert "#SBATCH --signal=B:USR2@120\n" in (project.run_dir / "job.sh").read_text()
    project.wait_until_up(2)
    project.bed.run("scancel", *sent.split(), status["job_id"], check=True)
    project.bed.hasten(status["job_id"])
    status = project.bed.wait_for_end(status["run_dir"])
    assert status["state"] == "succeeded", status
    assert [project.log(rank) for rank in (0, 1)] == ["saved after 1\n"] * 2
    assert attempt_kinds(project) == [kind, None]


def test_a_job_that_loses_a_node_runs_again(project):
    script = '[ $MESHWRIGHT_ATTEMPT = 2 ] || { touch "$MESHWRIGHT_RUN_DIR/up.$RANK"; sleep 300; }'
    run = project.write({"gpus": 2, "run": shell(script)}, cluster=TWO_NODES).run("--detach")
    project.wait_until_up(2)
    for state in ("down", "resume"):
        project.bed.run("scontrol", "update", "node=n2", f"state={state}", "reason=x", check=True)
    project.bed.hasten(run["job_id"])
    status = project.bed.wait_for_end(run["run_dir"])
    assert (status["state"], status["attempt"]) == ("succeeded", 2)
    assert not project.survivors()


def test_a_short_job_is_warned_in_its_last_quarter_and_not_requeued_unasked(project):
    role = {"run": CHECKPOINTS_ONCE, "signal": "USR1"}
    project.write(role, cluster={"walltime": "8s", "warning": "120s"})
    assert project.run()["failure"]["kind"] == "time_limit"
    assert "--signal" not in (project.run_dir / "job.sh").read_text()
    assert project.log() == "saved after 1\n"


def test_a_cancel_gives_a_long_save_its_grace_whatever_slurm_allows(project):
    script = """
        trap 'sleep 1; squeue -h -j $SLURM_JOB_ID -o %T; exit' TERM
        touch "$MESHWRIGHT_RUN_DIR/up.0"; sleep 300 & wait
    """
    status = project.write({"run": shell(script)}, grace=600).run("--detach")
    project.wait_until_up(1)
    project.mw("cancel", status["run_dir"], check=True)
    assert project.bed.wait_for_end(status["run_dir"])["state"] == "cancelled"
    # A job that Slurm has begun to end, and would kill after KillWait, is COMPLETING.
    assert project.log() == "RUNNING\n"


def test_scancel_by_hand_is_a_cancel_and_leaves_no_secret(project):
    role = {"run": shell("""trap '' TERM; touch "$MESHWRIGHT_RUN_DIR/up.0"; sleep 300""")}
    env = {"HUB_TOKEN": "canary-value", "DATABASE_URL": "postgres://me:canary@db.invalid/runs"}
    status = project.write(role, grace=1).run("--detach", env=env)
    project.wait_until_up(1)
    private = project.bed.folder / "private" / status["id"]
    assert (private / "secrets.json").stat().st_mode & 0o777 == 0o600
    stored = list((project.bed.folder / "state").rglob("environment"))
    assert stored
    assert not any(b"canary" in path.read_bytes() for path in stored)
    project.bed.run("scancel", status["job_id"], check=True)
    wait_until(lambda: not private.exists())
    assert project.bed.wait_for_end(status["run_dir"])["state"] == "cancelled"


def test_the_secrets_of_a_deleted_run_are_removed_and_a_queued_ones_kept(project):
    project.write({"run": ["true"]}, cluster={"options": ["--hold"]})
    deleted, kept = (project.run("--detach", env={"HUB_TOKEN": "canary-value"}) for _ in range(2))
    project.bed.run("scancel", deleted["job_id"], check=True)
    shutil.rmtree(deleted["run_dir"])
    project.mw("status", check=True)
    assert not (project.bed.folder / "private" / deleted["id"]).exists()
    assert (project.bed.folder / "private" / kept["id"] / "secrets.json").exists()
    project.mw("cancel", kept["run_dir"], check=True)


def test_a_job_runs_inside_an_allocation_under_its_own_time_limit(project):
    role = {"gpus": 2, "run": shell('echo "$(hostname) $MASTER_ADDR $SLURM_PROCID"; sleep $NAP')}
    project.write(role, cluster=TWO_NODES)
    mw = f"{sys.executable} -m meshwright run job.yaml --json"
    before = len(project.bed.job_names())
    # The second is started from inside a step, as a run's own ranks would.
    script = f"{mw} -e NAP=0 >a; srun -N1 -n1 {mw} -e NAP=300 cluster.walltime=3s >b"
    project.bed.run("salloc", "-N2", "sh", "-c", script, cwd=project.folder)
    first, second = (json.loads((project.folder / name).read_text()) for name in "ab")
    assert first["state"] == "succeeded"
    assert Path(first["run_dir"], "attempts/1/logs/work.1.log").read_text() == "n2 n1 1\n"
    assert second["failure"]["kind"] == "time_limit"
    assert len(project.bed.job_names()) == before + 1


def test_the_master_is_the_node_of_rank_zero_in_any_order(project):
    (project.folder / "hosts").write_text("n2\nn1\n")
    launcher = ["env", f"SLURM_HOSTFILE={project.folder}/hosts", "srun", "-n2", "-m", "arbitrary"]
    role = {"gpus": 2, "run": shell('echo "$(hostname) $MASTER_ADDR"')}
    project.write(role, cluster=TWO_NODES | {"launcher": launcher}).succeed()
    assert [project.log(0), project.log(1)] == ["n2 n2\n", "n1 n2\n"]


def test_sbatch_sees_no_state_of_the_job_that_submits(project):
    env = shim(
        project.folder, "sbatch", f'env >{project.folder}/seen; exec $REAL "$@"', project.bed
    )
    env |= {"SLURM_ARRAY_JOB_ID": "9", "SLURM_CPU_BIND": "mask_cpu:0x1", "SBATCH_ARRAY_INX": "1-9"}
    project.write({"run": ["true"]}).succeed(env=env | {"HUB_TOKEN": "canary-value"})
    seen = (project.folder / "seen").read_text()
    assert re.findall(r"^(?:SLURM|SBATCH|HUB)_\w+", seen, re.MULTILINE) == ["SLURM_CONF"]


def test_a_refusal_is_shown_with_its_cause(project):
    project.write({"run": ["true"]}, cluster={"queue": "short", "walltime": "1h"})
    done = project.mw("run", "job.yaml", env={"HUB_TOKEN": "canary-value"})
    assert done.returncode == 1
    assert "Requested time limit is invalid" in done.stderr
    assert not (project.bed.folder / "private" / project.run_dir.name).exists()


def test_a_failed_set_up_line_fails_the_run_with_its_output(project):
    project.write(
        {"run": ["true"]}, cluster={"setup": ["export A=1", "ls /no/such/toolkit", "true"]}
    )
    assert project.run(env={"HUB_TOKEN": "canary-value"})["state"] == "failed"
    assert "/no/such/toolkit" in project.done.stderr
    wait_until(lambda: not (project.bed.folder / "private" / project.run_dir.name).exists())


def test_a_crash_after_sbatch_does_not_submit_twice(project):
    env = shim(project.folder, "sbatch", '$REAL "$@" >/dev/null; kill -9 $PPID', project.bed)
    project.write({"run": shell("echo once")}, cluster={"options": ["--hold"]})
    assert project.mw("run", "job.yaml", env=env).returncode != 0
    status = json.loads(project.mw("resume", "--detach", "--json").stdout)
    assert (status["state"], status["detail"]) == ("queued", "JobHeldUser")
    project.bed.run("scontrol", "release", status["job_id"], check=True)
    assert project.mw("resume").returncode == 0
    assert [name for name in project.bed.job_names() if status["id"] in name] == [status["id"]]
    assert project.log() == "once\n"


def test_a_sites_job_limit_makes_the_next_job_wait(project):
    queues = [{"name": "short", "max_jobs": 1}]
    project.write({"run": ["true"]}, cluster={"queues": queues, "walltime": "2m"})
    first = project.run("--detach", "cluster.options=[--hold]")
    with project.start() as second:
        assert any("waiting for room in the queue" in line for line in second.stderr)
        project.mw("cancel", first["run_dir"], check=True)
        assert json.loads(second.communicate()[0])["state"] == "succeeded"
    assert project.bed.status(first["run_dir"])["state"] == "cancelled"


def test_an_outage_is_unknown_and_a_forgotten_job_is_lost(project):
    run = project.write({"run": ["true"]}, cluster={"options": ["--hold"]}).run("--detach")[
        "run_dir"
    ]
    error = "slurm_load_jobs error: Unable to contact slurm controller (connect failure)"
    down = shim(project.folder, "squeue", f"echo '{error}' >&2; exit 1", project.bed)
    status = json.loads(project.mw("status", run, "--json", env=down).stdout)
    assert (status["state"], status["detail"]) == ("unknown", error)
    for command in ("cancel", "resume"):
        assert project.mw(command, run, env=down).returncode == 1
    assert project.bed.job_names("PENDING") == [status["id"]]
    # The real sacct answers that accounting is off; then one that has the job answers.
    forgot = shim(project.folder, "squeue", "", project.bed)
    assert json.loads(project.mw("status", run, "--json", env=forgot).stdout)["state"] == "lost"
    shim(
        project.folder,
        "sacct",
        f"echo '{status['job_id']}|NODE_FAIL|1:0|{status['id']}'",
        project.bed,
    )
    status = json.loads(project.mw("status", run, "--json", env=forgot).stdout)
    assert status["failure"]["kind"] == "hardware"


def test_ctrl_c_cancels_a_queued_job(project):
    project.write({"run": ["true"]}, cluster={"options": ["--hold"]})
    with project.start() as mw:
        assert any("is queued" in line for line in mw.stderr)
        project.bed.send_signal(mw, signal.SIGINT)
        assert json.loads(mw.communicate()[0])["state"] == "cancelled"
    assert project.bed.job_names("PENDING") == []


def test_a_site_drafted_from_sinfo_runs_a_job(project):
    code = "from meshwright.backends.survey import draft_site; print(draft_site())"
    draft = project.bed.run(sys.executable, "-c", code, check=True).stdout
    assert '{name: short, max_nodes: 2, max_walltime: "00:05:00"}' in draft
    (project.folder / "site.yaml").write_text(draft)
    role = {"gpus": 8, "run": shell('echo "$CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE"')}
    (project.folder / "job.yaml").write_text(
        json.dumps({"site": "site.yaml", "roles": {"work": role}})
    )
    assert project.succeed()["queue"] == "gpu"
    assert project.log(7) == "0,1,2,3 8\n"
