"""The only place where secrets are stored: an owner-only folder that lasts as long as a job.

Schedulers store and show a job's variables, so these reach its nodes through the user's home.
"""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from meshwright.base import shared_fs
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import (
    document_text,
    read_document,
    user_state,
    write_atomic,
    write_document,
)

FORMAT = "secrets/1"
SECRETS, ENVIRONMENT, OWNER = "secrets.json", "environment.sh", "owner.json"
FILES = (SECRETS, ENVIRONMENT, OWNER)
_OWNER_FORMAT = "secrets-owner/1"
_VISIBLE_EVERYWHERE_S = 3600


class _Secrets(TypedDict):
    values: dict[str, str]


class _Owner(TypedDict):
    path: str
    host: str


def private_folder(job_name: str) -> Path:
    root = os.environ.get("MESHWRIGHT_PRIVATE_DIR") or user_state() / "meshwright/private"
    return Path(root).absolute() / job_name


def write_private(
    folder: Path, owner: Path, secrets: Mapping[str, str], env: Mapping[str, str]
) -> None:
    """Store the secrets for the agents, and the other variables for the job script to source.

    `owner` is the submission's folder. Once that is gone, no job can need them.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_mode & 0o077 or status.st_uid != os.getuid():
        raise MeshwrightError(
            "this folder cannot be made private, so no secret was written to it",
            file=folder,
            remedy="Set MESHWRIGHT_PRIVATE_DIR to a folder that the nodes share.",
        )
    record = {"path": str(owner), "host": os.uname().nodename}
    write_document(folder / OWNER, _OWNER_FORMAT, record, 0o600)
    for name, text in private_texts(secrets, env).items():
        write_atomic(folder / name, text, 0o600)


def private_texts(secrets: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the files that carry secrets and variables to a job, by name."""
    exports = [
        f"export {name}={shlex.quote(value)}\n"
        for name, value in env.items()
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
    ]
    texts = {ENVIRONMENT: "# format: environment/1\n" + "".join(exports)} if exports else {}
    return texts | {SECRETS: document_text(FORMAT, {"values": dict(secrets)})}


def read_secrets(folder: Path | str | None) -> dict[str, str]:
    """Return the secrets in a private folder. A job that has no such folder has none."""
    if not folder:
        return {}
    remedy = "`mw resume` hands the job its secrets again."
    return dict(read_document(Path(folder, SECRETS), FORMAT, _Secrets, remedy=remedy)["values"])


def remove_private(folder: Path | None) -> None:
    if folder:
        with suppress(OSError):
            for name in FILES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()


def remove_orphaned_private() -> None:
    """Remove the secrets of every job whose run directory has been deleted."""
    for record in private_folder("").glob(f"*/{OWNER}"):
        with suppress(OSError, InputError):
            owner = read_document(record, _OWNER_FORMAT, _Owner)
            submission = Path(owner["path"])
            if shared_fs.exists(submission):
                continue
            # Another host may lack that file system, or may not see a new run on it yet.
            runs_folder = submission.parents[2]
            settled = shared_fs.age_s(record) > _VISIBLE_EVERYWHERE_S
            if owner["host"] == os.uname().nodename or (settled and runs_folder.is_dir()):
                remove_private(record.parent)
