"""How a call's options change its framework's traits. An option left open keeps the trait."""

from dataclasses import replace
from typing import Any

from meshwright.cost.frameworks import COMPILED, RecomputedModules, Traits
from meshwright.spec.flow import Call

_BYTES = {"fp32": 4, "bf16": 2}


def tuned_traits(traits: Traits, call: Call) -> Traits:
    """Return a framework's traits under the options that `call` sets."""
    changes: dict[str, Any] = {}
    for name in ("tp_overlap", "ep_overlap", "training_graphs", "expandable_segments"):
        if getattr(call, name) is not None:
            changes[name] = getattr(call, name)
    if call.dispatcher:
        changes["fused_dispatch"] = call.dispatcher != "alltoall"
    if call.grad_dtype:
        changes["gradient_bytes"] = changes["reduce_bytes"] = _BYTES[call.grad_dtype]
    if call.optimizer_dtype != "fp32":
        changes["moment_bytes"] = _BYTES[call.optimizer_dtype]
    if call.fp8_param_gather is not None:
        # Transformer Engine keeps each fp8 weight and its transpose. Without fp8 gathering they
        # lie beside the bf16 weight. MXFP8 weights are gathered in bf16 all the same.
        changes["fp8_copy_bytes"] = 0 if call.fp8_param_gather else 2
        changes["gathers_fp8"] = call.fp8_param_gather and call.fp8_recipe != "mxfp8"
    if call.fp8_recipe:
        changes["fp8_by_tensor"] = call.fp8_recipe in ("delayed", "tensorwise")
        changes["fp8_seeks_amax"] = call.fp8_recipe == "tensorwise"
    if call.recompute_modules:
        named = {name: name in call.recompute_modules for name in vars(RecomputedModules())}
        changes |= {"modules": RecomputedModules(**named), "selective_light": False}
    if call.compile and traits.compilable:
        changes |= COMPILED
    if call.packing or call.token_budget:
        changes |= {"padding_free": True, "masks": False}
    elif call.packing is False or (call.mean_seq_len and not traits.padding_free):
        changes |= {"padding_free": False, "pads_batches": True}
    return replace(traits, **changes) if changes else traits
