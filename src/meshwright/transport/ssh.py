"""The system's `ssh` as a transport, with one shared connection for each host.

The user's own configuration applies, and so do their jump hosts, agents and one-time codes. Only
`_log_in` ever authenticates. Every session after it goes through the shared connection.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.base.files import private_temporary_folder
from meshwright.transport.session import Transport, Unreachable, last_words

_KEEP_OPEN = "4h"
_LONG_SESSIONS = 5
"""sshd allows ten sessions on a connection by default. The rest are left for brief commands."""
_NOT_A_TERMINAL = ("-T", "-oRemoteCommand=none", "-oClearAllForwardings=yes")
# A jump host's ssh stays in our process group, and must outlast the terminal's signals.
_SHIELDED = ("sh", "-c", 'trap "" INT HUP TSTP; exec "$@"', "sh")
_RETRY_AFTER_S = 300
_refusals: dict[Path, tuple[float, Unreachable]] = {}
"""When logins were refused, and why. Sites ban those who keep failing, so we wait."""


class Ssh(Transport):
    """A host of the user's ssh configuration. Without `ask`, a login never prompts."""

    def __init__(self, host: str, *, ask: bool = True) -> None:
        self.name, self._ask = host, ask

    @contextmanager
    def shell(self) -> Iterator[list[str]]:
        if not self.is_open():
            with self._files.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Commands that start together share one login.
                if not self.is_open():
                    self._log_in()
        # If the shared connection refuses a session, ssh would log in anew. This proxy stops it.
        alone = ("-oControlMaster=no", "-oProxyCommand=false", "-oLogLevel=ERROR")
        yield [*self._command(*_NOT_A_TERMINAL, *alone), "sh"]

    def is_busy(self, printed: str) -> bool:
        return "Session open refused by peer" in printed

    @contextmanager
    def long_session(self) -> Iterator[bool]:
        for number in range(_LONG_SESSIONS):
            with self._files.with_suffix(f".{number}").open("w") as slot:
                try:
                    fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield True
                return
        yield False

    def is_open(self) -> bool:
        """Return whether the shared connection is up, so that a session needs no login."""
        return shutil.which("ssh") is not None and self._control("check")

    def close(self) -> bool:
        """End the shared connection, and return whether there was one."""
        return self._control("exit")

    def _control(self, order: str) -> bool:
        command = self._command("-O", order)
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True
        )
        return not done.returncode

    @cached_property
    def _settings(self) -> dict[str, str]:
        """What the user's configuration says about the host."""
        try:
            done = subprocess.run(
                ["ssh", "-G", "--", self.name], stdin=subprocess.DEVNULL, capture_output=True
            )
        except FileNotFoundError:
            raise Unreachable("`ssh` is not on PATH", remedy="Install OpenSSH's client.") from None
        if done.returncode:
            raise InputError(f"ssh refuses {self.name!r}: {last_words(os.fsdecode(done.stderr))}")
        return dict(line.partition(" ")[::2] for line in os.fsdecode(done.stdout).splitlines())

    @cached_property
    def _files(self) -> Path:
        """The path of our socket, and the stem of our locks.

        macOS allows a socket's path 104 bytes, of which ssh needs 17 and its TMPDIR takes 49.
        """
        keys = ("user", "hostname", "port", "proxyjump", "proxycommand", "userknownhostsfile")
        route = ascii([self._settings.get(key) for key in keys])
        folder = private_temporary_folder("ssh", Path("/tmp"))
        return folder / hashlib.sha256(route.encode()).hexdigest()[:16]

    def _command(self, *options: str) -> list[str]:
        # Users who share connections already may be logged in, and then need no new code.
        socket = [] if "controlpath" in self._settings else [f"-oControlPath={self._files}"]
        return ["ssh", *socket, *options, "--", self.name]

    def _log_in(self) -> None:
        asking = self._ask and _can_ask()
        refused_at, refusal = _refusals.get(self._files, (0.0, None))
        if refusal and not asking and time.monotonic() < refused_at + _RETRY_AFTER_S:
            raise refusal
        # At the level INFO, ssh says so if the user's configuration makes it accept a new key.
        options = [*_NOT_A_TERMINAL, "-fN", "-oControlMaster=auto", "-oLogLevel=INFO"]
        unset = {"controlpersist": "no", "serveraliveinterval": "0", "connecttimeout": "none"}
        ours = {"controlpersist": _KEEP_OPEN, "serveraliveinterval": "15", "connecttimeout": "30"}
        options += [f"-o{k}={v}" for k, v in ours.items() if self._settings.get(k) == unset[k]]
        # A site's banner may explain its prompts. A pipe, unlike a terminal or a file, would be
        # held open by the connection long after we have ended.
        shown = asking and os.isatty(2)
        with tempfile.TemporaryFile() as errors:
            done = subprocess.run(
                [*_SHIELDED, *self._command(*options, *([] if asking else ["-oBatchMode=yes"]))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if shown else errors,
                # A jump host's ssh ignores BatchMode, so it must find nowhere to ask.
                env=None if asking else os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=not asking,
            )
            errors.seek(0)
            printed = errors.read().decode(errors="replace")
        if done.returncode:
            raise self._failure(printed, asking)
        with suppress(OSError):
            sys.stderr.writelines(f"{x}\n" for x in printed.splitlines() if "Warning: " in x)

    def _failure(self, printed: str, asked: bool) -> Unreachable:
        host = self.name
        if "Host key verification failed" in printed:
            changed = "HAS CHANGED" in printed
            return Unreachable(
                f"the host key of {host} {'has changed' if changed else 'is not known yet'}",
                remedy=f"Run `ssh {host}` at a terminal, and check the key with the site.",
            )
        denial = next((x.strip() for x in printed.splitlines() if "Permission denied" in x), "")
        if not denial:
            reason = last_words(printed) if printed else "ssh failed"
            return Unreachable(f"cannot reach {host}: {reason}", remedy=f"Try `ssh {host}`.")
        error = Unreachable(f"the login was refused: {denial}", remedy=f"Try `ssh {host}`.")
        if not asked and ("keyboard-interactive" in denial or "password" in denial):
            error = Unreachable(
                f"logging in to {host} needs a code or a password, and there is no terminal to ask",
                remedy=f"Run `mw connect {host}` at a terminal. Later commands share that login.",
            )
        _refusals[self._files] = time.monotonic(), error
        return error


def _can_ask() -> bool:
    """Return whether ssh has a terminal to prompt at, or a program that the user named for it."""
    if os.environ.get("SSH_ASKPASS") and os.environ.get("SSH_ASKPASS_REQUIRE") == "force":
        return True
    for descriptor in (0, 2):
        with suppress(OSError):
            if os.tcgetpgrp(descriptor) == os.getpgrp():
                return True
    return False
