"""MindSpeed-MM: the YAML file of its FSDP2 trainer."""

from collections.abc import Sequence
from pathlib import Path

from meshwright.engines.exporter import Exporter
from meshwright.engines.interface import SettingError
from meshwright.engines.shared import rules, table
from meshwright.engines.shared.syntax import Values, nested, yaml_document
from meshwright.engines.shared.table import PlannedCall, default, fixed, maps, reads, required
from meshwright.engines.shared.user_settings import NAME_AS_CONFIG

FILE = "mindspeed.yaml"
_SHARDED = "parallel.fsdp_plan.apply_modules"
_EXPERTS = "parallel.ep_plan.apply_modules"
_RECOMPUTED = "features.recompute_plan.apply_modules"
_LAYERS = "model.layers.{*}"


def _sharded_modules(c: PlannedCall) -> list[str]:
    return [_LAYERS] if c.model.tied_embeddings else [_LAYERS, "model.embed_tokens", "lm_head"]


_TABLE = (
    maps("parallel.data_parallel_size", "layout.dp"),
    maps("parallel.fully_shard_parallel_size", "layout.gpus"),
    maps("parallel.tensor_parallel_size", "layout.tp"),
    maps("parallel.ulysses_parallel_size", "layout.cp"),
    fixed("parallel.ring_attention_size", 1),
    maps("parallel.expert_parallel_size", "layout.ep"),
    fixed("parallel.expert_fully_shard_parallel_size", lambda c: c.layout.gpus // c.layout.ep),
    maps("parallel.fsdp_plan.reshard_after_forward", "layout.zero", {2: False, 3: True}),
    maps("parallel.fsdp_plan.param_dtype", "call.dtype", {"bf16": "bf16", "fp32": "fp32"}),
    maps("parallel.fsdp_plan.cpu_offload", "call.offload"),
    maps("training.micro_batch_size", "layout.micro_batch"),
    maps("training.gradient_accumulation_steps", "micro_batches"),
    fixed("training.lora.enable", lambda c: c.call.lora_rank > 0),
    reads("call.lora_rank", lambda c: None if c.setting("training.lora.enable") else 0),
    maps("training.lora.rank", "call.lora_rank", when="call.lora_rank"),
    maps("features.recompute", "layout.recompute", table.CHECKPOINTING),
    maps("data.dataset_param.basic_parameters.cutoff_len", "call.seq_len"),
    *table.where(
        # These are the names that transformers gives the modules of most language models.
        lambda c: not c.model.vision and c.model.family not in ("gpt2", "gpt_neox", "mpt", "vit"),
        default(_SHARDED, _sharded_modules),
        default(_RECOMPUTED, [_LAYERS]),
        default(_EXPERTS, [f"{_LAYERS}.mlp.experts"], when="model.experts"),
    ),
    default("parallel.fsdp_plan.reduce_dtype", "fp32"),
    *table.model_path("model.model_name_or_path"),
    required("data.dataset_param.dataset_type"),
    # With no modules named, it silently shards, spreads and recomputes nothing.
    required(_SHARDED),
    required(_EXPERTS, when=lambda c: c.layout.ep > 1),
    required(_RECOMPUTED, when=lambda c: c.layout.recompute == "full"),
    table.env("NON_MEGATRON", "true"),
)


class MindSpeed(Exporter):
    name = "mindspeed"
    version = "26.1"
    dialect = "megatron"
    framework = "fsdp"
    flows = ("train", "sft")
    usual_program = "mindspeed_mm/fsdp/train/trainer.py"
    table = _TABLE
    reads_config = True
    layout_rules = (
        *(rules.only("mindspeed", key, 1) for key in ("tp", "pp")),
        # Unsharded, it trains without fp32 master weights, which is not what zero 0 means here.
        rules.only("mindspeed", "zero", 2, 3),
        rules.recomputes("mindspeed", "none", "full"),
        rules.ULYSSES_DIVIDES_HEADS,
    )

    def stated(self, words: Sequence[str]) -> Values:
        stated = super().stated(words)
        if stated.get("config"):
            message = "the trainer would read the YAML file in `run`, and never see the plan"
            raise SettingError(("run",), message, remedy=NAME_AS_CONFIG)
        return stated

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        return [str(folder / FILE)], {FILE: yaml_document(nested(values))}


ENGINE = MindSpeed()
