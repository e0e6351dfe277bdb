"""What `cluster.ssh` adds over an open connection, through a real sshd in front of real Slurm.

Each command is timed from the laptop and on the cluster itself, in turns. It needs root.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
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


def compare(name: str, there: Callable[[], Any], here: Callable[[], Any], repeats: int) -> None:
    times: list[list[float]] = [[], []]
    for _ in range(repeats + 1):
        for command, taken in zip((there, here), times, strict=True):
            start = time.perf_counter()
            command()
            taken.append(time.perf_counter() - start)
    on_cluster, over_ssh = (statistics.median(each[1:]) for each in times)
    added = over_ssh - on_cluster
    print(f"{name}: {on_cluster:.2f} s on the cluster, {over_ssh:.2f} s over ssh, {added:+.2f} s")


def measure(bed: SshBed, files: int, repeats: int) -> None:
    laptop, cluster = bed.laptop / "project", bed.folder / "project"
    write_project(laptop, files)
    write_project(cluster, files)

    def there(*words: str) -> None:
        bed.run(sys.executable, "-m", "meshwright", *words, cwd=cluster, check=True)

    def here(*words: str) -> str:
        return str(bed.mw(*words, cwd=laptop, env=bed.answering, check=True).stdout)

    submit = ("run", "job.yaml", "--detach")
    name = f"submitting {files} unchanged files"
    compare(name, lambda: there(*submit), lambda: here(*submit, "cluster.ssh=site"), repeats)
    compare(
        "mw status", lambda: there("status", "latest"), lambda: here("status", "latest"), repeats
    )
    runs = [here(*submit, "cluster.ssh=site", "cluster.options=[]").strip() for _ in range(10)]
    bed.cut("site")
    codes = bed.codes_asked()
    with ExitStack() as stack:
        followers = [
            stack.enter_context(bed.start_mw("logs", "-f", run, env=bed.answering)) for run in runs
        ]
        started = [each.stdout.readline() for each in followers]
        (bed.home / "go").touch()
        ended = sum("succeeded" in each.communicate()[1] for each in followers)
    print(f"{len(started)} runs followed at once: {ended} ended, {bed.codes_asked() - codes} login")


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
