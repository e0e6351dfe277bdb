"""Telling of a job's end exactly once, whichever process sees that end. Nothing here fails a run.

If a set-up line fails, job.sh runs `python -m meshwright.backends.end_notice SUBMISSION`.
"""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from meshwright.agent.results import Failure
from meshwright.backends.local import receive_secrets
from meshwright.backends.outcome import load_outcome
from meshwright.backends.records import load_record
from meshwright.base.errors import MeshwrightError
from meshwright.base.files import document_text
from meshwright.base.launch import Launch, load_launch
from meshwright.base.private import read_secrets
from meshwright.base.rundir import SubmissionDir
from meshwright.base.streams import say


class EndNotice:
    """Holds what the hooks need, since a job's secrets are removed as it ends."""

    def __init__(self, place: SubmissionDir, private: Path | None = None) -> None:
        self._place = place
        self._launch: Launch | None = None
        self._secrets: dict[str, str] = {}
        with suppress(MeshwrightError):
            if (launch := load_launch(place.run.launch)).notify:
                self._launch = launch
                self._secrets = read_secrets(private)

    def claim(self, *, is_job: bool = True) -> bool:
        """Return whether there is a hook, and this process is the one to call it."""
        if self._launch is None:
            return False
        try:
            with self._place.notified.open("x") as file:
                file.write(document_text("notified/1", {"time": time.time()}))
        except FileExistsError:
            return False
        except OSError:  # Nobody can write there, so the job tells and others do not.
            return is_job
        return True

    def send(self, state: str, failure: Failure | None, warn: Callable[[str], None] = say) -> None:
        if self._launch:
            from meshwright.backends.notify import notify

            for problem in notify(self._launch, self._place, state, failure, self._secrets):
                warn(problem)


def _after_failed_setup(place: SubmissionDir) -> None:
    receive_secrets()
    record, result = load_record(place), load_outcome(place)
    if record and result and (notice := EndNotice(place, record.private)).claim():
        notice.send(result.state, result.failure)


if __name__ == "__main__":
    with suppress(MeshwrightError):
        _after_failed_setup(SubmissionDir(Path(sys.argv[1])))
