"""Parsing an engine's command line and files into settings, whatever the settings mean."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from meshwright.engines.shared.syntax import Values, flattened

_ASSIGNMENT = re.compile(r"[+~]*[A-Za-z_][\w.@/-]*=")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "null": None}
_MOST_DIGITS = 30


def parse_arguments(words: Sequence[str]) -> Values:
    """Return the settings in `--name value...`, `--name=value` and `name=value` arguments.

    A flag without a value is true. The path of a YAML file counts as the setting `config`.
    """
    found: Values = {}
    flag, texts = "", list[str]()
    for word in words:
        name, equals, text = word.partition("=")
        if word.startswith("--") or _ASSIGNMENT.match(word):
            name = name.lstrip("-~")
            found[name] = typed_value(text) if equals else True
            flag, texts = "" if equals else name, []
            continue
        if flag:
            texts.append(word)
            found[flag] = typed_value(word) if len(texts) == 1 else [*map(typed_value, texts)]
        if word.endswith((".yaml", ".yml")):
            found.setdefault("config", word)
    return found


def typed_value(text: str) -> Any:
    """Return the number, switch, list or text that an argument's value stands for."""
    if text.lower() in _WORDS or text == "None":
        return _WORDS.get(text.lower())
    if _NUMBER.fullmatch(text) and len(text) <= _MOST_DIGITS:
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            if re.fullmatch(r"\[[^][{}]*\]", text):  # Hydra needs no quotes in a list.
                return [typed_value(item.strip()) for item in text[1:-1].split(",")]
    return text


def parse_files(values: Values, files: Mapping[str, str]) -> Values:
    """Return `values` with the settings of JSON and YAML files, given as text by file name.

    A file that a setting names becomes that setting's section, as does a map in an argument.
    """
    from ruamel.yaml import YAML

    trees = {
        name: json.loads(text) if name.endswith(".json") else YAML(typ="safe").load(text)
        for name, text in files.items()
    }
    found = dict(values)
    for name, tree in trees.items():
        holders = [key for key, value in found.items() if str(value).rpartition("/")[2] == name]
        holder = next((key for key in holders if key != "config"), None)
        found.pop(holder or "config", None)
        found = ({holder: tree} if holder else flattened(tree)) | found
    maps = {name: value for name, value in found.items() if isinstance(value, dict) and value}
    inner = {f"{name}.{key}": v for name in maps for key, v in flattened(maps[name]).items()}
    return {name: value for name, value in found.items() if name not in maps} | inner
