"""A YAML, JSON or TOML config as flat settings, each with its file and line."""

from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.readers.config_syntax import ConfigEntry, ConfigSyntaxError, entries_of
from meshwright.readers.secrecy import masked
from meshwright.readers.settings import Setting, setting_of
from meshwright.readers.values import Passage, Value, Word, text_of


class Config:
    """The settings of one config, by dotted key. Its text may be a script's here-document."""

    def __init__(self, text: Value, format: str, path: Path | None) -> None:
        self.path, self.format = path, format
        self.passage = Passage(text)
        try:
            entries = entries_of(self.passage.text, format)
        except RecursionError:
            raise InputError("it is nested too deeply", file=path) from None
        except ConfigSyntaxError as error:
            file, line = self.passage.place(min(error.offset, max(len(self.passage.text) - 1, 0)))
            message = f"not valid {format.upper()}: {masked(error.problem)}"
            raise InputError(
                message, file=file or path, line=line or None, remedy=error.remedy
            ) from None
        self.entries = {".".join(entry.key): entry for entry in entries}
        self.settings = {
            name: self._setting(name, entry)
            for name, entry in self.entries.items()
            if not entry.table
        }

    def __repr__(self) -> str:
        return f"Config({str(self.path)!r})"

    def get(self, *names: str) -> Setting | None:
        """Return the first of some keys that the config has."""
        return next((self.settings[name] for name in names if name in self.settings), None)

    def _setting(self, name: str, entry: ConfigEntry) -> Setting:
        start, end = entry.start, entry.end
        if isinstance(entry.value, str) and self.passage.text[start + 1 : end - 1] == entry.value:
            start, end = start + 1, end - 1
        label = Word(self.passage.part(entry.key_start, entry.key_start + 1))
        setting = setting_of(name, [Word(self.passage.part(start, end))], label)
        value: Any = None if setting.unknown else entry.value
        if not setting.unknown and setting.text != text_of(setting.words[0].value):
            value = setting.text  # It holds a secret.
        return setting._replace(value=value)
