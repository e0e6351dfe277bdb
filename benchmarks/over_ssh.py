"""What `cluster.ssh` adds over an open connection, through a real sshd in front of real Slurm.

Each command is timed from the laptop and on the cluster itself, in turns. It needs root.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from beds.ssh import SshBed

WAITING = 'echo up; until [ -e "$HOME/go" ]; do sleep 1; done'


def write_project(folder: Path, files: int) -> None:
    for number in range(files):
        path = folder / f"package{number % 20}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value = {number}\n" * 700)
    (folder / ".gitignore").write_text("runs\n")
    cluster = {"backend": "slurm", "device": "cpu", "options": ["--hold"]}
    recipe = {"roles": {"work": {"run": ["sh", "-c", WAITING]}}, "cluster": cluster}
    (folder / "job.yaml").write_text(json.dumps(recipe))


def cpu_s(bed: SshBed) -> float:
    """Return the processor time used so far, on the laptop and on the cluster together."""
    lines = bed.run("sh", "-c", "cat /proc/[0-9]*/stat").stdout.splitlines()
    ticks = sum(int(x) for line in lines for x in line.rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK") + sum(os.times()[2:4])


def compare(bed: SshBed, name: str, commands: Sequence[Callable[[], Any]], repeats: int) -> None:
    walls: list[list[float]] = [[], []]
    cpus: list[list[float]] = [[], []]
    for _ in range(repeats + 1):
        for command, wall, cpu in zip(commands, walls, cpus, strict=True):
            used_s, start = cpu_s(bed), time.perf_counter()
            command()
            wall.append(time.perf_counter() - start)
            cpu.append(cpu_s(bed) - used_s)
    for clock, times in (("wall", walls), ("CPU", cpus)):
        there, here = (statistics.median(each[1:]) for each in times)
        figures = f"{there:.2f} s on the cluster, {here:.2f} s over ssh, {here - there:+.2f} s"
        print(f"{name}, {clock}: {figures}", flush=True)


def measure(bed: SshBed, files: int, repeats: int) -> None:
    laptop, cluster = bed.laptop / "project", bed.folder / "project"
    write_project(laptop, files)
    write_project(cluster, files)
    there = partial(bed.run, sys.executable, "-m", "meshwright", cwd=cluster, check=True)
    here = partial(bed.mw, cwd=laptop, env=bed.answering, check=True)
    submit, status = ("run", "job.yaml", "--detach"), ("status", "latest")
    both = [partial(there, *submit), partial(here, *submit, "cluster.ssh=site")]
    compare(bed, f"submitting {files} unchanged files", both, repeats)
    compare(bed, "mw status", [partial(there, *status), partial(here, *status)], repeats)
    bed.cut("site")
    codes, run = bed.codes_asked(), ("run", "job.yaml", "cluster.ssh=site", "cluster.options=[]")
    with ExitStack() as stack:
        start = partial(bed.start_mw, *run, cwd=laptop, env=bed.answering)
        followers = [stack.enter_context(start()) for _ in range(10)]
        running = sum("up" in each.stdout.readline() for each in followers)
        (bed.home / "go").touch()
        ended = sum("succeeded" in each.communicate()[1] for each in followers)
    logins = bed.codes_asked() - codes
    print(f"{running} runs started and followed at once: {ended} succeeded, with {logins} login")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="bed-", dir="/tmp"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        bed = SshBed(folder)
        stack.callback(bed.close)
        measure(bed, options.files, options.repeats)


if __name__ == "__main__":
    main()
