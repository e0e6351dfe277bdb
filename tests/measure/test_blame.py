"""Blame from dumps and from logs, and the advice that goes with a quoted line."""

import json
import os
import pickle
import random

import pytest
from click.testing import CliRunner
from measure.simulated_dumps import entry, hung_job, trace, write_dumps

from meshwright.base.errors import InputError
from meshwright.cli import main
from meshwright.measure.advice import BY_HANG, BY_KIND
from meshwright.measure.blame.dumps import find_dumps, read_dumps
from meshwright.measure.blame.snapshots import read_trace
from meshwright.measure.blame.verdict import find_blame
from meshwright.measure.failure import classify
from meshwright.measure.remedies import BY_LINE
from meshwright.measure.work import Work
from meshwright.report.load import load_report

FOUR = {"0": "[0, 1, 2, 3]", "a": "[0, 1]", "b": "[2, 3]"}


def blame(*entries):
    return find_blame(read_trace(rank, trace(each, FOUR)) for rank, each in enumerate(entries))


def waits(group, number=1, name="all_reduce", **more):
    return entry(group, number, name, done=False, **more)


@pytest.mark.parametrize("seed", range(20))
def test_only_the_guilty_rank_is_named_whichever_dump_is_missing(seed):
    draw = random.Random(seed)
    width = draw.choice([2, 4, 8])
    size = width * draw.randint(2, 6)
    guilty, lost = draw.randrange(size), draw.randrange(size)
    snapshots = [read_trace(*each) for each in enumerate(hung_job(size, width, guilty))]
    assert find_blame(snapshots).ranks == (guilty,)
    assert find_blame(each for each in snapshots if each.rank != lost).ranks == (guilty,)


def test_waits_are_followed_through_sends_and_receives():
    found = blame([waits("a")], [waits("0", 0, "recv 1<-2")], [waits("b")], [])
    assert (found.cause, found.ranks) == ("absent", (3,))
    chain = [(wait.ranks, wait.waiting_for) for wait in found.waits]
    assert chain == [((2,), (3,)), ((1,), (2,)), ((0,), (1,))]


@pytest.mark.parametrize("odd", [{"name": "broadcast"}, {"size": 3}, {"input_dtypes": ["Half"]}])
def test_a_mismatch_is_the_minoritys(odd):
    found = blame([waits("0")], [waits("0", **odd)], [waits("0")], [waits("0")])
    assert (found.cause, found.ranks) == ("mismatch", (1,))


def test_a_tie_names_nobody():
    ours, theirs = [waits("0")], [waits("0", name="broadcast")]
    found = blame(ours, ours, theirs, theirs)
    assert (found.cause, found.ranks, found.suspects) == ("mismatch", (), (0, 1, 2, 3))


def test_a_call_that_all_have_made_points_at_the_link():
    found = blame(*([waits("0", name="all_to_all", size=rank)] for rank in range(4)))
    assert (found.cause, found.ranks) == ("link", ())
    started = [waits("0", state="started")]
    assert blame(started, started, [waits("0")], started).ranks == (2,)


def test_of_two_that_wait_for_each_other_the_one_that_left_its_habit_is_guilty():
    def steps(pair):
        return [entry(group, n) for n in (1, 2, 3) for group in (pair, "0")]

    usual = [*steps("a"), entry("a", 4), waits("0", 4)]
    found = blame(usual, usual, [*steps("b"), waits("b", 4)], [*steps("b"), waits("0", 4)])
    assert (found.cause, found.ranks) == ("deadlock", (3,))


def test_the_dumps_of_a_healthy_job_name_nobody():
    found = blame(*[[entry("0", 1)]] * 4)
    assert (found.cause, found.ranks) == ("undecided", ())


def test_a_folder_of_dumps_in_text_json_and_a_page(tmp_path):
    folder, page = str(write_dumps(tmp_path / "dumps", hung_job(8, 2, 5))), tmp_path / "page.html"
    text = CliRunner().invoke(main, ["report", folder, "--html", str(page)]).output
    assert "on rank 5" in text and "rank 4 in all_reduce #5 of group t4, for rank 5" in text
    assert "Who waited for whom" in page.read_text()
    failure = json.loads(CliRunner().invoke(main, ["report", folder, "--json"]).output)["failure"]
    assert (failure["rank"], failure["ranks"]) == (5, [5])


