"""What the rl and evolve engines ask of whatever generates, and our own loop in that form."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from meshwright.base.errors import MeshwrightError
from meshwright.workloads.generation import Sampling, generate
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.sequences import Ids, Sequences
from meshwright.workloads.world import CallMesh

# Rounding gives a few hundredths. A layer that has the wrong weights gives several nats.
_MOST_GAP = 0.5


def end_tokens(model: Any) -> list[int]:
    """Return the tokens that end a response, by a transformers model's generation config."""
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else ends or []


def check_agreement(figures: Mapping[str, float], temperature: float) -> None:
    """Fail if vLLM, with the weights that were then trained, was plainly another model."""
    gap = figures.get("log_prob_gap", 0.0)
    # A low temperature magnifies rounding.
    if gap * min(temperature, 1) > _MOST_GAP:
        raise MeshwrightError(
            f"vLLM's log-probabilities differ from the trainer's by {gap:.2g} per token, so the "
            "two do not compute the same model",
            remedy="Leave `rollout` out, or try the release of vLLM that docs/rl.md names.",
        )


class Rollout(Protocol):
    """One rank's part of a replica that generates."""

    mesh: CallMesh
    end_tokens: list[int]
    """The tokens that end a response, by the model's generation config."""

    def generate(
        self, prompts: Sequence[Ids], seeds: Sequence[int], sampling: Sampling, width: int = 0
    ) -> tuple[Sequences, Tensor]:
        """Do as `generation.generate`. All ranks of a replica must pass the same arguments."""


class OwnRollout:
    """Our own decoding loop, on a model in this process."""

    def __init__(self, net: ParallelModel) -> None:
        self._net, self.mesh, self.end_tokens = net, net.mesh, end_tokens(net.model)

    def generate(
        self, prompts: Sequence[Ids], seeds: Sequence[int], sampling: Sampling, width: int = 0
    ) -> tuple[Sequences, Tensor]:
        return generate(self._net, prompts, seeds, sampling, width)
