"""A rank's environment: what it inherits, what the launch sets, and its place in the job."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from meshwright.agent.saving import PIPE_VARIABLE
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import (
    DevicePool,
    Launch,
    LaunchRank,
    LaunchRole,
    late,
    resolve_late,
    role_variable,
)
from meshwright.base.rundir import RunDir
from meshwright.base.vendors import VENDORS

# Slurm also sets OpenCL's and Intel's.
ALL_MASKS = {name for vendor in VENDORS.values() for name in vendor.masks}
ALL_MASKS |= {"GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"}
LEASE = "MESHWRIGHT_LEASE"
"""Holds the tokens of the runs and leases whose devices a process is using."""
SLOTS = "MESHWRIGHT_SLOTS"
"""Tells the agents of a run inside an allocation which of each node's devices are theirs."""

HOOK_FOLDER = Path(__file__).with_name("hook")
_CUSTOMIZERS = ("sitecustomize.py", "sitecustomize")

# LD_PRELOAD is set on purpose or not at all; the rest would describe the job that started us.
_NOT_INHERITED = re.compile(
    r"LD_PRELOAD|TORCHELASTIC_\w+|MESHWRIGHT_(ROLE_\w+|POOLS|LEASE|LEASED|DEVICES|SLOTS|END_TIME)"
    r"|MESHWRIGHT_INSPECTOR"
)
_RESERVED = (
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|NODE_RANK|NNODES"
    r"|TORCHELASTIC_(RUN_ID|RESTART_COUNT|MAX_RESTARTS)"
    r"|JAX_(COORDINATOR_ADDRESS|NUM_PROCESSES|PROCESS_ID|LOCAL_DEVICE_IDS)"
    r"|MESHWRIGHT_(RUN_DIR|CHECKPOINT_(DIR|SIGNAL)|ATTEMPT|ROLE(_\w+)?|PORT|VENDOR|POOLS"
    r"|DEVICES|DEVICE_COUNT|LEASE|GUARD_PIPE)"
)

# srun and mpiexec set these for the agent. JAX, Lightning and DeepSpeed read them as the rank's.
_LAUNCHER_VARIABLES = {
    "RANK": "SLURM_PROCID PMI_RANK PALS_RANKID OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS PMI_SIZE OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "SLURM_LOCALID PMI_LOCAL_RANK PALS_LOCAL_RANKID OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "SLURM_NTASKS_PER_NODE PMI_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE",
    "GROUP_RANK": "SLURM_NODEID PALS_NODEID",
}


class RoleAddress(NamedTuple):
    """Where a role's first node listens."""

    host: str
    port: str
    master_port: str
    jax_port: str


class Devices(NamedTuple):
    """A node's devices. Their ids are opaque text, and `variable` is the mask that takes them."""

    variable: str
    ids: Sequence[str]
    tokens: str = ""
    """The ledger's tokens of the runs and leases that hold them."""


def rank_mask(vendor: str) -> str:
    """Return the name of the one mask that a process is given, or "" on `cpu`.

    On AMD that is HIP's: Ray raises on ROCr's alone, and verl on ROCr's beside another.
    """
    return next(iter(VENDORS[vendor].masks), "")


def mask_for(vendor: str, ids: Sequence[str]) -> dict[str, str]:
    """Return the variable that shows a process only these devices. `cpu` has none."""
    return {} if vendor == "cpu" else {rank_mask(vendor): ",".join(ids)}


