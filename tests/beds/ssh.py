"""A real sshd in front of real Slurm, and a laptop that shares no file with either."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pydantic

import meshwright
from beds.bed import marked_processes, unavailable, wait_until
from beds.jobs import Project
from beds.slurm import SlurmBed

USER, UID = "visitor", 4242
UNTIL_TOLD = 'echo before; touch "$MESHWRIGHT_RUN_DIR/up.0"; '
UNTIL_TOLD += 'until [ -e "$MESHWRIGHT_RUN_DIR/go" ]; do sleep 0.1; done; echo after'
PLAIN_MACHINE = {"backend": "local"}
_TOOLS = ("sshd", "ssh", "oathtool", "tcsh")
_CODE_SECRET = "3132333435363738393031323334353637383930"
_NOT_THERE = ("click", "meshwright", "pip")
"""Packages that the far side's Python lacks."""


def _closed_part(path):
    """Return the outermost folder above a path that other users cannot enter, else the path."""
    return next((x for x in reversed(path.parents) if not x.stat().st_mode & 0o001), path)


class SshBed(SlurmBed):
    """`mw` runs on the laptop, and `run` on the cluster, as root.

    The host `site` lies behind a jump host and wants a one-time code. `box` is the same machine,
    and wants only a key. The user there has another id, tcsh, and login scripts that print.
    """

    cluster = {"backend": "slurm", "ssh": "box"}  # noqa: RUF012
    user = USER

    def __init__(self, folder):
        if not all(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in _TOOLS):
            unavailable("needs Debian's openssh-server libpam-oath oathtool tcsh")
        own = (Path(f"/usr/bin/python3.{sys.version_info.minor}"), Path(sys.executable).resolve())
        self.python = next((x for x in own if x.exists() and _closed_part(x) == x), None)
        if not self.python:
            unavailable("needs a Python of this version that every user can run")
        folder.chmod(0o755)
        self.home, self.laptop = folder / "home", folder / "laptop"
        hidden = {self.laptop, Path(meshwright.__file__).parents[2], Path(sys.prefix)}
        hidden = sorted({_closed_part(x) for x in hidden if not self.python.is_relative_to(x)})
        covers = [f"mkdir -p {x} && mount -t tmpfs -o mode=755 hidden {x}" for x in hidden]
        # The recipes of shared tests name our Python by its path.
        link = f"mkdir -p {Path(sys.executable).parent} && ln -s {self.python} {sys.executable}"
        self.node_setup = " && ".join([*covers, f"{{ [ -e {sys.executable} ] || {link}; }}"])
        super().__init__(folder)
        start = f"hostname n1 && {self.node_setup} && mount -t tmpfs run /run && mkdir /run/sshd"
        start += f" && mount --bind {folder}/pam /etc/pam.d"
        start += f" && exec /usr/sbin/sshd -f {folder}/sshd_config -E {folder}/sshd.log"
        self.run("unshare", "-um", "sh", "-c", start, check=True)
        wait_until(lambda: self._log().count("Server listening") == 2)

    def _configure(self):
        super()._configure()
        folder = self.folder
        for name in ("pam", "packages", "private", "leases", "laptop/bin", "home/bin"):
            (folder / name).mkdir(parents=True)
        (folder / "passwd").write_text(
            "root:x:0:0::/root:/bin/sh\nsshd:x:990:65534::/run/sshd:/bin/false\n"
            f"{USER}:x:{UID}:65534::{self.home}:{shutil.which('tcsh')}\n"
        )
        self._configure_login()
        self._configure_laptop()
        packages = self._furnish_home()
        owned = [self.home, folder / "private", folder / "leases"]
        subprocess.run(["chown", "-hR", f"{UID}:65534", *owned], check=True)
        mounts = f"mount --bind {folder}/passwd /etc/passwd"
        mounts += f" && mount --bind -o ro {packages} {folder}/packages"
        mounts += ' && mkdir -pm 700 "$0" && mount -t tmpfs -o mode=700 sockets "$0"'
        self.run("sh", "-c", mounts, "/tmp/meshwright-ssh-0", check=True)

    def _configure_login(self):
        folder = self.folder
        for key in (folder / "host_key", self.laptop / "key"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(self.laptop / "key.pub", folder / "authorized_keys")
        (folder / "codes").touch(0o600)
        (folder / "codes").write_text(f"HOTP {USER} - {_CODE_SECRET}\n")
        (folder / "pam/sshd").write_text(
            f"auth required pam_oath.so usersfile={folder}/codes window=5\n"
            "account required pam_permit.so\nsession required pam_permit.so\n"
        )
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:2201\nListenAddress 127.0.0.1:2202\nPidFile none\n"
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/authorized_keys\n"
            "UsePAM yes\nStrictModes no\nPasswordAuthentication no\n"
            "AuthenticationMethods publickey\nMatch LocalPort 2202\n"
            "AuthenticationMethods publickey,keyboard-interactive\n"
        )

    def _configure_laptop(self):
        laptop, host_key = self.laptop, (self.folder / "host_key.pub").read_text()
        (laptop / "known_hosts").write_text(f"[127.0.0.1]:2201,[127.0.0.1]:2202 {host_key}")
        (laptop / "config").write_text(
            "Host site\nPort 2202\nProxyJump box\n"
            f"Host stranger\nUserKnownHostsFile {laptop}/no_hosts\n"
            f"Host *\nHostName 127.0.0.1\nPort 2201\nUser {USER}\nIdentityFile {laptop}/key\n"
            f"IdentityAgent none\nUserKnownHostsFile {laptop}/known_hosts\n"
            "GlobalKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"
        )
        ssh = f'{shutil.which("ssh")} -F {laptop}/config "$@"'
        # With CUT_AFTER_BYTES, a session breaks once we have sent that much.
        cut = f'stdbuf -o0 head -c "$CUT_AFTER_BYTES" | {ssh}'
        choice = f'case "$CUT_AFTER_BYTES:$*" in [0-9]*" sh") {cut};; *) exec {ssh};; esac'
        script(laptop / "bin/ssh", choice)
        (laptop / "asked").touch()
        code = f'oathtool --counter "$(wc -l <{laptop}/asked)" {_CODE_SECRET}'
        script(laptop / "bin/askpass", f'{code}; echo "$1" >>{laptop}/asked')
        self.answering = {"SSH_ASKPASS": f"{laptop}/bin/askpass", "SSH_ASKPASS_REQUIRE": "force"}

    def _furnish_home(self):
        """Give the far user most of our packages, as if they had installed them."""
        packages = Path(pydantic.__file__).parents[1]
        theirs = self.home / f".local/lib/python3.{sys.version_info.minor}/site-packages"
        theirs.mkdir(parents=True)
        for name in (path.name for path in packages.iterdir()):
            if name.partition("-")[0] not in _NOT_THERE and not name.endswith(".pth"):
                (theirs / name).symlink_to(self.folder / "packages" / name)
        (self.home / "bin/python3").symlink_to(self.python)
        (self.home / ".cshrc").write_text("echo 'Welcome! Maintenance is on Tuesday.'\n")
        self.export({})
        return packages

    def export(self, variables):
        """Set the far user's login environment."""
        shared = {name: value for name, value in self.env.items() if name != "PATH"}
        every = shared | {"PATH": f"{self.home}/bin:/usr/bin:/bin", "PIP_NO_INDEX": "1"} | variables
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in every.items()]
        (self.home / ".profile").write_text("".join(["echo Your quota is at 99%\n", *lines]))

    def on_laptop(self, *argv, env=None, **options):
        """Return the arguments of `run` for a command that sees no file of the cluster."""
        hide = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs hidden "$0" && exec "$@"', self.home]
        own = {
            "PATH": f"{self.laptop}/bin:{self.env['PATH']}",
            "HOME": str(self.laptop),
            "XDG_STATE_HOME": str(self.laptop / "state"),
            "MESHWRIGHT_PRIVATE_DIR": str(self.laptop / "private"),
            "SLURM_CONF": "/dev/null",
            "SSH_ASKPASS": "",
        }
        return [*hide, *argv], options | {"env": own | (env or {})}

    def mw(self, *args, **options):
        argv, options = self.on_laptop(sys.executable, "-m", "meshwright", *args, **options)
        done = self.run(*argv, **options)
        assert "Traceback" not in str(done.stderr), done.stderr
        return done

    def start_mw(self, *args, **options):
        argv, options = self.on_laptop(sys.executable, "-m", "meshwright", *args, **options)
        return self.popen(*argv, stdin=subprocess.DEVNULL, **options)

    def cut(self, host="box"):
        """End the shared connection, and with it every session."""
        self.mw("connect", host, "--close", check=True)

    def codes_asked(self):
        return len((self.laptop / "asked").read_text().splitlines())

    def logins(self):
        return self._log().count("Accepted ")

    def login_processes(self):
        """Return the far user's processes that belong to a session and to no job."""
        found, jobs = marked_processes(f"HOME={self.home}\0"), marked_processes("SLURM_JOB_ID=")
        return [command for pid, command in found.items() if pid not in jobs]

    def _log(self):
        log = self.folder / "sshd.log"
        return log.read_text() if log.exists() else ""

    def clear(self):
        super().clear()
        self.export({})


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class RemoteProject(Project):
    """A project on the laptop. Its `run_dir` is the far side's, which only the test can see."""

    def mw(self, *args, env=None, **options):
        """Put `env` into the far user's login, but for the secrets that the recipe declares."""
        declared = json.loads((self.folder / "job.yaml").read_text()).get("secrets", ())
        if env:
            self.bed.export({name: value for name, value in env.items() if name not in declared})
        ours = {name: value for name, value in (env or {}).items() if name in declared}
        return super().mw(*args, env=ours, **options)

    @property
    def mirror(self):
        found = wait_until(lambda: list(self.folder.glob("runs/*/remote.json")))
        return max(found, key=lambda path: path.stat().st_mtime_ns).parent

    @property
    def run_dir(self):
        return Path(json.loads((self.mirror / "remote.json").read_text())["path"])
