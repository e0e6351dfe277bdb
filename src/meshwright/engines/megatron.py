"""Megatron-LM: flags for `pretrain_gpt.py`. slime takes the same ones for its trainer."""

from pathlib import Path

import numpy as np

from meshwright.engines import limits
from meshwright.engines.constants import known_router, unknown_constants, yarn_mscale
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.planned import Planned
from meshwright.engines.spelling import Values, flags
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.layout import Ints, Layout, Layouts, Mask
from meshwright.spec.model import Model
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

FAMILIES = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "glm4_moe",
    "deepseek_v2",
    "deepseek_v3",
    "gpt2",
)
# Other ways to say what the plan decides.
_RIVALS = (
    "use-megatron-fsdp",
    "use-torch-fsdp2",
    "num-layers-per-virtual-pipeline-stage",
    "pipeline-model-parallel-layout",
    "account-for-embedding-in-pipeline-split",
    "account-for-loss-in-pipeline-split",
    "recompute-activations",
)


def _end_layers(layers: int, pp: Ints | int) -> Ints:
    """Return what full middle stages leave to the first and the last together."""
    return np.asarray(layers - (pp - 2) * -(-layers // pp))


def _ends_get_layers(call: Call, _: Cluster, x: Layouts) -> Mask:
    return np.where(x.pp == 1, True, _end_layers(call.model.layers, x.pp) >= 2)


RULES = (
    limits.TP_DIVIDES_MLP,
    Rule(
        lambda call, _, x: (
            (x.ep >= x.tp) | ((x.tp % x.ep == 0) & (call.model.expert_ffn * x.ep % x.tp == 0))
        ),
        lambda call, _, x: (
            f"tp {x.tp} / ep {x.ep} ranks cannot share an expert of width {call.model.expert_ffn}"
        ),
    ),
    Rule(
        _ends_get_layers,
        lambda call, _, x: (
            f"{call.model.layers} layers over pp {x.pp}, {-(-call.model.layers // x.pp)} to a "
            "middle stage, leave the first or the last without any"
        ),
    ),
    *limits.when(lambda _, x: x.vpp > 1, limits.EVEN_STAGES, limits.WHOLE_ROUNDS),
)
"""What Megatron Core needs of a layout. Only the end stages can be lighter than the others."""


def expert_tp(layout: Layout) -> int:
    """Return the ranks that cut one expert: those of a tp group that ep has not used up."""
    return max(layout.tp // layout.ep, 1)


def end_stages(layers: int, pp: int) -> tuple[int, int] | tuple[None, None]:
    """Return the layers of the first and the last stage, where they differ from the others'."""
    if layers % pp == 0:
        return None, None
    rest = int(_end_layers(layers, pp))
    # The last stage also computes the logits, so it gets as few as can be.
    first = min(-(-layers // pp), rest - 1)
    return first, rest - first


def recompute_flags(layout: Layout) -> Values:
    full = layout.recompute == "full"
    return {
        "recompute-granularity": None if layout.recompute == "none" else layout.recompute,
        "recompute-method": "uniform" if full else None,
        "recompute-num-layers": 1 if full else None,
    }


def check_model(engine: str, call: Call) -> None:
    limits.check_family(engine, call.model, FAMILIES)
    model = call.model
    if 0 < model.window_layers < model.layers and call.seq_len > model.window:
        raise limits.cannot(engine, f"describe {model.name}'s mix of sliding and full attention")


def trainer_draft(call: Call, layout: Layout) -> Draft:
    """Return the flags for the layout, the batch and the model of a training call."""
    first, last = end_stages(call.model.layers, layout.pp)
    fixed = {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        "num-virtual-stages-per-pipeline-rank": layout.vpp if layout.vpp > 1 else None,
        "decoder-first-pipeline-num-layers": first,
        "decoder-last-pipeline-num-layers": last,
        "context-parallel-size": layout.cp,
        "expert-model-parallel-size": layout.ep,
        "expert-tensor-parallel-size": expert_tp(layout) if call.model.experts else None,
        "sequence-parallel": layout.tp > 1,
        "use-distributed-optimizer": layout.zero == 1,
        **recompute_flags(layout),
        "micro-batch-size": layout.micro_batch,
        "global-batch-size": call.global_batch // call.minibatches,
        "seq-length": call.seq_len,
        "bf16": call.dtype in ("bf16", "fp8"),
        "fp16": call.dtype == "fp16",
        "fp8-format": "hybrid" if call.dtype == "fp8" else None,
        "optimizer-cpu-offload": call.offload,
        **dict.fromkeys(_RIVALS),
        **_shape(call.model),
    }
    draft = Draft(fixed, _architecture(call), env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    draft.defaults["use-precision-aware-optimizer"] = call.offload
    scaled = not draft.defaults.keys().isdisjoint(("use-rope-scaling", "rotary-scaling-factor"))
    draft.notes += unknown_constants(call.model, scaled)
    return draft


def _shape(model: Model) -> Values:
    grouped = model.kv_heads != model.heads and not model.mla_kv_rank
    shape: Values = {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.ffn,
        "num-attention-heads": model.heads,
        "group-query-attention": grouped,
        "num-query-groups": model.kv_heads if grouped else None,
        "kv-channels": model.v_dim,
        "swiglu": model.gated,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
    }
    if model.experts:
        pattern = f"[0]*{model.dense_layers}+[1]*{model.moe_layers}"
        shape |= {
            "num-experts": model.experts,
            "moe-router-topk": model.top_k,
            "moe-ffn-hidden-size": model.expert_ffn,
            "moe-shared-expert-intermediate-size": model.shared_experts * model.expert_ffn or None,
            "moe-layer-freq": pattern if model.dense_layers else None,
        }
    if model.mla_kv_rank:
        shape |= {
            "multi-latent-attention": True,
            "q-lora-rank": model.mla_q_rank or None,
            "kv-lora-rank": model.mla_kv_rank,
            "qk-head-dim": model.mla_nope_dim,
            "qk-pos-emb-head-dim": model.mla_rope_dim,
            "v-head-dim": model.mla_v_dim,
        }
    return shape


def _architecture(call: Call) -> Values:
    model = call.model
    kind = model.architecture
    values: Values = {
        "vocab-size": model.vocab,
        "max-position-embeddings": max(call.seq_len, model.positions),
        "normalization": "RMSNorm" if kind.norm_vectors == 1 else "LayerNorm",
        "norm-epsilon": model.norm_eps or None,
        "disable-bias-linear": not kind.mlp_bias,
        "add-qkv-bias": not kind.mlp_bias and (kind.qkv_bias or model.attention_bias),
        "qk-layernorm": bool(kind.qk_norm or model.mla_kv_rank),
        # Megatron's own default is 0.1, which none of these models but GPT-2 was trained with.
        "attention-dropout": 0,
        "hidden-dropout": 0,
    }
    if model.family != "gpt2":
        values["position-embedding-type"] = "rope"
        values["rotary-base"] = int(model.rope_theta) or None
        values["rotary-percent"] = 0.5 if model.family == "glm4_moe" else None
    if model.mla_kv_rank and model.rope_scaling:
        values |= {"rope-type": "yarn", "rotary-scaling-factor": model.rope_scaling}
        values |= dict.fromkeys(("mscale", "mscale-all-dim"), yarn_mscale(model))
    elif model.mla_kv_rank:
        values["rope-type"] = "rope"
    elif model.rope_scaling and model.family == "llama":
        values |= {
            "use-rope-scaling": True,
            "rope-scaling-factor": model.rope_scaling,
        }
    if model.window_layers and call.seq_len > model.window:
        values["window-size"] = f"{model.window - 1},0"
    return values | (_router(model) if model.experts else {})


def _router(model: Model) -> Values:
    values: Values = {
        "moe-token-dispatcher-type": "alltoall",
        "moe-grouped-gemm": True,
        "moe-router-dtype": "fp32",
        "moe-shared-expert-gate": model.architecture.shared_gate and model.shared_experts > 0,
        # These two leave the chosen experts' weights as the softmax over all of them gave them.
        "moe-router-pre-softmax": model.family in ("qwen2_moe", "deepseek_v2") or model.top_k == 1,
    }
    if model.family in ("deepseek_v3", "glm4_moe"):
        values |= {"moe-router-score-function": "sigmoid", "moe-router-enable-expert-bias": True}
    if router := known_router(model):
        values["moe-router-topk-scaling-factor"] = router.scale
        if router.groups > 1:
            values["moe-router-num-groups"] = router.groups
            values["moe-router-group-topk"] = router.top_groups
    return values


class Megatron(Exporter):
    name = "megatron"
    version = "0.21"
    flows = ("train", "sft")
    dtypes = ("bf16", "fp16", "fp8", "fp32")

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        check_model(self.name, flow.calls[0])
        return Space(
            framework="megatron",
            rules=(
                limits.only(self.name, "zero", 0, 1),
                *RULES,
                limits.SEQUENCE_DIVIDES,
                *limits.when(
                    lambda call, _: call.offload,
                    limits.only(f"{self.name} with an offloaded optimizer", "zero", 1),
                ),
            ),
        )

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "pretrain_gpt.py")

    def key(self, name: str) -> str:
        return flag_name(name)

    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        call = planned.flow.calls[0]
        layout = planned.layout(call)
        draft = trainer_draft(call, layout)
        draft.fixed["step-batch-size-schedule"] = None
        draft.defaults |= {
            "sft": planned.flow.name == "sft",
            "overlap-grad-reduce": layout.dp > 1,
            "overlap-param-gather": layout.dp > 1 and layout.zero == 1,
            "log-interval": 1,
            "log-throughput": True,
        }
        if given.get("overlap-grad-reduce") is False:
            draft.defaults["overlap-param-gather"] = False
        draft.needs += [
            ("train-iters", "train-samples"),
            ("lr",),
            ("tokenizer-type",),
            (
                "data-path",
                "mock-data",
                "train-data-path",
                "data-args-path",
                "per-split-data-args-path",
            ),
        ]
        draft.notes += switched_off(given, draft)
        return draft

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        return flags({flag_name(name): value for name, value in values.items()}), {}


def flag_name(name: str) -> str:
    return name.lstrip("-").replace("_", "-").replace(".", "-")


def switched_off(given: Values, draft: Draft) -> list[str]:
    """Say which of the user's `false` cannot be passed on, since a switch has no such value."""
    return [
        f"{name}: false only leaves --{name} out; what is on by default has a --no- flag."
        for name, value in given.items()
        if value is False and name not in draft.fixed and name not in draft.defaults
    ]


ENGINE = Megatron()
