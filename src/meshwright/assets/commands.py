"""Running a command before the job, under a time limit, so that nothing of it outlives us."""

import os
import select
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from meshwright.agent import agent_command
from meshwright.base.errors import MeshwrightError
from meshwright.base.secrets import Redactor
from meshwright.base.units import KIB, format_seconds

LAST_LINES = 12
_LONGEST_LINE = 64 * KIB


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
    deadline = time.monotonic() + timeout_s if timeout_s else None

    def take(data: bytes) -> None:
        for line in redactor.data(data).decode(errors="replace").splitlines():
            last.append(line[:500])
            if show:
                show(line)

    guarded = agent_command(sys.executable, "guard", str(os.getpid()), "", *argv)
    with subprocess.Popen(
        guarded,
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
                process.kill()  # Its guard then ends the tree, which closes the pipe.
                _pump(output, time.monotonic() + 5, take)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        what = f"ended with status {process.returncode}"
        what = what if in_time else f"was stopped after {format_seconds(timeout_s or 0)}"
        lines = "\n  ".join(f"| {line}" for line in last if line.strip())
        raise MeshwrightError(f"{Path(argv[0]).name} {what}", remedy=lines)


def _pump(output: int, deadline: float | None, take: Callable[[bytes], None]) -> bool:
    """Pass on whole lines until the pipe closes, and say whether that was in time."""
    poller, rest = select.poll(), b""
    poller.register(output, select.POLLIN)
    while (left_s := 3600 if deadline is None else deadline - time.monotonic()) > 0:
        if poller.poll(min(left_s, 3600) * 1000):
            if not (data := os.read(output, 64 * KIB)):
                break
            rest += data
            end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
            end = end or (len(rest) if len(rest) > _LONGEST_LINE else 0)
            take(rest[:end])
            rest = rest[end:]
    take(rest)
    return left_s > 0
