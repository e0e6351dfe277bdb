"""The knobs of transformers' Trainer, TRL, axolotl and LLaMA-Factory."""

import re
from collections.abc import Iterator, Sequence

from meshwright.engines.external.huggingface.axolotl import LIGER_LOSS, LIGER_PLUGIN
from meshwright.engines.external.huggingface.family import has_liger_kernels
from meshwright.engines.importers.accelerate_files import ZERO_SECTION, ZERO_STAGE
from meshwright.engines.importers.sheet import SettingSource
from meshwright.engines.knobs.base import (
    Alternative,
    EngineKnobs,
    Knob,
    constant,
    holds,
    last_resort,
)
from meshwright.engines.shared import rules
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall
from meshwright.spec.rules import Rule

_ACCUMULATION = "gradient_accumulation_steps"
_FSDP_CHECKPOINTING = (
    "fsdp_config.activation_checkpointing",
    "accelerate.fsdp_activation_checkpointing",
)
_FSDP_STRATEGIES = tuple(
    f"{prefix}{name}"
    for name in ("sharding_strategy", "reshard_after_forward")
    for prefix in ("fsdp_config.", "accelerate.fsdp_")
)
_FSDP_OFFLOADS = (
    "fsdp_config.offload_params",
    "fsdp_config.cpu_offload",
    "accelerate.fsdp_offload_params",
)
_LIGER = {"llamafactory": "enable_liger_kernel", "axolotl": LIGER_LOSS}


