"""From a recipe to the planner's job, and to each role's plan."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError, MeshwrightError, unknown
from meshwright.base.units import format_bytes
from meshwright.compile.split import DeviceSplit, split_devices
from meshwright.engines import Engine, Role, SettingError, find_engine
from meshwright.recipe.findings import Findings, placed
from meshwright.recipe.interpolation import marks
from meshwright.recipe.load import Resolved
from meshwright.recipe.tree import Map, find
from meshwright.spec.declaration import JobError, values_of
from meshwright.spec.flows import FLOWS
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.options import JobOptions
from meshwright.spec.regimes import usual_flow

if TYPE_CHECKING:
    from meshwright.spec.model import Model
    from meshwright.spec.placement import Plan
    from meshwright.spec.profile import Profile


def main_role(resolved: Resolved) -> str | None:
    """Return the role to report on, preferring one with GPUs, then with a plan, then no service."""
    roles = resolved.recipe.roles
    ranked = {
        name: (role.gpus == 0, role.engine == "command" and not role.layout, role.service)
        for name, role in roles.items()
    }
    return min(ranked, key=ranked.__getitem__, default=None)


def size_values(resolved: Resolved, split: DeviceSplit | None = None) -> dict[str, str]:
    """Return the values of references to sizes, such as `${cluster.gpus}`."""
    split = split or split_devices(resolved, Findings(), rehearsal=True)
    values: dict[str, object] = {
        "cluster.nodes": split.nodes,
        "cluster.gpus_per_node": split.gpus_per_node,
        "cluster.gpus": split.nodes * split.gpus_per_node,
    }
    if "cluster.device" in resolved.late:
        values["cluster.device"] = split.device.name
    for name in resolved.recipe.roles:
        values[f"roles.{name}.gpus"] = len(split.role(name))
        values[f"roles.{name}.nodes"] = split.nodes_of(split.role(name))
    if per_gpu := resolved.recipe.batch.per_gpu:
        values["batch.global_batch"] = per_gpu * len(_devices_of(split, main_role(resolved)))
    return {name: str(value) for name, value in values.items()}


def _devices_of(split: DeviceSplit, role: str | None) -> range:
    return split.role(role) if role else range(split.nodes * split.gpus_per_node)


def role_engine(resolved: Resolved, name: str) -> Engine:
    """Return a role's engine. An error points at the recipe's line."""
    role = resolved.recipe.roles[name]
    try:
        return find_engine(role.engine).configured(role.settings)
    except SettingError as error:
        raise placed(error, resolved.origin("roles", name, *error.key)) from None
    except InputError as error:
        raise placed(error, resolved.origin("roles", name, "engine")) from None


def recipe_model(resolved: Resolved, *key: str) -> Model:
    """Return the model written at `key`: `model`, or `models` and a name."""
    from meshwright.spec.catalogue import resolve_model

    recipe, origin = resolved.recipe, resolved.origin(*key)
    value: Any = recipe.models[key[1]] if key[1:] else recipe.model
    if not value:
        raise origin.error("the recipe names no `model`", "Add one, such as `model: llama-3-8b`.")
    written = value.get("base", "") if isinstance(value, dict) else value
    if isinstance(written, str) and marks(written):
        from meshwright.assets.staging import with_config_only

        written = with_config_only(resolved, written, origin)
        value = value | {"base": written} if isinstance(value, dict) else written
    try:
        return resolve_model(value, origin.folder)
    except InputError as error:
        raise placed(error, origin) from None


def load_recipe_profile(resolved: Resolved) -> Profile | None:
    if not resolved.recipe.profile:
        return None
    from meshwright.spec.profile import load_profile

    return load_profile(resolved.path(resolved.recipe.profile, "profile"))


def role_job(resolved: Resolved, split: DeviceSplit, name: str | None, engine: Engine) -> Job:
    """Return the job of one role on its own GPUs or, given none, of the whole cluster."""
    recipe, options = resolved.recipe, resolved.recipe.plan
    role = recipe.roles[name] if name else None
    if name and not split.role(name):
        raise resolved.origin("roles", name, "gpus").error(f"{name} is planned, so it needs GPUs")
    if isinstance(recipe.flow, str) and recipe.flow and recipe.flow.lower() not in FLOWS:
        raise placed(unknown("flow", recipe.flow, FLOWS), resolved.origin("flow"))
    pins, stated = dict(options.pins), values_of(JobOptions, options)
    if role and role.layout:
        pins["*"] = pins.get("*", Pin()) | role.layout
    return Job(
        model=recipe_model(resolved, "model"),
        cluster=split.cluster(
            _devices_of(split, name), recipe.cluster.network_gbps, recipe.cluster.host_memory
        ),
        flow=recipe.flow or usual_flow(engine.flows, stated["regime"], stated["staleness"]),
        models={key: recipe_model(resolved, "models", key) for key in recipe.models},
        batch=_batch_of(resolved),
        pins=pins,
        all_gpus=role is not None,
        **stated,
    )


def _batch_of(resolved: Resolved) -> Batch:
    """Return the recipe's batch, with the lengths that it leaves to `plan.lengths_from`."""
    batch, source = resolved.recipe.batch, resolved.recipe.plan.lengths_from
    if not source:
        return batch
    from meshwright.measure.logged_lengths import logged_lengths

    try:
        logged: dict[str, Any] = logged_lengths(resolved.path(source, "plan", "lengths_from"))
    except InputError as error:
        origin = resolved.origin("plan", "lengths_from")
        raise origin.error(f"{source}: {error.message}", error.remedy) from None
    return replace(batch, **{key: v for key, v in logged.items() if not getattr(batch, key)})


