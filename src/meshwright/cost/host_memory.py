"""Whether what a call offloads fits in the host memory of its nodes."""

from dataclasses import dataclass

import numpy as np

from meshwright.base.units import format_bytes
from meshwright.cost.columns import Num
from meshwright.cost.layouts import Ints
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call

USABLE_SHARE = 0.9
"""The rest is left to the system, the ranks' own processes and their data loaders."""


def offloads(call: Call) -> bool:
    """Return whether a call may keep tensors in host memory, as vLLM's new weights pass there."""
    return call.offload or call.offload_activations or call.rollout == "vllm"


def usable_host_bytes(cluster: Cluster) -> int:
    """Return the host memory of a node that offloaded tensors may take."""
    return int(USABLE_SHARE * cluster.node_host_bytes)


def on_fullest_node(cluster: Cluster, gpus: int | Ints, rank_bytes: Num) -> Num:
    """Return the host memory that a call on so many GPUs takes on one node."""
    used_bytes: Num = np.minimum(gpus, cluster.gpus_per_node) * rank_bytes
    return used_bytes


@dataclass(frozen=True)
class HostUse:
    """The host memory that offloaded tensors take on a cluster's fullest node."""

    cluster: Cluster
    used_bytes: int

    @property
    def fits(self) -> bool:
        return self.used_bytes <= usable_host_bytes(self.cluster)

    def __str__(self) -> str:
        cluster = self.cluster
        whole = format_bytes(cluster.node_host_bytes)
        if cluster.host_memory_bytes is None:
            whole = f"an assumed {whole} (state it with --host-memory or cluster.host_memory)"
        return (
            f"{format_bytes(self.used_bytes)} of host memory on a node, where "
            f"{format_bytes(usable_host_bytes(cluster))} is usable of {whole}"
        )
