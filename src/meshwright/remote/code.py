"""Sending a recipe's code to a far side, under the rules by which a snapshot chooses its files.

It lands at the same path under a folder that stands for this machine's `/`, so that every relative
path in the recipe holds. The far side then freezes it like any checkout.
"""

import glob
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from meshwright.assets.code_files import CodeFiles, named_paths, select_code
from meshwright.assets.folders import matches, walk, with_parents
from meshwright.assets.privacy import Privacy, holds_private_key
from meshwright.assets.provenance import files_with_secrets, read_provenance
from meshwright.assets.sent_code import LEDGER, PROVENANCE, provenance_text
from meshwright.assets.snapshot import SEARCHED_BYTES, outside_the_code
from meshwright.base.files import user_state, write_atomic
from meshwright.base.units import format_bytes, format_names
from meshwright.recipe.load import Resolved
from meshwright.recipe.tree import Origin, texts
from meshwright.remote.far_python import digest
from meshwright.remote.host import Notice
from meshwright.remote.recipes import far_path
from meshwright.transport.files import push
from meshwright.transport.session import FarSession

_SECTIONS_WITH_PATHS = ("checks", "gate", "model", "notify", "profile", "source")
_ASSET_KEYS = {"path", "from", "command"}
_KEYS_WITH_PATHS = (
    ("cluster", "device"),
    ("cluster", "container", "image"),
    ("plan", "lengths_from"),
)


def machine_id() -> str:
    """Return the name that keeps this machine's files apart from another's, on one far account."""
    path = user_state() / "meshwright/machine"
    if not path.exists():
        aside = path.with_name(f".machine.{os.getpid()}")
        write_atomic(aside, os.urandom(4).hex())
        with suppress(FileExistsError):
            path.hardlink_to(aside)
        aside.unlink()
    return digest(path.read_bytes())[:8]


def send_code(
    far: FarSession, code_root: str, recipes: Sequence[Resolved], runs: Path, notice: Notice
) -> Path:
    """Send what has changed, and return the code's root here. `recipes` are a sweep's points."""
    first = recipes[0]
    checkout = select_code(first, runs)
    root, screen = checkout.root, _Screen(recipes)
    names = screen.passed(root, list(checkout.files))
    others = {
        path: screen.passed(path.parent, _files_of(path, origin, checkout, first, screen))
        for path, origin in _other_paths(checkout, recipes).items()
    }
    folders = [
        first.folder,
        Path(),
        *(path for path in others if not path.is_symlink() and path.is_dir()),
    ]
    far.make_folders([far_path(code_root, path) for path in folders], code_root)
    with tempfile.TemporaryDirectory() as temporary:
        instead = _relative_links(checkout, Path(temporary))
        instead[PROVENANCE] = Path(temporary, "provenance")
        instead[PROVENANCE].write_text(provenance_text(read_provenance(first), root))
        there = far_path(code_root, root)
        kept_back = [glob.escape(os.path.relpath(path, root)) for path in screen.recipe_files]
        spare = [*first.recipe.code.exclude, *kept_back]
        sent = push(
            far, root, there, names, instead=instead, ledger=f"{there}/{LEDGER}", spare=spare
        )
    for path, inside in others.items():
        ledger = f"{code_root}/.meshwright-sent/{digest(str(path))}.json"
        sent += push(far, path.parent, far_path(code_root, path.parent), inside, ledger=ledger)
    if sent := [name for name in sent if name != PROVENANCE]:
        notice(f"sent to {far.name}: {format_names(sent, 3)}")
    if private := {*checkout.private, *screen.withheld}:
        notice(f"What is private stays on this machine: {format_names(private)}.")
    return root


