"""How long `mw plan` takes from a script to its advice, as a whole process."""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from estimates import SCRIPTS


def measure(arguments, folder, runs, variables):
    """Return the median CPU seconds of the command, and its document."""
    times = []
    for _ in range(runs):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "meshwright", "plan", *arguments, "--json"]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | variables, capture_output=True, check=False
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return median(times), json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=Path, help="a folder of jobs, with their expected.json")
    parser.add_argument("--runs", type=int, default=3, help="processes for each job")
    options = parser.parse_args()
    jobs, runs = options.jobs, options.runs
    print(f"Median CPU time of {runs} processes")
    with TemporaryDirectory() as folder:
        for name, text in SCRIPTS.items():
            Path(folder, "train.sh").write_text(text)
            seconds, found = measure(["train.sh"], folder, runs, {})
            print(f"{name}: {seconds:.2f} s, {len(found['changes'])} changes")
    by_kind = {"training": [], "RL": []}
    for name, case in json.loads((jobs / "expected.json").read_text()).items() if jobs else ():
        seconds, found = measure([case["entry"], *case["flags"]], jobs / name, runs, case["env"])
        if "read" not in found:
            sys.exit(f"{name}: {found}")
        by_kind["RL" if "response_len" in found["read"] else "training"].append(seconds)
    for kind, times in by_kind.items() if jobs else ():
        print(f"{len(times)} {kind} jobs: median {median(times):.2f} s, most {max(times):.2f} s")


if __name__ == "__main__":
    main()
