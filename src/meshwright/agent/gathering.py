"""Gathering the evidence of a hang on one node, and telling a hang from slow work."""

import json
import re
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import inf
from typing import Any

from meshwright.agent import processes
from meshwright.agent.inspector import Inspector, ProcessRecord
from meshwright.agent.results import EVIDENCE_FORMAT
from meshwright.base.blame import LOST_PEER, OVERSIZED_MESSAGE
from meshwright.base.files import write_atomic
from meshwright.base.launch import Launch, LaunchRank
from meshwright.base.rundir import Attempt
from meshwright.base.secrets import Redactor

_SECOND_LOOK_S = 0.3
# Files that are mapped into memory show only in the second pair of counts.
_IO_COUNTS = rb"\b(?:[rw]char|(?:read|write)_bytes): (\d+)"
_SAME_FAILURE_S = 120
_WORKING_BYTES_PER_S, _WORKING_BYTES = 1 << 14, 1 << 16
# What a healthy job is silent for. Recomputation and compiled code are part of every step.
_SLOW_WORK = re.compile(
    r"(?i)(?<![a-z])(?:sav(?:e|ing)|checkpoint(?:s|ing)?|ckpt|eval(?:uat[a-z]+)?|validat[a-z]+"
    r"|upload[a-z]*|push_to_hub|state_dict|export[a-z]*|compil[a-z]+|autotun[a-z]+|snapshot[a-z]*"
    r"|seriali[sz][a-z]+|persist(?:ing)?|dump(?:ing)?|writ(?:e|ing)|f?sync(?:ing)?_(?:to|dir|file)"
    r"|fsync|copy(?:tree|file|fileobj|ing)|merg(?:e|ing)|convert(?:ing)?|predict(?:ing)?"
    r"|benchmark(?:ing)?|testing|(?:run|do)_(?:val|valid|test))(?![a-z])|保存|评估|验证"
)
_EVERY_STEP = re.compile(
    r"utils/checkpoint\.py|tensor_parallel/random|activation|checkpointed|gradient_checkpoint"
    r"|eval_frame\.py|torch/_compile\.py|_functorch/|output_code\.py"
)


def communication_error(lines: Iterable[str]) -> str:
    """Return the line that shows a process to have died of waiting for others, or of a mismatch."""
    return next((x for x in lines if LOST_PEER.search(x) or OVERSIZED_MESSAGE in x), "")


