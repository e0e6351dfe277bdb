"""One pass over a log's bytes: find the lines that matter, and read their numbers and errors."""

import gzip
import io
import os
import re
import signal
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from meshwright.base.errors import InputError
from meshwright.base.units import MIB
from meshwright.measure import failure
from meshwright.measure.batch_parsing import MAX_LINE_BYTES, MAX_WIDTH, Bytes, Offsets, read_lines
from meshwright.measure.columns import Columns, changes
from meshwright.measure.dialect import Dialect, Line
from meshwright.measure.literals import literal_search

BLOCK_BYTES = 4 * MIB
PARALLEL_BYTES = 64 * MIB
"""An uncompressed file larger than this is scanned by several processes."""
MAX_WORKERS = 4
HEAD_BYTES = MIB
KEPT_LINES = 200
_TRACEBACKS = 32
"""How many tracebacks with distinct prefixes are parsed, from each end of a block."""
_RANK_REPORTS = 8192
_LF, _CR = b"\n\r"
_ZEROS = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_CUT_NUMBER = re.compile(rb"(?:(?<![\d.])\d+\.?|[eE][-+]?\d?)$")

Key = tuple[str, str]
"""The names of a dialect and of one of its kinds of line."""


@dataclass
class Scan:
    """What was found in a byte range of a log. Positions are offsets in the whole log."""

    rows: dict[Key, list[Columns]] = field(default_factory=dict)
    evidence: list[failure.Evidence] = field(default_factory=list)
    rank_s: dict[tuple[str, int], list[float]] = field(default_factory=dict)
    """By dialect and rank: the median step time in each block."""
    kept: list[str] = field(default_factory=list)
    """The text of the last lines whose kind has `keep` set."""
    head: bytes = b""
    size: int = 0
    damaged: bool = False
    unended_line: str = ""
    """The last line, if no line end follows it."""
    repeats: bool = False
    """Whether several ranks print each step."""

    def extend(self, later: "Scan") -> None:
        for key, parts in later.rows.items():
            self.rows.setdefault(key, []).extend(parts)
        for rank, medians in later.rank_s.items():
            self.rank_s.setdefault(rank, []).extend(medians)
        self.evidence += later.evidence
        self.kept = (self.kept + later.kept)[-KEPT_LINES:]
        self.head = self.head or later.head
        self.size += later.size
        self.damaged |= later.damaged
        self.unended_line = later.unended_line
        self.repeats |= later.repeats


