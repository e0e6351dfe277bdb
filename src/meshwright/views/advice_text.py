"""The advice on a user's job, as text."""

from collections.abc import Sequence

from meshwright.base.units import format_bytes, format_count, format_duration, format_seconds
from meshwright.experiments.advice.job_advice import AdvisedChange, FurtherOption, JobAdvice
from meshwright.measure.text import plain
from meshwright.runs.budget import Budget, forecast_run
from meshwright.spec.model import Model
from meshwright.spec.placement import Plan
from meshwright.spec.shapes import shape_name
from meshwright.views.table import counted, listing

_ENGINE_NAMES = {
    **{"megatron": "Megatron", "maxtext": "MaxText", "trainer": "Trainer", "trl": "TRL"},
    **{"llamafactory": "LLaMA-Factory", "areal": "AReaL", "nemo-rl": "NeMo RL"},
}
_MOST_UNREAD = 4
_WIDEST_ALIGNED = 64


def advice_text(advice: JobAdvice, budget: Budget | None = None) -> str:
    """Return the job as it is, the changes with their lines, and what else the user must know."""
    head = [job_sentence(advice), *advice_sentences(advice)]
    parts = ["\n".join([*map(plain, head), *_change_lines(advice.changes)])]
    if budget and advice.outcome != "nothing_fits":
        parts.append(run_sentence(advice, budget))
    if advice.warnings:
        parts.append(listing("Before you start it:", advice.warnings))
    if advice.further:
        lines = [
            f"{each.how}: {option_gain(advice, each)}; {each.catch}." for each in advice.further
        ]
        parts.append(listing("Further options, each on its own:", lines))
    if notes := assumptions(advice):
        parts.append(listing("Assumed (`mw estimate` shows all that was read):", notes))
    return "\n\n".join(parts)


def title(advice: JobAdvice) -> str:
    job = advice.job.job
    engine = _ENGINE_NAMES.get(advice.job.engine, advice.job.engine)
    where = f"{_model_words(job.model)} on {job.cluster.gpus:,} x {job.cluster.device.name}"
    return f"{where}, {engine}" if engine else where


def _model_words(model: Model) -> str:
    # A made-up name would suggest the wrong model, as qwen3-80x8192 does for Apertus.
    if model.name == shape_name(model.family, model.layers, model.hidden):
        return f"a model of {format_count(model.parameters)} parameters"
    return model.name


def memory_words(plan: Plan) -> str:
    spare_bytes = plan.memory_bytes - plan.fullest_bytes
    if plan.verdict == "fits":
        return f"{format_bytes(spare_bytes)} to spare"
    if plan.verdict == "tight":
        return "tight on memory"
    if spare_bytes > 0:
        return f"{format_bytes(plan.host_bytes)} offloaded to each node"
    needed, usable = format_bytes(plan.fullest_bytes), format_bytes(plan.memory_bytes)
    return f"it needs {needed} on a GPU that has {usable} to give"


def memory_clause(plan: Plan) -> str:
    """Return how a sentence on the speed of a plan that fits, or is tight, goes on."""
    return f"with {memory_words(plan)}" if plan.verdict == "fits" else "but memory is tight"


def job_sentence(advice: JobAdvice) -> str:
    now, anchor = advice.current, advice.anchor
    if anchor.ran_out:
        return f"Your job: {title(advice)}. It ran out of memory."
    if now.verdict == "does_not_fit":
        return f"Your job: {title(advice)}. It does not fit: {memory_words(now)}."
    measured = " as measured" if anchor.step_s else ""
    step = f"{format_seconds(now.iteration_s)} a step{measured}"
    return f"Your job: {title(advice)}. {step}, {memory_words(now)}."


