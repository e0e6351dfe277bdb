"""The devices of a user's job: from flags, the engine's settings, the launcher or the scheduler."""

import os
import re
from typing import Literal, NamedTuple

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.base.units import MIB
from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.sheet import SettingSheet, SettingSource
from meshwright.readers.commands import ProgramStart
from meshwright.readers.settings import Setting
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.spec.cluster import Cluster, Device
from meshwright.spec.devices import DEFAULT_DEVICE, find_device, match_device
from meshwright.spec.job import MAX_PLANNED_GPUS

_NAMING_A_DEVICE = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "constraint", "partition")
_DEVICE_WORD = re.compile(r"(?<![a-z])([a-z]{1,3}\d{1,4}[sgx]?)(?![a-z\d])(?:[-_](\d{2,3})g)?")
_AROUND_A_DEVICE = re.compile(r"gpu|[dh]gx|nvidia|tesla|(?<=\d)x\d+")
"""What a partition's name may join to its device, as in `gpuA40x4`."""
_TYPED_GPUS = re.compile(r"(?:^|gpu:)(?!gpu)([a-z][\w.-]*):\d", re.IGNORECASE)


class JobHardware(NamedTuple):
    cluster: Cluster
    basis: Literal["flag", "job", "assumed"]
    """What the number of GPUs rests on."""
    sources: dict[str, tuple[SettingSource, ...]]


class _GpuCount(NamedTuple):
    """A job's GPUs in all and in a node, with 0 for what it does not say."""

    gpus: int = 0
    per_node: int = 0
    sources: tuple[SettingSource, ...] = ()


def find_hardware(importer: Importer, sheet: SettingSheet, flags: JobFlags) -> JobHardware:
    device, naming = _device(sheet, flags)
    node = flags.gpus_per_node or device.gpus_per_node
    gpus, each, sources = _count_gpus(importer, sheet, node, has_flag=bool(flags.gpus))
    if gpus and not 0 < gpus <= MAX_PLANNED_GPUS:
        message = f"the job asks for {gpus} GPUs, and 1 to {MAX_PLANNED_GPUS:,} can be estimated"
        raise (sources[0] if sources else sheet.entry).error(message, "Give --gpus N.")
    # A job on part of one node says nothing of the node's size.
    per_node = each if 0 < each < gpus else max(each, node)
    cluster = flags.on_cluster(Cluster(device, gpus or node, per_node))
    return JobHardware(
        cluster,
        "flag" if flags.gpus else "job" if gpus else "assumed",
        {"gpus": sources, "device": naming},
    )


def _device(sheet: SettingSheet, flags: JobFlags) -> tuple[Device, tuple[SettingSource, ...]]:
    """Return the device of the flag, or else one that the scheduler's options name."""
    if device := flags.stated_device():
        return device, ()
    reading, command = sheet.entry.reading, sheet.entry.command
    settings = [*(reading.directives if reading else ())]
    settings += [s for wrapper in (command.wrappers if command else ()) for s in wrapper.settings]
    for setting in settings:
        text = setting.text.lower() if setting.key in _NAMING_A_DEVICE else ""
        for product, size in _DEVICE_WORD.findall(_AROUND_A_DEVICE.sub(" ", text)):
            # Sites call their MI250X and MI300X without the last letter.
            names = (product, f"{product}x") if product.startswith("mi") else (product,)
            for name in names:
                if device := match_device(f"{name} {size}gb" if size else name):
                    return device, (SettingSource(setting),)
    named = (
        _TYPED_GPUS.search(setting.text) for setting in settings if setting.key in _NAMING_A_DEVICE
    )
    lack = next(
        (f"asks for {found[1]}, which is not in the catalogue" for found in named if found),
        "names no device",
    )
    sheet.assumed["device"] = (
        f"The job {lack}, so it is estimated on {DEFAULT_DEVICE}. Give --device."
    )
    return find_device(DEFAULT_DEVICE), ()


def _count_gpus(importer: Importer, sheet: SettingSheet, node: int, has_flag: bool) -> _GpuCount:
    """Return the GPUs by the engine's settings, a log or the launcher, in that order."""
    entry, names = sheet.entry, importer.gpu_settings(sheet)
    unknown = [sheet.unknown[name] for name in names if name in sheet.unknown]
    if not unknown and (own := importer.gpus(sheet)):
        return _GpuCount(*own, sheet.sources_of(names))
    if entry.printed_gpus:
        return _GpuCount(entry.printed_gpus.value, 0, (SettingSource(entry.printed_gpus),))
    count = _launched_gpus(sheet, entry.command, importer, node) if entry.command else _GpuCount()
    unknown += [source for source in count.sources if source.setting.unknown]
    if unknown and not has_flag:
        raise unknown[0].unknown_error("--gpus N")
    return count


def _launched_gpus(
    sheet: SettingSheet, command: ProgramStart, importer: Importer, node: int
) -> _GpuCount:
    def number(setting: Setting | None) -> int:
        return int(setting.value) if setting and not setting.unknown else 0

    def sources(*settings: Setting | None) -> tuple[SettingSource, ...]:
        return tuple(SettingSource(setting) for setting in settings if setting)

    nodes, each, total = command.nodes, command.processes_per_node, command.processes
    # A single task on each node starts a program that fills the node.
    fills_node = importer.engine.per != "gpu" or (
        importer.starts_ranks and total is not None and number(total) == number(nodes) > 0
    )
    if total and not fills_node:
        per_node = number(each) or number(total) // max(number(nodes), 1)
        is_product = each and nodes and not total.unknown
        counting = sources(each, nodes) if is_product else sources(total)
        return _GpuCount(number(total), per_node, counting)
    each = command.gpus_per_node if fills_node or not each else each
    if hosts := _hostfile(command):
        slots = hosts[: number(nodes) or None]
        per_node = number(each) or slots[0]
        return _GpuCount(len(slots) * per_node, per_node, sources(each, nodes, _hosts(command)))
    if not (nodes or each):
        return _GpuCount()
    if not each:
        sheet.assumed["gpus_per_node"] = (
            f"A node is taken to have {node} GPUs. See --gpus-per-node."
        )
    per_node = number(each) or node
    return _GpuCount((number(nodes) or 1) * per_node, per_node, sources(each, nodes))


def _hosts(command: ProgramStart) -> Setting | None:
    launchers = (wrapper for wrapper in command.wrappers if wrapper.name == "deepspeed")
    return next((wrapper.get("--hostfile", "-H") for wrapper in launchers), None)


def _hostfile(command: ProgramStart) -> list[int]:
    """Return each host's GPUs in DeepSpeed's hostfile, if the command names one that is here."""
    named = _hosts(command)
    if not (named and os.path.isfile(path := command.folder / named.text)):  # noqa: PTH113
        return []
    slots: list[int] = []
    remedy = "Write a host as `NAME slots=8`."
    for number, line in enumerate(map(str.strip, read_text(path, MIB).split("\n")), 1):
        if found := re.match(r"[^#\s]\S*\s+slots=(\d{1,4})\b", line):
            slots.append(int(found[1]))
        elif line and not line.startswith("#"):
            message = "DeepSpeed cannot read this line of its hostfile"
            raise InputError(message, file=path, line=number, remedy=remedy)
    if not slots:
        raise InputError("DeepSpeed refuses a hostfile without hosts", file=path, remedy=remedy)
    return slots
