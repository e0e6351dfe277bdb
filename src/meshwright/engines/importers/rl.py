"""Users' jobs for verl, slime, AReaL and NeMo RL, whose tables also know their older settings."""

import os
from collections.abc import Sequence
from pathlib import Path

from meshwright.engines.external.slime import CRITIC_FLAG
from meshwright.engines.external.verl.reading import KL_IN_LOSS, KL_IN_REWARD
from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.inheritance import load_inherited, resolve_references
from meshwright.engines.importers.megatron import load_flags, translate_trainer
from meshwright.engines.importers.megatron_model import SHAPE_SETTINGS, model_from_flags
from meshwright.engines.importers.rl_dialects import (
    restate_agent_forks,
    restate_easy_r1,
    restate_first_areal,
)
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.rl_exporter import RLExporter
from meshwright.spec.job import Job
from meshwright.spec.model import Model

_VERL_CONFIGS = ("ppo_trainer", "ppo_megatron_trainer")
_VERL_ESTIMATORS = (
    *("gae", "grpo", "remax", "rloo", "opo", "gpg", "grpo_passk"),
    *("reinforce_plus_plus", "reinforce_plus_plus_baseline"),
)
_NEMO_CONFIGS = [f"{a}_math_1B{b}.yaml" for a in ("grpo", "ppo") for b in ("", "_megatron")]
"""The examples whose settings NeMo RL's table has as its defaults."""
_GPU_COUNTS = ("nodes", "gpus_per_node", "num-gpus", "num-gpus-per-node")


class RLImporter(Importer):
    engine: RLExporter

    def gpu_settings(self, sheet: SettingSheet) -> tuple[str, ...]:
        return tuple(name for name in sheet.sources if name.endswith(_GPU_COUNTS))

    def gpus(self, sheet: SettingSheet) -> tuple[int, int] | None:
        try:
            return self.engine.total_gpus(sheet.values)
        except (TypeError, ValueError):
            names = self.gpu_settings(sheet)
            name = next((n for n in names if not isinstance(sheet.get(n, 1), int)), "")
            raise sheet.error(name, f"{sheet.written(name)} is no count of GPUs") from None

    def model_setting(self, sheet: SettingSheet, role: str) -> str:
        return sheet.first(*self.engine.model_settings.get(role, ()), "")

    def finish(self, sheet: SettingSheet, job: Job) -> Job:
        for name, sentence in self.engine.unpriced(sheet.values).items():
            sheet.used.add(name)
            sheet.assumed[name] = sentence
        return job


class VerlImporter(RLImporter):
    def gather(self, sheet: SettingSheet) -> None:
        entry = sheet.entry
        if entry.has("worker.actor."):
            super().gather(sheet)
            return restate_easy_r1(sheet)
        sheet.load_arguments()
        name = sheet.text("config-name").removesuffix(".yaml")
        path = self._own_config(sheet, name) if name not in ("", *_VERL_CONFIGS) else None
        config = entry.reading.config_at(path) if entry.reading and path else entry.config
        if config:
            load_inherited(sheet, config, "defaults", built_in=_VERL_CONFIGS)
            sheet.load_arguments()
            if "ppo_megatron_trainer" in sheet.text("defaults"):
                sheet.put("config-name", "ppo_megatron_trainer", "defaults")
        elif name not in ("", *_VERL_CONFIGS):
            sheet.ignore("config-name", "is not here, so verl's defaults stand for its settings.")
        if not entry.printed:
            _load_forks_defaults(sheet, name if name in _VERL_CONFIGS else _VERL_CONFIGS[0])
        resolve_references(sheet)
        restate_agent_forks(sheet)
        if not sheet.get("critic.enable"):
            sheet.check_word("algorithm.adv_estimator", _VERL_ESTIMATORS, "GRPO, without a critic")

    def finish(self, sheet: SettingSheet, job: Job) -> Job:
        switch = next(filter(sheet.get, (KL_IN_REWARD, KL_IN_LOSS)), "")
        if job.flow == "remax" and switch:
            sheet.reported["has_reference"] = True
            sheet.ignore(switch, "adds a reference, whose pass and memory are not priced in ReMax.")
        return super().finish(sheet, job)

    def _own_config(self, sheet: SettingSheet, name: str) -> Path | None:
        """Return the file of `--config-name`. Hydra looks for it beside the program."""
        command = sheet.entry.command
        start = (command and command.folder) or Path()
        program = sheet.entry.program
        beside = Path(program if program.endswith(".py") else program.replace(".", "/")).parent
        folder = sheet.text("config-path") or sheet.text("config-dir") or "config"
        paths = (each / folder / f"{name}.yaml" for each in (start / beside, start))
        return next(filter(os.path.isfile, paths), None)


