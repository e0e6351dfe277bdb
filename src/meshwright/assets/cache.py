"""The asset cache. An entry is built in a partial folder and published by a rename, with no lock.

entries/KEY/{entry.json, data/}   complete, and never changed
entries/KEY/files.json            the files of `data`, for detecting damage
partial/KEY.TIME.OWNER/           being built, or abandoned
refs/HASH.json                    what a branch or a command last resolved to, and when
users/KEY/HASH.json               a run that needs the entry
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from meshwright.agent.heartbeat import kept_fresh
from meshwright.agent.processes import is_alive, process_name
from meshwright.assets.folders import remove_tree, seal
from meshwright.assets.integrity import find_damage, record_files
from meshwright.base import shared_fs
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import cache_root, read_document, write_document

ENTRY, REF, CLAIM = "asset/1", "asset-ref/1", "asset-user/1"
SILENT_S = 90
"""Stop waiting for another machine's build after this long without a heartbeat."""
ABANDONED_S = 24 * 3600
"""After this long, another machine's unfinished build or unsubmitted run is presumed dead."""
# Only folders with these names are ours. Anything else in the cache is left alone.
_KEY = re.compile(r"[0-9a-f]{20}")
_PARTIAL = re.compile(rf"({_KEY.pattern}|removed)\.\d+\.[^.]+")

Fill = Callable[[Path], str | None]
"""Writes an entry's files into a folder, and may return the exact revision that it wrote."""


def digest(material: Any) -> str:
    """Return the cache key for any JSON-like value."""
    return hashlib.sha256(json.dumps(material, default=str).encode()).hexdigest()[:20]


def _this_process() -> str:
    return process_name(os.getpid())


class _Entry(TypedDict):
    name: str
    revision: str
    files: int
    bytes: int


class _Ref(TypedDict):
    revision: str
    checked: float


class _Claim(TypedDict):
    run: str
    owner: str
    since: float


@dataclass(frozen=True)
class CacheClaim:
    """A run's claim on a cache entry, which keeps the entry from being pruned."""

    run: Path
    owner: str
    since: float
    file: Path


