"""`read_job`: telling what kind of file a job is, and choosing among the jobs in it."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError
from meshwright.readers.files import CONFIG_FORMATS, SCRIPT_SUFFIXES
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.user_job import UserJob

if TYPE_CHECKING:
    from meshwright.readers.reading import Reading
    from meshwright.runs.user_jobs.entries import FoundJob

_LOG_SUFFIXES = (".log", ".out", ".err", ".gz")
_ONLY_IN_RECIPES = re.compile(rb"""(?m)(^|[{,]|\A\xef\xbb\xbf) ?["']?(roles|extends)["']? *:""")
_RECIPE_KEYS = {
    *("name", "site", "cluster", "model", "models", "per_model", "flow", "batch", "plan"),
    *("profile", "vars", "env", "secrets", "assets", "log", "gate", "track", "sweep", "fit"),
}
"""The usual keys of a recipe without roles. Its schema would be slow to import."""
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
        return read_command_job(source, flags)
    path = Path(source)
    if os.path.isdir(path) or not (os.path.exists(path) or path.suffix in (".yaml", ".yml")):  # noqa: PTH110, PTH112
        return stored.read_run(path, flags, read_command_job, _read_log)
    reader = _reader_of(path)
    found = reader(path, flags) if reader else None
    return found or stored.read_recipe_job(path, flags, read_command_job)


def _reader_of(path: Path) -> Callable[[Path, JobFlags], UserJob | None] | None:
    """Return the reader for a file, by its suffix or else its text. None leaves it to recipes."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    suffix = path.suffix.lower()
    if suffix in SCRIPT_SUFFIXES or head.removeprefix(BOM_UTF8).startswith(b"#!"):
        return _read_script
    if suffix in _LOG_SUFFIXES:
        return _read_log
    if _ONLY_IN_RECIPES.search(head):
        return None
    keys = {key.decode() for key in re.findall(rb"""(?m)(?:^|[{,] ?)["']?(\w+)["']? *:""", head)}
    if suffix in CONFIG_FORMATS:
        return partial(_read_config, may_be_recipe=bool(keys & _RECIPE_KEYS))
    return None if _look_like_a_recipe(keys) else _read_script_or_log


def _look_like_a_recipe(keys: set[str]) -> bool:
    return 2 * len(keys & _RECIPE_KEYS) >= len(keys) > 0


def _check_overrides(flags: JobFlags) -> None:
    for text in flags.overrides:
        if "=" not in text:
            remedy = "Give variables and settings as NAME=VALUE, and a script's arguments after --."
            raise InputError(f"{text!r} is not KEY=VALUE", remedy=remedy)


def _read_config(path: Path, flags: JobFlags, *, may_be_recipe: bool) -> UserJob | None:
    """Return the job of an engine's config, or None for a file that is more like a recipe."""
    from meshwright.readers.reading import read_config
    from meshwright.runs.user_jobs.entries import entries_of, find_jobs, no_job

    try:
        reading = read_config(path)
    except InputError:
        if may_be_recipe:
            return None
        raise
    entries = entries_of(reading)
    keys = {name.partition(".")[0] for name in entries[0].names}
    if _look_like_a_recipe(keys) and not find_jobs(entries):
        return None
    if not (found := find_jobs(entries, flags.engine)):
        raise no_job(reading, entries)
    _check_overrides(flags)
    flags.refuse_arguments("a config")
    return _chosen(found, path, flags)


def _read_script_or_log(path: Path, flags: JobFlags) -> UserJob:
    from meshwright.engines.reading.logs import read_logged_settings

    logged = read_logged_settings(path)
    if logged and logged.settings:
        return _read_log(path, flags)
    try:
        return _read_script(path, flags)
    except InputError:
        if not logged:
            raise
        return _read_log(path, flags)


def _read_script(path: Path, flags: JobFlags) -> UserJob:
    from meshwright.readers.reading import read_script

    return _read_shell(partial(read_script, path, flags.arguments), flags)


def read_command_job(argv: Sequence[str], flags: JobFlags, folder: Path | None = None) -> UserJob:
    from meshwright.readers.reading import read_command

    return _read_shell(partial(read_command, [*argv, *flags.arguments], folder=folder), flags)


def _read_shell(read: Callable[..., "Reading"], flags: JobFlags) -> UserJob:
    from meshwright.runs.user_jobs.entries import entries_of, find_jobs, no_job
    from meshwright.runs.user_jobs.overrides import check_variables, is_for_script

    _check_overrides(flags)
    pairs = dict(text.partition("=")[::2] for text in flags.overrides)
    variables = {name: value for name, value in pairs.items() if name.isidentifier()}
    env: Mapping[str, str] = {**(os.environ if flags.env is None else flags.env), **variables}
    reading = read(env=env, **_machine(flags))
    used = {name: value for name, value in variables.items() if is_for_script(name, reading)}
    flags = replace(flags, overrides=[f"{k}={v}" for k, v in pairs.items() if k not in used])
    entries = entries_of(reading)
    if not (found := find_jobs(entries, flags.engine)):
        raise no_job(reading, entries)
    user_job = _chosen(found, reading.path, flags)
    if used and user_job.sheet:
        check_variables(user_job.sheet.entry, reading, used)
    return user_job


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
        raise InputError(f"there is no job {flags.choice}; the last is {len(found)}", file=path)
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
    if len(jobs) == len(found) and all(_cost_alike(each, jobs[0]) for each in jobs):
        note = f"The script has {len(jobs)} commands for jobs of the same cost; this is the first."
        return replace(jobs[0], assumed={**jobs[0].assumed, "job": note})
    raise several_jobs(found, path, _differences(facts))


def _cost_alike(one: UserJob, other: UserJob) -> bool:
    return (one.engine, one.job, one.switches) == (other.engine, other.job, other.switches)


def _differences(facts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a few facts of each job that tell it from the others. An unread job has none."""
    known = [each for each in facts if each]
    keys = dict.fromkeys(key for each in known for key in each)
    differing = [key for key in keys if len({each.get(key) for each in known}) > 1][:3]
    return [", ".join(f"{key} {each[key]}" for key in differing if key in each) for each in facts]


def _read_log(path: Path, flags: JobFlags) -> UserJob:
    from meshwright.runs.user_jobs.logs import job_of_log

    _check_overrides(flags)
    flags.refuse_arguments("a log")
    if found := job_of_log(path, flags, _chosen):
        return found
    remedy = "Give the job's script or config, or a log that includes the job's start."
    raise InputError("this log prints no engine's settings or command", file=path, remedy=remedy)
