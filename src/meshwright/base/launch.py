"""The frozen launch: what compiling a recipe produces, and all that an agent needs to run it.

Devices are numbered across the job, node after node, so a role or a pool is a span of numbers.
The agent maps them to its node's real ids when it starts.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from meshwright.base.files import load_document, write_document

FORMAT = "launch/1"
NODE_CHECK = "node-check"
"""The role that tests nodes, in a launch of its own."""
NodeCheck = Literal["never", "before", "after_failure", "always", "only"]
# A stored launch must have these keys: with their defaults, a different job would run.
_NEEDED = (
    *("pools", "vendor", "nodes", "gpus_per_node", "env", "source", "secrets"),
    *("target", "target.backend"),
)

# No argument or variable can hold a NUL, so no text of a user's is ever taken for a reference.
_LATE = re.compile("\0([^\0]*)\0")


def late(variable: str) -> str:
    """Return a placeholder, for an argument or a value, that a rank's variable later replaces.

    It serves what is unknown until the rank starts (addresses, ports) and what must not be
    stored (secrets). In the value of the variable itself, it means the inherited value.
    """
    return f"\0{variable}\0"


def resolve_late(text: str, lookup: Callable[[str], str]) -> str:
    """Return `text` with each placeholder replaced by `lookup` of its variable's name."""
    return _LATE.sub(lambda match: lookup(match[1]), text) if "\0" in text else text


def resolve_from(text: str, env: Mapping[str, str]) -> str:
    """Replace placeholders from `env`. As in a shell, an unset variable is empty."""
    return resolve_late(text, lambda name: env.get(name, ""))


def show_late(text: str) -> str:
    """Return `text` for display, with each placeholder as `${NAME}`."""
    return resolve_late(text, lambda name: f"${{{name}}}")


def role_variable(role: str, part: Literal["HOST", "PORT", "ADDRESS"]) -> str:
    """Return the variable that tells where a role's first node listens. ADDRESS is HOST:PORT."""
    return f"MESHWRIGHT_ROLE_{re.sub('[^A-Z0-9]', '_', role.upper())}_{part}"


@dataclass(frozen=True)
class Ready:
    """A role's readiness check. A port or an HTTP page is probed on the role's first node."""

    kind: Literal["port", "http", "log"]
    value: str = ""
    """For http a path or a URL; for log a regular expression."""
    timeout_s: float = 600
    every_node: bool = False
    """For log: wait for the line from each of the role's nodes, not from any one."""


@dataclass(frozen=True)
class LaunchRole:
    """A command, with the devices that it runs on and how its processes are supervised."""

    name: str
    argv: tuple[str, ...]
    first_gpu: int = 0
    gpus: int = 1
    """With 0, `per: node` runs a process on every node, and any other `per` one on node 0."""
    per: Literal["gpu", "node", "job"] = "gpu"
    env: Mapping[str, str] = field(default_factory=dict)
    after: tuple[str, ...] = ()
    """Roles to wait for: until ready where they have a test, else until started if they are
    services, else until they have succeeded."""
    ready: Ready | None = None
    service: bool = False
    """Stopped when all other roles have ended."""
    port: int | None = None
    """The role's own port, for a server. None picks a free one. Rendezvous ports are apart."""
    stall_s: float | None = None
    progress: str = ""
    """A regular expression. Once a line has matched it, only such lines put off a stall."""
    checkpoint_signal: str = "SIGTERM"
    ray: bool = False
    """Start a Ray cluster over the role's devices, and give its one process RAY_ADDRESS."""
    least_pause_s: float = 30
    """No shorter pause between steps is taken for a hang."""
    stop_on_hang: bool = False
    """Stop a role that has hung, as `stall_s` and restarts also do."""
    checks_nodes: bool = False
    """It tests each node, and a node on which it fails while most pass is a bad one."""


