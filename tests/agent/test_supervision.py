"""Whatever ends a job, it is named rightly and nothing is left behind."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from beds.bed import marked_processes, wait_until
from beds.jobs import LINGER, python, shell

EXAMPLES = Path(__file__).parents[2] / "examples"
STUBBORN = f"trap '' TERM INT; {LINGER}; wait"


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.mark.parametrize("victim", ["mw", "driver", "agent", "guard"])
def test_nothing_survives_the_killing_of_a_supervisor(project, victim):
    with project.write({"gpus": 4, "run": shell(STUBBORN)}, grace=0.5).start() as mw:
        project.wait_until_up(4)
        assert len(project.survivors()) >= 12
        agent = project.events("node")[0]["pid"]
        guard = wait_until(lambda: project.events("started"))[0]["guards"]["2"]
        pids = {"mw": mw.pid, "driver": parent_of(agent), "agent": agent, "guard": guard}
        os.kill(pids[victim], signal.SIGKILL)
        out, _ = mw.communicate()
    if victim == "mw":
        wait_until(lambda: not project.survivors())
        assert project.bed.wait_for_end(project.run_dir)["state"] == "cancelled"
        return
    assert (mw.returncode, project.survivors()) == (1, {})
    status = json.loads(out)
    assert status["state"] == ("lost" if victim == "driver" else "failed")
    assert victim != "guard" or status["failure"]["rank"] == 2


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_a_signal_is_forwarded_with_a_grace_period(project, name):
    script = f"trap 'sleep 0.5; echo saved on {name}; exit' {name}; {LINGER}; wait"
    with project.write({"gpus": 2, "run": shell(script)}, grace=60).start() as mw:
        project.wait_until_up(2)
        mw.send_signal(signal.Signals[f"SIG{name}"])
        assert json.loads(mw.communicate()[0])["state"] == "cancelled"
    assert (mw.returncode, project.survivors()) == (1, {})
    assert [project.log(rank) for rank in (0, 1)] == [f"up\nsaved on {name}\n"] * 2


def test_a_second_ctrl_c_does_not_wait_and_user_signals_only_pass_through(project):
    script = f"trap 'echo usr' USR1; trap 'echo int' INT; {LINGER}; while :; do wait; done"
    with project.write({"run": shell(script)}, grace="1h").start() as mw:
        project.wait_until_up(1)
        for number, word in ((signal.SIGUSR1, "usr"), (signal.SIGINT, "int")):
            mw.send_signal(number)
            wait_until(lambda word=word: word in project.log())
        mw.send_signal(signal.SIGINT)
        mw.communicate()
    assert not project.survivors()


def test_the_first_failure_is_named_though_peers_die_20_ms_later(project):
    # The peers learn of rank 5's death from its end of a pipe, as a collective would.
    os.mkfifo(project.folder / "link")
    code = """
        import os, pathlib, signal, sys, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        run, rank = pathlib.Path(os.environ["MESHWRIGHT_RUN_DIR"]), os.environ["RANK"]
        link = os.open("link", os.O_WRONLY if rank == "5" else os.O_RDONLY)
        (run / f"up.{rank}").touch()
        if rank == "5":
            while len(list(run.glob("up.*"))) < 8:
                time.sleep(0.02)
            print("ValueError: bad batch", file=sys.stderr)
            os._exit(3)
        os.read(link, 1)
        time.sleep(0.02)
        os._exit(1)
    """
    failure = project.write({"gpus": 8, "run": python(code)}).run()["failure"]
    assert (failure["role"], failure["rank"], failure["exit_status"]) == ("work", 5, 3)
    assert "work rank 5 exited with status 3\n  | ValueError: bad batch" in project.done.stderr


def test_a_rank_that_is_slow_to_die_is_still_the_cause(project):
    slow = 'echo "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"; touch oom'
    peer = "until [ -e oom ]; do sleep 0.02; done; echo 'RuntimeError: Connection closed by peer'"
    script = f"if [ $RANK = 1 ]; then {slow}; sleep 300; fi; {peer}; exit 1"
    failure = project.write({"gpus": 2, "run": shell(script)}).run()["failure"]
    assert (failure["kind"], failure["rank"]) == ("device_oom", 1)


def test_what_a_successful_rank_leaves_is_ended(project):
    project.write({"gpus": 2, "run": shell(f"trap '' TERM; {LINGER}")}).succeed()
    assert not project.survivors()


def test_a_stall_dumps_the_stacks_and_names_nobody_where_all_are_alike(project):
    code = """
        import time
        def stuck_in_here():
            time.sleep(300)
        print("step 1")
        stuck_in_here()
    """
    run = [word for word in python(code) if word != "-I"]
    failure = project.write({"gpus": 3, "run": run, "stall": 2.5}).run()["failure"]
    assert (failure["kind"], failure["rank"]) == ("stalled", None)
    assert "does not decide" in project.done.stderr
    assert "in stuck_in_here" in project.log(1)


def test_chatter_is_no_progress_and_one_ranks_steps_are_everyones(project):
    steps = "for n in 1 2 3 4 5 6 7 8 9 10; do echo step $n; sleep 0.3; done"
    script = f"[ $RANK = 0 ] || exec sleep 300; {steps}; while sleep 0.1; do echo retrying; done"
    role = {"gpus": 2, "run": shell(script), "stall": 2, "progress": r"^step \d"}
    failure = project.write(role, cluster={"nodes": 2, "gpus_per_node": 1}).run()["failure"]
    assert failure["message"] == "work made no step for 2.00 s"
    assert "step 10\n" in project.log()


@pytest.mark.parametrize(("restarts", "state"), [(1, "failed"), (2, "succeeded")])
def test_restarts_have_a_budget(project, restarts, state):
    role = {"run": shell("echo try $MESHWRIGHT_ATTEMPT; [ $MESHWRIGHT_ATTEMPT = 3 ]")}
    status = project.write(role, restarts=restarts).run()
    assert (status["state"], status["attempt"]) == (state, restarts + 1)
    assert "attempt 2\n[work.0] try 2\n" in project.done.stderr
    assert project.done.stderr.count("work rank 0 exited with status 1; restarting") == restarts


def test_the_time_limit_holds_on_this_machine(project):
    project.write({"run": ["sleep", "300"]}, cluster={"walltime": 1}, restarts=3)
    status = project.run()
    assert (status["failure"]["kind"], status["attempt"]) == ("time_limit", 1)


def test_a_run_resumes_in_place_and_on_another_rank_count(project):
    keep = 'cd "$MESHWRIGHT_CHECKPOINT_DIR"'
    script = f"[ $RANK = 0 ] || exit 0; {keep}; echo $WORLD_SIZE >>sizes; [ $WORLD_SIZE = 3 ]"
    run = Path(project.write({"gpus": 2, "run": shell(script)}).run()["run_dir"])
    (project.folder / "job.yaml").unlink()
    assert project.mw("resume").returncode == 1
    assert project.mw("resume", "job", "roles.work.gpus=3").returncode == 0
    assert "already succeeded" in project.mw("resume", run, check=True).stderr
    assert (run / "checkpoints/sizes").read_text() == "2\n2\n3\n"


def test_a_cancelled_trainer_resumes_on_one_rank_from_its_next_step(project):
    pytest.importorskip("transformers")
    for name in ("quickstart.yaml", "quickstart.txt"):
        shutil.copy(EXAMPLES / name, project.folder)
    project.write({"train": {"settings": {"steps": 10_000}}}, extends="quickstart.yaml", grace=60)
    project.run("--detach")
    wait_until(project.losses)
    project.mw("cancel", check=True)
    last = max(project.losses())
    project.mw("resume", "roles.train.gpus=1", f"roles.train.settings.steps={last + 2}", check=True)
    assert list(project.losses(2)) == [last + 1, last + 2]


def forwards_signals(pid):
    """Return whether `mw` has set its handlers, which it does just after it starts the job."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(caught, 16) >> (signal.SIGQUIT - 1) & 1


