"""What a user says on top of a job, with flags or with keywords."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from meshwright.base.errors import InputError, unknown
from meshwright.runs.planning import Request
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster, Device
from meshwright.spec.declaration import options_of
from meshwright.spec.devices import find_device
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.layout import LAYOUT_KEYS
from meshwright.spec.model import Model
from meshwright.spec.options import JobOptions
from meshwright.spec.profile import Profile

_BATCH_KEYS = {each.name for each in options_of(Batch)}
_OPTION_KEYS = _BATCH_KEYS | {each.name for each in options_of(JobOptions)}


@dataclass(frozen=True)
class JobFlags:
    """The values that replace a job's own, or supply what it leaves out."""

    models: Mapping[str, str | Model] = field(default_factory=dict)
    """By the flow's name for each model: `actor`, `critic`, `reward` or `reference`."""
    device: str | Device | None = None
    gpus: int | None = None
    gpus_per_node: int | None = None
    network_gbps: float | None = None
    host_memory_bytes: int | None = None
    engine: str = ""
    flow: str | None = None
    profile: Profile | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keys of `Batch` and of `JobOptions`."""
    pins: Mapping[str, Pin] = field(default_factory=dict)
    layout: Pin = field(default_factory=Pin)
    """Keys of the trainers' layout. For a recipe, those left out are then not the planner's."""
    overrides: Sequence[str] = ()
    """`KEY=VALUE` for a recipe's key, a script's variable or an engine's setting."""
    arguments: Sequence[str] = ()
    """A script's arguments."""
    env: Mapping[str, str] | None = None
    """The variables that a script gets. By default this process's."""
    choice: int | None = None
    """Which of several jobs in a script is meant, counting from 1."""

    @classmethod
    def of(cls, **keywords: Any) -> "JobFlags":
        """Return the flags for keywords that are fields, `model`, options or keys of a layout."""
        own = {each.name for each in fields(cls)}
        for name in keywords.keys() - {*own, *_OPTION_KEYS, *LAYOUT_KEYS, "model"}:
            raise unknown("keyword", name, [*own, *_OPTION_KEYS, *LAYOUT_KEYS, "model"])
        flags = cls(**{name: value for name, value in keywords.items() if name in own})
        given = {name: value for name, value in keywords.items() if value is not None}
        options = {name: value for name, value in given.items() if name in _OPTION_KEYS}
        layout = {key: given[key] for key in LAYOUT_KEYS if key in given and key not in options}
        actor = {"actor": given["model"]} if "model" in given else {}
        return replace(
            flags,
            models={**flags.models, **actor},
            options={**flags.options, **options},
            layout=flags.layout | Pin(**layout),
        )

    @property
    def all_pins(self) -> dict[str, Pin]:
        """The pins, with `layout` among those for every call."""
        common = self.pins.get("*", Pin()) | self.layout
        return {**self.pins, "*": common} if common.given else dict(self.pins)

    def refuse_arguments(self, kind: str) -> None:
        """Refuse a script's arguments for another kind of job, which would ignore them."""
        if self.arguments:
            raise InputError(
                f"the words after -- are a script's arguments, and this job is {kind}",
                remedy="Give a setting as KEY=VALUE before any --, or use a flag such as --tp.",
            )

    def model(self, role: str) -> Model | None:
        value = self.models.get(role)
        return resolve_model(value) if isinstance(value, str) else value

    def stated_device(self) -> Device | None:
        if not isinstance(self.device, str):
            return self.device
        return find_device(self.device, known=self.profile.devices if self.profile else None)

    def on_cluster(self, cluster: Cluster) -> Cluster:
        device = self.stated_device() or cluster.device
        if device != cluster.device:
            cluster = replace(cluster, device=device, gpus_per_node=device.gpus_per_node)
        keys = ("gpus", "gpus_per_node", "network_gbps", "host_memory_bytes")
        return replace(cluster, **{key: value for key in keys if (value := getattr(self, key))})

    def with_options(self, job: Job) -> Job:
        """Return the job with the flags' sizes and options."""
        batch = {name: value for name, value in self.options.items() if name in _BATCH_KEYS}
        options = {name: value for name, value in self.options.items() if name not in batch}
        if "global_batch" in batch:
            batch["per_gpu"] = None
        if options.get("offload") and job.flow in ("train", "sft"):
            raise InputError(
                f"--offload is for frozen models, and the {job.flow} flow has none",
                remedy="Did you mean --offload-optimizer?",
            )
        return replace(job, batch=replace(job.batch, **batch), **options)

    def on_request(self, request: Request) -> Request:
        """Return a recipe's request with the flags on top. The planner fills in what is open."""
        job, engine = request.job, self.engine.lower()
        if engine and engine != request.engine:
            request = replace(request, engine=engine, settings={}, arguments=())
        profile = self.profile or request.profile
        models = {role: model for role in self.models if (model := self.model(role))}
        pins = {call: job.pins.get(call, Pin()) | pin for call, pin in self.pins.items()}
        job = replace(
            job,
            model=models.pop("actor", job.model),
            models={**job.models, **models},
            cluster=replace(self, profile=profile).on_cluster(job.cluster),
            flow=job.flow if self.flow is None else self.flow,
            pins={**job.pins, **pins},
        )
        flagged = [*self.options, *(["flow"] if self.flow else [])]
        flagged += [key for pin in self.pins.values() for key in pin.given]
        places = {**request.places, **dict.fromkeys(flagged, "the command line")}
        return replace(request, job=self.with_options(job), profile=profile, places=places)
