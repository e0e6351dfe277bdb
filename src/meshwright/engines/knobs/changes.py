"""From a setting's canonical name and new value to a change in the user's own files and words."""

from typing import Any

from meshwright.engines.importers.sheet import SettingSource
from meshwright.engines.knobs.base import EngineKnobs
from meshwright.readers.commands import ProgramStart, Wrapper
from meshwright.readers.configs import Config
from meshwright.readers.editing import REMOVED, Change


def change_for(knobs: EngineKnobs, name: str, value: Any) -> Change | None:
    """Return the change that gives a setting a value, or None if it has that value already.

    None removes the setting. A `+` before the name marks a key that the engine's config may lack.
    """
    entry, plain = knobs.sheet.entry, name.lstrip("+")
    source, old = knobs.source(plain), knobs.value(plain)
    is_known = knobs.sheet.key(plain) not in knobs.sheet.unknown
    if is_known and old == value and (source or value is None):
        return None
    if entry.printed:  # There is no file, and so nothing to add to or to remove from.
        printed = source.setting.name if source else plain
        return Change(None, printed, value) if value or source else None  # type: ignore[arg-type]
    if source and source.holder and not _is_inherited(knobs, plain, source):
        return _spelled(knobs, source.holder, source.setting.name, value, source)
    if entry.config and (knobs.adds_to_config or not entry.command):
        return Change(entry.config, source.setting.key if source else plain, value)
    if entry.command is None or value is None:
        return None
    flag = knobs.flag(name)
    if value is False and flag.startswith("-") and not knobs.spells_booleans:
        return None
    return _spelled(knobs, entry.command, flag, value, None)


def _is_inherited(knobs: EngineKnobs, name: str, source: SettingSource) -> bool:
    """Return whether a setting stands in a config that the job's builds on, as others may."""
    key = knobs.sheet.key
    is_other = isinstance(source.holder, Config) and source.holder is not knobs.sheet.entry.config
    return is_other and key(source.setting.key) == key(name)


def _spelled(
    knobs: EngineKnobs,
    holder: ProgramStart | Wrapper | Config,
    name: str,
    value: Any,
    source: SettingSource | None,
) -> Change:
    if isinstance(holder, Config) or not name.startswith("-"):
        return Change(holder, name, value)
    is_bare = source is not None and not source.setting.words
    is_off_if_absent = not knobs.engine.engine_defaults.get(knobs.sheet.key(name))
    if value is None or (value is False and is_bare and is_off_if_absent):
        return Change(holder, name, REMOVED)
    if isinstance(value, bool) and knobs.spells_booleans and (is_bare or not source):
        return Change(holder, name, str(value))
    return Change(holder, name, value)