def test_a_dump_runs_no_code_and_damage_is_told(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = write_dumps(tmp_path / "dumps", hung_job(8, 2, 5))
    (folder / "_dump_0").write_bytes(pickle.dumps({"entries": [Makes()]}))
    (folder / "_dump_1").write_bytes((folder / "_dump_1").read_bytes()[:300])
    failure = load_report(folder).summary.failure
    assert failure.ranks == (5,) and "2 file(s) could not be read" in failure.evidence
    assert not (tmp_path / "made").exists()
    (folder / "_dump_2").rename(folder / "older_2")
    with pytest.raises(InputError, match="more than one set"):
        load_report(folder)


def test_damaged_bytes_are_refused_or_read_but_never_crash(tmp_path):
    folder, draw = write_dumps(tmp_path / "dumps", hung_job(4, 2, 1)), random.Random(0)
    whole = (folder / "_dump_0").read_bytes()
    for _ in range(300):
        data = bytearray(whole)
        data[draw.randrange(len(data))] = draw.choice(b"0123456789KNat]}(")
        (folder / "_dump_0").write_bytes(data)
        snapshots, unread = read_dumps(find_dumps(folder))
        assert len(snapshots) + len(unread) == 4 and find_blame(snapshots).summary


def timeout(rank, operation="ALLREDUCE", in_group=None):
    local = rank if in_group is None else in_group
    return (
        f"[rank{rank}]:[E105 ProcessGroupNCCL.cpp:629] [Rank {local}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum=9, OpType={operation}, NumelIn=8, NumelOut=8, "
        "Timeout(ms)=600000) ran for 600010 milliseconds before timing out.\n"
    )


IDLE = (
    "[rank3]:[E105 ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank 3] Received a dump "
    "signal due to a collective timeout from rank 1 and we will try our best to dump the debug "
    "info. Last enqueued NCCL work: 8, last completed NCCL work: 8.This is most likely caused by\n"
)


def asked(rank, enqueued, completed):
    line = IDLE.replace("3]", f"{rank}]").replace("work: 8,", f"work: {enqueued},")
    return line.replace("work: 8.", f"work: {completed}.")


def unprefixed(rank, ms):
    return timeout(rank).partition(":")[2].replace("600010", f"6000{ms}")


def no_communicator(rank, in_group):
    return (
        f"[rank{rank}]: torch.distributed.DistBackendError: [{in_group}] is setting up NCCL "
        "communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', "
        "but store->get('0') got error: wait timeout after 60000ms\n"
    )


@pytest.mark.parametrize(
    ("lines", "gpus", "cause", "ranks"),
    [
        ([timeout(rank) for rank in range(64) if rank != 37], None, "absent", (37,)),
        ([timeout(rank) for rank in range(7)], 8, "absent", (7,)),
        ([timeout(rank) for rank in range(7)], None, "undecided", ()),
        ([timeout(rank) for rank in range(8)], 8, "link", ()),
        ([timeout(2), timeout(5)], 8, "undecided", ()),
        ([timeout(9, in_group=1)], None, "undecided", ()),
        ([timeout(8 + n, in_group=n) for n in (0, 1, 3)], 16, "absent", (10,)),
        ([timeout(0, "BROADCAST"), timeout(1), timeout(2)], None, "mismatch", (0,)),
        ([timeout(1), IDLE], None, "absent", (3,)),
        ([timeout(0), timeout(1), timeout(2), asked(3, 9, 8)], 4, "link", ()),
        ([timeout(0), timeout(1), timeout(2), asked(3, 70, 60)], 4, "undecided", ()),
        ([asked(1, 9, 8), asked(2, 9, 8), asked(0, 8, 8)], None, "absent", (0,)),
        ([asked(0, 8, 8), asked(2, 8, 8)], None, None, ()),
        ([timeout(rank) for rank in range(16, 24) if rank != 19], None, "absent", (19,)),
        ([no_communicator(3, 3)], None, "absent", (0,)),
        ([no_communicator(11, 3)], None, "undecided", ()),
        ([unprefixed(rank, ms) for rank in (0, 1, 3) for ms in (11, 57)], None, "undecided", ()),
    ],
)
def test_blame_from_a_log_alone(tmp_path, lines, gpus, cause, ranks):
    (tmp_path / "job.log").write_text("".join(lines))
    failure = load_report(tmp_path / "job.log", work=Work(gpus=gpus)).summary.failure
    assert failure.kind == "collective_timeout"
    assert (failure.blame and failure.blame.cause, failure.ranks) == (cause, ranks)


NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, system error\n"
WARN = "n1:1:2 [0] transport/net_ib.cc:1 NCCL WARN "
RETRIES = f"{WARN}NET/IB: Got completion from peer 192.0.2.1<1> with status=12 vendor err 129"
VERL = 'Traceback (most recent call last):\n  File "/x/verl/workers/a.py", line 1, in f\n'


@pytest.mark.parametrize(
    ("before", "line", "kind", "at_fault", "advice"),
    [
        (timeout(1), RETRIES, "hardware", "network", "NCCL_IB_TIMEOUT"),
        (RETRIES + "\n", "ValueError: bad batch", "error", "program", "breakpoint"),
        (
            RETRIES + "\n",
            f"{WARN}NET/IB : mlx5_0:1 Got async error event: port error",
            "hardware",
            "node",
            "ibstat",
        ),
        (
            NCCL_ERROR,
            f"{WARN}NET/IB : mlx5_0:1 async fatal event on QP (0x1): x",
            "hardware",
            "network",
            "ibstat",
        ),
        (
            NCCL_ERROR,
            "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1",
            "error",
            "program",
            "set_device",
        ),
        (
            NCCL_ERROR,
            "Error while creating shared memory segment /dev/shm/nccl-a",
            "error",
            "program",
            "--shm-size",
        ),
        (
            NCCL_ERROR,
            "Call to ibv_reg_mr failed with error Cannot allocate memory",
            "error",
            "",
            "ulimit -l",
        ),
        (
            "",
            "NVRM: Xid (PCI:0000:01:00): 31, pid=1, MMU Fault",
            "error",
            "program",
            "CUDA_LAUNCH_BLOCKING",
        ),
        (
            VERL,
            "ValueError: (4.5 GiB KV cache is needed, which is larger",
            "device_oom",
            "program",
            "rollout.gpu_memory_utilization",
        ),
        (
            "RuntimeError: Engine core initialization failed.\n",
            "KeyError: 'lm_head'",
            "error",
            "program",
            "breakpoint",
        ),
        ("", "OSError: [Errno 122] Disk quota exceeded", "error", "storage", "disk"),
        (
            "",
            "RuntimeError: PytorchStreamReader failed reading zip archive",
            "error",
            "storage",
            "earlier checkpoint",
        ),
        (
            "ray.exceptions.ActorDiedError: The actor died\n",
            "The actor is dead because its node has died.",
            "error",
            "",
            "raylet",
        ),
        ("", "(raylet) A worker died or was killed while executing a task", "error", "", "memory"),
    ],
)
def test_the_cause_is_quoted_with_advice_that_fits_it(before, line, kind, at_fault, advice):
    found = classify([before + line])
    assert (found.kind, found.evidence, found.at_fault) == (kind, line, at_fault)
    assert advice in found.advice


def test_torchruns_summary_gives_the_global_rank_of_a_killed_worker():
    killed = "E0105 api.py:869] failed (exitcode: -9) local_rank: 3 (pid: 1) of binary: python"
    summary = ["  rank      : 10 (local_rank: 2)", "  rank      : 11 (local_rank: 3)"]
    found = classify([killed, *summary, timeout(0)])
    assert (found.rank, found.evidence) == (11, killed) and "memory" in found.advice


def test_deepspeeds_launcher_says_at_the_end_of_its_line_whether_it_was_a_kill():
    line = f"[ERROR] [launch.py:1:sigkill_handler] {['--flag'] * 99} exits with return code = "
    killed, failed = classify([line + "-9"]), classify([line + "1"])
    assert "memory" in killed.advice and killed.evidence.endswith("= -9")
    assert "further up" in failed.advice


def test_all_advice_has_the_settings_that_it_mentions():
    for remedy in (*BY_KIND.values(), *BY_HANG.values(), *BY_LINE):
        assert "{" not in remedy.text("verl") + remedy.text()
