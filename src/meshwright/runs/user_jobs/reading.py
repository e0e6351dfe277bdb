"""`read_job`: telling what kind of file a job is, and choosing among the jobs in it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.user_job import UserJob

if TYPE_CHECKING:
    from meshwright.readers.reading import Reading
    from meshwright.runs.user_jobs.entries import FoundJob

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sub", ".pbs", ".job")
_LOG_SUFFIXES = (".log", ".out", ".err", ".gz")
_RECIPE_KEY = re.compile(rb"""(?m)(^|[{,]|\A\xef\xbb\xbf) ?["']?(roles|extends)["']? *:""")
_RECIPE_KEYS = {
    *(
        "name",
        "site",
        "cluster",
        "model",
        "models",
        "per_model",
        "flow",
        "batch",
        "plan",
        "profile",
    ),
    *("vars", "env", "secrets", "assets", "log", "gate", "track", "sweep", "fit"),
}
_HEAD_BYTES = 1 << 18


def read_job(source: str | Path | Sequence[str], **flags: Any) -> UserJob:
    """Return the job that a script, an engine's config, a log, a run or a recipe describes.

    A list of words is read as a command. Nothing is run. The keywords go on top of the job, as the
    flags of `mw estimate` do: `model`, `device`, `gpus`, an option such as `seq_len`, a key of a
    layout such as `tp`, or a field of `JobFlags`.
    """
    return read_with_flags(source, JobFlags.of(**flags))


def read_with_flags(source: str | Path | Sequence[str], flags: JobFlags) -> UserJob:
    from meshwright.runs.user_jobs import stored

    if not isinstance(source, str | Path):
        _check_overrides(flags)
        return read_command_job(source, flags)
    path = Path(source)
    if not os.path.isfile(path) and path.suffix not in (".yaml", ".yml"):  # noqa: PTH113
        return stored.read_run(path, flags, read_command_job, _read_log)
    head = _head(path)
    is_script = path.suffix in _SCRIPT_SUFFIXES or head.lstrip(b"\xef\xbb\xbf").startswith(b"#!")
    if is_script or path.suffix in _LOG_SUFFIXES:
        _check_overrides(flags)
    if is_script:
        return _read_script(path, flags)
    if path.suffix in _LOG_SUFFIXES:
        return _read_log(path, flags)
    if not _RECIPE_KEY.search(head) and (found := _read_other_file(path, head, flags)):
        return found
    return stored.read_recipe_job(path, flags, read_command_job)


def _check_overrides(flags: JobFlags) -> None:
    for text in flags.overrides:
        if "=" not in text:
            remedy = "Give variables and settings as NAME=VALUE, and a script's arguments after --."
            raise InputError(f"{text!r} is not KEY=VALUE", remedy=remedy)


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b"roles:"  # The reader of recipes says what is wrong with it.
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _read_other_file(path: Path, head: bytes, flags: JobFlags) -> UserJob | None:
    """Return the job of a config, a log or a script, or None if the file may be a recipe."""
    from meshwright.readers.reading import read_config
    from meshwright.runs.user_jobs.entries import entries_of, find_jobs, no_job

    may_be_recipe = any(
        key.decode() in _RECIPE_KEYS for key in re.findall(rb"(\w+)\"? *:(?!\S)", head)
    )
    if path.suffix.lower() not in _CONFIG_SUFFIXES:
        if re.search(rb"(?m)^(model|flow|batch|cluster) *:", head) and path.suffix != ".txt":
            return None
        return _logged_job(path, flags) or _read_script(path, flags)
    try:
        reading = read_config(path)
    except InputError:
        if may_be_recipe:
            return None
        raise
    entries = entries_of(reading)
    keys = {name.partition(".")[0] for name in entries[0].names}
    may_be_recipe = may_be_recipe and 2 * len(keys & _RECIPE_KEYS) >= len(keys)
    found = find_jobs(entries) or ([] if may_be_recipe else find_jobs(entries, flags.engine))
    if not (found or may_be_recipe):
        raise no_job(reading, entries)
    return _chosen(find_jobs(entries, flags.engine), path, flags) if found else None


def _read_script(path: Path, flags: JobFlags) -> UserJob:
    from meshwright.readers.reading import read_script

    return _read_shell(partial(read_script, path, flags.arguments), flags)


def read_command_job(argv: Sequence[str], flags: JobFlags, folder: Path | None = None) -> UserJob:
    from meshwright.readers.reading import read_command

    return _read_shell(partial(read_command, [*argv, *flags.arguments], folder=folder), flags)


def _read_shell(read: Callable[..., "Reading"], flags: JobFlags) -> UserJob:
    from meshwright.runs.user_jobs.entries import entries_of, find_jobs, no_job

    pairs = dict(text.partition("=")[::2] for text in flags.overrides)
    variables = {name: value for name, value in pairs.items() if name.isidentifier()}
    env: Mapping[str, str] = {**(os.environ if flags.env is None else flags.env), **variables}
    reading = read(env=env, **_machine(flags))
    texts = " ".join(source.text for source in reading.files.sources.values())
    used = {name for name in variables if name.isupper() or re.search(rf"\$\{{?{name}\b", texts)}
    flags = replace(flags, overrides=[f"{k}={v}" for k, v in pairs.items() if k not in used])
    entries = entries_of(reading)
    if not (found := find_jobs(entries, flags.engine)):
        raise no_job(reading, entries)
    return _chosen(found, reading.path, flags)


def _machine(flags: JobFlags) -> dict[str, int | None]:
    """Return what the flags say of the machine, for a script that asks it for its size."""
    device = flags.stated_device()
    if not (flags.gpus or flags.gpus_per_node or device):
        return {}
    node = flags.gpus_per_node or (device.gpus_per_node if device else 8)
    nodes = -(-flags.gpus // node) if flags.gpus else None
    return {"nodes": nodes, "gpus_per_node": min(node, flags.gpus or node)}


def _chosen(found: Sequence["FoundJob"], path: Path | None, flags: JobFlags) -> UserJob:
    """Return the job that the flags choose. Jobs that read alike count as one."""
    from meshwright.runs.user_jobs.entries import MOST_JOBS_COMPARED, several_jobs
    from meshwright.runs.user_jobs.importing import import_job

    if flags.choice is not None and not 1 <= flags.choice <= len(found):
        message = f"it starts {len(found)} jobs, so there is no job {flags.choice}"
        raise InputError(message.replace(" 1 jobs", " one job"), file=path)
    if flags.choice or len(found) == 1:
        return import_job(*found[(flags.choice or 1) - 1], flags)
    jobs: list[UserJob] = []
    errors: list[InputError] = []
    facts: list[dict[str, Any]] = []
    for each in found[:MOST_JOBS_COMPARED]:
        try:
            jobs.append(import_job(*each, flags))
            facts.append(jobs[-1].read)
        except InputError as error:
            errors.append(error)
            facts.append({})
    if not jobs and len({error.message for error in errors}) == 1:
        raise errors[0]
    if len(jobs) == len(found) and all(each.job == jobs[0].job for each in jobs):
        note = f"The script has {len(jobs)} commands for jobs of the same cost; this is the first."
        return replace(jobs[0], assumed={**jobs[0].assumed, "job": note})
    known = [each for each in facts if each]
    differing = (
        [k for k in known[0] if any(f.get(k) != known[0][k] for f in known)] if known else []
    )
    labels = [
        ", ".join(f"{key} {each[key]}" for key in differing[:3] if key in each) for each in facts
    ]
    raise several_jobs(found, path, labels)


def _read_log(path: Path, flags: JobFlags) -> UserJob:
    if found := _logged_job(path, flags):
        return found
    remedy = "Give the job's script or config, or a log that includes the job's start."
    raise InputError("this log prints no engine's settings or command", file=path, remedy=remedy)


def _logged_job(path: Path, flags: JobFlags) -> UserJob | None:
    from meshwright.runs.user_jobs.logs import job_of_log

    return job_of_log(path, flags, _chosen)
