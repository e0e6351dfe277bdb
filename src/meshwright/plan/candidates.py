"""One call's rows of the cost table: its allowed layouts, each with its estimate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshwright.base.errors import InputError
from meshwright.cost.columns import Floats
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Ints, Layouts, allowed, broken
from meshwright.plan import refinement
from meshwright.plan.host_limit import overfills_host
from meshwright.plan.hybrid_sharding import hybrid_layouts
from meshwright.plan.layout_search import NO_EMPTY_STAGE, LayoutSearch, Settings
from meshwright.plan.serving import ServingSearch, has_paged_cache
from meshwright.plan.spans import span_aligns
from meshwright.plan.table import MAX_BYTES, MAX_TIME_US, Rows
from meshwright.spec.layout import enumerate_settings
from meshwright.spec.profile import Profile
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

_CHUNK = 16_384
"""Layouts per call of `estimate`, whose breakdowns would otherwise take too much memory."""
_MOST_GAIN, _MOST_PROBED = 16, 1536
"""Degrees within this factor of the best, and at most so many, are probed with other settings."""
_SAVING_ALONE = 5
"""A call that has the cluster to itself needs only its fastest layouts, so tries fewer."""


@dataclass(frozen=True)
class Candidates:
    search: LayoutSearch
    space: Space
    profile: Profile | None
    memory_bytes: int
    beside_others: bool = False
    """Whether other calls may need some of `memory_bytes` while this one runs."""

    def with_hybrid_sharding(self, rows: Rows) -> Rows:
        """Add layouts that shard over groups of ranks, where the engine and the pin allow them."""
        search, space = self.search, self.space
        if search.pin.fsdp_group is not None or (space.engine and not space.hybrid_sharding):
            return rows
        layouts = hybrid_layouts(rows, self.memory_bytes, search.cluster.gpus_per_node)
        layouts = layouts.take(allowed(self._rules, search.call, search.cluster, layouts))
        return Rows.joined([rows, self.estimated(layouts)]) if len(layouts) else rows

    def rows(self, budget: int) -> Rows:
        """Return the call's rows, having tried about `budget` layouts."""
        search = self.search
        if has_paged_cache(search.call, search.cluster, self.space.framework):
            return self._served()
        usual = self._usual_rows(budget // _SAVING_ALONE if search.thorough else budget)
        parts = [usual, *self._partly_recomputed(usual)]
        if search.thorough:
            degrees = refinement.best_degrees(Rows.joined(parts), self.memory_bytes)
            if len(degrees) and (settings := refinement.rare_settings(search, degrees)):
                rare = self.estimated(self._expand(degrees, settings))
                parts += [rare, *self._partly_recomputed(rare)]
        return Rows.joined(parts) if len(parts) > 1 else usual

    def _served(self) -> Rows:
        degrees = self.search.degrees()
        settings = enumerate_settings("generate", self.search.pin.given, micro_batch=[1])
        layouts = self.search.apply(degrees, settings)[0]
        if not len(rows := self.serving_rows(layouts)):
            raise self._refusal(degrees, settings)
        return rows

    def serving_rows(self, layouts: Layouts) -> Rows:
        """Return the allowed rows of a serving engine with these degrees."""
        search = self.search
        serving = ServingSearch(search, self.space.framework, self.profile, self.estimated)
        layouts = layouts.take(allowed(self._rules, search.call, search.cluster, layouts))
        if not len(layouts):
            return self.estimated(layouts)
        rows = serving.rows(layouts, self.memory_bytes, beside_others=self.beside_others)
        return rows.take(allowed(self._rules, search.call, search.cluster, rows.layouts))

    def _partly_recomputed(self, rows: Rows) -> list[Rows]:
        if not refinement.may_recompute_some(self.space, self.search.pin):
            return []
        layouts = refinement.with_fewest_recomputed(
            self.search.call,
            refinement.worth_recomputing_less(rows, self.memory_bytes),
            lambda tried: self.estimated(tried).peak_bytes,
            self.memory_bytes,
        )
        return [self.estimated(layouts)]

    def _usual_rows(self, budget: int) -> Rows:
        """Estimate every allowed layout or, if they are more than `budget`, the promising ones.

        Every allowed combination of degrees is included, at least with its leanest settings.
        """
        degrees, settings = self.search.degrees(), self.search.settings()
        if len(degrees) * len(settings) <= budget:
            layouts = self._expand(degrees, settings)
            if not len(layouts):
                raise self._refusal(degrees, settings)
            return self.estimated(layouts)
        at, smallest = self._first_allowed(degrees, sorted(settings, key=self.search.memory_order))
        if not len(at):
            raise self._refusal(degrees, settings)
        lean = self._leaner_in_pipelines(self.estimated(smallest), settings)
        fits = np.flatnonzero(lean.peak_bytes <= self.memory_bytes)
        if not len(fits):
            return lean
        degrees = degrees.take(at[fits])
        fast = self.estimated(self._first_allowed(degrees, settings)[1])
        guess_us = _guessed_best_us(lean.take(fits), fast, self.memory_bytes)
        if self.search.thorough:
            guess_us = self._better_guesses(guess_us, lean.take(fits), fast.layouts, settings)
        # Only a call that shares the cluster has a use for the best layouts of small spans.
        rank = guess_us if self.search.thorough else _lag_in_span(guess_us, degrees.gpus)
        chosen = np.argsort(rank, kind="stable")[: max(budget // len(settings), 1)]
        rest = np.ones(len(lean), np.bool_)
        rest[fits[chosen]] = False
        others = fast.take(rest[fits] & (fast.time_us < lean.time_us[fits]))
        whole = self.estimated(self._expand(degrees.take(chosen), settings))
        return Rows.joined([whole, others, lean.take(rest)])

    def _better_guesses(
        self, guess_us: Floats, lean: Rows, fast: Layouts, settings: Sequence[Settings]
    ) -> Floats:
        """Lower the guess for degrees that gain much from a larger micro-batch or from vpp."""
        near = np.flatnonzero(guess_us <= _MOST_GAIN * guess_us.min())
        near = near[np.argsort(guess_us[near], kind="stable")[:_MOST_PROBED]]
        probes = [
            replace(fast.take(near), **{key: np.full(len(near), value)})
            for key in ("micro_batch", "vpp")
            for value in sorted({each[key] for each in settings})
        ]
        tried = Layouts.joined(probes)
        valid = allowed(self._rules, self.search.call, self.search.cluster, tried)
        at = np.tile(near, len(probes))[valid]
        probed = self.estimated(tried.take(valid))
        lowered = guess_us.astype(np.float64)
        np.minimum.at(lowered, at, _guessed_best_us(lean.take(at), probed, self.memory_bytes))
        return lowered

    def _leaner_in_pipelines(self, lean: Rows, settings: Sequence[Settings]) -> Rows:
        """Replace each row that does not fit with one that shards less, where that is smaller.

        Past ZeRO 1, a pipeline keeps whole weights and gradients beside their shards.
        """
        x = lean.layouts
        over = np.flatnonzero((lean.peak_bytes > self.memory_bytes) & (x.pp > 1) & (x.zero > 1))
        unsharded = [each for each in settings if each["zero"] <= 1]
        if not (len(over) and unsharded):
            return lean
        unsharded.sort(key=self.search.memory_order)
        at, layouts = self._first_allowed(x.take(over), unsharded)
        others, rows = self.estimated(layouts), np.arange(len(lean))
        smaller = np.flatnonzero(others.peak_bytes < lean.peak_bytes[over[at]])
        rows[over[at[smaller]]] = len(lean) + smaller
        return Rows.joined([lean, others]).take(rows)

    @property
    def _rules(self) -> tuple[Rule, ...]:
        return (*self.space.all_rules, *([] if self.space.ends_in_split else [NO_EMPTY_STAGE]))

    def _expand(self, degrees: Layouts, settings: Sequence[Settings]) -> Layouts:
        layouts, worth = self.search.apply(degrees, settings)
        layouts = layouts.take(worth)
        return layouts.take(allowed(self._rules, self.search.call, self.search.cluster, layouts))

    def _first_allowed(
        self, degrees: Layouts, settings: Sequence[Settings]
    ) -> tuple[Ints, Layouts]:
        """Give each row of `degrees` its first allowed settings. Return those rows' indices too."""
        search = self.search
        waiting = np.arange(len(degrees))
        places = []
        parts: list[Layouts] = []
        done = 0
        while done < len(settings):
            # Most rows take an early setting. The rest try ever more at once, in fewer calls.
            count = min(max(done, 1), max(_CHUNK // max(len(waiting), 1), 1))
            some, done = settings[done : done + count], done + count
            layouts, valid = search.apply(degrees, some)
            worth = np.flatnonzero(valid)
            valid[worth] = allowed(self._rules, search.call, search.cluster, layouts.take(worth))
            by_setting = valid.reshape(len(some), len(waiting))
            found = np.asarray(by_setting.any(axis=0))
            rows = by_setting.argmax(axis=0) * len(waiting) + np.arange(len(waiting))
            places.append(waiting[found])
            parts.append(layouts.take(rows[found]))
            waiting, degrees = waiting[~found], degrees.take(~found)
            if not len(waiting):
                break
        at = np.concatenate(places)
        order = np.argsort(at, kind="stable")
        return at[order], Layouts.joined(parts).take(order)

    def estimated(self, layouts: Layouts) -> Rows:
        call, cluster, framework = self.search.call, self.search.cluster, self.space.framework
        costs = np.empty((3, len(layouts)), np.int64)
        for start in range(0, len(layouts), _CHUNK):
            chunk = np.arange(start, min(start + _CHUNK, len(layouts)))
            found = estimate(
                call, cluster, layouts.take(chunk), profile=self.profile, framework=framework
            )
            costs[0, chunk] = np.ceil(np.minimum(found.time_s * 1e6, MAX_TIME_US))
            costs[1, chunk] = np.ceil(np.minimum(found.static_bytes, MAX_BYTES))
            costs[2, chunk] = np.ceil(np.minimum(found.active_bytes, MAX_BYTES))
            if found.host_parts:
                # What the host cannot hold fits no device.
                costs[2, chunk[overfills_host(cluster, layouts.take(chunk), found)]] = MAX_BYTES
        return Rows(layouts, span_aligns(cluster, layouts.gpus), *costs)

    def _refusal(self, degrees: Layouts, settings: Sequence[Settings]) -> InputError:
        """Explain the layout that comes nearest to being allowed."""
        search = self.search
        call, sizes = search.call, search.sizes
        pins = search.pin.given
        pinned = ", ".join(f"{key} {value}" for key, value in pins.items())
        if not len(degrees):
            spans = f"{sizes[0]} GPUs" if len(sizes) == 1 else f"any span of up to {sizes[-1]} GPUs"
            return InputError(
                f"{call.name}: with {pinned or 'its model'}, dp x tp x pp x cp cannot make {spans}"
            )
        sample = degrees.take(np.argsort(-degrees.gpus, kind="stable")[:256])
        near = search.apply(sample, settings)[0]
        passed = sum(allowed([rule], call, search.cluster, near) * 1 for rule in self._rules)
        layout = near.row(int(np.argmax(passed)))
        reasons = "; ".join(broken(self._rules, call, search.cluster, layout))
        engine = f" under {self.space.engine}" if self.space.engine else ""
        return InputError(
            f"{call.name} has no layout{f' with {pinned}' if pins else ''}{engine}: {reasons}"
        )


def _guessed_best_us(lean: Rows, fast: Rows, memory_bytes: int) -> Floats:
    """Guess the time of each combination of degrees with its best settings that fit."""
    # Where the fast setting overflows, the best that fits lies somewhere between the two.
    over = np.maximum(fast.peak_bytes - memory_bytes, 0)
    share = over / np.maximum(fast.peak_bytes - lean.peak_bytes, 1)
    quick = np.minimum(fast.time_us, lean.time_us)
    return np.asarray(quick + 0.25 * share * (np.minimum(lean.time_us, 2 * quick) - quick))


def _lag_in_span(guess_us: Floats, gpus: Ints) -> Floats:
    """Score degrees by their time against the best on as many GPUs or fewer."""
    order = np.lexsort((guess_us, gpus))
    lag = np.empty(len(guess_us))
    lag[order] = guess_us[order] / np.maximum(np.minimum.accumulate(guess_us[order]), 1)
    # Large spans are the likelier choice, and a small one's loss costs the plan less.
    return np.asarray(lag + 0.25 * (1 - gpus / gpus.max()))
