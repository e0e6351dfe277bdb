"""Following the loss in one rank's log while the log grows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from meshwright.measure.batch_parsing import MAX_LINE_BYTES
from meshwright.measure.dialect import NUMBER, Dialect
from meshwright.measure.dialects.pattern import pattern_dialect
from meshwright.measure.failure import MAX_QUOTE_CHARS, Diagnosis
from meshwright.measure.log import LogReader
from meshwright.measure.records import Records
from meshwright.measure.text import plain

# The line that most scripts print, such as `step 10 | loss: 2.31`, unless it is an evaluation's.
_NOT_TRAINING = r"(?:(?!val|test|perplex).)"
_PLAIN_LOSS = (
    rf"(?i)^(?!.*(?:skip|overflow)){_NOT_TRAINING}{{0,300}}"
    rf"(?<![a-z])(?:step|iter|iteration|batch|epoch)\W{{1,9}}(?P<step>\d+)"
    rf"(?: ?/ ?(?P<total_steps>\d+))?{_NOT_TRAINING}{{0,300}}?"
    rf"(?<![\w/])(?<![a-z] )(?:train(?:ing)?[ _/])?loss['\"]?[ :=]{{1,9}}(?P<loss>{NUMBER})"
)
_RECORDS_REREAD = 3


@dataclass(frozen=True)
class NonFiniteLoss:
    diagnosis: Diagnosis
    line: str
    """The log line of the first non-finite loss."""


def loss_readers(
    stated: Dialect | None, known: Mapping[str, float] | None = None
) -> list[LogReader]:
    """Return the readers to try on a log, in order, until one finds a loss."""
    if stated:
        return [LogReader(stated, known)]
    plain_lines = pattern_dialect(_PLAIN_LOSS, marks=("loss", "Loss"))
    return [LogReader(None, known), LogReader(plain_lines, known)]


class LossLog:
    """Watches a growing log. Each check reads only the last few records and the new text."""

    def __init__(self, path: Path, readers: list[LogReader]) -> None:
        self._path, self._readers = path, readers
        self._start = 0
        self._seen_bytes = 0
        self._engine: str | None = None
        self.has_loss = False

    def look(self, *, ended: bool) -> NonFiniteLoss | None:
        """Return a non-finite loss that has lasted too long, or with which the job has `ended`."""
        with self._path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size == self._seen_bytes and not ended:
                return None
            self._seen_bytes = size
            records = self._read(file, self._start)
            if records is None:
                self._start = max(self._start, size - MAX_LINE_BYTES)
                return None
            self.has_loss = True
            if not _has_failed(records, ended):
                if records.divergence is None and np.isfinite(records.columns["loss"][-1]):
                    self._start += int(records.progress[-_RECORDS_REREAD:][0])
                return None
            # Only the whole log shows the NaNs that the job has recovered from.
            records = self._read(file, 0) if self._start else records
            if not (records and records.divergence and _has_failed(records, ended)):
                return None
            diagnosis = records.divergence.diagnosis(records.numbered, self._engine)
            file.seek(records.divergence.position)
            line = file.read(MAX_LINE_BYTES).decode(errors="replace").splitlines()[0]
        return NonFiniteLoss(diagnosis, plain(line).strip()[:MAX_QUOTE_CHARS])

    def _read(self, file: BinaryIO, start: int) -> Records | None:
        for reader in self._readers:
            file.seek(start)
            log = reader.read(file)
            if log.records and not np.isnan(log.records.columns.get("loss")).all():
                self._engine = log.dialect.name if log.dialect else None
                return log.records
        return None


def _has_failed(records: Records, ended: bool) -> bool:
    return records.divergence is not None and (ended or records.divergence.hopeless)
