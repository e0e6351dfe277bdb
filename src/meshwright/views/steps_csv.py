"""Every record of a log as CSV."""

from collections.abc import Iterator

import numpy as np

from meshwright.measure.columns import Columns, changes
from meshwright.measure.evaluation import evaluation_columns, part_columns
from meshwright.measure.metrics import used_rows
from meshwright.measure.pauses import PAUSES
from meshwright.measure.phases import LENGTHS, PHASES
from meshwright.report.load import Report

_MEMORY = ("peak_bytes", "reserved_bytes")
_COLUMNS: tuple[str, ...] = ("step", "step_s", "loss", "reward", "global_batch", "tokens", *_MEMORY)
_COLUMNS += (*PHASES, "wait_s", *PAUSES, *LENGTHS)
_ROWS_AT_ONCE = 50_000


def steps_csv(report: Report) -> Iterator[str]:
    """Yield the text in pieces. A value that the log lacks is empty, and a NaN loss is `nan`."""
    records = report.log.records
    if records is None:
        yield "step,used\n"
        return
    names = [name for name in _COLUMNS if name in records.columns]
    names += [*part_columns(records.columns), *evaluation_columns(records.evaluations)]
    yield ",".join([*names, "used"]) + "\n"
    table = records.columns.with_(used=used_rows(records, report.which).astype(np.float64))
    if len(evaluations := records.evaluations):
        # The evaluation at the start has a row of its own, as step 0.
        table = Columns.join([evaluations.with_(used=np.zeros(len(evaluations))), table])
        order = table["step"].argsort(kind="stable")
        table = table.merge(changes(table["step"][order]), order)
    row = ",".join(["%.12g"] * (len(names) + 1)) + "\n"
    for start in range(0, len(table), _ROWS_AT_ONCE):
        block = np.column_stack(
            [table[name][start : start + _ROWS_AT_ONCE] for name in (*names, "used")]
        )
        text = row * len(block) % tuple(block.ravel().tolist())
        # In the columns, NaN stands for a missing value, and infinity for a NaN in the log.
        yield text.replace("nan", "").replace("inf", "nan")
