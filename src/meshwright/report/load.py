"""A report on a run or on any log: its figures, beside what was planned."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from meshwright.base.errors import InputError
from meshwright.base.rundir import RunDir, find_run, is_run, list_runs
from meshwright.measure.advice import concerns_the_layout, remedy_for
from meshwright.measure.dialect import Dialect
from meshwright.measure.failure import Diagnosis
from meshwright.measure.log import Log, LogReader
from meshwright.measure.logged_job import logged_work
from meshwright.measure.metrics import Steps, Summary, summarise
from meshwright.measure.stragglers import Straggler
from meshwright.measure.work import Work
from meshwright.report.memory import MemoryFigure, memory_figures
from meshwright.report.printed_settings import with_printed_settings

if TYPE_CHECKING:
    from meshwright.runs.state import Status
    from meshwright.spec.placement import Plan

FORMAT = "report/1"


@dataclass(frozen=True)
class Report:
    """The figures of one run or log, with its plan if it has one."""

    name: str
    summary: Summary
    log: Log
    which: Steps
    """The steps that were measured."""
    work: Work
    run: RunDir | None = None
    state: str | None = None
    plan: Plan | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    """The recipe's keys or, for a bare log, what the engine printed."""
    revisions: Mapping[str, str] = field(default_factory=dict)

    @property
    def own_pattern(self) -> Dialect | None:
        """The dialect made from the user's own pattern, which a baseline's log needs too."""
        dialect = self.log.dialect
        return dialect if dialect and dialect.name == "pattern" else None

    @property
    def predicted_step_s(self) -> float | None:
        return self.plan.iteration_s if self.plan else None

    @property
    def predicted_bytes(self) -> int | None:
        """The predicted reserved memory of the fullest GPU."""
        return self.plan.fullest_bytes if self.plan else None

    @property
    def memory_capped(self) -> bool:
        """Whether the recipe limits a built-in engine's memory with `memory_cap`."""
        return any(key.endswith(".memory_cap") for key in self.settings)

    @cached_property
    def memory(self) -> list[MemoryFigure]:
        """What the plan predicts of each kind of memory that was measured."""
        return memory_figures(self.plan, self.summary, self.memory_capped) if self.plan else []

    @cached_property
    def stragglers(self) -> list[Straggler]:
        """The ranks for which the others waited in their latest collectives."""
        from meshwright.report.stragglers import read_stragglers

        return read_stragglers(self.run) if self.run else []

    def as_json(self) -> dict[str, Any]:
        from meshwright.report.evolve import search_json

        return {
            "format": FORMAT,
            "name": self.name,
            "run_dir": self.run and str(self.run.path),
            "state": self.state,
            **asdict(self.summary),
            "predicted_step_s": self.predicted_step_s,
            "predicted_bytes": self.predicted_bytes,
            "memory": [asdict(figure) for figure in self.memory],
            "stragglers": [asdict(each) for each in self.stragglers],
            "revisions": dict(self.revisions),
            **(search_json(self.run) if self.run else {}),
        }


def load_report(
    source: str | Path | RunDir | None = None,
    *,
    which: Steps | None = None,
    work: Work | None = None,
    dialect: Dialect | None = None,
    role: str | None = None,
    status: Status | None = None,
) -> Report:
    """Report on a log's path, `-` for standard input, or a run; by default the latest run.

    `work` gives the model, device and batch where neither the log nor a plan does. Passing a run's
    `status` saves asking its scheduler. The report may hold no step at all.
    """
    which, work = which or Steps(), work or Work()
    if source == "-" or (isinstance(source, str | Path) and _is_log(Path(source))):
        stream = cast(io.BufferedReader, sys.stdin.buffer)
        log = LogReader(dialect, work.known()).read(stream if source == "-" else Path(source))
        name = "standard input" if source == "-" else str(source)
        work = work.over(logged_work(log))
        if source != "-" and Path(source).is_file():
            log = with_printed_settings(log, Path(source))
        report = Report(name, summarise(log, which, work), log, which, work, settings=log.settings)
    elif dumps := _dumps_in(source):
        report = Report(str(source), summarise(dumps, which, work), dumps, which, work)
    else:
        run = source if isinstance(source, RunDir) else _find(source)
        report = _run_report(run, which, work, dialect, role, status)
    failure = report.summary.failure
    on_cpu = report.work.device is not None and report.work.device.vendor == "cpu"
    oom = failure and (failure.kind == "device_oom" or (failure.kind == "host_oom" and on_cpu))
    if failure and oom and concerns_the_layout(failure.kind, failure.evidence, failure.advice):
        from meshwright.runs.oom_advice import oom_advice

        advice = oom_advice(report.work, report.plan, report.log, report.settings, failure.evidence)
        failure = replace(failure, advice=advice or failure.advice)
        report = replace(report, summary=replace(report.summary, failure=failure))
    return report


