"""How long a recipe takes to read, check and compile, as it grows and as it is repeated."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from meshwright.recipe.load import read_recipe
from meshwright.runs.start import dry_run

HEAD = """\
site: polaris
cluster: {account: lab, walltime: 1h, nodes: 2}
batch: {per_gpu: 1}
roles:
  train: {run: [sh, -c, "echo ${vars.v0} ${batch.global_batch}"]}
"""


def recipe(folder: Path, variables: int) -> Path:
    lines = ["vars:", *(f"  v{n}: 1e-{n}" for n in range(variables)), "env:"]
    lines += [f"  V{n}: x${{vars.v{n}}}" for n in range(variables)]
    path = folder / f"{variables}.yaml"
    path.write_text(HEAD + "\n".join(lines))
    return path


def process_s(*args: object, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    peer_s = process_s("-m", "torch.distributed.run", "--help", repeats=3)
    print(f"{'torchrun --help':44}{peer_s:6.2f} s")
    with tempfile.TemporaryDirectory() as name:
        small, large = recipe(Path(name), 10), recipe(Path(name), 1000)
        for title, args in {
            "mw explain, 25 keys": ("explain", small),
            "mw run --dry-run, 25 keys, 496 nodes": (
                "run",
                small,
                "--dry-run",
                "cluster.nodes=496",
            ),
            "mw run --dry-run, 2,000 keys": ("run", large, "--dry-run"),
        }.items():
            ours_s = process_s("-m", "meshwright", *args, repeats=repeats)
            print(f"{title:44}{ours_s:6.2f} s  ({ours_s / peer_s:.2f} of it)")
        source, start = read_recipe(small), time.perf_counter()
        for point in range(1000):
            dry_run(source.resolve({"cluster.nodes": 1 + point % 496, "vars.v0": point}))
        print(f"{'1,000 dry runs in one process':44}{time.perf_counter() - start:6.2f} s")


if __name__ == "__main__":
    main()
