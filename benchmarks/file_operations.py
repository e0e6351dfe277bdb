"""The file operations of a quiet job, counted with strace on real agents, and derived for 2,000.

The agents start as a container's would, so they talk through the run directory as under Slurm.
Every system call that names a path in the runs' folder, or uses a file open there, is counted,
but for `close`, `lseek` and `ioctl`, which a file server never sees.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from meshwright.agent.arrivals import sampling_period_s
from meshwright.agent.doorbell import backstop_interval_s

# In place of torch, which would be slow to start so often, it answers the agent's samples itself.
RANK = """
import json, os, select, socket, time
link, rank, up = socket.socket(socket.AF_UNIX), os.environ["RANK"], os.environ["UP"]
link.connect(chr(0) + os.environ["MESHWRIGHT_INSPECTOR"].split()[0])
link.sendall((rank + " work\\n" + json.dumps({"world": "all"}) + "\\n").encode())
open(up + "/" + rank, "w").close()
while not (rank == "3" and os.path.exists(up + "/fail")):
    if select.select([link], [], [], 0.5)[0] and link.recv(1):
        groups = {"0": {"size": 2, "calls": [[1, time.time_ns() // 1000]]}}
        link.sendall(json.dumps({"arrivals": {"groups": groups}}).encode() + b"\\n")
raise SystemExit(1)
"""
APPTAINER = '#!/bin/sh\nuntil [ "$1" = image ]; do shift; done; shift; exec "$@"\n'


def count(folder: Path, nodes: int, quiet_s: float) -> tuple[Counter[str], float]:
    """Return the quiet operations by kind of file, and how long a failure took to end the job."""
    (folder / "apptainer").write_text(APPTAINER)
    (folder / "apptainer").chmod(0o755)
    up, trace = folder / "up", folder / "trace"
    up.mkdir()
    container = {"runtime": "apptainer", "image": "image", "python": sys.executable}
    recipe = {
        "cluster": {"device": "cpu", "nodes": nodes, "gpus_per_node": 1, "container": container},
        "roles": {"work": {"gpus": nodes, "run": [sys.executable, "-S", "-c", RANK]}},
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))
    calls = "%file,read,write,fstat,getdents64"
    strace = ["strace", "-fyttt", "--seccomp-bpf", "-s0", f"--trace={calls}", "-o", str(trace)]
    env = os.environ | {"UP": str(up), "PATH": f"{folder}:{os.environ['PATH']}"}
    argv = [*strace, sys.executable, "-m", "meshwright", "run", "job.yaml", "--detach"]
    with subprocess.Popen(argv, cwd=folder, env=env, stdout=subprocess.DEVNULL) as job:
        while len(list(up.iterdir())) < nodes and job.poll() is None:
            time.sleep(0.2)
        time.sleep(3)
        start = time.time()
        time.sleep(quiet_s)
        (up / "fail").touch()
    (result,) = folder.glob("runs/*/attempts/1/result.json")
    events = (result.parent / "events/3.jsonl").read_text().splitlines()
    failed = next(e["time"] for e in map(json.loads, events) if e.get("kind") == "exit")
    counts: Counter[str] = Counter()
    for line in trace.read_text().splitlines():
        line = re.sub("AT_FDCWD<[^>]*>", "", line)
        if f"{folder}/runs/" in line and start <= float(line.split()[1]) < start + quiet_s:
            if "/arrivals" in line or re.search(r'/attempts/1"', line):
                counts.update(["arrivals", *(["samples"] if " rename" in line else [])])
            else:
                counts["journals" if ".jsonl" in line else "other"] += 1
    return counts, json.loads(result.read_text())["ended"] - failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--quiet-s", type=float, default=20)
    options = parser.parse_args()
    for nodes in options.nodes:
        with tempfile.TemporaryDirectory() as folder:
            counts, stop_s = count(Path(folder).resolve(), nodes, options.quiet_s)
        journals, other = (counts[kind] / options.quiet_s for kind in ("journals", "other"))
        per_look = journals * backstop_interval_s(nodes) / nodes
        print(
            f"{nodes} nodes: {journals:.1f} operations a second on journals ({per_look:.1f} a node "
            f"and look), {other:.1f} on the rest; a failure ended the job in {stop_s:.1f} s"
        )
        looks = 2000 * per_look / backstop_interval_s(2000)
        samples = 2000 * counts["arrivals"] / counts["samples"] / sampling_period_s(2000, 0)
        print(
            f"  derived for 2,000 nodes: {looks:.0f} + {other:.0f} + {samples:.0f} for stragglers "
            f"= {looks + other + samples:.0f} a second"
        )


if __name__ == "__main__":
    main()
