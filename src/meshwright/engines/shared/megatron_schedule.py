"""How Megatron-LM runs a step's micro-batches: in CUDA graphs, in overlapped pairs, or packed."""

from collections.abc import Iterator
from typing import Any

from meshwright.engines.shared import rules, table
from meshwright.engines.shared.table import PlannedCall, default, fixed, reads
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.job import Job

_GRAPHS, _OVERLAP = "cuda-graph-impl", "overlap-moe-expert-parallel-comm"
_SCHEDULER, _BUDGET = "sequence-packing-scheduler", "max-seqlen-per-dp-cp-rank"
_VARLEN, _DYNAMIC_CP = "use-varlen-dataset", "dynamic-context-parallel"
_PACKING_FLAGS = (_SCHEDULER, _VARLEN, _DYNAMIC_CP)
_OLDER_GRAPH_FLAGS = ("enable-cuda-graph", "external-cuda-graph")
# The overlap cannot replay dropout when it recomputes.
_AGAINST_OVERLAP = ("moe-shared-expert-overlap", "attention-dropout", "hidden-dropout")


def packs(job: Job) -> bool:
    """Return whether a job's sequences are packed, which a known mean length makes worthwhile."""
    if job.token_budget:
        return True
    return bool(job.batch.mean_seq_len) if job.packing is None else job.packing


def has_fixed_shapes(job: Job) -> bool:
    return job.flow != "sft" and not packs(job)


def free_options(job: Job) -> dict[str, Any]:
    """Return what NVIDIA's recipes switch on for experts, whose launches and traffic show most."""
    device = job.cluster.device
    if not job.model.experts or job.dtype == "fp32" or device.chip not in ("hopper", "blackwell"):
        return {}
    graphs = has_fixed_shapes(job) and not job.offload_activations
    return {"training_graphs": graphs, "ep_overlap": job.fp8_recipe != "delayed"}


def conflicts(call: Call, cluster: Cluster) -> Iterator[rules.Conflict]:
    """Yield what Megatron cannot do under any layout, each with its remedy."""
    if call.training_graphs and cluster.device.vendor not in ("nvidia", "amd"):
        yield f"capture graphs on {cluster.device.name}", "Leave out training_graphs."
    if call.ep_overlap and not call.model.experts:
        yield "overlap the all-to-all of a model without experts", "Leave out ep_overlap."
    if call.ep_overlap and call.dtype == "fp32":
        yield "overlap the all-to-all in fp32", "Leave out ep_overlap."
    if call.token_budget and call.tp_overlap:
        yield "overlap tp for packed sequences", "Its buffers have one size. Leave out tp_overlap."
    if call.token_budget and call.training_graphs:
        yield "capture graphs of packed sequences", "Leave out training_graphs."
    if call.mean_seq_len and not call.token_budget:
        remedy = "It then pads every sequence to seq_len. Leave out mean_seq_len, or pack."
        yield "be planned by mean_seq_len without packing", remedy


RULES = (
    *rules.when(
        lambda call, x: (
            bool(call.ep_overlap and call.dtype == "fp8" and call.fp8_recipe == "delayed")
            and x.ep > 1
        ),
        rules.recomputes("ep_overlap under delayed fp8 scaling", "none", "selective"),
    ),
    *rules.when(
        lambda call, _: call.token_budget > 0,
        rules.only("megatron with a token budget", "micro_batch", 1),
    ),
)


def _recomputes_experts(c: PlannedCall) -> bool:
    return c.layout.recompute == "selective" and "moe" in c.call.recompute_modules


def _graph_implementation(c: PlannedCall) -> str | None:
    """Return the kind of graphs. A user's own choice stands unless Megatron would refuse it."""
    stated = c.given.get(_GRAPHS)
    if stated in ("none", "full_iteration"):
        return str(stated)
    if not c.call.training_graphs or c.layout.recompute == "full":
        return None
    if stated:
        return str(stated)
    if c.fsdp or _recomputes_experts(c) or c.call.offload_activations:
        return None
    return None if any(map(c.given.get, _OLDER_GRAPH_FLAGS)) else "transformer_engine"


