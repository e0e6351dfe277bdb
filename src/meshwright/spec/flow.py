"""Calls, and the flows that they make up."""

from dataclasses import dataclass
from typing import Literal

from meshwright.spec.model import Model

MAX_CALLS = 32

Kind = Literal["generate", "inference", "train"]
Dtype = Literal["fp32", "fp16", "bf16", "fp8"]


@dataclass(frozen=True)
class Call:
    """One iteration's work of one kind on one model."""

    name: str
    kind: Kind
    model: Model
    global_batch: int
    """Sequences in one iteration, samples per prompt included."""
    seq_len: int
    """Tokens in a sequence, prompt and response together."""
    response_len: int = 0
    """The most new tokens that generation adds to a prompt."""
    mean_response_len: int = 0
    """Responses vary around this; zero means that all have `response_len` tokens."""
    minibatches: int = 1
    """Optimizer steps that a training call cuts its batch into."""
    dtype: Dtype = "bf16"
    weights: str = "actor"
    """The flow's name for this copy of the model: actor, reference, critic, reward..."""
    scalar_head: bool = False
    """A critic or reward model gives one number per token, not logits."""
    offload: bool = False
    """Host memory holds a training call's optimizer, or another call's weights while it idles."""
    lora_rank: int = 0
    after: tuple[str, ...] = ()
    after_previous: tuple[str, ...] = ()
    """Calls of the previous iteration that must end first."""
    weights_from: str | None = None
    """The training call that holds this call's weights."""
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Flow:
    """Calls, in an order that respects their dependencies. Pretraining is one call."""

    name: str
    calls: tuple[Call, ...]
    samples_per_prompt: int = 1
    prompts: int = 0
    """The batch as users state it: prompts, or pairs in DPO, or else sequences."""

    def call(self, name: str) -> Call:
        return next(call for call in self.calls if call.name == name)