def _is_log(path: Path) -> bool:
    return path.exists() and not path.is_dir()


def _dumps_in(source: str | Path | RunDir | None) -> Log | None:
    if not source or isinstance(source, RunDir) or not Path(source).is_dir():
        return None
    if is_run(Path(source)) or list_runs(Path(source)):
        return None
    from meshwright.report.dump_folder import read_dump_folder

    return read_dump_folder(Path(source))


def _find(source: str | Path | None) -> RunDir:
    try:
        return find_run(source)
    except InputError:
        if source is not None and Path(source).is_dir():
            remedy = "Name the logs themselves, or join them: cat *.log | mw report -"
            raise InputError(
                "this folder holds no run and no dumps", file=source, remedy=remedy
            ) from None
        if source is not None and (Path(source).suffix or len(Path(source).parts) > 1):
            raise InputError("no such log or run", file=source) from None
        raise


def require_content(report: Report) -> None:
    """Raise InputError for a report that has neither a measured step nor a failure."""
    summary = report.summary
    if summary.failure or summary.used_steps or report.stragglers:
        return
    if summary.steps:
        message = f"no step is left to measure: it has {summary.steps:,} records"
        if summary.last_step:
            message += f", from step {summary.first_step} to {summary.last_step}"
        raise InputError(message, file=report.name, remedy="Change --warmup or --window.")
    remedy = "If it is in no format that we know, describe its lines with --pattern."
    if report.run:
        remedy = "If its output is in no format that we know, set `log.pattern` or --pattern."
        remedy = remedy if report.state in ("succeeded", None) else f"The run is {report.state}."
    if report.run and (trials := report.run.path / "trials").is_dir():
        remedy = f"It is a search, whose trials are the runs in {trials}."
    if report.log.damaged:
        remedy = "The compressed file is cut short or damaged; copy it again."
    if report.log.wide:
        remedy = "It looks like UTF-16; save it as UTF-8."
    raise InputError("no step and no failure found", file=report.name, remedy=remedy)


def _run_report(
    run: RunDir,
    which: Steps,
    work: Work,
    dialect: Dialect | None,
    role: str | None,
    status: Status | None,
) -> Report:
    from meshwright.engines import SEARCH_ENGINES
    from meshwright.report.run_log import read_run_log
    from meshwright.runs.progress import planned_work, record_of, stated_dialect
    from meshwright.runs.state import read_status
    from meshwright.spec.plan_file import load_plan

    status = status or read_status(run)
    if run.remote.exists():
        from meshwright.remote.mirror import update_logs

        update_logs(run)
    record = record_of(run)
    main = role in (None, record.get("role"))
    plan = load_plan(run.plan) if main and run.plan.exists() else None
    if plan and plan.engine in SEARCH_ENGINES:
        plan = None
    work = work.over(planned_work(run, record)) if main else work
    reader = LogReader(dialect or stated_dialect(record), work.known())
    log = read_run_log(run, reader, role, record.get("role"), status.state == "running")
    log = replace(log, failure=_failure(status, log))
    work = work.over(logged_work(log))
    settings = dict(_flat(record["recipe"], ""))
    if plan:
        settings |= {f"layout of {name}": str(call.layout) for name, call in plan.calls.items()}
    revisions = {name: str(asset["revision"]) for name, asset in record.get("assets", {}).items()}
    settings |= {f"revision of {name}": revision for name, revision in revisions.items()}
    if commit := (record.get("code") or {}).get("commit"):
        settings["commit"] = commit[:12] + (
            " with changes" if record["code"].get("changed") else ""
        )
    summary = summarise(log, which, work)
    return Report(run.id, summary, log, which, work, run, status.state, plan, settings, revisions)


def _failure(status: Status, log: Log) -> Diagnosis | None:
    """Return a run's failure. Its exit status decides, but a NaN loss always counts."""
    from meshwright.measure.failure_signatures import Kind

    found, told = log.failure, status.failure
    if found and found.kind == "nan_loss" and (told is None or told.kind in ("error", "stalled")):
        return found
    if told is None:
        return found if status.state in ("lost", "unknown") else None
    if told.kind == "error" and found and found.kind != "error":
        return replace(found, rank=told.rank, ranks=told.ranks, role=told.role, blame=told.blame)
    kind = cast(Kind, told.kind)
    evidence = told.evidence or told.message
    engine = log.dialect.name if log.dialect else None
    remedy = remedy_for(kind, evidence)
    # The job wrote its advice without knowing the engine's names for its settings.
    advice = remedy.text(engine) if told.advice in ("", remedy.text()) else told.advice
    diagnosis = Diagnosis(
        kind, evidence, advice, told.rank, told.role, told.step, told.ranks, told.at_fault
    )
    return diagnosis.with_blame(told.blame, engine) if told.blame else diagnosis


def _flat(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, " ".join(map(str, value)) if isinstance(value, list) else str(value)
