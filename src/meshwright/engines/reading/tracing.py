"""Reading all the settings of a user's own job, and recording where each fact comes from.

An export is consistent by construction, and a user's job need not be. So this reading stops at no
fault: it notes each one, keeps the fact that it learnt first, and goes on.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError
from meshwright.engines.reading.facts import UNKNOWN, Contradiction, Fact, Facts, Slot
from meshwright.engines.reading.jobs import SettingsReading
from meshwright.engines.reading.rows import COUNTS, BadValue, Entry, RowReader
from meshwright.engines.shared.rl import is_served
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import training_call
from meshwright.engines.shared.user_settings import UserSettings
from meshwright.spec.flow import Call, Flow
from meshwright.spec.job import Job
from meshwright.spec.space import Group

if TYPE_CHECKING:
    from meshwright.engines.exporter import Exporter

Supplied = Mapping[Slot | str, Fact]
"""Facts that hold whatever the table reads, by their slot or the training call's quantity."""

_TERMS = {
    "gpus": "GPUs",
    "gpus_per_node": "GPUs per node",
    "micro_batches": "accumulation steps",
    "micro_batch": "micro-batch",
    "step_batch": "a step's batch",
    "step_prompts": "a step's prompts",
    "global_batch": "the batch",
    "samples_per_prompt": "samples per prompt",
}


