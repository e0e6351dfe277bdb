"""Reading a training log of any engine into step records, settings and a diagnosis."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from meshwright.base.secrets import is_secret
from meshwright.measure.columns import Columns
from meshwright.measure.dialect import Dialect, Line, to_number
from meshwright.measure.dialects import built_in_dialects, plugin_dialects
from meshwright.measure.ending import ends_mid_record
from meshwright.measure.failure import Diagnosis, Evidence, decide
from meshwright.measure.failure_signatures import EXCEPTION
from meshwright.measure.goodput import AttemptTimes
from meshwright.measure.records import Records, assemble, step_rows
from meshwright.measure.scan import Key, Scan, Scanner
from meshwright.measure.text import plain

# A scheduler's warning comes up to this long before its kill, and steps go on meanwhile.
_GRACE_S = 300
_MAX_SETTINGS = 2000
_TIMESTAMP = re.compile(
    rb"(?m)(?:^(?:\S{0,40} ){0,2}\S{0,20}?|datetime: )"
    rb"(?:\d{4}-\d\d-\d\d|[IWE]\d{4})[ T](\d\d:\d\d:\d\d)"
)


@dataclass(frozen=True)
class Log:
    dialect: Dialect | None = None
    records: Records | None = None
    failure: Diagnosis | None = None
    survived: Diagnosis | None = None
    """A known kind of failure after which the job went on."""
    rank_s: Mapping[int, float] = field(default_factory=dict)
    """The median time of a step on each rank, in any one unit."""
    settings: Mapping[str, str] = field(default_factory=dict)
    details: Sequence[Mapping[str, Any]] = ()
    """The last step lines of a built-in engine, as parsed JSON."""
    damaged: bool = False
    """Whether it is a compressed file that is cut short or corrupt."""
    torn: bool = False
    """Whether it ends in the middle of a step's line."""
    wide: bool = False
    """Whether the text looks like UTF-16."""
    began_s: float | None = None
    """The first time of day that it states, in seconds."""
    attempts: Sequence[AttemptTimes] = ()
    """For the log of a run, when each attempt ran."""


class LogReader:
    """Reads logs in the given dialect, or detects the dialect of each."""

    def __init__(self, dialect: Dialect | None = None, known: Mapping[str, float] | None = None):
        dialects = [dialect] if dialect else [*plugin_dialects(), *built_in_dialects()]
        self._scanner = Scanner(dialects)
        self._known = known or {}

    def scan(self, source: Path | BinaryIO) -> Scan:
        return self._scanner.scan(source)

    def line(self, key: Key) -> Line:
        return next(d.lines[key[1]] for d in self._scanner.dialects if d.name == key[0])

    def read(self, source: Path | BinaryIO) -> Log:
        return self.combine([self.scan(source)])

    def combine(self, attempts: Sequence[Scan]) -> Log:
        """Join the scans of a job's attempts into one log. This empties the scans."""
        whole, starts = Scan(), []
        for attempt in attempts:
            starts.append(float(whole.size))
            whole.extend(_shifted(attempt, whole.size))
            attempt.rows.clear()
        log = Log(damaged=whole.damaged, wide=whole.head[:200].count(0) > 40)
        gpus = int(self._known.get("gpus", 0)) or None
        for dialect in self._scanner.dialects:
            rows: dict[str, Columns] = defaultdict(Columns)
            for name in dialect.lines:
                rows[name] = Columns.join(whole.rows.pop((dialect.name, name), []))
            if len(steps := step_rows(dialect, rows)):
                records = assemble(
                    steps, rows, dialect, np.array(starts), whole.repeats, self._known
                )
                if len(records.columns):
                    torn = ends_mid_record(dialect, rows, whole.unended_line)
                    return _with_records(replace(log, torn=torn), dialect, records, whole, gpus)
        # A job that died before its first step may still have printed its model's shape.
        for dialect in self._scanner.dialects:
            settings = _settings(dialect, whole.head) if dialect.shape else {}
            if dialect.shape.get("layers") in settings:
                log = replace(log, dialect=dialect, settings=settings)
        engine = log.dialect.name if log.dialect else None
        return replace(log, failure=decide(whole.evidence, engine, gpus))


