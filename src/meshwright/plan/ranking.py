"""A call's layouts by time, and why each runner-up lost."""

import numpy as np

from meshwright.base.units import format_bytes, format_seconds
from meshwright.cost.estimate import estimate
from meshwright.cost.profile import Profile
from meshwright.plan.fill import fill_table
from meshwright.plan.table import CostTable, Rows
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.job import Job
from meshwright.spec.layout import Ints, Layouts
from meshwright.spec.placement import Placement, RunnerUp
from meshwright.spec.space import Space

RUNNERS_UP = 4


def by_time(rows: Rows) -> Ints:
    """Order rows by time; among equals, fewer GPUs, less memory and less sharding come first."""
    x = rows.layouts
    return np.lexsort((x.zero, rows.peak_bytes, x.gpus, rows.time_us))


def best_cuts(rows: Rows, count: int) -> list[int]:
    """Return the fastest rows that differ in their degrees or in being fully sharded."""
    keys = rows.layouts.weight_keys
    keys[-1] &= rows.layouts.dp * rows.layouts.cp > 1
    best: dict[bytes, int] = {}
    for row in by_time(rows).tolist():
        best.setdefault(keys[:, row].tobytes(), row)
        if len(best) == count:
            break
    return list(best.values())


def best_layouts(
    job: Job, count: int, *, space: Space | None = None, profile: Profile | None = None
) -> list[Placement]:
    """Return the fastest layouts that fit, for the first call of a job. No two cut it alike."""
    call = fill_table(job, space or Space(), profile).fitting().calls[0]
    return [call.rows.placed(row, call.first_gpu or 0) for row in best_cuts(call.rows, count)]


def candidates(table: CostTable, count: int | None = None) -> dict[str, list[Placement]]:
    """Return each call's fastest layouts among those that would fit if it had its GPUs alone."""
    return {
        call.name: call.rows.take(by_time(call.rows)[:count]).placements()
        for call in table.fitting().calls
    }


def runners_up(
    table: CostTable, call: Call, cluster: Cluster, profile: Profile | None
) -> tuple[RunnerUp, ...]:
    """Return the next best layouts of a flow's only call, and the fastest that is too large."""
    every, rows = table.calls[0].rows, table.fitting().calls[0].rows
    best, *others = (rows.placed(row, 0) for row in best_cuts(rows, RUNNERS_UP + 1))
    layouts = Layouts.of([placement.layout for placement in (best, *others)])
    found = estimate(call, cluster, layouts, profile=profile, framework=table.space.framework)
    losers = []
    for at, other in enumerate(others, 1):
        lost = {part: float(times[at] - times[0]) for part, times in found.time_parts.items()}
        part = max(lost, key=lost.__getitem__)
        reason = f"{format_seconds(lost[part])} more in {part.replace('_', ' ')}"
        if other.layout.gpus < best.layout.gpus:
            reason = f"uses only {other.layout.gpus} GPUs"
        elif other.time_us == best.time_us:
            reason = "as fast, and no smaller"
        losers.append(RunnerUp(other, True, reason))
    fastest = int(by_time(every)[0])
    if every.time_us[fastest] < best.time_us:
        over = format_bytes(every.peak_bytes[fastest] - table.memory_bytes)
        losers.append(RunnerUp(every.placed(fastest, 0), False, f"{over} too large"))
    return tuple(losers)
