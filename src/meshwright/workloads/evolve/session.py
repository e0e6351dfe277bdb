"""Running a whole search: setting up the evaluator and the models, and printing its progress."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from meshwright.agent.leases import find_pool
from meshwright.agent.saving import SavingReporter
from meshwright.base.errors import MeshwrightError
from meshwright.base.search_record import FOLDER, Body, SearchRecord
from meshwright.engines.evolve.evaluator import Evaluator
from meshwright.engines.evolve.settings import MODELS, EvolveSettings
from meshwright.engines.evolve.tasks import load_task
from meshwright.workloads.evolve.history import History
from meshwright.workloads.evolve.search import IslandSearch, Sample
from meshwright.workloads.evolve.talk import BudgetSpent, LanguageModel, ModelUnavailable
from meshwright.workloads.step_line import step_line

Learn = Callable[[int, list[Sample]], Body]
"""Trains the advisor on a step's samples, and returns the figures of the update."""


def _say(text: str) -> None:
    print(text, flush=True)


def unsaved_step_warning(step: int) -> str:
    """Return the warning for a search that ends in the middle of a step."""
    return f"step {step} of the search was under way and was not saved; a resume starts with it"


def open_record(folder: Path) -> SearchRecord:
    run = os.environ.get("MESHWRIGHT_RUN_DIR")
    return SearchRecord(
        Path(run, FOLDER, os.environ["MESHWRIGHT_ROLE"]) if run else folder / FOLDER
    )


def run_search(
    folder: Path,
    settings: EvolveSettings,
    local: Mapping[str, LanguageModel] | None = None,
    learn: Learn | None = None,
    say: Callable[[str], None] = _say,
) -> None:
    """Search until the last step or the end of a budget.

    `local` maps "advisor" or "implementer" to a model that is not an endpoint.
    """
    task, record = load_task(settings.task, Path(), settings.sizes), open_record(folder)
    models, secrets = dict(local or {}), []
    for part in MODELS:
        if endpoints := settings.endpoints(part):
            from meshwright.workloads.evolve.endpoint import Ensemble

            models[part] = Ensemble(part, endpoints, record)
            secrets += [each.key_from for each in endpoints.values() if each.key_from]
    models.setdefault("implementer", models["advisor"])
    lender = find_pool(settings.pool) if settings.pool else None
    # Ranks with local models report for themselves.
    reporter = None if local else SavingReporter()
    with Evaluator(task, settings.evaluation, lender) as evaluator:
        if evaluator.unprotected:
            say(f"warning: {evaluator.unprotected}")
        history = History(record, task, settings, secrets)
        search = IslandSearch(task, settings, history, evaluator.evaluate, **models)
        goal = search.archipelago.goal
        say(f"{task.name}: to {task.direction} from {goal.first:.6g} toward {goal.target:.6g}")
        if history.damage:
            say(f"warning: {history.damage}")
        if history.steps:
            say(f"the search resumed after step {history.steps}")
        try:
            while history.steps < settings.steps:
                if reporter:
                    reporter.report(0, unsaved_step_warning(history.steps + 1))
                _step(search, history.steps + 1, settings.steps, learn, say)
        except BudgetSpent as spent:
            say(f"the search ends early: {spent}")
        except ModelUnavailable as error:
            raise MeshwrightError(
                f"no sample of step {history.steps + 1} got its answers: {error}",
                remedy="Once the endpoint is back, `mw resume` goes on from here.",
            ) from None
    if reporter:
        reporter.report(0, "")
    say(f"best score {search.archipelago.best.score:.6g}: {record.best(task.suffix)}")


def _step(
    search: IslandSearch, step: int, steps: int, learn: Learn | None, say: Callable[[str], None]
) -> None:
    started, before = time.perf_counter(), search.archipelago.best
    samples, figures = search.step()
    figures |= learn(step, samples) if learn else {}
    line = {"step": step, "steps": steps, "step_s": time.perf_counter() - started, **figures}
    say(step_line(line))
    if (best := search.archipelago.best).score != before.score:
        say(f"new best {best.score:.6g}: program {best.id}")
