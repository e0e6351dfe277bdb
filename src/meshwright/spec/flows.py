"""The built-in flows, and how a job's flow becomes calls with sizes and dependencies."""

from collections.abc import Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from math import lcm
from typing import Any

from meshwright.base.errors import InputError, nearest, unknown
from meshwright.spec.declaration import JobError, check_options, options_of
from meshwright.spec.flow import MAX_CALLS, Call, Flow
from meshwright.spec.job import Batch, Job, WrittenCall
from meshwright.spec.options import CallOptions, CallSizes
from meshwright.spec.regimes import ASYNCHRONOUS, check_regime, refuse_rl_options, stated_regime

OUTSIDE_DATA = ("prompts", "data")
_GENERATED_LENGTHS = (
    "mean_response_len",
    "mean_prompt_len",
    "response_quantiles",
    "prompt_quantiles",
)

_GENERATE = WrittenCall("actor_generate", "generate", reads=("prompts",), writes=("samples",))


def _score(name: str, model: str, reads: str, writes: str, each: int | None = None) -> WrittenCall:
    return WrittenCall(
        name,
        "inference",
        model,
        reads=(reads,),
        writes=(writes,),
        scalar_head=model != "reference",
        sequences_per_prompt=each,
    )


_SAMPLE = (
    _GENERATE,
    _score("reward_score", "reward", "samples", "rewards"),
    _score("reference_score", "reference", "samples", "reference_logprobs"),
)
_SCORED = ("samples", "rewards", "reference_logprobs")
_SYNCHRONOUS: dict[str, tuple[WrittenCall, ...]] = {
    "train": (WrittenCall("train", "train", reads=("data",)),),
    "sft": (WrittenCall("train", "train", reads=("data",)),),
    "dpo": (
        _score("reference_score", "reference", "data", "reference_logprobs", each=2),
        WrittenCall(
            "actor_train", "train", reads=("data", "reference_logprobs"), sequences_per_prompt=2
        ),
    ),
    "grpo": (*_SAMPLE, WrittenCall("actor_train", "train", reads=_SCORED)),
    "ppo": (
        *_SAMPLE,
        _score("critic_score", "critic", "samples", "values"),
        WrittenCall("actor_train", "train", reads=(*_SCORED, "values")),
        WrittenCall("critic_train", "train", "critic", (*_SCORED, "values"), scalar_head=True),
    ),
    "remax": (
        replace(_GENERATE, name="sample_generate"),
        replace(_GENERATE, name="greedy_generate", writes=("greedy",), sequences_per_prompt=1),
        _score("sample_score", "reward", "samples", "rewards"),
        _score("greedy_score", "reward", "greedy", "baselines", each=1),
        WrittenCall("actor_train", "train", reads=("samples", "rewards", "baselines")),
    ),
}


def _one_step_off_policy(calls: tuple[WrittenCall, ...]) -> tuple[WrittenCall, ...]:
    """Make a flow asynchronous: all but generation and rewards use the last iteration's samples."""
    sampling = [call for call in calls if call.kind == "generate" or call.model == "reward"]
    stale = {key for call in sampling for key in call.writes}
    return tuple(
        call
        if call in sampling
        else replace(
            call,
            reads=tuple(key for key in call.reads if key not in stale),
            reads_previous=tuple(key for key in call.reads if key in stale),
        )
        for call in calls
    )


FLOWS = _SYNCHRONOUS | {
    f"async-{name}": _one_step_off_policy(_SYNCHRONOUS[name]) for name in ("grpo", "ppo", "remax")
}


