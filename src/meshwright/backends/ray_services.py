"""A Ray cluster for a role that needs one (verl, slime), as service roles of the same launch."""

from dataclasses import replace
from pathlib import PurePath

from meshwright.base.launch import Launch, Ready, Role, late, role_variable

QUIET_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_DEDUP_LOGS": "0"}
STARTED = "Ray runtime started"
TOKEN = "RAY_AUTH_TOKEN"


def starts_ray(launch: Launch) -> bool:
    """Say whether the job starts a cluster of its own, which then needs a token."""
    target = launch.target
    uses_ray = target.ray or target.backend == "ray" or any(role.ray for role in launch.roles)
    return uses_ray and not target.ray_address


def ray_start(vendor: str, devices: str, *, head: str = "", join: str = "") -> list[str]:
    """Return the arguments of `ray`. `head` and `join` are HOST:PORT."""
    count = f'--resources={{"NPU": {devices}}}' if vendor == "ascend" else f"--num-gpus={devices}"
    words = ["start", "--block", "--disable-usage-stats", "--log-color=false", count]
    # Free ports throughout, so that jobs can share a node.
    words += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    if join:
        return [*words, f"--address={join}"]
    host, _, port = head.rpartition(":")
    return [
        *words,
        "--head",
        "--include-dashboard=false",
        f"--node-ip-address={host}",
        f"--port={port}",
    ]


def with_ray_services(launch: Launch) -> Launch:
    roles: list[Role] = []
    for role in launch.roles:
        roles += _cluster_for(role, launch) if role.ray else [role]
    return replace(launch, roles=tuple(roles))


def _cluster_for(role: Role, launch: Launch) -> list[Role]:
    head = f"{role.name}-ray"
    address = f"{late(role_variable(head, 'HOST'))}:{late(role_variable(head, 'PORT'))}"
    # Ray must be the one that the role's own Python has.
    program = PurePath(role.argv[0])
    ray = str(program.with_name("ray")) if program.name.startswith("python") else "ray"
    env = {**QUIET_ENV, **role.env}
    count = late("MESHWRIGHT_DEVICE_COUNT")
    first = Role(
        head,
        (ray, *ray_start(launch.vendor, count, head=address)),
        role.first_gpu,
        role.gpus,
        per="job",
        env=env,
        after=role.after,
        ready=Ready("log", STARTED, every_node=True),
        service=True,
    )
    services = [first]
    on_first = len(launch.slots(role, launch.nodes_of(first).start))
    if role.gpus > on_first:
        others = replace(
            first,
            name=f"{head}-worker",
            argv=(ray, *ray_start(launch.vendor, count, join=address)),
            first_gpu=role.first_gpu + on_first,
            gpus=role.gpus - on_first,
            per="node",
            after=(head,),
        )
        services.append(others)
    after = tuple(service.name for service in services)
    driver = replace(role, per="job", ray=False, after=after, env=env | {"RAY_ADDRESS": address})
    return [*services, driver]
