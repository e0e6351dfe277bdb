"""The node check: each node's health, and a test in pairs that finds a slow node in two rounds.

The first round pairs neighbours. The second pairs each member of a slow or failed pair with a node
that has passed, and a node that fails beside such a one is bad.
"""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from statistics import median_high, median_low

from meshwright.agent import agent_command
from meshwright.agent.check_round import MARK, PAIR_TEST_S, RoundReport
from meshwright.agent.results import Result
from meshwright.backends.diagnosis import tail_lines
from meshwright.backends.node_names import node_names
from meshwright.base.json_types import Mismatch, from_json
from meshwright.base.launch import NODE_CHECK, Launch, LaunchRole, LogFormat
from meshwright.base.rundir import Attempt, RunDir
from meshwright.base.shared_fs import make_folder

SLOW_TIMES = 2
"""A pair is slow at this many times the usual pair's time."""
_LEAST_EXCESS_S = 0.01

Pair = tuple[int, int]
Round = Callable[[list[Pair]], Mapping[int, RoundReport]]
"""Runs the check with these pairs, and returns each node's report."""


@dataclass
class NodeFindings:
    bad: dict[int, str] = field(default_factory=dict)
    """What is wrong, by the node's index."""
    notes: list[str] = field(default_factory=list)
    """What could not be checked or decided."""
    names: dict[int, str] = field(default_factory=dict)
    stopped: Result | None = None
    """Set if the check itself was stopped, or could not run."""


def check_nodes(
    launch: Launch, run: RunDir, execute: Callable[[Launch, Attempt], Result]
) -> NodeFindings:
    """Check the launch's nodes. Each round is an attempt of its own under `node-checks/`."""
    checks, names, stops = RunDir(run.node_checks), {}, []

    def run_round(pairs: list[Pair]) -> dict[int, RoundReport]:
        make_folder(checks.path, parents=False)
        attempt = checks.attempt(checks.last_attempt_number() + 1)
        result = execute(_round_launch(launch, pairs), attempt)
        names.update({node: each.name for node, each in node_names(attempt, launch.nodes).items()})
        if result.state != "succeeded":
            stops.append(result)
            return {}
        reports = {node: _report(attempt, node) for node in range(launch.nodes)}
        return {node: report for node, report in reports.items() if report}

    findings = judge_nodes(launch.nodes, run_round)
    return replace(findings, names=names, stopped=next(iter(stops), None))


def _round_launch(launch: Launch, pairs: list[Pair]) -> Launch:
    partners = dict(pairs) | {second: first for first, second in pairs}
    ours = launch.target.container.python if launch.target.container else sys.executable
    programs = (role.argv[0] for role in launch.roles)
    python = next((x for x in programs if PurePath(x).name.startswith("python")), ours)
    host = "127.0.0.1" if launch.target.backend == "local" else ""
    words = [str(partners.get(node, "-")) for node in range(launch.nodes)]
    argv, devices = agent_command(ours, "check", python, host, *words), launch.devices_per_node
    role = LaunchRole(
        NODE_CHECK, tuple(argv), gpus=devices * launch.nodes, per="node", stall_s=3 * PAIR_TEST_S
    )
    return replace(
        launch,
        roles=(role,),
        pools=(),
        gpus_per_node=max(devices, 1),
        log=LogFormat(stop_on_nan=False),
    )


def _report(attempt: Attempt, node: int) -> RoundReport | None:
    for line in tail_lines(attempt.log(NODE_CHECK, node), 50):
        if line.startswith(MARK):
            with suppress(ValueError, Mismatch):
                report: RoundReport = from_json(RoundReport, json.loads(line.removeprefix(MARK)))
                return report
    return None


def judge_nodes(nodes: int, run_round: Round) -> NodeFindings:
    """Return the bad nodes, after one round or two."""
    pairs = [(node, node + 1) for node in range(0, nodes - 1, 2)]
    reports = run_round(pairs)
    if not reports:
        return NodeFindings()
    findings = NodeFindings(_unhealthy(reports))
    findings.notes += sorted({note for report in reports.values() for note in report.health.notes})
    errors = sorted({report.pair_error for report in reports.values()} - {""})
    times = {pair: _time_s(pair, reports) for pair in pairs}
    good = _passed(times)
    suspects = [node for node in range(nodes) if node not in good and node not in findings.bad]
    partners = [node for node in sorted(good) if node not in findings.bad]
    if nodes == 3 and not good:  # Its only pair has failed, so the third node is the one to try.
        partners, suspects = [2], [node for node in suspects if node != 2]
    second = list(zip(suspects, partners, strict=False))
    if second:
        reports = run_round(second)
        times |= {pair: _time_s(pair, reports) for pair in second}
        good = _passed(times)
    for pair, time_s in times.items():
        if reports and len(outside := set(pair) - good) == 1 and (pair in second or nodes == 3):
            findings.bad.setdefault(outside.pop(), _how_slow(time_s, times))
    if nodes > 1 and not good:
        findings.notes.append(f"no pair of nodes could be tested: {'; '.join(errors)}")
    elif undecided := set(range(nodes)) - good - findings.bad.keys() if nodes > 1 else ():
        findings.notes.append(f"{len(undecided)} nodes were in slow pairs, but none is proved slow")
    return findings


def _unhealthy(reports: Mapping[int, RoundReport]) -> dict[int, str]:
    """Return the nodes with a fault, or with links down where most nodes have them up."""
    problems = {node: list(report.health.problems) for node, report in reports.items()}
    for kind in {kind for report in reports.values() for kind in report.health.links}:
        links = {n: r.health.links[kind] for n, r in reports.items() if kind in r.health.links}
        usual_up = median_high(up for up, _ in links.values())
        usual_down = median_low(down for _, down in links.values())
        for node, (up, down) in links.items():
            if up < usual_up and down > usual_down:
                problems[node].append(f"{up} {kind} are up, where other nodes have {usual_up}")
    return {node: "; ".join(found) for node, found in problems.items() if found}


def _time_s(pair: Pair, reports: Mapping[int, RoundReport]) -> float | None:
    times = [reports[node].pair_s if node in reports else None for node in pair]
    return None if None in times else max(filter(None, times), default=0)


def _usual_s(times: Mapping[Pair, float | None]) -> float:
    """Return the first quartile, since a bad node spoils two of a small job's few pairs."""
    known = sorted(time_s for time_s in times.values() if time_s is not None)
    return known[(len(known) - 1) // 4] if known else 0


def _passed(times: Mapping[Pair, float | None]) -> set[int]:
    usual_s = _usual_s(times)
    limit_s = max(SLOW_TIMES * usual_s, usual_s + _LEAST_EXCESS_S)
    fast = (pair for pair, time_s in times.items() if time_s is not None and time_s <= limit_s)
    return {node for pair in fast for node in pair}


def _how_slow(time_s: float | None, times: Mapping[Pair, float | None]) -> str:
    if time_s is None:
        return "its collective with a good node failed"
    return f"its test with a good node took {time_s / _usual_s(times):.1f} times the usual time"
