"""Computing shapes in place of floating-point values, which lets a model of any size run.

Integers stay real, since lengths, masks and indices steer the code. What is read from a
floating-point tensor is 1, and integers that follow from one are 0.
"""

import weakref
from math import prod

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten
_MOST_REAL_ELEMENTS = 1 << 12


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, each) for each in value])
    return change(value) if isinstance(value, Tensor) else value


def _key(value):
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    return type(value), value


def _hollow(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Shapes:
    """Runs an operator whose tensors have lost their labels, as `DeviceMode` asks."""

    def __init__(self):
        self._untouched = weakref.WeakSet()
        """The storages of large host tensors, whose pages are never written and so cost nothing."""
        self._known = {}

    def __call__(self, func, args, kwargs, inputs, target):
        floats = [each for each in inputs if each.is_floating_point()]
        if target is None:
            if func.is_view or not any(x.untyped_storage() in self._untouched for x in floats):
                return func(*args, **kwargs)
            target = "cpu"
        if func.is_view or func is aten.set_.source_Tensor:
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default and floats:
            return 1.0
        dtype = kwargs.get("dtype", torch.long)
        if not inputs:
            dtype = func(*args, **kwargs | {"device": torch.device("meta")}).dtype
        if not floats and not (dtype and dtype.is_floating_point):
            result = func(*args, **kwargs)
            if target == "cpu":
                return result
            return _mapped(lambda x: _hollow(x) if x.is_floating_point() else x, result)
        return self._without_values(func, args, kwargs, target)

    def _without_values(self, func, args, kwargs, target):
        if func is aten.index.Tensor:
            masks = [x.nonzero().unbind(1) if _is_mask(x) else [x] for x in args[1]]
            args = (args[0], [index for each in masks for index in each])
        schema = func._schema
        if schema.is_mutable and func.namespace == "aten" and "resize" not in schema.name:
            if not schema.returns:
                return None
            if all(each.alias_info for each in schema.returns):
                return kwargs.get("out", args[0])
        originals = {}

        def hollowed(tensor):
            standing_in = tensor if tensor.is_meta else _hollow(tensor)
            originals[id(standing_in)] = tensor
            return standing_in

        def placed(tensor):
            return originals[id(tensor)] if id(tensor) in originals else self._new(tensor, target)

        args = _mapped(hollowed, args)
        kwargs = {name: _mapped(hollowed, value) for name, value in kwargs.items()}
        kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
        if schema.is_mutable or func.namespace != "aten" or func is aten._unsafe_view.default:
            return _mapped(placed, func(*args, **kwargs))
        # Meta kernels are slow, and every layer asks for the same ones.
        key = (func, _key(args), _key(list(kwargs.items())))
        if key not in self._known:
            self._known[key] = func(*args, **kwargs)
        return _mapped(lambda each: self._new(each, target), self._known[key])

    def _new(self, like, target):
        if not like.is_floating_point():
            return torch.zeros_like(like, device="cpu")
        if target != "cpu":
            return _hollow(like)
        if like.numel() <= _MOST_REAL_ELEMENTS:
            return torch.ones_like(like, device="cpu")
        pages = np.zeros(prod(like.shape) * like.itemsize, np.uint8)
        tensor = torch.from_numpy(pages).view(like.dtype).view(like.shape)
        self._untouched.add(tensor.untyped_storage())
        return tensor


def _is_mask(index):
    return index is not None and index.dtype == torch.bool
