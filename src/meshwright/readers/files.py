"""Finding and loading the files that a script or a config names."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from meshwright.base.files import read_text
from meshwright.base.units import MIB
from meshwright.readers.values import UNKNOWN, Source, Word

MAX_BYTES = MIB
CONFIG_FORMATS = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"}
SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sub", ".pbs", ".job")
_MAX_PARENTS = 6


def absolute(path: str | Path, folder: str | Path = ".") -> Path:
    """Return a path from the root, with `..` taken off as `cd` does it, and links left alone."""
    return Path(os.path.abspath(Path(folder, path)))  # noqa: PTH100


class Reference(NamedTuple):
    """A word that names a file which was read."""

    word: Word
    path: Path
    folder: Path
    is_guess: bool


class Files:
    """The files of one reading. `drafts` stand in for files on disk, to try out an edit."""

    def __init__(self, drafts: Mapping[Path, str] | None = None) -> None:
        self._drafts = drafts or {}
        self.sources: dict[Path, Source] = {}
        """All that were loaded, by absolute path."""
        self.moved: Mapping[Path, Path] = {}
        """For an edited copy, the path that each edited file now has."""
        self.references: list[Reference] = []

    def refer(self, word: Word, path: Path, folder: Path, *, is_guess: bool) -> None:
        self.references.append(Reference(word, absolute(path), folder, is_guess))

    def exists(self, path: Path) -> bool:
        try:
            return path in self._drafts or stat.S_ISREG(path.stat().st_mode)
        except (OSError, ValueError):
            return False

    def _read(self, path: Path) -> str:
        return read_text(path, MAX_BYTES)

    def load(self, path: Path) -> Source:
        key = absolute(path)
        if key not in self.sources:
            text = self._drafts[key] if key in self._drafts else self._read(path)
            if path.is_absolute() and path.is_relative_to(Path.cwd()):
                path = path.relative_to(Path.cwd())
            self.sources[key] = Source(path, text)
        return self.sources[key]

    def find(self, name: str, folder: Path, near: Path | None) -> tuple[Path | None, bool]:
        """Return the file that a name means, and whether that is a guess.

        A script is often read away from its cluster, or from another folder than it starts in. So
        a file that is not where the name says is looked for around the file that names it.
        """
        if UNKNOWN not in name and self.exists(exact := absolute(name, folder)):
            return exact, False
        start = absolute(near).parent if near else folder
        folders = dict.fromkeys([start, absolute("."), *start.parents[:_MAX_PARENTS]])
        # Such as `$PWD/launch.sh`, in a script that expects to be started from its own folder.
        for tail in _tails(name.removeprefix(f"{folder}/")):
            for base in folders:
                if self.exists(path := absolute(tail, base)):
                    return path, True
        return None, False


class LenientFiles(Files):
    """Reads the start of a file whatever its size and encoding, for a search that refuses none."""

    def _read(self, path: Path) -> str:
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_BYTES)
        return ""


def _tails(name: str) -> Iterator[str]:
    """Yield the ends of a path that may lie in a checkout, the longest first."""
    _, unknown, tail = name.rpartition(UNKNOWN)
    if unknown and not tail.startswith("/"):
        return
    parts = [each for each in tail.split("/") if each][-_MAX_PARENTS:]
    if parts and (unknown or not name.startswith("/")):
        yield "/".join(parts)
    for first in range(len(parts) - 1):
        yield "/".join(parts[first:])
