"""LLaMA-Factory: its YAML file, for SFT and DPO."""

from dataclasses import replace
from pathlib import Path

from meshwright.engines.external.huggingface import rows
from meshwright.engines.external.huggingface.family import (
    SECTION_FILES,
    TrainerFamily,
    offloads_with_checkpointing,
    without_reference,
)
from meshwright.engines.interface import Settings
from meshwright.engines.shared import rules, table
from meshwright.engines.shared.rl import REFERENCE
from meshwright.engines.shared.syntax import Values, yaml_document
from meshwright.engines.shared.table import default, fixed, maps, required
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.rules import Rule

FILE = "llamafactory.yaml"
_DEFAULTS: Values = {
    **rows.TRAINER_DEFAULTS,
    "finetuning_type": "lora",
    "lora_rank": 8,
    "cutoff_len": 2048,
}
_LOSSES_WITHOUT_REFERENCE = ("orpo", "simpo")

_TABLE = (
    *table.model_path("model_name_or_path"),
    fixed("stage", lambda c: c.flow.name),
    rows.flow_from("stage", {None: "sft", "sft": "sft", "dpo": "dpo"}),
    fixed("do_train", True),
    # Its own default is LoRA.
    fixed("finetuning_type", lambda c: "lora" if c.call.lora_rank else "full"),
    *rows.lora_rank("lora_rank", lambda c: c.setting("finetuning_type") == "lora"),
    default("lora_target", "all", when="call.lora_rank"),
    maps("quantization_bit", "call.qlora", {True: 4}, unset_at=False),
    maps("cutoff_len", "call.seq_len"),
    # Its plain `packing` lets the examples in a row attend to each other.
    maps("neat_packing", "call.packing", when=rows.is_sft),
    maps("disable_gradient_checkpointing", "layout.recompute", {"none": True, "full": False}),
    maps("use_unsloth_gc", "call.offload_activations", unset_at=False),
    maps("enable_liger_kernel", "call.fused_loss", when=rows.is_sft),
    fixed("use_muon", True, when=lambda c: c.call.optimizer == "muon"),
    *rows.TRAINING_ARGUMENTS,
    default("report_to", "none"),
    required("dataset"),
    required("template"),
    *table.where(
        lambda c: rows.is_dpo(c) and not c.has(REFERENCE),
        required("pref_loss"),
        table.note("The plan has no reference, which only the pref_loss orpo or simpo allows."),
    ),
    table.note("This needs the package liger-kernel.", when="call.fused_loss"),
    table.note(
        lambda c: f"`FORCE_TORCHRUN=1 llamafactory-cli train {c.folder / FILE}` starts the ranks."
    ),
)


class LlamaFactory(TrainerFamily):
    name = "llamafactory"
    version = "0.9"
    flows = ("sft", "dpo")
    usual_program = "-m llamafactory.launcher"
    table = _TABLE
    engine_defaults = _DEFAULTS
    optimizers = ("adamw", "adamw_8bit", "muon")

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        job, given = super().prepare(job, settings), self.by_name(settings)
        if given.get("finetuning_type") == "lora" and not job.lora_rank:
            job = replace(job, lora_rank=_DEFAULTS["lora_rank"])
        if job.flow == "dpo" and given.get("pref_loss") in _LOSSES_WITHOUT_REFERENCE:
            return without_reference(job)
        return job

    def check_options(self, flow: Flow) -> None:
        super().check_options(flow)
        actor = table.training_call(flow)
        if actor.fused_loss and flow.name == "dpo":
            what = "fuse the loss in DPO, where it needs all logits"
            raise rules.cannot(self.name, what, "Leave out fused_loss, or use trl.")
        if actor.packing and actor.mean_seq_len:
            what = "pack a batch of examples: it fills each row to seq_len, and counts rows"
            raise rules.cannot(self.name, what, "Leave out mean_seq_len.")
        if actor.optimizer == "muon" and actor.sharding == "deepspeed":
            what = "run Muon under DeepSpeed: its Muon needs whole matrices"
            raise rules.cannot(self.name, what, "Leave out sharding.")

    def training_rules(self, flow: Flow) -> list[Rule]:
        muon = rules.only(f"{self.name} with Muon, which needs whole matrices,", "zero", 0)
        return [
            *super().training_rules(flow),
            *offloads_with_checkpointing(self.name),
            *rules.when(lambda call, _: call.optimizer == "muon", muon),
        ]

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        tree, files = self.tree(values, folder, *SECTION_FILES)
        return [str(folder / FILE)], {FILE: yaml_document(tree)} | files


ENGINE = LlamaFactory()
