"""`cluster.ssh`, from a laptop through a real sshd to real Slurm."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from beds.bed import wait_until
from beds.jobs import shell
from beds.ssh import PLAIN_MACHINE, UNTIL_TOLD, RemoteProject, script

STEPS = 'for n in 1 2 3 4 5 6; do echo "[meshwright] {\\"step\\": $n, \\"step_s\\": 0.5}"; done'


@pytest.fixture
def project(ssh, tmp_path):
    return RemoteProject(ssh, tmp_path)


def git(folder, *words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def on_macos(project, program):
    """Run Python on the laptop, without what macOS lacks, and return its output."""
    hiding = Path(__file__).with_name("as_on_macos.py")
    argv, options = project.bed.on_laptop(sys.executable, hiding, program, cwd=project.folder)
    return project.bed.run(*argv, check=True, **options).stdout


def json_on_macos(project, *words):
    return json.loads(
        on_macos(project, f"from meshwright.cli import main; main({[*words, '--json']})")
    )


def far_files(bed):
    return [path for path in (bed.home / ".meshwright/code").rglob("*") if path.is_file()]


def test_only_changed_and_public_code_is_sent(project, tmp_path):
    key = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64
    files = {
        "main.sh": "cat lib.txt data/set.txt; echo out >data/written",
        "lib.txt": "one ",
        "old.txt": "",
        "big.bin": "",
    }
    files |= {".env": "canary", "cloud.json": key + "canary", "data/set.txt": "rows "}
    (tmp_path / "data").mkdir()
    for name, text in (files | {".gitignore": "runs\ndata\n*.bin\n"}).items():
        (tmp_path / name).write_text(text)
    variables = {"API_KEY": "canary-0123456789", "AT": "${env:HOME}", "RATE": "${env:RATE}"}
    run = shell('. ./main.sh; echo "$AT $RATE ${#API_KEY} [$UNNAMED] $(id -un)"')
    project.write({"run": [*run, "data"]}, env=variables, cluster=PLAIN_MACHINE)
    git(tmp_path, "init")
    git(tmp_path, "add", "main.sh", "lib.txt")
    git(tmp_path, "commit", "-m", "Start")

    def ran(*words):
        env = {"RATE": "3", "UNNAMED": "canary", "OTHER_TOKEN": "canary"}
        return project.bed.mw(*words, cwd=tmp_path, env=env, check=True)

    first = ran("run", "job.yaml")
    assert f"one rows {project.bed.home} 3 17 [] visitor" in first.stdout
    assert "stays on this machine: .env, cloud.json" in first.stderr
    (tmp_path / "lib.txt").write_text("two ")
    (tmp_path / "old.txt").unlink()
    second = ran("resume", "--new-code")
    assert "sent to box: lib.txt\n" in second.stderr
    assert "two rows" in second.stdout
    assert " 3 17 [] visitor" in second.stdout
    sent = far_files(project.bed)
    assert not {"old.txt", "big.bin", ".env", "cloud.json"} & {path.name for path in sent}
    assert b"canary" not in b"".join(map(Path.read_bytes, sent)) + project.all_files()
    mirrored = [path for path in project.mirror.rglob("*") if path.is_file()]
    assert b"canary" not in b"".join(map(Path.read_bytes, mirrored))
    ran("fetch")
    assert (project.mirror / "code/data/written").read_text() == "out\n"
    assert "+two" in (project.mirror / "code.diff").read_text()


def test_reports_gates_and_results_from_python_as_on_macos(project, tmp_path):
    save = 'mkdir -p "$MESHWRIGHT_RUN_DIR/checkpoints"; echo w >"$MESHWRIGHT_RUN_DIR/checkpoints/w"'
    project.write({"run": shell(f"{STEPS}; {save}")}, cluster=PLAIN_MACHINE)
    program = """if True:
        import meshwright as mw
        status = mw.run_recipe("job.yaml")
        assert status.state == "succeeded", status
        assert mw.load_report().summary.mean_step_s == 0.5
        assert not (status.run.path / "checkpoints").exists()
        (folder,) = mw.fetch_run(status.run, ["checkpoints"])
        assert (folder / "w").read_text() == "w\\n"
        from meshwright.cli import main
        gated = "run job.yaml gate.baseline=base.json gate.min_steps=2"
        for line in ("status", "logs", "cancel", "resume", "gate latest --save base.json", gated):
            try:
                main(line.split())
            except SystemExit as end:
                assert not end.code, line
    """
    on_macos(project, program)
    assert (project.mirror / "gate.md").exists()


def test_an_error_names_the_users_own_file_and_leaves_no_run(project, tmp_path):
    done = project.write({"run": ["sh", "absent.sh"]}).mw("run", "job.yaml")
    assert done.returncode == 2
    assert f"error: {tmp_path}/job.yaml:" in done.stderr
    assert f"the script {tmp_path}/absent.sh does not exist" in done.stderr
    assert not list(tmp_path.glob("runs/*"))


def test_an_old_python_is_named(project):
    script(project.bed.home / "bin/old", '[ "$1" = -V ] && echo Python 3.6.8')
    remote = {"python": "~/bin/old"}
    done = project.write({"run": ["true"]}, cluster={"remote": remote}).mw("run", "job.yaml")
    assert "box has no Python 3.11 or later at ~/bin/old" in done.stderr
    assert "Python 3.6.8" in done.stderr


def test_a_sweep_and_a_search_as_on_macos(project, tmp_path):
    run = shell(f'[ $SIZE -le 2 ] || {{ echo "CUDA out of memory"; exit 1; }}; {STEPS}')
    keys = {"vars": {"size": 1}, "env": {"SIZE": "${vars.size}"}}
    project.write({"run": run}, sweep={"grid": {"vars.size": [1, 2]}}, **keys)
    points = json_on_macos(project, "sweep", "job.yaml")["points"]
    assert [(x["state"], x["mean_step_s"]) for x in points] == [("succeeded", 0.5)] * 2
    assert all(Path(x["run_dir"], "launch.json").is_relative_to(tmp_path) for x in points)
    assert all(Path(x["run_dir"], "launch.json").exists() for x in points)
    again = project.mw("sweep", "job.yaml", "--status", "--json", check=True)
    assert json.loads(again.stdout)["points"] == points
    assert len(json_on_macos(project, "sweep", "job.yaml", "--dry-run")["points"]) == 2
    search = {"largest": "vars.size", "among": [2, 3]}
    project.write({"run": run}, fit=search, cluster=PLAIN_MACHINE, **keys)
    (found,) = json_on_macos(project, "fit", "job.yaml")["results"]
    assert (found["largest"], found["too_large"]) == (2, 3)


def test_a_login_that_cannot_ask_fails_at_once(project):
    done = project.write({"run": ["true"]}, cluster={"ssh": "site"}).mw("run", "job.yaml")
    assert done.returncode == 1
    assert "needs a code or a password, and there is no terminal" in done.stderr
    done = project.mw("connect", "stranger")
    assert "the host key of stranger is not known yet" in done.stderr
    assert not (project.bed.laptop / "no_hosts").exists()


@contextmanager
def held_in(bed, program, *, having_run):
    """Make a far command stop before or after its work. The block gets a way to wait for that."""
    reached, path = bed.home / "reached", bed.home / "bin" / program
    real = f'/usr/bin/{program} "$@"'
    hold = f"touch {reached}; while [ -e {path} ]; do sleep 0.1; done"
    script(path, f"{real}; {hold}" if having_run else f"{hold}; {real}")
    try:
        yield lambda: wait_until(reached.exists)
    finally:
        path.unlink()
        reached.unlink(missing_ok=True)


@pytest.mark.parametrize("phase", ["preflight", "before sbatch", "after sbatch"])
def test_a_cut_during_the_submission_gives_one_job(project, phase):
    bed, program = project.bed, "uname" if phase == "preflight" else "sbatch"
    project.write({"run": ["echo", "once"]}, checks={"first": {"run": ["uname"]}})
    with held_in(bed, program, having_run=phase == "after sbatch") as reach, project.start() as mw:
        reach()
        bed.cut()
        out, err = mw.communicate()
    assert (json.loads(out)["state"], mw.returncode) == ("unknown", 1)
    assert f"`mw resume {project.mirror}` finds it" in err
    wait_until(lambda: not bed.login_processes())
    project.mw("resume", check=True)
    assert sum(name.startswith(project.mirror.name) for name in bed.job_names()) == 1
    assert [path.read_text() for path in project.run_dir.glob("attempts/*/logs/*")] == ["once\n"]


def test_a_cut_while_installing_or_sending_submits_nothing(project, tmp_path):
    bed, jobs = project.bed, project.bed.job_names()
    remote = {"folder": "it's second", "setup": ["echo chatter; set -- x", "export SIZE=-c"]}
    project.write({"run": shell("wc $SIZE data")}, cluster={"remote": remote})
    (tmp_path / "data").write_bytes(os.urandom(200_000))
    for limit, said in (("100000", "was lost"), ("500000", "installing meshwright")):
        done = bed.mw("run", "job.yaml", cwd=tmp_path, env={"CUT_AFTER_BYTES": limit})
        assert (done.returncode, said in done.stderr) == (1, True), done.stderr
    assert bed.job_names() == jobs
    assert "200000 data" in project.mw("resume", check=True).stdout


def test_a_cut_while_following_leaves_the_job_running(project, tmp_path):
    bed = project.bed
    project.write({"run": shell(UNTIL_TOLD)}, cluster={"ssh": "site"})
    with project.start(env=bed.answering) as mw:
        wait_until(lambda: list(tmp_path.glob("runs/*/attempts/1/logs/work.0.log")))
        bed.cut("site")
        assert (json.loads(mw.communicate()[0])["state"], mw.returncode) == ("unknown", 1)
    assert "needs a code" in bed.status(project.mirror)["detail"]
    assert "needs a code" in project.mw("cancel").stderr
    (project.run_dir / "go").touch()
    done = bed.mw("logs", "-f", "--raw", cwd=tmp_path, env=bed.answering, check=True)
    assert done.stdout == "before\nafter\n"
    bed.cut("site")
    assert bed.status(project.mirror)["state"] == "succeeded"
