"""What the submitter and the job each write about a submission, so that it runs exactly once."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from meshwright.base.errors import InputError
from meshwright.base.files import read_document, write_document
from meshwright.base.rundir import SubmissionDir

_RECORD, _CLAIM = "submission/1", "claim/1"
ABANDONED = ""
"""The claimant of a submission that was given up."""


@dataclass(frozen=True)
class Record:
    """Written before the job is sent, and again with its id."""

    backend: str
    keeper: str
    queue: str
    time: float
    first_attempt: int
    sender: str
    """The submitting process, as `local.process_job_id` names it."""
    private_folder: str = ""
    job_id: str | None = None

    @property
    def private(self) -> Path | None:
        return Path(self.private_folder) if self.private_folder else None


def save_record(record: Record, place: SubmissionDir) -> None:
    write_document(place.record, _RECORD, asdict(record))


def load_record(place: SubmissionDir) -> Record | None:
    return Record(**read_document(place.record, _RECORD)) if place.record.exists() else None


def claim(place: SubmissionDir, job_id: str, driver: str = "") -> bool:
    """Say whether this job is the one that runs the submission: the first to ask, or it again."""
    try:
        with place.claim.open("x") as file:
            json.dump({"format": _CLAIM, "job_id": job_id, "driver": driver}, file)
    except FileExistsError:
        return claimant(place) == job_id
    return True


def claimant(place: SubmissionDir, part: Literal["job_id", "driver"] = "job_id") -> str | None:
    """Return the id of the job that claimed a submission, or of that job's first process."""
    with suppress(InputError):
        return str(read_document(place.claim, _CLAIM)[part])
    return None
