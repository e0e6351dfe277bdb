"""The settings that the tools built on transformers' Trainer share."""

from collections.abc import Mapping

from meshwright.engines.external.deepspeed import IS_BF16, IS_FP16, OFFLOAD_DEVICE
from meshwright.engines.interface import SettingError
from meshwright.engines.shared import table
from meshwright.engines.shared.table import Formula, PlannedCall, default, fixed, maps, reads


def uses_deepspeed(c: PlannedCall) -> bool:
    return c.call.sharding == "deepspeed"


def uses_fsdp(c: PlannedCall) -> bool:
    return not uses_deepspeed(c) and c.layout.zero > 0


def uses_ddp(c: PlannedCall) -> bool:
    return not uses_deepspeed(c) and c.layout.zero == 0


def updates_loaded_weights(c: PlannedCall) -> bool:
    """Return whether the weights train as loaded. FSDP and DeepSpeed make their own fp32 copy."""
    return uses_ddp(c) and not c.call.lora_rank


def is_sft(c: PlannedCall) -> bool:
    return len(c.flow.calls) == 1 and c.flow.name != "dpo"


def is_dpo(c: PlannedCall) -> bool:
    return c.flow.name == "dpo"


def replicas(c: PlannedCall) -> int | None:
    """Return how many groups hold a whole copy under hybrid sharding, and None without it."""
    return c.layout.dp // c.layout.fsdp_group if c.layout.fsdp_group else None


def batch(name: str) -> table.SettingsTable:
    """Return the rows of the batch, given the tool's name for the examples in one pass."""
    return (
        maps(name, "layout.micro_batch", when=lambda c: not is_dpo(c)),
        fixed(name, lambda c: c.layout.micro_batch // 2, when=is_dpo),
        reads("layout.micro_batch", lambda c: 2 * int(c.setting(name)), when=is_dpo),
        maps("gradient_accumulation_steps", "micro_batches"),
    )


def optimizer(name: str) -> table.SettingsTable:
    """Return the rows that name the optimizer. Plain AdamW is each tool's default."""

    def read(c: PlannedCall) -> str:
        if c.given.get("use_muon") and c.setting("use_muon"):
            return "muon"
        text = str(c.setting(name))
        return "muon" if text == "muon" else "adamw_8bit" if "8bit" in text else "adamw"

    return (
        reads("call.optimizer", read),
        default(
            name,
            # bitsandbytes cannot update FSDP2's sharded tensors, and torchao can.
            lambda c: "adamw_torch_8bit" if uses_fsdp(c) else "adamw_bnb_8bit",
            when=lambda c: c.call.optimizer == "adamw_8bit",
        ),
    )


def lora_rank(name: str, is_on: Formula) -> table.SettingsTable:
    """Return the rows of the adapters' rank, which counts only where `is_on` reads true."""
    return (
        reads("call.lora_rank", lambda c: c.setting(name) if is_on(c) else 0),
        maps(name, "call.lora_rank", when="call.lora_rank"),
    )


def flow_from(name: str, flows: Mapping[str | None, str]) -> table.SettingRow:
    """Return the row that reads the flow from a setting, and refuses the tool's other methods."""

    def read(c: PlannedCall) -> str:
        if c.setting(name) not in flows:
            message = f"{name}: {c.setting(name)} is a method that cannot be planned"
            known = ", ".join(filter(None, flows))
            raise SettingError(("settings", name), message, remedy=f"These can: {known}.")
        return flows[c.setting(name)]

    return reads("job.flow", read)


def _read_sharding(c: PlannedCall) -> str:
    stage = c.setting("deepspeed.zero_optimization.stage")
    return "fsdp" if stage is None and not c.setting("deepspeed") else "deepspeed"


TRAINER_DEFAULTS = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "fsdp_config.reshard_after_forward": True,
}
PRECISION = (
    maps("bf16", "call.dtype", IS_BF16),
    maps("fp16", "call.dtype", IS_FP16),
)
OUTPUT = (
    default("output_dir", table.checkpoint_folder),
    default("logging_steps", 1),
)