def ratio_words(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio >= 1.25 else f"{ratio:.2f}x"


def advice_sentences(advice: JobAdvice) -> list[str]:
    plan, changes = advice.plan, counted(len(change_rows(advice.changes)), "change")
    if advice.outcome == "nothing_fits":
        least = format_bytes(advice.least_bytes)
        return [
            f"No change of its layout makes it fit: the least that it needs is {least} on a GPU."
        ]
    if advice.outcome == "leave":
        gain = advice.current.iteration_s / advice.best_s - 1
        if gain < 0.01 or gain > advice.error:
            return ["Leave it as it is: no change that we can advise makes it faster."]
        return [
            f"Leave it as it is: the best changes gain {gain:.1%}, which is within our error of "
            f"{advice.error:.1%}."
        ]
    step = format_seconds(plan.iteration_s)
    if advice.outcome == "made_to_fit":
        return [f"With {changes} it fits: {step} a step, {memory_words(plan)}."]
    return [f"With {changes}: {step} ({ratio_words(advice.speedup)}), {memory_words(plan)}."]


def place_of(change: AdvisedChange) -> str:
    if not change.file:
        return ""
    return f"{change.file}:{change.line}" if change.line else change.file


def edit_words(change: AdvisedChange) -> str:
    old, new = change.old_text, change.new_text
    if not (old and new):
        return f"add {new}" if new else f"remove {old}"
    # A long name is said once.
    kept = max(old.rfind(sign, 0, len(old) - 1) for sign in "= ") + 1
    if len(old) > 32 and kept and new.startswith(old[:kept]):
        new = new[kept:]
    return f"{old} -> {new}"


def change_rows(changes: Sequence[AdvisedChange]) -> list[tuple[str, str, str]]:
    """Return a row for each edit, of which one variable may make several changes."""
    rows: dict[tuple[str, str], str] = {}
    for change in changes:
        rows.setdefault((place_of(change), edit_words(change)), change.reason)
    # A reason is said once for the edits that share it.
    return [
        (*key, "" if reason == above else reason)
        for (key, reason), above in zip(rows.items(), [None, *rows.values()], strict=False)
    ]


def _change_lines(changes: Sequence[AdvisedChange]) -> list[str]:
    rows = [tuple(map(plain, row)) for row in change_rows(changes)]
    place_width = max((len(place) for place, _, _ in rows), default=0)
    width = max((len(words) for _, words, _ in rows if len(words) <= _WIDEST_ALIGNED), default=0)
    lines = (f"{place:{place_width}}   {words:{width}}   {reason}" for place, words, reason in rows)
    return [f"  {line.strip() if not place_width else line.rstrip()}" for line in lines]


def option_gain(advice: JobAdvice, option: FurtherOption) -> str:
    plan, step = advice.plan, format_seconds(option.iteration_s)
    if advice.outcome == "nothing_fits":
        return f"{step} a step, {format_bytes(option.peak_bytes)} on a GPU"
    words = f"{step} ({ratio_words(plan.iteration_s / option.iteration_s)})"
    if option.peak_bytes < 0.9 * plan.fullest_bytes:
        return f"{words}, {format_bytes(plan.fullest_bytes - option.peak_bytes)} less memory"
    return f"{words}, tight on memory" if option.verdict == "tight" else words


def run_sentence(advice: JobAdvice, budget: Budget) -> str:
    """Return the length of the whole run, with and without the changes."""
    from meshwright.views.budget_text import amount, forecast_table

    run = forecast_run(advice.plan, budget)
    lines = [forecast_table(advice.plan, run).text()]
    if advice.changes and advice.current.verdict != "does_not_fit":
        before = forecast_run(advice.current, budget)
        money = f", for {amount(before.money)}" if before.money is not None else ""
        lines.append(
            f"Without the changes: {format_duration(before.total_s)} and "
            f"{amount(before.gpu_hours)} GPU hours{money}."
        )
    return "\n".join(lines)


def assumptions(advice: JobAdvice) -> list[str]:
    """Return what the advice rests on that the job does not state."""
    job, notes = advice.job, list(advice.job.assumed.values())
    generator = next((call for call in job.flow.calls if call.kind == "generate"), None)
    if generator and generator.assumes_responses and "lengths" not in job.assumed:
        notes.append(
            f"Responses have a mean of {generator.response_lengths.mean:,.0f} tokens. For the real "
            "lengths, plan from the job's log, or give --lengths-from LOG."
        )
    if advice.anchor.step_s:
        predicted = format_seconds(advice.predicted.iteration_s)
        notes.append(f"Times are scaled to the measured step; we would have predicted {predicted}.")
    if advice.anchor.ran and not advice.anchor.peak_bytes:
        notes.append("The log has no usable peak of memory, so that is predicted.")
    notes += [f"Not in the estimate: {text[:200]}" for text in job.unread[:_MOST_UNREAD]]
    if len(job.unread) > _MOST_UNREAD:
        notes.append(f"Not in the estimate: {len(job.unread) - _MOST_UNREAD} more; see --json.")
    return notes
