"""Which of a Job's pods are up, and what their agents have done, as their journals say.

Each index has one journal, since Kubernetes replaces a pod only after it has ended. A pod writes
`up`, an `exit` for each agent, `leaving` when it is told to stop, and `gone`. The journal's
modification time is its heartbeat. The launcher writes `start` and `abort` to a journal of orders.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from meshwright.agent.journal import JournalReader
from meshwright.base import shared_fs
from meshwright.base.rundir import SubmissionDir

_LONGEST_BEAT_S = 15
SILENT_S = 120
"""A pod whose heartbeat has stood still for this long has lost its node."""


def beat_interval_s(nodes: int) -> float:
    """Return how often a pod touches its journal, and looks at others while its agent runs."""
    return min(0.5 + nodes / 20, _LONGEST_BEAT_S)


def pod_journal(place: SubmissionDir, index: int) -> Path:
    return place.pods / f"{index}.jsonl"


def orders_journal(place: SubmissionDir) -> Path:
    return place.pods / "orders.jsonl"


@dataclass
class PodRecord:
    """What is known of the latest pod with one index."""

    token: str = ""
    """It tells this pod from earlier ones with the same index."""
    leaving: bool = False
    gone: bool = False
    exits: dict[str, int] = field(default_factory=dict)
    """The exit status of its agent, by the attempt's folder."""
    beat_ns: int | None = None
    seen_time: float = field(default_factory=time.monotonic)
    beat_time: float = -inf
    """When we last saw its heartbeat move. A journal alone may be that of a pod that was killed."""

    @property
    def is_ready(self) -> bool:
        beating = time.monotonic() - self.beat_time < 3 * _LONGEST_BEAT_S
        return bool(self.token) and beating and not (self.leaving or self.gone)

    @property
    def is_lost(self) -> bool:
        return self.gone or time.monotonic() - max(self.beat_time, self.seen_time) > SILENT_S


class Roster:
    def __init__(self, place: SubmissionDir, indexes: Iterable[int]) -> None:
        self._paths = {index: pod_journal(place, index) for index in indexes}
        self._readers = {index: JournalReader(path) for index, path in self._paths.items()}
        self.pods = {index: PodRecord() for index in self._paths}

    def update(self) -> None:
        for index, reader in self._readers.items():
            beat_ns = shared_fs.modified_ns(self._paths[index])
            for event in reader.read():
                pod = self.pods[index]
                if event["kind"] == "up":
                    self.pods[index] = PodRecord(event["token"])
                elif event["kind"] == "exit":
                    pod.exits[event["attempt"]] = event["status"]
                pod.leaving |= event["kind"] == "leaving"
                pod.gone |= event["kind"] == "gone"
            pod = self.pods[index]
            if pod.beat_ns not in (None, beat_ns):
                pod.beat_time = time.monotonic()
            pod.beat_ns = beat_ns

    def tokens(self) -> list[str]:
        return [pod.token for pod in self.pods.values()]
