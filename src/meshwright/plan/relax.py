"""Relaxations of the placement problem, which give lower bounds on the makespan."""

from dataclasses import dataclass, replace
from itertools import product

from meshwright.plan.table import CostTable
from meshwright.spec.flow import MAX_CALLS

_MOST_STAGES = 3


@dataclass(frozen=True)
class FlowStage:
    """Calls that must all run between one call's end and another's start, such as the scoring.

    They compete for the GPUs, so the stage lasts longer than its longest call. The first three
    fields are bit masks of calls.
    """

    members: int
    after: int
    before: int
    least_us: int = 0


def find_stages(table: CostTable) -> list[FlowStage]:
    """Return the largest stages of a flow that hold several calls."""
    calls, ancestors, descendants = range(len(table.calls)), table.ancestors, table.descendants
    between = {descendants[first] & ancestors[last] for first, last in product(calls, calls)}
    largest = sorted(between, key=lambda members: (-members.bit_count(), members))
    return [
        FlowStage(
            members,
            after=sum(1 << call for call in calls if not members & ~descendants[call]),
            before=sum(1 << call for call in calls if not members & ~ancestors[call]),
        )
        for members in largest[: min(_MOST_STAGES, MAX_CALLS - len(calls))]
        if members.bit_count() > 1
    ]


def stage_table(table: CostTable, stage: FlowStage) -> CostTable:
    """Return the problem of running a stage once, with the cluster to itself."""
    members = [call for at, call in enumerate(table.calls) if stage.members >> at & 1]
    names = {call.name for call in members}
    calls = tuple(
        replace(
            call,
            after=tuple(name for name in call.after if name in names),
            after_previous=(),
            weights_from=None,
        )
        for call in members
    )
    return replace(table, calls=calls, iterations=1, space=replace(table.space, same_degrees=()))


def plain_bound_us(table: CostTable) -> int:
    """Return the larger of two lower bounds: the critical path, and total GPU time / GPUs."""
    least = {call.name: int(call.rows.time_us.min()) for call in table.calls}
    ends = dict.fromkeys(least, 0)
    for _ in range(table.iterations):
        previous = dict(ends)
        for call in table.calls:
            waits = [ends[name] for name in (call.name, *call.after)]
            waits += [previous[name] for name in call.after_previous]
            ends[call.name] = max(waits) + least[call.name]
    area = sum(int((call.rows.time_us * call.rows.layouts.gpus).min()) for call in table.calls)
    return max(*ends.values(), area * table.iterations // table.gpus)
