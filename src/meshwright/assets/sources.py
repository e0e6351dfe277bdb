"""Each kind of source, as a way to name its revision and a way to write its files."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.assets import git, hub, packages
from meshwright.assets.build import derive
from meshwright.assets.cache import digest
from meshwright.assets.commands import run_command
from meshwright.assets.folders import copy_files, fingerprint, keep_only
from meshwright.base.errors import MeshwrightError
from meshwright.recipe.load import Resolved
from meshwright.recipe.staging import SourceSection
from meshwright.recipe.tree import Key

HUB_REFRESH_S = 24 * 3600


@dataclass(frozen=True)
class Context:
    """What every source may need."""

    resolved: Resolved
    environment: Callable[[], Mapping[str, str]]
    """For the recipe's own commands. It may have to source scripts, so it is made on use."""
    show: Callable[[str], None]


@dataclass(frozen=True)
class Fetch:
    label: str
    identity: Any
    """Plain data that, with a revision, decides the files."""
    fill: Callable[[str, Path], str | None]
    """Writes a revision's files into a folder, and may return a better name for the revision."""
    revision: str = ""
    """Where it is known without asking."""
    look_up: Callable[[str | None], str] | None = None
    """Returns the newest revision, given the last one seen."""
    refresh_s: float = 0
    """How long an answer of `look_up` holds."""
    network: bool = True
    order: Mapping[str, Any] | None = None
    """A command's, for `build.derive`."""


def describe(source: SourceSection, key: Key, context: Context, inputs: Mapping[str, str]) -> Fetch:
    """`inputs` holds the revisions of the assets that the source names."""
    if source.command:
        return _command(source, key, context, inputs)
    return {"hub": _hub, "git": _git, "path": _path, "pip": _pip}[source.kind](source, key, context)


def local_path(source: SourceSection, key: Key, resolved: Resolved) -> Path:
    path = resolved.path(source.path, *key, "path") / source.subfolder
    if not path.exists():
        raise MeshwrightError(f"{path} does not exist")
    return path


def _path(source: SourceSection, key: Key, context: Context) -> Fetch:
    path = local_path(source, key, context.resolved)

    def fill(revision: str, into: Path) -> None:
        copy_files(path, into, source.files)
        if fingerprint(path, source.files) != revision:
            raise MeshwrightError(f"{path} changed while it was being copied")

    identity = ["path", path, source.files]
    return Fetch(source.label, identity, fill, fingerprint(path, source.files), network=False)


def _hub(source: SourceSection, _: Key, context: Context) -> Fetch:
    token = context.resolved.secrets.given.get("HF_TOKEN")
    return Fetch(
        source.label,
        ["hub", os.environ.get("HF_ENDPOINT", ""), source.hub, source.files],
        lambda commit, into: hub.download(source.hub, commit, source.files, into, token),
        source.revision if git.is_commit(source.revision) else "",
        lambda _: hub.look_up(source.hub, source.revision, token),
        source.refresh or HUB_REFRESH_S,
    )


def _git(source: SourceSection, key: Key, context: Context) -> Fetch:
    resolved, url = context.resolved, source.git
    remote = re.match(r"[\w+]+://|[^/]+:", url)
    url = url if remote else str(resolved.path(url, *key, "git"))
    environ = {**resolved.source.environ, **resolved.secrets.given}

    def fill(commit: str, into: Path) -> str:
        whole = git.fetch(url, commit, source.subfolder, into, environ, source.timeout)
        if source.files:
            keep_only(into, source.files)
        return whole

    return Fetch(
        source.label,
        ["git", resolved.secrets.redact(url), source.subfolder, source.files],
        fill,
        source.revision if git.is_commit(source.revision) else "",
        lambda _: git.look_up(url, source.revision, environ, source.timeout),
        source.refresh or 0,
        network=bool(remote) and not url.startswith("file://"),
    )


def _next_build(last: str | None) -> str:
    """Number the builds of a source that has no revisions, so that racing stagers agree."""
    return str(int(last) + 1) if last and last.isdecimal() else "1"


def _pip(source: SourceSection, key: Key, context: Context) -> Fetch:
    resolved = context.resolved
    words = packages.pip_words(source.pip, resolved.origin(*key, "pip").folder)
    named = [
        [word, fingerprint(word)] if isinstance(word, Path) else resolved.secrets.redact(word)
        for word in words
    ]

    def run(argv: list[str]) -> None:
        environ = {**resolved.source.environ, **resolved.secrets.given}
        environ.pop("PYTHONPATH", None)  # The nodes may not have what it names.
        run_command(argv, environ, Path("/"), timeout_s=source.timeout)

    return Fetch(
        source.label,
        ["pip", sys.prefix, sys.version, named],
        lambda _, into: packages.install(words, into, run),
        look_up=_next_build,
        refresh_s=source.refresh or float("inf"),
        network="--no-index" not in words,
    )


def _command(source: SourceSection, key: Key, context: Context, inputs: Mapping[str, str]) -> Fetch:
    resolved, secrets = context.resolved, context.resolved.secrets
    order = {
        "argv": [secrets.defer(word) for word in source.command],
        "env": {name: secrets.defer_at((*key, "env", name), v) for name, v in source.env.items()},
        "timeout_s": source.timeout,
        "gpus": source.gpus,
    }
    # An edited conversion script makes a new asset.
    named = [
        resolved.folder / word.rpartition("=")[2] for word in source.command if "\0" not in word
    ]
    scripts = [fingerprint(path) for path in named if os.path.isfile(path)]  # noqa: PTH113 (any length)
    identity = ["command", resolved.folder, order["argv"], order["env"], scripts, inputs]

    def fill(_: str, into: Path) -> str:
        derive(order, into, context.environment(), resolved.folder, context.show, secrets.declared)
        return digest([source.command[-1:], inputs])[:12]

    refresh_s = source.refresh or float("inf")
    return Fetch(source.label, identity, fill, "", _next_build, refresh_s, False, order)