class Scanner:
    def __init__(self, dialects: Sequence[Dialect]) -> None:
        self.dialects = dialects
        marks = {m for dialect in dialects for line in dialect.lines.values() for m in line.marks}
        literals = [(mark.encode(), False) for mark in sorted(marks)]
        literals += [(clue.encode(), True) for clue in failure.CLUES]
        self._search = literal_search(tuple(literals))
        self._ids = {mark: number for number, mark in enumerate(sorted(marks))}
        self._clue_ids = range(len(marks), len(literals))

    def scan(self, source: Path | BinaryIO) -> Scan:
        """Read a file or a stream, plain or gzipped."""
        if not isinstance(source, Path):
            stream = io.BufferedReader(cast(Any, source))
            try:
                return self._scan_stream(stream)
            finally:
                stream.detach()
        try:
            with source.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                if size > PARALLEL_BYTES and _workers() > 1 and not _gzipped(file):
                    return self._scan_in_parallel(source, file, size)
                return self._scan_stream(file)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}", file=source) from None

    def _scan_stream(self, file: io.BufferedReader) -> Scan:
        return self.scan_range(gzip.GzipFile(fileobj=file) if _gzipped(file) else file, 0, None)

    def _scan_in_parallel(self, path: Path, file: io.BufferedReader, size: int) -> Scan:
        import multiprocessing

        cuts = [0]
        while cuts[-1] < size:
            file.seek(cuts[-1] + 4 * BLOCK_BYTES)
            ahead = file.read(MAX_LINE_BYTES)
            line_end = re.search(rb"[\r\n]", ahead)
            cuts.append(min(file.tell() - len(ahead) + (line_end.end() if line_end else 0), size))
        ranges = [(path, start, end - start) for start, end in pairwise(cuts)]
        whole = Scan()
        # Forked workers inherit the scanner, and import nothing.
        with multiprocessing.get_context("fork").Pool(_workers(), _init_worker, (self,)) as pool:
            for part in pool.imap(_scan_part, ranges):
                whole.extend(part)
        return whole

    def scan_range(self, file: io.BufferedIOBase, start: int, size: int | None) -> Scan:
        """Read `size` bytes, or all the rest, of a file whose position is `start`."""
        scan = Scan()
        for data, length in _blocks(file, size, scan):
            self._scan_block(data, length, start + scan.size, scan)
            scan.size += length
        return scan

    def _scan_block(self, data: Bytes, length: int, offset: int, scan: Scan) -> None:
        block = _Block(data[:length], self._search(data[:length].data))
        if offset == 0:
            scan.head = data[: min(length, HEAD_BYTES)].tobytes()
        scan.evidence += _evidence(block, block.lines_with(self._clue_ids), offset)
        for dialect in self.dialects:
            has_steps = False
            for name, line in dialect.lines.items():
                numbers = block.lines_with([self._ids[mark] for mark in line.marks])
                if not len(numbers):
                    continue
                rows = read_lines(line, data, block.starts[numbers], block.ends[numbers])
                if len(rows):
                    if line.keep:
                        scan.kept += [block.text(number) for number in numbers[-KEPT_LINES:]]
                        del scan.kept[:-KEPT_LINES]
                    rows = _without_repeats(rows, dialect, line, scan)
                    rows = rows.with_(position=rows["position"] + offset)
                    scan.rows.setdefault((dialect.name, name), []).append(rows)
                    has_steps |= line.role == "step"
            if has_steps:
                break  # The dialects that follow would lose to this one.


def _without_repeats(rows: Columns, dialect: Dialect, line: Line, scan: Scan) -> Columns:
    """Merge the ranks' copies of a step at once, so that memory does not grow with the ranks."""
    if line.role != "step" or "step" not in rows:
        return rows
    if len(ranks := np.unique(rows.known("rank"))) > 1:
        with np.errstate(divide="ignore"):
            pace = rows["step_s"] if "step_s" in rows else 1 / rows.get("tokens_per_gpu_s")
        order = rows["rank"].argsort(kind="stable")
        groups = np.split(pace[order], rows["rank"][order].searchsorted(ranks, "right"))
        for rank, values in zip(ranks.tolist(), groups, strict=False):
            scan.rank_s.setdefault((dialect.name, int(rank)), []).append(float(np.median(values)))
    merged = rows.merge(changes(rows["step"]))
    scan.repeats |= len(merged) < len(rows) or len(ranks) > 1
    return merged


class _Block:
    """A block of complete lines, with the offsets at which each literal was found."""

    def __init__(self, text: Bytes, hits: list[list[int]]) -> None:
        self.data, self._hits = text, hits
        # A progress bar ends its lines with a carriage return.
        breaks = np.flatnonzero(text <= _CR)
        breaks = breaks[(text[breaks] == _LF) | (text[breaks] == _CR)] + 1
        self.starts = np.concatenate(([0], breaks))
        self.ends = np.concatenate((breaks, [len(text)]))

    def lines_with(self, ids: Sequence[int]) -> Offsets:
        """Return the numbers of the lines that hold any of these literals, or all if given none."""
        if not ids:
            return np.flatnonzero(self.ends - self.starts > 1)
        hits = [hit for id in ids for hit in self._hits[id]] if len(ids) > 1 else self._hits[ids[0]]
        if not hits:
            return np.empty(0, np.intp)
        marked = np.zeros(len(self.ends), bool)
        marked[self.ends.searchsorted(hits)] = True
        return np.flatnonzero(marked)

    def raw(self, number: int) -> bytes:
        start = self.starts[number]
        return self.data[start : min(self.ends[number], start + MAX_LINE_BYTES)].tobytes()

    def text(self, number: int) -> str:
        return self.raw(number).decode(errors="replace")


