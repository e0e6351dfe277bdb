"""The role that runs a user's `#SBATCH` or `#PBS` script, in the allocation that it asks for."""

import re
from collections.abc import Sequence
from typing import Any

from meshwright.compile.launching import RANK_VARIABLES, unsetting
from meshwright.readers.commands import Wrapper, gpus_per_node_of
from meshwright.recipe.starter import StarterRole
from meshwright.runs.user_jobs.user_job import UserJob

_STEP_VARIABLES = ("SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_CPU_BIND")
"""What our own step sets for one process, and the script's srun would pass on to all of its."""

# The options that follow from a recipe's other keys, or that every run sets in its own way.
_OUR_SLURM_OPTIONS = re.compile(
    r"--(nodes|ntasks.*|tasks-per-node|cpus-per-task|gres|gpus.*|time|account|partition|job-name"
    r"|output|error|open-mode|signal|export|requeue|no-requeue|wait)"
)
_OUR_PBS_OPTIONS = re.compile(r"--.*|-[ejlorSV]")
_UNSUPPORTED = ("--array", "--dependency", "--chdir", "-J")
_CLUSTER_KEYS = {"--account": "account", "--partition": "queue"}


def batch_role(
    user_job: UserJob, allocation: Wrapper, kind: str, command: list[str]
) -> StarterRole:
    """Return a role that runs a batch script once. `kind` is `SBATCH` or `PBS`."""
    cluster: dict[str, Any] = {"backend": "slurm" if kind == "SBATCH" else "pbs"}
    for name, key in _CLUSTER_KEYS.items():
        if setting := allocation.get(name):
            cluster[key] = setting.text
    unset = [*RANK_VARIABLES, "NODE_RANK"]
    if kind == "SBATCH":
        keys, variables = _slurm_keys(allocation, user_job)
        command = [*(f"{name}={value}" for name, value in variables.items()), *command]
        unset += _STEP_VARIABLES
    else:
        keys = _pbs_keys(allocation)
    cluster |= {key: value for key, value in keys.items() if value}

    notes = ["It is a batch script, so it runs once, on the first of the nodes that mw asks for."]
    device = user_job.job.cluster.device.name
    if "device" not in user_job.assumed:
        cluster["device"] = device
    elif allocation.get("--gpus") or gpus_per_node_of(allocation):
        cluster["device"] = device  # Without one, a login node would ask for no GPUs at all.
        notes.append(f"It names no known GPU, so check cluster.device, which is {device}.")
    if dropped := [name for name in _UNSUPPORTED if allocation.get(name)]:
        notes.append(f"The recipe leaves out its {', '.join(dropped)}.")
    return StarterRole(unsetting(command, unset), "job", cluster=cluster, note=" ".join(notes))


def _slurm_keys(allocation: Wrapper, user_job: UserJob) -> tuple[dict[str, Any], dict[str, int]]:
    """Return keys of `cluster`, and the variables from which the script's srun takes its tasks."""
    given = {each.name: each.text for each in allocation.settings}
    counts = {name: int(text) for name, text in given.items() if text.isdecimal()}
    cluster = user_job.job.cluster
    tasks = counts.get("--ntasks-per-node") or max(counts.get("--ntasks", 0) // cluster.nodes, 1)
    cpus = counts.get("--cpus-per-task", 0)
    variables = {"SLURM_OVERLAP": 1, "SLURM_NTASKS": cluster.nodes * tasks}
    variables["SLURM_NTASKS_PER_NODE"] = tasks
    if cpus:
        variables["SLURM_CPUS_PER_TASK"] = cpus
    keys = {
        "walltime": _slurm_walltime(given.get("--time", "")),
        "gpus_per_node": min(cluster.gpus_per_node, cluster.gpus),
        "cpus_per_node": cpus * tasks,
        "gres": _gres(given),
        "options": _other_options(allocation, _OUR_SLURM_OPTIONS),
    }
    return keys, variables


def _gres(given: dict[str, str]) -> str:
    """Return the devices' resource with its type, such as `gpu:h100`, unless it is plain `gpu`."""
    if found := re.search(r"\b(gpu|npu|dcu)\b(:[a-zA-Z][\w.-]*)?", given.get("--gres", "")):
        return "" if found[0] == "gpu" else found[0]
    for name in ("--gpus-per-node", "--gpus-per-task", "--gpus"):
        if ":" in given.get(name, ""):
            return f"gpu:{given[name].partition(':')[0]}"
    return ""


def _pbs_keys(allocation: Wrapper) -> dict[str, Any]:
    lists = " ".join(each.text for each in allocation.settings if each.name == "-l")
    resources = dict(re.findall(r"(\w+)=([^\s,]+)", lists))
    resources.pop("nodes", None)  # Torque's form of `select`.
    chunks = resources.pop("select", "")
    clock = resources.pop("walltime", "").split(":")
    return {
        "walltime": _with_units(clock, "hms"[-len(clock) :]),
        # Chunks of several kinds, joined by +, have no form in a recipe.
        "select": "" if "+" in chunks else re.sub(r"^\d+:?", "", chunks),
        "resources": resources,
        "options": _other_options(allocation, _OUR_PBS_OPTIONS),
    }


def _other_options(allocation: Wrapper, ours: re.Pattern[str]) -> list[str]:
    """Return the directives that go to the scheduler as they are."""
    options = []
    for setting in allocation.settings:
        if ours.fullmatch(setting.name) or setting.name in _UNSUPPORTED:
            continue
        value = f'"{setting.text}"' if " " in setting.text else setting.text
        separator = "=" if setting.name.startswith("--") else " "
        options.append(f"{setting.name}{separator}{value}" if value else setting.name)
    return options


def _slurm_walltime(text: str) -> str:
    """Return one of Slurm's forms of a time limit with its units, which depend on the form."""
    parts = re.split("[-:]", text)
    if "-" in text:
        return _with_units(parts, "dhms")
    return _with_units(parts, "hms" if len(parts) == 3 else "ms")


def _with_units(numbers: Sequence[str], units: str) -> str:
    """Return a duration such as `1h30m`, or "" for no limit, which is `0` or `UNLIMITED`."""
    if not (all(map(str.isdecimal, numbers)) and any(map(int, numbers))):
        return ""
    return "".join(f"{number}{unit}" for number, unit in zip(numbers, units, strict=False))
