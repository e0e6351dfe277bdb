"""The planner beside ReaL's search on a folder of cost tables, and its time from a model name.

The folder holds `cost-table/1` files and a results.json with each one's `best_known_us` and, where
ReaL was run on it for 120 s, its `real_us`. The scorer is a program that takes a table and a plan
and prints the plan's makespan.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

DEMO = ("--model", "llama-3-70b", "--flow", "ppo", "--gpus", "128")


@dataclass
class Timed:
    seconds: float
    megabytes: float
    plan: dict


def mw_plan(*args, repeats=3, env=None):
    """Time the whole process, with no cached plan."""
    runs = []
    for _ in range(repeats):
        command = [sys.executable, "-m", "meshwright", "plan", "--no-cache", "--json", *args]
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | (env or {}))
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {command}")
        runs.append(Timed(time.perf_counter() - began, usage.ru_maxrss / 1024, json.loads(output)))
    return sorted(runs, key=lambda run: run.seconds)[repeats // 2]


def check(scorer, table, plan):
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(plan, file)
        file.flush()
        scored = subprocess.check_output([sys.executable, scorer, table, file.name])
    if int(scored) != plan["makespan_us"]:
        sys.exit(f"{table}: the scorer says {int(scored)}, the plan {plan['makespan_us']}")


def whole_process(folder, results, scorer):
    print(f"{'table':30}{'/ best known':>13}{'/ ReaL':>8}{'gap':>7}{'limit':>7}{'process':>9}")
    seconds, ratios = [], []
    for name, known in results.items():
        table, limit = folder / f"{name}.json", 0.6 if "real_us" in known else 2
        run = mw_plan("--table", table, "--time-limit", str(limit))
        if scorer:
            check(scorer, table, run.plan)
        cost, versus = run.plan["makespan_us"], "-"
        if "real_us" in known:
            seconds.append(run.seconds)
            ratios.append(cost / known["real_us"])
            versus = f"{ratios[-1]:.3f}"
        gap = "proved" if run.plan["optimal"] else f"{run.plan['gap']:.1%}"
        print(
            f"{name:30}{cost / known['best_known_us']:13.6f}{versus:>8}{gap:>7}"
            f"{limit:6} s{run.seconds:7.2f} s"
        )
    print(
        f"Whole process on ReaL's tables: median {median(seconds):.2f} s, worst "
        f"{max(seconds):.2f} s. ReaL's plans cost {1 / geometric_mean(ratios) - 1:.1%} more, "
        f"at worst {1 / min(ratios) - 1:.1%}."
    )


def solver_alone(folder, results):
    from meshwright.plan.solver import solve
    from meshwright.plan.table_file import read_table

    reached, proved = [], []
    for name, known in results.items():
        if "real_us" in known:
            table = read_table(folder / f"{name}.json")
            solve(table)
            began = time.perf_counter()
            history = solve(table).history
            proved.append(time.perf_counter() - began)
            reached.append(next(at for at, cost in history if cost <= known["real_us"]))
    for what, times in (("reaches ReaL's result", reached), ("proves its plan", proved)):
        print(
            f"From Python, the solver {what} in a median of {median(times) * 1e3:.1f} ms, "
            f"at worst {max(times) * 1e3:.1f} ms."
        )


def from_model_names():
    print(f"The demo's plan: {mw_plan(*DEMO).seconds:.2f} s")
    with tempfile.TemporaryDirectory() as empty:
        first = mw_plan(*DEMO, repeats=1, env={"NUMBA_CACHE_DIR": empty})
    print(f"The first call ever, with compilation: {first.seconds:.1f} s")
    flows = (
        "train",
        "sft",
        "dpo",
        "ppo",
        "grpo",
        "remax",
        "async-ppo",
        "async-grpo",
        "async-remax",
    )
    for model, gpus in (
        *(("qwen3-8b", 64), ("llama-3-70b", 512), ("deepseek-v3", 512)),
        *(("llama-3-70b", 16_384), ("deepseek-v3", 16_384)),
    ):
        job = ("--model", model, "--gpus", str(gpus))
        runs = {flow: mw_plan(*job, "--flow", flow, repeats=1) for flow in flows}
        slowest = max(runs, key=lambda flow: runs[flow].seconds)
        print(
            f"{model} on {gpus} GPUs: median {median(r.seconds for r in runs.values()):.2f} s, "
            f"worst {runs[slowest].seconds:.2f} s ({slowest}), "
            f"at most {max(r.megabytes for r in runs.values()):.0f} MB, "
            f"{sum(r.plan['optimal'] for r in runs.values())} of {len(runs)} flows proved"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="the folder of cost tables")
    parser.add_argument("--scorer", type=Path, help="checks every plan independently")
    options = parser.parse_args()
    mw_plan(*DEMO, repeats=1)
    from_model_names()
    if options.tables:
        results = json.loads((options.tables / "results.json").read_text())
        whole_process(options.tables, results, options.scorer)
        # Last, because a child's peak memory starts at its parent's size.
        solver_alone(options.tables, results)


if __name__ == "__main__":
    main()
