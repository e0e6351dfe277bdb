"""`recipe.json`: what a run was made from, to report on it and to compile it again."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright import __version__
from meshwright.base.files import read_document, write_document
from meshwright.base.launch import late, resolve_late
from meshwright.base.rundir import RunDir
from meshwright.base.secrets import is_secret

if TYPE_CHECKING:
    from meshwright.recipe.load import Resolved, Source
    from meshwright.runs.compile import Compiled

FORMAT = "recipe/1"


def read_record(run: RunDir) -> dict[str, Any]:
    """Return a run's record. It holds no secret.

    `recipe` is the resolved recipe, as plain data. `cluster` has the `vendor`, `device`, `nodes`
    and `gpus_per_node`; `role` names the main role and `gpus` counts its devices. `model` is a
    shape or None. `assets` gives each asset's `source`, `revision` and `fallback`, and `code` the
    `commit` and whether the tree was `changed`.
    """
    return read_document(run.recipe, FORMAT)


def write_record(compiled: Compiled, code: dict[str, Any] | None) -> None:
    from meshwright.recipe.tree import typed
    from meshwright.runs.jobs import main_role

    resolved, split = compiled.resolved, compiled.split
    role = main_role(resolved) or ""
    device = compiled.plan.cluster.device if compiled.plan and compiled.plan.cluster else None
    device = device or split.stated
    body = {
        "version": __version__,
        "path": str(resolved.source.path),
        "recipe": typed(resolved.secrets.public(_as_text(resolved))),
        "role": role,
        "gpus": len(split.role(role)),
        "cluster": {
            "vendor": split.vendor,
            "device": device and device.name,
            "nodes": split.nodes,
            "gpus_per_node": split.gpus_per_node,
        },
        "model": _model(compiled),
        "assets": {name: asset.as_json() for name, asset in compiled.assets.items()},
        "code": code,
        "written": _written(resolved),
    }
    write_document(compiled.run.recipe, FORMAT, body)


def _as_text(resolved: Resolved) -> Any:
    """Return the tree with its variables and arguments marked as the text that they are."""
    from meshwright.recipe.overrides import is_variable
    from meshwright.recipe.tree import Text, rewrite

    def quoted(key: tuple[str | int, ...], text: Text) -> str:
        verbatim = is_variable(key) or (key[0] == "roles" and key[2:3] == ("run",))
        return Text(text, text.origin, plain=False) if verbatim else text

    return rewrite(resolved.tree, quoted)


def _model(compiled: Compiled) -> dict[str, Any] | None:
    flow = compiled.plan and compiled.plan.flow
    if not flow:
        return None
    return asdict(next((c for c in flow.calls if c.kind == "train"), flow.calls[0]).model)


def _written(resolved: Resolved) -> dict[str, Any]:
    """Return the merged layers with their references intact, and what those read."""
    from meshwright.recipe.load import merged
    from meshwright.recipe.secrecy import without_credentials
    from meshwright.recipe.tree import Key, Map, Node, Seq

    secrets, source = resolved.secrets, resolved.source

    def encode(node: Node, key: Key) -> Any:
        place, line = node.origin
        origin = str(place.absolute()) if isinstance(place, Path) else place
        if isinstance(node, Map):
            value: Any = {name: encode(item, (*key, name)) for name, item in node.items()}
        elif isinstance(node, Seq):
            value = [encode(item, (*key, index)) for index, item in enumerate(node)]
        else:
            text = secrets.defer_at(key, node)
            value = without_credentials(text) if key[0] == "assets" else text
        return [value, origin, line, getattr(node, "plain", False)]

    tree = merged(resolved.layers)
    for name in ("site", "sweep"):
        tree.pop(name, None)
    return {
        "tree": encode(tree, ()),
        "cwd": str(Path.cwd()),
        "outer_env": sorted(resolved.outer_env),
        "read": {
            name: late(name) if is_secret(name, secrets.declared) else secrets.defer(value)
            for name, value in resolved.read.items()
        },
        "args": [secrets.defer(arg) for arg in source.args],
        "role": source.role,
    }


def recorded_source(record: dict[str, Any], overrides: Sequence[str]) -> Source:
    """Return the recipe as it was at submission, whatever has become of its files."""
    from meshwright.recipe.load import Source, merged
    from meshwright.recipe.overrides import command_line_layer
    from meshwright.recipe.tree import Map, Node, Origin, Text, nested, new_map, new_seq

    written, inherited = record["written"], dict(os.environ)

    def restore(text: str) -> str:
        return resolve_late(text, lambda name: inherited.get(name, late(name)))

    def decode(item: Any) -> Node:
        value, place, line, plain = item
        in_file = Path(place).is_absolute()
        origin = Origin(Path(place) if in_file else Path(written["cwd"], f"({place})"), line)
        if isinstance(value, dict):
            return new_map(origin, {name: decode(child) for name, child in value.items()})
        if isinstance(value, list):
            return new_seq(origin, map(decode, value))
        return Text(restore(value), origin, plain)

    tree: Any = decode(written["tree"])
    outer: list[Any] = [nested(("env", name), tree["env"][name]) for name in written["outer_env"]]
    command_line: Map = merged([*outer, command_line_layer(tree, overrides, {})])
    environ = inherited | {name: restore(value) for name, value in written["read"].items()}
    args = tuple(map(restore, written["args"]))
    return Source(
        Path(record["path"]), [tree], command_line, inherited, environ, args, written["role"]
    )