def build_flow(job: Job) -> Flow:
    """Return the job's calls, with every size that it left open filled in."""
    name = job.flow.lower() if isinstance(job.flow, str) else "custom"
    if isinstance(job.flow, str) and name not in FLOWS:
        raise unknown("flow", job.flow, FLOWS)
    check_options(job, "plan")
    check_options(job.batch, "batch")
    job.cluster.device.check_dtype(job.dtype)
    as_written = FLOWS[name] if isinstance(job.flow, str) else job.flow
    is_rl = {"generate", "train"} <= {call.kind for call in as_written}
    if not is_rl:
        refuse_rl_options(job, name)
    check_regime(job, name, job.cluster.gpus)
    if stated_regime(job, False) in ASYNCHRONOUS and f"async-{name}" in FLOWS:
        name = f"async-{name}"
        as_written = FLOWS[name]
    written = _without(as_written, job.without)
    _check_names(written, job)
    writers = _writers(written)
    trainers = _trainers(written)
    batch = _filled_batch(job, name, written)
    calls = {call.name: _build_call(call, job, batch, call.model in trainers) for call in written}
    policies = [call for call in calls.values() if call.kind == "train" and not call.scalar_head]
    bases = [call.model for call in policies if call.lora_rank]
    for call in written:
        frozen_policy = call.model not in trainers and not calls[call.name].scalar_head
        trainer = trainers.get(call.model) if call.kind != "train" else None
        previous = [writers[key] for key in call.reads_previous if key in writers]
        calls[call.name] = replace(
            calls[call.name],
            after=tuple(dict.fromkeys(writers[key] for key in call.reads if key in writers)),
            after_previous=tuple(dict.fromkeys([*previous, trainer] if trainer else previous)),
            weights_from=trainer,
            in_rl_step=is_rl,
            assumes_lengths=any(each.kind == "generate" for each in written),
            actor_has_adapters=is_rl and bool(job.lora_rank) and call.model not in trainers,
            is_lora_base=frozen_policy
            and call.kind == "inference"
            and calls[call.name].model in bases,
            regime=stated_regime(job, name.startswith("async-")),
        )
    order = dependency_order({call.name: call.after for call in calls.values()})
    ordered = tuple(calls[name] for name in order)
    for each in ordered:
        each.check()
    return Flow(name, ordered, batch.samples_per_prompt or 1, batch.global_batch or 0)


def dependency_order(after: dict[str, tuple[str, ...]]) -> list[str]:
    """Return the names in their written order, except that each follows those it waits for."""
    try:
        TopologicalSorter(after).prepare()
    except CycleError as error:
        raise InputError(
            f"the calls wait for each other in a cycle: {' -> '.join(error.args[1])}",
            remedy="Break it, or let one of them wait for the previous iteration instead.",
        ) from None
    order: list[str] = []
    while len(order) < len(after):
        order.append(next(n for n in after if n not in order and set(after[n]) <= set(order)))
    return order


def _without(calls: Sequence[WrittenCall], models: tuple[str, ...]) -> list[WrittenCall]:
    # What a dropped call read stays a dependency: ReMax still waits for its greedy samples.
    instead = {key: call.reads for call in calls if call.model in models for key in call.writes}

    def kept(keys: tuple[str, ...]) -> tuple[str, ...]:
        each = (instead.get(key, (key,)) for key in keys)
        return tuple(dict.fromkeys(key for keys in each for key in keys))

    return [
        replace(call, reads=kept(call.reads), reads_previous=kept(call.reads_previous))
        for call in calls
        if call.model not in models
    ]


def _check_names(calls: list[WrittenCall], job: Job) -> None:
    if not 1 <= len(calls) <= MAX_CALLS:
        raise InputError(f"a flow has 1 to {MAX_CALLS} calls, and this one has {len(calls)}")
    names = [call.name for call in calls]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"two calls are named {name!r}", remedy="Rename one.")
    used = dict.fromkeys(call.model for call in calls)
    for model in job.models:
        if model not in used:
            raise JobError(
                ("models", model), f"no call uses the model {model!r}", remedy=nearest(model, used)
            )
    for name in job.pins:
        if name not in (*names, "*"):
            raise JobError(
                ("plan", "pins", name),
                f"the pin {name!r} names no call",
                remedy=nearest(name, names),
            )


def _writers(calls: list[WrittenCall]) -> dict[str, str]:
    """Return the name of the call that writes each data key."""
    writers: dict[str, str] = {}
    for call in calls:
        for key in call.writes:
            if writers.setdefault(key, call.name) != call.name:
                raise InputError(
                    f"both {writers[key]} and {call.name} write {key!r}",
                    remedy="Give each its own key.",
                )
    for call in calls:
        for key in (*call.reads, *call.reads_previous):
            if key not in writers and key not in OUTSIDE_DATA:
                raise InputError(
                    f"{call.name} reads {key!r}, which no call writes",
                    remedy=nearest(key, (*writers, *OUTSIDE_DATA)),
                )
    return writers


def _trainers(calls: list[WrittenCall]) -> dict[str, str]:
    """Return the name of the call that trains each trained model."""
    trainers: dict[str, str] = {}
    for call in calls:
        if call.kind == "train" and trainers.setdefault(call.model, call.name) != call.name:
            raise InputError(
                f"both {trainers[call.model]} and {call.name} train the model {call.model!r}",
                remedy="One call holds a model's optimizer; use `minibatches` for more steps.",
            )
    return trainers


