"""Making a device from its description, which the catalogue and users write with the same keys."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from meshwright.base.errors import nearest
from meshwright.base.units import GIB, MIB
from meshwright.base.vendors import VENDORS
from meshwright.spec.cluster import Device
from meshwright.spec.declaration import JobError

# The limits leave room for future devices, and catch a figure given in bytes or FLOP/s.
_RANGES = {
    "bf16_tflops": (0.001, 1e5),
    "fp8_tflops": (0, 4e5),
    "fp32_tflops": (0.001, 1e5),
    "gemm_tflops": (0.001, 1e5),
    "memory_gib": (0.125, 8192),
    "memory_mib": (128, 8192 * 1024),
    "memory_gb_per_s": (1, 1e6),
    "link_gb_per_s": (0.01, 1e5),
    "bridge_gb_per_s": (0.01, 1e5),
    "host_gb_per_s": (0.01, 1e5),
    "host_memory_gib": (0.1, 1e6),
    "network_gbps": (0.001, 1e6),
    "watts": (0, 1e5),
}
_COUNTS = {"gpus_per_node": (1, 4096), "cores": (1, 4096), "domain": (0, 10**6), "bridged": (0, 64)}
_SWITCHES = ("mesh", "peer_to_peer", "has_bf16")
_NAMES = ("name", "base", "vendor", "chip")
KEYS = (*_NAMES, *_RANGES, *_COUNTS, *_SWITCHES)
_NEEDED = ("bf16_tflops", "memory_bytes", "memory_gb_per_s", "link_gb_per_s")
_ALWAYS_SET = (*_NEEDED, "vendor", "host_gb_per_s", "cores", "gpus_per_node")
_FP32_SHARE = 1 / 15  # Of the 16-bit rate, as on the A100 and the H100.


def described_device(
    description: Mapping[str, Any], find: Callable[[str], Device | None]
) -> Device:
    """Return the device that `description` gives. `find` looks up the device that it changes.

    Values may be text. Raises `JobError`, whose `key` is the field at fault.
    """
    given = {key: _checked(key, value) for key, value in description.items()}
    base_name = given.pop("base", "")
    base = find(base_name or given.get("name", ""))
    if base_name and not base:
        raise _refusal("base", f"is {base_name!r}, which is not listed in docs/devices.md")
    if base and not base_name:
        given["name"] = base.name
    elif base:
        given.setdefault("name", f"{base.name}-custom" if given else base.name)
    if {"memory_gib", "memory_mib"} <= given.keys():
        raise _refusal("memory_mib", "is given beside memory_gib", "Keep one of them.")
    for key, unit in (("memory_gib", GIB), ("memory_mib", MIB)):
        if key in given:
            given["memory_bytes"] = int(given.pop(key) * unit)
    figures = (_inherited(base, given) if base else _defaults(given)) | given
    _check_together(figures, given)
    if "gemm_tflops" in figures:
        figures["best_gemm"] = figures.pop("gemm_tflops") / figures["bf16_tflops"]
    if "network_gbps" in figures:
        figures["adapter_gbps"] = figures.pop("network_gbps") / figures["gpus_per_node"]
    return Device(**figures)


def check_stated(device: Device, stated: Collection[str], chips: Collection[str]) -> None:
    """Refuse the keys that a user stated, if they would have no effect or the wrong one."""
    if "chip" in stated and device.chip not in chips:
        remedy = f"{nearest(device.chip, chips)} Leave it out for any other chip."
        raise _refusal("chip", f"is {device.chip!r}", remedy)
    if "bridged" in stated and device.bridged > device.gpus_per_node:
        problem = f"is {device.bridged}, more than a node of {device.gpus_per_node}"
        raise _refusal("bridged", problem, "For links across nodes, use domain.")
    if "bridge_gb_per_s" in stated and device.bridge_gb_per_s < device.link_gb_per_s:
        problem = (
            f"is {device.bridge_gb_per_s:g}, below the {device.link_gb_per_s:g} of link_gb_per_s"
        )
        raise _refusal("bridge_gb_per_s", problem)


def check_device(device: Device) -> None:
    """Refuse a stored device that has a figure which no description could give it."""
    figures = {key: value for key, value in vars(device).items() if key in KEYS}
    figures = {key: value for key, value in figures.items() if value or key in _ALWAYS_SET}
    figures["memory_mib"] = device.memory_bytes / MIB
    figures["gemm_tflops"] = device.best_gemm * device.bf16_tflops
    figures["network_gbps"] = device.adapter_gbps * device.gpus_per_node
    described_device(figures, lambda _: None)


def _inherited(base: Device, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the base's figures. Its other peaks follow a change to the bf16 peak."""
    scale = given.get("bf16_tflops", base.bf16_tflops) / base.bf16_tflops
    peaks = {key: getattr(base, key) * scale for key in ("fp8_tflops", "fp32_tflops")}
    return vars(base) | peaks


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    if missing := [key.replace("bytes", "gib") for key in _NEEDED if key not in given]:
        raise JobError(
            (),
            f"the device needs {', '.join(missing)}",
            remedy="Give each, or take them from a listed device with `base`.",
        )
    fp32 = given["bf16_tflops"] * _FP32_SHARE
    usual = {"name": "custom", "vendor": "nvidia", "gpus_per_node": 8}
    return usual | {"fp8_tflops": 0, "fp32_tflops": fp32}


