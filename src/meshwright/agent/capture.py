"""Copying a process's output to its log: in whole lines, without secrets, in bounded memory."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from meshwright.agent.log_times import LogTimesWriter
from meshwright.base.secrets import Redactor
from meshwright.base.shared_fs import make_folder

_PIPE_BYTES = 1 << 18
_MAX_LINE_BYTES = 1 << 20
_TAIL_BYTES, _TAIL_LINES = 8192, 40


def end_of_whole_lines(data: bytes) -> int:
    """Return the length of the complete lines at the start of `data`."""
    # A progress bar's lines end in a carriage return. One at the very end may be half a CRLF.
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


class Capture:
    """Writes stdout and stderr to one log. Each has a pipe, so that their lines never mix."""

    def __init__(
        self,
        path: Path,
        redactor: Redactor,
        on_lines: Callable[[bytes], None] | None = None,
        times: Path | None = None,
    ) -> None:
        """`times` is the journal in which to note when the log grows."""
        self._redactor, self._on_lines = redactor, on_lines
        self._times = LogTimesWriter(times) if times else None
        (out, self.stdout), (err, self.stderr) = os.pipe(), os.pipe()
        self.pipes = {out: b"", err: b""}
        """Each open pipe, with its unfinished line."""
        for pipe in self.pipes:
            os.set_blocking(pipe, False)
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._tail = b""
        self.error = ""
        """Why some output was not stored. The job goes on without it."""
        self._log: int | None = None
        try:
            make_folder(path.parent, parents=False)
            self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            self.error = str(error.strerror)

    def close_writing_ends(self) -> None:
        """Close our copies of the writing ends, once the process has them."""
        os.close(self.stdout)
        os.close(self.stderr)

    def pump(self) -> int:
        """Copy what has been written so far to the log, and return how many bytes that was."""
        moved = 0
        for pipe, unfinished in self.pipes.items():
            with suppress(BlockingIOError):
                if data := os.read(pipe, _PIPE_BYTES):
                    moved += len(data)
                    self.pipes[pipe] = self._store_whole_lines(unfinished + data)
        return moved

    def _store_whole_lines(self, data: bytes) -> bytes:
        if end := end_of_whole_lines(data):
            self._store(self._redactor.data(data[:end]))
        elif len(data) > _MAX_LINE_BYTES:
            data = self._redactor.data(data)
            end = len(data) - self._redactor.longest
            self._store(data[:end])
        return data[end:]

    def _store(self, data: bytes) -> None:
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if self._on_lines:
            self._on_lines(data)
        if self._times:
            self._times.add(len(data))
        try:
            while data and self._log is not None:
                data = data[os.write(self._log, data) :]
        except OSError as error:
            self.error = str(error.strerror)

    def last_lines(self) -> list[str]:
        unfinished = self._redactor.data(b"\n".join(self.pipes.values()))[-_TAIL_BYTES:]
        text = (self._tail + unfinished).decode(errors="replace")
        return [line for line in text.splitlines() if line.strip()][-_TAIL_LINES:]

    def close(self) -> None:
        """Store the rest, once the writers are gone."""
        for _ in range(64):  # Bounded, in case the pipe was passed to a process outside the tree.
            if not self.pump():
                break
        for pipe, unfinished in self.pipes.items():
            if unfinished:
                self._store(self._redactor.data(unfinished) + b"\n")
            os.close(pipe)
        self.pipes = {}
        if self._times:
            self._times.flush()
        if self._log is not None:
            with suppress(OSError):
                os.close(self._log)
