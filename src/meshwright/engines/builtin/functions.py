"""Settings that name a Python function or object, checked without running the user's code."""

from meshwright.base.errors import InputError, nearest
from meshwright.engines.builtin.settings import find_input
from meshwright.engines.interface import Role, SettingError
from meshwright.readers.python_functions import PythonReference, defined_names, parse_python


def names_function(value: str) -> bool:
    """Return whether a setting is `FILE.py:NAME` or `MODULE:NAME`, and not a data file."""
    place, _, name = value.partition("(")[0].rpartition(":")
    is_module = all(part.isidentifier() for part in place.split("."))
    return name.isidentifier() and (place.endswith(".py") or is_module)


def check_function(role: Role, key: str, value: str) -> None:
    """Look for the name in its file."""
    try:
        reference = PythonReference.parse(value)
    except InputError as error:
        raise SettingError(("settings", key), error.message, remedy=error.remedy) from None
    if not reference.is_file or not (path := find_input(role, key, reference.place)):
        return
    names = defined_names(parse_python(path), reference.name)
    if reference.name not in names and "*" not in names:
        raise SettingError(
            ("settings", key),
            f"{reference.place} has no {reference.name!r}",
            remedy=nearest(reference.name, sorted(names)),
        )
