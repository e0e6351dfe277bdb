"""The job of a log: from the settings that the engine printed, or the command that it echoes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.engines.importers.entry import JobEntry
from meshwright.engines.reading.logs import LoggedSettings, read_logged_settings
from meshwright.measure.log import LogReader
from meshwright.measure.metrics import summarise
from meshwright.runs.logged_device import logged_device
from meshwright.runs.user_jobs.entries import FoundJob, entries_of, find_jobs
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.user_job import UserJob

Chooser = Callable[[Sequence[FoundJob], Path | None, JobFlags], UserJob]
_MEAN_LENGTHS = ("mean_prompt_len", "mean_response_len")


def job_of_log(path: Path, flags: JobFlags, choose: Chooser) -> UserJob | None:
    """Return the job that a log describes, on the device and with the lengths that it shows."""
    logged = read_logged_settings(path)
    found = _jobs_in(logged, flags) if logged else []
    if not (logged and found):
        return None
    first = choose(found, path, flags)
    summary, notes = summarise(LogReader().read(path)), {}
    measured = flags
    if not flags.device and (device := logged_device(logged, summary, first.job.model)):
        measured, notes["device"] = replace(measured, device=device[0]), device[1]
    facts = first.read
    means = {
        key: min(round(summary.lengths[key]), facts[key.removeprefix("mean_")])
        for key in _MEAN_LENGTHS
        if key in summary.lengths and "response_len" in facts
    }
    if means and not any(key.endswith(("_len", "_quantiles")) for key in flags.options):
        measured = replace(measured, options={**means, **flags.options})
        listed = " and ".join(f"{key} {value}" for key, value in means.items())
        notes["lengths"] = f"The lengths are those that the log measured: {listed}."
    final = first if measured is flags else choose(found, path, measured)
    return _with_notes(final, first.flagged, notes)


def _with_notes(found: UserJob, flagged: Sequence[str], notes: dict[str, str]) -> UserJob:
    reread = found.reread
    return replace(
        found,
        flagged=flagged,
        assumed={**found.assumed, **notes},
        reread=reread and (lambda changes: _with_notes(reread(changes), flagged, notes)),
    )


def _jobs_in(logged: LoggedSettings, flags: JobFlags) -> list[FoundJob]:
    try:
        reading = logged.reading
    except InputError:
        if not logged.settings:
            raise
        reading = None
    echoed = find_jobs(entries_of(reading), flags.engine) if reading else []
    if not logged.settings:
        return echoed
    # The printed settings are final, and an echoed command adds only the program and its launcher.
    name, entry = echoed[0] if echoed else (logged.engine, JobEntry(file=logged.path))
    printed = tuple(logged.settings.values())
    entry = replace(
        entry, printed=printed, printed_gpus=logged.gpus, model_config=logged.model_config
    )
    return [(flags.engine or name, entry)]
