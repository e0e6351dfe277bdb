"""What an RL step moves: the batch through the driver, and weights to the host and the servers."""

import numpy as np

from meshwright.cost.columns import Floats, Num
from meshwright.cost.layouts import Layouts
from meshwright.cost.moves import moved_bytes
from meshwright.cost.results import Term
from meshwright.cost.rl.engines import RLTraits, is_colocated
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call

BATCH_TOKEN_S = 5e-8
"""To hand over one position of the batch: about 50 bytes of ids, masks and scores, at 1 GB/s."""
SYNC_S = 1.0
"""Waking the servers, emptying caches and collecting garbage, whatever the model's size."""
SYNC_BYTES_PER_S = 2e10
"""The rate at which whole tensors are gathered, converted and loaded, one after another."""
BROADCAST_BYTES_PER_S = 6e10
"""The same for servers on other GPUs, which receive packed buckets while the next are gathered."""
TENSOR_S = 2e-4
"""Host time to gather, rename and load one tensor."""
TENSORS_PER_LAYER, TENSORS_PER_EXPERT = 10, 3
PAGEABLE_SHARE = 0.4
"""The share of the host link that a node's ranks reach when they copy whole models at once."""


def batch_seconds(call: Call, engine: RLTraits) -> float:
    """Return the time to hand a call its batch, and to collect what it returns."""
    tokens = call.seq_len if engine.padded_batches else call.mean_tokens
    return call.global_batch * tokens * BATCH_TOKEN_S


def host_copy_seconds(size_bytes: Num, cluster: Cluster) -> Num:
    """Return the time in which a rank copies so much between its GPU and the host, one way."""
    return size_bytes / (1e9 * cluster.device.host_gb_per_s * PAGEABLE_SHARE)


def sync_terms(
    call: Call, cluster: Cluster, x: Layouts, sleeping_bytes: Floats, backend: str
) -> list[Term]:
    """Return the terms of giving the servers the weights that `call` has trained.

    These engines gather each tensor whole and let every server take its part, so the time goes
    with the whole model, however many GPUs hold it. A trainer that sleeps first wakes its weights.
    """
    model, size = call.model, moved_bytes(call)
    leaves_node = (x.gpus if is_colocated(call) else cluster.gpus) > cluster.gpus_per_node
    network_rate = 1e9 * cluster.node_network_gbps / 8
    sending_s = size * np.where(leaves_node, 1 / network_rate, 0)
    constant, rate = ("rl_sync_bytes", SYNC_BYTES_PER_S)
    if not is_colocated(call):
        constant, rate = ("rl_broadcast", BROADCAST_BYTES_PER_S)
    experts = model.moe_layers * model.experts
    tensors = model.layers * TENSORS_PER_LAYER + experts * TENSORS_PER_EXPERT
    found = {
        "rl_sync_fixed": SYNC_S,
        constant: size / rate + sending_s,
        "rl_sync_tensors": tensors * TENSOR_S,
        "rl_sync_sleep": 2 * host_copy_seconds(sleeping_bytes, cluster),
    }
    return [Term("sync_s", "weight_sync", name, backend, each) for name, each in found.items()]
