"""What a knob is, and the base class of an engine's knobs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.cost.layouts import Layouts
from meshwright.engines.exporter import Exporter
from meshwright.engines.importers.sheet import SettingSheet, SettingSource
from meshwright.engines.shared import table
from meshwright.engines.shared.checked_plan import CheckedPlan
from meshwright.engines.shared.rl import GENERATOR, is_served
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall, find_call, training_call
from meshwright.spec.layout import DEGREE_KEYS, RECOMPUTE, divisors
from meshwright.spec.rules import Rule

Choice = Mapping[str, Any]
"""Values for keys of a layout, for options of the job, or for switches of the cost model."""
Writer = Callable[[PlannedCall], Values]
"""Gives settings by their canonical names, for the advised job. None removes a setting."""

_MOST_MICRO_BATCH = 256
_LEAST_CP_TOKENS = 4096
_TOKEN_BUDGETS = (2048, 4096, 8192, 12288, 16384, 24576, 32768)
"""Beyond these a larger pass gains little, and an error in its memory is large."""


@dataclass(frozen=True)
class Knob:
    """One thing that a user would count as one change, with the values that it could have."""

    key: str
    choices: Sequence[Choice]
    write: Writer
    calls: tuple[str, ...]
    """The calls whose layouts it sets. `write` is given the first."""
    last_resort: bool = False
    """Whether it is turned only for a job that fits in no other way."""
    needs: str = ""
    """A sentence on what the user must also do."""


@dataclass(frozen=True)
class Alternative:
    """A way to gain more that is not advised, since it changes results or needs other software."""

    how: str
    """What to set, in the engine's words."""
    catch: str
    choice: Choice = field(default_factory=dict)


def holds(test: Callable[..., Any]) -> Rule:
    """Return the rule that layouts pass a test, which follows from the job's other settings."""
    return Rule(lambda _, __, x: test(x), lambda *_: "the job's other settings rule it out")


def constant(settings: Values) -> Writer:
    return lambda _: settings


def layout_key(name: str, key: str) -> Writer:
    """Return the writer of a setting that holds one key of the layout as it is."""
    return lambda new: {name: getattr(new.layout, key)}


def checkpointing_switch(name: str) -> Writer:
    """Return the writer of a setting that turns activation checkpointing on and off."""
    return lambda new: {name: table.recomputes(new)}


