"""Which machine each node of an attempt was."""

from typing import NamedTuple

from meshwright.agent.journal import JournalReader
from meshwright.base.rundir import Attempt


class NodeName(NamedTuple):
    host: str
    name: str
    """What the scheduler calls it, which is usually its host name too."""


def node_names(attempt: Attempt, nodes: int) -> dict[int, NodeName]:
    """Return the names of the nodes whose agents have reported, by index."""
    return {
        node: NodeName(event["host"], event.get("name") or event["host"])
        for node in range(nodes)
        for event in JournalReader(attempt.events(node)).read(fresh=True)
        if event["kind"] in ("node", "error")
    }