class _Screen:
    """Keeps back the files that hold a private key or the value of one of the recipe's secrets."""

    def __init__(self, recipes: Sequence[Resolved]) -> None:
        self._values = {os.fsencode(x) for each in recipes for x in each.secrets.unguessable}
        self.recipe_files = {str(path) for path in files_with_secrets(recipes[0])}
        self.withheld: list[str] = []

    def passed(self, folder: Path, names: list[str]) -> list[str]:
        kept: list[str] = []
        for name in names:
            path = f"{folder}/{name}"
            if path in self.recipe_files:  # What it says travels with the recipe.
                continue
            (self.withheld if self._is_private(path) else kept).append(name)
        return kept

    def _is_private(self, path: str) -> bool:
        info = os.lstat(path)
        if stat.S_ISLNK(info.st_mode):
            return False
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (hot)
            data = file.read(min(info.st_size, SEARCHED_BYTES))
        return holds_private_key(data) or any(value in data for value in self._values)


def _relative_links(checkout: CodeFiles, temporary: Path) -> dict[str, Path]:
    """Return a stand-in for each link that leads into the checkout by an absolute path."""
    links: dict[str, Path] = {}
    for name, info in checkout.files.items():
        path = checkout.root / name
        if not (stat.S_ISLNK(info.st_mode) and path.readlink().is_absolute()):
            continue
        goal = Path(os.path.realpath(path))  # `resolve` raises on a loop of links.
        if goal.is_relative_to(checkout.root):
            links[name] = temporary / str(len(links))
            links[name].symlink_to(os.path.relpath(goal, path.parent))
    return links


def _other_paths(checkout: CodeFiles, recipes: Sequence[Resolved]) -> dict[Path, Origin]:
    """Return what the recipe names by a relative path and the code lacks, such as ignored data."""
    root, exclude = checkout.root, recipes[0].recipe.code.exclude
    folders = with_parents({name.rpartition("/")[0] for name in checkout.files})
    found = {}
    for resolved in recipes:
        for word, path, origin in named_paths(resolved):
            if not path.is_relative_to(root):
                raise outside_the_code(word, root, origin)
            if path.relative_to(root) not in folders:
                found[path] = origin
        found |= dict(_input_paths(resolved))

    def is_settled(path: Path) -> bool:
        if recipes[0].folder.resolve().is_relative_to(path):
            return True
        name = os.path.relpath(path, root)
        linked = any(str(above) in checkout.files for above in Path(name).parents)
        return linked or name in checkout.files or matches(name, exclude)

    return {path: origin for path, origin in found.items() if not is_settled(path)}


def _input_paths(resolved: Resolved) -> Iterator[tuple[Path, Origin]]:
    """Yield the existing relative paths among a recipe's assets, profile and the like."""
    for key, text in texts(resolved.tree):
        in_asset = key[0] == "assets" and not _ASSET_KEYS.isdisjoint(key[2:])
        is_input = in_asset or key[0] in _SECTIONS_WITH_PATHS or key in _KEYS_WITH_PATHS
        if is_input and text and not text.startswith(("/", "~")) and "\0" not in text:
            path = os.path.normpath(text.origin.folder.resolve() / text)
            if os.path.exists(path):  # noqa: PTH110 (a value may be too long for a path)
                yield Path(path), text.origin


def _files_of(
    path: Path, origin: Origin, checkout: CodeFiles, resolved: Resolved, screen: _Screen
) -> list[str]:
    """Return the public files at a path, relative to its parent. Too much is refused."""
    remedy = (
        "Put it on the far side and name it by its absolute path there, or list it in code.exclude."
    )
    if any((folder / "pyvenv.cfg").exists() for folder in (path, *path.parents[:2])):
        raise origin.error(f"{path} is of a Python environment, which cannot be sent", remedy)
    inside = path.is_relative_to(checkout.root)
    top = checkout.root if inside else path.parent
    privacy, limit = Privacy(top, resolved.source.path), resolved.recipe.code.max_size
    names, total_bytes = [], 0
    for name, entry in walk(path, follow=False):
        if part := privacy.private_part(os.path.relpath(entry.path, top)):
            screen.withheld.append(part)
            continue
        if entry.is_file() or entry.is_symlink():
            names.append(f"{path.name}/{name}" if path.is_dir() else name)
            total_bytes += entry.stat(follow_symlinks=False).st_size
        if total_bytes > limit:
            message = f"{path} would have to be sent, and is past code.max_size"
            raise origin.error(f"{message}, {format_bytes(limit)}", remedy)
    return names
