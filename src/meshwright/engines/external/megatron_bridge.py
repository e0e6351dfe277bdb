"""Megatron-Bridge: overrides for `run_recipe.py`, which fine-tunes Megatron models, with LoRA too.

A Bridge recipe presets its own layout, so the export overrides every setting that the plan prices.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.engines.exporter import Exporter
from meshwright.engines.external import megatron
from meshwright.engines.interface import Settings
from meshwright.engines.shared import megatron_options, megatron_stages, rules, table
from meshwright.engines.shared.megatron_options import DISTRIBUTED_OPTIMIZER
from meshwright.engines.shared.syntax import Values, hydra_overrides
from meshwright.engines.shared.table import PlannedCall, default, fixed, maps, reads, required
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.space import Space

_RECIPES = (
    *("llama3_8b", "llama3_70b", "llama31_8b", "llama31_70b", "llama31_405b"),
    *("llama32_1b", "llama32_3b", "gpt_oss_20b", "gpt_oss_120b"),
    *("qwen25_7b", "qwen25_14b", "qwen25_32b", "qwen25_72b"),
    *("qwen3_4b", "qwen3_8b", "qwen3_14b", "qwen3_32b", "qwen3_30b_a3b", "qwen3_235b_a22b"),
)
_BY_LETTERS = {name.replace("_", ""): name for name in _RECIPES}
_BY_LETTERS |= {"qwen2505b": "qwen25_500m", "qwen2515b": "qwen25_1p5b"}
_BY_LETTERS |= {"qwen306b": "qwen3_600m", "qwen317b": "qwen3_1p7b"}
_STEM = "model-stem"
"""Our name for the flag `--model`, since `model` is also a section of the config."""
_FLAGS = (_STEM, "recipe", "mode", "dataset", "step-func", "deterministic")
"""The script's own flags. Every other setting is a key of its config."""


def _recipe(c: PlannedCall) -> str | None:
    """Return the name under which Bridge has recipes for the model, unless the user names one."""
    if "recipe" in c.given:
        return None
    return _BY_LETTERS.get(re.sub(r"[-_.]", "", c.model.name.lower()))


def _mode(c: PlannedCall) -> str:
    if not c.call.lora_rank:
        return "sft"
    return "dora" if c.given.get("mode") == "dora" else "lora"


_MODEL = table.under(
    "model",
    maps("tensor_model_parallel_size", "layout.tp"),
    maps("pipeline_model_parallel_size", "layout.pp"),
    maps("virtual_pipeline_model_parallel_size", "layout.vpp", unset_at=1),
    maps("context_parallel_size", "layout.cp"),
    maps("expert_model_parallel_size", "layout.ep"),
    fixed("expert_tensor_parallel_size", lambda c: c.expert_tp, when="model.experts"),
    fixed("sequence_parallel", lambda c: c.layout.tp > 1),
    fixed("num_layers_in_first_pipeline_stage", lambda c: megatron_stages.end_stages(c)[0]),
    fixed("num_layers_in_last_pipeline_stage", lambda c: megatron_stages.end_stages(c)[1]),
    fixed("pipeline_model_parallel_layout", None),
    fixed("account_for_embedding_in_pipeline_split", False),
    fixed("account_for_loss_in_pipeline_split", False),
    default("cross_entropy_loss_fusion", True),
    default("cuda_graph_impl", "none"),
)
_TABLE = (
    default(_STEM, _recipe),
    required("recipe", _STEM),
    fixed("mode", _mode),
    reads("call.lora_rank", lambda c: 0 if c.setting("mode") == "sft" else None),
    *_MODEL,
    *megatron_options.recompute_rows(lambda name: f"model.{name}"),
    maps("train.global_batch_size", "step_batch"),
    maps("train.micro_batch_size", "layout.micro_batch"),
    maps("dataset.seq_length", "call.seq_len"),
    maps("optimizer.use_distributed_optimizer", "layout.zero", DISTRIBUTED_OPTIMIZER),
    maps("ddp.use_distributed_optimizer", "layout.zero", DISTRIBUTED_OPTIMIZER),
    maps("ddp.overlap_grad_reduce", "call.dp_overlap"),
    fixed("ddp.overlap_param_gather", lambda c: c.call.dp_overlap and c.layout.zero > 0),
    *table.where(
        "call.lora_rank",
        maps("peft.dim", "call.lora_rank"),
        # Otherwise each adapter keeps its whole input, and not this rank's shard of it.
        default("peft.sequence_parallel_input_regather", True, when=lambda c: c.layout.tp > 1),
    ),
    default("logger.log_interval", 1),
    required("checkpoint.pretrained_checkpoint"),
    table.env("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
    megatron_options.EXPANDABLE_SEGMENTS,
    table.note("Bridge packs samples into sequences of seq_len, and the batch counts those."),
    table.note("Its recipes train on SQuAD unless you set `dataset`."),
)


class MegatronBridge(Exporter):
    name = "megatron-bridge"
    version = "0.7"
    dialect = framework = "megatron"
    flows = ("sft",)
    usual_program = "scripts/training/run_recipe.py"
    table = _TABLE
    script_options = ("expandable_segments",)
    families = megatron.Megatron.families

    def key(self, name: str) -> str:
        name = name.lstrip("+-")
        return {"model": _STEM, "step_func": "step-func"}.get(name, name)

    def free(self, job: Job) -> Mapping[str, Any]:
        return {"expandable_segments": True} if job.cluster.device.vendor == "nvidia" else {}

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        return megatron_options.with_cheap_modules(super().prepare(job, settings))

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        megatron_options.check_options(flow.calls[0], cluster, self.name)
        own = (
            rules.only(self.name, "zero", 0, 1),
            rules.only(f"{self.name}, which packs its sequences,", "micro_batch", 1),
            rules.SEQUENCE_DIVIDES,
            megatron.BIASED_EXPERTS_WHOLE,
        )
        return Space(rules=(*megatron.RULES, *own), partial_recompute=True)

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        named = {self.key(name): value for name, value in values.items()}
        flags = [
            f"--{name}" if value is True else f"--{name.replace(_STEM, 'model')}={value}"
            for name in _FLAGS
            if (value := named.pop(name, None))
        ]
        # Some recipes' models nest these keys, and take them at the top only if they are added.
        added = {("++" if k.startswith("model.") else "") + k: v for k, v in named.items()}
        return [*hydra_overrides(added), *flags], {}


ENGINE = MegatronBridge()
