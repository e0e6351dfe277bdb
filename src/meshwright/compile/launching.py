"""Commands that start their own launcher, such as torchrun: for preflight and `mw init`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshwright.agent.environment import rank_mask
from meshwright.agent.launchers import Launcher
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import Launch, LaunchRole, resolve_from
from meshwright.compile.launcher_search import FoundLauncher, find_launchers
from meshwright.compile.machine import LocalDevices, present_devices
from meshwright.recipe.findings import Findings
from meshwright.recipe.load import Resolved
from meshwright.recipe.starter import StarterRole

_TORCHRUN = re.compile(r"torchrun|torch\.distributed\.(run|launch)")
# torchrun takes the default of each option from PET_ and the option's name.
_TORCHRUN_DEFAULTS = ("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
_RENDEZVOUS = re.compile(
    r"--(nnodes|node[-_]rank|master[-_](addr|port)|rdzv[-_](backend|endpoint|id|conf))(=.*)?"
)
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_DIRECTLY = "Run the training script directly (ranks get torchrun's variables), or set `per: node`"
_REMEDIES = {
    "node": f"{_DIRECTLY}.",
    "job": f"{_DIRECTLY} (`per: job` if it reaches other nodes itself).",
    "queue": "Run the job's own command with cluster.backend, or set `per: job`.",
}


def check_launchers(
    resolved: Resolved, launch: Launch, role: LaunchRole, env: Mapping[str, str], findings: Findings
) -> None:
    """Refuse a role whose every process would start the whole job again."""
    section, copies = resolved.recipe.roles[role.name], launch.world_size(role)
    if not section.run:  # An engine's own command.
        return
    argv = [resolve_from(word, env) for word in role.argv]
    origin = resolved.origin("roles", role.name, "run")
    for found in find_launchers(argv, resolved.folder, env):
        launcher, who = found.launcher, _who_starts(found, resolved.folder)
        is_stated = section.per is not None
        per_gpu = role.per == "gpu" and not (launcher.starts_one and is_stated)
        if copies > 1 and (per_gpu or launcher.reach == "queue"):
            # A user who sets `per` may know that the branch is not taken. The agent checks too.
            fatal = not (found.conditional and is_stated)
            findings.add(origin.error(*_refusal(found, role, resolved.folder)), fatal=fatal)
            if fatal:
                return
        elif copies > 1 and role.per == "node" and launcher.reach == "job":
            message = f"{who} on each of {copies} nodes"
            remedy = "If it reaches the other nodes itself, set `per: job`."
            findings.add(origin.error(message, remedy), fatal=False)
        if found.picks_devices and launch.vendor != "cpu" and role.gpus:
            message = f"{who} on devices of its own choice, which another run may hold"
            remedy = "Remove its device mask, and DeepSpeed's --num_gpus, --include and --exclude."
            findings.add(origin.error(message, remedy), fatal=False)


def _refusal(found: FoundLauncher, role: LaunchRole, folder: Path) -> tuple[str, str]:
    launcher = found.launcher
    does = "submits a job" if launcher.reach == "queue" else "starts one process per GPU"
    subject = f"{_who_starts(found, folder)}, which" if found.script else launcher.name
    each = "GPU" if role.per == "gpu" else "node"
    message = (
        f"{subject} {does} itself, and the role {role.name} would start one {launcher.name} "
        f"for each {each}"
    )
    remedy = _REMEDIES[launcher.reach]
    if found.conditional:
        remedy += f" If this job never reaches that line, set `per: {role.per}`."
    return message, remedy


def _who_starts(found: FoundLauncher, folder: Path) -> str:
    if found.script is None:
        return f"the command starts {found.launcher.name}"
    script = os.path.relpath(found.script, folder)
    return f"{script} starts {found.launcher.name} (line {found.line})"


def starter_role(command: Sequence[str], folder: Path) -> StarterRole:
    """Return a role that runs a command as often as the launcher in it expects."""
    command = ["env", *command] if command and re.match(r"\w+=", command[0]) else command
    launchers = find_launchers(command, folder, os.environ)
    if not launchers:
        return StarterRole(command)
    # The launcher that reaches furthest decides, and among those the one with most processes.
    order = ["node", "job", "queue"]
    found = max(
        launchers, key=lambda x: (order.index(x.launcher.reach), _process_count(x.launcher))
    )
    launcher, present = found.launcher, _present()
    reason = _who_starts(found, folder)
    reason = f"{reason[0].upper()}{reason[1:]}" if found.script is None else reason
    if launcher.reach == "queue" or launcher.name == "srun":
        # The scheduler gives out the devices, so our empty mask must not follow the job.
        masks = [] if present.vendor == "cpu" else [rank_mask(present.vendor)]
        note = f"{reason}, so it runs once and takes no device here. With cluster.backend, mw "
        note += "submits and follows the job itself."
        return StarterRole(unsetting(command, [*RANK_VARIABLES, *masks]), "job", 0, note=note)
    count = launcher.processes
    # One that picks its own devices may use any, so the run has to hold them all.
    fits = count and count <= present.count and not found.picks_devices
    gpus = count if fits or present.vendor == "cpu" else None
    if launcher.reach == "job":
        # Many programs read these before they ask MPI, and would each run as the only rank.
        note = f"{reason}, so it runs once."
        return StarterRole(unsetting(command, RANK_VARIABLES), "job", gpus, note=note)
    note = f"{reason}, so it runs once on each node."
    if not _TORCHRUN.fullmatch(launcher.name):
        return StarterRole(command, "node", gpus, note=note)
    nodes, command = _without_rendezvous(command, launcher)
    env = {f"PET_{name}": f"${{rank:{name}}}" for name in _TORCHRUN_DEFAULTS}
    if nodes > 1:
        gpus = count and count * nodes
    return StarterRole(command, "node", gpus, nodes, env, note)


def _process_count(launcher: Launcher) -> float:
    return launcher.processes or float("inf")


def _present() -> LocalDevices:
    try:
        return present_devices(None, os.environ)
    except MeshwrightError:  # `mw run` will report the broken driver.
        return LocalDevices("cpu", (), "")


def unsetting(command: Sequence[str], variables: Sequence[str]) -> list[str]:
    """Return a command that starts without these variables."""
    return ["env", *(word for name in variables for word in ("-u", name)), *command]


def _without_rendezvous(command: Sequence[str], torchrun: Launcher) -> tuple[int, Sequence[str]]:
    """Return torchrun's node count, and the command without its rendezvous options."""
    start, words = len(command) - len(torchrun.arguments), list(torchrun.arguments)
    stated = re.search(r"--nnodes[= ](?:\d+:)?(\d{1,5})\b", " ".join(words))
    nodes = max(int(stated[1]), 1) if stated else 1
    if nodes == 1 or list(command[start:]) != words:  # A script's own options stay as they are.
        return nodes, command
    kept = list(command[:start])
    while words and not words[0].endswith(".py"):
        word = words.pop(0)
        if not _RENDEZVOUS.fullmatch(word):
            kept.append(word)
        elif "=" not in word:
            del words[:1]
    return nodes, [*kept, *words]
