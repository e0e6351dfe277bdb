"""The search's state, as numpy record types that the kernels take by reference."""

from typing import Any

import numpy as np

from meshwright.plan.schedule import TASK_COLUMNS
from meshwright.plan.table import MAX_ITERATIONS
from meshwright.spec.flow import MAX_CALLS as CALLS

Record = Any

# The columns of a row. KEY numbers its weights' sharding, by GPU count first. SPARE is 1 where
# another row is better unless this one is tied to another call. AREA is its time, spread over all
# GPUs.
GPUS, TIME, STATIC, ACTIVE, LANES, KEY, SPARE, AREA, ALIGN = range(9)
COLUMNS = 9

# The columns of a link, which may tie two calls to one span and to equal KEY, or GPUS alone.
FIRST, SECOND, EQUAL = range(3)

HUGE = 2**62
MAX_DEPTH = 2048
MAX_SETS = 64
_TASKS = 2 * CALLS


def _record(**shapes: tuple[int, ...]) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64, shape) for name, shape in shapes.items()], align=True)


NODE = _record(
    lo=(CALLS, COLUMNS),  # A box around each call's remaining rows
    hi=(CALLS, COLUMNS),
    stale=(CALLS,),  # A bit for each column whose bounds have moved since rows were filtered
    live=(CALLS,),  # How many rows remain; they stand first in the call's part of `live`
    fastest=(CALLS,),
    meets=(CALLS,),  # A bit for each call that is known to share a GPU with this one
    apart=(CALLS,),  # ... or known not to
    tied=(),  # A bit for each link that is known to hold
    untied=(),  # ... or known not to
)

# A whole plan, for the annealing. A call holds the GPUs from `start` up to `end`.
PLAN = np.dtype(
    [
        *((name, np.int64, (CALLS,)) for name in ("row", "start", "end", "order")),
        ("makespan_us", np.int64),
        ("energy", np.float64),
    ]
)

SEARCH = _record(
    # The problem
    calls=(),
    gpus=(),
    memory=(),
    iterations=(),
    latency_us=(),
    bytes_per_us=(),
    first_row=(CALLS + 1,),
    pinned=(CALLS,),  # A first GPU, or -1
    link_count=(),
    links=(2 * CALLS, 3),
    flow=(CALLS, TASK_COLUMNS),
    move_link=(CALLS,),  # The link that makes the move to this call free
    task_count=(),
    tasks=(_TASKS, TASK_COLUMNS),
    pair_count=(),
    pairs=(CALLS * CALLS, 2),  # In the order in which to decide whether they meet
    unplaced=(),  # A bit for each call that takes time but no GPUs, in a relaxation
    hint=(CALLS,),  # The `meets` to try first
    # Progress
    depth=(),
    work=(),  # Steps taken, weighted to about a nanosecond each: a clock that always repeats
    random=(),  # The state of the annealing's random numbers
    inexact=(),  # Set when a limit cut off a part of the tree, which voids the proof
    target_us=(),  # Only plans that take at most this long are of interest
    tolerance=(),  # In millionths: how much better than the best the next plan must be
    best_us=(),
    best_rows=(CALLS,),
    best_starts=(CALLS,),
    # What follows from a node's relations, kept until they change
    seen_meets=(CALLS,),
    seen_apart=(CALLS,),
    seen_tied=(),
    waits=(_TASKS, 2 * _TASKS + 1),
    clique_count=(),
    cliques=(MAX_SETS,),  # Maximal sets of calls that share a GPU
    chain_count=(),
    chains=(MAX_SETS,),  # Maximal sets of calls that stand side by side
    # Scratch
    split_merit=(),
    split_call=(),
    split_column=(),
    split_value=(),  # One branch takes the rows up to this value, the other those above
    durations=(_TASKS,),
    ends=((MAX_ITERATIONS + 1) * _TASKS,),
    sizes=(CALLS,),
    aligns=(CALLS,),
    starts=(CALLS,),
    pins=(CALLS,),
    sequence=(CALLS + 1,),
)
