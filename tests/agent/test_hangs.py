"""Hangs are caught by their length, and a rank's Python is left as the user set it up."""

import os
import pty
import select
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from meshwright.agent.gathering import _is_computing
from meshwright.agent.inspector import Inspector
from meshwright.agent.pace import Pace
from meshwright.agent.results import Failure, load_hangs
from meshwright.backends import evidence, hang_watch
from meshwright.base.launch import LaunchRole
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
        "print('Saving the model, please wait'); print('to /out'); time.sleep(5)",
        "for _ in range(50): open(os.devnull, 'wb').write(bytes(1 << 20)); time.sleep(0.1)",
    ],
)
def test_a_first_save_of_fifty_steps_is_never_stopped(project, save):
    code = f"steps()\n{save}\nsteps()"
    status = project.write(role(project, code, gpus=1), restarts=1).run()
    assert (status["state"], status["attempt"]) == ("succeeded", 1)


@pytest.fixture
def watch(monkeypatch):
    """Return a watch on two steady roles, and a function that has it look at an idle `judge`."""
    clock = SimpleNamespace(monotonic=lambda: 0, time=lambda: 0)
    monkeypatch.setattr(hang_watch, "time", clock)
    monkeypatch.setattr(hang_watch, "save_hangs", lambda *_: None)
    monkeypatch.setattr(evidence, "blame_for_role", lambda *_, **__: None)
    roles = [LaunchRole(name, ("true",)) for name in ("train", "judge")]
    launch = SimpleNamespace(roles=roles, restarts=1, nodes_of=lambda _: [0])
    hangs = hang_watch.HangWatch(launch, None)

    def tell(name, kind, **seen):
        hangs.take({"role": name, "kind": kind, "node": 0, "quiet_s": 30, "limit_s": 30, **seen})

    def is_stopped_at(now, **seen):
        clock.monotonic = lambda: now
        assert hangs.look("judge") is True
        tell("judge", "gathered", **seen)
        return isinstance(hangs.look("judge"), Failure)

    for event in (("train", "steady"), ("judge", "steady"), ("judge", "quiet")):
        tell(*event)
    return tell, is_stopped_at


def test_a_role_may_idle_for_as_long_as_another_one_steps(watch):
    tell, is_stopped_at = watch
    assert not any(map(is_stopped_at, (1, 1000, 10_000, 100_000)))
    tell("train", "quiet")
    assert [is_stopped_at(200_000), is_stopped_at(200_031)] == [False, True]


def test_a_job_that_was_suspended_is_not_stopped_at_the_first_look(watch):
    tell, is_stopped_at = watch
    tell("train", "quiet")
    assert [is_stopped_at(7200), is_stopped_at(7231)] == [False, True]


def test_a_rank_that_was_seen_computing_keeps_its_hour_when_a_look_finds_it_asleep(watch):
    tell, is_stopped_at = watch
    tell("train", "quiet")
    assert not is_stopped_at(1, excused=True)
    assert [is_stopped_at(now) for now in (600, 1800, 3700)] == [False, False, True]


def test_a_rank_that_cannot_be_inspected_is_not_stopped_while_it_computes(project):
    code = "steps()\nend = time.time() + 4\nwhile time.time() < end: pass"
    work = role(project, code, gpus=1, run=[sys.executable, "-Iu", "train.py"], least_pause=0.1)
    status = project.write(work, restarts=1).run()
    assert (status["state"], status["attempt"]) == ("succeeded", 1)


def hooked(inspector, script, cwd, **options):
    env = os.environ | inspector.variables("work", 0, "", str(cwd)) | {"PY": sys.executable}
    return subprocess.Popen(["bash", "-c", script], env=env, cwd=cwd, text=True, **options)


def test_a_rank_whose_child_computes_is_busy_unless_it_waits_in_a_collective(tmp_path):
    inspector = Inspector(print)
    code = "import os; os.system('echo up; while [ ! -e done ]; do :; done')"
    with hooked(inspector, f'"$PY" -c "{code}"', tmp_path, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        (record,) = inspector.sample("work")
        (tmp_path / "done").touch()
    assert _is_computing(record)
    assert not _is_computing(record | {"trace": {"entries": [{"retired": False}]}})


def test_the_hook_spares_a_scripts_search_path_and_descriptors(tmp_path):
    (tmp_path / "model.py").touch()
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "train.py").write_text(
        "import model, os\n"
        "os.closerange(3, 64)\n"
        "files = [open(f'{n}.txt', 'w') for n in range(8)]\n"
        "if os.fork() == 0:\n"
        "    os._exit(sum(os.write(file.fileno(), b'x') for file in files))\n"
        "raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))\n"
    )
    inspector = Inspector(print)
    script = 'PYTHONPATH=$PYTHONPATH:/opt/megatron "$PY" tools/train.py'
    assert hooked(inspector, script, tmp_path).wait() == 8


def test_the_hook_leaves_no_socket_for_the_interpreter_to_close(tmp_path):
    # Python 3.8 crashes on a socket that is still open while it takes itself apart.
    code = (
        "import atexit, gc; atexit._run_exitfuncs(); "
        "links = [o for o in gc.get_objects() if type(o).__name__ == '_AgentLink']; "
        "raise SystemExit([link._socket for link in links] != [None])"
    )
    inspector = Inspector(print)
    assert hooked(inspector, f'"$PY" -c "{code}"', tmp_path).wait() == 0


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
