"""The advice on one job, and storing the job with its changes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from meshwright.base.errors import MeshwrightError
from meshwright.experiments.advice.anchor import Anchor
from meshwright.experiments.advice.writing import write_job
from meshwright.runs.budget import Budget, forecast_run, speed_as_json
from meshwright.runs.user_jobs.user_job import UserJob
from meshwright.spec.memory_limit import MemoryVerdict
from meshwright.spec.placement import Plan
from meshwright.spec.plan_file import placement_as_json, plan_as_json

if TYPE_CHECKING:
    from meshwright.readers.editing import Change

Outcome = Literal["faster", "made_to_fit", "pinned", "leave", "nothing_fits"]


@dataclass(frozen=True)
class AdvisedChange:
    """A new value for one setting, under the name that the job's own file has for it."""

    setting: str
    old: Any
    """None for a setting that is added, as `new` is for one that is removed."""
    new: Any
    file: str | None
    line: int | None
    reason: str
    old_text: str
    """The edit as it reads in the file, such as `TP=8`."""
    new_text: str


@dataclass(frozen=True)
class FurtherOption:
    """Something more that could be done to the advised job, and what it would come to."""

    how: str
    catch: str
    """Why it is not part of the advice."""
    iteration_s: float
    peak_bytes: int
    verdict: MemoryVerdict


@dataclass(frozen=True)
class JobAdvice:
    """What `advise_job` found: the `current` job, the advised `plan`, and the `changes`.

    If the job has a log, its measurements correct both plans.
    """

    job: UserJob
    predicted: Plan
    """The job as it is, by the cost model alone."""
    current: Plan
    plan: Plan
    """The job with the changes."""
    outcome: Outcome
    anchor: Anchor
    error: float
    """The median relative error of a predicted time. A smaller gain is not advised."""
    best_s: float
    """The fastest step that was found, with any number of changes."""
    changes: Sequence[AdvisedChange] = ()
    further: Sequence[FurtherOption] = ()
    warnings: Sequence[str] = ()
    least_bytes: int = 0
    """If nothing fits, the smallest peak that any changes give."""
    edits: Sequence["Change"] = field(default=(), repr=False)
    """The changes, as the editor of scripts and configs takes them."""

    @property
    def speedup(self) -> float:
        return self.current.iteration_s / self.plan.iteration_s

    def write(self, destination: Path | str) -> list[Path]:
        """Store the job with the changes, and return the files. No input is overwritten."""
        if self.outcome == "nothing_fits":
            raise MeshwrightError("no copy was written, since no change makes the job fit")
        return write_job(self.job, self.edits, Path(destination))

    def as_json(self, budget: Budget | None = None) -> dict[str, Any]:
        """Return the advised plan's document, with the job as it is and the changes."""

        def whole_run(plan: Plan) -> dict[str, Any]:
            return forecast_run(plan, budget).as_json() if budget else {}

        return {
            **plan_as_json(self.plan),
            **speed_as_json(self.plan),
            **whole_run(self.plan),
            **self.summary_json(),
            "current": self._current_json() | whole_run(self.current),
        }

    def summary_json(self) -> dict[str, Any]:
        """Return the advice without the whole plan, as a report's document has it."""
        return {
            "iteration_s": self.plan.iteration_s,
            "verdict": self.plan.verdict,
            "peak_bytes": self.plan.fullest_bytes,
            "outcome": self.outcome,
            "speedup": self.speedup,
            "current": self._current_json(),
            "changes": [asdict(each) for each in self.changes],
            "further": [asdict(each) for each in self.further],
            "warnings": list(self.warnings),
        }

    def _current_json(self) -> dict[str, Any]:
        now = self.current
        return {
            "iteration_s": now.iteration_s,
            "verdict": now.verdict,
            "peak_bytes": now.fullest_bytes,
            "predicted_s": self.predicted.iteration_s,
            "measured_s": self.anchor.step_s,
            "measured_bytes": self.anchor.peak_bytes,
            "phases": now.phases,
            "calls": {name: placement_as_json(placed) for name, placed in now.calls.items()},
        }
