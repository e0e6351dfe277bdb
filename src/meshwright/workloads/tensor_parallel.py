"""Megatron's tensor parallelism, on plain tensors.

DTensor does the same, but its overhead on every operator is too much for decoding.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.workloads.linear import linear
from meshwright.workloads.world import CallMesh

_SPLIT_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head")
_SPLIT_INPUTS = ("o_proj", "down_proj")
_PARALLEL_BLOCKS = ("self_attn", "mlp")
_PER_HEAD = ("q_norm", "k_norm")
# An adapter's matrix on the split side of its layer is split too. The other is replicated.
_ADAPTER_SIDES = ("lora_A", "lora_B")


def split_dim(parameter: str) -> int | None:
    """Return the dimension along which a parameter is split, by its name."""
    module, kind = _module_and_kind(parameter)
    if module in _SPLIT_OUTPUTS and kind != "lora_A":
        return 0
    return 1 if module in _SPLIT_INPUTS and kind in ("weight", "lora_A") else None


def _module_and_kind(parameter: str) -> tuple[str, str]:
    """Return a layer's name, and `weight`, `bias`, or which matrix of its adapter this is."""
    names = ["", *(name for name in parameter.split(".") if name != "base_layer")]
    if len(names) > 4 and names[-3] in _ADAPTER_SIDES:
        return names[-4], names[-3]
    return names[-2], names[-1]


def has_partial_gradient(parameter: str) -> bool:
    """Return whether a parameter is replicated, but gets gradients from this rank's slice only."""
    module, kind = _module_and_kind(parameter)
    return module in _PER_HEAD or (kind in _ADAPTER_SIDES and split_dim(parameter) is None)


class _CopyToRanks(torch.autograd.Function):
    """Megatron's f: the identity in the forward pass, and an all-reduce in the backward pass."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, ctx.group), None


class _SumOverRanks(torch.autograd.Function):
    """Megatron's g: an all-reduce in the forward pass, and the identity in the backward pass."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _sum(value, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _sum(value: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = value.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def copy_to_ranks(value: Tensor, mesh: CallMesh) -> Tensor:
    """Return the input of a split layer, whose gradient is the sum of all ranks'."""
    if mesh.layout.tp == 1:
        return value
    result: Tensor = _CopyToRanks.apply(value, mesh.tp_group)
    return result


def _sum_over_ranks(value: Tensor, mesh: CallMesh) -> Tensor:
    total: Tensor = _SumOverRanks.apply(value, mesh.tp_group)
    return total


def add_collectives(model: nn.Module, mesh: CallMesh) -> None:
    """Add the collectives to a model whose parameters are split as `split_dim` says."""

    def copy_input(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if args:
            return (copy_to_ranks(args[0], mesh), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": copy_to_ranks(kwargs["hidden_states"], mesh)}

    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        if name in _PARALLEL_BLOCKS:
            module.register_forward_pre_hook(copy_input, with_kwargs=True)
        elif name in _SPLIT_INPUTS:
            _split_inputs(module, mesh)
        elif name == "embed_tokens":
            _split_vocabulary(module, mesh)


def _split_inputs(layer: Any, mesh: CallMesh) -> None:
    """Sum the ranks' products, an adapter's included, and only then add the bias."""
    base = getattr(layer, "base_layer", layer)

    def finish(_layer: nn.Module, _inputs: Any, product: Tensor) -> Tensor:
        total = _sum_over_ranks(product, mesh)
        return total if base.bias is None else total + base.bias

    base.forward = lambda inputs: linear(inputs, base.weight)
    layer.register_forward_hook(finish)


def _split_vocabulary(embedding: Any, mesh: CallMesh) -> None:
    size = embedding.num_embeddings // mesh.layout.tp
    first = mesh.tp_rank * size
    padding = embedding.padding_idx
    padding = padding - first if padding is not None and 0 <= padding - first < size else None

    def forward(ids: Tensor) -> Tensor:
        local, here = local_ids(ids, size, mesh)
        found = F.embedding(local, embedding.weight, padding)
        return _sum_over_ranks(found * here[..., None], mesh)

    embedding.forward = forward


def local_ids(ids: Tensor, size: int, mesh: CallMesh) -> tuple[Tensor, Tensor]:
    """Return tokens' places in this rank's `size` rows of the vocabulary, and which are there."""
    local = ids - mesh.tp_rank * size
    return local.clamp(0, size - 1), (local >= 0) & (local < size)


def gather_columns(columns: Tensor, mesh: CallMesh) -> Tensor:
    """All-gather the tensor-parallel ranks' columns along the last axis, without gradients."""
    if mesh.layout.tp == 1:
        return columns
    parts = [torch.empty_like(columns) for _ in range(mesh.layout.tp)]
    dist.all_gather(parts, columns.contiguous(), group=mesh.tp_group)
    return torch.cat(parts, -1)
