"""A far side, and calling an action of `meshwright.far_side` on it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from meshwright.backends.interface import Outage, QueueFull, Refused
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.remote.far_python import NOT_INSTALLED, after_setup, version_folder
from meshwright.transport.session import FarSession, connect, last_words
from meshwright.transport.ssh import Ssh

Notice = Callable[[str], None]
ERRORS = (InputError, Outage, QueueFull, Refused, MeshwrightError)
"""The kinds of error that keep their type on the way here. The first that matches is taken."""


@dataclass(frozen=True)
class RemoteHost:
    """What `cluster.ssh` and `cluster.remote` say."""

    name: str
    folder: str
    python: str
    setup: tuple[str, ...]

    @contextmanager
    def session(self, *, ask: bool = True) -> Iterator[FarSession]:
        """Open a session, and log in if need be. Without `ask`, the login never prompts."""
        with connect(Ssh(self.name, ask=ask)) as far:
            yield far

    def call(
        self,
        far: FarSession,
        action: str,
        arguments: Mapping[str, Any],
        *,
        notice: Notice = lambda _: None,
        paths: Mapping[str, str] | None = None,
        on_runs: Callable[[list[str]], None] = lambda _: None,
    ) -> Any:
        """Return an action's result, or raise its error. meshwright is installed if it is missing.

        `paths` maps far folders to their copies here, in all that comes back. `on_runs` gets the
        ids of the runs that a sweep is about to start.
        """
        pending, last = bytearray(), {}

        def take(descriptor: int, data: bytes) -> None:
            if descriptor != 1:
                return
            *lines, pending[:] = (pending + data).split(b"\n")
            for line in lines:
                event = json.loads(translated(line.decode(), paths or {}))
                if "notice" in event:
                    notice(event["notice"])
                elif "runs" in event:
                    on_runs(event["runs"])
                else:
                    last.update(event)

        folder = far.absolute(self.folder)
        version = version_folder(folder, self.python, self.setup)
        argv = after_setup(self.setup, _START, version)
        request = json.dumps({"action": action, "python": self.python, "arguments": arguments})
        done = far.run(argv, stdin=request.encode(), on_output=take)
        if done.status == NOT_INSTALLED:
            from meshwright.remote.install import install

            install(far, folder, self.python, self.setup, notice)
            done = far.run(argv, stdin=request.encode(), on_output=take)
        if error := last.get("error"):
            kind = next(kind for kind in ERRORS if kind.__name__ == error["kind"])
            raise kind(error["message"], remedy=error["remedy"])
        if "result" not in last:
            printed = last_words(done.stderr.decode(errors="replace"), lines=6)
            raise Outage(f"meshwright on {self.name} ended with status {done.status}: {printed}")
        return last["result"]


_START = f"""\
[ -e "$1/ready" ] && [ -x "$1/bin/python" ] || exit {NOT_INSTALLED}
exec "$1/bin/python" -P -m meshwright.far_side"""


def translated(json_text: str, paths: Mapping[str, str]) -> str:
    """Return JSON in which each of some folders' paths is replaced by another."""
    for old, new in paths.items():
        json_text = json_text.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
    return json_text
