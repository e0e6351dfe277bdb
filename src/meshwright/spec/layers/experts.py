"""A mixture of experts: a router sends each token to `top_k` MLPs, beside any shared ones."""

from dataclasses import dataclass, replace

from meshwright.spec.layers.interface import (
    ExpertRouting,
    LayerShard,
    Num,
    RankConfig,
    SavedTensors,
    SplitLimit,
)
from meshwright.spec.layers.mlp import MLP_OPERATORS, Mlp

ROUTER_DECODE_KERNELS = 9
ROUTER_TENSORS = 4
"""The router's tensors of shape (tokens, experts): logits, probabilities and the selection."""


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp, kind="experts"):
    width: int = 0
    """The total MLP width of the shared experts."""
    experts: int
    top_k: int
    expert_width: int
    shared_gate: bool = False
    """Whether the shared experts have a learned gate."""
    expert_scales: bool = False
    """Whether the router has a learned scale for each expert."""
    dense_in_transformers: bool = False
    """Whether transformers runs every expert on every token, with a zero input if unchosen."""

    @property
    def routed_width(self) -> int:
        """The width of a token as the routed experts see it."""
        return self.hidden

    @property
    def unsplit_weights(self) -> int:
        return self.experts * self.hidden

    @property
    def active_weights(self) -> int:
        routed = self.routed_width * self.top_k * self.expert_width
        return self.matrices * (self.hidden * self.width + routed) + self.unsplit_weights

    @property
    def parameters(self) -> int:
        routed = self.routed_width * self.experts * self.expert_width
        router = self.unsplit_weights + self.experts * self.bias + self.shared_gate * self.hidden
        vectors = self.experts * self.biases(self.expert_width) + self.norm_parameters
        vectors = vectors + self.experts * self.expert_scales
        return self.matrices * (self.hidden * self.width + routed) + router + vectors

    @property
    def splits(self) -> tuple[SplitLimit, ...]:
        refusal = f"ep {{}} does not divide the model's {self.experts} experts"
        return (SplitLimit("ep", self.experts, refusal),)

    def experts_run(self, rank: RankConfig) -> Num:
        """Return the number of routed experts that each token passes through."""
        unchosen = self.dense_in_transformers * (self.experts - self.top_k)
        return self.top_k + unchosen * rank.transformers_code

    def shard(self, rank: RankConfig) -> LayerShard:
        local = self.experts * self.matrices / rank.ep
        width = self.expert_width / rank.etp
        run = self.experts_run(rank)
        copies = run * (self.expert_width + self.routed_width)
        return replace(
            super().shard(rank),
            decode_kernels=MLP_OPERATORS + ROUTER_DECODE_KERNELS,
            other_weights=self.norm_parameters + self.unsplit_weights,
            lora_sides=0,
            prefill_elements=self.matrices * copies / rank.tp,
            routing=ExpertRouting(
                experts=self.experts,
                top_k=run,
                columns=self.matrices * self.expert_width * self.routed_width / self.hidden,
                weights=local * self.routed_width * width,
                lora_sides=local * (self.routed_width + width),
                width_share=self.routed_width / self.hidden,
            ),
        )

    def saved(self, rank: RankConfig) -> SavedTensors:
        run = self.experts_run(rank)
        widths = self.saved_per_width(rank) * (self.width + run * self.expert_width)
        # transformers keeps the experts' outputs twice: sorted by expert, and in the tokens' order.
        unsorted = rank.transformers_code * (1 - self.dense_in_transformers)
        inputs = run * self.routed_width * (rank.input_scale + rank.eager + unsorted) * rank.etp
        router = ROUTER_TENSORS * self.experts + self.hidden
        return self.saved_from((widths + router + inputs) / rank.tp, rank)
