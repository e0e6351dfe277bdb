"""Noting when a log grew, which dates its lines even if the program prints no timestamps."""

import time
from contextlib import suppress
from pathlib import Path

from meshwright.agent.journal import JournalReader, JournalWriter, in_shared_time

_LEAST_SPACING_S, _MOST_SPACING_S = 0.02, 10.0
_SPACING_SHARE = 0.0005
"""Of the time so far. Writes that lie closer together than that are noted as one."""
_WRITE_EVERY_S = 10.0


class LogTimesWriter:
    """Keeps a journal of a log's size over time. A failure to write it is ignored."""

    def __init__(self, path: Path) -> None:
        self._journal = JournalWriter(path)
        self._started = self._written = self._noted = time.monotonic()
        self._size = 0
        self._samples: list[tuple[float, int]] = []

    def add(self, size: int) -> None:
        """Note that the log has just grown by `size` bytes."""
        now = time.monotonic()
        self._size += size
        spacing_s = max(_SPACING_SHARE * (now - self._started), _LEAST_SPACING_S)
        if self._samples and now - self._noted < min(spacing_s, _MOST_SPACING_S):
            self._samples[-1] = now, self._size
            return
        self._samples.append((now, self._size))
        self._noted = now
        if now - self._written >= min(1 + (now - self._started) / 10, _WRITE_EVERY_S):
            self.flush()

    def flush(self) -> None:
        now = self._written = time.monotonic()
        if self._samples:
            ages = [(round(now - then, 3), size) for then, size in self._samples]
            with suppress(OSError):
                self._journal.write("sizes", ages=ages)
        self._samples = []


def load_log_times(path: Path) -> list[tuple[float, int]]:
    """Return pairs of a time, in seconds since the epoch, and the size that the log had then."""
    samples: list[tuple[float, int]] = []
    for record in JournalReader(path).read():
        with suppress(KeyError, TypeError, ValueError):
            written = float(in_shared_time(record)["time"])
            samples += [(written - float(age_s), int(size)) for age_s, size in record["ages"]]
    return samples
