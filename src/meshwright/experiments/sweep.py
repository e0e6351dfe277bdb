"""Sweeps: every point of a recipe's `sweep`, run once, and measured."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.rundir import RunDir
from meshwright.compile.jobs import main_role
from meshwright.experiments.sweeps.points import read_points
from meshwright.experiments.sweeps.series import Options, Point, Series, make_series
from meshwright.recipe.load import ParsedRecipe
from meshwright.runs.elsewhere import with_its_variables
from meshwright.runs.state import Status, read_statuses

if TYPE_CHECKING:
    from meshwright.measure.gate import GateResult
else:
    GateResult = Any  # `from_json` reads the annotations, and importing the gate is slow.

Verdicts = dict[RunDir, "GateResult"]


@dataclass(frozen=True)
class Row:
    """One point's line in the results: what was predicted and, once it has run, measured."""

    values: Mapping[str, Any]
    name: str
    run_dir: str
    queue: str | None
    nodes: int
    gpus: int | None = None
    state: str = "planned"
    """A run's state; `planned` in a dry run, `refused` if it is predicted not to fit."""
    job_id: str | None = None
    failure: Mapping[str, str] | None = None
    global_batch: int | None = None
    steps: int | None = None
    mean_step_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    tflops_per_gpu: float | None = None
    mfu: float | None = None
    peak_bytes: int | None = None
    last_loss: float | None = None
    last_reward: float | None = None
    last_eval_loss: float | None = None
    last_eval_reward: float | None = None
    best_eval_loss: float | None = None
    best_eval_reward: float | None = None
    efficiency: float | None = None
    """Throughput per GPU, over that of the comparable point with the fewest GPUs."""
    predicted_step_s: float | None = None
    predicted_samples_per_s: float | None = None
    predicted_tflops_per_gpu: float | None = None
    predicted_bytes: int | None = None
    memory_kind: str | None = None
    """What both `peak_bytes` and `predicted_bytes` count: reserved, allocated or resident."""
    predicted_efficiency: float | None = None
    elapsed_s: float | None = None

    @property
    def failed(self) -> bool:
        """Whether the job failed, its loss was NaN, or it failed its gate."""
        return self.failure is not None or self.state in ("failed", "cancelled", "lost")


@dataclass(frozen=True)
class SweepResult:
    name: str
    folder: Path
    rows: list[Row]
    verdicts: Verdicts = field(default_factory=dict)
    """The gate's verdict on each run that succeeded, if the recipe has a gate."""

    @property
    def succeeded(self) -> bool:
        return not any(row.failed for row in self.rows)

    def as_json(self) -> dict[str, Any]:
        points = [dict(vars(row)) for row in self.rows]
        return {"name": self.name, "folder": str(self.folder), "points": points}


def plan_sweep(source: ParsedRecipe, options: Options | None = None) -> Series:
    """Return a sweep's points, compiled and checked. Nothing is written."""
    options = options or Options()
    source = with_its_variables(source, login=not options.rehearsal)
    points = read_points(source)
    if points is None:
        remedy = "Add one, such as sweep: {grid: {cluster.nodes: [1, 2]}}, or use `mw run`."
        raise InputError("the recipe has no `sweep`", file=source.path, remedy=remedy)
    return make_series(source, points, "sweep", options)


def run_sweep(
    source: ParsedRecipe,
    options: Options | None = None,
    *,
    retry: bool = False,
    wait: bool = True,
    stop_on_failure: bool = False,
) -> SweepResult:
    """Run a recipe for each combination in its `sweep`, and return the results.

    What has run before is not repeated, unless it did not succeed and `retry` is set.
    """
    from meshwright.experiments.sweeps.runner import Runner

    options = options or Options()
    series = plan_sweep(source, options)
    if series.is_remote:
        from meshwright.experiments.sweeps.far_series import ask_far_side

        how = {"retry": retry, "wait": wait, "stop_on_failure": stop_on_failure}
        return ask_far_side(series, "run", SweepResult, **how)
    runner = Runner(
        series,
        options.notice,
        again=lambda status: retry and status.state != "succeeded",
        stops=lambda point, status: stop_on_failure and _row(point, status, {}).failed,
        wait=wait,
    )
    return sweep_result(series, runner.run())


def sweep_result(series: Series, statuses: Mapping[RunDir, Status] | None = None) -> SweepResult:
    """Return a row for every point, whatever became of it; without statuses, as planned."""
    verdicts: Verdicts = {}
    rows = [_row(point, (statuses or {}).get(point.run), verdicts) for point in series.points]
    return SweepResult(series.name, series.folder, _with_efficiency(rows), verdicts)


def current_result(series: Series) -> SweepResult:
    if series.is_remote:
        from meshwright.experiments.sweeps.far_series import ask_far_side

        return ask_far_side(series, "status", SweepResult)
    runs = [point.run for point in series.points]
    return sweep_result(series, dict(zip(runs, read_statuses(runs), strict=True)))


