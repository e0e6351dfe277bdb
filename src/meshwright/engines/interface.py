"""The interface of an engine. Nothing here imports numpy, which a plain command never needs."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from meshwright.base.errors import InputError
from meshwright.base.files import write_atomic

if TYPE_CHECKING:
    from meshwright.base.rundir import RunDir
    from meshwright.spec.cluster import Cluster
    from meshwright.spec.flow import Flow
    from meshwright.spec.job import Job
    from meshwright.spec.options import Regime
    from meshwright.spec.placement import Plan
    from meshwright.spec.space import Space

Per = Literal["gpu", "node", "job"]
Settings = Mapping[str, Any]
Places = Mapping[str, str]
"""Where the user wrote each key of a job, such as `{"seq_len": "run.yaml:4", "tp": "--pin"}`."""


class SettingError(InputError):
    """A fault in one key of a role, for the compiler to point at its line in the recipe."""

    def __init__(self, key: tuple[str, ...], message: str, *, remedy: str = "") -> None:
        super().__init__(message, remedy=remedy)
        self.key = key
        """Its path inside the role, such as `("settings", "lr")` or `("run",)`."""


class MissingInput(SettingError):
    """A setting names a file that is not there. That may change once assets are staged."""

    def __init__(self, key: tuple[str, ...], path: Path, fault: str) -> None:
        super().__init__(key, f"{path}: {fault}", remedy="Paths start at the recipe's folder.")
        self.path = path


@dataclass(frozen=True)
class Export:
    """A plan as an engine's arguments, environment variables and files."""

    engine: str
    version: str
    """The release of the engine whose names these are."""
    args: tuple[str, ...] = ()
    """What to append to the engine's program."""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """Text by file name. `args` expects them in the folder that `Engine.export` was given."""
    notes: tuple[str, ...] = ()
    """What the plan assumes and no setting can enforce."""

    def text(self) -> str:
        """Return the export as text to paste into a shell: variables, arguments, then files."""
        lines = [f"# {self.engine} {self.version}".rstrip()]
        lines += [f"# {line}" for note in self.notes for line in note.splitlines()]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.env.items()]
        groups: list[str] = []
        for before, arg in zip(("", *self.args), self.args, strict=False):
            if before.startswith("--") and not arg.startswith("--"):
                groups[-1] += f" {shlex.quote(arg)}"
            else:
                groups.append(shlex.quote(arg))
        lines += [" \\\n".join(groups)] if groups else []
        for name, content in self.files.items():
            lines += ["", f"# {name}", content.rstrip("\n")]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        lists = {"args": list(self.args), "notes": list(self.notes)}
        return vars(self) | lists | {"env": dict(self.env), "files": dict(self.files)}

    def write(self, folder: Path) -> list[Path]:
        """Write the files into `folder`, and return their paths."""
        for name, content in self.files.items():
            write_atomic(folder / name, content)
        return [folder / name for name in self.files]


@dataclass(frozen=True)
class Role:
    """What an engine needs to know of a role to start it."""

    name: str
    run: tuple[str, ...] = ()
    """The recipe's `run`. If it is empty, most engines start a default program."""
    args: tuple[str, ...] = ()
    """The command line's arguments after `--`, which go last and untouched."""
    per: Per | None = None
    """None unless the recipe states it."""
    settings: Settings = field(default_factory=dict)
    plan: Plan | None = None
    """For a `planned` engine: the plan on the role's own GPUs, numbered from 0."""
    folder: Path = Path()
    """The role's own folder in the run, the same in every attempt. It may not exist yet."""
    workdir: Path = Path()
    """Where the ranks start, and so what the recipe's relative paths mean."""
    pools: tuple[str, ...] | None = None
    """The names of the recipe's pools, where they are known."""
    own_environment: bool = False
    """Whether a container or set-up commands give the ranks programs that cannot be seen here."""


@dataclass(frozen=True)
class Command:
    """How to start a role's processes."""

    argv: tuple[str, ...]
    per: Per = "gpu"
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables for the processes. The recipe's own `env` overrides them."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Variables to copy from others once the ranks start: `{"NODE_RANK": "GROUP_RANK"}`."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Text by file name, to write into the role's folder."""
    ray: bool = False
    """Whether `argv` runs once, as the driver of a Ray cluster over the role's devices."""
    notes: tuple[str, ...] = ()
    """What to tell the user before the start."""


class Engine:
    """A program that can execute plans. Subclasses hold no state."""

    name: str
    version: str = ""
    """The release whose settings it exports."""
    planned: bool = True
    """Whether its roles need a model and a plan."""
    flows: tuple[str, ...] = ()
    """The built-in flows that it runs, the usual one first."""
    regimes: tuple[Regime, ...] = ()
    """The regimes in which it runs an RL step."""
    dialect: str = ""
    """The log dialect that its program prints. If empty, the one that has its name, if any."""
    framework: str = ""
    """The key in `cost.frameworks.FRAMEWORKS` of its cost traits; empty for the generic ones."""

    def configured(self, settings: Settings) -> Engine:
        """Return the engine for a role with these settings, which may need no plan."""
        return self

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        """Return `job` as this engine would run it, such as with rewards from a function.

        It fills in only what the user left open, and the export's notes say what it did.
        """
        return job

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        """Return the layouts and placements that it can execute.

        Raises `InputError` if it cannot run this flow, one of its models or an option.
        """
        from meshwright.spec.space import Space

        return Space(self.name, self.framework)

    def apply_settings(self, job: Job, role: Role, places: Places) -> tuple[Job, Space]:
        """Return the job to plan for a role, and the layouts and placements that are open to it.

        Raises `SettingError` for a setting that contradicts the job.
        """
        from meshwright.spec.flows import build_flow

        job = self.prepare(job, role.settings)
        return job, self.space(build_flow(job), job.cluster)

    def read(self, args: Sequence[str], files: Mapping[str, str], job: Job) -> Job:
        """Return the job that arguments and files describe, with each call pinned to its layout.

        This is the inverse of `export`. What no setting states, such as the cluster, is `job`'s.
        """
        raise InputError(f"the {self.name} engine has no settings to read")

    def export(
        self,
        plan: Plan,
        settings: Settings | None = None,
        folder: Path = Path(),
        workdir: Path = Path(),
    ) -> Export:
        """Return `plan`, with the user's own `settings`, for files that will lie in `folder`.

        A file that a setting names is looked for in `workdir`.
        """
        raise InputError(f"the {self.name} engine has no settings to export")

    def check_resume(self, role: Role, run: RunDir, *, recompiled: bool) -> list[str]:
        """Return notes on where a resumed `role` starts, writing nothing.

        Raises `InputError` if it would spoil the work that `run` has saved. Unless `recompiled`,
        `role` has no settings or plan: it starts with the files that its folder holds.
        """
        return []

    def command(self, role: Role) -> Command:
        """Return how to start `role`, touching no file. Raises `SettingError` for a bad key."""
        raise SettingError(
            ("engine",),
            f"the {self.name} engine exports plans, and cannot be started",
            remedy=f"Use `mw plan --engine {self.name}`.",
        )
