"""The record of a staged asset. A recipe without assets imports only this module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.launch import Launch, late
from meshwright.recipe.load import Resolved


class NotStaged(InputError):
    """Planning needs an asset that only a real run can build."""


class SourceUnreachable(MeshwrightError):
    """A source could not be reached, so its last known revision may be used instead."""


@dataclass(frozen=True)
class Staged:
    """An asset that is ready to use, or that the job will build at `path`."""

    path: Path
    kind: str
    source: str
    """A description of its source, without credentials."""
    revision: str
    keys: tuple[str, ...] = ()
    """Its cache entries. A path that is used in place has none."""
    fallback: int = 0
    """The source that supplied it: 0 for its own, and from 1 for its fallbacks."""
    failures: tuple[str, ...] = ()
    """Why each earlier source failed."""
    pending: Mapping[str, Any] | None = None
    """If a compute node has yet to build it, the description that `assets.build` reads."""

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path)}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> "Staged":
        lists = {key: tuple(body[key]) for key in ("keys", "failures")}
        return cls(**{**body, **lists, "path": Path(body["path"])})


def placeholder(resolved: Resolved, name: str) -> str:
    """Return an asset's path before staging, if that is certain, and else `${assets.NAME}`."""
    asset = resolved.recipe.assets[name]
    if asset.leaves_in_place(asset) and "\0" not in asset.path:
        path = resolved.path(asset.path, "assets", name, "path") / asset.subfolder
        if path.exists():
            return str(path)
    return f"${{assets.{name}}}"


def with_search_path(launch: Launch, variable: str, folders: Sequence[str]) -> Launch:
    """Return the launch with `folders` put first in a search path such as PYTHONPATH."""
    if not folders:
        return launch

    def extended(env: Mapping[str, str]) -> dict[str, str]:
        return {**env, variable: ":".join([*folders, env.get(variable, late(variable))])}

    roles = [replace(x, env=extended(x.env)) if variable in x.env else x for x in launch.roles]
    return replace(launch, env=extended(launch.env), roles=tuple(roles))
