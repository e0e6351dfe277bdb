"""Launchers' summaries, prefixes and engines' errors name the right rank, or none."""

import pytest

from meshwright.measure.failure import classify
from meshwright.report.load import load_report

ROOT = "Root Cause (first observed failure):\n"
CHILD_FAILED = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \nFailures:\n"


def worker(rank, status, second=0):
    return (
        f"  time      : 2026-01-05_10:00:{second:02}\n"
        f"  rank      : {rank} (local_rank: {rank % 8})\n"
        f"  exitcode  : {status} (pid: {500 + rank})\n"
    )


def lost(local_rank, status):
    return f"E0105 api.py:1] failed (exitcode: {status}) local_rank: {local_rank} (pid: 1) of x\n"


def failure(tmp_path, text):
    (tmp_path / "job.log").write_text(text)
    return load_report(tmp_path / "job.log").summary.failure


@pytest.mark.parametrize(
    ("text", "rank", "advice"),
    [
        (CHILD_FAILED + worker(0, -9, 31) + ROOT + worker(2, 1), 2, "further up"),
        (CHILD_FAILED + worker(6, -9) + ROOT + worker(0, 1), 6, "memory"),
        (lost(0, 1) + worker(6, -9) + ROOT + worker(0, 1), 6, "memory"),
        (CHILD_FAILED + worker(3, 1) + worker(5, 1), None, "further up"),
        (lost(1, -6) + ROOT + worker(1, -6), None, "waiting for another"),
        (lost(0, 1) + ROOT + worker(0, 1) + lost(4, 1) + ROOT + worker(12, 1), None, "further up"),
        (lost(4, 1) + ROOT + worker(4, 1) + lost(4, -9) + ROOT + worker(12, -9), 12, "memory"),
        ("2: KeyError: 'labels'\n2: " + lost(1, 1) + ROOT + worker(17, 1), 17, "breakpoint"),
        ("2: KeyError: 'labels'\n", 2, "breakpoint"),
        (
            "[5120.331207] NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus\n",
            None,
            "node",
        ),
        ("Epoch 3: 40%| torch.OutOfMemoryError: CUDA out of memory.\n", None, "micro-batch"),
        ("[rank2]: NCCL WARN NET/IB : Got completion from peer x with status=12\n", None, "ibstat"),
        (
            "[rank0]: torch.distributed.checkpoint.api.CheckpointException: CheckpointException "
            "ranks:dict_keys([5])\n[rank0]: OSError: [Errno 28] No space left on device\n",
            5,
            "disk",
        ),
    ],
)
def test_the_rank_is_the_one_that_failed_by_itself(tmp_path, text, rank, advice):
    found = failure(tmp_path, text)
    assert found.rank == rank and advice in found.advice


def traceback(*packages):
    frames = "".join(f'  File "/x/{each}/a.py", line 1, in f\n' for each in packages)
    return f"Traceback (most recent call last):\n{frames}"


OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.mark.parametrize(
    ("text", "kind", "advice"),
    [
        (traceback("verl", "vllm") + OOM, "device_oom", "rollout.gpu_memory_utilization"),
        (traceback("verl") + OOM, "device_oom", "ppo_micro_batch_size_per_gpu"),
        (traceback("slime", "sglang/srt") + OOM, "device_oom", "--sglang-mem-fraction-static"),
        ("[torch_memory_saver.cpp] CUresult error  result=2 file=x", "device_oom", "offload"),
        (
            "ray.exceptions.RayTaskError(AssertionError): ray::W.f() (repr=<verl.base.W object>)\n"
            "AssertionError: only support equal chunk. Got size of DataProto 6 and chunk 4.",
            "error",
            "data.train_batch_size",
        ),
        ("NCCL WARN NET/IB : Got async event : local catastrophic error", "hardware", "ibstat"),
        ("NCCL WARN NET/IB : Got completion from peer x with status=4 len=0", "hardware", "ACS"),
        ("ERROR: a writer encountered an error: [Errno 5] Input/output error", "error", "disk"),
        ("RuntimeError: can't start new thread", "error", "ulimit -u"),
        (
            "Task failed because the node it was running on is dead or unavailable. This can "
            "happen if the node was preempted.",
            "error",
            "raylet",
        ),
        (
            "RuntimeError: NCCL error in: x.cpp:1, internal error\nLast error:\n"
            "Net : Connection closed by remote peer n2<1>",
            "error",
            "only lost a peer",
        ),
    ],
)
def test_advice_fits_the_part_of_the_job_that_failed(text, kind, advice):
    found = classify([text])
    assert found.kind == kind and advice in found.advice


@pytest.mark.parametrize("size", ["1.2.3", ".", "0", "9" * 400])
def test_an_absurd_capacity_leaves_the_general_advice(tmp_path, size):
    found = failure(tmp_path, f"{OOM} GPU 0 has a total capacity of {size} GiB\n")
    assert found.kind == "device_oom" and "micro-batch" in found.advice
