"""What a plan says of its speed, its likely range and the whole run."""

from meshwright.base.units import format_count, format_duration, format_seconds
from meshwright.runs.budget import LLAMA_3_FAILURE_RATE, Forecast, throughput
from meshwright.runs.outlook import Outlook
from meshwright.spec.placement import Plan, TimeRange
from meshwright.views.table import Table, counted


def step_word(plan: Plan) -> str:
    """Return what users call one pass through the plan."""
    return "step" if plan.is_one_step or plan.phases else "iteration"


def amount(value: float) -> str:
    """Format GPU hours or money."""
    if value >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2f}" if value >= 1 else f"{value:.3g}"


def speed_figures(plan: Plan) -> dict[str, str]:
    """Return the tokens per second and the MFU, where they are known, for the head of a page."""
    if not (speed := throughput(plan)):
        return {}
    figures = {"Tokens/s": f"{speed.tokens_per_s:,.0f}"}
    if speed.mfu:
        figures["MFU"] = f"{speed.mfu:.1%}"
    return figures


def speed_sentences(plan: Plan) -> list[str]:
    """Return the throughput, and the range in which the time is likely to lie."""
    lines = []
    if speed := throughput(plan):
        mfu = f", MFU {speed.mfu:.1%}" if speed.mfu else ""
        if mfu and plan.flow and any(call.dtype == "fp8" for call in plan.flow.calls):
            mfu += " of the bf16 peak"
        lines.append(
            f"Throughput: {speed.tokens_per_s:,.0f} tokens/s, "
            f"{speed.tokens_per_gpu_s:,.0f} per GPU{mfu}."
        )
    if plan.time_range:
        quick, slow = map(format_seconds, plan.time_range.around(plan.iteration_s))
        text = f"Likely range: {quick} to {slow} per {step_word(plan)}, for four runs in five."
        lines.append(text + widened_sentence(plan.time_range))
    elif plan.cluster and plan.cluster.device.vendor == "cpu":
        lines.append("Likely range: unknown on a CPU; see `mw calibrate --probe`.")
    return lines


def widened_sentence(likely: TimeRange) -> str:
    """Return what follows a range to say why it is wider than usual, if it is."""
    if not likely.unmeasured:
        return ""
    return f" Widened for lack of data on {', '.join(likely.unmeasured)}."


def forecast_table(plan: Plan, run: Forecast) -> Table:
    word = step_word(plan)
    length = counted(run.steps, word)
    if run.tokens:
        length = f"{format_count(run.tokens)} tokens in {length}"
    time = format_duration(run.total_s)
    if run.total_range_s:
        time += ", likely {} to {}".format(*map(format_duration, run.total_range_s))
    interval = "none needed against failures"
    if run.checkpoint_interval_steps < run.steps:
        every = counted(run.checkpoint_interval_steps, word)
        interval = f"every {every} ({format_duration(run.checkpoint_interval_s)})"
    lost = format_duration(round(run.total_s - run.training_s))
    failures = f"{run.expected_failures:,.1f} expected failures"
    rows = [
        ("time", time),
        ("GPU hours", amount(run.gpu_hours)),
        *([("money", amount(run.money))] if run.money is not None else []),
        ("checkpoints", interval),
        ("goodput", f"{run.goodput:.1%}: {lost} lost to checkpoints and {failures}"),
    ]
    return Table(("whole run", length), rows)


def failure_sentence(run: Forecast) -> str:
    source = ", as in Llama 3's pretraining" if run.failure_rate == LLAMA_3_FAILURE_RATE else ""
    return (
        f"Assumed: {run.failure_rate:g} failures per 1,000 GPU days{source} (--failure-rate); "
        f"{format_duration(run.restart_s)} to restart (--restart-time)"
    )


def forecast_notes(outlook: Outlook, run: Forecast) -> list[str]:
    """Return what the forecast assumes, and how it stands to the deadline."""
    checkpoint = f"{format_duration(run.checkpoint_s)} per checkpoint (--checkpoint-time)"
    notes = [f"{failure_sentence(run)}; {checkpoint}."]
    if deadline_s := outlook.deadline_s:
        text = (
            f"The fewest GPUs found that end it in {format_duration(deadline_s)}, with the batch "
            f"above: {outlook.plan.gpus:,}."
        )
        if run.total_range_s and run.total_range_s[1] > deadline_s:
            text += " At the slow end of the likely range it would be late."
        notes.append(text)
    return notes