class EngineKnobs:
    """The knobs of one job. `now` is its plan as it is written."""

    accumulates = True
    """False if a step is always one pass, so that the micro-batch follows from dp."""
    spells_booleans = False
    """Whether its flags take True and False as values, where others are there or absent."""
    adds_to_config = True
    """Whether a job with both a command and a config gets a new setting in the config."""

    def __init__(self, engine: Exporter, sheet: SettingSheet, now: CheckedPlan) -> None:
        self.engine, self.sheet, self.now = engine, sheet, now
        self.flow, self.cluster = now.flow, now.cluster
        self.actor, self.generator = training_call(now.flow), find_call(now.flow, GENERATOR)
        self.layout, self.model = now.layout(self.actor), self.actor.model

    def knobs(self) -> Iterator[Knob]:
        """Yield the knobs. By default, the keys of a layout that the job states by a plain row."""
        for row in self.engine.table:
            key = row.quantity.removeprefix("layout.")
            if row.names and row.call is None and self.stated(row.names[0]):
                if key in DEGREE_KEYS[1:]:
                    yield self.degree(key, row.names[0])
                elif key in ("micro_batch", "recompute"):
                    values = RECOMPUTE if key == "recompute" else self.micro_batches()
                    yield self.knob(key, values, row.names[0])

    def following(self, new: PlannedCall) -> Values:
        """Return the settings that have to agree with the knobs, such as accumulation steps."""
        rows = (row for row in self.engine.table if row.quantity == "micro_batches")
        return self.exported(new, *(row.names[0] for row in rows))

    def rules(self) -> Sequence[Rule]:
        """Return the engine's layout rules. Those that the job itself breaks are not applied."""
        try:
            return self.engine.narrow(self.flow, self.cluster).rules
        except InputError:  # We could not export this job, which does not keep it from running.
            return self.engine.layout_rules

    def switches(self, x: Layouts) -> Mapping[str, Any]:
        """Return the switches of the cost model that follow from the training call's layouts."""
        return {}

    def alternatives(self) -> Iterator[Alternative]:
        return iter(())

    def warnings(self, new: PlannedCall) -> Iterator[str]:
        """Yield what the user must know of the advised job, such as that it cannot resume."""
        return iter(())

    def flag(self, name: str) -> str:
        """Return how a command line spells a setting that it does not have yet."""
        return f"--{name}"

    # The rest helps subclasses.

    def source(self, name: str) -> SettingSource | None:
        """Return where the job gives a setting, under this name or an older one."""
        key = self.sheet.key(name.lstrip("+"))
        sources = self.sheet.sources.get(key, ())
        own = [each for each in sources if key.endswith(self.sheet.key(each.setting.key))]
        if own or len(sources) != 1:
            return next(reversed(own), None)
        # An older name has the same value, where a setting that only implies this one has another.
        written = sources[0].setting
        is_renamed = written.unknown or str(written.value).lower() == str(self.value(name)).lower()
        return sources[0] if is_renamed else None

    def stated(self, *names: str) -> bool:
        """Return whether the job gives one of these settings, and so its release has it."""
        return any(self.sheet.sources.get(self.sheet.key(name)) for name in names)

    def value(self, name: str, default: Any = None) -> Any:
        return self.sheet.get(self.sheet.key(name.lstrip("+")), default)

    def number(self, name: str, default: int = 0) -> Any:
        """Return a setting that advice computes with, and refuse one that is no number."""
        value = self.value(name, default)
        if not isinstance(value, int | float):
            key = self.sheet.key(name)
            message = f"{self.sheet.written(key)} is no number"
            raise self.sheet.error(key, message, "Write it in digits.")
        return value

    def literal(self, name: str) -> bool:
        """Return whether a setting has a value of its own, and so does not follow another's."""
        source = self.source(name)
        return bool(source and "${" not in str(source.setting.value))

    def variable(self, name: str) -> str:
        command = self.sheet.entry.command
        return str(command.env[name].value) if command and name in command.env else ""

    def changed(self, new: PlannedCall, *keys: str) -> bool:
        old = self.now.layout(new.call)
        return any(getattr(new.layout, key) != getattr(old, key) for key in keys)

    @property
    def could_train_in_fp8(self) -> bool:
        return self.actor.dtype == "bf16" and bool(self.cluster.device.fp8_tflops)

    def exported(self, new: PlannedCall, *names: str) -> Values:
        """Return the values that the engine's table gives some settings."""
        wanted = {self.engine.key(name): name for name in names}
        rows = tuple(
            r for r in self.engine.table if r.names and self.engine.key(r.names[0]) in wanted
        )
        draft = table.translate(rows, PlannedCall(new.planned, new.actor, new.given, Path()))
        found = {self.engine.key(k): v for k, v in (draft.defaults | draft.fixed).items()}
        return {name: found[key] for key, name in wanted.items() if key in found}

    def knob(
        self,
        key: str,
        values: Iterable[Any],
        *names: str,
        write: Writer | None = None,
        calls: Sequence[str] = (),
        also: Choice | None = None,
    ) -> Knob:
        """Return a knob that gives `key` each of `values`, through the table's rows for `names`."""
        choices = [{key: value, **(also or {})} for value in values]
        write = write or (lambda new: self.exported(new, *names))
        return Knob(key, choices, write, tuple(calls) or (self.actor.name,))

    def switch(self, key: str, settings: Values, to: bool = True, needs: str = "") -> Knob:
        """Return a knob that turns an option on, or off."""
        return replace(self.knob(key, [to], write=constant(settings)), needs=needs)

    @cached_property
    def trainers(self) -> tuple[str, ...]:
        """The calls that run in the actor's processes with its degrees, its own training first."""
        own = [getattr(self.layout, key) for key in DEGREE_KEYS]
        return self.actor.name, *(
            call.name
            for call in self.flow.calls
            if call is not self.actor and not is_served(call)
            if [getattr(self.now.layout(call), key) for key in DEGREE_KEYS] == own
        )

    def degree(self, key: str, *names: str, write: Writer | None = None) -> Knob:
        """Return the knob of a trainer's tp, pp, cp or ep, with the values that users try."""
        gpus, model = self.layout.gpus, self.model
        most_cp = max(self.actor.seq_len // _LEAST_CP_TOKENS, self.layout.cp)
        values = {
            "tp": divisors(min(self.cluster.gpus_per_node, gpus), model.heads),
            "pp": [pp for pp in divisors(gpus, model.layers) if model.layers % pp == 0],
            "cp": [cp for cp in divisors(gpus, most_cp) if cp.bit_count() == 1],
            "ep": divisors(max(model.experts, 1), gpus),
        }
        return self.knob(key, values[key] or [1], *names, write=write, calls=self.trainers)

    def micro_batches(self) -> list[int]:
        sizes = divisors(self.actor.global_batch // self.actor.minibatches, _MOST_MICRO_BATCH)
        return [size for size in sizes if size <= 12 or size.bit_count() == 1]

    def token_budgets(self) -> list[int]:
        """Return the usual budgets, and those that just hold the longest sequence."""
        least = (-(-self.actor.seq_len // cp) for cp in (1, 2, 4, 8))
        return sorted({*_TOKEN_BUDGETS, *(size for size in least if size > _TOKEN_BUDGETS[0])})


def last_resort(knob: Knob, needs: str = "") -> Knob:
    return replace(knob, last_resort=True, needs=needs or knob.needs)