@dataclass(frozen=True)
class DevicePool:
    """Devices that no role runs on, and that the job's processes borrow through leases."""

    name: str
    first_gpu: int
    gpus: int
    concurrency: int | None = None
    """The most leases at once on a node."""


@dataclass(frozen=True)
class Queue:
    """A scheduler's queue or partition, with its limits."""

    name: str
    min_nodes: int = 1
    max_nodes: int | None = None
    min_walltime_s: float = 0
    max_walltime_s: float | None = None
    max_jobs: int | None = None
    """Per user, queued and running together."""
    by_request: bool = False
    """Used only when the recipe names it."""


@dataclass(frozen=True)
class Container:
    """The container in which each node's agent and ranks run."""

    runtime: Literal["apptainer", "pyxis", "docker", "podman", "kubernetes"]
    image: str
    mounts: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    python: str = "python3"


@dataclass(frozen=True)
class Kubernetes:
    """What a launch asks of a Kubernetes cluster. `recipe.kubernetes` describes most fields."""

    volume: str
    namespace: str = ""
    context: str = ""
    mount: str = "/volume"
    mounted_here: bool = False
    gpu_resource: str = ""
    rdma: Mapping[str, int] = field(default_factory=dict)
    shared_memory_bytes: int | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: tuple[Mapping[str, Any], ...] = ()
    start_timeout_s: float = 900
    patch: Mapping[str, Any] = field(default_factory=dict)
    owner: tuple[int, int] | None = None
    """The user and the group that pods run as, if not the image's."""
    checkout: str = ""
    """The folder of which the run has a frozen copy. Pods see that copy in its place too."""
    assets: tuple[str, ...] = ()
    """The paths of the staged assets, which pods must see at the same paths."""


@dataclass(frozen=True)
class Target:
    """Where a launch runs, and what it asks of the scheduler."""

    backend: str = "local"
    walltime_s: float | None = None
    warning_s: float = 120
    """How long before the time limit ranks are asked to checkpoint; a quarter of it at most."""
    account: str = ""
    queue: str = ""
    """Empty means the first of `queues` that the job fits."""
    queues: tuple[Queue, ...] = ()
    cpus_per_node: int | None = None
    gres: str = "gpu"
    """Slurm's name for the devices, such as `gpu:h100` or `npu`; empty to ask for none."""
    segment: int = 0
    """Slurm's `--segment`, the nodes to take from each NVLink domain; 0 to ask for none."""
    select: str = ""
    """What follows the node count in PBS's `select`, such as `system=polaris`."""
    resources: Mapping[str, str] = field(default_factory=dict)
    """PBS's other `-l` resources, or a pod's."""
    options: tuple[str, ...] = ()
    """Further options of sbatch or qsub, one directive each."""
    launcher: tuple[str, ...] = ()
    """Replaces srun or mpiexec. It must start one process per node; `{nodes}` is their count."""
    allocation: Literal["auto", "new"] = "auto"
    """`auto` uses the allocation that we are inside, if it is large enough."""
    modules: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    """Shell lines, run on each node before its agent."""
    container: Container | None = None
    kubernetes: Kubernetes | None = None
    ray: bool = False
    """Under Slurm or PBS: start Ray across the allocation, and the agents through it."""
    ray_address: str = ""
    """An existing cluster. Empty means a private one."""
    spares: int = 0
    """Nodes to ask for beyond the job's own, to take the place of bad ones."""
    bad_node_s: float = 86400
    """How long a node that this job finds bad stays on its site's list."""
    exclude: tuple[str, ...] = ()
    """The nodes that this submission must not get."""
    hosts: tuple[str, ...] = ()
    """The nodes of the allocation on which this attempt runs. Empty means any."""

    @property
    def warning_lead_s(self) -> float:
        return min(self.warning_s, (self.walltime_s or 0) / 4)


@dataclass(frozen=True)
class LogFormat:
    """How the job parses its own logs to watch its loss. By default the dialect is detected."""

    dialect: str | None = None
    pattern: str | None = None
    stop_on_nan: bool = True


