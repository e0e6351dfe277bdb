"""An ordinary data-parallel loop. In the first attempt, rank 1's data loader stops answering."""

import os
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def next_batch(step: int) -> torch.Tensor:
    if step == 4 and dist.get_rank() == 1 and os.environ.get("MESHWRIGHT_ATTEMPT", "1") == "1":
        threading.Event().wait()
    return torch.randn(32, 16)


def main() -> None:
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=timedelta(seconds=5))
    weights = torch.ones(16, requires_grad=True)
    for step in range(1, 7):
        started = time.perf_counter()
        loss = (next_batch(step) @ weights).square().mean()
        (gradient,) = torch.autograd.grad(loss, weights)
        dist.all_reduce(gradient, group=group)
        weights.data -= 0.05 * gradient
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.3f} step_time {time.perf_counter() - started:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
