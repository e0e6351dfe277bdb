"""The list of bad nodes, and one node's health."""

import time
from collections.abc import Sequence

from meshwright.agent.health import NodeHealth
from meshwright.backends.bad_nodes import BadNode
from meshwright.base.units import format_duration
from meshwright.measure.text import plain
from meshwright.views.table import Table, counted


def bad_nodes_text(nodes: Sequence[tuple[str, BadNode]]) -> str:
    """Return a table of pairs of a site's name and one of its nodes."""
    rows = [
        (site, x.name, format_duration(max(x.expires - time.time(), 0)), x.run, plain(x.reason))
        for site, x in nodes
    ]
    header = ("cluster", "node", "expires in", "found by", "reason")
    return Table(header, rows).text() if rows else "no node is listed as bad"


def health_text(health: NodeHealth, devices: int) -> str:
    lines = [f"fault: {problem}" for problem in health.problems]
    found = counted(devices, "accelerator") if devices else "no accelerator"
    lines = lines or [f"no fault found; this machine has {found}"]
    lines += [f"{kind}: {up} up, {down} down" for kind, (up, down) in health.links.items()]
    return "\n".join([*lines, *health.notes])
