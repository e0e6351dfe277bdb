"""Megatron-LM's options for speed and memory: the free ones, their settings and their rules."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import gcd
from typing import Any

import numpy as np

from meshwright.cost.layouts import Ints, Layouts
from meshwright.engines.shared import megatron_schedule, rules, table
from meshwright.engines.shared.model_constants import rope_scaling
from meshwright.engines.shared.table import (
    OFF_UNLESS_ASKED,
    PlannedCall,
    default,
    fixed,
    maps,
    reads,
)
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.job import Job
from meshwright.spec.layout import Layout
from meshwright.spec.model import Model
from meshwright.spec.options import RecomputedModule
from meshwright.spec.rules import Rule

DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 64, 128, 144, 160)
"""The sizes of group for which DeepEP has a configuration."""
DEGREES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}
"""The field of Megatron's config for each of a layout's degrees."""
DISTRIBUTED_OPTIMIZER = {0: False, 1: True}
"""The value of `use_distributed_optimizer` at each ZeRO stage."""
EXPANDABLE_SEGMENTS = table.env(
    "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", when="call.expandable_segments"
)
_DISCARDS_OUTPUT = {"layernorm", "moe_act"}
_CHEAP: tuple[RecomputedModule, ...] = ("layernorm", "moe_act", "mla_up_proj")
_MOMENTS = ("exp-avg-dtype", "exp-avg-sq-dtype")


def free_options(job: Job) -> dict[str, Any]:
    """Return the options that gain time or memory for this job and leave its numerics alone."""
    device, fp8 = job.cluster.device, job.dtype == "fp8"
    free = megatron_schedule.free_options(job)
    if device.vendor == "nvidia" and job.dtype != "fp32":
        # The overlap's buffers have one size.
        free["tp_overlap"] = megatron_schedule.has_fixed_shapes(job)
    if device.vendor == "nvidia":
        free["expandable_segments"] = True
    if fp8:
        free["fp8_recipe"] = "tensorwise"
        unsharded = any(pin.zero == 0 for pin in job.pins.values())
        adam_on_device = job.optimizer != "muon" and not job.offload_optimizer
        free["fp8_param_gather"] = adam_on_device and not unsharded
    if job.model.experts:
        free["dispatcher"] = _fastest_dispatcher(job)
    return free


def _fastest_dispatcher(job: Job) -> str:
    cluster = job.cluster
    if not has_fused_dispatch(cluster) or job.dtype in ("fp16", "fp32"):
        return "alltoall"
    if cluster.device.domain > cluster.gpus_per_node:
        return "hybridep"
    # DeepEP is no gain if it rules out a degree that the job could use.
    common = gcd(job.model.experts, cluster.gpus)
    degrees = [ep for ep in range(2, min(common, max(DEEPEP_RANKS)) + 1) if common % ep == 0]
    degrees += [pin.ep for pin in job.pins.values() if pin.ep and pin.ep > 1]
    whole_nodes = cluster.gpus_per_node == 8 or cluster.nodes == 1
    return "deepep" if whole_nodes and set(degrees) <= set(DEEPEP_RANKS) else "alltoall"


def has_fused_dispatch(cluster: Cluster) -> bool:
    """Return whether the devices can run DeepEP, which needs Hopper or Blackwell and NVLink."""
    return cluster.device.chip in ("hopper", "blackwell") and cluster.device.link_gb_per_s >= 200


def with_cheap_modules(job: Job) -> Job:
    """Unless the job names its own, recompute the modules that save most memory for their time."""
    modules = [name for name in _CHEAP if _has(job.model, name)]
    if job.dtype == "fp8" and job.fp8_recipe == "delayed":
        modules = [name for name in modules if name not in _DISCARDS_OUTPUT]
    return replace(job, recompute_modules=job.recompute_modules or tuple(modules))


def _has(model: Model, module: str) -> bool:
    needs = {"moe_act": model.experts, "moe": model.experts, "mla_up_proj": model.mla_kv_rank}
    return bool(needs.get(module, True))


def check_options(call: Call, cluster: Cluster, engine: str) -> None:
    """Refuse options that Megatron cannot combine under any layout."""
    rules.refuse_conflicts(engine, _conflicts(call, cluster))


def _conflicts(call: Call, cluster: Cluster) -> Iterator[rules.Conflict]:
    device, fp8, modules = cluster.device, call.dtype == "fp8", set(call.recompute_modules)
    yield from megatron_schedule.conflicts(call, cluster)
    for name in ("fp8_recipe", "fp8_param_gather"):
        if getattr(call, name) and not fp8:
            yield f"apply {name} in {call.dtype}", "Set dtype to fp8, or leave the option out."
    if call.fp8_recipe == "mxfp8" and device.chip != "blackwell":
        yield f"run mxfp8 on {device.name}", "It needs Blackwell. Use tensorwise or blockwise."
    if fp8 and call.fp8_recipe in (None, "delayed") and modules & _DISCARDS_OUTPUT:
        yield "recompute layernorm or moe_act under delayed fp8 scaling", "Use another fp8_recipe."
    for module in sorted(modules):
        if not _has(call.model, module):
            yield f"recompute {module}, which {call.model.name} lacks", "Leave that module out."
    if call.grad_dtype == "bf16" and call.dtype not in ("bf16", "fp8"):
        yield f"sum {call.dtype} gradients in bf16", "Leave out grad_dtype."
    if call.optimizer != "adamw" and call.optimizer_dtype != "fp32":
        yield f"give {call.optimizer} {call.optimizer_dtype} moments", "Leave out optimizer_dtype."
    yarn = rope_scaling(call.model).type == "yarn" and not call.model.mla_kv_rank
    if call.mtp_layers and (yarn or call.model.family == "gpt2"):
        yield f"add mtp_layers to {call.model.name}", "They take no YaRN and no learned positions."
    if call.optimizer == "muon" and call.offload:
        yield "offload Muon's state", "Only Adam runs on the host."
    if call.dispatcher in ("deepep", "hybridep"):
        remedy = "Set dispatcher to alltoall."
        if not call.model.experts:
            yield f"use {call.dispatcher} for a model without experts", "Leave out dispatcher."
        if not has_fused_dispatch(cluster):
            yield f"use {call.dispatcher} without Hopper or Blackwell and NVLink", remedy
        if call.dtype not in ("bf16", "fp8"):
            yield f"use {call.dispatcher} in {call.dtype}", remedy


def _precision_aware(call: Call) -> bool:
    return call.optimizer == "adamw_8bit" or call.optimizer_dtype != "fp32"


def _needs_sharded_optimizer(what: str) -> Rule:
    return Rule(
        lambda _, __, x: x.zero > 0,
        lambda *_: f"{what} needs the distributed optimizer, which is zero 1 or 3",
    )


def _shard_groups(x: Layout | Layouts) -> Ints:
    """Return the number of groups that each hold all shards. Megatron calls them instances."""
    return np.maximum((x.fsdp_group > 0) * (x.dp * x.cp // np.maximum(x.fsdp_group, 1)), 1)


def _expert_replicas(x: Layout | Layouts) -> Ints:
    return np.asarray(x.dp * x.cp * x.tp // np.maximum(x.ep, x.tp))


def _stated_group(c: PlannedCall) -> int:
    groups = c.setting(_INSTANCES) or 1
    return c.layout.dp * c.layout.cp // groups if groups > 1 else 0


_INSTANCES = "num-distributed-optimizer-instances"
_FSDP = "Megatron-FSDP (zero 3)"
_OFFLOAD = "megatron with offloaded activations"
RULES = (
    rules.only("megatron", "zero", 0, 1, 3),
    *megatron_schedule.RULES,
    Rule(
        lambda _, __, x: _expert_replicas(x) % _shard_groups(x) == 0,
        lambda _, __, x: (
            f"fsdp_group {x.fsdp_group} makes {_shard_groups(x)} groups, which cannot share the "
            f"experts' {_expert_replicas(x)} replicas"
        ),
    ),
    *rules.when(
        lambda _, x: x.zero == 3,
        rules.only(_FSDP, "pp", 1),
        Rule(
            lambda call, *_: call.dtype in ("bf16", "fp8") and call.optimizer != "muon",
            lambda *_: f"{_FSDP} takes Adam, in bf16 or fp8",
        ),
    ),
    *rules.offload_needs_zero("megatron", 1),
    *rules.when(
        lambda call, _: bool(call.fp8_param_gather), _needs_sharded_optimizer("fp8_param_gather")
    ),
    *rules.when(
        lambda call, _: _precision_aware(call), _needs_sharded_optimizer("a smaller Adam state")
    ),
    *rules.when(
        lambda call, _: call.offload_activations,
        rules.only(_OFFLOAD, "pp", 1),
        rules.recomputes(_OFFLOAD, "none"),
    ),
    *rules.when(
        lambda call, x: call.dispatcher == "deepep" and x.ep > 1,
        Rule(
            lambda _, __, x: np.isin(np.maximum(x.ep, x.tp), DEEPEP_RANKS, kind="table"),
            lambda _, __, x: (
                f"DeepEP spans {', '.join(map(str, DEEPEP_RANKS))} ranks, not {max(x.ep, x.tp)} "
                "(dispatcher alltoall spans any)"
            ),
        ),
    ),
)


def _recompute_method(c: PlannedCall) -> str | None:
    if c.layout.recompute != "full":
        return None
    return "block" if c.layout.recompute_layers else "uniform"


def recompute_rows(spelled: Callable[[str], str]) -> table.SettingsTable:
    """Return the rows for recomputation. `spelled` gives the setting for a field of its config."""
    fields = ("granularity", "method", "num_layers", "modules")
    granularity, method, layers, modules = (spelled(f"recompute_{name}") for name in fields)

    def stated_layers(c: PlannedCall) -> Any:
        stated = c.setting(method)
        return c.setting(layers) if stated == "block" else 0 if stated else None

    def stated_modules(c: PlannedCall) -> tuple[str, ...] | None:
        names = c.setting(modules)
        return tuple(names.split() if isinstance(names, str) else names) if names else None

    return (
        maps(granularity, "layout.recompute", unset_at="none"),
        fixed(method, _recompute_method),
        fixed(
            layers,
            lambda c: (c.layout.recompute_layers or 1) if c.layout.recompute == "full" else None,
        ),
        reads("layout.recompute_layers", stated_layers),
        fixed(
            modules,
            lambda c: list(c.call.recompute_modules),
            when=lambda c: c.layout.recompute == "selective" and c.call.recompute_modules,
        ),
        reads("call.recompute_modules", stated_modules),
    )


def _dispatches(c: PlannedCall) -> bool:
    return c.layout.ep > 1 and c.call.dispatcher is not None


def _dispatch_note(c: PlannedCall) -> str | None:
    if not _dispatches(c) or c.call.dispatcher == "alltoall":
        return None
    return (
        f"It needs the deep_ep package with {c.call.dispatcher}; `dispatcher: alltoall` does not."
    )


def _overlaps_gather(c: PlannedCall) -> bool:
    reduce_overlaps = c.call.dp_overlap and c.setting("overlap-grad-reduce") is not False
    return reduce_overlaps and c.layout.dp * c.layout.cp > 1 and c.layout.zero > 0


def _in_fp8(c: PlannedCall) -> bool:
    return c.call.dtype == "fp8"


def _can_overlap_tp(c: PlannedCall) -> bool:
    return 1 < c.layout.tp <= max(c.cluster.device.domain, c.cluster.gpus_per_node)


_FLEX = {"alltoall": "alltoall", "deepep": "flex", "hybridep": "flex"}
_BACKENDS = {"alltoall": None, "deepep": "deepep", "hybridep": "hybridep"}
ROWS = (
    maps("use-distributed-optimizer", "layout.zero", {0: False, 1: True, 3: True}),
    maps("use-megatron-fsdp", "layout.zero", {0: False, 1: False, 3: True}),
    *table.where(
        "fsdp",
        fixed("data-parallel-sharding-strategy", "optim_grads_params"),
        fixed("ckpt-format", "fsdp_dtensor"),
        default("init-model-with-meta-device", True),
        table.note("Megatron-FSDP has its own checkpoint format. Pin zero 1 for torch_dist."),
    ),
    fixed(_INSTANCES, lambda c: int(_shard_groups(c.layout)), when="layout.fsdp_group"),
    reads("layout.fsdp_group", _stated_group),
    table.env(
        "CUDA_DEVICE_MAX_CONNECTIONS",
        lambda c: "32" if c.fsdp or megatron_schedule.overlaps_ep(c) else "1",
    ),
    *megatron_schedule.ROWS,
    EXPANDABLE_SEGMENTS,
    *recompute_rows(lambda name: name.replace("_", "-")),
    maps("tp-comm-overlap", "call.tp_overlap", OFF_UNLESS_ASKED, when=_can_overlap_tp),
    maps(
        "overlap-grad-reduce",
        "call.dp_overlap",
        overridable=True,
        when=lambda c: c.layout.dp * c.layout.cp > 1,
    ),
    default("overlap-param-gather", _overlaps_gather),
    *table.where(
        _in_fp8,
        # Megatron ignores the recipe in another precision, so it says nothing until fp8 is known.
        fixed("fp8-recipe", lambda c: c.call.fp8_recipe, when="call.fp8_recipe"),
        reads("call.fp8_recipe", lambda c: c.setting("fp8-recipe") if _in_fp8(c) else None),
        maps("fp8-param-gather", "call.fp8_param_gather", OFF_UNLESS_ASKED),
    ),
    maps("grad-reduce-in-bf16", "call.grad_dtype", {"bf16": True, "fp32": False, None: False}),
    maps(
        "optimizer",
        "call.optimizer",
        {"adamw": None, "adamw_8bit": None, "muon": "muon"},
        overridable=True,
    ),
    *table.where(
        lambda c: c.call.optimizer != "adamw_8bit",
        *(maps(name, "call.optimizer_dtype", unset_at="fp32") for name in _MOMENTS),
    ),
    *table.where(
        lambda c: c.call.optimizer == "adamw_8bit", *(fixed(name, "fp8") for name in _MOMENTS)
    ),
    default("use-precision-aware-optimizer", lambda c: c.call.offload or _precision_aware(c.call)),
    # Megatron keeps the last layer's activations on the device.
    fixed(
        "cpu-offloading-num-layers",
        lambda c: c.model.layers - 1 if c.call.offload_activations else None,
    ),
    reads(
        "call.offload_activations", lambda c: bool(c.setting("cpu-offloading-num-layers")) or None
    ),
    default("cross-entropy-loss-fusion", True),
    # A rank that collects garbage on its own holds up all others.
    default("manual-gc", True),
    default("manual-gc-interval", 100),
    *table.where(
        "model.experts",
        default("moe-token-dispatcher-type", "alltoall", when=lambda c: not _dispatches(c)),
        *table.where(
            _dispatches,
            maps("moe-token-dispatcher-type", "call.dispatcher", _FLEX, overridable=True),
            maps("moe-flex-dispatcher-backend", "call.dispatcher", _BACKENDS),
        ),
        default("moe-permute-fusion", lambda c: c.cluster.device.vendor == "nvidia"),
        table.note(_dispatch_note),
    ),
    reads(
        "call.expert_imbalance",
        lambda c: 0.0 if c.setting("moe-router-force-load-balancing") else None,
    ),
)
