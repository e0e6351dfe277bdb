"""The sentences with which a report's page begins."""

from collections.abc import Sequence

from meshwright.base.units import format_seconds
from meshwright.measure.failure import Diagnosis
from meshwright.measure.failure_signatures import Kind
from meshwright.measure.metrics import Summary
from meshwright.report.evolve import load_searches
from meshwright.report.load import Report
from meshwright.views import goodput_text
from meshwright.views.blame_text import finding_text
from meshwright.views.evaluation_text import decline_remarks
from meshwright.views.phases_text import phase_remarks
from meshwright.views.run_text import failed_ranks
from meshwright.views.table import counted, number

_ENDINGS: dict[Kind, str] = {
    "device_oom": "The job ran out of GPU memory",
    "host_oom": "The job ran out of host memory",
    "collective_timeout": "A collective timed out",
    "nan_loss": "The loss became NaN",
    "hardware": "The job met a hardware fault",
    "address_in_use": "The job's port was already in use",
    "time_limit": "The job reached its time limit",
    "preempted": "The job was preempted",
    "stalled": "The job hung",
    "error": "The job failed with an error",
}
_NOTABLE_LOSS = 0.05
"""Goodput is part of the answer if this share of the time was lost."""


def report_answer(report: Report) -> str:
    summary = report.summary
    if summary.failure:
        return failure_answer(summary.failure)
    if searches := load_searches(report.run) if report.run else []:
        return " ".join(
            f"The best score on {each.task} went from {number(each.first)} to "
            f"{number(each.best[-1])} in {counted(len(each.best), 'step')}."
            for each in searches
        )
    if not summary.steps:
        return f"The job logged no step. Its state is: {report.state or 'unknown'}."
    sentences = [_speed_sentence(summary), _goodput_sentence(summary)]
    if report.state not in (None, "succeeded"):
        sentences.append(f"The run's state is: {report.state}.")
    elif summary.incomplete:
        sentences.append(f"The log is incomplete: {summary.incomplete}.")
    if summary.bottleneck:
        sentences.insert(1, phase_remarks(summary)[0])
    return " ".join(filter(None, [*sentences, *decline_remarks(summary)]))


def failure_answer(failure: Diagnosis) -> str:
    answer = _ENDINGS[failure.kind]
    if failure.blame:
        return f"{answer}. {finding_text(failure.blame)}"
    if failure.ranks:
        answer += f" on {failed_ranks(failure)}"
    return f"{answer}." if failure.step is None else f"{answer} at step {failure.step:,}."


def _speed_sentence(summary: Summary) -> str:
    if not summary.mean_step_s:
        return f"The log has {counted(summary.steps, 'step')}, but no step time."
    rates = [f"{number(summary.tokens_per_s)} tokens/s"] if summary.tokens_per_s else []
    if summary.mfu:
        rates.append(f"an MFU of {summary.mfu:.1%}")
    step = f"A step takes {format_seconds(summary.mean_step_s)}"
    return f"{step}, at {' and '.join(rates)}." if rates else f"{step}."


def _goodput_sentence(summary: Summary) -> str:
    lost = {key: seconds for key, seconds in summary.time_spent.items() if key != "steps_s"}
    if summary.goodput is None or summary.goodput > 1 - _NOTABLE_LOSS or not lost:
        return ""
    worst = max(lost, key=lost.__getitem__)
    restarts = f", over {counted(summary.restarts, 'restart')}" if summary.restarts else ""
    return (
        f"Goodput is {summary.goodput:.0%}{restarts}, and the most time was lost to "
        f"{goodput_text.PART_NAMES[worst]} ({format_seconds(lost[worst])})."
    )


def comparison_answer(reports: Sequence[Report]) -> str:
    """Name the fastest of the runs that did not fail, by the best measure that they all have."""
    good = [report for report in reports if not report.summary.failure]
    failed = len(reports) - len(good)
    failures = f" Of the {len(reports)} runs, {failed} failed." if failed else ""
    timed = [report for report in good if report.summary.mean_step_s]
    if len(timed) < 2:
        return f"Fewer than two runs have a step time and no failure, so none is ranked.{failures}"
    for key, unit in (("tokens_per_s", "tokens/s"), ("samples_per_s", "samples/s")):
        rates = [getattr(report.summary, key) for report in timed]
        if all(rates):
            *_, second, best = sorted(rates)
            return (
                f"{timed[rates.index(best)].name} has the highest throughput, {number(best)} "
                f"{unit}, which is {best / second - 1:.1%} above the next.{failures}"
            )
    steps = [report.summary.mean_step_s or 0 for report in timed]
    best, second, *_ = sorted(steps)
    return (
        f"{timed[steps.index(best)].name} has the shortest step, {format_seconds(best)}, against "
        f"{format_seconds(second)} for the next.{failures}"
    )
