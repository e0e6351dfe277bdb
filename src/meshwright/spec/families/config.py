"""Checked access to a `config.json`, in which absent keys take transformers' defaults."""

import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.spec.shapes import LARGEST_DIMENSION, MOST_LAYERS

Shape = dict[str, Any]
Reader = Callable[["ModelConfig"], Shape]
# The names that older checkpoints give to layer types.
_RENAMED_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


class NoNativeReaderError(InputError):
    """A config that may be sound, but whose architecture no reader describes."""


@cache
def transformers_defaults() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("defaults.toml").read_text())


@dataclass(frozen=True)
class ModelConfig:
    """A config, or a section of one. Methods that take several keys take synonyms."""

    kind: str
    """Its `model_type`."""
    given: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    """The section's name and a dot, for messages."""

    @classmethod
    def of(cls, kind: str, given: Mapping[str, Any], prefix: str = "") -> "ModelConfig":
        return cls(kind, given, transformers_defaults().get(kind, {}), prefix)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ModelConfig":
        return replace(self, defaults={**self.defaults, **defaults})

    def section(self, key: str, kind: str) -> "ModelConfig":
        """Return a nested config, read as one of this `model_type`."""
        given = {} if self.get(key) is None else self.get(key)
        if not isinstance(given, Mapping):
            raise InputError(f"{self.prefix}{key} is of the wrong type: it must be an object")
        return ModelConfig.of(kind, given, f"{self.prefix}{key}.")

    def get(self, *keys: str) -> Any:
        """Return a value unchecked. An explicit null stays None, as it does in transformers."""
        for values in (self.given, self.defaults):
            if found := [values[key] for key in keys if key in values]:
                return next((value for value in found if value is not None), None)
        return None

    def count(self, *keys: str, limit: int = LARGEST_DIMENSION) -> int:
        """Return a whole number, which is zero if it is absent or null."""
        value = self.get(*keys)
        if value is None:
            return 0
        if type(value) not in (int, float) or not 0 <= value <= limit or value % 1:
            raise self.invalid(self._given_name(keys), f"a whole number up to {limit}")
        return int(value)

    def size(self, *keys: str, limit: int = LARGEST_DIMENSION) -> int:
        """Return a whole number above zero."""
        if self.get(*keys) is None:
            raise InputError(f"it lacks {self.prefix}{self._given_name(keys)}")
        if size := self.count(*keys, limit=limit):
            return size
        raise self.invalid(self._given_name(keys), "above zero")

    def size_or(self, key: str, otherwise: int) -> int:
        """Return a whole number above zero, or `otherwise` if it is absent or null."""
        return otherwise if self.get(key) is None else self.size(key)

    def _given_name(self, keys: tuple[str, ...]) -> str:
        return next((key for key in keys if key in self.given), keys[0])

    def flag(self, key: str) -> bool:
        if self.get(key) not in (None, True, False):
            raise self.invalid(key, "true or false")
        return bool(self.get(key))

    def numbers(self, key: str) -> list[int]:
        """Return a list of whole numbers, which is empty if it is absent or null."""
        values = self.get(key) or []
        if not isinstance(values, list | tuple) or not all(isinstance(n, int) for n in values):
            raise self.invalid(key, "a list of whole numbers")
        return list(values)

    @property
    def layers(self) -> int:
        names = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        return self.size(*names, limit=MOST_LAYERS)

    def per_layer(self, key: str, layers: int, allowed: Collection[str]) -> list[str]:
        """Return the type of each layer, or an empty list if the config does not list them."""
        listed = self.get(key)
        if listed is None:
            return []
        if not isinstance(listed, list | tuple) or not all(isinstance(t, str) for t in listed):
            raise self.invalid(key, "a list of names")
        if len(listed) < layers:
            raise InputError(f"{self.prefix}{key} lists {len(listed)} layers, not {layers}")
        types = [_RENAMED_LAYER_TYPES.get(name, name) for name in map(str, listed[:layers])]
        if others := set(types) - set(allowed):
            raise self.not_understood(f"{min(others)!r} in {self.prefix}{key}")
        return types

    def require_unset(self, *keys: str) -> None:
        """Refuse the keys that would change the architecture in a way that the reader ignores."""
        for key in keys:
            if self.get(key):
                raise self.not_understood(self.prefix + key)

    def not_understood(self, what: str) -> NoNativeReaderError:
        return NoNativeReaderError(f"a {self.kind} model with {what} has no native reader")

    def invalid(self, key: str, expected: str) -> InputError:
        return InputError(f"{self.prefix}{key} must be {expected}, not {self.get(key)!r:.80}")
