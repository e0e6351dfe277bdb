"""Reading a table's rows backwards: from the values of an engine's settings to facts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from meshwright.engines.reading.facts import (
    JOB,
    UNKNOWN,
    Contradiction,
    Fact,
    Facts,
    Slot,
    derived_fact,
)
from meshwright.engines.reading.partial import NOT_EXPORTED, NotKnownError, exported_value
from meshwright.engines.shared.syntax import Values, same_value, shown
from meshwright.engines.shared.table import (
    PlannedCall,
    SettingRow,
    SettingsTable,
    find_call,
    training_call,
)
from meshwright.spec.declaration import JobError
from meshwright.spec.flow import Call, Flow
from meshwright.spec.model import Model

DIMENSIONS = {each.name for each in fields(Model) if each.type in (int, bool)}
COUNTS = {"step_batch", "step_prompts", "micro_batches", "micro_batch_pairs"}
COUNTS |= {"nodes", "gpus_per_node", "server_replicas"}
_SIZES = ("seq_len", "response_len")


class BadValue(Exception):
    """A setting whose value means nothing to us."""

    def __init__(self, name: str, remedy: str) -> None:
        self.name, self.remedy = name, remedy


class Entry(NamedTuple):
    """A row, with the call that it describes and the canonical name of its setting."""

    row: SettingRow
    call: Call
    name: str


def entries(table: SettingsTable, flow: Flow, key: Callable[[str], str]) -> Iterator[Entry]:
    """Yield the rows that state or read a setting, for the calls that a flow has."""
    for row in table:
        call = find_call(flow, row.call) if row.call else training_call(flow)
        if call and row.kind in ("fixed", "default", "reads"):
            yield Entry(row, call, key(row.names[0]) if row.names else "")


def fixed_rows(rows: list[Entry], names: Values) -> Iterator[tuple[str, Call, list[SettingRow]]]:
    """Yield each of the named settings that the plan decides, with its call and its rows."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in rows:
        if entry.row.kind == "fixed" and entry.name in names:
            groups.setdefault((entry.name, entry.call.name), []).append(entry)
    for (name, _), group in groups.items():
        yield name, group[0].call, [entry.row for entry in group]


