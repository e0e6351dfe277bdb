"""The bytes on the device, counted as torch's allocator counts them."""

import weakref

import torch

BLOCK_BYTES, SEGMENT_BYTES = 512, 2 << 20


def _rounded(size, unit):
    return -(-size // unit) * unit


class DeviceMemory:
    def __init__(self, total_bytes):
        self.total_bytes = self.limit_bytes = total_bytes
        self.allocated_bytes = self.peak_bytes = self.reserved_bytes = 0
        self._sizes = {}

    def count(self, storage):
        """Take note of a new storage, or of a new size."""
        key, size = id(storage), _rounded(storage.nbytes(), BLOCK_BYTES)
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key).atexit = False
        self.allocated_bytes += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        if self.allocated_bytes > self.limit_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        if self.allocated_bytes > self.peak_bytes:
            self.peak_bytes = self.allocated_bytes
            self.reserved_bytes = max(self.reserved_bytes, _rounded(self.peak_bytes, SEGMENT_BYTES))

    def _free(self, key):
        self.allocated_bytes -= self._sizes.pop(key)

    def reset_peak(self, device=None):
        self.peak_bytes = self.allocated_bytes

    def empty_cache(self):
        self.reserved_bytes = _rounded(self.allocated_bytes, SEGMENT_BYTES)

    def set_fraction(self, fraction, device=None):
        self.limit_bytes = fraction * self.total_bytes
