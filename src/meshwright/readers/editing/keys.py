"""The ways to change, add or remove a key of a YAML, JSON or TOML config."""

import json
import re
from collections.abc import Iterator, Sequence

from meshwright.readers.config_syntax import ConfigEntry, yaml_scalar
from meshwright.readers.configs import Config
from meshwright.readers.editing.changes import (
    REMOVED,
    Attempt,
    Splice,
    line_around,
    places_of,
    spellings,
)

_Rewrite = tuple[int, int, str]
"""New text between two offsets of the config."""


def attempts(config: Config, name: str, value: object) -> Iterator[Attempt]:
    """Yield the edits that may give a key this value, the most natural first."""
    entry = config.entries.get(name)
    if value is REMOVED:
        rewrites = _removals(config, entry) if entry else iter(())
    else:
        rewrites = _settings(config, name, value)
    for first, *others in rewrites:
        rest = [splice for other in others for splice in _splices(config, other)[:1]]
        for splice in _splices(config, first):
            yield [splice, *rest]


def _splices(config: Config, rewrite: _Rewrite) -> list[Splice]:
    """Return where a rewrite may be made, since a script's variables may have given the text."""
    start, end, text = rewrite
    passage = config.passage
    spans = list(places_of(passage.part(start, end)))
    if start == end < len(passage.text) and (after := passage.span(start, start + 1)):
        spans = [after._replace(end=after.start)]
    elif start == end and (before := passage.span(max(start - 1, 0), start)):
        spans = [before._replace(start=before.end)]
    forms = dict.fromkeys([text, *spellings(text)]) if text else [text]
    return [Splice(span.source, span.start, span.end, form) for span in spans for form in forms]


def _key(name: str, format: str) -> str:
    return name if format != "json" and re.fullmatch(r"[\w-]+", name) else json.dumps(name)


def _member(path: Sequence[str], value: object, format: str) -> str:
    """Return `key: value` on one line, with a table in braces for each further part of the key."""
    for name in reversed(path[1:]):
        value = {name: value}
    return f"{_key(path[0], format)}{' =' if format == 'toml' else ':'} {_written(value, format)}"


def _written(value: object, format: str) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_member([key], item, format) for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_written(item, format) for item in value) + "]"
    if format == "yaml" and isinstance(value, str):
        is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and yaml_scalar(value) == value
        return value if is_plain else json.dumps(value, ensure_ascii=False)
    text = json.dumps(value, ensure_ascii=False)
    # PyYAML takes `1e-05` for text.
    return text.replace("e", ".0e") if isinstance(value, float) and "." not in text else text


def _settings(config: Config, name: str, value: object) -> Iterator[list[_Rewrite]]:
    text, entry = config.passage.text, config.entries.get(name)
    new = _written(value, config.format)
    if entry:
        old = text[entry.start : entry.end]
        if isinstance(value, str) and old[1:-1] == entry.value and value:
            yield [(entry.start + 1, entry.end - 1, value)]
        new = new.title() if isinstance(value, bool) and old in ("True", "False") else new
        if old and "\n" not in text[entry.key_start : entry.start]:
            yield [(entry.start, entry.end, new)]
        if anchor := re.search(r"&(\S+)\s+$", text[entry.key_start : entry.start]):
            aliases = re.finditer(rf"(?<=[\s\[,])\*{re.escape(anchor[1])}(?![\w-])", text)
            yield [(entry.start, entry.end, new), *((*alias.span(), old) for alias in aliases)]
        if config.format == "yaml":
            yield [(text.find(":", entry.key_start) + 1, entry.end, f" {new}")]
    path = name.split(".")
    for depth in reversed(range(len(path))):
        parent = config.entries.get(".".join(path[:depth]))
        if parent and parent.table:
            for rewrite in _additions(config, parent, path[depth:], value):
                yield [rewrite]
        elif parent and parent.value is None:
            table = "{" + _member(path[depth:], value, config.format) + "}"
            yield [(parent.start, parent.end, table if parent.start < parent.end else f" {table}")]


def _children(config: Config, table: ConfigEntry) -> list[ConfigEntry]:
    depth = len(table.key)
    entries = config.entries.values()
    return [e for e in entries if e.key[:depth] == table.key and len(e.key) == depth + 1]


def _indent(text: str, offset: int) -> str | None:
    """Return the blanks before an offset, or None if other text comes first on its line."""
    before = text[line_around(text, offset, offset)[0] : offset]
    return None if before.strip() else before


def _additions(
    config: Config, table: ConfigEntry, path: list[str], value: object
) -> Iterator[_Rewrite]:
    text, format, children = config.passage.text, config.format, _children(config, table)
    if table.table == "inline":
        at, member = children[-1].end if children else table.start + 1, _member(path, value, format)
        indent = _indent(text, children[-1].key_start) if children else None
        separator = "" if not children else ", " if indent is None else f",\n{indent}"
        yield at, at, separator + member
    elif format == "yaml":
        after_key = line_around(text, table.key_start, table.key_start)[1] if table.key else 0
        first = re.compile(r"^([ \t]*)(?!---)[^\s#%]", re.MULTILINE).search(text, after_key)
        indent = first[1] if first else ""
        lines = [f"{indent}{'  ' * i}{_key(name, format)}:" for i, name in enumerate(path)]
        last = len(text[: table.end].rstrip()) if children else len(text.rstrip())
        at = line_around(text, last, last)[1]
        added = "\n".join(lines) + f" {_written(value, format)}"
        yield at, at, f"\n{added}" if at else added
    else:
        yield from _toml_additions(config, table, path, value)


def _toml_additions(
    config: Config, table: ConfigEntry, path: list[str], value: object
) -> Iterator[_Rewrite]:
    text = config.passage.text
    if path[1:]:
        header = ".".join(_key(name, "toml") for name in (*table.key, *path[:-1]))
        at = len(text.rstrip())
        yield at, at, f"\n\n[{header}]\n{_member(path[-1:], value, 'toml')}"
    keys = [child for child in _children(config, table) if child.table != "block"]
    line = "".join(f"{_key(name, 'toml')}." for name in path[:-1]) + _member(
        path[-1:], value, "toml"
    )
    if keys or table.key:
        last = keys[-1] if keys else table
        at = line_around(text, last.end, last.end)[1]
        yield at, at, f"\n{_indent(text, last.key_start) or ''}{line}"
    else:
        yield 0, 0, f"{line}\n"


def _removals(config: Config, entry: ConfigEntry) -> Iterator[list[_Rewrite]]:
    text, parent = config.passage.text, config.entries.get(".".join(entry.key[:-1]))
    if parent and parent.table == "inline":
        siblings = _children(config, parent)
        index = siblings.index(entry)
        if siblings[index + 1 :]:
            yield [(entry.key_start, siblings[index + 1].key_start, "")]
        yield [(siblings[index - 1].end if index else entry.key_start, entry.end, "")]
        return
    first, last = line_around(text, entry.key_start, entry.end)
    comment = text[entry.end : last].lstrip()
    if comment:
        yield [(entry.key_start, last - len(comment), "")]
    else:
        yield [(first, min(last + 1, len(text)), "")]
