"""The time of a whole RL step, from the time of its rollout, its trainers and its weight sync."""

import numpy as np

from meshwright.cost.columns import Num
from meshwright.cost.rl.rollout import staleness_of
from meshwright.spec.flow import Call
from meshwright.spec.regimes import ASYNCHRONOUS

ROLLOUT_PHASES = ("generate_s", "reward_s")
"""The phases that an asynchronous regime runs beside the trainers'."""
OVERLAP_NORM = 12
"""Steps vary, so two activities of equal mean length take 6% longer than either, side by side."""
MOST_STREAMED_PARTS = 4
"""A streaming trainer starts once it has a minibatch, and at least this part of a step's batch."""


def step_seconds(actor: Call, rollout_s: Num, trainers_s: Num, sync_s: Num) -> Num:
    """Return the time of one step in the regime of the actor's training call.

    It grows with each of the three times, which the planner's search relies on.
    """
    if actor.regime not in ASYNCHRONOUS:
        return rollout_s + trainers_s + sync_s
    longer, shorter = np.maximum(rollout_s, trainers_s), np.minimum(rollout_s, trainers_s)
    overlapped = longer * (1 + (shorter / longer) ** OVERLAP_NORM) ** (1 / OVERLAP_NORM)
    # Without a whole step of samples in stock, each side at times waits for the other.
    parts = min(actor.minibatches, MOST_STREAMED_PARTS)
    waiting = max(1 - staleness_of(actor), 0) * shorter / parts
    step_s: Num = np.minimum(overlapped + waiting, longer + shorter) + sync_s
    return step_s
