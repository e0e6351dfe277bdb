"""Estimated memory under each training option, beside a trace of the code that implements it.

Models are cut to a few layers. A row is skipped if its package is not installed: bitsandbytes,
liger-kernel and torchtitan are no dependencies of ours. Each row takes 5 to 20 seconds.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from runpy import run_path
from unittest.mock import MagicMock, patch

import deepspeed
import torch
from deepspeed.runtime.zero import partitioned_param_coordinator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from traces import ACCELERATOR, fake_ranks, register_accelerator, tracing
from transformers import AutoConfig, AutoModelForCausalLM

from meshwright.base.units import GIB
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flow import Call
from meshwright.spec.hf_config import config_from_model
from meshwright.spec.layout import Layout
from meshwright.spec.shapes import reshape
from meshwright.views.table import Table

LAYERS, PASSES = 6, 2
FULL = Layout(dp=8, zero=3, recompute="full")
KEPT = replace(FULL, recompute="none")
ZERO_2 = replace(FULL, zero=2)
HF, DS, LARGE = "transformers", "deepspeed", "llama-2-13b"
FUSED = {"fused_loss": True, "packing": True}
# Framework, model, sequence length, layout, options, and the package that the trace needs.
CONFIGURATIONS = (
    (HF, "llama-3-8b", 4096, FULL, {}, ""),
    (HF, "llama-3-8b", 4096, replace(FULL, dp=64, fsdp_group=4), {}, ""),
    (HF, "llama-3-8b", 4096, FULL, {"offload": True}, ""),
    (HF, "llama-2-7b", 16384, FULL, {"packing": True, "offload_activations": True}, ""),
    (HF, "llama-3-8b", 4096, KEPT, {"token_budget": 8192, "mean_seq_len": 1024}, ""),
    (HF, "qwen2.5-7b", 16384, FULL, FUSED, "liger_kernel"),
    (HF, "llama-3-8b", 8192, KEPT, FUSED, "liger_kernel"),
    ("torchtitan-eager", "llama-3-8b", 8192, KEPT, {"fused_loss": True}, "torchtitan"),
    (HF, "llama-2-7b", 2048, replace(FULL, dp=1), {"optimizer": "muon"}, ""),
    (DS, LARGE, 1024, replace(ZERO_2, dp=2), {"optimizer": "adamw_8bit"}, "bitsandbytes"),
    (HF, LARGE, 2048, Layout(recompute="full"), {"lora_rank": 16, "qlora": True}, "bitsandbytes"),
    (DS, LARGE, 1024, replace(FULL, zero=1), {}, ""),
    (DS, LARGE, 1024, ZERO_2, {}, ""),
    (DS, LARGE, 1024, replace(ZERO_2, dp=2), {}, ""),
    (DS, LARGE, 1024, replace(FULL, dp=2), {}, ""),
    (DS, LARGE, 1024, ZERO_2, {"optimizer": "muon"}, ""),
    (DS, "llama-3-8b", 4096, FULL, {}, ""),
    (DS, "llama-2-7b", 1024, replace(ZERO_2, dp=4), {"optimizer": "muon"}, ""),
)


def build_model(call: Call, layout: Layout, dtype: torch.dtype, device: str) -> torch.nn.Module:
    config = AutoConfig.for_model(**config_from_model(call.model), use_cache=False)
    with torch.device(device), patch("transformers.PreTrainedModel.init_weights"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=dtype)
    if layout.recompute == "full":
        how = {"use_reentrant": False, "preserve_rng_state": False}
        model.activation_checkpointing_enable(how, offload=call.offload_activations)
    return model.train()


def with_liger_loss(model: torch.nn.Module) -> None:
    """Run Liger's own chunking. Its Triton kernel works in place, so a mock can stand for it."""
    stub = MagicMock()
    stub.cdiv = lambda a, b: -(-a // b)
    stub.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
    stub.amp_custom_fwd = stub.amp_custom_bwd = lambda function: function
    stub.dispatch = lambda _, logits, *rest, **how: (0.0, None, None, None, logits)
    # A mock would keep the tensors that it is called with alive.
    stub.liger_cross_entropy_kernel = defaultdict(lambda: lambda *args, **named: None)
    stub.infer_device = lambda: "cuda"
    path = find_spec("liger_kernel").submodule_search_locations[0]
    parts = ("", ".ops.cross_entropy", ".ops.utils", ".utils", ".backends", ".functional")
    names = ("triton", *(f"liger_kernel{part}" for part in parts))
    with patch.dict(sys.modules, dict.fromkeys(names, stub)):
        code = run_path(f"{path}/ops/fused_linear_cross_entropy.py")

    def forward(tokens, labels):
        hidden = model.model(tokens).last_hidden_state.flatten(0, 1)
        function = code["LigerFusedLinearCrossEntropyFunction"]
        return function.apply(hidden, model.lm_head.weight, labels.flatten())

    model.forward = forward


def fsdp_step(call: Call, layout: Layout, framework: str, mesh, device: str) -> Callable[[], None]:
    """Return one step of a Hugging Face model under FSDP2 or, with LoRA, on a single device."""
    model = build_model(call, layout, torch.bfloat16 if call.lora_rank else torch.float32, device)
    loss = None
    if call.fused_loss and framework == "transformers":
        with_liger_loss(model)
    if call.qlora:
        model = with_qlora(model, call.lora_rank)
    else:
        options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        if call.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
        units = [*model.model.layers, model]
        if framework != "transformers":
            from torchtitan.components.loss import ChunkedLossWrapper

            loss = ChunkedLossWrapper(ChunkedLossWrapper.Config())
            loss.set_lm_head(model.lm_head)
            units = [model.model.embed_tokens, *model.model.layers, model.lm_head, model.model]
        for unit in units:
            fully_shard(unit, **options)
    optimizers = optimizers_for(call, model)
    tokens = torch.zeros(1, call.token_budget or call.seq_len, dtype=torch.long, device=device)
    # Packed sequences go to a kernel that takes their offsets, and needs no mask.
    packed = call.packing or call.token_budget or loss
    unmasked = patch(
        f"transformers.models.{call.model.family}.modeling_{call.model.family}.create_causal_mask",
        return_value=None,
    )

    def step() -> None:
        for _ in range(PASSES):
            with unmasked if packed else nullcontext():
                if loss:
                    value = loss(model.model(tokens).last_hidden_state, tokens)[0]
                else:
                    value = model(tokens, labels=tokens)[0]
            value.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def with_qlora(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    import bitsandbytes as bnb
    from peft import LoraConfig, get_peft_model

    for layer in model.model.layers:
        for old in layer.modules():
            if isinstance(old, torch.nn.Linear):
                packed, state = bnb.functional.quantize_4bit(
                    old.weight.detach(), compress_statistics=True, quant_type="nf4"
                )
                old.weight = torch.nn.Parameter(old.weight.new_zeros(()).expand(old.weight.shape))
                old.forward = lambda x, w=packed, s=state: bnb.matmul_4bit(x, w.t(), s)
    return get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))


