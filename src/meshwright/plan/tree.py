"""The compiled search as an object: load a table once, then explore any part of its tree."""

from collections.abc import Sequence
from copy import copy
from functools import cache
from itertools import combinations

import numpy as np

from meshwright.cost.layouts import Ints
from meshwright.plan.kernel import state
from meshwright.plan.kernel.compiled import load_entries
from meshwright.plan.kernel.dominance import USELESS, mark_dominated
from meshwright.plan.kernel.search import search
from meshwright.plan.kernel.state import ALIGN, AREA, GPUS, HUGE, KEY, SPARE, TIME
from meshwright.plan.regions import Region
from meshwright.plan.relax import FlowStage
from meshwright.plan.schedule import AFTER, CALL, SOURCE, Choice, list_tasks
from meshwright.plan.table import CostTable, ranked_keys
from meshwright.spec.space import Group

_PYTHON_WORK = 15_000
"""What a call into the kernel counts for, so that many small trees use up a budget too."""


@cache
def load_kernels() -> None:
    """Load the machine code, or compile it, by running it on nothing."""
    searches, no_rows = np.zeros(1, state.SEARCH), np.zeros((0, state.COLUMNS), np.int64)
    load_entries(
        lambda: mark_dominated(no_rows, np.zeros(0, np.int64), 0),
        lambda: search(searches, np.zeros(1, state.NODE), no_rows, np.zeros(0, np.int64), 0),
    )


def _without_gpus(time_us: int, area_us: int) -> Ints:
    """Return the row of a call that is not placed, and so takes only time."""
    row = np.zeros((1, state.COLUMNS), np.int64)
    row[0, [TIME, AREA, ALIGN]] = time_us, area_us, 1
    return row


