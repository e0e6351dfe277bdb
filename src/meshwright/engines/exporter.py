"""The base class of external engines, which merges a plan with the user's settings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar

from meshwright.engines.interface import (
    Command,
    Engine,
    Export,
    Per,
    Places,
    Role,
    SettingError,
    Settings,
)
from meshwright.engines.reading.arguments import parse_arguments, parse_files
from meshwright.engines.shared import table, user_settings
from meshwright.engines.shared.checked_plan import CheckedPlan, check_plan
from meshwright.engines.shared.rules import cannot, refuse_options, shards_over_all
from meshwright.engines.shared.syntax import (
    PROGRAM,
    Values,
    dotted,
    flags,
    leaves,
    same_value,
    shown,
)
from meshwright.engines.shared.table import Draft, PlannedCall, SettingsTable, training_call
from meshwright.engines.shared.user_settings import SettingNames, UserSettings
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.model import Model
from meshwright.spec.options import Dtype
from meshwright.spec.placement import Plan
from meshwright.spec.regimes import lacking_regime
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

_USE_THE_PLAN = "Leave it out, or plan again with this setting in the recipe."


class Exporter(Engine):
    """The base class of an engine that is configured by named settings.

    A subclass gives at least its `table`, which maps those settings to a plan's values.
    """

    table: SettingsTable = ()
    layout_rules: tuple[Rule, ...] = ()
    families: Collection[str] = ()
    """The model families that it can build from settings; empty if it reads a config.json."""
    usual_program: str = ""
    """The arguments of `python3` that start it by default; empty if users bring a script."""
    generation_framework: str = ""
    """The cost traits of its generation calls, where they differ from `framework`."""
    per: Per = "gpu"
    reads_config: bool = False
    """Whether the setting `config` names a file of the user's to build on."""
    script_options: tuple[str, ...] = ()
    """The options that no row states, since the user's script or config function applies them."""

    engine_defaults: ClassVar[Mapping[str, Any]] = {}
    """The engine's own value for each setting that is left out, where that is not simply off."""
    auto_values: tuple[object, ...] = ("auto",)
    """The values by which a user leaves a setting to the engine, and so to the plan."""

    @property
    def dtypes(self) -> tuple[Dtype, ...]:
        """The precisions that it takes, which are those that its table translates."""
        rows = (row for row in self.table if row.quantity == "call.dtype")
        return next((tuple(row.values) for row in rows if row.values), ("bf16",))

    @property
    def lora(self) -> bool:
        return self._has_row("call.lora_rank")

    @property
    def hybrid_sharding(self) -> bool:
        return self._has_row("layout.fsdp_group")

    @property
    def options(self) -> set[str]:
        """The options of a call that it can apply."""
        stated = (row.quantity for row in self.table if row.quantity.startswith("call."))
        named = {quantity.removeprefix("call.") for quantity in stated}
        return {"dtype", "lora_rank", *named, *self.script_options}

    def _has_row(self, quantity: str) -> bool:
        return any(row.quantity == quantity for row in self.table)

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        """Return the layouts and placements that it can execute, for a flow that it accepts."""
        return Space(rules=self.layout_rules)

    def draft(self, planned: CheckedPlan, given: Values, folder: Path) -> Draft:
        """Translate the plan through the table, some of whose rows look at the user's settings."""
        call = PlannedCall(planned, training_call(planned.flow), given, folder)
        return table.translate(self.table, call)

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        """Write the merged settings in the engine's syntax, as arguments and files by name."""
        return flags({self.key(name): value for name, value in values.items()}), {}

    def parse(self, args: Sequence[str], files: Mapping[str, str]) -> Values:
        """Return the settings in arguments and files, by canonical name. This undoes `spell`."""
        values = parse_files(parse_arguments(args), files)
        program = takewhile(lambda word: not word.startswith("--") and "=" not in word, args)
        named = {self.key(name): value for name, value in values.items()}
        return named | {PROGRAM: " ".join(program)}

    def read(self, args: Sequence[str], files: Mapping[str, str], job: Job) -> Job:
        from meshwright.engines.reading.jobs import read_job

        return read_job(self, self.parse(args, files), job)

    def apply_settings(self, job: Job, role: Role, places: Places) -> tuple[Job, Space]:
        user = self._user_settings(role)
        if not (user.given and self.table):
            return super().apply_settings(job, role, places)
        from meshwright.engines.reading.jobs import narrowed

        return narrowed(self, job, user, places)

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", *self.usual_program.split()) if self.usual_program else ()

    def key(self, name: str) -> str:
        """Return the canonical form of a setting's name, such as `min-lr` for `min_lr`."""
        return name

    def by_name(self, settings: Settings | None) -> Values:
        """Return settings, nested or not, by their canonical names."""
        return {self.key(dotted(path)): value for path, value in leaves(settings or {})}

    def stated(self, words: Sequence[str]) -> Values:
        """Return the settings in the user's arguments."""
        return {self.key(name): value for name, value in parse_arguments(words).items()}

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        free = {name: value for name, value in self.free(job).items() if getattr(job, name) is None}
        job = replace(job, **free)
        if self.families and not self.generation_framework:
            # It builds the model from settings, and loads weights converted to its own format.
            job = job.unquantised()
        usual = job.cluster.device.default_dtype
        if job.dtype or usual in self.dtypes:
            return job
        return replace(job, dtype="fp32" if usual == "fp16" and "fp32" in self.dtypes else "bf16")

    def free(self, job: Job) -> Mapping[str, Any]:
        """Return the options that cost this job nothing. They apply unless it states them."""
        return {}

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        if self.regimes and flow.regime and flow.regime not in self.regimes:
            raise lacking_regime(self.name, flow.regime, self.regimes)
        pretraining = [call.kind for call in flow.calls] == ["train"] and "train" in self.flows
        if flow.name not in self.flows and not (pretraining and flow.name == "custom"):
            what = "a flow of your own" if flow.name == "custom" else f"the {flow.name} flow"
            if flow.asynchronous:
                what += f" (the {flow.regime} regime)"
            raise cannot(self.name, f"run {what}", f"It runs {', '.join(self.flows)}.")
        for call in flow.calls:
            if call.dtype not in self.dtypes:
                raise cannot(self.name, f"run in {call.dtype}", f"Use {' or '.join(self.dtypes)}.")
            if call.lora_rank and not self.lora:
                raise cannot(self.name, "be set up for LoRA", "Leave out lora_rank.")
            if self.table:
                refuse_options(self.name, call, self.options)
            if call.mean_seq_len and "packing" not in self.options:
                remedy = "It fills or pads every sequence to seq_len, so leave that key out."
                raise cannot(self.name, "be planned by mean_seq_len", remedy)
            if call.model.labels and not call.scalar_head:
                raise cannot(self.name, f"run the classifier {call.model.name} in {call.name}")
            if pretraining and call.scalar_head:
                raise cannot(self.name, f"give {call.name} a scalar head")
        if self.families:
            self._check_family(training_call(flow).model)
        space = self.narrow(flow, cluster)
        if self.hybrid_sharding:
            space = replace(space, hybrid_sharding=True)
        else:
            space = replace(space, rules=(*space.rules, shards_over_all(self.name)))
        framework = self.framework or space.framework
        if self.generation_framework:
            framework += f"+{self.generation_framework}"
        space = replace(space, may_offload_trainer=self._has_row("call.offload_trainer"))
        return replace(space, engine=self.name, framework=framework, regimes=self.regimes)

    def _check_family(self, model: Model) -> None:
        other = "verl" if self.regimes else "deepspeed"
        remedy = f"Choose an engine that builds the model from its config.json, such as {other}."
        if model.vision:
            raise cannot(self.name, f"train {model.name}'s vision tower", remedy)
        if model.pattern and model.family in self.families:
            what = f"describe {model.name}, whose layers differ from those usual in its family"
            raise cannot(self.name, what, remedy)
        if model.qk_norm and model.family != "glm4_moe":
            raise cannot(self.name, f"give {model.name} its QK norms", remedy)
        if model.family not in self.families:
            remedy = f"It knows {', '.join(self.families)}. {remedy}"
            raise cannot(self.name, f"describe {model.name}, a {model.family} model", remedy)

    def export(
        self,
        plan: Plan,
        settings: Settings | None = None,
        folder: Path = Path(),
        workdir: Path = Path(),
    ) -> Export:
        planned = check_plan(self, plan)
        role = Role("", settings=settings or {}, folder=folder, workdir=workdir)
        export, missing = self._export(planned, role)
        nodes, each = planned.nodes(planned.gpus)
        program = " ".join(self.program(planned.flow)) or "your script"
        processes = {"gpu": "once per GPU", "node": "once per node", "job": "once"}[self.per]
        rest = planned.gpus % each
        where = f"{nodes - 1} x {each} + {rest}" if rest else f"{nodes} x {each}"
        notes = [f"For {program}, started {processes}, on {where} GPUs.", *export.notes]
        if missing:
            notes.append(f"Add your own {', '.join(missing)}.")
        return replace(export, notes=tuple(notes))

    def command(self, role: Role) -> Command:
        planned = check_plan(self, role.plan)
        program = role.run or self.program(planned.flow)
        if not program:
            message = f"the {self.name} engine needs your training script"
            remedy = "Give the role `run: [python3, train.py]`; the settings are appended."
            raise SettingError(("run",), message, remedy=remedy)
        if role.per not in (None, self.per):
            raise SettingError(
                ("per",),
                f"the {self.name} engine starts one process per {self.per}, not per {role.per}",
                remedy="Leave `per` out.",
            )
        export, missing = self._export(planned, role)
        if missing and not role.run:
            message = f"the {self.name} engine cannot start without {', '.join(missing)}"
            remedy = "Add them to the role's `settings`."
            raise SettingError(("settings",), message, remedy=remedy)
        notes = [f"Unless `run` sets them itself, add {', '.join(missing)}."] if missing else []
        return Command(
            (*program, *export.args, *role.args),
            per=self.per,
            env=export.env,
            files=export.files,
            ray=self.per == "job",
            notes=(*export.notes, *notes),
        )

    def read_files(self, settings: Settings, workdir: Path) -> tuple[Settings, Values]:
        """Return the settings that name no file to build on, and what those files hold."""
        rest = dict(settings)
        config = rest.pop("config", None) if self.reads_config else None
        if user_settings.is_open(config, ()):  # It lies in an asset that has yet to be staged.
            return rest, {}
        return rest, user_settings.read_config(config, workdir)

    def _user_settings(self, role: Role) -> UserSettings:
        settings, in_file = self.read_files(role.settings, role.workdir)
        written = {self.key(dotted(path)): (path, value) for path, value in leaves(settings)}
        return UserSettings(
            in_file,
            own={name: value for name, (_, value) in written.items()},
            arguments=self.stated([*role.run, *role.args]),
            paths={name: path for name, (path, _) in written.items()},
        )

    def _export(self, planned: CheckedPlan, role: Role) -> tuple[Export, list[str]]:
        """Return the export, and the names of the required settings that the user has not given.

        Later sources win: defaults, the user's file, settings, arguments, the plan.
        """
        config = role.settings.get("config") if self.reads_config else None
        if user_settings.is_resolved_at_start(config):
            raise SettingError(("settings", "config"), "`config` must be the path of a file")
        unstaged = isinstance(config, str) and "${assets." in config
        user = self._user_settings(role)
        in_file, arguments = user.in_file, user.arguments
        own = {dotted(path): user.own[name] for name, path in user.paths.items()}
        draft = self.draft(planned, user.given, role.folder)
        fixed = {self.key(name): value for name, value in draft.fixed.items()}
        self._check_agreement(user, fixed)
        self._check_settings(role, user)
        where = config or "your file"
        draft.notes += [
            f"{name} is {value} in the plan, in place of {in_file[name]} in {where}."
            for name, value in fixed.items()
            if in_file.get(name, value) not in (value, "auto")
        ]
        values: Values = {}
        for layer in (draft.fixed, own, in_file, draft.defaults):
            taken = SettingNames([*map(self.key, values), *arguments])
            values |= {name: value for name, value in layer.items() if self.key(name) not in taken}
        set_names = [self.key(name) for name, value in values.items() if value is not None]
        present = SettingNames([*set_names, *arguments])
        missing = [names[0] for names in draft.needs if not any(n in present for n in names)]
        if unstaged:
            missing = []
            draft.notes.append(f"Once it is staged, {config} goes under these settings.")
        args, files = self.spell(values, role.folder)
        export = Export(self.name, self.version, tuple(args), draft.env, files, tuple(draft.notes))
        return export, missing

    def _check_agreement(self, user: UserSettings, fixed: Values) -> None:
        """Refuse a setting or an argument whose value is not the plan's."""
        owned = SettingNames(fixed)
        for name, value in (user.own | user.arguments).items():
            if name not in owned or value in self.auto_values:
                continue
            if name not in fixed or not same_value(fixed[name], value):
                planned = f", in which it is {shown(fixed[name])}" if name in fixed else ""
                message = f"{name}: {shown(value)} contradicts the plan{planned}"
                raise SettingError(user.key_of(name), message, remedy=_USE_THE_PLAN)

    def _check_settings(self, role: Role, user: UserSettings) -> None:
        """Refuse a setting that is given twice, or that holds a secret."""
        seen = SettingNames(self.stated(role.run))
        for path, value in leaves(role.settings):
            name, key = self.key(dotted(path)), ("settings", *path)
            if name not in user.own:
                continue
            if name in seen:
                raise SettingError(key, f"{name} is set twice in this role", remedy="Keep one.")
            if self.reads_config and user_settings.is_resolved_at_start(value):
                message = f"{name} holds a secret or an address, and would be written to a file"
                remedy = "Pass it in `env` or `run`."
                raise SettingError(key, message, remedy=remedy)
            seen.add(name)
