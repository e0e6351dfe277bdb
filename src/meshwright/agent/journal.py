"""Journals: one JSON record a line, one writer, and readers that tolerate a torn tail.

Agents and their coordinator talk through them. On one machine each journal is also sent down a
pipe, which is quicker than polling a file and still works when the disk is full.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright.base import shared_fs
from meshwright.base.errors import InputError

FORMAT = "journal/1"
_CLOCK_TOLERANCE_S = 2
_TIMES = ("time", "end_time")
JournalEntry = dict[str, Any]


class JournalWriter:
    """Appends records to a file, and copies each to the pipes of readers on this machine."""

    def __init__(self, path: Path, pipes: list[int] | None = None) -> None:
        self._path, self._pipes = path, pipes or []
        self._unwritten = _encode({"format": FORMAT})
        self._exists = False
        self.clock_ahead_s = 0.0
        """How far this host's clock is ahead of the file server's, as of the first write."""
        self.size_bytes = 0
        self.announce: Callable[[int], None] | None = None
        """Is given the file's size whenever that has grown."""

    def write(self, kind: str, **fields: Any) -> None:
        """Append a record. Raises OSError if no reader can get it."""
        if self.clock_ahead_s:
            fields["clock_ahead_s"] = self.clock_ahead_s
        line = _encode({"kind": kind, "time": time.time(), **fields})
        self._unwritten += line
        try:
            self.flush()
        except OSError:
            if not self._pipes:
                raise
        for pipe in self._pipes:
            with suppress(BrokenPipeError), open(pipe, "wb", closefd=False) as stream:
                stream.write(line)

    def flush(self) -> None:
        """Store what is not in the file yet. At first that is the header, which makes the file."""
        if not self._exists:
            shared_fs.make_folder(self._path.parent, parents=False)
        before = time.time()
        # Closing the file is what shows it to other NFS clients.
        with self._path.open("ab", buffering=0) as file:
            while self._unwritten:
                written = file.write(self._unwritten)
                self._unwritten = self._unwritten[written:]
                self.size_bytes += written
        if self.announce:
            self.announce(self.size_bytes)
        if not (self._exists or self._pipes):
            # The file server's clock is the one that all nodes share.
            stamped, after = self._path.stat().st_mtime, time.time()
            if not before - _CLOCK_TOLERANCE_S < stamped < after + _CLOCK_TOLERANCE_S:
                self.clock_ahead_s = (before + after) / 2 - stamped
        self._exists = True


def in_shared_time(record: JournalEntry) -> JournalEntry:
    """Return a record with its times converted from its writer's clock to the file server's."""
    ahead_s = record.get("clock_ahead_s", 0)
    return record | {key: record[key] - ahead_s for key in _TIMES if record.get(key)}


def _encode(record: JournalEntry) -> bytes:
    return json.dumps(record).encode() + b"\n"


class JournalReader:
    """Follows a journal, through its pipe if there is one and otherwise through its file."""

    def __init__(self, path: Path, pipe: int | None = None) -> None:
        self._path, self.pipe = path, pipe
        self._offset, self._tail = 0, b""
        self.hung_up = False
        """The pipe's writer is gone."""
        if pipe is not None:
            os.set_blocking(pipe, False)

    def read(self, *, fresh: bool = False) -> list[JournalEntry]:
        """Return the whole records that came since the last call.

        `fresh` bypasses this host's cache of a shared file system, which may hide new records.
        """
        if fresh and self.pipe is None:
            shared_fs.refresh(self._path)
        data = self._from_file() if self.pipe is None else self._from_pipe(self.pipe)
        *lines, self._tail = (self._tail + data).split(b"\n")
        records = []
        for line in lines:
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    records.append(record)
        if records and records[0].get("format", FORMAT) != FORMAT:
            raise InputError(f"expected {FORMAT}, found {records[0]['format']}", file=self._path)
        return [record for record in records if "kind" in record]

    def _from_file(self) -> bytes:
        try:
            with self._path.open("rb", buffering=0) as file:
                file.seek(self._offset)
                # NFS can show the new length before the new bytes, as zeros.
                data = file.read().partition(b"\0")[0]
        except OSError:
            return b""
        self._offset += len(data)
        return data

    def _from_pipe(self, pipe: int) -> bytes:
        chunks = []
        with suppress(BlockingIOError):
            while chunk := os.read(pipe, 1 << 16):
                chunks.append(chunk)
            self.hung_up = True
        return b"".join(chunks)
