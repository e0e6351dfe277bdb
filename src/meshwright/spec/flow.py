"""A job's dataflow graph (a flow) and its nodes (calls): generation, inference and training."""

from dataclasses import dataclass, field, replace
from typing import Any

from meshwright.spec.declaration import JobError, Kind, options_of
from meshwright.spec.lengths import Lengths, lengths_of, usual_mean
from meshwright.spec.model import Model
from meshwright.spec.options import CallOptions, CallSizes, Dtype, Regime
from meshwright.spec.regimes import stated_regime

MAX_CALLS = 32
_ASSUMED_GROWTH = 2
"""Memory allows for lengths whose mean is this many times the assumed one."""


@dataclass(frozen=True)
class Call(CallOptions, CallSizes):
    """One generation, inference or training step on one model, run once per iteration."""

    name: str
    kind: Kind
    model: Model
    global_batch: int
    """Sequences in one iteration, samples per prompt included."""
    seq_len: int
    """Tokens in a sequence, prompt and response together."""
    response_len: int = 0
    """The most new tokens that generation adds to a prompt."""
    dtype: Dtype = field(default="bf16", kw_only=True)
    """Never None here: the job's default has been resolved."""
    weights: str = "actor"
    """The flow's name for this copy of the model, such as `actor` or `critic`."""
    scalar_head: bool = False
    """A critic or reward model gives one number per token, not logits."""
    after: tuple[str, ...] = ()
    after_previous: tuple[str, ...] = ()
    """Calls of the previous iteration that must end first."""
    weights_from: str | None = None
    """The training call that holds this call's weights."""
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    samples_per_prompt: int = 1
    """How many of its sequences have the same prompt."""
    in_flight: int = 0
    """In generation, the sequences that are kept going by starting one whenever one ends. With 0
    the call starts its batch and waits for the last response."""
    in_rl_step: bool = False
    """Whether its flow both generates and trains."""
    actor_has_adapters: bool = False
    """For a frozen model, whether the flow trains LoRA adapters on the actor."""
    is_lora_base: bool = False
    """For a frozen model, whether it is the one on which the flow trains the actor's adapters."""
    micro_batch_in_tokens: bool = False
    """Whether a layout's `micro_batch` is the token budget, so that one estimate tries many."""
    assumes_lengths: bool = False
    """Whether prompts or responses of which only the cap is stated have the usual mean. Otherwise
    they all have the full length, as in a benchmark."""

    @property
    def generates_in(self) -> str:
        """The precision of the weights with which it generates; empty if it does not generate."""
        return (self.rollout_dtype or self.dtype) if self.kind == "generate" else ""

    @property
    def assumes_prompts(self) -> bool:
        return self.assumes_lengths and not (self.mean_prompt_len or self.prompt_quantiles)

    @property
    def assumes_responses(self) -> bool:
        return self.assumes_lengths and not (self.mean_response_len or self.response_quantiles)

    @property
    def prompt_lengths(self) -> Lengths:
        cap = self.seq_len - self.response_len
        mean = usual_mean(cap) if self.assumes_prompts else self.mean_prompt_len
        return lengths_of("prompt", cap, mean, self.prompt_quantiles)

    @property
    def response_lengths(self) -> Lengths:
        cap = self.response_len
        mean = usual_mean(cap) if self.assumes_responses else self.mean_response_len
        return lengths_of("response", cap, mean, self.response_quantiles)

    @property
    def mean_tokens(self) -> int:
        """The tokens that a sequence is expected to have, without padding."""
        return self.mean_seq_len or round(self.prompt_lengths.mean + self.response_lengths.mean)

    @property
    def cautious_mean_tokens(self) -> float:
        """The mean length that memory allows for: above `mean_tokens`, where that is assumed.

        A token budget is then taken to be filled, so that it holds whatever the lengths are.
        """
        if self.token_budget and self.assumes_responses:
            return self.seq_len
        sides = (
            (self.assumes_prompts, self.prompt_lengths),
            (self.assumes_responses, self.response_lengths),
        )
        return self.mean_tokens + sum(
            min(_ASSUMED_GROWTH * lengths.mean, lengths.cap) - lengths.mean
            for assumed, lengths in sides
            if assumed
        )

    def check(self) -> None:
        """Raise JobError for options that contradict each other under any engine."""
        if self.mean_tokens > self.seq_len:
            message = f"mean_seq_len {self.mean_seq_len} is above seq_len {self.seq_len}"
            raise JobError(("batch", "mean_seq_len"), message)
        if self.qlora and not self.lora_rank:
            message = "qlora freezes the model, and there are no adapters to train"
            raise JobError(("plan", "qlora"), message, remedy="Give lora_rank, such as 16.")
        if self.token_budget and self.packing is False:
            message = "a token budget packs its micro-batches, and packing is off"
            raise JobError(("plan", "token_budget"), message, remedy="Leave one out.")


@dataclass(frozen=True)
class Flow:
    """Calls, in an order that respects their dependencies. Pretraining is one call."""

    name: str
    calls: tuple[Call, ...]
    samples_per_prompt: int = 1
    prompts: int = 0
    """The batch as users state it: prompts, or pairs in DPO, or else sequences."""

    @property
    def asynchronous(self) -> bool:
        """Whether it is a built-in flow that generates while it trains."""
        return self.name.startswith("async-")

    @property
    def regime(self) -> Regime | None:
        """The stated or planned regime. None leaves a synchronous one to the planner."""
        return stated_regime(self.calls[0], self.asynchronous)

    def with_options(self, **values: Any) -> "Flow":
        """Return the flow with these options set in each call that they apply to."""
        kinds = {each.name: each.kinds for each in options_of(CallOptions)}
        calls = (
            replace(call, **{name: v for name, v in values.items() if call.kind in kinds[name]})
            for call in self.calls
        )
        return replace(self, calls=tuple(calls))

    def call(self, name: str) -> Call:
        return next(call for call in self.calls if call.name == name)
