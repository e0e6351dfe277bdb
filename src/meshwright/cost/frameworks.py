"""What each training or serving framework does differently, as far as time and memory go.

These are facts of the frameworks' design. Fitted values are in `spec.cost_constants`.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from meshwright.cost.columns import Num
from meshwright.spec.declaration import Kind
from meshwright.spec.flow import Call

LOSS_CHUNK_TOKENS = 1024
"""The built-in engines' chunk: enough work to hide adding up the head's gradient after each."""
PREFILL_TOKENS = 8192
"""The most prompt tokens that the built-in engines prefill at once."""


@dataclass(frozen=True)
class RecomputedModules:
    """The parts of a block that selective recomputation repeats, under Megatron's names."""

    core_attn: Num = True
    layernorm: Num = False
    moe_act: Num = False
    mla_up_proj: Num = False
    mlp: Num = False
    moe: Num = False

    def cheap_part(self, kind: str) -> Num:
        """Return whether a kind of layer repeats what gives its `SavedTensors.cheap`."""
        latent = dict.fromkeys(("latent_attention", "sparse_attention"), self.mla_up_proj)
        return {"experts": self.moe_act, **latent}.get(kind, False)

    def whole(self, kind: str) -> Num:
        """Return whether a kind of layer is repeated whole."""
        return {"experts": self.moe, "mlp": self.mlp}.get(kind, False)


@dataclass(frozen=True)
class Traits:
    """A framework's design choices that affect cost. The defaults describe a generic one."""

    sequence_parallel: Num = True
    tp_overlap: Num = False
    ep_overlap: Num = False
    """Runs one micro-batch's all-to-all beside another's arithmetic, where the schedule can."""
    training_graphs: Num = False
    """In training, replays the parts of a layer that have fixed shapes from CUDA graphs."""
    fused_accumulation: Num = False
    """The product that makes a weight's gradient also adds it to the step's."""
    flash_attention: Num = True
    etp: Num = 0
    """Expert tensor parallelism; zero for max(1, tp / ep)."""
    usual_zero: Num = 1
    fsdp: Num = False
    """Keeps fp32 weights and casts them for use, as every framework does at ZeRO 3."""
    casts_by_layer: Num = False
    """Even without ZeRO, keeps the cast weights of only one layer at a time."""
    builtin: Num = False
    """Is the code of the built-in engines, whose memory `builtin_memory` counts."""
    gradient_bytes: Num = 4
    """Bytes per parameter in the accumulated gradients."""
    bucket_bytes: Num = 0
    """Bytes per parameter in a second copy of the gradients, made for the all-reduce."""
    syncs_each_pass: Num = False
    """Under hybrid sharding, reduces across the groups after each micro-batch, not once a step."""
    frozen_fp32: Num = False
    """Without ZeRO, loads frozen models in fp32, as it does the trained one."""
    trains_as_loaded: Num = False
    """Without ZeRO, has no fp32 masters: gradients and moments are as wide as the weights."""
    pure_16_bit: Num = False
    """Has no fp32 masters at any ZeRO stage."""
    shares_reference: Num = False
    """Under LoRA the reference is the actor with its adapters off, so it has no weights."""
    staged: Num = 0
    """The elements in the framework's all-gather and reduce-scatter buckets, at ZeRO 2 and 3."""
    reduce_bytes: Num = 4
    """Bytes per parameter in which gradients are sent between ranks."""
    steps_on_fp32: Num = False
    """Copies its shard of 16-bit gradients to fp32 for the optimizer's step."""
    deepspeed_zero: Num = False
    """Has DeepSpeed's ZeRO optimizers, which copy the gradients to add them up and to step."""
    compilable: Num = False
    """Its layers are plain PyTorch, so `compile` decides whether they are `eager`."""
    eager: Num = False
    """Norms and activations are chains of PyTorch operators, each keeping its input."""
    transformers_code: Num = False
    """Runs the model as transformers writes it, compiled or not."""
    transformers_at_zero3: Num = False
    """The same at ZeRO 3 only, in an RL framework that trains with either FSDP or Megatron."""
    saves_activation: Num = 0.5
    """A gated MLP keeps its activation's output as well as its input; 0.5 where unknown."""
    repeats_kv: Num = False
    """Copies keys and values out to every query head."""
    masks: Num = False
    """Gives attention a whole mask, as padded batches need, and each layer keeps a copy."""
    padding_free: Num = False
    """A micro-batch holds no padding, so its memory goes by the mean lengths."""
    pads_batches: Num = False
    """Computes every sequence at the length of the longest in its micro-batch."""
    loss_chunks: Num = 0
    """The chunks of a fused loss; zero if their number follows from the sizes."""
    loss_chunk_tokens: Num = 0
    """Fuses its loss unless the job says otherwise, in chunks of this many tokens."""
    head_gradient_bytes: Num = 8
    """Bytes per weight for the head's gradient in a fused loss. Liger's also casts each chunk's."""
    regathers: Num = True
    """With sequence parallelism, keeps a shard of a block's input and gathers it again."""
    logit_bytes: Num = 8
    """Bytes held per logit at the peak of the loss computation."""
    logprob_bytes: Num = 0
    """The same where the loss takes the log-probabilities of responses; zero if no different."""
    scores_responses: Num = False
    """Computes no logits for a prompt."""
    selective_products: Num = False
    """Selective recomputation redoes every other matrix product, not only attention's scores."""
    selective_light: Num = True
    """Selective recomputation also redoes norms, activations and MLA's up-projections."""
    modules: RecomputedModules = RecomputedModules()
    recomputed: Num = 1.0
    """The share of the layers that full recomputation covers."""
    portable_attention: Num = 0.5
    """Uses FlashAttention-2, which leaves newer tensor cores half idle; 0.5 where unknown."""
    fp8_storage: Num = False
    """In fp8, the inputs of matrix products are stored only in fp8."""
    fp8_copy_bytes: Num = 1
    """Bytes per parameter that fp8 adds to the weights."""
    fp8_by_tensor: Num = True
    """An fp8 tensor has one scale, so its transpose holds the same values."""
    fp8_seeks_amax: Num = True
    """Reads a tensor once more before casting it to fp8, to find its scale."""
    gathers_fp8: Num = False
    """In fp8, weights are sent between ranks in fp8."""
    expandable_segments: Num = False
    """Sets this option of PyTorch's allocator, and its fitted fragmentation is that without it."""
    moment_bytes: Num = 4
    """Bytes per parameter in each of Adam's moments."""
    fused_dispatch: Num = True
    """Sends a token once to a node or a rank, however many of its experts are there, as DeepEP."""
    balanced_stages: Num = False
    """Pipeline stages get equal work, the output head included, rather than equal layers."""
    refills: Num = True
    """Generates with continuous batching and chunked prefill."""
    graphs: Num = True
    """Replays a decoding step from a CUDA graph."""
    profiles_memory: Num = True
    """A serving engine's share of the memory includes its activations. SGLang's leaves them out."""
    own_process: Num = False
    """Generates in a second process on each device, which takes its weights from host memory."""


