"""What differs between the makers of accelerators. The devices themselves are in devices.toml."""

from collections.abc import Mapping
from typing import NamedTuple


class Vendor(NamedTuple):
    torch_device: str
    collectives: str
    """torch.distributed's name for the collective library."""
    masks: tuple[str, ...] = ()
    """Variables that limit the visible devices. Each indexes what those after it leave visible."""
    driver_file: str = ""
    """A path, relative to /, that exists wherever the driver is loaded."""
    query: tuple[str, ...] = ()
    """A command that prints each device's name and its memory in MiB."""
    device_files: tuple[str, ...] = ()
    """Patterns for what a process opens in /dev to use a device."""
    container_flags: Mapping[str, tuple[str, ...]] = {}
    """By runtime. A flag with `{index}` is given once for each device."""
    driver_paths: tuple[str, ...] = ()
    """The parts of the driver that a container needs from its host, if no runtime brings them."""
    ray_resource: str = "GPU"
    kubernetes_resource: str = ""
    """The name under which the vendor's device plugin offers its devices."""


_AMD_FLAGS = ("--device=/dev/kfd", "--device=/dev/dri")
_ASCEND_FLAGS = tuple(
    f"--device=/dev/{name}"
    for name in ("davinci_manager", "devmm_svm", "hisi_hdc", "davinci{index}")
)
VENDORS = {
    "nvidia": Vendor(
        torch_device="cuda",
        collectives="nccl",
        masks=("CUDA_VISIBLE_DEVICES",),
        driver_file="dev/nvidiactl",
        kubernetes_resource="nvidia.com/gpu",
        query=("nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"),
        device_files=("nvidia*", "dxg"),
        container_flags={
            "apptainer": ("--nv",),
            "docker": ("--gpus=all",),
            "podman": ("--device=nvidia.com/gpu=all",),
        },
    ),
    "amd": Vendor(
        torch_device="cuda",
        collectives="nccl",  # RCCL answers to NCCL's name.
        masks=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
        driver_file="dev/kfd",
        kubernetes_resource="amd.com/gpu",
        device_files=("kfd", "dri"),
        container_flags={
            "apptainer": ("--rocm",),
            "docker": ("--group-add=video", *_AMD_FLAGS),
            "podman": ("--group-add=keep-groups", *_AMD_FLAGS),
        },
    ),
    "ascend": Vendor(
        torch_device="npu",
        collectives="hccl",
        masks=("ASCEND_RT_VISIBLE_DEVICES",),
        driver_file="dev/davinci_manager",
        query=("npu-smi", "info"),
        device_files=("davinci*", "devmm_svm", "hisi_hdc"),
        container_flags={"docker": _ASCEND_FLAGS, "podman": _ASCEND_FLAGS},
        driver_paths=(
            *("/usr/local/Ascend/driver", "/usr/local/dcmi", "/usr/local/bin/npu-smi"),
            *("/etc/ascend_install.info", "/etc/hccn.conf"),
        ),
        ray_resource="NPU",
        kubernetes_resource="huawei.com/Ascend910",
    ),
    "cpu": Vendor(torch_device="cpu", collectives="gloo"),
}
