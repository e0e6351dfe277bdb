"""Where each key and value of a YAML, JSON or TOML text stands, and what the value is."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshwright.base.yaml_errors import key_fault, section_fault, syntax_remedy
from meshwright.readers.values import UNKNOWN

MAX_ENTRIES = 10_000
Key = tuple[str, ...]


class ConfigSyntaxError(Exception):
    def __init__(self, problem: str, offset: int, remedy: str = "") -> None:
        super().__init__(problem)
        self.problem, self.offset, self.remedy = problem, offset, remedy


class ConfigEntry(NamedTuple):
    """A key with its value, as offsets of the text. The whole text is the entry with no key."""

    key: Key
    key_start: int
    start: int
    end: int
    value: Any = None
    table: str = ""
    """`inline` for a table in braces, `block` for one that takes whole lines, and else empty."""


def entries_of(text: str, format: str) -> list[ConfigEntry]:
    """Return a config's tables and values, each table before what it holds."""
    if len(re.findall(r",|^[ \t]*[^\s#]", text, re.MULTILINE)) > 2 * MAX_ENTRIES:
        raise ConfigSyntaxError(f"more than the limit of {MAX_ENTRIES:,} values", 0)
    if format == "yaml":
        return _Yaml(text).entries()
    scanner = _Scanner(text, format)
    return scanner.json() if format == "json" else scanner.toml()


_SKIPPED = re.compile(r"(?:\s|(?:#|//)[^\n]*)*")
_STRING = r'"(?:[^"\\\n]|\\.)*"' r"|'[^'\n]*'"
_SCALAR = re.compile(
    r'"""(?:[^\\]|\\.)*?"{3,5}'
    rf"|'''.*?'{{3,5}}|{_STRING}|[^\s,\]}}#](?:[^\n,\]}}#/]*[^\s,\]}}#/])?",
    re.DOTALL,
)
_KEY_PART = re.compile(rf"[ \t]*({_STRING}|[\w{UNKNOWN}-]+)[ \t]*")


class _Scanner:
    """Finds the places in JSON and TOML, and leaves each value to the standard library's parsers.

    JSON may have comments and trailing commas, which DeepSpeed accepts.
    """

    def __init__(self, text: str, format: str) -> None:
        self._text, self._format, self._at = text, format, 0
        self._entries: list[ConfigEntry] = []
        self._keys: set[Key] = set()
        self._count = 0

    def json(self) -> list[ConfigEntry]:
        if self._peek() != "{":
            raise ConfigSyntaxError("expected an object, {...}", self._at)
        self._value((), self._at, True)
        if self._peek():
            raise ConfigSyntaxError("there is more after the object's end", self._at)
        return self._entries

    def toml(self) -> list[ConfigEntry]:
        self._entries.append(ConfigEntry((), 0, 0, 0, table="block"))
        table: Key = ()
        arrays: dict[Key, int] = {}
        while self._peek():
            start = self._at
            if self._take("["):
                is_array = self._take("[")
                table = self._key()
                if not (self._take("]") and (not is_array or self._take("]"))):
                    raise ConfigSyntaxError("expected ] after the table's name", self._at)
                if is_array:
                    arrays[table] = arrays.get(table, -1) + 1
                    table += (str(arrays[table]),)
                self._entries.append(ConfigEntry(table, start, start, self._at, table="block"))
            else:
                self._member(table, True)
        return self._entries

    def _peek(self) -> str:
        skipped = _SKIPPED.match(self._text, self._at)
        self._at = skipped.end() if skipped else self._at
        return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _key(self) -> Key:
        parts = []
        while found := _KEY_PART.match(self._text, self._at):
            parts.append(str(self._scalar(found[1])) if found[1][0] in "\"'" else found[1])
            self._at = found.end()
            if not self._take("."):
                return tuple(parts)
        raise ConfigSyntaxError("expected a key", self._at)

    def _member(self, table: Key, keep: bool) -> tuple[str, Any]:
        start, key = self._at, self._key()
        mark = ":" if self._format == "json" else "="
        if not self._take(mark):
            raise ConfigSyntaxError(f"expected {mark} after the key", start)
        if keep and self._format == "toml" and table + key in self._keys:
            raise ConfigSyntaxError(f"{'.'.join(key)} is given twice", start)
        if keep:
            self._keys.add(table + key)
        return ".".join(key), self._value(table + key, start, keep)

    def _value(self, key: Key, key_start: int, keep: bool) -> Any:
        opener, start, index = self._peek(), self._at, len(self._entries)
        self._count += 1
        if self._count > MAX_ENTRIES:
            raise ConfigSyntaxError(f"more than the limit of {MAX_ENTRIES:,} values", start)
        value: Any
        if opener in ("{", "["):
            self._at, items = start + 1, []
            while not self._take("}" if opener == "{" else "]"):
                items.append(
                    self._member(key, keep) if opener == "{" else self._value(key, 0, False)
                )
                end = self._at
                is_last = self._peek() in ("}", "]")
                if not (is_last or self._take(",") or "\n" in self._text[end : self._at]):
                    raise ConfigSyntaxError("expected a comma or a closing bracket", end)
            value = dict(items) if opener == "{" else items
        elif found := _SCALAR.match(self._text, start):
            value, self._at = self._scalar(found[0]), found.end()
        else:
            raise ConfigSyntaxError("expected a value", start)
        if keep:
            table = "inline" if opener == "{" else ""
            self._entries.insert(index, ConfigEntry(key, key_start, start, self._at, value, table))
        return value

    def _scalar(self, written: str) -> Any:
        try:
            if self._format == "json":
                return json.loads(written)
            import tomllib

            return tomllib.loads(f"value = {written}")["value"]
        except ValueError:
            if written.lower() in ("true", "false"):
                # DeepSpeed would take `False` for text, and so for true.
                remedy = f"Write {written.lower()}."
                raise ConfigSyntaxError(f"{written} has a capital", self._at, remedy) from None
            if UNKNOWN in written or (self._format == "json" and written[0].isalpha()):
                return written
            raise ConfigSyntaxError("this value is malformed", self._at) from None