_MEGATRON = Traits(
    saves_activation=False,
    logit_bytes=6,
    selective_light=False,
    portable_attention=0,
    fp8_storage=True,
    fp8_copy_bytes=2,
    fused_dispatch=False,
    fused_accumulation=True,
    steps_on_fp32=True,
)
_FSDP = Traits(
    usual_zero=3,
    fsdp=True,
    compilable=True,
    eager=True,
    transformers_code=True,
    selective_light=False,
    saves_activation=True,
    repeats_kv=True,
    regathers=False,
    logit_bytes=12,
    portable_attention=1,
)
_TITAN = replace(
    _FSDP, transformers_code=False, selective_products=True, loss_chunks=8, head_gradient_bytes=4
)
COMPILED: dict[str, Any] = {"eager": False, "saves_activation": False, "logit_bytes": 8}
"""What torch.compile changes in an eager framework."""
_TITAN_BY_COMPILE = {True: "torchtitan", False: "torchtitan-eager"}
_DEEPSPEED = replace(
    _FSDP,
    usual_zero=2,
    fsdp=False,
    sequence_parallel=False,
    reduce_bytes=2,
    staged=1e9,
    gradient_bytes=2,
    deepspeed_zero=True,
)
_TRANSFORMERS = replace(
    _FSDP,
    sequence_parallel=False,
    masks=True,
    bucket_bytes=4,
    syncs_each_pass=True,
    refills=False,
    graphs=False,
)
FRAMEWORKS = {
    "": Traits(),
    "megatron": _MEGATRON,
    # Megatron under NVIDIA's tuned recipes.
    "nemo": replace(
        _MEGATRON,
        tp_overlap=True,
        ep_overlap=True,
        training_graphs=True,
        gradient_bytes=2,
        reduce_bytes=2,
        fp8_copy_bytes=0,
        gathers_fp8=True,
        expandable_segments=True,
        fused_dispatch=True,
        modules=RecomputedModules(core_attn=False, layernorm=True, moe_act=True, mla_up_proj=True),
    ),
    "megatron-deepspeed": replace(
        _MEGATRON, sequence_parallel=False, reduce_bytes=2, portable_attention=1, staged=1.5e9
    ),
    "deepspeed": _DEEPSPEED,
    "nanotron": Traits(
        bucket_bytes=2,
        saves_activation=True,
        portable_attention=1,
        balanced_stages=True,
    ),
    # As verl runs it: bf16 logits, their copy over the temperature, and their gradient.
    "fsdp": replace(_FSDP, padding_free=True, logprob_bytes=6),
    "transformers": _TRANSFORMERS,
    "transformers-lora": replace(_TRANSFORMERS, shares_reference=True),
    "transformers-16-bit": replace(_TRANSFORMERS, trains_as_loaded=True),
    "transformers-deepspeed": replace(_DEEPSPEED, masks=True),
    "transformers-deepspeed-lora": replace(_DEEPSPEED, masks=True, shares_reference=True),
    "trl": replace(_TRANSFORMERS, frozen_fp32=True),
    "composer": replace(
        _FSDP, eager=False, transformers_code=False, repeats_kv=False, logit_bytes=6, reduce_bytes=2
    ),
    "torchtitan": replace(_TITAN, **COMPILED),
    "torchtitan-eager": _TITAN,
    "meshwright": replace(
        _FSDP,
        sequence_parallel=False,
        casts_by_layer=True,
        builtin=True,
        repeats_kv=False,
        scores_responses=True,
        loss_chunk_tokens=LOSS_CHUNK_TOKENS,
        shares_reference=True,
        refills=False,
        graphs=False,
    ),
    # verl and AReaL have this key for their training calls too.
    "vllm": Traits(transformers_at_zero3=True),
    "sglang": Traits(transformers_at_zero3=True, profiles_memory=False),
    "tensorrt-llm": Traits(),
    "realhf": Traits(refills=False),
}
# For the free text of `--framework` and of run tables; an engine names its key outright.
# The first pattern that matches decides.
_PATTERNS = {
    r"titan.*eager": "torchtitan-eager",
    r"titan": "torchtitan",
    r"nemo(?!.*auto)|megatron.bridge": "nemo",
    r"megatron.*(deepspeed|\bds\b)|deepspeed.*megatron|neox": "megatron-deepspeed",
    r"deepspeed": "deepspeed",
    r"megatron|mcore|mindspeed|modellink": "megatron",
    r"nanotron": "nanotron",
    r"composer|foundry": "composer",
    r"meshwright": "meshwright",
    r"sglang": "sglang",
    r"vllm": "vllm",
    r"tensorrt|trt": "tensorrt-llm",
    r"transformers|hugging.?face|accelerate|\bhf\b|axolotl|llama.?factory": "transformers",
    r"fsdp": "fsdp",
}


@lru_cache(maxsize=256)
def framework_key(name: str, kind: Kind = "train") -> str:
    """Return the key in `FRAMEWORKS` that `name` is, or that it describes in free text.

    In `trainer+server`, the second part holds for generation and the first for all other calls.
    """
    trainer, _, server = name.lower().partition("+")
    text = (server or trainer) if kind == "generate" else trainer
    if text in FRAMEWORKS:
        return text
    return next((key for pattern, key in _PATTERNS.items() if re.search(pattern, text)), "")


def serves_beside_rank(framework: str, call: Call) -> bool:
    """Return whether vLLM runs the call for a built-in engine, in a process beside each rank."""
    return call.kind == "generate" and framework.lower() == "meshwright+vllm"


def key_for_call(framework: str, call: Call) -> str:
    """Return the key of a call's traits and constants. torchtitan has two, compiled and eager."""
    key = framework_key(framework, call.kind)
    if call.compile is not None and key in _TITAN_BY_COMPILE.values():
        return _TITAN_BY_COMPILE[call.compile]
    return key
