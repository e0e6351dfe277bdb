"""Calibration from logs, run directories and tables of runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from meshwright.base.errors import InputError
from meshwright.base.rundir import RunDir, find_run
from meshwright.cost.layouts import Layouts
from meshwright.cost.moves import move_rates, moved_bytes
from meshwright.cost.rl.engines import rl_traits
from meshwright.engines import find_engine
from meshwright.engines.reading.logs import read_logged_settings
from meshwright.experiments.calibration.least_squares import merged
from meshwright.experiments.calibration.logged_runs import (
    job_to_calibrate,
    with_measured_lengths,
    with_measured_phases,
)
from meshwright.experiments.calibration.observations import Observation
from meshwright.experiments.calibration.profile_fitting import Calibration, calibrate
from meshwright.experiments.calibration.rl_fitting import calibrate_rl
from meshwright.experiments.calibration.rl_runs import RLRun
from meshwright.experiments.calibration.run_table import read_run_table
from meshwright.report.load import Report, load_report
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.placement import Plan
from meshwright.spec.profile import Profile


@dataclass(frozen=True)
class Measurements:
    """What was measured in one log, run or table of runs."""

    observations: list[Observation]
    moves: list[tuple[Cluster, int, int, float]] = field(default_factory=list)
    """Each weight move's cluster, bytes, lanes and measured seconds."""
    rl_runs: list[RLRun] = field(default_factory=list)
    """Whole RL steps, each with the phases that were timed."""


class UnusableRun(InputError):
    """A valid run that has no measurement to calibrate on."""


def calibrate_from(
    sources: Iterable[str | Path | RunDir],
    start: Profile | None = None,
    notice: Callable[[str], None] = lambda text: None,
    **flags: Any,
) -> Calibration:
    """Calibrate on logs, runs and CSV files, from the profile `start`. Unusable runs are skipped.

    The keywords, such as `device` and `model`, go on top of each log's job, as in `read_job`.
    """
    measured, skipped, logs = [], [], 0
    for source in sources:
        try:
            if isinstance(source, RunDir):
                measured.append(measurements_of(source))
            elif report := _report_of_log(Path(source)):
                logs += 1
                measured.append(_of_log(report, {**flags, "profile": start}, notice))
            else:
                measured.append(_of_table_or_run(source, notice))
        except UnusableRun as error:
            skipped.append(error)
    if not logs and (given := [name for name, value in flags.items() if value]):
        flag = f"--{given[0].replace('_', '-')}"
        raise InputError(
            f"{flag} is for logs, and none is given", remedy="Runs and tables name their own."
        )
    if skipped and not measured:
        raise skipped[0]
    for unusable in skipped:
        notice(f"Skipped {unusable.file}: {unusable.message}")
    observations = [row for each in measured for row in each.observations]
    steps = [run for each in measured for run in each.rl_runs if run.measured]
    if steps and not observations:
        found = Calibration(start or Profile(), {}, {})
    else:
        found = calibrate(observations, start)
    found = calibrate_rl(steps, found) if steps else found
    moves = [move for each in measured for move in each.moves]
    return replace(found, profile=_with_moves(found.profile, moves))


def _of_table_or_run(source: str | Path, notice: Callable[[str], None]) -> Measurements:
    path = Path(source)
    if path.exists() and not path.is_dir():
        table = read_run_table(path)
        for text in table.notices:
            notice(f"{source}: {text}")
        return Measurements(table.observations, rl_runs=table.rl_runs)
    if path.suffix.lower() in (".csv", ".log"):
        raise InputError("no such file", file=str(source))
    return measurements_of(find_run(source))


def _report_of_log(path: Path) -> Report | None:
    """Return the report of a file that is a log, and None for a table of runs or a run."""
    if not path.is_file() or path.suffix.lower() in (".csv", ".tsv"):
        return None
    report = load_report(path)
    return (
        report
        if report.summary.steps or report.summary.failure or read_logged_settings(path)
        else None
    )


def _of_log(
    report: Report, flags: Mapping[str, Any], notice: Callable[[str], None]
) -> Measurements:
    path, summary = Path(report.name), report.summary
    if not (summary.mean_step_s or _ran_out_of_memory(report)):
        raise UnusableRun("it has no timed step after its warm-up", file=path)
    found = job_to_calibrate(path, summary, flags, notice)
    flow, cluster, framework = found.flow, found.job.cluster, found.request.prepared()[1].framework
    if summary.mean_step_s and (step := found.estimate()[0].step):
        run = RLRun(report.name, flow, cluster, step.calls, framework)
        return Measurements([], rl_runs=[with_measured_phases(run, summary)])
    switches = tuple(found.switches.items())
    rows = {
        call.name: Observation(
            report.name, call, cluster, found.layouts[call.name], framework, switches
        )
        for call in flow.calls
    }
    if len(rows) > 1 and summary.median_step_s:
        times = {each.call.name: sum(each.time_parts.values()) for each in found.estimate()}
        return _shared_out(rows, times, summary.median_step_s / sum(times.values()))
    return _of_one_call(report, rows)


