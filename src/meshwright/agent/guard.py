"""The guard: a process between a supervisor and one command, which outlives the command's tree.

It adopts the command's orphans, and ends them when the command ends or the supervisor vanishes.
"""

import json
import os
import resource
import select
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from meshwright.agent import processes
from meshwright.agent.processes import Signals, read_proc, send_signal
from meshwright.agent.saving import PIPE_VARIABLE, SavingListener

ORPHAN_GRACE_S = 1.0
"""How long a process has to exit once its command has ended, or its supervisor was killed."""
STACKS_MARK = "[meshwright] stalled:"
"""Starts the stacks that are appended to the log of a rank that has stalled."""
_LEASE_GRACE_S = 10
_EXTENSION_S = 1.0
"""A stop that waits for a save is put off by this much at a time, so that a hang is soon seen."""


class ProcessSpec(NamedTuple):
    """A command for a guard to start."""

    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None = None
    stdout: int = 1
    stderr: int = 2
    inherits: Sequence[int] = ()
    """Descriptors that the guard and the command both keep open: a lease's locks."""
    foreground: bool = False
    """Keep the caller's standard input and process group, so that a terminal works."""


class GuardedProcess:
    """The supervisor's handle on a guard. Once `gone`, nothing of the command's tree is left."""

    def __init__(self, command: ProcessSpec) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        keep = (theirs.fileno(), command.stdout, command.stderr, *command.inherits)
        self.pid = processes.fork(lambda: _Guard(command, theirs).run(), keep)
        theirs.close()
        self._socket.setblocking(False)
        self.command_pid: int | None = None
        self.status: int | None = None
        self.exit_time = 0.0
        self.signalled = False
        """Whether the command had been told to stop when it ended."""
        self.unsaved = ""
        """The command's last report of the work that it had not saved."""
        self.extensions = 0
        """How often its stop was put off, since it was still working toward a save."""
        self.out_of_time = False
        """Whether it was killed because its time to stop had run out."""
        self.gone = False
        self.lost = False
        """The guard itself was killed. Its tree is now the supervisor's to end."""
        self._clean = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def update(self) -> None:
        """Read the guard's reports, each of which gives new values for some of our attributes."""
        while not self.gone:
            try:
                message = self._socket.recv(4096)
            except BlockingIOError:
                return
            except ConnectionResetError:  # It left an order unread; its reports are still queued.
                continue
            if message:
                vars(self).update(json.loads(message))
                continue
            with suppress(ChildProcessError):
                os.waitpid(self.pid, 0)
            self.gone, self.lost = True, not self._clean
            if self.status is None:
                self.status, self.exit_time = -signal.SIGKILL, time.time()

    def stop(
        self,
        number: int,
        grace_s: float,
        *,
        group: bool = True,
        dump: bool = False,
        patient: bool = False,
    ) -> None:
        """Signal the command, or its process group, and kill its tree after `grace_s`.

        A `patient` stop also waits for the time that the command has asked for, to save its work.
        """
        self._send(number=number, grace_s=grace_s, group=group, dump=dump, patient=patient)

    def forward(self, number: int) -> None:
        self._send(number=number, grace_s=None, group=False, dump=False)

    def _send(self, **order: Any) -> None:
        with suppress(OSError):
            self._socket.send(json.dumps(order).encode())