def optimizers_for(call: Call, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if call.optimizer == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        return [AdamW8bit(trained.values())]
    matrices = []
    if call.optimizer == "muon":
        names = [name for name, each in trained.items() if "layers" in name and each.ndim == 2]
        matrices = [trained.pop(name) for name in names]
    adam = torch.optim.AdamW(trained.values(), fused=True)
    return [adam, torch.optim.Muon(matrices)] if matrices else [adam]


def deepspeed_step(call: Call, layout: Layout) -> Callable[[], None]:
    model = build_model(call, layout, torch.bfloat16, "cpu")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": PASSES,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": layout.zero, "overlap_comm": True},
    }
    optimizer = None
    # It would compile C++ for ranks that never talk.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    # Fake ranks cannot compare the order in which they use the parameters.
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None
    if call.optimizer == "muon":
        config["optimizer"] = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}
        config["zero_optimization"]["reduce_scatter"] = False
    else:
        [optimizer] = optimizers_for(call, model)
    # Moving a fake parameter replaces it, and would lose the marks that DeepSpeed puts on it.
    model._apply = lambda _: model
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    tokens = torch.zeros(1, call.seq_len, dtype=torch.long)

    def step() -> None:
        for _ in range(PASSES):
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()

    return step


def traced(call: Call, layout: Layout, framework: str) -> tuple[int, int]:
    """Return the peaks on device and host in a second step, when the optimizer's state exists."""
    offloads = call.offload or call.offload_activations
    device, group = ACCELERATOR if offloads else "cpu", layout.fsdp_group or layout.dp
    with fake_ranks(layout.dp):
        mesh = init_device_mesh(device, (layout.dp // group, group), mesh_dim_names=("a", "b"))
        mesh = mesh if layout.fsdp_group else mesh["b"]
        with tracing() as live:
            if framework == "deepspeed":
                step = deepspeed_step(call, layout)
            else:
                step = fsdp_step(call, layout, framework, mesh, device)
            step()
            live.reset_peak()
            step()
    return live.peak[device], live.peak["cpu"] if offloads else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", type=int, help="positions of configurations to run")
    register_accelerator()
    torch.compiler.set_stance("force_eager")
    rows = []
    for index in parser.parse_args().only or range(len(CONFIGURATIONS)):
        framework, name, seq_len, layout, options, package = CONFIGURATIONS[index]
        if package and not find_spec(package):
            continue
        model = reshape(resolve_model(name), {"layers": LAYERS})
        each = options.get("token_budget", 1) // options.get("mean_seq_len", 1)
        call = Call("train", "train", model, layout.dp * each * PASSES, seq_len, **options)
        cluster = Cluster(find_device("h100"), layout.gpus, 8)
        found = estimate(call, cluster, Layouts.of([layout]), framework=framework)
        # DeepSpeed remembers its process groups, so each trace gets a process of its own.
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            device_bytes, host_bytes = pool.submit(traced, call, layout, framework).result()
        pairs = {
            "": (device_bytes, found.allocated_bytes[0]),
            "host": (host_bytes, found.host_bytes[0]),
        }
        stated = ", ".join(
            key if value is True else f"{key} {value}" for key, value in options.items()
        )
        for where, (theirs, ours) in pairs.items():
            if theirs:
                figures = f"{theirs / GIB:.2f}", f"{ours / GIB:.2f}", f"{ours / theirs - 1:+.1%}"
                rows.append((framework, name, str(layout), f"{stated} {where}".strip(), *figures))
    header = ("Framework", "Model", "Layout", "Options", "Trace GiB", "Ours GiB", "Error")
    print(Table(header, rows).markdown())


if __name__ == "__main__":
    main()
