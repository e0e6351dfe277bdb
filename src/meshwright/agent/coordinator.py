"""Running one attempt: when each role starts, when all must stop, and which rank failed first.

Only the coordinator reads every node's journal, and each agent reads only the coordinator's, so
the load on a shared file system grows with the nodes and not with their square.
"""

import signal
import time
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Literal, NamedTuple, Protocol

from meshwright.agent.doorbell import poll_interval_s
from meshwright.agent.gathering import communication_error
from meshwright.agent.groups import AgentGroup
from meshwright.agent.guard import wait_for
from meshwright.agent.journal import JournalEntry, in_shared_time
from meshwright.agent.processes import describe_status
from meshwright.agent.results import Failure, Result
from meshwright.agent.role_output import REPORTS_PER_STALL
from meshwright.agent.unsaved import UnsavedWork
from meshwright.base import shared_fs
from meshwright.base.launch import Launch, LaunchRole
from meshwright.base.rundir import Attempt
from meshwright.base.units import format_seconds

STOP_MESSAGES = {
    "time_limit": "the job reached its time limit",
    "preempted": "the scheduler took the job's nodes back",
}
_AGENT_PATIENCE_S = 20
"""How long after the grace period agents may take to report, before they are ended too."""
_SAME_SIGNAL_S = 2
"""A scheduler signals every process at once, so a rank may die just before we hear of it."""
_JOURNAL_LAG_S = 60
_LATER_FAILURES = 8


class Stop(NamedTuple):
    """A request to stop the attempt that does not come from its own ranks."""

    kind: Literal["cancelled", "time_limit", "preempted"]
    number: int | None
    """The signal to send. With None, each rank gets its role's checkpoint signal."""
    grace_s: float
    patient: bool = True
    """Whether ranks that ask for more time to save their work get it."""


class StopSource(Protocol):
    """Where stops come from: the user's signals and cancels, the time limit, and the scheduler."""

    end_time: float | None
    """When a scheduler's time limit ends the job, by this host's clock."""

    def sources(self) -> list[Any]:
        """Return the descriptors that become readable when there may be a request."""

    def requests(self) -> list[Stop | int]:
        """Return new stops, and signals to forward."""

    def terminated(self) -> Stop:
        """Return what SIGTERM means where the job runs."""


class LossMonitor(Protocol):
    """Reads the logs of the ranks that have printed a NaN or an infinity."""

    def follow(self, role: str, rank: int, host: str | None, final_bytes: int) -> None: ...

    def look(self) -> Failure | None:
        """Return the failure for which the job should be stopped, if there is one."""


class HangMonitor(Protocol):
    """Decides from the agents' reports when a role that has been making steps has hung."""

    def take(self, event: JournalEntry) -> None: ...

    def look(self, role: str) -> Failure | bool:
        """Return the failure for which to stop a running role, or whether to gather evidence."""

    def stalled(self, role: str, quiet_s: float) -> None: ...


@dataclass(eq=False)
class _RoleState:
    """What the agents have reported of one role. Times are monotonic."""

    role: LaunchRole
    nodes: int
    running: int
    ordered: float | None = None
    ready_nodes: set[int] = field(default_factory=set)
    started_nodes: int = 0
    progress: float = inf
    stepping: bool = False

    @property
    def is_up(self) -> bool:
        """Whether the roles that wait for it can start."""
        if self.role.ready:
            return len(self.ready_nodes) >= (self.nodes if self.role.ready.every_node else 1)
        return self.started_nodes == self.nodes if self.role.service else self.running == 0


