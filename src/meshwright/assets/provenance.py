"""Which code a run was started from: its commit, and what differed from it."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright.base.files import write_atomic
from meshwright.base.units import MIB
from meshwright.recipe.load import Resolved

MAX_DIFF_BYTES = 8 * MIB
MAX_NAMES = 200
# Set by a git hook that starts us, they would point every command at the hook's repository.
_FOREIGN = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"}


def git_environment(environ: Mapping[str, str], **config: str) -> dict[str, str]:
    """Return git's variables. Settings given this way reach neither the disk nor `ps`."""
    env = {name: value for name, value in environ.items() if name not in _FOREIGN}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}
    first = int(env.get("GIT_CONFIG_COUNT") or 0)
    for index, (key, value) in enumerate(config.items(), first):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return env | {"GIT_CONFIG_COUNT": str(first + len(config))}


def ask_git(folder: Path, args: Sequence[str], max_bytes: int) -> str | None:
    """Return up to `max_bytes` + 1 of what a command that only reads prints, or None if it fails."""
    with (
        suppress(FileNotFoundError),
        subprocess.Popen(
            ["git", *args],
            cwd=folder,
            env=git_environment(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process,
    ):
        data = process.stdout.read(max_bytes + 1) if process.stdout else b""
        if len(data) > max_bytes:
            process.kill()
        if len(data) > max_bytes or process.wait() == 0:
            return os.fsdecode(data)
    return None


def repository_of(folder: Path) -> Path | None:
    folder = folder.resolve()
    return next((path for path in (folder, *folder.parents) if (path / ".git").exists()), None)


def files_with_secrets(resolved: Resolved) -> set[Path]:
    """Return the recipe's own files that hold a secret, even one that a later layer replaced."""
    layers = (*resolved.layers, *resolved.source.files)
    return {
        place.resolve()
        for layer in layers
        if isinstance(place := layer.origin.source, Path)
        and resolved.secrets.public(layer) != layer
    }


def record_code(resolved: Resolved, diff_file: Path) -> dict[str, Any] | None:
    """Return the state of the recipe's repository, and write its uncommitted changes."""
    root = repository_of(resolved.folder)
    status = root and ask_git(
        root, ["status", "--porcelain=v2", "--branch", "-z", "--no-renames"], MIB
    )
    if not (root and status):
        return None
    lines = status.split("\0")[:-1]
    head = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
    changed = [line.split(" ", 8)[-1] for line in lines if line.startswith(("1 ", "u "))]
    commit = None if head["branch.oid"] == "(initial)" else head["branch.oid"]
    if commit and changed:
        hidden = [path for path in files_with_secrets(resolved) if path.is_relative_to(root)]
        paths = [".", *(f":(exclude,literal){path.relative_to(root)}" for path in hidden)]
        # Unlike `git diff`, this never rewrites the index.
        diff = (
            ask_git(
                root, ["diff-index", "-p", "--submodule=diff", "HEAD", "--", *paths], MAX_DIFF_BYTES
            )
            or ""
        )
        if len(diff) > MAX_DIFF_BYTES:
            diff = diff[: diff.rfind("\n") + 1] + "[the rest is cut off]\n"
        write_atomic(diff_file, resolved.secrets.redact(diff))
    modules = (
        ask_git(root, ["submodule", "status", "--recursive"], MIB)
        if (root / ".gitmodules").exists()
        else ""
    )
    return {
        "root": str(root),
        "commit": commit,
        "branch": head["branch.head"],
        "changed": changed[:MAX_NAMES],
        "untracked": [line[2:] for line in lines if line.startswith("? ")][:MAX_NAMES],
        "submodules": {
            line[1:].partition(" ")[2].partition(" (")[0]: line[1:].partition(" ")[0]
            for line in (modules or "").splitlines()
        },
    }
