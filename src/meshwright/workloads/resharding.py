"""Resharding: copying a model's weights from one placement to another, device to device."""

from collections.abc import Iterator, Mapping
from itertools import chain
from math import ceil, prod

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.spec.placement import Placement
from meshwright.workloads.shards import ParameterShape, box_of, holders, inside, overlap
from meshwright.workloads.world import World, even_part

# Weights cross in buckets, which bounds the buffers beside the two copies.
BUCKET_ELEMENTS = 2**26

Piece = tuple[str, tuple[slice, ...]]
"""A parameter's name, and an index into this rank's part of it."""
PiecesByRank = dict[int, list[Piece]]


class Resharding:
    """Reshards weights between two placements. Every rank of the world must construct it."""

    def __init__(self, world: World, source: Placement, target: Placement) -> None:
        self._world, self._source, self._target = world, source, target
        self._ranks = sorted({*source.span, *target.span})
        self._group = world.group(self._ranks)
        self._host_group = world.group(self._ranks, host=True)
        self._buckets: list[tuple[PiecesByRank, PiecesByRank, int]] = []

    def barrier(self) -> None:
        """Wait for the other ranks on the host, where their long calls cause no NCCL timeout."""
        if self._world.rank in self._ranks:
            dist.barrier(self._host_group)

    @torch.no_grad()
    def run(
        self,
        shapes: Mapping[str, ParameterShape],
        source: Mapping[str, Tensor],
        target: Mapping[str, Tensor],
        dtype: torch.dtype,
    ) -> None:
        """Fill this rank's `target` parts from all ranks' `source` parts. Either may be empty."""
        me = self._world.rank
        if me not in self._ranks:
            return
        self._buckets = self._buckets or [
            (*self._route(shapes, names), sum(prod(shapes[name].shape) for name in names))
            for names in _bucketed(shapes)
        ]
        for to_send, to_receive, elements in self._buckets:
            # Read each part once, since reading may merge an adapter into it.
            held = {n: source[n] for n in {n for n, _ in chain(*to_send.values())}}
            sends = {r: [held[n][at] for n, at in to_send[r]] for r in self._ranks}
            receives = {r: [target[n][at] for n, at in to_receive[r]] for r in self._ranks}
            for mine, theirs in zip(receives[me], sends[me], strict=True):
                mine.copy_(theirs)
            # A parameter larger than a bucket, such as an embedding, crosses in several rounds.
            rounds = ceil(elements / BUCKET_ELEMENTS) if len(self._ranks) > 1 else 0
            for index in range(rounds):
                out, back = (_rows(each | {me: []}, rounds, index) for each in (sends, receives))
                self._exchange(out, back, dtype)

    def _route(
        self, shapes: Mapping[str, ParameterShape], names: list[str]
    ) -> tuple[PiecesByRank, PiecesByRank]:
        """Return the pieces of these parameters that this rank sends, and that it receives."""
        me = self._world.rank
        sends: PiecesByRank = {rank: [] for rank in self._ranks}
        receives: PiecesByRank = {rank: [] for rank in self._ranks}
        for name in names:
            wanted = {rank: box_of(shapes[name], self._target, rank) for rank in self._target.span}
            for held, ranks in holders(shapes[name], self._source).items():
                for receiver in wanted if me in ranks else wanted.keys() & {me}:
                    if (part := overlap(held, wanted[receiver])) is None:
                        continue
                    sender = receiver if receiver in ranks else ranks[receiver % len(ranks)]
                    if sender == me:
                        sends[receiver].append((name, inside(part, held)))
                    if receiver == me:
                        receives[sender].append((name, inside(part, wanted[me])))
        return sends, receives

    def _exchange(
        self, sends: dict[int, list[Tensor]], receives: dict[int, list[Tensor]], dtype: torch.dtype
    ) -> None:
        def buffer(pieces: dict[int, list[Tensor]]) -> tuple[Tensor, list[int]]:
            sizes = [sum(piece.numel() for piece in each) for each in pieces.values()]
            return torch.empty(sum(sizes), dtype=dtype, device=self._world.device), sizes

        outgoing, send_sizes = buffer(sends)
        incoming, receive_sizes = buffer(receives)
        for piece, slot in _slots(sends, outgoing):
            slot.copy_(piece)
        dist.all_to_all_single(incoming, outgoing, receive_sizes, send_sizes, group=self._group)
        for piece, slot in _slots(receives, incoming):
            piece.copy_(slot)


def _rows(pieces: dict[int, list[Tensor]], parts: int, index: int) -> dict[int, list[Tensor]]:
    """Return the same part of each piece's rows."""
    return {
        rank: [piece[even_part(len(piece), parts, index)] for piece in each]
        for rank, each in pieces.items()
    }


def _slots(pieces: dict[int, list[Tensor]], buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each piece with its stretch of the flat `buffer`."""
    start = 0
    for piece in chain(*pieces.values()):
        yield piece, buffer[start : start + piece.numel()].view(piece.shape)
        start += piece.numel()


def _bucketed(shapes: Mapping[str, ParameterShape]) -> list[list[str]]:
    buckets: list[list[str]] = []
    room = 0
    for name, entry in shapes.items():
        if prod(entry.shape) > room:
            buckets.append([])
            room = BUCKET_ELEMENTS
        buckets[-1].append(name)
        room -= prod(entry.shape)
    return buckets
