"""Lending devices, first come first served, across the processes and runs of one user on a node.

A device is held by a lock on its file. Locks are released only by closing, never by LOCK_UN, so a
child that inherited one keeps the device. Children that closed it are found by their environment:
the file names the last lease, and the next waits until no process carries that name.
"""

import fcntl
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any
from urllib.parse import quote

from meshwright.agent import agent_command
from meshwright.agent.environment import MASKS, visible_devices
from meshwright.agent.guard import wait_for
from meshwright.agent.processes import all_pids, read_proc
from meshwright.base.errors import InputError, MeshwrightError, unknown

_POLL_S = 0.002
_TOKEN_FORMAT = b"lease/1 "


class LeaseTimeout(MeshwrightError):
    """No device came free in time."""


@dataclass
class Lease:
    ids: list[str]
    env: dict[str, str]
    """To add to a child's environment: the mask, and the name by which the child is known."""
    locks: list[int] = field(repr=False)

    def run(self, argv: Sequence[str], **options: Any) -> "subprocess.CompletedProcess[Any]":
        """Call `subprocess.run` on our devices. Nothing that it starts outlives it, or us."""
        env = {**(os.environ if options.get("env") is None else options["env"]), **self.env}
        kept = [*self.locks, *options.get("pass_fds", ())]
        guard = agent_command(sys.executable, "guard", str(os.getpid()), " ".join(map(str, kept)))
        options.update(env=env, pass_fds=kept)
        return subprocess.run([*guard, *argv], **options)


@dataclass(frozen=True)
class Lender:
    """A pool's devices on this node."""

    name: str
    ids: Sequence[str]
    vendor: str
    variable: str
    concurrency: int | None = None
    owner: str = ""
    """The run whose pool it is. CPU slots and the cap on concurrency belong to that run alone."""

    @contextmanager
    def lend(
        self, count: int = 1, timeout_s: float | None = None, *, guarded: bool = False
    ) -> Iterator[Lease]:
        """Wait for `count` devices. `guarded` promises that no child outlives the block."""
        if not 1 <= count <= len(self.ids):
            raise InputError(f"cannot lend {count} of the {len(self.ids)} devices of {self.name}")
        folder = _folder()
        # Slurm numbers each job's devices from 0, and no other job can use them.
        scope = self.owner if self.vendor == "cpu" else os.environ.get("SLURM_JOB_ID", "")
        devices = {_key("device", self.vendor, scope, each): each for each in self.ids}
        seats = [
            _key("seat", self.owner or ",".join(self.ids), self.name, n)
            for n in range(self.concurrency or 0)
        ]
        deadline = time.monotonic() + (inf if timeout_s is None else timeout_s)
        with _Ticket(folder, [*devices]) as ticket:
            while (held := ticket.try_take(count, seats)) is None:
                if time.monotonic() >= deadline:
                    raise LeaseTimeout(f"no device of {self.name} came free in {timeout_s:g} s")
                ticket.pause()
        token = os.urandom(8).hex()
        try:
            for lock in held.values():
                os.pwrite(lock, _TOKEN_FORMAT + token.encode(), 0)
            ids = [devices[key] for key in held if key in devices]
            yield Lease(ids, self._variables(ids, token), list(held.values()))
            for lock in held.values() if guarded else ():
                os.ftruncate(lock, 0)  # Spares the next holder the search for children.
        finally:
            for lock in held.values():
                os.close(lock)

    def _variables(self, ids: list[str], token: str) -> dict[str, str]:
        masked = {self.variable: ",".join(ids)} if self.variable else {}
        if self.variable == "ROCR_VISIBLE_DEVICES":
            # HIP's masks count within this one, so inherited ones would mean other devices.
            inner = ",".join(map(str, range(len(ids))))
            masked |= {name: inner for name in MASKS["amd"][:-1] if name in os.environ}
        tokens = f"{os.environ.get('MESHWRIGHT_LEASE', '')} {token}".strip()
        return masked | {"MESHWRIGHT_LEASED": ",".join(ids), "MESHWRIGHT_LEASE": tokens}


