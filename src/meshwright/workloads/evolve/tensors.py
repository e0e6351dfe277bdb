"""Passing tensors between a judge and its sandboxes through an in-memory file; comparing them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_CHUNK_BYTES = 1 << 25
# A result that should be zero, such as the mean of a normalised row, is this much noise.
_ROUNDING = 1e-7

Form = tuple[str, list[int]]
"""A tensor's type and shape."""


def form_of(tensor: Tensor) -> Form:
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape)


def map_floats(change: Callable[[Tensor], Tensor], values: Any) -> Any:
    return tree_map_only(Tensor, lambda x: change(x) if x.is_floating_point() else x, values)


class TensorFile:
    """Tensors in a file, one after the other.

    They cross in chunks through one buffer, so no whole copy of a tensor is made on the host.
    """

    def __init__(self, descriptor: int, device: torch.device) -> None:
        self._descriptor, self._device = descriptor, device
        pinned = device.type != "cpu"
        self._buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def write(self, tensors: Sequence[Tensor], offset: int = 0) -> int:
        """Store the tensors from `offset` on, and return where they end."""
        for tensor in tensors:
            for chunk in _chunks(tensor):
                data = _view(self._buffer[: chunk.nbytes].copy_(chunk.view(torch.uint8)))
                while data:
                    count = os.pwrite(self._descriptor, data, offset)
                    data, offset = data[count:], offset + count
        return offset

    def chunks(self, forms: Sequence[Form], offset: int = 0) -> Iterator[Iterator[Tensor]]:
        """Yield each tensor as flat chunks on the device. A chunk is valid until the next."""
        for name, shape in forms:
            dtype = getattr(torch, name)
            size = prod(shape) * dtype.itemsize
            yield self._read(dtype, range(offset, offset + size))
            offset += size

    def _read(self, dtype: torch.dtype, stretch: range) -> Iterator[Tensor]:
        for offset in stretch[::_CHUNK_BYTES]:
            chunk = self._buffer[: stretch.stop - offset]
            data = _view(chunk)
            while data:
                if not (count := os.preadv(self._descriptor, [data], offset)):
                    raise EOFError("the tensors end early")
                data, offset = data[count:], offset + count
            yield chunk.to(self._device).view(dtype)

    def read(self, forms: Sequence[Form], offset: int = 0) -> Iterator[Tensor]:
        """Yield each tensor whole, on the device."""
        for (name, shape), chunks in zip(forms, self.chunks(forms, offset), strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, name), device=self._device)
            for place, chunk in zip(_chunks(tensor), chunks, strict=True):
                place.copy_(chunk)
            yield tensor


def _view(data: Tensor) -> memoryview:
    return memoryview(data.numpy())  # type: ignore[arg-type]


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    """Return a tensor's values as flat chunks, which are views if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    # A single element counts as contiguous whatever its stride, which `view` would refuse.
    flat = flat.as_strided(flat.shape, (1,))
    return flat.split(_CHUNK_BYTES // flat.itemsize) if len(flat) else ()


def same_bits(tensor: Tensor, original: Tensor | Iterable[Tensor]) -> bool:
    """Return whether a tensor equals one of its form, which is given whole or in chunks."""
    theirs = _chunks(original) if isinstance(original, Tensor) else original
    return all(
        torch.equal(first.view(torch.uint8), second.view(torch.uint8))
        for first, second in zip(_chunks(tensor), theirs, strict=True)
    )


def mismatch(found: Tensor | Iterable[Tensor], wanted: Tensor, tolerance: float) -> str:
    """Describe how `found`, given whole or in chunks, differs from `wanted`, or return ""."""
    pairs = zip(
        _chunks(found) if isinstance(found, Tensor) else found, _chunks(wanted), strict=True
    )
    if not (wanted.is_floating_point() or wanted.is_complex()):
        count = sum(int((ours != theirs).sum()) for ours, theirs in pairs)
        return f"{count:,} of {wanted.numel():,} values differ" if count else ""
    # Against values of 1e-6, as a wide softmax has, a fixed tolerance would let zeros pass.
    sample = _wide(wanted.reshape(-1)[:: max(1, wanted.numel() // 65536) | 1])
    sample = sample[sample.isfinite()]
    spread = float(sample.std() if len(sample) > 1 else sample.abs().sum())
    absolute = min(tolerance, max(spread / 20, _ROUNDING)) if spread else tolerance
    count, worst = 0, 0.0
    for ours, theirs in pairs:
        ours, theirs = _wide(ours), _wide(theirs)
        if not ((ours - theirs).abs_() <= theirs.abs().mul_(tolerance).add_(absolute)).all():
            off = ~torch.isclose(ours, theirs, tolerance, absolute, equal_nan=True)
            count += int(off.sum())
            errors = (ours - theirs).abs().nan_to_num(torch.inf, torch.inf)
            worst = max(worst, float(errors.where(off, 0).max()))
    allowed = f"{absolute:.3g} + {tolerance:g} x |value|"
    if not count:
        return ""
    values = f"{count:,} of {wanted.numel():,} values"
    return f"{values} are off by more than {allowed}, up to {worst:.3g}"


def _wide(values: Tensor) -> Tensor:
    return values if values.element_size() >= 4 else values.float()
