"""Putting a recipe's assets in place: the first source that works, then its transforms."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from meshwright.assets.cache import Cache, digest
from meshwright.assets.folders import fingerprint, link_files, matches
from meshwright.assets.sources import Context, Fetch, describe, local_path
from meshwright.assets.staged import NotStaged, Staged, Unreachable
from meshwright.assets.transforms import apply_transforms
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.launch import late
from meshwright.base.units import format_seconds
from meshwright.recipe.findings import placed
from meshwright.recipe.load import Resolved
from meshwright.recipe.references import fill, fill_text, marks
from meshwright.recipe.staging import AssetSection, SourceSection
from meshwright.recipe.tree import Key, Origin, Text, find, rewrite

MAX_FINGERPRINTED_FILES = 2000
"""A larger folder that is used where it lies gets no revision, unless a command reads it."""
_TRUE = ("1", "true", "yes", "on")


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


class _BadTransform(InputError):
    """The recipe's own mistake, which another source would only hide."""


@dataclass
class Stager:
    resolved: Resolved
    run: Path | None = None
    """The run for which the entries are kept from pruning."""
    notice: Callable[[str], None] = _to_stderr
    environment: Callable[[], Mapping[str, str]] = lambda: os.environ
    only: str = ""
    """Fetch just this file of each asset, and run no command: enough to plan with."""
    pinned: Mapping[str, Staged] = field(default_factory=dict)
    """What an earlier staging found, to be had again."""
    cache: Cache = field(default_factory=Cache.default)
    _done: dict[str, Staged] = field(default_factory=dict)
    _open: list[str] = field(default_factory=list)

    def all(self) -> dict[str, Staged]:
        return {name: self.stage(name) for name in self.resolved.recipe.assets}

    def stage(self, name: str) -> Staged:
        if name in self._open:
            loop = " -> ".join([*self._open[self._open.index(name) :], name])
            raise self.resolved.origin("assets", name).error(f"assets need each other: {loop}")
        if name not in self._done and (kept := self.pinned.get(name)):
            for key in kept.keys if self.run else ():
                self.cache.claim(key, self.run)  # type: ignore[arg-type]
            if kept.pending or kept.path.exists():
                self._done[name] = kept
        if name not in self._done:
            self._open.append(name)
            try:
                self._done[name] = self._first_that_works(name)
            finally:
                self._open.pop()
        return self._done[name]

    def _say(self, text: str) -> None:
        self.notice(self.resolved.secrets.redact(text))

    def _first_that_works(self, name: str) -> Staged:
        redact, origin = self.resolved.secrets.redact, self.resolved.origin("assets", name)
        asset, inputs = self._with_inputs(name)
        failures: list[str] = []
        for index, source in enumerate([asset, *asset.fallback]):
            if name in self.pinned and index != self.pinned[name].fallback:
                continue
            key: Key = ("assets", name, "fallback", index - 1) if index else ("assets", name)
            if index and not isinstance(find(self.resolved.tree, key[:3]), list):
                key = key[:3]
            try:
                staged = self._from(name, asset, source, key, inputs)
            except (_BadTransform, NotStaged) as error:
                error.message = redact(f"asset {name}: {error.message}")
                raise placed(error, origin) from None
            except (MeshwrightError, OSError) as error:
                failures.append(redact(f"{source.label}: {error}"))
                continue
            for failure in failures:
                self._say(f"warning: asset {name}: {failure}")
            if failures:
                self._say(f"warning: asset {name}: using its fallback, {staged.source}")
            return replace(staged, fallback=index, failures=tuple(failures))
        tried = "\n".join(f"- {failure}" for failure in failures)
        raise placed(MeshwrightError(f"no source gave the asset {name}:\n{tried}"), origin)

    def _with_inputs(self, name: str) -> tuple[AssetSection, dict[str, Staged]]:
        """Return an asset's section with the paths of those that it names, staging them first."""
        node, inputs = self.resolved.tree["assets"][name], {}  # type: ignore[call-overload,index]

        def note(key: Key, text: Text) -> str:
            for mark in marks(text):
                other = mark.removeprefix("assets.")
                if other != mark and (other != name or key[0] != "set"):
                    inputs[other] = self.stage(other)
                elif mark != "out" and other == mark and key[0] not in ("command", "env"):
                    if self.only and mark.startswith("run."):
                        continue
                    raise text.origin.error(f"${{{mark}}} is not known when assets are staged")
            return text

        rewrite(node, note)
        paths = {f"assets.{other}": str(staged.path) for other, staged in inputs.items()}
        return AssetSection.model_validate(fill(node, paths)), inputs

    def _from(
        self,
        name: str,
        asset: AssetSection,
        source: SourceSection,
        key: Key,
        inputs: Mapping[str, Staged],
    ) -> Staged:
        shown = self.resolved.secrets.redact(source.label)
        for other, staged in inputs.items():
            if staged.pending and source.where != "compute":
                raise _BadTransform(f"it needs {other}, which is built later, on a compute node")
        transforms = self._transforms(name, asset)
        changed = any(transforms.values())
        if source.path and not (changed or source.files):
            path = local_path(source, key, self.resolved)
            return Staged(path, "path", shown, fingerprint(path, limit=MAX_FINGERPRINTED_FILES))
        if self.only and (source.hub or source.path):
            if source.files and not matches(self.only, source.files):
                source = source.model_copy(update={"files": source.files[:1]})
            else:
                source = source.model_copy(update={"files": (self.only,)})
        revisions = {
            n: x.revision if x.keys else fingerprint(x.path)
            for n, x in inputs.items()
            if source.command
        }
        context = Context(
            self.resolved, self.environment, lambda line: self._say(f"[{name}] {line}")
        )
        fetch = describe(source, key, context, revisions)
        revision, fresh = self._revision(name, source, fetch)
        about = {"name": name, "source": shown, "revision": revision}
        base = digest([fetch.identity, revision])
        final = digest([base, transforms, self._overlaid(transforms)]) if changed else base
        path = self.cache.data(final)
        if source.path and (original := local_path(source, key, self.resolved)).is_file():
            path /= original.name
        transforms["set"] = _with_own_path(transforms["set"], name, path)
        if self.run:
            self.cache.claim(final, self.run)
        entry, pending = self.cache.entry(final), None
        if entry is None and source.command and self.only and not self.cache.entry(base):
            raise NotStaged(
                "a command makes it, so nothing can be planned with it until it is staged"
            )
        if entry is None and source.where == "compute" and fetch.order:
            about["revision"] = base[:12]
            place = {"cache": str(self.cache.root), "key": final, "about": about}
            entry, pending = about, {**fetch.order, **place, "transforms": transforms}
        entry = entry or self._build(source, fetch, about, base, final, transforms)
        if fresh:
            self.cache.remember(_asked(source, fetch), revision)
        return Staged(path, source.kind, shown, entry["revision"], (final,), pending=pending)

    def _revision(self, name: str, source: SourceSection, fetch: Fetch) -> tuple[str, bool]:
        """Return the revision to use, and whether the source has just been asked for it."""
        if name in self.pinned and (source.hub or source.git):
            return self.pinned[name].revision, False
        if fetch.revision or fetch.look_up is None:
            return fetch.revision, False
        asked, memo = _asked(source, fetch), self.resolved.source.staged
        if digest(asked) in memo:
            return memo[digest(asked)], False
        last, age_s = self.cache.recall(asked) or (None, 0)
        offline = self._offline(source) and fetch.network
        fresh = not (
            last and (offline or (age_s < fetch.refresh_s and not self.resolved.source.refresh))
        )
        revision = last or ""
        if fresh and offline:
            raise MeshwrightError("it is not in the cache, and we are offline")
        if fresh:
            try:
                revision = fetch.look_up(last)
            except Unreachable as error:
                if self.resolved.source.refresh or not last:
                    raise
                self._say(
                    f"warning: asset {name}: {fetch.label}: {error}\n"
                    f"  Using {last[:12]}, which it resolved to {format_seconds(age_s)} ago."
                )
                revision, fresh = last, False
        memo[digest(asked)] = revision
        return revision, fresh

    def _offline(self, source: SourceSection) -> bool:
        names = ["MESHWRIGHT_OFFLINE", *(["HF_HUB_OFFLINE"] if source.hub else [])]
        return self.resolved.source.offline or any(
            os.environ.get(name, "").lower() in _TRUE for name in names
        )

    def _build(
        self,
        source: SourceSection,
        fetch: Fetch,
        about: Mapping[str, str],
        base: str,
        final: str,
        transforms: Mapping[str, Any],
    ) -> dict[str, Any]:
        def fetched(into: Path) -> str | None:
            if fetch.network and self._offline(source):
                raise MeshwrightError("it is not in the cache, and we are offline")
            if not self.only:
                self._say(f"Staging {about['name']} from {about['source']}")
            revision = fetch.fill(about["revision"], into)
            if not any(into.iterdir()) and not (self.only and final != base):
                raise MeshwrightError(
                    f"it has no files that match {', '.join(source.files) or '*'}"
                )
            return revision

        def entry() -> dict[str, Any]:
            if self.run:
                self.cache.claim(base, self.run)
            return self.cache.ensure(
                base, about, fetched, resumable=bool(source.hub), notice=self._say
            )

        def transformed(into: Path) -> str | None:
            # A local folder is copied straight in; other sources keep their own entry to share.
            if source.path:
                revision = fetched(into)
            else:
                revision = entry()["revision"]
                link_files(self.cache.data(base), into)
            try:
                apply_transforms(into, transforms)
            except MeshwrightError as error:
                raise _BadTransform(error.message, remedy=error.remedy) from None
            return revision

        if final == base:
            return entry()
        changed = {**about, "source": f"{about['source']}, transformed"}
        return self.cache.ensure(final, changed, transformed, notice=self._say)

    def _transforms(self, name: str, asset: AssetSection) -> dict[str, Any]:
        overlays = []
        for index, overlay in enumerate(asset.overlay):
            path = self.resolved.path(overlay.source, "assets", name, "overlay", index)
            if not path.exists():
                raise _BadTransform(f"the overlay {path} does not exist")
            overlays.append(
                {
                    "from": str(path),
                    "to": overlay.to,
                    "files": overlay.files,
                    "optional": bool(self.only),
                }
            )
        changes = {k: v for k, v in asset.set.items() if self.only in ("", k)}
        for secret in self.resolved.secrets.inside(repr(changes)):
            raise _BadTransform(f"`set` would write the value of {secret} into the cache")
        return {"overlay": overlays, "set": changes}

    def _overlaid(self, transforms: Mapping[str, Any]) -> list[str]:
        """Fingerprint the overlays. One that lies in the cache has its revision in its path."""
        paths = [(Path(overlay["from"]), overlay["files"]) for overlay in transforms["overlay"]]
        return [fingerprint(*x) for x in paths if not x[0].is_relative_to(self.cache.root)]


def _asked(source: SourceSection, fetch: Fetch) -> Any:
    """Return the question that a look-up answers. Which files are taken is no part of it."""
    return [
        fetch.identity[:3] if source.hub else fetch.identity[:2] if source.git else fetch.identity,
        source.revision,
    ]


def _with_own_path(value: Any, name: str, path: Path) -> Any:
    if isinstance(value, dict):
        return {key: _with_own_path(item, name, path) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_own_path(item, name, path) for item in value]
    return value.replace(late(f"assets.{name}"), str(path)) if isinstance(value, str) else value


def with_config_only(resolved: Resolved, model: str, origin: Origin) -> str:
    """Return the path of a model that is an asset, fetching and patching its config alone."""
    first, inside = marks(model)[0], model.rpartition("\0")[2].lstrip("/")
    if not (model.startswith("\0assets.") and len(marks(model)) == 1):
        raise origin.error(f"the model cannot depend on ${{{first}}}")
    config = inside if inside.endswith(".json") else str(Path(inside, "config.json"))
    stager = Stager(resolved, only=config, notice=lambda _: None)
    staged = stager.stage(first.removeprefix("assets."))
    return fill_text(model, {first: str(staged.path)})
