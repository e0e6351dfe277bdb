"""Where launches run. Each backend is one module that holds a `BACKEND`, found by its name."""

from meshwright.backends.interface import Backend
from meshwright.base.plugins import Plugins

BUILT_IN = {name: f"{__name__}.{name}" for name in ("local", "slurm", "pbs", "ray")}
BUILT_IN["kubernetes"] = f"{__name__}.kubernetes.backend"

find_backend = Plugins("backend", Backend, BUILT_IN).find
