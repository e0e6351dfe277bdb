"""Depth-first branch and bound, for one order of the calls. It can be paused and resumed."""

from meshwright.cost.layouts import Ints
from meshwright.plan.kernel.bounds import SCALE, move_us, narrow, propagate, simulate
from meshwright.plan.kernel.compiled import entry, kernel
from meshwright.plan.kernel.relations import GAVE_UP, PACKED, pack
from meshwright.plan.kernel.state import (
    ACTIVE,
    ALIGN,
    EQUAL,
    FIRST,
    GPUS,
    HUGE,
    LANES,
    MAX_DEPTH,
    SECOND,
    STATIC,
    TIME,
    Record,
)
from meshwright.plan.schedule import CALL, SOURCE, WEIGHT_BYTES


@kernel
def split_relation(s: Record, first: Record, second: Record) -> bool:
    """Let two copies of a node differ in an open relation. Return False if none is open."""
    for pair in range(s.pair_count):
        a, b = s.pairs[pair, 0], s.pairs[pair, 1]
        if not (first.meets[a] | first.apart[a]) >> b & 1:
            meet = s.hint[a] >> b & 1
            first.meets[a] |= meet << b
            first.apart[a] |= 1 - meet << b
            second.meets[a] |= 1 - meet << b
            second.apart[a] |= meet << b
            return True
    for link in range(s.link_count):
        if not (first.tied | first.untied) >> link & 1:
            first.untied |= 1 << link
            second.tied |= 1 << link
            return True
    return False


@kernel
def propose(s: Record, node: Record, rows: Ints, members: int, column: int) -> None:
    """Propose to split the members' fastest rows off from those that take less of a column."""
    for call in range(s.calls):
        lo, value = node.lo[call, column], rows[node.fastest[call], column]
        merit = (value - lo) * (members >> call & 1)
        if column == GPUS and merit:
            merit = node.hi[call, TIME] - node.lo[call, TIME] + 1
        if merit > s.split_merit:
            s.split_merit, s.split_call, s.split_column = merit, call, column
            s.split_value = (lo + value - 1) // 2


@kernel
def propose_at(s: Record, call: int, column: int, value: int) -> None:
    s.split_merit, s.split_call, s.split_column, s.split_value = 1, call, column, value


@kernel
def find_conflict(s: Record, node: Record, rows: Ints) -> None:
    """Propose a split if the calls' fastest rows break a limit on GPUs or memory, or a tie."""
    fastest = node.fastest
    for chain in range(s.chain_count):
        gpus = 0
        for call in range(s.calls):
            gpus += rows[fastest[call], GPUS] * (s.chains[chain] >> call & 1)
        if gpus > s.gpus:
            propose(s, node, rows, s.chains[chain], GPUS)
    for clique in range(0 if s.split_merit else s.clique_count):
        members = s.cliques[clique]
        static = 0
        for call in range(s.calls):
            static += rows[fastest[call], STATIC] * (members >> call & 1)
        for call in range(s.calls):
            active = rows[fastest[call], ACTIVE]
            if members >> call & 1 and static + active > s.memory:
                propose(s, node, rows, members, STATIC)
                propose(s, node, rows, 1 << call, ACTIVE)
    for link in range(0 if s.split_merit else s.link_count):
        a, b, column = s.links[link, FIRST], s.links[link, SECOND], s.links[link, EQUAL]
        one, other = rows[fastest[a], column], rows[fastest[b], column]
        if node.tied >> link & 1 and one != other:
            propose_at(s, a, column, (one + other - 1) // 2)


@kernel
def try_packing(s: Record, node: Record, rows: Ints, least: int) -> int:
    """Pack the calls' fastest rows or, if `least`, spans that no remaining row can undercut."""
    for call in range(s.calls):
        s.pins[call] = s.pinned[call]
        s.sizes[call] = rows[node.fastest[call], GPUS]
        s.aligns[call] = rows[node.fastest[call], ALIGN]
        if least:
            s.sizes[call] = node.lo[call, GPUS]
            if node.lo[call, ALIGN] < node.hi[call, ALIGN]:
                s.aligns[call] = 1
    outcome = pack(s, node)
    s.inexact |= outcome == GAVE_UP
    return outcome


@kernel
def record_fastest(s: Record, node: Record, rows: Ints) -> None:
    """Keep the fastest rows' plan if it is good. Propose a split if other rows move faster."""
    for task in range(s.task_count):
        call, source = s.tasks[task, CALL], s.tasks[task, SOURCE]
        if call != source and node.untied >> s.move_link[call] & 1:
            senders, receivers = rows[node.fastest[source], GPUS], rows[node.fastest[call], LANES]
            lanes = min(senders, receivers)
            us = move_us(s.tasks[task, WEIGHT_BYTES], lanes, s.latency_us, s.bytes_per_us)
            if us * SCALE > s.durations[task]:
                s.durations[task] = us * SCALE
                if lanes == receivers:
                    propose_at(s, call, LANES, lanes)
                else:
                    propose_at(s, source, GPUS, lanes)
    makespan = simulate(s.task_count, s.iterations, s.waits, s.durations, s.ends) // SCALE
    if makespan <= s.target_us:
        s.best_us = makespan
        s.target_us = makespan - 1 - makespan // 1_000_000 * s.tolerance
        for call in range(s.calls):
            s.best_rows[call] = node.fastest[call]
            s.best_starts[call] = s.starts[call]


@kernel
def split_rows(s: Record, first: Record, second: Record, rows: Ints) -> bool:
    """Let two copies of a node differ in one call's rows. Return False if it is exhausted."""
    if try_packing(s, first, rows, 1) != PACKED:
        return False
    s.split_merit = 0
    find_conflict(s, first, rows)
    if not s.split_merit:
        if try_packing(s, first, rows, 0) == PACKED:
            record_fastest(s, first, rows)
        else:
            for call in range(s.calls):
                if first.lo[call, ALIGN] < first.hi[call, ALIGN]:
                    propose_at(s, call, ALIGN, first.hi[call, ALIGN] - 1)
            if not s.split_merit:
                propose(s, first, rows, -1, GPUS)
    if s.split_merit:
        narrow(first, s.split_call, s.split_column, s.split_value + 1, HUGE)
        narrow(second, s.split_call, s.split_column, 0, s.split_value)
    return bool(s.split_merit)


@entry
def search(searches: Record, nodes: Record, rows: Ints, live: Ints, budget: int) -> None:
    """Do about `budget` work. `depth` falls below zero when the tree is exhausted."""
    s = searches[0]
    stop = s.work + budget
    while s.depth >= 0 and s.work < stop:
        s.work += 500
        node = nodes[s.depth]
        step = -1
        if propagate(s, node, rows, live):
            # The node stays on the stack as its own second branch.
            nodes[s.depth + 1] = node
            child = nodes[s.depth + 1]
            if split_relation(s, child, node) or split_rows(s, child, node, rows):
                step = 1
        if s.depth + step == MAX_DEPTH - 1:
            s.inexact, step = 1, 0
        s.depth += step
