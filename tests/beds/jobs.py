"""Recipes and ranks for tests of running jobs."""

import json
import sys
import textwrap
from pathlib import Path

from beds.bed import marked_processes, wait_until

LINGER = 'setsid sleep 300 & sleep 300 & echo up; touch "$MESHWRIGHT_RUN_DIR/up.$RANK"'
"""Shell that leaves a plain child and one in a session of its own, as data loaders do."""


def shell(script):
    return ["sh", "-c", script.replace("${", "$${")]


def python(code):
    return [sys.executable, "-I", "-S", "-c", textwrap.dedent(code).replace("${", "$${")]


class Project:
    """A folder with a recipe in it, on a bed."""

    def __init__(self, bed, folder):
        self.bed, self.folder = bed, folder

    def write(self, roles=None, *, cluster=None, **keys):
        """Write the recipe. `roles` may be a single role, which is then called `work`."""
        roles = {"work": roles} if "run" in roles else roles
        cluster = {"device": "cpu"} | self.bed.cluster | (cluster or {})
        recipe = {"name": "job", "roles": roles, "cluster": cluster, **keys}
        (self.folder / "job.yaml").write_text(json.dumps(recipe, indent=1))
        return self

    def mw(self, *args, **options):
        return self.bed.mw(*args, cwd=self.folder, **options)

    def run(self, *args, **options):
        """Run to the end, and return the JSON. `self.done` has the rest."""
        self.done = self.mw("run", "job.yaml", "--json", *args, **options)
        assert self.done.stdout, self.done.stderr
        return json.loads(self.done.stdout)

    def succeed(self, *args, **options):
        status = self.run(*args, **options)
        assert (status["state"], self.done.returncode) == ("succeeded", 0), self.done.stderr
        return status

    def start(self, *args, **options):
        return self.bed.start_mw("run", "job.yaml", "--json", *args, cwd=self.folder, **options)

    @property
    def run_dir(self):
        found = wait_until(lambda: list(self.folder.glob("runs/*/launch.json")))
        return max(found, key=lambda path: path.stat().st_mtime_ns).parent

    def log(self, rank=0, role="work", attempt=1):
        path = self.run_dir / f"attempts/{attempt}/logs/{role}.{rank}.log"
        return path.read_text() if path.exists() else ""

    def events(self, kind, node=0, attempt=1):
        lines = (self.run_dir / f"attempts/{attempt}/events/{node}.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event.get("kind") == kind]

    def wait_until_up(self, ranks):
        wait_until(lambda: len(list(self.run_dir.glob("up.*"))) == ranks)

    def survivors(self):
        """Return every rank of the run, and all that ranks started."""
        return marked_processes(f"MESHWRIGHT_RUN_DIR={self.run_dir}")

    def all_files(self):
        return b"".join(p.read_bytes() for p in Path(self.run_dir).rglob("*") if p.is_file())

    def losses(self, attempt=1):
        """Return the built-in trainer's losses by step."""
        lines = self.log(0, "train", attempt).splitlines()
        steps = [json.loads(x.partition(" ")[2]) for x in lines if x.startswith("[meshwright] {")]
        return {step["step"]: step["loss"] for step in steps if "loss" in step}
