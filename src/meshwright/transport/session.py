"""A session with another machine: one child process, over which any number of requests travel.

The only command that a transport runs there is `sh`. Paths, arguments and variables all travel on
its standard input, so no login shell parses them and no process list on the way shows them.
"""

import os
import select
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from meshwright.base.errors import MeshwrightError
from meshwright.transport import responder
from meshwright.transport.responder import FramedPipes

_READY = b"\0meshwright is listening\0"
_START_S = 60
_SERVED = 86
"""The exit status that says that a Python has answered, so that no other one is to be tried."""
_BOOT = f"""\
import os, sys
assert sys.version_info >= (3, 6)
incoming, outgoing = open(3, "rb"), open(4, "wb")
outgoing.write({_READY!r}); outgoing.flush()
try:
    exec(incoming.read(int(incoming.readline())))
    serve(FramedPipes(incoming, outgoing))
except BaseException:
    sys.excepthook(*sys.exc_info())
os._exit({_SERVED})
"""
_FIND_PYTHON = f"""\
PATH=$PATH:$1 boot={shlex.quote(_BOOT)}
for python in python3 /usr/bin/python3 /usr/libexec/platform-python python; do
  command -v $python >/dev/null || continue
  $python -I -S -c "$boot"
  status=$?
  [ $status = {_SERVED} ] || [ $status -gt 128 ] && exit {_SERVED}
done
echo 'there is no Python 3.6 or later' >&2
"""
# A login shell sets up the scheduler's commands and modules. Its scripts get neither of our pipes,
# and we go on without them if they replace the shell. `sh` has read this whole block before any
# more is sent.
_SCRIPT = f"""{{
start={shlex.quote(_FIND_PYTHON)}
exec 3<&0 4>&1 </dev/null >/dev/null
bash -lc "$start" meshwright "$PATH"
[ $? = {_SERVED} ] || sh -c "$start" meshwright "$PATH"
exit
}}
"""


class Unreachable(MeshwrightError):
    """The other machine could not be reached, or the connection was lost during a request."""


class Transport:
    """A way to start `sh` on another machine."""

    name: str
    """What messages call the machine."""

    def shell(self) -> AbstractContextManager[list[str]]:
        """Give the block a command that runs `sh` there, with our standard input and output."""
        raise NotImplementedError

    def is_busy(self, printed: str) -> bool:
        """Return whether a failed command's errors say that it will work in a moment."""
        return False

    def long_session(self) -> AbstractContextManager[bool]:
        """Tell the block whether it may keep an idle session open without shutting others out."""
        return nullcontext(True)


@dataclass(frozen=True)
class FinishedCommand:
    status: int
    stdout: bytes
    stderr: bytes


class FarSession:
    """An open session. Every method raises Unreachable once the connection is lost."""

    def __init__(self, name: str, channel: FramedPipes) -> None:
        self.name, self.channel = name, channel
        self.home: str = channel.receive()[0]["home"]

    def absolute(self, path: str) -> str:
        """Return a path there, given one that may be relative to the user's home."""
        inside = "" if path == "~" else path.removeprefix("~/")
        return os.path.normpath(Path(self.home, inside))

    def real_path(self, path: str) -> str:
        """Like `absolute`, with the links on the way followed."""
        with self.request({"action": "look", "variables": [], "paths": [self.absolute(path)]}):
            return str(self.reply()[0]["paths"][0])

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        """Return those of some variables that a login shell has there."""
        with self.request({"action": "look", "variables": names, "paths": []}):
            return dict(self.reply()[0]["variables"])

    def make_folders(self, paths: Sequence[str], private: str) -> None:
        """Make folders inside `private`, which is made first, for this user alone."""
        with self.request({"action": "make", "paths": paths, "private": private}):
            self.reply()

    @contextmanager
    def request(self, message: dict[str, Any], data: bytes = b"") -> Iterator[None]:
        """Send a request. The block reads its replies, and may send more on `channel`."""
        try:
            self.channel.send(message, data)
            yield
        except EOFError:
            raise Unreachable(f"the connection to {self.name} was lost") from None

    def reply(self) -> tuple[dict[str, Any], bytes]:
        message, data = self.channel.receive()
        if "error" in message:
            raise MeshwrightError(f"on {self.name}: {message['error']}")
        return message, data

    def run(
        self,
        argv: Sequence[str],
        *,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        on_output: Callable[[int, bytes], None] | None = None,
    ) -> FinishedCommand:
        """Run a command there. `on_output` gets descriptors 1 and 2 as they are written."""
        output = {1: bytearray(), 2: bytearray()}
        message = {"action": "run", "argv": list(argv), "cwd": cwd, "env": dict(env or {})}
        with self.request(message, stdin):
            message, data = self.reply()
            while "output" in message:
                descriptor: Any = message["output"]
                output[descriptor] += data
                if on_output:
                    on_output(descriptor, data)
                message, data = self.reply()
        status: Any = message["status"]
        return FinishedCommand(status, bytes(output[1]), bytes(output[2]))


@contextmanager
def connect(transport: Transport) -> Iterator[FarSession]:
    """Open a session. The far side needs `sh` and Python 3.6, and keeps no process afterwards."""
    deadline = time.monotonic() + _START_S
    with transport.shell() as argv:
        while True:
            with tempfile.TemporaryFile() as errors:
                with _started(argv, errors) as process:
                    if session := _greeted(transport.name, process, deadline):
                        yield session
                        return
                errors.seek(0)
                printed = errors.read().decode(errors="replace")
            if time.monotonic() > deadline:
                printed += f"\nthere was no answer within {_START_S} s"
            elif transport.is_busy(printed):
                time.sleep(0.2)
                continue
            raise Unreachable(f"cannot reach {transport.name}: {last_words(printed)}")


def last_words(printed: str, lines: int = 2) -> str:
    """Return the end of a failed command's output, on one line."""
    kept = [line.strip() for line in printed.splitlines() if line.strip()]
    return "; ".join(kept[-lines:]) or "the connection was closed"


@contextmanager
def _started(argv: list[str], errors: IO[bytes]) -> Iterator["subprocess.Popen[bytes]"]:
    # In a session of its own, it outlives a Ctrl-C for long enough to close properly.
    process = subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
    )
    try:
        yield process
    finally:
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()
        try:
            process.wait(2)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _greeted(name: str, process: Any, deadline: float) -> FarSession | None:
    """Start the responder, skipping whatever login scripts print. Return None if it fails."""
    with suppress(EOFError, BrokenPipeError):
        process.stdin.write(_SCRIPT.encode())
        process.stdin.flush()
        seen = b""
        while not seen.endswith(_READY):
            if not select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
                return None
            if not (chunk := os.read(process.stdout.fileno(), 65536)):
                return None
            seen = seen[-len(_READY) :] + chunk
        source = Path(responder.__file__).read_bytes()
        process.stdin.write(b"%d\n%s" % (len(source), source))
        process.stdin.flush()
        return FarSession(name, FramedPipes(process.stdout, process.stdin))
    return None
