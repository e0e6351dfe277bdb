"""The finding about a hung job: which ranks the others waited for, and the evidence for that."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

HangCause = Literal["absent", "mismatch", "deadlock", "link", "undecided"]
AtFault = Literal["node", "network", "storage", "program", ""]
"""What has to be repaired. It is empty where the evidence does not say."""

LOST_PEER = re.compile(
    r"Timed out waiting|Connection (?:closed|reset) by|Read error|Socket (?:Timeout|closed)"
    r"|Dist(?:Network|Store)Error|wait timeout|collective operation timeout|remote process exited"
    r"|communicator was aborted|pair closure|monitoredBarrier|gloo.*Broken pipe"
)
"""An error that only says that a rank waited for another in vain."""
OVERSIZED_MESSAGE = "op.preamble.length"
"""With this, gloo aborts a rank that is sent more than it expects."""

_RUNS_SHOWN = 12


@dataclass(frozen=True)
class RankWait:
    """A collective or point-to-point call that did not finish."""

    ranks: tuple[int, ...]
    operation: str
    waiting_for: tuple[int, ...] = ()
    """The ranks that have not made the call."""


@dataclass(frozen=True)
class StackGroup:
    """Ranks whose main threads were at the same place."""

    ranks: tuple[int, ...]
    frames: tuple[str, ...]
    """The innermost frame comes first."""
    state: str = ""


@dataclass(frozen=True)
class Blame:
    """Why a job's ranks stopped making progress together."""

    cause: HangCause
    summary: str
    ranks: tuple[int, ...] = ()
    """The guilty ranks. There are none unless the evidence decides."""
    suspects: tuple[int, ...] = ()
    """Ranks that the evidence neither convicts nor clears."""
    waits: tuple[RankWait, ...] = ()
    stacks: tuple[StackGroup, ...] = ()
    since: float | None = None
    """When the first unfinished call was made, in seconds since the epoch."""


def ranks_text(ranks: Iterable[int]) -> str:
    """Return `rank 3` or `ranks 0-2, 5`. A long list is cut short."""
    numbers = sorted(ranks)
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if len(parts) > _RUNS_SHOWN:
        parts[_RUNS_SHOWN:] = [f"... ({len(numbers):,} in all)"]
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(parts)}"
