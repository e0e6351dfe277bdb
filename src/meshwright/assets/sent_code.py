"""A checkout that was sent from another machine. It has no git, so notes came with it."""

from pathlib import Path
from typing import Any, TypedDict

from meshwright.base.files import document_text, read_document

LEDGER = ".meshwright-sent/files.json"
"""The names of the files that were sent, as the transport keeps them."""
PROVENANCE = ".meshwright-sent/provenance.json"
_FORMAT = "provenance/1"

Provenance = tuple[dict[str, Any] | None, dict[Path, str]]
"""A repository's state, and the uncommitted change of each of its files."""


class _Ledger(TypedDict):
    files: list[str]


class _Provenance(TypedDict):
    state: dict[str, Any] | None
    diffs: dict[str, str]


def sent_names(root: Path) -> list[str] | None:
    """Return the files of a sent checkout, or None if `root` is not one."""
    if not (root / LEDGER).exists():
        return None
    names = read_document(root / LEDGER, "sent-files/1", _Ledger)["files"]
    return [name for name in names if name != PROVENANCE]


def provenance_text(provenance: Provenance, root: Path) -> str:
    state, diffs = provenance
    inside = {str(p.relative_to(root)): diff for p, diff in diffs.items() if p.is_relative_to(root)}
    return document_text(_FORMAT, {"state": state, "diffs": inside})


def sent_provenance(root: Path) -> Provenance | None:
    """Return what git said of a sent checkout where it came from, or None if it is not one."""
    if not (root / PROVENANCE).exists():
        return None
    body = read_document(root / PROVENANCE, _FORMAT, _Provenance)
    return body["state"], {root / name: diff for name, diff in body["diffs"].items()}
