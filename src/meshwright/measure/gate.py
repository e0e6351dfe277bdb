"""The regression gate: is a run slower, larger or different than its baseline, beyond noise?"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from meshwright.base.units import format_bytes, format_seconds
from meshwright.measure.clock import describe_jumps
from meshwright.measure.evaluation import SIGNS
from meshwright.measure.metrics import Summary
from meshwright.measure.warmup import MAD_TO_STDEV

_CONFIDENCE = 1.645
"""In standard errors, so that a run exactly at the tolerance passes 95% of the time."""
_LOSS_WINDOW = 5


@dataclass(frozen=True)
class Limits:
    """How much worse than the baseline a run may be, as fractions of the baseline's value."""

    step_time: float = 0.05
    memory: float = 0.10
    loss: float | None = None
    """In either direction. None leaves the loss's value unchecked."""
    min_steps: int | None = None
    """By default half of the baseline's, from 5 to 50, and never more than it has."""
    evaluation: float | None = None
    """For the last `eval_loss` or `eval_reward`. None leaves it unchecked."""


@dataclass(frozen=True)
class MeasuredRun:
    """The figures of a run or a baseline that the gate compares."""

    name: str
    summary: Summary
    losses: Sequence[tuple[int, float]] = ()
    """Pairs of a step and its loss."""
    state: str | None = None
    """None for a bare log."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """The revision of each asset."""


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    run: str = "-"
    baseline: str = "-"
    detail: str = ""
    change: float | None = None


@dataclass(frozen=True)
class GateResult:
    run: str
    baseline: str
    checks: Sequence[Check]
    notes: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def judge(run: MeasuredRun, baseline: MeasuredRun, limits: Limits | None = None) -> GateResult:
    limits = limits or Limits()
    new, old = run.summary, baseline.summary
    checks = [_outcome(run, old), _steps(new, old, limits.min_steps)]
    if old.mean_step_s:
        checks.append(_step_time(new, old, limits.step_time))
    elif old.tokens_per_gpu_s or old.samples_per_s:
        checks.append(_rate(new, old, limits.step_time))
    checks += _memory(new, old, limits.memory)
    if old.last_loss is not None and new.last_loss is None:
        checks.append(_missing("loss", f"{old.last_loss:.4g}"))
    elif limits.loss is not None:
        checks.append(_loss(run, baseline, limits.loss))
    if limits.evaluation is not None:
        checks.append(_evaluation(new, old, limits.evaluation))
    return GateResult(run.name, baseline.name, checks, list(_notes(run, baseline)))


def _missing(name: str, baseline: str) -> Check:
    return Check(name, False, baseline=baseline, detail="the baseline has it and the run does not")


def _outcome(run: MeasuredRun, old: Summary) -> Check:
    new = run.summary
    if new.failure:
        return Check("outcome", False, new.failure.kind, detail=new.failure.evidence)
    if run.state not in (None, "succeeded"):
        return Check("outcome", False, run.state or "", detail=new.incomplete or "")
    if new.incomplete:
        return Check("outcome", False, "incomplete", detail=new.incomplete)
    if new.nan_steps > old.nan_steps:
        detail = f"{new.nan_steps:,} records had a NaN, against {old.nan_steps:,} in the baseline"
        return Check("outcome", False, "nan_loss", detail=detail)
    return Check("outcome", True, run.state or "no failure")


def _steps(new: Summary, old: Summary, least: int | None) -> Check:
    if least is None:
        least = min(old.steps, max(5, min(old.steps // 2, 50))) or 2
    detail = f"at least {least:,}"
    if new.steps and not new.used_steps:
        detail = "none is left after the warm-up"
    enough = new.steps >= least and new.used_steps > 0
    return Check("steps", enough, f"{new.steps:,}", f"{old.steps:,}" if old.steps else "-", detail)


def _step_time(new: Summary, old: Summary, tolerance: float) -> Check:
    before = format_seconds(old.mean_step_s or 0)
    if not (new.mean_step_s and old.mean_step_s):
        return _missing("step time", before)
    ratio, unit = new.mean_step_s / old.mean_step_s, ""
    resized = new.global_batch != old.global_batch or new.batches or old.batches
    batches_known = new.global_batch and old.global_batch
    if resized and batches_known and new.samples_per_s and old.samples_per_s:
        ratio, unit = old.samples_per_s / new.samples_per_s, " per sample"
    error = ratio * math.hypot(_relative_error(new), _relative_error(old))
    # Capped, or a run could pass by being erratic.
    noise = min(_CONFIDENCE * error, max(tolerance, 0.05))
    detail = f"{ratio - 1:+.1%}{unit}; the limit is {tolerance:+.1%}, plus {noise:.1%} for noise"
    passed = ratio - 1 <= tolerance + noise + 1e-9
    return Check("step time", passed, format_seconds(new.mean_step_s), before, detail, ratio - 1)


def _relative_error(summary: Summary) -> float:
    if not (summary.stdev_step_s and summary.mean_step_s and summary.timed_steps):
        return 0.0
    return summary.stdev_step_s / summary.mean_step_s / math.sqrt(summary.timed_steps)


def _rate(new: Summary, old: Summary, tolerance: float) -> Check:
    """Compare throughput instead of step time, for engines that print only a rate."""
    name = "tokens_per_gpu_s" if old.tokens_per_gpu_s else "samples_per_s"
    now, before = getattr(new, name), getattr(old, name)
    if not now:
        return _missing("throughput", f"{before:,.1f}")
    change = before / now - 1
    detail = f"{change:+.1%} in time; the limit is {tolerance:+.1%}"
    return Check("throughput", change <= tolerance, f"{now:,.1f}", f"{before:,.1f}", detail, change)


def _memory(new: Summary, old: Summary, tolerance: float) -> Iterator[Check]:
    for name, key in (("peak memory", "peak_bytes"), ("reserved memory", "reserved_bytes")):
        now, before = getattr(new, key), getattr(old, key)
        if before and not now:
            yield _missing(name, format_bytes(before))
        elif before:
            change = now / before - 1
            detail = f"{change:+.1%}; the limit is {tolerance:+.1%}"
            passed = change <= tolerance + 1e-9
            yield Check(name, passed, format_bytes(now), format_bytes(before), detail, change)


def _loss(run: MeasuredRun, baseline: MeasuredRun, tolerance: float) -> Check:
    """Compare the curves at the steps that both have, a few steps at a time."""
    ours = dict(run.losses)
    shared = [(step, ours[step], loss) for step, loss in baseline.losses if step in ours]
    if not shared:
        return Check("loss", False, detail="the run and the baseline have no step's loss in common")
    steps, now, before = np.array(shared).T
    width = max(1, min(_LOSS_WINDOW, len(shared) // 4))

    def smooth(values: np.ndarray) -> np.ndarray:
        return np.convolve(values, np.ones(width) / width, "valid")

    scale = smooth(np.abs(before)).clip(1e-12)
    change = smooth(now - before) / scale
    # Different batches make the difference jump from step to step; a real change drifts.
    jumps = np.abs(np.diff(now - before))
    spread = MAD_TO_STDEV * np.median(jumps) / math.sqrt(2) if len(jumps) >= 8 else 0.0
    noise = 4 * spread / math.sqrt(width) / scale
    worst = int((np.abs(change) - noise).argmax())
    span = f"{steps[worst]:.0f}"
    if width > 1:
        span += f" to {steps[worst + width - 1]:.0f}"
    detail = (
        f"{change[worst]:+.2%} at step {span}; the limit is {tolerance:.2%} either way, "
        f"plus {noise[worst]:.2%} for noise"
    )
    passed = bool(abs(change[worst]) <= tolerance + noise[worst] + 1e-12)
    run_loss, baseline_loss = (f"{smooth(curve)[worst]:.4g}" for curve in (now, before))
    return Check("loss", passed, run_loss, baseline_loss, detail, float(change[worst]))


def _evaluation(new: Summary, old: Summary, tolerance: float) -> Check:
    """Compare the last evaluations. Only a worse one fails."""
    figure = next((name for name in SIGNS if getattr(old, f"last_{name}") is not None), None)
    if figure is None:
        return Check("evaluation", False, detail="the baseline has no eval_loss or eval_reward")
    name = figure.replace("_", " ")
    now, before = (getattr(each, f"last_{figure}") for each in (new, old))
    if now is None or figure not in (new.evaluations or [{figure: now}])[-1]:
        return _missing(name, f"{before:.4g}")
    worse_by = SIGNS[figure] * (before - now)
    change = (now - before) / abs(before) if before else None
    detail = f"{now - before:+.4g}" if change is None else f"{change:+.1%}"
    detail += f"; the limit is {-SIGNS[figure] * tolerance:+.1%}"
    passed = worse_by <= tolerance * abs(before) + 1e-12
    return Check(name, passed, f"{now:.4g}", f"{before:.4g}", detail, change)


def _notes(run: MeasuredRun, baseline: MeasuredRun) -> Iterator[str]:
    for name, sample in (("the run", run), ("the baseline", baseline)):
        if jumps := sample.summary.clock_jumps:
            yield describe_jumps(jumps, f"The timestamps of {name}")
    for name in sorted({*run.revisions, *baseline.revisions}):
        now, before = (each.revisions.get(name, "none") for each in (run, baseline))
        if now != before and run.revisions and baseline.revisions:
            yield f"The asset {name} is at revision {now}; the baseline used {before}."
    sizes = {"global_batch": "batch", "seq_len": "sequence length", "gpus": "GPU count"}
    for key, name in sizes.items():
        now, before = getattr(run.summary, key), getattr(baseline.summary, key)
        if now and before and now != before:
            yield f"The {name} is {now}; the baseline's was {before}."
