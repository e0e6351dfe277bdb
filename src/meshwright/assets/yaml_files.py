"""Reading and writing an asset's YAML files, preserving everything but the changed keys."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.base.units import MIB
from meshwright.base.yaml_errors import syntax_error

MAX_BYTES = MIB
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class _Verbatim:
    """A scalar that ruamel would parse and print again, which can change a float's last digit."""

    text: str
    node: Any = field(compare=False)

    def __str__(self) -> str:
        return self.text


class _Constructor(RoundTripConstructor):
    pass


class _Representer(RoundTripRepresenter):
    pass


for _kind in ("float", "int", "bool", "timestamp"):
    _Constructor.add_constructor(_TAG + _kind, lambda _, node: _Verbatim(node.value, node))
_Representer.add_representer(_Verbatim, lambda _, scalar: scalar.node)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.preserve_quotes, yaml.width = True, MAX_BYTES
    return yaml


def read_yaml(path: Path) -> Any:
    text = read_text(path, MAX_BYTES)
    try:
        return _yaml().load(text)
    except YAMLError as error:
        raise syntax_error(error, text, path) from None
    except RecursionError:
        raise InputError("it is nested too deeply") from None


def yaml_text(document: Any) -> str:
    output = io.StringIO()
    _yaml().dump(document, output)
    return output.getvalue()


def for_any_reader(value: Any) -> Any:
    """Wrap a value so that PyYAML, which reads `no` as false and `1e-5` as text, gets it right."""
    if isinstance(value, dict):
        return {key: for_any_reader(item) for key, item in value.items()}
    if isinstance(value, list):
        return [for_any_reader(item) for item in value]
    if isinstance(value, float):
        text = float.__repr__(value)
        text = text if "." in text else text.replace("e", ".0e")
        return _Verbatim(text, ScalarNode(f"{_TAG}float", text))
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value
