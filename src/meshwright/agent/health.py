"""What a node's driver and kernel report about its devices and links. It takes a second or two."""

import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from meshwright.base.vendors import VENDORS

_ANSWER_S = 60
_CSV = "--format=csv,noheader,nounits"


@dataclass
class NodeHealth:
    problems: list[str] = field(default_factory=list)
    links: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By kind: how many are up, and how many down. Healthy nodes may have unused ones."""
    notes: list[str] = field(default_factory=list)
    """What could not be checked."""


def read_health(vendor: str, devices: int, root: Path = Path("/")) -> NodeHealth:
    """Check a node that should have at least this many devices."""
    health = NodeHealth()
    if vendor == "nvidia" and devices:
        _read_nvidia(health, devices)
    driver_file = VENDORS[vendor].driver_file
    has_answered = vendor == "nvidia" and not health.notes
    if devices and driver_file and not has_answered and not (root / driver_file).exists():
        health.problems.append(f"the devices' driver is not loaded: /{driver_file} is missing")
    if vendor == "amd":
        for path, text in _texts(root, "sys/class/drm/card*/device/ras/*_err_count"):
            if found := re.search(r"^ue: ([1-9]\d*)", text, re.MULTILINE):
                health.problems.append(f"{path.parents[2].name} has {found[1]} uncorrected errors")
    if states := [text for _, text in _texts(root, "sys/class/infiniband/*/ports/*/state")]:
        up = sum("ACTIVE" in state for state in states)
        health.links["InfiniBand or RoCE ports"] = up, len(states) - up
    return health


def _texts(root: Path, pattern: str) -> list[tuple[Path, str]]:
    found = []
    for path in sorted(root.glob(pattern)):
        with suppress(OSError):
            found.append((path, path.read_text(errors="replace")))
    return found


def _read_nvidia(health: NodeHealth, devices: int) -> None:
    try:
        errors = _smi("--query-gpu=index,ecc.errors.uncorrected.volatile.total", _CSV)
        rows = _smi("--query-remapped-rows=gpu_bus_id,remapped_rows.failure", _CSV)
        links = _smi("nvlink", "--status")
    except OSError:
        health.notes.append("ECC and NVLink were not checked, since nvidia-smi cannot be run")
        return
    except subprocess.TimeoutExpired:
        health.problems.append(f"nvidia-smi did not answer within {_ANSWER_S} s")
        return
    counts = re.findall(r"^(\d+), *(.*)$", errors.stdout, re.MULTILINE)
    if errors.returncode:
        said = (errors.stderr.strip() or errors.stdout.strip()).partition("\n")[0][:200]
        health.problems.append(f"nvidia-smi failed: {said or f'status {errors.returncode}'}")
    elif len(counts) < devices:
        health.problems.append(f"nvidia-smi shows {len(counts)} of {devices} GPUs")
    for index, count in counts:
        if count.isdecimal() and int(count):
            health.problems.append(f"GPU {index} has {count} uncorrected ECC errors")
        elif re.search("requires reset|is lost", count):
            health.problems.append(f"GPU {index}: {count.strip('[]')}")
    for bus in re.findall(r"^(\S+), *(?:Yes|1)$", rows.stdout, re.MULTILINE):
        health.problems.append(f"the GPU at {bus} has failed to remap a memory row")
    up = len(re.findall(r"Link \d+: [\d.]+ GB/s", links.stdout))
    down = (links.stdout + links.stderr).lower().count("inactive")
    if up or down:
        health.links["NVLinks"] = up, down


def _smi(*options: str) -> "subprocess.CompletedProcess[str]":
    argv = ["nvidia-smi", *options]
    return subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=_ANSWER_S)