def _planned(point: Point) -> Row:
    row = Row(point.values, point.run.id, str(point.run.path), point.queue or None, point.nodes)
    if point.compiled is None:
        failure = {"kind": "does_not_fit", "evidence": point.refusal}
        return replace(row, state="refused", failure=failure)
    plan, batch = point.compiled.plan, point.resolved.recipe.batch
    gpus = len(point.compiled.split.role(main_role(point.resolved) or ""))
    global_batch = batch.global_batch or (batch.per_gpu or 0) * gpus or None
    row = replace(row, gpus=gpus, global_batch=global_batch)
    if not (plan and plan.flow):
        return row
    from meshwright.measure.work import Work

    work = Work.of(plan)
    samples_per_s = (work.global_batch or 0) / plan.iteration_s
    flops_per_s = work.flops_per_s(plan.iteration_s, samples_per_s * (work.mean_seq_len or 0))
    return replace(
        row,
        global_batch=work.global_batch,
        predicted_step_s=plan.iteration_s,
        predicted_samples_per_s=samples_per_s,
        predicted_tflops_per_gpu=flops_per_s and flops_per_s / gpus / 1e12,
        predicted_bytes=plan.fullest_bytes,
        memory_kind="reserved",
    )


def _row(point: Point, status: Status | None, verdicts: Verdicts) -> Row:
    """Return a point's row, and add the verdict of its gate to `verdicts`."""
    row = _planned(point)
    if status is None or point.compiled is None:
        return row
    row = replace(row, state=status.state, job_id=status.job_id, elapsed_s=status.elapsed_s)
    if status.state in ("created", "queued"):
        return row
    if status.state == "succeeded" and point.resolved.recipe.gate:
        row = replace(row, failure=_failed_gate(point.run, verdicts))
    if not any(path.stat().st_size for a in point.run.attempts() for path in a.logs().values()):
        if told := status.failure:
            return replace(row, failure={"kind": told.kind, "evidence": told.message})
        return row
    from meshwright.report.load import load_report

    report = load_report(point.run, status=status)
    summary = report.summary
    if report.memory:
        memory = report.memory[0]
        row = replace(row, predicted_bytes=memory.predicted_bytes, memory_kind=memory.kind)
    elif summary.reserved_bytes or summary.peak_bytes:
        row = replace(row, memory_kind="reserved" if summary.reserved_bytes else "allocated")
    names = (
        *("mean_step_s", "samples_per_s", "tokens_per_s", "tflops_per_gpu", "mfu", "last_loss"),
        *("last_reward", "last_eval_loss", "last_eval_reward"),
        *("best_eval_loss", "best_eval_reward"),
    )
    failure = summary.failure
    return replace(
        row,
        failure={"kind": failure.kind, "evidence": failure.evidence} if failure else row.failure,
        steps=summary.steps or None,
        global_batch=summary.global_batch or row.global_batch,
        peak_bytes=summary.reserved_bytes or summary.peak_bytes,
        **{name: getattr(summary, name) for name in names},
    )


def _failed_gate(run: RunDir, verdicts: Verdicts) -> dict[str, str] | None:
    from meshwright.report.gating import gate_run

    try:
        verdict = gate_run(run)
    except MeshwrightError as error:
        return {"kind": "gate", "evidence": error.message}
    if verdict is None:
        return None
    verdicts[run] = verdict
    failed = [f"{check.name}: {check.detail}" for check in verdict.checks if not check.passed]
    return {"kind": "gate", "evidence": "; ".join(failed)} if failed else None


def scaling_groups(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[int]]:
    """Group the indices of rows that differ only in GPU count, labelled by the values they share.

    A key that has one value at each GPU count, as a zipped one does, counts as part of the size.
    """
    gpus = {index: row["gpus"] for index, row in enumerate(rows) if row.get("gpus")}
    keys = dict.fromkeys(key for row in rows for key in row["values"])
    free = [
        key
        for key in keys
        if len({(n, str(rows[i]["values"].get(key))) for i, n in gpus.items()})
        > len(set(gpus.values()))
    ]
    groups = defaultdict(list)
    for index in sorted(gpus, key=gpus.__getitem__):
        groups[" ".join(f"{key}={rows[index]['values'].get(key)}" for key in free)].append(index)
    return {label: group for label, group in groups.items() if gpus[group[0]] != gpus[group[-1]]}


def _with_efficiency(rows: list[Row]) -> list[Row]:
    """Add the scaling efficiency: by FLOP/s where known, since the model may grow with the GPUs."""
    for group in scaling_groups([vars(row) for row in rows]).values():
        for target, prefix in (("efficiency", ""), ("predicted_efficiency", "predicted_")):
            good = [
                i for i in group if prefix or (rows[i].state == "succeeded" and not rows[i].failure)
            ]
            for name in ("tflops_per_gpu", "tokens_per_s", "samples_per_s"):
                rates = {
                    index: rate / (1 if name == "tflops_per_gpu" else rows[index].gpus or 1)
                    for index in good
                    if (rate := getattr(rows[index], prefix + name, None))
                }
                if rates:
                    base = next(iter(rates.values()))
                    for index, rate in rates.items():
                        rows[index] = replace(rows[index], **{target: rate / base})
                    break
    return rows
