"""A serving engine's settings: its share of the memory, and its limit on running sequences.

How many sequences run at once follows from the cache, so the limit is never put below that.
Nor is it put far above, since an engine reserves the sampler's memory for as many sequences.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from meshwright.cost.columns import Num, total
from meshwright.cost.estimate import call_setup
from meshwright.cost.frameworks import FRAMEWORKS, key_for_call
from meshwright.cost.kv_cache import USUAL_PERCENT, CacheSize
from meshwright.cost.layouts import Ints, Layouts
from meshwright.cost.rl.engines import rl_traits
from meshwright.cost.rl.rollout import staleness_of
from meshwright.plan.layout_search import MOST_SEQUENCES, LayoutSearch
from meshwright.plan.table import Rows
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.profile import Profile

USUAL_LIMIT = 256
"""The limit that verl and AReaL set by default. A smaller batch needs no lower one."""
CACHE_STEPS = (0.03, 0.07, 0.12, 0.2, 0.3, 0.42, 0.55, 0.7, 0.85, 1)
"""The caches to try beside other calls, as shares of the way from the least to the most of use."""
_MOST_LAG = 2
"""Those are tried with the degrees that are within this factor of the best on as many GPUs."""
_MOST_NEAR = 6000
"""On a large cluster they are tried with only so many degrees, the nearest to the best."""
_LIMIT_MULTIPLE = 32
_SAMPLER_SHARE = 0.02
"""The share of the cache that may go to the sampler of sequences that will never run."""


def server_of(framework: str, call: Call, cluster: Cluster) -> str:
    engine = rl_traits(framework, call, cluster)
    return engine.server if engine else framework


def has_paged_cache(call: Call, cluster: Cluster, framework: str) -> bool:
    """Return whether a serving engine with a share of a GPU's memory runs the call."""
    if call.kind != "generate" or cluster.device.vendor == "cpu":
        return False
    return bool(FRAMEWORKS[key_for_call(server_of(framework, call, cluster), call)].refills)


