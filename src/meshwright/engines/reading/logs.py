"""What each engine prints of its settings as it starts, and the command that a log echoes."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.readers.printed import LogHead, PrintedLine
from meshwright.readers.settings import Setting
from meshwright.readers.values import Source

if TYPE_CHECKING:
    from meshwright.readers.reading import Reading

Settings = dict[str, Setting]

_PROGRAMS = ("python", "torchrun", "deepspeed", "accelerate", "llamafactory-cli", "axolotl")
_WRAPPERS = r"(?:\w+=\S* )*(?:(?:srun|mpirun|mpiexec|ray job submit|uv run|stdbuf|nohup) .*?)?"
_COMMAND = rf"{_WRAPPERS}(?:\S*/)?(?:{'|'.join(_PROGRAMS)})[\d.]* "
# What stands before a command: bash's trace, a prompt, or the words of a launcher.
_ECHO = r"^(?:\++ |\$ |.*Running entrypoint for job \S+: |.* with command: |.*\] cmd = )?"
_MAX_COMMANDS = 200


@dataclass(frozen=True)
class LoggedSettings:
    """What a log says of its job. Every setting has its line in the log."""

    path: Path
    engine: str = ""
    """The engine that printed `settings`, or "" if the log only echoes a command."""
    settings: Settings = field(default_factory=dict)
    """Typed, with the engine's defaults. Megatron's and slime's have argparse's names."""
    script: str = ""
    """The command that the log echoes, with the variables that it uses, on the log's own lines."""
    model_config: dict[str, Any] = field(default_factory=dict)
    """The model's config.json, where transformers printed it."""
    gpus: Setting | None = None
    device_name: Setting | None = None
    device_gib: Setting | None = None
    saved_config: Path | None = None
    """The whole config, which AReaL does not print but saves beside its logs."""

    @cached_property
    def reading(self) -> "Reading | None":
        """The saved config or else the echoed command, read without our own environment."""
        from meshwright.readers.files import Files, absolute
        from meshwright.readers.reading import Caller, Reading, read_config

        if self.saved_config:
            return read_config(self.saved_config)
        if not self.script:
            return None
        return Reading(Source(self.path, self.script), Files(), Caller((), {}, absolute(".")))


def read_logged_settings(path: Path) -> LoggedSettings | None:
    """Return what a log prints of its job's settings, or None if it prints none."""
    log = LogHead(path)
    engine, settings = next(
        ((engine, found) for engine, read in _PRINTOUTS.items() if (found := read(log))), ("", {})
    )
    if engine == "megatron" and "rollout_batch_size" in settings:
        engine = "slime"
    script = _echoed_script(log)
    beside = path.with_name("config.yaml")
    is_areal = not settings and log.first(" Train step ", r"Train step \d+/\d+ done")
    saved_config = beside if is_areal and beside.is_file() else None
    if not (settings or script or saved_config):
        return None
    model = log.nested("Model config ", r"Model config (?:after override: )?\w+ (?=\{$)")
    return LoggedSettings(
        path,
        engine,
        settings,
        script,
        {name: setting.value for name, setting in model.items()},
        _gpus(log, engine, settings),
        _first_value(log, "device", _DEVICE_NAMES),
        _first_value(log, "device memory", _DEVICE_SIZES),
        saved_config,
    )


def _verl(log: LogHead) -> Settings:
    return log.nested("{'actor_rollout_ref': ", r"(?=\{'actor_rollout_ref': )")


def _nemo_rl(log: LogHead) -> Settings:
    settings = log.nested("Final config:", r"Final config:$")
    return settings if "policy.model_name" in settings else {}


def _megatron(log: LogHead) -> Settings:
    # DeepSpeed's config.py lists its own settings in the same way.
    pattern = r"^(?!.*config\.py)(?:.*?\s)??(\w+) \.{3,}(?: |$)(.*)"
    starts = ("- arguments -", " accumulate_allreduce_grads_in_fp32 ..", " num_layers ..")
    listings = (log.listed(start, pattern, end="end of arguments") for start in starts)
    settings = next((each for each in listings if "num_layers" in each), {})
    # The vocabulary is padded only after the arguments are printed.
    padded = log.value("padded_vocab_size", "padded vocab (size: ", r"new size: (\d+)")
    return settings | {padded.name: padded} if settings and padded else settings


