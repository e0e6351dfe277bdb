"""Rows that no best plan needs, because another row of the call is as good in every way."""

from meshwright.plan.kernel.compiled import entry
from meshwright.plan.kernel.state import ACTIVE, ALIGN, GPUS, KEY, LANES, SPARE, STATIC
from meshwright.spec.layout import Ints

USELESS = 2


@entry
def mark_dominated(rows: Ints, senders: int, frontier: Ints) -> None:
    """Set SPARE to 1 for a dominated row, and to USELESS if even a tie would not need it.

    The rows are sorted by time. More GPUs send weights faster, up to `senders` of them.
    """
    count = 0
    for row in range(len(rows)):
        spare = 0
        # The latest rows are nearest in time, and so in size, and likeliest to dominate.
        for at in range(count - 1, -1, -1):
            other = frontier[at]
            if (
                min(rows[row, GPUS], senders) <= rows[other, GPUS] <= rows[row, GPUS]
                and rows[other, STATIC] <= rows[row, STATIC]
                and rows[other, ACTIVE] <= rows[row, ACTIVE]
                and rows[other, LANES] >= rows[row, LANES]
                and rows[row, ALIGN] % rows[other, ALIGN] == 0
            ):
                spare = USELESS if rows[other, KEY] == rows[row, KEY] else 1
                break
        rows[row, SPARE] = spare
        if not spare:
            frontier[count] = row
            count += 1
