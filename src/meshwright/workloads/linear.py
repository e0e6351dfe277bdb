"""Linear layers on a CPU, each through the library that is faster for its shape.

torch sends fp32 products to MKL, which does not use AVX-512 on an AMD processor and is slow on the
few rows of a decoding step. oneDNN, which torch also ships, chooses its kernels by instruction set.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_AVAILABLE = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# Below this many weights, oneDNN's longer dispatch outweighs its kernels.
_MIN_WEIGHTS = 2**14
# With AVX2 alone, MKL is a quarter faster on many rows, and oneDNN 1.6 times as fast on eight.
_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
_FEW_ROWS = 32


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return result


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`."""
    if not _AVX2:
        return _onednn(left, right)
    rows = left.reshape(-1, left.shape[-1])
    if len(rows) > _FEW_ROWS or not right.is_contiguous():
        return left @ right.T
    # oneDNN repacks its second operand in each call, so that should be the small one.
    return _onednn(right, rows).T.contiguous().view(*left.shape[:-1], -1)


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
