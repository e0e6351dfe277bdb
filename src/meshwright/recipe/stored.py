"""The two forms in which a run stores its recipe: resolved, to read, and as written, to resume."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.base.launch import late, resolve_late
from meshwright.base.secrets import without_credentials
from meshwright.recipe.interpolation import escape
from meshwright.recipe.load import ParsedRecipe, Resolved, merged
from meshwright.recipe.overrides import command_line_layer, is_variable
from meshwright.recipe.parse import read_layer
from meshwright.recipe.secrecy import is_reference
from meshwright.recipe.tree import (
    Key,
    Map,
    Node,
    Origin,
    Scalar,
    Seq,
    find,
    nested,
    new_map,
    new_seq,
    rewrite,
    typed,
)


def plain_data(resolved: Resolved) -> dict[str, Any]:
    """Return the resolved recipe without its secrets. Variables and arguments stay text."""

    def verbatim(key: Key, text: Scalar) -> str:
        is_text = is_variable(key) or (key[0] == "roles" and key[2:3] == ("run",))
        return Scalar(text, text.origin, plain=False) if is_text else text

    data: dict[str, Any] = typed(resolved.secrets.public(rewrite(resolved.tree, verbatim)))
    return data


def as_written(resolved: Resolved) -> dict[str, Any]:
    """Return the merged layers with their references intact, and the variables that those read."""
    secrets, source = resolved.secrets, resolved.source

    def encode(node: Node, key: Key) -> Any:
        place, line = node.origin
        if isinstance(node, Map):
            value: Any = {name: encode(item, (*key, name)) for name, item in node.items()}
        elif isinstance(node, Seq):
            value = [encode(item, (*key, index)) for index, item in enumerate(node)]
        elif is_reference(node):
            value = node
        else:
            value = secrets.defer_at(key, without_credentials(node) if key[0] == "assets" else node)
        file = str(place.absolute()) if isinstance(place, Path) else place
        return [value, file, line, isinstance(node, Scalar) and node.plain]

    withheld = {*secrets.values, *secrets.holders}
    tree = merged(resolved.layers)
    for name in ("site", "sweep"):
        tree.pop(name, None)
    return {
        "tree": encode(tree, ()),
        "cwd": str(Path.cwd()),
        "outer_env": sorted(resolved.outer_env),
        "read": {
            name: late(name) if value and name in withheld else secrets.defer(value)
            for name, value in resolved.read.items()
        },
        "args": [secrets.defer(arg) for arg in source.args],
        "role": source.role,
    }


def stored_recipe(record: Mapping[str, Any], overrides: Sequence[str] = ()) -> Resolved:
    """Rebuild the recipe in a run's record as it was submitted, even if its files have changed.

    Secrets were not stored, so each is read again from its file, or else from the environment. One
    that is in neither stays a placeholder.
    """
    written, path = record["written"], Path(record["path"])
    inherited, read = dict(os.environ), cache(read_layer)

    def restored(text: str, quote: Any = str) -> str:
        return resolve_late(text, lambda x: quote(inherited[x]) if x in inherited else late(x))

    def decode(item: Any, key: Key) -> Node:
        value, place, line, plain = item
        in_file = Path(place).is_absolute()
        # A path from the command line stays relative to the folder in which it was typed.
        origin = Origin(Path(place) if in_file else Path(written["cwd"], f"({place})"), line)
        if isinstance(value, dict):
            return new_map(origin, {k: decode(child, (*key, k)) for k, child in value.items()})
        if isinstance(value, list):
            return new_seq(origin, [decode(child, (*key, i)) for i, child in enumerate(value)])
        if in_file and "\0" in value:
            with suppress(InputError):
                now = find(read(Path(place)), key)
                if isinstance(now, Scalar) and _matches_around_secrets(value, now):
                    return now
        return Scalar(restored(value, escape), origin, plain)

    tree = new_map(Origin(path), decode(written["tree"], ()))
    outer = [nested(("env", x), find(tree, ("env", x)) or Scalar("")) for x in written["outer_env"]]
    command_line = merged([*outer, command_line_layer(tree, overrides, {})])
    environ = inherited | {name: restored(value) for name, value in written["read"].items()}
    args = tuple(map(restored, written["args"]))
    source = ParsedRecipe(path, [tree], command_line, inherited, environ, args, written["role"])
    return source.resolve()


def _matches_around_secrets(stored: str, text: str) -> bool:
    """Whether `text` matches the stored text outside the placeholders for its secrets."""
    parts = stored.split("\0")[::2]
    return text.startswith(parts[0]) and text.endswith(parts[-1]) and all(x in text for x in parts)


def recipe_with_assets(record: Mapping[str, Any], overrides: Sequence[str] = ()) -> Resolved:
    """Return the recipe in a run's record, with the paths of the assets that were staged for it."""
    assets = {f"assets.{name}": str(asset["path"]) for name, asset in record["assets"].items()}
    return stored_recipe(record, overrides).filled(assets)
