"""The `cluster` section: the hardware and the scheduler's settings. Site files mostly hold this."""

import re
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from meshwright.base.launch import Container, Queue, Target
from meshwright.recipe.fields import Argv, Count, Duration, Many, RecipeSection, Size, Wait, Word
from meshwright.recipe.kubernetes import KubernetesSection, ObjectName
from meshwright.recipe.tree import is_null


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("expected one line of text")
    return text


def _option(text: str) -> str:
    if not text.startswith("-"):
        raise ValueError("expected an option, such as --qos=high or -W group_list=lab")
    if "-V" in text.split():
        raise ValueError("qsub's -V would show every variable, secrets too; they travel without it")
    return text


def is_ssh_host(text: str) -> bool:
    return re.fullmatch(r"\w[\w.@:%+/\[\]-]*", text, re.ASCII) is not None


def _host(text: str) -> str:
    if text and not is_ssh_host(text):
        raise ValueError("expected HOST or USER@HOST; ssh's options belong in ~/.ssh/config")
    return text


def _device(value: Any) -> str | dict[str, Any] | None:
    """Accept a name or a description, whose figures `spec.device_description` checks."""
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if not is_null(item)}
    if value is None or isinstance(value, str):
        return value and str(value)
    raise ValueError("expected a device's name, or keys that describe it")


OneLine = Annotated[Word, AfterValidator(_one_line)]
DeviceValue = Annotated[
    str | dict[str, Any] | None,
    PlainValidator(_device, json_schema_input_type=str | dict[str, Any] | None),
]


class QueueSection(RecipeSection):
    name: OneLine
    """The name of the queue or partition. Several entries with different limits may share it."""
    min_nodes: Count = 1
    """The fewest nodes that a job in this queue may request."""
    max_nodes: Count | None = None
    """The most nodes that a job in this queue may request."""
    min_walltime: Duration | None = None
    """The shortest time limit that a job in this queue may request."""
    max_walltime: Duration | None = None
    """The longest time limit that a job in this queue may request."""
    max_jobs: Count | None = None
    """The most jobs that one user may have queued or running. Further jobs wait to be submitted."""
    by_request: bool = False
    """Never choose this queue automatically; use it only when `cluster.queue` names it."""

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.min_nodes > (self.max_nodes or self.min_nodes):
            raise ValueError("`min_nodes` is above `max_nodes`")
        if self.min_walltime and self.min_walltime > (self.max_walltime or self.min_walltime):
            raise ValueError("`min_walltime` is above `max_walltime`")
        return self

    def queue(self) -> Queue:
        times = self.min_walltime or 0, self.max_walltime
        return Queue(
            self.name, self.min_nodes, self.max_nodes, *times, self.max_jobs, self.by_request
        )


class ContainerSection(RecipeSection):
    runtime: Literal["apptainer", "pyxis", "docker", "podman"] | None = None
    """The container runtime that runs the image. Every backend but `kubernetes` needs one."""
    image: Annotated[OneLine, Field(min_length=1)]
    """The image's name or path, in the form that the runtime expects."""
    mounts: Many[Word] = ()
    """Extra HOST:CONTAINER mounts. The run, working folder and meshwright are always mounted."""
    options: Many[Word] = ()
    """Extra command-line arguments for the runtime."""
    python: Word = "python3"
    """The image's Python, which runs the agent. It must be 3.11 or later, and needs no packages."""


class RemoteSection(RecipeSection):
    folder: Annotated[OneLine, Field(min_length=1)] = "~/.meshwright"
    """The folder there for runs, sent code and meshwright itself. The job's nodes must see it."""
    python: OneLine = ""
    """A Python there, 3.11 or later, whose packages the job can use. By default the first found."""
    setup: Many[Word] = ()
    """Lines of bash to run on the login node before each command, such as `module load python`."""


