"""Detecting a loss that stays NaN or infinite, as opposed to an occasional one."""

from dataclasses import dataclass

import numpy as np

from meshwright.measure.advice import remedy_for
from meshwright.measure.columns import Columns, Floats, changes
from meshwright.measure.failure import Diagnosis

_RECORDS = 10
"""This many non-finite records in a row stop a running job."""
_RECORDS_AT_START = 50
"""The limit before any finite loss: fp16 may skip 33 steps as its loss scale falls from 2**32."""
_SPARSE_RECORDS, _SPARSE_STEPS = 3, 100
"""A job that logs rarely is stopped after this many records, once they span this many steps."""


@dataclass(frozen=True)
class Divergence:
    """The non-finite losses with which a log ends."""

    step: int
    """The first step whose loss is not finite."""
    records: int
    position: int
    """Where the first one's line begins in the log."""
    rank: int | None
    hopeless: bool
    """Whether it has lasted so long that a running job should be stopped."""

    def diagnosis(self, numbered: bool, engine: str | None = None) -> Diagnosis:
        """Return the failure. Unless the log has `numbered` its steps, `step` counts records."""
        more = f", nor in {self.records - 1:,} later records" if self.records > 1 else ""
        return Diagnosis(
            "nan_loss",
            f"the loss is not finite at {'step' if numbered else 'record'} {self.step}{more}",
            remedy_for("nan_loss").text(engine),
            self.rank,
            step=self.step if numbered else None,
            at_fault="program",
        )


def find_divergence(steps: Columns, attempts: Floats) -> Divergence | None:
    """Return None if the last loss is finite, or the job has recovered from as many NaNs before.

    `steps` is in the order of the log, and `attempts` counts the restarts before each row.
    """
    loss = steps.get("loss")
    if not np.isinf(loss).any():
        return None
    # Megatron omits a NaN loss, and counts it instead.
    told = ~np.isnan(loss) | (steps.get("nans") > 0)
    steps, attempts = steps.take(told), attempts[told]
    bad = ~np.isfinite(steps["loss"])
    if not bad[-1]:
        return None
    starts = changes(bad.astype(float))
    new_step = np.diff(steps["step"], prepend=np.nan) != 0
    new_step[starts] = True
    lengths = np.add.reduceat(new_step.astype(int), starts)
    # Neither the skipped steps at the start nor a restart shows that the job can recover.
    recovered = bad[starts[1:-1]] & (attempts[starts[2:]] == attempts[starts[1:-1]])
    first, records = int(starts[-1]), int(lengths[-1])
    if records <= lengths[1:-1][recovered].max(initial=0):
        return None
    span = steps["step"][-1] - steps["step"][first]
    rank = steps.get("rank")[first]
    return Divergence(
        step=int(steps["step"][first]),
        records=records,
        position=int(steps["position"][first]),
        rank=int(rank) if np.isfinite(rank) else None,
        hopeless=records >= (_RECORDS if first else _RECORDS_AT_START)
        or bool(records >= _SPARSE_RECORDS and span >= _SPARSE_STEPS),
    )
