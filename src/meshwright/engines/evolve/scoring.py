"""Scoring programs without a search."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from meshwright.agent.leases import Lender
from meshwright.base.files import read_text
from meshwright.engines.evolve.evaluator import Evaluator, Verdict
from meshwright.engines.evolve.settings import Evaluation
from meshwright.engines.evolve.tasks import MAX_PROGRAM_BYTES, load_task


def score_programs(
    task: str | Path,
    programs: Sequence[str | Path] = (),
    *,
    sizes: Mapping[str, Any] | None = None,
    options: Evaluation | None = None,
    lender: Lender | None = None,
    notice: Callable[[str], None] | None = None,
) -> list[Verdict]:
    """Check and time programs' files or, given none, the task's own program.

    They run on `lender`'s devices, as many at once as it has; without one, on the CPU.
    """
    found = load_task(task, sizes=sizes)
    sources = [read_text(Path(path), MAX_PROGRAM_BYTES) for path in programs] or [found.program]
    # Two threads for each device, so that a program is ready whenever a device is released.
    threads = ThreadPoolExecutor(2 * len(lender.ids) if lender else 1)
    try:
        with Evaluator(found, options, lender) as evaluator:
            if notice and evaluator.unprotected:
                notice(f"warning: {evaluator.unprotected}")
            return list(threads.map(evaluator.evaluate, sources))
    finally:
        threads.shutdown(cancel_futures=True)