class Coordinator:
    """Gives the agents of one attempt their orders, and turns their events into a result."""

    def __init__(
        self,
        launch: Launch,
        attempt: Attempt,
        agents: AgentGroup,
        stops: StopSource,
        losses: LossMonitor,
        hangs: HangMonitor,
    ) -> None:
        self._launch, self._attempt = launch, attempt
        self._agents, self._stops, self._losses = agents, stops, losses
        self._hangs = hangs
        self._rounds, self._next_gathering = 0, 0.0
        self._roles = {
            role.name: _RoleState(role, len(launch.nodes_of(role)), launch.world_size(role))
            for role in launch.roles
        }
        self._hosts: dict[int, str] = {}
        self._endpoints: dict[str, Any] = {}
        self._ended: set[int] = set()
        self._exits: list[JournalEntry] = []
        self._stalled: list[JournalEntry] = []
        self._warnings: set[str] = set()
        self._failure: Failure | None = None
        """A failure other than a rank's exit: a stall, a time-out, a lost node."""
        self._stop: Stop | None = None
        self._agents_stop: Stop | None = None
        """What a signal to the agents asked for. Some schedulers signal only them."""
        self._finished = False
        self._stopped_at = self._deadline = inf
        self._patient = True
        self._saving_until = 0.0
        self._unsaved = UnsavedWork(launch)

    def run(self) -> Result:
        started, interval_s = time.time(), poll_interval_s(self._launch.nodes)
        alive, trouble, states = True, "", self._roles.values()
        while alive:
            wait_for([*self._agents.sources(), *self._stops.sources()], interval_s)
            alive, trouble = self._agents.update()
            now = time.monotonic()
            late = self._stopped_at == inf and any(self._overdue(s, now) for s in states)
            self._read_events(fresh=late or bool(trouble) or not alive)
            self._take_requests()
            if trouble:
                self._fail(Failure("error", trouble))
            if self._stopped_at == inf:
                self._advance(now)
            elif time.monotonic() > (deadline := max(self._deadline, self._saving_until)):
                self._agents.abort()
                if time.monotonic() > deadline + _AGENT_PATIENCE_S:
                    break
        if not trouble and self._stopped_at == inf:
            self._await_journals(interval_s)
        result = self._result(self._agents.close())
        if result.state != "succeeded":
            self._warnings |= self._unsaved.warnings(bool(self._stop or self._agents_stop))
        return replace(
            result,
            attempt=self._attempt.number,
            started=started,
            ended=time.time(),
            warnings=tuple(sorted(self._warnings)),
        )

    def _await_journals(self, interval_s: float) -> None:
        """Wait for the last events of agents that have exited, which NFS may show late."""
        deadline = time.monotonic() + _JOURNAL_LAG_S
        while self._hosts.keys() - self._ended and time.monotonic() < deadline:
            time.sleep(interval_s)
            self._read_events(fresh=True)
        self._advance(time.monotonic())

    def _read_events(self, *, fresh: bool = False) -> None:
        """Read the agents' new events. `fresh` bypasses the file system's cache, at some cost."""
        if len(self._hosts) < self._launch.nodes:
            shared_fs.refresh(self._attempt.events_folder)  # NFS then forgets what it lacked.
        for node, reader in enumerate(self._agents.events):
            if node not in self._ended:
                for event in reader.read(fresh=fresh):
                    self._take(in_shared_time(event) | {"node": node})

    def _take(self, event: JournalEntry) -> None:
        kind, node = event["kind"], event["node"]
        self._unsaved.take(event)
        if kind == "node":
            self._hosts[node] = event["host"]
            self._endpoints |= event["endpoints"]
            if len(self._hosts) == self._launch.nodes:
                self._order("endpoints", endpoints=self._endpoints, end_time=self._stops.end_time)
        elif kind == "error":
            self._fail(Failure("error", event["message"], node=event["host"]))
        elif kind == "interrupted":
            if self._agents_stop is None and self._nothing_failed_before():
                stop = self._agents_stop = self._stops.terminated()
                self._stop_all(stop.number, stop.grace_s, patient=stop.patient)
        elif kind == "warning":
            self._warnings.add(event["message"])
        elif kind == "saving":
            self._saving_until = time.monotonic() + _JOURNAL_LAG_S + _AGENT_PATIENCE_S
        elif kind == "non_finite":
            host = self._hosts.get(node)
            self._losses.follow(event["role"], event["rank"], host, event.get("bytes", 0))
        elif kind == "stalled":
            self._stalled.append(event)
        elif kind in ("steady", "quiet", "resumed", "gathered"):
            self._hangs.take(event)
        elif kind == "lost_peer":
            self._gather_after_failure(event["role"])
        elif kind == "end":
            self._ended.add(node)
        else:
            self._take_role_event(self._roles[event["role"]], event)

    def _take_role_event(self, state: _RoleState, event: JournalEntry) -> None:
        kind = event["kind"]
        if kind == "started":
            state.started_nodes += 1
            state.progress = time.monotonic()
        elif kind == "ready":
            state.ready_nodes.add(event["node"])
        elif kind == "progress" and (event["stepping"] or not state.stepping):
            state.progress, state.stepping = time.monotonic(), event["stepping"]
        elif kind == "exit":
            state.running -= 1
            if event["signalled"] or self._finished:
                return
            if event["status"]:
                self._exits.append(event)
                # NCCL's watchdog aborts a rank that has timed out.
                if event["status"] == -signal.SIGABRT or communication_error(event["last_lines"]):
                    self._gather_after_failure(state.role.name)
            if self._exits:
                # Only the verdicts of all nodes tell a bad node from a bad check.
                if not (state.role.checks_nodes and state.running):
                    self._stop_all(signal.SIGTERM, self._launch.grace_s)
            elif not state.running and not state.is_up and self._is_awaited(state.role):
                self._fail(self._rank_failure(event, "error", "ended before it was ready"))

    def _gather(self, role: str, *, failed: bool) -> None:
        self._rounds += 1
        self._order("gather", role=role, round=self._rounds, failed=failed)

    def _gather_after_failure(self, role: str) -> None:
        """Have every rank asked before it is stopped: once, however many of them fail."""
        if self._stopped_at == inf and time.monotonic() >= self._next_gathering:
            self._next_gathering = time.monotonic() + _JOURNAL_LAG_S
            self._gather(role, failed=True)

    def _is_awaited(self, role: LaunchRole) -> bool:
        return role.ready is not None and any(role.name in r.after for r in self._launch.roles)

    def _take_requests(self) -> None:
        for request in self._stops.requests():
            if isinstance(request, Stop):
                if self._stop is None and (self._agents_stop or self._nothing_failed_before()):
                    self._stop = request
                self._stop_all(request.number, request.grace_s, patient=request.patient)
            else:
                self._order("forward", signal=request)

    def _nothing_failed_before(self) -> bool:
        """Whether a stop that arrives now is why the attempt ends, and not a failure's result."""
        return self._failure is None and time.monotonic() < self._stopped_at + _SAME_SIGNAL_S

    def _advance(self, now: float) -> None:
        """Start the roles that can start, and stop an attempt that is done, diverged or overdue."""
        states = self._roles.values()
        if not any(state.running for state in states if not state.role.service):
            self._finished = not self._exits
            self._stop_all(signal.SIGTERM, self._launch.grace_s)
            return
        if diverged := self._losses.look():
            self._fail(diverged)
            return
        for state in states:
            role = state.role
            if state.ordered is None:
                free = all(self._roles[name].is_up for name in role.after)
                if free and len(self._hosts) == self._launch.nodes:
                    state.ordered = now
                    self._order("start", role=role.name)
            elif message := self._overdue(state, now):
                self._hangs.stalled(role.name, now - min(state.progress, now))
                self._stall(Failure("stalled", message, role.name), role.name)
            elif state.running and (verdict := self._hangs.look(role.name)):
                if isinstance(verdict, Failure):
                    self._stall(verdict, role.name)
                else:
                    self._gather(role.name, failed=False)

    def _stall(self, failure: Failure, role: str) -> None:
        self._gather_after_failure(role)
        self._fail(failure, stalled=role)

    def _overdue(self, state: _RoleState, now: float) -> str:
        """Return what a running role has failed to do in time, if anything."""
        role = state.role
        if state.ordered is None or not state.running:
            return ""
        if role.ready and not state.is_up and now > state.ordered + role.ready.timeout_s:
            return f"{role.name} was not ready after {format_seconds(role.ready.timeout_s)}"
        if not role.stall_s:
            return ""
        lag_s = role.stall_s / REPORTS_PER_STALL + 2 * poll_interval_s(self._launch.nodes)
        if now > state.progress + role.stall_s + lag_s:
            what = "made no step" if state.stepping else "printed nothing"
            return f"{role.name} {what} for {format_seconds(role.stall_s)}"
        return ""

    def _fail(self, failure: Failure, stalled: str = "") -> None:
        if self._stopped_at == inf:
            self._failure = failure
            self._stop_all(signal.SIGTERM, self._launch.grace_s, stalled)

    def _stop_all(
        self, number: int | None, grace_s: float, stalled: str = "", *, patient: bool = False
    ) -> None:
        """Order every rank to stop. A later order is sent only if it leaves them less time."""
        now = time.monotonic()
        self._stopped_at = min(self._stopped_at, now)
        deadline = now + grace_s + _AGENT_PATIENCE_S
        if deadline < self._deadline or (self._patient and not patient):
            self._deadline = min(self._deadline, deadline)
            self._patient &= patient
            failure = self._failure
            self._order(
                "stop",
                signal=number,
                grace_s=grace_s,
                stalled=stalled,
                diverged=failure.role if failure and failure.kind == "nan_loss" else "",
                patient=patient,
            )

    def _order(self, kind: str, **fields: Any) -> None:
        try:
            self._agents.orders.write(kind, **fields)
        except OSError as error:
            if self._stopped_at == inf:
                self._failure = Failure("error", f"cannot write to the run directory: {error}")
            self._stopped_at = self._deadline = time.monotonic()

    def _result(self, launcher_lines: list[str]) -> Result:
        if self._finished:
            return Result("succeeded")
        # A launcher that has lost one agent signals the others, just as a scheduler would.
        stop = self._stop or (self._agents_stop if len(self._ended) == self._launch.nodes else None)
        if stop and stop.kind == "cancelled":
            return Result("cancelled")
        if stop:
            return Result("failed", Failure(stop.kind, STOP_MESSAGES[stop.kind]))
        exits = [self._rank_failure(event, "error") for event in self._first_exits()]
        failure = self._failure or (exits.pop(0) if exits else None)
        if failure is None:
            silent = [host for node, host in self._hosts.items() if node not in self._ended]
            failure = Failure("error", f"lost the agent on {', '.join(silent[:8]) or 'every node'}")
        if failure.kind == "stalled" and self._stalled:
            # Its log is only the one to quote. Who is at fault is decided from the evidence.
            event = min(self._stalled, key=lambda e: (not e["last_lines"], e["rank"]))
            failure = replace(self._rank_failure(event, "stalled", "hung"), message=failure.message)
        elif failure.role is None and failure.node is None:
            failure = replace(failure, last_lines=tuple(launcher_lines))
        return Result("failed", failure, later_failures=tuple(exits))

    def _first_exits(self) -> list[JournalEntry]:
        """Order failed ranks by their node's first failure, and within a node by its kernel."""
        first: dict[int, float] = {}
        for event in self._exits:
            first[event["node"]] = min(first.get(event["node"], inf), event["time"])
        ordered = sorted(self._exits, key=lambda event: (first[event["node"]], event["seen_time"]))
        return ordered[: 1 + _LATER_FAILURES]

    def _rank_failure(self, event: JournalEntry, kind: str, what: str = "") -> Failure:
        role, rank, status = event["role"], event["rank"], event.get("status")
        if event.get("lost"):
            what, status = "lost its guard, which was killed", None
        return Failure(
            kind,
            f"{role} rank {rank} {what or describe_status(event['status'])}",
            role,
            rank,
            self._hosts.get(event["node"]),
            status,
            tuple(event["last_lines"]),
            str(self._attempt.log(role, rank)),
        )
