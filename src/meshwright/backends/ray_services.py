"""Starting Ray, and a cluster for a role that needs one (verl, slime) as services of its launch."""

import os
from dataclasses import replace
from pathlib import PurePath

from meshwright.base.launch import Launch, Ready, Role, late, role_variable

TOKEN = "MESHWRIGHT_RAY_TOKEN"
"""A secret made for each submission. Ray runs any code for whoever reaches it without one."""


def starts_ray(launch: Launch) -> bool:
    target = launch.target
    own_cluster = target.ray or (target.backend == "ray" and not target.ray_address)
    return own_cluster or any(role.ray for role in launch.roles)


def ray_variables(token: str, one_machine: bool) -> dict[str, str]:
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    if one_machine:
        # Despite its name, this is the switch that keeps Ray on loopback, on Linux too.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return variables


def ray_start(vendor: str, devices: str, address: str, *, head: bool) -> list[str]:
    """Return the arguments of `ray` for one node. `address` is the head's HOST:PORT."""
    count = f'--resources={{"NPU": {devices}}}' if vendor == "ascend" else f"--num-gpus={devices}"
    words = ["start", "--block", "--disable-usage-stats", "--log-color=false", count]
    # Free ports throughout, so that jobs can share a node.
    words += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    if not head:
        return [*words, f"--address={address}"]
    host, _, port = address.rpartition(":")
    words += ["--head", f"--node-ip-address={host}", f"--port={port}"]
    # In Ray's usual folder, the user's next `ray.init()` would find this cluster's address.
    folder = f"--temp-dir=/tmp/meshwright-ray-{os.getuid()}"
    return [*words, folder, "--include-dashboard=false", "--ray-client-server-port=0"]


def with_ray_services(launch: Launch) -> Launch:
    if not any(role.ray for role in launch.roles):
        return launch
    target = launch.target
    if not target.ray_address:  # A second cluster, only to start the agents, would serve nothing.
        backend = "local" if target.backend == "ray" else target.backend
        launch = replace(launch, target=replace(target, backend=backend, ray=False))
    roles = [
        r for role in launch.roles for r in (_cluster_for(role, launch) if role.ray else [role])
    ]
    return replace(launch, roles=tuple(roles))


def _cluster_for(role: Role, launch: Launch) -> list[Role]:
    name = f"{role.name}-ray"
    address = f"{late(role_variable(name, 'HOST'))}:{late(role_variable(name, 'PORT'))}"
    # Ray must be the one that the role's own Python has.
    program = PurePath(role.argv[0])
    ray = str(program.with_name("ray")) if program.name.startswith("python") else "ray"
    env = ray_variables(late(TOKEN), launch.on_one_machine)
    if launch.vendor == "amd":  # Ray insists on HIP's mask, which counts within ROCm's.
        env["HIP_VISIBLE_DEVICES"] = late("JAX_LOCAL_DEVICE_IDS")
    env |= role.env
    count = late("MESHWRIGHT_DEVICE_COUNT")
    head = Role(
        name,
        (ray, *ray_start(launch.vendor, count, address, head=True)),
        role.first_gpu,
        role.gpus,
        per="job",
        env=env,
        after=role.after,
        ready=Ready("log", "Ray runtime started", every_node=True),
        service=True,
    )
    services = [head]
    on_first = len(launch.slots(role, launch.nodes_of(head).start))
    if role.gpus > on_first:
        workers = replace(
            head,
            name=f"{name}-worker",
            argv=(ray, *ray_start(launch.vendor, count, address, head=False)),
            first_gpu=role.first_gpu + on_first,
            gpus=role.gpus - on_first,
            per="node",
            after=(name,),
        )
        services.append(workers)
    after = tuple(service.name for service in services)
    driver = replace(role, per="job", ray=False, after=after, env=env | {"RAY_ADDRESS": address})
    return [*services, driver]
