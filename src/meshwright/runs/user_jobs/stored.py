"""The job of a recipe or of a run: the one that we plan, or the one that its command starts."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from meshwright.base.errors import InputError
from meshwright.base.launch import load_launch, show_late
from meshwright.base.rundir import RunDir, find_run
from meshwright.engines.shared.table import training_call
from meshwright.runs.planning import main_request
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.user_job import RequestAsWritten, UserJob
from meshwright.spec.declaration import options_of
from meshwright.spec.flows import FLOWS
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.options import CallOptions, CallSizes
from meshwright.spec.placement import Plan
from meshwright.spec.space import Space

if TYPE_CHECKING:
    from meshwright.recipe.load import Resolved

CommandReader = Callable[[Sequence[str], JobFlags, Path], UserJob]


def read_recipe_job(path: Path, flags: JobFlags, read_command: CommandReader) -> UserJob:
    from meshwright.recipe.load import load_recipe

    resolved = load_recipe(path, tuple(flags.overrides))
    assumed = {}
    try:
        if found := _job_of_command_role(resolved, replace(flags, overrides=()), read_command):
            return found
    except InputError as error:
        if not resolved.recipe.model:
            raise
        assumed["command"] = (
            f"The role's command was not read, so this is the recipe's job: {error}"
        )
    flags.refuse_arguments("planned from a recipe")
    request = flags.on_request(main_request(resolved))
    return UserJob(request, str(path), assumed=assumed, written=flags.layout)


def _job_of_command_role(
    resolved: "Resolved", flags: JobFlags, read_command: CommandReader
) -> UserJob | None:
    """Return the job that the main role's command starts, unless the recipe plans that role."""
    from meshwright.compile import jobs
    from meshwright.compile.split import split_devices
    from meshwright.recipe.findings import Findings

    name = jobs.main_role(resolved)
    role = resolved.recipe.roles[name] if name else None
    if not (name and role) or role.engine != "command" or role.layout:
        return None
    if flags.engine and resolved.recipe.model:
        return None
    split = split_devices(resolved, Findings(), rehearsal=True)
    resolved = resolved.filled(jobs.size_values(resolved, split)).without_a_run()
    recipe, role = resolved.recipe, resolved.recipe.roles[name]
    cluster = split.cluster(
        split.role(name), recipe.cluster.network_gbps, recipe.cluster.host_memory
    )
    models = {"actor": jobs.recipe_model(resolved, "model")} if recipe.model else {}
    own = replace(
        flags,
        models={**models, **flags.models},
        device=flags.device or cluster.device,
        gpus=flags.gpus or cluster.gpus,
        gpus_per_node=flags.gpus_per_node or (None if flags.device else cluster.gpus_per_node),
        network_gbps=flags.network_gbps or cluster.network_gbps,
        host_memory_bytes=flags.host_memory_bytes or cluster.host_memory_bytes,
        profile=flags.profile or jobs.load_recipe_profile(resolved),
        env={**os.environ, "NNODES": str(cluster.nodes), **recipe.env, **role.env},
    )
    return read_command([show_late(word) for word in role.run], own, resolved.folder)


def read_run(
    name: Path,
    flags: JobFlags,
    read_command: CommandReader,
    read_log: Callable[[Path, JobFlags], UserJob],
) -> UserJob:
    """Return the job of a run: from its plan, or else from its command, or else from its log."""
    try:
        run = find_run(name)
    except InputError:
        remedy = "A model goes after --model, and KEY=VALUE after a job."
        raise InputError(
            "no such recipe, script, config, log or run", file=name, remedy=remedy
        ) from None
    if run.plan.is_file():
        return _planned_job(run, flags)
    launch = load_launch(run.launch)
    role = max(launch.roles, key=lambda each: (each.gpus, not each.service))
    flags = replace(
        flags,
        gpus=flags.gpus or role.gpus or None,
        gpus_per_node=flags.gpus_per_node or launch.gpus_per_node,
        env={name: show_late(value) for name, value in {**launch.env, **role.env}.items()},
    )
    try:
        return read_command([show_late(word) for word in role.argv], flags, Path(launch.cwd))
    except InputError as error:
        logs = [attempt.log(role.name, 0) for attempt in run.attempts()]
        try:
            return read_log(next(log for log in reversed(logs) if log.is_file()), flags)
        except (InputError, StopIteration):
            raise error from None


def _planned_job(run: RunDir, flags: JobFlags) -> UserJob:
    from meshwright.engines import find_engine
    from meshwright.runs.user_jobs.on_top import with_flags
    from meshwright.spec.flows import build_flow
    from meshwright.spec.plan_file import load_plan

    flags.refuse_arguments("a planned run")
    if flags.overrides:
        remedy = "Give a flag such as --tp, or estimate the run's recipe."
        raise InputError("KEY=VALUE does not change a run's plan", file=run.plan, remedy=remedy)
    plan = load_plan(run.plan)
    job = _job_of_plan(plan, run)
    framework = find_engine(plan.engine or "command").space(build_flow(job), job.cluster).framework
    models = {role: model for role in flags.models if (model := flags.model(role))}
    cluster = replace(flags.on_cluster(job.cluster), gpus=job.cluster.gpus)
    job = replace(job, model=models.pop("actor", job.model), cluster=cluster)
    job = with_flags(replace(job, models={**job.models, **models}), flags, scales=True)
    space = Space(plan.engine, framework, partial_recompute=True)
    request = RequestAsWritten(job, plan.engine, profile=flags.profile, space=space)
    return UserJob(request, str(run.plan))


def _job_of_plan(plan: Plan, run: RunDir) -> Job:
    """Return the job whose calls are the plan's, each pinned to its placement."""
    if not (plan.flow and plan.cluster and plan.flow.name in FLOWS):
        remedy = "Estimate the run's recipe instead."
        raise InputError("the run has no built-in flow", file=run.plan, remedy=remedy)
    flow, main = plan.flow, training_call(plan.flow)
    generates = any(call.kind == "generate" for call in flow.calls)

    def stated(owner: type) -> dict[str, object]:
        calls = (main, *flow.calls)
        values = ((o, getattr(call, o.name)) for call in calls[::-1] for o in options_of(owner))
        return {o.name: value for o, value in values if value != o.default}

    lengths = {"response_len": main.response_len, "samples_per_prompt": flow.samples_per_prompt}
    sizes = stated(CallSizes) | (lengths if generates else {}) | {"seq_len": main.seq_len}
    options = stated(CallOptions) | {"offload_optimizer": main.offload}
    options["offload"] = any(call.offload for call in flow.calls if call.kind != "train")
    roles = {call.weights: call.model for call in flow.calls}
    return Job(
        main.model,
        plan.cluster,
        flow.name,
        models={role: model for role, model in roles.items() if model != main.model},
        batch=replace(Batch(flow.prompts), **sizes),  # type: ignore[arg-type]
        pins={
            name: Pin(**vars(each.layout), first_gpu=each.first_gpu, gpus=each.layout.gpus)
            for name, each in plan.calls.items()
        },
        without=tuple(role for role in ("reward", "reference") if role not in roles),
        **options,  # type: ignore[arg-type]
    )