@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_a_job_can_be_stopped_during_a_set_up_line(project, how):
    line = "SET_UP_IN=$PWD sh -c 'touch begun; sleep 300'"
    with project.write({"run": ["true"]}, cluster={"setup": [line]}).start() as mw:
        wait_until(lambda: (project.folder / "begun").exists() and forwards_signals(mw.pid))
        mw.send_signal(signal.SIGINT) if how == "ctrl-c" else project.mw("cancel", check=True)
        assert json.loads(mw.communicate()[0])["state"] == "cancelled"
    assert not marked_processes(f"SET_UP_IN={project.folder}")


def test_what_a_sourced_script_starts_neither_holds_up_the_job_nor_outlives_it(project):
    (project.folder / "vendor.sh").write_text("export SOURCED_IN=$PWD; sleep 3000 &")
    project.write({"run": ["printenv", "SOURCED_IN"]}, source="vendor.sh").succeed()
    assert project.log() == f"{project.folder}\n"
    assert not marked_processes(f"SOURCED_IN={project.folder}")


def test_a_set_up_line_reads_no_input_and_the_job_still_ends_with_mw(project):
    with project.write({"run": shell(STUBBORN)}, cluster={"setup": ["cat"]}).start() as mw:
        project.wait_until_up(1)
        mw.kill()
    wait_until(lambda: not project.survivors())
