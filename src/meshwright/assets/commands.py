"""Running a command before the job, with a time limit and without leaving processes behind."""

import os
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from math import inf
from pathlib import Path

from meshwright.agent import guarded_command
from meshwright.agent.capture import end_of_whole_lines
from meshwright.agent.guard import wait_for
from meshwright.base.errors import MeshwrightError
from meshwright.base.secrets import Redactor
from meshwright.base.units import KIB, format_seconds

LAST_LINES = 12
_LONGEST_LINE = 64 * KIB


class CommandTimeout(MeshwrightError):
    """A command was killed at its time limit."""


def run_command(
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: Path,
    *,
    timeout_s: float | None = None,
    declared: Sequence[str] = (),
    show: Callable[[str], None] | None = None,
) -> None:
    """Run `argv`, passing each line, without its secrets, to `show`. Raise unless it succeeds."""
    redactor, last = Redactor(env, declared), deque[str](maxlen=LAST_LINES)
    deadline = time.monotonic() + (timeout_s or inf)

    def take(data: bytes) -> None:
        for line in redactor.data(data).decode(errors="replace").splitlines():
            last.append(line[:500])
            if show:
                show(line)

    with subprocess.Popen(
        guarded_command(argv),
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    ) as process:
        output = process.stdout.fileno() if process.stdout else -1
        try:
            in_time = _pump(output, deadline, take)
            if not in_time:
                process.kill()  # The guard then kills its descendants, which closes the pipe.
                _pump(output, time.monotonic() + 5, take)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        name, lines = Path(argv[0]).name, "\n  ".join(f"| {x}" for x in last if x.strip())
        if in_time:
            raise MeshwrightError(f"{name} ended with status {process.returncode}", remedy=lines)
        limit = format_seconds(timeout_s or 0)
        raise CommandTimeout(f"{name} was stopped after {limit}", remedy=lines)


def _pump(output: int, deadline: float, take: Callable[[bytes], None]) -> bool:
    """Pass whole lines to `take` until the pipe closes. Return False if the deadline came first."""
    rest = b""
    while (left_s := deadline - time.monotonic()) > 0:
        if wait_for([output], left_s):
            if not (data := os.read(output, 64 * KIB)):
                break
            rest += data
            end = end_of_whole_lines(rest)
            if not end and len(rest) > _LONGEST_LINE:
                end = len(rest)
            take(rest[:end])
            rest = rest[end:]
    take(rest)
    return left_s > 0
