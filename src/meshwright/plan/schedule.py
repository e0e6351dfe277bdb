"""The schedule: when each call and each move of weights runs, given who shares GPUs with whom.

An iteration is a fixed list of tasks. The functions marked as kernels are plain Python that the
search also compiles, so that one simulation serves the search and the printed timeline.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from meshwright.cost.layouts import Ints
from meshwright.plan.table import CostTable
from meshwright.spec.placement import Event, Plan

# The columns of a task. It holds the GPUs of CALL and of SOURCE, which differ only for a move.
CALL, SOURCE, WEIGHT_BYTES, AFTER, AFTER_PREVIOUS = range(5)
TASK_COLUMNS = 5

Lanes = TypeVar("Lanes", int, Ints)


@dataclass(frozen=True)
class Choice:
    """A plan in the solver's terms: positions of calls in the table, and of rows in a call."""

    rows: tuple[int, ...]
    first_gpus: tuple[int, ...]
    order: tuple[int, ...]


def list_tasks(table: CostTable, order: Sequence[int], unplaced: int = 0) -> list[list[int]]:
    """Return an iteration's tasks. `unplaced` is a bit mask of calls that have no GPUs."""
    tasks = [[0] * TASK_COLUMNS for _ in range(2 * len(order))]
    return tasks[: fill_tasks(flow_rows(table), order, len(order), unplaced, tasks)]


def flow_rows(table: CostTable) -> list[list[int]]:
    """Describe each call in a task's columns. SOURCE is its trainer, or -1."""
    position = table.positions
    return [
        [
            index,
            position[call.weights_from] if call.weights_from else -1,
            call.weight_bytes,
            table.after_masks[index],
            sum({1 << position[name] for name in call.after_previous}),
        ]
        for index, call in enumerate(table.calls)
    ]


def fill_tasks(
    flow: list[list[int]], order: Sequence[int], calls: int, unplaced: int, tasks: list[list[int]]
) -> int:
    """Kernel. Write an iteration's tasks, and return their number.

    A trainer's moves come just before the first call that they serve. An unplaced call has no
    place in the order, so it cancels all of its trainer's moves.
    """
    moved = unplaced
    for call in range(calls):
        if unplaced >> call & 1 and flow[call][SOURCE] >= 0:
            moved |= 1 << flow[call][SOURCE]
    count = 0
    for at in range(calls):
        call = order[at]
        trainer = flow[call][SOURCE]
        if trainer >= 0 and not moved >> trainer & 1:
            moved |= 1 << trainer
            for later in range(at, calls):
                if flow[order[later]][SOURCE] == trainer:
                    task = tasks[count]
                    task[CALL], task[SOURCE] = order[later], trainer
                    task[WEIGHT_BYTES] = flow[call][WEIGHT_BYTES]
                    task[AFTER] = task[AFTER_PREVIOUS] = 0
                    count += 1
        task = tasks[count]
        task[CALL] = task[SOURCE] = call
        task[AFTER], task[AFTER_PREVIOUS] = flow[call][AFTER], flow[call][AFTER_PREVIOUS]
        count += 1
    return count


def link_tasks(tasks: Ints, count: int, meets: Ints, waits: Ints) -> None:
    """Kernel. List how far back in the unrolled schedule each task's predecessors stand.

    `meets[i]` has a bit for each call that shares a GPU with call i, itself included. A row of
    `waits` ends with a zero.
    """
    for task in range(count):
        held = meets[tasks[task, CALL]] | meets[tasks[task, SOURCE]]
        found = 0
        for back in range(1, task + count + 1):
            other = (task - back + count) % count
            calls = 1 << tasks[other, CALL] | 1 << tasks[other, SOURCE]
            needs = tasks[task, AFTER if back <= task else AFTER_PREVIOUS]
            is_call = tasks[other, CALL] == tasks[other, SOURCE]
            if (back <= count and held & calls) or (is_call and needs & calls):
                waits[task, found] = back
                found += 1
        waits[task, found] = 0


def simulate(count: int, iterations: int, waits: Ints, durations: Ints, ends: Ints) -> int:
    """Kernel. Return the makespan. `ends` gets each task's end, after one iteration of zeros."""
    last = 0
    at = count
    for _ in range(iterations):
        for task in range(count):
            start = 0
            wait = 0
            while waits[task, wait]:
                start = max(start, ends[at - waits[task, wait]])
                wait += 1
            ends[at] = start + durations[task]
            last = max(last, ends[at])
            at += 1
    return last


def move_us(weight_bytes: int, lanes: Lanes, latency_us: int, bytes_per_us: int) -> Lanes:
    """Kernel. Return the time to move weights between two layouts that differ."""
    return latency_us + weight_bytes // lanes // bytes_per_us


def overlaps(table: CostTable, choice: Choice) -> list[int]:
    """Return, for each call, a bit for every call that shares a GPU with it."""
    spans = [
        (first, first + call.rows.layouts.row(row).gpus)
        for call, row, first in zip(table.calls, choice.rows, choice.first_gpus, strict=True)
    ]
    return [sum((a < d and c < b) << j for j, (c, d) in enumerate(spans)) for a, b in spans]


def timeline(table: CostTable, choice: Choice) -> list[Event]:
    """Return every task of every iteration with its start and end."""
    tasks = np.array(list_tasks(table, choice.order))
    count = len(tasks)
    rows = [
        call.rows.take(np.array([row])) for call, row in zip(table.calls, choice.rows, strict=True)
    ]
    held = [
        (first, *row.layouts.weight_keys[:, 0])
        for row, first in zip(rows, choice.first_gpus, strict=True)
    ]
    durations = np.zeros(count, np.int64)
    for task, (call, source, weight_bytes, _, _) in enumerate(tasks.tolist()):
        if call == source:
            durations[task] = rows[call].time_us[0]
        elif held[call] != held[source]:
            lanes = min(rows[source].layouts.gpus[0], rows[call].layouts.lanes[0])
            link = table.move_latency_us, table.move_bytes_per_us
            durations[task] = move_us(weight_bytes, lanes, *link)
    waits = np.zeros((count, 2 * count + 1), np.int64)
    ends = np.zeros((table.iterations + 1) * count, np.int64)
    link_tasks(tasks, count, np.array(overlaps(table, choice)), waits)
    simulate(count, table.iterations, waits, durations, ends)
    names = [call.name for call in table.calls]
    return [
        Event(
            names[call], iteration, end - duration, end, names[source] if source != call else None
        )
        for iteration, row in enumerate(ends[count:].reshape(-1, count).tolist())
        for (call, source, *_), duration, end in zip(
            tasks.tolist(), durations.tolist(), row, strict=True
        )
    ]


def makespan_us(table: CostTable, choice: Choice) -> int:
    return max(event.end_us for event in timeline(table, choice))


def as_plan(table: CostTable, choice: Choice) -> Plan:
    events = timeline(table, choice)
    placed = zip(table.calls, choice.rows, choice.first_gpus, strict=True)
    return Plan(
        calls={call.name: call.rows.placed(row, first) for call, row, first in placed},
        order=tuple(table.calls[position].name for position in choice.order),
        makespan_us=max(event.end_us for event in events),
        iterations=table.iterations,
        gpus=table.gpus,
        gpus_per_node=table.gpus_per_node,
        memory_bytes=table.memory_bytes,
        timeline=tuple(events),
    )
