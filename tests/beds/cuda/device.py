"""Giving this process the device: `torch.cuda`, NCCL and CUDA's choice of attention kernel."""

import ctypes
import time
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from beds.cuda import library
from beds.cuda.memory import DeviceMemory
from beds.cuda.operators import DeviceMode, with_values
from beds.cuda.shapes import Shapes

H100_BYTES, CONTEXT_BYTES = 81_559 << 20, 500 << 20
_KERNELS = torch.library.Library("aten", "IMPL")


class Event:
    def __init__(self, enable_timing=False):
        self._seconds = 0.0

    def record(self, stream=None):
        self._seconds = time.perf_counter()
        return self

    def elapsed_time(self, later):
        return 1000 * (later._seconds - self._seconds)

    def wait(self, stream=None):
        pass

    synchronize = wait

    def query(self):
        return True


class Stream:
    def __init__(self, device=None, priority=0):
        pass

    def record_event(self, event=None):
        return (event or Event()).record()

    def wait_event(self, other=None):
        pass

    wait_stream = synchronize = wait_event


def install(index=0, count=8, *, values=True, total_bytes=H100_BYTES):
    """Make device `index` of `count` appear, for the rest of this process's life."""
    labels, memory = ctypes.PyDLL(library()), DeviceMemory(total_bytes)
    labels.install(index, count)
    mode = DeviceMode(labels, memory, with_values if values else Shapes())
    for name, stub in (_stubs(index, count, memory) | _random_stubs()).items():
        setattr(torch.cuda, name, stub)
    torch.accelerator.current_stream = torch.cuda.current_stream
    _resize_storages(labels, memory)
    _replace_nccl(mode)
    _keep_fused_operators()
    F.scaled_dot_product_attention = _attention
    _pin_by_copying()
    # Else `torch.tensor` would copy to the device where no mode sees it.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    mode.__enter__()
    return mode


def _stubs(index, count, memory):
    properties = SimpleNamespace(
        name="NVIDIA H100 80GB HBM3", total_memory=memory.total_bytes, major=9, minor=0
    )
    properties.memory_clock_rate, properties.memory_bus_width = 2_619_000, 5120
    answers = {
        **dict.fromkeys(("_lazy_init", "init", "synchronize", "set_device", "set_stream")),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        "is_current_stream_capturing": False,
        "current_device": index,
        "device_count": count,
        "current_stream": Stream(),
        "stream": nullcontext(),
        "device": nullcontext(),
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
    }
    return {name: lambda *_, _answer=answer, **__: _answer for name, answer in answers.items()} | {
        "Event": Event,
        "Stream": Stream,
        "_initialized": True,
        "memory_allocated": lambda device=None: memory.allocated_bytes,
        "max_memory_allocated": lambda device=None: memory.peak_bytes,
        "memory_reserved": lambda device=None: memory.reserved_bytes,
        "max_memory_reserved": lambda device=None: memory.reserved_bytes,
        "mem_get_info": lambda device=None: (
            memory.total_bytes - memory.reserved_bytes - CONTEXT_BYTES,
            memory.total_bytes,
        ),
        "reset_peak_memory_stats": memory.reset_peak,
        "empty_cache": memory.empty_cache,
        "set_per_process_memory_fraction": memory.set_fraction,
    }


def _random_stubs():
    """The device draws from the host's generator."""
    host = torch.default_generator
    return {
        "manual_seed": host.manual_seed,
        "manual_seed_all": host.manual_seed,
        "seed": host.seed,
        "get_rng_state": lambda device=None: host.get_state(),
        "set_rng_state": lambda state, device=None: host.set_state(state),
    }


def _resize_storages(labels, memory):
    """FSDP frees and allocates by resizing a storage, which is no operator."""
    resize, data_ptr = torch.UntypedStorage.resize_, torch.UntypedStorage.data_ptr

    def resized(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        labels.unmask_storage(ctypes.c_void_p(storage._cdata))
        resize(storage, size)
        labels.mask_storage(ctypes.c_void_p(storage._cdata))
        memory.count(storage)
        return storage

    def address(storage):
        return storage._cdata if storage.device.type == "cuda" else data_ptr(storage)

    # FSDP tells storages apart by their addresses, and one without values has none.
    torch.UntypedStorage.resize_, torch.UntypedStorage.data_ptr = resized, address


def _keep_fused_operators():
    """Without a CUDA kernel, torch would split an operator such as `silu_backward` into many."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    for name in set(registered("CPU")) & set(registered("CompositeImplicitAutograd")):
        if name.startswith("aten::"):
            # The mode takes the label off first, so this is never called.
            _KERNELS.impl(name.removeprefix("aten::"), print, "CUDA")


def _pin_by_copying():
    pinned = weakref.WeakSet()

    def pin_memory(tensor):
        copy = tensor if tensor.is_pinned() else tensor.clone()
        pinned.add(copy.untyped_storage())
        return copy

    torch.Tensor.pin_memory = pin_memory
    torch.Tensor.is_pinned = lambda tensor: tensor.untyped_storage() in pinned


def _replace_nccl(mode):
    new_group = dist.new_group

    def on_default_backend(ranks, backend, **options):
        group = new_group(ranks, **options)
        if backend == "nccl" and isinstance(group, dist.ProcessGroup):
            mode.nccl_groups.add(group.group_name)
        return group

    dist.new_group = on_default_backend


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Take a fused kernel where CUDA has one, and else the one that stores every score.

    CUDA's fused kernels do dropout in no more memory. The host's has none, so it is left out.
    """
    # Flash attention takes 16-bit types and no mask. The efficient kernel takes no grouped queries.
    flash = query.itemsize == 2 and attn_mask is None
    if query.is_cuda and (flash or query.shape[1] == key.shape[1]):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        scale = options.get("scale")
        return fused(query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale)[0]
    plain = torch._C._nn.scaled_dot_product_attention
    return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)
