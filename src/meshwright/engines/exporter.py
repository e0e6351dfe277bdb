"""What the outside engines share: one path from a plan and the user's settings to a command."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from meshwright.engines.interface import Command, Engine, Export, Per, Role, SettingError, Settings
from meshwright.engines.limits import cannot
from meshwright.engines.merging import Names, holds_late, names_in, read_config
from meshwright.engines.planned import Planned, checked
from meshwright.engines.spelling import Values, dotted, leaves
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Dtype, Flow
from meshwright.spec.job import Job
from meshwright.spec.placement import Plan
from meshwright.spec.space import Space

_PLANNED = (
    "The plan decides it: use the role's `layout`, or the recipe's `batch`, `plan` or `model`."
)


@dataclass
class Draft:
    """A plan in an engine's words, before the user's settings join it."""

    fixed: Values
    """What the plan means. A setting that contradicts one is an error."""
    defaults: Values = field(default_factory=dict)
    """What a setting may replace."""
    needs: list[tuple[str, ...]] = field(default_factory=list)
    """What only the user knows, each with the names that would do instead."""
    env: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Exporter(Engine, ABC):
    """An engine that takes named settings. A subclass gives `narrow`, `draft` and `spell`."""

    dtypes: tuple[Dtype, ...] = ("bf16",)
    lora: bool = False
    per: Per = "gpu"
    reads_config: bool = False
    """Whether the setting `config` names a file of the user's that ours is laid over."""

    @abstractmethod
    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        """Return the space of a flow whose kind, precision and adapters the engine takes."""

    @abstractmethod
    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        """Translate the plan. `given` holds the user's settings, to look at."""

    @abstractmethod
    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        """Return the arguments and the files that say `values`."""

    def program(self, flow: Flow) -> tuple[str, ...]:
        """Return what users usually start; nothing where that is always their own script."""
        return ()

    def key(self, name: str) -> str:
        """Return the one spelling of a name that has several."""
        return name

    def stated(self, words: Sequence[str]) -> Values:
        """Return the settings that the user's own arguments make, and whether each is on."""
        return {self.key(name): on for name, on in names_in(words)}

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        return job if job.dtype or "fp32" in self.dtypes else replace(job, dtype="bf16")

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        pretraining = [call.kind for call in flow.calls] == ["train"] and "train" in self.flows
        if flow.name not in self.flows and not (pretraining and flow.name == "custom"):
            what = "a flow of your own" if flow.name == "custom" else f"the {flow.name} flow"
            raise cannot(self.name, f"run {what}", f"It runs {', '.join(self.flows)}.")
        for call in flow.calls:
            if call.dtype not in self.dtypes:
                raise cannot(self.name, f"run in {call.dtype}", f"Use {' or '.join(self.dtypes)}.")
            if call.lora_rank and not self.lora:
                raise cannot(self.name, "be set up for LoRA", "Leave out lora_rank.")
            if pretraining and call.scalar_head:
                raise cannot(self.name, f"give {call.name} a scalar head")
        return replace(self.narrow(flow, cluster), engine=self.name)

    def export(
        self,
        plan: Plan,
        settings: Settings | None = None,
        folder: Path = Path(),
        workdir: Path = Path(),
    ) -> Export:
        planned = checked(self, plan)
        role = Role("", settings=settings or {}, folder=folder, workdir=workdir)
        export, missing = self._export(planned, role)
        nodes, each = planned.nodes(planned.gpus)
        program = " ".join(self.program(planned.flow)) or "your script"
        processes = {"gpu": "once per GPU", "node": "once per node", "job": "once"}[self.per]
        rest = planned.gpus % each
        where = f"{nodes - 1} x {each} + {rest}" if rest else f"{nodes} x {each}"
        notes = [f"For {program}, started {processes}, on {where} GPUs.", *export.notes]
        notes += [f"Add your own {', '.join(missing)}."] if missing else []
        return replace(export, notes=tuple(notes))

    def command(self, role: Role) -> Command:
        planned = checked(self, role.plan)
        program = role.run or self.program(planned.flow)
        if not program:
            raise SettingError(
                ("run",),
                f"the {self.name} engine needs your training script",
                remedy="Give the role `run: [python3, train.py]`; the settings are appended.",
            )
        if role.per not in (None, self.per):
            raise SettingError(
                ("per",),
                f"the {self.name} engine starts one process per {self.per}, not per {role.per}",
                remedy="Leave `per` out.",
            )
        export, missing = self._export(planned, role)
        if missing and not role.run:
            raise SettingError(
                ("settings",),
                f"the {self.name} engine cannot start without {', '.join(missing)}",
                remedy="Add them to the role's `settings`.",
            )
        notes = [f"Unless `run` sets them itself, add {', '.join(missing)}."] if missing else []
        return Command(
            (*program, *export.args, *role.args),
            per=self.per,
            env=export.env,
            files=export.files,
            ray=self.per == "job",
            notes=(*export.notes, *notes),
        )

    def _export(self, planned: Planned, role: Role) -> tuple[Export, list[str]]:
        """Merge, lowest first: defaults, the user's file, settings, arguments and the plan."""
        settings = dict(role.settings)
        config = settings.pop("config", None) if self.reads_config else None
        own = {dotted(path): value for path, value in leaves(settings)}
        unstaged = isinstance(config, str) and "${assets." in config
        base = {} if unstaged else read_config(config, role.workdir)
        typed = self.stated([*role.run, *role.args])
        given = base | {self.key(name): value for name, value in own.items()} | typed
        draft = self.draft(planned, given, role.folder)
        fixed = {self.key(name): value for name, value in draft.fixed.items()}
        if repeated := [name for name in typed if name in Names(fixed)]:
            message = f"the role's arguments set {', '.join(repeated)}"
            raise SettingError(("run",), message, remedy=_PLANNED)
        self._check_settings(settings, fixed, Names(self.stated(role.run)))
        draft.notes += [
            f"{name} is {value} in the plan, in place of {base[name]} in {config}."
            for name, value in fixed.items()
            if base.get(name, value) not in (value, "auto")
        ]
        values: Values = {}
        for layer in (draft.fixed, own, base, draft.defaults):
            taken = Names([*map(self.key, values), *typed])
            values |= {name: value for name, value in layer.items() if self.key(name) not in taken}
        present = Names([*(self.key(k) for k, v in values.items() if v is not None), *typed])
        missing = [names[0] for names in draft.needs if not any(n in present for n in names)]
        if unstaged:
            missing = []
            draft.notes.append(f"Once it is staged, {config} goes under these settings.")
        args, files = self.spell(values, role.folder)
        export = Export(self.name, self.version, tuple(args), draft.env, files, tuple(draft.notes))
        return export, missing

    def _check_settings(self, settings: Settings, fixed: Values, seen: Names) -> None:
        owned = Names(fixed)
        for path, value in leaves(settings):
            name, key = self.key(dotted(path)), ("settings", *path)
            if name in owned and (name not in fixed or fixed[name] != value):
                raise SettingError(key, f"{name}: {value} contradicts the plan", remedy=_PLANNED)
            if name in seen:
                raise SettingError(key, f"{name} is set twice in this role", remedy="Keep one.")
            if self.reads_config and holds_late(value):
                raise SettingError(
                    key,
                    f"{name} holds a secret or an address, and would be written to a file",
                    remedy="Pass it in `env` or `run`.",
                )
            seen.add(name)
