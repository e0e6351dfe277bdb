"""The table between an engine's settings and our job.

Each row is one setting. A row made by `maps` names one of our quantities and translates its values
through plain data, so it can be read in both directions. The other rows compute their value in
code, and `reads` gives their way back. An export writes the settings in the order of the table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from meshwright.engines.shared.checked_plan import CheckedPlan
from meshwright.engines.shared.model_constants import (
    RopeScaling,
    Router,
    known_router,
    rope_scaling,
)
from meshwright.engines.shared.rules import micro_batches, uses_sliding_window
from meshwright.engines.shared.syntax import Values, dotted
from meshwright.spec.flow import Call, Flow

CallKey = tuple[str, str]
"""Picks one of a flow's calls by its weights and its kind, such as `("critic", "train")`."""

# The translations of our values that several engines have in common.
NEGATED = {True: False, False: True}
OFF_UNLESS_ASKED = {True: True, False: False, None: False}
CHECKPOINTING = {"none": False, "full": True}


def find_call(flow: Flow, key: CallKey) -> Call | None:
    return next((call for call in flow.calls if (call.weights, call.kind) == key), None)


def training_call(flow: Flow) -> Call:
    """Return the call that trains the actor or, in pretraining, the only call."""
    return find_call(flow, ("actor", "train")) or flow.calls[0]


