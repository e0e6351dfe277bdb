"""The report on one run, as text."""

from collections.abc import Callable, Container

from meshwright.base.blame import ranks_text
from meshwright.base.units import format_bytes, format_seconds
from meshwright.measure.advice import remedy_for
from meshwright.measure.clock import describe_jumps
from meshwright.measure.failure import Diagnosis
from meshwright.measure.metrics import Summary
from meshwright.measure.text import plain
from meshwright.report.load import Report
from meshwright.views import goodput_text, phases_text
from meshwright.views.blame_text import blame_lines
from meshwright.views.evaluation_text import decline_remarks, evaluation_rows
from meshwright.views.predicted_text import measured_plan, predicted_table
from meshwright.views.straggler_text import straggler_lines
from meshwright.views.table import counted, number

_STALL = 10
"""A step that takes this many times the median is pointed out."""

FIGURES: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("step time", "mean_step_s", format_seconds),
    ("median", "median_step_s", format_seconds),
    ("p95", "p95_step_s", format_seconds),
    ("standard deviation", "stdev_step_s", format_seconds),
    ("global batch", "global_batch", "{:,}".format),
    ("samples/s", "samples_per_s", number),
    ("tokens/s", "tokens_per_s", number),
    ("tokens/s per GPU", "tokens_per_gpu_s", number),
    ("TFLOP/s per GPU", "tflops_per_gpu", number),
    ("MFU", "mfu", "{:.1%}".format),
    ("TFLOP/s per GPU, as printed", "engine_tflops_per_gpu", number),
    ("MFU, as printed", "engine_mfu", "{:.1%}".format),
    ("goodput", "goodput", "{:.1%}".format),
    ("peak memory", "peak_bytes", format_bytes),
    ("reserved memory", "reserved_bytes", format_bytes),
    ("device memory in use", "device_used_bytes", format_bytes),
    ("device memory in all", "device_total_bytes", format_bytes),
    ("last loss", "last_loss", "{:.4g}".format),
    ("last reward", "last_reward", "{:.4g}".format),
    ("eval loss", "last_eval_loss", "{:.4g}".format),
    ("eval reward", "last_eval_reward", "{:.4g}".format),
)
HEADLINES = (
    "step time",
    "samples/s",
    "tokens/s",
    "MFU",
    "peak memory",
    "last loss",
    "eval loss",
    "eval reward",
)
_SPREAD = ("median", "p95", "standard deviation")


def formatted(summary: Summary, only: Container[str] | None = None) -> dict[str, str]:
    """Return the text of each known figure by its name; with `only`, of those figures alone."""
    return {
        name: show(value)
        for name, key, show in FIGURES
        if (value := getattr(summary, key)) is not None and (only is None or name in only)
    }


def report_text(report: Report) -> str:
    parts = ["\n".join(map(plain, (title(report), steps_used(report))))]
    if rows := figures(report.summary):
        width = max(len(name) for name, _ in rows)
        parts.append("\n".join(f"{name:{width}}  {value}" for name, value in rows))
    parts += phases_text.phases_text(report.summary)
    if (spent := goodput_text.time_table(report.summary)).rows:
        parts.append(spent.text())
    if report.plan and report.summary.used_steps:
        parts.append(predicted_table(report).text())
    if report.plan and (measured := measured_plan(report)):
        from meshwright.views.plan_text import timeline_text

        parts += [f"Planned\n{timeline_text(report.plan)}", f"Measured\n{timeline_text(measured)}"]
    if report.run:
        from meshwright.views.search_report import search_text

        parts.append(search_text(report.run))
    parts.append("\n".join(map(plain, notes(report))))
    if report.summary.failure:
        parts.append(failure_text(report.summary.failure))
    return "\n\n".join(filter(None, parts))


def brief(report: Report) -> str:
    """Return the main figures on one line and, after an OOM, the layout to try."""
    s = report.summary
    shown = [f"{name} {text}" for name, text in formatted(s, (*HEADLINES, "last reward")).items()]
    lines = [f"{s.steps:,} steps: {', '.join(shown)}"] if shown else []
    if s.failure and _has_own_oom_advice(s.failure):
        lines.append(s.failure.advice)
    elif s.failure and report.state == "succeeded":
        lines.append(f"warning: {s.failure.evidence}")
    elif s.incomplete and report.state == "succeeded":
        lines.append(f"warning: the job ended without an error, but {s.incomplete}")
    return "\n".join([*lines, *decline_remarks(s)])


def _has_own_oom_advice(failure: Diagnosis) -> bool:
    """Whether a job that ran out of memory has more than the general advice."""
    general = remedy_for(failure.kind, failure.evidence).text()
    return failure.kind.endswith("_oom") and failure.advice != general


def _is_incomplete(report: Report) -> bool:
    """Whether the log stops before its last step, although the job has ended."""
    return bool(report.summary.incomplete) and report.state not in ("running", "queued")


def title(report: Report) -> str:
    cut = "incomplete" if _is_incomplete(report) else None
    facts = [report.state, cut, report.summary.dialect and f"{report.summary.dialect} log"]
    told = ", ".join(filter(None, facts))
    return f"{report.name}: {told}" if told else report.name


def _span(first: int | None, last: int | None) -> str:
    if first is None:
        return ""
    return f" (step {first})" if first == last else f" (steps {first} to {last})"


