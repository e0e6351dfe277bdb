"""Parsing YAML into a tree of strings, with limits on its size and depth."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.base.units import KIB
from meshwright.base.yaml_errors import key_fault, syntax_error
from meshwright.recipe.tree import Map, Node, Origin, Scalar, Seq, is_null, moved, new_map, new_seq

MAX_BYTES = 256 * KIB
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""The most values in a file, counting each alias as the values that it expands to."""
VALUE_LENGTH = 80
"""Text counts as one value per this many characters, so that aliases cannot exhaust memory."""


def read_layer(path: Path) -> Map:
    """Return the keys of one recipe or site file."""
    tree = parse_yaml(read_text(path, MAX_BYTES), path)
    if is_null(tree):
        return new_map(Origin(path, 1))
    if not isinstance(tree, Map):
        raise tree.origin.error(
            "expected keys and their values, such as `roles:`",
            "`mw init` writes a recipe to start from.",
        )
    return tree


def parse_yaml(text: str, source: Path | str) -> Node:
    """Parse YAML into a tree whose values know their line. `source` names it in errors."""
    try:
        return _TreeBuilder(YAML(typ="base", pure=True).parse(text), source).document()
    except YAMLError as error:
        raise syntax_error(error, text, source) from None
    except (AssertionError, ValueError, OverflowError) as error:
        # How the scanner reports an unknown %YAML version or an impossible \U escape.
        raise InputError(f"not valid YAML: {error}", file=source) from None


def _checked_text(text: str, origin: Origin) -> str:
    """Join the surrogate pairs that JSON writes, and refuse text that no process can receive."""
    if "\0" in text:
        raise origin.error("a NUL character, which no argument or variable can hold")
    try:
        text = text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")
        os.fsencode(text)
    except UnicodeDecodeError:
        raise origin.error("a \\u escape that is half of a character") from None
    except UnicodeEncodeError as error:
        message = f"a character that this shell's locale, {error.encoding}, cannot pass on"
        raise origin.error(message, "Export LC_ALL=C.UTF-8.") from None
    return text


class _TreeBuilder:
    """Builds a tree from ruamel's events. Its own composer has no limits, and converts scalars."""

    def __init__(self, stream: Iterator[Any], source: Path | str) -> None:
        self.stream, self.source = stream, source
        self.anchors: dict[str, tuple[Node, int, int]] = {}
        """Each anchor's node, how many values it holds, and how deep they nest."""
        self.values = self.deepest = 0

    def document(self) -> Node:
        tree: Node | None = None
        for event in self.stream:
            if isinstance(event, events.NodeEvent):
                node = self.node(event, self.origin(event), 0)
                if tree is not None and not is_null(tree) and not is_null(node):
                    raise node.origin.error("a second YAML document", "Remove the `---` above it.")
                tree = node if tree is None or is_null(tree) else tree
        return Scalar("", Origin(self.source)) if tree is None else tree

    def origin(self, event: Any) -> Origin:
        in_file = isinstance(self.source, Path)
        return Origin(self.source, event.start_mark.line + 1 if in_file else None)

    def count(self, values: int, depth: int, origin: Origin) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise origin.error(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES:
            raise origin.error(f"more than the limit of {MAX_VALUES:,} values, aliases expanded")

    def node(self, event: Any, origin: Origin, depth: int) -> Node:
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                raise origin.error(
                    f"the alias *{event.anchor} has no complete anchor before it",
                    "If it is text that starts with *, put quotes around it.",
                )
            target, values, height = self.anchors[event.anchor]
            self.count(values, depth + height, origin)
            return moved(target, origin)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise origin.error(
                f"YAML tags such as {event.tag} are not supported",
                "If it is text that starts with !, put quotes around it.",
            )
        before, deepest, self.deepest = self.values, self.deepest, depth
        self.count(1 + len(getattr(event, "value", "")) // VALUE_LENGTH, depth, origin)
        node: Node
        if isinstance(event, events.ScalarEvent):
            plain = not event.style and event.tag is None
            node = Scalar(_checked_text(event.value, origin), origin, plain)
        elif isinstance(event, events.SequenceStartEvent):
            items = [self.node(item, self.origin(item), depth + 1) for item in self.children()]
            node = new_seq(origin, items)
        else:
            node = self.mapping(origin, depth)
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - before, self.deepest - depth
        self.deepest = max(self.deepest, deepest)
        return node

    def children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.stream), events.CollectionEndEvent):
            yield event

    def mapping(self, origin: Origin, depth: int) -> Map:
        own, inherited = new_map(origin), new_map(origin)
        for event in self.children():
            here = self.origin(event)
            key = self.node(event, here, depth + 1)
            if not isinstance(key, Scalar):
                raise here.error("a key must be text", "Put quotes around text that holds { or [.")
            if key.plain and (fault := key_fault(key)):
                raise here.error(*fault)
            value = self.node(next(self.stream), here, depth + 1)
            if key == "<<" and key.plain:
                for other in value if isinstance(value, Seq) else [value]:
                    if not isinstance(other, Map):
                        raise here.error("`<<` merges maps only")
                    inherited.update({k: v for k, v in other.items() if k not in inherited})
            elif key in own:
                first = own[key].origin.line
                raise here.error(
                    f"the key {str(key)!r} is written twice",
                    f"It is also on line {first}." if first else "",
                )
            else:
                own[str(key)] = value
        inherited.update(own)
        return inherited
