"""Ranks' lines with their prefixes, and the run's progress among them."""

import os
import select
import time
from contextlib import suppress

from meshwright.cli.output import notice
from meshwright.runs.follow import Lines
from meshwright.runs.progress import Progress
from meshwright.runs.submit import Job

_ERASE_LINE = b"\r\x1b[K"
_PROGRESS_S = 10


class Console:
    """On a terminal, progress keeps the last line. Elsewhere it is a notice, now and then."""

    def __init__(self, job: Job, descriptor: int, *, prefix: bool = True) -> None:
        self._descriptor, self._prefix, self._attempt = descriptor, prefix, job.first_attempt
        self._terminal = os.isatty(descriptor)
        self._progress = Progress(job.run)
        self._started = self._told = time.monotonic()
        self.closed = False

    def show(self, lines: Lines) -> None:
        if lines.attempt != self._attempt:
            self._attempt = lines.attempt
            self.say(f"attempt {lines.attempt}")
        data = _prefixed(lines) if self._prefix else lines.data
        now = time.monotonic()
        # A job that is over in a moment is spared the loading of the log's dialects.
        if now > self._started + 1:
            self._progress.feed(lines.role, lines.data)
        if self._terminal and data.endswith(b"\n"):
            width = os.get_terminal_size(self._descriptor).columns or 80
            data = _ERASE_LINE + data + self._progress.line()[: width - 1].encode()
        self._write(data)
        if not self._terminal and now > self._told + _PROGRESS_S and self._progress.line():
            self._told = now
            self.say(f"progress: {self._progress.line()}")

    def say(self, text: str) -> None:
        self.clear()
        with suppress(OSError):
            notice(text)

    def clear(self) -> None:
        if self._terminal:
            self._write(_ERASE_LINE)

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view and not self.closed:
            try:
                view = view[os.write(self._descriptor, view) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:  # The job goes on, and its logs are in the run directory.
                self.closed = True


def _prefixed(lines: Lines) -> bytes:
    data, prefix = lines.data, f"[{lines.role}.{lines.rank}] ".encode()
    if b"\r" in data:  # Ranks share the screen, so a progress bar cannot keep a line.
        data = data.replace(b"\r\n", b"\n").replace(b"\n\r", b"\n").lstrip(b"\r")
        data = data.replace(b"\r", b"\n")
    return data and prefix + data[:-1].replace(b"\n", b"\n" + prefix) + b"\n"
