"""`mw init --from JOB`: a recipe that runs a user's own job, unchanged, under our supervisor."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.compile.launching import starter_role
from meshwright.engines.importers.entry import JobEntry
from meshwright.engines.importers.importer import external_engine
from meshwright.readers.bash.schedulers import allocation_of
from meshwright.readers.files import CONFIG_FORMATS
from meshwright.readers.reading import Reading
from meshwright.recipe.starter import StarterRole, write_starter
from meshwright.runs.user_jobs.batch_scripts import batch_role
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.reading import read_with_flags
from meshwright.runs.user_jobs.user_job import UserJob

_ANY_MODEL = "llama-3-8b"
_RENDEZVOUS_NOTE = "It must take NODE_RANK, MASTER_ADDR and MASTER_PORT from the environment."
_ON_THE_FIRST_NODE = ("sh", "-c", '[ "${RANK:-0}" != 0 ] || exec "$@"', "sh")
_CONFIG_FLAGS = {"torchtitan": ["--job.config_file"], "trl": ["--config"], "nemo-rl": ["--config"]}


def write_recipe_for(
    source: str | Path | Sequence[str], file: Path | str = "recipe.yaml", **flags: Any
) -> list[Path]:
    """Write a recipe that runs a job, and the editors' schema beside it. Return both paths.

    It takes what `read_job` takes. The job starts in the current folder, as it was read.
    """
    path, on_top = Path(file), JobFlags.of(**flags)
    return write_starter(path, role_for(source, on_top, path.absolute().parent))


def role_for(source: str | Path | Sequence[str], flags: JobFlags, folder: Path) -> StarterRole:
    """Return the role that runs a job, for a recipe in `folder`."""
    user_job = _read(source, flags)
    entry = user_job.sheet.entry if user_job.sheet else None
    reading = entry and entry.reading
    is_stored = isinstance(source, str | Path) and reading and not reading.path
    if not (entry and reading) or is_stored or entry.is_logged:
        remedy = "Give the job's script or config, or its command after --."
        raise InputError("a recipe is made from what starts a job", file=str(source), remedy=remedy)
    if reading.entry_config:
        role = _config_role(user_job, entry, flags)
    else:
        command = [*source] if not isinstance(source, str | Path) else ["bash", os.fspath(source)]
        role = _script_role(user_job, reading, [*command, *flags.arguments])
    command = list(role.command)
    if role.per == "job" and role.nodes > 1 and not role.ray:
        # The job holds all of its nodes, and the script reaches the others by itself.
        role, command = replace(role, per="node"), [*_ON_THE_FIRST_NODE, *command]
    if folder.resolve() != Path.cwd():
        command = ["env", "-C", str(Path.cwd()), *command]
    # verl's trainers for SFT do not log as its RL trainers do, so their dialect is detected.
    is_verl_sft = user_job.engine == "verl" and user_job.flow.name == "sft"
    dialect = "" if is_verl_sft else external_engine(user_job.engine).dialect
    return replace(role, command=command, dialect=dialect or "")


def _read(source: str | Path | Sequence[str], flags: JobFlags) -> UserJob:
    if isinstance(source, str | Path) and Path(source).suffix.lower() in CONFIG_FORMATS:
        flags = replace(flags, arguments=())  # They go to the engine's program unread.
    try:
        return read_with_flags(source, flags)
    except InputError:
        with suppress(InputError):  # Starting a job does not need its model to be known.
            return read_with_flags(source, replace(flags, models={"actor": _ANY_MODEL}))
        raise


def _on_its_gpus(role: StarterRole, user_job: UserJob) -> StarterRole:
    """Return the role with the job's own nodes and GPUs, if anything counts them."""
    if "gpus" in user_job.assumed:
        return role
    cluster = user_job.job.cluster
    shape = {"gpus_per_node": cluster.gpus_per_node} if cluster.nodes > 1 else {}
    return replace(role, gpus=cluster.gpus, nodes=cluster.nodes, cluster={**shape, **role.cluster})


def _config_role(user_job: UserJob, entry: JobEntry, flags: JobFlags) -> StarterRole:
    engine, path = external_engine(user_job.engine), entry.file or Path()
    program = engine.program(user_job.flow)
    if not program:
        message = f"a config for {engine.name} does not name the program that reads it"
        raise InputError(
            message, file=path, remedy="Give the job's script, or its command after --."
        )
    arguments = [*_CONFIG_FLAGS.get(engine.name, ()), str(path)]
    if engine.name == "verl":
        arguments = ["--config-path", str(path.absolute().parent), "--config-name", path.stem]
    note = (
        "It is Ray's driver, so it runs once."
        if engine.per == "job"
        else "It runs once on each node."
    )
    role = StarterRole(
        [*program, *arguments, *flags.arguments],
        engine.per,
        ray=engine.per == "job",
        note=note if engine.per != "gpu" else "",
    )
    return _on_its_gpus(role, user_job)


def _script_role(user_job: UserJob, reading: Reading, command: list[str]) -> StarterRole:
    if directives := allocation_of(reading.source):
        return _on_its_gpus(batch_role(user_job, *directives, command), user_job)
    role, per = starter_role(command, Path.cwd()), external_engine(user_job.engine).per
    if role.gpus == 0:  # The script asks a scheduler for its devices.
        return role
    nodes = user_job.job.cluster.nodes
    if per == "job":
        starts_ray = any(
            each.program == "ray" and each.arguments and each.arguments[0].text == "start"
            for each in reading.commands
        )
        note = (
            "It starts Ray itself, so it runs on the first node only."
            if starts_ray
            else "It is Ray's driver, so it runs once."
        )
        role = StarterRole(command, "job", ray=nodes > 1 and not starts_ray, note=note)
    elif per == "node" and role.per == "gpu":
        role = StarterRole(command, "node", note="It takes a node's GPUs, so it runs once on each.")
    elif role.per == "gpu" and "gpus" in user_job.assumed:
        return replace(role, gpus=1)
    if role.per == "node" and nodes > 1 and reading.path:
        role = replace(role, note=f"{role.note} {_RENDEZVOUS_NOTE}")
    return _on_its_gpus(role, user_job)
