"""Copying folders over a session, in either direction. Only what has changed travels."""

import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from meshwright.base.errors import MeshwrightError
from meshwright.transport.responder import (
    GROWING,
    fingerprint,
    is_selected,
    listing,
    remove_file,
    send_file,
    store_file,
    tail_checksum,
)
from meshwright.transport.session import FarSession


def push(
    far: FarSession,
    folder: Path,
    far_folder: str,
    names: Sequence[str] | None = None,
    *,
    instead: Mapping[str, Path] | None = None,
    ledger: str = "",
    spare: Sequence[str] = (),
) -> list[str]:
    """Copy a folder's files, or those named, and return the ones whose contents had to be sent.

    `instead` adds or replaces files. A `ledger` is a far file that remembers what was sent, so that
    what is no longer sent is removed there, unless it matches a pattern of `spare`.
    """
    root = os.fsencode(folder)
    names = [name for name, _ in listing(root)] if names is None else names
    paths = {name: root + b"/" + os.fsencode(name) for name in names}
    paths |= {name: os.fsencode(path) for name, path in (instead or {}).items()}
    offered = {name: fingerprint(path) for name, path in paths.items()}
    request = {"root": far_folder, "files": offered, "ledger": ledger, "spare": spare}
    with far.request({"action": "push", **request}):
        wanted: list[str] = [name for name in far.reply()[0]["wanted"] if name in paths]
        for name in wanted:
            send_file(far.channel, paths[name], name)
        far.channel.send({})
        far.reply()
    return wanted


def pull(
    far: FarSession,
    far_folder: str,
    folder: Path,
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    prune: Sequence[str] = (),
    on_outside_link: Callable[[str, Path], None] = lambda *_: None,
) -> bool:
    """Copy a far folder here, and return whether it exists. Logs travel by their new bytes.

    Each pattern, such as `attempts/*/logs`, stands for a file or for all that a folder holds. Files
    under `prune` are removed here once they are gone there. A link that leads outside is left
    out, and `on_outside_link` gets its name and its target.
    """
    root, have = os.fsencode(folder), {}
    for name, info in listing(root, only, skip):
        with suppress(FileNotFoundError):
            growing = name.endswith(GROWING) and stat.S_ISREG(info.st_mode)
            checksum = (
                tail_checksum(root + b"/" + os.fsencode(name), info.st_size) if growing else 0
            )
            have[name] = (info.st_size, info.st_mtime_ns, checksum)
    request = {"action": "pull", "root": far_folder, "have": have, "only": only, "skip": skip}
    with far.request(request):
        message, data = far.reply()
        while "file" in message:
            parts = message["file"].split("/")
            if {"", ".."}.intersection(parts) or not is_selected(message["file"], only, skip):
                raise MeshwrightError(f"{far.name} sent {message['file']!r}, which was not wanted")
            above = Path(far_folder, message["file"]).parent
            target = Path(os.path.normpath(above / message.get("link", "")))
            if not target.is_relative_to(far_folder):
                on_outside_link(message["file"], target)
            else:
                if "link" in message:
                    message["link"] = os.path.relpath(target, above)
                store_file(far.channel, root, message, data)
            message, data = far.reply()
    for name in message["gone"] if prune and message["found"] else ():
        if name in have and is_selected(name, prune, ()):
            remove_file(root, name)
    return bool(message["found"])
