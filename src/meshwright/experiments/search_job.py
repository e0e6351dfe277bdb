"""The job that holds an allocation and runs a search's trials in it, in place of the driver.

job.sh starts it as `python -m meshwright.experiments.search_job RUN`.
"""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from meshwright.agent.heartbeat import kept_fresh
from meshwright.agent.results import Failure, Result, save_result
from meshwright.backends import find_backend
from meshwright.backends.interface import JobTracker
from meshwright.backends.local import process_job_id, receive_secrets
from meshwright.backends.records import claim, load_record
from meshwright.base.errors import MeshwrightError
from meshwright.base.private import read_secrets, remove_private
from meshwright.base.rundir import RunDir
from meshwright.experiments.searches.boundary import Tried, next_index
from meshwright.experiments.searches.trials import SearchState, run_trial


def _chooser(run: RunDir, search: SearchState) -> Callable[[], int | None]:
    """Return a function that gives the next candidate's index, or None when the search is over."""
    count = len(search.candidates)
    if search.kind == "best":
        return lambda: len(search.trials) if len(search.trials) < count else None
    from meshwright.experiments.searches.memory_guide import make_guide
    from meshwright.recipe.stored import recipe_with_assets
    from meshwright.recipe.tree import Scalar
    from meshwright.runs.record import read_record

    record, values = read_record(run), [Scalar(text) for text in search.candidates]
    guide = make_guide(values, lambda value: recipe_with_assets(record, [f"{search.key}={value}"]))
    return lambda: next_index(
        count, [Tried(t.index, t.outcome, t.peak_bytes, t.allocated) for t in search.trials], guide
    )


def main(folder: str) -> int:
    run, started = RunDir(Path(folder)), time.time()
    place = run.submissions()[-1]
    receive_secrets()
    record, search = load_record(place), SearchState.load(run)
    keeper = record and find_backend(record.keeper)
    if not (record and search and isinstance(keeper, JobTracker)):
        return 0
    if not claim(place, keeper.own_job_id(), process_job_id(os.getpid())):
        return 0
    private = Path(record.private) if record.private else None
    os.environ.update(read_secrets(private))
    result = Result("succeeded", started=started)
    try:
        with kept_fresh(place.claim):
            choose = _chooser(run, search)
            while (index := choose()) is not None:
                search.trials.append(run_trial(run, search, index))
                search.save(run)
        search.done = True
        search.save(run)
    except (MeshwrightError, OSError) as error:
        result = Result("failed", Failure("error", str(error)), started=started)
    remove_private(private)
    save_result(replace(result, ended=time.time()), place.outcome)
    return int(result.failure is not None)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
