"""`make check-traces`: the engines' traced peaks at 8B and 70B, beside their plans'.

It fails if the plan's peak for a GPU is more than 5% from the traced one. A job takes 10 to 60
seconds of one core.
"""

import argparse
import sys

from workloads.traced import planned_peaks, rl, trace, train

from meshwright.base.units import GIB
from meshwright.views.table import Table

SMALL, LARGE = "llama-3-8b", "llama-3-70b"
OFFLOAD, LORA = {"offload_optimizer": True}, {"lora_rank": 16}
CASES = [
    train(SMALL, 8, 4096, 1, zero=3, micro_batch=1, recompute="none"),
    train(SMALL, 8, 4096, 2, zero=3, micro_batch=2, recompute="full"),
    train(SMALL, 16, 2048, 2, zero=2, micro_batch=1, recompute="none"),
    train(SMALL, 8, 4096, 1, tp=4, zero=0, micro_batch=1, recompute="none"),
    train(SMALL, 8, 8192, 2, tp=2, zero=3, micro_batch=1, recompute="full"),
    train(SMALL, 1, 4096, 2, OFFLOAD, zero=0, micro_batch=1, recompute="full"),
    train(SMALL, 8, 2048, 1, {"dtype": "fp32"}, zero=3, micro_batch=1, recompute="full"),
    train(LARGE, 64, 8192, 1, zero=3, micro_batch=1, recompute="full"),
    train(LARGE, 64, 4096, 2, tp=8, zero=3, micro_batch=2, recompute="full"),
    train(LARGE, 16, 4096, 1, OFFLOAD, zero=3, micro_batch=2, recompute="full"),
    train(SMALL, 1, 4096, 2, LORA, zero=0, micro_batch=1, recompute="none"),
    train(LARGE, 8, 4096, 1, LORA, zero=3, micro_batch=2, recompute="full"),
    rl(SMALL, 8, "grpo", 8, 4, (512, 512)),
    rl(SMALL, 16, "ppo", 64, 1, (512, 512)),
    rl(SMALL, 8, "ppo", 32, 1, (1024, 256), offload=True),
    rl(LARGE, 64, "grpo", 32, 4, (1024, 512)),
    rl(LARGE, 128, "ppo", 128, 1, (512, 512)),
    rl(SMALL, 1, "grpo", 4, 8, (512, 512), **LORA),
    rl(LARGE, 8, "grpo", 4, 8, (1024, 512), **LORA),
    # Other models and lengths.
    train(
        "qwen2.5-7b", 4, 3072, 3, {"lora_rank": 64}, tp=2, zero=3, micro_batch=2, recompute="none"
    ),
    train("qwen3-32b", 16, 16384, 1, tp=4, zero=3, micro_batch=1, recompute="full"),
    train("llama-2-13b", 16, 3072, 2, zero=2, micro_batch=1, recompute="full"),
    train("mistral-7b", 2, 12288, 1, OFFLOAD, tp=2, zero=0, micro_batch=1, recompute="full"),
    train("llama-3.2-1b", 1, 2048, 2, zero=0, micro_batch=4, recompute="none"),
    train("gpt-3-6.7b", 8, 2048, 1, zero=3, micro_batch=2, recompute="none"),
    train("qwen3-30b-a3b", 24, 4096, 1, zero=3, micro_batch=1, recompute="full"),
    train(SMALL, 8, 8192, 1, {"fused_loss": False}, zero=3, micro_batch=1, recompute="full"),
    rl("qwen3-8b", 4, "grpo", 4, 4, (2048, 1024), lora_rank=32),
]
TOLERANCE = 0.05


def compare(case):
    """Return the error for the GPU that the plan fills most, and a row of the table."""
    plan = case.plan()
    rank = max((call.first_gpu for call in plan.calls.values()), key=plan.peak_bytes)
    planned, traced = planned_peaks(plan, rank), trace(case, plan, rank).peaks
    error = max(planned.values()) / max(traced.values()) - 1
    worst_call = max((planned[name] / traced[name] - 1 for name in traced), key=abs)
    fullest = max(traced, key=traced.get)
    options = "".join(f", {name}={value}" for name, value in case.options.items())
    sizes = max(traced.values()), max(planned.values()), plan.peak_bytes(rank)
    return error, (
        f"{case.model} {case.flow}{options}",
        str(case.gpus),
        f"{fullest}: {plan.calls[fullest].layout}",
        *(f"{size / GIB:.2f}" for size in sizes),
        f"{error:+.1%}",
        f"{worst_call:+.1%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", type=int, help="the positions of the jobs to trace")
    found = []
    for index in parser.parse_args().only or range(len(CASES)):
        found.append(compare(CASES[index]))
        print(index, *found[-1][1], sep=" | ", file=sys.stderr, flush=True)
    errors, rows = zip(*found, strict=True)
    header = ("Job", "GPUs", "Fullest call", "Traced GiB", "Planned", "With gaps", "Error")
    print(Table((*header, "Worst call"), rows).markdown())
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
