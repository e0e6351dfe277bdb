"""A gloo job with tensor, data and pipeline groups, in which one rank misbehaves at one call.

Arguments: the fault, the rank, the step, the call's place in a step, the size of a tensor group,
and the collectives' timeout in seconds.
"""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

fault = sys.argv[1]
guilty, bad_step, bad_call, width, timeout_s = map(int, sys.argv[2:])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def own_group(all_ranks):
    groups = [dist.new_group(list(r), timedelta(seconds=timeout_s)) for r in all_ranks]
    return next(group for group, ranks in zip(groups, all_ranks, strict=True) if rank in ranks)


row = own_group([range(first, first + width) for first in range(0, size, width)])
column = own_group([range(first, size, width) for first in range(width)])
everyone = own_group([range(size)])


def pass_along(tensor):
    if rank >= width:
        dist.recv(tensor, rank - width, group=column)
    if rank + width < size:
        dist.send(tensor, rank + width, group=column)


CALLS = [
    (row, lambda tensor: dist.all_reduce(tensor, group=row)),
    (column, lambda tensor: dist.all_reduce(tensor, group=column)),
    (everyone, lambda tensor: dist.all_reduce(tensor, group=everyone)),
    (column, pass_along),
]

dist.barrier()
for step in range(12):
    for place, (group, call) in enumerate(CALLS):
        if (rank, step, place) == (guilty, bad_step, bad_call):
            if fault == "sleep":
                time.sleep(300)
            elif fault == "gil":
                ctypes.PyDLL(None).system(b"sleep 300")
            elif fault == "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            elif fault == "other call":
                dist.all_gather(
                    [torch.ones(64) for _ in range(group.size())], torch.ones(64), group
                )
            elif fault == "other size":
                call(torch.ones(4096))
            continue
        call(torch.ones(64))
    print(f"step {step}")
    time.sleep(0.12)
