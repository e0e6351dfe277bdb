"""Where to search: regions that together cover every plan, and regions around a good one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from meshwright.plan.table import CostTable


@dataclass(frozen=True)
class Region:
    """One order, and for each call a bit for those that share GPUs with it, or must not."""

    order: tuple[int, ...]
    meets: list[int]
    apart: list[int]


def every_region(table: CostTable) -> Iterator[Region]:
    """Yield a region per order. Neighbours on separate GPUs can swap, so one order has them."""
    count, needs = len(table.calls), _needs(table)

    def orders(begun: tuple[int, ...], done: int) -> Iterator[tuple[int, ...]]:
        if len(begun) == count:
            yield begun
        for call in range(count):
            if not done >> call & 1 and not needs[call] & ~done:
                yield from orders((*begun, call), done | 1 << call)

    for order in orders((), 0):
        meets = [0] * count
        for a, b in pairwise(order):
            # A call that takes weights brings its moves along, and those hold other GPUs too.
            if a > b and not (table.calls[a].weights_from or table.calls[b].weights_from):
                meets[a] |= 1 << b
        yield Region(order, meets, [0] * count)


def region_near(
    table: CostTable,
    order: tuple[int, ...],
    meets: list[int],
    random: Random,
    also: tuple[int, ...] = (),
) -> Region:
    """Free a few calls to go anywhere, and keep who shares GPUs with whom among the rest."""
    count, needs = len(order), _needs(table)
    free = [*also, *random.sample(range(count), min(count, random.randint(1, 5)))]
    moved = list(order)
    for call in free:
        if random.random() < 0.9:
            moved.remove(call)
            after = [at + 1 for at, other in enumerate(moved) if needs[call] >> other & 1]
            before = [at for at, other in enumerate(moved) if needs[other] >> call & 1]
            moved.insert(
                random.randint(max(after, default=0), min(before, default=count - 1)), call
            )
    kept = sum(1 << call for call in range(count) if call not in free)
    masks = [0 if call in free else kept for call in range(count)]
    return Region(
        tuple(moved),
        [mask & met for mask, met in zip(masks, meets, strict=True)],
        [mask & ~met for mask, met in zip(masks, meets, strict=True)],
    )


def _needs(table: CostTable) -> list[int]:
    position = table.positions
    return [sum({1 << position[name] for name in call.after}) for call in table.calls]
