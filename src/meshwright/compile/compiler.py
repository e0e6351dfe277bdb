"""Compiling a recipe into a launch, with every preflight finding. Nothing of the run is written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from meshwright import engines
from meshwright.assets.staged import NotStaged, Staged, placeholder
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import DevicePool, Launch, LaunchRole, Notify, Ready, Target, late
from meshwright.base.rundir import RunDir
from meshwright.compile import jobs
from meshwright.compile.measuring import with_measuring
from meshwright.compile.preflight import check_launch
from meshwright.compile.split import DeviceSplit, split_devices
from meshwright.compile.stages import with_asset_paths, with_stages
from meshwright.compile.variables import job_variables, role_variables
from meshwright.compile.wiring import check_wiring
from meshwright.engines.interface import MissingInput
from meshwright.recipe.findings import Findings, placed
from meshwright.recipe.load import Resolved
from meshwright.recipe.roles import ReadySection
from meshwright.recipe.tree import Map, texts

if TYPE_CHECKING:
    from meshwright.assets.snapshot import CodeSnapshot
    from meshwright.spec.placement import Plan


@dataclass(frozen=True)
class Compiled:
    """A recipe's launch, plans and generated files, from which a run's directory is written."""

    run: RunDir
    launch: Launch
    resolved: Resolved
    """The recipe, with its references to devices, plans and assets filled in."""
    split: DeviceSplit
    plans: Mapping[str, Plan]
    """By role."""
    files: Mapping[Path, str]
    """The text of each file that an engine or an added role needs in the run's directory."""
    notices: tuple[str, ...]
    assets: Mapping[str, Staged] = field(default_factory=dict)
    code: CodeSnapshot | None = None

    @property
    def secrets(self) -> Mapping[str, str]:
        """The secrets that the recipe or its command line sets, which only `submit` may see."""
        return self.resolved.secrets.given

    @property
    def role(self) -> str:
        """The main role: the one whose log and plan are reported."""
        return jobs.main_role(self.resolved) or ""

    @property
    def plan(self) -> Plan | None:
        """The main role's plan."""
        return self.plans.get(self.role)

    def frozen(self, code: CodeSnapshot) -> Compiled:
        """Return the same run, started from a copy of the code."""
        launch = code.applied_to(self.launch, self.resolved.source.inherited)
        return replace(self, launch=launch, code=code)


def compile_recipe(
    resolved: Resolved,
    run: RunDir | None = None,
    *,
    rehearsal: bool = False,
    strict: bool = True,
    assets: Mapping[str, Staged] | None = None,
    also: Callable[[Resolved, Launch, Findings], None] | None = None,
) -> Compiled:
    """Return the launch of a recipe, or raise all that is wrong with it at once.

    In a `rehearsal` (a dry run), a device or program that this machine lacks is only a warning.
    Without `strict`, so is every error that does not prevent a launch from being built. Assets
    that are not among `assets` keep their `${assets.NAME}`. `also` runs the caller's own checks.
    """
    if not resolved.recipe.roles:
        raise resolved.origin("roles").error(
            "the recipe has no `roles`", "Add one: roles: {train: {run: [python, train.py]}}"
        )
    run = run or RunDir.fresh(run_name(resolved))
    findings = Findings(resolved.secrets.redact)
    split = split_devices(resolved, findings, rehearsal=rehearsal)
    check_wiring(resolved, split.vendor, findings, rehearsal=rehearsal)
    resolved = resolved.filled(run_values(run) | jobs.size_values(resolved, split))
    _refuse_unbuilt_model(resolved, assets or {})
    resolved = resolved.filled({f"assets.{n}": str(a.path) for n, a in (assets or {}).items()})
    plans = _plan_roles(resolved, split, findings)
    resolved = _fill_from_plans(resolved, plans, findings)
    files: dict[Path, str] = {}
    roles = [
        role
        for name in resolved.recipe.roles
        if (role := _role(resolved, name, run, split, plans, files, findings))
    ]
    launch = _launch(resolved, split, roles)
    launch = with_asset_paths(launch, resolved, assets or {})
    check_launch(resolved, launch, findings, here=split.here, rehearsal=rehearsal)
    launch = with_stages(launch, resolved, run, assets or {}, files, findings)
    launch = with_measuring(launch, resolved, run, findings, rehearsal=rehearsal)
    if launch.target.kubernetes:
        from meshwright.compile.pods import for_pods

        launch = for_pods(launch, launch.target.kubernetes, resolved, assets or {}, findings)
    if also:
        with findings.at():
            also(resolved, launch, findings)
    if strict or len(roles) < len(resolved.recipe.roles):
        findings.raise_errors()
    for error in findings.errors:
        findings.add(error, fatal=False)
    return Compiled(
        run, launch, resolved, split, plans, files, tuple(findings.notices), assets or {}
    )


