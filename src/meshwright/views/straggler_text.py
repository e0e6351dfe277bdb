"""Naming the ranks that hold a job back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshwright.base.blame import ranks_text

if TYPE_CHECKING:
    from meshwright.measure.stragglers import Straggler

_HOSTS_SHOWN = 4


def straggler_lines(stragglers: Sequence[Straggler]) -> list[str]:
    """Return one sentence for each role that has stragglers."""
    by_role = defaultdict(list)
    for each in stragglers:
        by_role[each.role].append(each)
    lines = []
    for role, found in by_role.items():
        hosts = list(dict.fromkeys(each.host for each in found))
        where = ", ".join(hosts[:_HOSTS_SHOWN] + (["..."] if len(hosts) > _HOSTS_SHOWN else []))
        share = max(each.waiting_share for each in found)
        line = (
            f"Straggler: {role} {ranks_text(each.rank for each in found)} on {where}. The other "
            f"ranks spend {share:.0%} of their time waiting for {'them' if found[1:] else 'it'}."
        )
        if any(each.in_pipeline for each in found):
            line += " One slow stage makes its whole pipeline late."
        lines.append(line)
    return lines
