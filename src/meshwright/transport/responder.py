"""The far end of a session, and the framing and file handling that both ends share.

This file is sent as text to a machine that has no meshwright yet. It must therefore run on
Python 3.6 with the standard library alone. It handles paths as bytes, since the locale there may
be ASCII.
"""

import fnmatch
import hashlib
import json
import os
import select
import signal
import stat
import struct
import subprocess
import time
import zlib
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    Message = dict[str, Any]

GROWING = (".log", ".jsonl")
"""Files with these endings are only ever appended to."""
_COPIED_KINDS = (stat.S_IFREG, stat.S_IFLNK)
_SIZES = struct.Struct("!II")
_CHUNK_BYTES = 1 << 20
_TAIL_BYTES = 1024
_GRACE_S = 10
_COARSEST_CLOCK_S = 2


def raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def readable(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


class FramedPipes:
    """Messages over a pair of pipes. Each is a JSON object with a block of bytes."""

    def __init__(self, incoming: "IO[bytes]", outgoing: "IO[bytes]") -> None:
        self.incoming, self._outgoing = incoming, outgoing

    def send(self, message: "Message", data: bytes = b"") -> None:
        """Raises EOFError if the other end is gone, as `receive` does."""
        head, packed = json.dumps(message).encode(), zlib.compress(data, 1)
        try:
            self._outgoing.write(_SIZES.pack(len(head), len(packed)) + head + packed)
            self._outgoing.flush()
        except OSError:
            raise EOFError from None

    def receive(self) -> "tuple[Message, bytes]":
        head_size, data_size = _SIZES.unpack(self._read(_SIZES.size))
        return json.loads(self._read(head_size).decode()), zlib.decompress(self._read(data_size))

    def _read(self, size: int) -> bytes:
        data = self.incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data


def is_selected(name: str, only: "Sequence[str]", skip: "Sequence[str]") -> bool:
    """Return whether a path, or a folder above it, matches `only` if given, and not `skip`."""
    return not _matches(name, skip) and (not only or _matches(name, only))


def _matches(name: str, patterns: "Sequence[str]") -> bool:
    return any(fnmatch.fnmatchcase(name + "/", pattern.rstrip("/") + "/*") for pattern in patterns)


def listing(
    root: bytes, only: "Sequence[str]" = (), skip: "Sequence[str]" = (), inside: str = ""
) -> "Iterator[tuple[str, os.stat_result]]":
    """Yield the selected files and links under `root`, by their relative paths."""
    try:
        entries = sorted(os.listdir(os.path.join(root, raw(inside))))
    except (FileNotFoundError, NotADirectoryError):
        return
    tops = [pattern.partition("/")[0] for pattern in only]
    for entry in entries:
        name = inside + readable(entry)
        if not is_selected(name, tops, skip):
            continue
        try:
            info = os.lstat(os.path.join(root, raw(name)))
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(info.st_mode):
            yield from listing(root, only, skip, name + "/")
        elif stat.S_IFMT(info.st_mode) in _COPIED_KINDS and is_selected(name, only, ()):
            yield name, info


def fingerprint(path: bytes) -> str:
    """Return a text that is equal for two files with the same contents and executable bit."""
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return "link " + readable(os.readlink(path))
    digest = hashlib.sha256(b"x" if mode & 0o100 else b"-")
    with open(path, "rb", buffering=0) as file:
        for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""):
            digest.update(chunk)
    return digest.hexdigest()[:32]


def tail_checksum(path: bytes, size: int) -> int:
    """Return a checksum of the bytes just before `size`, to tell whether a log was replaced."""
    with open(path, "rb", buffering=0) as file:
        start = file.seek(max(size - _TAIL_BYTES, 0))
        return zlib.crc32(file.read(size - start))