class Gatherer:
    """Stores one file for all of a node's ranks, and only when it is ordered to."""

    def __init__(
        self, launch: Launch, attempt: Attempt, node: int, on_lost_peer: Callable[[str], None]
    ) -> None:
        self._launch, self._path = launch, attempt.evidence(node)
        self.inspector = Inspector(on_lost_peer)
        self._redactors: dict[str, Redactor] = {}
        self._exits: dict[tuple[str, int], dict[str, Any]] = {}
        self._records: list[ProcessRecord] = []
        self._round = 0
        self._failed_time = -inf
        self._activity: dict[str, tuple[float, object, int]] = {}

    def watch(self, rank: LaunchRank, env: Mapping[str, str], redactor: Redactor) -> dict[str, str]:
        """Return what to add to the environment of a rank that is to start."""
        role, process = rank.role.name, rank.rank
        for owner in self._launch.roles:
            if role in (f"{owner.name}-ray", f"{owner.name}-ray-worker") and rank.role.service:
                role, process = owner.name, 0  # Ray's workers print to their driver's log.
        self._redactors[role] = redactor
        added = self.inspector.variables(role, process, env.get("PYTHONPATH", ""), self._launch.cwd)
        if self._launch.vendor == "cpu":
            return added
        # NCCL's watchdog aborts a rank that times out, so only its own dump can tell of that rank.
        if env.keys().isdisjoint(("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")):
            with suppress(OSError):
                for folder in (self._path.parent.parent, self._path.parent):
                    folder.mkdir(exist_ok=True)
                added["TORCH_FR_DUMP_TEMP_FILE"] = f"{self._path.with_name(role)}."
        return added

    def note_exit(self, role: str, rank: int, status: int, last_lines: list[str]) -> None:
        """Note that a rank has ended without having been told to."""
        error = communication_error(last_lines) if status else ""
        self._exits[role, rank] = {"exit_status": status, "error": error}

    @property
    def has_seen_failure(self) -> bool:
        return time.monotonic() < self._failed_time + _SAME_FAILURE_S

    def gather(self, role: str, number: int, *, failed: bool, last_lines: str) -> dict[str, Any]:
        """Store the evidence as round `number`, and return what shows the role to be at work.

        The first look after a failure is kept, since ranks then die one after another.
        """
        now, self._round = time.monotonic(), number
        if failed and self.has_seen_failure:
            self.inspector.release()
            self._store()
            return {}
        self._failed_time = now if failed else -inf
        if not failed and role not in self._activity:
            self._is_working(role, self.inspector.sample(role))
        # A second look shows movement, and lets a rank that has just lost a peer raise its error.
        time.sleep(_SECOND_LOOK_S)
        self._records = self.inspector.sample(role, failed=failed)
        self.inspector.release()
        working = self._is_working(role, self._records)
        if failed or not working:
            self._store()
        frames = (frame for record in self._records for frame in record.get("stack", ()))
        hints = [*(_frame_words(f) for f in frames if not _EVERY_STEP.search(f)), last_lines]
        computing = any(map(_is_computing, self._records))
        if role in self._redactors and all(each["state"] == "exited" for each in self._records):
            # No process answers: it is not Python, or a script has replaced PYTHONPATH.
            computing = any(map(processes.is_busy, processes.descendants()))
        return {"working": working, "excused": computing or any(map(_SLOW_WORK.search, hints))}

    def close(self) -> None:
        """Add to the evidence of a failure how the ranks ended after it was gathered."""
        if self._failed_time > -inf:
            self._store()

    def forget_activity(self, role: str) -> None:
        self._activity.pop(role, None)

    def _is_working(self, role: str, records: list[ProcessRecord]) -> bool:
        """Whether the ranks have moved, made calls or moved data since the last look."""
        now, moved_bytes = time.monotonic(), _bytes_moved()
        places = [(record["rank"], record.get("stack"), _last_call(record)) for record in records]
        then, old_places, old_bytes = self._activity.get(role, (now, places, moved_bytes))
        self._activity[role] = now, places, moved_bytes
        least_bytes = max(_WORKING_BYTES, _WORKING_BYTES_PER_S * (now - then))
        return places != old_places or abs(moved_bytes - old_bytes) > least_bytes

    def _store(self) -> None:
        """Write the last round, with what is known by now of the ranks that ended by themselves."""
        records = {_identity(record): record for record in self._records}
        for record in self.inspector.exits():
            if record.get("error") or _identity(record) not in records:
                records[_identity(record)] = record
        seen = {(record["role"], record["process"]) for record in records.values()}
        unseen = [
            {"role": role, "process": rank, "rank": rank, "state": "exited"}
            for role, rank in self._exits.keys() - seen
            if role in self._redactors
        ]
        document = {
            "format": EVIDENCE_FORMAT,
            "round": self._round,
            "failed": self._failed_time > -inf,
            "host": socket.gethostname(),
            "processes": [self._completed(each) for each in (*records.values(), *unseen)],
        }
        with suppress(OSError):
            if self._path.parents[2].exists():  # A deleted run must not come back.
                write_atomic(self._path, json.dumps(document))

    def _completed(self, record: ProcessRecord) -> ProcessRecord:
        end = self._exits.get((record["role"], record["process"]), {})
        if end and record["state"] == "exited":
            error = record.get("error") or end["error"]
            record = record | {"exit_status": end["exit_status"], "error": error}
        hide = self._redactors[record["role"]].text
        stack = [hide(frame) for frame in record.get("stack", ())]
        return record | {"stack": stack, "error": hide(record.get("error", "")).partition("\n")[0]}


def _identity(record: ProcessRecord) -> tuple[str, str, int]:
    return record["role"], record.get("world", ""), record["rank"]


def _is_computing(record: ProcessRecord) -> bool:
    """Whether a rank is busy with work of its own. One that waits in a collective may spin."""
    entries = (record.get("trace") or {}).get("entries", ())
    waits = any(not entry.get("retired") for entry in entries)
    is_busy = record.get("busy") and record["state"] == "running" and not waits
    return bool(is_busy or record.get("computing"))


def _frame_words(frame: str) -> str:
    """Return a frame's function, and its file unless that is the script itself."""
    name, _, place = frame.partition(" (")
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return f"{name} {place.rpartition('/')[2]}" if "-packages/" in place else name


def _last_call(record: ProcessRecord) -> object:
    entries = (record.get("trace") or {}).get("entries")
    return entries[-1]["time_created_ns"] if entries else None


def _bytes_moved() -> int:
    """Return how much all our ranks' processes have read and written."""
    counts = (processes.read_proc(pid, "io") for pid in processes.descendants())
    return sum(int(n) for text in counts for n in re.findall(_IO_COUNTS, text))
