"""The pages of `--html`, for the library's results."""

from __future__ import annotations

from collections.abc import Sequence

from meshwright.experiments.advice.job_advice import JobAdvice
from meshwright.measure.gate import GateResult
from meshwright.report.load import Report
from meshwright.runs.budget import Budget
from meshwright.runs.outlook import outlook_for
from meshwright.runs.planning import Size
from meshwright.spec.placement import Plan
from meshwright.views.advice_page import advice_page, advice_sections
from meshwright.views.gate_page import gate_page
from meshwright.views.plan_page import plan_page, sizes_page
from meshwright.views.run_page import report_page
from meshwright.views.sweep_page import results_page
from meshwright.views.sweep_table import SeriesResult


def html_page(
    result: Plan | JobAdvice | Report | GateResult | SeriesResult | Sequence[Report | Size],
    *,
    budget: Budget | None = None,
    advice: JobAdvice | None = None,
) -> str:
    """Return a result as one self-contained HTML page, to be saved as UTF-8.

    It takes a plan, advice, a report, a gate's verdict, the result of a sweep or a search for the
    largest fit, or a list of reports or of cluster sizes to compare. A `budget` adds the whole run
    to a plan or to advice, and `advice` adds what `advise_on_report` found to a report.
    """
    if isinstance(result, Plan):
        return plan_page(outlook_for(result, None, budget.price if budget else None, budget, None))
    if isinstance(result, JobAdvice):
        return advice_page(result, budget)
    if isinstance(result, Report):
        return report_page([result], advice_sections(advice) if advice else ())
    if isinstance(result, GateResult):
        return gate_page(result)
    if isinstance(result, SeriesResult):
        return results_page(result)
    items = list(result) if isinstance(result, list | tuple) else []
    reports = [each for each in items if isinstance(each, Report)]
    sizes = [each for each in items if isinstance(each, Size)]
    if items and len(reports) == len(items):
        return report_page(reports)
    if items and len(sizes) == len(items):
        return sizes_page(sizes)
    raise TypeError(
        f"there is no page for this {type(result).__name__}; give a plan, advice, a report, a "
        "gate's or a sweep's result, or a list of reports or of sizes"
    )
