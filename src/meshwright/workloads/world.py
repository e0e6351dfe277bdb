"""The process groups of a job: all its ranks, and the mesh of ranks that runs one call."""

import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import DeviceMesh

from meshwright.base.errors import MeshwrightError
from meshwright.base.vendors import VENDORS
from meshwright.spec.placement import Placement

T = TypeVar("T")

# A rank may wait on the host for another's whole call, so detecting a stall is left to the agent.
_HOST_TIMEOUT = timedelta(days=1)


class World:
    """All ranks, started with torchrun's variables; without them, this process alone.

    Model tensors use the device's backend (NCCL on GPUs). All else uses gloo, on the host.
    """

    def __init__(self, vendor: str = "cpu", timeout_s: float = 1800) -> None:
        self.device = _take_device(vendor)
        self._backend = VENDORS[vendor].collectives
        self._timeout = timedelta(seconds=timeout_s)
        self._groups: dict[tuple[tuple[int, ...], bool], dist.ProcessGroup] = {}
        if not dist.is_initialized():
            alone: dict[str, Any] = {"store": HashStore(), "rank": 0, "world_size": 1}
            several = int(os.environ.get("WORLD_SIZE", 1)) > 1
            dist.init_process_group("gloo", timeout=_HOST_TIMEOUT, **({} if several else alone))
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()

    def group(self, ranks: Iterable[int], *, host: bool = False) -> dist.ProcessGroup:
        """Return the group of `ranks`. Every rank must ask for every group, in the same order."""
        key = (tuple(ranks), host)
        if key not in self._groups:
            self._groups[key] = dist.new_group(
                list(key[0]),
                backend="gloo" if host else self._backend,
                timeout=_HOST_TIMEOUT if host else self._timeout,
            )
        return self._groups[key]

    def groups(self) -> list[dist.ProcessGroup]:
        """Return the groups that this rank belongs to, in the order in which they were made."""
        return [group for (ranks, _), group in self._groups.items() if self.rank in ranks]

    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Return the value of every rank, or of every rank in `group`, on each of them."""
        values = [value] * dist.get_world_size(group)
        if len(values) > 1:
            dist.all_gather_object(values, value, group=group)
        return values

    def concatenate(self, part: list[T]) -> list[T]:
        return list(chain.from_iterable(self.gather(part)))

    def share(self, count: int) -> slice:
        """Return this rank's part of `count` items."""
        return even_part(count, self.size, self.rank)

    def synchronize(self) -> None:
        """Wait for this rank's device, so that a clock reading covers its work."""
        torch.get_device_module(self.device).synchronize()

    def seed(self, seed: int) -> None:
        """`torch.manual_seed` for our device alone, which spares a millisecond a step."""
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.get_device_module(self.device).manual_seed(seed)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)


def even_part(count: int, parts: int, index: int) -> slice:
    return slice(count * index // parts, count * (index + 1) // parts)


def _take_device(vendor: str) -> torch.device:
    kind = VENDORS[vendor].torch_device
    if kind == "cpu":
        return torch.device(kind)
    module = getattr(torch, kind, None)
    index = int(os.environ.get("LOCAL_RANK", 0))
    found = module.device_count() if module and module.is_available() else 0
    if module is None or index >= found:
        raise MeshwrightError(
            f"the plan needs {vendor} device {index} of this node, but torch {torch.__version__} "
            f"sees {found}",
            remedy="Install a torch built for the devices, or set cluster.device=cpu.",
        )
    # NCCL and FSDP both take the current device for their own.
    module.set_device(index)
    return torch.device(kind, index)


class CallMesh:
    """The ranks that run one call, with their data-parallel and tensor-parallel groups.

    Every rank of the world must construct every mesh, whether or not it is a member.
    """

    def __init__(self, world: World, placement: Placement) -> None:
        self.world, self.placement, self.layout = world, placement, placement.layout
        span, tp = placement.span, self.layout.tp
        self.member = world.rank in span
        self.leads = world.rank == span[0]
        self.dp_rank, self.tp_rank = divmod(world.rank - span[0], tp)
        self.host_group = world.group(span, host=True)
        self._dp_ranks = span[self.tp_rank :: tp]
        dp_groups = [world.group(span[first::tp]) for first in range(tp)]
        tp_groups = [world.group(span[first : first + tp]) for first in range(0, len(span), tp)]
        alone = [world.group([rank]) for rank in span]
        if self.member:
            self.dp_group, self.tp_group = dp_groups[self.tp_rank], tp_groups[self.dp_rank]
            self._alone = alone[world.rank - span[0]]

    def fsdp_mesh(self) -> DeviceMesh:
        """Return FSDP's mesh. Without ZeRO it replicates over dp, and shards over one rank."""
        kind = self.world.device.type
        if self.layout.zero or self.layout.dp == 1:
            return DeviceMesh.from_group(self.dp_group, kind)
        return DeviceMesh.from_group(
            [self.dp_group, self._alone],
            kind,
            mesh=[[rank] for rank in self._dp_ranks],
            mesh_dim_names=("replicate", "shard"),
        )

    def rows(self, count: int) -> torch.Tensor:
        """Return the indices of this data-parallel rank's rows, in a batch of `count`."""
        return torch.arange(count)[even_part(count, self.layout.dp, self.dp_rank)]

    def passes(self, count: int) -> Sequence[torch.Tensor]:
        """Return this rank's `rows` in micro-batches. All ranks get as many, so some may be empty.

        Under FSDP every rank must take part in every pass, even with no row left.
        """
        return self.rows(count).tensor_split(
            -(-count // (self.layout.dp * self.layout.micro_batch))
        )

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        """Return the sum over all members, on the host."""
        values = values.cpu()
        if self.layout.gpus > 1:
            dist.all_reduce(values, group=self.host_group)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every member's value, on every member."""
        return self.world.gather(value, self.host_group)
