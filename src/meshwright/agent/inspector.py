"""Asking the Python processes of a node's ranks for their stacks and their collectives.

Each connects at its start, through `hook/sitecustomize.py`, to a socket that has no file.
"""

import json
import os
import re
import select
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from meshwright.agent.environment import hook_variables
from meshwright.agent.launchers import launcher_of
from meshwright.agent.processes import (
    children_by_parent,
    is_busy,
    process_state,
    read_proc,
    send_signal,
)
from meshwright.base.blame import LOST_PEER

MAX_CONNECTIONS = 512
_ANSWER_S, _WHOLE_ANSWER_S, _SIGNAL_ANSWER_S, _SETTLE_S = 2.0, 10.0, 2.0, 0.05
_MAX_MESSAGE_BYTES = 1 << 25
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_RECORDED = ("world", "rank", "stack", "trace", "error")

ProcessRecord = dict[str, Any]
"""One process, as `backends/evidence.py` reads it."""


@dataclass(eq=False)
class _Client:
    """A connected process."""

    link: socket.socket
    pid: int
    record: ProcessRecord = field(default_factory=dict)
    unread: bytes = b""
    text: bytes = b""
    """What its fault handler has printed."""
    answering: bool = False
    answered: bool = False
    debugging: bool = False


class Inspector:
    """The agent's end of its ranks' connections. `on_lost_peer` is given a role's name."""

    def __init__(self, on_lost_peer: Callable[[str], None]) -> None:
        self._on_lost_peer = on_lost_peer
        self._address = f"meshwright-{os.urandom(12).hex()}"
        self._signal = signal.SIGRTMAX - 3
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self._address)
        self._listener.listen(MAX_CONNECTIONS)
        self._poller = select.epoll()
        self._poller.register(self._listener, select.EPOLLIN)
        self._clients: dict[int, _Client] = {}
        self._ended: dict[tuple[str, str, int], ProcessRecord] = {}
        self._arrivals: dict[tuple[str, str, int], ProcessRecord] = {}
        self._has_new_arrivals = False

    def fileno(self) -> int:
        return self._poller.fileno()

    def variables(self, role: str, rank: int, search_path: str, cwd: str) -> dict[str, str]:
        """Return the variables that make a rank's Python processes connect."""
        return hook_variables(f"{self._address} {self._signal} {rank} {role}", search_path, cwd)

    @property
    def is_debugging(self) -> bool:
        return any(client.debugging for client in self._clients.values())

    def update(self, timeout_s: float = 0) -> bool:
        """Take new connections and messages, and return whether there were any."""
        ready = self._poller.poll(timeout_s)
        for descriptor, _ in ready:
            if descriptor == self._listener.fileno():
                with suppress(OSError):
                    self._accept()
            else:
                self._read(self._clients[descriptor])
        return bool(ready)

    def _accept(self) -> None:
        link, _ = self._listener.accept()
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        pid, user, _ = struct.unpack("iII", credentials)
        if user != os.geteuid() or len(self._clients) >= MAX_CONNECTIONS:
            link.close()
            return
        link.setblocking(False)
        self._clients[link.fileno()] = _Client(link, pid)
        self._poller.register(link, select.EPOLLIN)

    def _read(self, client: _Client) -> None:
        try:
            data = client.link.recv(1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, client.unread = (client.unread + data).split(b"\n")
        for line in lines:
            with suppress(ValueError, TypeError, AttributeError):
                self._take_line(client, line)
        if not data or len(client.unread) > _MAX_MESSAGE_BYTES:
            self._drop(client)

    def _take_line(self, client: _Client, line: bytes) -> None:
        record = client.record
        if not record:
            rank, role = line.decode().split(" ", 1)
            record |= {"role": role, "process": int(rank), "rank": int(rank)}
        elif not line.startswith(b"{"):
            client.text = (client.text + line + b"\n")[-(1 << 20) :]
        else:
            message = json.loads(line)
            record |= {key: message[key] for key in _RECORDED if key in message}
            if message.get("arrivals") and "world" in record:
                self._keep_arrivals(record, message["arrivals"])
            client.answering |= "answering" in message
            client.answered |= "stack" in message
            client.debugging = message.get("debugging", client.debugging)
            if message.get("exiting"):
                record["state"] = "exited"
                if LOST_PEER.search(record.get("error", "")):
                    self._on_lost_peer(record["role"])
                else:
                    self._send(client, b"!")

    def _keep_arrivals(self, record: ProcessRecord, arrivals: ProcessRecord) -> None:
        key = record["role"], record["world"], record["rank"]
        arrivals |= {name: record[name] for name in ("role", "world", "rank")}
        if arrivals["groups"] and arrivals != self._arrivals.get(key):
            self._arrivals[key], self._has_new_arrivals = arrivals, True
            if len(self._arrivals) > MAX_CONNECTIONS:
                del self._arrivals[next(iter(self._arrivals))]

    def ask_for_arrivals(self) -> None:
        """Ask the members of process groups when they made their latest collective calls."""
        for client in self._clients.values():
            if "world" in client.record and client.record.get("state") != "exited":
                self._send(client, b"t")

    def new_arrivals(self) -> list[ProcessRecord]:
        """Return each rank's latest answer, or nothing if none has changed since the last call."""
        is_new, self._has_new_arrivals = self._has_new_arrivals, False
        return list(self._arrivals.values()) if is_new else []

    def _drop(self, client: _Client) -> None:
        self._poller.unregister(client.link)
        del self._clients[client.link.fileno()]
        client.link.close()
        record = client.record
        if "world" in record:
            if record.get("state") != "exited":  # It died without a word, so this is out of date.
                record |= {"state": "exited", "trace": None, "stack": []}
            self._ended[record["role"], record["world"], record["rank"]] = record
            if len(self._ended) > MAX_CONNECTIONS:
                del self._ended[next(iter(self._ended))]

    def _send(self, client: _Client, request: bytes) -> None:
        with suppress(OSError):
            client.link.send(request)

    def release(self) -> None:
        """Let the processes exit that have lost a peer, and waited for the others to be asked."""
        for client in self._clients.values():
            if client.record.get("state") == "exited":
                self._send(client, b"!")

    def exits(self) -> list[ProcessRecord]:
        """Return the last records of the members of process groups that have ended."""
        ending = [c.record for c in self._clients.values() if c.record.get("state") == "exited"]
        return [*self._ended.values(), *ending]

    def sample(self, role: str, *, failed: bool = False) -> list[ProcessRecord]:
        """Return a record of each of a role's processes. It takes a few seconds at the most.

        Unless the job has `failed`, a process that is running Python code is not interrupted.
        """
        deadline = time.monotonic() + _ANSWER_S
        while self.update() and time.monotonic() < deadline:
            pass
        clients = [c for c in self._chosen(role) if c.record.get("state") != "exited"]
        children = children_by_parent()
        for client in clients:
            client.answering, client.answered, client.text = False, False, b""
            client.record |= {"trace": None, "stack": [], "state": "running"}
            client.record["asleep"] = b"nanosleep" in read_proc(client.pid, "wchan")
            client.record["busy"] = _family_is_busy(client.pid, children)
            if process_state(client.pid) in b"Tt":
                client.record["state"] = "stopped"
        running = [client for client in clients if client.record["state"] == "running"]
        members = [client for client in running if "world" in client.record]
        for client in members:
            self._send(client, b"?")
        self._wait(lambda: all(c.answering or c.link.fileno() < 0 for c in members), _ANSWER_S)
        busy = [client for client in members if client.answering]
        self._wait(lambda: all(c.answered or c.link.fileno() < 0 for c in busy), _WHOLE_ANSWER_S)
        silent = [c for c in running if not c.answered and c.link.fileno() >= 0]
        for client in running:
            is_blocked = client in members and not client.answering
            on_cpu = process_state(client.pid) == b"R"
            client.record["computing"] = client in silent and on_cpu and not is_blocked
        self._ask_by_signal([c for c in silent if failed or not c.record["computing"]])
        live = [client.record for client in clients if client.record["state"] != "exited"]
        return [dict(each) for each in (*live, *self.exits()) if each["role"] == role]

    def _chosen(self, role: str) -> list[_Client]:
        """Return the members of process groups and, for a rank without one, its first process."""
        clients = [c for c in self._clients.values() if c.record.get("role") == role]
        chosen = [client for client in clients if "world" in client.record]
        seen = {client.record["process"] for client in chosen}
        for client in clients:
            argv = os.fsdecode(read_proc(client.pid, "cmdline")).split("\0")[:-1]
            if "world" in client.record or launcher_of(argv):
                continue
            found = re.search(rb"\0RANK=(\d{1,7})\0", b"\0" + read_proc(client.pid, "environ"))
            rank = int(found[1]) if found else client.record["process"]
            is_worker = rank != client.record["process"]
            taken = any(each.record["rank"] == rank for each in chosen)
            if not taken and (is_worker or client.record["process"] not in seen):
                client.record["rank"] = rank
                chosen.append(client)
        return chosen

    def _ask_by_signal(self, clients: list[_Client]) -> None:
        """Get the stacks of processes that have no thread to answer, or whose GIL is held."""
        asked = [client for client in clients if self._catches_signal(client.pid)]
        send_signal([client.pid for client in asked], self._signal)
        if asked:
            self._wait(lambda: all(client.text.strip() for client in asked), _SIGNAL_ANSWER_S)
            self._wait(lambda: False, _SETTLE_S)
        for client in clients:
            if not client.answered and client.record["state"] == "running":
                client.record["stack"] = _frames(client.text.decode(errors="replace"))
                if "world" in client.record:
                    client.record["state"] = "unresponsive"

    def _catches_signal(self, pid: int) -> bool:
        caught = re.search(rb"SigCgt:\s*(\w+)", read_proc(pid, "status"))
        return bool(caught and int(caught[1], 16) >> (self._signal - 1) & 1)

    def _wait(self, is_done: Callable[[], bool], patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while not is_done() and (left_s := deadline - time.monotonic()) > 0:
            self.update(left_s)
        self.update()  # We may have been held up ourselves.


def _family_is_busy(pid: int, children: dict[int, list[int]]) -> bool:
    """Whether a process, or one that it has started, computes or waits for a disk."""
    family = [pid]
    for member in family:
        family += children.get(member, ())
    return any(map(is_busy, family))


def _frames(text: str) -> list[str]:
    """Return the frames in the fault handler's text, which are the main thread's."""
    return [f"{name} ({file}:{line})" for file, line, name in _FRAME.findall(text)]
