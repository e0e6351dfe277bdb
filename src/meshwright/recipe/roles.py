"""The sections that describe processes: `roles`, `pools` and `checks`."""

import signal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, WithJsonSchema, WrapValidator, model_validator

from meshwright.recipe.fields import Argv, Count, Duration, Env, Free, Many, Pattern, RecipeSection
from meshwright.recipe.planning import LayoutValue


def _expecting(what: str) -> WrapValidator:
    """Return a validator that gives one error for a union, in place of one per alternative."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"expected {what}") from None

    return WrapValidator(validate)


def _signal(name: str) -> str:
    name = f"SIG{name.upper().removeprefix('SIG')}"
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError("expected a signal that a process can catch, such as SIGTERM or SIGUSR1")
    return name


_GpuCount = Annotated[int, Field(ge=0, le=10**7)]
Gpus = Annotated[_GpuCount | Literal["all"], _expecting("a count of devices, or all")]
Port = Annotated[int, Field(ge=1, le=65535)]
PortTest = Annotated[
    Annotated[int, Field(ge=2, le=65535)] | bool,
    _expecting("a port number, or true for the role's own port"),
    WithJsonSchema({"type": ["integer", "boolean"]}),
]


class ReadySection(RecipeSection):
    port: PortTest = False
    """The role is ready once this port accepts a connection. `true` means the role's own port."""
    http: str = ""
    """The role is ready once this URL, or this path on its own port, returns a success status."""
    log: Pattern = ""
    """The role is ready once a line of its output matches this regular expression."""
    timeout: Duration = 600
    """The run fails if the role is not ready within this time."""

    @model_validator(mode="after")
    def _one_test(self) -> Self:
        if sum(map(bool, (self.port, self.http, self.log))) != 1:
            raise ValueError("give exactly one of `port`, `http` and `log`")
        return self


class RoleSection(RecipeSection):
    gpus: Gpus | None = None
    """The number of GPUs, or `all` that are left. By default `all` for a lone role, else 1."""
    engine: str = "command"
    """The engine that runs the role. All but `command` take their layout from the planner."""
    run: Argv = ()
    """The program and its arguments, as a list. It is run without a shell."""
    per: Literal["gpu", "node", "job"] | None = None
    """Start one process per GPU, per node or per job. By default `gpu`, or the engine's choice."""
    env: Env = Field(default_factory=dict)
    """Environment variables for this role. They override the recipe's `env`."""
    settings: dict[str, Free] = Field(default_factory=dict)
    """The engine's own settings."""
    layout: LayoutValue | None = None
    """Parts of the parallel layout to fix. The planner checks them and chooses the rest."""
    after: Many[str] = ()
    """Roles to wait for. Each must pass its `ready` test. With no test, a service must have
    started, and any other role must have ended.
    """
    ready: ReadySection | None = None
    """How to tell that the role is up."""
    service: bool = False
    """Treat the role as a server, which is stopped once the other roles have ended."""
    port: Port | None = None
    """The port that the role serves on, known as `${roles.NAME.port}`. By default a free one."""
    stall: Duration | Literal["auto"] | None = None
    """Fail the run, with the ranks' stacks, if the role prints nothing for this long.

    With `auto`, fail it once it has hung, by a limit that follows from its step time.
    """
    least_pause: Duration = 30
    """The shortest pause between steps that is looked at as a possible hang."""
    progress: Pattern = ""
    """A regular expression. After its first match, only matching lines reset the `stall` timer."""
    signal: Annotated[str, AfterValidator(_signal)] = "SIGTERM"
    """The signal that asks the ranks to checkpoint before a time limit or a preemption."""
    ray: bool = False
    """Start a Ray cluster over the role's devices, and run the command once as its driver."""

    @property
    def fixed_port(self) -> int | None:
        tested = self.ready.port if self.ready else False
        return self.port if isinstance(tested, bool) else tested

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.port not in (None, self.fixed_port):
            raise ValueError("`ready.port` tests the role's own port, and `port` names another")
        if self.ray and self.per not in (None, "job"):
            raise ValueError("a Ray driver runs once, so `per` must be job")
        return self


class PoolSection(RecipeSection):
    gpus: Gpus = 1
    """The number of GPUs, or `all` for those that the roles do not use."""
    concurrency: Count | None = None
    """The most leases that may be held at the same time on one node."""


class CheckSection(RecipeSection):
    run: Annotated[Argv, Field(min_length=1)]
    """A command that must succeed before the roles start."""
    timeout: Duration = 60
    """The check fails if it runs for longer than this."""
    where: Literal["here", "nodes"] = "here"
    """`here` runs it on this machine before submitting; `nodes` runs it on each node of the job."""


class RequeueSection(RecipeSection):
    preempted: int = Field(3, ge=0)
    """How many times to queue the job again after a preemption."""
    time_limit: int = Field(0, ge=0)
    """How many times to queue the job again after it reaches its time limit."""
