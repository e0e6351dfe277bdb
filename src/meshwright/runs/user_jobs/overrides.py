"""Refusing a `KEY=VALUE` after a job that would have no effect, which is most likely a slip."""

import re
from collections.abc import Mapping

from meshwright.base.errors import InputError, unknown
from meshwright.base.similar import closest
from meshwright.engines.importers.entry import JobEntry
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.reading.tracing import ReadingTrace
from meshwright.readers.reading import Reading
from meshwright.readers.values import text_of

_READ_BY_ENGINES = re.compile(
    r"(PYTORCH|PET|SLURM|ACCELERATE|PARALLELISM|M)_\w+"
    r"|NNODES|NPROC_PER_NODE|CUDA_DEVICE_MAX_CONNECTIONS"
)
"""The variables of launchers and engines that can change an estimate."""


def is_for_script(name: str, reading: Reading) -> bool:
    """Return whether an override is meant for the script, and not for the engine's settings."""
    if name.isupper() or name in reading.consulted:
        return True
    return name not in reading.replaced and name in _expanded_names(reading)


def check_variables(entry: JobEntry, reading: Reading, variables: Mapping[str, str]) -> None:
    """Refuse a variable that the script assigns without looking at it, or that nothing reads."""
    passed_on = entry.command.env.raw if entry.command else {}
    known = _expanded_names(reading) | reading.consulted | set(reading.replaced)
    for name, value in variables.items():
        if name not in passed_on or text_of(passed_on[name]) != value:
            _refuse_if_replaced(name, reading)
        if name not in known and not _READ_BY_ENGINES.fullmatch(name):
            meant = closest(name, sorted(known))
            remedy = f"Did you mean {meant!r}?" if meant else "Give a flag such as --gpus or --tp."
            message = f"neither the script nor the estimate reads the variable {name}"
            raise InputError(message, file=reading.path, remedy=remedy)


def check_settings(sheet: SettingSheet, trace: ReadingTrace) -> None:
    """Refuse a setting that neither the job nor the estimate has."""
    known = {*trace.consulted, *sheet.used, *sheet.replaced}
    for setting in sheet.overrides:
        if sheet.key(setting.key) not in known:
            if sheet.entry.reading:
                _refuse_if_replaced(setting.name, sheet.entry.reading)
            raise unknown("variable or setting", setting.name, sorted(known))


def _refuse_if_replaced(name: str, reading: Reading) -> None:
    if name in reading.replaced and name not in reading.consulted:
        file, line = reading.replaced[name]
        raise InputError(
            f"the script sets {name} itself, so a value from outside has no effect",
            file=file,
            line=line or None,
            remedy=f"Write {name}=${{{name}:-DEFAULT}} there, or give a flag such as --tp.",
        )


def _expanded_names(reading: Reading) -> set[str]:
    """Return the variables that the job's scripts and configs expand, in any branch."""
    texts = " ".join(source.text for source in (reading.source, *reading.files.sources.values()))
    return set(re.findall(r"\$\{?(?:oc\.env: *)?([A-Za-z_]\w*)", texts))
