"""How many GPUs an RL job's trainers may take, and how many that leaves for each server group."""

import numpy as np

from meshwright.base.errors import InputError
from meshwright.cost.layouts import Ints, Layouts, Mask
from meshwright.plan.spans import span_sizes
from meshwright.spec.cluster import Cluster
from meshwright.spec.job import Pin
from meshwright.spec.space import Space

_MOST_COARSE_STEPS = 32


def group_sizes(name: str, pin: Pin, cluster: Cluster, space: Space) -> Ints:
    """Return the sizes of a group: part of a node, whole nodes, or an even share of every node."""
    sizes = set(span_sizes(cluster).tolist())
    if cluster.nodes == 1 or cluster.gpus % cluster.gpus_per_node == 0:
        sizes |= set(range(cluster.nodes, cluster.gpus, cluster.nodes))
    pinned = pin.gpus or (pin.dp * pin.replica_gpus if pin.dp and pin.tp and pin.pp else 0)
    if (pin.first_gpu or 0) + pinned > cluster.gpus:
        first = pin.first_gpu or 0
        raise InputError(
            f"{name} is pinned to GPUs {first} to {first + pinned - 1}, but there are only "
            f"{cluster.gpus}, numbered from 0"
        )
    if pinned > cluster.gpus_per_node and pinned not in sizes:
        raise InputError(
            f"{name} is pinned to {pinned} GPUs, which is neither a run of whole nodes of "
            f"{cluster.gpus_per_node} nor an even share of all {cluster.nodes}"
        )
    if pinned:
        return np.array([pinned])
    return np.array(sorted(_coarse(sizes, cluster) if space.coarse_splits else sizes))


def _coarse(sizes: set[int], cluster: Cluster) -> set[int]:
    """Keep the powers of two, and sizes in steps that cross the cluster in a few dozen."""
    step = cluster.gpus_per_node << ((cluster.nodes - 1) // _MOST_COARSE_STEPS).bit_length()
    if step == cluster.gpus_per_node:
        return sizes
    return {x for x in sizes if x % step == 0 or x.bit_count() == 1 or x == cluster.gpus}


def may_follow(cluster: Cluster, first: int, sizes: Ints) -> Mask:
    """Mark the sizes of a group that may start at GPU `first`, after the groups before it."""
    node, is_last = cluster.gpus_per_node, first + sizes == cluster.gpus
    whole_nodes = (first % node == 0) & ((sizes % node == 0) | is_last)
    in_one_node = (first % node + sizes <= node) & (first < node or first % node == 0)
    even_share = (first % cluster.nodes == 0) & is_last
    return np.asarray((first + sizes <= cluster.gpus) & (whole_nodes | in_one_node | even_share))


def stays_in_nodes(cluster: Cluster, x: Layouts) -> Mask:
    """Return which layouts keep tp inside a node, where a group has only a share of each."""
    node = cluster.gpus_per_node
    whole = (x.gpus <= node) | (x.gpus % node == 0) | (x.gpus == cluster.gpus)
    return np.asarray(whole | (x.gpus // cluster.nodes % x.tp == 0))
