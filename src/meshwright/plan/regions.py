"""Regions of the search space: a set that covers every plan, and neighbourhoods of one plan."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from meshwright.plan.table import CostTable


@dataclass(frozen=True)
class Region:
    """An order of the calls, and bit masks of the calls that each must and must not overlap."""

    order: tuple[int, ...]
    meets: list[int]
    apart: list[int]
    unplaced: int = 0
    """A bit for each call that takes only its least time, and no GPUs. That relaxes the problem."""


def every_region(table: CostTable, unplaced: int = 0) -> Iterator[Region]:
    """Yield a region per order. Neighbours on separate GPUs can swap, so one order has them."""
    count, needs = len(table.calls), table.ancestors

    def orders(begun: tuple[int, ...], done: int) -> Iterator[tuple[int, ...]]:
        if done == (1 << count) - 1:
            yield begun
        for call in range(count):
            if not done >> call & 1 and not needs[call] & ~done:
                yield from orders((*begun, call), done | 1 << call)

    for order in orders((), unplaced):
        meets = [0] * count
        for a, b in pairwise(order):
            # A call that takes weights brings its moves along, and those hold other GPUs too.
            if a > b and not (table.calls[a].weights_from or table.calls[b].weights_from):
                meets[a] |= 1 << b
        yield Region(_completed(table, order), meets, [0] * count, unplaced)


def _completed(table: CostTable, order: Sequence[int]) -> tuple[int, ...]:
    """Add the missing calls to an order, each as late as its followers allow."""
    whole = list(order)
    for call in range(len(table.calls)):
        if call not in order:
            whole.insert(_places(table, whole, call)[-1], call)
    return tuple(whole)


def _places(table: CostTable, order: Sequence[int], call: int) -> range:
    """Return the positions in an order at which a call may be inserted."""
    after = [at + 1 for at, other in enumerate(order) if table.ancestors[call] >> other & 1]
    before = [at for at, other in enumerate(order) if table.ancestors[other] >> call & 1]
    return range(max(after, default=0), min(before, default=len(order)) + 1)


def region_of(order: tuple[int, ...], meets: list[int], free: Collection[int] = ()) -> Region:
    """Return the region in which all calls but the `free` ones share GPUs as `meets` says."""
    calls = range(len(order))
    kept = sum(1 << call for call in calls if call not in free)
    masks = [0 if call in free else kept for call in calls]
    return Region(
        order,
        [mask & met for mask, met in zip(masks, meets, strict=True)],
        [mask & ~met for mask, met in zip(masks, meets, strict=True)],
    )


def region_near(
    table: CostTable, order: tuple[int, ...], meets: list[int], random: Random
) -> Region:
    """Free a few calls to go anywhere, and keep who shares GPUs with whom among the rest."""
    free = random.sample(order, min(len(order), random.randint(1, 5)))
    moved = list(order)
    for call in free:
        if random.random() < 0.9:
            moved.remove(call)
            moved.insert(random.choice(_places(table, moved, call)), call)
    return region_of(tuple(moved), meets, free)
