"""A plan as one page: the timeline over GPUs, and the memory of each GPU."""

from collections.abc import Callable, Mapping, Sequence

from markupsafe import Markup

from meshwright.base.units import GIB, format_bytes, format_duration, format_seconds
from meshwright.runs.budget import throughput
from meshwright.runs.outlook import Outlook
from meshwright.runs.planning import Size
from meshwright.spec.placement import Plan
from meshwright.views import plan_text as text
from meshwright.views import rl_text, step_text
from meshwright.views.budget_text import forecast_notes, forecast_table, step_word
from meshwright.views.length_text import length_lines
from meshwright.views.page import PageSection, Quote, render_page
from meshwright.views.part_names import part_name
from meshwright.views.sizes_text import sizes_notes, sizes_table
from meshwright.views.svg import PALETTE, Box, Curve, box_chart, legend, line_chart
from meshwright.views.table import Table

_GREY = len(PALETTE) - 1
_LANES = 10
"""The timeline's height. Ranges of GPUs share it by size, and each gets at least one lane."""


def plan_page(outlook: Outlook, settings: str = "") -> str:
    plan = outlook.plan
    sections = [PageSection("Speed", text.time_sentences(outlook))]
    if plan.phases:
        step: list[str | Table] = [*rl_text.regime_sentences(plan), rl_text.phases_table(plan)]
        sections.append(PageSection("Phases", step))
    if outlook.other_regimes:
        others = rl_text.regimes_table(outlook.other_regimes)
        sections.append(PageSection("Other regimes", [others]))
    if run := outlook.forecast:
        parts: list[str | Table] = [forecast_table(plan, run), *forecast_notes(outlook, run)]
        sections.append(PageSection("The whole run", parts))
    sections += _step_sections(plan) if plan.is_one_step else _flow_sections(plan)
    if plan.runners_up:
        sections.append(PageSection("Runners-up", [text.runners_up_table(plan)]))
    if lengths := length_lines(plan.flow.calls if plan.flow else ()):
        sections.append(PageSection("Lengths", lengths))
    sections.append(PageSection("How good it is", text.verdicts(outlook)))
    if settings:
        sections.append(PageSection("Settings", [Quote(settings)]))
    figures = _figures(outlook)
    return render_page(text.title(plan), sections, subtitle=text.workload(plan), figures=figures)


def _figures(outlook: Outlook) -> list[tuple[str, str]]:
    plan = outlook.plan
    figures = [(step_word(plan).capitalize(), format_seconds(plan.iteration_s))]
    if speed := throughput(plan):
        figures.append(("Tokens/s", f"{speed.tokens_per_s:,.0f}"))
        if speed.mfu:
            figures.append(("MFU", f"{speed.mfu:.1%}"))
    if outlook.forecast:
        figures.append(("Whole run", format_duration(outlook.forecast.total_s)))
    if not plan.is_one_step:
        figures.append(("Gap to the bound", "0%, proved" if plan.gap == 0 else f"{plan.gap:.2%}"))
    saved = 1 - plan.makespan_us / plan.all_gpus_us if plan.all_gpus_us else 0
    if saved > text.NOTABLE_GAIN and len(plan.calls) > 1:
        figures.append(("Saved against all GPUs", f"{saved:.1%}"))
    figures.append(("Fullest GPU", format_bytes(plan.fullest_bytes)))
    return [*figures, ("Memory", plan.verdict.replace("_", " "))]


def _flow_sections(plan: Plan) -> list[PageSection]:
    memory_note = (
        "What each call holds all the time, then the most that one of them adds while it runs. "
        f"The dashed line is the limit, {format_bytes(plan.memory_bytes)}."
    )
    return [
        PageSection("Calls, in order", [text.calls_table(plan, letters=False)]),
        PageSection("Timeline", [timeline_chart(plan), legend(plan.order)]),
        PageSection("Memory per GPU", [memory_chart(plan), memory_note]),
    ]


def _step_sections(plan: Plan) -> list[PageSection]:
    sections = [PageSection("Layout", step_text.layout_sentences(plan))]
    if plan.time_parts and plan.memory_parts:
        times, sizes = _step_charts(plan)
        limit = f"The dashed line is the limit, {format_bytes(plan.memory_bytes)}."
        sections += [
            PageSection("Where the time goes", [times, step_text.time_table(plan)]),
            PageSection("Where the memory goes", [sizes, limit, step_text.memory_table(plan)]),
        ]
    if plan.numerics_options:
        sections.append(PageSection("Further gains", [step_text.numerics_table(plan)]))
    return sections


