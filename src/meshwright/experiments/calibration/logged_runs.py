"""What a log measured, set beside the job that its own settings describe."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.engines.reading.logs import read_logged_settings
from meshwright.experiments.calibration.rl_runs import MEASURED_TIMES, RLRun
from meshwright.measure.metrics import Summary
from meshwright.runs.logged_device import logged_device
from meshwright.runs.user_jobs.reading import read_job
from meshwright.runs.user_jobs.user_job import UserJob
from meshwright.spec.flow import Flow


def job_to_calibrate(
    path: Path, summary: Summary, flags: Mapping[str, Any], notice: Callable[[str], None]
) -> UserJob:
    """Return a log's job. Its device must be certain, since the factors are stored under it."""
    found = read_job(path, **flags)
    if found.fault:
        raise found.fault
    if not flags.get("device"):
        device = logged_device(read_logged_settings(path), summary, found.job.model)
        if device is None:
            remedy = "Give --device, such as --device h100."
            raise InputError("the log does not show its kind of GPU", file=path, remedy=remedy)
        notice(f"{path}: {device[1]}")
    return found


def with_measured_phases(run: RLRun, summary: Summary) -> RLRun:
    """Return an RL run with the step and the phases that its log timed."""
    times = {**summary.phases, "step_s": summary.mean_step_s}
    if times.get("generate_s") == times.get("wait_s"):
        times["generate_s"] = None  # The trainer's wait says nothing of the rollout's own time.
    return replace(
        run,
        measured={name: time for name in MEASURED_TIMES if (time := times.get(name))},
        generate_includes_sync=summary.generate_includes_sync,
        logprob_includes_reference=summary.logprob_includes_reference,
    )


def with_measured_lengths(flow: Flow, summary: Summary) -> Flow:
    """Return a planned flow with the mean lengths that its run turned out to have."""
    calls = []
    for call in flow.calls:
        caps = {"prompt": call.seq_len - call.response_len, "response": call.response_len}
        changes: dict[str, Any] = {}
        for part, cap in caps.items():
            if call.response_len and (mean := round(summary.lengths.get(f"mean_{part}_len", 0))):
                changes |= {f"mean_{part}_len": min(mean, cap), f"{part}_quantiles": ""}
        calls.append(replace(call, **changes, mean_seq_len=0) if changes else call)
    return replace(flow, calls=tuple(calls))
