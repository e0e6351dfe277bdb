"""What an estimate of one call gives, for each of many layouts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshwright.cost.columns import Floats, Num, total
from meshwright.cost.layouts import Mask


class Term(NamedTuple):
    """One addend of the time of a call in an RL step."""

    phase: str
    """One of `spec.rl_constants.PHASES`."""
    part: str
    """The key of `Estimates.time_parts` that it counts under."""
    constant: str
    """The name of the fitted factor in it. Empty for a time that the user states."""
    backend: str
    """The key in `FRAMEWORKS` of the trainer or server that spends it."""
    seconds: Num
    shape: str = ""
    """Its model's layers and width, for which a profile may have factors of their own."""


@dataclass(frozen=True)
class Estimates:
    """One entry per layout. Memory is that of the fullest rank."""

    time_s: Floats
    static_bytes: Floats
    """Held between calls."""
    active_bytes: Floats
    """Reserved in addition while the call runs."""
    allocated_bytes: Floats
    reserved_bytes: Floats
    fits: Mask
    """The best guess. `cost.margin` gives the verdict that allows for its error."""
    time_parts: dict[str, Floats]
    memory_parts: dict[str, Floats]
    host_parts: dict[str, Floats]
    """What the fullest rank offloads to host memory."""
    terms: tuple[Term, ...] = ()
    """For a call of an RL step, the addends of `time_s`."""

    @property
    def host_bytes(self) -> Floats:
        return np.zeros(len(self.time_s)) + total(self.host_parts)

    def phase_s(self, phase: str) -> Floats:
        """Return the time that the call spends in one phase of an RL step."""
        own = (term.seconds for term in self.terms if term.phase == phase)
        return np.zeros(len(self.time_s)) + sum(own)
