"""`plan.json`: a plan with everything that a worker needs, so that none searches again."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

from meshwright.base.errors import InputError
from meshwright.base.files import checking, read_document, write_document
from meshwright.base.json_types import Mismatch, from_json, require_keys
from meshwright.spec.model import stored_fields
from meshwright.spec.placement import Placement, Plan
from meshwright.spec.shapes import pattern_from_shape

FORMAT = "plan/1"
_REMEDY = (
    "Write it again with `mw plan --out`. If it is a run's, delete it: the run is then reported "
    "without predictions."
)
# Their defaults serve plans made in Python. A file that lacks one would give wrong figures.
_NEEDED = ("makespan_us", "iterations", "flow", "cluster", "gpus", "gpus_per_node", "memory_bytes")
# A layout key that is newer than the format takes its default in a plan that lacks it.
_NEEDED_IN_LAYOUT = ("dp", "tp", "pp", "vpp", "cp", "ep", "zero", "micro_batch", "recompute")


class _StoredCall(TypedDict):
    model: dict[str, Any]


class _StoredFlow(TypedDict):
    calls: list[_StoredCall]


class _StoredCluster(TypedDict):
    device: dict[str, Any]


class _StoredPlan(TypedDict):
    """The parts of a document that `load_plan` converts itself."""

    calls: dict[str, dict[str, Any]]
    flow: _StoredFlow | None
    cluster: _StoredCluster | None


def plan_as_json(plan: Plan) -> dict[str, Any]:
    """Return the document that `mw plan --json` prints and `plan.json` stores."""
    calls = {name: placement_as_json(call) for name, call in plan.calls.items()}
    derived = {"optimal": plan.optimal, "gap": plan.gap, "iteration_s": plan.iteration_s}
    network = {"network_gbps": plan.cluster and plan.cluster.node_network_gbps}
    stored = asdict(plan, dict_factory=stored_fields)
    return {"format": FORMAT, **derived, **network, **stored, "calls": calls}


def placement_as_json(placement: Placement) -> dict[str, Any]:
    body = dict(vars(placement))
    layout = body.pop("layout")
    return {"gpus": layout.gpus, **vars(layout), **body}


def save_plan(plan: Plan, path: Path) -> None:
    write_document(path, FORMAT, plan_as_json(plan))


def load_plan(path: Path) -> Plan:
    """Return the plan that `mw plan --out` stored."""
    body = read_document(path, FORMAT, _StoredPlan, remedy=_REMEDY)
    with checking(path, _REMEDY):
        require_keys(body, _NEEDED)
        for name, call in body["calls"].items():
            require_keys(call, _NEEDED_IN_LAYOUT, f"calls.{name}")
            call["layout"] = dict(call)
        for call in body["flow"]["calls"] if body["flow"] else ():
            try:
                call["model"]["pattern"] = pattern_from_shape(call["model"].get("pattern", []))
            except InputError as error:
                raise Mismatch(error.message) from None
        device = body["cluster"]["device"] if body["cluster"] else {}
        if "network_gbps" in device:  # Its name in the first plans, where it was per device too.
            device["adapter_gbps"] = device.pop("network_gbps")
        plan: Plan = from_json(Plan, body)
        if sorted(plan.order) != sorted(plan.calls):
            raise Mismatch("`order` does not name each call once")
    return plan
