"""Refusing a pinned share of the memory in which a serving engine could not start."""

from dataclasses import replace

import numpy as np

from meshwright.cost.layouts import allowed
from meshwright.plan.infeasible import NothingFits
from meshwright.plan.layout_search import LayoutSearch
from meshwright.plan.serving import has_paged_cache, least_percent
from meshwright.plan.spans import span_sizes
from meshwright.plan.table import CostTable
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space


def check_memory_shares(job: Job, flow: Flow, space: Space, profile: Profile | None) -> None:
    """Raise `NothingFits` if no layout holds one longest sequence within a call's pinned share."""
    cluster = job.cluster
    for call in flow.calls:
        pin = job.pin(call)
        if not (pin.memory_percent and has_paged_cache(call, cluster, space.framework)):
            continue
        sizes = np.array([pin.gpus]) if pin.gpus else span_sizes(cluster)
        search = LayoutSearch(call, cluster, pin, sizes)
        x = search.degrees()
        x = replace(x, memory_percent=np.full(len(x), pin.memory_percent))
        x = replace(x, micro_batch=np.full(len(x), pin.micro_batch or 1))
        x = x.take(allowed(space.all_rules, call, cluster, x))
        if not len(x):
            continue
        least = int(least_percent(search, space.framework, profile, x).min())
        if pin.memory_percent < least <= 100:
            cause = (
                f"{call.name} may take {pin.memory_percent}% of a GPU's memory, and needs {least}% "
                f"for its weights and the KV cache of one sequence of {call.seq_len:,} tokens"
            )
            empty = CostTable((), cluster.gpus, cluster.gpus_per_node, cluster.device.memory_bytes)
            error = NothingFits(empty, lambda: None, cause=cause)
            error.offer = lambda: "Raise gpu_memory_utilization or tp, or shorten the sequences."
            raise error
