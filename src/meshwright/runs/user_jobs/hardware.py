"""The devices of a user's job: from flags, the engine's settings, the launcher or the scheduler."""

import re
from typing import Literal, NamedTuple

from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.sheet import SettingSheet, SettingSource
from meshwright.readers.commands import Command
from meshwright.readers.settings import Setting
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.spec.cluster import Cluster, Device
from meshwright.spec.devices import DEFAULT_DEVICE, find_device, match_device
from meshwright.spec.job import MAX_PLANNED_GPUS

_NAMING_A_DEVICE = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "constraint", "partition")
_TAKES_THE_NODE = ("deepspeed", "accelerate")


class JobHardware(NamedTuple):
    cluster: Cluster
    basis: Literal["flag", "job", "assumed"]
    """What the number of GPUs rests on."""
    sources: dict[str, tuple[SettingSource, ...]]


def find_hardware(importer: Importer, sheet: SettingSheet, flags: JobFlags) -> JobHardware:
    device, naming = _device(sheet, flags)
    node = flags.gpus_per_node or device.gpus_per_node
    names = importer.gpu_settings(sheet)
    lacking = next((sheet.unknown[name] for name in names if name in sheet.unknown), None)
    if lacking and not flags.gpus and sheet.entry.command and not sheet.entry.command.processes:
        raise lacking.unknown_error("--gpus N")
    own = None if lacking else importer.gpus(sheet)
    sources = sheet.sources_of(names)
    gpus, each = own or (0, 0)
    if not own and (printed := sheet.entry.printed_gpus):
        gpus, sources = printed.value, (SettingSource(printed),)
    elif not own and (command := sheet.entry.command):
        settings = _counting_settings(command, importer, bool(flags.gpus))
        sources = tuple(SettingSource(s) for s in dict.fromkeys(map(_hashable, settings)))
        gpus, each = _launched_gpus(command, importer, node)
    basis: Literal["flag", "job", "assumed"] = (
        "flag" if flags.gpus else "job" if gpus else "assumed"
    )
    if gpus and not 0 < gpus <= MAX_PLANNED_GPUS:
        message = f"the job asks for {gpus} GPUs, and at most {MAX_PLANNED_GPUS:,} can be estimated"
        raise (sources[0] if sources else sheet.entry).error(message, "Give --gpus N.")
    # A job on part of one node says nothing of the node's size.
    per_node = each if 0 < each < gpus else max(each, node)
    cluster = flags.on_cluster(Cluster(device, gpus or node, per_node))
    return JobHardware(cluster, basis, {"gpus": sources, "device": naming})


def _hashable(setting: Setting) -> Setting:
    return setting._replace(words=(), label=None)


def _device(sheet: SettingSheet, flags: JobFlags) -> tuple[Device, tuple[SettingSource, ...]]:
    """Return the device of the flag, or else one that the scheduler's options name."""
    if device := flags.stated_device():
        return device, ()
    reading, command = sheet.entry.reading, sheet.entry.command
    settings = [*(reading.directives if reading else ())]
    settings += [s for w in (command.wrappers if command else ()) for s in w.settings]
    for setting in settings:
        if setting.key not in _NAMING_A_DEVICE:
            continue
        words = re.findall(r"[a-z]{1,3}\d{1,4}[a-z]?(?:[-_]\d\dgb?)?", setting.text.lower())
        for word in words:
            if device := match_device(
                re.sub(r"(?<=\d)g$", "gb", word) if "0" in word[-2] else word
            ):
                return device, (SettingSource(setting),)
    sheet.assumed["device"] = (
        f"The job names no device, so it is estimated on {DEFAULT_DEVICE}. Give --device."
    )
    return find_device(DEFAULT_DEVICE), ()


def _counting_settings(command: Command, importer: Importer, has_flag: bool) -> list[Setting]:
    """Return the launcher's options that count the GPUs. Each must be known, unless a flag does."""
    by_process = None if importer.engine.per != "gpu" else command.processes
    parts = [command.processes_per_node, command.nodes] if by_process else []
    if by_process and not (by_process.unknown or all(parts)):
        parts = [by_process]
    parts = parts or [_gpus_per_node(command, importer), command.nodes]
    settings = [setting for setting in parts if setting]
    for setting in (*filter(None, [by_process]), *settings):
        if setting.unknown and not has_flag:
            raise SettingSource(setting).unknown_error("--gpus N")
    return settings


def _gpus_per_node(command: Command, importer: Importer) -> Setting | None:
    processes = command.processes_per_node if importer.engine.per == "gpu" else None
    return processes or command.gpus_per_node


def _launched_gpus(command: Command, importer: Importer, node: int) -> tuple[int, int]:
    """Return the GPUs in all and in a node, with 0 for what the launcher does not say."""

    def count(setting: Setting | None) -> int:
        return int(setting.value) if setting and not setting.unknown else 0

    nodes, each = count(command.nodes), count(_gpus_per_node(command, importer))
    if importer.engine.per == "gpu" and (total := count(command.processes)):
        # One task for each node starts a program that fills the node.
        if not (total == nodes and importer.starts_ranks):
            return total, each or total // max(nodes, 1)
        each = count(command.gpus_per_node)
    if not (nodes or each):
        return 0, 0
    return (nodes or 1) * (each or node), each or node
