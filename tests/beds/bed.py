import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent


def wait_until(condition, timeout_s=90):
    """Return the condition's first true value."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.3, 0.3)
    return value


def unavailable(reason):
    """Skip on a user's machine. CI installs every bed, so there the test fails."""
    (pytest.fail if os.environ.get("MESHWRIGHT_REQUIRE_BEDS") else pytest.skip)(reason)


def marked_processes(mark):
    """Return the command line, by id, of each process whose environment holds `mark`."""
    found = {}
    for entry in Path("/proc").iterdir():
        with suppress(OSError):
            if entry.name.isdecimal() and mark.encode() in (entry / "environ").read_bytes():
                found[int(entry.name)] = (entry / "cmdline").read_bytes().replace(b"\0", b" ")
    return found


class _Process(subprocess.Popen):
    def __exit__(self, kind, *rest):
        if kind:  # A test that has failed must not wait for its job.
            self.bed.send_signal(self, signal.SIGKILL)
        super().__exit__(kind, *rest)


class Bed:
    """This machine. Subclasses add a scheduler, and perhaps a namespace to enter."""

    cluster = {"backend": "local"}  # noqa: RUF012
    """The recipe's `cluster` keys that reach this bed."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "MESHWRIGHT_PRIVATE_DIR": str(folder / "private"),
            "MESHWRIGHT_LEASE_DIR": str(folder / "leases"),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }

    def command(self, argv, cwd):
        return [str(word) for word in argv]

    def popen(self, *argv, cwd=None, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "PBS_"))}
        cwd = cwd or self.folder
        env = inherited | self.env | (env or {})
        process = _Process(self.command(argv, cwd), cwd=cwd, env=env, **options)
        process.bed = self
        return process

    def run(self, *argv, check=False, **options):
        with self.popen(*argv, stdin=subprocess.DEVNULL, **options) as process:
            out, err = process.communicate()
        assert not (check and process.returncode), err
        return subprocess.CompletedProcess(argv, process.returncode, out, err)

    def mw(self, *args, **options):
        done = self.run(sys.executable, "-m", "meshwright", *args, **options)
        assert "meshwright/cli/" not in str(done.stderr), done.stderr
        return done

    def start_mw(self, *args, **options):
        return self.popen(sys.executable, "-m", "meshwright", *args, **options)

    def send_signal(self, process, number):
        """Signal the command that `popen` started."""
        process.send_signal(number)

    def status(self, run):
        return json.loads(self.mw("status", run, "--json", check=True).stdout)

    def wait_for_end(self, run):
        def ended():
            status = self.status(run)
            return status if status["state"] not in ("queued", "running", "unknown") else None

        wait_until(lambda: list(Path(run).glob("submissions/*/outcome.json")) or ended())
        return wait_until(ended)

    def close(self):
        pass


class NamespaceBed(Bed):
    """A network with only loopback, and processes that all end with the bed."""

    def __init__(self, folder):
        super().__init__(folder)
        isolate = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        try:
            subprocess.run([*isolate, "ip", "link"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            unavailable("needs root, unshare and ip, for a network namespace")
        hosts = folder / "hosts"
        nodes = "".join(f"127.0.0.{2 + n} n{n}\n" for n in range(1, 9))
        hosts.write_text(f"127.0.0.1 localhost\n127.0.0.2 {os.uname().nodename}\n{nodes}")
        # glibc resolves nothing unless an interface has an address other than 127.0.0.1. As the
        # namespace's first process, the shell reaps orphans until our pipe to it closes.
        script = """
            ip link set lo up && ip address add 127.0.0.2/8 dev lo &&
            mount --bind "$0" /etc/hosts && echo up && cat; exit
        """
        self._holder = subprocess.Popen(
            [*isolate, "bash", "-c", script, hosts], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"up\n"
        self._first = _child_of(self._holder.pid)

    def command(self, argv, cwd):
        enter = ["nsenter", f"--target={self._first}", "--net", "--mount", "--pid", f"--wdns={cwd}"]
        return [*enter, *map(str, argv)]

    def send_signal(self, process, number):
        if process.poll() is None:
            os.kill(wait_until(lambda: _child_of(process.pid)), number)

    def close(self):
        self._holder.communicate()


def _child_of(pid):
    for entry in Path("/proc").iterdir():
        with suppress(OSError):
            if entry.name.isdecimal() and f"\nPPid:\t{pid}\n" in (entry / "status").read_text():
                return int(entry.name)
    return None
