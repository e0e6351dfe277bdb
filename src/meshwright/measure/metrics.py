"""The summary of a log: warm-up, step times, throughput, memory and loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from meshwright.measure.anomalies import find_loss_spikes, find_slowdown
from meshwright.measure.columns import Columns, Floats
from meshwright.measure.ending import Ending, find_ending
from meshwright.measure.evaluation import (
    Decline,
    best_row,
    figure_of,
    find_decline,
    listed,
    part_columns,
)
from meshwright.measure.failure import Diagnosis
from meshwright.measure.goodput import divide_time
from meshwright.measure.log import Log
from meshwright.measure.pauses import PAUSES
from meshwright.measure.phases import combined_lengths, find_bottleneck, mean_phases
from meshwright.measure.records import Records, tokens_of
from meshwright.measure.warmup import MAX_WARMUP, warmup_count
from meshwright.measure.work import Work

_MAX_LISTED = 32
SLOW_RANK = 1.1
"""A rank is slow from this multiple of the median rank's step time."""


@dataclass(frozen=True)
class Steps:
    """Which records to measure. By default all but the warm-up, which is found from their times."""

    warmup: int | None = None
    """How many records to leave out, at the start and after each restart."""
    window: tuple[float, float] | None = None
    """The first and last step number."""
    last_step: int | None = None
    """Where the job was meant to end, if that is not where its log says."""


@dataclass(frozen=True)
class Summary:
    """The figures of one log. None means that the log does not give the figure."""

    dialect: str | None = None
    steps: int = 0
    """Distinct records, warm-up included."""
    first_step: int | None = None
    last_step: int | None = None
    planned_last_step: int | None = None
    """The step with which, by its own log, the job was to end."""
    incomplete: str | None = None
    """How the log is cut short, if it is."""
    restarts: int = 0
    used_steps: int = 0
    used_first_step: int | None = None
    used_last_step: int | None = None
    timed_steps: int = 0
    """Those of the used records that have a time."""
    time_source: str | None = None
    mean_step_s: float | None = None
    """Without validation and saving, like the other step times."""
    gross_step_s: float | None = None
    """The mean of the step times as the engine gives them, with any validation and saving."""
    median_step_s: float | None = None
    p95_step_s: float | None = None
    stdev_step_s: float | None = None
    min_step_s: float | None = None
    max_step_s: float | None = None
    clock_jumps: Mapping[str, float] = field(default_factory=dict)
    """By step, the seconds by which the timestamps jumped. Those records have no time."""
    global_batch: int | None = None
    """That of the last record used."""
    seq_len: int | None = None
    gpus: int | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    tokens_per_gpu_s: float | None = None
    tflops_per_gpu: float | None = None
    mfu: float | None = None
    impossible_mfu: float | None = None
    """Set instead of `mfu` if that exceeds 100%, which means the model or device is wrong."""
    engine_tflops_per_gpu: float | None = None
    """The engine's own figure, by its own count of FLOPs."""
    engine_mfu: float | None = None
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    device_used_bytes: int | None = None
    """The reserved memory with what lies outside the allocator, such as NCCL's buffers."""
    device_total_bytes: int | None = None
    first_loss: float | None = None
    last_loss: float | None = None
    first_reward: float | None = None
    last_reward: float | None = None
    reward_parts: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The `first` and `last` value of each reward function, and of each metric that one logs."""
    last_eval_loss: float | None = None
    last_eval_reward: float | None = None
    best_eval_loss: float | None = None
    best_eval_reward: float | None = None
    best_eval_step: int | None = None
    evaluations: Sequence[Mapping[str, float]] = ()
    """Each evaluation on held-out data, with its `step`."""
    eval_decline: Decline | None = None
    nan_steps: int = 0
    batches: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Where the batch size changes: the `steps` and `mean_step_s` at each size."""
    slow_ranks: Mapping[str, float] = field(default_factory=dict)
    """Their step time over the median rank's."""
    failure: Diagnosis | None = None
    phases: Mapping[str, float | None] = field(default_factory=dict)
    """In RL, the mean seconds of each phase of a step."""
    generate_includes_sync: bool = False
    logprob_includes_reference: bool = False
    bottleneck: str | None = None
    """The phase that holds an RL step back most, such as `generate`."""
    lengths: Mapping[str, float] = field(default_factory=dict)
    """In RL, the lengths of prompts and responses in tokens, and the share that hit the cap."""
    pauses: Mapping[str, float] = field(default_factory=dict)
    """The total `validation_s` and `save_s` that the log times among the records used."""
    goodput: float | None = None
    """The share of the whole job's time that went into steps that count, whatever the window."""
    time_spent: Mapping[str, float] = field(default_factory=dict)
    """The seconds in those steps, and in start-up, saving, lost steps, hangs and so on."""
    loss_spikes: Sequence[Mapping[str, float | None]] = ()
    slowdown: Mapping[str, float] = field(default_factory=dict)


