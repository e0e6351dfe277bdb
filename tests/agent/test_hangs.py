"""Hangs are caught by their length, and a rank's Python is left as the user set it up."""

import os
import pty
import select
import subprocess
import sys
import textwrap

import pytest

from meshwright.agent.pace import Pace
from meshwright.agent.results import load_hangs
from meshwright.base.rundir import find_run

STEPS = """
import os, time
rank = int(os.environ["RANK"])
def barrier(seconds):
    time.sleep(seconds)
def steps():
    for step in range(8):
        print(f"step {step} loss 1.0")
        time.sleep(0.1)
"""


def role(project, code, **more):
    (project.folder / "train.py").write_text(STEPS + textwrap.dedent(code))
    return {"gpus": 3, "run": [sys.executable, "train.py"], "least_pause": 0.2} | more


def test_by_default_a_hang_is_told_and_the_job_goes_on(project):
    code = """
        def read_batch():
            time.sleep(6)
        steps()
        read_batch() if rank == 1 else barrier(6)
        steps()
    """
    assert project.write(role(project, code)).run()["state"] == "succeeded"
    told = project.done.stderr
    assert "seems to hang: every rank but rank 1 waits" in told and "in read_batch" in told
    (hang,) = load_hangs(find_run(root=project.folder / "runs").attempt(1))
    assert hang.blame.ranks == (1,) and 5 < hang.ended - hang.started < 9


def test_restarts_stop_a_hang_that_prints_retries(project):
    code = """
        steps()
        while os.environ["MESHWRIGHT_ATTEMPT"] == "1":
            print("retrying"); time.sleep(0.05)
    """
    status = project.write(role(project, code, gpus=1), restarts=1).run()
    assert (status["state"], status["attempt"]) == ("succeeded", 2)
    assert "has done no work for" in project.done.stderr


@pytest.mark.parametrize(
    "save",
    [
        "def save_checkpoint(): time.sleep(5)\nsave_checkpoint()",
        "print('Saving the model'); time.sleep(5)",
        "for _ in range(50): open(os.devnull, 'wb').write(bytes(1 << 20)); time.sleep(0.1)",
    ],
)
def test_a_first_save_of_fifty_steps_is_never_stopped(project, save):
    code = f"steps()\n{save}\nsteps()"
    status = project.write(role(project, code, gpus=1), restarts=1).run()
    assert (status["state"], status["attempt"]) == ("succeeded", 1)


def test_the_limit_follows_from_the_steps_and_the_longest_pause():
    pace, changes = Pace(30), []
    for now in (1000, 1020, 1040, 1060):
        pace.feed(b"iteration 7/100 | lm loss: 2.5\n")
        changes.append(pace.look(now))
    assert changes == ["", "", "", "steady"] and pace.limit_s == 200
    pace.feed(b"WARNING: retrying in 5 s\n")
    assert [pace.look(1250), pace.look(1270)] == ["", "quiet"]
    pace.feed(b"{'loss': 2.4, 'epoch': 0.1}\n")
    assert pace.look(1460) == "resumed" and pace.limit_s == 1200


def test_a_download_sets_no_pace():
    pace = Pace(30)
    for now in range(9):
        pace.feed(b"Loading checkpoint shards:  50%|##  | 2/4 [00:01<00:01]\r")
        pace.look(now)
    assert pace.look(10_000) == "" and not pace.is_steady


def test_the_users_own_sitecustomize_still_runs(project):
    (project.folder / "site").mkdir()
    (project.folder / "site" / "sitecustomize.py").write_text("MINE = 'my own'\n")
    code = "import sys; print(sys.modules['sitecustomize'].MINE, 'agent/hook' in str(sys.path))"
    env = {"PYTHONPATH": str(project.folder / "site")}
    project.write({"run": [sys.executable, "-c", code], "env": env}).succeed()
    assert project.log() == "my own False\n"


BREAKS = "answer = 40 + rank\nbreakpoint()\nprint('went on')"


def test_a_breakpoint_takes_input_in_the_chosen_rank(project):
    project.write(role(project, BREAKS))
    ours, theirs = pty.openpty()
    command = ["setsid", "-wc", sys.executable, "-m", "meshwright", "run", "job.yaml"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*command, "--debug-rank=2"], cwd=project.folder, **streams) as mw:
        shown = b""
        os.write(ours, b"p answer * 100\nc\n")
        while b"run directory" not in shown and select.select([ours], [], [], 60)[0]:
            shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert mw.returncode == 0 and b"(work.2 Pdb) 4200" in shown
    assert shown.count(b"Pdb)") == 2 and shown.count(b"] went on") == 3


def test_without_a_terminal_a_breakpoint_says_why_it_failed(project):
    failure = project.write(role(project, BREAKS, gpus=1)).run()["failure"]
    assert "no standard input" in failure["advice"]
