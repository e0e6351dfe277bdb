"""A run directory that mirrors one on a far side: where the original is, and keeping up with it."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from shlex import quote
from typing import Any

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import load_document, write_document
from meshwright.base.rundir import RunDir
from meshwright.remote.host import Notice, RemoteHost, translated
from meshwright.transport.files import pull
from meshwright.transport.session import FarSession
from meshwright.transport.ssh import Ssh

_FORMAT, _STATUS_FORMAT = "remote/1", "remote-status/1"
_RECORDS = (
    *("*.json", "job.sh", "job.log", "code.diff", "gate.*", "files", "submissions"),
    *("earlier/*.json", "attempts/*.json", "attempts/*.jsonl"),
)
ALL_LOGS = ("attempts", "evolve", "trials")
_NEVER = ("remote*.json", "*/.*", "*/checkpoints", "trials/*/code", "earlier/*/code")

StatusBody = dict[str, Any]
"""A `Status` as JSON, without its run."""


@dataclass(frozen=True)
class Original:
    """Where a mirrored run really is. It is stored as the mirror's remote.json."""

    host: RemoteHost
    path: str
    code_root: str
    """The far folder that stands for this machine's `/`, under which the code was sent."""
    recipe: dict[str, Any] | None = None
    """The recipe's `path` and how it was `written`, to submit it again if it never arrived."""

    def save(self, run: RunDir) -> None:
        write_document(run.remote, _FORMAT, asdict(self))

    @classmethod
    def of(cls, run: RunDir) -> "Original":
        remedy = "Log in to the machine that has the run, and use `mw` there."
        return load_document(run.remote, _FORMAT, cls, remedy=remedy)

    def paths(self, run: RunDir) -> dict[str, str]:
        """Return the far folders that have a counterpart here."""
        commands = {f"mw resume {quote(self.path)}": f"mw resume {quote(str(run.path))}"}
        return commands | {self.path: str(run.path), self.code_root + "/": "/"}

    def localised(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return a document in which the paths of sent files name their originals here."""
        return dict(json.loads(translated(json.dumps(document), {self.code_root + "/": "/"})))

    def pull(self, far: FarSession, run: RunDir, logs: Sequence[str] = ()) -> None:
        """Update the mirror's records, and those of its logs that match the patterns."""
        only = (*_RECORDS, *logs)
        pull(far, self.path, run.path, only=only, skip=_NEVER, prune=["submissions", "earlier"])


def remote_statuses(runs: Sequence[RunDir]) -> dict[RunDir, StatusBody]:
    """Ask each far side once. Runs on one that cannot be reached are `unknown`.

    If they have all ended, it is asked only where that needs no login.
    """
    by_host: dict[RemoteHost, dict[RunDir, Original]] = defaultdict(dict)
    statuses: dict[RunDir, StatusBody] = {}
    for run in runs:
        try:
            original = Original.of(run)
            by_host[original.host][run] = original
        except InputError as error:
            statuses[run] = {"state": "unknown", "detail": str(error)}
    for host, originals in by_host.items():
        ended = {run: known["status"] for run in originals if (known := _final(run))}
        statuses |= ended
        try:
            if len(ended) < len(originals) or Ssh(host.name).is_open():
                with host.session() as far:
                    statuses |= ask_statuses(far, originals)
        except MeshwrightError as error:
            statuses |= {run: unknown_status(run, error) for run in originals if run not in ended}
    return statuses


def unknown_status(run: RunDir, error: MeshwrightError) -> StatusBody:
    detail = ". ".join(filter(None, [error.message, error.remedy]))
    before = _remembered(run).get("status", {})
    kept = {key: before[key] for key in ("backend", "job_id", "queue", "remote") if key in before}
    return kept | {"state": "unknown", "detail": detail, "unreachable": True}


def ask_statuses(
    far: FarSession, originals: Mapping[RunDir, Original], *, followed: bool = False
) -> dict[RunDir, StatusBody]:
    """Return the status of runs on one far side, and bring their records here."""
    host = next(iter(originals.values())).host
    paths = [each.path for each in originals.values()]
    answers = host.call(far, "status", {"runs": paths, "followed": followed})
    return {
        run: take_status(far, run, original, answer)
        for (run, original), answer in zip(originals.items(), answers, strict=True)
    }


def take_status(
    far: FarSession, run: RunDir, original: Original, answer: Mapping[str, Any]
) -> StatusBody:
    """Return the status in a far side's answer, once the mirror has the files that go with it."""
    status: StatusBody = json.loads(translated(json.dumps(answer["status"]), original.paths(run)))
    status["remote"] = f"{original.host.name}:{original.path}"
    before = _remembered(run)
    if not answer["exists"] and before.get("status", {}).get("submitted"):
        if before["ended"]:
            return dict(before["status"])
        return status | {"state": "lost", "detail": f"{status['remote']} is gone"}
    if not (answer["ended"] and status == before.get("status")):
        original.pull(far, run, answer["logs"])
        body = {"status": status, "ended": answer["ended"], "has_all_logs": False}
        write_document(run.remote_status, _STATUS_FORMAT, body)
    return status


def act_on(
    run: RunDir, action: str, notice: Notice = lambda _: None, **arguments: Any
) -> StatusBody:
    """Have the far side cancel a run or undo its last change, and return the run's status."""
    original = Original.of(run)
    with original.host.session() as far:
        arguments["run"] = original.path
        answer = original.host.call(
            far, action, arguments, notice=notice, paths=original.paths(run)
        )
        return take_status(far, run, original, answer)


def finish_remotely(run: RunDir) -> Any:
    """Have the far side judge a run by its gate, since the baseline may lie only there."""
    original = Original.of(run)
    with original.host.session() as far:
        answer = original.host.call(
            far, "finish", {"run": original.path}, paths=original.paths(run)
        )
        original.pull(far, run)
    return answer


def update_logs(run: RunDir, logs: Sequence[str] = ALL_LOGS) -> None:
    """Bring a mirror's logs up to date. An ended run's are fetched only once."""
    final = _final(run)
    if final and final["has_all_logs"]:
        return
    original = Original.of(run)
    with original.host.session() as far:
        original.pull(far, run, logs)
    if final and logs == ALL_LOGS:
        write_document(run.remote_status, _STATUS_FORMAT, final | {"has_all_logs": True})


def reopen(run: RunDir) -> None:
    """Forget that a run has ended, since it is about to be changed or submitted again."""
    if final := _final(run):
        write_document(run.remote_status, _STATUS_FORMAT, final | {"ended": False})


def fetch_run(run: RunDir, paths: Sequence[str] = ()) -> list[Path]:
    """Copy a remote run's files, such as `checkpoints`, into its mirror, and return their places.

    A path may be a pattern. Without any, all is fetched, with what the job wrote beside its code.
    """
    patterns = [str(Path(path)) for path in paths]
    for pattern in patterns:
        if Path(pattern).is_absolute() or ".." in Path(pattern).parts or pattern == ".":
            raise InputError(f"{pattern} is not a path inside the run", remedy="Try `checkpoints`.")
    session, folder, skip = _way_to_original(run)
    links: dict[str, Path] = {}
    chosen: dict[str, Any] = {"only": patterns, "skip": [*skip, "*/__pycache__"]}
    with session as far:
        if not pull(far, folder, run.path, on_outside_link=links.__setitem__, **chosen):
            raise MeshwrightError(f"{far.name}:{folder} does not exist")
        for name, target in links.items():
            inside = (run.path / name).resolve().is_relative_to(run.path.resolve())
            if inside and (name in patterns or _was_sent(run, target)):
                pull(far, str(target), run.path / name)
    found = {pattern: sorted(run.path.glob(pattern)) for pattern in patterns}
    if absent := [pattern for pattern, places in found.items() if not places]:
        raise InputError(f"{run.id} has no {', '.join(absent)} on {far.name}")
    return [place for places in found.values() for place in places] or [run.path]


def _was_sent(run: RunDir, path: Path) -> bool:
    """Return whether a far path came from here, as an ignored folder that the job writes to."""
    return run.remote.exists() and path.is_relative_to(Original.of(run).code_root)


def _way_to_original(run: RunDir) -> tuple[AbstractContextManager[FarSession], str, list[str]]:
    """Return a session with a run's original, its path there, and the files never to copy."""
    from meshwright.backends.kubernetes.volume import load_address

    if run.remote.exists():
        original = Original.of(run)
        return original.host.session(), original.path, ["remote*.json"]
    for address in map(load_address, reversed(run.submissions())):
        if address and address.run_folder:
            return address.access_pod().session(), address.access_path, ["submissions"]
    raise InputError(f"{run.id} ran on this machine, so all its files are in {run.path}")


def _final(run: RunDir) -> dict[str, Any] | None:
    known = _remembered(run)
    return known if known.get("ended") else None


@dataclass(frozen=True)
class _Remembered:
    status: dict[str, Any]
    ended: bool
    has_all_logs: bool


def _remembered(run: RunDir) -> dict[str, Any]:
    """Return what the far side last said. If that is lost, it is simply asked again."""
    with suppress(InputError):
        return asdict(load_document(run.remote_status, _STATUS_FORMAT, _Remembered))
    return {}