def _filled_batch(job: Job, flow: str, calls: list[WrittenCall]) -> Batch:
    batch = job.batch
    if batch.global_batch and batch.per_gpu:
        raise JobError(("batch",), "the batch is given both in all and per GPU", remedy="Keep one.")
    generates = any(call.kind == "generate" for call in calls)
    if generates:
        if batch.mean_seq_len:
            raise JobError(
                ("batch", "mean_seq_len"),
                f"mean_seq_len is set, but the {flow} flow generates its sequences",
                remedy="Give mean_prompt_len and mean_response_len.",
            )
        batch = _response_lengths(batch)
    else:
        for key in (*_GENERATED_LENGTHS, "samples_per_prompt"):
            if getattr(batch, key):
                raise JobError(
                    ("batch", key), f"{key} is set, but the {flow} flow generates nothing"
                )
        batch = _sequence_length(batch, job, flow)
    samples = batch.samples_per_prompt or (8 if flow.endswith("grpo") else 1)
    gpus = job.cluster.gpus
    # Enough sequences per GPU to fill a pipeline, in a batch that every dp of the cluster divides.
    usual = 1 if job.cluster.device.vendor == "cpu" else 8 if generates else 4
    sequences = lcm(gpus * lcm(usual, batch.minibatches), samples)
    prompts = batch.global_batch or (batch.per_gpu or 0) * gpus or sequences // samples
    return replace(batch, global_batch=prompts, samples_per_prompt=samples)


def _response_lengths(batch: Batch) -> Batch:
    total, prompt, response = batch.seq_len, batch.prompt_len, batch.response_len
    if total:
        response = response or (total - prompt if prompt else total // 2)
        prompt = prompt or total - response
        if min(prompt, response) < 1 or prompt + response != total:
            raise JobError(
                ("batch", "seq_len"),
                f"a prompt of {prompt} and a response of {response} tokens do not make "
                f"seq_len {total}",
                remedy="Give prompt_len and response_len alone; seq_len is their sum.",
            )
    prompt, response = prompt or 1024, response or 1024
    return replace(batch, seq_len=prompt + response, prompt_len=prompt, response_len=response)


def _sequence_length(batch: Batch, job: Job, flow: str) -> Batch:
    if batch.prompt_len or batch.response_len:
        return _response_lengths(batch)
    usual = job.model.fixed_seq_len or job.model.positions or (4096 if flow == "train" else 2048)
    return replace(batch, seq_len=batch.seq_len or usual)


def _build_call(call: WrittenCall, job: Job, batch: Batch, trained: bool) -> Call:
    each = call.sequences_per_prompt or batch.samples_per_prompt or 1
    model = job.models.get(call.model, job.model)
    if call.kind == "generate" and model.fixed_seq_len:
        raise InputError(f"{call.name} generates text, and {model.name} is an image classifier")
    if call.kind == "generate" and model.labels:
        raise InputError(
            f"{call.name} generates text, and {model.name} is a classifier",
            remedy="Use it as the reward model or the critic, and a language model as the actor.",
        )
    if each < 1:
        raise InputError(f"{call.name} has {each} sequences per prompt")
    return Call(
        name=call.name,
        kind=call.kind,
        model=model,
        global_batch=(batch.global_batch or 0) * each,
        seq_len=batch.seq_len or 0,
        response_len=batch.response_len or 0,
        weights=call.model,
        scalar_head=call.scalar_head,
        reads=(*call.reads, *call.reads_previous),
        writes=call.writes,
        samples_per_prompt=each if batch.response_len else 1,
        **_options_for(call, job, trained),
    )


def _options_for(call: WrittenCall, job: Job, trained: bool) -> dict[str, Any]:
    """Return the job's options that apply to a call, given whether the flow trains its model."""
    values = {
        option.name: getattr(source, option.name)
        for owner, source in ((CallOptions, job), (CallSizes, job.batch))
        for option in options_of(owner)
        if call.kind in option.kinds and (trained or not option.trained_models_only)
    }
    values["dtype"] = job.dtype or job.cluster.device.default_dtype
    optimizer_on_host = job.offload_optimizer or job.offload_parameters
    values["offload"] = optimizer_on_host if call.kind == "train" else job.offload and not trained
    return values
