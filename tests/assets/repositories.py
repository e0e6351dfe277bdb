"""Real git repositories, and staging without a run."""

import subprocess
from pathlib import Path

from recipe.writing import load, write

from meshwright.assets.staging import Stager


def git(folder, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    command = ["git", *identity, "-c", "protocol.file.allow=always", *args]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def commit(folder, files):
    """Commit files, making the repository if need be, and return the commit."""
    for name, text in files.items():
        write(text, f"{folder}/{name}")
    if not Path(folder, ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--message=change")
    return git(folder, "rev-parse", "HEAD")


def stage(assets, notices=None, **options):
    notice = (notices if notices is not None else []).append
    return Stager(load({"assets": assets}, **options), Path("run").absolute(), notice).all()


def stage_one(asset, notices=None, **options):
    return stage({"dep": asset}, notices, **options)["dep"]


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
