"""Where this version of meshwright lies on a far side, and how its commands are started there."""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import meshwright
from meshwright.transport.responder import fingerprint, listing

PACKAGE = Path(meshwright.__file__).parent
NOT_INSTALLED = 87


@cache
def package_files() -> list[str]:
    return [name for name, _ in listing(bytes(PACKAGE), skip=["__pycache__", "*/__pycache__"])]


@cache
def _package_digest() -> str:
    return digest([(name, fingerprint(bytes(PACKAGE / name))) for name in package_files()])


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def version_folder(folder: str, python: str, setup: Sequence[str]) -> str:
    """Return the environment that holds exactly our files. Queued jobs rely on it not changing."""
    name = f"{meshwright.__version__}-{digest(_package_digest(), python, list(setup))}"
    return f"{folder}/versions/{name}"


def after_setup(setup: Sequence[str], script: str, *arguments: str) -> list[str]:
    """Return a command that runs `cluster.remote.setup`, and then a script with its arguments."""
    failed = "{ echo 'a line of cluster.remote.setup failed'; exit 1; }"
    lines = "".join(f"{{ {line}\n}} || {failed}\n" for line in setup)
    # Inside a function, the lines can neither see nor change the script's arguments.
    prefix = f"mw_setup() {{\n{lines}}}\nmw_setup </dev/null >&2\n" if setup else ""
    return ["bash", "-c", prefix + script, "meshwright", *arguments]
