"""Copying the code at submission (freezing it), and pointing a launch at the copy.

Each run has files of its own, since a job writes into the folder that it starts in. A manifest
beside the copy distinguishes the copied files from those that the job wrote.
"""

import json
import os
import site
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypedDict
from urllib.parse import unquote

from meshwright.assets.code_files import CodeFiles, named_paths
from meshwright.assets.folders import checksum, with_parents
from meshwright.assets.privacy import (
    group_of_new_files,
    holds_private_key,
    mode_of_copy,
    reachable_by,
)
from meshwright.assets.provenance import files_with_secrets
from meshwright.assets.staged import with_search_path
from meshwright.base.errors import InputError
from meshwright.base.files import read_document, write_atomic
from meshwright.base.launch import Launch, LaunchRole
from meshwright.base.rundir import RunDir
from meshwright.base.units import MIB, format_names
from meshwright.recipe.load import Resolved
from meshwright.recipe.secrecy import spoken
from meshwright.recipe.tree import Origin

_MANIFEST = "code/1"
WITHHELD = ""
"""In a manifest, in place of the checksum of a file that was not copied because of a secret."""
SEARCHED_BYTES = 4 * MIB
"""How much of each file is searched for secrets."""


class _Manifest(TypedDict):
    files: dict[str, str]


@dataclass(frozen=True)
class CodeSnapshot:
    """A run's copy, at `path`, of the checkout at `root`."""

    root: Path
    path: Path
    live: bool = False
    """Whether it is a local sweep point's working folder, which each resume updates."""

    def as_json(self) -> dict[str, Any]:
        return {"snapshot_of": str(self.root), "snapshot": str(self.path), "live": self.live}

    @classmethod
    def recorded(cls, code: Mapping[str, Any] | None) -> "CodeSnapshot | None":
        """Return the snapshot that the `code` of a run's record names, if it names one."""
        if not code or "snapshot" not in code:
            return None
        return cls(Path(code["snapshot_of"]), Path(code["snapshot"]), code.get("live", False))

    @property
    def manifest(self) -> Path:
        return RunDir(self.path.parent).code_manifest

    def checksums(self) -> dict[str, str] | None:
        """Return the checksum of each file as it was copied, or None if there is no manifest."""
        with suppress(InputError):
            return dict(read_document(self.manifest, _MANIFEST, _Manifest)["files"])
        return None

    def frozen(self, text: str) -> str:
        """Map an absolute path in the checkout to its copy. Return any other text unchanged."""
        if not text.startswith("/") or "\0" in text or not os.path.exists(text):  # noqa: PTH110
            return text
        real = Path(text).parent.resolve() / Path(text).name
        real = real.resolve() if real.is_dir() else real
        if real.is_relative_to(self.root) and not real.is_relative_to(self.path):
            copy = self.path / real.relative_to(self.root)
            if copy.exists() and copy.resolve().is_relative_to(self.path.resolve()):
                return str(copy)
        return text

    def applied_to(self, launch: Launch, inherited: Mapping[str, str]) -> Launch:
        """Return the launch with its folder, scripts and imports taken from the copy."""
        if self.live:
            return replace(launch, cwd=self.frozen(str(Path(launch.cwd).resolve())))

        def imports(env: Mapping[str, str]) -> Mapping[str, str]:
            if "PYTHONPATH" not in env:
                return env
            return {**env, "PYTHONPATH": ":".join(map(self.frozen, env["PYTHONPATH"].split(":")))}

        def moved(role: LaunchRole) -> LaunchRole:
            program, *args = role.argv
            scripts = [self.frozen(x) if x.endswith((".py", ".sh")) else x for x in args]
            return replace(role, argv=(self.frozen(program), *scripts), env=imports(role.env))

        live = [*inherited.get("PYTHONPATH", "").split(":"), *_editable_folders()]
        folders = [copy for entry in dict.fromkeys(live) if (copy := self.frozen(entry)) != entry]
        launch = replace(
            launch,
            cwd=self.frozen(launch.cwd),
            env=imports(launch.env),
            source=tuple(map(self.frozen, launch.source)),
            roles=tuple(map(moved, launch.roles)),
        )
        return with_search_path(launch, "PYTHONPATH", folders)


def _editable_folders() -> Iterator[str]:
    """Yield the folders from which `pip install -e` has this Python import."""
    for packages in map(Path, (*site.getsitepackages(), site.getusersitepackages())):
        lines = [
            x for f in packages.glob("*.pth") for x in f.read_text(errors="replace").split("\n")
        ]
        yield from (line for line in lines if line.startswith("/"))
        for file in packages.glob("*.dist-info/direct_url.json"):
            origin = json.loads(file.read_bytes())
            folder = unquote(origin["url"].removeprefix("file://"))
            editable = origin.get("dir_info", {}).get("editable")
            # A project with no .pth line is imported through a hook, from its root folder.
            if editable and not any(line.startswith(folder) for line in lines):
                yield folder


