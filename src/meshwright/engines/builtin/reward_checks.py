"""Preflight of reward functions: their names and their arguments, from their source alone."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.engines.builtin.functions import check_function
from meshwright.engines.builtin.reward_arguments import GENERATED, check_arguments
from meshwright.engines.builtin.settings import find_input
from meshwright.engines.interface import Role, SettingError
from meshwright.readers.python_functions import (
    FunctionSignature,
    PythonReference,
    find_module,
    read_signatures,
)


def check_rewards(
    role: Role, rewards: Sequence[str], columns: Mapping[str, Sequence[str] | None]
) -> None:
    """Refuse a function that is absent, or needs an argument which some data does not supply.

    `columns` has the columns of each data setting, or None where only the ranks will know them.
    """
    for value in rewards:
        check_function(role, "reward", value)
        reference = PythonReference.parse(value)
        for signature in _signatures(role, reference):
            label = f"{reference.place}:{signature.name}"
            try:
                for key, names in columns.items():
                    if names is not None:
                        check_arguments(label, signature, names, GENERATED, f"settings.{key}")
            except InputError as error:
                message, remedy = error.message, error.remedy
                raise SettingError(("settings", "reward"), message, remedy=remedy) from None


def check_weights(rewards: Sequence[str], weights: Sequence[float] | None) -> None:
    """A name may stand for a list of functions, so only the ranks can refuse spare weights."""
    if weights is not None and len(weights) < len(rewards):
        raise SettingError(
            ("settings", "reward_weights"),
            f"there are {len(weights)} reward weights for {len(rewards)} functions",
            remedy="Give one for each, in the same order.",
        )
    if weights is not None and not any(weights):
        raise SettingError(("settings", "reward_weights"), "all reward weights are 0")


def reward_file(reference: PythonReference, workdir: Path) -> Path | None:
    """Return the source file that a reference names, if it is on this machine."""
    if not reference.is_file:
        return find_module(reference.place, [*sys.path, str(workdir)])
    path = workdir / Path(reference.place).expanduser()
    return path if path.is_file() else None


def _signatures(role: Role, reference: PythonReference) -> list[FunctionSignature]:
    # With a `run` of its own, the role may have other packages than this Python.
    packages = [] if role.run else sys.path
    if reference.is_file:
        path = find_input(role, "reward", reference.place)
    else:
        path = find_module(reference.place, [*packages, str(role.workdir)])
    if path is None or reference.call:
        return []
    return read_signatures(path, reference.name, [*packages, str(path.parent)])
