"""The agent of one node: it starts ranks when told to, keeps their logs, and reports their ends."""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from meshwright.agent import agent_command, doorbell, environment, processes
from meshwright.agent.arrivals import ArrivalSampler
from meshwright.agent.capture import Capture
from meshwright.agent.environment import RoleAddress
from meshwright.agent.gathering import Gatherer
from meshwright.agent.guard import ORPHAN_GRACE_S, GuardedProcess, ProcessSpec
from meshwright.agent.heartbeat import Heartbeat
from meshwright.agent.inspector import MAX_CONNECTIONS
from meshwright.agent.journal import JournalEntry, JournalReader, JournalWriter, in_shared_time
from meshwright.agent.launchers import LauncherWatch
from meshwright.agent.role_output import RoleOutput
from meshwright.agent.saving import END_TIME_VARIABLE
from meshwright.agent.sourcing import source_scripts
from meshwright.agent.terminal import take_terminal
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import Launch, LaunchRank, LaunchRole, load_launch, resolve_from
from meshwright.base.private import read_secrets
from meshwright.base.rundir import Attempt
from meshwright.base.secrets import Redactor

# Reading each line as it comes would cost a switch of process per line.
_BATCH_S, _BATCH_BYTES = 0.004, 1 << 16
_SAVING_REPORT_S = 5


@dataclass(eq=False)
class _Process:
    """A running rank, with the descriptors that we poll for it."""

    rank: LaunchRank
    guarded: GuardedProcess
    capture: Capture
    pidfd: int | None = None
    seen_time: float | None = None
    reported: bool = False
    extensions: int = 0
    watched: list[int] = field(default_factory=list)


