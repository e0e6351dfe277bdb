"""A job's heartbeat, by which other hosts see that it runs: the modification time of its claim.

The driver and the first node's agent both touch that file, so it beats while either is alive.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from meshwright.base.rundir import SubmissionDir

HEARTBEAT_S = 2


class Heartbeat:
    def __init__(self, place: SubmissionDir) -> None:
        self._place, self._due = place, 0.0

    def keep(self) -> None:
        """Touch the claim if a period has passed. Call it from the job's main loop."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + HEARTBEAT_S
            with suppress(OSError):
                os.utime(self._place.claim)


@contextmanager
def kept_fresh(path: Path) -> Iterator[None]:
    """Touch a file from a thread during the block, for work that has no loop of its own."""
    import threading

    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()
