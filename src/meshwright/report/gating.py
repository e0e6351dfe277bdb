"""Gating: comparing a run or log with a baseline, and saving and loading baselines."""

import math
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.base.errors import InputError, unknown
from meshwright.base.files import read_document, read_json, write_document
from meshwright.base.json_types import from_json
from meshwright.base.rundir import RunDir
from meshwright.measure.failure import Diagnosis
from meshwright.measure.gate import GateResult, Limits, MeasuredRun, judge
from meshwright.measure.metrics import Steps, Summary
from meshwright.report.load import FORMAT, Report, load_report, require_content

_SAVE_ANOTHER = "Save one from a good run: mw gate RUN --save FILE"
_LOSSES_KEPT = 1000
"""A baseline keeps this many losses from its start, and as many from its end."""


def gate_report(
    report: Report, baseline: str | Path, limits: Limits | None = None, **options: Any
) -> GateResult:
    """Compare a report with a run, a log, or a saved baseline. The options are `load_report`'s."""
    old = load_baseline(baseline, which=report.which, **options)
    wanted = np.array([step for step, _ in old.losses])
    return judge(_sample(report, wanted), old, limits)


def gate_run(run: RunDir) -> GateResult | None:
    """Apply the gate of a run's recipe, or return None if it has none."""
    stated = recipe_gate(run)
    if stated is None:
        return None
    baseline, limits, which = stated
    report = load_report(run, which=which)
    return gate_report(report, baseline, limits, dialect=report.own_pattern)


def recipe_gate(run: RunDir) -> tuple[Path, Limits, Steps] | None:
    """Return the baseline and limits that a run's recipe sets."""
    from meshwright.compile.measuring import baseline_path
    from meshwright.recipe.stored import recipe_with_assets
    from meshwright.runs.progress import record_of

    record = record_of(run)
    if not record["recipe"].get("gate"):
        return None
    resolved = recipe_with_assets(record)
    gate = resolved.recipe.gate
    if gate is None:
        return None
    limits = Limits(gate.step_time, gate.memory, gate.loss, gate.min_steps, gate.evaluation)
    return baseline_path(resolved, run), limits, Steps(gate.warmup, last_step=gate.last_step)


def _sample(report: Report, wanted: np.ndarray | None = None) -> MeasuredRun:
    """Return what the gate compares, with the losses at the `wanted` steps or at both ends."""
    losses = []
    if records := report.log.records:
        steps = records.columns.take(np.isfinite(records.columns.get("loss")))
        if wanted is None:
            index = np.arange(len(steps))
            steps = steps.take((index < _LOSSES_KEPT) | (index >= len(steps) - _LOSSES_KEPT))
        else:
            steps = steps.take(np.isin(steps["step"], wanted))
        losses = list(
            zip(steps["step"].astype(int).tolist(), steps.get("loss").tolist(), strict=True)
        )
    return MeasuredRun(report.name, report.summary, losses, report.state, report.revisions)


def save_baseline(report: Report, path: Path) -> None:
    require_content(report)
    sample = _sample(report)
    _require_usable_baseline(sample)
    if path.exists() and not _holds_baseline(path):
        raise InputError(
            "it exists and is not a baseline", file=path, remedy="Choose another name."
        )
    body = {
        key: value for key, value in report.as_json().items() if key not in ("format", "run_dir")
    }
    write_document(
        path, FORMAT, body | {"losses": {str(step): loss for step, loss in sample.losses}}
    )


def load_baseline(source: str | Path, **options: Any) -> MeasuredRun:
    if _is_json(Path(source)):
        sample = _read_baseline(Path(source))
    else:
        report = load_report(source, **options)
        require_content(report)
        sample = _sample(report)
    _require_usable_baseline(sample)
    return sample


def _holds_baseline(path: Path) -> bool:
    """Whether `--save` may replace a file: a saved or typed baseline, or an empty file."""
    if not (path.is_file() and _is_json(path)):
        return False
    with suppress(InputError):
        if read_json(path).keys() & {"mean_step_s", "median_step_s", "peak_bytes"}:
            return True
    return _starts_as_report(path) or not path.stat().st_size


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json" or (path.is_file() and _starts_as_report(path))


def _starts_as_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"report/' in file.read(64)


def _read_baseline(path: Path) -> MeasuredRun:
    """Read what `--save` or `mw report --json` wrote, or a few of its keys typed by hand."""
    body = read_document(path, FORMAT, remedy=_SAVE_ANOTHER, by_hand=True)
    if "format" not in read_json(path):
        _refuse_misspelt_figures(body, path)
    figures = {f.name: body[f.name] for f in fields(Summary) if body.get(f.name) is not None}
    try:
        for name, value in figures.items():
            if name.endswith(("_s", "_bytes", "steps", "_step", "_loss", "_reward", "_batch")):
                number = _check_number(name, value)
                whole = name.endswith(("_bytes", "steps", "_step", "_batch"))
                figures[name] = round(number) if whole else number
        losses = [
            (int(step), _check_number("losses", x)) for step, x in body.get("losses", {}).items()
        ]
        figures["clock_jumps"] = {
            step: float(seconds) for step, seconds in figures.get("clock_jumps", {}).items()
        }
        figures.pop("eval_decline", None)  # The gate does not compare it.
        if "failure" in figures:
            figures["failure"] = from_json(Diagnosis, figures["failure"])
        revisions = dict(body.get("revisions", {}))
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"not a baseline: {error}", file=path, remedy=_SAVE_ANOTHER) from None
    summary = Summary(**figures)
    if not losses and summary.last_step is not None and summary.last_loss is not None:
        losses = [(summary.last_step, summary.last_loss)]
    return MeasuredRun(str(path), summary, sorted(losses), body.get("state"), revisions)


def _refuse_misspelt_figures(body: dict[str, Any], path: Path) -> None:
    """Refuse a typed number that no check would use, so that the gate would pass without it."""
    names = [f.name for f in fields(Summary)]
    for name, value in body.items():
        if name not in names and type(value) in (int, float):
            raise unknown("figure", name, names, file=path)


def _check_number(name: str, value: Any) -> float:
    signed = "loss" in name or "reward" in name
    if type(value) not in (int, float) or not math.isfinite(value) or (value < 0 and not signed):
        raise ValueError(f"{name} is {value!r}, where a number should stand")
    return float(value)


def _require_usable_baseline(sample: MeasuredRun) -> None:
    summary, remedy = sample.summary, _SAVE_ANOTHER
    if summary.failure or sample.state not in (None, "succeeded"):
        what = summary.failure.kind if summary.failure else sample.state
        raise InputError(
            f"a baseline must have succeeded; this is {what}", file=sample.name, remedy=remedy
        )
    if summary.incomplete:
        raise InputError(
            f"a baseline must be complete, but {summary.incomplete}",
            file=sample.name,
            remedy="Use a whole log or, if the job was meant to end there, give --last-step N.",
        )
    rates = summary.mean_step_s or summary.tokens_per_gpu_s or summary.samples_per_s
    evaluated = summary.last_eval_loss is not None or summary.last_eval_reward is not None
    if not (rates or summary.peak_bytes or summary.reserved_bytes or sample.losses or evaluated):
        raise InputError("it has no step time, memory or loss", file=sample.name, remedy=remedy)
