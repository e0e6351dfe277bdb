"""How the kernels are compiled, and where the machine code is kept."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from meshwright.base.files import user_cache

Function = TypeVar("Function", bound=Callable[..., Any])

# The kernels allocate nothing, so they need no reference counting, which is slow to compile too.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def entry(function: Function) -> Function:
    """Compile a function that Python calls, and keep its code on disk."""
    # numba notices an edit only in the entry's own file, so the folder's name covers the others.
    here = Path(__file__).parent
    sources = b"".join(
        p.read_bytes() for p in [*sorted(here.glob("*.py")), here / "../schedule.py"]
    )
    configured = numba.config.CACHE_DIR
    root = Path(configured) if configured else user_cache() / "meshwright-compiled"
    numba.config.CACHE_DIR = str(root / hashlib.sha256(sources).hexdigest()[:16])
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = configured


class _Announcer(event.Listener):  # type: ignore[misc]
    told = False

    def on_start(self, started: Any) -> None:
        if not self.told and started.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.told = True
            logging.getLogger("meshwright").warning(
                "Compiling the solver. This takes a few seconds, once; the code is then kept."
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
