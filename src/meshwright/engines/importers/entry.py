"""A command, a config or a log's settings that may be a job, and the engine that it is for."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.readers.commands import ProgramStart as ShellCommand
from meshwright.readers.configs import Config
from meshwright.readers.reading import Reading
from meshwright.readers.settings import Setting, setting_of

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_CONFIG_FLAGS = ("--config", "--job.config_file", "--job.config-file", "--config_file", "config")
_NOT_TRAINING = re.compile(
    r"conver|infer|generat(?!ive)|(?<![a-z])eval|preprocess|export|quantiz|merge|server|serve\b"
    r"|hf2|2hf|2mcore|2megatron|tokeniz|download|train_compile"
)
_PROGRAM_WORDS = ("axolotl", "llamafactory-cli", "lmf", "trl", "swift", "megatron")
_LAUNCHERS = frozenset(("python", "python3", "torchrun", "accelerate", "deepspeed", "bash"))
_TRAINING_WORDS = ("train", "sft", "pt", "dpo", "grpo", "kto", "rlhf", "reward", "rloo")
TRL_SETTINGS = {
    *("use_peft", "packing", "dataset_text_field", "dataset_mixer", "dataset_mixture"),
    *("num_generations", "max_completion_length", "max_prompt_length", "lora_target_modules"),
    *("dataset_num_proc", "dataset_train_split", "precompute_ref_log_probs", "use_vllm"),
}
_UNSUPPORTED = {
    r"^openrlhf": "OpenRLHF",
    r"^megatron$": "Megatron-SWIFT",
    r"^swift($|\.)|swift/cli/": "ms-swift",
    r"^tune$": "torchtune",
    r"deepy\.py": "GPT-NeoX",
}


@dataclass(frozen=True)
class JobEntry:
    """Where a job's settings start. It has a command, a config, or only `printed` settings."""

    reading: Reading | None = None
    command: ShellCommand | None = None
    file: Path | None = None
    line: int = 0
    printed: Sequence[Setting] = ()
    printed_gpus: Setting | None = None
    model_config: Mapping[str, Any] | None = None
    """The model's config.json, if a log prints it."""

    @property
    def program(self) -> str:
        return self.command.program if self.command else ""

    @property
    def is_logged(self) -> bool:
        """Whether it is read from a log, whose echoed command is no file that could be edited."""
        reading = self.reading
        is_echoed = (
            reading and reading.path and reading.source not in reading.files.sources.values()
        )
        return bool(self.printed or is_echoed)

    @property
    def words(self) -> list[str]:
        """The program's arguments that are no settings, such as `train` and a file's name."""
        return [word.text for word in self.command.positional] if self.command else []

    @property
    def place(self) -> str:
        if self.file is None:
            return "the command line"
        return f"{self.file}:{self.line}" if self.line else str(self.file)

    @cached_property
    def config_setting(self) -> Setting | None:
        """The argument that names the job's main config file."""
        if not self.command:
            return None
        named = self.command.get(*_CONFIG_FLAGS)
        if named and (named.unknown or str(named.value).endswith(CONFIG_SUFFIXES)):
            return named
        files = (word for word in self.command.positional if word.text.endswith(CONFIG_SUFFIXES))
        return next((setting_of("config", [word]) for word in files), None)

    @cached_property
    def config(self) -> Config | None:
        """The job's main config file, if it has one and that is there."""
        if not self.reading:
            return None
        if not self.command:
            return self.reading.entry_config
        named = self.config_setting
        return self.reading.config(named, self.command) if named else None

    @cached_property
    def names(self) -> set[str]:
        """The names of its settings, with underscores and without leading dashes."""
        settings = [*self.printed, *(self.command.settings if self.command else ())]
        settings += self.config.settings.values() if self.config else ()
        return {setting.key.replace("-", "_") for setting in settings}

    def has(self, *names: str) -> bool:
        """Return whether it has one of these settings. A name that ends in a dot is a section."""
        sections = tuple(name for name in names if name.endswith("."))
        return not self.names.isdisjoint(names) or any(n.startswith(sections) for n in self.names)

    def runs(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.program, re.IGNORECASE))

    def error(self, message: str, remedy: str = "") -> InputError:
        return InputError(message, file=self.file, line=self.line or None, remedy=remedy)


def submits_a_command(entry: JobEntry) -> bool:
    """Return whether a program's arguments hold the command of another, which it starts."""
    words = [word.text for word in entry.command.arguments] if entry.command else []
    return "--" in words and not _LAUNCHERS.isdisjoint(words[words.index("--") :])