class TrainerKnobs(EngineKnobs):
    spells_booleans = True

    @property
    def is_axolotl(self) -> bool:
        return self.engine.name == "axolotl"

    @property
    def micro_batch_name(self) -> str:
        return "micro_batch_size" if self.is_axolotl else "per_device_train_batch_size"

    def knobs(self) -> Iterator[Knob]:
        # The scripts of some forks derive the accumulation from a total of their own.
        has_total = self.stated("global_batch_size", "batch_size")
        if not (self.value("auto_find_batch_size") or has_total):
            sizes = self.micro_batches()
            yield self.knob("micro_batch", sizes, self.micro_batch_name, calls=self.trainers)
        if not self.actor.offload_activations:
            yield self.knob("recompute", ("none", "full"), write=self._write_checkpointing)
        if self.actor.sharding == "deepspeed":
            yield from self._deepspeed_knobs()
        elif self.layout.zero:
            yield from self._fsdp_knobs()
        elif self._may_add_fsdp:
            write = constant({"fsdp": "full_shard auto_wrap"})
            yield last_resort(self.knob("zero", [3], write=write))
        if liger := self._liger():
            yield last_resort(self.switch("fused_loss", liger), "Install the package liger-kernel.")

    @property
    def _may_add_fsdp(self) -> bool:
        """Whether one argument turns the DDP into FSDP, with no launcher's file against it."""
        is_plain = len(self.flow.calls) == 1 and self.layout.gpus > 1 and not self.actor.qlora
        has_own_way = self.is_axolotl or self.stated("accelerate.distributed_type")
        return is_plain and not has_own_way

    def _write_checkpointing(self, new: PlannedCall) -> Values:
        is_on = new.layout.recompute == "full"
        if self.engine.name == "llamafactory":
            return {"disable_gradient_checkpointing": not is_on}
        if in_fsdp := [name for name in _FSDP_CHECKPOINTING if self.value(name)]:
            return dict.fromkeys(in_fsdp, is_on)
        return {"gradient_checkpointing": is_on}

    def _in_deepspeed(self, name: str) -> SettingSource | None:
        """Return where DeepSpeed's own setting is written, unless we only guess it from a name."""
        source = self.source(name)
        return source if source and source.setting.key != "deepspeed" else None

    def _deepspeed_knobs(self) -> Iterator[Knob]:
        if not (stage := self._in_deepspeed(ZERO_STAGE)):
            return
        # A frozen model and a rollout gather the weights in other ways at each stage.
        if len(self.flow.calls) == 1 and not self.actor.qlora:
            yield self.knob("zero", (1, 2, 3), write=self._write_stage, calls=self.trainers)
        offload = {part: f"{ZERO_SECTION}.offload_{part}.device" for part in ("optimizer", "param")}
        if self.actor.offload and self._in_deepspeed(offload["optimizer"]):
            settings = {name: "none" for name in offload.values() if self.value(name)}
            also = {"offload_parameters": False}
            yield self.knob("offload_optimizer", [False], write=constant(settings), also=also)
        elif self.actor.optimizer == "adamw":
            in_accelerate = "accelerate.offload_optimizer_device"
            if stage.setting.key.endswith("zero_optimization.stage"):
                yield last_resort(self.switch("offload_optimizer", {offload["optimizer"]: "cpu"}))
            elif self.stated(in_accelerate):
                yield last_resort(self.switch("offload_optimizer", {in_accelerate: "cpu"}))

    def _write_stage(self, new: PlannedCall) -> Values:
        found: Values = {ZERO_STAGE: new.layout.zero}
        if self.stated(starts_sharded := "accelerate.zero3_init_flag"):
            found[starts_sharded] = new.layout.zero == 3
        if new.layout.zero == 3:
            # Without this, saving writes no weights that transformers can load.
            has_file = self.stated("accelerate.deepspeed_config_file")
            if self.stated("accelerate.zero_stage") and not has_file:
                found["accelerate.deepspeed_config.zero3_save_16bit_model"] = True
            else:
                found[f"{ZERO_SECTION}.stage3_gather_16bit_weights_on_model_save"] = True
        return found

    def _fsdp_knobs(self) -> Iterator[Knob]:
        if len(self.flow.calls) == 1 and not self.layout.fsdp_group and self._write_strategy(2):
            yield self.knob("zero", (2, 3), write=lambda new: self._write_strategy(new.layout.zero))
        offloads = [name for name in _FSDP_OFFLOADS if self.stated(name)]
        if offloads:
            to = not self.actor.offload_parameters
            settings, also = dict.fromkeys(offloads, to), {"offload_optimizer": to}
            knob = self.knob("offload_parameters", [to], write=constant(settings), also=also)
            yield last_resort(knob) if to else knob

    def _write_strategy(self, stage: int) -> Values:
        """Return the settings that name FSDP's strategy, each in the form that it has."""
        found: Values = {}
        for name in ("fsdp", *_FSDP_STRATEGIES):
            source = self.source(name) or next(iter(self.sheet.sources.get(name, ())), None)
            old = source.setting.value if source else None
            if isinstance(old, bool) and name != "fsdp":
                found[name] = stage == 3
            elif re.search("full_shard|shard_grad_op", str(old).lower()):
                if isinstance(old, list):
                    found[name] = [_strategy(word, stage) for word in old]
                else:
                    found[name] = _strategy(old, stage)
        return found

    def _liger(self) -> Values:
        """Return the settings that fuse the loss, if the job could and does not."""
        is_plain = len(self.flow.calls) == 1 and self.flow.name != "dpo" and self.layout.tp == 1
        if self.actor.fused_loss or not (is_plain and has_liger_kernels(self.model, self.cluster)):
            return {}
        found: Values = {_LIGER.get(self.engine.name, "use_liger_kernel"): True}
        plugins = self.value("plugins", [])
        if self.is_axolotl and isinstance(plugins, list) and LIGER_PLUGIN not in plugins:
            found["plugins"] = [*plugins, LIGER_PLUGIN]
        return found

    def following(self, new: PlannedCall) -> Values:
        if not self.changed(new, "micro_batch"):
            return {}
        examples = self.exported(new, self.micro_batch_name)[self.micro_batch_name]
        found: Values = {_ACCUMULATION: new.micro_batches}
        repeated = {
            "deepspeed.train_micro_batch_size_per_gpu": examples,
            f"deepspeed.{_ACCUMULATION}": new.micro_batches,
            f"accelerate.{_ACCUMULATION}": new.micro_batches,
            "steps_per_generation": new.micro_batches * new.call.minibatches,
        }
        return found | {k: v for k, v in repeated.items() if isinstance(self.value(k), int)}

    def rules(self) -> Sequence[Rule]:
        own = []
        if self.generator:  # Before TRL 0.18, each pass held whole groups of samples.
            own.append(holds(lambda x: x.dp * x.micro_batch % self.flow.samples_per_prompt == 0))
        if self.flow.name == "dpo":
            own.append(holds(lambda x: x.micro_batch % 2 == 0))
        packs_neatly = self.value("neat_packing") and self.engine.name == "llamafactory"
        if packs_neatly or self.layout.cp > 1:
            own.append(rules.only("this job", "micro_batch", self.layout.micro_batch))
        if self.actor.sharding != "deepspeed":
            # Our exports' limit on FSDP's stages is not the tool's.
            return rules.for_kind("train", *own)
        return (*super().rules(), *rules.for_kind("train", *own))

    def alternatives(self) -> Iterator[Alternative]:
        actor = self.actor
        if liger := self._liger():
            yield Alternative(
                f"{next(iter(liger))}: true", "needs the package liger-kernel", {"fused_loss": True}
            )
        if self.generator and self.generator.rollout != "vllm":
            return
        holds_whole_state = not (actor.offload or actor.lora_rank or self.layout.zero)
        if actor.optimizer == "adamw" and holds_whole_state:
            how = f"{'optimizer' if self.is_axolotl else 'optim'}: adamw_bnb_8bit"
            yield Alternative(how, "keeps Adam's moments in 8 bits", {"optimizer": "adamw_8bit"})
        if not actor.compile and actor.sharding != "deepspeed" and not self.generator:
            yield Alternative(
                "torch_compile: true", "compiles again for each new length", {"compile": True}
            )

    def warnings(self, new: PlannedCall) -> Iterator[str]:
        is_fsdp = self.actor.sharding != "deepspeed" and self.layout.zero > 0
        if self.changed(new, "zero") and not is_fsdp:
            yield "A checkpoint's weights load under another ZeRO stage; its optimizer does not."
        if self.changed(new, "micro_batch"):
            yield (
                "A resumed job takes the micro-batch from its checkpoint's trainer_state.json. "
                "Change train_batch_size there too, or the batch changes."
            )
        if new.layout.micro_batch > self.layout.micro_batch and not self.actor.packing:
            yield "Micro-batches are padded, so larger ones gain less if the lengths vary."


def _strategy(word: object, stage: int) -> str:
    new = "full_shard" if stage == 3 else "shard_grad_op"
    text = re.sub("FULL_SHARD|SHARD_GRAD_OP", new.upper(), str(word))
    return re.sub("full_shard|shard_grad_op", new, text)
