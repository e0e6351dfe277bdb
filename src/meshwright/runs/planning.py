"""Planning a job for a named engine, from a recipe, or on several cluster sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import lcm
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.engines import Export, Role, SettingError, find_engine
from meshwright.engines.interface import Places, Settings
from meshwright.plan.job_table import table_for_job
from meshwright.plan.planner import plan_job
from meshwright.plan.table import CostTable
from meshwright.runs.budget import Budget, Forecast, forecast_run, speed_as_json
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job
from meshwright.spec.placement import Plan
from meshwright.spec.plan_file import plan_as_json
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

if TYPE_CHECKING:
    from meshwright.recipe.load import Resolved


@dataclass(frozen=True)
class Request:
    """A job with the engine and profile to plan it for. `plan()` returns what `mw plan` shows."""

    job: Job
    engine: str = ""
    settings: Settings = field(default_factory=dict)
    """The engine's settings."""
    profile: Profile | None = None
    time_limit_s: float | None = None
    use_cache: bool = True
    workdir: Path = Path()
    """Where the settings' relative paths start."""
    arguments: tuple[str, ...] = ()
    """The engine's command line, as far as the user wrote it."""
    places: Places = field(default_factory=dict)
    locate: Callable[[SettingError], MeshwrightError] | None = field(default=None, compare=False)
    """Gives a fault in a setting the file and line where that was written."""

    def prepared(self) -> tuple[Job, Space]:
        """Return the job as its engine would run it, and what the engine can execute."""
        if not self.engine:
            return self.job, Space()
        role = Role("", self.arguments, settings=self.settings, workdir=self.workdir)
        try:
            return find_engine(self.engine).apply_settings(self.job, role, self.places)
        except SettingError as error:
            raise (self.locate(error) if self.locate else error) from None

    def with_gpus(self, gpus: int) -> "Request":
        job = self.job
        return replace(self, job=replace(job, cluster=replace(job.cluster, gpus=gpus)))

    def table(self, plan: Plan | None = None) -> CostTable:
        """Return every layout's costs. Given a tight plan, tight layouts count as feasible."""
        tight = plan.memory_limit.most_tight_bytes if plan and plan.verdict == "tight" else None
        # An RL plan has settled the regime, the token budget and whether the trainer sleeps.
        flow = plan.flow if plan and plan.phases else None
        job, space = self.prepared()
        return table_for_job(job, space, self.profile, flow=flow, thin=False, ceiling_bytes=tight)

    def plan(self) -> Plan:
        return self.plan_in(*self.prepared())

    def unrestricted_plan(self) -> Plan | None:
        """Return the best plan at this engine's speed if the engine had no limits on layouts."""
        job, space = self.prepared()
        free = Space(framework=space.framework)
        if space.sequential:
            # To free the placement too would take a search that this engine's own plan does not.
            free = replace(free, arrangements=space.arrangements, sequential=True)
        try:
            return self.plan_in(job, free)
        except MeshwrightError:
            return None

    def plan_in(self, job: Job, space: Space) -> Plan:
        return plan_job(
            job,
            space=space,
            profile=self.profile,
            time_limit_s=self.time_limit_s,
            use_cache=self.use_cache,
        )


def main_request(resolved: "Resolved") -> Request:
    """Return the job of a recipe's main role as written, before flags or its engine change it."""
    from meshwright.compile import jobs
    from meshwright.compile.split import split_devices
    from meshwright.recipe.findings import Findings, placed

    findings = Findings(resolved.secrets.redact)
    split = split_devices(resolved, findings, rehearsal=True)
    findings.raise_errors()
    resolved = resolved.filled(jobs.size_values(resolved, split))
    name = jobs.main_role(resolved)
    engine = jobs.role_engine(resolved, name) if name else find_engine("command")
    request = Request(
        jobs.role_job(resolved, split, name, engine),
        profile=jobs.load_recipe_profile(resolved),
        time_limit_s=resolved.recipe.plan.time_limit or None,
        workdir=resolved.folder,
    )
    if not (name and engine.planned):
        return request
    role = jobs.role_settings(resolved.without_a_run(), name)
    return replace(
        request,
        engine=engine.name,
        settings=role.settings,
        arguments=(*role.run, *role.args),
        places=jobs.job_places(resolved, name),
        locate=lambda error: placed(error, resolved.origin("roles", name, *error.key)),
    )


def export_plan(plan: Plan, request: Request | None = None, folder: Path = Path()) -> Export | None:
    """Return a plan as its engine's arguments and files, or None if the engine needs none."""
    engine = find_engine(plan.engine) if plan.engine else None
    if not (engine and engine.version):
        return None
    settings, workdir = (request.settings, request.workdir) if request else ({}, Path())
    return engine.export(plan, settings, folder, workdir)


@dataclass(frozen=True)
class Size:
    """The plan for one cluster size, or the `refusal` that says why there is none."""

    gpus: int
    plan: Plan | None
    refusal: str = ""
    price: float | None = None
    """The price of one GPU for one hour."""
    forecast: Forecast | None = None

    @property
    def gpu_hours(self) -> float | None:
        """The GPU hours of one iteration. `money` is their price."""
        return self.plan.iteration_s * self.gpus / 3600 if self.plan else None

    @property
    def money(self) -> float | None:
        return None if self.price is None or self.gpu_hours is None else self.price * self.gpu_hours

    def as_json(self) -> dict[str, Any]:
        return {
            "gpus": self.gpus,
            "iteration_s": self.plan.iteration_s if self.plan else None,
            "verdict": self.plan.verdict if self.plan else None,
            "gpu_hours": self.gpu_hours,
            "money": self.money,
            "refusal": self.refusal or None,
            **(speed_as_json(self.plan) if self.plan else {}),
            **(self.forecast.as_json() if self.forecast else {}),
            "plan": plan_as_json(self.plan) if self.plan else None,
        }


def compare_sizes(
    request: Request,
    counts: Sequence[int],
    price: float | None = None,
    budget: Budget | None = None,
) -> list[Size]:
    """Plan a job on each count of GPUs. Without a stated batch, one batch serves them all.

    With a `budget`, each size also has the forecast of the whole run.
    """
    job = request.job
    if budget:
        price = budget.price if price is None else price
        budget = replace(budget, price=price)
    if not (job.batch.global_batch or job.batch.per_gpu):
        common = lcm(*counts)  # Its default batch divides among each count, but may be huge.
        gpus = common if common <= 16 * max(counts) else max(counts)
        flow = build_flow(request.with_gpus(gpus).prepared()[0])
        job = replace(job, batch=replace(job.batch, global_batch=flow.prompts))
    sizes, errors = [], []
    for gpus in counts:
        try:
            plan = replace(request, job=job).with_gpus(gpus).plan()
            forecast = forecast_run(plan, budget) if budget else None
            sizes.append(Size(gpus, plan, price=price, forecast=forecast))
        except MeshwrightError as error:
            errors.append(error)
            sizes.append(Size(gpus, None, error.message, price))
    if len(errors) == len(sizes) and all(isinstance(error, InputError) for error in errors):
        raise errors[-1]
    return sizes
