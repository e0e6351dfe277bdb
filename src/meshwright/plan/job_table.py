"""Building a job's cost table: each call's candidate layouts, with their estimated costs."""

from dataclasses import replace

import numpy as np

from meshwright.base.errors import InputError
from meshwright.cost.margin import memory_limit
from meshwright.cost.moves import data_seconds, move_rates, moved_bytes
from meshwright.plan.candidates import Candidates
from meshwright.plan.layout_search import LayoutSearch
from meshwright.plan.pareto import pareto_rows
from meshwright.plan.spans import pinned_sizes, span_sizes
from meshwright.plan.table import CostTable, Rows, TableCall
from meshwright.plan.working_layout import offer_layout
from meshwright.spec.flow import Call, Flow
from meshwright.spec.flows import build_flow
from meshwright.spec.job import MAX_PLANNED_GPUS, Job
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

ITERATIONS = 5
"""Enough to show the overlap between iterations, which one alone would hide."""
LAYOUT_BUDGET = 240_000
"""About how many layouts a flow's calls try in all, beyond two per combination of degrees."""


def table_for_job(
    job: Job,
    space: Space,
    profile: Profile | None = None,
    *,
    flow: Flow | None = None,
    thin: bool = True,
    ceiling_bytes: int | None = None,
) -> CostTable:
    """Return the table of a job. It keeps rows that do not fit, to tell by how much.

    A GPU may hold up to `ceiling_bytes`, which by default is the most that gets the verdict `fits`.
    Pass the job's `flow` if it is built already. `thin` keeps only Pareto fronts of large calls.
    """
    flow, cluster = flow or build_flow(job), job.cluster
    if ceiling_bytes is None:
        ceiling_bytes = memory_limit(cluster, job.headroom, profile).most_fitting_bytes
    if cluster.gpus > MAX_PLANNED_GPUS:
        raise InputError(f"{cluster.gpus:,} GPUs is past the limit of {MAX_PLANNED_GPUS:,}")
    rates = move_rates(cluster, profile)
    rate = rates.within_node_bytes_per_s if cluster.nodes == 1 else rates.across_nodes_bytes_per_s
    several = len(flow.calls) > 1
    table = CostTable(
        calls=(),
        gpus=cluster.gpus,
        gpus_per_node=cluster.gpus_per_node,
        memory_bytes=ceiling_bytes,
        iterations=ITERATIONS if several and not (space.barrier or space.sequential) else 1,
        move_latency_us=round(rates.latency_s * 1e6),
        move_bytes_per_us=max(round(rate / 1e6), 1),
        space=space,
    )
    # Training has by far the most settings. It goes first, since other calls may copy its degrees.
    shares = {call.name: 4 if call.kind == "train" else 1 for call in flow.calls}
    calls: dict[str, TableCall] = {}
    for call in sorted(flow.calls, key=lambda call: call.kind != "train"):
        search = _layout_search(call, flow, job, space, calls)
        candidates = Candidates(search, space, profile, table.memory_bytes, beside_others=several)
        budget = LAYOUT_BUDGET * shares[call.name] // sum(shares.values())
        try:
            rows = candidates.rows(budget)
        except InputError as error:
            offer = offer_layout(call, job, space, search.pin, profile, ceiling_bytes)
            raise InputError(error.message, remedy=error.remedy or offer) from None
        if not several:
            rows = candidates.with_hybrid_sharding(rows)
        calls[call.name] = _table_call(search, flow, rows, space, profile)
        if thin and several:
            calls[call.name] = pareto_rows(calls[call.name], table, calls)
    return replace(table, calls=tuple(calls[call.name] for call in flow.calls))


def _table_call(
    search: LayoutSearch, flow: Flow, rows: Rows, space: Space, profile: Profile | None
) -> TableCall:
    """Return a call's part of the table. Fetching the data that it reads adds to its time."""
    call, cluster, first_gpu = search.call, search.cluster, search.pin.first_gpu
    if cluster.gpus > 1:
        writers = [other for other in flow.calls if set(other.writes) & set(call.reads)]
        fetch_s = sum(data_seconds(writer, cluster, profile) for writer in writers)
        rows = replace(rows, time_us=rows.time_us + round(fetch_s * 1e6))
    if _weights_may_wait(call, flow, space):
        copy = np.minimum(moved_bytes(call) // rows.layouts.lanes, rows.active_bytes)
        static, active = rows.static_bytes + copy, rows.active_bytes - copy
        rows = replace(rows, static_bytes=static, active_bytes=active)
    earlier = flow.calls[: flow.calls.index(call)] if space.sequential else ()
    return TableCall(
        call.name,
        rows if first_gpu is None else replace(rows, align=np.ones_like(rows.align)),
        call.after + tuple(other.name for other in earlier[-1:]),
        call.after_previous,
        call.weights_from,
        moved_bytes(call) if call.weights_from else 0,
        first_gpu,
    )


def _weights_may_wait(call: Call, flow: Flow, space: Space) -> bool:
    """Say whether other calls may run between the arrival of a call's weights and its start."""
    if not call.weights_from:
        return False
    follows = {call.name}
    for other in flow.calls:
        if follows & set(other.after):
            follows.add(other.name)
    # Within one iteration, they must leave the trainer before it changes them.
    early = space.barrier and call.weights_from not in follows
    return early or sum(other.weights_from == call.weights_from for other in flow.calls) > 1


def _layout_search(
    call: Call, flow: Flow, job: Job, space: Space, filled: dict[str, TableCall]
) -> LayoutSearch:
    cluster, pin = job.cluster, job.pin(call)
    sizes = span_sizes(cluster)
    if job.all_gpus and len(flow.calls) == 1:
        sizes = sizes[-1:]
        if pin.gpus not in (None, cluster.gpus):
            raise InputError(f"{call.name} is pinned to {pin.gpus} of its {cluster.gpus} GPUs")
    elif space.arrangements and cluster.nodes == 1:
        sizes = np.arange(1, cluster.gpus + 1)
    tied = (name for group in space.same_degrees if call.name in group for name in group)
    leader = next((filled[name].rows.layouts for name in tied if name in filled), None)
    sizes = pinned_sizes(call.name, pin, cluster, sizes)
    thorough = len(flow.calls) == 1 and call.kind == "train"
    return LayoutSearch(call, cluster, pin, sizes, leader, thorough)