class ClusterSection(RecipeSection):
    backend: Annotated[str, AfterValidator(str.lower)] = "local"
    """The backend that starts the job: `local`, `slurm`, `pbs`, `ray` or `kubernetes`."""
    ssh: Annotated[Word, AfterValidator(_host)] = ""
    """A host of your ssh configuration from which to submit, in place of [this machine](ssh.md)."""
    remote: RemoteSection = Field(default_factory=RemoteSection)
    """Where and how meshwright runs on the `ssh` host."""
    device: DeviceValue = None
    """A device's name or [description](devices.md). By default this machine's, else `cpu`."""
    nodes: int | None = Field(None, ge=1, le=100_000)
    """The number of nodes. By default 1 locally, and elsewhere what the roles and pools need."""
    spares: int = Field(0, ge=0, le=10_000)
    """Further nodes to request from Slurm or PBS, which take the place of bad ones."""
    bad_node_time: Wait = 86400
    """How long later jobs leave out a node that this one finds bad. With 0 none is listed."""
    gpus_per_node: Count | None = None
    """The GPUs in a node. By default this machine's or, under a scheduler, the usual number."""
    cpus_per_node: Count | None = None
    """The CPUs in a node. A job requests them in proportion to its GPUs; by default one per GPU."""
    network_gbps: float | None = Field(None, gt=0)
    """Gbit/s per node and direction, for planning. By default the device's usual network."""
    host_memory: Size | None = None
    """A node's host memory, which limits what a plan offloads. By default three times its GPUs'
    memory, and at most 256 GiB for each."""
    account: OneLine = ""
    """The account or project to charge."""
    queue: OneLine = ""
    """The queue, partition or Kueue queue. By default the first of `queues` that takes the job."""
    queues: tuple[QueueSection, ...] = ()
    """The site's queues and their limits, in order of preference."""
    walltime: Duration | None = None
    """The job's time limit."""
    warning: Wait = 120
    """Ask ranks to checkpoint this long before the time limit; at most a quarter of the limit."""
    gres: OneLine = "gpu"
    """Slurm's resource name for the devices, such as `gpu:h100`. If empty, none are requested."""
    segment: int | None = Field(None, ge=0, le=100_000)
    """Slurm's `--segment`: the nodes to take from each NVLink domain. By default as many as divide
    the job evenly, on devices such as the GB200. 0 asks for none."""
    select: OneLine = ""
    """The part of PBS's `select` statement after the node count. By default `ncpus` and `ngpus`."""
    resources: dict[OneLine, OneLine] = Field(default_factory=dict)
    """Other resources to request: from PBS, such as `filesystems`; for a pod, such as `memory`."""
    options: Many[Annotated[OneLine, AfterValidator(_option)]] = ()
    """Extra options for sbatch or qsub. Each becomes one directive of the job script."""
    launcher: Argv = ()
    """A command to replace srun or mpiexec. It must start one process on each of the `{nodes}`."""
    allocation: Literal["auto", "new"] = "auto"
    """`auto` reuses the allocation that `mw` runs in, if it is large enough; `new` never does."""
    modules: Many[OneLine] = ()
    """Environment modules to load."""
    setup: Many[Word] = ()
    """Lines of bash to run once when the job starts. Ranks inherit their exported variables."""
    container: ContainerSection | None = None
    """Run each node's agent, and so its ranks, in a container."""
    namespace: ObjectName = ""
    """The Kubernetes namespace. By default that of kubectl's context."""
    volume: ObjectName = ""
    """The ReadWriteMany volume claim that holds the run directory under Kubernetes."""
    kubernetes: KubernetesSection | None = None
    """Further settings of the [`kubernetes` backend](kubernetes.md)."""
    ray: bool = False
    """Under Slurm or PBS, start Ray on the job's nodes and launch the agents through it."""
    ray_address: OneLine = ""
    """HOST:PORT of an existing Ray cluster, or `auto`. By default the job starts its own."""

    @field_validator("walltime", "queues", mode="before")
    @classmethod
    def _times_have_units(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a bare number under Slurm, where it means minutes; in recipes it means seconds."""
        queues = [q for q in value if isinstance(q, dict)] if isinstance(value, list) else []
        limits = [queue.get(key) for queue in queues for key in ("min_walltime", "max_walltime")]
        for time in limits if info.field_name == "queues" else [value]:
            if info.data.get("backend") == "slurm" and re.fullmatch(r"\s*[\d.]+\s*", str(time)):
                raise ValueError(f"Slurm reads a bare time as minutes: write {time}m, or {time}s")
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.container and self.container.runtime == "pyxis" and self.backend != "slurm":
            raise ValueError("the runtime `pyxis` needs the backend `slurm`")
        if self.container and (self.ray or self.backend == "ray"):
            raise ValueError("Ray's actors start no `container`; run Ray itself in the image")
        if self.spares and self.backend not in ("slurm", "pbs"):
            raise ValueError("`spares` needs the backend `slurm` or `pbs`")
        if self.backend == "kubernetes":
            self._check_for_kubernetes()
        elif self.container and not self.container.runtime:
            raise ValueError("`container` needs a `runtime`: apptainer, pyxis, docker or podman")
        if self.ray_address and self.backend != "ray":
            raise ValueError("`ray_address` needs the backend `ray`")
        return self

    def _check_for_kubernetes(self) -> None:
        if not (self.volume and self.container):
            raise ValueError("the backend `kubernetes` needs `volume` and `container.image`")
        unused = {
            "container.options": self.container.options,
            "options": self.options,
            "launcher": self.launcher,
            "account": self.account,
        }
        for key in (key for key, value in unused.items() if value):
            raise ValueError(f"Kubernetes has no use for `{key}`; see `kubernetes.patch`")
        if any(queue.max_jobs for queue in self.queues):
            raise ValueError("Kubernetes has no use for `max_jobs`; a Kueue quota limits jobs")

    def target(self) -> Target:
        """Return the section as a launch stores it. A key passes to the field of its name."""
        container, kubernetes = self.container and dict(self.container), None
        if container and self.backend == "kubernetes":
            container["runtime"] = "kubernetes"
            section = self.kubernetes or KubernetesSection()
            kubernetes = section.settings(self.namespace, self.volume)
        keys: dict[str, Any] = dict(self) | {
            "backend": "ray" if self.ray and self.backend == "local" else self.backend,
            "walltime_s": self.walltime,
            "warning_s": self.warning,
            "bad_node_s": self.bad_node_time,
            "segment": self.segment or 0,
            "queues": tuple(section.queue() for section in self.queues),
            "container": container and Container(**container),
            "kubernetes": kubernetes,
        }
        return Target(
            **{each.name: keys[each.name] for each in fields(Target) if each.name in keys}
        )