def _shifted(scan: Scan, by: int) -> Scan:
    if not by:
        return scan
    rows = {
        key: [part.with_(position=part["position"] + by) for part in parts]
        for key, parts in scan.rows.items()
    }
    evidence = [replace(item, position=item.position + by) for item in scan.evidence]
    return replace(scan, rows=rows, evidence=evidence)


def _with_records(
    log: Log, dialect: Dialect, records: Records, scan: Scan, gpus: int | None
) -> Log:
    times = records.columns.known("step_s")
    usual_s = float(np.median(times[-100:])) if len(times) else 10.0
    live: list[Evidence] = []
    past: list[Evidence] = []
    for item in scan.evidence:
        (past if _outlived(item, records, usual_s) else live).append(item)
    stated = records.columns.known("gpus")
    gpus = gpus or (int(stated[-1]) if len(stated) else None)
    failure = decide(_without_routine(live, past, records), dialect.name, gpus)
    survived = decide(past)
    if records.divergence:
        nan = records.divergence.diagnosis(records.numbered, dialect.name)
        # What follows a NaN, be it an assertion or the time limit, is not what went wrong.
        failure = failure if failure and failure.kind in ("hardware", "nan_loss") else nan
    details = _details(scan.kept)
    return replace(
        log,
        dialect=dialect,
        records=records,
        failure=failure,
        survived=survived if survived and survived.kind != "error" else None,
        rank_s=_own_rank_times(details)
        or {
            rank: float(np.median(medians))
            for (name, rank), medians in sorted(scan.rank_s.items())
            if name == dialect.name and np.isfinite(medians).all()
        },
        settings=_settings(dialect, scan.head),
        details=details,
        began_s=_first_time_of_day(scan.head),
    )


def _first_time_of_day(head: bytes) -> float | None:
    # Only a timestamp that begins a line, or Megatron's: a build date or a file's is no start.
    found = _TIMESTAMP.search(head, 0, 1 << 16)
    return to_number(found[1].decode()) if found else None


def _outlived(item: Evidence, records: Records, usual_s: float) -> bool:
    """Whether the job kept stepping after an error. One step may already have been under way."""
    before = int(records.progress.searchsorted(item.position, "right"))
    after = len(records.progress) - before
    if not after:
        return False
    if not before or (records.restart_positions > item.position).any():
        return True
    steps = records.columns
    if item.sign == EXCEPTION and steps["step"][-1] == steps.get("total_steps")[-1]:
        return True
    return after >= 2 and (item.sign.weight != "ending" or after * usual_s > _GRACE_S)


def _without_routine(
    live: list[Evidence], past: list[Evidence], records: Records
) -> list[Evidence]:
    """Drop exceptions that the job also logged and survived, such as a reward function's."""
    if len(records.restart_positions):
        return live  # What came before a restart may be what caused it.

    def shape(item: Evidence) -> str:
        return re.sub(r"\d+", "0", item.text)

    routine = {shape(item) for item in past if item.sign == EXCEPTION}
    return [item for item in live if shape(item) not in routine]


def _details(lines: Sequence[str]) -> list[dict[str, Any]]:
    found = []
    for line in lines:
        try:
            found.append(json.JSONDecoder().raw_decode(line, line.index('{"'))[0])
        except (ValueError, RecursionError):
            continue  # A cut line.
    return found


def _own_rank_times(details: Sequence[Mapping[str, Any]]) -> dict[int, float]:
    rows = [record["rank_s"] for record in details if isinstance(record.get("rank_s"), list)]
    rows = [r for r in rows if len(r) == len(rows[-1]) and all(isinstance(v, float) for v in r)]
    return dict(enumerate(np.median(rows, axis=0).tolist())) if rows else {}


def _settings(dialect: Dialect, head: bytes) -> dict[str, str]:
    if not dialect.settings:
        return {}
    text = head.decode(errors="replace")
    marks = [m for line in dialect.lines.values() if line.role == "step" for m in line.marks]
    end = min((at for mark in marks if (at := text.find(mark)) >= 0), default=len(text))
    found = re.findall(dialect.settings, text[:end])[:_MAX_SETTINGS]
    pairs = ([*filter(None, groups), ""][:2] for groups in found)
    settings: dict[str, str] = {}
    for key, value in pairs:
        if not is_secret(key.upper()):
            settings.setdefault(key, plain(value)[:200])  # Libraries print theirs later.
    return settings
