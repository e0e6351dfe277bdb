"""Many followers, a terminal and PBS, through a real sshd. `make check-ssh` runs it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import beds
import pytest
from beds.bed import wait_until
from beds.jobs import shell
from beds.ssh import PLAIN_MACHINE, UID, UNTIL_TOLD, RemoteProject, script


@pytest.fixture
def project(ssh, tmp_path):
    return RemoteProject(ssh, tmp_path)


def test_pbs_and_a_folder_that_the_far_side_names(project):
    bed, commands = project.bed, project.bed.home / "pbs"
    for name in ("bin", "jobs", "faults"):
        (commands / name).mkdir(parents=True)
    program = shutil.copy(Path(beds.__file__).with_name("pbs_commands.py"), commands)
    for name in ("qsub", "qstat", "mpiexec"):
        script(commands / "bin" / name, f'exec python3 -I -S {program} {commands} {name} "$@"')
    subprocess.run(["chown", "-R", str(UID), commands], check=True)
    remote = {"folder": "${env:SCRATCH}/.meshwright"}
    project.write({"run": ["echo", "ran"]}, cluster={"backend": "pbs", "remote": remote})
    login = {"SCRATCH": str(bed.home), "PATH": f"{commands}/bin:{bed.home}/bin:/usr/bin"}
    assert project.succeed(env=login)["backend"] == "pbs"
    dry = project.mw("run", "job.yaml", "--dry-run", "--json", check=True)
    assert Path(json.loads(dry.stdout)["run_dir"]).parent == project.run_dir.parent


def test_many_followers_share_one_login_through_a_jump_host(project, tmp_path):
    bed, count = project.bed, 11
    project.write({"run": shell(UNTIL_TOLD)}, cluster={"ssh": "site", **PLAIN_MACHINE})
    bed.mw("run", "job.yaml", "--detach", cwd=tmp_path, env=bed.answering, check=True)
    bed.cut("site")
    logins, codes = bed.logins(), bed.codes_asked()
    with ExitStack() as stack:
        options = {"cwd": tmp_path, "env": bed.answering}
        followers = [
            stack.enter_context(bed.start_mw("logs", "-f", "--raw", **options))
            for _ in range(count)
        ]
        assert [each.stdout.readline() for each in followers] == ["before\n"] * count
        (project.run_dir / "go").touch()
        assert [each.communicate()[0] for each in followers] == ["after\n"] * count
    assert (bed.logins() - logins, bed.codes_asked() - codes) == (2, 1)  # One is the jump host's.
    wait_until(lambda: not bed.login_processes())
    bed.cut("site")


def test_a_code_typed_at_a_terminal_outlasts_ctrl_c(project, tmp_path):
    bed = project.bed
    project.write({"run": shell(UNTIL_TOLD)}, cluster={"ssh": "site", **PLAIN_MACHINE})
    terminal, device = os.openpty()
    command = ("setsid", "--ctty", "--wait", sys.executable, "-m", "meshwright", "run", "job.yaml")
    argv, options = bed.on_laptop(*command, cwd=tmp_path)

    def read_until(text, seen=b""):
        while text not in seen:
            seen += os.read(terminal, 4096)

    with bed.popen(*argv, stdin=device, stdout=device, stderr=device, **options) as mw:
        os.close(device)
        read_until(b"One-time password")
        os.write(terminal, subprocess.check_output([bed.answering["SSH_ASKPASS"], "typed"]))
        read_until(b"[work.0] before")
        os.write(terminal, b"\x03")
        read_until(b"is cancelled")
        assert mw.wait() == 1
    os.close(terminal)
    assert "closed the connection" in bed.mw("connect", "site", "--close").stderr
