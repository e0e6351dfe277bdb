"""Supervision and leases, on `base` and the standard library alone, to run in any container.

A job's driver runs a coordinator, which sends orders to one agent per node and reads their events.
An agent starts each rank under a guard process. All three adopt orphans, so whichever of them dies,
another ends what it had started.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


def agent_command(python: str, *arguments: str) -> list[str]:
    """Return the command that runs one of `__main__`'s programs, with no need for an install."""
    return [python, "-I", "-S", str(Path(__file__).with_name("__main__.py")), *arguments]


def guarded_command(argv: Sequence[str], inherits: Iterable[int] = ()) -> list[str]:
    """Return a command that runs `argv` so that nothing of it outlives it, or this process."""
    descriptors = " ".join(map(str, inherits))
    return agent_command(sys.executable, "guard", str(os.getpid()), descriptors, *argv)
