"""Comparing a checkout with a run's snapshot of it, and updating the snapshot."""

import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from meshwright.assets.code_copies import draft_in
from meshwright.assets.code_files import CodeFiles
from meshwright.assets.folders import file_checksum, walk
from meshwright.assets.snapshot import (
    WITHHELD,
    CodeSnapshot,
    freeze,
    link_named_paths,
)
from meshwright.base.units import format_names
from meshwright.recipe.load import Resolved


def changed_files(code: CodeSnapshot, checkout: CodeFiles) -> list[str]:
    """Return the files that were edited, added or deleted in the checkout since it was frozen."""
    frozen = _frozen_checksums(code, checkout.files)
    names = [name for name, info in checkout.files.items() if stat.S_ISREG(info.st_mode)]
    return [
        name
        for name in sorted({*names, *frozen})
        if frozen.get(name) not in (WITHHELD, file_checksum(checkout.root / name))
    ]


def update_code(
    code: CodeSnapshot,
    checkout: CodeFiles,
    resolved: Resolved,
    back_up: Callable[[Iterable[Path]], None],
    notice: Callable[[str], None],
) -> list[str]:
    """Apply the checkout's changes to a run's snapshot, and return the changed files' names.

    Files that the job wrote are kept. `back_up` is called with the paths before they change.
    """
    frozen = _frozen_checksums(code, checkout.files)
    withheld = [name for name, value in frozen.items() if value == WITHHELD]
    with draft_in(code.path.parent) as draft:
        new = freeze(checkout, resolved, draft.code, lambda _: None, withheld)
        link_named_paths(new, resolved, lambda _: None)
        now = new.checksums() or {}
        changed = {name for name in {*frozen, *now} if frozen.get(name) != now.get(name)}
        links = (name for name, entry in walk(new.path, follow=False) if entry.is_symlink())
        changed |= {name for name in links if not os.path.lexists(code.path / name)}
        # A path under a symlink is the checkout's own file, so it is already up to date.
        changed = {name for name in changed if not _through_link(code.path, name)}
        written = {name for name in changed if _written_by_job(code.path / name, frozen.get(name))}
        names = sorted(changed - written)
        back_up([code.manifest, *(code.path / name for name in names)])
        if not code.path.exists():
            new.path.rename(code.path)
        else:
            for name in names:
                _move_file(new.path, code.path, name)
        new.manifest.replace(code.manifest)
    if written:
        notice(f"The job wrote {format_names(written)} in {code.path}, and its versions stay.")
    return names


def _move_file(source: Path, target: Path, name: str) -> None:
    if not os.path.lexists(source / name):
        (target / name).unlink(missing_ok=True)
        return
    for folder in reversed(Path(name).parents):
        (target / folder).mkdir(stat.S_IMODE((source / folder).stat().st_mode), exist_ok=True)
    (source / name).replace(target / name)


def _through_link(root: Path, name: str) -> bool:
    return any((root / folder).is_symlink() for folder in Path(name).parents)


def _written_by_job(path: Path, frozen: str | None) -> bool:
    return path.exists() and not path.is_symlink() and file_checksum(path) != frozen


def _frozen_checksums(code: CodeSnapshot, names: Iterable[str]) -> dict[str, str]:
    """Return the manifest's checksums. Without a manifest, assume that the job changed no file."""
    if not code.path.exists():
        return {n: value for n, value in (code.checksums() or {}).items() if value == WITHHELD}
    if (recorded := code.checksums()) is not None:
        return recorded
    found = {name: file_checksum(code.path / name) for name in names}
    linked = {name: WITHHELD for name in found if (code.path / name).is_symlink()}
    return {name: value for name, value in found.items() if value} | linked
