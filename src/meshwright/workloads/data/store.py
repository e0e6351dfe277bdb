"""Arrays of different lengths in one memory-mapped file.

Text is learned in windows that cross documents, so its tokens must lie in one flat array. Arrow
would hold them in batches, and importing datasets would add a second to every small run.
"""

import shutil
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def _files(path: Path) -> tuple[Path, Path]:
    return path.with_name(f"{path.name}.values"), path.with_name(f"{path.name}.lengths")


def _mapped(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    return (
        np.memmap(path, dtype, "r").view(np.ndarray) if path.stat().st_size else np.empty(0, dtype)
    )


class RaggedFile:
    """The arrays that a `RaggedWriter` left under `path`. Only their offsets are held in memory."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        values, lengths = _files(path)
        self.values, self.lengths = _mapped(values, dtype), _mapped(lengths, np.int64)
        self._ends = np.cumsum(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> NDArray[Any]:
        end = self._ends[index]
        return self.values[end - self.lengths[index] : end]


class RaggedWriter(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._values, self._lengths = (self.enter_context(x.open("wb")) for x in _files(path))

    def add(self, values: NDArray[Any] | bytes) -> None:
        self._values.write(values if isinstance(values, bytes) else values.tobytes())
        self._lengths.write(array("q", [len(values)]))


def join(parts: Sequence[Path], path: Path) -> None:
    """Make one ragged file of several, which are deleted."""
    for whole, first, *others in zip(_files(path), *map(_files, parts), strict=True):
        with first.rename(whole).open("ab") as target:
            for other in others:
                with other.open("rb") as source:
                    shutil.copyfileobj(source, target)
                other.unlink()


def remove(path: Path) -> None:
    for file in _files(path):
        file.unlink()
