"""Estimated memory under Megatron's options, beside a trace of Megatron Core's own code.

    PYTHONPATH=src .venv-engines/bin/python benchmarks/megatron_memory.py

Transformer Engine needs a GPU, so the layers are Megatron's plain ones, which save other tensors.
Sequences are therefore short, and the peaks are those of weights, gradients and optimizer.
"""

import argparse
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from multiprocessing import get_context
from unittest.mock import MagicMock, patch

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import TransformerConfig
from traces import fake_ranks, tracing

from meshwright.base.units import GIB
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flow import Call
from meshwright.spec.layout import Layout
from meshwright.spec.shapes import reshape
from meshwright.views.table import Table

LAYERS, SEQ_LEN = 4, 128
BF16 = {"grad_dtype": "bf16"}
CONFIGURATIONS = (
    (Layout(dp=8, zero=0), {}),
    (Layout(dp=8, zero=1), {}),
    (Layout(dp=8, zero=0), BF16),
    (Layout(dp=2, zero=1), BF16),
    (Layout(dp=8, zero=1), BF16),
    (Layout(dp=32, zero=1, fsdp_group=4), {}),
)


@contextmanager
def cpu_as_cuda() -> Iterator[None]:
    """Let code that asks for a GPU run on fake tensors of the CPU."""

    def on_cpu(make: Callable) -> Callable:
        return lambda *args, **named: make(*args, **named | {"device": "cpu"})

    def gather_own(gathered: list, own: object, **_: object) -> None:
        gathered[:] = [own] * len(gathered)

    names = {torch.bfloat16: "torch.cuda.BFloat16Tensor", torch.float32: "torch.cuda.FloatTensor"}
    convert = torch.Tensor.type
    patches = (
        patch("torch.cuda.current_device", lambda: "cpu"),
        *(patch(f"torch.cuda.{name}", MagicMock()) for name in ("Stream", "current_stream")),
        patch.object(
            torch.Tensor, "type", lambda x, *to: convert(x, *to) if to else names[x.dtype]
        ),
        patch("torch.distributed.all_gather_object", gather_own),
        # Coalesced collectives have no fake kernels.
        patch("megatron.core.distributed.param_and_grad_buffer._coalescing_manager", MagicMock()),
        patch("megatron.core.optimizer.optimizer.get_grad_norm_fp32", lambda *_, **__: 1.0),
        patch.object(CudaRNGStatesTracker, "fork", lambda *_: nullcontext()),
        *(patch.object(torch, n, on_cpu(getattr(torch, n))) for n in ("tensor", "zeros", "ones")),
    )
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


def megatron_step(call: Call, layout: Layout, groups: int) -> Callable[[], None]:
    shape = call.model
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        ffn_hidden_size=shape.ffn,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization="RMSNorm",
        add_bias_linear=False,
        attention_dropout=0,
        hidden_dropout=0,
        bf16=True,
        params_dtype=torch.bfloat16,
        perform_initialization=False,
    )
    layers = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, layers, shape.vocab, SEQ_LEN, position_embedding_type="none")
    sharding = DistributedDataParallelConfig(
        grad_reduce_in_fp32=call.grad_dtype != "bf16",
        use_distributed_optimizer=layout.zero > 0,
        num_distributed_optimizer_instances=groups,
    )
    model = DistributedDataParallel(config, sharding, model.bfloat16())
    adam = OptimizerConfig(
        lr=1e-4,
        bf16=True,
        params_dtype=torch.bfloat16,
        clip_grad=0,
        use_distributed_optimizer=layout.zero > 0,
    )
    optimizer = get_megatron_optimizer(adam, [model], use_gloo_process_groups=False)
    for each in optimizer.chained_optimizers:
        for group in each.optimizer.param_groups:
            group["fused"] = True  # As Transformer Engine's Adam, which needs no temporaries.
    tokens = torch.zeros(1, SEQ_LEN, dtype=torch.long)
    mask = torch.zeros(1, 1, SEQ_LEN, SEQ_LEN, dtype=torch.bool)

    def step() -> None:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        model(tokens, tokens, mask, labels=tokens).sum().backward()
        model.finish_grad_sync()
        optimizer.step()

    return step


def traced_bytes(call: Call, layout: Layout) -> int:
    """Return the peak of a second step, when the optimizer's state exists."""
    groups = layout.dp // (layout.fsdp_group or layout.dp)
    with fake_ranks(layout.dp), cpu_as_cuda():
        parallel_state.initialize_model_parallel(
            num_distributed_optimizer_instances=groups, create_gloo_process_groups=False
        )
        with tracing() as live:
            step = megatron_step(call, layout, groups)
            step()
            live.reset_peak()
            step()
    return live.peak["cpu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", type=int, help="positions of configurations to run")
    torch.compiler.set_stance("force_eager")
    model, rows = reshape(resolve_model("llama-2-13b"), {"layers": LAYERS}), []
    for index in parser.parse_args().only or range(len(CONFIGURATIONS)):
        layout, options = CONFIGURATIONS[index]
        call = replace(Call("train", "train", model, layout.dp, SEQ_LEN), **options)
        cluster = Cluster(find_device("h100"), layout.gpus, 8)
        found = estimate(call, cluster, Layouts.of([layout]), framework="megatron")
        # Megatron remembers its process groups, so each trace gets a process of its own.
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            theirs = pool.submit(traced_bytes, call, layout).result()
        ours = found.allocated_bytes[0]
        figures = f"{theirs / GIB:.2f}", f"{ours / GIB:.2f}", f"{ours / theirs - 1:+.1%}"
        rows.append((str(layout), call.grad_dtype or "fp32", *figures))
    print(Table(("Layout", "Gradients", "Trace GiB", "Ours GiB", "Error"), rows).markdown())


if __name__ == "__main__":
    main()
