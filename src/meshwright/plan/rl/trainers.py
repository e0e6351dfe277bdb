"""The layouts of an RL job's training processes, whose calls all have the same degrees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from meshwright.base.errors import InputError
from meshwright.cost.columns import Floats
from meshwright.cost.estimate import estimate
from meshwright.cost.host_memory import on_fullest_node, usable_host_bytes
from meshwright.cost.layouts import Ints, Layouts, Mask, allowed, as_columns
from meshwright.cost.results import Estimates
from meshwright.plan.candidates import Candidates
from meshwright.plan.hybrid_sharding import with_fsdp_groups
from meshwright.plan.layout_search import NO_EMPTY_STAGE, LayoutSearch, Settings
from meshwright.plan.rl.spans import group_sizes, stays_in_nodes
from meshwright.spec.flow import Call
from meshwright.spec.job import Job, Pin
from meshwright.spec.layout import DEGREE_KEYS, Layout, enumerate_settings
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

TOKEN_BUDGETS = (2048, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152, 65536, 131072)
_MOST_MICRO_BATCH_TOKENS = 2**20
_MOST_CP = 64
_OF_SHARDING = ("zero", "fsdp_group")
_SHRINK_WITH_SMALLER_PASSES = ("bubble", "pipeline_sends", "imbalance")
_BOUND_SLACK = 0.98
"""Interleaving also hides a little more of the gradients' traffic, which the bound leaves in."""


@dataclass(frozen=True)
class CallRows:
    """One call's layouts under some of the group's shardings, with their costs."""

    slot: Ints
    """The sharding and the token budget that each row belongs to, as one number."""
    layouts: Layouts
    seconds: Floats
    """Without the weight sync."""
    sync_s: Floats
    static_bytes: Floats
    active_bytes: Floats
    host_bytes: Floats

    @cached_property
    def best_first(self) -> Ints:
        """The rows by slot, and within one the fastest first, and then the smallest."""
        return np.lexsort((self.active_bytes, self.seconds, self.slot))


@dataclass(frozen=True)
class TrainerChoices:
    """For some shardings and token budgets, each call's fastest settings that fit."""

    calls: dict[str, Layouts]
    token_budget: Ints
    seconds: Floats
    sync_s: Floats
    static_bytes: Floats
    peak_bytes: Floats

    @cached_property
    def gpus(self) -> Ints:
        return next(iter(self.calls.values())).gpus

    def layouts(self, row: int) -> dict[str, Layout]:
        return {name: layouts.row(row) for name, layouts in self.calls.items()}


