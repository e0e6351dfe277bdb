"""Evaluating a table's formulas on a plan of which only some quantities are known."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall, SettingRow, training_call
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow

Lookup = Callable[[Call, str], Any]
"""Gives a call's quantity, such as `layout.tp`, or raises `NotKnownError`."""

NOT_EXPORTED = object()
"""The value of a setting none of whose rows applies."""
_STRUCTURE = {
    "call": ("name", "kind", "model", "weights", "weights_from", "scalar_head"),
    "flow": ("name", "calls", "asynchronous", "call"),
}


class NotKnownError(Exception):
    """A formula needs a quantity or a setting that is not known."""

    def __init__(self, call: Call | None = None, quantity: str = "") -> None:
        self.call, self.quantity = call, quantity


class _Section:
    """Stands in for a layout, a call or a flow, looking up each attribute as it is asked for."""

    def __init__(self, lookup: Lookup, call: Call, section: str, structure: object = None) -> None:
        self._lookup, self._call, self._section = lookup, call, section
        for name in _STRUCTURE.get(section, ()):
            setattr(self, name, getattr(structure, name))

    def __getattr__(self, name: str) -> Any:
        return self._lookup(self._call, f"{self._section}.{name}")


class PartialCall(PlannedCall):
    """A `PlannedCall` that raises `NotKnownError` for a quantity that `lookup` lacks.

    `flow` and `call` give only the structure: the calls' names, kinds and models. `derived` holds
    quantities such as `step_batch` that are known without the ones that they follow from.
    """

    def __init__(
        self,
        lookup: Lookup,
        flow: Flow,
        cluster: Cluster,
        call: Call,
        given: Values,
        derived: Mapping[str, Any],
    ) -> None:
        self._lookup, self._flow, self._call = lookup, flow, call
        self.cluster, self.model, self.given = cluster, call.model, given
        actor = training_call(flow)
        vars(self).update(
            derived,
            flow=_Section(lookup, call, "flow", flow),
            call=_Section(lookup, call, "call", call),
            actor=_Section(lookup, actor, "call", actor),
            layout=_Section(lookup, call, "layout"),
        )

    def __getattr__(self, name: str) -> Any:
        return self._lookup(self._call, name)

    def for_call(self, call: Call) -> PlannedCall:
        other = self._flow.call(call.name)
        return PartialCall(self._lookup, self._flow, self.cluster, other, self.given, {})


def exported_value(rows: Iterable[SettingRow], call: PlannedCall) -> Any:
    """Return what the rows of one setting would export. The last one that applies decides."""
    applying = [row for row in rows if row.applies(call)]
    return applying[-1].engine_value(call) if applying else NOT_EXPORTED
