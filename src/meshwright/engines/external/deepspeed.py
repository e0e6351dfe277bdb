"""DeepSpeed: the ZeRO configuration that a training script hands to `deepspeed.initialize`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshwright.engines.exporter import Exporter
from meshwright.engines.interface import Command, Role, SettingError
from meshwright.engines.reading.arguments import parse_files
from meshwright.engines.shared import rules, table
from meshwright.engines.shared.syntax import Values, nested
from meshwright.engines.shared.table import PlannedCall, default, fixed, maps, required
from meshwright.engines.shared.user_settings import NAME_AS_CONFIG
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.space import Space

FILE = "deepspeed.json"
FLAG = "--deepspeed_config"
TRAINER_FLAG = "--deepspeed"
# transformers' Trainer refuses a configuration in which one of these differs from its argument.
_TRAINER_ARGUMENTS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "gradient_clipping": "max_grad_norm",
}
_OPTIMIZERS = {"adamw": None, "adamw_8bit": None, "muon": "Muon"}
OFFLOAD_DEVICE = {True: "cpu", False: "none"}
IS_BF16 = {"bf16": True, "fp16": False, "fp32": False}
IS_FP16 = {"bf16": False, "fp16": True, "fp32": False}


def _script_note(c: PlannedCall) -> str:
    """Return what the plan counts on and only the script can do, since it builds the model."""
    call, adamw = c.call, c.call.optimizer == "adamw"
    duties = {
        f"feed sequences of at most {call.seq_len} tokens": True,
        "call model.gradient_checkpointing_enable()": c.layout.recompute == "full",
        f"add LoRA adapters of rank {call.lora_rank}": call.lora_rank,
        "load the model in NF4 with double quantisation, stored as its compute type": call.qlora,
        "use a fused linear cross-entropy, such as Liger's": call.fused_loss,
        "call engine.compile()": call.compile,
        "join a micro-batch's sequences without padding": call.packing,
        "offload activations, as TRL's OffloadActivations does": call.offload_activations,
        "step with bitsandbytes' AdamW8bit": call.optimizer == "adamw_8bit",
        "step with DeepSpeedCPUAdam": call.offload and adamw and "optimizer.type" not in c.given,
    }
    return f"The plan needs your script to {', and to '.join(filter(duties.get, duties))}."


_TABLE = (
    maps("train_batch_size", "step_batch"),
    maps("train_micro_batch_size_per_gpu", "layout.micro_batch"),
    maps("gradient_accumulation_steps", "micro_batches"),
    maps("bf16.enabled", "call.dtype", IS_BF16),
    maps("fp16.enabled", "call.dtype", IS_FP16),
    maps("zero_optimization.stage", "layout.zero"),
    maps("zero_optimization.offload_optimizer.device", "call.offload", OFFLOAD_DEVICE),
    *table.under(
        "zero_optimization",
        default("offload_optimizer.pin_memory", True, when="call.offload"),
        *table.where(
            "fsdp",
            maps("offload_param.device", "call.offload_parameters", OFFLOAD_DEVICE),
            default("offload_param.pin_memory", True, when="call.offload_parameters"),
        ),
    ),
    # Any other optimizer that a user names is costed as AdamW.
    maps("optimizer.type", "call.optimizer", _OPTIMIZERS, overridable=True),
    *table.where(
        lambda c: c.call.optimizer == "muon",
        fixed("zero_optimization.reduce_scatter", False, when="fsdp"),
        required("optimizer.params.lr"),
    ),
    default("zero_allow_untested_optimizer", True, when=lambda c: c.call.optimizer == "adamw_8bit"),
    default("config_flag", FLAG),
    # DeepSpeed prints no step times without both of these.
    default("steps_per_print", 1),
    default("log_level", "info"),
    default("zero_optimization.overlap_comm", True, when=lambda c: c.layout.zero and not c.on_cpus),
    # Without this, the ranks' shards cannot be saved as one model.
    default("zero_optimization.stage3_gather_16bit_weights_on_model_save", True, when="fsdp"),
    table.env("DS_ACCELERATOR", "cpu", when="on_cpus"),
    default(
        "use_cpu", True, when=lambda c: c.on_cpus and c.given.get("config_flag") == TRAINER_FLAG
    ),
    table.note(_script_note),
)


class DeepSpeed(Exporter):
    name = dialect = framework = "deepspeed"
    version = "0.20"
    flows = ("train", "sft")
    table = _TABLE
    layout_rules = (
        # Any other parallelism needs a model written for it, which a configuration cannot give.
        *(rules.only("deepspeed", key, 1) for key in ("tp", "pp", "cp", "ep")),
        rules.recomputes("deepspeed", "none", "full"),
        *rules.offload_needs_zero("deepspeed", 1, 2, 3),
    )
    lora = True  # The user's script adds the adapters, so no setting states them.
    reads_config = True
    script_options = (
        "qlora",
        "fused_loss",
        "compile",
        "packing",
        "offload_activations",
        "optimizer",
    )

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        call = flow.calls[0]
        if call.offload and call.optimizer != "adamw":
            remedy = "ZeRO-Offload steps with its own AdamW on the host. Leave one option out."
            raise rules.cannot(self.name, f"offload the optimizer {call.optimizer}", remedy)
        return super().narrow(flow, cluster)

    def stated(self, words: Sequence[str]) -> Values:
        # The arguments are the script's own, though some have the names of DeepSpeed's keys.
        return {}

    def parse(self, args: Sequence[str], files: Mapping[str, str]) -> Values:
        return parse_files({}, files)

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        flag = values.pop("config_flag", None)
        args = [str(flag), str(folder / FILE)] if flag else []
        if flag == TRAINER_FLAG:
            for key, name in _TRAINER_ARGUMENTS.items():
                if values.get(key, "auto") != "auto":
                    args += [f"--{name}", json.dumps(values[key])]
            if values.pop("use_cpu", False):
                args += ["--use_cpu", "true"]
                # There DeepSpeed would check this before it has learnt the number of ranks.
                del values["train_batch_size"]
        return args, {FILE: json.dumps(nested(values), indent=2) + "\n"}

    def command(self, role: Role) -> Command:
        flag = role.settings.get("config_flag", FLAG)
        if flag in (word.partition("=")[0] for word in (*role.run, *role.args)):
            message = f"{flag} would compete with the configuration that the plan gives"
            raise SettingError(("run",), message, remedy=NAME_AS_CONFIG)
        return super().command(role)


ENGINE = DeepSpeed()
