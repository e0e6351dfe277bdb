"""MindSpeed-MM: the YAML file of its FSDP2 trainer."""

from io import StringIO
from pathlib import Path

from meshwright.engines import limits
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.interface import SettingError
from meshwright.engines.planned import Planned
from meshwright.engines.spelling import Values, nested
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.model import Model
from meshwright.spec.space import Space

FILE = "mindspeed.yaml"
_SHARDED = "parallel.fsdp_plan.apply_modules"
_EXPERTS = "parallel.ep_plan.apply_modules"
_RECOMPUTED = "features.recompute_plan.apply_modules"


def _modules(model: Model) -> Values:
    """Return transformers' usual names for a language model's modules, or nothing if unusual."""
    if model.vision or model.family in ("gpt2", "gpt_neox", "mpt", "vit"):
        return {}
    layers = "model.layers.{*}"
    ends = [] if model.tied_embeddings else ["model.embed_tokens", "lm_head"]
    experts = {_EXPERTS: [f"{layers}.mlp.experts"]} if model.experts else {}
    return {_SHARDED: [layers, *ends], _RECOMPUTED: [layers], **experts}


class MindSpeed(Exporter):
    name = "mindspeed"
    version = "26.1"
    flows = ("train", "sft")
    dtypes = ("bf16", "fp32")
    lora = True
    reads_config = True

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        # Unsharded, it trains without fp32 master weights, which is not what zero 0 means here.
        return Space(
            framework="fsdp",
            rules=(
                limits.only(self.name, "tp", 1),
                limits.only(self.name, "pp", 1),
                limits.only(self.name, "zero", 2, 3),
                limits.recomputes(self.name, "none", "full"),
                limits.ULYSSES,
            ),
        )

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "mindspeed_mm/fsdp/train/trainer.py")

    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        if given.get("config"):
            raise SettingError(
                ("run",),
                "the trainer would read the YAML file in `run`, and never see the plan",
                remedy="Name your file in the role's `settings`, as `config`, to build on it.",
            )
        call = planned.flow.calls[0]
        layout = planned.layout(call)
        fixed = {
            "parallel.data_parallel_size": layout.dp,
            "parallel.fully_shard_parallel_size": layout.gpus,
            "parallel.tensor_parallel_size": 1,
            "parallel.ulysses_parallel_size": layout.cp,
            "parallel.ring_attention_size": 1,
            "parallel.expert_parallel_size": layout.ep,
            "parallel.expert_fully_shard_parallel_size": layout.gpus // layout.ep,
            "parallel.fsdp_plan.reshard_after_forward": layout.zero == 3,
            "parallel.fsdp_plan.param_dtype": call.dtype,
            "parallel.fsdp_plan.cpu_offload": call.offload,
            "training.micro_batch_size": layout.micro_batch,
            "training.gradient_accumulation_steps": limits.passes(call, layout),
            "training.lora.enable": call.lora_rank > 0,
            **({"training.lora.rank": call.lora_rank} if call.lora_rank else {}),
            "features.recompute": layout.recompute == "full",
            "data.dataset_param.basic_parameters.cutoff_len": call.seq_len,
        }
        draft = Draft(fixed, _modules(call.model), env={"NON_MEGATRON": "true"})
        draft.defaults["parallel.fsdp_plan.reduce_dtype"] = "fp32"
        if call.model.source:
            draft.defaults["model.model_name_or_path"] = call.model.source
        # With no modules named, it silently shards, spreads and recomputes nothing.
        needed = {
            "model.model_name_or_path": True,
            "data.dataset_param.dataset_type": True,
            _SHARDED: True,
            _EXPERTS: layout.ep > 1,
            _RECOMPUTED: layout.recompute == "full",
        }
        draft.needs += [(name,) for name, wanted in needed.items() if wanted]
        return draft

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        from ruamel.yaml import YAML

        # It reads YAML 1.1, in which `no` is false and `1e-5` is text unless written otherwise.
        yaml, text = YAML(typ="safe", pure=True), StringIO()
        yaml.version, yaml.default_flow_style = (1, 1), False
        yaml.dump(nested(values), text)
        return [str(folder / FILE)], {FILE: text.getvalue()}


ENGINE = MindSpeed()