class NodeAgent:
    def __init__(
        self,
        launch: Launch,
        attempt: Attempt,
        node: int,
        events: JournalWriter,
        orders: JournalReader,
    ) -> None:
        self._launch, self._attempt, self._node = launch, attempt, node
        self._events, self._orders = events, orders
        self._waiting = {role.name: role for role in launch.roles if node in launch.nodes_of(role)}
        self._running: list[_Process] = []
        self._probes: dict[str, GuardedProcess] = {}
        self._outputs: dict[str, RoleOutput] = {}
        self._reserved: dict[str, list[socket.socket]] = {}
        self._endpoints: dict[str, RoleAddress] = {}
        self._handlers: dict[int, Callable[[], object]] = {}
        self._poller = select.epoll()
        self._launcher_watch = LauncherWatch()
        self._gatherer = Gatherer(launch, attempt, node, self._report_lost_peer)
        self._arrivals = ArrivalSampler(launch, attempt, node, self._gatherer.inspector)
        self._stopping = False
        self._moved_bytes = 0
        self._next_saving_report = 0.0

    def run(self, inherited: Mapping[str, str]) -> int:
        """Serve one attempt. Failures go to the journal, so the status is 0 even after one."""
        signals = processes.Signals()
        processes.adopt_orphans("agent")
        ranks = sum(len(self._launch.ranks(role, self._node)) for role in self._waiting.values())
        processes.allow_open_files(64 + 5 * ranks + MAX_CONNECTIONS)
        self._watch(self._gatherer.inspector.fileno(), self._gatherer.inspector.update)
        self._watch(signals.fileno(), lambda: self._take_signals(signals))
        if self._orders.pipe is not None:
            self._watch(self._orders.pipe, self._take_orders)
        try:
            self._prepare(inherited)
        except MeshwrightError as error:
            message = Redactor(inherited, self._launch.secrets).text(str(error))
            self._events.write("error", host=socket.gethostname(), message=message)
        else:
            self._serve()
            self._gatherer.close()
            self._gatherer.inspector.update()
            self._arrivals.store()
        if self._launch.source:  # No guard stands over what these scripts started.
            processes.kill_descendants()
        self._events.write("end")
        return 0

    def _prepare(self, inherited: Mapping[str, str]) -> None:
        launch, run = self._launch, self._attempt.run
        if not Path(launch.cwd).is_dir():
            raise MeshwrightError(f"the working folder {launch.cwd} does not exist on this node")
        base = environment.inherit(inherited)
        if "LD_PRELOAD" in inherited and launch.target.setup + launch.target.modules:
            base["LD_PRELOAD"] = inherited["LD_PRELOAD"]  # They set it; `submit` drops the user's.
        base = source_scripts(launch.source, base, launch.cwd)
        self._base = base | {"PWD": launch.cwd}
        take_terminal(self._base)
        self._devices = environment.node_devices(launch, self._node, inherited)
        one_machine = launch.nodes == 1 or launch.target.backend == "local"
        usual = "127.0.0.1" if one_machine else socket.gethostname()
        host = self._base.pop("MESHWRIGHT_HOST", "") or usual
        endpoints = {
            name: self._reserve_ports(role, host)._asdict()
            for name, role in self._waiting.items()
            if launch.nodes_of(role).start == self._node
        }
        self._events.write(
            "node",
            host=socket.gethostname(),
            name=inherited.get("MESHWRIGHT_NODE") or inherited.get("SLURMD_NODENAME"),
            pid=os.getpid(),
            devices=list(self._devices.ids),
            endpoints=endpoints,
            pools=environment.node_pools(launch, run, self._node, self._devices),
        )

    def _reserve_ports(self, role: LaunchRole, host: str) -> RoleAddress:
        """Bind free ports, without listening, and hold them until the role starts."""
        held = self._reserved[role.name] = [socket.socket() for _ in range(3)]
        for one in held:
            one.bind(("", 0))
        own, master, jax = (str(one.getsockname()[1]) for one in held)
        return RoleAddress(host, str(role.port or own), master, jax)

    def _serve(self) -> None:
        interval_s = doorbell.poll_interval_s(self._launch.nodes)
        next_poll = 0.0
        submissions = self._attempt.run.submissions() if self._node == 0 else []
        heartbeat = Heartbeat(submissions[-1]) if submissions else None
        while self._waiting or self._running:
            self._moved_bytes = 0
            for descriptor, _ in self._poller.poll(min(interval_s, self._arrivals.wait_s())):
                if handler := self._handlers.get(descriptor):
                    handler()
            self._arrivals.update()
            if time.monotonic() >= next_poll:
                next_poll = time.monotonic() + interval_s
                self._take_orders()
                self._report_progress()
                if heartbeat:
                    heartbeat.keep()
                if message := self._launcher_watch.look():
                    self._events.write("error", host=socket.gethostname(), message=message)
            if 0 < self._moved_bytes < _BATCH_BYTES:
                time.sleep(_BATCH_S)
        for probe in self._probes.values():
            probe.stop(signal.SIGKILL, 0)

    def _watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._handlers[descriptor] = handler
        self._poller.register(descriptor, select.EPOLLIN)

    def _unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def _take_signals(self, signals: processes.Signals) -> None:
        for number in signals.take():
            if number in processes.STOP_SIGNALS:
                self._events.write("interrupted", signal=number)
                grace_s = self._launch.checkpoint_grace_s
                self._stop({"signal": None, "grace_s": grace_s, "patient": True})

    def _take_orders(self) -> None:
        for order in self._orders.read():
            if order["kind"] == "endpoints":
                self._endpoints = {k: RoleAddress(**v) for k, v in order["endpoints"].items()}
                if end_time := in_shared_time(order).get("end_time"):
                    self._base[END_TIME_VARIABLE] = str(end_time + self._events.clock_ahead_s)
            elif order["kind"] == "start" and order["role"] in self._waiting:
                self._start(self._waiting.pop(order["role"]))
            elif order["kind"] == "forward":
                for process in self._running:
                    process.guarded.forward(order["signal"])
            elif order["kind"] == "gather":
                self._gather(order)
            elif order["kind"] == "doorbell":
                self._connect_bell(order)
            elif order["kind"] == "stop":
                self._stop(order)
        if self._orders.hung_up and self._orders.pipe in self._handlers:
            self._unwatch(self._orders.pipe)
            self._stop({"signal": signal.SIGTERM, "grace_s": ORPHAN_GRACE_S})

    def _connect_bell(self, invitation: JournalEntry) -> None:
        bell = doorbell.connect(invitation, self._node)
        if bell is None or not isinstance(self._orders, doorbell.AnnouncedJournal):
            message = "some agents could not connect to the job's driver, so they polled its files"
            self._events.write("warning", message=message)
            return
        self._orders.bell, self._events.announce = bell, bell.ring
        bell.ring(self._events.size_bytes)

        def answer() -> None:
            bell.update()
            if not bell.is_open:
                self._unwatch(bell.link.fileno())
            self._take_orders()

        self._watch(bell.link.fileno(), answer)

    def _gather(self, order: JournalEntry) -> None:
        name, output = order["role"], self._outputs.get(order["role"])
        text = b"\n".join(output.pace.last_lines).decode(errors="replace") if output else ""
        found = self._gatherer.gather(name, order["round"], failed=order["failed"], last_lines=text)
        self._events.write("gathered", role=name, **found)

    def _report_lost_peer(self, role: str) -> None:
        if self._stopping or self._gatherer.has_seen_failure:
            self._gatherer.inspector.release()
        else:
            self._events.write("lost_peer", role=role)

    def _stop(self, order: JournalEntry) -> None:
        """Stop every rank. Without a signal, each gets its role's request for a checkpoint."""
        self._waiting.clear()
        self._stopping = True
        self._gatherer.inspector.release()
        for process in self._running:
            role = process.rank.role
            if order.get("diverged") == role.name:
                # Given the chance, it would save its ruined weights over its last good checkpoint.
                process.guarded.stop(signal.SIGKILL, 0)
                continue
            stalled = order.get("stalled") == role.name and process.guarded.status is None
            if stalled:
                self._write_rank("stalled", process)
            number = order["signal"] or signal.Signals[role.checkpoint_signal]
            # A checkpoint needs the rank's data loaders alive, so its group is spared.
            process.guarded.stop(
                number,
                order["grace_s"],
                group=bool(order["signal"]),
                dump=stalled,
                patient=order.get("patient", False),
            )

    def _start(self, role: LaunchRole) -> None:
        launch, attempt = self._launch, self._attempt
        leads = role.name in self._reserved
        for held in self._reserved.pop(role.name, ()):
            held.close()
        output = self._outputs[role.name] = RoleOutput(role, self._events, launch.log.stop_on_nan)
        pids = {}
        for rank in launch.ranks(role, self._node):
            placement = environment.placement_variables(
                launch, attempt.run, attempt.number, rank, self._devices, self._endpoints
            )
            env = environment.rank_environment(launch, rank, self._base, placement)
            redactor = Redactor(self._base | env, launch.secrets)
            watching = self._gatherer.watch(rank, env, redactor)
            log = attempt.log(role.name, rank.rank)
            # Engines print their steps on the first rank or on the last.
            is_dated = rank.rank in (0, launch.world_size(role) - 1)
            times = attempt.log_times(role.name, rank.rank) if is_dated else None
            capture = Capture(log, redactor, partial(output.read_lines, rank.rank), times)
            argv = [resolve_from(word, env) for word in role.argv]
            guarded = GuardedProcess(
                ProcessSpec(argv, env | watching, launch.cwd, capture.stdout, capture.stderr)
            )
            capture.close_writing_ends()
            process = _Process(rank, guarded, capture, watched=[guarded.fileno(), *capture.pipes])
            self._running.append(process)
            self._watch(guarded.fileno(), partial(self._take_reports, process))
            for pipe in capture.pipes:
                self._watch(pipe, partial(self._pump, capture, output))
            pids[rank.rank] = guarded.pid
        self._events.write("started", role=role.name, guards=pids)
        self._launcher_watch.add(role.name, list(pids.values()))
        if leads and role.ready and role.ready.kind != "log":
            self._probe(role.name, role.ready.kind, resolve_from(role.ready.value, env))

    def _probe(self, role: str, kind: str, value: str) -> None:
        own = self._endpoints[role]
        argv = agent_command(sys.executable, "probe", kind, value, own.host, own.port)
        probe = self._probes[role] = GuardedProcess(ProcessSpec(argv, os.environ))

        def take_report() -> None:
            probe.update()
            if probe.gone:
                self._unwatch(probe.fileno())
                self._probes.pop(role).close()
                if probe.status == 0:
                    self._events.write("ready", role=role)

        self._watch(probe.fileno(), take_report)

    def _pump(self, capture: Capture, output: RoleOutput) -> None:
        if moved := capture.pump():
            self._moved_bytes += moved
            output.note_output()

    def _report_progress(self) -> None:
        for name, output in self._outputs.items():
            if output.report(is_debugging=self._gatherer.inspector.is_debugging):
                self._gatherer.forget_activity(name)

    def _take_reports(self, process: _Process) -> None:
        guarded = process.guarded
        guarded.update()
        if guarded.extensions > process.extensions:
            process.extensions = guarded.extensions
            self._report_saving()
        if guarded.status is None:
            if guarded.command_pid and process.pidfd is None:
                self._watch_exit(process, guarded.command_pid)
            return
        if guarded.lost:
            guards = [p.guarded for p in self._running] + list(self._probes.values())
            processes.kill_descendants(spare=[guard.pid for guard in guards if not guard.gone])
        if not process.reported:
            process.reported = True
            process.capture.pump()
            if not guarded.signalled:
                role, lines = process.rank.role.name, process.capture.last_lines()
                self._gatherer.note_exit(role, process.rank.rank, guarded.status, lines)
            self._write_rank(
                "exit",
                process,
                time=guarded.exit_time,
                seen_time=process.seen_time or guarded.exit_time,
                status=guarded.status,
                signalled=guarded.signalled,
                lost=guarded.lost,
            )
        if guarded.gone:
            self._release(process)

    def _report_saving(self) -> None:
        """Keep the coordinator from giving up on ranks that still work toward a save."""
        if time.monotonic() >= self._next_saving_report:
            self._next_saving_report = time.monotonic() + _SAVING_REPORT_S
            self._events.write("saving")

    def _watch_exit(self, process: _Process, pid: int) -> None:
        """Learn the order of exits from the kernel: epoll keeps it, however late we are woken."""

        def note() -> None:
            process.seen_time = time.time()
            self._unwatch(descriptor)

        with suppress(OSError, AttributeError):  # Already gone, or a Linux before 5.3.
            descriptor = process.pidfd = os.pidfd_open(pid)
            process.watched.append(descriptor)
            self._watch(descriptor, note)

    def _release(self, process: _Process) -> None:
        """Close what belonged to a rank whose whole tree has ended, and send its last events."""
        for descriptor in process.watched:
            self._unwatch(descriptor)
        if process.pidfd is not None:
            os.close(process.pidfd)
        process.guarded.close()
        process.capture.close()
        self._running.remove(process)
        guarded, rank = process.guarded, process.rank
        if rank.rank in self._outputs[rank.role.name].non_finite:
            with suppress(OSError):
                size = self._attempt.log(rank.role.name, rank.rank).stat().st_size
                self._events.write("non_finite", role=rank.role.name, rank=rank.rank, bytes=size)
        if guarded.unsaved:
            self._events.write("unsaved", role=rank.role.name, message=guarded.unsaved)
        if guarded.out_of_time:
            self._events.write("killed", role=rank.role.name, rank=rank.rank)
        if process.capture.error:
            self._events.write("warning", message=f"logs are incomplete: {process.capture.error}")

    def _write_rank(self, kind: str, process: _Process, **fields: object) -> None:
        """Write an event about a rank, with its last lines if they may explain a failure."""
        quiet = fields.get("signalled") or (
            fields.get("status") == 0 and not process.rank.role.ready
        )
        lines = [] if quiet else process.capture.last_lines()
        rank = process.rank
        self._events.write(kind, role=rank.role.name, rank=rank.rank, last_lines=lines, **fields)


def run_launched(folder: str, private: str, *index_sources: str) -> int:
    """Run an agent that a launcher started. Each source is our node's index, or its variable."""
    attempt = Attempt(Path(folder))
    found = [os.environ.get(source, source) for source in index_sources]
    node = next((int(text) for text in found if text.isdecimal()), None)
    if node is None:
        sys.exit(f"meshwright: the launcher set none of {', '.join(index_sources)}")
    deadline = time.monotonic() + 90  # NFS may remember for a minute that the folder was absent.
    while not attempt.launch.exists() and attempt.run.path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    try:
        launch = load_launch(attempt.launch)
        orders = doorbell.AnnouncedJournal(attempt.orders, launch.nodes)
        agent = NodeAgent(launch, attempt, node, JournalWriter(attempt.events(node)), orders)
        return agent.run({**os.environ, **read_secrets(private)})
    except (MeshwrightError, OSError) as error:
        sys.exit(f"meshwright: {socket.gethostname()} cannot use the run directory: {error}")
