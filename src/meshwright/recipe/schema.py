"""The recipe's top level."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag, WithJsonSchema

from meshwright.base.launch import NodeCheck
from meshwright.recipe.assets import AssetSection, CodeSection
from meshwright.recipe.cluster import ClusterSection
from meshwright.recipe.fields import Env, Free, Many, Named, RecipeSection, Variable, Wait, Word
from meshwright.recipe.measuring import GateSection, LogSection, TrackSection
from meshwright.recipe.notifying import NotifySection
from meshwright.recipe.planning import BatchValue, CallValue, ModelValue, PlanSection
from meshwright.recipe.roles import CheckSection, PoolSection, RequeueSection, RoleSection
from meshwright.recipe.sweeping import FitSection, Sweep
from meshwright.spec.job import Batch

Flow = Annotated[
    Annotated[str, Tag("[name]")] | Annotated[tuple[CallValue, ...], Tag("[calls]")],
    Discriminator(lambda value: "[name]" if isinstance(value, str) else "[calls]"),
]
RecipeKeys = Annotated[Any, WithJsonSchema({"type": "object", "$comment": "recipe keys"})]


class Recipe(RecipeSection):
    """A job: what runs, on which devices, and how it is measured."""

    name: Word = ""
    """The job's name, which begins each run's id. By default the recipe file's name."""
    extends: Many[str] = ()
    """Recipe files to inherit from. Later ones override earlier ones, and this file wins."""
    site: str | None = None
    """The name of a built-in site, or the path of a site file. It supplies `cluster` and `env`."""
    cluster: ClusterSection = Field(default_factory=ClusterSection.model_construct)
    """The hardware that the job runs on, and the scheduler's settings."""
    model: ModelValue = None
    """The model: a catalogue name, a Hub id, a folder or an inline shape."""
    models: Named[ModelValue] = Field(default_factory=dict)
    """Models that differ from `model`, under their names in the flow, such as `critic`."""
    per_model: dict[str, RecipeKeys] = Field(default_factory=dict)
    """Recipe keys for some models only, each set under a name or pattern that `model` matches."""
    flow: Flow | None = None
    """A built-in flow's name or a list of calls. By default the engine's usual flow."""
    batch: BatchValue = Field(default_factory=Batch)
    """The size of one iteration. Omitted keys are chosen to suit the flow and the GPUs."""
    plan: PlanSection = Field(default_factory=PlanSection.model_construct)
    """Options and constraints for the planner."""
    profile: str | None = None
    """The path of a calibration profile, written by `mw calibrate`."""
    vars: dict[str, Free] = Field(default_factory=dict)
    """Your own values, which other keys refer to as `${vars.NAME}`."""
    env: Env = Field(default_factory=dict)
    """Environment variables for every role. Their values are passed exactly as written."""
    source: Many[str] = ()
    """Shell scripts to source on each node before `env` is applied."""
    caches: str | None = None
    """A folder to hold the ranks' caches: Hugging Face, Triton, torch, JAX, W&B and others."""
    secrets: Many[Variable] = ()
    """Names of required variables whose values reach the ranks but are never stored or printed."""
    assets: Named[AssetSection] = Field(default_factory=dict)
    """Files to fetch or build before the job starts. `${assets.NAME}` gives an asset's path."""
    code: CodeSection = Field(default_factory=CodeSection.model_construct)
    """Whether and how the code is copied when the job is submitted."""
    checks: Named[CheckSection] = Field(default_factory=dict)
    """Commands that must succeed before the roles start."""
    roles: Named[RoleSection] = Field(default_factory=dict)
    """The job's groups of processes, at least one. They are given devices in the order written."""
    pools: Named[PoolSection] = Field(default_factory=dict)
    """Devices set aside for short tasks to lease. They are assigned after the roles' devices."""
    grace: Wait = 10
    """The time between asking ranks to stop and killing them."""
    restarts: int = Field(0, ge=0)
    """How many times to restart the job after a rank fails or stalls."""
    requeue: RequeueSection = Field(default_factory=RequeueSection.model_construct)
    """How many times to queue the job again after the scheduler ends it."""
    node_check: NodeCheck = "never"
    """When to [test the job's nodes](recovery.md#the-node-check). `only` starts no role."""
    notify: NotifySection | None = None
    """A command or a webhook to call once, when the job has ended."""
    log: LogSection | None = None
    """How to read metrics from the job's output."""
    gate: GateSection | None = None
    """A comparison with a baseline that the run must pass."""
    track: TrackSection | None = None
    """Where to send the run's metrics."""
    sweep: Sweep | None = None
    """The combinations of values that `mw sweep` runs."""
    fit: FitSection | None = None
    """The key that `mw fit` maximises, and the values that it tries."""