def _check_together(figures: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    peak = figures["bf16_tflops"]
    for key in ("gemm_tflops", "fp32_tflops"):
        if figures.get(key, 0) > peak:
            raise _refusal(key, f"is {figures[key]:g}, above the peak of {peak:g} in bf16_tflops")
    if 0 < figures["fp8_tflops"] < peak:
        problem = f"is {figures['fp8_tflops']:g}, below the {peak:g} of bf16_tflops"
        raise _refusal("fp8_tflops", problem, "Give dense rates, and 0 if it has no fp8.")
    if figures.get("bridged", 0) > 1 and not figures.get("bridge_gb_per_s"):
        raise _refusal("bridged", "needs bridge_gb_per_s")
    if "bridge_gb_per_s" in given and figures.get("bridged", 0) < 2:
        raise _refusal("bridge_gb_per_s", "needs bridged, the number of devices on a bridge")
    if 0 < given.get("domain", 0) < figures["gpus_per_node"]:
        problem = f"is {figures['domain']}, less than a node of {figures['gpus_per_node']}"
        raise _refusal("domain", problem, "For links between some of a node's cards, use bridged.")


def _checked(key: str, value: Any) -> Any:
    if key not in KEYS:
        raise JobError((key,), f"unknown key {key!r} of a device", remedy=nearest(key, KEYS))
    text = str(value).strip()
    shown = f"is {text[:80]!r}"
    if key in _SWITCHES:
        if text.lower() not in ("true", "false"):
            raise _refusal(key, f"{shown}, not true or false")
        return text.lower() == "true"
    if key == "vendor":
        if text.lower() not in VENDORS:
            raise _refusal(key, shown, nearest(text, VENDORS))
        return text.lower()
    if key in _NAMES:
        text = unicodedata.normalize("NFC", text)
        if not re.fullmatch(r"\w[\w .+/()-]{0,79}", text):
            raise _refusal(key, shown, "A name holds up to 80 letters, digits, spaces and -_.+/().")
        return text
    least, most = (_RANGES | _COUNTS)[key]
    try:
        number = int(text) if key in _COUNTS else float(text)
    except ValueError:
        number = -1
    if not least <= number <= most:
        kind = "a whole number" if key in _COUNTS else "a number"
        raise _refusal(key, f"{shown}, not {kind} from {least:g} to {most:g}")
    return number


def _refusal(key: str, problem: str, remedy: str = "") -> JobError:
    return JobError((key,), f"the device's {key} {problem}", remedy=remedy)
