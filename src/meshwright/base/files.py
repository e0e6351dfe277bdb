"""Reading users' files, and the one writer and reader of the documents that we store."""

import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from meshwright.base import shared_fs
from meshwright.base.errors import InputError
from meshwright.base.json_types import Mismatch, from_json, require_keys
from meshwright.base.units import MIB, format_bytes

MAX_FILE_BYTES = 64 * MIB
_RESTORE = "Restore it from a copy, or make it again."

T = TypeVar("T")


class DamagedFile(InputError):
    """A document that we stored is missing, is cut short, or lacks what its reader needs."""


class UnreadableFile(InputError):
    """A file is there but cannot be read now, which says nothing about what it holds."""


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Return a UTF-8 file's text, without a byte-order mark and with Unix line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            # A pipe has no size, so the read is bounded too.
            text = "" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        absent = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        kind = InputError if absent else UnreadableFile
        raise kind(f"cannot read it: {error.strerror}", file=path) from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"not UTF-8 text (it holds the byte {error.object[error.start]:#04x})",
            file=path,
            remedy="Save it as UTF-8.",
        ) from None
    if too_large or len(text) > max_bytes:
        raise InputError(f"larger than the limit of {format_bytes(max_bytes)}", file=path)
    return text


def parse_json(text: str, path: Path, line: int | None = None, remedy: str = "") -> Any:
    """Return the value of the JSON in a file, or in its part that starts at `line`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        message = f"not valid JSON: {error.msg} at column {error.colno}"
        line = (line or 1) + error.lineno - 1
    except (RecursionError, ValueError):
        message, remedy = "JSON nested too deeply, or with too long a number", ""
    raise InputError(message, file=path, line=line, remedy=remedy)


def read_json(path: Path, max_bytes: int = MAX_FILE_BYTES) -> dict[str, Any]:
    """Return the object that a JSON file holds."""
    value = parse_json(read_text(path, max_bytes), path)
    if not isinstance(value, dict):
        raise InputError("expected a JSON object, {...}", file=path)
    return value


def write_atomic(path: Path, text: str, mode: int = 0o666) -> None:
    """Replace a file by renaming, so that a reader sees either the old text or the new."""
    shared_fs.make_folder(path.parent)
    aside = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        descriptor = os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
        aside.replace(path)
    finally:
        with suppress(OSError):
            aside.unlink()


def document_text(format: str, body: Mapping[str, Any]) -> str:
    return json.dumps({"format": format, **body}, indent=1) + "\n"


def write_document(path: Path, format: str, body: Mapping[str, Any], mode: int = 0o666) -> None:
    """Store a JSON document under its format and version, such as `plan/1`."""
    write_atomic(path, document_text(format, body), mode)


def read_document(
    path: Path, format: str, shape: Any = Any, *, remedy: str = _RESTORE, by_hand: bool = False
) -> dict[str, Any]:
    """Return the body of a stored document, refusing another kind or version.

    `shape` is a TypedDict of the keys that the caller needs. Raises DamagedFile, with `remedy`.
    A kind of document that users may also write `by_hand` need not name its format.
    """
    body = _stored_json(path, remedy)
    found = body.pop("format", format if by_hand else None)
    if found != format:
        message = f'expected "format": "{format}", found {json.dumps(found)}'
        if str(found).partition("/")[0] == format.partition("/")[0]:
            upgrade = "A newer meshwright may have written it; upgrade."
            raise InputError(message, file=path, remedy=upgrade)
        raise DamagedFile(message, file=path, remedy=remedy)
    with checking(path, remedy):
        checked: dict[str, Any] = from_json(shape, body)
    return checked


def load_document(
    path: Path, format: str, kind: type[T], *, needs: Sequence[str] = (), remedy: str = _RESTORE
) -> T:
    """Return a stored document as a dataclass. Keys in `needs` may not fall back on defaults."""
    body = read_document(path, format, remedy=remedy)
    with checking(path, remedy):
        require_keys(body, needs)
        loaded: T = from_json(kind, body)
    return loaded


@contextmanager
def checking(path: Path, remedy: str = _RESTORE) -> Iterator[None]:
    """Report a Mismatch in this block as damage to the document at `path`."""
    try:
        yield
    except Mismatch as mismatch:
        raise DamagedFile(f"damaged: {mismatch}", file=path, remedy=remedy) from None


def _stored_json(path: Path, remedy: str) -> dict[str, Any]:
    with suppress(InputError):
        return read_json(path)
    # Another host may have just written it, while this one remembers its absence or its old size.
    shared_fs.refresh(path)
    try:
        return read_json(path)
    except UnreadableFile:
        raise
    except InputError as error:
        raise DamagedFile(error.message, file=path, line=error.line, remedy=remedy) from None


def check_destination(path: Path, kind: str) -> None:
    """Refuse to store a document, such as a `profile`, over a file of any other kind."""
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        same_kind = str(read_json(path).get("format")).startswith(f"{kind}/")
    except InputError:  # One of ours that was cut short still starts with its format.
        with path.open("rb") as file:
            same_kind = f'"format": "{kind}/'.encode() in file.read(64)
    if not same_kind:
        raise InputError(f"it exists and is not a {kind}", file=path, remedy="Name another --out.")


def user_cache() -> Path:
    """Return the folder in which this user's programs keep their caches."""
    default = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or default)


def user_state() -> Path:
    """Return the folder in which this user's programs keep what must outlast their caches."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")


def cache_root() -> Path:
    """Return the folder of cached plans and assets."""
    return Path(os.environ.get("MESHWRIGHT_CACHE") or user_cache() / "meshwright").absolute()


def private_temporary_folder(purpose: str, parent: Path | None = None) -> Path:
    """Return a temporary folder that only this user can enter. Raises OSError if it is unsafe."""
    import tempfile

    root = Path(parent or tempfile.gettempdir()) / f"meshwright-{purpose}-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    # What lies there gets executed or believed, so nobody else may have been able to write it.
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{root} is not this user's alone")
    return root