def _key(*parts: object) -> str:
    text = "+".join(quote(os.fsencode(str(part)), safe="") for part in parts)
    if len(text) <= 200:
        return text
    import hashlib

    return hashlib.sha256(text.encode()).hexdigest()


def _folder() -> Path:
    """Return a folder on this node. Not TMPDIR, which differs from job to job."""
    folder = Path(os.environ.get("MESHWRIGHT_LEASE_DIR") or f"/tmp/meshwright-leases-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise MeshwrightError(
            "another user owns it",
            file=folder,
            remedy="Set MESHWRIGHT_LEASE_DIR to a local folder.",
        )
    (folder / "queue").mkdir(exist_ok=True)
    return folder


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise MeshwrightError(
            f"leases need file locks, and their folder has none: {error.strerror}",
            remedy="Set MESHWRIGHT_LEASE_DIR to a folder on a local disk.",
        ) from None
    return True


class _Ticket:
    """A place in the queue: a file that names the wanted devices, locked while its owner lives.

    Only the head of the queue polls. The others sleep on the bell of the ticket before them, a
    named pipe that hangs up when that ticket's owner is served or dies.
    """

    def __init__(self, folder: Path, wanted: list[str]) -> None:
        self._folder, self._queue, self._wanted = folder, folder / "queue", wanted
        self._name = f"{time.monotonic_ns():020}-{os.urandom(4).hex()}"
        self._bearers: dict[bytes, list[int]] = {}
        self._behind: str | None = None
        self._open = ExitStack()

    def __enter__(self) -> "_Ticket":
        aside = self._folder / f".{self._name}"
        with ExitStack() as stack:
            os.mkfifo(self._bell(self._name), 0o600)
            stack.callback(os.close, os.open(self._bell(self._name), os.O_RDWR))
            file = stack.enter_context(aside.open("x"))
            stack.callback(aside.unlink, missing_ok=True)
            stack.callback(self._remove, self._name)
            _try_lock(file.fileno(), fcntl.LOCK_EX)
            with aside.open("rb") as again:
                if _try_lock(again.fileno(), fcntl.LOCK_SH):
                    raise MeshwrightError(
                        "locks do nothing on this file system, so leases could overlap",
                        file=self._folder,
                        remedy="Set MESHWRIGHT_LEASE_DIR to a folder on a local disk.",
                    )
            print(json.dumps({"format": "ticket/1", "wants": self._wanted}), file=file, flush=True)
            aside.replace(self._queue / self._name)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def _bell(self, name: str) -> Path:
        return self._folder / f"{name}.bell"

    def _remove(self, name: str) -> None:
        (self._queue / name).unlink(missing_ok=True)
        self._bell(name).unlink(missing_ok=True)

    def pause(self) -> None:
        if self._behind is None:
            time.sleep(_POLL_S)
            return
        with suppress(FileNotFoundError):
            bell = os.open(self._bell(self._behind), os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.read(bell, 1)
            except BlockingIOError:
                wait_for([bell], 0.25)
            finally:
                os.close(bell)

    def try_take(self, count: int, seats: list[str]) -> dict[str, int] | None:
        """Return the locks of `count` devices and of a seat, or of nothing."""
        unclaimed = self._not_wanted_earlier(self._wanted, count)
        if len(unclaimed) < count:
            return None
        held = self._lock_some(seats, 1)
        if held or not seats:
            taken = self._lock_some(unclaimed, count)
            held |= taken
            if len(taken) == count:
                return held
        for lock in held.values():
            os.close(lock)
        return None

    def _not_wanted_earlier(self, devices: list[str], count: int) -> list[str]:
        names = [entry.name for entry in os.scandir(self._queue)]
        self._behind = None
        for name in sorted((name for name in names if name < self._name), reverse=True):
            wanted = self._wanted_by(name)
            devices = [key for key in devices if key not in wanted]
            if len(devices) < count:
                self._behind = name
                break
        return devices

    def _wanted_by(self, name: str) -> set[str]:
        """Return what another ticket wants: nothing, if its owner is gone."""
        with suppress(FileNotFoundError), (self._queue / name).open("rb") as file:
            if not _try_lock(file.fileno(), fcntl.LOCK_SH):
                return set(json.load(file)["wants"])
            self._remove(name)
        return set()

    def _lock_some(self, keys: list[str], count: int) -> dict[str, int]:
        held: dict[str, int] = {}
        for key in keys:
            if len(held) == count:
                break
            lock = os.open(self._folder / key, os.O_RDWR | os.O_CREAT, 0o600)
            if _try_lock(lock, fcntl.LOCK_EX) and not self._still_in_use(lock):
                held[key] = lock
            else:
                os.close(lock)
        return held

    def _still_in_use(self, lock: int) -> bool:
        token = os.pread(lock, 64, 0).removeprefix(_TOKEN_FORMAT)
        if not token:
            return False
        if not any(_bears(pid, token) for pid in self._bearers.get(token, ())):
            self._bearers[token] = [pid for pid in all_pids() if _bears(pid, token)]
        return bool(self._bearers[token])


def _bears(pid: int, token: bytes) -> bool:
    return token in read_proc(pid, "environ")


def find_pool(name: str, pools: dict[str, Any] | None = None) -> Lender:
    """Return a pool of the run that this process is part of, or one of `pools`."""
    pools = json.loads(os.environ.get("MESHWRIGHT_POOLS", "{}")) if pools is None else pools
    if not pools:
        raise InputError(
            f"there is no pool {name!r}, since this process is in no run that has pools",
            remedy="Add `pools:` to the recipe, or name the devices, as in `--gpus 6,7`.",
        )
    if name not in pools:
        raise unknown("pool", name, pools)
    if not pools[name]["ids"]:
        raise InputError(
            f"the pool {name!r} has no device on this node",
            remedy="Pools take the devices after the last role's, so lease from that role.",
        )
    return Lender(name, **pools[name])


def listed_devices(ids: Sequence[str], concurrency: int | None = None) -> Lender:
    """Return a lender of these ids, which are not probed, in the local vendor's mask."""
    ranges = any(re.fullmatch(r"\d+-\d+", each) for each in ids)  # CUDA would read 6-7 as 6.
    if not ids or "" in ids or ranges or len(set(ids)) < len(ids):
        raise InputError(f"expected distinct device ids, such as 6,7, not {','.join(ids)!r}")
    vendor = _local_vendor()
    found = visible_devices(vendor, os.environ)
    variable = found.variable if found else MASKS[vendor][-1]
    return Lender(f"--gpus {','.join(sorted(ids))}", ids, vendor, variable, concurrency)


def _local_vendor() -> str:
    if os.environ.get("MESHWRIGHT_VENDOR", "cpu") != "cpu":
        return os.environ["MESHWRIGHT_VENDOR"]
    drivers = {"nvidia": "/dev/nvidiactl", "amd": "/dev/kfd", "ascend": "/dev/davinci_manager"}
    by_driver = [vendor for vendor, path in drivers.items() if Path(path).exists()]
    by_mask = [vendor for vendor in drivers if any(name in os.environ for name in MASKS[vendor])]
    return next(iter(by_driver + by_mask), "nvidia")


@contextmanager
def lease(
    pool: str | None = None,
    *,
    gpus: Sequence[str | int] = (),
    count: int = 1,
    timeout_s: float | None = None,
) -> Iterator[Lease]:
    """Borrow `count` devices of a pool, or of those listed, for the length of a `with` block.

    The devices stay taken for as long as a child that was given `Lease.env` lives.
    """
    lender = find_pool(pool) if pool else listed_devices([str(each) for each in gpus])
    with lender.lend(count, timeout_s) as held:
        yield held
