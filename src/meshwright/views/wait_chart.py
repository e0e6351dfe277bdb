"""Pictures of a hang: the chain of waits that ends at the guilty ranks, and a map of all ranks.

Neither grows with the number of ranks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from meshwright.base.blame import Blame, RankWait, ranks_text
from meshwright.views.svg import BLUE, CYAN, GREY, ORANGE, PURPLE, RED, colour, legend, tag
from meshwright.views.table import counted

_MOST_LINKS = 5
_MOST_UNLINKED = 6
_MOST_SQUARES, _COLUMNS, _NUMBERED = 256, 32, 16


@dataclass(frozen=True)
class WaitingGroup:
    """Ranks that play the same part in a hang."""

    ranks: frozenset[int]
    role: str
    colour: int
    detail: str = ""
    arrow: str = ""
    """How it depends on the group above it, if it does."""


def wait_pictures(blame: Blame) -> list[Markup]:
    """Return the chain and the map, or nothing if no rank is known to have waited."""
    if not blame.waits:
        return []
    groups = waiting_groups(blame)
    return [_chain(groups), _rank_map(groups, blame)]


def waiting_groups(blame: Blame) -> list[WaitingGroup]:
    """Return the guilty ranks, then those that wait for them, then those that wait for these."""
    reached, left, groups = set(blame.ranks), list(blame.waits), []
    if reached:
        groups.append(WaitingGroup(frozenset(reached), "at fault", RED, _whereabouts(blame)))
    while nearest := [w for w in left if not reached.isdisjoint((*w.waiting_for, *w.ranks))]:
        left = [wait for wait in left if wait not in nearest]
        nearest = [wait for wait in nearest if not reached.issuperset(wait.ranks)]
        ranks = frozenset(rank for wait in nearest for rank in wait.ranks) - reached
        if ranks:
            role, ink = (
                ("blocked directly", BLUE) if len(groups) == 1 else ("blocked in turn", CYAN)
            )
            groups.append(WaitingGroup(ranks, role, ink, _calls(nearest), "↑ waited for by"))
        reached |= ranks
    if len(groups) > _MOST_LINKS:
        far = groups[_MOST_LINKS - 1 :]
        ranks = frozenset(rank for group in far for rank in group.ranks)
        detail = f"in a chain of {len(far)} further waits"
        groups[_MOST_LINKS - 1 :] = [WaitingGroup(ranks, far[0].role, CYAN, detail, far[0].arrow)]
    batches = [[wait] for wait in left] if len(left) <= _MOST_UNLINKED else [left]
    for waits in batches:
        ranks = frozenset(rank for wait in waits for rank in wait.ranks)
        awaited = {rank for wait in waits for rank in wait.waiting_for}
        detail = _calls(waits) + (f", for {ranks_text(awaited)}" if awaited else "")
        groups.append(WaitingGroup(ranks, "waiting", PURPLE, detail))
        reached |= ranks
    if suspects := frozenset(blame.suspects) - reached:
        groups.append(WaitingGroup(suspects, "not cleared", ORANGE))
    return groups


def _whereabouts(blame: Blame) -> str:
    """Return the collective that the first guilty rank is in, and the top of its stack."""
    rank = blame.ranks[0]
    facts = [f"in {wait.operation}" for wait in blame.waits if rank in wait.ranks]
    for group in blame.stacks:
        if rank in group.ranks:
            facts += [*(f"at {frame}" for frame in group.frames[:1]), group.state]
    return ", ".join(filter(None, facts))


def _calls(waits: Sequence[RankWait]) -> str:
    if len(waits) == 1:
        return f"in {waits[0].operation}"
    return f"in {len(waits)} collectives, such as {waits[0].operation}"


def _chain(groups: Sequence[WaitingGroup]) -> Markup:
    parts = []
    for group in groups:
        if group.arrow:
            parts.append(tag("div", group.arrow, class_="arrow"))
        few = len(group.ranks) <= 2
        who = ranks_text(group.ranks) if few else counted(len(group.ranks), "rank")
        lines = tag("p", tag("strong", who) + f": {group.role}")
        for line in filter(None, [group.detail, "" if few else ranks_text(group.ranks)]):
            lines += tag("p", line, class_="soft")
        edge = f"border-color:{colour(group.colour)}"
        parts.append(tag("div", lines, class_="group", style=edge))
    return tag("figure", Markup().join(parts), class_="chain")


def _rank_map(groups: Sequence[WaitingGroup], blame: Blame) -> Markup:
    """Return squares for the ranks in order, each coloured as its rank nearest to the fault."""
    known = [group.ranks for group in groups] + [stack.ranks for stack in blame.stacks]
    count = 1 + max(max(ranks, default=0) for ranks in known)
    if count < 2:
        return Markup()
    each = 2 ** max(math.ceil(math.log2(count / _MOST_SQUARES)), 0)
    owners: dict[int, WaitingGroup] = {}
    for group in sorted(groups, key=lambda group: group.colour not in (RED, ORANGE)):
        for rank in group.ranks:
            owners.setdefault(rank // each, group)
    squares, colours = [], {group.role: group.colour for group in owners.values()}
    for first in range(0, count, each):
        owner = owners.get(first // each)
        if owner is None:
            colours["no wait listed"] = GREY
        tip = ranks_text(range(first, min(first + each, count)))
        ink = f"background:{colour(owner.colour if owner else GREY)}"
        squares.append(tag("b", str(first) if count <= _NUMBERED else "", title=tip, style=ink))
    columns = f"grid-template-columns:repeat({min(count, _COLUMNS)},minmax(0,3rem))"
    caption = f"Ranks 0 to {count - 1:,} in order"
    if each > 1:
        caption += f", {each:,} to a cell, which takes the colour of its rank nearest to the fault"
    grid = tag("div", Markup().join(squares), class_="ranks", style=columns)
    return tag("figure", grid + legend(colours) + tag("figcaption", f"{caption}."))
