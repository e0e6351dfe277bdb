"""The search over a job's knobs, and the choice of the fewest changes among what it finds."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from meshwright.cost.layouts import Ints
from meshwright.engines.knobs.base import Knob
from meshwright.experiments.advice.pricing import COLUMN_KEYS, KnobPricer, Priced

_ROUNDS = 4
_KEPT = 3
"""So many of the best states for each number of changes are the next round's starting points."""
_MOST_NEIGHBOURS = 6000, 500
"""The most states around one starting point, in the first round and in the later ones."""
NEARLY_ALL = 0.04
"""Advice may be so much slower than the best that was found, to need fewer changes."""
_ALIKE = 0.01
"""Among states whose steps differ by less, the one that needs the least memory is taken."""


def _is_option(knob: Knob) -> bool:
    return knob.key not in COLUMN_KEYS


def _blocks(knobs: Sequence[Knob], generator: str) -> list[list[int]]:
    """Return groups of knobs that are worth turning together: each side's layout, then options."""
    blocks: dict[str, list[int]] = {"trainer": [], "rollout": [], "options": []}
    for index, knob in enumerate(knobs):
        if knob.key in ("rollout_gpus", "offload_trainer"):  # They move memory between the sides.
            blocks["rollout"].append(index)
        if _is_option(knob):
            blocks["options"].append(index)
        else:
            blocks["rollout" if generator in knob.calls else "trainer"].append(index)
    return [block for block in blocks.values() if block]


def _moves(knobs: Sequence[Knob], block: Sequence[int], most: int) -> Ints:
    """Return the ways to turn a few of a block's knobs, with -1 for those that stay."""
    parts: list[Ints] = []
    if all(_is_option(knobs[index]) for index in block):
        most = 0  # Each combination of options takes an estimate of its own.
    for count in range(1, len(block) + 1):
        found = []
        for chosen in combinations(block, count):
            positions = [*product(*(range(len(knobs[index].choices) + 1) for index in chosen))]
            found.append(moves := np.full((len(positions), len(knobs)), -1))
            moves[:, chosen] = positions
            if parts and sum(map(len, found)) > most:
                return np.concatenate(parts)
        parts = found  # They include each knob's own position, and so the smaller moves.
    return np.concatenate(parts)


def _frontier(pool: Priced) -> Ints:
    """Return the best few states for each number of changes that improves on fewer changes."""
    order = np.lexsort((pool.step_s, pool.excess_bytes))
    changes, rows, best = pool.changes[order], [], len(order)
    for count in np.unique(changes).tolist():
        ranks = np.flatnonzero(changes == count)[:_KEPT]
        if ranks[0] < best:
            rows += order[ranks].tolist()
            best = int(ranks[0])
    return pool.states[rows]


def explore(pricer: KnobPricer, start: Ints | None = None) -> Priced:
    """Return the states that a local search visits, the job as it is first.

    The knobs that are turned in `start` stay as they are there.
    """
    knobs, generator = pricer.knobs, pricer.engine.generator
    pool = pricer.price(np.zeros((1, len(knobs)), np.int64))
    start = pool.states[0] if start is None else start
    # An option may gain only by the memory that it frees, so the layouts are also tried with all.
    free = np.array(
        [_is_option(knob) and knob.key != "offload_trainer" for knob in knobs], np.bool_
    )
    seeds = np.array([start, np.maximum(start, free)])
    blocks = _blocks(knobs, generator.name if generator else "")
    seen, expanded = {0}, [set[int]() for _ in blocks]
    for turn in range(_ROUNDS):
        for block, done in zip(blocks, expanded, strict=True):
            own = pool.take(((pool.states == start) | (start == 0)).all(axis=1))
            origins = np.concatenate([seeds[: 2 - min(turn, 2)], _frontier(own)])
            origins = origins[[code not in done for code in pricer.codes(origins).tolist()]]
            if not len(origins):
                continue
            done.update(pricer.codes(origins).tolist())
            moves = _moves(knobs, block, _MOST_NEIGHBOURS[turn > 0 or len(origins) > 4])
            states = np.where(moves[None] < 0, origins[:, None], moves[None]).reshape(
                -1, len(knobs)
            )
            states = np.where(start, start, states)
            codes, first = np.unique(pricer.codes(states), return_index=True)
            is_new = [code not in seen for code in codes.tolist()]
            seen.update(codes.tolist())
            if any(is_new):
                pool += pricer.price(states[first[is_new]])
    return pool


def fewest_changes(found: Priced, most_s: float = np.inf) -> int:
    """Return the row with the fewest changes among those that take at most `most_s`."""
    rows = np.flatnonzero(found.step_s <= most_s)
    rows = rows[found.changes[rows] == found.changes[rows].min()]
    rows = rows[found.step_s[rows] <= (1 + _ALIKE) * found.step_s[rows].min()]
    return int(rows[found.load_bytes[rows].argmin()])


def nearly_fastest(found: Priced) -> int:
    return fewest_changes(found, (1 + NEARLY_ALL) * found.step_s.min())