def _step_charts(plan: Plan) -> tuple[Markup, Markup]:
    """Return a bar of the step's time and one of its peak memory, each divided into its parts."""

    def bar(parts: Mapping[str, float], unit: float, shown: Callable[[float], str]) -> list[Box]:
        boxes, end = [], 0.0
        for colour, (part, size) in enumerate(parts.items()):
            name, start, end = part_name(part), end, end + size / unit
            boxes.append(Box(name, start, end, 0, 1, colour, f"{name}: {shown(size)}"))
        return boxes

    times = bar(plan.time_parts, 1, format_seconds)
    sizes = bar(plan.memory_parts, GIB, format_bytes)
    return (
        box_chart(times, [(0.5, "step")], x_label="seconds"),
        box_chart(sizes, [(0.5, "peak")], x_label="GiB", limit=plan.memory_bytes / GIB),
    )


def timeline_chart(plan: Plan) -> Markup:
    tops, labels = {0: 0.0}, []
    for stretch in plan.stretches():
        height = max(_LANES * len(stretch) / plan.gpus, 1) if len(plan.calls) > 1 else 2
        labels.append((tops[stretch.start] + height / 2, f"GPU {text.span_text(stretch)}"))
        tops[stretch.stop] = tops[stretch.start] + height
    boxes = []
    for event in text.shown_events(plan):
        what = f"weights to {event.call}" if event.moved_from else event.call
        label, colour = ("", _GREY) if event.moved_from else (what, plan.order.index(event.call))
        took = format_seconds((event.end_us - event.start_us) / 1e6)
        tip = f"{what}, iteration {event.iteration + 1}: {took}"
        start_s, end_s = event.start_us / 1e6, event.end_us / 1e6
        for span in text.event_spans(plan, event) if end_s > start_s else ():
            top, bottom = tops[span.start], tops[span.stop]
            boxes.append(Box(label, start_s, end_s, top, bottom - top, colour, tip))
    moves = "; grey is weights on the move" if any(not box.label for box in boxes) else ""
    return box_chart(boxes, labels, x_label=f"seconds{moves}")


def memory_chart(plan: Plan) -> Markup:
    boxes, labels = [], []
    for lane, stretch in enumerate(plan.stretches()):
        labels.append((lane + 0.5, f"GPU {text.span_text(stretch)}"))
        here = {n: plan.calls[n] for n in plan.order if stretch.start in plan.calls[n].span}
        parts = [(name, name, call.static_bytes) for name, call in here.items()]
        if busiest := max(here, key=lambda name: here[name].active_bytes, default=None):
            parts.append((busiest, f"{busiest}, running", here[busiest].active_bytes))
        used = 0
        for name, label, size in (part for part in parts if part[2]):
            tip, colour = f"{label}: {format_bytes(size)}", plan.order.index(name)
            boxes.append(Box(label, used / GIB, (used + size) / GIB, lane, 1, colour, tip))
            used += size
    return box_chart(boxes, labels, x_label="GiB", limit=plan.memory_bytes / GIB)


def sizes_page(sizes: Sequence[Size], deadline_s: float | None = None) -> str:
    plans = sorted((size.plan for size in sizes if size.plan), key=lambda plan: plan.gpus)
    sections = [PageSection("Sizes", [sizes_table(sizes), *sizes_notes(sizes, deadline_s)])]
    if len(plans) > 1:
        word = step_word(plans[0])
        line = Curve(word, [p.gpus for p in plans], [p.iteration_s for p in plans])
        chart = line_chart([line], x_label="GPUs", from_zero=True, log_x=True)
        sections.append(PageSection(f"Seconds per {word}", [chart]))
    for plan in plans:
        parts: list[str | Table]
        if plan.is_one_step:
            parts = [*step_text.layout_sentences(plan), *_step_charts(plan)]
        else:
            charts = timeline_chart(plan), legend(plan.order), memory_chart(plan)
            parts = [text.calls_table(plan, letters=False), *charts]
        sections.append(PageSection(text.title(plan), parts))
    return render_page("Cluster sizes compared", sections)
