"""Storing a user's job with changes, wherever the copy is to lie."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.engines.importers.entry import JobEntry
from meshwright.readers.configs import Config
from meshwright.readers.editing import Change, edit
from meshwright.runs.user_jobs.user_job import UserJob

_NAMING_PARENTS = ("defaults", "base_config")


def editable_entry(user_job: UserJob) -> JobEntry | None:
    """Return where the job is written, unless it comes from a log or a plan."""
    entry = user_job.sheet.entry if user_job.sheet else None
    return entry if entry and entry.reading and not entry.is_logged else None


def write_job(user_job: UserJob, changes: Sequence[Change], destination: Path) -> list[Path]:
    entry = editable_entry(user_job)
    if not (entry and entry.reading):
        remedy = "Give the job's script or config, with --lengths-from LOG for an RL job."
        raise InputError("a log or a plan has no file to edit", file=user_job.place, remedy=remedy)
    config = entry.config
    is_copied = not entry.command or any(change.target is config for change in changes)
    if config and is_copied:
        changes = [*changes, *_parents_from(config, destination.absolute().parent)]
    return edit(entry.reading, changes).write(destination)


def _parents_from(config: Config, folder: Path) -> Iterator[Change]:
    """Yield the changes by which a config's copy in `folder` builds on the same files."""
    own = config.path.absolute().parent if config.path else folder
    if own.resolve() == folder.resolve():
        return

    def absolute(name: object) -> object:
        if not isinstance(name, str):
            return name
        if (own / f"{name}.yaml").is_file():  # Hydra looks for it in the config's own folder.
            message = f"a copy there would not find {name}, on which the config builds"
            raise InputError(message, file=folder, remedy=f"Write the copy into {own}.")
        return str((own / name).resolve()) if (own / name).is_file() else name

    for setting in filter(None, map(config.get, _NAMING_PARENTS)):
        old = setting.value
        new = [*map(absolute, old)] if isinstance(old, list) else absolute(old)
        yield Change(config, setting.name, new)
