"""A plan as one page, and the plans for several cluster sizes as another."""

from collections.abc import Sequence

from meshwright.base.units import format_bytes, format_duration, format_seconds
from meshwright.runs.deadline import fewest_in_time
from meshwright.runs.outlook import Outlook
from meshwright.runs.planning import Size
from meshwright.spec.placement import Plan
from meshwright.views import plan_charts as charts
from meshwright.views import plan_text as text
from meshwright.views import rl_text, step_text
from meshwright.views.advice_text import memory_clause, memory_words
from meshwright.views.budget_text import (
    amount,
    forecast_notes,
    forecast_table,
    speed_figures,
    step_word,
)
from meshwright.views.length_text import length_lines
from meshwright.views.page import PagePart, PageSection, Quote, render_page
from meshwright.views.part_names import task_name
from meshwright.views.sizes_text import sizes_notes, sizes_table
from meshwright.views.svg import BLUE, Box, Lane, box_chart
from meshwright.views.table import Table


def plan_page(outlook: Outlook, settings: str = "") -> str:
    """Return the page of a plan, which ends with the engine's `settings` if there are any."""
    plan = outlook.plan
    sections = _main_sections(plan)
    if run := outlook.forecast:
        parts: list[PagePart] = [forecast_table(plan, run), *forecast_notes(outlook, run)]
        sections.append(PageSection("The whole run", parts))
    sections += [
        PageSection("Other regimes", [rl_text.regimes_table(outlook.other_regimes)]),
        PageSection("Further gains", [step_text.numerics_table(plan)]),
        PageSection("Runners-up", [text.runners_up_table(plan)]),
        PageSection("Speed", text.time_sentences(outlook)),
        PageSection("Lengths", length_lines(plan.flow.calls if plan.flow else ())),
        PageSection("How far to trust it", text.verdicts(outlook)),
    ]
    if settings:
        sections.append(PageSection("The engine's settings", [Quote(settings)], folded=True))
    return render_page(
        text.title(plan),
        sections,
        subtitle=text.workload(plan),
        answer=_answer(outlook),
        is_bad=plan.verdict != "fits",
        figures=_figures(outlook),
    )


def _answer(outlook: Outlook) -> str:
    plan, run = outlook.plan, outlook.forecast
    if plan.verdict == "does_not_fit":
        return f"It does not fit: {memory_words(plan)}."
    answer = f"Each {step_word(plan)} takes {format_seconds(plan.iteration_s)}"
    if plan.is_one_step:
        answer += f" in the layout {plan.calls[plan.order[0]].layout}"
    answer += f", {memory_clause(plan)}."
    if plan.phases:
        answer += f" {rl_text.bottleneck_sentence(plan)}"
    if run:
        money = "" if run.money is None else f" and costs {amount(run.money)}"
        answer += f" The whole run takes {format_duration(run.total_s)}{money}."
    return answer


def _figures(outlook: Outlook) -> list[tuple[str, str]]:
    plan = outlook.plan
    figures = [(step_word(plan).capitalize(), format_seconds(plan.iteration_s))]
    figures += speed_figures(plan).items()
    if outlook.forecast:
        figures.append(("Whole run", format_duration(outlook.forecast.total_s)))
    if not plan.optimal:
        figures.append(("Could be faster by", f"at most {plan.gap:.1%}"))
    saved = 1 - plan.makespan_us / plan.all_gpus_us if plan.all_gpus_us else 0
    if saved > text.NOTABLE_GAIN and len(plan.calls) > 1:
        figures.append(("Saved by placement", f"{saved:.1%}"))
    return [*figures, ("Fullest GPU", format_bytes(plan.fullest_bytes))]


def _main_sections(plan: Plan) -> list[PageSection]:
    return _step_sections(plan) if plan.is_one_step else _flow_sections(plan)