@dataclass(frozen=True)
class AssetCache:
    root: Path

    @classmethod
    def default(cls) -> "AssetCache":
        return cls(cache_root() / "assets")

    def data(self, key: str) -> Path:
        return self.root / "entries" / key / "data"

    def entry(self, key: str) -> dict[str, Any] | None:
        """Return an entry's metadata, or None if the cache has no complete entry of this key."""
        try:
            body = read_document(self.root / "entries" / key / "entry.json", ENTRY, _Entry)
        except InputError:
            return None
        return body if self.data(key).is_dir() else None

    def sound_entry(
        self, key: str, notice: Callable[[str], None] = lambda _: None
    ) -> dict[str, Any] | None:
        """Like `entry`, but return None if the entry's files have changed since it was built."""
        entry = self.entry(key)
        if entry and (damage := find_damage(self.data(key).parent, entry)):
            notice(f"warning: the cached copy of {entry.get('name', key)} is damaged: {damage}")
            return None
        return entry

    def entry_keys(self) -> list[str]:
        return sorted(p.name for p in self.root.glob("entries/*/") if _KEY.fullmatch(p.name))

    def ensure(
        self,
        key: str,
        about: Mapping[str, Any],
        fill: Fill,
        *,
        resumable: bool = False,
        notice: Callable[[str], None] = lambda _: None,
    ) -> dict[str, Any]:
        """Return an entry's metadata, building it with `fill` unless it is cached.

        If another process is already building it, wait for that one. Waiting only saves work: if
        two build the same entry, the first rename wins. A `resumable` build starts from the files
        of an interrupted one.
        """
        if entry := self.sound_entry(key):
            return entry
        with self._partial_folder(key) as partial:
            if self._has_earlier_builder(key, partial):
                notice(f"{about['name']}: waiting for another process that is staging it")
            while not (entry := self.sound_entry(key)) and self._has_earlier_builder(key, partial):
                time.sleep(0.05)
            if entry := entry or self.sound_entry(key):
                return entry
            self._clear_dead_builds(key, partial, adopt=resumable)
            (partial / "data").mkdir(exist_ok=True)
            try:
                revision = fill(partial / "data") or about["revision"]
            except BaseException:
                if resumable and any((partial / "data").iterdir()):
                    # No process has the id 0, so the next build takes these files for a dead one's.
                    partial.rename(partial.with_name(f"{key}.{time.time_ns()}.{process_name(0)}"))
                raise
            files, size = seal(partial / "data")
            record_files(partial)
            body = {**about, "revision": revision, "files": files, "bytes": size}
            self._publish(key, partial, body | {"created": time.time()})
        return self.entry(key) or body

    @contextmanager
    def _partial_folder(self, key: str) -> Iterator[Path]:
        partial = self.root / "partial" / f"{key}.{time.time_ns()}.{_this_process()}"
        partial.mkdir(parents=True)
        (partial / "alive").touch()
        try:
            with kept_fresh(partial / "alive"):
                yield partial
        finally:
            remove_tree(partial)

    def _has_earlier_builder(self, key: str, partial: Path) -> bool:
        return any(
            other.name < partial.name
            and is_alive(other.suffix[1:]) is not False
            and _silence_s(other) < SILENT_S
            for other in self.root.glob(f"partial/{key}.*")
        )

    def _clear_dead_builds(self, key: str, partial: Path, *, adopt: bool) -> None:
        for other in self.root.glob(f"partial/{key}.*"):
            if is_alive(other.suffix[1:]) is False:
                if adopt:
                    with suppress(OSError):
                        (other / "alive").unlink(missing_ok=True)
                        (other / "data").rename(partial / "data")
                self.discard(other)

    def _publish(self, key: str, partial: Path, body: Mapping[str, Any]) -> None:
        write_document(partial / "entry.json", ENTRY, body)
        # If the folder was removed during the build, later writes recreated only part of it.
        if not (partial / "alive").exists():
            raise MeshwrightError(f"{partial} was removed while it was being filled")
        target = self.root / "entries" / key
        shared_fs.make_folder(target.parent)
        try:
            partial.rename(target)
        except OSError:
            if self.sound_entry(key) is None:  # The existing entry is damaged.
                self.discard(target)
                partial.rename(target)

    def discard(self, path: Path, unless: Callable[[], bool] = lambda: False) -> bool:
        """Remove a folder atomically and return True, or put it back if `unless()` is then true."""
        trash = self.root / "partial" / f"removed.{time.time_ns()}.{_this_process()}"
        shared_fs.make_folder(trash.parent)
        try:
            path.rename(trash)
        except FileNotFoundError:
            return False
        if spared := unless():
            with suppress(OSError):
                trash.rename(path)
        remove_tree(trash)
        return not spared

    def abandoned(self) -> list[Path]:
        """Return the partial folders whose builders have died."""
        return [
            path
            for path in self.root.glob("partial/*")
            if _PARTIAL.fullmatch(path.name) and _is_abandoned(path)
        ]

    def recall(self, source: Any) -> tuple[str, float] | None:
        """Return what a source last resolved to, and how many seconds ago."""
        try:
            body = read_document(self.root / "refs" / f"{digest(source)}.json", REF, _Ref)
        except InputError:
            return None
        # A time in the future, from another host's wrong clock, must not keep the answer fresh.
        return body["revision"], abs(time.time() - body["checked"])

    def remember(self, source: Any, revision: str) -> None:
        body = {"revision": revision, "checked": time.time()}
        write_document(self.root / "refs" / f"{digest(source)}.json", REF, body)

    def claim(self, key: str, run: Path) -> None:
        """Record that a run needs an entry. Call it before the lookup, or a prune may intervene."""
        body = {"run": str(run), "owner": _this_process(), "since": time.time()}
        write_document(self.root / "users" / key / f"{digest(run)}.json", CLAIM, body)

    def users(self, key: str) -> list[CacheClaim]:
        found = []
        for file in self.root.glob(f"users/{key}/*.json"):
            try:
                body = read_document(file, CLAIM, _Claim)
                found.append(CacheClaim(Path(body["run"]), body["owner"], body["since"], file))
            except InputError:
                # Some run may need the entry, so treat an unreadable claim like another host's.
                with suppress(OSError):
                    found.append(CacheClaim(file, "", file.stat().st_mtime, file))
        return found


def _is_abandoned(partial: Path) -> bool:
    alive = is_alive(partial.suffix[1:])
    return alive is False or (alive is None and _silence_s(partial) > ABANDONED_S)


def _silence_s(partial: Path) -> float:
    alive = partial / "alive"
    return shared_fs.age_s(alive if alive.exists() else partial, clock_in=partial.parent)
