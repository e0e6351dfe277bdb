"""Short runs inside one allocation, each under its own time limit, and the record of them."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from meshwright.base.errors import MeshwrightError
from meshwright.base.files import load_document, write_document
from meshwright.base.launch import Launch
from meshwright.base.rundir import RunDir
from meshwright.experiments.searches.boundary import Outcome

_FORMAT = "search/1"
_BUILTIN_ENGINE_STEPS = 3
_POLL_S = 0.25


@dataclass(frozen=True)
class Trial:
    """One candidate's short run, and what it measured."""

    index: int
    value: Any
    outcome: Outcome
    run_dir: str
    failure: str | None = None
    """The kind of failure, if there was one."""
    evidence: str = ""
    peak_bytes: int | None = None
    median_step_s: float | None = None
    samples_per_s: float | None = None
    allocated: bool = False
    """Whether `peak_bytes` counts allocated memory, because the log has no reserved memory."""
    memory_kind: str | None = None
    predicted_bytes: int | None = None
    """The plan's figure for the kind of memory that was measured."""


@dataclass
class SearchState:
    """What a search job is to try, and its trials so far. It is stored as search.json."""

    kind: Literal["fit", "best"]
    key: str
    candidates: list[str]
    """The values of `key` to choose from, as they would be typed on the command line."""
    time_limit_s: float
    steps: int | None
    trials: list[Trial] = field(default_factory=list)
    done: bool = False

    def save(self, run: RunDir) -> None:
        write_document(run.path / "search.json", _FORMAT, asdict(self))

    @classmethod
    def load(cls, run: RunDir) -> "SearchState | None":
        if not (run.path / "search.json").exists():
            return None
        remedy = "Start the search anew with --fresh. The runs of its trials are kept."
        search = load_document(
            run.path / "search.json", _FORMAT, cls, needs=["trials", "done"], remedy=remedy
        )
        # The search's run may have been copied or moved since.
        search.trials = [
            replace(trial, run_dir=str(run.path / "trials" / Path(trial.run_dir).name))
            for trial in search.trials
        ]
        return search


def run_trial(parent: RunDir, search: SearchState, index: int) -> Trial:
    """Run one candidate from the parent's recorded recipe, code and assets."""
    from meshwright.report.load import load_report
    from meshwright.runs.start import recompile

    folder, value = parent.path / "trials", search.candidates[index]
    number = len(list(folder.glob("*"))) + 1
    run = RunDir(folder / f"{parent.id}.{number}")
    run.create()
    shutil.copyfile(parent.recipe, run.recipe)
    overrides, watched_steps = _overrides(parent, search)
    try:
        launch, secrets = recompile(run, [f"{search.key}={value}", *overrides])
        enough = _run(run, launch, secrets, watched_steps)
    except MeshwrightError as error:
        return Trial(index, value, "inconclusive", str(run.path), "error", error.message[:500])
    report = load_report(run)
    summary, failure = report.summary, None if enough else report.summary.failure
    if failure and failure.kind == "nan_loss" and report.state == "succeeded":
        failure = None
    outcome: Outcome = "fits" if enough or report.state == "succeeded" else "inconclusive"
    if failure and failure.kind in ("device_oom", "host_oom"):
        outcome = "oom"
    return Trial(
        index,
        value,
        outcome,
        str(run.path),
        failure.kind if failure else report.state if outcome == "inconclusive" else None,
        failure.evidence if failure else "",
        summary.reserved_bytes or summary.peak_bytes,
        summary.median_step_s,
        summary.samples_per_s,
        not summary.reserved_bytes,
        report.memory[0].kind if report.memory else None,
        report.memory[0].predicted_bytes if report.memory else None,
    )


def _overrides(parent: RunDir, search: SearchState) -> tuple[Sequence[str], int | None]:
    """Return a trial's overrides, and the step at which to stop it if it will not stop itself."""
    from meshwright.runs.record import read_record

    record = read_record(parent)
    name = record["role"]
    overrides = [f"cluster.walltime={search.time_limit_s:.3f}s", "cluster.allocation=auto"]
    overrides += ["restarts=0", "gate=null", "track=null", "notify=null", "log.stop_on_nan=false"]
    if record["recipe"]["roles"][name].get("engine") not in ("train", "rl"):
        return overrides, search.steps
    settings, steps = f"roles.{name}.settings", search.steps or _BUILTIN_ENGINE_STEPS
    return [*overrides, f"{settings}.steps={steps}", f"{settings}.save=false"], None


def _run(run: RunDir, launch: Launch, secrets: Mapping[str, str], steps: int | None) -> bool:
    """Run a trial until it ends or has logged `steps`. Return whether it was stopped for that."""
    from meshwright.report.load import load_report
    from meshwright.runs.control import cancel
    from meshwright.runs.follow import follow
    from meshwright.runs.submit import submit

    job, enough = submit(launch, run, secrets=secrets), False
    while steps and not enough and job.driver and job.driver.poll() is None:
        time.sleep(_POLL_S)
        enough = load_report(run).summary.steps >= steps
    if enough:
        cancel(run)
    return follow(job).state != "failed" and enough