def measurements_of(run: RunDir) -> Measurements:
    report = load_report(run)
    plan, summary = report.plan, report.summary
    if not (plan and plan.flow and plan.cluster):
        raise UnusableRun(
            "it has no plan, so its model and layout are not known",
            file=run.path,
            remedy="Describe it as a row of a CSV instead.",
        )
    flow, cluster = plan.flow, plan.cluster
    framework = find_engine(plan.engine).space(flow, cluster).framework if plan.engine else ""
    if summary.median_step_s and rl_traits(framework, flow.calls[0], cluster):
        step = RLRun(run.id, with_measured_lengths(flow, summary), cluster, plan.calls, framework)
        return Measurements([], rl_runs=[with_measured_phases(step, summary)])
    planned = {
        call.name: Observation(run.id, call, cluster, plan.calls[call.name].layout, framework)
        for call in flow.calls
    }
    if len(planned) > 1 and summary.mean_step_s:
        return _by_call(report, plan, flow, planned)
    return _of_one_call(report, planned)


def _ran_out_of_memory(report: Report) -> bool:
    return report.summary.failure is not None and report.summary.failure.kind == "device_oom"


def _of_one_call(report: Report, planned: Mapping[str, Observation]) -> Measurements:
    """Return the time and memory of a job of one call, or that it ran out of memory."""
    summary = report.summary
    if not summary.mean_step_s:
        # A capped device, or one that several calls share, says nothing about one call's limit.
        if _ran_out_of_memory(report) and len(planned) == 1 and not report.memory_capped:
            return Measurements([replace(row, ran=False) for row in planned.values()])
        place = report.run.path if report.run else report.name
        raise UnusableRun("it has no timed step after its warm-up", file=place)
    (row,) = planned.values()
    call = replace(row.call, global_batch=summary.global_batch or row.call.global_batch)
    row = replace(row, call=call, reserved_bytes=summary.reserved_bytes)
    return Measurements([_measured(report, row, summary.median_step_s, summary.peak_bytes)])


def _measured(
    report: Report, row: Observation, time_s: float | None, peak: float | None
) -> Observation:
    row = replace(row, ran=True, time_s=time_s)
    # A CPU rank's peak includes what malloc keeps, unless a cap has made it give that back.
    if row.cluster.device.vendor == "cpu" and not report.memory_capped:
        return replace(row, reserved_bytes=peak)
    return replace(row, allocated_bytes=peak)


def _by_call(
    report: Report, plan: Plan, flow: Flow, planned: Mapping[str, Observation]
) -> Measurements:
    summary = report.summary
    records = [line["calls"] for line in report.log.details if isinstance(line.get("calls"), dict)]
    records = records[-max(1, summary.used_steps) :]
    if not records:
        times = {name: placement.time_us / 1e6 for name, placement in plan.calls.items()}
        return _shared_out(planned, times, (summary.median_step_s or 0) / plan.iteration_s)
    measured = Measurements([])
    for name, row in planned.items():
        own = [record[name] for record in records if name in record]
        if not own:
            continue
        time_s = median(each["end_s"] - each["start_s"] for each in own)
        peak = _own_peak(plan, name, own)
        measured.observations.append(_measured(report, row, time_s, peak))
        moved_s = median(each.get("move_s", 0.0) for each in own)
        if moved_s and (lanes := _lanes(plan, flow.call(name))):
            measured.moves.append((row.cluster, moved_bytes(row.call), lanes, moved_s))
    return measured


def _shared_out(
    planned: Mapping[str, Observation], times_s: Mapping[str, float], ratio: float
) -> Measurements:
    """Take an engine that times only whole iterations to be off by as much in every call."""
    rows = (replace(row, ran=True, time_s=ratio * times_s[name]) for name, row in planned.items())
    return Measurements(list(rows))


def _own_peak(plan: Plan, name: str, records: Sequence[Mapping[str, Any]]) -> float | None:
    """Return a call's peak less what other calls hold on its GPUs; None if they hold most of it."""
    peak: float = max(record.get("peak_bytes", 0) for record in records)
    others = [other for key, other in plan.calls.items() if key != name]
    held = max(
        sum(x.static_bytes for x in others if gpu in x.span) for gpu in plan.calls[name].span
    )
    return peak - held if peak > 2 * held else None


def _lanes(plan: Plan, call: Call) -> int:
    """Return how many GPU pairs carry the weights to this call; zero if none are moved."""
    moves = (e for e in plan.timeline if e.call == call.name and e.end_us > e.start_us)
    source = next((event.moved_from for event in moves if event.moved_from), None)
    receivers = int(Layouts.of([plan.calls[call.name].layout]).lanes[0])
    return min(plan.calls[source].layout.gpus, receivers) if source else 0


def _with_moves(profile: Profile, moves: Sequence[tuple[Cluster, int, int, float]]) -> Profile:
    """Return the profile with a factor for the time that moving weights took on each device."""
    ratios: dict[str, list[float]] = {}
    for cluster, size, lanes, measured_s in moves:
        rates = move_rates(cluster, profile)
        predicted_s = rates.latency_s + size / lanes / rates.across_nodes_bytes_per_s
        ratios.setdefault(f"device:{cluster.device.name}", []).append(measured_s / predicted_s)
    # The exponent pulls toward the defaults, by as much as a quarter of a measurement would.
    factors = {
        scope: {"move_time": median(own) ** (len(own) / (len(own) + 0.25))}
        for scope, own in ratios.items()
    }
    return replace(profile, factors=merged(profile.factors, factors))
