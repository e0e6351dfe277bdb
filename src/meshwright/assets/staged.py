"""An asset that is in place. This module is all that a recipe without assets imports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.launch import Launch, late
from meshwright.recipe.load import Resolved


class NotStaged(InputError):
    """What was asked needs an asset that only a real run makes."""


class Unreachable(MeshwrightError):
    """A source gave no answer, so what it last resolved to may still be right."""


@dataclass(frozen=True)
class Staged:
    path: Path
    kind: str
    source: str
    """Without credentials."""
    revision: str
    keys: tuple[str, ...] = ()
    """Its cache entries. A path that is used where it lies has none."""
    fallback: int = 0
    """Which fallback gave it, from 1; 0 for the first source."""
    failures: tuple[str, ...] = ()
    """Why each earlier source failed."""
    pending: Mapping[str, Any] | None = None
    """For an asset that a compute node has yet to build: the order for `assets.build`."""

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path)}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> "Staged":
        lists = {key: tuple(body[key]) for key in ("keys", "failures")}
        return cls(**{**body, **lists, "path": Path(body["path"])})


def placeholder(resolved: Resolved, name: str) -> str:
    """Return what stands for an asset's path before staging: the path, where that is certain."""
    asset = resolved.recipe.assets[name]
    if asset.leaves_in_place(asset) and "\0" not in asset.path:
        path = resolved.path(asset.path, "assets", name, "path") / asset.subfolder
        if path.exists():
            return str(path)
    return f"${{assets.{name}}}"


def with_search_path(launch: Launch, variable: str, folders: Sequence[str]) -> Launch:
    """Return a launch whose commands look in `folders` before wherever they would have looked."""
    if not folders:
        return launch

    def extended(env: Mapping[str, str]) -> dict[str, str]:
        return {**env, variable: ":".join([*folders, env.get(variable, late(variable))])}

    roles = [replace(x, env=extended(x.env)) if variable in x.env else x for x in launch.roles]
    return replace(launch, env=extended(launch.env), roles=tuple(roles))
