"""The time of collectives. Ranks are numbered tp first, then cp, dp and pp, as in Megatron."""

from dataclasses import dataclass

import numpy as np

from meshwright.cost.call_setup import CallSetup
from meshwright.cost.columns import Flag, Num, pick, smooth_max, some


@dataclass(frozen=True)
class Ring:
    """An all-gather or reduce-scatter over one group. An all-reduce is one of each."""

    seconds_per_byte: Num
    """Per byte of the whole tensor."""
    latency_s: Num

    def seconds(self, size: Num, messages: Num = 1.0) -> Num:
        return size * self.seconds_per_byte + messages * self.latency_s


def link_rate(setup: CallSetup, neighbours: Num, extent: Num) -> Num:
    """Return a rank's rate to the `neighbours` ranks of its group in its node, itself included.

    The group lies within `extent` consecutive GPUs. A bridge helps only if it holds them all.
    """
    hardware = setup.hardware
    rate = hardware.link_rate * setup.constants.link
    if some(hardware.bridged):
        on_bridge = (hardware.bridged > 1) & (hardware.bridged % extent == 0)
        rate = pick(on_bridge, hardware.bridge_rate * setup.constants.link, rate)
    if not some(hardware.mesh):
        return rate
    links = np.maximum(neighbours - 1, 1) / np.maximum(hardware.node - 1, 1)
    return rate * pick(hardware.mesh, links, 1.0)


def network_rate(setup: CallSetup) -> Num:
    return setup.hardware.network_rate * setup.constants.network


def neighbours_in(setup: CallSetup, ranks: Num, stride: Num) -> Num:
    """Return how many of a group's ranks, `stride` apart, share one scale-up domain."""
    hardware = setup.hardware
    inside = np.clip(np.floor(hardware.domain / stride), 1, ranks)
    # If the groups do not tile a node, one of them straddles two nodes.
    tiles = hardware.node / (ranks * stride)
    astride = (tiles > 1) & (tiles != np.floor(tiles)) & (setup.gpus > hardware.domain)
    return pick(astride, np.maximum(ranks / 2, 1), inside)


def ring(setup: CallSetup, ranks: Num, stride: Num) -> Ring:
    k = setup.constants
    inside = neighbours_in(setup, ranks, stride)
    link = link_rate(setup, inside, ranks * stride)
    # Across nodes, each of the group's ranks in a node brings its own adapter.
    across = inside * network_rate(setup)
    spans = inside < ranks
    rate = pick(spans, pick(inside > 1, np.minimum(link, across), across), link)
    latency = (ranks > 1) * k.link_latency_s + spans * (ranks / inside) * k.network_latency_s
    return Ring((1 - 1 / ranks) / rate, latency)


def send_seconds(setup: CallSetup, size: Num, crosses: Flag) -> Num:
    """Return the time to send to one peer, which is in another node where `crosses`."""
    return size / pick(crosses, network_rate(setup), link_rate(setup, 2.0, setup.gpus))


@dataclass(frozen=True)
class AllToAll:
    """Sending a rank's tokens to their experts, or getting them back."""

    seconds_per_token: Num
    latency_s: Num

    def seconds(self, tokens: Num) -> Num:
        return tokens * self.seconds_per_token + self.latency_s


def all_to_all(setup: CallSetup, top_k: Num) -> AllToAll:
    k, ep = setup.constants, setup.layout.ep
    inside = neighbours_in(setup, ep, setup.etp)
    nodes = ep / inside
    network, link = network_rate(setup), link_rate(setup, inside, ep * setup.etp)
    # A plain all-to-all sends each copy of a token to its expert's rank.
    plain = top_k * np.maximum((1 - 1 / nodes) / network, (inside - 1) / ep / link)
    # A fused one sends a token once to each node, which passes it on once to each rank.
    remote = (nodes - 1) * (1 - (1 - 1 / nodes) ** top_k)
    local = (ep - nodes) * (1 - (1 - 1 / ep) ** top_k)
    per_byte = pick(setup.traits.fused_dispatch, smooth_max(remote / network, local / link), plain)
    latency = (ep > 1) * k.link_latency_s + (nodes - 1) * k.network_latency_s
    return AllToAll(setup.model.hidden * setup.work.itemsize / k.all_to_all * per_byte, latency)


def exposed(setup: CallSetup, traffic_s: Num, window_s: Num) -> Num:
    """Return the exposed time of communication that overlaps `window_s` of computation."""
    slowed = setup.constants.contention * np.minimum(traffic_s, window_s)
    return np.minimum(traffic_s, smooth_max(traffic_s, window_s) - window_s + slowed)
