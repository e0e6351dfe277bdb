"""Megatron-LM: flags for `pretrain_gpt.py`. slime takes the same ones for its trainer."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.engines.exporter import Exporter
from meshwright.engines.interface import Settings
from meshwright.engines.shared import (
    megatron_constants,
    megatron_options,
    megatron_schedule,
    megatron_stages,
    rules,
    table,
)
from meshwright.engines.shared.checked_plan import CheckedPlan
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall, default, fixed, maps, required
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job, Pin
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

_QWEN = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
FAMILIES = ("llama", "mistral", "mixtral", *_QWEN, "glm4_moe", "deepseek_v2", "deepseek_v3", "gpt2")
_NO_FP8: dict[str, str | None] = {"bf16": None, "fp16": None, "fp32": None}
_NORMS = {1: "RMSNorm", 2: "LayerNorm"}
_WIDTH_RULES = (
    rules.TP_DIVIDES_MLP,
    Rule(
        lambda call, _, x: (
            (x.ep >= x.tp) | ((x.tp % x.ep == 0) & (call.model.expert_ffn * x.ep % x.tp == 0))
        ),
        lambda call, _, x: (
            f"tp {x.tp} / ep {x.ep} ranks cannot share an expert of width {call.model.expert_ffn}"
        ),
    ),
)
RULES = (*_WIDTH_RULES, *megatron_stages.END_RULES)
"""Megatron Core's layout rules, for the engines that pass it no layout string."""


