"""The base class of importers, and the list of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import ClassVar

from meshwright.base.errors import InputError
from meshwright.engines import find_engine
from meshwright.engines.exporter import Exporter
from meshwright.engines.importers.model_names import model_from_setting
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.shared.syntax import nested
from meshwright.spec.flow import Flow
from meshwright.spec.hf_config import model_from_config
from meshwright.spec.job import Job
from meshwright.spec.model import Model

_CLASSES = {
    "megatron": "megatron:MegatronImporter",
    "torchtitan": "torchtitan:TorchtitanImporter",
    "maxtext": "maxtext:MaxTextImporter",
    "trainer": "huggingface:TrainerImporter",
    "trl": "huggingface:TrlImporter",
    "axolotl": "huggingface:AxolotlImporter",
    "llamafactory": "huggingface:LlamaFactoryImporter",
    "verl": "rl:VerlImporter",
    "slime": "rl:SlimeImporter",
    "areal": "rl:OmegaConfImporter",
    "nemo-rl": "rl:OmegaConfImporter",
}


class Importer:
    """Prepares a user's settings for an engine's table. Its methods are called in this order."""

    model_settings: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The settings that can name each model of the flow."""
    starts_ranks: bool = False
    """Whether its program takes every GPU of the node if no launcher starts it."""

    def __init__(self, engine: Exporter) -> None:
        self.engine = engine

    def gather(self, sheet: SettingSheet) -> None:
        """Load the job's settings, and those of the files that they name."""
        entry = sheet.entry
        named = entry.config_setting
        if named and not (entry.config or entry.printed):
            remedy = (
                "Run this from the folder that the job starts in, or name that file as the job."
            )
            if named.unknown:
                message = f"the job's config is not known: {named.unknown.cause}"
            else:
                message = f"the job's config {named.text} is not there"
            raise InputError(message, file=named.file, line=named.line or None, remedy=remedy)
        sheet.load_entry()

    def gpu_settings(self, sheet: SettingSheet) -> tuple[str, ...]:
        """Return the names of the settings that count the job's GPUs, if no launcher does."""
        return ()

    def gpus(self, sheet: SettingSheet) -> tuple[int, int] | None:
        """Return the GPUs in all and in a node, if the settings count them. 0 is not stated."""
        return None

    def server_gpus(self, sheet: SettingSheet) -> int:
        """Return the GPUs that the job uses beside those of its launcher's ranks."""
        return 0

    def model(self, sheet: SettingSheet, role: str) -> Model | None:
        """Return the model that the settings give for `actor`, `critic` or another role."""
        name = self.model_setting(sheet, role)
        if role == "actor" and (config := sheet.entry.model_config):
            with suppress(InputError):  # An excerpt of a log may hold only a part of it.
                return model_from_config(nested(dict(config)), sheet.text(name) or "the model", "")
        return model_from_setting(sheet, name, role) if sheet.text(name) else None

    def model_setting(self, sheet: SettingSheet, role: str) -> str:
        return sheet.first(*self.model_settings.get(role, ()), "")

    def model_sources(self, sheet: SettingSheet) -> Sequence[str]:
        """Return the settings that the actor's model was read from."""
        return (self.model_setting(sheet, "actor"),)

    def translate(self, sheet: SettingSheet, job: Job) -> None:
        """Restate what the table has no row for. `job` has only the model and the cluster."""

    def finish(self, sheet: SettingSheet, job: Job) -> Job:
        """Return the job that the table gave, with what no row can express."""
        return job

    def switches(self, sheet: SettingSheet, job: Job) -> dict[str, int]:
        """Return the traits of the framework that the settings replace."""
        return {}

    def framework(self, sheet: SettingSheet, flow: Flow) -> str:
        """Return the name of the job's cost traits."""
        return "+".join(filter(None, (self.engine.framework, self.engine.generation_framework)))


def external_engine(name: str) -> Exporter:
    engine = find_engine(name)
    if not (isinstance(engine, Exporter) and engine.table):
        raise InputError(f"the {engine.name} engine has no settings to read")
    return engine


def find_importer(name: str) -> Importer:
    """Return the importer of this name. Any other engine is read through its table alone."""
    if name == "verl-sft":  # No engine exports its settings, so it has a table of its own.
        found: Importer = resolve_name(f"{__package__}.verl_sft:IMPORTER")
        return found
    engine = external_engine(name)
    title = _CLASSES.get(engine.name, "importer:Importer")
    kind: type[Importer] = resolve_name(f"{__package__}.{title}")
    return kind(engine)
