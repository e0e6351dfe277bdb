"""Finding the training jobs in a script, a command or a config, and saying why there is none."""

import re
from collections.abc import Sequence
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.engines import HUGGING_FACE
from meshwright.engines.importers.entry import (
    IMPORTED_ENGINES,
    JobEntry,
    may_train,
    recognise,
    submits_a_command,
    unsupported_engine,
)
from meshwright.readers.reading import Reading
from meshwright.runs.user_jobs.evidence import cut_off_arguments

MOST_JOBS_COMPARED = 16
_MOST_LISTED = 10
_ENGINES = f"Jobs are read for {', '.join(IMPORTED_ENGINES)}."
_PARTS_OF_A_JOB = {
    "zero_optimization.stage": "DeepSpeed's config",
    "distributed_type": "accelerate's config",
}

FoundJob = tuple[str, JobEntry]
"""An entry, with the name of its importer."""


def entries_of(reading: Reading) -> list[JobEntry]:
    if reading.entry_config:
        return [JobEntry(reading, file=reading.path)]
    return [JobEntry(reading, command, command.file, command.line) for command in reading.commands]


def find_jobs(entries: Sequence[JobEntry], engine: str = "") -> list[FoundJob]:
    """Return the entries that are training jobs. With `engine`, they are taken to be its jobs."""
    found = [(name, entry) for entry in entries if (name := recognise(entry))]
    if not engine:
        return found
    for name, entry in found:
        if not (name.startswith(engine) or {name, engine} <= set(HUGGING_FACE)):
            remedy = "--engine says whose settings a job has. To compare engines, give --model."
            raise entry.error(f"this is a job for {name}, not for {engine}", remedy)
    if not found:
        found = [("", entry) for entry in entries if _is_program(entry)]
    return [(name if name.startswith(f"{engine}-sft") else engine, entry) for name, entry in found]


def _is_program(entry: JobEntry) -> bool:
    command = entry.command
    return may_train(entry) and (not command or command.kind in ("file", "-m"))


def no_job(reading: Reading, entries: Sequence[JobEntry]) -> InputError:
    """Return the error for a file or a command that holds no job, with the likeliest reason."""
    path = reading.path
    if config := reading.entry_config:
        for name, what in _PARTS_OF_A_JOB.items():
            if name in config.settings:
                remedy = "Give the script or the trainer's config that names it."
                return InputError(f"this is {what}, only a part of a job", file=path, remedy=remedy)
        remedy = f"{_ENGINES} If it is one of theirs, name it with --engine."
        return InputError("this is no recipe, and no engine's config", file=path, remedy=remedy)
    if path and path.suffix in (".py", ".ipynb"):
        remedy = "Give the script that starts it, or its command, as `mw estimate -- COMMAND`."
        return InputError("settings inside a Python program are not read", file=path, remedy=remedy)
    for entry in entries:
        if name := unsupported_engine(entry):
            return entry.error(f"this is a job for {name}, whose settings are not read", _ENGINES)
    for entry in filter(submits_a_command, entries):
        message = f"{entry.program} starts another command, and on how many GPUs is not known"
        return entry.error(message, "Give that command, as `mw estimate --gpus N -- COMMAND`.")
    if stop := reading.stopped:
        remedy = "Give it the variables that it needs as NAME=VALUE, and its arguments after --."
        message = f"the script stops before it starts a job: {stop.cause}"
        return InputError(message, file=stop.file, line=stop.line or None, remedy=remedy)
    programs = [entry for entry in entries if _is_program(entry)]
    return _unread_program(programs[-1]) if programs else _no_program(reading, path)


def _unread_program(entry: JobEntry) -> InputError:
    named, opaque = entry.config_setting, entry.command.opaque if entry.command else []
    if named and not entry.config:
        cause = f"is not known: {named.unknown.cause}" if named.unknown else "is not there"
        message = f"{entry.program} takes its settings from a config, and that {cause}"
        return entry.error(
            message, "Run this from the job's folder, or name that config as the job."
        )
    if opaque:
        message = f"the arguments of {entry.program} are not known: {opaque[0]}"
        return entry.error(message, "Give the whole command, as `mw estimate -- COMMAND`.")
    remedy = f"{_ENGINES} Name one with --engine, or describe the job with --model and other flags."
    return entry.error(
        f"no training job was found: {entry.program} has the settings of no known engine",
        next(cut_off_arguments(entry), remedy),
    )


def _no_program(reading: Reading, path: Path | None) -> InputError:
    if reading.gaps:
        gap = reading.gaps[-1]
        message = f"no training job was found, and a part could not be read: {gap.cause}"
        remedy = "Run this from the job's folder, or name the script that starts the trainer."
        return InputError(message, file=gap.file, line=gap.line or None, remedy=remedy)
    return InputError("it starts no training job", file=path, remedy=_ENGINES)


def several_jobs(found: Sequence[FoundJob], path: Path | None, labels: Sequence[str]) -> InputError:
    """Return the error that lists a script's jobs, each with a label that tells it apart."""
    lines = [
        f"{number}. {entry.place}: {engine}, {label or re.sub('.*/', '', entry.program)}"
        for number, ((engine, entry), label) in enumerate(zip(found, labels, strict=False), 1)
    ][:_MOST_LISTED]
    lines += [f"... and {len(found) - len(lines)} more."] if len(found) > len(lines) else []
    remedy = "\n  ".join([*lines, "Choose one with --job N."])
    return InputError(f"it starts {len(found)} jobs", file=path, remedy=remedy)
