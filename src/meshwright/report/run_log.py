"""Merging the logs of a run's attempts and ranks into one, for reports."""

import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import median

import numpy as np

from meshwright.agent.log_times import load_log_times
from meshwright.agent.results import load_hangs, load_result
from meshwright.base import shared_fs
from meshwright.base.errors import InputError, unknown
from meshwright.base.rundir import Attempt, RunDir
from meshwright.measure.goodput import AttemptTimes
from meshwright.measure.log import Log, LogReader
from meshwright.measure.scan import Scan


def read_run_log(
    run: RunDir, reader: LogReader, role: str | None, main: str | None, running: bool = False
) -> Log:
    """Read the logs of `role`; by default of the `main` one or, if it has no steps, of another."""
    attempts = run.attempts()
    roles = list(dict.fromkeys(name for attempt in attempts for name, _ in attempt.logs()))
    if role and roles and role not in roles:
        raise unknown("role", role, roles)
    first = None
    for name in [role] if role else sorted(roles, key=lambda name: name != main):
        scans = [_scan_role(attempt, name, reader) for attempt in attempts]
        positions = accumulate((scan.size for scan, _ in scans), initial=0)
        clocks = [
            attempt.log_times(name, rank)
            for attempt, (_, rank) in zip(attempts, scans, strict=True)
        ]
        log = reader.combine([scan for scan, _ in scans])
        if log.records:
            return replace(log, attempts=_attempt_times(attempts, positions, clocks, running))
        first = first or log
    return first or Log()


def _attempt_times(
    attempts: list[Attempt], positions: Iterable[int], clocks: list[Path], running: bool
) -> list[AttemptTimes]:
    """Return when each attempt ran; nothing if the run's files no longer tell."""
    found = []
    for attempt, position, clock in zip(attempts, positions, clocks, strict=False):
        try:
            result, log_times = load_result(attempt.result), load_log_times(clock)
            if result and result.started and result.ended:
                started, ended = result.started, result.ended
            else:  # It still runs, or was killed before it could leave a result.
                started = attempt.launch.stat().st_mtime
                written = (path.stat().st_mtime for path in attempt.logs().values())
                is_live = running and attempt == attempts[-1]
                ended = time.time() if is_live else max(written, default=started)
        except (InputError, OSError):
            return []
        hangs = [(hang.started, hang.ended or ended) for hang in load_hangs(attempt)]
        failed = result is not None and result.state != "succeeded"
        found.append(AttemptTimes(started, ended, position, log_times, hangs, failed))
    return found


def _scan_role(attempt: Attempt, role: str, reader: LogReader) -> tuple[Scan, int]:
    """Return the scan of the rank that printed most steps, and that rank.

    The other ranks add their step times and memory.
    """
    best, best_rank, others = Scan(), 0, Scan()
    for (name, rank), path in attempt.logs().items():
        if name != role:
            continue
        shared_fs.refresh(path)
        scan = reader.scan(path)
        for (dialect, _), parts in scan.rows.items():
            paces = [part.known("step_s") for part in parts if "step_s" in part]
            paces = paces or [1 / part.known("tokens_per_gpu_s").clip(1e-9) for part in parts]
            if paces := [pace for pace in paces if len(pace)]:
                others.rank_s[dialect, rank] = [median(float(np.median(p)) for p in paces)]
        if _step_count(scan) > _step_count(best) or not best.size:
            best, best_rank, scan = scan, rank, best
        _keep_side_lines(scan, others, reader)
    for key, parts in others.rows.items():
        if reader.line(key).role == "end":
            # Megatron announces its end on the first rank, which prints no steps.
            parts = [part.with_(position=part["position"] + best.size - 1) for part in parts]
        best.rows[key] = [*parts, *best.rows.get(key, [])]
    ranks = {rank for _, rank in others.rank_s}
    rank_s = others.rank_s if len(ranks) > 1 else best.rank_s
    # Megatron prints its settings on the first rank and its steps on the last.
    head = others.head + best.head
    damaged = best.damaged or others.damaged
    return replace(best, rank_s=rank_s, head=head, damaged=damaged), best_rank


def _step_count(scan: Scan) -> int:
    parts = (part for parts in scan.rows.values() for part in parts)
    return sum(len(part) for part in parts if "step" in part or "epoch" in part)


def _keep_side_lines(scan: Scan, others: Scan, reader: LogReader) -> None:
    """Keep a rank's settings, memory figures and start and end lines, without their positions."""
    if not others.head and not _step_count(scan):
        others.head = scan.head
    for key, parts in scan.rows.items():
        role = reader.line(key).role
        for part in parts:
            memory = role == "extra" and any("_bytes" in column for column in part)
            if role in ("fact", "start", "end") or memory:
                others.rows.setdefault(key, []).append(part.with_(position=np.zeros(len(part))))
