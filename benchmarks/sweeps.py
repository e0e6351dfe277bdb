"""What a sweep costs per point, beside single runs, and how many trials `mw fit` needs."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TRAINER = {
    "model": {"layers": 1, "hidden": 256, "heads": 4, "vocab": 256},
    "batch": {"global_batch": 2, "seq_len": 64},
    "roles": {"train": {"engine": "train", "gpus": 1, "settings": {"steps": 3}}},
    "plan": {"check_memory": False},
}
SIZES = {"from": 1, "to": 64}


def mw(command: str, recipe: dict[str, Any], *args: str) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(json.dumps(recipe))
        argv = [sys.executable, "-m", "meshwright", command, "job.yaml", "--json", *args]
        started = time.perf_counter()
        done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
        if not done.stdout:
            sys.exit(done.stderr)
        return time.perf_counter() - started, json.loads(done.stdout)


def overhead() -> None:
    plain = {"vars": {"n": 0}, "roles": {"work": {"run": ["true", "${vars.n}"]}}}
    grid = {"cluster.nodes": {"from": 1, "to": 100}, "vars.n": {"from": 1, "to": 10}}
    polaris = plain | {"site": "polaris", "cluster": {"account": "lab"}, "sweep": {"grid": grid}}
    planned = polaris | {
        "model": "llama-3-8b",
        "batch": {"per_gpu": 1},
        "roles": {"work": {"engine": "deepspeed", "run": ["true", "${vars.n}"]}},
    }
    for name, recipe in (("a command", polaris), ("a planned engine", planned)):
        seconds, found = mw("sweep", recipe, "--dry-run")
        print(f"dry run of {len(found['points'])} points of {name}: {seconds:.2f} s")
    single_s = min(mw("run", plain)[0] for _ in range(3))
    for args in ((), ("-j1",)):
        seconds, found = mw(
            "sweep", plain | {"sweep": {"grid": {"vars.n": {"from": 1, "to": 200}}}}, *args
        )
        each_s = seconds / sum(point["state"] == "succeeded" for point in found["points"])
        how = "one at a time" if args else "packed"
        print(
            f"200 local points, {how}: {each_s:.3f} s each, {each_s / single_s:.2f}x one `mw run`"
        )


def trials(caps: list[str], exhaustive: bool) -> None:
    counts = []
    for cap in caps:
        capped = f"roles.train.settings.memory_cap={cap}"
        search = TRAINER | {"fit": {"largest": "model.layers", "among": SIZES}}
        (fit,) = mw("fit", search, capped)[1]["results"]
        counts.append(fit["trials"])
        print(f"{cap}: {fit['largest']} in {fit['trials']} trials, {fit['predicted']} predicted")
        if exhaustive:
            every = TRAINER | {"sweep": {"grid": {"model.layers": SIZES}}}
            points = mw("sweep", every, capped, "-j1")[1]["points"]
            ran = [point["values"]["model.layers"] for point in points if not point["failure"]]
            print(f"  of all 64, {len(ran)} ran, the largest with {max(ran)} layers")
    print(f"{sum(counts) / len(counts):.2f} trials on average")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["overhead", "fit"])
    parser.add_argument("--caps", default="130MiB,250MiB,370MiB,520MiB,700MiB")
    parser.add_argument("--exhaustive", action="store_true", help="also try every size")
    args = parser.parse_args()
    if "overhead" in args.parts:
        overhead()
    if "fit" in args.parts:
        trials(args.caps.split(","), args.exhaustive)


if __name__ == "__main__":
    main()
