"""The compiled annealing as an object. It finds good plans for flows too large to exhaust."""

from collections.abc import Generator
from functools import cache

import numpy as np

from meshwright.plan.kernel import state
from meshwright.plan.kernel.annealing import BEST, CURRENT, anneal
from meshwright.plan.kernel.compiled import load_entries
from meshwright.plan.kernel.state import GPUS, HUGE, KEY, TIME
from meshwright.plan.schedule import Choice, flow_rows
from meshwright.plan.tree import Tree

_COOLING_STEPS = 40
_STEPS_PER_CALL = 270
"""At each temperature. A run on nine calls then takes about a tenth of a second."""
_SCHEDULES = ((0.03, 0.003, 0.5), (0.02, 0.0007, 0.1), (0.05, 0.002, 0.2))
"""The first and last temperature, and the weight of GPU time. No one choice suits all tables."""


@cache
def load_annealing() -> None:
    """Load the machine code, or compile it, by running it on nothing."""
    searches, no_rows = np.zeros(1, state.SEARCH), np.zeros((0, state.COLUMNS), np.int64)
    load_entries(lambda: anneal(searches, np.zeros(3, state.PLAN), no_rows, 0, 0, 1.0, 0.0))


class Annealer:
    def __init__(self, tree: Tree) -> None:
        """It searches the rows of `tree`, which must have neither groups nor stages."""
        self._searches, self._ties = tree.searches.copy(), tree.ties
        self._s = s = self._searches[0]
        self._count = count = len(tree.table.calls)
        blocks, origins = [], []
        for block, origin in map(tree.rows_of, range(count)):
            order = np.lexsort((block[:, TIME], block[:, KEY]))
            blocks.append(block[order])
            origins.append(origin[order])
        self._rows, self._origins = np.concatenate(blocks), np.concatenate(origins)
        s["first_row"][1 : count + 1] = np.cumsum([len(block) for block in blocks])
        s["flow"][:count] = flow_rows(tree.table)
        self._runs = 0

    def run(self) -> Generator[int, None, Choice | None]:
        """Cool once, yielding the work done, and return the best plan that fitted on the way."""
        s, count = self._s, self._count
        hot, cold, area_weight = _SCHEDULES[self._runs % len(_SCHEDULES)]
        self._runs += 1
        # Every call starts on its largest span, whether or not that fits in memory.
        plans = np.zeros(3, state.PLAN)
        first = plans[CURRENT]
        first["order"][:count] = range(count)
        first["row"][:count] = s["first_row"][1 : count + 1] - 1
        first["start"][:count] = np.maximum(s["pinned"][:count], 0)
        first["end"][:count] = first["start"][:count] + self._rows[first["row"][:count], GPUS]
        first["energy"] = plans[BEST]["makespan_us"] = HUGE
        for temperature in np.geomspace(hot, cold, _COOLING_STEPS).tolist():
            s["work"] = 0
            steps = _STEPS_PER_CALL * min(count, 9)
            anneal(self._searches, plans, self._rows, self._ties, steps, temperature, area_weight)
            yield int(s["work"])
        best = plans[BEST]
        if best["makespan_us"] == HUGE:
            return None
        return Choice(
            tuple(self._origins[best["row"][:count]].tolist()),
            tuple(best["start"][:count].tolist()),
            tuple(best["order"][:count].tolist()),
        )
