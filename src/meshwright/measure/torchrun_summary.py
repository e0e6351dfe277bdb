"""The table of failed workers with which torchrun ends: which came first, and which it ended."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_FIELD = re.compile(
    r"\btime +: [\d-]+_(?P<time>\d\d:\d\d:\d\d)"
    r"|\brank +: (?P<rank>\d{1,7}) \(local_rank: (?P<local>\d{1,7})\)"
    r"|\bexitcode +: (?P<status>-?\d{1,4}) \(pid|(?P<root>Root Cause \(first observed)"
)
_GRACE_S = 10
"""torchrun kills a worker that ignores SIGTERM after 30 s. One that fails by itself is sooner."""


@dataclass
class FailedWorker:
    """One entry of the table."""

    rank: int
    local_rank: int
    time_s: int | None
    is_first: bool
    """Whether torchrun calls it the root cause, which means that it was first on its node."""
    status: int | None = None
    status_line: str = ""
    was_ended: bool = False
    """Whether torchrun itself ended it, after another one had failed."""


def failed_workers(lines: Iterable[str]) -> list[FailedWorker]:
    """Return the entries of all the tables in a log. There is one table for each node."""
    workers: list[FailedWorker] = []
    time_s, is_first, table_start = None, False, 0
    for line in lines:
        if not (field := _FIELD.search(line)):
            continue
        if field["root"]:
            is_first = True
        elif field["time"]:
            hours, minutes, seconds = map(int, field["time"].split(":"))
            time_s = 3600 * hours + 60 * minutes + seconds
        elif field["rank"]:
            workers.append(FailedWorker(int(field["rank"]), int(field["local"]), time_s, is_first))
            if is_first:
                _mark_the_late(workers[table_start:-1], time_s)
                table_start = len(workers)
            time_s, is_first = None, False
        elif workers and workers[-1].status is None:
            workers[-1].status, workers[-1].status_line = int(field["status"]), line
    return workers


def _mark_the_late(workers: list[FailedWorker], first_s: int | None) -> None:
    for worker in workers:
        if first_s is not None and worker.time_s is not None:
            worker.was_ended = _GRACE_S < (worker.time_s - first_s) % 86400 < 3600
        worker.was_ended |= worker.status == -15
