"""Scoring samples with reward functions, in our own, TRL's or verl's convention."""

import math
import pickle
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from queue import SimpleQueue
from typing import Any, NamedTuple

from meshwright.agent.leases import Lender
from meshwright.base.errors import InputError
from meshwright.engines.builtin.reward_arguments import (
    Sample,
    arguments_for,
    check_arguments,
    is_batched,
)
from meshwright.readers.python_functions import FunctionSignature, PythonReference
from meshwright.workloads.reward_workers import LeasedRewardWorker, Reply, RewardWorker

# Beyond this a reward would overflow the squares in a gradient's norm.
MAX_REWARD = 1e12


@dataclass(frozen=True)
class Score:
    reward: float = math.nan
    """The weighted sum over the functions that apply."""
    failure: str = ""
    """Why there is no reward."""
    failed_function: str = ""
    parts: Mapping[str, float | None] = field(default_factory=dict)
    """Each function's own reward by its name, or None where it failed or does not apply."""
    metrics: Sequence[tuple[str, float]] = ()
    """What the functions gave to `log_metric`, or returned beside a `score`."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """What they gave to `log_extra`."""


class _Part(NamedTuple):
    name: str
    """Unique among the parts."""
    label: str
    signature: FunctionSignature
    weight: float


class RewardFunction:
    """Calls one or more functions, each as `FILE.py:NAME` or `MODULE:NAME`, and adds the rewards.

    A function gets those of a sample's fields that it names. One with TRL's signature gets lists.
    """

    def __init__(
        self,
        reference: str | Sequence[str],
        timeout_s: float = 30,
        workers: int = 1,
        pool: Lender | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        references = [reference] if isinstance(reference, str) else list(reference)
        self._references = [PythonReference.parse(each) for each in references]
        self._timeout_s, self._weights = timeout_s, weights
        self._workers = [
            LeasedRewardWorker(references, pool) if pool else RewardWorker(references)
            for _ in range(workers)
        ]
        self._idle: SimpleQueue[RewardWorker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    @cached_property
    def _parts(self) -> list[_Part]:
        died: Reply = {"error": f"{', '.join(map(str, self._references))} died while loading"}
        reply = self._workers[0].load() or died
        if "error" in reply:
            self._workers[0].close()
            raise InputError(reply["error"])
        found = [
            (f"{reference.place}:{each['name']}", FunctionSignature(**each))
            for reference, signatures in zip(self._references, reply["signatures"], strict=True)
            for each in signatures
        ]
        weights = [1.0] * len(found) if self._weights is None else self._weights
        if len(weights) != len(found):
            raise InputError(
                f"there are {len(weights)} reward weights for {len(found)} functions",
                remedy=f"Give one for each of {', '.join(label for label, _ in found)}.",
            )
        parts, seen = [], Counter[str]()
        for (label, signature), weight in zip(found, weights, strict=True):
            seen[name := signature.name] += 1
            name = name if seen[name] == 1 else f"{name}-{seen[name]}"
            parts.append(_Part(name, label, signature, weight))
        return parts

    def check(self, fields: Iterable[str], generated: Sequence[str] = (), data: str = "") -> None:
        """Load the functions, and refuse one that needs an argument which no sample will have.

        Samples have the `fields` of the rows in `data`, and the `generated` ones.
        """
        fields = list(fields)
        for part in self._parts:
            check_arguments(part.label, part.signature, fields, generated, data)

    def takes_groups(self, fields: Sequence[str]) -> bool:
        """Return whether any function gets a group at once, from samples with these fields."""
        return any(is_batched(part.signature, fields) for part in self._parts)

    def score(
        self,
        samples: Sequence[Sample],
        group_size: int | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> list[Score]:
        """Score the samples. A function that takes lists is called once for each group.

        A group is `group_size` samples, or else a run of equal prompts. `state` gives the
        attributes of TRL's `trainer_state`.
        """
        if not samples:
            return []
        if group_size:
            groups = [samples[at : at + group_size] for at in range(0, len(samples), group_size)]
        else:
            groups = [list(run) for _, run in groupby(samples, lambda each: each.get("prompt"))]
        state = {"global_step": 0, **(state or {})}
        with ThreadPoolExecutor(len(self._workers)) as threads:
            calls = []
            for index, part in enumerate(self._parts):
                batched = is_batched(part.signature, samples[0])
                units = groups if batched else [[sample] for sample in samples]
                calls.append([threads.submit(self._call, index, x, batched, state) for x in units])
            results = [[each for call in some for each in call.result()] for some in calls]
        return [self._combine(of_sample) for of_sample in zip(*results, strict=True)]

    def _call(
        self, index: int, samples: Sequence[Sample], batched: bool, state: Mapping[str, Any]
    ) -> list[Reply]:
        """Return each sample's result from one call of a function."""
        timeout_s = self._timeout_s * len(samples)
        # A group shares its row, and a function that edits one prompt must not edit them all.
        copies = [deepcopy(sample) for sample in samples] if batched else samples
        request = {
            "function": index,
            "arguments": arguments_for(self._parts[index].signature, copies, batched),
            "count": len(samples),
            "batched": batched,
            "state": state,
            "timeout_s": timeout_s,
        }
        worker = self._idle.get()
        try:
            reply, seconds = worker.ask(pickle.dumps(request), timeout_s)
        finally:
            self._idle.put(worker)
        if reply is None:
            hung = seconds >= timeout_s
            reply = {"error": f"ran past {timeout_s:g} s" if hung else "ended its process"}
        return [reply] * len(samples) if "error" in reply else list(reply["results"])

    def _combine(self, results: Sequence[Reply]) -> Score:
        """Add up one sample's results. If any function failed, the sum would be misleading."""
        parts: dict[str, float | None] = {}
        failures, terms = [], []
        for part, result in zip(self._parts, results, strict=True):
            reward, failure = result.get("reward"), result.get("error", "")
            if reward is not None and not abs(reward) <= MAX_REWARD:
                reward, failure = None, f"returned {reward:g}"
            parts[part.name] = reward
            if failure:
                failures.append((failure, part.label))
            elif reward is not None:
                terms.append(part.weight * reward)
        if not failures and not terms:
            failures.append(("returned None", " and ".join(part.label for part in self._parts)))
        metrics = [(name, value) for x in results for name, value in x.get("metrics", ())]
        extra = {key: value for x in results for key, value in x.get("extra", {}).items()}
        if failures:
            return Score(math.nan, *failures[0], parts, metrics, extra)
        return Score(sum(terms), "", "", parts, metrics, extra)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
