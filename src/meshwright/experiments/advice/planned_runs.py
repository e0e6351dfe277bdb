"""Advice for a run that we planned. Its settings are the pins of its recipe."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from meshwright.engines import find_engine
from meshwright.engines.exporter import Exporter
from meshwright.engines.importers.entry import JobEntry
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.knobs.base import EngineKnobs, Knob
from meshwright.engines.shared.checked_plan import CheckedPlan
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall
from meshwright.readers.editing import Change
from meshwright.readers.settings import Setting
from meshwright.runs.user_jobs.user_job import UserJob
from meshwright.spec.layout import DEGREE_KEYS, RECOMPUTE
from meshwright.spec.rules import Rule

_PINS = "plan.pins"


class PinKnobs(EngineKnobs):
    def knobs(self) -> Iterator[Knob]:
        for key in DEGREE_KEYS[1:]:
            yield self.degree(key, write=partial(_pins, self.trainers, key))
        own = [self.actor.name]
        values = {
            "micro_batch": self.micro_batches(),
            "recompute": RECOMPUTE,
            "zero": range(4),
            "vpp": (1, 2, 4),
        }
        for key, each in values.items():
            yield self.knob(key, each, write=partial(_pins, own, key))

    def following(self, new: PlannedCall) -> Values:
        return {}

    def rules(self) -> Sequence[Rule]:
        return (
            find_engine(self.now.plan.engine or "command").space(self.flow, self.cluster).all_rules
        )


def _pins(calls: Sequence[str], key: str, new: PlannedCall) -> Values:
    return {f"{_PINS}.{call}.{key}": getattr(new.layout, key) for call in calls}


def with_pins_as_settings(user_job: UserJob, now: CheckedPlan) -> tuple[UserJob, EngineKnobs]:
    """Return a planned run's job with layouts that can be changed as settings, and its knobs."""
    printed = [
        Setting(f"{_PINS}.{name}.{key}", value)
        for name, placed in now.plan.calls.items()
        for key, value in vars(placed.layout).items()
    ]
    sheet = SettingSheet(JobEntry(printed=printed), str)
    sheet.load_arguments()
    return replace(user_job, reread=partial(_repinned, user_job)), PinKnobs(Exporter(), sheet, now)


def _repinned(user_job: UserJob, changes: Sequence[Change]) -> UserJob:
    pins = dict(user_job.job.pins)
    for change in changes:
        call, _, key = change.name.removeprefix(f"{_PINS}.").rpartition(".")
        pin = replace(pins[call], **{key: change.value})  # type: ignore[arg-type]
        pins[call] = replace(pin, dp=max((pin.gpus or 1) // pin.replica_gpus, 1))
    return replace(
        user_job, request=replace(user_job.request, job=replace(user_job.job, pins=pins))
    )
