"""Reading a folder of flight-recorder dumps. They are pickles, from which no class is loaded."""

import codecs
import gc
import io
import json
import multiprocessing
import os
import pickle
import pickletools
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from meshwright.base.errors import InputError
from meshwright.base.units import MIB, format_bytes
from meshwright.measure.blame.snapshots import HISTORY, MAX_RANKS, RankSnapshot, read_trace

MAX_DUMP_BYTES = 256 * MIB
_LARGE_FOLDER_BYTES, _MAX_WORKERS = 128 * MIB, 16
_MANY_CALLS = 2 * HISTORY
"""With fewer calls in a dump, neither thinning it nor another process saves time."""
_NAME = re.compile(r"(.*?)(\d{1,7})(\.(?:pkl|pickle|json|dump|bin))?")
_PICKLE, _JSON = b"\x80", b"{"
_MARKS = (b"pg_config", b"entries")
_SHORT_TEXT = b"|".join(rb"\x%02x\0\0\0.{%d}" % (size, size) for size in range(32))
# A run of the opcodes that fill a dump. Of LONG_BINPUT, `r`, it takes only numbers below 2**20.
_COMMON_OPCODES = re.compile(
    rb"(?s)(?:h.|q.|K.|[(}\])uetasN\x85-\x89\x94]|r..[\0-\x0f]\0|[Jj]....|M..|\x8a\x08.{8}"
    rb"|X(?:%s))*+" % _SHORT_TEXT
)


class _PlainUnpickler(pickle.Unpickler):
    """Loads lists, dictionaries, numbers and text, and so can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a class or a function, which no dump does")


def _check_memo(data: bytes) -> None:
    """Refuse a pickle that stores an object under a number above its own length.

    The unpickler would make a table of that length, so one damaged byte could cost 64 GB. Runs of
    common opcodes are skipped, since `pickletools` takes many times as long as the unpickler.
    """
    stream = io.BytesIO(data)
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > len(data):
            raise pickle.UnpicklingError("it numbers more objects than it can hold")
        if opcode.name != "STOP" and (run := _COMMON_OPCODES.match(data, stream.tell())):
            stream.seek(run.end())


def read_dump(path: Path, rank: int, *, thin: bool = False) -> RankSnapshot:
    """Return the snapshot in one file. Raises ValueError, with the reason, if it holds none.

    With `thin`, a long pickle is read several times faster, once a second has gone on compiling.
    """
    return read_trace(rank, _load(path, thin=thin))


def _load(path: Path, *, thin: bool) -> Any:
    try:
        if path.stat().st_size > MAX_DUMP_BYTES:
            raise ValueError(f"it is larger than the limit of {format_bytes(MAX_DUMP_BYTES)}")
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from None
    size = len(data)
    if thin and data.startswith(_PICKLE):
        from meshwright.measure.blame.thinning import without_old_calls

        data = without_old_calls(data)
    try:
        if not data.startswith(_PICKLE):
            return json.loads(data)
        if len(data) == size:  # Thinning has checked the memo of a pickle that it has shortened.
            _check_memo(data)
        # Without a buffer to peek into, the unpickler calls `read` for every opcode.
        return _PlainUnpickler(io.BufferedReader(io.BytesIO(data), len(data))).load()
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise ValueError(f"it is damaged, or is no dump ({str(error)[:80]})") from None


def find_dumps(folder: Path) -> dict[int, Path]:
    """Return, by rank, the dumps in a folder or in its subfolders. Their names end in the rank."""
    series: dict[tuple[str, str], dict[int, Path]] = {}
    twice: dict[tuple[str, str], tuple[Path, Path]] = {}
    for path in _files(folder, depth=1):
        if (match := _NAME.fullmatch(path.name)) and (rank := int(match[2])) < MAX_RANKS:
            key = match[1], match[3] or ""
            if (other := series.setdefault(key, {}).setdefault(rank, path)) != path:
                twice[key] = other, path
    found = [key for key, paths in series.items() if any(map(_is_dump, list(paths.values())[:4]))]
    if len(found) > 1:
        twice[found[0]] = min(series[found[0]].values()), min(series[found[1]].values())
    if found and found[0] in twice:
        first, second = (path.relative_to(folder) for path in twice[found[0]])
        message = f"it holds more than one set of dumps, such as {first} and {second}"
        raise InputError(message, file=folder, remedy="Give a folder with the dumps of one hang.")
    return series[found[0]] if found else {}


def _files(folder: Path, depth: int) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if entry.is_file():
            yield Path(entry.path)
        elif depth and entry.is_dir():
            yield from _files(Path(entry.path), depth - 1)


def _is_dump(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(MIB)
    except OSError:
        return False
    is_json = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(_JSON)
    return (is_json or head.startswith(_PICKLE)) and any(mark in head for mark in _MARKS)


def read_dumps(paths: dict[int, Path]) -> tuple[list[RankSnapshot], dict[Path, str]]:
    """Return the snapshots in these files, and why each of the other files could not be read."""
    ranks, files = list(paths), list(paths.values())
    with no_garbage_collection():
        if _is_large(files):
            results = _read_in_parallel(files, ranks)
        else:
            results = list(map(_snapshot_or_reason, files, ranks))
    unread = {file: r for file, r in zip(files, results, strict=True) if isinstance(r, str)}
    return [result for result in results if not isinstance(result, str)], unread


def _is_large(files: list[Path]) -> bool:
    """Whether there are many long dumps, to judge by the first that can be read."""
    for path in files[:8]:
        with suppress(ValueError, TypeError, KeyError, OSError):
            if path.stat().st_size * len(files) >= _LARGE_FOLDER_BYTES:
                return len(_load(path, thin=False)["entries"]) >= _MANY_CALLS
    return False


def _read_in_parallel(files: list[Path], ranks: list[int]) -> list[RankSnapshot | str]:
    read = partial(_snapshot_or_reason, thin=True)
    first = read(files[0], ranks[0])  # The workers inherit the code that this compiles.
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS) if sys.platform == "linux" else 1
    if workers == 1:
        return [first, *map(read, files[1:], ranks[1:])]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return [first, *pool.map(read, files[1:], ranks[1:], chunksize=64)]


def _snapshot_or_reason(path: Path, rank: int, *, thin: bool = False) -> RankSnapshot | str:
    try:
        return read_dump(path, rank, thin=thin)
    except ValueError as error:
        return str(error)


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Spare the collector from walking millions of new objects, none of which is in a cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
