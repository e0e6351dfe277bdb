"""Reading what an attempt's agents have gathered from its ranks, and finding the blame in it."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.agent.results import EVIDENCE_FORMAT
from meshwright.base import shared_fs
from meshwright.base.blame import Blame
from meshwright.base.errors import InputError
from meshwright.base.files import read_document
from meshwright.base.rundir import Attempt
from meshwright.measure.blame.dumps import no_garbage_collection, read_dump
from meshwright.measure.blame.snapshots import RankSnapshot, read_trace
from meshwright.measure.blame.verdict import find_blame


class RoleBlame(NamedTuple):
    """The blame within one role, with the snapshots that it rests on."""

    blame: Blame
    snapshots: dict[int, RankSnapshot]


def blame_for_role(attempt: Attempt, role: str, *, failed: bool) -> RoleBlame | None:
    """Return the finding of the latest gathering, or None if it has nothing on this role.

    What was gathered in an earlier pause says nothing about why the attempt has `failed`.
    """
    worlds: dict[str, dict[int, RankSnapshot]] = defaultdict(dict)
    with no_garbage_collection():
        for folder, document in _latest_documents(attempt):
            for record in document["processes"]:
                if record["role"] == role and (document["failed"] or not failed):
                    snapshot = _snapshot(record, folder / f"{role}.{record['rank']}")
                    snapshot.host = document["host"]
                    worlds[record.get("world", "")].setdefault(snapshot.rank, snapshot)
    # A process that has joined no process group may be the one that the others are waiting for.
    if len(worlds) > 1 and "" in worlds:
        outsiders = worlds.pop("")
        largest = max(worlds.values(), key=len)
        largest |= {rank: each for rank, each in outsiders.items() if rank not in largest}
    # Under Ray a role has several worlds, such as the trainer's and each generation engine's.
    found = [RoleBlame(find_blame(world.values()), world) for world in worlds.values()]
    return max(found, key=_weight, default=None)


def _weight(found: RoleBlame) -> tuple[bool, bool, int]:
    return found.blame.cause != "undecided", bool(found.blame.waits), len(found.snapshots)


def _latest_documents(attempt: Attempt) -> list[tuple[Path, dict[str, Any]]]:
    """Return each node's evidence. A node that missed the last gathering has none."""
    found = []
    shared_fs.refresh(attempt.evidence_folder)
    for folder in attempt.evidence_folder.glob("[0-9]*"):
        with suppress(InputError, ValueError):
            path = attempt.evidence(int(folder.name))
            shared_fs.refresh(path)
            found.append((folder, read_document(path, EVIDENCE_FORMAT)))
    latest = max((document["round"] for _, document in found), default=0)
    return [each for each in found if each[1]["round"] == latest]


def _snapshot(record: dict[str, Any], own_dump: Path) -> RankSnapshot:
    snapshot = RankSnapshot(record["rank"])
    with suppress(ValueError):
        if record.get("trace"):
            snapshot = read_trace(snapshot.rank, record["trace"])
        else:  # NCCL's watchdog writes a dump even for a rank that cannot answer us.
            snapshot = read_dump(own_dump, snapshot.rank)
    return replace(
        snapshot,
        state=record["state"],
        stack=tuple(record.get("stack", ())),
        error=record.get("error", ""),
        exit_status=record.get("exit_status"),
        asleep=record.get("asleep", False),
        process=record["process"],
    )
