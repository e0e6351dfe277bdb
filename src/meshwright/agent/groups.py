"""The agents of one attempt, as their coordinator sees them: forked, or started by a launcher."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from meshwright.agent import processes
from meshwright.agent.capture import Capture
from meshwright.agent.doorbell import MOST_POLLING_NODES, AnnouncedJournal, BellServer
from meshwright.agent.guard import ORPHAN_GRACE_S, GuardedProcess, ProcessSpec
from meshwright.agent.journal import JournalReader, JournalWriter
from meshwright.agent.node import NodeAgent
from meshwright.base.launch import Launch
from meshwright.base.rundir import Attempt
from meshwright.base.secrets import Redactor
from meshwright.base.shared_fs import make_folder


class AgentGroup(Protocol):
    orders: JournalWriter

    @property
    def events(self) -> Sequence[JournalReader]:
        """The journal of each node."""

    def sources(self) -> list[Any]:
        """Return the descriptors that become readable when an agent has something to report."""

    def update(self) -> tuple[bool, str]:
        """Return whether any agent may be alive, and what went wrong with them, if anything."""

    def abort(self) -> None:
        """Kill the agents, which have not stopped when ordered to."""

    def close(self) -> list[str]:
        """Leave nothing running, and return the last lines that the launchers printed."""


class ForkedAgents:
    """Agents on this machine. They need no new interpreter, and stop if their pipe closes."""

    def __init__(self, launch: Launch, attempt: Attempt) -> None:
        self.events: list[JournalReader] = []
        self._order_pipes: list[int] = []
        self._agents: dict[int, int] = {}
        with suppress(OSError):
            make_folder(attempt.logs_folder, parents=False)
        for node in range(launch.nodes):
            (their_orders, orders), (events, their_events) = os.pipe(), os.pipe()
            writer = JournalWriter(attempt.events(node), [their_events])
            work = partial(_serve, launch, attempt, node, writer, their_orders)
            self._agents[processes.fork(work, (their_orders, their_events))] = node
            os.close(their_orders)
            os.close(their_events)
            self._order_pipes.append(orders)
            self.events.append(JournalReader(attempt.events(node), events))
        self.orders = JournalWriter(attempt.orders, self._order_pipes)

    def sources(self) -> list[Any]:
        return [reader.pipe for reader in self.events if not reader.hung_up]

    def update(self) -> tuple[bool, str]:
        trouble = ""
        for pid, status in processes.reap()[0].items():
            node = self._agents.pop(pid, None)
            if node is not None and status:
                trouble = f"the agent of node {node} {processes.describe_status(status)}"
        return bool(self._agents), trouble

    def abort(self) -> None:
        processes.send_signal(self._agents, signal.SIGKILL)

    def close(self) -> list[str]:
        if processes.reap()[1]:
            processes.kill_descendants()
        for pipe in (*self._order_pipes, *(reader.pipe for reader in self.events)):
            if pipe is not None:
                os.close(pipe)
        return []


def _serve(launch: Launch, attempt: Attempt, node: int, events: JournalWriter, orders: int) -> int:
    os.setsid()
    agent = NodeAgent(launch, attempt, node, events, JournalReader(attempt.orders, orders))
    return agent.run(os.environ)


class LaunchedAgents:
    """Agents started by srun, mpiexec, Ray or a container. They talk through files."""

    def __init__(
        self,
        launch: Launch,
        attempt: Attempt,
        launchers: Sequence[Sequence[str]],
        env: Mapping[str, str],
        redactor: Redactor,
    ) -> None:
        # Made before any agent looks for them, since a node may remember an absence for a minute.
        self.orders = JournalWriter(attempt.orders)
        self.orders.flush()
        for folder in (attempt.events_folder, attempt.logs_folder):
            make_folder(folder, parents=False)
        nodes = launch.nodes
        self.events = [AnnouncedJournal(attempt.events(node), nodes) for node in range(nodes)]
        self._bells = self._open_bells(launch) if nodes > MOST_POLLING_NODES else None
        output = self._output = Capture(attempt.run.job_log, redactor)
        self._launchers = [
            GuardedProcess(ProcessSpec(argv, env, None, output.stdout, output.stderr))
            for argv in launchers
        ]

    def _open_bells(self, launch: Launch) -> BellServer | None:
        processes.allow_open_files(1024 + 2 * launch.nodes)
        try:
            bells = BellServer(self.events, one_machine=launch.target.backend == "local")
        except OSError:
            return None
        self.orders.announce = bells.ring
        self.orders.write("doorbell", **bells.invitation)
        return bells

    def sources(self) -> list[Any]:
        launchers = [each for each in self._launchers if not each.gone]
        return [*self._output.pipes, *launchers, *filter(None, [self._bells])]

    def update(self) -> tuple[bool, str]:
        if self._bells:
            self._bells.update()
        self._output.pump()
        trouble = ""
        for launcher in self._launchers:
            launcher.update()
            if launcher.status:
                trouble = f"the launcher of the agents {processes.describe_status(launcher.status)}"
        return not all(launcher.gone for launcher in self._launchers), trouble

    def abort(self) -> None:
        for launcher in self._launchers:
            launcher.stop(signal.SIGTERM, 5 * ORPHAN_GRACE_S)

    def close(self) -> list[str]:
        if self._bells:
            self._bells.close()
        with suppress(OSError):
            self._output.close_writing_ends()
        if processes.reap()[1]:
            processes.kill_descendants()
        for launcher in self._launchers:
            launcher.close()
        self._output.close()
        return self._output.last_lines()
