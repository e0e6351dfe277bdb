"""Devices, and the clusters made of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    name: str
    vendor: str
    """nvidia, amd, ascend or cpu."""
    bf16_tflops: float
    fp8_tflops: float
    """Zero where the device has no fp8."""
    memory_bytes: int
    memory_gb_per_s: float
    link_gb_per_s: float
    """Inside a node, per device, one direction."""
    gpus_per_node: int
    """The usual node."""


@dataclass(frozen=True)
class Cluster:
    device: Device
    gpus: int
    gpus_per_node: int
    network_gbps: float | None = None
    """Per node, one direction. None means what is usual for the device."""

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)
