"""Finding a recipe's secrets, and keeping them out of stored files and messages."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from meshwright.base.launch import late, show_late
from meshwright.base.secrets import (
    MASK,
    MIN_UNDECLARED_LENGTH,
    RANDOM_LENGTH,
    Redactor,
    embedded_secrets,
    is_searched_for,
    is_secret,
    secrets_in,
    with_credentials,
    without_credentials,
)
from meshwright.recipe.overrides import is_variable
from meshwright.recipe.tree import Key, Map, Node, Scalar, Seq, dotted, rewrite, texts

_EMBEDDED = "MESHWRIGHT_WRITTEN"


def carrier(key: Key) -> str:
    """Return the name of the variable that passes the secret written at `key` to the agent."""
    if len(key) == 2:
        return str(key[1])
    owner = re.sub("[^A-Za-z0-9]", "_", "_".join(map(str, key[1:-2])))
    return f"MESHWRIGHT_{owner}_{key[-1]}".upper() + "_SECRET"


def spoken(name: str) -> str:
    """Return the phrase by which messages refer to the secret in the variable `name`."""
    return "a token or password" if name.startswith(_EMBEDDED) else f"the value of {name}"


@dataclass(frozen=True)
class Secrets:
    """The secrets that one recipe and its environment hold."""

    declared: tuple[str, ...]
    values: Mapping[str, str]
    """Each secret by its variable's name, whether it is inherited or set by the recipe."""
    given: Mapping[str, str]
    """The part of `values` that the recipe or its command line sets."""
    read: tuple[str, ...] = ()
    """The variables that the recipe reads."""
    holders: Mapping[str, str] = field(default_factory=dict)
    """Inherited variables with credentials inside their values, such as a proxy's URL."""

    @cached_property
    def _redactor(self) -> Redactor:
        return Redactor({**self.holders, **self.values}, self.declared)

    @cached_property
    def _names(self) -> dict[str, str]:
        """The secrets to search for inside other text: variable names by value, longest first."""
        pairs = sorted(self.values.items(), key=lambda pair: (-len(pair[1]), len(pair[0])))
        names: dict[str, str] = {}
        for name, value in pairs:
            if is_searched_for(name, value, self.declared):
                names.setdefault(value, name)
        return names

    @cached_property
    def unmistakable(self) -> dict[str, str]:
        """The part of `_names` that is too long or too specific to appear in text by chance."""
        named = {*self.declared, *self.given, *self.read}
        return {
            value: name
            for value, name in self._names.items()
            if len(value) >= MIN_UNDECLARED_LENGTH
            and (name in named or (len(value) >= RANDOM_LENGTH and not value.startswith("/")))
        }

    @cached_property
    def unguessable(self) -> dict[str, str]:
        """The part of `unmistakable` that is declared or looks random, unlike a word in code."""
        return {
            value: name
            for value, name in self.unmistakable.items()
            if name in self.declared or (len(value) >= RANDOM_LENGTH and re.search(r"\d", value))
        }

    def inside(self, text: str) -> list[str]:
        """Return a description of each unmistakable secret in `text`."""
        return [spoken(name) for value, name in self.unmistakable.items() if value in text]

    def defer(self, text: str) -> str:
        """Return `text` with each secret replaced by a placeholder, which the agent fills in."""
        for value, name in self._names.items():
            if value in text:
                parts = text.split("\0")
                parts[::2] = [part.replace(value, late(name)) for part in parts[::2]]
                text = "\0".join(parts)
        return text

    def defer_at(self, key: Key, text: str) -> str:
        """Like `defer`, for the value of `key`. A secret variable's value is replaced whole."""
        if is_variable(key) and self.given.get(carrier(key)):
            return late(carrier(key))
        return self.defer(text)

    def redact(self, text: str) -> str:
        """Return `text` with its secrets masked, safe to print."""
        return without_credentials(self._redactor.text(show_late(text)))

    def public(self, node: Node, key: Key = ()) -> Node:
        """Return a part of a recipe with its secrets masked, safe to print."""
        return rewrite(node, self._public, key)

    def _public(self, key: Key, text: Scalar) -> str:
        # The variable may stand in a sweep point or under a model's name.
        *_, section, name = ["", "", *dotted(key).split(".")]
        named = section == "env" and is_secret(name, self.declared)
        return MASK if named and text and not is_reference(text) else self.redact(text)


def is_reference(text: str) -> bool:
    """Whether `text` is a single `${...}` with no default value, and so reveals no secret."""
    return re.fullmatch(r"\$\{[\w.:]+(:-)?\}", text) is not None


def find_secrets(
    tree: Map, args: Sequence[str], environ: Mapping[str, str], read: Mapping[str, str]
) -> Secrets:
    """Return the secrets of a resolved recipe, its passed-on arguments and our environment."""
    declared = [str(text) for _, text in texts(tree.get("secrets", Seq()))]
    # Whoever has a webhook's address can post to it, so it is a secret in whole and in part.
    hooks = [str(text) for key, text in texts(tree) if key == ("notify", "webhook") and text]
    long_values = {k: v for k, v in read.items() if len(v) >= MIN_UNDECLARED_LENGTH}
    declared += [name for name, value in long_values.items() if any(value in x for x in hooks)]
    inherited, given = secrets_in(environ, declared), {}
    embedded = [x for before, arg in pairwise(["", *args]) for x in embedded_secrets(arg, before)]
    embedded += [address for address in hooks if "\0" not in address]
    before = ""
    for key, text in texts(tree):
        if is_variable(key) and is_secret(name := str(key[-1]), declared) and "\0" not in text:
            given[carrier(key)] = str(text)
            if name in declared and len(key) > 2:
                declared.append(carrier(key))
        else:
            embedded += embedded_secrets(text, before if isinstance(key[-1], int) else str(key[-1]))
        before = text
    # A recipe may override an inherited secret, yet read its old value through ${env:...}.
    embedded += [v for k, v in inherited.items() if read.get(k) and given.get(k, v) != v]
    known = {*given.values(), *(v for k, v in inherited.items() if k not in given)}
    for index, value in enumerate(dict.fromkeys(x for x in embedded if x not in known), 1):
        given[f"{_EMBEDDED}_{index}_SECRET"] = value
    return Secrets(
        tuple(declared), inherited | given, given, tuple(read), with_credentials(environ)
    )
