"""The layouts in which hybrid sharding is worth trying.

It only trades memory for traffic, so the search first shards over all ranks, and then tries
smaller groups on the layouts that fit and may win.
"""

from dataclasses import replace

import numpy as np

from meshwright.cost.layouts import Layouts
from meshwright.plan.table import Rows

MOST_UNPIPELINED, MOST_OTHERS = 1024, 128


def hybrid_layouts(rows: Rows, memory_bytes: int, gpus_per_node: int) -> Layouts:
    """Return the promising ones of `rows`, each with every usual size of group."""
    x = rows.layouts
    fitting = np.flatnonzero((rows.peak_bytes <= memory_bytes) & (x.zero > 0))
    order = fitting[np.argsort(rows.time_us[fitting], kind="stable")]
    # Where the weights move for every micro-batch, even a slow layout can gain much.
    moves_often = (x.pp[order] == 1) & (x.zero[order] > 1)
    plain = order[moves_often]
    plain = plain[np.argsort(-x.gpus[plain], kind="stable")][:MOST_UNPIPELINED]
    chosen = np.concatenate([plain, order[~moves_often][:MOST_OTHERS]])
    return with_fsdp_groups(x.take(chosen), gpus_per_node)


def with_fsdp_groups(x: Layouts, gpus_per_node: int) -> Layouts:
    """Return each layout with groups of 2^n ranks and of 2^n nodes."""
    replicas = (x.dp * x.cp)[:, None]
    doubling = 2 ** np.arange(int(replicas.max(initial=1)).bit_length())
    # np.unique would import numpy.ma, which takes longer than all of this.
    groups = np.array(sorted({*(2 * doubling), *(gpus_per_node * doubling)}))
    row, group = np.nonzero((replicas % groups == 0) & (groups < replicas) & (groups > 1))
    return replace(x.take(row), fsdp_group=groups[group])
