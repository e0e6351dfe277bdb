"""The supervised trainers of verl and NeMo RL, whose settings we read and do not export."""

from typing import Any, ClassVar

from meshwright.engines.exporter import Exporter
from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.inheritance import resolve_references
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.shared import table
from meshwright.engines.shared.table import PlannedCall, maps, reads
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job

_DEGREES = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
_CHECKPOINTING = {"none": False, "full": True}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _megatron_degrees(section: str) -> table.SettingsTable:
    return table.under(
        section,
        *(maps(f"{name}_model_parallel_size", f"layout.{key}") for key, name in _DEGREES.items()),
        maps("context_parallel_size", "layout.cp"),
    )


def _verl_on_megatron(c: PlannedCall) -> bool:
    return c.given.get("engine") == "megatron"


def _verl_token_budget(c: PlannedCall) -> Any:
    return c.setting("data.max_token_len_per_gpu") if c.setting("data.use_dynamic_bsz") else 0


class SupervisedTrainer(Exporter):
    def key(self, name: str) -> str:
        return name.lstrip("+")


class VerlSft(SupervisedTrainer):
    name = "verl"
    flows = ("sft",)
    table = (
        maps("data.train_batch_size", "step_batch"),
        maps("data.micro_batch_size_per_gpu", "layout.micro_batch"),
        maps("data.max_length", "call.seq_len"),
        maps("model.lora_rank", "call.lora_rank"),
        maps("use_remove_padding", "call.packing"),
        maps("model.use_liger", "call.fused_loss"),
        reads("call.token_budget", _verl_token_budget),
        reads("layout.zero", lambda c: 1 if _verl_on_megatron(c) else 3),
        *table.where(
            _verl_on_megatron,
            *_megatron_degrees("engine"),
            maps("engine.virtual_pipeline_model_parallel_size", "layout.vpp"),
            maps("engine.override_transformer_config.recompute_granularity", "layout.recompute"),
        ),
        *table.where(
            lambda c: not _verl_on_megatron(c),
            maps("ulysses_sequence_parallel_size", "layout.cp"),
            maps("model.enable_gradient_checkpointing", "layout.recompute", _CHECKPOINTING),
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


def _nemo_on_megatron(c: PlannedCall) -> bool:
    return bool(c.given.get("policy.megatron_cfg.enabled"))


def _nemo_sequences(c: PlannedCall) -> int:
    return int(c.setting("policy.train_micro_batch_size")) * (2 if c.flow.name == "dpo" else 1)


def _nemo_lora_rank(section: str, c: PlannedCall) -> Any:
    return c.setting(f"policy.{section}.dim") if c.setting(f"policy.{section}.enabled") else 0


class NemoRlSft(SupervisedTrainer):
    name = "nemo-rl"
    flows = ("sft", "dpo")
    table = (
        reads("job.flow", lambda c: "dpo" if any(n.startswith("dpo.") for n in c.given) else "sft"),
        maps("cluster.num_nodes", "nodes"),
        maps("cluster.gpus_per_node", "gpus_per_node"),
        maps("policy.train_global_batch_size", "flow.prompts"),
        reads("layout.micro_batch", _nemo_sequences),
        maps("policy.max_total_sequence_length", "call.seq_len"),
        maps("policy.precision", "call.dtype", _DTYPES),
        maps("policy.sequence_packing.enabled", "call.packing"),
        reads("layout.zero", lambda c: 1 if _nemo_on_megatron(c) else 3),
        *table.where(
            _nemo_on_megatron,
            *_megatron_degrees("policy.megatron_cfg"),
            maps(
                "policy.megatron_cfg.activation_checkpointing", "layout.recompute", _CHECKPOINTING
            ),
            reads("call.lora_rank", lambda c: _nemo_lora_rank("megatron_cfg.peft", c)),
        ),
        *table.where(
            lambda c: not _nemo_on_megatron(c),
            *table.under(
                "policy.dtensor_cfg",
                maps("tensor_parallel_size", "layout.tp"),
                maps("context_parallel_size", "layout.cp"),
                maps("expert_parallel_size", "layout.ep"),
                maps("activation_checkpointing", "layout.recompute", _CHECKPOINTING),
                maps("cpu_offload", "call.offload_parameters"),
            ),
            reads("call.lora_rank", lambda c: _nemo_lora_rank("dtensor_cfg.lora_cfg", c)),
        ),
    )


class SupervisedImporter(Importer):
    def framework(self, sheet: SettingSheet, flow: Flow) -> str:
        on_megatron = sheet.get("engine") == "megatron" or sheet.get("policy.megatron_cfg.enabled")
        return "megatron" if on_megatron else "fsdp"


class VerlSftImporter(SupervisedImporter):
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
        if "data.micro_batch_size_per_gpu" not in sheet and "data.micro_batch_size" in sheet:
            sheet.derive(
                "data.micro_batch_size_per_gpu",
                lambda total, cp: max(total * (cp or 1) // job.cluster.gpus, 1),
                *("data.micro_batch_size", "ulysses_sequence_parallel_size"),
            )


class NemoRlSftImporter(SupervisedImporter):
    model_settings: ClassVar = {"actor": ("policy.model_name",)}

    def gpu_settings(self, sheet: SettingSheet) -> tuple[str, ...]:
        return ("cluster.num_nodes", "cluster.gpus_per_node")

    def gpus(self, sheet: SettingSheet) -> tuple[int, int] | None:
        nodes, each = (sheet.count(name, "--gpus N", 1) for name in self.gpu_settings(sheet))
        return nodes * each, each


def importer_for(name: str) -> Importer:
    return VerlSftImporter(VerlSft()) if name == "verl-sft" else NemoRlSftImporter(NemoRlSft())
