"""Diagnosing a failed attempt from its logs, once, before its result is stored."""

import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from meshwright.agent.guard import STACKS_MARK
from meshwright.agent.results import Failure, Hang, Result, load_hangs, save_hangs
from meshwright.base import shared_fs
from meshwright.base.blame import OVERSIZED_MESSAGE, Blame
from meshwright.base.launch import load_launch
from meshwright.base.rundir import Attempt
from meshwright.measure.advice import remedy_for
from meshwright.measure.failure import Diagnosis, classify
from meshwright.measure.failure_signatures import FALLOUT_PATTERN

_MAX_PEERS = 2048


def tail_lines(path: Path, count: int, max_bytes: int = 1 << 16) -> list[str]:
    """Return the last lines of a file, or none if it cannot be read."""
    shared_fs.refresh(path)
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - max_bytes))
            lines = file.read(max_bytes).decode(errors="replace").splitlines()
    except OSError:
        return []
    return [line for line in lines if line.strip()][-count:]


def diagnose(result: Result, attempt: Attempt) -> Result:
    """Return a result whose failure has its kind, its evidence and advice filled in."""
    failure = result.failure
    if failure is None:
        return result
    if failure.kind != "error":
        failure = replace(failure, advice=remedy_for(failure.kind).text())
        if failure.kind == "stalled":
            stalled = Diagnosis("stalled", "", "")
            failure = _cause_in_waits(failure, stalled, attempt) or failure
        return replace(result, failure=failure)
    lines = (tail_lines(Path(failure.log), 200) if failure.log else []) or failure.last_lines
    found = classify(lines, failure.exit_status)
    if found is None:
        return result
    if failure.log and _is_fallout(found):
        cause = _cause_in_peers(failure, attempt) or _cause_in_waits(failure, found, attempt)
        if cause:
            return replace(result, failure=cause, later_failures=(failure, *result.later_failures))
    # Only the scheduler may report these two kinds, since each has its own budget of requeues.
    kind = "error" if found.kind in ("time_limit", "preempted") else found.kind
    return replace(result, failure=replace(_explained(failure, found), kind=kind))


def _explained(failure: Failure, found: Diagnosis) -> Failure:
    return replace(
        failure,
        evidence=found.evidence,
        advice=found.advice,
        step=found.step,
        at_fault=found.at_fault,
    )


def _cause_in_waits(first: Failure, found: Diagnosis, attempt: Attempt) -> Failure | None:
    """Return a hang or a timeout as the failure of the rank that the others waited for."""
    from meshwright.backends.evidence import blame_for_role

    role = first.role or ""
    blame, snapshots = blame_for_role(attempt, role, failed=True) or (None, {})
    # The rank that timed out first may exit later than one that only lost it.
    told = classify([each.error for each in snapshots.values() if each.lost_a_peer])
    if found.kind == "error" and told and told.kind == "collective_timeout":
        found = told
    if found.kind == "collective_timeout" and (blame is None or blame.cause == "undecided"):
        logged = _blame_in_logs(attempt, role)
        if logged and (blame is None or logged.cause != "undecided"):
            blame = replace(logged, stacks=blame.stacks if blame else ())
    if found.kind == "error" and (blame is None or blame.cause == "undecided"):
        return None
    blame = blame or Blame("undecided", "no rank's stack or calls could be read")
    launch = load_launch(attempt.launch)
    processes = sum(launch.world_size(each) for each in launch.roles if each.name == role)
    if found.kind == "stalled" and processes == 1 and len(snapshots) < 2 and not blame.ranks:
        blame = replace(blame, summary="the role has only one rank", ranks=(0,))
    found = found.with_blame(blame)
    _record_hang(attempt, role, blame)
    cause = Failure(
        found.kind,
        first.message if first.kind == "stalled" else f"{role}: {blame.summary}",
        role,
        found.rank,
        evidence=found.evidence or blame.summary,
        advice=found.advice,
        ranks=found.ranks,
        at_fault=found.at_fault,
        blame=blame,
    )
    if found.rank is None:
        return replace(cause, last_lines=first.last_lines, log=first.log)
    guilty = snapshots.get(found.rank)
    process = guilty.process if guilty and guilty.process is not None else found.rank
    if not (log := attempt.log(role, process)).exists():
        return cause
    before_stacks = takewhile(lambda line: STACKS_MARK not in line, tail_lines(log, 2000))
    last_lines = tuple(before_stacks)[-40:]
    node = first.node if first.rank == process else None
    return replace(cause, node=guilty.host if guilty else node, last_lines=last_lines, log=str(log))


def _record_hang(attempt: Attempt, role: str, blame: Blame) -> None:
    """Add the finding to the hang with which the attempt ended."""
    hangs = list(load_hangs(attempt))
    if hangs and hangs[-1].ended is None:
        hangs[-1] = replace(hangs[-1], blame=blame)
    elif blame.since:
        hangs.append(Hang(role, blame.since, blame=blame))
    if hangs:
        save_hangs(hangs, attempt)


def _blame_in_logs(attempt: Attempt, role: str) -> Blame | None:
    from meshwright.measure.blame.timeouts import blame_from_lines

    logs = {rank: log for (name, rank), log in attempt.logs().items() if name == role}
    lines = [
        line if "[rank" in line else f"[rank{rank}]: {line}"
        for rank, log in logs.items()
        for line in tail_lines(log, 400)
        if "CCL" in line or "monitoredBarrier" in line
    ]
    launch = load_launch(attempt.launch)
    gpus = next((each.gpus for each in launch.roles if each.name == role), 0)
    return blame_from_lines(lines, gpus or len(logs))


def _is_fallout(found: Diagnosis) -> bool:
    """Whether a failure is only the consequence of another rank's."""
    lost_a_peer = found.kind == "error" and re.search(FALLOUT_PATTERN, found.evidence, re.I)
    oversized = OVERSIZED_MESSAGE in found.evidence
    return found.kind == "collective_timeout" or bool(lost_a_peer) or oversized


def _cause_in_peers(first: Failure, attempt: Attempt) -> Failure | None:
    """Find the rank at fault, which may exit later than the peers that failed by losing it."""
    for (role, rank), log in list(attempt.logs().items())[:_MAX_PEERS]:
        lines = tail_lines(log, 40, 1 << 13)
        found = classify(lines)
        if found and not _is_fallout(found) and any(found.evidence in x for x in lines[-10:]):
            message = f"{role} rank {rank} failed, and then {first.message}"
            cause = Failure(found.kind, message, role, rank, last_lines=tuple(lines), log=str(log))
            return _explained(cause, found)
    return None
