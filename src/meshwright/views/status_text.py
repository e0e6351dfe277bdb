"""What has become of runs: one in full, or several as a table."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshwright.base.units import format_duration, format_seconds
from meshwright.runs.state import Failure, Status
from meshwright.views.straggler_text import straggler_lines

if TYPE_CHECKING:
    from meshwright.measure.stragglers import Straggler
    from meshwright.report.standing import Standing

_QUOTED_LINES = 15
_QUIET_S, _QUIET_STEPS = 60, 5


def status_text(
    status: Status, standing: Standing | None = None, stragglers: Sequence[Straggler] = ()
) -> str:
    """Return a run's state, with what is known of its failure."""
    verb = "" if status.state in ("succeeded", "failed") else "is "
    head = f"{status.run.id} {verb}{status.state}"
    if status.elapsed_s is not None:
        head += f" after {format_seconds(status.elapsed_s)}"
    if (status.attempt or 1) > 1:
        head += f", in attempt {status.attempt}"
    lines = [f"{head}: {status.detail}" if status.detail else head]
    if standing:
        lines.append(standing_text(standing))
    lines += straggler_lines(stragglers)
    if status.failure:
        lines += _failure_lines(status, status.failure)
    elif status.state == "running":
        lines += _hang_lines(status)
    lines += [f"warning: {warning}" for warning in status.warnings]
    mirrored = f", a mirror of {status.remote}" if status.remote else ""
    return "\n".join([*lines, f"run directory: {status.run.path}{mirrored}"])


def standing_text(standing: Standing, *, short: bool = False) -> str:
    """Return a run's step, loss, throughput and time left on one line."""
    from meshwright.views.table import number

    s, parts = standing, []
    if s.step is not None:
        parts.append(f"step {s.step:,}" + (f" of {s.last_step:,}" if s.last_step else ""))
    scores = {"loss": s.loss, "reward": s.reward}
    scores |= {"eval loss": s.eval_loss, "eval reward": s.eval_reward}
    parts += [f"{name} {value:.4g}" for name, value in scores.items() if value is not None]
    if s.step_s and not (short and s.tokens_per_s):
        parts.append(f"{format_seconds(s.step_s)} a step")
    if s.tokens_per_s:
        parts.append(f"{number(s.tokens_per_s)} tokens/s")
    elif s.samples_per_s:
        parts.append(f"{number(s.samples_per_s)} samples/s")
    if s.mfu and not short:
        parts.append(f"MFU {s.mfu:.1%}")
    if s.time_left_s is not None:
        parts.append(f"about {format_duration(s.time_left_s)} left")
    if s.quiet_s and s.quiet_s > max(_QUIET_S, _QUIET_STEPS * (s.step_s or 0)):
        parts.append(f"no output for {format_duration(s.quiet_s)}")
    return ", ".join(parts)


def _hang_lines(status: Status) -> list[str]:
    """Describe the hang in which a running job is, if it is in one."""
    from meshwright.agent.results import load_hangs
    from meshwright.views.blame_text import blame_lines

    lines = []
    for hang in load_hangs(status.run.attempt(status.run.last_attempt_number())):
        if hang.ended is None and hang.blame:
            quiet = format_duration(max(time.time() - hang.started, 0))
            lines.append(f"{hang.role} seems to hang: no work for {quiet}")
            lines += [f"  {line}" for line in blame_lines(hang.blame)]
    return lines


def _failure_lines(status: Status, failure: Failure) -> list[str]:
    from meshwright.backends.diagnosis import tail_lines
    from meshwright.runs.resume.amendments import undo_advice

    where = f" on {failure.node}" if failure.node and status.backend != "local" else ""
    lines = [f"{failure.kind}: {failure.message}{where}"]
    quoted = list(failure.last_lines[-_QUOTED_LINES:])
    if failure.role is None and failure.kind == "error":
        quoted = quoted or tail_lines(status.run.job_log, _QUOTED_LINES)
    blame = failure.blame
    if blame:
        from meshwright.views.blame_text import blame_lines

        said = blame.ranks and blame.summary in failure.message
        lines += [f"  | {failure.evidence}"] if failure.evidence != blame.summary else []
        lines += [f"  {line}" for line in blame_lines(blame, finding=not said)]
        quoted = quoted if failure.ranks else []
        lines += [f"  The end of the log of rank {failure.rank}:"] if quoted else []
    elif failure.evidence and not any(failure.evidence in line for line in quoted):
        quoted = [failure.evidence, "...", *quoted] if quoted else []
    lines += [f"  | {line[:500]}" for line in quoted]
    notes = failure.advice, failure.log and f"log: {failure.log}", undo_advice(status.run)
    return lines + [f"  {note}" for note in notes if note]


def cancelled_text(status: Status) -> str:
    if status.state in ("queued", "running", "unknown"):
        return f"{status.run.id} is being cancelled"
    if status.state != "cancelled":
        return f"{status.run.id} is not running: its state is {status.state}"
    return "\n".join([f"{status.run.id} is cancelled", *(f"warning: {x}" for x in status.warnings)])


def statuses_text(statuses: list[Status], standings: list[Standing | None]) -> str:
    from meshwright.views.table import Table

    header = ("run", "state", "where", "job", "submitted", "took", "")
    return Table(header, list(map(_row, statuses, standings))).text()


def _row(status: Status, standing: Standing | None) -> list[str]:
    where = " ".join(filter(None, (status.backend, status.queue)))
    when = (
        time.strftime("%m-%d %H:%M", time.localtime(status.submitted)) if status.submitted else ""
    )
    took = "" if status.elapsed_s is None else format_seconds(status.elapsed_s)
    note = f"{status.failure.kind}: {status.failure.message}" if status.failure else status.detail
    note = note.partition("\n")[0][:80]
    if standing and not note:
        note = standing_text(standing, short=True)
    return [status.run.id, status.state, where, status.scheduler_id, when, took, note]
