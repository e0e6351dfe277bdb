"""Devices, and the clusters made of them."""

from dataclasses import dataclass
from typing import Literal

from meshwright.base.errors import InputError
from meshwright.base.units import GIB
from meshwright.spec.host import cpu_share

# Eight H100s usually come with 2 TB, and so do eight larger cards.
HOST_PER_DEVICE_MEMORY, MOST_HOST_BYTES_PER_DEVICE = 3, 256 * GIB

UNLISTED = "unlisted"
"""The name prefix of a detected card that the catalogue lacks. It has another card's rates."""


@dataclass(frozen=True)
class Device:
    """One accelerator, or one CPU slot. Rates are dense and per device."""

    name: str
    vendor: str
    """A key of `base.vendors.VENDORS`."""
    bf16_tflops: float
    """The 16-bit peak with fp32 accumulation; that of fp16 where the device has no bf16."""
    fp8_tflops: float
    """Zero where the device has no fp8."""
    memory_bytes: int
    memory_gb_per_s: float
    link_gb_per_s: float
    """Inside a node, per device, one direction."""
    gpus_per_node: int
    """The default size of a node of these devices."""
    fp32_tflops: float = 0.0
    """With TF32 off, as PyTorch has it by default."""
    adapter_gbps: float = 200.0
    """One device's part of the network bandwidth that a node of them is assumed to have."""
    host_gb_per_s: float = 25.0
    """To and from host memory, one direction."""
    domain: int = 0
    """Devices in one scale-up domain, if that is larger than a node, as an NVL72 rack is."""
    mesh: bool = False
    """Whether devices are linked pairwise, with no switch, so small groups get less bandwidth."""
    cores: int = 108
    """Multiprocessors, over which a matrix product's tiles are spread."""
    best_gemm: float = 0.8
    """The share of `bf16_tflops` that the best matrix product reaches."""
    chip: str = ""
    """Devices built on one chip run the same kernels, and share fitted constants."""
    has_bf16: bool = True
    peer_to_peer: bool = True
    """Whether cards reach each other's memory. Without it, traffic crosses the link twice."""
    bridged: int = 0
    """Consecutive devices that share a faster link, as a pair on an NVLink bridge does."""
    bridge_gb_per_s: float = 0.0
    host_memory_gib: float = 0.0
    """The host's memory for each device. By default three times the device's, up to 256 GiB."""
    watts: float = 0.0
    """The power limit, which lowers the clock in a long job. Zero if it is taken not to."""

    @property
    def unlisted(self) -> bool:
        return self.name.startswith(UNLISTED)

    @property
    def default_dtype(self) -> Literal["fp32", "fp16", "bf16"]:
        if self.vendor == "cpu":
            return "fp32"
        return "bf16" if self.has_bf16 else "fp16"

    def segment_nodes(self, nodes: int, gpus_per_node: int) -> int:
        """Return how many of a job's nodes share each scale-up domain, if all hold equally many."""
        most = max(self.domain // max(gpus_per_node, self.gpus_per_node), 1)
        return max(size for size in range(1, min(nodes, most) + 1) if nodes % size == 0)

    def check_dtype(self, dtype: str | None) -> None:
        """Refuse a type that the device lacks. Which an unlisted card has is not known."""
        lacks = {"fp8": not self.fp8_tflops, "bf16": not self.has_bf16}
        if lacks.get(dtype or "") and not self.unlisted:
            remedy = f"Use {self.default_dtype}, or another device."
            raise InputError(f"{self.name} has no {dtype}", remedy=remedy)


@dataclass(frozen=True)
class Cluster:
    """A number of GPUs of one kind, with their nodes' size, network and host memory."""

    device: Device
    gpus: int
    gpus_per_node: int
    network_gbps: float | None = None
    """Per node, one direction. None takes the device's default."""
    host_memory_bytes: int | None = None
    """Per node. None takes the device's default."""

    @property
    def node_host_bytes(self) -> int:
        """A node's host memory. By default, part of a node has only its GPUs' share of it."""
        device = self.device
        usual = min(HOST_PER_DEVICE_MEMORY * device.memory_bytes, MOST_HOST_BYTES_PER_DEVICE)
        each = int(device.host_memory_gib * GIB) or usual
        return self.host_memory_bytes or each * min(self.gpus, self.gpus_per_node)

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)

    @property
    def node_network_gbps(self) -> float:
        """The bandwidth that estimates use, in Gbit/s per node and direction."""
        return self.network_gbps or self.device.adapter_gbps * self.gpus_per_node

    @property
    def sharing_slots(self) -> int:
        """How many CPU slots share one host's memory and cores; 1 for accelerators."""
        return min(self.gpus, self.gpus_per_node) if self.device.vendor == "cpu" else 1

    @property
    def speed_scale(self) -> float:
        """The factor on the device's rates: 1, or for a CPU slot its speed on this host."""
        return cpu_share(self.sharing_slots) if self.device.vendor == "cpu" else 1.0
