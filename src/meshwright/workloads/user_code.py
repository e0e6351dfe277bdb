"""Loading the functions and data sets that users name, and describing their errors. No torch."""

import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from meshwright.base.errors import InputError
from meshwright.readers.python_functions import PythonReference, parse_python
from meshwright.readers.training_script import without_training


def load_object(reference: str) -> Any:
    """Return what `FILE.py:NAME` or `MODULE:NAME` names. A training script does not train."""
    return load_objects([PythonReference.parse(reference)])[0]


def load_objects(references: Sequence[PythonReference]) -> list[Any]:
    """Return the objects, running each file once."""
    modules: dict[str, ModuleType] = {}
    found = []
    for reference in references:
        place = reference.place
        try:
            if place not in modules:
                names = [each.name for each in references if each.place == place]
                modules[place] = _run_file(place, names) if reference.is_file else _import(place)
            value = getattr(modules[place], reference.name)
            args, keywords = reference.arguments()
            found.append(value(*args, **keywords) if reference.call else value)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot load {reference}: {describe(error)}") from None
    return found


def _import(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return import_module(name)


def _run_file(place: str, names: Sequence[str]) -> ModuleType:
    path = Path(place).expanduser().absolute()
    code = compile(without_training(parse_python(path), names), path, "exec")
    module = module_from_spec(spec_from_file_location(path.stem, path))  # type: ignore[arg-type]
    sys.modules.setdefault(path.stem, module)
    sys.path.append(str(path.parent))
    # A script that parses its command line must not see ours.
    ours, sys.argv = sys.argv, [str(path)]
    try:
        exec(code, vars(module))
    finally:
        sys.argv = ours
    return module


def describe(error: BaseException) -> str:
    """Return an exception of the user's code on one line, with where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    theirs = [each for each in frames if not each.filename.startswith(("<frozen", __file__))]
    place = f" ({Path(theirs[-1].filename).name}:{theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}{place}"
