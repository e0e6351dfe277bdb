"""Supervision and leases. Only `base` and the standard library, so it runs in any container.

A coordinator gives orders to one agent per node. An agent starts each rank under a guard, and all
three adopt orphans, so whichever of them dies, another ends what it had started.
"""

from pathlib import Path


def agent_command(python: str, *arguments: str) -> list[str]:
    """Return the command line of `__main__`, which needs no installation where it runs."""
    return [python, "-I", "-S", str(Path(__file__).with_name("__main__.py")), *arguments]
