"""The processes in which reward functions run, so that a crash or a hang fails one call only."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from meshwright.agent.leases import Lender

_PROGRAM = (sys.executable, "-P", "-m", "meshwright.workloads.reward_program")
_LOAD_TIMEOUT_S = 600
# A worker ends itself at its time limit. One that fails to is killed this much later.
_GRACE_S = 2

Reply = dict[str, Any]


class RewardWorker:
    """A process that lives across calls, and is replaced when it dies or hangs."""

    def __init__(self, references: Sequence[str]) -> None:
        self._argv = (*_PROGRAM, *references)
        self._process: subprocess.Popen[bytes] | None = None

    def load(self) -> Reply | None:
        self._process = subprocess.Popen(
            self._argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        return self._exchange(b"", _LOAD_TIMEOUT_S)

    def ask(self, request: bytes, timeout_s: float) -> tuple[Reply | None, float]:
        """Return the reply, or None if the worker gave none, and the seconds that it took."""
        if self._process is None:
            self.load()
        started = time.monotonic()
        return self._exchange(request, timeout_s + _GRACE_S), time.monotonic() - started

    def _exchange(self, request: bytes, timeout_s: float) -> Reply | None:
        process, line = self._process, b""
        if process and process.stdin and process.stdout:
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
                ready = select.poll()
                ready.register(process.stdout, select.POLLIN)
                line = process.stdout.readline() if ready.poll(timeout_s * 1000) else b""
        if not line.endswith(b"\n"):
            self.close()
            return None
        return dict(json.loads(line))

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(BrokenPipeError), self._process:
                self._process = None


class LeasedRewardWorker(RewardWorker):
    """Starts a process for each call, since only its exit frees the leased device."""

    def __init__(self, references: Sequence[str], pool: Lender) -> None:
        super().__init__(references)
        self._pool = pool

    def _run(self, request: bytes) -> tuple[list[Reply], float]:
        with self._pool.lend(guarded=True) as held:
            started = time.monotonic()
            done = held.run(self._argv, input=request, stdout=subprocess.PIPE)
        lines = done.stdout.split(b"\n")[:-1]
        # The time includes start-up, so count it only after faulthandler's timeout (status 1).
        seconds = time.monotonic() - started if done.returncode == 1 else 0.0
        return [json.loads(line) for line in lines], seconds

    def load(self) -> Reply | None:
        return next(iter(self._run(b"")[0]), None)

    def ask(self, request: bytes, timeout_s: float) -> tuple[Reply | None, float]:
        replies, seconds = self._run(request)
        return next(iter(replies[1:]), None), seconds
