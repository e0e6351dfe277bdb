"""Random changes to a whole plan, which the annealing then accepts or rejects.

Each call's rows are sorted by KEY, and so by GPUs, and then by time.
"""

from meshwright.cost.layouts import Ints
from meshwright.plan.kernel.compiled import kernel
from meshwright.plan.kernel.state import (
    ACTIVE,
    ALIGN,
    AREA,
    FIRST,
    GPUS,
    HUGE,
    KEY,
    SECOND,
    STATIC,
    TIME,
    Record,
)
from meshwright.plan.schedule import AFTER, SOURCE


@kernel
def draw(s: Record, count: int) -> int:
    """Return a number below `count`, from Knuth's linear congruential generator."""
    s.random = s.random * 6364136223846793005 + 1442695040888963407
    return int((s.random >> 33 & 0x7FFFFFFF) % count)


@kernel
def first_row_from(s: Record, rows: Ints, call: int, column: int, value: int) -> int:
    """Return the call's first row that has at least `value` in a column, or the end of its rows."""
    lo, hi = s.first_row[call], s.first_row[call + 1]
    while lo < hi:
        middle = (lo + hi) // 2
        if rows[middle, column] < value:
            lo = middle + 1
        else:
            hi = middle
    return int(lo)


@kernel
def nearest_size(s: Record, rows: Ints, call: int, wanted: int, downward: int) -> int:
    """Round a number of GPUs to one that the call has a row for."""
    row = first_row_from(s, rows, call, GPUS, wanted + downward) - downward
    return int(rows[min(max(row, s.first_row[call]), s.first_row[call + 1] - 1), GPUS])


@kernel
def held_bytes(s: Record, plan: Record, rows: Ints, gpu: int, without: int) -> tuple[int, int]:
    """Return the static bytes and the largest active bytes on a GPU, leaving out one call."""
    static = active = 0
    for call in range(s.calls):
        if call != without and plan.start[call] <= gpu < plan.end[call]:
            static += rows[plan.row[call], STATIC]
            active = max(active, rows[plan.row[call], ACTIVE])
    return static, active


@kernel
def choose_row(s: Record, plan: Record, rows: Ints, call: int, at_random: bool) -> bool:
    """Give a call the fastest row that fits its span. Return False if it cannot stand there."""
    start, end = plan.start[call], plan.end[call]
    lo = first_row_from(s, rows, call, GPUS, end - start)
    hi = first_row_from(s, rows, call, GPUS, end - start + 1)
    if lo == hi or start < 0 or end > s.gpus or 0 <= s.pinned[call] != start:
        return False
    static_room = peak_room = s.memory
    if at_random:
        example = lo + draw(s, hi - lo)
        static_room = rows[example, STATIC]
        peak_room = static_room + rows[example, ACTIVE]
    for other in range(0 if at_random else s.calls):
        if start <= plan.start[other] < end:
            static, active = held_bytes(s, plan, rows, plan.start[other], call)
            static_room = min(static_room, s.memory - static - active)
            peak_room = min(peak_room, s.memory - static)
    best = (HUGE, HUGE)
    for row in range(lo, hi):
        static = rows[row, STATIC]
        excess = max(0, static - static_room, static + rows[row, ACTIVE] - peak_room)
        if start % rows[row, ALIGN] == 0 and (excess, rows[row, TIME]) < best:
            best, plan.row[call] = (excess, rows[row, TIME]), row
    return best[0] < HUGE


@kernel
def draw_boundary(s: Record, plan: Record) -> int:
    """Return an end of the cluster or of a call's span."""
    call = draw(s, s.calls + 1)
    if call == s.calls:
        return int(s.gpus * draw(s, 2))
    return int(plan.end[call] if draw(s, 2) else plan.start[call])


@kernel
def shift_boundary(s: Record, plan: Record, rows: Ints, call: int) -> None:
    """Move one end of a call's span, with all or some of the spans that end or start there."""
    at_end = plan.start[call] == 0 or (plan.end[call] < s.gpus and draw(s, 2) == 1)
    size, shrink = plan.end[call] - plan.start[call], draw(s, 2)
    step = 1 + draw(s, 1 + (s.gpus >> 1 + draw(s, 5)))
    growth = nearest_size(s, rows, call, size - step if shrink else size + step, shrink) - size
    old = plan.end[call] if at_end else plan.start[call]
    new = old + growth if at_end else old - growth
    everyone = draw(s, 2)
    for other in range(s.calls):
        if everyone or other == call or draw(s, 2):
            if plan.start[other] == old:
                plan.start[other] = new
            if plan.end[other] == old:
                plan.end[other] = new


@kernel
def move_span(s: Record, plan: Record, call: int, other: int) -> None:
    """Give a call the other's span, or any two boundaries. Its trainer or targets may follow."""
    one, two = plan.start[other], plan.end[other]
    if draw(s, 2):
        one, two = draw_boundary(s, plan), draw_boundary(s, plan)
    together = draw(s, 2)
    for each in range(s.calls):
        related = s.flow[each, SOURCE] == call or s.flow[call, SOURCE] == each
        if each == call or (together and related):
            plan.start[each], plan.end[each] = min(one, two), max(one, two)