def _maxtext(log: LogHead) -> Settings:
    return log.listed("Config param ", r"Config param (\w+):(.*)")


_TITAN_SENTENCES = (
    ("model.name", "Building ", r"Building (?!device|\d)(\w+) [\w.-]+(?: with \w+\(|$)"),
    ("model.flavor", "Building ", r"Building (?!device|\d)\w+ ([\w.-]+)(?: with \w+\(|$)"),
    ("training.local_batch_size", "local batch size ", r"local batch size (\d+)"),
    ("training.global_batch_size", "local batch size ", r"global batch size (\d+)"),
    ("training.seq_len", "local batch size ", r"sequence length (\d+)"),
    ("activation_checkpoint.mode", " checkpointing to the", r"Applied (full|selective) activation"),
)
_TITAN_SWITCHES = {
    "compile.enable": "Compiling each TransformerBlock",
    "training.enable_cpu_offload": "Applied CPU Offloading",
}
_TITAN_DEGREES = {
    "pp": "pipeline_parallel_degree",
    "dp_replicate": "data_parallel_replicate_degree",
    "dp_shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "ep": "expert_parallel_degree",
}


def _torchtitan(log: LogHead) -> Settings:
    """Read the config if it was asked to print that, and else the sentences that it always logs."""
    mesh = _titan_mesh(log)
    if config := log.nested("Running with configs: {", r"Running with configs: "):
        return config | mesh if "training.seq_len" in config else {}
    if not mesh:
        return {}
    told = (log.value(*sentence) for sentence in _TITAN_SENTENCES)
    settings = mesh | {setting.name: setting for setting in told if setting}
    for name, mark in _TITAN_SWITCHES.items():
        if found := log.first(mark):
            settings[name] = log.setting(name, True, found[0].number)
    # Its default is selective, and it says nothing of none. The model is built before step 1.
    if not log.first(" checkpointing to the") and (start := log.first("Training starts at step")):
        name = "activation_checkpoint.mode"
        settings[name] = log.setting(name, "none", start[0].number)
    return settings


def _titan_mesh(log: LogHead) -> Settings:
    if not (found := log.first(" device mesh with ", r"Building (?:\d-D )?device mesh with (.*)")):
        return {}
    line, text = found[0].number, found[1][1]
    sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d{1,9})", text)}
    if not sizes:
        counts = map(int, re.findall(r"\b\d{1,9}\b", text))
        sizes = dict(zip(re.findall(r"'(\w+)'", text), counts, strict=False))
    if "dp_shard_in_ep" in sizes or "dp_shard_mod_ep" in sizes:
        # Experts took the inner part of the shard dimension, with all of cp.
        inner = sizes.get("dp_shard_in_ep", 1)
        sizes["dp_shard"] = sizes.get("dp_shard_mod_ep", 1) * inner
        sizes["ep"] = inner * sizes.get("cp", 1)
    sizes.setdefault("dp_shard", sizes.get("dp", 1))
    named = {f"parallelism.{name}": sizes.get(key, 1) for key, name in _TITAN_DEGREES.items()}
    return {name: log.setting(name, size, line) for name, size in named.items()}


_TRAINER_SENTENCES = (
    ("per_device_train_batch_size", "Instantaneous batch size per device", r"= (\d+)$"),
    ("gradient_accumulation_steps", "Gradient Accumulation steps", r"= (\d+)$"),
    (
        "model_name_or_path",
        "loading configuration file ",
        r"file config.json from cache at .*/models--([^/]+)/",
    ),
    ("model_name_or_path", "loading configuration file ", r"file (\S+)/config.json$"),
)


def _trainer(log: LogHead) -> Settings:
    told = (log.value(*sentence) for sentence in _TRAINER_SENTENCES)
    settings = {setting.name: setting for setting in told if setting}
    if name := settings.get("model_name_or_path"):
        settings[name.name] = name._replace(value=str(name.value).replace("--", "/"))
    # TRL's scripts print their model's and data's arguments on a line each.
    for mark in ("Model parameters ", "Script parameters ", "Data parameters "):
        settings |= log.nested(mark, rf"{mark}(?=\w+\()")
    settings |= log.listed("_n_gpu=", r"^(\w+)=(.*),$", end=r"^\)$")
    return settings if "per_device_train_batch_size" in settings else {}


