"""The advice on a user's job as one page: the job as it is beside the job with the changes."""

from collections.abc import Mapping

from meshwright.base.units import format_bytes, format_duration, format_seconds
from meshwright.experiments.advice.job_advice import JobAdvice
from meshwright.runs.budget import Budget, forecast_run
from meshwright.spec.placement import Plan
from meshwright.views import advice_text as text
from meshwright.views import plan_charts as charts
from meshwright.views.budget_text import amount, speed_figures, speed_sentences
from meshwright.views.page import PagePart, PageSection, code, render_page
from meshwright.views.part_names import task_name
from meshwright.views.table import Table, counted


def advice_page(advice: JobAdvice, budget: Budget | None = None) -> str:
    plans = _plans(advice)
    trust = [] if advice.outcome == "nothing_fits" else speed_sentences(advice.plan)
    sections = [
        PageSection("The changes", _changes(advice)),
        *_breakdowns(plans),
        _further(advice),
        PageSection("Layout", [_layouts(plans)]),
        PageSection("The estimate, and what it assumes", [*trust, *text.assumptions(advice)]),
    ]
    columns = [_figures(plan, budget) for plan in plans.values()]
    figures = [
        (name, " → ".join(each[name] for each in columns if name in each)) for name in columns[-1]
    ]
    return render_page(
        text.title(advice),
        sections,
        subtitle=advice.job.place,
        answer=_answer(advice),
        is_bad=advice.outcome == "nothing_fits",
        figures=figures,
    )


def advice_sections(advice: JobAdvice) -> list[PageSection]:
    """Return what a report's page shows of the advice on its job."""
    first = PageSection(
        "Advice", [_answer(advice), *_changes(advice)], alert=advice.outcome == "nothing_fits"
    )
    return [first, *(_breakdowns(_plans(advice)) if advice.changes else ()), _further(advice)]


def _answer(advice: JobAdvice) -> str:
    now, verdict = advice.current, " ".join(text.advice_sentences(advice))
    if advice.outcome == "nothing_fits":
        verdict += " It needs more GPUs, or larger ones."
    if advice.anchor.ran_out:
        return f"The job ran out of memory. {verdict}"
    if now.verdict == "does_not_fit":
        return f"The job does not fit: {text.memory_words(now)}. {verdict}"
    if advice.outcome == "faster":
        changes = counted(len(text.change_rows(advice.changes)), "change")
        return (
            f"With {changes}, a step is predicted to take {format_seconds(advice.plan.iteration_s)}"
            f" instead of {format_seconds(now.iteration_s)}: {text.ratio_words(advice.speedup)} as"
            f" fast, {text.memory_clause(advice.plan)}."
        )
    step = f"A step takes {format_seconds(now.iteration_s)}, {text.memory_clause(now)}."
    return f"{step} {verdict}" if advice.changes else f"{verdict} {step}"


def _plans(advice: JobAdvice) -> dict[str, Plan]:
    return {"now": advice.current} | ({"proposed": advice.plan} if advice.changes else {})


def _changes(advice: JobAdvice) -> list[PagePart]:
    rows = [
        (code(place), code(edit), why or "goes with the change above")
        for place, edit, why in text.change_rows(advice.changes)
    ]
    first = 0 if any(change.file for change in advice.changes) else 1
    table = Table(("where", "change", "why")[first:], [row[first:] for row in rows])
    return [table, *advice.warnings]


def _further(advice: JobAdvice) -> PageSection:
    rows = [(code(each.how), text.option_gain(advice, each), each.catch) for each in advice.further]
    table = Table(("option", "step with it", "why it is not advised"), rows)
    return PageSection("Further options, each on its own", [table])


def _breakdowns(plans: Mapping[str, Plan]) -> list[PageSection]:
    times: list[PagePart]
    if len(plans) > 1:
        times, sizes = charts.compared_times(plans), charts.compared_memory(plans)
    else:
        times, sizes = [charts.time_table(plans["now"])], charts.memory_parts(plans["now"])
    if all(plan.verdict == "does_not_fit" for plan in plans.values()):
        return [PageSection("Memory of the fullest GPU", sizes)]
    return [
        PageSection("Time of a step", times, half=True),
        PageSection("Memory of the fullest GPU", sizes, half=True),
    ]


def _figures(plan: Plan, budget: Budget | None) -> dict[str, str]:
    """Return a plan's headline figures. One that does not fit has no speed."""
    memory = {"Fullest GPU": format_bytes(plan.fullest_bytes)}
    if plan.verdict == "does_not_fit":
        return memory | {"Its limit": format_bytes(plan.memory_bytes)}
    found = {"Step": format_seconds(plan.iteration_s)} | speed_figures(plan) | memory
    if budget:
        run = forecast_run(plan, budget)
        found |= {"Whole run": format_duration(run.total_s), "GPU hours": amount(run.gpu_hours)}
        if run.money is not None:
            found["Cost"] = amount(run.money)
    return found


def _layouts(plans: Mapping[str, Plan]) -> Table:
    rows = [
        [
            task_name(name),
            *(str(x.calls[name].layout) if name in x.calls else "-" for x in plans.values()),
        ]
        for name in dict.fromkeys(name for plan in plans.values() for name in plan.order)
    ]
    return Table(("", *plans), rows)
