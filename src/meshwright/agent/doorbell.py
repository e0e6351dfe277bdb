"""Telling a journal's reader over TCP that it has grown, so that large jobs need not poll files.

Only a journal's size travels here. Orders and events stay in the run directory, so whoever reaches
the port can cause a file to be read, and nothing else. A node that cannot connect goes on polling.
"""

import os
import select
import socket
import time
from contextlib import suppress
from pathlib import Path

from meshwright.agent.journal import JournalEntry, JournalReader

MOST_POLLING_NODES = 4
"""A job of up to this many nodes only polls, and opens no port."""
_CONNECT_S = 4
_MAX_LINE_BYTES = 128
_SPARE_CONNECTIONS = 64


def poll_interval_s(nodes: int) -> float:
    """Return how often a journal is read while no doorbell announces its growth."""
    return min(0.05 + nodes / 200, 2.0)


def backstop_interval_s(nodes: int) -> float:
    """Return how often a journal is read all the same, in case a connection has silently died."""
    return max(5.0, nodes / 10)


class Bell:
    """One end of a connection between an agent and its coordinator."""

    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.link, self._unread = link, b""
        self.is_open = True
        self.greeting = ""
        self.announced_bytes = 0
        """The size that the other end's journal has reached."""

    def ring(self, message: object) -> None:
        with suppress(OSError):
            self.link.send(f"{message}\n".encode())

    def update(self) -> None:
        try:
            data = self.link.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        self.is_open = bool(data) and max(map(len, (*lines, self._unread))) <= _MAX_LINE_BYTES
        for line in lines if self.is_open else ():
            if line.isdigit():
                self.announced_bytes = int(line)
            else:
                self.greeting = line.decode(errors="replace")


def connect(invitation: JournalEntry, node: int) -> Bell | None:
    """Return an agent's connection to its coordinator, or None if that cannot be reached."""
    try:
        link = socket.create_connection((invitation["host"], invitation["port"]), _CONNECT_S)
    except OSError:
        return None
    bell = Bell(link)
    bell.ring(f"{invitation['token']} {node}")
    return bell


class AnnouncedJournal(JournalReader):
    """A journal whose file is read only when its bell has rung, for as long as it has a bell."""

    def __init__(self, path: Path, nodes: int) -> None:
        super().__init__(path)
        self.bell: Bell | None = None
        self._nodes = nodes
        self._read_time, self._sought_bytes = float("-inf"), 0

    def read(self, *, fresh: bool = False) -> list[JournalEntry]:
        now, bell = time.monotonic(), self.bell
        announced_bytes = bell.announced_bytes if bell else 0
        behind = announced_bytes > self._offset
        if bell and bell.is_open and not behind:
            interval_s = backstop_interval_s(self._nodes)
        elif announced_bytes > self._sought_bytes or self._nodes <= MOST_POLLING_NODES:
            interval_s = 0
        else:
            interval_s = poll_interval_s(self._nodes) / (4 if behind else 1.1)
        if not fresh and now < self._read_time + interval_s:
            return []
        self._read_time, self._sought_bytes = now, announced_bytes
        return super().read(fresh=fresh or behind)


class BellServer:
    """The coordinator's end of every agent's connection. Raises OSError if it cannot listen."""

    def __init__(self, journals: list[AnnouncedJournal], one_machine: bool) -> None:
        self._journals, self._token = journals, f"t{os.urandom(16).hex()}"
        address = "127.0.0.1" if one_machine else ""
        self._listener = socket.create_server((address, 0), backlog=len(journals))
        self._listener.setblocking(False)
        host = address or os.environ.get("MESHWRIGHT_HOST") or socket.gethostname()
        port = self._listener.getsockname()[1]
        self.invitation = {"host": host, "port": port, "token": self._token}
        self._poller = select.epoll()
        self._poller.register(self._listener, select.EPOLLIN)
        self._bells: dict[int, Bell] = {}
        self._size_bytes = 0

    def fileno(self) -> int:
        return self._poller.fileno()

    def ring(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        for journal in self._journals:
            if journal.bell:
                journal.bell.ring(size_bytes)

    def update(self) -> None:
        for descriptor, _ in self._poller.poll(0, len(self._bells) + 1):
            if bell := self._bells.get(descriptor):
                self._listen_to(bell)
            else:
                self._accept()

    def _accept(self) -> None:
        try:
            while len(self._bells) < len(self._journals) + _SPARE_CONNECTIONS:
                link, _ = self._listener.accept()
                self._bells[link.fileno()] = Bell(link)
                self._poller.register(link, select.EPOLLIN)
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # No descriptor is left.
            pass
        # This resets the connections that wait, whose agents then poll.
        self._poller.unregister(self._listener)
        self._listener.close()

    def _listen_to(self, bell: Bell) -> None:
        was_known = bool(bell.greeting)
        bell.update()
        if bell.greeting and not was_known:
            token, _, node = bell.greeting.partition(" ")
            is_ours = token == self._token and node.isdecimal() and int(node) < len(self._journals)
            if is_ours and self._journals[int(node)].bell is None:
                self._journals[int(node)].bell = bell
                bell.ring(self._size_bytes)
            else:
                bell.is_open = False
        if not bell.is_open:
            self._poller.unregister(bell.link)
            del self._bells[bell.link.fileno()]
            bell.link.close()

    def close(self) -> None:
        self._poller.close()
        for link in (self._listener, *(bell.link for bell in self._bells.values())):
            link.close()
