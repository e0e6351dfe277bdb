"""Each value of a recipe, with where it was written and what it overrode."""

import json
import re
from dataclasses import dataclass
from typing import Any

from meshwright.base.errors import InputError, nearest
from meshwright.recipe.load import Resolved
from meshwright.recipe.tree import (
    DEFAULTS,
    Key,
    Map,
    Node,
    Origin,
    Seq,
    dotted,
    find,
    is_blank,
    leaves,
    split_key,
)
from meshwright.recipe.validate import default_at, keys_at


@dataclass(frozen=True)
class Setting:
    """What one layer says of a key, without secrets."""

    value: Node
    origin: Origin

    def as_json(self) -> dict[str, Any]:
        return {"value": self.value, "file": str(self.origin.source), "line": self.origin.line}


@dataclass(frozen=True)
class Explanation:
    key: str
    final: Setting
    written: Node | None = None
    """Where it holds references: the value before they were replaced."""
    overrode: tuple[Setting, ...] = ()
    """The nearest layer first."""

    def as_json(self) -> dict[str, Any]:
        overrode = [setting.as_json() for setting in self.overrode]
        return {
            "key": self.key,
            **self.final.as_json(),
            "written": self.written,
            "overrode": overrode,
        }

    def text(self) -> str:
        lines = [f"{self.key} = {one_line(self.final.value)}  # {self.final.origin}"]
        lines += [f"    written as {one_line(self.written)}"] if self.written is not None else []
        lines += [f"    overrides {one_line(x.value)}  # {x.origin}" for x in self.overrode]
        return "\n".join(lines)


def explain(resolved: Resolved, name: str = "") -> list[Explanation]:
    """Explain every key that some layer sets or, under a dotted `name`, the defaults as well."""
    key = split_key(resolved.tree, name) if name else ()
    node = find(resolved.tree, key)
    found = [] if node is None else [_explain(resolved, *leaf) for leaf in leaves(node, key)]
    if not name:
        return found
    if key[0] in ("roles", "pools", "assets", "checks") and find(resolved.tree, key[:2]) is None:
        key = key[:2]
    elif node is None and key[-1] in keys_at(key[:-1]):
        unset = Setting(default_at(key) or Map(), DEFAULTS)
        return _defaults(resolved, key) or [Explanation(name, unset)]
    if node is None:
        parent = find(resolved.tree, key[:-1])
        names = [*(parent if isinstance(parent, Map) else ()), *keys_at(key[:-1])]
        known = [dotted((*key[:-1], x)) for x in names] or [
            dotted(k) for k, _ in leaves(resolved.tree)
        ]
        raise InputError(f"unknown key {name!r}", remedy=nearest(dotted(key), known))
    return found + _defaults(resolved, key)


def _defaults(resolved: Resolved, key: Key) -> list[Explanation]:
    unset = [(*key, name) for name in keys_at(key) if find(resolved.tree, (*key, name)) is None]
    return [Explanation(dotted(k), Setting(x, DEFAULTS)) for k in unset if (x := default_at(k))]


def _explain(resolved: Resolved, key: Key, node: Node) -> Explanation:
    def setting(value: Node) -> Setting:
        return Setting(resolved.secrets.public(value, key), value.origin)

    said = [x for layer in resolved.layers if (x := find(layer, key)) is not None]
    said = [x for x in said[:-1] if not is_blank(x)] + said[-1:]
    if not said:  # It is part of what a reference brought in.
        return Explanation(dotted(key), setting(node))
    *earlier, last = map(setting, said)
    if not earlier and (default := default_at(key)) and default != node:
        earlier = [setting(default)]
    final = Setting(setting(node).value, last.origin)
    written = last.value if last.value != final.value else None
    return Explanation(dotted(key), final, written, tuple(reversed(earlier)))


def one_line(node: Node | str, inside: bool = False) -> str:
    """Return a value in YAML's flow style, with quotes only where it could be misread."""
    if isinstance(node, Map):
        return "{" + ", ".join(f"{k}: {one_line(v, True)}" for k, v in node.items()) + "}"
    if isinstance(node, Seq):
        return "[" + ", ".join(one_line(item, True) for item in node) + "]"
    unclear = re.search(r"[\s,\[\]]" if inside else r"^\s|\s$|\s#", node)
    return node if node and node.isprintable() and not unclear else json.dumps(node)
