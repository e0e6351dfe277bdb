"""`mw run` beside torchrun, on eight trivial ranks: overhead, memory, logs, orphans, and leases."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from meshwright.agent.processes import all_pids, descendants, read_proc

BIN = Path(sys.executable).parent
RANKS = 8
SCRIPTS = {
    "trivial": "pass",
    "chatty": """
import os
rank = os.environ["RANK"]
for n in range(125_000):
    print(f"rank {rank} line {n} of a log with lines of a usual length, loss 2.345 <")
""",
    "lingering": """
import os, pathlib, subprocess, time
for alone in (False, True):
    subprocess.Popen(["sleep", "600"], start_new_session=alone)
pathlib.Path("up." + os.environ["RANK"]).write_text(str(os.getpid()))
time.sleep(600)
""",
}


def commands(folder: Path, name: str) -> dict[str, list[str]]:
    (folder / f"{name}.py").write_text(SCRIPTS[name])
    rank = [sys.executable, f"{name}.py"]
    recipe = {"cluster": {"device": "cpu"}, "roles": {"work": {"gpus": RANKS, "run": rank}}}
    (folder / f"{name}.yaml").write_text(json.dumps(recipe))
    tee = ["--tee=3", "--log-dir=logs"] if name == "chatty" else []
    loop = f'for r in $(seq {RANKS}); do RANK=$r "$@" & done; wait'
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=127.0.0.1"]
    return {
        "shell": ["bash", "-c", loop, "bash", *rank],
        "mw": [f"{BIN}/mw", "run", f"{name}.yaml"],
        "torchrun": [f"{BIN}/torchrun", *rendezvous, f"--nproc-per-node={RANKS}", *tee, rank[1]],
    }


def timed(argv: list[str], folder: Path) -> float:
    with (folder / "out").open("wb") as out:
        start = time.perf_counter()
        subprocess.run(argv, cwd=folder, stdout=out, stderr=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start


def overhead(folder: Path, repeats: int) -> None:
    argvs = commands(folder, "trivial") | {"help": [f"{BIN}/mw", "--help"]}
    rounds = [{k: timed(argv, folder) for k, argv in argvs.items()} for _ in range(repeats)]
    s = {name: statistics.median(each[name] for each in rounds) for name in argvs}
    ours, theirs = s["mw"] - s["shell"], s["torchrun"] - s["shell"]
    print(f"overhead: mw {ours:.2f} s, torchrun {theirs:.2f} s, ratio {ours / theirs:.2f}")
    print(f"mw --help: {s['help'] * 1000:.0f} ms")


def logs(folder: Path, repeats: int) -> None:
    argvs, seconds, intact = commands(folder, "chatty"), {"mw": [], "torchrun": []}, {}
    for _ in range(repeats):
        for name, times in seconds.items():
            times.append(timed(argvs[name], folder))
            with (folder / "out").open("rb") as out:
                intact[name] = sum(x.count(b"rank ") == 1 and x.endswith(b" <\n") for x in out)
    ours, theirs = map(statistics.median, seconds.values())
    print(
        f"a million lines: mw {ours:.2f} s ({intact['mw']:,} intact), torchrun --tee 3 "
        f"{theirs:.2f} s ({intact['torchrun']:,} intact), ratio {ours / theirs:.2f}"
    )
    with subprocess.Popen(
        argvs["mw"], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as mw:
        peak = 0.0
        while mw.poll() is None:
            peak = max(peak, launcher_mb())
            time.sleep(0.05)
    print(f"  peak memory of mw meanwhile: {peak:.0f} MB")


def launcher_mb() -> float:
    """Add up all but the ranks and their children. PSS counts each shared page once."""
    total_kb = 0
    for pid in descendants():
        if b"\0LOCAL_RANK=" not in b"\0" + read_proc(pid, "environ"):
            with suppress(IndexError):
                total_kb += int(read_proc(pid, "smaps_rollup").split(b"\nPss:")[1].split()[0])
    return total_kb / 1000


def own_ranks(mark: str) -> list[int]:
    environments = {pid: read_proc(pid, "environ") for pid in all_pids()}
    return [p for p, env in environments.items() if mark.encode() in env and b"LOCAL_RANK=" in env]


def leftovers(folder: Path, name: str, victim: str) -> tuple[float, int]:
    """Return the launcher's memory, and the processes left three seconds after a `kill -9`."""
    for path in folder.glob("up.*"):
        path.unlink()
    mark, quiet = os.urandom(8).hex(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    argv = commands(folder, "lingering")[name]
    with subprocess.Popen(argv, cwd=folder, env=os.environ | {"MARK": mark}, **quiet) as launcher:
        while sum(bool(path.read_text()) for path in folder.glob("up.*")) < RANKS:
            time.sleep(0.05)
        memory_mb = launcher_mb()
        rank = int((folder / "up.5").read_text())
        os.kill(launcher.pid if victim == "launcher" else rank, signal.SIGKILL)
    time.sleep(3)
    left = own_ranks(mark)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    return memory_mb, len(left)


def orphans(folder: Path) -> None:
    for victim in ("rank", "launcher"):
        (our_mb, ours), (their_mb, theirs) = (
            leftovers(folder, n, victim) for n in ("mw", "torchrun")
        )
        print(f"left of 24 after kill -9 of the {victim}: mw {ours}, torchrun {theirs}")
    print(f"memory: mw {our_mb:.0f} MB, torchrun {their_mb:.0f} MB, ratio {our_mb / their_mb:.2f}")


def hand_overs(folder: Path) -> None:
    """Time from one command's last act to the next one's first, with 20 queued for one device."""
    env = os.environ | {"MESHWRIGHT_LEASE_DIR": str(folder / "leases")}
    script = "date +%s.%N >>times; until [ -e go ]; do sleep 0.1; done; date +%s.%N >>times"
    argv = [f"{BIN}/mw", "lease", "--gpus", "0", "--", "sh", "-c", script]
    holders = [subprocess.Popen(argv, cwd=folder, env=env) for _ in range(21)]
    while len(list(folder.glob("leases/queue/*"))) < 20:
        time.sleep(0.05)
    (folder / "go").touch()
    for holder in holders:
        holder.wait()
    times = list(map(float, (folder / "times").read_text().split()))
    gaps_ms = [1000 * (start - end) for end, start in zip(times[1::2], times[2::2], strict=False)]
    print(
        f"lease hand-over: median {statistics.median(gaps_ms):.1f} ms, worst {max(gaps_ms):.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        overhead(folder, repeats)
        logs(folder, -(-repeats // 2))
        orphans(folder)
        hand_overs(folder)


if __name__ == "__main__":
    main()
