"""How an attempt, or a whole job, ended."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from meshwright.base.files import read_document, write_document

FORMAT = "result/1"


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    role: str | None = None
    rank: int | None = None
    node: str | None = None
    """The host's name."""
    exit_status: int | None = None
    """Negative for a signal."""
    last_lines: tuple[str, ...] = ()
    log: str | None = None
    evidence: str = ""
    """The line that shows the kind."""
    advice: str = ""


@dataclass(frozen=True)
class Result:
    state: Literal["succeeded", "failed", "cancelled"]
    failure: Failure | None = None
    attempt: int | None = None
    started: float | None = None
    ended: float | None = None
    """Seconds since the epoch, like `started`."""
    later_failures: tuple[Failure, ...] = ()
    """The next few ranks that failed by themselves, in order."""
    warnings: tuple[str, ...] = ()


def save_result(result: Result, path: Path) -> None:
    write_document(path, FORMAT, asdict(result))


def load_result(path: Path) -> Result | None:
    """Return a result, or None if it has not been written."""
    if not path.exists():
        return None
    body = read_document(path, FORMAT)
    body["failure"] = body.get("failure") and _failure(body["failure"])
    body["later_failures"] = tuple(map(_failure, body.get("later_failures", ())))
    body["warnings"] = tuple(body.get("warnings", ()))
    return Result(**body)


def _failure(body: dict[str, Any]) -> Failure:
    body["last_lines"] = tuple(body.get("last_lines", ()))
    return Failure(**body)
