"""A folder of flight-recorder dumps, read as the log of a job that hung."""

from dataclasses import replace
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.measure.blame.dumps import find_dumps, read_dumps
from meshwright.measure.blame.verdict import find_blame
from meshwright.measure.failure import Diagnosis
from meshwright.measure.log import Log


def read_dump_folder(folder: Path) -> Log | None:
    """Return a log that holds only the diagnosis, or None if the folder holds no dumps."""
    if not (paths := find_dumps(folder)):
        return None
    snapshots, unread = read_dumps(paths)
    path, reason = next(iter(unread.items()), (folder, ""))
    if not snapshots:
        remedy = "PyTorch writes one file per rank, to TORCH_FR_DUMP_TEMP_FILE plus the rank."
        raise InputError(f"cannot read this dump: {reason}", file=path, remedy=remedy)
    blame = find_blame(snapshots)
    if unread:
        skipped = f"{len(unread):,} file(s) could not be read, such as {path.name}: {reason}"
        blame = replace(blame, summary=f"{blame.summary}; {skipped}")
    return Log(failure=Diagnosis("collective_timeout", blame.summary, "").with_blame(blame))
