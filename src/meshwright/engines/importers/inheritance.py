"""Configs that build on others, and OmegaConf's references between their values."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.engines.importers.sheet import SettingSheet, SettingSource
from meshwright.engines.reading.arguments import typed_value
from meshwright.readers.configs import Config
from meshwright.readers.secrecy import masked
from meshwright.readers.values import Unknown

MOST_PARENTS = 32
MOST_REFERENCES = 64
_LONGEST_VALUE = 4096
_REFERENCE = re.compile(r"\$\{([^${}]*)\}")
_RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "mul": lambda a, b: float(a) * float(b),
    "div": lambda a, b: float(a) / float(b),
    "add": lambda a, b: float(a) + float(b),
    "max": lambda a, b: max(float(a), float(b)),
}


def load_inherited(
    sheet: SettingSheet,
    config: Config,
    key: str,
    *,
    built_in: Collection[str] = (),
    if_missing: Collection[str] = (),
) -> None:
    """Load the files that a config's `key` names, and theirs, and then the config itself.

    The files that are `built_in` hold the engine's own defaults, which its table already has. The
    table also stands in for those in `if_missing`, where they are not there.
    """
    loaded: list[Config] = []

    def load(child: Config) -> None:
        loaded.append(child)
        if len(loaded) > MOST_PARENTS:
            message = f"the config builds on more than {MOST_PARENTS} files, or on itself"
            raise InputError(message, file=config.path)
        named = child.settings.get(key)
        listed = named.value if named else None
        for name in listed if isinstance(listed, list) else [listed]:
            if not (named and isinstance(name, str)) or name == "_self_":
                continue
            if Path(name).name in built_in:
                continue
            parent = _parent(sheet, child, name)
            if parent is None and Path(name).name in if_missing:
                sheet.assumed[key] = f"{name} is not here, and is taken to be as it is shipped."
                continue
            if parent is None:
                remedy = "Run this beside the files that the config builds on."
                raise SettingSource(named).error(f"its {key} {name} is not there", remedy)
            load(parent)
        sheet.load_config(child)

    load(config)


def _parent(sheet: SettingSheet, child: Config, name: str) -> Config | None:
    reading, folder = sheet.entry.reading, (child.path or Path()).parent
    # MaxText also looks in the folder of all its configs, which lies above.
    for start in (folder, *folder.absolute().parents[:3]):
        for path in (start / name, start / f"{name}.yaml"):
            if reading and os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a long name)
                return reading.config_at(Path(os.path.normpath(path)))
    return None


def resolve_references(sheet: SettingSheet) -> None:
    """Replace each `${other.setting}` by its value. One that cannot be resolved is unknown."""
    resolved: dict[str, tuple[Any, list[str]]] = {}
    for name, value in sheet.values.items():
        if isinstance(value, str) and "${" in value:
            origins: list[str] = []
            try:
                resolved[name] = _resolve(sheet, name, origins), origins
            except (LookupError, TypeError, ValueError, ArithmeticError):
                resolved[name] = None, []
    for name, (value, origins) in resolved.items():
        if origins:
            sheet.put(name, value, *reversed(origins), name)
        elif sources := sheet.sources[name]:
            setting = sources[0].setting
            cause = f"{sheet.values[name]} is resolved when the job starts"
            setting = setting._replace(unknown=Unknown(cause, setting.file, setting.line))
            sheet.drop(name)
            sheet.unknown[name] = SettingSource(setting, sources[0].holder)


def _resolve(sheet: SettingSheet, name: str, origins: list[str]) -> Any:
    value = sheet.values[name]
    while isinstance(value, str) and (found := _REFERENCE.search(value)):
        origins.append(name)
        if len(origins) > MOST_REFERENCES or len(value) > _LONGEST_VALUE:
            raise ValueError(value)
        result = _referred(sheet, name, found[1].strip(), origins)
        whole = found[0] == value
        value = result if whole else f"{value[: found.start()]}{result}{value[found.end() :]}"
    return value


def _referred(sheet: SettingSheet, holder: str, text: str, origins: list[str]) -> Any:
    resolver, colon, rest = text.partition(":")
    arguments = [each.strip() for each in rest.split(",", 1)]
    if resolver in _RESOLVERS and colon:
        result = _RESOLVERS[resolver](*arguments)
        return int(result) if result % 1 == 0 else result
    if resolver == "oc.env" and colon:
        command = sheet.entry.command
        variables = {k: v.value for k, v in command.env.items()} if command else os.environ
        if (value := variables.get(arguments[0])) is None:
            return typed_value(arguments[1])
        return typed_value(masked(str(value), arguments[0]))
    if colon and resolver != "oc.select":
        raise KeyError(resolver)
    path = arguments[0] if colon else text
    if dots := len(path) - len(path.lstrip(".")):
        path = ".".join([*holder.split(".")[:-dots], path[dots:]])
    name = sheet.key(path)
    if colon and name not in sheet.values and name not in sheet.unknown:
        return typed_value(arguments[1]) if arguments[1:] else None
    origins.append(name)
    return _resolve(sheet, name, origins)
