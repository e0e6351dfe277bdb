"""How a Trainer's job is sharded: by its own settings, DeepSpeed's or accelerate's."""

import re
from typing import Any

from meshwright.engines.importers.sheet import SettingSheet
from meshwright.spec.cluster import Cluster

ZERO_SECTION = "deepspeed.zero_optimization"
ZERO_STAGE = f"{ZERO_SECTION}.stage"
_STAGE_IN_A_NAME = re.compile(r"(?:z|zero|stage|ds)[-_]?([0-3])(?!\d)")
_FSDP_STAGES = {
    **dict.fromkeys(("full_shard", "hybrid_shard", "1", "4", "true"), 3),
    **dict.fromkeys(("shard_grad_op", "hybrid_shard_zero2", "2", "5", "false"), 2),
    **dict.fromkeys(("no_shard", "3"), 0),
}
_SHARDING_STRATEGIES = [word.upper() for word in _FSDP_STAGES if "shard" in word]
_WORDS = {
    "accelerate.distributed_type": (
        *("NO", "DEEPSPEED", "FSDP", "XLA", "TPU", "MEGATRON_LM"),
        *(f"MULTI_{kind}" for kind in ("GPU", "CPU", "NPU", "MLU", "XPU", "HPU", "MUSA", "SDAA")),
        "MULTI_NEURON",
    ),
    "accelerate.mixed_precision": ("no", "fp16", "bf16", "fp8"),
    "accelerate.fsdp_sharding_strategy": _SHARDING_STRATEGIES,
    "fsdp_config.sharding_strategy": _SHARDING_STRATEGIES,
}
"""The words that accelerate takes for these settings."""
_VARIABLES = re.compile(
    r"ACCELERATE_(USE_FSDP|USE_DEEPSPEED|MIXED_PRECISION|DEEPSPEED_CONFIG_FILE)"
    r"|(PARALLELISM_CONFIG_\w+_SIZE)"
)
_SHIPPED_WITH_TRL = re.compile(r"zero[123]|fsdp[12]|multi_gpu")
"""The configs that `--accelerate_config` takes by name. Each starts eight processes."""
_SECTIONS = ("deepspeed_config.", "fsdp_config.", "parallelism_config.")
_REPEATED_IN_DEEPSPEED = {
    "deepspeed.train_micro_batch_size_per_gpu": ("per_device_train_batch_size", "micro_batch_size"),
    "deepspeed.gradient_accumulation_steps": ("gradient_accumulation_steps",),
}


def gather_files(sheet: SettingSheet) -> None:
    """Load accelerate's settings under `accelerate.`, and the files for DeepSpeed and FSDP."""
    _gather_accelerate(sheet)
    sheet.rename("deepspeed", "accelerate.deepspeed_config_file")
    for section in ("deepspeed", "fsdp_config"):
        if sheet.text(section) and (config := sheet.named_config(section)):
            sheet.load_config(config, f"{section}.")
            sheet.drop(section)
    for name, choices in _WORDS.items():
        sheet.check_word(name, choices)


def _gather_accelerate(sheet: SettingSheet) -> None:
    command = sheet.entry.command
    # `accelerate launch` passes its settings on in variables, which a script may also set itself.
    for name, variable in command.env.items() if command else ():
        if found := _VARIABLES.fullmatch(name):
            sheet.load(None, [variable], "environment.")
            sheet.rename(f"accelerate.{(found[1] or found[2]).lower()}", f"environment.{name}")
    for wrapper in command.wrappers if command else ():
        if wrapper.name != "accelerate":
            continue
        sheet.load(wrapper, wrapper.settings, "accelerate.")
        if config := sheet.named_config("accelerate.config_file"):
            sheet.load_config(config, "accelerate.")
            sheet.load(wrapper, wrapper.settings, "accelerate.")
            sheet.drop("accelerate.config_file")
    if sheet.entry.program == "trl" or "accelerate_config" in sheet:
        _gather_trls_launch(sheet)
    # Its file has sections, where its flags have the same names without them.
    for name in list(sheet.values):
        for section in _SECTIONS:
            if name.startswith(f"accelerate.{section}"):
                prefix = "fsdp_" if section == "fsdp_config." else ""
                sheet.rename(name.replace(section, prefix), name)


def _gather_trls_launch(sheet: SettingSheet) -> None:
    """Load the settings that the `trl` command hands on to `accelerate launch`."""
    name = sheet.first("accelerate_config", "config_file")
    if config := sheet.named_config(name):
        sheet.load_config(config, "accelerate.")
    elif name in sheet:
        sheet.rename("accelerate.config_file", name)
        if _SHIPPED_WITH_TRL.fullmatch(sheet.text(name)):
            sheet.put("accelerate.num_processes", 8, name)
    for flag in ("num_processes", "num_machines", "mixed_precision"):
        sheet.derive(f"accelerate.{flag}", lambda value: value, flag)


def translate_sharding(sheet: SettingSheet, cluster: Cluster) -> None:
    kind = sheet.text("accelerate.distributed_type")
    if "accelerate.config_file" in sheet:
        kind = _guess_from_missing_file(sheet, "accelerate.config_file")
    own_fsdp = sheet.get("fsdp") or "fsdp" in sheet.unknown or "fsdp_version" in sheet
    if "deepspeed" in sheet and sheet.text("deepspeed"):
        _guess_from_missing_file(sheet, "deepspeed")
    has_section = any(name.startswith("deepspeed.") for name in sheet.sources if name in sheet)
    if has_section or kind == "DEEPSPEED" or sheet.get("accelerate.use_deepspeed"):
        _translate_deepspeed(sheet, usual_stage=0 if has_section else 2)
    elif own_fsdp or kind == "FSDP" or sheet.get("accelerate.use_fsdp"):
        _translate_fsdp(sheet, cluster)
    elif not kind and cluster.gpus > 1 and _may_use_accelerates_default(sheet):
        sheet.assumed["zero"] = (
            "Nothing here shards the model, so each GPU holds all of it. If accelerate's config "
            "does, estimate the command that names it, or give --zero."
        )
    if "bf16" not in sheet and "fp16" not in sheet:
        for dtype in ("bf16", "fp16"):
            precision = sheet.first(f"deepspeed.{dtype}.enabled", "accelerate.mixed_precision")
            sheet.derive(dtype, lambda value, d=dtype: value in (True, d) or None, precision)
    if sheet.get("accelerate.mixed_precision") == "fp8":
        sheet.state("call.dtype", lambda _: "fp8", "accelerate.mixed_precision")


