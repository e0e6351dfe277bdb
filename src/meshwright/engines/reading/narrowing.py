"""Layout rules that keep the search to plans whose export agrees with the user's settings."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from meshwright.cost.layouts import Layouts, Mask, as_numbers
from meshwright.engines.reading.facts import UNKNOWN, Contradiction, Fact, Facts
from meshwright.engines.reading.partial import (
    NOT_EXPORTED,
    NotKnownError,
    PartialCall,
    exported_value,
)
from meshwright.engines.reading.rows import Entry, fixed_rows
from meshwright.engines.shared.syntax import Values, same_value, shown
from meshwright.engines.shared.table import SettingRow
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.layout import LAYOUT_KEYS, Layout
from meshwright.spec.rules import Rule


class _Agreement:
    """Whether the export of a layout would give one setting the value that the user gave it.

    The setting's rows take one layout at a time, and the search asks about many thousands. So they
    are evaluated once for each distinct value of those keys of a layout that they turn out to read.
    """

    def __init__(
        self, name: str, rows: Sequence[SettingRow], flow: Flow, call: Call, given: Values
    ) -> None:
        self.name, self.rows, self.flow, self.call, self.given = name, rows, flow, call, given
        self.keys: list[str] = []

    def exported(self, cluster: Cluster, layout: Layout) -> Any:
        """Return the setting's value in a layout's export, noting the keys that it depends on."""
        lookup = partial(self._lookup, layout)
        try:
            planned = PartialCall(lookup, self.flow, cluster, self.call, self.given, {})
            return exported_value(self.rows, planned)
        except (NotKnownError, KeyError, ZeroDivisionError):  # Other rules refuse such a layout.
            return UNKNOWN

    def _lookup(self, layout: Layout, call: Call, quantity: str) -> Any:
        section, _, key = quantity.partition(".")
        if section in ("call", "flow"):
            return attrgetter(quantity)(SimpleNamespace(call=call, flow=self.flow))
        if section != "layout" or call is not self.call:
            raise NotKnownError
        needed = [key] if key in LAYOUT_KEYS else ["dp", "tp", "pp", "cp"]
        self.keys += [each for each in needed if each not in self.keys]
        return getattr(layout, key)

    def agrees(self, value: Any) -> bool:
        open_ended = value is UNKNOWN or value is NOT_EXPORTED
        return open_ended or same_value(value, self.given[self.name])

    def holds(self, call: Call, cluster: Cluster, x: Layouts) -> Mask | bool:
        if call.name != self.call.name or not len(x):
            return True
        while True:
            keys = list(self.keys)
            groups = np.zeros(len(x), np.int64)
            for key in keys:
                column = getattr(x, key)
                combined = groups * (int(column.max()) + 1) + column
                _, first, groups = np.unique(combined, return_index=True, return_inverse=True)
            verdicts = [self.agrees(self.exported(cluster, each)) for each in x.take(first).rows()]
            if keys == self.keys:
                mask: Mask = np.array(verdicts)[groups]
                return mask

    def explain(self, _call: Call, cluster: Cluster, layout: Layout) -> str:
        wanted, value = self.given[self.name], self.exported(cluster, layout)
        return f"the setting {self.name} is {shown(wanted)}, where this needs {shown(value)}"


def setting_rules(
    rows: list[Entry], flow: Flow, cluster: Cluster, binding: Values, given: Values
) -> Iterator[Rule]:
    """Yield a rule for each of the `binding` settings whose value depends on the layout.

    Raises `Contradiction` for one that no layout can satisfy, since it depends on the job alone.
    """
    for name, call, own_rows in fixed_rows(rows, binding):
        agreement = _Agreement(name, own_rows, flow, call, given)
        value = agreement.exported(cluster, Layout())
        if agreement.keys:
            yield Rule(agreement.holds, agreement.explain)
        elif not agreement.agrees(value):
            stated = f"the plan, in which it is {shown(value)}"
            raise Contradiction(Fact((), (name,), (stated,)))


def choice_rules(facts: Facts) -> Iterator[Rule]:
    """Yield a rule for each key of a layout that the settings limit to some values, but not one."""
    for slot, fact in facts.known.items():
        if str(slot) in LAYOUT_KEYS and slot.owner and fact.settings and len(fact.values) > 1:
            yield _choice_rule(slot.owner, str(slot), fact)


def _choice_rule(name: str, key: str, fact: Fact) -> Rule:
    numbers = [as_numbers({key: value})[key] for value in fact.values]
    listing = " or ".join(map(str, fact.values))
    return Rule(
        lambda call, _, x: call.name != name or np.isin(getattr(x, key), numbers),
        lambda _, __, x: (
            f"the setting {fact.settings[0]} needs {key} {listing}, not {getattr(x, key)}"
        ),
    )
