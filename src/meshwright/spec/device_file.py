"""Reading a device's description from a YAML or JSON file."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.base.yaml_errors import syntax_error

_MAX_BYTES = 2**16


def read_description(path: Path) -> tuple[dict[str, str], dict[str, int]]:
    """Return each key's value and line. The keys may stand under `cluster.device`, as in a site."""
    text = read_text(path, _MAX_BYTES)
    try:
        node = YAML(typ="base", pure=True).compose(text)
    except YAMLError as error:
        raise syntax_error(error, text, path) from None
    except RecursionError:
        raise InputError("it is nested too deeply", file=path) from None
    for section in ("cluster", "device"):
        node = next((value for key, value in _entries(node, path) if key.value == section), node)
    values, lines = {}, {}
    for key, value in _entries(node, path):
        name, line = str(key.value), key.start_mark.line + 1
        if name in values or not isinstance(value, ScalarNode):
            raise InputError(f"the device's {name} needs exactly one value", file=path, line=line)
        values[name], lines[name] = value.value, line
    return values, lines


def _entries(node: Any, path: Path) -> list[tuple[Any, Any]]:
    if not isinstance(node, MappingNode):
        raise InputError("expected a device's keys and their values", file=path)
    return list(node.value)
