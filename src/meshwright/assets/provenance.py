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
    """Return up to `max_bytes` + 1 of a git command's output, or None if it fails."""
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


def record_code(
    resolved: Resolved, diff_file: Path, *, again: bool = False
) -> dict[str, Any] | None:
    """Return the state of the recipe's repository, and write its uncommitted changes.

    With `again`, both are as this reading of the recipe last found them, since it froze the code.
    """
    answers = resolved.source.answers
    if not (again and "code" in answers):
        state = _state(root) if (root := repository_of(resolved.folder)) else None
        changed = root and state and state["commit"] and state["changed"]
        answers["code"] = state, _diff(root, resolved) if root and changed else ""
    state, diff = answers["code"]
    if diff:
        write_atomic(diff_file, diff)
    return dict(state) if state else None


def _state(root: Path) -> dict[str, Any] | None:
    status = ask_git(root, ["status", "--porcelain=v2", "--branch", "-z", "--no-renames"], MIB)
    if not status:
        return None
    lines = status.split("\0")[:-1]
    head = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
    modules = None
    if (root / ".gitmodules").exists():
        modules = ask_git(root, ["submodule", "status", "--recursive"], MIB)
    commits = [line[1:].partition(" ") for line in (modules or "").splitlines()]
    return {
        "root": str(root),
        "commit": None if head["branch.oid"] == "(initial)" else head["branch.oid"],
        "branch": head["branch.head"],
        "changed": [line.split(" ", 8)[-1] for line in lines if line[:2] == "1 "][:MAX_NAMES],
        "untracked": [line[2:] for line in lines if line[:2] == "? "][:MAX_NAMES],
        "submodules": {path.partition(" (")[0]: commit for commit, _, path in commits},
    }


def _diff(root: Path, resolved: Resolved) -> str:
    hidden = [path for path in files_with_secrets(resolved) if path.is_relative_to(root)]
    paths = [".", *(f":(exclude,literal){path.relative_to(root)}" for path in hidden)]
    # Unlike `git diff`, this never rewrites the index.
    command = ["diff-index", "-p", "--submodule=diff", "HEAD", "--", *paths]
    diff = ask_git(root, command, MAX_DIFF_BYTES) or ""
    if len(diff) > MAX_DIFF_BYTES:
        diff = diff[: diff.rfind("\n") + 1] + "[the rest is cut off]\n"
    return resolved.secrets.redact(diff)
