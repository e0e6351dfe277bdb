"""Lets the agent ask a process for its stack and its collectives, and lends pdb the terminal.

Until it is asked, it does nothing: the process holds one socket and, once it has a process group,
one blocked thread. The agent's end is `agent/inspector.py`.
"""

from __future__ import annotations

import _socket
import atexit
import faulthandler
import os
import sys

TYPE_CHECKING = False  # To import typing would double the start of a small process.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_HISTORY = 128
_TRANSFERS_KEPT = 8
_EXIT_WAIT_S = 20
_ARRIVALS_KEPT = 512
_ROOTED = ("broadcast", "scatter", "gather", "reduce")
"""In these one rank has a task of its own, and may be late by design."""


class _AgentLink:
    """This process's connection to its agent. Messages are lines of JSON."""

    def __init__(self, setting: str) -> None:
        self._address, number, self._process = setting.split(" ", 2)
        self._signal = int(number)
        self._socket: Any = None
        self._inode = 0
        self._has_left = False
        self._released: Any = None
        self.calls: _CallRecord | None = None

    def connect(self) -> None:
        link = _socket.socket(_socket.AF_UNIX)
        link.setblocking(False)  # An agent that is not accepting must not hold up the job.
        link.connect("\0" + self._address)
        # Once the agent has ended, any user of the node may take its address.
        credentials = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        if int.from_bytes(credentials[4:8], sys.byteorder) != os.geteuid():
            link.close()
            raise PermissionError("the agent's address is another user's")
        link.setblocking(True)
        link.sendall(f"{self._process}\n".encode(), _socket.MSG_NOSIGNAL)
        self._socket, self._inode = link, os.fstat(link.fileno()).st_ino
        # This handler needs no GIL, so it answers even when no Python code can run. To walk the
        # stacks of other threads, which may be running, could crash the process.
        faulthandler.register(self._signal, link.fileno(), all_threads=False)

    def _is_connected(self) -> bool:
        """Whether the descriptor is still ours. A program may close it and reuse its number."""
        try:
            return bool(self._socket) and os.fstat(self._socket.fileno()).st_ino == self._inode
        except OSError:
            return False

    def forget(self) -> None:
        """Drop the connection: the parent's after a fork, or one that the program has closed."""
        if self._socket:
            faulthandler.unregister(self._signal)
            if self._is_connected():
                self._socket.close()
            else:
                self._socket.detach()
        self._socket = self._released = None

    def leave_open(self) -> None:
        """Leave the socket to the kernel, since Python 3.8 crashes if it has to close it at exit.

        The handler goes on answering, for a process that hangs as it ends.
        """
        if self._socket:
            self._socket.detach()
        self._socket, self._has_left = None, True

    def send(self, **message: Any) -> None:
        import json

        if self._has_left:
            return
        try:
            if not self._is_connected():
                self.forget()
                self.connect()
            line = b"\n" + json.dumps(message).encode() + b"\n"
            self._socket.sendall(line, _socket.MSG_NOSIGNAL)  # The program may die of SIGPIPE.
        except OSError:
            return

    def serve(self, rank: int, size: int) -> None:
        """Tell the agent our place in a new world, and answer it from now on."""
        import _thread

        master = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
        self.send(world=f"{size} at {master}", rank=rank)
        if self._socket and not self._released:
            self._released = _thread.allocate_lock()
            self._released.acquire()
            _thread.start_new_thread(self._answer, (self._socket, self._released))
            atexit.register(self._at_exit)

    def _answer(self, link: Any, released: Any) -> None:
        try:
            while request := link.recv(1):
                if request == b"?":
                    self.send(answering=True)
                    main = sys._current_frames().get(sys.modules["threading"].main_thread().ident)
                    self._report(main)
                elif request == b"t":
                    self.send(arrivals=self.calls and self.calls.arrivals())
                elif released.locked():
                    released.release()
        except Exception:  # The agent is gone, or this torch keeps its records elsewhere.
            return

    def _report(self, frame: Any, **more: Any) -> None:
        import traceback

        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error:
            more["error"] = traceback.format_exception_only(type(error), error)[0].strip()[:1000]
            frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        else:
            frames = list(traceback.walk_stack(frame)) if frame else []
        stack = [f"{f.f_code.co_name} ({f.f_code.co_filename}:{line})" for f, line in frames[:100]]
        # A clean exit is spared the look-up of call sites. So is a program without the compiler,
        # which torch would import for it: that takes seconds.
        sites = bool(error or frame) and "torch._inductor" in sys.modules
        self.send(stack=stack, trace=self.calls and self.calls.trace(sites), **more)

    def _at_exit(self) -> None:
        if not self._released:
            return
        try:
            self._report(None, exiting=True, arrivals=self.calls and self.calls.arrivals())
        except Exception:
            return
        # A launcher ends the other ranks once this one has exited, so they are asked first.
        if self._released and getattr(sys, "last_value", None):
            self._released.acquire(timeout=_EXIT_WAIT_S)


