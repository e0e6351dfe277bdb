"""The evolve engine's figures: the trained advisor against the frozen one, KernelBench problems on
the CPU, the noise of a score, and how busy a pool stays.
"""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

from meshwright.agent.leases import Lender
from meshwright.base.rundir import RunDir
from meshwright.engines.evolve.evaluator import Evaluator
from meshwright.engines.evolve.settings import Evaluation
from meshwright.engines.evolve.tasks import load_task
from meshwright.report.evolve import busy_share, load_searches

EXAMPLE = Path(__file__).parents[1] / "examples" / "evolve.yaml"
LAST_STEPS = 4


def search(out, **settings):
    overrides = [f"roles.evolve.settings.{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "meshwright", "run", EXAMPLE, *overrides, "--out", out]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    (found,) = load_searches(RunDir(Path(json.loads(done.stdout)["run_dir"])))
    return found


def advisor(args):
    print(f"seed  advisor  first reward  last {LAST_STEPS} steps  all steps  best score")
    ends = {"trained": [], "frozen": []}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in args.seeds:
            for name, rewards in ends.items():
                found = search(args.out or scratch, seed=seed, train=name == "trained", save=False)
                rewards.append(fmean(found.reward[-LAST_STEPS:]))
                print(
                    f"{seed:4}  {name:7}  {found.reward[0]:12.2f}  {rewards[-1]:12.2f}  "
                    f"{fmean(found.reward):9.2f}  {found.best[-1]:10.2f}",
                    flush=True,
                )
    print(", ".join(f"{name} {fmean(rewards):.2f}" for name, rewards in ends.items()))


def reduced(path):
    """Cap a problem's whole numbers: batches at 4, others at 512, or at 32 if there are many."""
    sizes = {}
    for statement in ast.parse(path.read_text()).body:
        if not isinstance(statement, ast.Assign):
            continue
        for target in statement.targets:
            both = isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple)
            pairs = (
                zip(target.elts, statement.value.elts, strict=True)
                if both
                else [(target, statement.value)]
            )
            for name, value in pairs:
                text = ast.unparse(value)
                if isinstance(value, ast.List) and not text.strip("0123456789 ,[]"):
                    sizes[name.id] = [min(size, 32) for size in eval(text)]
                elif isinstance(name, ast.Name) and not text.strip("0123456789 *"):
                    sizes[name.id] = min(eval(text), 4 if "batch" in name.id else 512)
    many = {name: min(size, 32) for name, size in sizes.items() if isinstance(size, int)}
    return sizes | many if len(sizes) > 3 else sizes


def kernelbench(args):
    scores = []
    for path in args.problems:
        task = load_task(path, sizes=reduced(path))
        with Evaluator(task, Evaluation(timeout=60, memory="4GiB")) as evaluator:
            verdict = evaluator.evaluate(task.program)
        said = " ".join([*verdict.message.splitlines()[-1:], *verdict.warnings])
        shown = f"{verdict.score:.3f}" if verdict.ok else verdict.status
        print(f"{shown:>7}  {path.parent.name}/{path.name} {said:.150}", flush=True)
        scores += [verdict.score] * verdict.ok
    print(f"{len(scores)} of {len(args.problems)} score; {spread(scores)}")


def spread(scores):
    return f"median {median(scores):.3f}, from {min(scores):.3f} to {max(scores):.3f}"


def pool(args):
    """Also the cost of an evaluation, beside that of one fresh Python with torch."""
    task = load_task(args.problem, sizes=reduced(args.problem))
    lender = Lender("eval", ["0", "1"], "cpu", "", owner=f"benchmark-{time.time()}")
    with Evaluator(task, lender=lender) as evaluator, ThreadPoolExecutor(8) as threads:
        verdicts = list(threads.map(evaluator.evaluate, [task.program] * 8))
        began = time.perf_counter()
        broken = [evaluator.evaluate(f"{task.program}\nraise ValueError") for _ in range(5)]
        broken_s = (time.perf_counter() - began) / len(broken)
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    fresh_s = time.perf_counter() - began
    busy = busy_share([(v.device, v.asked, v.started, v.ended) for v in verdicts])
    print(f"8 unchanged candidates on a pool of 2: {spread([v.score for v in verdicts])}")
    print(f"the pool was {busy:.1%} busy while any waited")
    print(f"a broken candidate costs {broken_s:.3f} s, {broken_s / fresh_s:.2f} of importing torch")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    for part in (advisor, kernelbench, pool):
        parts.add_parser(part.__name__).set_defaults(part=part)
    parts.choices["advisor"].add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parts.choices["advisor"].add_argument("--out", help="keep the runs in this folder")
    parts.choices["kernelbench"].add_argument("problems", type=Path, nargs="+")
    parts.choices["pool"].add_argument("problem", type=Path)
    args = parser.parse_args()
    args.part(args)


if __name__ == "__main__":
    main()