def _evidence(block: _Block, suspects: Offsets, offset: int) -> list[failure.Evidence]:
    by_shape: dict[bytes, list[int]] = {}
    for number in suspects.tolist():
        by_shape.setdefault(block.raw(number).translate(_ZEROS), []).append(number)
    head = failure.TRACEBACK.encode().translate(_ZEROS)
    # Following a traceback is slow. The line that ends one is read by itself too.
    for shape in [shape for shape in by_shape if head in shape][_TRACEBACKS:-_TRACEBACKS]:
        del by_shape[shape]
    found = []
    for shape, numbers in by_shape.items():
        traceback = head in shape
        # Of a message that thousands of ranks repeat, the first and last few say it all.
        few = 16 if traceback else 4
        if any(mark in block.raw(numbers[0]) for mark in failure.RANK_REPORTS):
            few = _RANK_REPORTS
        for number in numbers if len(numbers) <= 2 * few else numbers[:few] + numbers[-few:]:
            position = offset + int(block.starts[number])
            item: failure.Evidence | None
            if traceback:
                last = min(number + failure.TRACEBACK_LINES, len(block.ends))
                before = "".join(map(block.text, range(max(number - 2, 0), number)))
                item = failure.read_traceback(
                    position, before, map(block.text, range(number, last))
                )
            else:
                item = failure.read_line(position, block.text(number))
            found += [item] if item else []
    return found


def _blocks(file: io.BufferedIOBase, size: int | None, scan: Scan) -> Iterator[tuple[Bytes, int]]:
    """Yield a reused buffer for each block, with the length of its complete lines."""
    buffer = bytearray(BLOCK_BYTES + MAX_WIDTH + 8)
    data, view = np.frombuffer(buffer, np.uint8), memoryview(buffer)
    left, filled = sys.maxsize if size is None else size, 0
    while True:
        try:
            count = file.readinto1(view[filled : min(BLOCK_BYTES, filled + left)])
        except (EOFError, zlib.error, gzip.BadGzipFile):
            count, scan.damaged = 0, True
        filled, left = filled + count, left - count
        if not count or not left:
            break
        if filled == BLOCK_BYTES:
            whole = max(buffer.rfind(b"\n", 0, filled), 0) or buffer.rfind(b"\r", 0, filled)
            whole = whole + 1 if whole > 0 else filled
            yield _with_plain_spaces(buffer, data, whole)
            buffer[: filled - whole] = buffer[whole:filled]
            filled -= whole
    if filled:
        last_line = max(buffer.rfind(b"\n", 0, filled), buffer.rfind(b"\r", 0, filled)) + 1
        scan.unended_line = buffer[last_line:filled][-MAX_LINE_BYTES:].decode(errors="replace")
        # A last line without its end is whole, unless it stops in the middle of a number.
        if not _CUT_NUMBER.search(buffer, max(filled - 32, 0), filled):
            buffer[filled], filled = _LF, filled + 1
        yield _with_plain_spaces(buffer, data, filled)


def _with_plain_spaces(buffer: bytearray, data: Bytes, length: int) -> tuple[Bytes, int]:
    """Replace the no-break spaces that a log has if it was copied from a web page."""
    if buffer.find(0xA0, 0, length) < 0:
        return data, length
    text = buffer[:length].replace(b"\xc2\xa0", b" ")
    return np.frombuffer(text + bytes(MAX_WIDTH + 8), np.uint8), len(text)


def _gzipped(file: io.BufferedReader) -> bool:
    return file.peek(2).startswith(b"\x1f\x8b")


def _workers() -> int:
    import multiprocessing

    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)


_worker_scanner: list[Scanner] = []


def _init_worker(scanner: Scanner) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the pool.
    _worker_scanner.append(scanner)


def _scan_part(part: tuple[Path, int, int]) -> Scan:
    path, start, size = part
    with path.open("rb") as file:
        file.seek(start)
        return _worker_scanner[0].scan_range(file, start, size)
