"""A job as it was read from a user's files, with the evidence for each fact."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError, unknown
from meshwright.cost.rl.engines import rl_traits
from meshwright.engines.shared.rl import GENERATOR
from meshwright.engines.shared.table import find_call, training_call
from meshwright.runs.estimating import Breakdown, break_down, estimate_request, with_totals
from meshwright.runs.planning import Request
from meshwright.runs.rl_estimating import placed_step
from meshwright.spec.flow import Call, Flow
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job, Pin
from meshwright.spec.layout import LAYOUT_KEYS, Layout
from meshwright.spec.placement import Plan
from meshwright.spec.space import Space

if TYPE_CHECKING:
    from meshwright.engines.importers.sheet import SettingSheet, SettingSource
    from meshwright.readers.editing import Change

_LENGTH_DIVISORS = (4, 8)
_SHAPE_KEYS = ("layers", "hidden", "heads", "kv_heads", "ffn", "experts", "vocab")


@dataclass(frozen=True)
class RequestAsWritten(Request):
    """A job that is already as its engine runs it, and so is under none of our exports' rules."""

    space: Space = field(default_factory=Space)

    def prepared(self) -> tuple[Job, Space]:
        return self.job, self.space


@dataclass(frozen=True)
class UserJob:
    """A job as `read_job` found it. `read` holds its settings, and `estimate()` predicts it."""

    request: Request
    place: str
    """Where the job starts, such as `train.sh:40`."""
    sources: Mapping[str, tuple["SettingSource", ...]] = field(default_factory=dict)
    """The settings that decide each fact. Another call's go by names like `actor_generate.tp`."""
    flagged: Sequence[str] = ()
    """The facts that a flag decides."""
    assumed: Mapping[str, str] = field(default_factory=dict)
    """A sentence for each fact that the job does not state, and each setting that is not priced."""
    defaults: Sequence[str] = ()
    """The facts that the job leaves at the engine's default."""
    unread: Sequence[str] = ()
    """What was not understood and might matter to time or memory, each with its place."""
    fault: InputError | None = None
    """Why the engine would not start the job as it is written."""
    switches: Mapping[str, int] = field(default_factory=dict)
    """The traits of the framework that the job's settings replace, for the cost model."""
    written: Pin | None = None
    """For a recipe, the layout that flags give in place of the planner's."""
    sheet: "SettingSheet | None" = None
    """All of the engine's settings. A recipe or a run that we planned has none."""
    reread: Callable[[Sequence["Change"]], "UserJob"] | None = field(default=None, repr=False)

    @property
    def engine(self) -> str:
        return self.request.engine

    @cached_property
    def job(self) -> Job:
        """The job as its engine would run it."""
        return self.request.prepared()[0]

    @cached_property
    def flow(self) -> Flow:
        return build_flow(self.job)

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """Each call's layout. In a recipe, the planner's where the recipe leaves it open."""
        if not isinstance(self.request, RequestAsWritten):
            return {each.call.name: each.layout for each in self.estimate()}
        return {call.name: _layout(self.job.pin(call), call) for call in self.flow.calls}

    @property
    def read(self) -> dict[str, Any]:
        """The job's main facts, as the JSON of `mw estimate` gives them."""
        facts = job_facts(self.engine, self.job, self.layouts)
        if self.fault and facts["gpus"] != self.layouts[training_call(self.flow).name].gpus:
            facts["dp"] = facts["dp"] if len(self.flow.calls) > 1 else None
        reported = self.sheet.reported if self.sheet else {}
        return facts | {key: v for key, v in reported.items() if key not in self.flagged}

    def estimate(
        self,
        *,
        only: str | None = None,
        framework: str | None = None,
        switches: Mapping[str, int] | None = None,
    ) -> list[Breakdown]:
        """Return the time and memory of each call, or of the one named `only`.

        Raises the `fault` of a job that cannot start.
        """
        if self.fault:
            raise self.fault
        if not isinstance(self.request, RequestAsWritten):
            options: dict[str, Any] = {"framework": framework, "switches": switches}
            return estimate_request(self.request, self.written, only=only, **options)
        job, flow, profile, space = self.job, self.flow, self.request.profile, self.request.space
        if only not in (None, *self.layouts):
            raise unknown("call", str(only), self.layouts)
        space = space if framework is None else replace(space, framework=framework)
        is_step = only is None and rl_traits(space.framework, flow.calls[0], job.cluster)
        step = self._step if is_step and framework is None else None
        if is_step and not step:
            step = placed_step(job, flow, self.layouts, space, profile)
        how: dict[str, Any] = {"framework": space.framework, "profile": profile, "rules": ()}
        how |= {"switches": {**self.switches, **(switches or {})}, "headroom": job.headroom}
        found = [
            break_down(call, job.cluster, self.layouts[call.name], **how)
            for call in ((step and step.flow) or flow).calls
            if only in (None, call.name)
        ]
        if step and step.verdict == "does_not_fit" and self.fitting_lengths:
            step = replace(step, verdict="tight")
        return with_totals(found, step) if len(found) > 1 else found

    @cached_property
    def _step(self) -> Plan | None:
        """The step of an RL job as it is written, and None for any other job."""
        request, first = self.request, self.flow.calls[0]
        if not isinstance(request, RequestAsWritten):
            return None
        if not rl_traits(request.space.framework, first, self.job.cluster):
            return None
        return placed_step(self.job, self.flow, self.layouts, request.space, request.profile)

    @cached_property
    def fitting_lengths(self) -> dict[str, int]:
        """Mean lengths at which an RL job fits that does not with the cautious assumed ones.

        Such a job is tight, since its data decides. This is empty for any other job.
        """
        (job, space), generator = self.request.prepared(), find_call(self.flow, GENERATOR)
        overflows = self._step is not None and self._step.verdict == "does_not_fit"
        if not (generator and overflows and has_only_limits(job)):
            return {}
        limits = {"mean_prompt_len": generator.seq_len - generator.response_len}
        limits["mean_response_len"] = generator.response_len
        for divisor in _LENGTH_DIVISORS:
            means: dict[str, Any] = {key: -(-limit // divisor) for key, limit in limits.items()}
            shorter = replace(job, batch=replace(job.batch, **means))
            flow = build_flow(shorter)
            step = placed_step(shorter, flow, self.layouts, space, self.request.profile)
            if step.verdict != "does_not_fit":
                return means
        return {}

    def with_settings(self, changes: Sequence["Change"]) -> "UserJob":
        """Return the job as it would be read after these changes, without touching a file."""
        if self.reread is None:
            raise InputError(f"{self.place} has no settings of an engine to change")
        return self.reread(changes)


def has_only_limits(job: Job) -> bool:
    """Return whether nothing says how long the job's sequences are, except at the most."""
    return not any(v for key, v in vars(job.batch).items() if "mean_" in key or "quantiles" in key)


def _layout(pin: Pin, call: Call) -> Layout:
    """Return a call's layout. Without a limit, a generator takes its whole share at once."""
    keys = {key: value for key, value in pin.given.items() if key in LAYOUT_KEYS}
    return Layout(**{"micro_batch": -(-call.global_batch // (pin.dp or 1)), **keys})


def job_facts(engine: str, job: Job, layouts: Mapping[str, Layout]) -> dict[str, Any]:
    """Return a job's main facts under flat keys. Those of a layout are the training call's."""
    flow = build_flow(job)
    main, generator = training_call(flow), find_call(flow, GENERATOR)
    facts: dict[str, Any] = {"engine": engine or None, "flow": flow.name, "model": main.model.name}
    facts |= {key: getattr(main.model, key) for key in _SHAPE_KEYS}
    facts |= {"device": job.cluster.device.name, "gpus": job.cluster.gpus}
    facts |= {"gpus_per_node": min(job.cluster.gpus_per_node, job.cluster.gpus)}
    facts |= {"dtype": main.dtype, "lora_rank": main.lora_rank, "seq_len": main.seq_len}
    facts |= {"global_batch": flow.prompts}
    if layout := layouts.get(main.name):
        keys = ("dp", "tp", "pp", "vpp", "cp", "ep", "zero", "fsdp_group", "recompute")
        facts |= {key: getattr(layout, key) for key in keys}
        # DPO counts pairs, and a token budget takes the place of a micro-batch.
        per_sample = main.global_batch // (flow.prompts * flow.samples_per_prompt)
        facts["micro_batch"] = None if main.token_budget else layout.micro_batch // per_sample
    facts["token_budget"] = main.token_budget
    facts["has_reference"] = any(call.weights == "reference" for call in flow.calls)
    facts["has_critic"] = any(call.weights == "critic" for call in flow.calls)
    if not generator:
        return facts
    facts |= {"samples_per_prompt": flow.samples_per_prompt, "minibatches": main.minibatches}
    facts |= {"prompt_len": main.seq_len - main.response_len, "response_len": main.response_len}
    if server := layouts.get(generator.name):
        first_gpu = job.pin(generator).first_gpu
        is_shared = layout is not None and layout.gpus + server.gpus > job.cluster.gpus
        facts["colocated"] = (
            is_shared if first_gpu is None else first_gpu == (job.pin(main).first_gpu or 0)
        )
        facts["rollout_gpus"] = server.gpus
        facts["rollout_tp"] = max(server.tp, server.ep) * server.pp
    return facts
