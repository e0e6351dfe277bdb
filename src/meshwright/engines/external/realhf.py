"""ReaLHF: the allocation list that its own search stores, and that its workers load."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.engines.interface import Engine, Export, SettingError, Settings
from meshwright.engines.shared import rules, table
from meshwright.engines.shared.checked_plan import CheckedPlan, check_plan
from meshwright.engines.shared.table import PlannedCall, fixed, maps
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.flows import FLOWS, build_flow
from meshwright.spec.job import Job, Pin
from meshwright.spec.placement import Plan
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

FILE = "allocations.json"
# ReaLHF's names for our calls. A call that is not listed keeps its name.
_NAMES = {
    "train": "trainDefault",
    "actor_generate": "actor_gen",
    "reward_score": "rew_inf",
    "reference_score": "ref_inf",
    "critic_score": "critic_inf",
}
_RULES = (
    *(rules.only("realhf", key, 1) for key in ("vpp", "cp", "ep")),
    rules.only("realhf", "zero", 0, 1),
    rules.recomputes("realhf", "none", "full"),
    *rules.for_kind("train", rules.only("realhf", "zero", 1)),
    Rule(
        lambda _, cluster, x: (
            (x.gpus % cluster.gpus_per_node == 0) | (cluster.gpus_per_node % x.gpus == 0)
        ),
        lambda _, __, x: f"{x.gpus} GPUs are neither whole nodes nor a power of two within one",
    ),
)


def _nodes(prefix: str, first: int, last: int) -> str:
    """Return a Slurm node list, counting from 1 as ReaLHF does."""
    if first == last:
        return f"{prefix}{first + 1:02d}"
    return f"{prefix}[{first + 1:02d}-{last + 1:02d}]"


_TABLE = (
    maps("model_parallel_size", "layout.tp"),
    maps("pipeline_parallel_size", "layout.pp"),
    maps("data_parallel_size", "layout.dp"),
    fixed("use_sequence_parallel", lambda c: c.layout.tp > 1 and c.call.kind == "train"),
)
"""The `parallel` section of each call's allocation."""


def _rpc(flow: Flow, call: Call) -> str:
    return call.name if flow.name == "custom" else _NAMES.get(call.name, call.name)


def _allocation(planned: CheckedPlan, call: Call, prefix: str) -> dict[str, Any]:
    cluster, span = planned.cluster, planned.plan.calls[call.name].span
    each = cluster.gpus_per_node
    name = _nodes(prefix, span[0] // each, span[-1] // each)
    if len(span) < each:
        name += ":" + ",".join(str(gpu % each) for gpu in span)
    return {
        "rpc": _rpc(planned.flow, call),
        "device_mesh": {
            "n_nodes": cluster.nodes,
            "n_gpus_per_node": each,
            "mapping": [
                [int(node * each + gpu in span) for gpu in range(each)]
                for node in range(cluster.nodes)
            ],
            "global_mesh_name": _nodes(prefix, 0, cluster.nodes - 1),
            "name": name,
            "gpu_memory_capacity": cluster.device.memory_bytes,
        },
        "parallel": table.translate(_TABLE, PlannedCall(planned, call, {}, Path())).fixed,
    }


class ReaLHF(Engine):
    name = "realhf"
    version = "0.3"
    dialect = "areal"
    framework = "realhf"
    table = _TABLE
    flows = ("ppo", *(name for name in FLOWS if name != "ppo"))

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        return replace(job, dtype=job.dtype or ("bf16" if job.cluster.device.has_bf16 else "fp16"))

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        if cluster.gpus_per_node.bit_count() != 1:
            raise rules.cannot(
                self.name, f"use nodes of {cluster.gpus_per_node} GPUs", "It needs a power of two."
            )
        for call in flow.calls:
            if call.dtype not in ("bf16", "fp16"):
                raise rules.cannot(self.name, f"run in {call.dtype}", "Use bf16 or fp16.")
            if call.lora_rank or (call.offload and call.kind == "train"):
                raise rules.cannot(self.name, "be set up for LoRA or an offloaded optimizer")
            rules.refuse_options(self.name, call, ("dtype", "offload"))
        return Space(engine=self.name, rules=(*_RULES, rules.shards_over_all(self.name)))

    def read(self, args: Sequence[str], files: Mapping[str, str], job: Job) -> Job:
        flow = build_flow(job := self.prepare(job))
        theirs = {row["rpc"]: row for row in json.loads(files[FILE])}
        pins = {}
        for call in flow.calls:
            row = theirs[_rpc(flow, call)]
            degrees = {
                setting.quantity.removeprefix("layout."): row["parallel"][setting.names[0]]
                for setting in _TABLE
                if setting.quantity
            }
            used = [bit for node in row["device_mesh"]["mapping"] for bit in node]
            zero = int(call.kind == "train")
            pins[call.name] = Pin(**degrees, zero=zero, first_gpu=used.index(1), gpus=sum(used))
        return replace(job, pins=pins)

    def export(
        self,
        plan: Plan,
        settings: Settings | None = None,
        folder: Path = Path(),
        workdir: Path = Path(),
    ) -> Export:
        planned = check_plan(self, plan)
        for key in settings or {}:
            if key != "node_prefix":
                message = f"the {self.name} engine has no setting {key!r}"
                remedy = "Its only one is node_prefix."
                raise SettingError(("settings", key), message, remedy=remedy)
        prefix = str((settings or {}).get("node_prefix", "NODE"))
        rows = [json.dumps(_allocation(planned, call, prefix)) for call in planned.flow.calls]
        notes = []
        for call in planned.flow.calls:
            no_place = f"The list has no place for {call.name}'s"
            if (recompute := planned.layout(call).recompute) != "none":
                notes.append(f"{no_place} {recompute} recompute, so turn it on.")
            if call.offload:
                notes.append(f"{no_place} offload, so turn it on.")
        dtype = planned.flow.calls[0].dtype
        notes.append(f"Give the experiment the plan's batch sizes and its precision, {dtype}.")
        text = "[\n" + ",\n".join(rows) + "\n]\n"
        return Export(self.name, self.version, files={FILE: text}, notes=tuple(notes))


ENGINE = ReaLHF()
