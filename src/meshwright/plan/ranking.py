"""A call's layouts by time, and why each runner-up lost."""

from dataclasses import replace

import numpy as np

from meshwright.base.units import format_bytes, format_seconds
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Ints, Layouts
from meshwright.cost.margin import memory_limit
from meshwright.plan.job_table import table_for_job
from meshwright.plan.memory_tradeoff import smallest_of_fastest
from meshwright.plan.table import MAX_BYTES, CostTable, Rows
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.job import Job
from meshwright.spec.layout import DEGREE_KEYS
from meshwright.spec.memory_limit import MemoryLimit
from meshwright.spec.placement import Placement, RunnerUp
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

RUNNERS_UP = 4


def by_time(rows: Rows) -> Ints:
    """Order rows by time; among equals, fewer GPUs, less memory and less sharding come first."""
    x = rows.layouts
    return np.lexsort((x.zero, rows.peak_bytes, x.gpus, rows.time_us))


def preferred_row(rows: Rows) -> int:
    """Return the row that a flow of one call takes: the smallest of those about as fast as any."""
    order = by_time(rows)
    return int(order[smallest_of_fastest(rows.time_us[order], rows.peak_bytes[order])])


def _best_distinct_rows(rows: Rows, count: int) -> list[int]:
    """Return the preferred row, then the fastest that differ in degrees or in full sharding."""
    keys = rows.layouts.weight_keys
    keys[-2] = 0  # Of the sizes of an FSDP group, the best stands for all.
    keys[-1] &= rows.layouts.dp * rows.layouts.cp > 1
    best: dict[bytes, int] = {}
    for row in [preferred_row(rows), *by_time(rows).tolist()]:
        best.setdefault(keys[:, row].tobytes(), row)
        if len(best) == count:
            break
    return list(best.values())


def best_layouts(
    job: Job, count: int, *, space: Space | None = None, profile: Profile | None = None
) -> list[Placement]:
    """Return the best layouts for the first call of a job. No two have the same sharding.

    They all fit or, if none does, they are the safest of the tight ones.
    """
    table = table_for_job(job, space or Space(), profile)
    for ceiling in memory_limit(job.cluster, job.headroom, profile).ceilings_bytes():
        call = replace(table, memory_bytes=ceiling).fitting.calls[0]
        if len(call.rows):
            rows = _best_distinct_rows(call.rows, count)
            return [call.rows.placed(row, call.first_gpu or 0) for row in rows]
    return []


def candidates(table: CostTable, count: int | None = None) -> dict[str, list[Placement]]:
    """Return each call's fastest layouts among those that would fit if it had its GPUs alone.

    A list that is cut to `count` has each server only with the smallest of its fastest caches.
    """
    found = {}
    for call in table.fitting.calls:
        rows = call.rows.take(by_time(call.rows))
        if count and rows.layouts.memory_percent.any():
            degrees = np.stack([getattr(rows.layouts, key) for key in DEGREE_KEYS])
            rows = rows.take(np.sort(np.unique(degrees, axis=1, return_index=True)[1]))
        found[call.name] = rows.take(np.arange(len(rows))[:count]).placements()
    return found


def runners_up(
    table: CostTable, call: Call, cluster: Cluster, profile: Profile | None, limit: MemoryLimit
) -> tuple[RunnerUp, ...]:
    """Return the next best layouts of a flow's only call, and the fastest that is too large."""
    rows = table.fitting.calls[0].rows
    best, *others = (rows.placed(row, 0) for row in _best_distinct_rows(rows, RUNNERS_UP + 1))
    layouts = Layouts.of([placement.layout for placement in (best, *others)])
    found = estimate(call, cluster, layouts, profile=profile, framework=table.space.framework)
    losers = []
    for at, other in enumerate(others, 1):
        lost = {part: float(times[at] - times[0]) for part, times in found.time_parts.items()}
        part = max(lost, key=lost.__getitem__)
        reason = f"{format_seconds(lost[part])} more in {part.replace('_', ' ')}"
        more_bytes = other.peak_bytes - best.peak_bytes
        if other.time_us <= best.time_us and more_bytes > 0:
            reason = f"about as fast, and {format_bytes(more_bytes)} larger"
        elif other.layout.gpus < best.layout.gpus:
            reason = f"uses only {other.layout.gpus} of the GPUs"
        elif other.time_us == best.time_us:
            reason = "as fast, and no smaller"
        losers.append(RunnerUp(other, limit.verdict(other.peak_bytes) == "fits", reason))
    return (*losers, *_faster_and_fuller(table, best, limit))


def _faster_and_fuller(table: CostTable, best: Placement, limit: MemoryLimit) -> list[RunnerUp]:
    """Return faster layouts that memory ruled out: the best in the margin, and the best of all."""
    rows = table.calls[0].rows
    rows = rows.take((rows.time_us < best.time_us) & (rows.peak_bytes > table.memory_bytes))
    rows = rows.take(rows.active_bytes < MAX_BYTES)  # Those overfill the host, not the device.
    order = by_time(rows)
    in_margin = order[rows.peak_bytes[order] <= limit.usable_bytes]
    losers = []
    for row in dict.fromkeys([*in_margin[:1], *order[:1]]):
        over_bytes = int(rows.peak_bytes[row]) - limit.usable_bytes
        if over_bytes <= 0:
            reason = "tight; --headroom 0 allows it"
        elif limit.verdict(rows.peak_bytes[row]) == "tight":
            reason = f"tight, and {format_bytes(over_bytes)} over the limit"
        else:
            reason = f"{format_bytes(over_bytes)} too large"
        losers.append(RunnerUp(rows.placed(row, 0), False, reason))
    return losers
