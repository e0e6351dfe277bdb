"""Each site's list of bad nodes, and how a submission leaves them out.

Every entry is a file of its own, so any number of jobs and users can write the list without a lock.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from meshwright.backends import find_backend
from meshwright.backends.interface import Outage, Scheduler
from meshwright.backends.queues import choose_queue
from meshwright.base.errors import InputError
from meshwright.base.files import load_document, user_state, write_document
from meshwright.base.launch import Launch
from meshwright.base.units import format_names

FORMAT = "bad-node/1"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")


@dataclass(frozen=True)
class BadNode:
    name: str
    reason: str
    since: float
    expires: float
    """Seconds since the epoch, like `since`."""
    run: str = ""
    """The id of the run that found it."""


def lists_root() -> Path:
    return Path(
        os.environ.get("MESHWRIGHT_BAD_NODES") or user_state() / "meshwright/bad-nodes"
    ).absolute()


def listed_sites() -> list[str]:
    """Return the sites that have any entry. It is cheap, and asks no scheduler."""
    return sorted({path.parent.name for path in lists_root().glob("*/*.json")})


def _checked(name: str, what: str) -> str:
    if not _NAME.fullmatch(name):
        remedy = "Give one name at a time, of letters, digits and _ . -"
        raise InputError(f"{name!r} cannot be the name of a {what}", remedy=remedy)
    return name


class BadNodeList:
    """The bad nodes of one site. An entry that is damaged or has expired counts as none."""

    def __init__(self, site: str) -> None:
        self.site, self.folder = site, lists_root() / _checked(site, "site")
        self.damaged: list[str] = []
        """What was wrong with each entry that the last reading could not use."""

    def nodes(self) -> dict[str, BadNode]:
        """Return each node's newest entry, the newest first."""
        found: dict[str, BadNode] = {}
        for entry in sorted(self._entries().values(), key=lambda entry: -entry.since):
            found.setdefault(entry.name, entry)
        return found

    def add(self, name: str, reason: str, duration_s: float, run: str = "") -> None:
        path = self.folder / f"{_checked(name, 'node')}.{os.urandom(4).hex()}.json"
        now = time.time()
        write_document(path, FORMAT, asdict(BadNode(name, reason, now, now + duration_s, run)))

    def remove(self, name: str, run: str | None = None) -> bool:
        """Remove a node's entries, or only those of one run. Return whether it had any."""
        entries = self._entries().items()
        paths = [path for path, each in entries if each.name == name and run in (None, each.run)]
        for path in paths:
            path.unlink(missing_ok=True)
        return bool(paths)

    def _entries(self) -> dict[Path, BadNode]:
        entries, self.damaged = {}, []
        for path in self.folder.glob("*.json"):
            try:
                entry = load_document(path, FORMAT, BadNode)
                _checked(entry.name, "node")
            except InputError as error:
                if path.exists():  # Another process may just have removed it.
                    self.damaged.append(f"{path} is ignored: {error.message}")
                continue
            if entry.expires > time.time():
                entries[path] = entry
            else:
                with suppress(OSError):
                    path.unlink()
        return entries


def without_bad_nodes(launch: Launch, first: Sequence[str] = ()) -> tuple[Launch, list[str]]:
    """Return a launch that excludes `first` and its site's bad nodes, and what to tell the user.

    Only as many are excluded as leave the queue enough nodes for the job.
    """
    scheduler = find_backend(launch.target.backend)
    if not isinstance(scheduler, Scheduler) or not (first or listed_sites()):
        return launch, []
    try:
        names = list(dict.fromkeys([*first, *BadNodeList(scheduler.site_name()).nodes()]))
        queue = choose_queue(launch.target, launch.nodes_requested).name
        usable = scheduler.nodes_to_choose_from(launch, queue) if names else set()
    except Outage as error:
        return launch, [f"the list of bad nodes is not applied: {error.message}"]
    if usable is None:
        said = f"this job cannot be kept off the bad nodes {format_names(names)} when it is queued"
        return launch, [f"{said}; it does without one only if it has `cluster.spares`"]
    down = [name for name in first if name not in usable]
    names = [name for name in names if name in usable]
    room = max(len(usable) - launch.nodes_requested, 0)
    notices = []
    if excluded := [*down, *names[:room]]:
        notices.append(f"leaving out the bad nodes {format_names(excluded)}; `mw nodes` says why")
    if kept := names[room:]:
        notices.append(
            f"the job may run on the bad nodes {format_names(kept)}: without them its queue would "
            f"have fewer than the {launch.nodes_requested} nodes that it needs"
        )
    return replace(launch, target=replace(launch.target, exclude=tuple(excluded))), notices
