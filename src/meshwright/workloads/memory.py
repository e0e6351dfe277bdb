"""A rank's peak memory, and a cap on it, on an accelerator or a CPU."""

import ctypes
import resource
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from meshwright.base.units import KIB

_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.
_RESET_PEAK_RSS = "5"  # See clear_refs in proc(5).


def _status_bytes(*names: str) -> list[int]:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return [int(fields.get(name, "0").split()[0]) * KIB for name in names]


def lift_cap() -> None:
    """Undo a CPU's cap, so that a rank which has run into it can still print its traceback."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))


def fullest(figures: Iterable[dict[str, int]]) -> dict[str, int]:
    """Return the highest of each of the ranks' `take_device_figures`."""
    first, *others = figures
    return {key: max(each[key] for each in (first, *others)) for key in first}


class MemoryMeter:
    """Measures and caps a rank's memory. On a CPU, it counts only what is allocated from now on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        (self._before_bytes,) = _status_bytes("RssAnon")
        self._reserved_bytes = 0

    def take_peak_bytes(self) -> int:
        """Return the most that was held since the last call."""
        if self._accelerator:
            peak = int(self._accelerator.max_memory_allocated())
            reserved = int(self._accelerator.max_memory_reserved())
            self._reserved_bytes = max(self._reserved_bytes, reserved)
            self._accelerator.reset_peak_memory_stats()
            return peak
        resident, files = _status_bytes("VmHWM", "RssFile")
        # Where a sandbox forbids the reset, the peak is that of the whole run so far.
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text(_RESET_PEAK_RSS)
        return max(0, resident - files - self._before_bytes)

    def take_device_figures(self) -> dict[str, int]:
        """Return what an accelerator holds around its tensors, under the names of a step's line.

        `reserved_bytes` is the allocator's peak since the last call. `device_used_bytes` adds what
        the allocator never sees: the driver's context, NCCL's buffers and other processes.
        """
        if not self._accelerator:
            return {}
        reserved = max(self._reserved_bytes, int(self._accelerator.max_memory_reserved()))
        self._reserved_bytes = 0
        free, total = self._accelerator.mem_get_info()
        outside = total - free - self._accelerator.memory_reserved()
        return {
            "reserved_bytes": reserved,
            "device_used_bytes": min(total, reserved + outside),
            "device_total_bytes": total,
        }

    def release_cache(self) -> None:
        """Give an accelerator back what the allocator has reserved and does not use."""
        if self._accelerator:
            self._accelerator.empty_cache()

    def cap(self, cap_bytes: int) -> None:
        """Make allocations fail past `cap_bytes`, as on a device of that size."""
        if self._accelerator:
            total = self._accelerator.get_device_properties(self._device).total_memory
            self._accelerator.set_per_process_memory_fraction(min(1.0, cap_bytes / total))
            return
        # By default glibc keeps freed tensors mapped, so whether a job fits would vary by run.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * KIB)
        # oneDNN would report a failed allocation as a kernel that it cannot build.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        (used,) = _status_bytes("VmData")
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = used + cap_bytes if hard == resource.RLIM_INFINITY else min(used + cap_bytes, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