def _load_forks_defaults(sheet: SettingSheet, name: str) -> None:
    """Take the defaults from the copy of verl in the job's folder, as early forks have one."""
    reading, command = sheet.entry.reading, sheet.entry.command
    path = Path("verl", "trainer", "config", f"{name}.yaml")
    if not (reading and command and (command.folder / path).is_file()):
        return
    config = reading.config_at(command.folder / path)
    if config.get("defaults"):  # Today's is made of many files, and the table has its values.
        return
    for setting in config.settings.values():
        if setting.value is not None and sheet.key(setting.key) not in sheet.sources:
            sheet.put(sheet.key(setting.key), setting.value)
    # Before that setting, it always had a reference.
    sheet.default(KL_IN_REWARD, not sheet.get(KL_IN_LOSS))
    sheet.assumed["defaults"] = f"verl's defaults are taken from {path}."


class SlimeImporter(RLImporter):
    def gather(self, sheet: SettingSheet) -> None:
        load_flags(sheet)
        if config := sheet.named_config(CRITIC_FLAG):
            sheet.load_config(config, f"{CRITIC_FLAG}.")

    def model(self, sheet: SettingSheet, role: str) -> Model | None:
        if role != "actor":
            return None
        return model_from_flags(sheet) or super().model(sheet, role)

    def model_sources(self, sheet: SettingSheet) -> Sequence[str]:
        return SHAPE_SETTINGS if "hidden-size" in sheet else super().model_sources(sheet)

    def translate(self, sheet: SettingSheet, job: Job) -> None:
        translate_trainer(sheet, job.model)
        # Only the checkpoint's name matters, which may be known though its folder is not.
        if "hf-checkpoint" in sheet.unknown:
            sheet.put("hf-checkpoint", sheet.text("hf-checkpoint"), "hf-checkpoint")


class OmegaConfImporter(RLImporter):
    """For AReaL and NeMo RL: a YAML file that may build on others, and overrides."""

    def gather(self, sheet: SettingSheet) -> None:
        entry, named = sheet.entry, sheet.entry.config_setting
        if entry.config:
            load_inherited(sheet, entry.config, "defaults", if_missing=_NEMO_CONFIGS[:1])
            sheet.load_arguments()
        elif named and Path(named.text).name in _NEMO_CONFIGS:
            sheet.load_arguments()
            sheet.ignore("config", "is not here, and is taken to be as NeMo RL ships it.")
        else:
            super().gather(sheet)
        resolve_references(sheet)
        if entry.has("ppo.gen.", "dataset.train_bs_n_seqs"):
            restate_first_areal(sheet)
        elif self.engine.name == "areal":  # Its earlier SFT configs call the actor `model`.
            for name in [name for name in sheet.sources if name.startswith("model.")]:
                sheet.rename(name.replace("model.", "actor.", 1), name)

    def translate(self, sheet: SettingSheet, job: Job) -> None:
        sections = {name.partition(".")[0] for name in sheet.values}
        data_type = {sheet.text("train_dataset.type")}
        if other := sections & {"distillation", "rm"} or data_type & {"rw", "dpo"}:
            raise sheet.entry.error(f"{min(other)} is a method that cannot be estimated")
        if "dpo" in sections:  # NeMo RL counts pairs, and its table sequences.
            sheet.flow = "dpo"
            for name in ("policy.train_global_batch_size", "policy.train_micro_batch_size"):
                sheet.derive(name, lambda pairs: 2 * pairs, name)
