"""Linear layers on a CPU, each through the library that is faster for its shape.

torch sends fp32 products to MKL, which does not use AVX-512 on an AMD processor and is slow on the
few rows of a decoding step. oneDNN, which torch also ships, chooses its kernels by instruction set.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_AVAILABLE = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# Below this many weights, oneDNN's longer dispatch outweighs its kernels.
_MIN_WEIGHTS = 2**14
# With AVX2 alone, MKL is a quarter faster, unless the weights are packed beforehand.
_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return result


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`."""
    if (packed := getattr(right, "packed", None)) is not None:
        return _onednn(left, packed)
    return left @ right.T if _AVX2 else _onednn(left, right)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        # Detached, the result is no view, which FSDP would warn of.
        return _product(inputs, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        of_inputs = _product(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return of_inputs, None
        return of_inputs, _product(gradient.flatten(0, -2).T, inputs.flatten(0, -2).T)


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    fits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS
    return bool(fits and _AVAILABLE and torch.backends.mkldnn.enabled and inputs.numel())


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`, where no gradient is wanted."""
    return _product(left, right) if _suits(left, right) else left @ right.T


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`, through oneDNN where that is faster."""
    if not _suits(inputs, weight):
        return F.linear(inputs, weight, bias)
    result: Tensor = (_Linear.apply if torch.is_grad_enabled() else _product)(inputs, weight)
    return result if bias is None else result + bias


def use_in(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = lambda input, own=layer: linear(input, own.weight, own.bias)  # type: ignore[method-assign,misc]


@contextmanager
def packed_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """Multiply by copies of the weights in oneDNN's own layout, made for about so many rows.

    Otherwise oneDNN repacks a weight in each call, which is 40% of a decoding step. The weights
    must not change meanwhile.
    """
    layers = (layer for layer in model.modules() if type(layer) is nn.Linear)
    weights: set[Any] = {layer.weight for layer in layers if _suits(layer.weight, layer.weight)}
    try:
        for weight in weights:
            weight.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
        yield
    finally:
        for weight in weights:
            weight.packed = None