class PlannedCall:
    """The quantities that rows can name, for one call of a plan: `layout.tp`, `step_batch`...

    `given` holds the user's own settings, and `folder` is where the export's files will lie.
    """

    def __init__(self, planned: CheckedPlan, call: Call, given: Values, folder: Path) -> None:
        self.planned, self.given, self.folder = planned, given, folder
        self.cluster, self.flow, self.call = planned.cluster, planned.flow, call
        self.layout, self.model = planned.layout(call), call.model
        self.actor = training_call(planned.flow)
        self.first_gpu = planned.plan.calls[call.name].first_gpu
        self.job_nodes, self.job_gpus_per_node = planned.nodes(planned.gpus)

    # The rest are properties, so that they also work where only part of a plan is known.

    @cached_property
    def gpus_per_node(self) -> int:
        if self.flow.asynchronous and self._pools_share_nodes():
            return max(self.layout.gpus // self.cluster.nodes, 1)
        return min(self.layout.gpus, self.cluster.gpus_per_node)

    def _pools_share_nodes(self) -> bool:
        """Return whether trainer and rollout each take a part of every node, as verl's can."""
        each = self.cluster.gpus_per_node
        if self.cluster.nodes == 1:
            return False
        sizes = (self.for_call(call).layout.gpus for call in self.flow.calls)
        return any(gpus > each and gpus % each for gpus in sizes)

    @cached_property
    def nodes(self) -> int:
        return -(-self.layout.gpus // self.gpus_per_node)

    @cached_property
    def step_batch(self) -> int:
        return self.call.global_batch // self.call.minibatches

    @cached_property
    def step_prompts(self) -> int:
        return self.flow.prompts // self.call.minibatches

    @cached_property
    def micro_batches(self) -> int:
        return int(micro_batches(self.call, self.layout))

    @cached_property
    def prompt_len(self) -> int:
        return self.call.seq_len - self.call.response_len

    @cached_property
    def max_positions(self) -> int:
        return max(self.call.seq_len, self.model.positions)

    @cached_property
    def layers_per_chunk(self) -> int:
        return self.model.layers // (self.layout.pp * self.layout.vpp)

    @cached_property
    def expert_tp(self) -> int:
        return max(self.layout.tp // self.layout.ep, 1)

    @cached_property
    def server_replicas(self) -> int:
        """The replicas that one inference server joins, where its experts are wider than tp."""
        return max(self.layout.ep // self.layout.tp, 1)

    @cached_property
    def router(self) -> Router:
        return known_router(self.model)

    @cached_property
    def rope(self) -> RopeScaling:
        return rope_scaling(self.model)

    @cached_property
    def sliding_window(self) -> bool:
        return uses_sliding_window(self.call)

    @cached_property
    def on_cpus(self) -> bool:
        return self.cluster.device.vendor == "cpu"

    @cached_property
    def trains(self) -> bool:
        return self.call.kind == "train"

    @cached_property
    def pipelined(self) -> bool:
        return self.layout.pp > 1

    @cached_property
    def fsdp(self) -> bool:
        return self.layout.zero == 3

    def setting(self, name: str) -> Any:
        """Return the value of one of the user's settings, for a `reads` row."""
        return self.given.get(name)

    def has(self, key: CallKey) -> bool:
        return find_call(self.flow, key) is not None

    def for_call(self, call: Call) -> "PlannedCall":
        return PlannedCall(self.planned, call, self.given, self.folder)


Formula = Callable[[PlannedCall], Any]
Condition = Formula | str | None
"""A function, or the name of a quantity that must be true, or with `not ` in front, false."""
Value = Formula | str | float | list[str] | None


def _holds(condition: Condition, call: PlannedCall) -> bool:
    if isinstance(condition, str):
        value = attrgetter(condition.removeprefix("not "))(call)
        return not value if condition.startswith("not ") else bool(value)
    return condition is None or bool(condition(call))


@dataclass(frozen=True)
class SettingRow:
    kind: Literal["fixed", "default", "required", "env", "note", "reads"]
    names: tuple[str, ...]
    """The engine's name for the setting. For a required one, then those that can replace it."""
    conditions: tuple[Condition, ...] = ()
    value: Value = None
    """A constant or a formula, where the row names no quantity."""
    quantity: str = ""
    """An attribute of `PlannedCall`, such as `layout.tp`."""
    values: Mapping[Any, Any] | None = None
    """The engine's value for each of ours, where they differ."""
    times: str = ""
    """Another quantity, by which the engine's value is larger than ours."""
    unset_at: Any = None
    """Our value at which the setting stays unset, since the engine then assumes that value."""
    call: CallKey | None = None
    """The call that the row describes, if not the training call."""

    def applies(self, call: PlannedCall) -> bool:
        return all(_holds(condition, call) for condition in self.conditions)

    def engine_value(self, call: PlannedCall) -> Any:
        if not self.quantity:
            return self.value(call) if callable(self.value) else self.value
        ours = attrgetter(self.quantity)(call)
        if ours == self.unset_at and not (ours is None and None in (self.values or ())):
            return None
        if self.values:
            return self.values[ours]
        return ours * attrgetter(self.times)(call) if self.times else ours


SettingsTable = tuple[SettingRow, ...]


def maps(
    name: str,
    quantity: str,
    values: Mapping[Any, Any] | None = None,
    *,
    times: str = "",
    unset_at: Any = None,
    overridable: bool = False,
    when: Condition = None,
) -> SettingRow:
    """Return a setting that states `quantity`. Unless `overridable`, users cannot contradict it."""
    kind: Literal["fixed", "default"] = "default" if overridable else "fixed"
    return SettingRow(kind, (name,), (when,), None, quantity, values, times, unset_at)


def fixed(name: str, value: Value, when: Condition = None) -> SettingRow:
    """Return a setting that follows from the plan. With the value None, it must stay unset."""
    return SettingRow("fixed", (name,), (when,), value)


def default(name: str, value: Value, when: Condition = None) -> SettingRow:
    """Return a setting that the user can replace."""
    return SettingRow("default", (name,), (when,), value)


def required(*names: str, when: Condition = None) -> SettingRow:
    """Return a setting that only the user can give, under any one of `names`."""
    return SettingRow("required", names, (when,))


def env(name: str, value: Value, when: Condition = None) -> SettingRow:
    """Return an environment variable."""
    return SettingRow("env", (name,), (when,), value)


def note(text: Value, when: Condition = None) -> SettingRow:
    """Return a note on something that the plan assumes and no setting can enforce."""
    return SettingRow("note", (), (when,), text)


def reads(quantity: str, formula: Formula, when: Condition = None) -> SettingRow:
    """Return a row that is never exported, and works out `quantity` from the engine's settings.

    The formula gets them from `c.setting(name)`. It returns our value, a set of values if several
    are possible, or None if the settings say nothing. `quantity` may also be `job.flow`, or
    `job.without` for a model that the job lacks.
    """
    return SettingRow("reads", (), (when,), formula, quantity)


def model_path(name: str) -> SettingsTable:
    """Return the rows for the model's folder or Hub id, which the user gives if we lack it."""
    return maps(name, "model.source", overridable=True, when="model.source"), required(name)


def checkpoint_folder(c: PlannedCall) -> str:
    return str(c.folder / "checkpoints")


def recomputes(c: PlannedCall) -> bool:
    return c.layout.recompute != "none"


def where(condition: Condition, *rows: SettingRow) -> SettingsTable:
    """Return `rows`, applied only where `condition` holds."""
    return tuple(replace(row, conditions=(condition, *row.conditions)) for row in rows)


def under(section: str, *rows: SettingRow) -> SettingsTable:
    """Return `rows`, with `section` in front of each setting's dotted name."""
    return tuple(replace(r, names=tuple(dotted((section, n)) for n in r.names)) for r in rows)


def of_call(key: CallKey, *rows: SettingRow) -> SettingsTable:
    """Return `rows`, describing the call `key`. They are skipped in a flow that lacks it."""
    return tuple(replace(row, call=key) for row in rows)


@dataclass
class Draft:
    """A plan as an engine's settings, before the user's own are merged in."""

    fixed: Values = field(default_factory=dict)
    """What the plan decides. A user's setting that contradicts one is an error."""
    defaults: Values = field(default_factory=dict)
    """What a user's setting may replace."""
    needs: list[tuple[str, ...]] = field(default_factory=list)
    """The settings that the user must give, each with the names that can replace it."""
    env: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def translate(table: SettingsTable, main: PlannedCall) -> Draft:
    """Return the settings for a plan. Rows that name no call describe `main`."""
    draft = Draft()
    by_kind = {"fixed": draft.fixed, "default": draft.defaults, "env": draft.env}
    calls: dict[CallKey | None, PlannedCall] = {None: main}
    calls |= {(call.weights, call.kind): main.for_call(call) for call in reversed(main.flow.calls)}
    for row in table:
        call = calls.get(row.call)
        if call is None or row.kind == "reads" or not row.applies(call):
            continue
        if row.kind == "required":
            draft.needs.append(row.names)
        elif row.kind != "note":
            by_kind[row.kind][row.names[0]] = row.engine_value(call)
        elif text := row.engine_value(call):
            draft.notes.append(text)
    return draft