def send_file(channel: FramedPipes, path: bytes, name: str, start: "int | None" = None) -> None:
    """Send a file whole, or only what follows `start`. `store_file` is the other end."""
    if os.path.islink(path):
        channel.send({"file": name, "link": readable(os.readlink(path))})
        return
    with open(path, "rb", buffering=0) as file:
        info = os.fstat(file.fileno())
        # A file that was just written may change again without getting a later time.
        recent = abs(time.time() - info.st_mtime) < _COARSEST_CLOCK_S
        time_ns = info.st_mtime_ns - 1000 if recent else info.st_mtime_ns
        header = {"file": name, "start": start, "mode": info.st_mode & 0o777, "time_ns": time_ns}
        left, last = info.st_size - file.seek(start or 0), False
        while not last:
            chunk = file.read(min(left, _CHUNK_BYTES))
            left -= len(chunk)
            last = not (left and chunk)
            channel.send(dict(header, last=last), chunk)


def store_file(channel: FramedPipes, root: bytes, header: "Message", data: bytes) -> None:
    """Store the file whose first message has arrived. A whole file is renamed into place."""
    path = os.path.join(root, raw(header["file"]))
    _make_way(root, header["file"])
    aside = os.path.join(os.path.dirname(path), raw("." + os.urandom(6).hex() + ".tmp"))
    in_place = header.get("start") is not None
    try:
        if "link" in header:
            os.symlink(raw(header["link"]), aside)
        else:
            flags, mode = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, header["mode"] & 0o777 | 0o600
            with open(os.open(path if in_place else aside, flags, mode), "wb") as file:
                file.seek(header["start"] or 0)
                file.write(data)
                while not header["last"]:
                    header, data = channel.receive()
                    file.write(data)
            os.utime(path if in_place else aside, ns=(header["time_ns"], header["time_ns"]))
        if not in_place:
            os.replace(aside, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(aside)


def _make_way(root: bytes, name: str) -> None:
    """Make the folders above a file. Refuse a path that would lead out of `root`."""
    parts = raw(name).split(b"/")
    if {b"", b".", b".."}.intersection(parts):
        raise PermissionError(0, "not a path inside the folder", name)
    os.makedirs(root, exist_ok=True)
    for depth in range(1, len(parts)):
        folder = os.path.join(root, *parts[:depth])
        if os.path.islink(folder):
            raise PermissionError(0, "a link stands in the place of one of its folders", name)
        with suppress(FileExistsError):
            os.mkdir(folder)


def remove_file(root: bytes, name: str) -> None:
    """Remove a file, and the folders under `root` that this leaves empty."""
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(root, raw(name)))
    with suppress(OSError):
        while "/" in name:
            name = name.rpartition("/")[0]
            os.rmdir(os.path.join(root, raw(name)))


def _update_ledger(path: bytes, root: bytes, offered: "Message", spare: "Sequence[str]") -> None:
    """Remove the files that were sent before and are no longer offered. Others are not ours."""
    before = set()
    with suppress(FileNotFoundError, ValueError), open(path) as file:
        before = set(json.load(file)["files"])
    now = set(offered) | {name for name in before if _matches(name, spare)}
    for name in before - now:
        remove_file(root, name)
    if now != before:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        aside = path + raw("." + os.urandom(6).hex())
        with open(aside, "w") as file:
            json.dump({"format": "sent-files/1", "files": sorted(now)}, file)
        os.replace(aside, path)


def _receive_files(channel: FramedPipes, request: "Message", _: bytes) -> "Message":
    """Ask for the offered files that differ here, and store them."""
    root, offered = raw(request["root"]), request["files"]
    os.makedirs(root, exist_ok=True)
    if request["ledger"]:
        _update_ledger(raw(request["ledger"]), root, offered, request["spare"])
    wanted = []
    for name, theirs in offered.items():
        path = os.path.join(root, raw(name))
        if not (os.path.isfile(path) or os.path.islink(path)) or fingerprint(path) != theirs:
            wanted.append(name)
    channel.send({"wanted": wanted})
    failure = None
    header, data = channel.receive()
    while "file" in header:
        try:
            if failure is None:
                store_file(channel, root, header, data)
        except OSError as error:  # The sender is not listening until it has sent everything.
            failure = error
        header, data = channel.receive()
    if failure:
        raise failure
    return {}


