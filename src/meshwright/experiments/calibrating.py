"""Calibration from run directories and tables of runs."""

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
from meshwright.experiments.calibration.least_squares import merged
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
    """What was measured in one run or one table of runs."""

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
) -> Calibration:
    """Calibrate on runs and CSV files, from the profile `start`. Unusable runs are skipped."""
    measured, skipped = [], []
    for source in sources:
        if not isinstance(source, RunDir) and (Path(source).exists() and not Path(source).is_dir()):
            table = read_run_table(Path(source))
            measured.append(Measurements(table.observations, rl_runs=table.rl_runs))
            for text in table.notices:
                notice(f"{source}: {text}")
            continue
        if str(source).lower().endswith(".csv"):
            raise InputError("no such file", file=str(source))
        try:
            measured.append(
                measurements_of(source if isinstance(source, RunDir) else find_run(source))
            )
        except UnusableRun as error:
            skipped.append(error)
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
        timed = {"step_s": summary.median_step_s}
        return Measurements(
            [], rl_runs=[RLRun(run.id, flow, cluster, plan.calls, framework, timed)]
        )
    planned = {
        call.name: Observation(run.id, call, cluster, plan.calls[call.name].layout, framework)
        for call in flow.calls
    }
    if not summary.mean_step_s:
        died = summary.failure and summary.failure.kind == "device_oom"
        # A capped device, or one that several calls share, says nothing about one call's limit.
        if died and len(planned) == 1 and not report.memory_capped:
            return Measurements([replace(row, ran=False) for row in planned.values()])
        raise UnusableRun("it has no timed step after its warm-up", file=run.path)
    if len(planned) > 1:
        return _by_call(report, plan, flow, planned)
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
        # An engine that times only whole iterations is taken to be off by as much in every call.
        ratio = (summary.median_step_s or 0) / plan.iteration_s
        times = {name: ratio * placement.time_us / 1e6 for name, placement in plan.calls.items()}
        return Measurements(
            [replace(row, ran=True, time_s=times[name]) for name, row in planned.items()]
        )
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
