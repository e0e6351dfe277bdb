"""How long it takes to import the script reader, read a 500-line script, and edit it."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS = 15
MEASURE = """
import json, sys, time
started = time.process_time()
from meshwright.readers.reading import read_script
reading = read_script(sys.argv[1])
job = reading.commands[-1]
assert job.get("--option-7").value == "7" and job.processes.value == 32
read = time.process_time()
from meshwright.readers.editing import Change, edit
changes = [Change(job, "--option-7", 4), Change(job, "--option-9", 2), Change(job, "--new", True)]
assert len(edit(reading, changes).edits) == 3
print(json.dumps([read - started, time.process_time() - read]))
"""


def script():
    """Return a script with the usual parts: a fifth is comments, and the rest is all followed."""
    lines = ["#!/bin/bash", "#SBATCH --nodes=4", "#SBATCH --gpus-per-node=8", "set -euo pipefail"]
    for n in range(100):
        lines += [f"# The meaning of option {n}.", f"VALUE_{n}=${{VALUE_{n}:-{n}}}"]
    lines += [f"export SETTING_{n}=/scratch/$SLURM_JOB_ID/{n}" for n in range(40)]
    for n in range(24):
        lines += [f'if [ "$VALUE_{n}" -gt 4 ]; then', f"  DERIVED_{n}=$((VALUE_{n} * 2))", "else"]
        lines += [f'  echo "option {n} is small"', "fi"]
    lines += [f'mkdir -p "$SETTING_{n}"' for n in range(14)]
    for group in range(10):
        options = [f"  --option-{n} $VALUE_{n}" for n in range(group * 10, group * 10 + 10)]
        lines += ["ARGS+=(", *options, ")"]
    lines += [
        "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 \\",
        '  train.py "${ARGS[@]}"',
    ]
    return "\n".join(lines) + "\n"


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.sh")
        path.write_text(script())
        command = [sys.executable, "-c", MEASURE, path]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(RUNS)]
    read_ms, edit_ms = (1000 * statistics.median(times) for times in zip(*runs, strict=True))
    print(f"{len(script().splitlines())} lines, median CPU time of {RUNS} processes")
    print(f"import and read: {read_ms:.0f} ms\nthree verified edits: {edit_ms:.0f} ms")


if __name__ == "__main__":
    main()