def run_name(resolved: Resolved) -> str:
    """Return the recipe's name, with what follows from its devices filled in."""
    if "\0" in resolved.recipe.name:
        resolved = resolved.filled(jobs.size_values(resolved))
    return resolved.secrets.redact(resolved.recipe.name)


def run_values(run: RunDir) -> dict[str, str]:
    """Return the values of the `${run.*}` references."""
    return {"run.dir": str(run.path), "run.id": run.id}


def _refuse_unbuilt_model(resolved: Resolved, assets: Mapping[str, Staged]) -> None:
    for key in ("model", "models"):
        for _, text in texts(resolved.tree.get(key, Map())):
            for name in (name for name, asset in assets.items() if asset.pending):
                if late(f"assets.{name}") in text:
                    raise text.origin.error(
                        f"the plan needs the model now, and the job has yet to build {name}",
                        "Plan with the model that it is made from, and pass its path to the role.",
                    )


def _plan_roles(resolved: Resolved, split: DeviceSplit, findings: Findings) -> dict[str, Plan]:
    plans, recipe = {}, resolved.recipe
    for name, role in recipe.roles.items():
        asked = any(key.startswith(f"roles.{name}.layout.") for key in resolved.late)
        with findings.at(resolved.origin("roles", name, "layout")):
            engine = jobs.role_engine(resolved, name)
            try:
                if engine.planned or asked or (role.layout and recipe.model):
                    plans[name] = jobs.plan_role(resolved, split, name, engine, findings)
                elif role.layout:
                    role.layout.layout_on(len(split.role(name)))
            except engines.SettingError as error:
                raise placed(error, resolved.origin("roles", name, *error.key)) from None
            except NotStaged as error:
                findings.add(error, fatal=False)
    if not plans:
        with findings.at():
            jobs.check_model_name(resolved)
    return plans


def _fill_from_plans(resolved: Resolved, plans: Mapping[str, Plan], findings: Findings) -> Resolved:
    """Fill in what the plans decide, and leave assets that are not staged as they were written."""
    values: dict[str, str] = {}
    main = jobs.main_role(resolved)
    for name, plan in plans.items():
        values |= jobs.plan_values(name, plan, main=name == main)
    for name, origin in resolved.late.items():
        if name.startswith("assets."):
            values[name] = placeholder(resolved, name.removeprefix("assets."))
        elif name == "out":
            values[name] = "${out}"
        elif name not in values:
            values[name] = f"${{{name}}}"
            unplanned = name.startswith("roles.") and name.split(".")[1] not in plans
            if not (unplanned or findings.errors):
                is_batch = name.startswith("batch.")
                remedy = "Set batch.per_gpu or batch.global_batch." if is_batch else ""
                findings.add(origin.error(f"${{{name}}} has no value in this recipe", remedy))
    return resolved.filled(values)


def _role(
    resolved: Resolved,
    name: str,
    run: RunDir,
    split: DeviceSplit,
    plans: Mapping[str, Plan],
    files: dict[Path, str],
    findings: Findings,
) -> LaunchRole | None:
    section, span = resolved.recipe.roles[name], split.role(name)
    command = None
    with findings.at(resolved.origin("roles", name)):
        command = _command(resolved, name, run.files / name, plans.get(name), findings)
    if command is None:
        return None
    files.update({run.files / name / file: text for file, text in command.files.items()})
    ray = command.ray or section.ray
    per = "job" if ray else command.per
    if per == "job" and not ray and split.nodes_of(span) > 1:
        findings.add(
            resolved.origin("roles", name, "per").error(
                f"{name} is one process, but its {len(span)} devices lie on "
                f"{split.nodes_of(span)} nodes",
                "Set `per: node` or `ray: true`, or order the roles so that it fits one node.",
            )
        )
    return LaunchRole(
        name,
        tuple(map(resolved.secrets.defer, command.argv)),
        first_gpu=span.start if span else 0,
        gpus=len(span),
        per=per,
        env=role_variables(resolved, name, command),
        after=section.after,
        ready=_ready(section.ready, resolved) if section.ready else None,
        service=section.service,
        port=section.fixed_port,
        stall_s=None if section.stall == "auto" else section.stall,
        stop_on_hang=section.stall == "auto",
        least_pause_s=section.least_pause,
        progress=section.progress,
        checkpoint_signal=section.signal,
        ray=ray,
    )


