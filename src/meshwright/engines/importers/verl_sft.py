"""verl's trainers for supervised fine-tuning, whose settings we read and do not export."""

from typing import Any, ClassVar

from meshwright.engines.exporter import Exporter
from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.inheritance import resolve_references
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.shared import table
from meshwright.engines.shared.table import CHECKPOINTING, PlannedCall, maps, reads
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job


def _on_megatron(c: PlannedCall) -> bool:
    return c.given.get("engine") == "megatron"


def _token_budget(c: PlannedCall) -> Any:
    return c.setting("data.max_token_len_per_gpu") if c.setting("data.use_dynamic_bsz") else 0


class VerlSft(Exporter):
    name = "verl"
    flows = ("sft",)
    table = (
        maps("data.train_batch_size", "step_batch"),
        maps("data.micro_batch_size_per_gpu", "layout.micro_batch"),
        maps("data.max_length", "call.seq_len"),
        maps("model.lora_rank", "call.lora_rank"),
        maps("use_remove_padding", "call.packing"),
        maps("model.use_liger", "call.fused_loss"),
        reads("call.token_budget", _token_budget),
        reads("layout.zero", lambda c: 1 if _on_megatron(c) else 3),
        *table.where(
            _on_megatron,
            maps("engine.tensor_model_parallel_size", "layout.tp"),
            maps("engine.pipeline_model_parallel_size", "layout.pp"),
            maps("engine.context_parallel_size", "layout.cp"),
            maps("engine.expert_model_parallel_size", "layout.ep"),
            maps("engine.virtual_pipeline_model_parallel_size", "layout.vpp"),
            maps("engine.override_transformer_config.recompute_granularity", "layout.recompute"),
        ),
        *table.where(
            lambda c: not _on_megatron(c),
            maps("ulysses_sequence_parallel_size", "layout.cp"),
            maps("model.enable_gradient_checkpointing", "layout.recompute", CHECKPOINTING),
            maps("model.fsdp_config.cpu_offload", "call.offload_parameters"),
        ),
    )
    engine_defaults: ClassVar = {
        "data.train_batch_size": 256,
        "data.micro_batch_size_per_gpu": 4,
        "data.max_length": 1024,
        "data.max_token_len_per_gpu": 8192,
        "model.enable_gradient_checkpointing": True,
    }

    def key(self, name: str) -> str:
        return name.lstrip("+")


class VerlSftImporter(Importer):
    model_settings: ClassVar = {"actor": ("model.partial_pretrain", "model.path")}

    def gather(self, sheet: SettingSheet) -> None:
        super().gather(sheet)
        resolve_references(sheet)

    def translate(self, sheet: SettingSheet, job: Job) -> None:
        sheet.rename("ulysses_sequence_parallel_size", "engine.ulysses_sequence_parallel_size")
        sheet.rename("use_remove_padding", "model.use_remove_padding")
        if "model.partial_pretrain" not in sheet:  # The newer trainer has other defaults.
            sheet.default("use_remove_padding", True)
            sheet.default("data.use_dynamic_bsz", True)
        # The releases that have Ulysses take only the size for one GPU.
        is_newer = "data.micro_batch_size_per_gpu" in sheet or "use_remove_padding" in sheet
        if is_newer and "data.micro_batch_size" in sheet:
            sheet.ignore("data.micro_batch_size", "has no effect; verl reads the one per GPU.")
        elif not is_newer:
            sheet.derive(
                "data.micro_batch_size_per_gpu",
                lambda total: max(total // job.cluster.gpus, 1),
                "data.micro_batch_size",
            )

    def framework(self, sheet: SettingSheet, flow: Flow) -> str:
        return "megatron" if sheet.get("engine") == "megatron" else "fsdp"


IMPORTER = VerlSftImporter(VerlSft())