def may_train(entry: JobEntry) -> bool:
    """Return False for a program that converts, evaluates or serves, whatever settings it takes."""
    name = Path(entry.program).name
    if entry.program.startswith("-") or submits_a_command(entry):
        return False
    if name in _PROGRAM_WORDS:
        return next(iter(entry.words), "") in _TRAINING_WORDS
    if entry.command and not re.search(r"[./\ufffd]", entry.program):
        # Of the programs without a path or a suffix, cp and cat also take a config.
        return bool(entry.command.wrappers or len(entry.command.settings) > 3)
    return not _NOT_TRAINING.search(name.lower()) or bool(re.search("train(?!_compile)", name))


def _is_trainer(entry: JobEntry) -> bool:
    steps = entry.has("gradient_accumulation_steps", "num_train_epochs")
    return entry.has("per_device_train_batch_size") or (steps and entry.has("output_dir"))


def _builds_on_nemo_rl(entry: JobEntry) -> bool:
    parents = entry.config.get("defaults") if entry.config else None
    # Hydra's own `defaults` name groups, and no files.
    return bool(parents and re.search(r"\.yaml\b", str(parents.value)))


def _is_maxtext(entry: JobEntry) -> bool:
    if entry.command and not entry.runs("train"):  # All of its tools take the same config.
        return False
    inherits = entry.has("base_config") and entry.has("per_device_batch_size", "model_name")
    return inherits or entry.runs("maxtext") or entry.has("ici_fsdp_parallelism", "remat_policy")


def _is_trl(entry: JobEntry) -> bool:
    if entry.runs(r"^trl$|^trl\.|(^|/)trl/"):
        return True
    usual_script = entry.runs(r"sft\w*\.py$") and entry.has("dataset_name")
    # Other scripts for DPO count pairs as TRL does.
    usual_script |= entry.runs(r"(dpo|grpo)\w*(\.py)?$")
    return _is_trainer(entry) and (usual_script or entry.has(*TRL_SETTINGS))


# The first test that holds decides, since later engines' settings also occur in earlier ones.
_RECOGNISERS: dict[str, Callable[[JobEntry], bool]] = {
    "verl-sft": lambda e: e.runs(r"verl.*sft_trainer") or e.has("model.partial_pretrain"),
    "verl": lambda e: e.has("actor_rollout_ref.", "worker.actor.") or e.runs(r"verl.*main_ppo"),
    "slime": lambda e: e.has("rollout_batch_size", "actor_num_nodes", "actor_num_gpus_per_node"),
    "areal": lambda e: e.has("allocation_mode", "gconfig.", "actor.backend", "cluster.fileroot"),
    "nemo-rl": lambda e: (
        (e.has("policy.") and e.has("grpo.", "ppo.", "sft.", "dpo.", "cluster."))
        or _builds_on_nemo_rl(e)
        or e.has("policy.model_name", "policy.megatron_cfg.", "policy.dtensor_cfg.")
        or e.runs(r"examples/run_(vlm_)?(grpo|ppo)\w*\.py$")
    ),
    "torchtitan": lambda e: e.runs("torchtitan") or e.has("model.flavor", "job.config_file"),
    "maxtext": _is_maxtext,
    "axolotl": lambda e: (
        e.runs("^axolotl") or (e.has("base_model") and e.has("sequence_len", "datasets"))
    ),
    "llamafactory": lambda e: (
        (e.runs("llamafactory|^lmf$") and not e.has("model_class"))
        or (e.has("stage") and e.has("finetuning_type", "template"))
    ),
    "trl": _is_trl,
    "trainer": _is_trainer,
    "megatron": lambda e: (
        e.has("micro_batch_size", "tensor_model_parallel_size", "global_batch_size", "batch_size")
        and e.has("num_layers", "encoder_num_layers", "seq_length")
        and bool(e.command or e.printed)
    ),
}
IMPORTED_ENGINES = tuple(name for name in _RECOGNISERS if name != "verl-sft")


def unsupported_engine(entry: JobEntry) -> str:
    """Return the name of a known trainer whose settings look like ours and mean other things."""
    return next((name for pattern, name in _UNSUPPORTED.items() if entry.runs(pattern)), "")


def recognise(entry: JobEntry) -> str:
    """Return the name of the importer for an entry, or nothing if it is no training job."""
    if not may_train(entry) or unsupported_engine(entry):
        return ""
    return next((name for name, holds in _RECOGNISERS.items() if holds(entry)), "")
