"""Reading the settings that users give an engine in arguments and in configuration files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.base.files import read_json
from meshwright.engines.interface import SettingError
from meshwright.engines.shared.syntax import Values, flattened

NAME_AS_CONFIG = "Name your file in the role's `settings`, as `config`, to build on it."
"""The remedy for a config file among a role's arguments."""


class SettingNames:
    """A set of dotted names in which overlaps count: with `a.b`, it contains `a` and `a.b.c`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._sections: set[str] = set()
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        self._names.add(name)
        self._sections.update(_parents(name))

    def __contains__(self, name: str) -> bool:
        return name in self._sections or not self._names.isdisjoint([name, *_parents(name)])


def _parents(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


@dataclass(frozen=True)
class UserSettings:
    """All that a user gave an engine, by canonical name. Later fields win over earlier ones."""

    in_file: Values = field(default_factory=dict)
    own: Values = field(default_factory=dict)
    """The role's `settings`."""
    arguments: Values = field(default_factory=dict)
    paths: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The key under which each of `own` was written."""

    @cached_property
    def given(self) -> Values:
        return self.in_file | self.own | self.arguments

    def decided(self, auto_values: Sequence[object]) -> Values:
        """Return the settings whose value is left neither to the engine nor to a reference."""
        return {name: v for name, v in self.given.items() if not is_open(v, auto_values)}

    def only_in_file(self, name: str) -> bool:
        return name not in self.own and name not in self.arguments

    def key_of(self, name: str) -> tuple[str, ...]:
        """Return the key of the role that holds a setting."""
        return ("run",) if name in self.arguments else ("settings", *self.paths.get(name, ()))


def is_open(value: object, auto_values: Sequence[object]) -> bool:
    """Return whether a value is one that the engine, the plan or the run fills in."""
    is_reference = isinstance(value, str) and ("${" in value or is_resolved_at_start(value))
    return is_reference or value in auto_values


def is_resolved_at_start(value: object) -> bool:
    """Return whether a value holds a secret or an address, which is filled in at the start."""
    # Such a value is marked by NUL, which JSON escapes at any depth of a list or a map.
    return "\\u0000" in json.dumps(value)


def read_config(name: object, workdir: Path) -> Values:
    """Return the settings in a JSON or YAML file of the user's."""
    if name is None:
        return {}
    from meshwright.recipe.parse import MAX_BYTES, read_layer
    from meshwright.recipe.tree import typed

    if not isinstance(name, str) or is_resolved_at_start(name):
        raise SettingError(("settings", "config"), "`config` must be the path of a file")
    path = workdir / Path(name).expanduser()
    tree = read_json(path, MAX_BYTES) if path.suffix == ".json" else typed(read_layer(path))
    values = flattened(tree)
    if not values:
        raise InputError("it holds no settings", file=path)
    return values
