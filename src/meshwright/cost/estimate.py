"""One call's time and memory under many layouts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from meshwright.cost.flops import forward_flops
from meshwright.cost.profile import Profile
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.layout import Layouts, Mask

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimates:
    """One entry per layout. Memory is that of the worst rank."""

    time_s: Floats
    static_bytes: Floats
    active_bytes: Floats
    allocated_bytes: Floats
    reserved_bytes: Floats
    fits: Mask
    time_parts: dict[str, Floats]
    memory_parts: dict[str, Floats]


def usable_bytes(cluster: Cluster, profile: Profile | None = None) -> int:
    device = cluster.device
    share = min(cluster.gpus, cluster.gpus_per_node) if device.vendor == "cpu" else 1
    return int(0.93 * device.memory_bytes / share)


def estimate(
    call: Call,
    cluster: Cluster,
    layouts: Layouts,
    *,
    profile: Profile | None = None,
    framework: str = "",
) -> Estimates:
    x, model, device = layouts, call.model, cluster.device
    train, size = call.kind == "train", 4 if call.dtype == "fp32" else 2
    sequences = np.ceil(call.global_batch / x.dp)
    batch = np.minimum(x.micro_batch, sequences)
    passes, tokens = np.ceil(sequences / batch), batch * call.seq_len / x.cp
    routed = model.moe_layers * model.routed_parameters
    held = ((model.parameters - routed) / x.tp + routed / np.maximum(x.tp, x.ep)) / x.pp
    work = (3 + (x.recompute == 2)) if train else 1
    rate = 0.5e12 * device.bf16_tflops * tokens / (tokens + 256)
    compute = work * sequences * forward_flops(model, call.seq_len) / (x.tp * x.pp * x.cp * rate)
    link, net = 0.7e9 * device.link_gb_per_s, 0.1e9 * device.network_gbps
    hidden = tokens * model.hidden * size * model.layers / x.pp
    groups = np.log2(x.tp * x.cp * x.ep) / np.where(x.tp * x.ep > cluster.gpus_per_node, net, link)
    gathers = np.where(x.zero == 3, passes, 1.0 * train * call.minibatches)
    times = {
        "compute": compute,
        "tensor_parallel": passes * work * hidden * groups,
        "data_parallel": gathers * held * size * (1 - 1 / x.dp) / net,
        "bubble": compute * (x.pp - 1) * call.minibatches / (passes * x.vpp),
    }
    static = held * size / np.where(x.zero == 3, x.dp, 1)
    active = tokens * 6 * (model.vocab + 4 * model.hidden) / x.tp
    if train:
        static = static + held * (16 - size) / np.where(x.zero > 0, x.dp, 1)
        active = active + hidden * x.pp * np.where(x.recompute == 2, 1, 17) / x.tp
    if call.kind == "generate":
        cache = 2 * size * tokens * model.layers * model.kv_heads * model.head_dim / (x.tp * x.pp)
        step = x.pp * (held * size + cache / 2) / (0.7e9 * device.memory_gb_per_s) + 3e-3
        times["decode"], active = passes * call.response_len * step, cache
    reserved = static + 1.05 * active
    return Estimates(
        sum(times.values(), np.zeros(len(x))),
        static,
        reserved - static,
        static + active,
        reserved,
        reserved <= usable_bytes(cluster, profile),
        times,
        {"weights": static, "activations": active},
    )
