"""Plans for several cluster sizes, side by side."""

from collections.abc import Sequence

from meshwright.base.units import format_count, format_duration, format_seconds
from meshwright.measure.text import plain
from meshwright.runs.budget import throughput
from meshwright.runs.deadline import fewest_in_time
from meshwright.runs.planning import Size
from meshwright.spec.placement import Plan
from meshwright.views.budget_text import amount, failure_sentence, step_word, widened_sentence
from meshwright.views.hardware_text import network_sentence, unmeasured_sentences
from meshwright.views.table import Table, counted


def sizes_text(sizes: Sequence[Size], deadline_s: float | None = None) -> str:
    return "\n".join([sizes_table(sizes).text(), "", *sizes_notes(sizes, deadline_s)])


def sizes_table(sizes: Sequence[Size]) -> Table:
    best_rate = max(map(_rate, sizes))
    cells = [_cells(size, size.plan, best_rate) if size.plan else {} for size in sizes]
    header = list(dict.fromkeys(name for each in cells for name in each if name != "layout"))
    rows = []
    for size, each in zip(sizes, cells, strict=True):
        layout = each.get("layout", "") if size.plan else "no plan"
        rows.append([str(size.gpus), *(each.get(name, "-") for name in header), layout])
    last = "layout" if any("layout" in each for each in cells) else ""
    return Table(["GPUs", *header, last], rows)


def _rate(size: Size) -> float:
    """Return the prompts or sequences per GPU hour."""
    if not (size.plan and size.plan.flow):
        return 0.0
    return size.plan.flow.prompts / max(size.gpu_hours or 0, 1e-12)


def _cells(size: Size, plan: Plan, best_rate: float) -> dict[str, str]:
    """Return a size's figures, by the title of their column."""
    cells = {"batch": str(plan.flow.prompts)} if plan.flow else {}
    cells[step_word(plan)] = format_seconds(plan.iteration_s)
    if speed := throughput(plan):
        cells["tokens/s"] = f"{speed.tokens_per_s:,.0f}"
        if speed.mfu:
            cells["MFU"] = f"{speed.mfu:.0%}"
    if run := size.forecast:
        cells["whole run"] = format_duration(run.total_s)
        cells["goodput"] = f"{run.goodput:.1%}"
        cells["checkpoint every"] = format_duration(run.checkpoint_interval_s)
    paid = size.forecast or size
    cells["GPU hours"] = amount(paid.gpu_hours or 0)
    if paid.money is not None:
        cells["money"] = amount(paid.money)
    cells["efficiency"] = f"{_rate(size) / best_rate:.0%}"
    if plan.is_one_step:
        cells["layout"] = str(plan.calls[plan.order[0]].layout)
    else:
        cells["could be faster by"] = f"{plan.gap:.1%}"
    return cells


def sizes_notes(sizes: Sequence[Size], deadline_s: float | None = None) -> list[str]:
    largest = max((size for size in sizes if size.plan), key=lambda x: x.gpus, default=None)
    plan = largest.plan if largest else None
    notes = _basis_sentences(largest, plan) if largest and plan else []
    for size in sizes:
        if not size.plan:
            notes.append(plain(f"No plan at {size.gpus}: {size.refusal}."))
        elif size.plan.verdict == "tight":
            notes.append(f"At {size.gpus}, memory is tight in every plan found, and may run out.")
    if deadline_s and (gpus := fewest_in_time(sizes, deadline_s)):
        notes.append(f"The fewest of these that end it in {format_duration(deadline_s)}: {gpus}.")
    if plan and plan.cluster:
        notes.append(network_sentence(plan.cluster))
        notes += unmeasured_sentences(plan.cluster.device, plan.calibrated)
    return notes


def _basis_sentences(size: Size, plan: Plan) -> list[str]:
    """Return what the figures refer to, how far to trust them, and what they assume."""
    run, span = size.forecast, f"per {step_word(plan)}"
    if run:
        steps = counted(run.steps, step_word(plan))
        span = f"for {format_count(run.tokens or 0)} tokens in {steps}"
    notes = [f"GPU hours and money are {span}; efficiency is work per GPU hour, against the best."]
    if plan.time_range:
        quick, slow = plan.time_range.around(1)
        notes.append(
            f"Likely range: {quick:.2f}x to {slow:.2f}x the times above, for four runs in five."
            + widened_sentence(plan.time_range)
        )
    return [*notes, f"{failure_sentence(run)}."] if run else notes