class Tree:
    def __init__(
        self, table: CostTable, groups: tuple[Group, ...] = (), stages: Sequence[FlowStage] = ()
    ) -> None:
        """`groups` each share one span, apart from the others.

        Each of `stages` joins the calls as a delay that is never placed. That changes no plan's
        makespan, but raises the bounds of plans that are only partly decided.
        """
        self.table = table
        self._stages = stages
        self.searches = np.zeros(1, state.SEARCH)
        self._nodes = np.zeros(state.MAX_DEPTH, state.NODE)
        self._root = np.zeros((), state.NODE)
        self._s = s = self.searches[0]
        self._order: tuple[int, ...] = ()
        self._unplaced = -1
        s["calls"] = len(table.calls) + len(stages)
        s["gpus"], s["memory"] = table.gpus, table.memory_bytes
        s["iterations"] = table.iterations
        s["latency_us"], s["bytes_per_us"] = table.move_latency_us, table.move_bytes_per_us
        self._links = self._load_links(groups)
        self._load_rows(self._links)
        self._load_pairs()

    def fork(self) -> "Tree":
        """Return a tree over the same rows, for a second search beside this one."""
        other = copy(self)
        other.searches, other._live = self.searches.copy(), self._live.copy()
        other._nodes = np.zeros(state.MAX_DEPTH, state.NODE)
        other._s = other.searches[0]
        other._s["work"] = 0
        return other

    def rows_of(self, call: int) -> tuple[Ints, Ints]:
        """Return a call's useful rows in the kernels' columns, and their places in the table."""
        first, end = self._s["first_row"][call : call + 2]
        # The last is the row without GPUs.
        return self._rows[first : end - 1], self._origins[call][:-1]

    @property
    def ties(self) -> int:
        """A bit for each link that every plan must hold."""
        return int(self._root["tied"])

    def _load_links(self, groups: tuple[Group, ...]) -> list[tuple[int, int, int]]:
        table, position = self.table, self.table.positions
        links: list[tuple[int, int, int]] = []
        for index, call in enumerate(table.calls):
            if call.weights_from:
                self._s["move_link"][index] = len(links)
                links.append((index, position[call.weights_from], KEY))
        moves = len(links)
        # Each call joins one leader, which keeps the links within one word's bits.
        leaders = list(range(len(table.calls)))
        for column, ties in ((KEY, table.space.same_degrees), (GPUS, groups)):
            for a, b in (
                map(position.__getitem__, pair) for t in ties for pair in combinations(t, 2)
            ):
                if leaders[a] != leaders[b]:
                    links.append((a, b, column))
                    leaders = [leaders[a] if x == leaders[b] else x for x in leaders]
        for one, other in combinations(groups, 2):
            self._root["apart"][position[one[0]]] |= 1 << position[other[0]]
        self._root["tied"] = (1 << len(links)) - (1 << moves)
        self._s["link_count"] = len(links)
        self._s["links"][: len(links)] = np.reshape(links, (-1, 3))
        return links

    def _load_rows(self, links: list[tuple[int, int, int]]) -> None:
        table = self.table
        keys = ranked_keys([call.rows for call in table.calls])
        blocks, self._origins = [], []
        for index, call in enumerate(table.calls):
            block = self._block(index, keys[index])
            # A dominated row is of use only in a tie, and only if the other call has its like.
            kept = block[:, SPARE] == 0
            for a, b, column in (link for link in links if index in link[:2]):
                theirs = keys[a + b - index] if column == KEY else block[:, column]
                kept |= (block[:, SPARE] < USELESS) & np.isin(block[:, column], theirs)
            origin = np.flatnonzero(kept)
            origin = origin[np.lexsort((block[origin, GPUS], block[origin, TIME]))]
            least = _without_gpus(block[:, TIME].min(), block[:, AREA].min())
            blocks.append(np.concatenate((block[origin], least)))
            self._origins.append(np.append(origin, -1))
            self._s["pinned"][index] = -1 if call.first_gpu is None else call.first_gpu
        blocks += [_without_gpus(stage.least_us, 0) for stage in self._stages]
        count = len(blocks)
        self._rows = np.concatenate(blocks)
        self._live = np.arange(len(self._rows))
        self._s["first_row"][1 : count + 1] = np.cumsum([len(block) for block in blocks])
        self._root["live"][:count] = [len(block) for block in blocks]
        self._root["hi"] = HUGE
        self._root["stale"] = 1
        self._root["meets"][:count] = 1 << np.arange(count)

    def _block(self, index: int, keys: Ints) -> Ints:
        """Return a call's rows in the kernels' columns, with the dominated ones marked."""
        call = self.table.calls[index]
        rows, gpus = call.rows, call.rows.layouts.gpus
        lanes = rows.layouts.lanes if call.weights_from else 0 * gpus
        area = rows.time_us * gpus // self.table.gpus
        columns = (gpus, rows.time_us, rows.static_bytes, rows.active_bytes, lanes, keys)
        block = np.stack((*columns, 0 * gpus, area, rows.align), axis=1)
        targets = (other.rows for other in self.table.calls if other.weights_from == call.name)
        senders = max((int(target.layouts.lanes.max()) for target in targets), default=0)
        mark_dominated(block, np.lexsort((rows.peak_bytes, rows.time_us, gpus)), senders)
        return block

    def _load_pairs(self) -> None:
        """Order the pairs for branching: those that can run concurrently, then by importance."""
        calls, position = self.table.calls, self.table.positions
        # What each call follows, in two unrolled iterations.
        count = len(calls)
        before = [0] * (2 * count)
        for at in range(2 * count):
            base = at // count * count
            waits = [base + position[name] for name in calls[at % count].after]
            waits += [position[name] for name in calls[at % count].after_previous if base]
            for other in waits:
                before[at] |= before[other] | 1 << other

        importance = self.table.importance()

        def merit(pair: tuple[int, int]) -> tuple[bool, list[int]]:
            a, b = pair
            in_turn = before[b] >> a & before[count + a] >> b & 1
            return not in_turn, sorted((importance[a], importance[b]))

        pairs = sorted(combinations(range(count), 2), key=merit, reverse=True)
        self._s["pair_count"] = len(pairs)
        self._s["pairs"][: len(pairs)] = np.reshape(pairs, (-1, 2))

    def _load_tasks(self, region: Region) -> None:
        self._order = region.order
        tasks = list_tasks(self.table, region.order, region.unplaced)
        for delay, stage in enumerate(self._stages, len(self.table.calls)):
            followers = [
                at
                for at, task in enumerate(tasks)
                if task[CALL] == task[SOURCE] and stage.before >> task[CALL] & 1
            ]
            for at in followers:
                tasks[at][AFTER] |= 1 << delay
            tasks.insert(followers[0], [delay, delay, 0, stage.after, 0])
        self._s["task_count"] = len(tasks)
        self._s["tasks"][: len(tasks)] = tasks
        # The simulation starts from one iteration of zeros, whose length has just changed.
        self._s["ends"][: len(tasks)] = 0
        self._s["work"] += 2 * _PYTHON_WORK

    def _load_unplaced(self, unplaced: int) -> None:
        """Make the first node, in which unplaced calls have their row without GPUs, and no tie."""
        self._unplaced = unplaced
        count = int(self._s["calls"])
        everyone = (1 << count) - 1
        unplaced |= everyone >> len(self.table.calls) << len(self.table.calls)
        self._s["unplaced"] = unplaced
        self._start = start = self._root.copy()
        for call in range(count):
            if unplaced >> call & 1:
                start["hi"][call, GPUS] = 0
                start["apart"][call] = everyone ^ 1 << call
            else:
                start["lo"][call, GPUS] = 1
        for link, (a, b, _) in enumerate(self._links):
            if (unplaced >> a | unplaced >> b) & 1:
                start["tied"] &= ~(1 << link)
                start["untied"] |= 1 << link
        self._s["work"] += _PYTHON_WORK

    def enter(self, region: Region, hint: Sequence[int], target_us: int, tolerance: float) -> None:
        """Begin to search for plans within `target_us`, each `tolerance` better than the last."""
        s, count = self._s, len(self.table.calls)
        if (region.order, region.unplaced) != (self._order, self._unplaced):
            self._load_tasks(region)
        if region.unplaced != self._unplaced:
            self._load_unplaced(region.unplaced)
        self._nodes[0] = self._start
        self._nodes["meets"][0, :count] |= region.meets
        self._nodes["apart"][0, :count] |= region.apart
        s["hint"][:count] = hint
        s["seen_meets"] = s["depth"] = 0
        s["target_us"], s["tolerance"] = target_us, int(tolerance * 1e6)

    def advance(self, work: int) -> Choice | None:
        """Do about so much work, and return the best plan that it found, if any."""
        s, count = self._s, len(self.table.calls)
        s["best_us"] = -1
        search(self.searches, self._nodes, self._rows, self._live, work)
        s["work"] += _PYTHON_WORK
        if s["best_us"] < 0:
            return None
        rows = (s["best_rows"] - s["first_row"][:-1])[:count]
        return Choice(
            tuple(int(origin[row]) for origin, row in zip(self._origins, rows, strict=True)),
            tuple(s["best_starts"][:count].tolist()),
            self._order,
        )

    def stop_at(self, target_us: int) -> None:
        """Lower the target, because a better plan was found elsewhere."""
        self._s["target_us"] = min(self._s["target_us"], target_us)

    @property
    def target_us(self) -> int:
        return int(self._s["target_us"])

    @property
    def exhausted(self) -> bool:
        return bool(self._s["depth"] < 0)

    @property
    def exact(self) -> bool:
        return not self._s["inexact"]

    @property
    def work(self) -> int:
        return int(self._s["work"])