@dataclass
class ReadingTrace:
    """What a reading used, and what it found wrong. Settings go by their canonical names."""

    sources: dict[Slot, tuple[str, ...]] = field(default_factory=dict)
    """The settings that decide each fact. They include those that were left at their default."""
    consulted: dict[str, Slot] = field(default_factory=dict)
    """Each setting that was looked for, with the fact that it bears on."""
    invalid: dict[str, str] = field(default_factory=dict)
    """The settings whose value means nothing to us, each with a remedy."""
    broken: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The arithmetic that does not hold, in words, each with its settings."""
    disagreeing: list[tuple[str, ...]] = field(default_factory=list)
    """Groups of settings that give one fact different values."""


def read_traced(
    engine: "Exporter", values: Values, job: Job, supplied: Supplied, *, keeps_flow: bool = False
) -> tuple[Job, ReadingTrace]:
    """Return `job` as the engine would run it with these settings, and how that was found.

    `job` gives the models and the cluster, and with `keeps_flow` the flow.
    """
    reading = _TracedReading(engine, job, values, supplied, keeps_flow)
    reading.assume_sizes()
    reading.assume_layouts()
    trace = reading.trace
    trace.sources = {slot: fact.settings for slot, fact in reading.facts.known.items()}
    return engine.prepare(reading.job_with_facts(), values), trace


class _WatchedSettings(dict[str, Any]):
    """Settings that note the names that a formula asks for."""

    def __init__(self, values: Values, asked: list[str]) -> None:
        super().__init__(values)
        self.asked = asked

    def get(self, name: str, default: Any = None, /) -> Any:
        self.asked.append(name)
        return super().get(name, default)

    def __contains__(self, name: object) -> bool:
        self.asked.append(str(name))
        return super().__contains__(name)


class _TracedFacts(Facts):
    trace: ReadingTrace

    def learn(self, slot: Slot, fact: Fact) -> bool:
        try:
            return super().learn(slot, fact)
        except Contradiction as error:
            if not error.stated and error.settings not in self.trace.disagreeing:
                self.trace.disagreeing.append(error.settings)
            return False

    def balance(
        self, call: Call, left: Sequence[str], right: Sequence[str], rule: str, times: int = 1
    ) -> bool:
        try:
            return super().balance(call, left, right, rule, times)
        except Contradiction as error:
            if not self.trace.broken:  # The later faults follow from the first.
                text = self._arithmetic(call, left, right, times)
                self.trace.broken[f"{text} ({rule})"] = error.settings
            return False

    def _arithmetic(self, call: Call, left: Sequence[str], right: Sequence[str], times: int) -> str:
        """Return the numbers of an equation that does not hold, or has no whole solution."""
        texts, whole = [], []
        for side, factor in ((left, 1), (right, times)):
            slots = [slot for name in side if (slot := self.slot(call, name))]
            known = {slot: v for slot in slots if (v := self.value(slot)) is not UNKNOWN}
            terms = [f"{_TERMS.get(str(slot), slot)} {value}" for slot, value in known.items()]
            terms += [str(factor)] if factor > 1 else []
            total = f" = {factor * prod(known.values())}" if len(terms) > 1 else ""
            texts.append(" x ".join(terms) + total)
            whole.append(len(known) == len(slots))
        if all(whole):
            return f"{texts[1]} differs from {texts[0]}"
        multiple, divisor = texts if whole[0] else reversed(texts)
        return f"{divisor} does not divide {multiple}"


class _TracedReader(RowReader):
    trace: ReadingTrace
    asked: list[str]

    def _consult(self, name: str, entry: Entry) -> None:
        quantity = entry.row.quantity
        slot = self.facts.slot(entry.call, quantity)
        is_size = quantity in COUNTS or quantity == "pass_batch"
        if slot and (slot.option or is_size or quantity.startswith("job.")):
            self.trace.consulted.setdefault(name, slot)

    def read_row(self, entry: Entry) -> bool:
        if entry.name:
            self._consult(entry.name, entry)
        try:
            return super().read_row(entry)
        except BadValue as error:
            self.trace.invalid[error.name] = error.remedy
            return True

    def formula(self, entry: Entry) -> tuple[Any, tuple[str, ...]]:
        self.asked.clear()
        try:
            found, used = super().formula(entry)
        except BadValue as error:
            self.trace.invalid[error.name] = error.remedy
            found, used = None, ()
        asked = dict.fromkeys(self.asked)
        for name in asked:
            self._consult(name, entry)
        return found, used or tuple(asked)

    def our_values(self, entry: Entry, value: Any) -> list[Any]:
        ours, row = super().our_values(entry, value), entry.row
        is_usual = not value or value == (self.defaults or {}).get(entry.name)
        if row.values and row.kind == "fixed" and not is_usual and value not in row.values.values():
            choices = dict.fromkeys(str(each) for each in row.values.values() if each is not None)
            raise BadValue(entry.name, f"The values that can be estimated: {', '.join(choices)}.")
        return ours


class _TracedReading(SettingsReading):
    def __init__(
        self, engine: "Exporter", job: Job, values: Values, supplied: Supplied, keeps_flow: bool
    ) -> None:
        self.keeps_flow = keeps_flow
        self.trace, self.supplied, self.asked = ReadingTrace(), supplied, list[str]()
        decided = UserSettings(own=values).decided(engine.auto_values)
        given, decided = (_WatchedSettings(each, self.asked) for each in (values, decided))
        super().__init__(engine, job, given, decided, whole=True)

    def new_reader(self, flow: Flow, rows: list[Entry]) -> RowReader:
        facts = _TracedFacts(flow, self.job.cluster, self.given)
        facts.trace = self.trace
        for key, fact in self.supplied.items():
            if slot := facts.slot(training_call(flow), key) if isinstance(key, str) else key:
                facts.learn(slot, fact)
        # The models are already whole, and may be others than the settings describe.
        rows = [entry for entry in rows if not entry.row.quantity.startswith("model.")]
        reader = _TracedReader(rows, facts, self.values, self.engine.engine_defaults)
        reader.trace, reader.asked = self.trace, self.asked
        return reader

    def results(self, quantity: str) -> Iterator[str]:
        return iter(()) if self.keeps_flow and quantity == "job.flow" else super().results(quantity)

    def same_degrees(self) -> tuple[Group, ...]:
        if len(self.flow.calls) == 1:
            return ()
        try:
            return super().same_degrees()
        except InputError:  # We could not export this job, which does not keep it from running.
            return (tuple(call.name for call in self.flow.calls if not is_served(call)),)

    def job_with_facts(self) -> Job:
        """Return the job. A generator whose settings give no limit decodes as many as suit it."""
        job = super().job_with_facts()
        pins = dict(job.pins)
        for call in self.flow.calls:
            fact = self.facts.known[Slot(call.name, "layout.micro_batch")]
            if call.kind == "generate" and not fact.settings:
                pins[call.name] = replace(pins[call.name], micro_batch=None)
        return replace(job, pins=pins)