def check_attention(engine: str, call: Call) -> None:
    model = call.model
    alternates = model.family == "gpt_oss" and model.window_layers == -(-model.layers // 2)
    if rules.uses_sliding_window(call) and model.window_layers < model.layers and not alternates:
        raise rules.cannot(engine, f"describe {model.name}'s mix of sliding and full attention")


def _all_e4m3(c: PlannedCall) -> bool:
    return c.given.get("fp8-format") == "e4m3"


def _is_grouped(c: PlannedCall) -> bool:
    return c.model.kv_heads != c.model.heads and not c.model.mla_kv_rank


def _expert_layer_pattern(c: PlannedCall) -> str | None:
    return f"[0]*{c.model.dense_layers}+[1]*{c.model.moe_layers}" if c.model.dense_layers else None


def _has_qkv_bias_only(c: PlannedCall) -> bool:
    kind = c.model.architecture
    return not kind.mlp_bias and (kind.qkv_bias or c.model.attention_bias)


RECOMPUTE = (
    maps("recompute_granularity", "layout.recompute", unset_at="none"),
    fixed("recompute_method", lambda c: "uniform" if c.layout.recompute == "full" else None),
    fixed("recompute_num_layers", lambda c: 1 if c.layout.recompute == "full" else None),
)
"""The rows for activation checkpointing, under Megatron Core's names, as verl and AReaL use."""
_SHARED = (
    maps("tensor-model-parallel-size", "layout.tp"),
    maps("pipeline-model-parallel-size", "layout.pp"),
    maps("context-parallel-size", "layout.cp"),
    maps("expert-model-parallel-size", "layout.ep"),
    fixed("expert-tensor-parallel-size", lambda c: c.expert_tp if c.model.experts else None),
    fixed("sequence-parallel", lambda c: c.layout.tp > 1),
    maps("micro-batch-size", "layout.micro_batch"),
    maps("global-batch-size", "step_batch"),
    maps("seq-length", "call.seq_len"),
    maps("bf16", "call.dtype", {"bf16": True, "fp16": False, "fp8": True, "fp32": False}),
    maps("fp16", "call.dtype", {"bf16": False, "fp16": True, "fp8": False, "fp32": False}),
    maps("fp8-format", "call.dtype", _NO_FP8 | {"fp8": "hybrid"}, when=lambda c: not _all_e4m3(c)),
    maps("fp8-format", "call.dtype", _NO_FP8 | {"fp8": "e4m3"}, when=_all_e4m3),
    maps("optimizer-cpu-offload", "call.offload"),
    # These would override the sharding, the stages or the recomputation that the plan decides.
    fixed("use-torch-fsdp2", None),
    fixed("num-layers-per-virtual-pipeline-stage", None),
    fixed("recompute-activations", None),
    # The model's shape.
    maps("num-layers", "model.layers"),
    maps("hidden-size", "model.hidden"),
    maps("ffn-hidden-size", "model.ffn"),
    maps("num-attention-heads", "model.heads"),
    fixed("group-query-attention", _is_grouped),
    maps("num-query-groups", "model.kv_heads", when=_is_grouped),
    fixed("num-query-groups", None, when=lambda c: not _is_grouped(c)),
    maps("kv-channels", "model.v_dim"),
    maps("swiglu", "model.gated", when=lambda c: c.model.family != "gpt_oss"),
    maps("untie-embeddings-and-output-weights", "model.tied_embeddings", table.NEGATED),
    *table.where(
        "model.experts",
        maps("num-experts", "model.experts"),
        maps("moe-router-topk", "model.top_k"),
        maps("moe-ffn-hidden-size", "model.expert_ffn"),
        maps(
            "moe-shared-expert-intermediate-size",
            "model.shared_experts",
            times="model.expert_ffn",
            unset_at=0,
        ),
        fixed("moe-layer-freq", _expert_layer_pattern),
    ),
    *table.where(
        "model.mla_kv_rank",
        fixed("multi-latent-attention", True),
        maps("q-lora-rank", "model.mla_q_rank", unset_at=0),
        maps("kv-lora-rank", "model.mla_kv_rank"),
        maps("qk-head-dim", "model.mla_nope_dim"),
        maps("qk-pos-emb-head-dim", "model.mla_rope_dim"),
        maps("v-head-dim", "model.mla_v_dim"),
    ),
    # The details of its family.
    maps("vocab-size", "model.vocab", overridable=True),
    maps("max-position-embeddings", "max_positions", overridable=True),
    maps("normalization", "model.architecture.norm_vectors", _NORMS, overridable=True),
    maps("norm-epsilon", "model.norm_eps", unset_at=0, overridable=True),
    default("disable-bias-linear", lambda c: not c.model.architecture.mlp_bias),
    default("add-qkv-bias", _has_qkv_bias_only),
    default(
        "qk-layernorm",
        lambda c: bool(c.model.architecture.qk_norm or c.model.qk_norm or c.model.mla_kv_rank),
    ),
    # Megatron's own default is 0.1, which none of these models but GPT-2 was trained with.
    default("attention-dropout", 0),
    default("hidden-dropout", 0),
    *table.where(
        lambda c: c.model.family != "gpt2",
        default("position-embedding-type", "rope"),
        default("rotary-base", lambda c: int(c.model.rope_theta) or None),
        default("rotary-percent", lambda c: 0.5 if c.model.family == "glm4_moe" else None),
    ),
    *megatron_constants.ROPE_ROWS,
    default("window-size", lambda c: f"{c.model.window - 1},0", when="sliding_window"),
    *table.where(
        "model.experts",
        default("moe-grouped-gemm", True),
        default("moe-router-dtype", "fp32"),
        default(
            "moe-shared-expert-gate",
            lambda c: c.model.architecture.shared_gate and c.model.shared_experts > 0,
        ),
        # These two families do not renormalise the chosen experts' weights after the softmax.
        default(
            "moe-router-pre-softmax",
            lambda c: c.model.family in ("qwen2_moe", "deepseek_v2") or c.model.top_k == 1,
        ),
        *table.where(
            lambda c: c.model.family in ("deepseek_v3", "glm4_moe"),
            default("moe-router-score-function", "sigmoid"),
            default("moe-router-enable-expert-bias", True),
        ),
        maps(
            "moe-router-topk-scaling-factor", "router.scale", overridable=True, when="router.scale"
        ),
        *table.where(
            lambda c: c.router.groups > 1,
            maps("moe-router-num-groups", "router.groups", overridable=True),
            maps("moe-router-group-topk", "router.top_groups", overridable=True),
        ),
    ),
)
"""The flags for the layout, the batch and the model of a training call."""
TRAINER = (
    *_SHARED,
    *megatron_stages.END_ROWS,
    *RECOMPUTE,
    megatron_constants.TRAINER_NOTE,
    maps("use-distributed-optimizer", "layout.zero", megatron_options.DISTRIBUTED_OPTIMIZER),
    fixed("use-megatron-fsdp", None),
    default("moe-token-dispatcher-type", "alltoall", when="model.experts"),
    default("use-precision-aware-optimizer", lambda c: c.call.offload),
    table.env("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
)
"""The flags of a trainer that is built on Megatron, and has none of the options of `_TABLE`."""


def _needs_mask(c: PlannedCall) -> bool:
    return bool(c.given.get("reset-attention-mask")) or c.given.get("transformer-impl") == "local"


def _is_gpt_oss(c: PlannedCall) -> bool:
    return c.model.family == "gpt_oss"


_GPT_OSS = table.where(
    _is_gpt_oss,
    # Its MLP is gated by a clamped quick GELU, and its attention has sinks.
    fixed("quick-geglu", True),
    default("glu-linear-offset", 1.0),
    default("activation-func-clamp-value", 7.0),
    default("no-bias-dropout-fusion", True),
    default("softmax-type", "learnable"),
    default("window-attn-skip-freq", 2, when="sliding_window"),
    default("no-yarn-correction-range-round-to-int", True, when="model.rope_scaling"),
)
BIASED_EXPERTS_WHOLE = Rule(
    lambda call, _, x: (call.model.family != "gpt_oss") | (x.ep >= x.tp),
    lambda _, __, x: f"experts with biases cannot be split, so ep {x.ep} must reach tp {x.tp}",
)
_TABLE = (
    *_SHARED,
    *_GPT_OSS,
    *megatron_constants.PRETRAINING_ROWS,
    *megatron_stages.LAYOUT_ROWS,
    *megatron_options.ROWS,
    fixed("step-batch-size-schedule", None),
    maps("mtp-num-layers", "call.mtp_layers", unset_at=0, overridable=True),
    default(
        "sft", lambda c: c.flow.name == "sft" and not megatron_schedule.reads_single_samples(c)
    ),
    table.reads("job.flow", lambda c: "sft" if c.setting("sft") else None),
    # The attention kernel needs no mask, which takes seq_len squared bytes, and SFT refuses one.
    default("no-create-attention-mask-in-dataloader", lambda c: not _needs_mask(c)),
    *table.where(
        lambda c: c.call.dtype == "fp8" and c.call.fp8_recipe in (None, "delayed"),
        # By default each scale would follow from the last step alone.
        default("fp8-amax-history-len", 1024),
        default("fp8-amax-compute-algo", "max"),
    ),
    default("log-interval", 1),
    default("log-throughput", True),
    required("train-iters", "train-samples"),
    required("lr"),
    required("tokenizer-type"),
    required(
        "data-path", "mock-data", "train-data-path", "data-args-path", "per-split-data-args-path"
    ),
)


class MegatronFlags(Exporter):
    """An engine whose program parses its arguments with Megatron's parser."""

    families: Collection[str] = FAMILIES

    def key(self, name: str) -> str:
        return name.lstrip("-").replace("_", "-").replace(".", "-")

    def draft(self, planned: CheckedPlan, given: Values, folder: Path) -> table.Draft:
        draft = super().draft(planned, given, folder)
        ours = set(map(self.key, draft.fixed | draft.defaults))
        draft.notes += [
            f"{name}: false only leaves --{name} out; what is on by default has a --no- flag."
            for name, value in given.items()
            if value is False and name not in ours
        ]
        return draft


class Megatron(MegatronFlags):
    name = dialect = framework = "megatron"
    version = "0.21"
    flows = ("train", "sft")
    usual_program = "pretrain_gpt.py"
    table = _TABLE
    script_options = ("expandable_segments",)
    families = (*FAMILIES, "gpt_oss")

    def free(self, job: Job) -> Mapping[str, Any]:
        return megatron_options.free_options(job)

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        job = super().prepare(job, settings)
        if megatron_schedule.packs(job) and not job.token_budget:
            # Megatron packs only by a budget, and the least one is a sequence.
            job = replace(job, token_budget=build_flow(job).calls[0].seq_len)
        given, pin = self.by_name(settings), job.pins.get("*", Pin())
        usual_format = (
            "torch_dist" if given.get("load") or given.get("pretrained-checkpoint") else None
        )
        other_format = given.get("ckpt-format", usual_format) not in (None, "fsdp_dtensor")
        if other_format and pin.zero is None:
            # Megatron-FSDP could not read the user's checkpoints.
            job = replace(job, pins={**job.pins, "*": pin | Pin(zero=1)})
        return megatron_options.with_cheap_modules(job)

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        if flow.calls[0].lora_rank:
            remedy = "Megatron-LM has no adapters. The megatron-bridge engine trains them."
            raise rules.cannot(self.name, "be set up for LoRA", remedy)
        return super().space(flow, cluster)

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        check_attention(self.name, flow.calls[0])
        megatron_options.check_options(flow.calls[0], cluster, self.name)
        own = (*megatron_options.RULES, *megatron_stages.LAYOUT_RULES, rules.SEQUENCE_DIVIDES)
        return Space(
            rules=(*_WIDTH_RULES, BIASED_EXPERTS_WHOLE, *own),
            partial_recompute=True,
            ends_in_split=True,
        )


ENGINE = Megatron()
