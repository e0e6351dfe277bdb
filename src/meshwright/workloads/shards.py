"""Which shard of each parameter a rank holds.

A shard is a box: a range of indices in each dimension. Resharding, resuming in another layout and
saving a whole model all copy where two boxes overlap.
"""

from dataclasses import dataclass

from meshwright.spec.placement import Placement

Box = tuple[range, ...]


@dataclass(frozen=True)
class ParameterShape:
    """A parameter's whole shape, and the dimension that tensor parallelism splits."""

    shape: tuple[int, ...]
    tp_dim: int | None = None


def box_of(whole: ParameterShape, placement: Placement, rank: int) -> Box:
    layout = placement.layout
    dp_rank, tp_rank = divmod(rank - placement.first_gpu, layout.tp)
    box = [range(size) for size in whole.shape]
    if whole.tp_dim is not None:
        box[whole.tp_dim] = _chunk(box[whole.tp_dim], layout.tp, tp_rank)
    if layout.zero:
        box[0] = _chunk(box[0], layout.dp, dp_rank)
    return tuple(box)


def rows_in_slice(whole: ParameterShape, placement: Placement, rank: int) -> slice:
    """Return the rows of its tensor-parallel slice that a rank holds."""
    layout = placement.layout
    rows = range(whole.shape[0] // (layout.tp if whole.tp_dim == 0 else 1))
    if layout.zero:
        rows = _chunk(rows, layout.dp, (rank - placement.first_gpu) // layout.tp)
    return slice(rows.start, rows.stop)


def _chunk(whole: range, parts: int, index: int) -> range:
    """Cut as `torch.chunk` and FSDP do: the last parts may be short or empty."""
    size = -(-len(whole) // parts)
    return whole[index * size : (index + 1) * size]


def holders(whole: ParameterShape, placement: Placement) -> dict[Box, list[int]]:
    """Return each distinct shard, with the ranks that hold a copy. The first one owns it."""
    found: dict[Box, list[int]] = {}
    for rank in placement.span:
        if all(box := box_of(whole, placement, rank)):
            found.setdefault(box, []).append(rank)
    return found


def owns(whole: ParameterShape, placement: Placement, rank: int) -> bool:
    """Return whether `rank` is the first of those that hold a copy of its shard."""
    dp_rank, tp_rank = divmod(rank - placement.first_gpu, placement.layout.tp)
    first_in_dp = dp_rank == 0 or placement.layout.zero > 0
    return first_in_dp and (tp_rank == 0 or whole.tp_dim is not None)


def overlap(first: Box, second: Box) -> Box | None:
    box = tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return box if all(box) else None


def inside(part: Box, box: Box) -> tuple[slice, ...]:
    """Return the index of `part` in the tensor that holds `box`."""
    return tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, box, strict=True))
