"""Printing the ranks' log lines as they come, with the run's progress."""

import json
import os
import re
import select
import time

from meshwright.base.units import format_bytes, format_seconds
from meshwright.cli.output import notice
from meshwright.runs.follow import Lines
from meshwright.runs.progress import Progress
from meshwright.runs.submit import SubmittedJob

_ERASE_LINE = b"\r\x1b[K"
_CURSOR_UP = b"\x1b[A"
_PROGRESS_S = 10
_STEP = re.compile(rb"^\[meshwright\] (\{.*\})$", re.MULTILINE)
_SCORES = ("loss", "reward", "best", "eval_loss", "eval_reward")


class Console:
    """Prints logs. Progress is the last line of a terminal, and an occasional notice elsewhere."""

    def __init__(self, job: SubmittedJob, descriptor: int, *, prefix: bool = True) -> None:
        self._descriptor, self._prefix, self._attempt = descriptor, prefix, job.first_attempt
        self._terminal = os.isatty(descriptor)
        self._progress = Progress(job.run)
        self._started = self._told = time.monotonic()
        self.closed = False

    def show(self, lines: Lines) -> None:
        if lines.attempt != self._attempt:
            self._attempt = lines.attempt
            self.say(f"attempt {lines.attempt}")
        data = lines.data
        if self._prefix:
            # A pipe gets the records as they are, since `mw report` may be at its other end.
            data = _STEP.sub(_readable_step, data) if self._terminal else data
            data = _prefixed(data, f"[{lines.role}.{lines.rank}] ".encode())
        now = time.monotonic()
        # Loading the log's dialects is slow, so skip it for a job that ends within a second.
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


def _readable_step(match: re.Match[bytes]) -> bytes:
    try:
        step = json.loads(match[1])
        parts = [f"step {step['step']}" + (f"/{step['steps']}" if step.get("steps") else "")]
        parts += [f"{key} {step[key]:.4g}" for key in _SCORES if step.get(key) is not None]
        parts.append(format_seconds(step.get("step_s") or step["validation_s"]))
        parts += [format_bytes(step["peak_bytes"])] if step.get("peak_bytes") else []
    except (ValueError, KeyError, TypeError, RecursionError):  # Any script may print such a line.
        return match[0]
    return "  ".join(parts).encode(errors="replace")


def _prefixed(data: bytes, prefix: bytes) -> bytes:
    """Return the lines that show something, each after its rank's name.

    Ranks share the screen, so a progress bar cannot keep a line. It erases itself with spaces, and
    a nested one moves the cursor with empty lines.
    """
    if data.startswith(b"\n") or any(sign in data for sign in (b"\r", b"\n\n", _CURSOR_UP)):
        lines = data.replace(_CURSOR_UP, b"").splitlines()
        data = b"".join(line + b"\n" for line in lines if line.strip())
    return data and prefix + data[:-1].replace(b"\n", b"\n" + prefix) + b"\n"
