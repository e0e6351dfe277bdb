"""What one rank was doing, as read from PyTorch's flight-recorder dump or from our own record."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from sys import intern
from typing import Any, Literal, NamedTuple

from meshwright.base.blame import LOST_PEER

HISTORY = 128
"""How many of a rank's last calls are kept, besides the unfinished ones."""
MAX_RANKS = 1 << 20

_POINT_TO_POINT = re.compile(r"(send|recv) \d+(?:->|<-)(\d+|\?)")
# In the others, such as all_to_all and gather, ranks may pass tensors of different sizes.
_EQUAL_SIZES = re.compile(r"all_?reduce|broadcast$|reduce$|_base$|^reduce_scatter_tensor")
_WAITING_FRAME = re.compile(
    r"torch/distributed/(?:distributed_c10d|rendezvous)\.py"
    r"|^_?(?:\w*barrier|all_?(?:reduce|gather)\w*|reduce_scatter\w*|sync_global_devices) \("
)

RankState = Literal["running", "unresponsive", "stopped", "exited", "unknown"]


class Operation(NamedTuple):
    """One call of a rank on a process group."""

    group: str
    number: int
    """A collective's place in its group. For a send or a receive, its place between the two
    ranks, or 0 if that is not known."""
    name: str
    peer: int | None
    """For a send or a receive, the other rank's index in the group; -1 stands for any."""
    payload: str
    """The size and type of the input, where all ranks have to agree on them."""
    site: str
    """The line of the program that made the call."""
    finished: bool
    started: bool
    time: float

    @property
    def signature(self) -> str:
        return f"{self.name} of {self.payload}" if self.payload else self.name


class RankGroup(NamedTuple):
    """A process group."""

    description: str
    ranks: Sequence[int]


@dataclass
class RankSnapshot:
    """All that is known of one rank at the time of a hang."""

    rank: int
    state: RankState = "unknown"
    operations: list[Operation] | None = None
    """Oldest first. None if the rank left no dump."""
    groups: dict[str, RankGroup] = field(default_factory=dict)
    retires_failures: bool = False
    """Whether a call that failed is recorded as finished, as it is by gloo."""
    stack: tuple[str, ...] = ()
    error: str = ""
    exit_status: int | None = None
    asleep: bool = False
    """Whether the kernel shows its main thread in a timed sleep."""
    host: str | None = None
    process: int | None = None
    """The launched process whose log holds its output. It is not `rank` under torchrun or Ray."""

    @property
    def lost_a_peer(self) -> bool:
        """Whether its error only says that it waited for another rank in vain."""
        return bool(self.error and LOST_PEER.search(self.error))

    @property
    def is_communicating(self) -> bool:
        """Whether its error or its stack shows it waiting for other ranks."""
        if self.error:
            return self.lost_a_peer
        return self.state != "stopped" and any(map(_WAITING_FRAME.search, self.stack[:6]))


def read_trace(rank: int, trace: Mapping[str, Any]) -> RankSnapshot:
    """Return the snapshot in a flight-recorder dump. Raises ValueError if it is not one."""
    try:
        entries = trace.get("entries") or []
        latest = {entry["process_group"][0]: entry for entry in entries}
        last_collective = {
            entry["process_group"][0]: entry for entry in entries if not entry.get("is_p2p")
        }
        kept = {id(entry) for entry in last_collective.values()}
        older = [e for e in entries[:-HISTORY] if id(e) in kept or not _is_finished(e)]
        operations = [_operation(entry) for entry in (*older, *entries[-HISTORY:])]
        groups = {
            name: RankGroup(_text(entry["process_group"][1]), ()) for name, entry in latest.items()
        }
        for name, config in trace["pg_config"].items():
            if members := _members(config["ranks"]):
                groups[name] = RankGroup(_text(config["desc"]), members)
        gloo = bool(entries) and entries[-1]["profiling_name"].startswith("gloo")
    except (KeyError, IndexError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError("it lacks the fields of a flight-recorder dump") from None
    known = [operation for operation in operations if operation]
    return RankSnapshot(rank, operations=known, groups=groups, retires_failures=gloo)


def _text(value: str) -> str:
    """Return one shared copy of a name, without control characters. Raises TypeError."""
    return intern(value if str.isprintable(value) else "".join(filter(str.isprintable, value)))


def _is_finished(entry: Mapping[str, Any]) -> bool:
    if entry.get("state") == "completed":
        return True
    # NCCL's watchdog also retires a call that timed out, and gloo never updates the state.
    return bool(entry.get("retired")) and entry["profiling_name"].startswith("gloo")


def _operation(entry: Mapping[str, Any]) -> Operation | None:
    name, peer, sized = _parse_name(entry["profiling_name"])
    if entry.get("is_p2p") and peer is None:
        return None  # It only marks the end of a batch of sends and receives.
    payload = ""
    if sized and entry.get("input_sizes") and entry.get("input_dtypes"):
        count = sum(prod(map(int, shape)) for shape in entry["input_sizes"])
        payload = intern(f"{count} {_text(entry['input_dtypes'][0])}")
    number = entry.get("collective_seq_id", entry.get("seq_id"))
    return Operation(
        _text(entry["process_group"][0]),
        int(number if peer is None else entry.get("pair_seq_id", 0)),
        name,
        peer,
        payload,
        _site(entry["frames"]) if entry.get("frames") else "",
        _is_finished(entry),
        entry.get("state") == "started",
        int(entry.get("time_created_ns") or 0) / 1e9,
    )


@lru_cache(maxsize=4096)
def _parse_name(profiling_name: str) -> tuple[str, int | None, bool]:
    """Return an operation's name, its peer, and whether its sizes must agree across ranks."""
    name = _text(profiling_name).partition(":")[2]
    if match := _POINT_TO_POINT.match(name):
        return intern(match[1]), -1 if match[2] == "?" else int(match[2]), False
    return name, None, bool(_EQUAL_SIZES.search(name))


def _site(frames: Sequence[Mapping[str, Any]]) -> str:
    for frame in frames:
        if frame["filename"].endswith(".py") and "/torch/" not in frame["filename"]:
            return _text(f"{frame['filename']}:{int(frame['line'])}")
    return ""


_PARSED: dict[tuple[int, str], tuple[str, Sequence[int]]] = {}


def _members(ranks: Any) -> Sequence[int]:
    """Return a group's ranks. PyTorch prints their list, and we store a range where it is one."""
    if isinstance(ranks, dict):
        return range(*ranks["range"])[:MAX_RANKS]
    if not isinstance(ranks, str):
        return tuple(map(int, ranks))
    # Every dump of a large job repeats the same long lists, and even to hash them would be slow.
    key = len(ranks), ranks[:64]
    if key not in _PARSED or _PARSED[key][0] != ranks:
        members = tuple(map(int, json.loads(ranks)))
        step = max(members[1] - members[0], 1) if len(members) > 1 else 1
        even = range(members[0], members[-1] + 1, step)[: len(members)] if members else ()
        _PARSED[key] = ranks, even if tuple(even) == members else members
    return _PARSED[key][1]
