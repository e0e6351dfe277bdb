"""The device catalogue, devices.toml, and finding the device that a name or description means."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.base.units import GIB
from meshwright.spec.cluster import Device
from meshwright.spec.declaration import JobError
from meshwright.spec.device_description import check_stated, described_device
from meshwright.spec.host import host_memory_bytes

# Words that tell no two products apart. PCIe and NVL are not among them: those have other rates.
_FILLER = re.compile(
    r"nvidia|tesla|geforce|rtx|blackwell|workstation|edition|hgx|sxm\d?|hbm\de?|ac|gpu"
    r"|amd|instinct|aldebaran|oam|mcm|lc|mba|hpe|c2|msft|vf|huawei|ascend"
)
_SIZE = re.compile(r"(?<![a-z0-9])(\d{1,4}) ?g(?:i?b)?(?![a-z0-9])")
# A driver reports up to 7% less than the nominal size, depending on ECC.
_SIZE_TOLERANCE = 0.08
_HOW_TO_DESCRIBE = (
    "docs/devices.md lists the devices. To describe another, give a file of its figures, or keys "
    "such as base=l40s,memory_gib=32,bf16_tflops=200."
)


def read_devices(text: str) -> tuple[dict[str, Device], dict[str, str]]:
    """Return a catalogue's devices by name, and the name that each alias stands for."""
    devices: dict[str, Device] = {}
    aliases: dict[str, str] = {}
    for name, entry in tomllib.loads(text).items():
        aliases |= dict.fromkeys(entry.pop("aliases", ()), name)
        entry.pop("source", None)
        devices[name] = described_device(entry | {"name": name}, devices.get)
        if devices[name].vendor == "cpu":
            devices[name] = replace(devices[name], memory_bytes=host_memory_bytes())
    return devices, aliases


def _product(name: str) -> str:
    """Return a name without its memory size, filler words and punctuation."""
    words = re.findall(r"[^\W_]+", _SIZE.sub(" ", name.lower()))
    joined = "".join(word for word in words if not _FILLER.fullmatch(word))
    return re.sub("^(rtx|ascend)", "", joined)


DEFAULT_DEVICE = "h100"
DEVICES, _ALIASES = read_devices(Path(__file__).with_name("devices.toml").read_text())
_PRODUCTS = {name: _product(name) for name in DEVICES}
# The device that each product means when no memory size is given.
_USUAL = {product: name for name, product in reversed(_PRODUCTS.items())}
_USUAL |= {_product(alias): name for alias, name in _ALIASES.items()}


def match_device(name: str, memory_bytes: int = 0) -> Device | None:
    """Return the device with this catalogue name or driver's name (`NVIDIA A100-SXM4-40GB`).

    A size in the name selects among the product's memory variants. So does `memory_bytes`, a
    card's real memory, which the result then has.
    """
    usual = _USUAL.get(_product(name))
    if usual is None:
        return None
    size = _SIZE.search(name.lower())
    if not size or (usual == "gh200" and int(size[1]) in (120, 240, 480)):  # The host's memory.
        wanted = memory_bytes or DEVICES[usual].memory_bytes
    else:
        wanted = memory_bytes or int(size[1]) * GIB
    variants = (DEVICES[each] for each in DEVICES if _PRODUCTS[each] == _PRODUCTS[usual])
    device = min(variants, key=lambda variant: abs(variant.memory_bytes - wanted))
    difference = abs(wanted / device.memory_bytes - 1)
    if difference > _SIZE_TOLERANCE:
        return None
    if memory_bytes and difference > 0.01:
        return replace(device, memory_bytes=memory_bytes)
    return device


def find_device(
    device: str | Mapping[str, Any],
    folder: Path = Path(),
    known: Mapping[str, Device] | None = None,
) -> Device:
    """Return the device that a name or a description means.

    A description is a mapping, `KEY=VALUE,...` or a YAML or JSON file, relative to `folder`.
    `known` holds further devices by name, such as a profile's.
    """
    others = known or {}

    def named(name: str) -> Device | None:
        return others.get(name) or match_device(name)

    def described(description: Mapping[str, Any]) -> Device:
        found = described_device(description, named)
        check_stated(found, description, sorted({each.chip for each in DEVICES.values()}))
        return found

    if not isinstance(device, str):
        return described(device)
    if device.lower().endswith((".yaml", ".yml", ".json")):
        from meshwright.spec.device_file import read_description

        values, lines = read_description(folder / device)
        try:
            return described(values)
        except JobError as error:
            line = lines.get(error.key[0]) if error.key else None
            raise InputError(
                error.message, file=folder / device, line=line, remedy=error.remedy
            ) from None
    if "=" in device:
        return described(_pairs(device))
    if found := named(device):
        return found
    raise InputError(f"unknown device {device!r}", remedy=_remedy(device, others))


def _pairs(text: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in filter(str.strip, re.split("[,;]", text)):
        key, _, value = map(str.strip, pair.partition("="))
        if key in values:
            raise JobError((key,), f"the device's {key} is given twice")
        values[key] = value
    return values


def _remedy(name: str, others: Mapping[str, Device]) -> str:
    from meshwright.base.similar import closest

    if usual := _USUAL.get(_product(name)):
        sizes = ", ".join(each for each in DEVICES if _PRODUCTS[each] == _PRODUCTS[usual])
        return f"It is listed as {sizes}. For another size, write base={usual},memory_gib=N."
    meant = closest(name, [*DEVICES, *others]) or _USUAL.get(closest(_product(name), _USUAL) or "")
    return f"Did you mean {meant!r}? {_HOW_TO_DESCRIBE}" if meant else _HOW_TO_DESCRIBE
