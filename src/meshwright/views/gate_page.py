"""A gate's verdict as one page."""

from meshwright.measure.gate import Check, GateResult
from meshwright.views.gate_text import checks_table
from meshwright.views.page import PageSection, render_page
from meshwright.views.svg import GREEN, GREY, RED, Box, Lane, box_chart


def gate_page(verdict: GateResult) -> str:
    failed = [check for check in verdict.checks if not check.passed]
    answer = f"The run passed all {len(verdict.checks)} checks."
    if failed:
        answer = f"The run failed the gate. {' '.join(map(_failure_sentence, failed))}"
    lanes = []
    for check in verdict.checks:
        if check.change is not None:
            end, ink = max(100 * (1 + check.change), 0), GREEN if check.passed else RED
            lanes += [
                Lane(f"{check.name}, baseline: {check.baseline}", [Box("", 0, 100, GREY)], 18),
                Lane(f"{check.name}, run: {check.run}", [Box(f"{end:.1f}%", 0, end, ink)], 18),
            ]
    chart = box_chart(lanes, x_label="percent of the baseline; less is better")
    sections = [
        PageSection("Checks", [checks_table(verdict), *verdict.notes]),
        PageSection("The run beside its baseline", [chart]),
    ]
    title = f"{verdict.run} against {verdict.baseline}"
    return render_page(title, sections, answer=answer, is_bad=bool(failed))


def _failure_sentence(check: Check) -> str:
    if check.change is None:
        if check.run == "-":
            return f"Its {check.name} cannot be compared: {check.detail}."
        return f"The check of its {check.name} found: {check.run}."
    return f"Its {check.name} is {check.run}, against the baseline's {check.baseline}."
