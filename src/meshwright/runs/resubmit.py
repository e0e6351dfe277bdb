"""Queueing a run again from inside its job, without some nodes.

The driver starts it as `python -m meshwright.runs.resubmit SUBMISSION NODE...`. A requeue would not
do, since Slurm changes a job's excluded nodes only while that job is waiting.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from meshwright.backends.bad_nodes import without_bad_nodes
from meshwright.backends.interface import Refused
from meshwright.backends.records import load_record
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import load_launch
from meshwright.base.private import read_secrets
from meshwright.base.rundir import SubmissionDir
from meshwright.base.streams import say
from meshwright.base.units import format_names
from meshwright.runs.control import cancel
from meshwright.runs.submit import hand_over, render


def resubmit(place: SubmissionDir, bad: Sequence[str]) -> None:
    """Make the run's next submission, which goes on with this one's budgets."""
    run, record = place.run, load_record(place)
    if record is None:
        raise MeshwrightError("its record is gone")
    launch = load_launch(run.launch)
    queued, notices = without_bad_nodes(launch, bad)
    if launch.target.backend == "slurm" and (kept := set(bad) - set(queued.target.exclude)):
        raise MeshwrightError(notices[-1] if notices else f"{format_names(kept)} would be used")
    queued = replace(queued, target=replace(queued.target, allocation="new"))
    submission = render(queued, run, place.number + 1)
    os.environ.pop("TMPDIR", None)  # Sites make one for each job, and remove it at that job's end.
    try:
        job = hand_over(
            launch, submission, read_secrets(record.private), True, record.first_attempt
        )
    except Refused:
        shutil.rmtree(submission.place.path)
        raise
    for text in notices:
        say(text)
    say(f"submitted again, as job {job.queued and job.queued.job_id}")
    if place.cancel.exists():
        cancel(run)


if __name__ == "__main__":
    try:
        resubmit(SubmissionDir(Path(sys.argv[1])), sys.argv[2:])
    except (MeshwrightError, OSError) as error:
        say(f"the run could not be submitted again: {error}")
        sys.exit(1)
