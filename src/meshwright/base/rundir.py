"""The layout of a run directory, and how runs are found.

Run directories live on network file systems, so each file has one writer and nothing is locked.
"""

import os
import re
import time
import unicodedata
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from meshwright.base import shared_fs
from meshwright.base.errors import InputError, unknown

LOGS_PER_FOLDER = 1000


def runs_root() -> Path:
    """Return the folder in which runs are made and looked for, unless another is named."""
    return Path(os.environ.get("MESHWRIGHT_RUNS") or "runs").absolute()


def _numbers(folder: Path) -> list[int]:
    if not shared_fs.exists(folder):
        return []
    try:
        return sorted(int(entry.name) for entry in os.scandir(folder) if entry.name.isdecimal())
    except (FileNotFoundError, NotADirectoryError):
        return []


@dataclass(frozen=True)
class _Folder:
    """A path that knows the names of its entries."""

    path: Path


class _Entry:
    """A class attribute that reads as the path of one entry of a `_Folder`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: _Folder, _: type) -> Path:
        return folder.path / self._name


class _NumberedFolder(_Folder):
    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def run(self) -> "RunDir":
        return RunDir(self.path.parent.parent)


class Attempt(_NumberedFolder):
    """One start of all ranks. Restarts, requeues and resumes each make another, from 1."""

    launch = _Entry("launch.json")
    result = _Entry("result.json")
    orders = _Entry("orders.jsonl")
    events_folder = _Entry("events")
    logs_folder = _Entry("logs")
    evidence_folder = _Entry("evidence")
    arrivals_folder = _Entry("arrivals")
    hangs = _Entry("hangs.json")

    def arrivals(self, node: int) -> Path:
        """Return the record of when a node's ranks made their latest collective calls."""
        return self.arrivals_folder / f"{node}.json"

    def evidence(self, node: int) -> Path:
        """Return the stacks and calls of a node's ranks. NCCL's own dumps lie beside them."""
        return self.evidence_folder / str(node) / "ranks.json"

    def events(self, node: int) -> Path:
        return self.events_folder / f"{node}.jsonl"

    def log(self, role: str, rank: int) -> Path:
        """Return a rank's log. From rank 1000 on, each thousand has a folder, such as `2000`."""
        path, first = self.logs_folder / f"{role}.{rank}.log", rank - rank % LOGS_PER_FOLDER
        if not first or path.exists():  # Earlier runs have all their logs in one folder.
            return path
        return self.logs_folder / str(first) / path.name

    def log_times(self, role: str, rank: int) -> Path:
        """Return the journal of when a log grew, which a role's first and last rank have."""
        return self.path / "times" / f"{role}.{rank}.jsonl"

    def logs(self) -> dict[tuple[str, int], Path]:
        """Return the logs that exist, by role and rank, in that order."""
        found = {}
        for path in self.logs_folder.rglob("*.log") if shared_fs.exists(self.logs_folder) else ():
            role, _, rank = path.stem.rpartition(".")
            if rank.isdecimal() and shared_fs.exists(path):
                found[role, int(rank)] = path
        return dict(sorted(found.items()))


class SubmissionDir(_NumberedFolder):
    """The files of one submission of the run to a backend. Each resume makes another, from 1."""

    record = _Entry("submission.json")
    """Written by the submitter."""
    claim = _Entry("claim.json")
    """Written by the job when it starts. Its modification time is the job's heartbeat."""
    silence = _Entry("silence.json")
    """Written by a reader that has watched the heartbeat and found it stopped."""
    devices = _Entry("devices.json")
    """Written by a job on this machine: whose devices it waits for, or which it has taken."""
    address = _Entry("address.json")
    """Written by the submitter if the job writes to a volume, which this folder may only mirror."""
    pods = _Entry("pods")
    """The folder of the journals through which a Kubernetes job's pods find each other."""
    cancel = _Entry("cancel.json")
    outcome = _Entry("outcome.json")
    """Written by the job when it will make no further attempt."""
    notified = _Entry("notified.json")
    """Made by the one process that calls the recipe's `notify`."""
    spare_outcome = _Entry(".outcome.spare")
    """Takes the outcome if the folder has become read-only."""

    @property
    def job_name(self) -> str:
        """A unique name for the scheduler, which finds the job if its id was never recorded."""
        return self.run.id if self.number == 1 else f"{self.run.id}.{self.number}"

    @property
    def private_name(self) -> str:
        """The name of its folder of secrets, which differs from that of a copy of the run."""
        place = f".{zlib.crc32(os.fsencode(self.path)):08x}" if self.number > 1 else ""
        return self.job_name + place