class _Guard:
    """The loop of the guard process. It takes orders and sends reports over one socket."""

    def __init__(self, command: ProcessSpec, supervisor: socket.socket) -> None:
        self._command = command
        self._supervisor: socket.socket | None = supervisor
        self._pid = 0
        self._running = False
        self._deadline = inf
        self._termed_group = False
        self._saving = SavingListener()
        self._patient = True
        self._extensions = 0
        self._stopped = self._killed = False

    def run(self) -> int:
        signals = Signals()
        processes.adopt_orphans("guard")
        self._start()
        while self._reap():
            left_s = self._enforce_deadline()
            waits = [each for each in (signals, self._saving, self._supervisor) if each]
            ready = wait_for(waits, left_s if left_s > 0 else 0.05)
            self._saving.update()
            # Schedulers signal every process of a job. The supervisor decides what that means.
            signals.take()
            if self._supervisor and self._supervisor.fileno() in ready and self._reap():
                self._obey(self._supervisor)
        self._saving.update()
        self._report(_clean=True, unsaved=self._saving.unsaved)
        return 0

    def _enforce_deadline(self) -> float:
        """Kill the tree if its time is up, and return the time that it has left."""
        if (left_s := self._deadline - time.monotonic()) > 0:
            return left_s
        if self._stopped and self._patient and (needed_s := self._saving.time_left_s()):
            left_s = min(needed_s, _EXTENSION_S)
            self._deadline = time.monotonic() + left_s
            self._extensions += 1
            self._report(extensions=self._extensions)
            return left_s
        # What outlives a rank that ended in time, such as its workers, holds none of its work.
        if self._stopped and not self._killed and not self._saving.has_ended():
            self._killed = True
            self._report(out_of_time=True)
        send_signal(processes.descendants(), signal.SIGKILL)
        return 0

    def _start(self) -> None:
        command = self._command
        if not command.foreground:
            os.setsid()
        try:
            # Kept, since dropping it would poll for the status that `_reap` must see.
            self._child = subprocess.Popen(
                command.argv,
                env={**command.env, PIPE_VARIABLE: self._saving.address},
                cwd=command.cwd,
                stdin=None if command.foreground else subprocess.DEVNULL,
                stdout=command.stdout,
                stderr=command.stderr,
                pass_fds=command.inherits,
                start_new_session=not command.foreground,
                preexec_fn=processes.die_with_parent,
            )
        except OSError as error:
            text = f"cannot start {error.filename or command.argv[0]}: {error.strerror}\n"
            os.write(command.stderr, os.fsencode(text))
            status = 127 if isinstance(error, FileNotFoundError) else 126
            self._report(status=status, exit_time=time.time())
            return
        if command.foreground:
            os.setpgid(0, 0)  # Out of reach of a kill aimed at the caller's whole group.
        self._pid, self._running = self._child.pid, True
        self._report(command_pid=self._pid)

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        ended, any_left = processes.reap()
        if self._running and self._pid in ended:
            self._running = False
            signalled = self._deadline < inf
            self._report(status=ended[self._pid], exit_time=time.time(), signalled=signalled)
            if any_left:
                self._end_leftovers()
        return any_left

    def _end_leftovers(self) -> None:
        # A wrapper script dies at once, while the trainer under it still has its grace to use.
        if self._deadline == inf:
            self._deadline = time.monotonic() + ORPHAN_GRACE_S
        for pid in processes.descendants():
            with suppress(OSError):
                if not (self._termed_group and os.getpgid(pid) == self._pid):
                    os.kill(pid, signal.SIGTERM)

    def _obey(self, supervisor: socket.socket) -> None:
        message = b""
        with suppress(ConnectionResetError):
            message = supervisor.recv(4096)
        if message:
            self._signal(**json.loads(message))
        else:
            self._supervisor = None
            self._signal(signal.SIGTERM, ORPHAN_GRACE_S, group=True, dump=False)

    def _signal(
        self, number: int, grace_s: float | None, group: bool, dump: bool, patient: bool = False
    ) -> None:
        first = self._deadline == inf
        if dump:
            _dump_stacks(self._command.stderr)
        if grace_s is not None:
            self._deadline = min(self._deadline, time.monotonic() + grace_s)
            self._stopped |= self._running
            self._patient &= patient
        # One stop signal is enough: a second could break into the checkpoint that the first began.
        if self._running and (first or grace_s is None):
            group = group and not self._command.foreground
            send_signal([-self._pid if group else self._pid], number)
            self._termed_group |= group and number == signal.SIGTERM

    def _report(self, **fields: Any) -> None:
        if self._supervisor:
            with suppress(OSError):
                self._supervisor.send(json.dumps(fields).encode())


def wait_for(sources: Sequence[Any], timeout_s: float) -> set[int]:
    """Wait until a source can be read, and return the descriptors of those that can."""
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(min(timeout_s, 3600) * 1000)}


def _dump_stacks(output: int) -> None:
    """Log where each process waits. On SIGABRT, Python's fault handler prints every thread."""
    for pid in processes.descendants():
        name, waits_in = (read_proc(pid, f).decode(errors="replace") for f in ("comm", "wchan"))
        line = f"{STACKS_MARK} process {pid} ({name.strip()}) waits in {waits_in or '?'}\n"
        with suppress(OSError):
            os.write(output, line.encode())
            is_python = b"python" in os.fsencode(os.path.realpath(f"/proc/{pid}/exe"))
            if is_python and b"\0PYTHONFAULTHANDLER=1\0" in b"\0" + read_proc(pid, "environ"):
                resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
                os.kill(pid, signal.SIGABRT)
                os.kill(pid, signal.SIGCONT)
                time.sleep(0.05)  # Processes of one rank share a log.
    time.sleep(0.3)


def run_guarded(command: ProcessSpec) -> int:
    """Run a command as this process's only job, and return its status as a shell would."""
    signals = Signals()
    processes.adopt_orphans("lease")
    guarded = GuardedProcess(command)
    while not guarded.gone:
        wait_for([signals, guarded], inf)
        for number in signals.take():
            if number in processes.USER_SIGNALS:
                guarded.forward(number)
            elif number not in (signal.SIGINT, signal.SIGQUIT) or not _owns_terminal():
                guarded.stop(number, _LEASE_GRACE_S)
        guarded.update()
    if guarded.lost:
        processes.kill_descendants()
    status = guarded.status or 0
    return status if status >= 0 else 128 - status


def _owns_terminal() -> bool:
    """Return whether the terminal sends the keyboard's signals to the command itself."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def run_for_parent(parent: str, descriptors: str, *argv: str) -> int:
    """Guard a command for a parent that cannot fork safely, since it may have threads."""
    processes.die_with_parent()
    if os.getppid() != int(parent):
        return 1
    inherits = [int(text) for text in descriptors.split()]
    return run_guarded(ProcessSpec(argv, os.environ, inherits=inherits, foreground=True))
