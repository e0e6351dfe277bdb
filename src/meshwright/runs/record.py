"""`recipe.json`: what a run was made from, to report on it and to compile it again."""

from __future__ import annotations

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from meshwright import __version__
from meshwright.base.errors import InputError
from meshwright.base.files import checking, read_document, write_document
from meshwright.base.json_types import Mismatch, require_keys
from meshwright.base.rundir import RunDir

if TYPE_CHECKING:
    from meshwright.compile.compiler import Compiled

FORMAT = "recipe/1"
_REMEDY = (
    "Restore it from a copy, or delete it. Without it the run can still be reported on, and "
    "resumed without changes."
)


class _Asset(TypedDict):
    path: str
    kind: str
    source: str
    revision: str
    keys: list[str]
    failures: list[str]


class _Cluster(TypedDict):
    vendor: str
    device: str | None
    nodes: int
    gpus_per_node: int


class _Written(TypedDict):
    tree: list[Any]
    cwd: str
    outer_env: list[str]
    read: dict[str, Any]
    args: list[str]
    role: str | None


class _Record(TypedDict):
    path: str
    recipe: dict[str, Any]
    role: str
    gpus: int
    cluster: _Cluster
    assets: dict[str, _Asset]
    code: dict[str, Any] | None
    written: _Written


def read_record(run: RunDir) -> dict[str, Any]:
    """Return a run's record. It holds no secret.

    `recipe` is the resolved recipe, as plain data. `cluster` has the `vendor`, `device`, `nodes`
    and `gpus_per_node`, and may have `device_figures`; `role` names the main role and `gpus` counts
    its devices. `model` is a shape or None. `assets` gives each asset's `source`, `revision` and
    `fallback`, and `code` the `commit` and the files `changed` since.
    """
    record = read_document(run.recipe, FORMAT, _Record, remedy=_REMEDY)
    code, snapshot_keys = record["code"] or {}, ("snapshot", "snapshot_of")
    with checking(run.recipe, _REMEDY):
        if any(key in code for key in snapshot_keys):
            require_keys(code, snapshot_keys, "code")
        # A `written` that lost a key is still a valid recipe. Older records have no checksum.
        if record.get("written_crc32") not in (None, _checksum(record["written"])):
            raise Mismatch("`written` does not match its checksum")
    if run.remote.exists():
        from meshwright.remote.mirror import Original

        return Original.of(run).localised(record)
    return record


def is_frozen(run: RunDir) -> bool:
    """Return whether a run starts from a copy of the code that later edits do not reach."""
    with suppress(InputError):
        code = read_record(run)["code"] or {}
        return "snapshot" in code and not code.get("live")
    return False


def _checksum(written: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(written, sort_keys=True).encode())


def write_record(compiled: Compiled, code: dict[str, Any] | None, path: Path) -> None:
    # Imported here, since those who only read a record need no parser and no schema.
    from meshwright.recipe.stored import as_written, plain_data

    split, plan = compiled.split, compiled.plan
    device = plan.cluster.device if plan and plan.cluster else split.stated
    calls = plan.flow.calls if plan and plan.flow else ()
    trained = min(calls, key=lambda call: call.kind != "train", default=None)
    written = as_written(compiled.resolved)
    body = {
        "version": __version__,
        "path": str(path),
        "recipe": plain_data(compiled.resolved),
        "role": compiled.role,
        "gpus": len(split.role(compiled.role)),
        "cluster": {
            "vendor": split.vendor,
            "device": device and device.name,
            "device_figures": device and vars(device),
            "nodes": split.nodes,
            "gpus_per_node": split.gpus_per_node,
        },
        "model": trained and trained.model.as_shape(),
        "assets": {name: asset.as_json() for name, asset in compiled.assets.items()},
        "code": code,
        "files": [os.path.relpath(file, compiled.run.path) for file in compiled.files],
        "written": written,
        "written_crc32": _checksum(written),
    }
    write_document(compiled.run.recipe, FORMAT, body)
