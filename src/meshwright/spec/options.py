"""The options of a job, each declared once.

A field here is also a recipe key, a flag of `mw plan` and `mw estimate`, and an entry of the recipe
reference. A field of `CallOptions` or `CallSizes` is also a field of every `Call` and of the cost
model's `CallWork`, and a column of a table of runs.
"""

from dataclasses import dataclass
from typing import Literal, get_args

from meshwright.spec.declaration import option
from meshwright.spec.layout import Recompute

Dtype = Literal["fp32", "fp16", "bf16", "fp8"]
RolloutDtype = Literal["bf16", "fp8"]
StateDtype = Literal["fp32", "bf16"]
RecomputedModule = Literal["core_attn", "layernorm", "moe_act", "mla_up_proj", "mlp", "moe"]
Sharding = Literal["fsdp", "deepspeed"]
Optimizer = Literal["adamw", "adamw_8bit", "muon"]
Regime = Literal["colocated", "split", "one-step-off", "async"]

# The base classes leave comparing and printing to their subclasses, which shortens every start.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RLOptions:
    """The keys under a recipe's `plan` that describe an RL step."""

    # An engine's `regimes` say which it accepts, and the plan's placement carries it out.
    regime: Regime | None = option(
        None,
        "Generation and training take turns on the same GPUs (colocated) or on their own (split), "
        "or overlap (one-step-off, async). By default the faster of the first two, or "
        "one-step-off in an `async-` flow.",
        column=False,
        exported=False,
    )
    rollout_gpus: int = option(
        0,
        "The GPUs that only generate. By default the planner splits them.",
        least=0,
        column=False,
        exported=False,
    )
    staleness: float | None = option(
        None,
        "In the async regime, the most steps by which the rollout runs ahead. By default 1.",
        least=0,
        most=1000,
        column=False,
    )
    partial_rollout: bool | None = option(
        None,
        "Interrupt unfinished responses for new weights, and continue them afterwards. By default "
        "on in the async regime.",
        column=False,
    )
    recompute_logprobs: bool | None = option(
        None,
        "The actor scores the samples in a forward pass of its own before it trains. By default as "
        "the engine usually runs.",
        kinds=("train",),
        column=False,
    )
    logprob_micro_batch: int = option(
        0,
        "Sequences per pass when the actor scores the samples. By default as in training.",
        least=0,
        kinds=("train",),
        column=False,
    )
    offload_trainer: bool | None = option(
        None,
        "Keep a trainer's weights and optimizer state in host memory while it is idle. By default "
        "where the engine always does, or the plan gains by it.",
        kinds=("train",),
        column=False,
    )
    frozen_dtype: StateDtype | None = option(
        None,
        "The precision in which an RL engine's FSDP stores frozen weights: the reference's, and "
        "those under LoRA. By default bf16.",
        kinds=("train", "inference"),
        column=False,
    )
    oversample: float = option(
        1.0,
        "Prompts generated for each one that is trained on, as in DAPO's dynamic sampling.",
        most=100,
        kinds=("generate",),
        column=False,
        exported=False,
    )
    reward_s: float = option(
        0.0,
        "Seconds that a step waits for its reward function, after the last response ends.",
        least=0,
        most=10**6,
        kinds=("generate",),
        column=False,
        exported=False,
    )
    turns: float = option(
        1.0,
        "The mean number of turns in a response, with tool calls between them.",
        most=10**4,
        kinds=("generate",),
        column=False,
        exported=False,
    )
    tool_s: float = option(
        0.0,
        "The mean seconds of one tool call.",
        least=0,
        most=10**5,
        kinds=("generate",),
        column=False,
        exported=False,
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CallOptions(RLOptions):
    """The keys under a recipe's `plan` that are handed on to the calls."""

    dtype: Dtype | None = option(
        None,
        "The precision of the arithmetic. By default bf16, or fp32 on a CPU.",
        numerics=("fp8",),
    )
    offload: bool = option(
        False, "Keep frozen models, such as the reference, in host memory while they are idle."
    )
    """In a training call it stands for the job's `offload_optimizer`."""
    lora_rank: int = option(
        0,
        "Train LoRA adapters of this rank instead of the whole model.",
        least=0,
        most=10**6,
        trained_models_only=True,
    )
    qlora: bool = option(
        False,
        "With `lora_rank`, store the frozen layers in 4 bits (NF4).",
        kinds=("train",),
        numerics=(True,),
    )
    optimizer: Optimizer = option(
        "adamw",
        "The optimizer. By default AdamW with fp32 moments.",
        kinds=("train",),
        numerics=("adamw_8bit", "muon"),
    )
    fused_loss: bool | None = option(
        None,
        "Compute the head and the loss in chunks, never holding all logits. By default on where "
        "the engine's export can switch it on.",
        kinds=("train", "inference"),
    )
    compile: bool | None = option(
        None,
        "Compile the layers with torch.compile. By default as the engine usually runs.",
        kinds=("train", "inference"),
    )
    packing: bool | None = option(
        None,
        "Remove padding, so that time and memory go by the mean lengths. By default as the engine "
        "usually runs.",
        kinds=("train", "inference"),
    )
    token_budget: int = option(
        0,
        "Pack each micro-batch with up to this many tokens per GPU, in place of `micro_batch`.",
        least=0,
        kinds=("train", "inference"),
    )
    offload_parameters: bool = option(
        False,
        "Keep the sharded weights in host memory, and the optimizer's state with them.",
        kinds=("train",),
    )
    offload_activations: bool = option(
        False, "Keep what is saved for the backward pass in host memory.", kinds=("train",)
    )
    sharding: Sharding | None = option(
        None,
        "The library that shards the model, in the Hugging Face engines. By default FSDP, unless "
        "the job needs DeepSpeed.",
        kinds=("train",),
        column=False,
    )
    rollout: Literal["vllm", "generate"] | None = option(
        None,
        "What generates: vLLM, or the trainer's own decoding loop. By default TRL uses vLLM on "
        "GPUs, and the built-in engines use their own loop.",
        kinds=("generate",),
        column=False,
    )
    rollout_dtype: RolloutDtype | None = option(
        None,
        "The precision of the weights that generate. By default `dtype`.",
        kinds=("generate",),
        numerics=("fp8",),
    )
    kv_cache_dtype: RolloutDtype = option(
        "bf16",
        "The precision of the KV cache. By default that of the activations.",
        kinds=("generate",),
        numerics=("fp8",),
    )
    cuda_graphs: bool = option(
        True, "Replay decoding steps from CUDA graphs, where the engine can.", kinds=("generate",)
    )
    prefix_caching: bool = option(
        True,
        "Compute and cache a prompt once for all its samples, where the engine can.",
        kinds=("generate",),
    )
    max_num_batched_tokens: int = option(
        8192, "The most tokens in one pass of chunked prefill.", kinds=("generate",)
    )
    mtp_layers: int = option(
        0,
        "Train this many multi-token prediction modules after the model's last layer.",
        least=0,
        most=16,
        kinds=["train"],
    )
    tp_overlap: bool | None = option(
        None,
        "Overlap tensor-parallel communication with arithmetic. By default the engine decides.",
    )
    dp_overlap: bool = option(
        True, "Overlap reducing gradients and gathering weights with arithmetic.", kinds=["train"]
    )
    ep_overlap: bool | None = option(
        None,
        "Overlap one micro-batch's all-to-all with another's arithmetic. By default the engine "
        "decides.",
        kinds=["train"],
    )
    training_graphs: bool | None = option(
        None,
        "In training, replay all but the routed experts from CUDA graphs. By default the engine "
        "decides.",
        kinds=["train"],
    )
    expandable_segments: bool | None = option(
        None,
        "Let PyTorch's allocator grow its segments, so that memory fragments less. By default the "
        "engine decides.",
        kinds=["train"],
    )
    dispatcher: Literal["alltoall", "deepep", "hybridep"] | None = option(
        None,
        "How tokens reach their experts. By default the engine's fastest on the cluster.",
        kinds=["train"],
    )
    expert_imbalance: float = option(
        0.1,
        "The standard deviation of an expert's load, as a share of the mean. 0 is forced balance.",
        least=0,
        most=10,
        kinds=["train"],
        exported=False,
    )
    recompute_modules: tuple[RecomputedModule, ...] = option(
        (),
        "What selective recomputation covers. By default the engine's cheapest modules.",
        choices=get_args(RecomputedModule),
        kinds=["train"],
        column=False,
    )
    fp8_recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = option(
        None, "How fp8 tensors are scaled. By default the engine decides.", kinds=["train"]
    )
    fp8_param_gather: bool | None = option(
        None,
        "In fp8, keep and gather the weights in fp8 only. By default the engine decides.",
        kinds=["train"],
    )
    grad_dtype: StateDtype | None = option(
        None,
        "The precision in which gradients are summed. By default the engine's, which is fp32.",
        kinds=["train"],
        numerics=("bf16",),
    )
    optimizer_dtype: StateDtype = option(
        "fp32", "The precision of Adam's two moments.", kinds=["train"], numerics=("bf16",)
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class JobOptions(CallOptions):
    """All options under a recipe's `plan`. Those added here concern the job as a whole."""

    offload_optimizer: bool = option(False, "Keep the optimizer's state in host memory.")
    recompute: Recompute | None = option(
        None,
        "Activation checkpointing: what to recompute in the backward pass. By default the planner "
        "chooses.",
    )
    gpu_memory_utilization: float | None = option(
        None,
        "The share of a GPU's memory that vLLM or SGLang takes for its weights and KV cache. By "
        "default the planner gives it what is free.",
        least=0.01,
        most=1,
    )
    max_num_seqs: int | None = option(
        None,
        "The most sequences that a replica generates at once. By default as many as its KV cache "
        "holds.",
    )
    headroom: float | None = option(
        None,
        "The share of usable memory to leave free, such as 0.1. By default the measured error of "
        "memory estimates.",
        least=0,
        below=1,
    )
    without: tuple[str, ...] = option(
        (),
        "Models of a built-in flow that the job lacks: `reward` or `reference`.",
        choices=("reward", "reference"),
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CallSizes:
    """The keys under a recipe's `batch` that are handed on to the calls as they are."""

    mean_response_len: int = option(
        0,
        "The mean tokens in a response, around which lengths are log-normal. By default a "
        "quarter of `response_len`.",
        least=0,
    )
    mean_prompt_len: int = option(
        0, "The mean tokens in a prompt. By default a quarter of `prompt_len`.", least=0
    )
    response_quantiles: str = option(
        "", "Percentiles of the responses' tokens, as p50=800,p99=6000.", column=False
    )
    prompt_quantiles: str = option(
        "", "Percentiles of the prompts' tokens, as p50=120,p99=900.", column=False
    )
    mean_seq_len: int = option(
        0,
        "The mean tokens in a sequence, in flows that do not generate. By default all have the "
        "full length.",
        least=0,
    )
    # A row of a table of runs is one optimizer step.
    minibatches: int = option(
        1,
        "Optimizer steps on each batch of rollouts. By default 1.",
        kinds=("train",),
        column=False,
    )


@dataclass(frozen=True)
class Batch(CallSizes):
    """All options under a recipe's `batch`. Those left out are chosen to suit flow and cluster."""

    global_batch: int | None = option(
        None,
        "Sequences per step; in RL, prompts, and in DPO, pairs. By default it suits the number of "
        "GPUs.",
        flags=("--global-batch", "--batch"),
    )
    per_gpu: int | None = option(
        None, "The batch for each GPU. `${batch.global_batch}` gives the total.", flags=()
    )
    seq_len: int | None = option(
        None,
        "Tokens in a sequence, prompt and response together. By default 4096 in pretraining and "
        "2048 in other flows, unless the model fixes it.",
    )
    prompt_len: int | None = option(None, "The most tokens in a prompt. By default 1024.")
    response_len: int | None = option(None, "The most tokens in a response. By default 1024.")
    samples_per_prompt: int | None = option(
        None, "Responses generated for each prompt. By default 8 in GRPO, and else 1."
    )