def _send_files(channel: FramedPipes, request: "Message", _: bytes) -> "Message":
    """Send the files that the other end lacks, and name those that it alone has."""
    root, theirs = raw(request["root"]), request["have"]
    for name, info in listing(root, request["only"], request["skip"]):
        path, start = os.path.join(root, raw(name)), None
        size, time_ns, checksum = theirs.pop(name, (0, None, 0))
        if (size, time_ns) == (info.st_size, info.st_mtime_ns):
            continue
        with suppress(FileNotFoundError):
            growing = name.endswith(GROWING) and stat.S_ISREG(info.st_mode)
            if growing and size <= info.st_size and tail_checksum(path, size) == checksum:
                start = size
            send_file(channel, path, name, start)
    return {"found": os.path.isdir(root), "gone": list(theirs)}


def _look(channel: FramedPipes, request: "Message", _: bytes) -> "Message":
    """Return some variables, and the paths that some paths lead to."""
    names = [name for name in request["variables"] if raw(name) in os.environb]
    return {
        "variables": {name: readable(os.environb[raw(name)]) for name in names},
        "paths": [readable(os.path.realpath(raw(path))) for path in request["paths"]],
    }


def _make_folders(channel: FramedPipes, request: "Message", _: bytes) -> "Message":
    os.makedirs(raw(request["private"]), 0o700, exist_ok=True)
    for path in request["paths"]:
        os.makedirs(raw(path), exist_ok=True)
    return {}


def _run(channel: FramedPipes, request: "Message", data: bytes) -> "Message":
    """Run a command and relay its output. It is interrupted if the other end goes away."""
    env = dict(os.environb)
    env.update((raw(name), raw(value)) for name, value in request["env"].items())
    process = subprocess.Popen(
        [raw(word) for word in request["argv"]],
        cwd=raw(request["cwd"]) or None,
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    with process:
        try:
            _relay(channel, process, data)
        finally:
            for number in (signal.SIGINT, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_GRACE_S)
    return {"status": process.returncode}


def _relay(channel: FramedPipes, process: Any, data: bytes) -> None:
    outputs = {process.stdout.fileno(): 1, process.stderr.fileno(): 2}
    requests, unsent = channel.incoming.fileno(), memoryview(data)
    while outputs:
        if not unsent:
            process.stdin.close()
        # Its end is noted first, since a daemon that it started may keep the pipes open.
        ended = process.poll() is not None
        inputs = [process.stdin] if unsent else []
        ready, free, _ = select.select([requests, *outputs], inputs, [], 0 if ended else 1)
        if requests in ready:
            raise EOFError
        if ended and not ready:
            return
        if free:
            try:
                unsent = unsent[os.write(process.stdin.fileno(), unsent[: select.PIPE_BUF]) :]
            except BrokenPipeError:
                unsent = unsent[:0]
        for descriptor in ready:
            chunk = os.read(descriptor, _CHUNK_BYTES)
            if chunk:
                channel.send({"output": outputs[descriptor]}, chunk)
            else:
                del outputs[descriptor]
    process.stdin.close()
    process.wait()


def serve(channel: FramedPipes) -> None:
    """Answer requests until the other end goes away."""
    actions: dict[str, Callable[[FramedPipes, Message, bytes], Message]] = {}
    actions.update(push=_receive_files, pull=_send_files, look=_look, make=_make_folders, run=_run)
    with suppress(EOFError):
        channel.send({"home": readable(os.path.expanduser(b"~"))})
        while True:
            request, data = channel.receive()
            try:
                channel.send(actions[request["action"]](channel, request, data))
            except OSError as error:
                place = os.fsdecode(error.filename) + ": " if error.filename else ""
                channel.send({"error": place + str(error.strerror or error)})