# The Trainer fills each "auto" from its own arguments, and refuses a value that differs from them.
_FROM_TRAINER = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "bf16.enabled",
    "fp16.enabled",
)
_ZERO = table.under(
    "zero_optimization",
    maps("stage", "layout.zero"),
    maps("offload_optimizer.device", "call.offload", OFFLOAD_DEVICE),
    maps("offload_param.device", "call.offload_parameters", OFFLOAD_DEVICE),
    default("offload_optimizer.pin_memory", True, when=lambda c: c.call.offload and not c.on_cpus),
    default("overlap_comm", True, when=lambda c: c.layout.zero and not c.on_cpus),
    *table.where(
        lambda c: c.layout.zero == 3,
        default("reduce_bucket_size", "auto"),
        default("stage3_prefetch_bucket_size", "auto"),
        default("stage3_param_persistence_threshold", "auto"),
        # Without this, saving the model writes no weights that transformers can load.
        default("stage3_gather_16bit_weights_on_model_save", True),
    ),
)
DEEPSPEED = (
    reads("call.sharding", _read_sharding),
    fixed("deepspeed", None, when=lambda c: not uses_deepspeed(c)),
    *table.where(
        uses_deepspeed,
        *table.under("deepspeed", *(fixed(name, "auto") for name in _FROM_TRAINER), *_ZERO),
        # On CPUs, DeepSpeed checks this before it has learnt the number of ranks.
        fixed("deepspeed.train_batch_size", None, when="on_cpus"),
        table.env("DS_ACCELERATOR", "cpu", when="on_cpus"),
        table.note("This needs the package deepspeed."),
    ),
)

FSDP_COMMON = (
    fixed("fsdp_config", None, when=lambda c: not uses_fsdp(c)),
    *table.where(
        uses_fsdp,
        maps("fsdp_config.reshard_after_forward", "layout.zero", {2: False, 3: True}),
        # The Trainer refuses FSDP's own checkpointing beside the model's.
        fixed("fsdp_config.activation_checkpointing", False),
        default("fsdp_config.auto_wrap_policy", "TRANSFORMER_BASED_WRAP"),
        default("fsdp_config.state_dict_type", "FULL_STATE_DICT"),
        default("fsdp_config.cpu_ram_efficient_loading", True, when="not on_cpus"),
        # Otherwise every rank keeps whole gradients until the last micro-batch of a step.
        fixed(
            "accelerator_config.gradient_accumulation_kwargs.sync_each_batch",
            True,
            when=lambda c: c.micro_batches > 1,
        ),
        table.note("On CPUs, accelerate runs DDP in place of FSDP.", when="on_cpus"),
    ),
)
_FSDP = (
    maps(
        "fsdp", "layout.zero", {2: True, 3: True}, unset_at=0, when=lambda c: not uses_deepspeed(c)
    ),
    fixed("fsdp", None, when=uses_deepspeed),
    *FSDP_COMMON,
    *table.where(
        uses_fsdp,
        fixed("fsdp_config.version", 2),
        maps("fsdp_config.cpu_offload", "call.offload_parameters"),
        # `accelerate launch` would set these. Models load, and ranks join, before FSDP starts.
        table.env("ACCELERATE_USE_FSDP", "true"),
        table.env("FSDP_VERSION", "2"),
        table.env("FSDP_OFFLOAD_PARAMS", "true", when="call.offload_parameters"),
    ),
)
ACCELERATE_FILE = "accelerate.yaml"
ACCELERATE_KEYS = ("distributed_type", "num_machines", "num_processes", "parallelism_config")
"""The settings that go into the file for `accelerate launch`."""
_MESH = "parallelism_config.parallelism_config_dp"
# No argument states a mesh. `accelerate launch` turns its file into these variables.
_HYBRID_SHARDING = (
    maps(f"{_MESH}_shard_size", "layout.fsdp_group", unset_at=0),
    fixed(f"{_MESH}_replicate_size", replicas),
    *table.where(
        replicas,
        fixed("distributed_type", "FSDP"),
        maps("num_machines", "nodes"),
        maps("num_processes", "layout.dp"),
        table.env("ACCELERATE_USE_PARALLELISM_CONFIG", "true"),
        table.env("PARALLELISM_CONFIG_DP_SHARD_SIZE", lambda c: str(c.layout.fsdp_group)),
        table.env("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", lambda c: str(replicas(c))),
        table.note(f"`accelerate launch --config_file {ACCELERATE_FILE}` can set the variables."),
    ),
)
TRAINING_ARGUMENTS = (
    *batch("per_device_train_batch_size"),
    *PRECISION,
    maps("torch_compile", "call.compile"),
    *optimizer("optim"),
    *DEEPSPEED,
    *_FSDP,
    *_HYBRID_SHARDING,
    *OUTPUT,
    # Without this, each rank on CPUs would take itself for the only one.
    fixed("use_cpu", True, when="on_cpus"),
    table.note("This needs the package bitsandbytes.", when="call.qlora"),
    table.note(
        lambda c: f"This needs the package {'torchao' if uses_fsdp(c) else 'bitsandbytes'}.",
        when=lambda c: c.call.optimizer == "adamw_8bit",
    ),
)
"""The fields of transformers' `TrainingArguments`, which all but axolotl take by these names."""
