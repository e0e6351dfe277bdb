"""A parsed recipe on its way to a far side. It travels in memory, since it may hold secrets."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from meshwright.recipe.interpolation import escape
from meshwright.recipe.load import ParsedRecipe, Resolved, merged
from meshwright.recipe.tree import (
    COMMAND_LINE,
    DEFAULTS,
    Map,
    Node,
    Origin,
    Scalar,
    Seq,
    find,
    new_map,
    new_seq,
    texts,
    to_node,
)
from meshwright.remote.host import RemoteHost
from meshwright.transport.session import connect
from meshwright.transport.ssh import Ssh

_ASKED = "far variables"
_OF_THE_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|HOSTNAME|SHELL|TMPDIR|PATH|LD_LIBRARY_PATH|PYTHONPATH|HF_HOME|XDG_\w+"
)


def host_of(resolved: Resolved) -> RemoteHost:
    cluster = resolved.recipe.cluster
    remote = cluster.remote
    return RemoteHost(str(cluster.ssh), str(remote.folder), str(remote.python), tuple(remote.setup))


def variables_named(source: ParsedRecipe) -> list[str]:
    """Return the variables that some layer's `${env:NAME}` or `secrets` may read."""
    names: set[str] = set()
    for layer in _layers(source):
        for key, text in texts(layer):
            names.update(re.findall(r"\$\{env:(\w+)", text))
            if "secrets" in key[-2:]:
                names.add(str(text))
    return sorted(names)


def with_far_variables(source: ParsedRecipe, host: str, *, login: bool = True) -> ParsedRecipe:
    """Return the recipe reading the far side's variables where we lack them, as with SCRATCH.

    Those that describe a machine, such as HOME, are always the far side's, and `-e` wins over all.
    Without `login`, the far side is asked only over a connection that is open.
    """
    names = [
        name
        for name in variables_named(source)
        if not find(source.command_line, ("env", name))
        and (name not in source.environ or _OF_THE_MACHINE.fullmatch(name))
    ]
    if not names or _ASKED in source.answers or not (login or Ssh(host).is_open()):
        return source
    with connect(Ssh(host)) as far:
        theirs = far.variables(names)
    ours = {name: value for name, value in source.environ.items() if name not in names}
    return replace(source, environ=ours | theirs, answers={**source.answers, _ASKED: True})


def variables_to_send(resolved: Resolved) -> dict[str, str]:
    """Return the variables that the recipe reads or declares. No other one leaves this machine."""
    names = {*variables_named(resolved.source), *resolved.read, *resolved.secrets.declared}
    return {
        name: value
        for name, value in resolved.source.environ.items()
        if name in names and "\0" not in value and not _OF_THE_MACHINE.fullmatch(name)
    }


def far_path(code_root: str, path: Path) -> str:
    """Return where a path of this machine lies once it has been sent."""
    return code_root + os.path.realpath(path).rstrip("/")


def packed(source: ParsedRecipe, root: Path, code_root: str) -> dict[str, Any]:
    """Return a recipe as JSON, as it reads on the far side. `root` is the code's own folder."""

    def pack(node: Node) -> list[Any]:
        place, line = node.origin
        if isinstance(node, Map):
            value: Any = {name: pack(item) for name, item in node.items()}
        else:
            value = list(map(pack, node)) if isinstance(node, Seq) else node
        return [value, far_file(place), line, isinstance(node, Scalar) and node.plain]

    @cache
    def far_file(place: Path | str) -> str:
        if isinstance(place, str):
            return place
        return f"{far_path(code_root, place.parent)}/{place.name}"

    # The next submission overwrites the far checkout, so every job needs its own copy.
    frozen = to_node({"code": {"snapshot": True}}, DEFAULTS)
    arrived = {"cluster": {"ssh": ""}, "code": {"root": escape(far_path(code_root, root))}}
    stated = any(find(layer, ("code", "snapshot")) is not None for layer in _layers(source))
    given = find(source.command_line, ("env",))
    return {
        "path": far_file(source.path),
        "files": [pack(layer) for layer in ([] if stated else [frozen]) + list(source.files)],
        "command_line": pack(merged([source.command_line, to_node(arrived, COMMAND_LINE)])),
        "sites": [
            [far_path(code_root, folder), name, list(map(pack, layers))]
            for (folder, name), layers in source.sites.items()
        ],
        "given": {
            name: value
            for name in (given if isinstance(given, Map) else ())
            if (value := source.environ.get(name)) is not None
            and value != source.inherited.get(name)
        },
        "options": [source.args, source.role, source.offline, source.refresh],
    }


def unpacked(body: Mapping[str, Any]) -> ParsedRecipe:
    """On the far side, return the recipe that `packed` describes."""

    def unpack(item: list[Any]) -> Any:
        value, place, line, plain = item
        origin = Origin(Path(place) if place.startswith("/") else place, line)
        if isinstance(value, dict):
            return new_map(origin, {name: unpack(child) for name, child in value.items()})
        if isinstance(value, list):
            return new_seq(origin, map(unpack, value))
        return Scalar(value, origin, plain)

    inherited, (args, role, offline, refresh) = dict(os.environ), body["options"]
    return ParsedRecipe(
        Path(body["path"]),
        list(map(unpack, body["files"])),
        unpack(body["command_line"]),
        inherited,
        inherited | body["given"],
        tuple(args),
        role,
        offline,
        refresh,
        sites={(Path(at), name): list(map(unpack, layers)) for at, name, layers in body["sites"]},
    )


def _layers(source: ParsedRecipe) -> Iterator[Map]:
    for layers in source.sites.values():
        yield from layers
    yield from source.files
    yield source.command_line