def role_settings(resolved: Resolved, name: str) -> Role:
    """Return what the user gave a role's engine: its settings and its arguments."""
    section, source = resolved.recipe.roles[name], resolved.source
    args = source.args if source.role in (None, name) else ()
    return Role(name, section.run, args, section.per, section.settings, workdir=resolved.folder)


def job_places(resolved: Resolved, name: str) -> dict[str, str]:
    """Return the file and line of each key of a role's job that the recipe writes."""
    sections = [("batch",), ("plan",), ("plan", "pins", "*"), ("roles", name, "layout")]
    sections += [("plan", "pins", call) for call in resolved.recipe.plan.pins]
    places = {key: str(resolved.origin(key)) for key in ("flow", "model") if key in resolved.tree}
    for section in sections:
        if isinstance(written := find(resolved.tree, section), Map):
            places |= {key: str(resolved.origin(*section, key)) for key in written}
    return places


def plan_role(
    resolved: Resolved, split: DeviceSplit, name: str, engine: Engine, findings: Findings
) -> Plan:
    """Return a role's plan, with a warning in `findings` if its memory is in doubt."""
    from meshwright.plan.planner import plan_job, plan_oversized

    job, options = role_job(resolved, split, name, engine), resolved.recipe.plan
    try:
        job, space = engine.apply_settings(
            job, role_settings(resolved, name), job_places(resolved, name)
        )
    except JobError as error:
        raise placed(error, resolved.origin(*error.key)) from None
    except SettingError:
        raise
    except InputError:
        _check_flow(resolved, engine.prepare(job, resolved.recipe.roles[name].settings))
        raise
    profile = load_recipe_profile(resolved)
    try:
        plan = plan_job(job, space=space, profile=profile, time_limit_s=options.time_limit)
    except MeshwrightError as error:
        if isinstance(error, InputError) or options.check_memory:
            raise
        findings.note(f"warning: starting although {error.message}")
        if oversized := plan_oversized(job, space, profile, options.time_limit):
            return oversized
        raise
    if plan.verdict == "tight":
        findings.note(
            f"warning: memory is tight for {name}, which may run out of it: a GPU is predicted to "
            f"hold {format_bytes(plan.fullest_bytes)} of {format_bytes(plan.memory_bytes)}"
        )
    return plan


def _check_flow(resolved: Resolved, job: Job) -> None:
    """Refuse a job whose flow is at fault, pointing at the flow's line."""
    from meshwright.spec.flows import build_flow

    try:
        build_flow(job)
    except InputError as error:
        raise placed(error, resolved.origin("flow")) from None


def plan_values(name: str, plan: Plan, *, main: bool) -> dict[str, str]:
    """Return the values of references to a role's plan, such as `${roles.NAME.layout.tp}`."""
    calls = plan.flow.calls if plan.flow else ()
    call = next((call for call in calls if call.kind == "train"), calls[0])
    layout = vars(plan.calls[call.name].layout)
    values = {f"roles.{name}.layout.{key}": str(value) for key, value in layout.items()}
    if main and plan.flow:
        values["batch.global_batch"] = str(plan.flow.prompts)
    return values


def check_model_name(resolved: Resolved) -> None:
    """Refuse a misspelt model even if no plan needs it, unless that would take a download."""
    model = resolved.recipe.model
    if isinstance(model, str) and any(c in model for c in "/\0"):
        return
    if model and not resolved.has_model_layer:
        recipe_model(resolved, "model")
