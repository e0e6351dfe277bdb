"""`advise_job`: reading a job, with its log if it has one, and finding what to change."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.experiments.advice.advisor import Advisor
from meshwright.experiments.advice.job_advice import JobAdvice
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.reading import read_with_flags
from meshwright.runs.user_jobs.user_job import RequestAsWritten, UserJob
from meshwright.spec.cluster import Device
from meshwright.spec.devices import match_device
from meshwright.spec.layout import Pin

if TYPE_CHECKING:
    from meshwright.measure.metrics import Summary
    from meshwright.report.load import Report

Source = str | Path | Sequence[str]


def advise_job(source: Source, **flags: Any) -> JobAdvice:
    """Return the fewest changes to a job's settings that give nearly all of the possible gain.

    It takes what `read_job` takes. Keys of a layout, such as `tp=4`, are values that the advised
    job must have.
    """
    on_top = JobFlags.of(**flags)
    return advise_with_flags(source, on_top, read_with_flags(source, on_top))


def advise_with_flags(source: Source, flags: JobFlags, user_job: UserJob) -> JobAdvice:
    """Return the advice for `user_job`, which is `source` read with these flags."""
    if not isinstance(user_job.request, RequestAsWritten):
        remedy = "Plan it with `Request.plan`, or `mw plan`."
        raise InputError(
            "this recipe leaves its layout to the planner", file=user_job.place, remedy=remedy
        )
    cluster = user_job.job.cluster
    if "gpus" in user_job.assumed and not flags.gpus and cluster.nodes > 1:
        # The count was taken from the layout, and must not change with it.
        flags = replace(flags, gpus=cluster.gpus)
        user_job = replace(read_with_flags(source, flags), assumed=user_job.assumed)
    if flags.all_pins:
        # A pin is then a change that the user asks for, unless the job cannot be read without it.
        unpinned = replace(flags, pins={}, layout=Pin())
        with suppress(InputError):
            own = read_with_flags(source, unpinned)
            advisor = Advisor(own, _measured(source, unpinned, own))
            if advice := advisor.pinned_advice(flags.all_pins):
                return advice
    return Advisor(user_job, _measured(source, flags, user_job)).advice()


def _measured(source: Source, flags: JobFlags, user_job: UserJob) -> "Summary | None":
    """Return the figures of a log or a run, unless flags make its job another one."""
    if not isinstance(source, str | Path):
        return None
    entry = user_job.sheet.entry if user_job.sheet else None
    is_log = Path(source).suffix == ".log" or (entry is not None and entry.is_logged)
    if Path(source).is_file() and not is_log:
        return None
    from meshwright.report.load import load_report

    as_it_ran = replace(flags, options={}, pins={}, layout=Pin(), overrides=(), gpus=None)
    if as_it_ran != flags:
        with suppress(InputError):  # Then the flags supply what the log does not say.
            own = read_with_flags(source, as_it_ran)
            has_own_gpus = "gpus" not in own.assumed
            if own.job != user_job.job and (has_own_gpus or not flags.gpus):
                return None
    if flags.device and _device_that_ran(source, as_it_ran) not in (
        None,
        user_job.job.cluster.device,
    ):
        return None
    return load_report(source).summary


def _device_that_ran(source: str | Path, flags: JobFlags) -> Device | None:
    """Return the device that a log names or that a run was planned for, and never a guess."""
    if not Path(source).is_file():
        with suppress(InputError):
            own = read_with_flags(source, replace(flags, device=None))
            return None if own.sheet else own.job.cluster.device
        return None
    from meshwright.engines.reading.logs import read_logged_settings

    logged = read_logged_settings(Path(source))
    return match_device(logged.device_name.value) if logged and logged.device_name else None


def advise_on_report(report: "Report", **flags: Any) -> JobAdvice | None:
    """Return the advice for the job of a report, or None if its settings cannot be read.

    The keywords are those of `read_job`, and supply what the log does not say.
    """
    source = report.run.path if report.run else Path(report.name)
    if not (report.summary.used_steps or report.summary.failure) or not source.exists():
        return None
    try:
        user_job = read_with_flags(source, JobFlags.of(**flags))
        return Advisor(user_job, report.summary).advice() if user_job.sheet else None
    except MeshwrightError:
        return None