def freeze(
    checkout: CodeFiles,
    resolved: Resolved,
    into: Path,
    notice: Callable[[str], None],
    withheld: Collection[str] = (),
) -> CodeSnapshot:
    """Copy the selected files, except those `withheld`, into a new folder with a manifest."""
    root, snapshot = checkout.root, CodeSnapshot(checkout.root, into, checkout.live)
    group = group_of_new_files(into.parent)
    _make_folders(checkout, resolved, into, group)
    secrets = {os.fsencode(value): name for value, name in resolved.secrets.unguessable.items()}
    recipes = [path for path in files_with_secrets(resolved) if path.is_relative_to(root)]
    checksums = dict.fromkeys([*withheld, *(str(p.relative_to(root)) for p in recipes)], WITHHELD)
    private, linked, links = list(checkout.private), list(checkout.linked), []
    for name, info in checkout.files.items():
        if stat.S_ISLNK(info.st_mode):
            links.append(name)
        elif name not in checksums:
            with open(f"{root}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (hot)
                data = file.read(min(info.st_size, SEARCHED_BYTES))
                secret = next((secrets[value] for value in secrets if value in data), None)
                if secret or holds_private_key(data):
                    checksums[name] = WITHHELD
                    (linked if secret or checkout.live else private).append(name)
                else:
                    checksums[name] = _copy(data, file, f"{into}/{name}", mode_of_copy(info, group))
            if secret and not checkout.live:
                notice(f"warning: {name} holds {spoken(secret)}, so it is linked, not copied.")
    for name in linked:
        (into / name).symlink_to(root / name)
    for name in links:
        goal = Path(os.path.realpath(root / name))  # `resolve` raises on a loop of links.
        if goal.is_relative_to(root) and (into / goal.relative_to(root)).exists():
            goal = Path(os.path.relpath(goal, (root / name).parent))
        (into / name).symlink_to(goal)
    text = json.dumps({"format": _MANIFEST, "files": checksums}) + "\n"
    write_atomic(snapshot.manifest, text, into.stat().st_mode & 0o666)
    if private:
        notice(f"The frozen code leaves out what is private: {format_names(private)}.")
    if shared := [name for name in checkout.linked if not Path(name).name.startswith(".")]:
        names = format_names(shared)
        notice(f"Each point has its own working folder, but all share, by link, {names}.")
    return snapshot


def _make_folders(checkout: CodeFiles, resolved: Resolved, into: Path, group: int) -> None:
    """Make the copy's folders, each open only to those who can enter its original."""
    root = checkout.root
    names = {name.rpartition("/")[0] for name in (*checkout.files, *checkout.linked)}
    start = resolved.folder.resolve().relative_to(root)
    outer = reachable_by(root, group)
    for folder in sorted(with_parents([start, *names, *checkout.folders])):
        mode = mode_of_copy((root / folder).stat(), group) if (root / folder).exists() else 0
        (into / folder).mkdir(0o700 | (mode if folder.parts else mode & outer))


def _copy(start: bytes, rest: BinaryIO, target: str, mode: int) -> str:
    """Write `start` and the remainder of `rest` to a new file, and return its checksum."""
    with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as copy:  # noqa: PTH123
        return checksum(start, rest, copy.write)


def outside_the_code(word: str, root: Path, origin: Origin) -> InputError:
    return origin.error(
        f"{word} lies outside {root}, of which the job runs a copy",
        "Write it as an absolute path or a `path` asset, or widen code.root.",
    )


def link_named_paths(
    snapshot: CodeSnapshot, resolved: Resolved, notice: Callable[[str], None]
) -> None:
    """Symlink the paths that the recipe names but the copy lacks, such as .venv or data."""
    root = snapshot.root
    for word, live, origin in named_paths(resolved):
        if not live.is_relative_to(root):
            raise outside_the_code(word, root, origin)
        inside = live.relative_to(root)
        for part in (*reversed(inside.parents), inside):
            if not os.path.lexists(snapshot.path / part):
                pods = resolved.recipe.cluster.target().kubernetes
                if pods and not (pods.mounted_here and live.is_relative_to(pods.mount)):
                    raise origin.error(
                        f"{part} is left out of the frozen code, so pods would not find it",
                        "Make it a `path` asset, which is copied, or name a place on the volume.",
                    )
                (snapshot.path / part).symlink_to(root / part)
                notice(f"{part} is left out of the frozen code, so the job uses it where it lies.")
                break
