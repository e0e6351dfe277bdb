"""One whole copy of a model in each node's memory, which ranks write and vLLM's processes read.

It is an anonymous file, so it has no name for another user to open, does not count against the size
of /dev/shm, and vanishes with the last process that holds it, however that ends.
"""

import mmap
import os
import socket
from collections.abc import Mapping
from itertools import groupby
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.spec.layout import Layout
from meshwright.spec.placement import Placement
from meshwright.workloads.resharding import Resharding
from meshwright.workloads.shards import ParameterShape, box_of
from meshwright.workloads.world import CallMesh, World

_ALIGNMENT_BYTES = 64

Entry = tuple[int, tuple[int, ...], str]
"""A tensor's offset in bytes, its shape, and the name of its dtype in torch."""


def ranks_by_node(world: World, span: range) -> list[range]:
    """Cut a span at the borders of nodes. Every rank of the world must call this."""
    nodes = world.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
    stretches = [list(ranks) for _, ranks in groupby(span, nodes.__getitem__)]
    return [range(ranks[0], ranks[-1] + 1) for ranks in stretches]


class HostWeights:
    """The weights of a call, on each node of its span. Every rank of the world must construct it.

    Each of a node's ranks receives and writes an equal share of every parameter's rows.
    """

    def __init__(self, mesh: CallMesh, source: Placement) -> None:
        world = mesh.world
        self._mesh = mesh
        self.nodes = ranks_by_node(world, mesh.placement.span)
        self._places = [Placement(node[0], Layout(dp=len(node), zero=3)) for node in self.nodes]
        self._moves = [Resharding(world, source, place) for place in self._places]
        self._mine = next((place for place in self._places if world.rank in place.span), None)
        self._parts: dict[str, Tensor] = {}
        self.descriptor = self._open() if mesh.member else -1
        self.entries: dict[str, Entry] = {}

    def _open(self) -> int:
        """Return this node's file, which its first rank makes."""
        mesh, rank = self._mesh, self._mesh.world.rank
        first = next(node[0] for node in self.nodes if rank in node)
        descriptor = os.memfd_create("meshwright-weights") if rank == first else -1
        paths = mesh.gather(f"/proc/{os.getpid()}/fd/{descriptor}")
        if rank != first:
            descriptor = os.open(paths[first - mesh.placement.first_gpu], os.O_RDWR)
        return descriptor

    def allocate(
        self,
        shapes: Mapping[str, ParameterShape],
        dtype: torch.dtype,
        constants: Mapping[str, Tensor],
    ) -> None:
        """Make room for the parameters, and store the `constants`, which never change."""
        wanted = {name: (entry.shape, dtype) for name, entry in shapes.items()}
        wanted |= {name: (tuple(each.shape), each.dtype) for name, each in constants.items()}
        size = 0
        for name, (shape, kind) in wanted.items():
            self.entries[name] = (size, shape, str(kind).removeprefix("torch."))
            size += -(-prod(shape) * kind.itemsize // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        os.ftruncate(self.descriptor, size)
        memory = mmap.mmap(self.descriptor, size)
        for name, (shape, kind) in wanted.items():
            offset = self.entries[name][0]
            whole = torch.frombuffer(memory, dtype=kind, count=prod(shape), offset=offset)
            if name in constants:
                whole.view(shape).copy_(constants[name])
            elif self._mine:
                rows = box_of(shapes[name], self._mine, self._mesh.world.rank)[0]
                self._parts[name] = whole.view(shape)[rows.start : rows.stop]

    def barrier(self) -> None:
        """Wait on the host for the other ranks of the next `fill`."""
        for move in self._moves:
            move.barrier()

    def fill(
        self, shapes: Mapping[str, ParameterShape], held: Mapping[str, Tensor], dtype: torch.dtype
    ) -> None:
        """Copy the source's weights, of which this rank has `held`, to every node."""
        for move in self._moves:
            move.run(shapes, held, self._parts, dtype)
        if self._mesh.member:
            dist.barrier(self._mesh.host_group)

    def close(self) -> None:
        self._parts.clear()
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1
