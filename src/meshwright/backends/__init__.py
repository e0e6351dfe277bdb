"""Where launches run. Each backend is one module that holds a `BACKEND`, found by its name."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

from meshwright.base.errors import unknown

if TYPE_CHECKING:
    from meshwright.backends.interface import Backend

BUILT_IN = ("local", "slurm", "pbs", "ray")
ENTRY_POINTS = "meshwright.backends"


def find_backend(name: str) -> "Backend":
    if name in BUILT_IN:
        return cast("Backend", import_module(f"{__name__}.{name}").BACKEND)
    from importlib.metadata import entry_points

    others = entry_points(group=ENTRY_POINTS)
    if name not in others.names:
        raise unknown("backend", name, [*BUILT_IN, *others.names])
    return cast("Backend", others[name].load())