@dataclass(frozen=True)
class ServingSearch:
    """Chooses `memory_percent` and `micro_batch` for layouts whose other keys are set."""

    search: LayoutSearch
    framework: str
    profile: Profile | None
    estimate: Callable[[Layouts], Rows]

    def rows(self, layouts: Layouts, memory_bytes: int, *, beside_others: bool) -> Rows:
        """Return each layout's rows. `beside_others` adds some that leave more memory free."""
        pin = self.search.pin
        layouts = replace(layouts, micro_batch=np.full(len(layouts), pin.micro_batch or 1))
        if pin.memory_percent is None:
            cache = self._cache(layouts)
            layouts = self._with_all_memory(cache, layouts, memory_bytes)
            if layouts.memory_percent.any():
                # Layouts without room for the weights matter only to say why nothing fits.
                has_room = cache.others["weights"] + np.zeros(len(layouts)) <= memory_bytes
                layouts = layouts.take(has_room)
        x = self._with_limit(layouts)
        if pin.memory_percent is not None:
            return self.estimate(x)
        # SGLang's sampler lies outside its share, which therefore depends on the limit.
        rows = self.estimate(self._with_all_memory(self._cache(x), x, memory_bytes))
        if not beside_others:
            return rows
        smaller = self._with_smaller_caches(rows.layouts, _near_the_best(rows))
        return (
            Rows.joined([rows, self.estimate(self._with_limit(smaller))]) if len(smaller) else rows
        )

    def _with_all_memory(self, cache: CacheSize, layouts: Layouts, memory_bytes: int) -> Layouts:
        outside = total(cache.others) - cache.share_overhead_bytes
        most = np.minimum(_percent(cache, memory_bytes - outside, layouts, np.floor), USUAL_PERCENT)
        # Where one sequence needs more, the call asks for just that, which shows the shortfall.
        starved = _least_percent(cache, layouts) > most
        limit = np.where(starved, self.search.pin.micro_batch or 1, layouts.micro_batch)
        return replace(layouts, memory_percent=np.where(starved, 0, most), micro_batch=limit)

    def _with_limit(self, layouts: Layouts) -> Layouts:
        """Return the layouts with a limit that lets as many sequences run as their caches hold."""
        if self.search.pin.micro_batch is not None:
            return layouts
        cache = self._cache(replace(layouts, micro_batch=np.ones_like(layouts.micro_batch)))
        each_bytes = np.minimum(cache.peak_bytes, cache.running_bytes)
        sampled_bytes = cache.others["logits"] * cache.setup.traits.profiles_memory
        held = np.minimum(cache.size_bytes / (each_bytes + sampled_bytes), cache.setup.offered)
        limit = np.clip(
            np.ceil(held / _LIMIT_MULTIPLE) * _LIMIT_MULTIPLE, USUAL_LIMIT, MOST_SEQUENCES
        )
        # On a device that is nearly full, the sampler must leave the cache its room.
        spare_bytes = np.maximum(cache.room_bytes - cache.longest_bytes, 0)
        affordable = np.maximum(_SAMPLER_SHARE * spare_bytes / cache.others["logits"], 1)
        needed = np.minimum(np.ceil(held), spare_bytes / 2 / cache.others["logits"])
        roomy = needed >= cache.setup.offered
        limit = np.where(roomy, limit, np.minimum(limit, np.maximum(affordable, needed)))
        return replace(layouts, micro_batch=(limit + np.zeros(len(layouts))).astype(np.int64))

    def _with_smaller_caches(self, layouts: Layouts, near: Ints) -> Layouts:
        """Return every layout with its least memory, and the `near` ones with steps up from it."""
        cache = self._cache(layouts)
        alone = replace(
            layouts, micro_batch=np.full(len(layouts), self.search.pin.micro_batch or 1)
        )
        least = _least_percent(self._cache(alone), layouts)
        enough = _percent(cache, cache.share_overhead_bytes + cache.wanted_bytes, layouts, np.ceil)
        most = np.minimum(enough, layouts.memory_percent)
        steps = least + np.ceil(np.outer((0, *CACHE_STEPS), most - least)).astype(np.int64)
        wanted = np.zeros(steps.shape, np.bool_)
        wanted[0], wanted[:, near] = True, True
        wanted &= (np.diff(steps, axis=0, prepend=0) > 0) & (steps < layouts.memory_percent)
        step, at = np.nonzero(wanted)
        return replace(layouts.take(at), memory_percent=steps[step, at])

    def _cache(self, layouts: Layouts) -> CacheSize:
        return _cache_of(self.search, self.framework, self.profile, layouts)


def least_percent(
    search: LayoutSearch, framework: str, profile: Profile | None, layouts: Layouts
) -> Ints:
    """Return the share of the memory that each layout needs to hold one longest sequence."""
    return _least_percent(_cache_of(search, framework, profile, layouts), layouts)


def _cache_of(
    search: LayoutSearch, framework: str, profile: Profile | None, layouts: Layouts
) -> CacheSize:
    """Return the caches of a call, with all the sequences that may be offered to it at once."""
    call, cluster = search.call, search.cluster
    offered = ceil(call.global_batch * call.oversample * (1 + staleness_of(call)))
    busiest, server = replace(call, global_batch=offered), server_of(framework, call, cluster)
    return CacheSize(call_setup(busiest, cluster, layouts, profile=profile, framework=server))


def _least_percent(cache: CacheSize, layouts: Layouts) -> Ints:
    return _percent(cache, cache.share_overhead_bytes + cache.longest_bytes, layouts, np.ceil)


def _percent(cache: CacheSize, size_bytes: Num, layouts: Layouts, rounded: np.ufunc) -> Ints:
    percent = 100 * size_bytes / cache.setup.hardware.memory_bytes
    return np.asarray(rounded(percent + np.zeros(len(layouts))), np.int64)


def _near_the_best(rows: Rows) -> Ints:
    spans = np.unique(rows.layouts.gpus, return_inverse=True)[1]
    best = np.full(spans.max() + 1, np.inf)
    np.minimum.at(best, spans, np.where(rows.layouts.memory_percent, rows.time_us, np.inf))
    near = np.flatnonzero(rows.time_us <= _MOST_LAG * best[spans])
    lag = rows.time_us[near] / best[spans[near]]
    return near[np.argsort(lag, kind="stable")[:_MOST_NEAR]]