@dataclass(frozen=True)
class Notify:
    """Whom a job tells of its end. The webhook's address is a placeholder for a secret."""

    run: tuple[str, ...] = ()
    webhook: str = ""
    when: tuple[str, ...] = ("succeeded", "failed", "cancelled")
    timeout_s: float = 20


class LaunchRank(NamedTuple):
    """One process of a role."""

    role: LaunchRole
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node: int
    role_node: int
    """The node's place among the role's nodes."""
    role_nodes: int


@dataclass(frozen=True)
class Launch:
    """A compiled job, as launch.json stores it."""

    name: str
    cwd: str
    roles: tuple[LaunchRole, ...]
    pools: tuple[DevicePool, ...] = ()
    vendor: str = "cpu"
    """nvidia, amd, ascend or cpu."""
    nodes: int = 1
    gpus_per_node: int = 1
    env: Mapping[str, str] = field(default_factory=dict)
    """Overrides inherited and sourced variables. A role's own `env` overrides it in turn."""
    source: tuple[str, ...] = ()
    """Vendor scripts, sourced by bash on each node."""
    secrets: tuple[str, ...] = ()
    """Declared names. Values are never part of a launch."""
    grace_s: float = 10
    restarts: int = 0
    """New attempts after a rank fails or stalls."""
    preemption_requeues: int = 3
    time_limit_requeues: int = 0
    target: Target = Target()
    log: LogFormat = LogFormat()
    node_check: NodeCheck = "never"
    notify: Notify | None = None

    @property
    def nodes_requested(self) -> int:
        return self.nodes + self.target.spares

    @property
    def checkpoint_grace_s(self) -> float:
        """How long ranks get when a scheduler ends the job. It may well allow less."""
        return max(self.grace_s, self.target.warning_s)

    @property
    def devices_used(self) -> int:
        """The number of devices, counted across the job, up to the last of any role or pool."""
        spans: list[LaunchRole | DevicePool] = [*self.roles, *self.pools]
        return max(span.first_gpu + span.gpus for span in spans)

    @property
    def devices_per_node(self) -> int:
        """How many devices to ask for on each node. A job on one node may take only some."""
        return min(self.gpus_per_node, self.devices_used)

    def slots(self, span: LaunchRole | DevicePool, node: int) -> range:
        """Return which of a node's devices belong to a role or a pool."""
        start = span.first_gpu - node * self.gpus_per_node
        return range(max(start, 0), min(start + span.gpus, self.gpus_per_node))

    def nodes_of(self, role: LaunchRole) -> range:
        """Return the nodes on which a role has processes."""
        if not role.gpus:
            return range(self.nodes if role.per == "node" else 1)
        first = role.first_gpu // self.gpus_per_node
        last = (role.first_gpu + role.gpus - 1) // self.gpus_per_node
        return range(first, (first if role.per == "job" else last) + 1)

    def world_size(self, role: LaunchRole) -> int:
        return role.gpus if role.per == "gpu" and role.gpus else len(self.nodes_of(role))

    def ranks(self, role: LaunchRole, node: int) -> list[LaunchRank]:
        nodes = self.nodes_of(role)
        if node not in nodes:
            return []
        first, count = nodes.index(node), 1
        if role.per == "gpu" and role.gpus:
            slots = self.slots(role, node)
            first, count = node * self.gpus_per_node + slots.start - role.first_gpu, len(slots)
        size = self.world_size(role)
        return [
            LaunchRank(role, first + local, size, local, count, node, nodes.index(node), len(nodes))
            for local in range(count)
        ]


def save_launch(launch: Launch, path: Path) -> None:
    write_document(path, FORMAT, asdict(launch))


def load_launch(path: Path) -> Launch:
    remedy = "`mw resume RUN` compiles it again from recipe.json, unless the run has succeeded."
    return load_document(path, FORMAT, Launch, needs=_NEEDED, remedy=remedy)
