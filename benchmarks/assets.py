"""What assets and frozen code add to a submission, beside the shell's ways of doing the same."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from meshwright.base.rundir import RunDir
from meshwright.recipe.load import load_recipe
from meshwright.runs.start import prepare_run

ROLES = {"work": {"run": ["true"]}}


def shell(script: str, folder: Path) -> None:
    subprocess.run(script, shell=True, cwd=folder, check=True)


def repository(folder: Path, files: int, size: int) -> Path:
    for number in range(files):
        path = folder / f"package{number // 50}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(os.urandom(size // 2).hex())
    commit = "git -c user.name=a -c user.email=a@example.org -c gc.auto=0 commit -qm files"
    shell(f"git init -q && git -c core.compression=0 add -A && {commit}", folder)
    return folder


def median_s(work: Callable[[], object], repeats: int) -> float:
    """Return the median time of the calls after the first."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def preparing_s(recipe: dict[str, object], folder: Path, runs: Path, repeats: int) -> float:
    path = folder / "job.yaml"
    path.write_text(json.dumps(recipe | {"roles": ROLES}))
    return median_s(lambda: prepare_run(load_recipe(path), RunDir.fresh("job", runs)), repeats)


def cached_assets(root: Path, large: Path, repeats: int) -> None:
    small, runs = repository(root / "small", 1, 100), root / "runs"
    bare_s = preparing_s({}, root, runs, repeats)
    patch = root / "patch.txt"
    patch.write_text("patched")
    print("What a cached asset adds to preparing a run:")
    for name, asset in {
        "git branch, 1 file": {"git": str(small)},
        "git branch, many files": {"git": str(large)},
        "the same, within `refresh`": {"git": str(large), "refresh": "1d"},
        "the same, with an overlay": {"git": str(large), "overlay": {"from": str(patch)}},
        "a command's 10 GB": {"command": ["truncate", "--size=10G", "${out}/weights"]},
        "a path, used where it lies": {"path": str(large)},
        "a path, with an overlay": {"path": str(large), "overlay": {"from": str(patch)}},
    }.items():
        added_s = preparing_s({"assets": {"dep": asset}}, root, runs, repeats) - bare_s
        print(f"  {name:28}{added_s * 1000:6.1f} ms")


def snapshots(root: Path, large: Path, repeats: int) -> None:
    ours_s = preparing_s({"code": {"snapshot": True}}, large, root / "runs", repeats)
    shutil.rmtree(root / "runs")
    archive = f"git archive HEAD | tar -x -C $(mktemp -d -p {root})"
    archive_s = median_s(lambda: shell(archive, large), repeats)
    print(f"Preparing a run with frozen code: {ours_s:.2f} s")
    print(f"git archive | tar, of the commit alone: {archive_s:.2f} s ({archive_s / ours_s:.1f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--bytes", type=int, default=8_000, help="of each file")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        os.environ["MESHWRIGHT_CACHE"] = str(root / "cache")
        large = repository(root / "large", options.files, options.bytes)
        print(f"A repository of {options.files:,} files of {options.bytes:,} bytes")
        cached_assets(root, large, options.repeats)
        snapshots(root, large, options.repeats)


if __name__ == "__main__":
    main()
