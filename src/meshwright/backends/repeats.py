"""Recognising a failure that a restart has only repeated."""

import io
import re
from contextlib import suppress

from meshwright.agent.results import Failure
from meshwright.backends.diagnosis import tail_lines
from meshwright.base.errors import InputError
from meshwright.base.launch import load_launch
from meshwright.base.rundir import Attempt
from meshwright.measure.dialects import choose_dialect

_TAIL_LINES, _TAIL_BYTES = 4000, 1 << 19
_PLAIN_STEP = re.compile(r"(?i)^\W*(?:step|iter(?:ation)?)\W{1,9}(\d{1,12})\b")


def is_same_error(first: Failure, second: Failure) -> bool:
    """Return whether two failures differ in no more than their times, addresses and sizes."""

    def marks(failure: Failure) -> tuple[object, ...]:
        # Without an error of the program's own, the last line of its log says nothing.
        if failure.at_fault != "program":
            return failure.kind, failure.role, failure.rank, failure.exit_status
        return failure.kind, failure.role, without_numbers(failure.evidence)

    return first.at_fault == second.at_fault and marks(first) == marks(second)


def without_numbers(text: str) -> str:
    return re.sub(r"0x[0-9a-f]+|\d+", "0", text)


def step_of_both(first: Attempt, second: Attempt, failure: Failure) -> int | None:
    """Return the step after which both attempts failed, or None if they differ or show none."""
    step = _last_step(first, failure)
    # An attempt that resumes from a save at that very step fails before it logs any.
    return step if _last_step(second, failure) in (step, None) else None


def _last_step(attempt: Attempt, failure: Failure) -> int | None:
    with suppress(InputError):
        launch = load_launch(attempt.launch)
        readers = []
        with suppress(ImportError):  # Under Kubernetes we run in an image, which may lack numpy.
            from meshwright.measure.loss_log import loss_readers

            readers = list(loss_readers(choose_dialect(launch.log.dialect, launch.log.pattern)))
        for role in (role for role in launch.roles if role.name == failure.role):
            for rank in dict.fromkeys((0, launch.world_size(role) - 1, failure.rank or 0)):
                lines = tail_lines(attempt.log(role.name, rank), _TAIL_LINES, _TAIL_BYTES)
                for reader in readers:
                    records = reader.read(io.BytesIO("\n".join([*lines, ""]).encode())).records
                    if records and records.numbered:
                        return int(records.reached)
                if steps := [found[1] for line in lines if (found := _PLAIN_STEP.match(line))]:
                    return int(steps[-1])
    return None
