"""One device's part in the node check's test of two nodes: a matrix product and an all-reduce.

It runs as a script in the job's own Python, which need not have meshwright. It prints the best
time of a few tries, or exits with status 3 if there is no torch.
"""

import os
import sys
import time

_TRIES = 6


def best_time_s(
    address: str, kind: str, backend: str, devices: int, side: int, local: int
) -> float:
    import torch
    import torch.distributed as dist

    on_cpu = kind == "cpu"
    device = torch.device(kind) if on_cpu else torch.device(kind, local)
    if not on_cpu:
        getattr(torch, kind).set_device(device)
    size, rank = 2 * devices, side * devices + local
    dist.init_process_group(backend, f"tcp://{address}", rank=rank, world_size=size)
    width, elements = (256, 1 << 18) if on_cpu else (8192, 1 << 26)
    matrix = torch.ones(width, width, device=device, dtype=torch.float32 if on_cpu else torch.half)
    times = []
    for _ in range(_TRIES):
        data = torch.ones(elements, device=device)
        started = time.perf_counter()
        data[0] = (matrix @ matrix)[0, 0] / width
        dist.all_reduce(data)
        if not bool((data == size).all()):
            raise RuntimeError("the product or the all-reduce gave a wrong result")
        times.append(time.perf_counter() - started)
    dist.barrier()
    # A rank that arrives last at one try has not waited in it, so tries are taken in twos.
    return min(map(sum, zip(times[1:], times[2:]))) / 2  # noqa: B905, RUF007 (for any Python)


if __name__ == "__main__":
    del sys.path[0]  # The modules beside this one must not hide others.
    try:
        __import__("torch")
    except ImportError:
        sys.exit(3)
    address, kind, backend, *numbers = sys.argv[1:]
    print(best_time_s(address, kind, backend, *map(int, numbers)), flush=True)
    os._exit(0)
