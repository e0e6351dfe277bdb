"""Which machine each node of an attempt was."""

from typing import NamedTuple

from meshwright.agent.journal import JournalReader
from meshwright.base.rundir import Attempt


class NodeName(NamedTuple):
    host: str
    name: str
    """What the scheduler calls it, which is usually its host name too."""
    is_prepared: bool
    """Whether its agent found the folder, the scripts and the devices that ranks need."""


def node_names(attempt: Attempt, nodes: int) -> dict[int, NodeName]:
    """Return the names of the nodes whose agents have reported, by index."""
    names: dict[int, NodeName] = {}
    for node in range(nodes):
        for event in JournalReader(attempt.events(node)).read(fresh=True):
            if event["kind"] in ("node", "error"):
                name = event.get("name") or event["host"]
                names.setdefault(node, NodeName(event["host"], name, event["kind"] == "node"))
    return names
