"""A run's stragglers, from the arrival times that its agents have stored."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from meshwright.agent.arrivals import FORMAT
from meshwright.base.errors import InputError
from meshwright.base.files import read_document
from meshwright.base.rundir import RunDir
from meshwright.measure.stragglers import RankArrivals, Straggler, find_stragglers


def read_stragglers(run: RunDir) -> list[Straggler]:
    """Return the stragglers of a run's last attempt. A damaged record counts as none."""
    worlds: dict[tuple[str, str], list[RankArrivals]] = defaultdict(list)
    for path in run.attempt(run.last_attempt_number()).arrivals_folder.glob("*.json"):
        with suppress(InputError, LookupError, TypeError, ValueError, AttributeError):
            document = read_document(path, FORMAT)
            for record in document["ranks"]:
                arrivals = _arrivals(record, str(document["host"]), document["clock_ahead_s"])
                worlds[str(record["role"]), str(record["world"])].append(arrivals)
    return [each for (role, _), ranks in worlds.items() for each in find_stragglers(ranks, role)]


def _arrivals(record: dict[str, Any], host: str, clock_ahead_s: float) -> RankArrivals:
    groups = record["groups"]
    calls = {
        name: [(int(number), time_us / 1e6 - clock_ahead_s) for number, time_us in group["calls"]]
        for name, group in groups.items()
    }
    sizes = {name: int(group["size"]) for name, group in groups.items()}
    operations, linked = tuple(map(str, record["operations"])), tuple(map(int, record["linked"]))
    return RankArrivals(int(record["rank"]), host, calls, sizes, operations, linked)
