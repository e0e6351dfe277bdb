"""One rank of `mw calibrate --probe`: python -m meshwright.workloads.probe VENDOR FOLDER."""

import json
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaModel

from meshwright.workloads.world import World

SAMPLES = 9
EMPTY_LAYERS = 8


def _seconds(world: World, work: Callable[[], object], repeats: int) -> float:
    """Return the median time of `work`, with all ranks at it together."""
    times = []
    for _ in range(SAMPLES + 1):
        dist.barrier()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        world.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return median(times[1:])


def _empty_layer_s(world: World) -> float:
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaModel(LlamaConfig(num_hidden_layers=EMPTY_LAYERS, vocab_size=8, **shape))
    model.to(world.device)
    tokens = torch.zeros(1, 4, dtype=torch.long, device=world.device)

    def step() -> None:
        model(tokens, use_cache=False).last_hidden_state.sum().backward()

    return _seconds(world, step, 3) / EMPTY_LAYERS


def _collectives(world: World, elements: int) -> tuple[float | None, float | None]:
    """Return the rate and latency of half an all-reduce, which is what one ring pass costs."""
    if world.size == 1:
        return None, None
    group = world.group(range(world.size))
    large, small = (torch.zeros(count, device=world.device) for count in (elements, 256))
    latency_s = _seconds(world, lambda: dist.all_reduce(small, group=group), 20) / 2
    large_s = _seconds(world, lambda: dist.all_reduce(large, group=group), 2) / 2
    return large.nbytes * (1 - 1 / world.size) / max(large_s - latency_s, large_s / 2), latency_s


def measure(world: World) -> dict[str, float | None]:
    cpu = world.device.type == "cpu"
    side, elements, dtype = (768, 2**23, torch.float32) if cpu else (8192, 2**27, torch.bfloat16)
    # Random values, because a device multiplies zeros at a higher clock.
    left, right, product = torch.randn(3, side, side, device=world.device).to(dtype)
    gemm_s = _seconds(world, lambda: torch.mm(left, right, out=product), 3 if cpu else 100)
    source, target = torch.ones(2, elements, device=world.device)
    copy_s = _seconds(world, lambda: torch.mul(source, 2, out=target), 4)
    link, latency_s = _collectives(world, elements // 4)
    return {
        "flops_per_s": 2 * side**3 / gemm_s,
        "memory_bytes_per_s": 2 * source.nbytes / copy_s,
        "layer_s": _empty_layer_s(world),
        "link_bytes_per_s": link,
        "link_latency_s": latency_s,
    }


def main(vendor: str, folder: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(Path(folder, "store")), size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )
    rates = measure(World(vendor, timeout_s=120))
    if rank == 0:
        Path(folder, "rates.json").write_text(json.dumps(rates))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
