"""What happens between calls: weights change layout, and a batch's data changes hands."""

from dataclasses import dataclass

from meshwright.cost.profile import Profile
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call


@dataclass(frozen=True)
class MoveRates:
    """A move takes `latency_s` + bytes / (lanes x rate); a lane is one sender and one receiver."""

    latency_s: float
    within_node_bytes_per_s: float
    across_nodes_bytes_per_s: float


def move_rates(cluster: Cluster, profile: Profile | None = None) -> MoveRates:
    device = cluster.device
    gbps = cluster.network_gbps or device.network_gbps * cluster.gpus_per_node
    return MoveRates(0.01, 0.7e9 * device.link_gb_per_s, 0.7e9 * gbps / 8 / cluster.gpus_per_node)


def moved_bytes(call: Call) -> int:
    """Return the bytes of weights that `call` takes from its training call in each iteration."""
    return call.model.parameters * (4 if call.dtype == "fp32" else 2)


def data_seconds(call: Call, cluster: Cluster, profile: Profile | None = None) -> float:
    """Return the time to hand the batch that `call` wrote to the calls that read it."""
    rates = move_rates(cluster, profile)
    return 0.001 + 12 * call.global_batch * call.seq_len / rates.across_nodes_bytes_per_s
