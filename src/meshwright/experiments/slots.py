"""This machine's devices, shared out among the points that run on it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from meshwright.agent.environment import MASKS, visible_devices
from meshwright.base.files import read_document, write_document
from meshwright.base.rundir import RunDir
from meshwright.checks.machine import present_devices
from meshwright.experiments.series import Point

_FORMAT = "slots/1"


class Slots:
    """A CPU's slots are its cores. A point that needs more than there are runs alone."""

    def __init__(self, *, limit_cpus: bool) -> None:
        self._limit_cpus = limit_cpus
        self._held: dict[RunDir, tuple[str, Sequence[str]]] = {}

    def take(self, point: Point) -> bool:
        """Give a point its devices, if enough are free."""
        vendor = _vendor(point)
        every = _devices(vendor)
        if vendor == "cpu" and not self._limit_cpus:
            return True
        busy = {id for kind, ids in self._held.values() if kind == vendor for id in ids}
        free = [id for id in every if id not in busy]
        count = min(max(point.gpus, vendor == "cpu"), len(every))
        if len(free) < count:
            return False
        self._held[point.run] = vendor, free[:count]
        return True

    def adopt(self, point: Point) -> None:
        path = point.run.path / "slots.json"
        if path.exists():
            self._held[point.run] = _vendor(point), read_document(path, _FORMAT)["devices"]

    def release(self, point: Point) -> None:
        self._held.pop(point.run, None)

    @contextmanager
    def masked(self, point: Point) -> Iterator[None]:
        """Let a job that is started in this block inherit only its own devices."""
        vendor, ids = self._held.get(point.run, ("cpu", None))
        if ids is not None:
            write_document(point.run.path / "slots.json", _FORMAT, {"devices": list(ids)})
        names = MASKS.get(vendor, ())
        before = {name: os.environ[name] for name in names if name in os.environ}
        if names and ids is not None:
            mask = visible_devices(vendor, before)
            for name in before:
                del os.environ[name]
            os.environ[mask.variable if mask else names[0]] = ",".join(ids)
        try:
            yield
        finally:
            for name in names:
                os.environ.pop(name, None)
            os.environ.update(before)


def _vendor(point: Point) -> str:
    return point.compiled.launch.vendor if point.compiled else "cpu"


def _devices(vendor: str) -> Sequence[str]:
    if vendor == "cpu":
        return [str(core) for core in range(len(os.sched_getaffinity(0)))]
    mask = visible_devices(vendor, os.environ)
    return mask.ids if mask else [str(n) for n in range(present_devices(vendor, os.environ).count)]