def timed_phases(summary: Summary) -> dict[tuple[str, ...], float]:
    """Return the seconds of each of an RL log's timers, by the phases of our estimate in it."""
    times = {name: seconds for name, seconds in summary.phases.items() if seconds}
    if times.get("generate_s") == times.get("wait_s"):
        times.pop("generate_s", None)  # The trainer's wait says nothing of the rollout's own time.
    also = {
        "generate_s": ("sync_s",) if summary.generate_includes_sync else (),
        "logprob_s": ("reference_s",) if summary.logprob_includes_reference else (),
    }
    return {(name, *also.get(name, ())): seconds for name, seconds in times.items()}


def used_rows(records: Records, which: Steps) -> NDArray[np.bool_]:
    steps = records.columns
    used = np.ones(len(steps), bool)
    if which.window:
        used = (steps["step"] >= which.window[0]) & (steps["step"] <= which.window[1])
        if which.warmup is None:
            return used
    starts = [0, *records.restarted.tolist()]
    for start, end in zip(starts, [*starts[1:], len(steps)], strict=True):
        count = which.warmup
        if count is None:
            count = warmup_count(steps.take(slice(start, min(end, start + 5 * MAX_WARMUP))))
            if 1 < len(starts) < len(steps):
                count = max(count, 1)
        used[start : min(start + count, end)] = False
    return used


def summarise(log: Log, which: Steps | None = None, work: Work | None = None) -> Summary:
    records, which = log.records, which or Steps()
    if records is None or log.dialect is None:
        return Summary(incomplete=_incomplete(log, Ending(), which), failure=log.failure)
    steps, mask = records.columns, used_rows(records, which)
    used = steps.take(_compact(mask))
    numbers = steps["step"] if records.numbered else np.empty(0)
    used_numbers = used["step"] if records.numbered else np.empty(0)
    loss, reward = steps.known("loss"), steps.known("reward")
    ending = find_ending(log.dialect, records)
    spent = divide_time(records, log.attempts, log.began_s)
    summary = Summary(
        dialect=log.dialect.name,
        steps=len(steps),
        first_step=_whole(numbers[:1]),
        last_step=_whole(numbers),
        planned_last_step=ending.stated,
        incomplete=_incomplete(log, ending, which),
        restarts=len(records.restart_positions),
        used_steps=len(used),
        used_first_step=_whole(used_numbers[:1]),
        used_last_step=_whole(used_numbers),
        time_source=records.time_source or None,
        clock_jumps={str(step): s for step, s in list(records.clock_jumps.items())[:_MAX_LISTED]},
        global_batch=_whole(used.known("global_batch")) or _whole(steps.known("global_batch")),
        seq_len=_whole(steps.known("seq_len")),
        gpus=_whole(steps.known("gpus")),
        engine_tflops_per_gpu=_rate(used, "tflops"),
        engine_mfu=_rate(used, "mfu"),
        peak_bytes=_peak(steps, "peak_bytes"),
        reserved_bytes=_peak(steps, "reserved_bytes"),
        device_used_bytes=_peak(steps, "device_used_bytes"),
        device_total_bytes=_peak(steps, "device_total_bytes"),
        first_loss=_last(loss[:1]),
        last_loss=_last(loss),
        first_reward=_last(reward[:1]),
        last_reward=_last(reward),
        nan_steps=int((np.isinf(steps.get("loss")) | (steps.get("nans") > 0)).sum()),
        batches=_batches(used),
        slow_ranks=_slow_ranks(log.rank_s),
        failure=log.failure,
        goodput=spent["steps_s"] / sum(spent.values()) if spent else None,
        time_spent=spent,
        loss_spikes=find_loss_spikes(steps),
        slowdown=find_slowdown(used),
    )
    summary = _with_evaluations(_with_phases(_with_times(summary, used), used), records)
    return _with_throughput(summary, used, work or Work())


def _with_evaluations(summary: Summary, records: Records) -> Summary:
    steps, evaluations = records.columns, records.evaluations
    parts = {
        name: {"first": float(values[0]), "last": float(values[-1])}
        for name in part_columns(steps)
        if len(values := steps.known(name))
    }
    summary = replace(summary, reward_parts=parts, evaluations=listed(evaluations))
    if not (figure := figure_of(evaluations)):
        return summary
    best = evaluations.take(np.array([best_row(evaluations, figure)]))
    return replace(
        summary,
        last_eval_loss=_last(evaluations.known("eval_loss")),
        last_eval_reward=_last(evaluations.known("eval_reward")),
        best_eval_loss=_last(best.known("eval_loss")),
        best_eval_reward=_last(best.known("eval_reward")),
        best_eval_step=_whole(best["step"]),
        eval_decline=find_decline(evaluations, steps),
    )


def _with_phases(summary: Summary, used: Columns) -> Summary:
    phases = mean_phases(used)
    return replace(
        summary,
        phases=phases,
        generate_includes_sync="generate_includes_sync" in used,
        logprob_includes_reference="logprob_includes_reference" in used,
        bottleneck=find_bottleneck(phases, summary.mean_step_s),
        lengths=combined_lengths(used),
        pauses={name: total for name in PAUSES if (total := float(used.known(name).sum()))},
    )


