"""Choosing a source's revision: the one last seen, or its current one."""

import os
from dataclasses import dataclass

from meshwright.assets.cache import AssetCache, digest
from meshwright.assets.sources import Fetch
from meshwright.assets.staged import SourceUnreachable
from meshwright.base.errors import MeshwrightError
from meshwright.base.units import format_seconds
from meshwright.recipe.load import ParsedRecipe

NOT_CACHED = "it is not in the cache, and we are offline"


@dataclass(frozen=True)
class ChosenRevision:
    revision: str
    fresh: bool = False
    """Whether it was just looked up, and so should be remembered once its files are cached."""
    warning: str = ""


def is_offline(fetch: Fetch, recipe: ParsedRecipe) -> bool:
    """Whether this source needs the network while we are offline."""
    names = ["MESHWRIGHT_OFFLINE", *(["HF_HUB_OFFLINE"] if fetch.kind == "hub" else [])]
    told = any(os.environ.get(name, "").lower() in ("1", "true", "yes", "on") for name in names)
    return fetch.network and (recipe.offline or told)


def choose_revision(fetch: Fetch, recipe: ParsedRecipe, cache: AssetCache) -> ChosenRevision:
    """Return a source's revision. It is looked up once for all points of a sweep."""
    if fetch.revision:
        return ChosenRevision(fetch.revision)
    return recipe.once(digest(fetch.lookup_key), lambda: _ask(fetch, recipe, cache))


def _ask(fetch: Fetch, recipe: ParsedRecipe, cache: AssetCache) -> ChosenRevision:
    last, age_s = cache.recall(fetch.lookup_key) or (None, 0)
    offline = is_offline(fetch, recipe)
    if last and (offline or (age_s < fetch.refresh_s and not recipe.refresh)):
        return ChosenRevision(last)
    if offline:
        raise MeshwrightError(NOT_CACHED)
    try:
        return ChosenRevision(fetch.look_up(last), fresh=True)
    except SourceUnreachable as error:
        if recipe.refresh or not last:
            raise
        when = format_seconds(age_s)
        return ChosenRevision(
            last, warning=f"{error}\n  Using {last[:12]}, which it gave {when} ago."
        )