def _may_use_accelerates_default(sheet: SettingSheet) -> bool:
    command = sheet.entry.command
    return not command or any(wrapper.name == "accelerate" for wrapper in command.wrappers)


def _guess_from_missing_file(sheet: SettingSheet, name: str) -> str:
    """Take what the name of a missing file says, and return the kind of sharding."""
    text = sheet.text(name).lower().rpartition("/")[2]
    if stage := _STAGE_IN_A_NAME.search(text):
        sheet.put(ZERO_STAGE, int(stage[1]), name)
        meaning = f"ZeRO stage {stage[1]}"
        if re.search("(?<!no.)(?<!no)offload", text):
            meaning += " with offloading"
            sheet.put(f"{ZERO_SECTION}.offload_optimizer.device", "cpu", name)
            sheet.put(f"{ZERO_SECTION}.offload_param.device", "cpu", name)
    elif name != "deepspeed" and re.search("fsdp|ddp|multi.?gpu|single", text):
        meaning = "FSDP" if "fsdp" in text else "no sharding"
    else:
        sheet.lacking["layout.zero"] = sheet.unknown.get(name) or sheet.sources[name][0]
        return ""
    sheet.ignore(name, f"is not here, and from its name it is taken to ask for {meaning}.")
    return meaning


def _translate_deepspeed(sheet: SettingSheet, usual_stage: int) -> None:
    sheet.rename(ZERO_STAGE, "accelerate.zero_stage")
    if sheet.get(ZERO_STAGE) == "auto":
        sheet.derive(ZERO_STAGE, lambda stage: stage, "accelerate.zero_stage")
    sheet.default(ZERO_STAGE, usual_stage)
    for part in ("optimizer", "param"):
        device = f"{ZERO_SECTION}.offload_{part}.device"
        sheet.rename(device, f"accelerate.offload_{part}_device")
        if sheet.get(device) == "nvme":
            sheet.ignore(device, "is priced as offloading to host memory.")
            sheet.put(device, "cpu", device)
    sheet.derive(
        f"{ZERO_SECTION}.offload_optimizer.device",
        lambda on: "cpu" if on else None,
        f"{ZERO_SECTION}.cpu_offload",
    )
    if sheet.get(ZERO_STAGE) != 3:
        sheet.drop(f"{ZERO_SECTION}.offload_param.device")
    for name, own_names in _REPEATED_IN_DEEPSPEED.items():
        own = sheet.first(*own_names)
        if isinstance(sheet.get(name), int) and sheet.get(own, sheet.get(name)) != sheet.get(name):
            message = f"{sheet.written(name)} in DeepSpeed's file differs from {sheet.written(own)}"
            sheet.faults.append(sheet.error(name, message, 'The Trainer needs "auto" there.'))


def _translate_fsdp(sheet: SettingSheet, cluster: Cluster) -> None:
    def named(*names: str) -> str:
        prefixes = ("fsdp_config.", "accelerate.fsdp_")
        return sheet.first(*(prefix + name for name in names for prefix in prefixes))

    strategies = ("fsdp", named("sharding_strategy"), named("reshard_after_forward"))
    sheet.state("layout.zero", _fsdp_stage, *strategies)
    if any(re.search("hybrid|^[45]$", sheet.text(name).lower()) for name in strategies):
        group = min(cluster.gpus, cluster.gpus_per_node)
        sheet.state("layout.fsdp_group", lambda *_: group, *strategies)
    offload = named("offload_params", "cpu_offload")
    sheet.state(
        "call.offload_parameters",
        lambda on, words: bool(on) or "offload" in str(words),
        offload,
        "fsdp",
    )
    checkpointing = named("activation_checkpointing")
    sheet.derive("gradient_checkpointing", lambda on: on or None, checkpointing)
    sheet.drop("fsdp")
    for degree in ("tp", "cp"):
        size = f"accelerate.parallelism_config_{degree}_size"
        sheet.state(f"layout.{degree}", lambda value: value, size)
    state_mesh(
        sheet, *(f"accelerate.parallelism_config_dp_{k}_size" for k in ("shard", "replicate"))
    )


def state_mesh(sheet: SettingSheet, shard: str, replicate: str, context: str = "") -> None:
    """State dp and the sharding group, given the settings for the two data-parallel degrees."""
    if sheet.get(shard, -1) == -1 and shard not in sheet.unknown:
        return
    sheet.state("layout.dp", lambda ranks, copies: ranks * (copies or 1), shard, replicate)
    sheet.state("layout.fsdp_group", lambda ranks, cp: ranks * (cp or 1), shard, context)


def _fsdp_stage(words: Any, strategy: Any, reshards: Any) -> int:
    listed = [] if isinstance(words, bool) else re.findall(r"\w+", str(words))
    asked = (str(word).lower() for word in (*listed, strategy, reshards))
    return next((_FSDP_STAGES[word] for word in asked if word in _FSDP_STAGES), 3)
