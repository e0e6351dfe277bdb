"""Deciding, from a failed attempt and those before it, which nodes are bad."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from meshwright.agent.journal import JournalReader
from meshwright.agent.results import Failure, Result
from meshwright.backends.node_names import node_names
from meshwright.backends.repeats import is_same_error, without_numbers
from meshwright.base.launch import Launch
from meshwright.base.rundir import Attempt

_REASON_CHARS = 200


@dataclass
class NodeFaults:
    bad: dict[str, str] = field(default_factory=dict)
    """The reason, by the node's name."""
    suspect: str = ""
    """The node of a rank that died or hung for no known reason."""
    cleared: list[str] = field(default_factory=list)
    """Earlier suspects, whose rank has now failed in the same way elsewhere."""


def find_node_faults(
    launch: Launch, attempt: Attempt, result: Result, earlier: Sequence[Result]
) -> NodeFaults:
    """Return what a failure shows about the nodes. One of the program's own shows nothing."""
    failure = result.failure
    role = next((r for r in launch.roles if failure and r.name == failure.role), None)
    if failure is None:
        return NodeFaults()
    if role and role.checks_nodes:
        return NodeFaults(_failed_check(launch, attempt, role.name))
    if role is None:
        node = _only_unprepared_node(launch, attempt) if failure.node else ""
    else:
        node = _guilty_node(launch, attempt, failure) if failure.at_fault in ("node", "") else ""
    if not node or _is_widespread(failure, result.later_failures):
        return NodeFaults()
    if failure.at_fault == "node":
        return NodeFaults({node: (failure.evidence or failure.message)[:_REASON_CHARS]})
    suspected = [each for each in earlier if each.suspect and each.failure]
    same = [each.suspect for each in suspected if is_same_error(each.failure or failure, failure)]
    if elsewhere := sorted(set(same) - {node}):
        return NodeFaults(suspect=node, cleared=elsewhere)
    if any(each.suspect == node for each in suspected):
        return NodeFaults({node: f"guilty twice: {failure.message}"[:_REASON_CHARS]}, node)
    return NodeFaults(suspect=node)


def _guilty_node(launch: Launch, attempt: Attempt, failure: Failure) -> str:
    """Return the one node that has all the guilty ranks, if there is one."""
    if failure.rank is None:
        return ""
    names = node_names(attempt, launch.nodes)
    role = next(role for role in launch.roles if role.name == failure.role)
    holders = [
        name
        for node, name in names.items()
        if any(rank.rank in failure.ranks for rank in launch.ranks(role, node))
    ]
    if role.per == "job" and role.gpus > launch.gpus_per_node and not failure.blame:
        return ""  # Such a process, as Ray's driver, prints the errors of other nodes.
    if len(failure.ranks) > 1:
        if role.per == "gpu":
            return holders[0].name if len(holders) == 1 else ""
        # A launcher of the job's own numbers its ranks node after node.
        if len({rank // launch.gpus_per_node for rank in failure.ranks}) > 1:
            return ""
    if failure.node:
        holders = [name for name in (*holders, *names.values()) if name.host == failure.node]
    elif failure.blame and role.per != "gpu":
        return ""  # The rank is numbered by the job's own launcher, and not as our processes are.
    return holders[0].name if holders else ""


def _only_unprepared_node(launch: Launch, attempt: Attempt) -> str:
    """Return the node that alone could not start its ranks, as for a missing mount or device."""
    names = node_names(attempt, launch.nodes)
    unprepared = [each.name for each in names.values() if not each.is_prepared]
    return unprepared[0] if len(unprepared) == 1 and len(names) > 1 else ""


def _is_widespread(failure: Failure, later: Sequence[Failure]) -> bool:
    """Whether another node failed in the same way, as under an image that suits no driver."""
    evidence = without_numbers(failure.evidence)
    for other in (each for each in later if each.node not in (None, failure.node)):
        if failure.at_fault == "node":
            if any(evidence in without_numbers(line) for line in other.last_lines):
                return True
        elif failure.exit_status and other.exit_status == failure.exit_status:
            return True
    return False


def _failed_check(launch: Launch, attempt: Attempt, role: str) -> dict[str, str]:
    """Return the nodes on which a recipe's check failed, if it passed on at least as many."""
    names, failed, passed = node_names(attempt, launch.nodes), {}, 0
    for node, name in names.items():
        for event in JournalReader(attempt.events(node)).read():
            if event["kind"] == "exit" and event["role"] == role and not event["signalled"]:
                if event["status"]:
                    failed[name.name] = ": ".join([f"{role} failed", *event["last_lines"][-1:]])
                else:
                    passed += 1
    if len(failed) > passed:
        return {}
    return {name: reason[:_REASON_CHARS] for name, reason in failed.items()}
