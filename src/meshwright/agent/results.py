"""How an attempt, or a whole job, ended."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from meshwright.base import shared_fs
from meshwright.base.blame import AtFault, Blame
from meshwright.base.files import (
    DamagedFile,
    document_text,
    load_document,
    write_atomic,
    write_document,
)
from meshwright.base.rundir import Attempt

FORMAT = "result/1"
EVIDENCE_FORMAT = "evidence/1"
HANGS_FORMAT = "hangs/1"


@dataclass(frozen=True)
class Failure:
    """What went wrong, and where. `kind` is `error`, or a more exact one such as `nan_loss`."""

    kind: str
    message: str
    role: str | None = None
    rank: int | None = None
    """The rank that caused the failure. One that only waited for it is never given."""
    node: str | None = None
    """The host's name."""
    exit_status: int | None = None
    """Negative for a signal."""
    last_lines: tuple[str, ...] = ()
    log: str | None = None
    evidence: str = ""
    """The log line from which `kind` was diagnosed."""
    advice: str = ""
    step: int | None = None
    """The first step whose loss was not finite."""
    ranks: tuple[int, ...] = ()
    """All the guilty ranks, of which `rank` is the first."""
    at_fault: AtFault = ""
    blame: Blame | None = None
    """For a hang or a timeout, who waited for whom."""

    def __post_init__(self) -> None:
        if not self.ranks and self.rank is not None:
            object.__setattr__(self, "ranks", (self.rank,))


@dataclass(frozen=True)
class Hang:
    """A time in which a role did no work. Times are in seconds since the epoch."""

    role: str
    started: float
    """When the role made its last step, or last showed any other work."""
    ended: float | None = None
    """None while it lasts, and if it lasted to the attempt's end."""
    blame: Blame | None = None


@dataclass(frozen=True)
class _Hangs:
    hangs: tuple[Hang, ...]


@dataclass(frozen=True)
class Result:
    """How an attempt or a job ended, as result.json and outcome.json store it."""

    state: Literal["succeeded", "failed", "cancelled"]
    failure: Failure | None = None
    attempt: int | None = None
    started: float | None = None
    ended: float | None = None
    """Seconds since the epoch, like `started`."""
    later_failures: tuple[Failure, ...] = ()
    """The next few ranks that failed by themselves, in order."""
    warnings: tuple[str, ...] = ()
    suspect: str = ""
    """The node of a rank that died or hung for no known reason. Twice makes it a bad node."""
    replaced_by_spare: bool = False
    """A spare has taken a bad node's place, so the next attempt costs no restart."""


def result_text(result: Result) -> str:
    return document_text(FORMAT, asdict(result))


def save_result(result: Result, path: Path) -> None:
    write_atomic(path, result_text(result))


def save_hangs(hangs: Sequence[Hang], attempt: Attempt) -> None:
    with suppress(OSError):  # The job must go on, also on a full disk.
        write_document(attempt.hangs, HANGS_FORMAT, asdict(_Hangs(tuple(hangs))))


def load_hangs(attempt: Attempt) -> tuple[Hang, ...]:
    """Return an attempt's hangs, oldest first. A damaged record counts as none."""
    with suppress(DamagedFile):
        if attempt.hangs.exists():
            return load_document(attempt.hangs, HANGS_FORMAT, _Hangs).hangs
    return ()


def load_result(path: Path) -> Result | None:
    """Return a result, or None if it has not been written. Raises DamagedFile."""
    if not shared_fs.exists(path):
        return None
    return load_document(path, FORMAT, Result, remedy="`mw resume` starts the run again.")