def _command(
    resolved: Resolved, name: str, folder: Path, plan: Plan | None, findings: Findings
) -> engines.Command:
    engine = jobs.role_engine(resolved, name)
    unknown = engines.Command((late(f"the {engine.name} command, once assets are staged"),), "node")
    if engine.planned and plan is None:
        return unknown
    pools = tuple(resolved.recipe.pools)
    role = replace(jobs.role_settings(resolved, name), plan=plan, folder=folder, pools=pools)
    cluster = resolved.recipe.cluster
    if cluster.container or cluster.modules or cluster.setup or resolved.recipe.source:
        role = replace(role, own_environment=True)
    try:
        command = engine.command(role)
    except MeshwrightError as error:
        path = error.path if isinstance(error, MissingInput) else error.file
        if "${assets." in str(path):  # It lies in an asset that has yet to be staged.
            return unknown
        key = error.key if isinstance(error, engines.SettingError) else ()
        raise placed(error, resolved.origin("roles", name, *key)) from None
    for note in command.notes:
        findings.note(f"{name}: {note}")
    for file, text in command.files.items():
        _check_file(resolved, name, file, text)
    return command


def _check_file(resolved: Resolved, role: str, file: str, text: str) -> None:
    """Refuse a generated file that holds a secret, or a late reference in any escaped form."""
    origin = resolved.origin("roles", role, "settings")
    if "\0" in text or "\\u0000" in text or "\\0" in text.replace("\\\\", ""):
        raise origin.error(
            f"a setting is known only when the ranks start, but {file} is written before that",
            "Pass it in `env` or `run`, or give the role that it names a fixed `port`.",
        )
    for secret in resolved.secrets.inside(text):
        raise origin.error(
            f"a setting holds {secret}, which would be written to {file}",
            "Let the program read it from its environment.",
        )


def _ready(ready: ReadySection, resolved: Resolved) -> Ready:
    if ready.port:
        return Ready("port", timeout_s=ready.timeout)
    value = resolved.secrets.defer(ready.http) or ready.log
    return Ready("http" if ready.http else "log", value, ready.timeout)


def _target(resolved: Resolved, split: DeviceSplit) -> Target:
    """Return what to ask of the scheduler. A plan counts on its nodes sharing NVLink domains."""
    section, target = resolved.recipe.cluster, resolved.recipe.cluster.target()
    if section.segment and split.nodes % section.segment:
        raise resolved.origin("cluster", "segment").error(
            f"segments of {section.segment} nodes do not make the job's {split.nodes}",
            "Give a divisor of the nodes, or leave it out.",
        )
    if section.segment is not None or any(o.startswith("--segment") for o in section.options):
        return target
    if section.backend != "slurm" or split.stated is None:
        return target
    nodes = split.stated.segment_nodes(split.nodes, split.gpus_per_node)
    return replace(target, segment=nodes) if nodes > 1 else target


def _launch(resolved: Resolved, split: DeviceSplit, roles: list[LaunchRole]) -> Launch:
    recipe, secrets = resolved.recipe, resolved.secrets
    pools = [
        DevicePool(name, (span := split.spans["pools", name]).start, len(span), pool.concurrency)
        for name, pool in recipe.pools.items()
    ]
    return Launch(
        name=secrets.redact(recipe.name),
        cwd=str(resolved.folder),
        roles=tuple(roles),
        pools=tuple(pools),
        vendor=split.vendor,
        nodes=split.nodes,
        gpus_per_node=split.gpus_per_node,
        env=job_variables(resolved),
        source=tuple(
            script if script.startswith("${assets.") else str(resolved.path(script, "source", i))
            for i, script in enumerate(recipe.source)
        ),
        secrets=tuple(name for name in secrets.declared if name in secrets.values),
        grace_s=recipe.grace,
        restarts=recipe.restarts,
        preemption_requeues=recipe.requeue.preempted,
        time_limit_requeues=recipe.requeue.time_limit,
        target=_target(resolved, split),
        node_check=recipe.node_check,
        notify=_notify(resolved),
    )


def _notify(resolved: Resolved) -> Notify | None:
    section, defer = resolved.recipe.notify, resolved.secrets.defer
    if section is None or not (section.run or section.webhook):
        return None
    argv = tuple(map(defer, section.run))
    return Notify(argv, defer(section.webhook), section.when, section.timeout)