@kernel
def share_spans(s: Record, plan: Record, rows: Ints, call: int, other: int) -> None:
    """Divide the GPUs that two calls cover between them, or give both all of those."""
    start, end = min(plan.start[call], plan.start[other]), max(plan.end[call], plan.end[other])
    mine, theirs = rows[plan.row[call], AREA], rows[plan.row[other], AREA]
    share = int((end - start) * (mine / (mine + theirs + 1)))
    way = draw(s, 4)
    cut = start + nearest_size(s, rows, call, share, draw(s, 2)) if way else draw_boundary(s, plan)
    plan.start[call], plan.end[call] = start, end if way == 1 else cut
    plan.start[other], plan.end[other] = start if way == 1 else cut, end


@kernel
def reorder(s: Record, plan: Record, call: int) -> None:
    """Move a call a few places in the order, as far as its dependencies allow."""
    at = 0
    while plan.order[at] != call:
        at += 1
    direction = 2 * draw(s, 2) - 1
    for _ in range(1 + draw(s, 4)):
        if not 0 <= at + direction < s.calls:
            break
        other = plan.order[at + direction]
        if (s.flow[call, AFTER] >> other | s.flow[other, AFTER] >> call) & 1:
            break
        plan.order[at], plan.order[at + direction] = other, call
        at += direction


@kernel
def shard_like(s: Record, plan: Record, rows: Ints, call: int, leader: int) -> bool:
    """Give a call the leader's span and sharding. Return False if it has no such row."""
    key, start = rows[plan.row[leader], KEY], plan.start[leader]
    row = first_row_from(s, rows, call, KEY, key)
    if row == s.first_row[call + 1] or rows[row, KEY] != key or start % rows[row, ALIGN]:
        return False
    if 0 <= s.pinned[call] != start:
        return False
    plan.row[call], plan.start[call], plan.end[call] = row, start, plan.end[leader]
    return True


@kernel
def is_tied(plan: Record, rows: Ints, a: int, b: int) -> bool:
    return bool(plan.start[a] == plan.start[b] and rows[plan.row[a], KEY] == rows[plan.row[b], KEY])


@kernel
def keep_ties(s: Record, plan: Record, rows: Ints, changed: int, required: int) -> bool:
    """Restore the `required` links, and by chance those that make a move of weights free."""
    for link in range(s.link_count):
        a, b = s.links[link, FIRST], s.links[link, SECOND]
        if required >> link & 1:
            if not is_tied(plan, rows, a, b):
                if changed >> a & 1:
                    a, b = b, a
                shard_like(s, plan, rows, a, b)
                changed |= 1 << a
        elif (changed >> a | changed >> b) & 1:
            same_span = plan.start[a] == plan.start[b] and plan.end[a] == plan.end[b]
            if draw(s, 2) and same_span:
                shard_like(s, plan, rows, a, b)
    for link in range(s.link_count):
        a, b = s.links[link, FIRST], s.links[link, SECOND]
        if required >> link & 1 and not is_tied(plan, rows, a, b):
            return False
    return True


@kernel
def perturb(s: Record, plan: Record, before: Record, rows: Ints, required: int) -> bool:
    """Change a copy of the plan `before`. Return False if it breaks a rule other than memory."""
    kind, call, other = draw(s, 20), draw(s, s.calls), draw(s, s.calls)
    changed, at_random = 0, False
    if kind < 3:
        changed, at_random = 1 << call | draw(s, 2) << other, draw(s, 3) > 0
    elif kind < 8:
        shift_boundary(s, plan, rows, call)
    elif kind < 11:
        move_span(s, plan, call, other)
    elif kind < 13:
        plan.start[call], plan.end[call] = before.start[other], before.end[other]
        plan.start[other], plan.end[other] = before.start[call], before.end[call]
    elif kind < 16:
        share_spans(s, plan, rows, call, other)
    elif kind == 16 and s.flow[call, SOURCE] >= 0:
        trainer = s.flow[call, SOURCE]
        plan.start[call], plan.end[call] = plan.start[trainer], plan.end[trainer]
        changed = 1 << call
    if kind > 16 or (kind >= 8 and draw(s, 3) == 0):
        reorder(s, plan, call)
    offset = draw(s, s.calls)
    for turn in range(s.calls):
        each = (offset + turn) % s.calls
        if plan.start[each] != before.start[each] or plan.end[each] != before.end[each]:
            changed |= 1 << each
        if changed >> each & 1 and not choose_row(s, plan, rows, each, at_random):
            return False
        # The first plan of a run may hold a row that cannot start at its pin.
        if plan.start[each] % rows[plan.row[each], ALIGN]:
            return False
    return keep_ties(s, plan, rows, changed, required)
