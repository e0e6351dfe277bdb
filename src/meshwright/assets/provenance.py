"""Recording which code a run started from: its git commit and its uncommitted changes."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright.assets.privacy import (
    Privacy,
    group_of_new_files,
    holds_private_key,
    mode_of_copy,
    reachable_by,
)
from meshwright.assets.sent_code import Provenance, sent_provenance
from meshwright.base.files import write_atomic
from meshwright.base.units import MIB
from meshwright.recipe.load import Resolved

MAX_DIFF_BYTES = 8 * MIB
MAX_NAMES = 200
# If a git hook starts us, these variables would point every command at the hook's repository.
_GIT_PATHS = {
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
}


def git_environment(environ: Mapping[str, str], **config: str) -> dict[str, str]:
    """Return an environment for git. `config` is passed in it, to stay off the disk and `ps`."""
    env = {name: value for name, value in environ.items() if name not in _GIT_PATHS}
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


def wants_snapshot(resolved: Resolved) -> bool:
    """Whether the run uses a snapshot of the code. By default all but local runs do."""
    wanted = resolved.recipe.code.snapshot
    return resolved.recipe.cluster.backend != "local" if wanted is None else wanted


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

    With `again`, reuse what the last call found, since the code was frozen at that time.
    """
    answers = resolved.source.answers
    if not (again and "code" in answers):
        answers["code"] = read_provenance(resolved)
    state, diffs = answers["code"]
    if diffs:
        write_atomic(diff_file, "".join(diffs.values()), _mode_of_diff(diffs, diff_file))
    return dict(state) if state else None


def read_provenance(resolved: Resolved) -> Provenance:
    """Ask git about the recipe's repository, unless its answer was sent with the code."""
    if (stated := resolved.recipe.code.root) and (sent := sent_provenance(Path(stated))):
        return sent
    state = _state(root) if (root := repository_of(resolved.folder)) else None
    changed = root and state and state["commit"] and state["changed"]
    return state, _diff(root, resolved) if root and changed else {}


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


def _diff(root: Path, resolved: Resolved) -> dict[Path, str]:
    """Return the uncommitted change of each tracked file that is not private."""
    hidden = [path for path in files_with_secrets(resolved) if path.is_relative_to(root)]
    paths = [".", *(f":(exclude,literal){path.relative_to(root)}" for path in hidden)]
    # Unlike `git diff`, this never rewrites the index.
    command = ["-c", "core.quotePath=false", "diff-index", "-p", "--submodule=diff", "HEAD"]
    diff = ask_git(root, [*command, "--", *paths], MAX_DIFF_BYTES) or ""
    if len(diff) > MAX_DIFF_BYTES:
        diff = diff[: diff.rfind("\n") + 1] + "[the rest is cut off]\n"
    privacy, diffs = Privacy(root, resolved.source.path), dict[Path, str]()
    for part in filter(None, re.split(r"^(?=diff --git )", diff, flags=re.MULTILINE)):
        # The header is `diff --git a/NAME b/NAME`, with quotes around an unusual name.
        header = re.match(r'diff --git "?a/(.*?)"? "?b/\1"?$', part, re.MULTILINE)
        name = header[1] if header else ""
        lines = re.sub(r"^[-+ ]", "", part, flags=re.MULTILINE)
        if not (name and privacy.private_part(name)) and not _has_key(root / name, lines):
            diffs[root / name] = diffs.get(root / name, "") + resolved.secrets.redact(part)
    return diffs


def _has_key(file: Path, changed_lines: str) -> bool:
    data = os.fsencode(changed_lines)
    with suppress(OSError), file.open("rb") as now:  # A change may lie far from the key's header.
        data += now.read(MIB)
    return holds_private_key(data)


def _mode_of_diff(files: Collection[Path], diff_file: Path) -> int:
    """Return permissions that let only those read a diff who can read every file in it."""
    group, mode = group_of_new_files(diff_file.parent), 0o666
    for folder in {file.parent for file in files}:
        mode &= reachable_by(folder, group)
    for file in files:
        with suppress(OSError):
            mode &= mode_of_copy(file.stat(), group)
    return mode | 0o600