class TrainerGroup:
    """The calls in the training processes, the actor's training first.

    A sharding is a combination of degrees with a ZeRO stage and an FSDP group. Each has a lower
    bound on its time, so that only the promising ones are tried with all of their settings.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        job: Job,
        space: Space,
        profile: Profile | None,
        awake: "TrainerGroup | None" = None,
    ) -> None:
        self._awake = awake
        self._priced: dict[bytes, list[CallRows]] = {}
        self.calls, self.job, self.space, self.profile = calls, job, space, profile
        self.rules = (*space.all_rules, *([] if space.ends_in_split else [NO_EMPTY_STAGE]))
        own = [job.pin(call) for call in calls]
        shared = _shared_pin(calls, own)
        sizes = group_sizes(calls[0].name, shared, job.cluster, space)
        self.searches = [
            LayoutSearch(call, job.cluster, shared | pin, sizes, thorough=True)
            for call, pin in zip(calls, own, strict=True)
        ]
        free = calls[0].packing is not False and not any(pin.micro_batch for pin in own)
        self.plans_budget = space.plans_token_budget and free and not calls[0].token_budget

    def asleep(self) -> "TrainerGroup":
        """Return the same group with trainers that wait in host memory between their turns."""
        calls = [replace(c, offload_trainer=True) if c.kind == "train" else c for c in self.calls]
        return TrainerGroup(calls, self.job, self.space, self.profile, awake=self)

    @cached_property
    def budgets(self) -> list[int]:
        """The token budgets to try, in rising order. Zero stands for fixed micro-batches."""
        actor = self.calls[0]
        if not self.plans_budget:
            return [actor.token_budget]
        least = {-(-actor.seq_len // 2**power) for power in range(4)}
        return sorted({*TOKEN_BUDGETS, *(each for each in least if each >= TOKEN_BUDGETS[0])})

    @cached_property
    def shardings(self) -> Layouts:
        """Every sharding in which each call has a layout that the rules allow."""
        if self._awake:
            return self._awake.shardings
        search = self.searches[0]
        degrees = search.degrees()
        degrees = degrees.take(stays_in_nodes(self.job.cluster, degrees))
        if search.pin.cp is None:
            degrees = degrees.take(degrees.cp <= _MOST_CP)
        stages = (1, 3, 0) if search.pin.zero is None else (search.pin.zero,)
        parts, has_stage_1 = [], np.zeros(len(degrees), np.bool_)
        for stage in stages:
            x = replace(degrees, zero=np.full(len(degrees), stage))
            # ZeRO 1 is never slower than no ZeRO, and needs less memory.
            valid = ~has_stage_1 if stage == 0 else np.ones(len(x), np.bool_)
            if stage == 3 and not self.space.engine and search.pin.pp is None:
                valid &= x.pp == 1  # No RL engine runs FSDP in a pipeline.
            for each in self.searches:
                if valid.any():
                    valid[valid] = self._has_layout(each, x.take(valid))
            parts.append(x.take(valid))
            has_stage_1 |= valid & (stage == 1)
        if not sum(map(len, parts)):
            raise self._refusal()
        return self._with_hybrid_sharding(Layouts.joined(parts))

    def _with_hybrid_sharding(self, shardings: Layouts) -> Layouts:
        """Give FSDP its pinned group or, where the engine has them, add every possible one."""
        search = self.searches[0]
        if search.pin.fsdp_group is not None:
            return replace(shardings, fsdp_group=np.full(len(shardings), search.pin.fsdp_group))
        if not self.space.hybrid_sharding:
            return shardings
        x = with_fsdp_groups(shardings.take(shardings.zero == 3), search.cluster.gpus_per_node)
        return Layouts.joined([shardings, x])

    def _refusal(self) -> InputError:
        for search in self.searches:
            call = replace(search.call, token_budget=self.budgets[-1])
            Candidates(replace(search, call=call, thorough=False), self.space, None, 0).rows(0)
        names = " and ".join(call.name for call in self.calls)
        return InputError(f"{names} share their processes, and no layout suits them all")

    def _has_layout(self, search: LayoutSearch, shardings: Layouts) -> Mask:
        call = replace(search.call, token_budget=self.budgets[-1])
        valid = np.zeros(len(shardings), np.bool_)
        for setting in self._settings(search, vpp=[1], micro_batch=[1]):
            x = _applied(search, shardings, [setting])
            valid |= allowed(self.rules, call, search.cluster, x) & _follows(x, shardings)
            if valid.all():
                break
        return valid

    def _settings(self, search: LayoutSearch, **candidates: Sequence[int]) -> list[Settings]:
        """Return a call's settings besides its ZeRO stage, those that recompute least first."""
        return enumerate_settings(search.call.kind, search.pin.given, zero=[0], **candidates)

    def _micro_batches(self, call: Call) -> list[int]:
        if self.budgets[0]:
            return [1]
        batch = call.global_batch // call.minibatches
        most = min(max(_MOST_MICRO_BATCH_TOKENS // call.seq_len, 4), batch)
        return [size for size in range(1, most + 1) if batch % size == 0 or size & size - 1 == 0]

    def _estimate(self, call: Call, x: Layouts, budgets: Ints) -> Estimates:
        if self.plans_budget:
            call = replace(call, token_budget=1, micro_batch_in_tokens=True)
            x = replace(x, micro_batch=budgets)
        framework = self.space.framework
        return estimate(call, self.job.cluster, x, profile=self.profile, framework=framework)

    @cached_property
    def bounds(self) -> tuple[Floats, Floats, Floats]:
        """For each sharding: the least time, the time of the weight sync, and the least peak."""
        count = len(self.shardings)
        seconds, sync_s, static, held = np.zeros((4, count))
        for search in self.searches:
            largest = self._micro_batches(search.call)[-1:]
            setting = self._settings(search, vpp=[1], micro_batch=largest)[:1]
            x = _applied(search, self.shardings, setting)
            found = self._estimate(search.call, x, np.full(count, self.budgets[-1]))
            own_sync_s = found.phase_s("sync_s")
            avoidable = (t.seconds for t in found.terms if t.part in _SHRINK_WITH_SMALLER_PASSES)
            seconds += found.time_s - own_sync_s - sum(avoidable)
            sync_s += own_sync_s
            static += found.static_bytes
            states = sum(found.memory_parts.get(name, 0.0) for name in ("weights", "optimizer"))
            held = np.maximum(held, states - found.static_bytes)
        return _BOUND_SLACK * seconds, sync_s, static + held

    def priced(self, chosen: Ints) -> list[CallRows]:
        """Return each call's rows, with every setting of the `chosen` shardings."""
        if (key := chosen.tobytes()) not in self._priced:
            shardings = self.shardings.take(chosen)
            self._priced[key] = [self._call_rows(search, shardings) for search in self.searches]
        return self._priced[key]

    def _call_rows(self, search: LayoutSearch, shardings: Layouts) -> CallRows:
        call, pin = search.call, search.pin
        chunks = range(1, 9) if call.kind == "train" and (shardings.pp > 1).any() else [1]
        settings = self._settings(search, vpp=chunks, micro_batch=self._micro_batches(call))
        x = _applied(search, shardings, settings)
        sharding = np.tile(np.arange(len(shardings)), len(settings))
        sequences = -(-call.global_batch // (call.minibatches * x.dp))
        worth = (x.micro_batch <= sequences) | (pin.micro_batch is not None)
        if pin.vpp is None and not self.budgets[0]:
            # The interleaved schedule takes micro-batches in groups of pp.
            worth &= (x.vpp == 1) | (sequences % (x.micro_batch * x.pp) == 0)
        widest = replace(call, token_budget=self.budgets[-1])
        worth &= allowed(self.rules, widest, search.cluster, x)
        x, sharding, sequences = x.take(worth), sharding[worth], sequences[worth]
        rows, slots = [], []
        narrowest = replace(call, token_budget=self.budgets[0])
        by_budget = [
            rule for rule in self.rules if not np.all(rule.holds(narrowest, search.cluster, x))
        ]
        for index, budget in enumerate(self.budgets):
            # A budget gains nothing once a smaller one holds all of a rank's sequences.
            enough = max(self.budgets[:index], default=0) * x.cp >= sequences * call.seq_len
            valid = allowed(by_budget, replace(call, token_budget=budget), search.cluster, x)
            rows.append(np.flatnonzero(valid & ~(enough & (call.kind == "train"))))
            slots.append(sharding[rows[-1]] * len(self.budgets) + index)
        x, slot = x.take(np.concatenate(rows)), np.concatenate(slots)
        if not len(x):
            return CallRows(slot, x, *np.zeros((5, 0)))
        found = self._estimate(call, x, np.take(self.budgets, slot % len(self.budgets)))
        sync_s = found.phase_s("sync_s")
        memory = found.static_bytes, found.active_bytes, found.host_bytes
        return CallRows(slot, x, found.time_s - sync_s, sync_s, *memory)

    def choices(self, priced: Sequence[CallRows], ceiling: float) -> TrainerChoices:
        """Give each call its fastest settings that fit beside what the others keep."""
        count = 1 + max(int(rows.slot.max(initial=0)) for rows in priced)
        kept = np.zeros((len(priced), count))
        for own, rows in zip(kept, priced, strict=True):
            np.maximum.at(own, rows.slot, rows.static_bytes)
        static = kept.sum(axis=0)
        best = np.full((len(priced), count), -1)
        for own, rows in zip(best, priced, strict=True):
            fits = rows.active_bytes + static[rows.slot] <= ceiling
            order = rows.best_first[fits[rows.best_first]]
            first = order[np.diff(rows.slot[order], prepend=-1) > 0]
            own[rows.slot[first]] = first
        slots = np.flatnonzero((best >= 0).all(axis=0))

        def of_best(name: str, slots: Ints) -> Floats:
            each = zip(priced, best[:, slots], strict=True)
            return np.array([getattr(rows, name)[own] for rows, own in each])

        cluster, gpus = self.job.cluster, priced[0].layouts.gpus[best[0, slots]]
        on_host = on_fullest_node(cluster, gpus, of_best("host_bytes", slots).sum(axis=0))
        slots = slots[on_host <= usable_host_bytes(cluster)]
        return TrainerChoices(
            {
                call.name: rows.layouts.take(own)
                for call, rows, own in zip(self.calls, priced, best[:, slots], strict=True)
            },
            np.take(self.budgets, slots % len(self.budgets)),
            of_best("seconds", slots).sum(axis=0),
            of_best("sync_s", slots).sum(axis=0),
            static[slots],
            static[slots] + of_best("active_bytes", slots).max(axis=0),
        )


def _shared_pin(calls: Sequence[Call], pins: Sequence[Pin]) -> Pin:
    """Return the degrees and the GPUs that any of the calls is pinned to, which bind them all."""
    shared: dict[str, tuple[str, int]] = {}
    for call, pin in zip(calls, pins, strict=True):
        for key in (*DEGREE_KEYS, "gpus", "first_gpu"):
            if (value := getattr(pin, key)) is not None:
                name, first = shared.setdefault(key, (call.name, value))
                if first != value:
                    raise InputError(
                        f"{name} is pinned to {key} {first} and {call.name} to {value}, but they "
                        "run in the same processes",
                        remedy="Pin only one of them.",
                    )
    return Pin(**{key: value for key, (_, value) in shared.items()})  # type: ignore[arg-type]


def _applied(search: LayoutSearch, shardings: Layouts, settings: Sequence[Settings]) -> Layouts:
    """Return all shardings with each of a call's settings in turn."""
    x = shardings.take(np.tile(np.arange(len(shardings)), len(settings)))
    keys = [key for key in settings[0] if key not in _OF_SHARDING or key in search.pin.given]
    columns = {key: v.repeat(len(shardings)) for key, v in as_columns(settings, keys).items()}
    if search.call.kind != "train":
        columns.setdefault("zero", 3 * (x.zero == 3))
    return replace(x, **columns)


def _follows(x: Layouts, shardings: Layouts) -> Mask:
    """Return which layouts use the same backend as the actor: FSDP at ZeRO 3, or Megatron."""
    return np.asarray((x.zero == 3) == (shardings.zero == 3))