def steps_used(report: Report) -> str:
    s = report.summary
    if not s.steps:
        return "No step was logged."
    every = counted(s.steps, "record") + _span(s.first_step, s.last_step)
    if s.used_steps == s.steps:
        return f"Measured over all {every}."
    why = "outside the window" if report.which.window else "as warm-up"
    if s.restarts and not report.which.window:
        why += " at the start and after each restart"
    return (
        f"Measured over {s.used_steps:,}{_span(s.used_first_step, s.used_last_step)} of {every}; "
        f"{s.steps - s.used_steps:,} left out {why}."
    )


def figures(summary: Summary) -> list[tuple[str, str]]:
    shown = formatted(summary)
    spread = [f"{name} {shown.pop(name)}" for name in _SPREAD if name in shown]
    if "step time" in shown and summary.timed_steps > 1:
        shown["step time"] += f"  ({', '.join(spread)})"
    for name, first in (("loss", summary.first_loss), ("reward", summary.first_reward)):
        if last := shown.pop(f"last {name}", None):
            shown[name] = f"{first:.4g} to {last}" if summary.steps > 1 else last
    for name, text in evaluation_rows(summary):
        shown.pop(name, None)
        shown[name] = text
    return [*shown.items(), *phases_text.length_rows(summary)]


def caveats(report: Report) -> list[str]:
    """Return what a reader must know before trusting the figures, in a comparison too."""
    s, found = report.summary, []
    if _is_incomplete(report):
        found.append(f"Incomplete: {s.incomplete}. The figures cover what is there.")
    if s.clock_jumps:
        found.append(describe_jumps(s.clock_jumps))
    if s.max_step_s and s.median_step_s and s.max_step_s > _STALL * s.median_step_s:
        found.append(
            f"The slowest step took {format_seconds(s.max_step_s)}, "
            f"{s.max_step_s / s.median_step_s:,.0f} times the median. The mean includes it."
        )
    if s.impossible_mfu:
        found.append(
            f"No MFU is given, since it would be {s.impossible_mfu:.0%}. An MFU over 100% means "
            "that the model, device, GPU count, batch, sequence length or LoRA rank is wrong."
        )
    return found


def notes(report: Report) -> list[str]:
    s, log, found = report.summary, report.log, caveats(report)
    found += [*decline_remarks(s), *goodput_text.remarks(s)]
    is_dated = log.attempts or (log.records and len(log.records.history.known("clock_s")))
    if s.goodput is not None and not is_dated:
        found.append("Its steps have no timestamps, so goodput counts only what the log times.")
    if s.steps and s.time_source != "printed":
        told = f"Step times come from {s.time_source}." if s.time_source else ""
        found.append(told or "The log gives no step time, nor anything to derive it from.")
    if s.pauses:
        names = {"validation_s": "validation", "save_s": "saving"}
        each = [f"{format_seconds(total)} of {names[name]}" for name, total in s.pauses.items()]
        found.append(f"The step time leaves out {' and '.join(each)}.")
    if s.restarts:
        found.append(
            f"The job restarted {counted(s.restarts, 'time')}. Where a step was repeated, the "
            "figures use its last run."
        )
    if s.batches:
        each = [f"{size}: {format_seconds(x['mean_step_s'])}" for size, x in s.batches.items()]
        found.append(f"The batch size changes. Step time by size: {', '.join(each[-8:])}.")
    found += straggler_lines(report.stragglers)
    if s.slow_ranks:
        each = [f"{rank} ({ratio - 1:+.0%})" for rank, ratio in s.slow_ranks.items()]
        found.append(f"Slower than the median rank: {', '.join(each[:8])}.")
    if s.nan_steps and not (s.failure and s.failure.kind == "nan_loss"):
        found.append(f"{s.nan_steps:,} record(s) had a NaN, after which the loss came back.")
    flow = report.work.flow
    uncounted = log.records is not None and "tokens" not in log.records.columns
    if s.mfu and uncounted and flow and any(call.kind == "generate" for call in flow.calls):
        found.append("The log counts no tokens, so tokens/s and MFU assume the planned lengths.")
    if log.survived:
        found.append(
            f"The job recovered from a failure ({log.survived.kind}): {log.survived.evidence[:200]}"
        )
    if s.mean_step_s and s.mfu is None and not report.run and not flow:
        work = report.work
        facts = {
            "--model": work.model,
            "--device": work.device,
            "--gpus": s.gpus or s.tokens_per_gpu_s,
            "--seq-len": s.seq_len,
            "--global-batch": s.global_batch or s.tokens_per_s or s.tokens_per_gpu_s,
        }
        if wanted := [flag for flag, known in facts.items() if not known]:
            found.append(f"For MFU by the planner's FLOP count, add {' '.join(wanted)}.")
    return found


def failed_ranks(failure: Diagnosis) -> str:
    return f"{failure.role or ''} {ranks_text(failure.ranks)}".strip()


def failure_title(failure: Diagnosis) -> str:
    text = f"Failure: {failure.kind}"
    if failure.ranks:
        text += f", on {failed_ranks(failure)}"
    if failure.step is not None:
        text += f", from step {failure.step}"
    return text


def failure_text(failure: Diagnosis) -> str:
    blame = failure.blame
    lines = [] if blame and blame.summary == failure.evidence else [f"| {plain(failure.evidence)}"]
    lines += blame_lines(blame) if blame else []
    return "\n  ".join([failure_title(failure), *lines, failure.advice])
