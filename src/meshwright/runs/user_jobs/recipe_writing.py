"""`mw init --from JOB`: a recipe that runs a user's own job, unchanged, under our supervisor."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.compile.launching import starter_role, unsetting
from meshwright.engines.importers.entry import JobEntry
from meshwright.engines.importers.importer import external_engine
from meshwright.readers.reading import Reading
from meshwright.readers.values import UNKNOWN
from meshwright.recipe.starter import StarterRole, write_starter
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.reading import read_with_flags
from meshwright.runs.user_jobs.user_job import UserJob

_ANY_MODEL = "llama-3-8b"
_RENDEZVOUS_NOTE = "It must take NODE_RANK, MASTER_ADDR and MASTER_PORT from the environment."
_ON_THE_FIRST_NODE = ("sh", "-c", '[ "${RANK:-0}" != 0 ] || exec "$@"', "sh")
_CONFIG_FLAGS = {"torchtitan": ["--job.config_file"], "trl": ["--config"], "nemo-rl": ["--config"]}
_OUR_DIRECTIVES = re.compile(
    r"--(nodes|ntasks.*|tasks-per-node|cpus-per-task|gres|gpus.*|time|account|partition|job-name"
    r"|output|error|open-mode|array|signal|chdir|export|requeue|no-requeue|dependency|wait)"
)
_STEP_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"),
    *("SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_CPU_BIND"),
)
"""What our own step sets for one process, and the script's srun would pass on to all of its."""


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
    cluster = dict(role.cluster)
    if "backend" in cluster and "device" not in user_job.assumed:
        cluster["device"] = user_job.job.cluster.device.name
    # verl's trainers for SFT do not log as its RL trainers do, so their dialect is detected.
    is_verl_sft = user_job.engine == "verl" and user_job.flow.name == "sft"
    dialect = "" if is_verl_sft else external_engine(user_job.engine).dialect
    return replace(role, command=command, cluster=cluster, dialect=dialect or "")


def _read(source: str | Path | Sequence[str], flags: JobFlags) -> UserJob:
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
    if reading.directives:
        return _on_its_gpus(_batch_role(user_job, reading, command), user_job)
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
        role = replace(
            role,
            note=f"{role.note} {_RENDEZVOUS_NOTE}",
        )
    return _on_its_gpus(role, user_job)


def _batch_role(user_job: UserJob, reading: Reading, command: list[str]) -> StarterRole:
    """Return a role that runs a batch script once, in the allocation that it asks for."""
    given = {each.name: each.text for each in reading.directives if UNKNOWN not in each.text}
    is_slurm = "#SBATCH" in reading.source.text
    cluster: dict[str, Any] = {"backend": "slurm" if is_slurm else "pbs"}
    names = {"--account": "account", "--partition": "queue"}
    cluster |= {key: given[name] for name, key in names.items() if name in given}
    if "--time" in given:
        cluster["walltime"] = _walltime(given["--time"])
    note = "It is a batch script, so it runs once, on the first of the nodes that mw asks for."
    if not is_slurm:
        return StarterRole(
            unsetting(command, _STEP_VARIABLES[:5]), "job", cluster=cluster, note=note
        )
    nodes = user_job.job.cluster.nodes
    counts = {name: int(text) for name, text in given.items() if text.isdecimal()}
    each = counts.get("--ntasks-per-node") or max(counts.get("--ntasks", 0) // nodes, 1)
    variables = {"SLURM_OVERLAP": 1, "SLURM_NTASKS": nodes * each, "SLURM_NTASKS_PER_NODE": each}
    if cpus := counts.get("--cpus-per-task"):
        cluster["cpus_per_node"], variables["SLURM_CPUS_PER_TASK"] = cpus * each, cpus
    if kind := re.match(r"gpu:[a-z][\w.-]*(?=:)", given.get("--gres", "")):
        cluster["gres"] = kind[0]
    options = [
        f"{name}={text}".rstrip("=")
        for name, text in given.items()
        if name.startswith("--") and not _OUR_DIRECTIVES.fullmatch(name)
    ]
    cluster |= {"gpus_per_node": min(user_job.job.cluster.gpus_per_node, user_job.job.cluster.gpus)}
    cluster |= {"options": options} if options else {}
    assignments = [f"{name}={value}" for name, value in variables.items()]
    return StarterRole(
        unsetting([*assignments, *command], _STEP_VARIABLES), "job", cluster=cluster, note=note
    )


def _walltime(text: str) -> str:
    """Return one of Slurm's forms of a time limit with its units, which depend on the form."""
    days, dash, clock = text.rpartition("-")
    parts = clock.split(":")
    units = "hms" if dash or len(parts) == 3 else "ms"
    return (f"{days}d" if dash else "") + "".join(
        f"{n}{unit}" for n, unit in zip(parts, units, strict=False)
    )
