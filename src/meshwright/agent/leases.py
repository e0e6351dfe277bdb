"""Lending devices, first come first served, across the processes and runs of one user on a node."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

from meshwright.agent import guarded_command, ledger
from meshwright.agent.environment import LEASE, mask_for, rank_mask, without_masks
from meshwright.agent.ledger import DeviceRequest, Ticket
from meshwright.base.errors import InputError, MeshwrightError, unknown
from meshwright.base.vendors import VENDORS

_QUICKEST_POLL_S, _SLOWEST_POLL_S = 0.002, 0.05
_DEADLOCK_CHECK_S = 1


class LeaseTimeout(MeshwrightError):
    """No device came free in time."""


@dataclass
class Lease:
    """Devices borrowed with `lease`, until its block and the children started in it have ended."""

    ids: list[str]
    env: dict[str, str]
    """To add to a child's environment: the mask, and the token that marks it as the holder's."""
    locks: list[int] = field(repr=False)
    vendor: str = "cpu"

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """Return `base` as a child should get it, with one mask that shows only our devices."""
        return without_masks(self.vendor, {**base, **self.env}) | mask_for(self.vendor, self.ids)

    def run(self, argv: Sequence[str], **options: Any) -> "subprocess.CompletedProcess[Any]":
        """Call `subprocess.run` on our devices. Nothing that it starts outlives it, or us."""
        env = self.environment(os.environ if options.get("env") is None else options["env"])
        kept = [*self.locks, *options.get("pass_fds", ())]
        options.update(env=env, pass_fds=kept)
        return subprocess.run(guarded_command(argv, kept), **options)


@dataclass(frozen=True)
class Lender:
    """Lends from a set of this node's devices: a pool, a list, or all that a run may take."""

    name: str
    ids: Sequence[str]
    vendor: str
    variable: str
    concurrency: int | None = None
    owner: str = ""
    """The run whose pool it is. CPU slots and the cap on concurrency belong to that run alone."""
    within: Sequence[str] = ()
    """The tokens under which that run holds the devices, for borrowers from outside it."""

    @contextmanager
    def lend(
        self,
        count: int = 1,
        timeout_s: float | None = None,
        *,
        guarded: bool = False,
        holder: str = "",
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> Iterator[Lease]:
        """Wait for `count` devices. `guarded` promises that no child outlives the block.

        `holder` describes us to those who wait. While we wait, `on_wait` is called several times
        a second with a sentence that says for whom, and may raise to give up.
        """
        if not 1 <= count <= len(self.ids):
            raise InputError(f"cannot lend {count} of the {len(self.ids)} devices of {self.name}")
        holder = holder or f"a lease of process {os.getpid()}"
        within = list(dict.fromkeys([*os.environ.get(LEASE, "").split(), *self.within]))
        ids, locks = self._take(count, timeout_s, holder, within, on_wait)
        token = os.urandom(8).hex()
        try:
            for lock in locks:
                ledger.record_holder(lock, token, holder)
            names = {"MESHWRIGHT_LEASED": ",".join(ids), LEASE: " ".join([*within, token])}
            yield Lease(ids, self._added_masks(ids) | names, locks, self.vendor)
            for lock in locks if guarded else ():
                os.ftruncate(lock, 0)  # Spares the next holder the search for children.
        finally:
            for lock in locks:
                os.close(lock)

    def _take(
        self,
        count: int,
        timeout_s: float | None,
        holder: str,
        within: list[str],
        on_wait: Callable[[str], None],
    ) -> tuple[list[str], list[int]]:
        """Return the ids of `count` devices, and the locks that hold them."""
        folder = ledger.ledger_folder()
        deadline = time.monotonic() + (inf if timeout_s is None else timeout_s)
        while True:
            devices, seats = keys = self._keys(folder, within)
            request = DeviceRequest([*devices], count, holder, within, timeout_s is not None)
            with Ticket(folder, request) as ticket:
                held = self._wait(ticket, seats, deadline, on_wait)
                if held is None:
                    raise LeaseTimeout(
                        f"no device of {self.name} came free in {timeout_s:g} s",
                        remedy=f"The request was {self._waiting(ticket)}.",
                    )
            # The run whose pool it is may have ended meanwhile, and another have its devices.
            if self._keys(folder, within) == keys:
                return [devices[key] for key in held if key in devices], list(held.values())
            for lock in held.values():
                os.close(lock)

    def _keys(self, folder: Path, within: list[str]) -> tuple[dict[str, str], list[str]]:
        """Return the devices' ids by their keys in the ledger, and the keys of the seats.

        A cap on concurrency is that many seats, of which each lease must also lock one.
        """

        def key(*parts: object) -> str:
            return ledger.innermost_key(folder, ledger.ledger_key(*parts), within)

        # Slurm numbers each job's devices from 0, and no other job can use them.
        scope = self.owner if self.vendor == "cpu" else os.environ.get("SLURM_JOB_ID", "")
        devices = {key("device", self.vendor, scope, each): each for each in self.ids}
        group = self.owner or ",".join(self.ids)
        return devices, [key("seat", group, self.name, n) for n in range(self.concurrency or 0)]

    def _wait(
        self, ticket: Ticket, seats: list[str], deadline: float, on_wait: Callable[[str], None]
    ) -> dict[str, int] | None:
        started = time.monotonic()
        next_check = started + _DEADLOCK_CHECK_S
        while (held := ticket.try_take(seats)) is None and (now := time.monotonic()) < deadline:
            on_wait(waiting := self._waiting(ticket))
            if now >= next_check:
                next_check = now + _DEADLOCK_CHECK_S
                if ticket.is_deadlocked():
                    raise MeshwrightError(
                        f"this request is {waiting}, which in turn waits for a device of ours",
                        remedy="Give each run a pool, or borrow devices that neither run holds.",
                    )
            ticket.pause(min(max((now - started) / 1000, _QUICKEST_POLL_S), _SLOWEST_POLL_S))
        return held

    def _waiting(self, ticket: Ticket) -> str:
        wanted = f"waiting for {ticket.request.count} of the devices {','.join(self.ids)}"
        return f"{wanted}, {obstacle}" if (obstacle := ticket.obstacle()) else wanted

    def _added_masks(self, ids: list[str]) -> dict[str, str]:
        """Return the masks to add to our environment. They must agree with the inherited ones."""
        if not self.variable:
            return {}
        inherited = [name for name in VENDORS[self.vendor].masks if name in os.environ]
        if "ROCR_VISIBLE_DEVICES" in inherited:
            # HIP's masks count within this one.
            inner = dict.fromkeys(inherited, ",".join(map(str, range(len(ids)))))
            return inner | {"ROCR_VISIBLE_DEVICES": ",".join(ids)}
        return dict.fromkeys([self.variable, *inherited], ",".join(ids))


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
    """Return a lender of these ids of the local vendor. Nothing checks that they exist."""
    ranges = any(re.fullmatch(r"\d+-\d+", each) for each in ids)  # CUDA would read 6-7 as 6.
    if not ids or "" in ids or ranges or len(set(ids)) < len(ids):
        raise InputError(f"expected distinct device ids, such as 6,7, not {','.join(ids)!r}")
    vendor = _local_vendor()
    return Lender(f"--gpus {','.join(sorted(ids))}", ids, vendor, rank_mask(vendor), concurrency)


def _local_vendor() -> str:
    if os.environ.get("MESHWRIGHT_VENDOR", "cpu") != "cpu":
        return os.environ["MESHWRIGHT_VENDOR"]
    vendors = VENDORS.items()
    by_driver = [name for name, v in vendors if v.driver_file and Path("/", v.driver_file).exists()]
    by_mask = [name for name, v in vendors if any(mask in os.environ for mask in v.masks)]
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
