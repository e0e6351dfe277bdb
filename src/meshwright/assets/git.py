"""Asking a git repository for a commit, and fetching that commit's files."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from meshwright.assets.commands import CommandTimeout, run_command
from meshwright.assets.folders import remove_tree
from meshwright.assets.provenance import git_environment
from meshwright.assets.staged import SourceUnreachable
from meshwright.base.errors import MeshwrightError

LOOKUP_TIMEOUT_S = 60


def is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", revision) is not None


def look_up(url: str, revision: str, environ: Mapping[str, str], timeout_s: float | None) -> str:
    """Return the commit of a branch or tag. An abbreviated commit id is returned unchanged."""
    name = revision or "HEAD"
    tag = f"refs/tags/{name}"  # With ^{} after it, this is the commit of an annotated tag.
    refs = [f"refs/heads/{name}", tag + "^{}", tag, f"refs/{name}", name]
    env = git_environment(environ, **{"remote.meshwright-asset.url": url})
    try:
        done = subprocess.run(
            ["git", "ls-remote", "--", "meshwright-asset", *refs],
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s or LOOKUP_TIMEOUT_S,
        )
    except FileNotFoundError:
        raise SourceUnreachable("git is not installed") from None
    except subprocess.TimeoutExpired as error:
        raise SourceUnreachable(f"no answer in {error.timeout:.0f} s") from None
    if done.returncode:
        first_line = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise SourceUnreachable(first_line.removeprefix("fatal: "))
    found = {ref: commit for commit, ref in map(str.split, os.fsdecode(done.stdout).splitlines())}
    if commit := next((found[ref] for ref in refs if ref in found), None):
        return commit
    if re.fullmatch("[0-9a-f]{7,39}", name):
        return name
    raise MeshwrightError(f"it has no branch or tag {name!r}")


def fetch(
    url: str,
    commit: str,
    subfolder: str,
    into: Path,
    environ: Mapping[str, str],
    timeout_s: float | None,
) -> str:
    """Write a commit's files, submodules included, into an empty folder. Return its full id."""
    work = into.with_name("checkout")
    work.mkdir()
    config = {"remote.origin.url": url, "core.autocrlf": "false", "core.hooksPath": os.devnull}
    env = git_environment(environ, **config)

    def git(*args: str) -> None:
        run_command(["git", *args], env, work, timeout_s=timeout_s)

    object_format = ["--object-format=sha256"] if len(commit) == 64 else []
    git("init", "--quiet", "--template=", *object_format)
    quiet_fetch = ("fetch", "--quiet", "--no-auto-gc")
    try:
        git(*quiet_fetch, "--depth=1", "origin", commit)
    except CommandTimeout:
        raise
    except MeshwrightError:
        # Some servers refuse to send a commit by its id, and all refuse an abbreviated id.
        git(*quiet_fetch, "--tags", "origin", "+refs/heads/*:refs/remotes/origin/*")
    git("checkout", "--quiet", "--detach", commit)
    if (work / ".gitmodules").exists():
        git("submodule", "--quiet", "update", "--init", "--recursive")
    head = (work / ".git" / "HEAD").read_text().strip()
    remove_tree(work / ".git")
    for link in list(work.rglob(".git")):
        link.unlink()
    wanted = work / subfolder
    if not wanted.is_dir() or wanted.resolve() != work.resolve() / subfolder:
        raise MeshwrightError(f"commit {head[:12]} has no folder {subfolder}")
    wanted.replace(into)
    remove_tree(work)
    return head