def _flow_sections(plan: Plan) -> list[PageSection]:
    sections = []
    if plan.phases:
        step: list[PagePart] = [*rl_text.regime_sentences(plan), charts.time_table(plan)]
        sections.append(PageSection("Phases of a step", step))
    # Where all tasks take turns on the same GPUs, the phases are the timeline already.
    timeline = "" if plan.phases and len(plan.stretches()) == 1 else charts.timeline_chart(plan)
    return [
        *sections,
        PageSection("What runs where", [timeline, _tasks_table(plan)]),
        PageSection("Memory on each task's fullest GPU", [charts.memory_chart({"": plan})]),
    ]


def _tasks_table(plan: Plan) -> Table:
    """Return the table of calls, with the words that the charts use before their names."""
    table, rows = text.calls_table(plan, letters=False), []
    for name, *cells in table.rows:
        rows.append([name if task_name(name) == name else f"{task_name(name)} ({name})", *cells])
    return Table(table.header, rows)


def _step_sections(plan: Plan) -> list[PageSection]:
    return [
        PageSection("Layout", step_text.layout_sentences(plan)),
        PageSection("Where the time goes", [charts.time_table(plan)], half=True),
        PageSection("Where the memory goes", charts.memory_parts(plan), half=True),
    ]


def sizes_page(sizes: Sequence[Size], deadline_s: float | None = None) -> str:
    planned = [(size, size.plan) for size in sorted(sizes, key=lambda x: x.gpus) if size.plan]
    plans = {f"{size.gpus:,} GPUs": plan for size, plan in planned}
    sections = [PageSection("Sizes", [sizes_table(sizes)])]
    if planned:
        word = step_word(planned[0][1])
        span = "the whole run" if planned[0][0].forecast else f"one {word}"
        hours = {size.gpus: (size.forecast or size).gpu_hours or 0 for size, _ in planned}
        lanes = [Lane(f"{n:,} GPUs", [Box(amount(x), 0, x, BLUE)]) for n, x in hours.items()]
        sections += [
            PageSection(f"Time per {word}", [charts.time_bars(plans, legend=True)], half=True),
            PageSection(f"Cost of {span}", [box_chart(lanes, x_label="GPU hours")], half=True),
        ]
    sections.append(PageSection("Notes", sizes_notes(sizes, deadline_s)))
    for label, plan in plans.items():
        parts = [part for section in _main_sections(plan) for part in section.parts]
        sections.append(PageSection(f"The plan for {label}", parts, folded=True))
    is_late = bool(deadline_s and not fewest_in_time(sizes, deadline_s))
    return render_page(
        f"Cluster sizes for {text.subject(planned[0][1])}" if planned else "Cluster sizes",
        sections,
        subtitle=text.workload(planned[0][1]) if planned else "",
        answer=_sizes_answer(planned, deadline_s),
        is_bad=is_late or not planned,
    )


def _sizes_answer(planned: Sequence[tuple[Size, Plan]], deadline_s: float | None) -> str:
    if not planned:
        return "The job fits at none of these sizes."
    if deadline_s:
        limit = format_duration(deadline_s)
        if gpus := fewest_in_time([size for size, _ in planned], deadline_s):
            return f"The smallest of these sizes that ends the run in {limit} is {gpus:,} GPUs."
        return f"None of these sizes ends the run in {limit}."

    def time_taken(pair: tuple[Size, Plan]) -> float:
        size, plan = pair
        if size.forecast:
            return size.forecast.total_s
        return plan.iteration_s / (plan.flow.prompts if plan.flow else 1)

    def words(size: Size, plan: Plan) -> str:
        if run := size.forecast:
            return f"{format_duration(run.total_s)} and {amount(run.gpu_hours)} GPU hours"
        return f"{format_seconds(plan.iteration_s)} per {step_word(plan)}"

    fastest = min(planned, key=time_taken)
    cheapest = min(planned, key=lambda pair: time_taken(pair) * pair[0].gpus)
    if len(planned) == 1:
        return f"It fits only on {fastest[0].gpus:,} GPUs, at {words(*fastest)}."
    if fastest is cheapest:
        return f"It is fastest and cheapest on {fastest[0].gpus:,} GPUs, at {words(*fastest)}."
    return (
        f"It is fastest on {fastest[0].gpus:,} GPUs, at {words(*fastest)}, and cheapest on "
        f"{cheapest[0].gpus:,}, at {words(*cheapest)}."
    )