def without_masks(vendor: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` less every vendor's mask. On `cpu` none replaces them, so they are kept."""
    return {name: value for name, value in env.items() if vendor == "cpu" or name not in ALL_MASKS}


def visible_devices(vendor: str, env: Mapping[str, str]) -> Devices | None:
    """Return the devices that an inherited mask allows, or None where there is no mask."""
    masks = {
        name: [entry.strip() for entry in env[name].split(",") if entry.strip() not in ("", "-1")]
        for name in VENDORS[vendor].masks
        if name in env
    }
    if not masks:
        return None
    if "ROCR_VISIBLE_DEVICES" in masks and len(masks) > 1:
        # Slurm sets every vendor's mask to the same physical ids, which HIP would apply twice.
        outer = masks.pop("ROCR_VISIBLE_DEVICES")
        inner = next(iter(masks.values()))
        if inner != outer:
            outer = [outer[int(i)] for i in inner if i.isdecimal() and int(i) < len(outer)]
        return Devices("ROCR_VISIBLE_DEVICES", outer)
    return Devices(*next(iter(masks.items())))


def node_devices(launch: Launch, node: int, env: Mapping[str, str]) -> Devices:
    """Return a node's devices. Raises MeshwrightError if the inherited mask has too few."""
    # Local nodes are simulated on one machine, so each takes its own part of it.
    first = node * launch.gpus_per_node if launch.target.backend == "local" else 0
    spans: list[LaunchRole | DevicePool] = [*launch.roles, *launch.pools]
    end = first + max(slots.stop if (slots := launch.slots(s, node)) else 0 for s in spans)
    found = visible_devices(launch.vendor, env)
    variable, tokens = rank_mask(launch.vendor), env.get(LEASE, "")
    places = [int(text) for text in env.get(SLOTS, "").split()][first:end] or range(first, end)
    if found is None:
        return Devices(variable, [str(place) for place in places], tokens)
    if places and (needed := max(places) + 1) > len(found.ids):
        raise MeshwrightError(
            f"the job needs {needed} devices on this node, "
            f"but {found.variable}={env[found.variable]!r} allows {len(found.ids)}"
        )
    return Devices(variable, [found.ids[place] for place in places], tokens)


def inherit(env: Mapping[str, str]) -> dict[str, str]:
    """Return the part of our own environment that ranks start from."""
    return {name: value for name, value in env.items() if not _NOT_INHERITED.fullmatch(name)}


def placement_variables(
    launch: Launch,
    run: RunDir,
    attempt: int,
    rank: LaunchRank,
    devices: Devices,
    endpoints: Mapping[str, RoleAddress],
) -> dict[str, str]:
    """Return the variables that give a rank its place in the job. No recipe can replace them."""
    role, own = rank.role, endpoints[rank.role.name]
    ids = [devices.ids[slot] for slot in launch.slots(role, rank.node)]
    variables: dict[str, object] = {
        **mask_for(launch.vendor, ids),
        "RANK": rank.rank,
        "WORLD_SIZE": rank.world_size,
        "LOCAL_RANK": rank.local_rank,
        "LOCAL_WORLD_SIZE": rank.local_world_size,
        "GROUP_RANK": rank.role_node,
        "GROUP_WORLD_SIZE": rank.role_nodes,
        "ROLE_NAME": role.name,
        "ROLE_RANK": rank.rank,
        "ROLE_WORLD_SIZE": rank.world_size,
        "MASTER_ADDR": own.host,
        "MASTER_PORT": own.master_port,
        "NODE_RANK": rank.role_node,
        "NNODES": rank.role_nodes,
        "TORCHELASTIC_RUN_ID": run.id,
        "TORCHELASTIC_RESTART_COUNT": attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": launch.restarts,
        "JAX_COORDINATOR_ADDRESS": f"{own.host}:{own.jax_port}",
        "JAX_NUM_PROCESSES": rank.world_size,
        "JAX_PROCESS_ID": rank.rank,
        "MESHWRIGHT_RUN_DIR": run.path,
        "MESHWRIGHT_CHECKPOINT_DIR": run.checkpoints,
        "MESHWRIGHT_CHECKPOINT_SIGNAL": role.checkpoint_signal,
        "MESHWRIGHT_ATTEMPT": attempt,
        "MESHWRIGHT_ROLE": role.name,
        "MESHWRIGHT_PORT": own.port,
        "MESHWRIGHT_VENDOR": launch.vendor,
        "MESHWRIGHT_DEVICES": ",".join(ids),
        "MESHWRIGHT_DEVICE_COUNT": len(ids),
    }
    if devices.variable and ids:
        mine = [rank.local_rank] if role.per == "gpu" else range(len(ids))
        variables["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, mine))
    if devices.tokens:
        variables[LEASE] = devices.tokens
    if launch.pools:
        variables["MESHWRIGHT_POOLS"] = json.dumps(node_pools(launch, run, rank.node, devices))
    for name, endpoint in endpoints.items():
        variables[role_variable(name, "HOST")] = endpoint.host
        variables[role_variable(name, "PORT")] = endpoint.port
        variables[role_variable(name, "ADDRESS")] = f"{endpoint.host}:{endpoint.port}"
    return {name: str(value) for name, value in variables.items()}


def node_pools(
    launch: Launch, run: RunDir, node: int, devices: Devices
) -> dict[str, dict[str, object]]:
    """Return each pool's share of a node, as the fields of `leases.Lender`."""
    return {
        pool.name: {
            "ids": [devices.ids[slot] for slot in launch.slots(pool, node)],
            "vendor": launch.vendor,
            "variable": devices.variable,
            "concurrency": pool.concurrency,
            "owner": f"{run.id}.{node}",
            "within": devices.tokens.split(),
        }
        for pool in launch.pools
    }


def rank_environment(
    launch: Launch, rank: LaunchRank, base: Mapping[str, str], placement: Mapping[str, str]
) -> dict[str, str]:
    """Return a rank's whole environment, from what it inherits and its placement variables."""
    env = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    if rank.local_world_size > 1:
        env["OMP_NUM_THREADS"] = "1"
    if launch.vendor == "nvidia":
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    env |= without_masks(launch.vendor, base)
    for ours, theirs in _LAUNCHER_VARIABLES.items():
        env |= {name: placement[ours] for name in theirs.split() if name in env}
    for layer in (launch.env, rank.role.env):
        for name, value in layer.items():
            env[name] = resolve_late(value, lambda key: placement.get(key, env.get(key, "")))
            if name.endswith("PATH") and late(name) in value:
                # An empty entry, left where nothing was inherited, means the working folder.
                env[name] = ":".join(filter(None, env[name].split(":")))
    return env | dict(placement)


def preview_environment(
    launch: Launch, run: RunDir, role: LaunchRole, inherited: Mapping[str, str]
) -> dict[str, str]:
    """Return the environment of a role's first rank, with secrets, but without sourced scripts."""
    rank = launch.ranks(role, launch.nodes_of(role).start)[0]
    endpoints = {
        r.name: RoleAddress("HOST", str(r.port or "PORT"), "PORT", "PORT") for r in launch.roles
    }
    devices = node_devices(launch, rank.node, inherited if launch.target.backend == "local" else {})
    placement = placement_variables(launch, run, 1, rank, devices, endpoints)
    placement[PIPE_VARIABLE] = "PIPE"
    env = rank_environment(launch, rank, inherit(inherited), placement)
    return env | hook_variables("SOCKET", env.get("PYTHONPATH", ""), launch.cwd)


def hook_variables(inspector: str, search_path: str, cwd: str) -> dict[str, str]:
    """Return the variables that make a rank's Python processes connect to their inspector."""
    entries = search_path.split(":") if search_path else []
    # Scripts may count on the order of their entries, so ours goes as late as it can.
    own = (
        place
        for place, entry in enumerate(entries)
        if any(os.path.exists(Path(cwd, entry, name)) for name in _CUSTOMIZERS)  # noqa: PTH110
    )
    entries.insert(next(own, len(entries)), str(HOOK_FOLDER))
    return {
        "MESHWRIGHT_INSPECTOR": inspector,
        "PYTHONPATH": ":".join(entries),
        "MESHWRIGHT_PYTHONPATH_WAS_EMPTY": "" if search_path else "1",
    }


def is_reserved(name: str) -> bool:
    """Return whether we set a variable for every rank, so that a recipe may not."""
    return re.fullmatch(_RESERVED, name) is not None
