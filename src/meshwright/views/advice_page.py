"""The advice on a user's job as one page: the job as it is beside the job with the changes."""

from collections.abc import Callable, Mapping

from markupsafe import Markup

from meshwright.base.units import GIB, format_bytes, format_duration, format_seconds
from meshwright.experiments.advice.job_advice import JobAdvice
from meshwright.runs.budget import Budget, forecast_run, throughput
from meshwright.spec.placement import Plan
from meshwright.views import advice_text as text
from meshwright.views.page import PageSection, render_page
from meshwright.views.part_names import part_name
from meshwright.views.svg import Box, box_chart
from meshwright.views.table import Table


def advice_page(advice: JobAdvice, budget: Budget | None = None) -> str:
    plans = _plans(advice)
    sections = [*advice_sections(advice), PageSection("Side by side", [_comparison(plans, budget)])]
    times = {name: _time_parts(plan) for name, plan in plans.items()}
    sections.append(
        PageSection("Where the time goes", [_bars(times, 1, format_seconds, "seconds")])
    )
    sizes = {
        name: plan.memory_parts or {"peak": plan.fullest_bytes} for name, plan in plans.items()
    }
    limit = advice.plan.memory_bytes
    chart = _bars(sizes, GIB, format_bytes, "GiB", limit / GIB)
    sections.append(
        PageSection(
            "The fullest GPU", [chart, f"The dashed line is the limit, {format_bytes(limit)}."]
        )
    )
    if notes := text.assumptions(advice):
        sections.append(PageSection("Assumed", notes))
    figures = [(f"Step {name}", format_seconds(plan.iteration_s)) for name, plan in plans.items()]
    if advice.outcome == "faster":
        figures.append(("Speed-up", f"{advice.speedup:.2f}x"))
    figures.append(("Memory", advice.plan.verdict.replace("_", " ")))
    return render_page(text.title(advice), sections, subtitle=advice.job.place, figures=figures)


def advice_sections(advice: JobAdvice) -> list[PageSection]:
    """Return the changes and the further options, which a report's page shows too."""
    parts: list[str | Table] = [text.job_sentence(advice), *text.advice_sentences(advice)]
    if advice.changes:
        parts += [
            Table(("where", "change", "why"), text.change_rows(advice.changes)),
            *advice.warnings,
        ]
    sections = [PageSection("Advice", parts, alert=advice.outcome == "nothing_fits")]
    if advice.further:
        rows = [(each.how, text.option_gain(advice, each), each.catch) for each in advice.further]
        sections.append(PageSection("Further options", [Table(("option", "a step", "but"), rows)]))
    return sections


def _plans(advice: JobAdvice) -> dict[str, Plan]:
    return {"now": advice.current} | ({"with the changes": advice.plan} if advice.changes else {})


def _comparison(plans: Mapping[str, Plan], budget: Budget | None) -> Table:
    def cells(plan: Plan) -> dict[str, str]:
        found = {"step": format_seconds(plan.iteration_s)}
        if speed := throughput(plan):
            found["tokens/s"] = f"{speed.tokens_per_s:,.0f}"
            found |= {"MFU": f"{speed.mfu:.1%}"} if speed.mfu else {}
        found["fullest GPU"] = (
            f"{format_bytes(plan.fullest_bytes)}, {plan.verdict.replace('_', ' ')}"
        )
        if budget:
            found["whole run"] = format_duration(forecast_run(plan, budget).total_s)
        return found | {name: str(placed.layout) for name, placed in plan.calls.items()}

    columns = [cells(plan) for plan in plans.values()]
    return Table(("", *plans), [(name, *(each[name] for each in columns)) for name in columns[0]])


def _time_parts(plan: Plan) -> Mapping[str, float]:
    phases = {name.removesuffix("_s"): seconds for name, seconds in plan.phases.items()}
    calls = {name: placed.time_us / 1e6 for name, placed in plan.calls.items()}
    return plan.time_parts or phases or calls


def _bars(
    parts: Mapping[str, Mapping[str, float]],
    unit: float,
    shown: Callable[[float], str],
    x_label: str,
    limit: float | None = None,
) -> Markup:
    """Return a bar for each plan, divided into parts that have one colour in all of them."""
    names = list(dict.fromkeys(name for each in parts.values() for name in each))
    boxes = []
    for lane, own in enumerate(parts.values()):
        end = 0.0
        for colour, name in enumerate(names):
            if size := own.get(name):
                label, start, end = part_name(name), end, end + size / unit
                boxes.append(Box(label, start, end, lane, 1, colour, f"{label}: {shown(size)}"))
    labels = [(lane + 0.5, "now" if lane == 0 else "advised") for lane in range(len(parts))]
    return box_chart(boxes, labels, x_label=x_label, limit=limit)
