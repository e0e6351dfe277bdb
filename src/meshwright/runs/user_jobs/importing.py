"""From the settings of one job to a `UserJob`, through its engine's importer and table."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from meshwright.base.errors import InputError, nearest
from meshwright.cost.layouts import broken
from meshwright.engines import SettingError
from meshwright.engines.importers.entry import JobEntry
from meshwright.engines.importers.importer import Importer, find_importer
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.reading.facts import Fact, Slot
from meshwright.engines.reading.tracing import ReadingTrace, read_traced
from meshwright.engines.shared.syntax import PROGRAM
from meshwright.engines.shared.table import training_call
from meshwright.readers.settings import Setting
from meshwright.runs.estimating import fewest_gpus_for
from meshwright.runs.user_jobs import evidence, on_top
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.hardware import JobHardware, find_hardware
from meshwright.runs.user_jobs.overrides import check_settings
from meshwright.runs.user_jobs.user_job import RequestAsWritten, UserJob
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job
from meshwright.spec.model import Model
from meshwright.spec.rules import POSSIBLE
from meshwright.spec.space import Space

if TYPE_CHECKING:
    from meshwright.readers.editing import Change


def import_job(
    name: str, entry: JobEntry, flags: JobFlags, changes: Sequence["Change"] = ()
) -> UserJob:
    """Return the job of an entry, as the importer `name` reads it with the flags on top."""
    attempt = _Import(find_importer(name), entry, flags, changes)
    if (fewest := attempt.fewest_gpus()) is not None:
        attempt = _Import(find_importer(name), entry, flags, changes, usual_gpus=fewest)
    user_job = attempt.user_job()
    return replace(user_job, reread=lambda more: import_job(name, entry, flags, [*changes, *more]))


class _Import:
    """One reading of a job's settings. `usual_gpus` stands in where nothing counts the GPUs."""

    def __init__(
        self,
        importer: Importer,
        entry: JobEntry,
        flags: JobFlags,
        changes: Sequence["Change"],
        usual_gpus: int = 0,
    ) -> None:
        pairs = (text.partition("=") for text in flags.overrides)
        overrides = [Setting(name.lstrip("+"), value) for name, _, value in pairs]
        self.flags, self.sheet = flags, SettingSheet(entry, importer.engine.key, overrides, changes)
        self.importer = importer
        importer.gather(self.sheet)
        self._check_flow()
        self.sheet.values[PROGRAM] = entry.program
        self.hardware: JobHardware = find_hardware(self.importer, self.sheet, flags)
        cluster = self.hardware.cluster
        cluster = replace(cluster, gpus=usual_gpus or cluster.gpus - self._server_gpus_in_flag())
        model = flags.model("actor") or self.importer.model(self.sheet, "actor")
        if model is None:
            raise self._no_model()
        flow = next(iter(self.importer.engine.flows), "train")
        self.base = Job(model, cluster, flow)
        if "reward" in flags.models:
            self.base = replace(self.base, models={"reward": model})
        self.importer.translate(self.sheet, self.base)
        self.job, self.trace = self._read()
        self.main = training_call(build_flow(self.job)).name

    @property
    def _places_its_calls(self) -> bool:
        """Whether the engine's own settings count the GPUs of each call, as in RL."""
        return self.importer.engine.per == "job"

    def _server_gpus_in_flag(self) -> int:
        """Return how many of `--gpus` go to a generation server, which no launcher counts."""
        given = self.flags.gpus
        if not given:
            return 0
        taken = self.importer.server_gpus(self.sheet)
        if taken >= given:
            message = f"its generation server takes {taken} of --gpus {given}, leaving no trainer"
            raise self.sheet.entry.error(message, "Count the server's GPUs in --gpus.")
        return taken

    def _check_flow(self) -> None:
        engine, flow = self.importer.engine, self.flags.flow
        flows = dict.fromkeys((*engine.flows, "train", "sft"))
        if flow and flow not in flows:
            raise InputError(f"{engine.name} has no {flow} flow", remedy=nearest(flow, flows))

    def _no_model(self) -> InputError:
        entry, remedy = self.sheet.entry, "Give --model MODEL."
        gaps = [*(entry.reading.gaps if entry.reading else ()), *evidence.opaque_words(entry)]
        cause = f", perhaps because of {gaps[0]}" if gaps else ""
        remedy = next(evidence.cut_off_arguments(entry), remedy)
        return entry.error(f"the job's settings name no model{cause}", remedy)

    def _read(self) -> tuple[Job, ReadingTrace]:
        """Read the settings. Flags supply those that the estimate needs and that are unknown."""
        sheet = self.sheet
        supplied: dict[Slot | str, Fact] = {
            quantity: Fact((value,), names, (quantity,))
            for quantity, (value, names) in sheet.facts.items()
        }
        flow = self.flags.flow or sheet.flow
        base = replace(self.base, flow=flow or self.base.flow)
        read = partial(read_traced, self.importer.engine, sheet.values, base, keeps_flow=bool(flow))
        try:
            job, trace = read(supplied)
            if stand_ins := on_top.stand_ins(sheet, trace, job, self.flags):
                job, trace = read(stand_ins | supplied)
        except SettingError as error:
            raise sheet.error(error.key[-1], error.message, error.remedy) from None
        return job, trace

    def fewest_gpus(self) -> int | None:
        """Return the GPUs to assume instead, if one node was assumed and does not suit the job."""
        fewest = fewest_gpus_for(self.job.pins[self.main])
        fails = self.base.cluster.gpus % fewest or self.trace.broken
        return fewest if self.hardware.basis == "assumed" and fails else None

    def user_job(self) -> UserJob:
        sheet, flags = self.sheet, self.flags
        job = self.importer.finish(sheet, self._with_other_models(self._on_its_gpus(self.job)))
        faults = [*sheet.faults]
        faults += [
            sheet.error(sheet.first(*names), text) for text, names in self.trace.broken.items()
        ]
        if on_top.changes_layout(flags):  # The arithmetic is then no longer the job's own.
            faults = []
        job = on_top.with_flags(job, flags, scales=self._places_its_calls)
        faults += self._broken_rules(job)
        framework = self.importer.framework(sheet, build_flow(job))
        space = Space(self.importer.engine.name, framework, partial_recompute=True)
        request = RequestAsWritten(job, space.engine, profile=flags.profile, space=space)
        switches = self.importer.switches(sheet, job)
        found = UserJob(
            request,
            sheet.entry.place,
            fault=_cannot_start(faults, on_top.changes_layout(flags)),
            switches=switches,
        )
        check_settings(sheet, self.trace)
        return evidence.with_evidence(found, self.importer, sheet, self.trace, self.hardware, flags)

    def _on_its_gpus(self, job: Job) -> Job:
        """Return the job on the GPUs that its settings take, if those are not the ones we gave."""
        sheet, given = self.sheet, job.cluster.gpus
        taken = max((pin.first_gpu or 0) + (pin.gpus or 0) for pin in job.pins.values())
        names = self.trace.sources.get(Slot(self.main, "layout.gpus"), ())
        if taken != given and not self._places_its_calls:
            if self.hardware.basis == "flag" and taken < given:
                sheet.assumed["gpus"] = (
                    f"The job's own settings fix its degrees, which take {taken} of the {given} "
                    "GPUs. To spread it over all, give --dp."
                )
            elif self.hardware.basis != "assumed":
                message = f"its degrees take {taken} GPUs, and it is started on {given}"
                sheet.faults.append(sheet.error(sheet.first(*names, ""), message))
                return job
        elif self.hardware.basis == "assumed" and not names:
            counted = "one node's" if given == job.cluster.gpus_per_node else "the fewest it needs"
            sheet.assumed["gpus"] = (
                f"Nothing in the job counts its GPUs, so it gets {given}, {counted}. Give --gpus."
            )
        return replace(job, cluster=replace(job.cluster, gpus=taken))

    def _with_other_models(self, job: Job) -> Job:
        models = {}
        roles = dict.fromkeys(call.weights for call in build_flow(replace(job, models={})).calls)
        for role in (*roles, *self.flags.models):
            if role == "actor" or not (role in self.flags.models or self._differs(role)):
                continue
            if model := self.flags.model(role) or self._named_model(role):
                models[role] = model
        return replace(job, models=models)

    def _named_model(self, role: str) -> Model | None:
        try:
            return self.importer.model(self.sheet, role)
        except InputError:
            if role != "reference":
                raise
        self.sheet.assumed[role] = "The reference is not here, and is taken to be like the actor."
        return None

    def _differs(self, role: str) -> bool:
        """Return whether the settings name another model for a role than for the actor."""
        named = (self.importer.model_setting(self.sheet, each) for each in (role, "actor"))
        own, actors = map(self.sheet.text, named)
        return own not in ("", actors)

    def _broken_rules(self, job: Job) -> list[InputError]:
        """Return what no engine could run. An RL engine pads or trims its batches by itself."""
        flow = build_flow(job)
        if any(call.kind == "generate" for call in flow.calls):
            return []
        pin = job.pin(call := training_call(flow))
        try:
            layout = pin.layout_on(pin.gpus or job.cluster.gpus)
        except InputError as error:
            return [self.sheet.entry.error(error.message)]
        return [
            self.sheet.entry.error(text) for text in broken(POSSIBLE, call, job.cluster, layout)
        ]


def _cannot_start(faults: Sequence[InputError], has_flags: bool) -> InputError | None:
    if not faults:
        return None
    first = faults[0]
    remedy = first.remedy or "Change the job, or try other numbers with flags such as --gpus."
    message = (
        f"the job cannot start {'with these flags' if has_flags else 'as written'}: {first.message}"
    )
    return InputError(message, file=first.file, line=first.line, remedy=remedy)