_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][\d_]{,40})")
_FLOAT = re.compile(r"[-+]?((\d[\d_]*\.[\d_]*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
_ALIAS = re.compile(r"\s*:\s*(\*[^\s,\]}]+)")
_BLOCK_TEXT = re.compile(r": [|>][-+]?$", re.MULTILINE)
_COLON = re.compile(r"\s*:")
_PROPERTIES = re.compile(r"([&!]\S*[ \t]+)*")


def yaml_scalar(text: str) -> Any:
    """Return what a YAML scalar without quotes means to OmegaConf, which most engines use."""
    if text.lower() in _WORDS and text in (text.lower(), text.title(), text.upper()):
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if _FLOAT.fullmatch(text) else text


def _refuse_slips(key: Any, value: Any) -> None:
    """Refuse a key or a section that is valid YAML, but not what its writer meant."""
    if key.id != "scalar" or key.style:
        return
    if fault := key_fault(key.value):
        raise ConfigSyntaxError(fault[0], key.start_mark.index, fault[1])
    is_text_below = (
        value.id == "scalar" and not value.style and value.start_mark.line > key.end_mark.line
    )
    if is_text_below and (fault := section_fault(key.value, value.value)):
        raise ConfigSyntaxError(fault[0], value.start_mark.index, fault[1])


class _Yaml:
    def __init__(self, text: str) -> None:
        self._text, self._count = text, 0

    def entries(self) -> list[ConfigEntry]:
        from ruamel.yaml import YAML
        from ruamel.yaml.error import YAMLError

        tabbed = re.search(r"^ *\t[ \t]*[^\s#]", self._text, re.MULTILINE)
        if (
            tabbed
            and re.search(r"^ +[^\s#]", self._text, re.MULTILINE)
            and not _BLOCK_TEXT.search(self._text)
        ):
            problem = "this line is indented with a tab and others with spaces"
            raise ConfigSyntaxError(problem, tabbed.start())
        # YAML forbids tabs for indentation. One space in place of each keeps every offset.
        text = re.sub(r""""[^"\n]*"|\t""", lambda found: found[0].strip("\t") or " ", self._text)
        try:
            root = YAML(typ="base", pure=True).compose(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or "it holds a character that is not allowed"
            remedy = syntax_remedy(error, text)
            raise ConfigSyntaxError(problem, mark.index if mark else 0, remedy) from None
        if root is None:
            return [ConfigEntry((), 0, 0, 0, table="block")]
        if root.id != "mapping":
            raise ConfigSyntaxError("expected keys with values", root.start_mark.index)
        return list(self._walk((), 0, root, root.start_mark.index, root.end_mark.index))

    def _members(self, node: Any) -> dict[str, tuple[Any, Any]]:
        """Return a mapping's keys and values, with those that `<<` merges in."""
        members: dict[str, tuple[Any, Any]] = {}
        for key, value in node.value:
            self._spend(key)
            _refuse_slips(key, value)
            if key.value != "<<":
                members[str(key.value)] = key, value
                continue
            for merged in value.value if value.id == "sequence" else [value]:
                members = (self._members(merged) if merged.id == "mapping" else {}) | members
        return members

    def _spend(self, node: Any) -> None:
        self._count += 1
        if self._count > MAX_ENTRIES:
            problem = f"more than the limit of {MAX_ENTRIES:,} values"
            raise ConfigSyntaxError(problem, node.start_mark.index)

    def _walk(
        self, key: Key, key_start: int, node: Any, start: int, end: int
    ) -> Iterator[ConfigEntry]:
        if node.id != "mapping":
            yield ConfigEntry(key, key_start, start, end, self._plain(node))
            return
        yield ConfigEntry(key, key_start, start, end, {}, "inline" if node.flow_style else "block")
        for name, (label, value) in self._members(node).items():
            after = label.end_mark.index
            if alias := _ALIAS.match(self._text, after):
                span = alias.span(1)
            elif value.id == "scalar" and not value.value and not value.style:
                colon = _COLON.match(self._text, after)
                span = (colon.end(), colon.end()) if colon else (after, after)
            else:
                properties = _PROPERTIES.match(self._text, value.start_mark.index)
                span = properties.end() if properties else value.start_mark.index, self._end(value)
            yield from self._walk((*key, name), label.start_mark.index, value, *span)

    def _end(self, node: Any) -> int:
        """Return where a value's text ends, before any comments and blank lines that follow."""
        while node.id != "scalar" and not node.flow_style and node.value:
            last = node.value[-1]
            inner = last[1] if node.id == "mapping" else last
            if inner.start_mark.index <= node.start_mark.index:  # It is an alias.
                break
            node = inner
        start: int = node.start_mark.index
        return start + len(self._text[start : node.end_mark.index].rstrip())

    def _plain(self, node: Any) -> Any:
        self._spend(node)
        if node.id == "sequence":
            return [self._plain(item) for item in node.value]
        if node.id == "mapping":
            return {name: self._plain(value) for name, (_, value) in self._members(node).items()}
        is_text = node.style or self._text.startswith("!!str", node.start_mark.index)
        return node.value if is_text else yaml_scalar(node.value)
