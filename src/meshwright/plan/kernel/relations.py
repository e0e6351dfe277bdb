"""Which calls share GPUs: what follows from the decisions so far, and offsets that honour them."""

from math import gcd

from meshwright.cost.layouts import Ints
from meshwright.plan import schedule
from meshwright.plan.kernel.compiled import kernel
from meshwright.plan.kernel.state import FIRST, MAX_SETS, SECOND, Record

link_tasks = kernel(schedule.link_tasks)

PACKED, IMPOSSIBLE, GAVE_UP = range(3)
MAX_PACKING_STEPS = 200_000


@kernel
def close_relations(s: Record, node: Record) -> bool:
    """Add the relations that the others imply. Return False on a contradiction."""
    meets, apart, calls = node.meets, node.apart, s.calls
    changed = 1
    while changed:
        changed = 0
        for link in range(s.link_count):
            if node.tied >> link & 1:
                a, b = s.links[link, FIRST], s.links[link, SECOND]
                changed |= meets[a] ^ meets[b] | apart[a] ^ apart[b]
                meets[a] = meets[b] = meets[a] | meets[b]
                apart[a] = apart[b] = apart[a] | apart[b]
        for a in range(calls):
            if meets[a] & apart[a]:
                return False
            for b in range(calls):
                changed |= (meets[a] >> b & ~meets[b] >> a | apart[a] >> b & ~apart[b] >> a) & 1
                meets[b] |= (meets[a] >> b & 1) << a
                apart[b] |= (apart[a] >> b & 1) << a
                # Spans that both bridge the gap between two others meet in that gap.
                bridges = meets[a] & meets[b]
                if b < a and apart[a] >> b & 1 and bridges & bridges - 1:
                    for c in range(calls):
                        if bridges >> c & 1:
                            changed |= bridges & ~meets[c]
                            meets[c] |= bridges
    return True


@kernel
def maximal_sets(related: Ints, calls: int, sets: Ints) -> int:
    """List the maximal sets of pairwise related calls, growing them one call at a time."""
    sets[0] = 0
    count = 1
    for call in range(calls):
        bit = 1 << call
        for old in range(count):
            grown = sets[old] & related[call] | bit
            if grown == sets[old] | bit:
                sets[old] = grown
                continue
            new = count < MAX_SETS
            for other in range(call):
                new &= (grown >> other & 1 == 1) | (grown & ~related[other] != 0)
            for other in range(count):
                new &= sets[other] | bit != grown
            if new:
                sets[count] = grown
                count += 1
    return count


@kernel
def update_relations(s: Record, node: Record) -> bool:
    """Bring the waits, cliques and chains up to date. Return False on a contradiction."""
    differs = node.tied ^ s.seen_tied
    for call in range(s.calls):
        differs |= node.meets[call] ^ s.seen_meets[call] | node.apart[call] ^ s.seen_apart[call]
    if not differs:
        return True
    if not close_relations(s, node):
        return False
    s.seen_tied = node.tied
    for call in range(s.calls):
        s.seen_meets[call] = node.meets[call]
        s.seen_apart[call] = node.apart[call]
    s.work += 20 * s.task_count**2 + s.calls * s.chain_count**2
    link_tasks(s.tasks, s.task_count, node.meets, s.waits)
    s.clique_count = maximal_sets(node.meets, s.calls, s.cliques)
    s.chain_count = maximal_sets(node.apart, s.calls, s.chains)
    return True


@kernel
def pack(s: Record, node: Record) -> int:
    """Find `starts` for spans of `sizes`, `aligns` and `pins`, once every relation is decided.

    Calls are taken from left to right, each as far left as those apart from it allow.
    """
    for _ in range(s.calls if node.tied else 0):
        for link in range(s.link_count):
            if node.tied >> link & 1:
                a, b = s.links[link, FIRST], s.links[link, SECOND]
                common = s.aligns[a] * s.aligns[b] // gcd(s.aligns[a], s.aligns[b])
                s.aligns[a] = s.aligns[b] = min(common, s.gpus)
                if 0 <= min(s.pins[a], s.pins[b]) < max(s.pins[a], s.pins[b]):
                    return IMPOSSIBLE
                s.pins[a] = s.pins[b] = max(s.pins[a], s.pins[b])
    calls, apart, sequence = s.calls, node.apart, s.sequence
    wanted = (1 << calls) - 1 & ~s.unplaced
    placed = depth = 0
    sequence[0] = -1
    for _ in range(MAX_PACKING_STEPS):
        s.work += 8
        sequence[depth] += 1
        call = sequence[depth]
        if call == calls:
            if depth == 0:
                return IMPOSSIBLE
            depth -= 1
            placed ^= 1 << sequence[depth]
            continue
        left = apart[call] & placed
        valid = (wanted & ~placed) >> call & 1 == 1
        if depth:
            # Calls with the same spans to their left can swap, so only one order of them is tried.
            last = sequence[depth - 1]
            valid &= (call > last) | (left != apart[last] & placed)
        if not valid:
            continue
        start = 0
        for other in range(calls):
            if left >> other & 1:
                # It has ended, so it cannot meet a call that is still to come.
                valid &= node.meets[other] & ~placed == 0
                start = max(start, s.starts[other] + s.sizes[other])
        pin, align = s.pins[call], s.aligns[call]
        valid &= (pin < 0) | (pin >= start)
        start = (max(start, pin) + align - 1) // align * align
        if valid and start + s.sizes[call] <= s.gpus and (pin < 0 or pin == start):
            s.starts[call] = start
            placed |= 1 << call
            depth += 1
            if placed == wanted:
                return PACKED
            sequence[depth] = -1
    return GAVE_UP
