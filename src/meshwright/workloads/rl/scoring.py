"""Scoring a generation's samples with the user's reward functions, across its ranks."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from meshwright.agent.leases import find_pool
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import write_document
from meshwright.engines.builtin.reward_arguments import GENERATED
from meshwright.engines.builtin.rl import RLSettings
from meshwright.workloads.rewards import RewardFunction, Score
from meshwright.workloads.rl.prompts import Prompts
from meshwright.workloads.world import CallMesh, even_part

# Every reward may fail while a policy is untrained, but not in this many iterations in a row.
MAX_FAILED_ITERATIONS = 5
_MOST_METRICS = 64

Fields = Callable[[slice], list[dict[str, Any]]]
"""Returns the fields of some of a generation's samples."""


class MeshScorer:
    """Splits the samples among the ranks of a mesh that can call the reward functions."""

    def __init__(self, mesh: CallMesh, settings: RLSettings, prompts: Prompts) -> None:
        self._mesh, self._settings, self._prompts = mesh, settings, prompts
        self._failed = 0
        """How many iterations in a row have had no reward at all."""
        pool, refusal = None, None
        try:
            pool = find_pool(settings.reward_pool) if settings.reward_pool else None
        except InputError as error:
            # A pool's devices lie on some nodes only.
            refusal = error
        self._ranks = [r for r, able in mesh.gather((mesh.world.rank, refusal is None)) if able]
        if refusal and not self._ranks:
            raise refusal
        self._function = RewardFunction(
            settings.reward,
            settings.reward_timeout,
            settings.reward_workers,
            pool,
            settings.reward_weights,
        )
        self.check("prompts", prompts.columns)
        takes_groups = refusal is None and self._function.takes_groups(prompts.columns)
        self._keeps_groups = any(mesh.gather(takes_groups))

    def check(self, key: str, columns: Iterable[str]) -> None:
        """Refuse a function that needs a column which the data in `settings.<key>` lacks."""
        if self._mesh.world.rank in self._ranks:
            self._function.check(columns, GENERATED, f"settings.{key}")

    def score(self, count: int, group_size: int, fields: Fields, done: int) -> list[Score]:
        """Return the scores of `count` samples on every member, after `done` steps of training."""
        rank, mine = self._mesh.world.rank, slice(0)
        if rank in self._ranks:
            unit = group_size if self._keeps_groups else 1
            units = even_part(count // unit, len(self._ranks), self._ranks.index(rank))
            mine = slice(units.start * unit, units.stop * unit)
        scores = self._function.score(fields(mine), group_size, self._trainer_state(done))
        return [score for part in self._mesh.gather(scores) for score in part]

    def _trainer_state(self, done: int) -> dict[str, Any]:
        """Return what TRL's `trainer_state` says of the progress of training."""
        steps, epochs_per_step = self._settings.steps, self._prompts.count / self._prompts.size
        is_first = self._mesh.world.rank == self._ranks[0]
        return {
            "global_step": done,
            "max_steps": steps,
            "epoch": done * epochs_per_step,
            "num_train_epochs": math.ceil(steps * epochs_per_step),
            "logging_steps": 1,
            "log_history": [],
            "is_world_process_zero": is_first,
            "is_local_process_zero": is_first,
        }

    def require_rewards(self, scores: Sequence[Score]) -> None:
        """Fail a run whose iterations keep having no reward at all, since it learns nothing."""
        self._failed = self._failed + 1 if all(score.failure for score in scores) else 0
        if self._failed == min(MAX_FAILED_ITERATIONS, self._settings.steps):
            raise MeshwrightError(
                f"every reward failed in {self._failed} iterations: {_failure(scores[0])}",
                remedy="To penalise a response, return a low reward; failed samples are skipped.",
            )

    def close(self) -> None:
        self._function.close()


def _failure(score: Score) -> str:
    return f"{score.failed_function} {score.failure}"


def warn_of_failures(scores: Sequence[Score], what: str = "rewards") -> None:
    if failed := [score for score in scores if score.failure]:
        text = f"{len(failed)} of {len(scores)} {what} failed; first, {_failure(failed[0])}"
        print(f"warning: {text}", flush=True)


def part_means(scores: Sequence[Score]) -> dict[str, float]:
    """Return the mean of each function as `reward/NAME`, and of what it logs as `metric/NAME`."""
    rewards: dict[str, list[float]] = {}
    metrics: dict[str, list[float]] = {}
    for score in scores:
        for name, reward in score.parts.items():
            if reward is not None:
                rewards.setdefault(_column("reward", name), []).append(reward)
        for name, value in score.metrics:
            if math.isfinite(value):
                metrics.setdefault(_column("metric", name), []).append(value)
    columns = [*rewards.items(), *list(metrics.items())[:_MOST_METRICS]]
    return {name: fmean(values) for name, values in columns}


def _column(kind: str, name: str) -> str:
    """Return a name that is safe in a log's line, a CSV header and a tracker."""
    return f"{kind}/" + re.sub(r"[^\w@./+-]", "_", name)[:100]


def keep_samples(
    folder: Path, kind: str, step: int, samples: Sequence[dict[str, Any]], scores: Sequence[Score]
) -> None:
    """Store some responses of a step or an evaluation, with their rewards if there are any yet."""
    kept = [{key: sample[key] for key in ("prompt", "response")} for sample in samples]
    for sample, score in zip(kept, scores, strict=False):
        sample["reward"] = score.reward if math.isfinite(score.reward) else None
        details = {"rewards": score.parts if len(score.parts) > 1 else {}, "extra": score.extra}
        sample |= {key: value for key, value in details.items() if value}
    if kept:
        path = folder / "samples" / f"{kind}-{step:09d}.json"
        write_document(path, "samples/1", {"step": step, "samples": kept})
