"""From an engine's settings to a job: whole settings give all of it, and a user's few narrow it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from math import lcm
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError
from meshwright.engines.interface import Places, SettingError
from meshwright.engines.reading.facts import (
    JOB,
    JOB_KEYS,
    PIN_KEYS,
    UNKNOWN,
    Contradiction,
    Fact,
    Facts,
    Slot,
)
from meshwright.engines.reading.narrowing import choice_rules, setting_rules
from meshwright.engines.reading.rows import BadValue, Entry, RowReader, entries
from meshwright.engines.shared.syntax import Values, shown
from meshwright.engines.shared.table import training_call
from meshwright.engines.shared.user_settings import UserSettings
from meshwright.spec.flow import Call, Flow
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.layout import DEGREE_KEYS, Layout
from meshwright.spec.shapes import reshape
from meshwright.spec.space import Group, Space

if TYPE_CHECKING:
    from meshwright.engines.exporter import Exporter

_BATCH_KEYS = vars(Batch()).keys()


def read_job(engine: "Exporter", values: Values, job: Job) -> Job:
    """Return `job` as the engine would run it if `values` were all of its settings.

    Every call comes back pinned to its layout and GPUs. What no setting can state, such as the
    model of an engine that reads a config.json, stays as it is in `job`.
    """
    user = UserSettings(own=values)
    with _explained(user):
        reading = SettingsReading(engine, job, values, user.decided(engine.auto_values), whole=True)
        reading.assume_sizes()
        reading.assume_layouts()
        return engine.prepare(reading.job_with_facts(), values)


def narrowed(engine: "Exporter", job: Job, user: UserSettings, places: Places) -> tuple[Job, Space]:
    """Return the job with all that the user's settings decide, and the space that they leave.

    A value in the user's file gives way to the job, a setting or an argument that contradicts it.
    """
    values = user.decided(engine.auto_values)
    binding = {name: value for name, value in values.items() if not user.only_in_file(name)}
    with _explained(user):
        while True:
            try:
                reading = SettingsReading(engine, job, user.given, values, places=places)
                reading.assume_sizes()
                reading.suit_open_batch()
                break
            except (Contradiction, BadValue) as error:
                names = [error.name] if isinstance(error, BadValue) else error.settings
                if (weak := next((n for n in names if n not in binding), None)) is None:
                    raise
                del values[weak]
        job = engine.prepare(reading.job_with_facts(), user.given)
        flow = build_flow(job)
        space = engine.space(flow, job.cluster)
        rows = list(entries(engine.table, flow, engine.key))
        rules = [*setting_rules(rows, flow, job.cluster, binding, user.given)]
        rules += choice_rules(reading.facts)
    digest = sha256(repr(user.given).encode()).hexdigest() if rules else ""
    return job, replace(space, rules=(*space.rules, *rules), settings_digest=digest)


@contextmanager
def _explained(user: UserSettings) -> Iterator[None]:
    """Turn a fault in the settings into an error that points at one of them."""

    def written(name: str) -> str:
        return f"{name}: {shown(user.given.get(name))}"

    try:
        yield
    except BadValue as error:
        message = f"{written(error.name)} cannot be planned"
        raise SettingError(user.key_of(error.name), message, remedy=error.remedy) from None
    except Contradiction as error:
        others = [*map(written, error.settings[1:]), *error.stated]
        name = error.settings[0] if error.settings else ""
        message = f"{written(name)} contradicts {' with '.join(others) or 'the job'}"
        remedy = "Change one of them, or leave it out."
        remedy = f"The rule is that {error.rule}. {remedy}" if error.rule else remedy
        raise SettingError(user.key_of(name), message, remedy=remedy) from None


class SettingsReading:
    """One reading of an engine's settings, `whole` or a user's few, on top of a job."""

    def __init__(
        self,
        engine: "Exporter",
        job: Job,
        given: Values,
        values: Values,
        *,
        whole: bool = False,
        places: Places | None = None,
    ) -> None:
        self.engine, self.job, self.whole, self.places = engine, job, whole, places or {}
        self.given, self.values = given, values
        self._read_flow()
        self.reader = self._start_reader()
        self.facts = self.reader.facts
        self.flow, self.main = self.facts.flow, training_call(self.facts.flow)
        self._state_what_cannot_vary()
        if not whole:
            self._state_job()
        self.reader.read()

    def _outline(self) -> Flow:
        """Return the job's calls with default options, since the job's own may be incomplete."""
        job = self.job
        bare = Job(job.model, job.cluster, job.flow, job.models, without=job.without)
        return build_flow(self.engine.prepare(bare, self.given))

    def _start_reader(self) -> RowReader:
        flow = self._outline()
        rows = entries(self.engine.table, flow, self.engine.key)
        return self.new_reader(flow, [e for e in rows if not e.row.quantity.startswith("job.")])

    def new_reader(self, flow: Flow, rows: list[Entry]) -> RowReader:
        defaults = self.engine.engine_defaults if self.whole else None
        return RowReader(rows, Facts(flow, self.job.cluster, self.given), self.values, defaults)

    def _read_flow(self) -> None:
        """Read the rows for `job.flow` and `job.without`, which decide what calls there are."""
        if self.whole or ("flow" not in self.places and self.job.flow == self.engine.flows[0]):
            self.job = replace(self.job, flow=next(self.results("job.flow"), self.job.flow))
        lacking = [name for name in self.results("job.without") if name not in self.job.models]
        self.job = replace(self.job, without=tuple(dict.fromkeys((*self.job.without, *lacking))))

    def results(self, quantity: str) -> Iterator[str]:
        """Yield what the rows for `job.flow` or `job.without` say."""
        rows = tuple(row for row in self.engine.table if row.quantity == quantity)
        if rows:
            reader = self._start_reader()
            for entry in entries(rows, reader.facts.flow, self.engine.key):
                found, _ = reader.formula(entry)
                if found is not UNKNOWN and found is not None:
                    yield found

    def _state(self, slot: Slot, value: Any, text: str = "") -> None:
        place = self.places.get(str(slot))
        text = text or f"{slot} {shown(value)}" + (f" ({place})" if place else "")
        self.facts.learn(slot, Fact((value,), (), (text,)))

    def _state_what_cannot_vary(self) -> None:
        stated = {row.quantity for row in self.engine.table}
        for call in self.flow.calls:
            for key in ("tp", "pp", "cp", "ep"):
                if f"layout.{key}" not in stated and not getattr(self._pin(call), key):
                    self.facts.learn(Slot(call.name, f"layout.{key}"), Fact((1,)))
        # Mean lengths are facts of the data, and a script's options are none of the settings.
        prepared = self.engine.prepare(self.job, self.given)
        for name in (name for name in _BATCH_KEYS if name.startswith("mean_")):
            self.facts.learn(Slot(JOB, name), Fact((getattr(prepared.batch, name),)))
        for name in self.engine.script_options:
            if self.whole and getattr(prepared, name) is not None:
                self.facts.learn(Slot(JOB, name), Fact((getattr(prepared, name),)))
        if all(call.kind != "generate" for call in self.flow.calls):
            self.facts.learn(Slot(JOB, "samples_per_prompt"), Fact((1,)))
            self.facts.learn(Slot(JOB, "minibatches"), Fact((self.job.batch.minibatches,)))

    def _pin(self, call: Call) -> Pin:
        return Pin() if self.whole else self.job.pin(call)

    def _state_job(self) -> None:
        """Record what the job itself says, which a setting must not contradict."""
        job = self.job
        for name, option in JOB_KEYS.items():
            value = getattr(job.batch if name in _BATCH_KEYS else job, name)
            if value is not None and (value != option.default or name in self.places):
                self.facts.known.pop(Slot(JOB, name), None)
                self._state(Slot(JOB, name), value)
        if job.batch.per_gpu and not job.batch.global_batch:
            text = f"a batch of {job.batch.per_gpu} for each of {job.cluster.gpus} GPUs"
            self._state(Slot(JOB, "global_batch"), job.batch.per_gpu * job.cluster.gpus, text)
        for call in self.flow.calls:
            for quantity, option in PIN_KEYS.items():
                if (value := getattr(self._pin(call), option.name)) is not None:
                    self._state(Slot(call.name, quantity), value)
        if len(self.flow.calls) == 1 and not self._pin(self.main).gpus:
            gpus = job.cluster.gpus
            self._state(Slot(self.main.name, "layout.gpus"), gpus, f"the job's {gpus} GPUs")

    def _assume(self, slot: Slot, value: Any) -> None:
        """Give a slot a value, unless the facts already decide it."""
        if self.facts.value(slot) is UNKNOWN:
            left = self.facts.known[slot].values if slot in self.facts.known else [value]
            self.facts.learn(slot, Fact((value if value in left else left[-1],)))
            self.reader.read()

    def assume_sizes(self) -> None:
        """Give the sizes that relate a step's batch to the prompts their usual values."""
        self._assume(Slot(JOB, "samples_per_prompt"), self.flow.samples_per_prompt)
        self._assume(Slot(JOB, "minibatches"), 1)

    def suit_open_batch(self) -> None:
        """Choose a batch that the micro-batch and accumulation steps divide, if none is given."""
        known, name = self.facts.known, self.main.name
        keys = ("micro_batches", "layout.micro_batch", "pass_batch")
        parts = [known.get(Slot(name, key)) for key in keys]
        from_settings = tuple(setting for part in parts if part for setting in part.settings)
        if Slot(name, "step_batch") in known or not from_settings:
            return
        passes, size, pass_batch = (part.values[0] if part else 0 for part in parts)
        dp = self.facts.value(Slot(name, "layout.dp"))
        if dp is UNKNOWN:
            pin = self._pin_from_facts(self.main)
            dp = max((pin.gpus or self.job.cluster.gpus) // pin.replica_gpus, 1)
        each = self.facts.sequences_per_sample(self.main)
        step = (passes or 1) * (pass_batch or (size or each) * dp)
        if not (passes and (size or pass_batch)):  # Then the step can hold whole prompts.
            step = lcm(step, each * self.facts.value(Slot(JOB, "samples_per_prompt")))
        if not passes:
            step *= -(-self.main.global_batch // step)
        self.facts.learn(Slot(name, "step_batch"), Fact((step,), from_settings))
        self.facts.do_arithmetic()

    def assume_layouts(self) -> None:
        """Complete each layout, from the call whose processes it shares or from the defaults."""
        groups = self.same_degrees()
        calls = sorted(self.flow.calls, key=lambda c: (c is not self.main, c.kind != "train"))
        for call in calls:
            peers = next((group for group in groups if call.name in group), (call.name,))
            leader = next(other.name for other in calls if other.name in peers)
            leader = call.weights_from if call.weights_from in peers else leader
            for quantity, value in self._usual_layout(call, leader or call.name).items():
                self._assume(Slot(call.name, quantity), value)

    def same_degrees(self) -> tuple[Group, ...]:
        """Return the groups of calls that run in the same processes."""
        return self.engine.narrow(self.flow, self.job.cluster).same_degrees

    def _usual_layout(self, call: Call, leader: str) -> dict[str, Any]:
        """Return the values to assume for a call, each only if the earlier ones leave it open."""
        gpus = self.facts.value(Slot(self.main.name, "layout.gpus"))
        usual = Pin(**vars(Layout()), first_gpu=0)
        usual |= Pin(gpus=self.job.cluster.gpus if gpus is UNKNOWN else gpus)
        usual |= Pin(recompute=self.job.recompute).for_kind(call.kind)
        if leader != call.name:
            shared = self._pin_from_facts(self.flow.call(leader))
            usual |= shared.for_kind(call.kind)
            usual |= Pin(cp=shared.cp, zero=3 if shared.zero == 3 else None)
        values = {quantity: getattr(usual, option.name) for quantity, option in PIN_KEYS.items()}
        order = [*(f"layout.{key}" for key in DEGREE_KEYS[1:]), "layout.gpus", "layout.dp"]
        first = {quantity: values[quantity] for quantity in order}
        if call.kind == "train" and leader == call.name:
            step = self.facts.value(Slot(call.name, "step_batch"))
            first |= {"micro_batches": 1} if step is UNKNOWN else {}
        return first | values

    def _pin_from_facts(self, call: Call) -> Pin:
        found = {o.name: self.facts.value(Slot(call.name, q)) for q, o in PIN_KEYS.items()}
        return Pin(**{key: value for key, value in found.items() if value is not UNKNOWN})

    def job_with_facts(self) -> Job:
        """Return the job with each option, size and pin that the settings decide."""
        job, known = self.job, self.facts.known
        decided = {slot: fact for slot, fact in known.items() if fact.settings or self.whole}
        options: dict[str, Any] = {}
        if self.whole:  # What the settings do not switch on is off.
            stated = self.engine.options - set(self.engine.script_options)
            options = {name: False for name in stated if JOB_KEYS[name].value_type is bool}
        options |= {s.name: self._choose(s, f) for s, f in decided.items() if s.owner == JOB}
        sizes = {name: options.pop(name) for name in _BATCH_KEYS if name in options}
        if all(call.kind != "generate" for call in self.flow.calls):
            sizes.pop("samples_per_prompt", None)
        if "global_batch" in sizes:
            sizes["per_gpu"] = None
        pins = {} if self.whole else dict(job.pins)
        for call in self.flow.calls:
            found = self._pin_from_facts(call).given
            keys = [o.name for q, o in PIN_KEYS.items() if Slot(call.name, q) in decided]
            if pin := {key: found[key] for key in keys if key in found}:
                pins[call.name] = pins.get(call.name, Pin()) | Pin(**pin)
        job = replace(job, batch=replace(job.batch, **sizes), pins=pins, **options)
        return self._reshaped(job, self.reader.shape)

    def _choose(self, slot: Slot, fact: Fact) -> Any:
        """Return one of an option's possible values, the usual one if that is among them."""
        own, name = self.job, slot.name
        usual = [getattr(own, name, None), JOB_KEYS[name].default, getattr(self.main, name, None)]
        preferred = (value for value in usual if value is not None and value in fact.values)
        return next(preferred, fact.values[0])

    def _reshaped(self, job: Job, shape: Mapping[str, Any]) -> Job:
        if not shape:
            return job
        try:
            return replace(job, model=replace(reshape(job.model, shape), source=job.model.source))
        except InputError as error:
            raise SettingError(("settings",), error.message, remedy=error.remedy) from None
