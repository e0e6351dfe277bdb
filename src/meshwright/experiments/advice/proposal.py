"""One state of the knobs as changes to the user's settings, checked by reading the job again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.cost.layouts import Ints
from meshwright.engines.knobs.base import Choice, Knob
from meshwright.engines.knobs.changes import change_for
from meshwright.engines.shared.checked_plan import CheckedPlan
from meshwright.engines.shared.table import PlannedCall, training_call
from meshwright.experiments.advice.pricing import KnobPricer
from meshwright.experiments.advice.reasons import reason_for, reason_for_following
from meshwright.readers.editing import Change
from meshwright.readers.settings import Setting
from meshwright.runs.user_jobs.user_job import UserJob
from meshwright.spec.layout import LAYOUT_KEYS, RECOMPUTE

_KEPT_FACTS = (
    *("flow", "model", "layers", "hidden", "gpus", "dtype", "lora_rank", "seq_len", "global_batch"),
    *(
        "samples_per_prompt",
        "minibatches",
        "response_len",
        "has_reference",
        "has_critic",
        "colocated",
    ),
)


@dataclass(frozen=True)
class Proposal:
    """The changes that one state takes, each with its reason."""

    planned: PlannedCall
    knobs: list[Knob]
    """The knobs that are turned."""
    changes: list[Change]
    reasons: list[str]
    replaced: list[Setting | None]
    """The setting that each change replaces. None where it adds one."""


def position(planned: CheckedPlan, knob: Knob) -> Any:
    """Return the value that a plan has for a knob, such that more is larger."""
    call = planned.flow.call(knob.calls[0])
    x = planned.layout(call)
    if knob.key == "recompute":
        return RECOMPUTE.index(x.recompute), x.recompute_layers or call.model.layers
    if knob.key == "fsdp_group":
        return x.fsdp_group or x.dp * x.cp
    if knob.key == "rollout_gpus":
        return planned.cluster.gpus - x.gpus
    if knob.key in LAYOUT_KEYS:
        return getattr(x, knob.key)
    if not hasattr(call, knob.key.removesuffix("_optimizer")):
        return None  # A switch of the cost model, which no plan holds.
    name = "offload" if knob.key == "offload_optimizer" else knob.key
    calls = planned.flow.calls if name == "cuda_graphs" else [call]
    return min(getattr(each, name) or 0 for each in calls)


def is_taken(planned: CheckedPlan, knob: Knob, choice: Choice, switches: Mapping[str, int]) -> bool:
    """Return whether a plan with these switches of the cost model has one of a knob's choices."""
    if knob.key in LAYOUT_KEYS:
        x = planned.layout(planned.flow.call(knob.calls[0]))
        return all(getattr(x, key) == value for key, value in choice.items() if key in LAYOUT_KEYS)
    found = position(planned, knob)
    return bool((switches.get(knob.key) if found is None else found) == choice[knob.key])


def propose(pricer: KnobPricer, state: Ints) -> Proposal:
    engine, planned = pricer.engine, pricer.planned(state)
    main = PlannedCall(planned, training_call(planned.flow), engine.sheet.values, Path())
    turned = [knob for knob, index in zip(pricer.knobs, state.tolist(), strict=True) if index]
    turned.sort(key=lambda knob: knob.key == "micro_batch")  # Its accumulation steps come next.
    proposal = Proposal(main, turned, [], [], [])

    def settings() -> Iterator[tuple[str, Any, str]]:
        for knob in turned:
            call = planned.flow.call(knob.calls[0])
            old, new = position(engine.now, knob), position(planned, knob)
            reason = reason_for(knob.key, old, new, call.kind == "generate")
            yield from ((k, v, reason) for k, v in knob.write(main.for_call(call)).items())
        yield from ((k, v, reason_for_following(k)) for k, v in engine.following(main).items())

    names = set()
    for name, value, reason in settings():
        if name not in names and (change := change_for(engine, name, value)):
            names.add(name)
            proposal.changes.append(change)
            proposal.reasons.append(reason)
            source = engine.source(name)
            proposal.replaced.append(source.setting if source else None)
    return proposal


def read_back(user_job: UserJob, proposal: Proposal) -> UserJob | None:
    """Return the job with the changes, if it starts and does the same work as before."""
    try:
        changed = user_job.with_settings(proposal.changes)
    except InputError:
        return None
    before, after = user_job.read, changed.read
    is_same = all(before.get(key) == after.get(key) for key in _KEPT_FACTS)
    return changed if is_same and not changed.fault else None
