"""Which accelerators this machine offers. An inherited mask is believed without a probe."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from meshwright.agent.environment import MASKS, visible_devices
from meshwright.base.errors import MeshwrightError
from meshwright.spec.cluster import Device
from meshwright.spec.devices import DEVICES

ROOT = Path("/")
PROBE_TIMEOUT_S = 30


@dataclass(frozen=True)
class Present:
    vendor: str
    count: int
    evidence: str
    """How we know, to follow a sentence's `but`."""
    masked: bool = False


def present_devices(vendor: str | None, environ: Mapping[str, str]) -> Present:
    """Return this machine's devices of one vendor or, given none, of whichever it has."""
    if vendor is None:
        masked = _masked_vendor(environ)
        for candidate in [masked] if masked else ["nvidia", "amd", "ascend"]:
            if (found := present_devices(candidate, environ)).count:
                return found
        return Present("cpu", 0, "")
    if mask := visible_devices(vendor, environ):
        name = next(name for name in MASKS[vendor] if name in environ)
        evidence = f"{name}={environ[name]!r} allows {len(mask.ids)}"
        return Present(vendor, len(mask.ids), evidence, masked=True)
    count = len(_probe(vendor, environ.get("PATH")))
    return Present(vendor, count, f"this machine has {count or 'no'} {vendor} devices")


def identify(vendor: str) -> Device:
    """Return the catalogue's entry for this machine's devices, which only planning needs."""
    label, memory_bytes = next(iter(_probe(vendor, os.environ.get("PATH"))), ("", 0))
    words = re.findall("[a-z0-9]+", label.lower())
    alike = [d for d in DEVICES.values() if d.vendor == vendor and d.name.split("-")[0] in words]
    if memory_bytes:
        alike = [d for d in alike if abs(d.memory_bytes - memory_bytes) < 0.05 * memory_bytes]
    if not alike:
        names = ", ".join(d.name for d in DEVICES.values() if d.vendor == vendor)
        raise MeshwrightError(
            f"planning needs to know the device, and {label or f'this {vendor} one'} is not known",
            remedy=f"Set cluster.device to the closest of {names}.",
        )
    return alike[0]


def _masked_vendor(environ: Mapping[str, str]) -> str | None:
    if "ASCEND_RT_VISIBLE_DEVICES" in environ:
        return "ascend"
    if "CUDA_VISIBLE_DEVICES" in environ:
        # HIP reads CUDA's mask too, and Slurm sets both vendors' whatever the node holds.
        amd = (ROOT / "dev/kfd").exists() and not (ROOT / "dev/nvidiactl").exists()
        return "amd" if amd else "nvidia"
    return "amd" if any(name in environ for name in MASKS["amd"]) else None


@cache
def _probe(vendor: str, search_path: str | None) -> list[tuple[str, int]]:
    """Return each device's name and memory, where they are to be had."""
    if vendor == "nvidia":
        return _nvidia(search_path)
    if vendor == "ascend":
        return [("", 0) for _ in ROOT.glob("dev/davinci[0-9]*")]
    devices = []
    for path in sorted(ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        try:
            minor = re.search(r"^drm_render_minor ([1-9]\d*)$", path.read_text(), re.MULTILINE)
        except OSError:  # How the kernel hides a device that our cgroup may not use.
            continue
        if minor and os.access(ROOT / f"dev/dri/renderD{minor[1]}", os.R_OK | os.W_OK):
            name = ROOT / f"sys/class/drm/renderD{minor[1]}/device/product_name"
            devices.append((name.read_text().strip() if name.exists() else "", 0))
    return devices


def _nvidia(search_path: str | None) -> list[tuple[str, int]]:
    files = list(ROOT.glob("dev/nvidia[0-9]*"))
    program = shutil.which("nvidia-smi", path=search_path)
    if program is None:
        return [("", 0) for _ in files]
    query = [program, "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=PROBE_TIMEOUT_S)
        fault = f"says {(done.stdout or done.stderr).strip()!r}" if done.returncode else ""
    except subprocess.TimeoutExpired:
        fault = f"gave no answer in {PROBE_TIMEOUT_S} s"
    if not fault:
        rows = [line.rpartition(", ") for line in done.stdout.splitlines() if line]
        return [(name, int(mib) << 20 if mib.isdecimal() else 0) for name, _, mib in rows]
    if not files:  # Login nodes and images often have the tool and no GPU.
        return []
    raise MeshwrightError(
        f"this machine has NVIDIA devices, but nvidia-smi {fault}",
        remedy="Mend the driver, set CUDA_VISIBLE_DEVICES, or set cluster.device=cpu.",
    )
