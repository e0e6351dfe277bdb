"""Reserving devices in the ledger, for a job to which no scheduler gives devices of its own.

Those are the jobs on this machine, and the jobs inside an allocation that we are already in.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from meshwright.agent.environment import LEASE, SLOTS, rank_mask, visible_devices
from meshwright.base.errors import InputError
from meshwright.base.files import read_document, write_document
from meshwright.base.launch import Launch
from meshwright.base.rundir import SubmissionDir
from meshwright.base.streams import say

_FORMAT = "devices/1"
_ARRIVAL_PATIENCE_S = 3
_ALLOCATING = ("slurm", "pbs")


class WaitCancelled(Exception):
    """The job was told to stop before it had its devices."""


def devices_needed_here(launch: Launch) -> int:
    """Return how many of this machine's accelerators a job takes. CPU slots are not counted."""
    target = launch.target
    if launch.vendor == "cpu" or target.ray_address:
        return 0
    if target.backend == "ray":
        return launch.nodes * launch.devices_per_node
    return launch.devices_used if target.backend == "local" else 0


def _demand(launch: Launch) -> tuple[int, list[str]]:
    """Return how many devices a job takes, and the ids that it may choose from."""
    mask, target = visible_devices(launch.vendor, os.environ), launch.target
    ids = [*dict.fromkeys(mask.ids)] if mask else []
    if launch.vendor == "cpu" or target.backend not in _ALLOCATING:
        count = devices_needed_here(launch)
        return count, ids if mask else [str(index) for index in range(count)]
    # One node's devices stand for those at the same places on all of the allocation's nodes.
    stated = os.environ.get("SLURM_GPUS_ON_NODE", "")
    size = int(stated) if stated.isdecimal() else max(len(ids), launch.devices_per_node)
    count = size if target.ray else launch.devices_per_node  # Ray chooses for itself.
    return count, ids if len(ids) == size else [str(index) for index in range(size)]


@contextmanager
def reserved_devices(
    launch: Launch, place: SubmissionDir, stopped: Callable[[], bool]
) -> Iterator[None]:
    """Wait for the job's devices, and leave them in the environment that its agents inherit.

    Raises WaitCancelled if `stopped` becomes true first.
    """
    count, ids = _demand(launch)
    if not 0 < count <= len(ids):  # The agents explain a mask that is too small.
        yield
        return
    from meshwright.agent.leases import Lender

    last_message = ""

    def on_wait(waiting: str) -> None:
        nonlocal last_message
        if stopped():
            raise WaitCancelled
        if waiting != last_message:
            last_message = waiting
            write_document(place.devices, _FORMAT, {"waiting": waiting})
            say(waiting)

    lender = Lender("this machine", ids, launch.vendor, rank_mask(launch.vendor))
    with lender.lend(count, holder=f"run {place.run.id}", on_wait=on_wait) as held:
        write_document(place.devices, _FORMAT, {"ids": held.ids})
        if last_message:
            say(f"starting on the devices {','.join(held.ids)}")
        if launch.target.backend in _ALLOCATING:
            os.environ[LEASE] = held.env[LEASE]
            os.environ[SLOTS] = " ".join(str(ids.index(each)) for each in held.ids)
        else:
            narrowed = held.environment(os.environ)
            os.environ.clear()
            os.environ.update(narrowed)
        yield


def waiting_for(place: SubmissionDir) -> str:
    """Return a sentence that says whose devices a job waits for, or "" if it is not waiting."""
    with suppress(InputError):
        return str(read_document(place.devices, _FORMAT).get("waiting", ""))
    return ""


def await_arrival(launch: Launch, place: SubmissionDir, driver: "subprocess.Popen[bytes]") -> None:
    """Give a detached job time to join the queue, so that jobs are served in the order started."""
    deadline = time.monotonic() + (_ARRIVAL_PATIENCE_S if _demand(launch)[0] else 0)
    while time.monotonic() < deadline and driver.poll() is None and not place.devices.exists():
        time.sleep(0.005)