class RowReader:
    """Turns settings into facts, going over the rows again as their conditions become known.

    With `defaults`, the settings are all that the engine gets, and an absent one has the value
    listed there or is off. Without, an absent setting says nothing.
    """

    def __init__(
        self, rows: list[Entry], facts: Facts, values: Values, defaults: Mapping[str, Any] | None
    ) -> None:
        self.rows, self.facts, self.values, self.defaults = rows, facts, values, defaults
        self.shape: dict[str, Any] = {}
        """The dimensions of the trained model that the settings change."""
        self._pending = [entry for entry in rows if self._is_readable(entry)]

    def _is_readable(self, entry: Entry) -> bool:
        row = entry.row
        if row.kind == "reads":
            return True
        if not row.quantity or (self.defaults is None and entry.name not in self.values):
            return False
        # A limit that merely starts at the job's size, such as a server's length, is not that size.
        section, _, name = row.quantity.partition(".")
        priced = section in ("call", "layout", "model") and name not in _SIZES
        return row.kind == "fixed" or priced

    def read(self) -> None:
        """Learn all that follows from the settings and the facts so far."""
        while (
            self._read_rows(doubtful=False)
            or self.facts.do_arithmetic()
            or self._rule_out_values()
            or self._read_rows(doubtful=True)
        ):
            pass

    def _read_rows(self, *, doubtful: bool) -> bool:
        """Read the rows that apply or, if `doubtful`, one that may apply and has no rival."""
        count = len(self._pending)
        for entry in list(self._pending):
            if doubtful and not self._is_only_meaning(entry):
                continue
            applies = self.facts.evaluate(entry.call, entry.row.applies)
            if applies is False or ((applies is True or doubtful) and self.read_row(entry)):
                self._pending = [other for other in self._pending if other is not entry]
                if doubtful:
                    break
        return len(self._pending) < count

    def _is_only_meaning(self, entry: Entry) -> bool:
        if entry.name not in self.values:
            return False
        rivals = [e for e in self.rows if e.name == entry.name and e.row.kind == entry.row.kind]
        return all(
            rival.row.quantity == entry.row.quantity
            or not (rival.row.quantity or rival.row.value)  # It leaves the setting out.
            or self.facts.evaluate(rival.call, rival.row.applies) is False
            for rival in rivals
        )

    def read_row(self, entry: Entry) -> bool:
        """Learn what one row says. Return False if that has to wait for other facts."""
        row, _, name = entry
        if row.kind == "reads":
            found, names = self.formula(entry)
            if found is not UNKNOWN and found is not None:
                values = sorted(found) if isinstance(found, set) else [found]
                self._learn(entry, Fact(tuple(values), names))
            return found is not UNKNOWN
        value = self.values.get(name, (self.defaults or {}).get(name))
        if row.times and value is not None:
            return self._divide(entry, _count(name, value))
        if values := self.our_values(entry, value):
            self._learn(entry, Fact(tuple(values), (name,)))
        return True

    def formula(self, entry: Entry) -> tuple[Any, tuple[str, ...]]:
        """Return the result of a `reads` row, and the names of the settings that it used."""
        used: dict[str, None] = {}

        def setting(name: str) -> Any:
            given = self.facts.given
            # A number such as -1 may leave a setting open, and still say something.
            if name in self.values or (self.defaults and isinstance(given.get(name), int)):
                used[name] = None
                return given[name]
            if self.defaults is None or name in given:
                raise NotKnownError
            return self.defaults.get(name)

        def run(call: PlannedCall) -> Any:
            vars(call)["setting"] = setting
            return entry.row.value(call) if callable(entry.row.value) else entry.row.value

        try:
            return self.facts.evaluate(entry.call, run), tuple(used)
        except (TypeError, ValueError, ArithmeticError):
            if not used:
                return None, ()
            raise BadValue([*used][-1], f"It has to give {entry.row.quantity}.") from None

    def our_values(self, entry: Entry, value: Any) -> list[Any]:
        """Return the values of a row's quantity for which it would export `value`."""
        row, call, name = entry
        if row.unset_at is not None and same_value(value, None):
            return [row.unset_at]
        if row.values:
            ours = [ours for ours, theirs in row.values.items() if same_value(theirs, value)]
            if not ours and row.kind == "fixed" and self.defaults is None:
                choices = dict.fromkeys(map(shown, row.values.values()))
                raise BadValue(name, f"Use {' or '.join(choices)}.")
            return [each for each in ours if each is not None]
        slot = self.facts.slot(call, row.quantity)
        option = slot and slot.option
        if option and isinstance(option.default, tuple):
            return [tuple(value) if isinstance(value, list) else (value,) if value else ()]
        if value is None:
            return [False] if option and option.value_type is bool else []
        return [value]

    def _divide(self, entry: Entry, value: int) -> bool:
        """Read a setting that is the product of two quantities, once one of them is known."""
        row, call, name = entry
        for factor, other in ((row.times, row.quantity), (row.quantity, row.times)):
            size = self.facts.evaluate(call, attrgetter(factor))
            if size is UNKNOWN or not size:
                continue
            slot = self.facts.slot(call, factor)
            sources = [Fact((), (name,))]
            if slot and slot in self.facts.known:
                sources.append(self.facts.known[slot])
            if value % size and self.defaults is None:
                raise Contradiction(*sources, rule=f"it must be a multiple of {size}")
            quotient = derived_fact([max(value // size, 1)], sources)
            self._learn(entry._replace(row=replace(row, quantity=other)), quotient)
            return True
        return False

    def _learn(self, entry: Entry, fact: Fact) -> None:
        row, call, _ = entry
        if row.quantity.startswith("model."):
            self._learn_dimension(entry, fact)
        elif slot := self.facts.slot(call, row.quantity):
            for value in fact.values if fact.settings else ():
                _check(slot, fact.settings[0], value)
            try:
                self.facts.learn(slot, fact)
            except Contradiction:
                # One value serves all calls, where an engine may have a setting for each.
                shared = slot.owner == JOB and call is not training_call(self.facts.flow)
                if self.defaults is None or not shared:
                    raise

    def _learn_dimension(self, entry: Entry, fact: Fact) -> None:
        row, call, _ = entry
        actual, dimension = attrgetter(row.quantity)(call), row.quantity.removeprefix("model.")
        if actual in fact.values:
            return
        if row.kind == "fixed" and self.defaults is None:
            stated = f"the model {call.model.name}, whose {dimension} is {actual}"
            raise Contradiction(fact, Fact((), (), (stated,)))
        if dimension in DIMENSIONS and call is training_call(self.facts.flow):
            self.shape[dimension] = fact.values[0]

    def _rule_out_values(self) -> bool:
        """Drop those values of a few-valued quantity at which a formula would export otherwise."""
        found = False
        for name, call, rows in fixed_rows(self.rows, self.values):
            if all(row.quantity for row in rows):
                continue
            outcomes = list(self.facts.outcomes(call, partial(exported_value, rows)))
            agreeing = [
                supposed
                for supposed, value in outcomes
                if value is UNKNOWN or value is NOT_EXPORTED or same_value(value, self.values[name])
            ]
            for slot in dict.fromkeys(slot for supposed, _ in outcomes for slot in supposed):
                before = self.facts.possible(slot)
                left = [v for v in before if any(each.get(slot, v) == v for each in agreeing)]
                if 0 < len(left) < len(before):
                    found |= self.facts.learn(slot, Fact(tuple(left), (name,)))
        return found


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise BadValue(name, "It must be a whole number above 0.")
    return value


def _check(slot: Slot, name: str, value: Any) -> None:
    """Raise `BadValue` unless a slot can hold the value that the setting `name` gives it."""
    option = slot.option
    if option is None:
        if slot.name in COUNTS:
            _count(name, value)
        return
    if option.value_type is bool and not isinstance(value, bool):
        raise BadValue(name, "It must be true or false.")
    if option.value_type is int and (isinstance(value, bool) or not isinstance(value, int)):
        raise BadValue(name, "It must be a whole number.")
    if option.value_type is float and not isinstance(value, int | float):
        raise BadValue(name, "It must be a number.")
    try:
        option.check(value)
    except JobError as error:
        raise BadValue(name, error.remedy) from None
