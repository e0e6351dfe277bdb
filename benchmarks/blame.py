"""Blame: on NVIDIA's public dumps, on a simulated job of 16,384 ranks, and the cost of watching."""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "measure"))
from simulated_dumps import entry, hung_job, trace, write_dumps

MW = Path(sys.executable).with_name("mw")
STEPS = """
import os, time
def cpu_s():
    agent = open(f"/proc/{os.getppid()}/stat").read().split()[3]
    driver = open(f"/proc/{agent}/stat").read().split()[3]
    return sum(int(open(f"/proc/{p}/schedstat").read().split()[0]) for p in (agent, driver)) / 1e9
for step in range(220):
    if step == 20:
        before, started = cpu_s(), time.monotonic()
    print(f"step {step} loss 2.5")
    time.sleep(0.1)
print("share", (cpu_s() - before) / (time.monotonic() - started))
"""


def named_ranks(folder: Path) -> list[int]:
    done = subprocess.run([MW, "report", folder, "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)["failure"]["ranks"]


def public_dumps(unit_tests: Path) -> None:
    for folder in sorted((unit_tests / "fr_traces").iterdir()):
        reference = unit_tests / "reference_outputs" / f"{folder.name}_reference.txt"
        cells = re.findall(r"\| *([\d,]+) *$", reference.read_text(), re.MULTILINE)
        expected = sorted(map(int, ",".join(cells).split(",")))
        print(f"{folder.name}: named {named_ranks(folder)}, expected {expected}")


def large_job(folder: Path, ranks: int, steps: int) -> None:
    guilty = ranks * 2 // 3
    write_dumps(folder, hung_job(ranks, 8, guilty, steps))
    time_blame(folder, f"{ranks:,} dumps of {3 * steps} calls", guilty)


def full_buffers(folder: Path, ranks: int) -> None:
    """Time a data-parallel job. Its waiting ranks share one file, which spares 7 GB of disk."""
    guilty, world = ranks * 2 // 3, {"0": str(list(range(ranks)))}
    done = [entry("0", number) for number in range(1, 2000)]
    write_dumps(folder, [trace([*done, entry("0", 2000, done=False)], world), trace(done, world)])
    (folder / "_dump_1").rename(folder / f"_dump_{guilty}")
    for rank in set(range(1, ranks)) - {guilty}:
        (folder / f"_dump_{rank}").hardlink_to(folder / "_dump_0")
    time_blame(folder, f"{ranks:,} dumps of 2,000 calls", guilty)


def time_blame(folder: Path, what: str, guilty: int) -> None:
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    named = named_ranks(folder)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(
        f"{what}: named {named}, expected {[guilty]}, in "
        f"{time.monotonic() - started:.1f} s ({cpu_s:.1f} s of CPU)"
    )


def watching(folder: Path) -> None:
    (folder / "steps.py").write_text(STEPS)
    role = {"gpus": 1, "run": [sys.executable, "steps.py"]}
    recipe = {"cluster": {"device": "cpu"}, "roles": {"work": role}}
    (folder / "job.yaml").write_text(json.dumps(recipe))
    output = subprocess.check_output([MW, "run", "job.yaml"], cwd=folder, stderr=subprocess.DEVNULL)
    share = float(output.rpartition(b"share")[2])
    print(f"at ten steps a second, the agent and the driver take {share:.2%} of one core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvidia", type=Path, help="nvidia-resiliency-ext/tests/attribution/unit")
    parser.add_argument("--ranks", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=20, help="Each adds three calls to a dump.")
    options = parser.parse_args()
    if options.nvidia:
        public_dumps(options.nvidia)
    with tempfile.TemporaryDirectory() as name:
        watching(Path(name))
        large_job(Path(name) / "dumps", options.ranks, options.steps)
        full_buffers(Path(name) / "full", options.ranks)


if __name__ == "__main__":
    main()
