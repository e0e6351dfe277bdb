"""When no plan exists: which call needs how much memory, and how many GPUs would do."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.units import format_bytes
from meshwright.plan.job_table import table_for_job
from meshwright.plan.solver import solve
from meshwright.plan.spans import span_sizes
from meshwright.plan.table import MAX_GPUS, CostTable
from meshwright.spec.job import Job
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

MOST_SUGGESTED_GPUS = 16_384


class NothingFits(MeshwrightError):
    """No placement fits the cluster. The fewest GPUs that would do are sought only when asked."""

    def __init__(
        self,
        table: CostTable,
        fewest_gpus: Callable[[], int | None],
        usable_bytes: int | None = None,
        cause: str = "",
    ) -> None:
        gpus = "1 GPU" if table.gpus == 1 else f"{table.gpus} GPUs"
        cause = cause or _cause(table, usable_bytes or table.memory_bytes)
        super().__init__(f"nothing fits on {gpus}: {cause}")
        self.fewest_gpus = cache(fewest_gpus)
        self.offer: Callable[[], str] = str
        """Returns a sentence about a layout that fits once the pins are loosened, if one does."""
        del self.remedy

    @cached_property
    def remedy(self) -> str:  # type: ignore[override]
        if gpus := self.fewest_gpus():
            return f"The fewest GPUs that would do: {gpus}. {self.offer()}".strip()
        return self.offer() or (
            "More GPUs would not help, as far as we looked. Loosen any pins, or need less memory: "
            "shorter sequences, an offloaded optimizer, LoRA."
        )


def _cause(table: CostTable, usable_bytes: int) -> str:
    room = f"and a GPU has {format_bytes(usable_bytes)} to give"
    needs = {}
    for call in table.calls:
        rows = call.rows.take(call.rows.layouts.gpus <= table.gpus)
        if not len(rows):
            return f"{call.name} needs at least {call.rows.layouts.gpus.min()} GPUs"
        needs[call.name] = rows.placed(int(rows.peak_bytes.argmin()), 0)
    worst, most = max(needs.items(), key=lambda item: item[1].peak_bytes)
    least = f"{worst} needs at least {format_bytes(most.peak_bytes)} per GPU ({most.layout})"
    if most.peak_bytes > table.memory_bytes:
        return f"{least}, {room}"
    held = [
        f"{name} keeps {format_bytes(need.static_bytes)}"
        for name, need in needs.items()
        if name != worst and need.static_bytes
    ]
    together = "each call fits alone, but not all together"
    if table.space.arrangements:
        together += f" as {table.space.engine} places them"
    if any(call.first_gpu is not None for call in table.calls):
        together += " with their pins"
    return f"{together}. {', '.join([least, *held])}, {room}"


def fewest_for_table(table: CostTable) -> int | None:
    apart = sum(int(call.rows.layouts.gpus.max() + call.rows.align.max()) for call in table.calls)
    counts = range(table.gpus + 1, min(apart, MAX_GPUS) + 1)
    return _first(counts, lambda gpus: _has_plan(replace(table, gpus=gpus)))


def fewest_for_job(job: Job, space: Space, profile: Profile | None) -> int | None:
    return fewest_gpus(job, lambda larger: _has_plan(table_for_job(larger, space, profile)))


def fewest_gpus(job: Job, has_plan: Callable[[Job], bool]) -> int | None:
    """Return the fewest GPUs, more than the job has, on which it has a plan."""

    def fits(gpus: int) -> bool:
        # A smaller span would fit a larger cluster too, which makes the answer monotone.
        larger = replace(job, cluster=replace(job.cluster, gpus=gpus), all_gpus=False)
        try:
            return has_plan(larger)
        except InputError:
            return False

    counts = span_sizes(replace(job.cluster, gpus=MOST_SUGGESTED_GPUS))
    return _first(counts[counts > job.cluster.gpus].tolist(), fits)


def _has_plan(table: CostTable) -> bool:
    alone = all(len(call.rows) for call in table.fitting.calls)
    if not alone or len(table.calls) == 1:
        return alone
    return solve(table, any_plan=True).plan is not None


def _first(counts: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Return the first count that fits. It searches upward, as large clusters are slow to try."""
    low = high = 0
    while high < len(counts) and not fits(counts[high]):
        low = high + 1
        high = min(2 * low, max(len(counts) - 1, low))
    return counts[bisect_left(counts, True, low, high, key=fits)] if high < len(counts) else None
