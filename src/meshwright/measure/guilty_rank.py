"""Which rank a failure other than a hang came from, as far as the log shows that."""

import re
import signal

from meshwright.measure.text import rank_span
from meshwright.measure.torchrun_summary import FailedWorker

# NCCL's `[Rank 1]` is left out, since it counts within a group.
_NAMED_RANK = re.compile(
    r"\b(?:on|process|\(\w+) rank[ =](\d{1,7})\b|(?<!\[)\bRank (\d{1,7})(?:, node|: )"
    r"|\brank (\d{1,7}) (?:exited|died)|\(Worker_TP(\d{1,3}) pid"
    r"|\bprocess (\d{1,3}) terminated with"
)
_TASK = re.compile(r": task (\d{1,7}): ")
_TASK_LABEL = re.compile(r"\s*\d+: ")
_FIRST_EXIT = re.compile(r"failed \(exitcode: (-?\d{1,4})\) local_rank: (\d{1,7})")
_CHECKPOINT_RANKS = re.compile(r"CheckpointException ranks: ?dict_keys\(\[(\d{1,7})")
# NCCL's watchdog aborts a rank that was waiting, and a launcher or a scheduler sends SIGTERM.
_PROVE_NOTHING = (-signal.SIGABRT, -signal.SIGTERM)
_NODE_RANKS = 8


def rank_in_line(line: str, texts: list[str], workers: list[FailedWorker]) -> int | None:
    """Return the rank that a line names or comes from. `texts` are the log's other errors."""
    for worker in workers:
        if worker.status_line == line:
            firsts = [each for each in workers if each.is_first] or workers
            is_only_first = firsts == [worker]
            crashed = (worker.status or 0) < 0
            named_by_table = (crashed or is_only_first) and worker.status not in _PROVE_NOTHING
            return worker.rank if named_by_table else None
    if _FIRST_EXIT.search(line):
        return None
    if named := _NAMED_RANK.search(line):
        return int(named[named.lastindex or 0])
    # All ranks raise the error of the one that could not write or read its part of a checkpoint.
    if failed := next(filter(None, map(_CHECKPOINT_RANKS.search, texts)), None):
        return int(failed[1])
    # Under torchrun, one of Slurm's tasks is a whole node.
    tasks_are_ranks = not workers and not any(map(_FIRST_EXIT.search, texts))
    if task := _TASK.search(line):
        return int(task[1]) if tasks_are_ranks else None
    span, label = rank_span(line), _TASK_LABEL.match(line)
    if span is None or (label and span[0] < label.end() and not tasks_are_ranks):
        return None
    return int(line[slice(*span)])


def first_rank_lost(
    line: str, texts: list[str], workers: list[FailedWorker], world_size: int | None
) -> int | None:
    """Return the worker that torchrun lost first, for a cause whose `line` gives no rank."""
    own_exit = _FIRST_EXIT.search(line)
    all_exits = list(filter(None, map(_FIRST_EXIT.search, texts)))
    crashed = own_exit is not None and int(own_exit[1]) < 0
    exits = [own_exit] if own_exit and crashed else all_exits
    firsts = [worker for worker in workers if worker.is_first]
    if len(exits) > 1 or (len(firsts) > 1 and not crashed):
        return None  # Each node has lost a worker, and all but one of them only lost a peer.
    if not exits:
        if len(workers) == 1:
            firsts = workers
        return firsts[0].rank if firsts and firsts[0].status not in _PROVE_NOTHING else None
    status, local = int(exits[0][1]), int(exits[0][2])
    if own_exit and status in _PROVE_NOTHING:
        return None
    same = [each for each in workers if each.local_rank == local and each.status in (status, None)]
    if same:
        return next((each for each in same if each.is_first), same[0]).rank
    is_one_node = (world_size or 0) <= _NODE_RANKS and len(all_exits) == 1 and not rank_span(line)
    return local if is_one_node else None