class RunDir(_Folder):
    """A run's directory, with the paths of its files. Its name is the run's id."""

    recipe = _Entry("recipe.json")
    plan = _Entry("plan.json")
    launch = _Entry("launch.json")
    script = _Entry("job.sh")
    job_log = _Entry("job.log")
    """What the scheduler, the set-up lines and our own supervisors print."""
    files = _Entry("files")
    """The folder of generated inputs, such as an engine's configuration."""
    checkpoints = _Entry("checkpoints")
    """Shared by all attempts."""
    node_checks = _Entry("node-checks")
    """Laid out like a run, with an attempt for each round of the node check."""
    code = _Entry("code")
    """The run's own copy of the code, in which its ranks start."""
    code_manifest = _Entry("code.json")
    """Which files of `code` we put there, as opposed to those that the job wrote."""
    code_diff = _Entry("code.diff")
    remote = _Entry("remote.json")
    """Exists if this directory mirrors a run on another machine, and says where that is."""
    remote_status = _Entry("remote-status.json")
    """What that machine last said of the run."""

    @classmethod
    def fresh(cls, name: str, root: Path | None = None) -> "RunDir":
        """Return a run with a new id. Nothing exists on disk before `create`."""
        plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
        slug = re.sub(r"[^A-Za-z0-9_.]+", "-", plain).strip("-.")[:60] or "run"
        stamp = time.strftime("%Y%m%d-%H%M%S")
        return cls((root or runs_root()).absolute() / f"{slug}-{stamp}-{os.urandom(3).hex()}")

    def create(self) -> None:
        """Make the directory, which must be new: no run overwrites another."""
        self.path.mkdir(parents=True)

    @property
    def id(self) -> str:
        return self.path.name

    def earlier(self, number: int) -> Path:
        """Return the folder of the files that the `number`th resume with changes replaced."""
        return self.path / "earlier" / str(number)

    def amendment_numbers(self) -> list[int]:
        return _numbers(self.path / "earlier")

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.path / "attempts" / str(number))

    def attempts(self) -> list[Attempt]:
        return [self.attempt(number) for number in _numbers(self.path / "attempts")]

    def last_attempt_number(self) -> int:
        """Return the number of the latest attempt, or 0 before the first."""
        return max(_numbers(self.path / "attempts"), default=0)

    def submission(self, number: int) -> SubmissionDir:
        return SubmissionDir(self.path / "submissions" / str(number))

    def submissions(self) -> list[SubmissionDir]:
        return [self.submission(number) for number in _numbers(self.path / "submissions")]


def is_run(folder: Path) -> bool:
    """Return whether a folder is a run directory, even one whose launch.json is lost."""
    run = RunDir(folder)
    if run.launch.is_file() or run.remote.is_file():
        return True
    return run.script.is_file() and bool(run.submissions())


def list_runs(root: Path | None = None) -> list[RunDir]:
    """Return the runs in a folder, oldest first."""
    runs = [RunDir(path) for path in (root or runs_root()).absolute().glob("*")]
    dated = []
    for run in runs:
        with suppress(OSError):  # It may be another user's, or be deleted just now.
            if is_run(run.path):
                # A mirror's other files have the times of another machine's clock.
                stamped = next((x for x in (run.remote, run.launch) if x.exists()), run.script)
                dated.append((stamped.stat().st_mtime_ns, run.path))
    return [RunDir(path) for _, path in sorted(dated)]


def find_run(name: str | Path | None = None, root: Path | None = None) -> RunDir:
    """Return the run with this path or id.

    A recipe's name or a folder of runs gives its newest run, and nothing or `latest` the newest of
    all. Any part of an id will do if it is part of no other.
    """
    if name == "":  # As from an unset shell variable, which must not cancel the latest run.
        raise InputError("the run's name is empty", remedy="For the newest run, write `latest`.")
    root = root or runs_root()
    text = "" if name in (None, "latest") else str(name)
    if text:
        for path in (Path(text), root / text):
            if is_run(path):
                return RunDir(path.absolute())
        if Path(text).is_dir() and (inside := list_runs(Path(text))):
            return inside[-1]
    runs = list_runs(root)
    if not runs:
        missing = f"{text!r} is not a run, and there" if text else "there"
        raise InputError(
            f"{missing} are no runs in {root}",
            remedy="Give a run's path, or start one with `mw run RECIPE`.",
        )
    if named := [run for run in runs if not text or run.id.rsplit("-", 3)[0] == text]:
        return named[-1]
    matches = [run for run in runs if text in run.id]
    if len(matches) > 1:
        raise InputError(
            f"{text!r} is part of {len(matches)} run ids",
            remedy=f"The newest is {matches[-1].id}.",
        )
    if not matches:
        raise unknown("run", text, [run.id for run in runs[-200:]])
    return matches[0]