_PRINTOUTS: dict[str, Callable[[LogHead], Settings]] = {
    "verl": _verl,
    "nemo-rl": _nemo_rl,
    "megatron": _megatron,
    "maxtext": _maxtext,
    "torchtitan": _torchtitan,
    "trainer": _trainer,
}


def _gpus(log: LogHead, engine: str, settings: Settings) -> Setting | None:
    """Return the number of GPUs where the log states it, and no setting does."""
    if engine == "megatron":
        return settings.get("world_size")
    if engine == "maxtext":
        return log.value("devices", "Num_devices: ", r"Num_devices: (\d+)")
    if engine == "torchtitan":
        degrees = list(_titan_mesh(log).values())[:-1]  # Experts spread inside the others.
        count = math.prod(degree.value for degree in degrees)
        return log.setting("GPUs", count, degrees[0].line) if degrees else None
    if engine == "trainer" and (found := log.first("Total train batch size", r"= (\d[\d,]*)$")):
        names = ("per_device_train_batch_size", "gradient_accumulation_steps")
        each = [settings[name].value for name in names if name in settings]
        if len(each) == 2 and all(isinstance(count, int) and count for count in each):
            total = int(found[1][1].replace(",", ""))
            return log.setting("GPUs", total // math.prod(each), found[0].number)
    return None


_DEVICE_NAMES = (
    (" capacity: ", r"[A-Z]+ capacity: (.+) with [\d.]+GiB"),
    ("NVIDIA ", r"\b(NVIDIA (?:G?[ABH]\d{2,3}|L\d{1,2}S?)(?:[- ](?:SXM\d?|PCI[eE]|NVL|\d+GB))*)\b"),
    ("Instinct MI", r"(AMD Instinct MI\d{3}X?)"),
)
_DEVICE_SIZES = (
    (" capacity: ", r"capacity: .+ with ([\d.]+)GiB"),
    ("total capacity of ", r"total capacity of ([\d.]+) GiB"),
    ("'total_GB': ", r"'total_GB': ([\d.]+)"),
    ("used/total (GB): ", r"used/total \(GB\): [\d.]+/([\d.]+)"),
    ("total_gpu_memory (", r"total_gpu_memory \(([\d.]+)GiB"),
)


def _first_value(log: LogHead, name: str, ways: tuple[tuple[str, str], ...]) -> Setting | None:
    return next((found for way in ways if (found := log.value(name, *way))), None)


def _echoed_script(log: LogHead) -> str:
    """Return the longest command that the log echoes, as a script with the log's line numbers."""
    commands = []
    for program in _PROGRAMS:
        for line in islice(log.lines_with(program), _MAX_COMMANDS):
            if found := re.match(rf"{_ECHO}(?={_COMMAND})", line.text):
                commands.append(_whole_command(log, line._replace(text=line.text[found.end() :])))
    command = max(commands, key=lambda lines: sum(len(line.text) for line in lines), default=[])
    if not any(re.search(r" --\w| [\w.+]+=", line.text) for line in command):
        return ""
    texts = {line.number: line.text for line in command}
    if any("$" in text for text in texts.values()):
        # A script that was pasted into its log still has its variables.
        before = islice(log.lines_from(1), command[0].number - 1)
        assignment = r"""(?:export )?\w+=(?:[^\s'"`(]|"[^"]*"|'[^']*')*(?:\s+#.*)?"""
        texts |= {line.number: line.text for line in before if re.fullmatch(assignment, line.text)}
    return "".join(texts.get(number, "") + "\n" for number in range(1, max(texts) + 1))


def _whole_command(log: LogHead, first: PrintedLine) -> list[PrintedLine]:
    lines = [first]
    for line in log.lines_from(first.number + 1) if first.text.endswith("\\") else ():
        lines.append(line)
        if not line.text.endswith("\\"):
            break
    return lines
