"""Linux process trees: adopting orphans, finding descendants, and waiting for signals."""

import ctypes
import os
import resource
import signal
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def adopt_orphans(name: str = "") -> None:
    """Adopt every descendant that loses its parent, even after `setsid`. `top` shows the name."""
    if name:
        _libc.prctl(_PR_SET_NAME, f"mw-{name}".encode(), 0, 0, 0)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def memory_file(name: str) -> int:
    """Open a file that no disk holds. conda's Python is built without `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(f"cannot make a file in memory for {name}")
    return descriptor


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def all_pids() -> list[int]:
    return [int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal()]


def read_proc(pid: int, name: str) -> bytes:
    """Return a file of /proc, or nothing if the process is gone or is another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (hot)
            return file.read()
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    """Return the fields of a process's status from its state on; the name may hold anything."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def process_state(pid: int) -> bytes:
    """Return the kernel's letter for a process's state. One that is gone counts as a zombie, Z."""
    return (_stat(pid) or [b"Z"])[0]


def is_busy(pid: int) -> bool:
    """Return whether a process's main thread is computing, or is waiting for a disk."""
    return process_state(pid) in b"RD"


def start_ticks(pid: int) -> int | None:
    """Return when a live process started, which tells it from a later one with the same id."""
    fields = _stat(pid)
    return int(fields[19]) if fields and fields[0] != b"Z" else None


@cache
def _machine() -> str:
    """Return a name for the scope of our process ids: one boot of a host, or a container on it."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{boot}{Path('/proc/self/ns/pid').stat().st_ino:x}"
    return "unknown"


def process_name(pid: int) -> str:
    """Return a name for a process that is unique across machines and fits in a file name."""
    return f"{_machine()}-{pid}-{start_ticks(pid) or 0}"


def is_alive(name: str) -> bool | None:
    """Say whether a named process still runs, or None if that cannot be seen from here."""
    machine, pid, ticks = [*name.split("-"), "", ""][:3]
    if machine != _machine() or machine == "unknown" or not pid.isdecimal():
        return None
    return str(start_ticks(int(pid))) == ticks


def age_s() -> float:
    """Return how long this process has existed, whatever programs it ran before this one."""
    started_s = (start_ticks(os.getpid()) or 0) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started_s


def children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid in all_pids():
        if fields := _stat(pid):
            children[int(fields[1])].append(pid)
    return children


def descendants(spare: Collection[int] = ()) -> list[int]:
    """Return our descendants, parents first, less the trees of the children in `spare`."""
    children = children_by_parent()
    found = [pid for pid in children.pop(os.getpid(), []) if pid not in spare]
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def reap() -> tuple[dict[int, int], bool]:
    """Return the status of each child that has ended, and whether any child is left."""
    ended = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return ended, False
    return ended, True


def kill_descendants(spare: Collection[int] = (), patience_s: float = 10) -> None:
    """Kill and reap our descendants. One that is stuck in a driver is left after `patience_s`."""
    deadline = time.monotonic() + patience_s
    while (pids := descendants(spare)) and time.monotonic() < deadline:
        send_signal(pids, signal.SIGKILL)
        time.sleep(0.002)
        for pid in pids:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def fork(work: Callable[[], int], keep: Iterable[int]) -> int:
    """Run `work` in a child that holds only the standard streams and the descriptors in `keep`."""
    # Until the child has its own handlers, a signal to it would be taken for one to its parent.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, *USER_SIGNALS))
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return pid
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        first = 3
        for descriptor in (*sorted(d for d in keep if d > 2), os.sysconf("SC_OPEN_MAX")):
            if first < descriptor:
                os.closerange(first, descriptor)
            first = descriptor + 1
        status = work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


class Signals:
    """Turns signals into something that `select` can wait for."""

    def __init__(self) -> None:
        self._read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write, warn_on_full_buffer=False)
        numbers = (*STOP_SIGNALS, *USER_SIGNALS, signal.SIGCHLD)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def fileno(self) -> int:
        return self._read

    def take(self) -> list[signal.Signals]:
        """Return the signals that came since the last call. SIGCHLD only wakes us."""
        try:
            numbers = os.read(self._read, 4096)
        except BlockingIOError:
            return []
        return [signal.Signals(number) for number in numbers if number != signal.SIGCHLD]


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {int(member): member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
