"""The checks of `mw doctor`: which devices, extras and programs this machine has."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from meshwright import __version__
from meshwright.agent.health import read_health
from meshwright.base.errors import MeshwrightError
from meshwright.base.files import cache_root
from meshwright.base.units import format_bytes
from meshwright.compile.machine import identify, present_devices

_EXTRAS = {
    "train": (("torch", "transformers"), "The built-in train and rl engines"),
    "evolve": (("openai", "ninja"), "The evolve engine"),
    "ray": (("ray",), "The Ray backend"),
    "track": (("tensorboard", "wandb"), "Trackers"),
    "fast-logs": (("hyperscan",), "Faster reports on large logs"),
}
_PROGRAMS = {
    "Slurm": (("sbatch", "srun", "squeue", "scancel"), "Jobs can be dry-run, but not submitted."),
    "PBS": (("qsub", "qstat", "qdel"), "Jobs can be dry-run, but not submitted."),
    "Kubernetes": (("kubectl",), "Jobs can be dry-run, but not submitted."),
    "git": (("git",), "Git assets will fail, and runs record no commit."),
}
_CONTAINERS = ("apptainer", "enroot", "docker", "podman")


@dataclass(frozen=True)
class Diagnostic:
    subject: str
    present: bool
    detail: str
    """What was found or, if it is lacking, what will not work and how to get it."""


def examine() -> list[Diagnostic]:
    """Return one fact per check. It starts no server, imports no framework and uses no network."""
    linux = sys.platform == "linux"
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    containers = [name for name in _CONTAINERS if shutil.which(name)]
    return [
        Diagnostic("meshwright", True, f"{__version__} on Python {platform.python_version()}"),
        Diagnostic(
            "system", linux, system if linux else f"{system}. Jobs need Linux; plans do not."
        ),
        _devices(),
        *_health(),
        _cache(),
        *_extras(),
        *_programs(),
        Diagnostic(
            "containers",
            bool(containers),
            ", ".join(containers) or f"`cluster.container` needs one of {', '.join(_CONTAINERS)}.",
        ),
    ]


def _devices() -> Diagnostic:
    try:
        present = present_devices(None, os.environ)
    except MeshwrightError as error:
        return Diagnostic("accelerators", False, f"{error.message}. {error.remedy}")
    if not present.count:
        return Diagnostic("accelerators", False, "None found, so local jobs run on CPU slots.")
    try:
        device, warning = identify(present.vendor)
        found = f"{present.evidence}; {warning}" if warning else f"{present.count} x {device.name}"
        return Diagnostic("accelerators", True, found)
    except MeshwrightError as error:
        return Diagnostic("accelerators", True, f"{present.evidence}. {error.remedy}")


def _health() -> Iterator[Diagnostic]:
    with suppress(MeshwrightError):  # The row of the accelerators reports that.
        if (present := present_devices(None, os.environ)).count:
            health = read_health(present.vendor, present.count)
            links = [f"{kind}: {up} up, {down} down" for kind, (up, down) in health.links.items()]
            detail = "; ".join([*(health.problems or ["No fault found"]), *links, *health.notes])
            yield Diagnostic("healthy devices", not health.problems, detail)


def _cache() -> Diagnostic:
    root = cache_root()
    existing = next(path for path in (root, *root.parents) if os.access(path, os.F_OK))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Diagnostic("cache", False, f"{root} cannot be written. Set MESHWRIGHT_CACHE.")
    return Diagnostic(
        "cache", True, f"{root}, {format_bytes(shutil.disk_usage(existing).free)} free"
    )


def _extras() -> Iterator[Diagnostic]:
    for extra, (packages, purpose) in _EXTRAS.items():
        try:
            found = ", ".join(f"{package} {version(package)}" for package in packages)
            yield Diagnostic(f"extra: {extra}", True, found)
        except PackageNotFoundError as error:
            advice = f"{purpose}: needs {error.name}. Install the `{extra}` extra."
            yield Diagnostic(f"extra: {extra}", False, advice)


def _programs() -> Iterator[Diagnostic]:
    for subject, (programs, purpose) in _PROGRAMS.items():
        if missing := [program for program in programs if not shutil.which(program)]:
            yield Diagnostic(subject, False, f"No {', '.join(missing)} on PATH. {purpose}")
        else:
            yield Diagnostic(subject, True, str(shutil.which(programs[0])))