class _CallRecord:
    """PyTorch's flight recorder, with what it lacks on gloo: groups' ranks, sends and receives."""

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._groups: dict[str, dict[str, Any]] = {}
        self._transfers: dict[tuple[str, str, Any], list[Any]] = {}
        self._notes_transfers = False
        self._members: dict[str, list[int]] = {}

    def add_group(self, group: Any, ranks: list[int]) -> None:
        self._members[group.group_name] = ranks
        step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
        limits = [ranks[0], ranks[-1] + 1, step]
        is_even = step > 0 and list(range(*limits)) == ranks
        self._groups[group.group_name] = {
            "desc": getattr(group, "group_desc", ""),
            "ranks": {"range": limits} if is_even else ranks,
        }

    def note_transfers(self) -> None:
        if not self._notes_transfers:
            self._notes_transfers = True
            for method in ("send", "recv", "recv_anysource"):
                self._wrap(self._c10d.ProcessGroup, method)

    def _wrap(self, owner: Any, method: str) -> None:
        import time
        import weakref
        from contextlib import suppress

        original = getattr(owner, method)

        def noted(group: Any, *arguments: Any, **options: Any) -> Any:
            work = original(group, *arguments, **options)
            with suppress(Exception):  # A group that the program built itself may have no name.
                if work is not None and arguments[0][0].is_cpu:
                    peer = "?" if method == "recv_anysource" else arguments[1]
                    recent = self._transfers.setdefault((group.group_name, method[:4], peer), [])
                    number = recent[-1][0] + 1 if recent else 1
                    recent.append((number, time.time_ns(), weakref.ref(work)))
                    del recent[:-_TRANSFERS_KEPT]
            return work

        setattr(owner, method, noted)

    def _recorded(self, with_sites: bool) -> list[dict[str, Any]]:
        import pickle

        native, entries = sys.modules["torch._C._distributed_c10d"], []
        for name in ("_dump_nccl_trace", "_dump_xccl_trace", "_dump_fr_trace"):
            if hasattr(native, name):
                entries += pickle.loads(getattr(native, name)(True, with_sites)).get("entries", [])
        return entries

    def arrivals(self) -> dict[str, Any]:
        """Return when each group's latest collectives were called, and whom we send to."""
        groups: dict[str, dict[str, Any]] = {}
        operations: set[str] = set()
        linked: set[int] = set()
        for entry in self._recorded(False):
            name, operation = entry["process_group"][0], entry["profiling_name"].rpartition(":")[2]
            members = self._members.get(name, [])
            if entry.get("is_p2p"):  # NCCL numbers a transfer's peer in more than one way.
                linked.update(members)
            elif len(members) > 1 and operation not in _ROOTED and operation != "coalesced":
                operations.add(operation.partition(" ")[0])
                calls = groups.setdefault(name, {"size": len(members), "calls": []})["calls"]
                calls.append((entry["collective_seq_id"], entry["time_created_ns"] // 1000))
        for group in groups.values():
            del group["calls"][:-_ARRIVALS_KEPT]
        for name, _, peer in list(self._transfers):
            members = self._members.get(name, [])
            linked.update(members if peer == "?" else members[peer : peer + 1])
        return {"groups": groups, "operations": sorted(operations), "linked": sorted(linked)}

    def trace(self, with_sites: bool) -> dict[str, Any]:
        """Return the last calls, the unfinished ones and each group's latest, as torch would."""
        entries = self._recorded(with_sites) + self._transfer_entries()
        entries.sort(key=lambda entry: entry["time_created_ns"])
        latest = {
            (e["process_group"][0], e.get("is_p2p") and e["profiling_name"]): e for e in entries
        }
        older = {id(entry) for entry in latest.values()}
        kept = [e for e in entries[:-_HISTORY] if id(e) in older or not e.get("retired")]
        kept += entries[-_HISTORY:]
        for entry in kept:
            frames = entry.get("frames") or ()
            entry["frames"] = [f for f in frames if "/torch/" not in f["filename"]][:1]
        return {"pg_config": dict(self._groups), "entries": kept}

    def _transfer_entries(self) -> list[dict[str, Any]]:
        return [
            {
                "process_group": [group, ""],
                "profiling_name": f"gloo:{name} 0{'->' if name == 'send' else '<-'}{peer}",
                "is_p2p": True,
                "pair_seq_id": number,
                "time_created_ns": created_ns,
                "retired": (work := reference()) is None or work.is_completed(),
            }
            for (group, name, peer), recent in list(self._transfers.items())
            for number, created_ns, reference in list(recent)
        ]


def _watch_groups(link: _AgentLink, c10d: Any) -> None:
    """Have torch's table of process groups tell us of each one that is added."""
    calls = link.calls = _CallRecord(c10d)

    class GroupTable(dict):  # type: ignore[type-arg]
        def __setitem__(self, group: Any, ranks: Any) -> None:
            is_first = not self
            super().__setitem__(group, ranks)
            try:
                calls.add_group(group, list(ranks))
                backend = str(c10d._world.pg_map[group][0]).lower()
                if is_first and backend != "fake":
                    link.serve(group.rank(), group.size())
                if is_first and ("gloo" in backend or backend == "undefined"):
                    calls.note_transfers()
            except Exception:  # This rank is not in the group.
                return

    c10d._pg_group_ranks = GroupTable(c10d._pg_group_ranks)


def _lend_terminal(link: _AgentLink, setting: str, pdb: Any) -> None:
    """Make pdb talk to the terminal of `mw run`. Ranks take turns, unless one was chosen."""
    import fcntl
    import time

    path, _, chosen = setting.partition(" ")
    interact = pdb.Pdb.interaction
    streams: list[Any] = []

    def interaction(self: Any, *arguments: Any) -> None:
        rank = os.environ.get("RANK", "0")
        name = f"{os.environ.get('MESHWRIGHT_ROLE')}.{rank}"
        if chosen not in ("", rank, name):
            self.set_continue()
            return
        if not streams:
            streams.extend(os.fdopen(os.open(path, os.O_RDWR | os.O_NOCTTY), mode) for mode in "rw")
        link.send(debugging=True)
        fcntl.flock(streams[0], fcntl.LOCK_EX)
        time.sleep(0.2)  # The rank's earlier output reaches the terminal through its log.
        self.stdin, self.stdout = streams
        self.use_rawinput, self.prompt = False, f"({name} Pdb) "
        try:
            interact(self, *arguments)
        finally:
            streams[1].flush()
            if self.stoplineno == -1 or self.quitting:  # It keeps its turn while it steps.
                fcntl.flock(streams[0], fcntl.LOCK_UN)
                link.send(debugging=False)

    pdb.Pdb.interaction = interaction


class _AfterImport:
    """A finder that calls a function with a module, once the program has imported that module."""

    def __init__(self, actions: dict[str, Callable[[Any], None]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._actions or self not in sys.meta_path:
            return None
        # Only those after this one are asked, since an earlier one may have passed the call on.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is None or not hasattr(spec.loader, "get_filename"):
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            try:
                self._actions.pop(module.__name__)(module)
            except Exception:  # Another version, or another module of the loader.
                return

        spec.loader.exec_module = exec_module
        return spec


def install() -> None:
    link = _AgentLink(os.environ["MESHWRIGHT_INSPECTOR"])
    actions = {"torch.distributed.distributed_c10d": lambda module: _watch_groups(link, module)}
    if terminal := os.environ.get("MESHWRIGHT_TERMINAL"):
        actions["pdb"] = lambda module: _lend_terminal(link, terminal, module)
    link.connect()
    os.register_at_fork(after_in_child=link.forget)
    atexit.register(link.leave_open)
    sys.meta_path.insert(0, _AfterImport(actions))
