"""The CPU time of every command and Python entry, on a small input and on one ten times as large.

A case is flagged if its time, less that of starting up, grows more than twice as fast as its
input. The exit status is 1 if any is flagged or fails.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from scaling_inputs import write_inputs

WORST_GROWTH = 20
NOISE_S = 0.05
"""The least that the small case's work counts for, since start-up varies by about so much."""

# `{n}` is 1 or 10. Each case runs in the folder of that size's inputs.
COMMANDS = {
    "plan, dense": "plan --model qwen2.5-32b --gpus {gpus} --engine megatron",
    "plan, experts": "plan --model qwen3-235b-a22b --gpus {many} --engine megatron",
    "plan, no engine": "plan --model mixtral-8x7b --gpus {gpus}",
    "plan, long context": "plan --model qwen3-8b --gpus 64 --seq-len {tokens}",
    "plan, sizes": "plan --model qwen3-14b --gpus {sizes}",
    "plan, deadline": "plan --model qwen3-14b --batch 2048 --tokens {n}00B --deadline 10d",
    "plan, nothing fits": "plan --model llama-3.1-405b --flow grpo --engine verl --gpus {n}",
    "plan, TRL": "plan --model qwen3-8b --flow grpo --engine trl --gpus {gpus}",
    "plan, verl": "plan --model qwen2.5-32b --flow ppo --engine verl --gpus {gpus}",
    "plan, slime": "plan --model qwen3-235b-a22b --engine slime --gpus {many}",
    "plan, async": "plan --model qwen3-30b-a3b --engine nemo-rl --regime async --gpus {gpus}",
    "plan, RL": "plan --model qwen2.5-32b --flow ppo --gpus {gpus}",
    "plan, RL, experts": "plan --model qwen3-235b-a22b --flow grpo --gpus {many}",
    "plan, script": "plan megatron.sh --write faster.sh --html advice.html",
    "plan, RL script": "plan verl.sh",
    "plan, table": "plan --table table.json",
    "estimate, flags": "estimate --model qwen2.5-32b --gpus {gpus} --tp 4",
    "estimate, script": "estimate megatron.sh",
    "estimate, table": "estimate --runs runs.csv",
    "calibrate": "calibrate measured.csv --out profile.json",
    "init": "init new.yaml --from megatron.sh",
    "explain": "explain wide.yaml",
    "run, dry": "run wide.yaml --dry-run",
    "run": "run chatty.yaml",
    "logs": "logs",
    "resume": "resume latest",
    "cancel": "cancel latest",
    "report, run": "report latest",
    "sweep, dry": "sweep grid.yaml --dry-run",
    "sweep": "sweep few.yaml",
    "status": "status",
    "fit": "fit fit.yaml --predict",
    "report, log": "report train.log",
    "report, page": "report train.log --html page.html --steps-csv steps.csv",
    "report, many logs": "report {logs} --html page.html",
    "gate": "gate train.log --baseline train.log --loss --last-step {n}0000",
    "nodes": "nodes add --cluster lab {nodes}",
    "lease": "lease --gpus {ids} -- true",
    "cache": "cache",
    "doctor": "doctor",
}
JOB = "m.Job(m.resolve_model('qwen3-14b'), m.Cluster(m.find_device('h100'), {gpus}, 8))"
REWARDS = "[i * 7919 % 1000 for i in range({n}00000)]"
FUNCTIONS = {
    "plan_job, forecast_run": f"m.forecast_run(m.plan_job({JOB}), m.Budget(tokens={{n}} * 10**12))",
    "numerics_options": f"r = m.Request({JOB}, 'megatron'); m.numerics_options(r, r.plan())",
    "export_plan": f"r = m.Request({JOB}, 'deepspeed'); m.export_plan(r.plan(), r)",
    "estimate": f"c = m.plan_job({JOB}); m.estimate(c.flow.calls[0], c.cluster, m.Layouts.of("
    "[m.Layout(dp=1 + i % 8, micro_batch=1 + i // 8) for i in range({n}0000)]))",
    "advise_job": "m.advise_job('megatron.sh')",
    "advise_on_report": "m.advise_on_report(m.load_report('train.log'))",
    "read_recipe": "m.read_recipe('wide.yaml').resolve()",
    "parse_yaml": "m.typed(m.parse_yaml(open('wide.yaml').read(), 'wide.yaml'))",
    "grpo, pkpo": f"m.annealed_mix({REWARDS}, 16, 0.5)",
}


def cpu_s(arguments, folder, repeats):
    """Return the least CPU time of a process with its children, or its error."""
    times = []
    for repeat in range(repeats):
        # An empty cache, so that each plan is searched again.
        env = os.environ | {"MESHWRIGHT_CACHE": str(folder / f"cache-{os.urandom(4).hex()}")}
        env |= {"XDG_STATE_HOME": str(folder / "state")}
        if repeat:
            (folder / "new.yaml").unlink(missing_ok=True)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        if done.returncode and "nothing fits" not in done.stderr:
            raise RuntimeError(done.stderr.strip()[-300:])
        times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return min(times)


def arguments_of(name, n):
    values = {"n": n, "gpus": 64 * n, "many": 256 * n, "tokens": 8192 * n}
    values["sizes"] = ",".join(str(16 * each) for each in range(1, 2 * n + 1))
    values["logs"] = " ".join(f"short-{each}.log" for each in range(5 * n))
    values["nodes"] = " ".join(f"gpu{each}" for each in range(50 * n))
    values["ids"] = ",".join(map(str, range(8 * n)))
    if name in COMMANDS:
        return ["-m", "meshwright", *COMMANDS[name].format(**values).split()]
    return ["-c", f"import meshwright as m; {FUNCTIONS[name].format(**values)}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the starts of cases' names; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    names = [name for name in COMMANDS | FUNCTIONS if name.startswith(tuple(options.only or [""]))]
    flagged = []
    with TemporaryDirectory() as scratch:
        folders = {n: write_inputs(Path(scratch, str(n)), n) for n in (1, 10)}
        start_s = cpu_s(["-m", "meshwright", "--version"], folders[1], 3)
        print(f"{'CPU seconds':26}{'small':>7}{'tenfold':>9}{'growth':>8}")
        for name in names:
            try:
                small, large = (
                    cpu_s(arguments_of(name, n), folders[n], options.repeats) for n in (1, 10)
                )
            except RuntimeError as error:
                print(f"{name:26}failed: {error}")
                flagged.append(name)
                continue
            growth = max(large - start_s, NOISE_S) / max(small - start_s, NOISE_S)
            flag = "  worse than linear" if growth > WORST_GROWTH else ""
            flagged += [name] if flag else []
            print(f"{name:26}{small:7.2f}{large:9.2f}{growth:7.1f}x{flag}", flush=True)
    sys.exit(f"flagged: {json.dumps(flagged)}" if flagged else 0)


if __name__ == "__main__":
    main()
