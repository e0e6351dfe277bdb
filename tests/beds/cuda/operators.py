"""Running operators on tensors that are labelled as being on the device."""

import ctypes
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_COPIES = (aten.copy_, aten._foreach_copy_, aten._to_copy, aten.to)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class DeviceMode(TorchDispatchMode):
    """Takes the label off an operator's tensors, has `compute` run it, and labels the results."""

    def __init__(self, labels, memory, compute):
        super().__init__()
        self._labels, self._memory, self._compute = labels, memory, compute
        self.nccl_groups = set()
        self.started_at_bytes = {}
        """For each NCCL group of several ranks, the bytes in tensors when it was first used."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        # DTensor finds a result's shape by running the operator on torch's own fake tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if DTensor in types:
            return NotImplemented
        # In inference mode, an operator arrives before it is split into those that allocate.
        if torch.is_inference_mode_enabled() and not _has_kernel(func):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        inputs = tensors_in([*args, *kwargs.values()])
        on_device = [each for each in inputs if each.is_cuda]
        target = kwargs["device"].type if kwargs.get("device") else "cuda" if on_device else "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if func.namespace == "c10d":
            self._note_collective(args, inputs)
        if not on_device and target != "cuda":
            return self._compute(func, args, kwargs, inputs, None)
        if 0 < len(on_device) < len(inputs) and func.overloadpacket not in _COPIES:
            _check_devices(func, inputs)
        if target == "cuda" and "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        for each in on_device:
            self._labels.unmask(ctypes.c_void_p(each._cdata))
        try:
            if func is aten.histc.default and not args[0].is_floating_point():
                # Only CUDA's kernel takes integers.
                result = func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
            else:
                result = self._compute(func, args, kwargs, inputs, target)
            if func.namespace == "c10d":
                _wait(result)
            given = set(map(id, inputs))
            if target == "cuda":
                on_device += [each for each in tensors_in([result]) if id(each) not in given]
        finally:
            for each in on_device:
                self._labels.mask(ctypes.c_void_p(each._cdata))
        for each in on_device:
            self._memory.count(each.untyped_storage())
        return result

    def _note_collective(self, args, inputs):
        boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(boxed)
        if group.group_name in self.nccl_groups:
            if not all(each.is_cuda for each in inputs):
                raise RuntimeError("No backend type associated with device type cpu")
            if group.size() > 1:
                self.started_at_bytes.setdefault(group.group_name, self._memory.allocated_bytes)


@cache
def _has_kernel(func):
    return func.namespace != "aten" or func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def _check_devices(func, inputs):
    """Allow what CUDA allows of the host: a number, and indices into a tensor on the device."""
    if func.overloadpacket in _INDEXING and inputs[0].is_cuda:
        inputs = [] if func.overloadpacket is aten.index else inputs[-1:]
    if any(each.ndim and not each.is_cuda for each in inputs):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")


def _wait(result):
    """gloo works in a thread of its own, which must be done before the labels return."""
    for each in result if isinstance(result, tuple) else [result]:
        if isinstance(each, torch.ScriptObject):
            dist.Work.unbox(each).wait()


def with_values(func, args, kwargs, inputs, target):
    return func(*args, **kwargs)