def _graphed_modules(c: PlannedCall) -> list[str] | None:
    """Return the parts with fixed shapes. The routed experts' shapes follow the router."""
    if "cuda-graph-scope" in c.given or (_GRAPHS in c.given and not c.model.experts):
        return None
    return ["attn", "moe_router", "moe_preprocess"] if c.model.experts else ["attn", "mlp"]


def _has_layer_graphs(c: PlannedCall) -> bool:
    return _graph_implementation(c) in ("local", "transformer_engine")


def _stated_graphs(c: PlannedCall) -> bool:
    older = next(filter(c.given.get, _OLDER_GRAPH_FLAGS), None)
    return c.setting(older or _GRAPHS) not in (None, "none")


def _ruled_out_by_local_layers(c: PlannedCall) -> bool | None:
    """Return False if the layers are not Transformer Engine's, and the user asks for no graphs."""
    return False if c.setting("transformer-impl") == "local" and _GRAPHS not in c.given else None


def overlaps_ep(c: PlannedCall) -> bool:
    """Return whether passes run in pairs, which a pipeline can do only if it is interleaved."""
    if not c.call.ep_overlap or c.layout.ep == 1 or (c.pipelined and c.layout.vpp == 1):
        return False
    return not _recomputes_experts(c) and (bool(c.given.get(_OVERLAP)) or not c.fsdp)


def _no_overlap_beside(name: str) -> table.SettingRow:
    """Return a row that takes the overlap out of the defaults where the setting `name` is on."""
    return reads(
        "call.ep_overlap", lambda c: False if _OVERLAP not in c.given and c.setting(name) else None
    )


def _states_packing(c: PlannedCall) -> bool:
    return any(map(c.given.get, _PACKING_FLAGS))


def _packing_from(name: str) -> table.SettingRow:
    return reads("call.packing", lambda c: True if c.setting(name) else None)


def reads_single_samples(c: PlannedCall) -> bool:
    """Return whether the data set yields single samples to pack, unless the user chose another."""
    if _VARLEN in c.given or _states_packing(c):
        return bool(c.given.get(_VARLEN))
    return c.call.token_budget > 0 and not c.given.get("sft")


def _uses_hybridep(c: PlannedCall) -> bool:
    return c.call.dispatcher == "hybridep" and c.layout.ep > 1


ROWS = (
    fixed(_GRAPHS, _graph_implementation),
    reads("call.training_graphs", _stated_graphs),
    reads("call.training_graphs", _ruled_out_by_local_layers),
    reads("call.ep_overlap", _ruled_out_by_local_layers, when=lambda c: _OVERLAP not in c.given),
    *table.where(
        _has_layer_graphs,
        default("cuda-graph-modules", _graphed_modules),
        default("te-rng-tracker", True),
        # Registering a graph's buffers with NCCL fails on expandable segments.
        table.env("NCCL_GRAPH_REGISTER", "0"),
    ),
    fixed(_OVERLAP, overlaps_ep),
    reads("call.ep_overlap", lambda c: bool(c.setting(_OVERLAP))),
    *map(_no_overlap_beside, _AGAINST_OVERLAP),
    *table.where(
        "call.token_budget",
        fixed(_BUDGET, lambda c: c.call.token_budget),
        default(_SCHEDULER, "dp_balanced", when=lambda c: not c.given.get(_DYNAMIC_CP)),
        fixed("calculate-per-token-loss", True),
        default(_VARLEN, reads_single_samples),
        default("moe-hybridep-pad-uneven-dispatch-inputs", True, when=_uses_hybridep),
        table.note("To pack, Megatron reads JSONL or Parquet, and averages the loss over tokens."),
    ),
    *map(_packing_from, _PACKING_FLAGS),
    reads("call.token_budget", lambda c: c.setting(_BUDGET) if _states_packing(c) else None),
)
