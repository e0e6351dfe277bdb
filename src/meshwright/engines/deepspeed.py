"""DeepSpeed: the ZeRO configuration that a training script hands to `deepspeed.initialize`."""

import json
from collections.abc import Sequence
from pathlib import Path

from meshwright.engines import limits
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.interface import Command, Role, SettingError
from meshwright.engines.planned import Planned
from meshwright.engines.spelling import Values, nested
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.space import Space

FILE = "deepspeed.json"
FLAG = "--deepspeed_config"


class DeepSpeed(Exporter):
    name = "deepspeed"
    version = "0.20"
    flows = ("train", "sft")
    dtypes = ("bf16", "fp16", "fp32")
    lora = True
    reads_config = True

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        # Any other parallelism needs a model written for it, which a configuration cannot give.
        return Space(
            framework="deepspeed",
            rules=(
                *(limits.only(self.name, key, 1) for key in ("tp", "pp", "cp", "ep")),
                limits.recomputes(self.name, "none", "full"),
                *limits.when(
                    lambda call, _: call.offload,
                    limits.only(f"{self.name} with an offloaded optimizer", "zero", 1, 2, 3),
                ),
            ),
        )

    def stated(self, words: Sequence[str]) -> Values:
        # The arguments are the script's own, though some have the names of DeepSpeed's keys.
        return {}

    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        call = planned.flow.calls[0]
        layout = planned.layout(call)
        fixed = {
            "train_batch_size": call.global_batch // call.minibatches,
            "train_micro_batch_size_per_gpu": layout.micro_batch,
            "gradient_accumulation_steps": limits.passes(call, layout),
            "bf16.enabled": call.dtype == "bf16",
            "fp16.enabled": call.dtype == "fp16",
            "zero_optimization.stage": layout.zero,
            "zero_optimization.offload_optimizer.device": "cpu" if call.offload else "none",
        }
        # DeepSpeed prints no step times without both of the last two.
        draft = Draft(fixed, {"config_flag": FLAG, "steps_per_print": 1, "log_level": "info"})
        if planned.cluster.device.vendor == "cpu":
            draft.env["DS_ACCELERATOR"] = "cpu"
        elif layout.zero:
            draft.defaults["zero_optimization.overlap_comm"] = True
        duties = [f"feed sequences of at most {call.seq_len} tokens"]
        if layout.recompute == "full":
            duties.append("call model.gradient_checkpointing_enable()")
        if call.lora_rank:
            duties.append(f"add LoRA adapters of rank {call.lora_rank}")
        draft.notes.append(f"The plan needs your script to {', and to '.join(duties)}.")
        return draft

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        flag = values.pop("config_flag", None)
        args = [str(flag), str(folder / FILE)] if flag else []
        return args, {FILE: json.dumps(nested(values), indent=2) + "\n"}

    def command(self, role: Role) -> Command:
        flag = role.settings.get("config_flag", FLAG)
        if flag in (word.partition("=")[0] for word in (*role.run, *role.args)):
            raise SettingError(
                ("run",),
                f"{flag} would compete with the configuration that the plan gives",
                remedy="Name your file in the role's `settings`, as `config`, to build on it.",
            )
        return super().command(role)


ENGINE = DeepSpeed()