def _incomplete(log: Log, ending: Ending, which: Steps) -> str | None:
    if log.damaged:
        return "the compressed file is cut short or damaged"
    if which.last_step is None and which.window and which.window[1] <= (ending.reached or -1):
        return None  # All that was asked for is there.
    torn = "the log ends in the middle of a step's line" if log.torn else None
    return ending.why_incomplete(which.last_step) or torn


def _compact(mask: NDArray[np.bool_]) -> NDArray[np.bool_] | slice:
    """Return a contiguous mask as a slice, so that indexing copies nothing."""
    first, count = int(mask.argmax()), int(mask.sum())
    return slice(first, first + count) if mask[first : first + count].all() else mask


def _with_times(summary: Summary, used: Columns) -> Summary:
    times = used.known("step_s")
    if not len(times):
        return summary
    covers = used["covers"][np.isfinite(used["step_s"])] if "covers" in used else None
    gross = used.known("gross_step_s")
    median, p95 = np.percentile(times, [50, 95]).tolist()
    return replace(
        summary,
        timed_steps=len(times),
        mean_step_s=float(np.average(times, weights=covers)),
        gross_step_s=float(np.average(gross if len(gross) else times, weights=covers)),
        median_step_s=median,
        p95_step_s=p95,
        stdev_step_s=float((times - median).std(ddof=1)) if len(times) > 1 else None,
        min_step_s=float(times.min()),
        max_step_s=float(times.max()),
    )


def _with_throughput(summary: Summary, used: Columns, work: Work) -> Summary:
    gpus = summary.gpus
    per_gpu = _rate(used, "tokens_per_gpu_s")
    tokens_per_s = _per_second(tokens_of(used), used) or _rate(used, "tokens_per_s")
    tokens_per_s = tokens_per_s or (per_gpu * gpus if per_gpu and gpus else None)
    per_gpu = tokens_per_s / gpus if tokens_per_s and gpus else per_gpu
    work = replace(work, seq_len=summary.seq_len, global_batch=summary.global_batch, gpus=gpus or 1)
    samples_per_s = _per_second(used.get("global_batch"), used) or _rate(used, "samples_per_s")
    # Without the GPU count, a printed rate per GPU still gives the figures per GPU.
    flops_per_s = work.flops_per_s(summary.mean_step_s, tokens_per_s if gpus else per_gpu)
    summary = replace(
        summary, samples_per_s=samples_per_s, tokens_per_s=tokens_per_s, tokens_per_gpu_s=per_gpu
    )
    if (mfu := work.mfu(flops_per_s)) and mfu > 1:
        return replace(summary, impossible_mfu=mfu)
    tflops_per_gpu = flops_per_s / (gpus or 1) / 1e12 if flops_per_s else None
    return replace(summary, tflops_per_gpu=tflops_per_gpu, mfu=mfu)


def _per_second(amounts: Floats, steps: Columns) -> float | None:
    """Return total amount over total time, which stays right if the batch size changes."""
    times = steps.get("step_s")
    if "covers" in steps:
        amounts, times = amounts * steps["covers"], times * steps["covers"]
    both = np.isfinite(amounts) & np.isfinite(times)
    return float(amounts.sum(where=both) / times.sum(where=both)) if both.any() else None


def _rate(steps: Columns, name: str) -> float | None:
    """Return the harmonic mean of a printed rate, which is its mean over time."""
    rates = steps.known(name)
    rates = rates[rates > 0]
    return float(1 / np.mean(1 / rates)) if len(rates) else None


def _batches(steps: Columns) -> dict[str, dict[str, float]]:
    sizes = steps.known("global_batch")
    if not len(sizes) or sizes.min() == sizes.max():
        return {}
    timed = steps.take(np.isfinite(steps.get("step_s")) & np.isfinite(steps["global_batch"]))
    sizes, index, counts = np.unique(timed["global_batch"], return_inverse=True, return_counts=True)
    means = np.bincount(index, timed.get("step_s")) / counts
    rows = list(zip(sizes, counts.tolist(), means.tolist(), strict=True))[-_MAX_LISTED:]
    return {f"{size:.0f}": {"steps": count, "mean_step_s": mean} for size, count, mean in rows}


def _slow_ranks(rank_s: Mapping[int, float]) -> dict[str, float]:
    usual = sorted(rank_s.values())[(len(rank_s) - 1) // 2] if rank_s else 0
    ratios = ((time / usual, rank) for rank, time in rank_s.items() if usual > 0)
    slow = sorted(ratios, reverse=True)
    return {str(rank): ratio for ratio, rank in slow[:_MAX_LISTED] if ratio >= SLOW_RANK}


def _last(values: Floats) -> float | None:
    return float(values[-1]) if len(values) else None


def _whole(values: Floats) -> int | None:
    return round(values[-1]) if len(values) and math.isfinite(values[-1]) else None


def _peak(steps: Columns, name: str) -> int | None:
    return round(steps.known(name).max(initial=0)) or None
