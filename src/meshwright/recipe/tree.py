"""A recipe before validation: maps, lists and scalars that know where they were written."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.base.errors import InputError

Key = tuple[str | int, ...]
NULLS = ("null", "Null", "NULL", "~")
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")


class Origin(NamedTuple):
    """Where a value was written: a file and line, or a layer such as the command line."""

    source: Path | str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else str(self.source)

    @property
    def folder(self) -> Path:
        """The folder against which relative paths written here are resolved."""
        return (self.source.parent if isinstance(self.source, Path) else Path()).absolute()

    def error(self, message: str, remedy: str = "") -> InputError:
        return InputError(message, file=self.source, line=self.line, remedy=remedy)


DEFAULTS = Origin("default")
POINT = Origin("sweep point")
COMMAND_LINE = Origin("command line")


class Scalar(str):
    """A YAML scalar, kept as text. Its reader decides whether `1.10` or `no` is a string."""

    origin: Origin
    plain: bool
    """Written without quotes, so it may be a number, a boolean or null."""

    def __new__(cls, text: str, origin: Origin = DEFAULTS, plain: bool = True) -> "Scalar":
        self = super().__new__(cls, text)
        self.origin, self.plain = origin, plain
        return self


class Map(dict[str, "Node"]):
    origin = DEFAULTS


class Seq(list["Node"]):
    origin = DEFAULTS


Node = Scalar | Map | Seq


class WrittenFloat(float):
    """A number that prints as it was written, so `1e-4` reaches a command line unchanged."""

    text: str

    def __str__(self) -> str:
        return self.text


def new_map(origin: Origin, items: Any = ()) -> Map:
    node = Map(items)
    node.origin = origin
    return node


def new_seq(origin: Origin, items: Any = ()) -> Seq:
    node = Seq(items)
    node.origin = origin
    return node


def moved(node: Node, origin: Origin) -> Node:
    """Return `node` as if it had been written at `origin`."""
    if isinstance(node, Scalar):
        return Scalar(node, origin, node.plain)
    return new_map(origin, node) if isinstance(node, Map) else new_seq(origin, node)


def is_blank(value: object) -> bool:
    """Whether a key was written with no value, as in `env:`."""
    return isinstance(value, Scalar) and value.plain and not value


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, Scalar) and value.plain and value in ("", *NULLS))


def to_node(value: Any, origin: Origin) -> Node:
    """Return a Python value as the tree that YAML would have given."""
    if isinstance(value, Scalar | Map | Seq):
        return value
    if isinstance(value, Mapping):
        return new_map(origin, {str(key): to_node(item, origin) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return new_seq(origin, [to_node(item, origin) for item in value])
    if value is None or isinstance(value, bool):
        return Scalar({None: "null", True: "true", False: "false"}[value], origin)
    return Scalar(str(value), origin, plain=isinstance(value, int | float))


def typed(value: Any) -> Any:
    """Turn a tree from `parse_yaml` into plain Python data, by the rules of YAML 1.2."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Scalar):
        return value
    if not value.plain:
        return str(value)
    if is_null(value):
        return None
    if value in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return value[0] in "tT"
    if _INTEGER.fullmatch(value):
        return int(value)
    if _FLOAT.fullmatch(value) and abs(number := WrittenFloat(value)) < float("inf"):
        number.text = str(value)
        return number
    return str(value)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def split_key(tree: Node | None, name: str) -> Key:
    """Return the path of a dotted name. A key of `tree` that itself holds dots stays whole."""
    parts, key = name.split("."), []
    while parts:
        count = 1
        if isinstance(tree, Map):
            lengths = range(min(len(parts), 16), 0, -1)
            count = next((n for n in lengths if ".".join(parts[:n]) in tree), 1)
        key.append(".".join(parts[:count]))
        tree = find(tree, key[-1:])
        del parts[:count]
    return tuple(key)


def find(tree: Node | None, key: Key | list[str]) -> Node | None:
    for part in key:
        if isinstance(tree, Map):
            tree = tree.get(str(part))
        elif isinstance(tree, Seq) and re.fullmatch("[0-9]{1,9}", str(part)):
            tree = tree[int(part)] if int(part) < len(tree) else None
        else:
            return None
    return tree


def origin_of(tree: Node, key: Key) -> Origin:
    """Return where `key` was written or, if it is absent, where its nearest parent was."""
    for part in key:
        if (child := find(tree, (part,))) is None:
            break
        tree = child
    return tree.origin


def leaves(node: Node, key: Key = ()) -> Iterator[tuple[Key, Node]]:
    """Yield the key and value of each scalar, list and empty map under `node`."""
    if isinstance(node, Map) and (node or not key):
        for name, child in node.items():
            yield from leaves(child, (*key, name))
    else:
        yield key, node


def texts(node: Node, key: Key = ()) -> Iterator[tuple[Key, Scalar]]:
    """Yield the key and value of each scalar under `node`, including those in lists."""
    if isinstance(node, Scalar):
        yield key, node
    else:
        for part, child in node.items() if isinstance(node, Map) else enumerate(node):
            yield from texts(child, (*key, part))


def rewrite(node: Node, change: Callable[[Key, Scalar], str], key: Key = ()) -> Node:
    """Return a copy of `node` with each scalar replaced by `change(key, scalar)`."""
    if isinstance(node, Map):
        return new_map(node.origin, {k: rewrite(v, change, (*key, k)) for k, v in node.items()})
    if isinstance(node, Seq):
        return new_seq(node.origin, [rewrite(v, change, (*key, i)) for i, v in enumerate(node)])
    text = change(key, node)
    return text if isinstance(text, Scalar) else Scalar(text, node.origin, node.plain)


def merge(below: Node | None, above: Node) -> Node:
    """Return `above` merged over `below`, changing neither. Maps merge; all else replaces."""
    if not isinstance(below, Map):
        return above
    if not isinstance(above, Map):
        # A section whose entries are all commented out keeps the lower layer's entries.
        return below if is_blank(above) else above
    merged = new_map(above.origin if isinstance(above.origin.source, Path) else below.origin, below)
    for name, child in above.items():
        merged[name] = merge(below.get(name), child)
    return merged


def nested(key: Key, node: Node) -> Node:
    """Return a layer that sets only `key`, to `node`."""
    for part in reversed(key):
        node = new_map(node.origin, {str(part): node})
    return node
