"""A plan as text: its table of calls, its timeline, and how good it is."""

from string import ascii_letters

from meshwright.base.units import format_bytes, format_count, format_seconds
from meshwright.cost.host_memory import HostUse
from meshwright.measure.text import plain
from meshwright.plan.ranking import candidates
from meshwright.plan.table import CostTable
from meshwright.runs.outlook import Outlook
from meshwright.spec.placement import Event, Placement, Plan
from meshwright.views import rl_text, step_text
from meshwright.views.budget_text import (
    amount,
    forecast_notes,
    forecast_table,
    speed_sentences,
    step_word,
)
from meshwright.views.hardware_text import network_sentence, unmeasured_sentences
from meshwright.views.length_text import length_lines
from meshwright.views.table import Table, counted
from meshwright.views.traced_text import traced_lines
from meshwright.views.widths_text import width_lines

TIMELINE_WIDTH = 72
SHOWN_ITERATIONS = 2
SHOWN_CANDIDATES = 20
_LEAST_SHOWN = 0.0001
NOTABLE_GAIN = 0.0005
"""A smaller share of the time would be printed as 0.0%."""


def plan_text(outlook: Outlook) -> str:
    """Return what `mw plan` prints."""
    plan = outlook.plan
    calls = plan.flow.calls if plan.flow else ()
    heading = [
        title(plan),
        workload(plan),
        *length_lines(calls),
        *traced_lines(calls),
        *width_lines(calls),
    ]
    parts = ["\n".join(heading).strip()]
    if plan.phases:
        parts.append("\n".join(rl_text.regime_sentences(plan)))
    if plan.is_one_step:
        parts.append("\n".join(step_text.layout_sentences(plan)))
    else:
        parts.append(calls_table(plan).text())
    if len(plan.calls) > 1:
        parts.append(timeline_text(plan))
    if plan.phases:
        parts.append(rl_text.phases_table(plan).text())
    parts.append("\n".join(time_sentences(outlook)))
    if outlook.other_regimes:
        parts.append(rl_text.regimes_table(outlook.other_regimes).text())
    if run := outlook.forecast:
        parts.append("\n".join([forecast_table(plan, run).text(), *forecast_notes(outlook, run)]))
    if plan.time_parts and plan.memory_parts:
        parts += [step_text.time_table(plan).text(), step_text.memory_table(plan).text()]
    if plan.numerics_options:
        parts.append(step_text.numerics_table(plan).text())
    if plan.runners_up:
        parts.append(runners_up_table(plan).text())
    parts.append("\n".join(verdicts(outlook)))
    return "\n\n".join(parts)


def subject(plan: Plan) -> str:
    """Return what is planned, such as `grpo of qwen3-8b`."""
    if not (flow := plan.flow):
        return "a cost table"
    model = next((call for call in flow.calls if call.kind == "train"), flow.calls[0]).model
    return f"{'training' if flow.name == 'train' else flow.name} of {model.name}"


def title(plan: Plan) -> str:
    if not (plan.flow and plan.cluster):
        return f"A cost table on {plan.gpus} GPUs"
    cluster = plan.cluster
    nodes = f" ({cluster.nodes} nodes of {cluster.gpus_per_node})" if cluster.nodes > 1 else ""
    engine = f", as {plan.engine} can run it" if plan.engine else ""
    where = f"{cluster.gpus} x {cluster.device.name}{nodes}"
    return plain(f"{subject(plan)} on {where}{engine}")


def workload(plan: Plan) -> str:
    if not (flow := plan.flow):
        return ""
    call = flow.calls[0]
    if any(call.kind == "generate" for call in flow.calls):
        samples = f" x {flow.samples_per_prompt} samples" if flow.samples_per_prompt > 1 else ""
        lengths = f"{call.seq_len - call.response_len} + {call.response_len} tokens"
        text = f"Batch: {flow.prompts} prompts{samples}, {lengths}, {call.dtype}"
    else:
        unit = "pairs" if flow.name == "dpo" else "sequences"
        text = f"Batch: {flow.prompts} {unit} of {call.seq_len} tokens, {call.dtype}"
        if plan.is_one_step:
            text += f"; {format_count(call.global_batch * call.mean_tokens)} tokens per step"
    models = {call.weights: call.model.name for call in flow.calls}
    if len(set(models.values())) > 1:
        text += ". Models: " + ", ".join(f"{key} {name}" for key, name in models.items())
    return plain(text)


def span_text(span: range) -> str:
    return f"{span.start}-{span[-1]}" if len(span) > 1 else str(span.start)


def layout_text(plan: Plan, placement: Placement) -> str:
    x = placement.layout
    return str(x) if plan.flow else f"dp{x.dp} tp{x.tp} pp{x.pp}"


def _costs(plan: Plan, call: Placement) -> list[str]:
    memory = format_bytes(call.static_bytes), format_bytes(call.static_bytes + call.active_bytes)
    return [layout_text(plan, call), format_seconds(call.time_us / 1e6), *memory]


_COSTS = ("layout", "time", "resident", "peak")


def calls_table(plan: Plan, *, letters: bool = True) -> Table:
    rows = [
        [name, span_text(plan.calls[name].span), *_costs(plan, plan.calls[name])]
        for name in plan.order
    ]
    if letters and len(rows) > 1:
        for letter, row in zip(ascii_letters, rows, strict=False):
            row[0] = f"{letter} {row[0]}"
    return Table(("task", "GPUs", *_COSTS), rows)


def runners_up_table(plan: Plan) -> Table:
    rows = []
    for other in plan.runners_up:
        layout, _, _, peak = _costs(plan, other.placement)
        change = other.placement.time_us / max(plan.calls[plan.order[0]].time_us, 1) - 1
        rows.append([layout, f"{change:+.1%}", peak, other.reason])
    return Table(("runner-up", "time", "peak", "why it lost"), rows)


def shown_events(plan: Plan) -> list[Event]:
    return [event for event in plan.timeline if event.iteration < SHOWN_ITERATIONS]


def event_spans(plan: Plan, event: Event) -> list[range]:
    return [plan.calls[name].span for name in (event.call, event.moved_from) if name]


def timeline_text(plan: Plan) -> str:
    """Draw a line per range of GPUs: a letter per call, `>` for moving weights, `.` for idle."""
    events = shown_events(plan)
    end_us = max(max(event.end_us for event in events), 1)
    letters = dict(zip(plan.order, ascii_letters, strict=False))
    rows = []
    for stretch in plan.stretches():
        cells = ["."] * TIMELINE_WIDTH
        for event in events:
            if any(stretch.start in span for span in event_spans(plan, event)):
                first = round(event.start_us * TIMELINE_WIDTH / end_us)
                last = round(event.end_us * TIMELINE_WIDTH / end_us)
                mark = ">" if event.moved_from else letters[event.call]
                cells[first:last] = mark * (last - first)
        rows.append((span_text(stretch), f"|{''.join(cells)}|"))
    count = min(plan.iterations, SHOWN_ITERATIONS)
    end = f"{format_seconds(end_us / 1e6)} ({counted(count, step_word(plan))})"
    return Table(("GPUs", "0" + end.rjust(TIMELINE_WIDTH + 1)), rows).text()


def time_sentences(outlook: Outlook) -> list[str]:
    """Return the time and the cost of one step or iteration, the throughput and the range."""
    plan, price = outlook.plan, outlook.price
    hours = plan.iteration_s * plan.gpus / 3600
    mean = f" (the mean of {plan.iterations})" if plan.iterations > 1 else ""
    money = "" if price is None else f", costing {amount(hours * price)}"
    return [
        f"{'A step' if step_word(plan) == 'step' else 'An iteration'} takes "
        f"{format_seconds(plan.iteration_s)}{mean}: {amount(hours)} GPU hours{money}.",
        *speed_sentences(plan),
        *([rl_text.bottleneck_sentence(plan)] if plan.phases else []),
    ]


def verdicts(outlook: Outlook) -> list[str]:
    """Return a sentence each on the proof, the gain, the memory and what the estimate assumes."""
    plan, unrestricted, lines = outlook.plan, outlook.unrestricted, [_proof_sentence(outlook.plan)]
    everywhere = "a layout" if plan.is_one_step else "every task"
    if plan.all_gpus_us is None:
        # An RL plan's other regimes say what sharing all GPUs would cost.
        lines += [] if plan.phases else [f"With {everywhere} on all GPUs it could not run."]
    elif plan.all_gpus_us > plan.makespan_us * (1 + NOTABLE_GAIN):
        plain_s = format_seconds(plan.all_gpus_us / plan.iterations / 1e6)
        gain = 1 - plan.makespan_us / plan.all_gpus_us
        lines.append(f"That saves {gain:.1%} against {everywhere} on all GPUs ({plain_s}).")
    if unrestricted:
        loss = _untraded_s(plan) / max(_untraded_s(unrestricted), 1e-9) - 1
        cost = f"{loss:.1%} more time" if loss >= NOTABLE_GAIN else "nothing"
        best = format_seconds(min(unrestricted.iteration_s, plan.iteration_s))
        lines.append(f"Keeping to {plan.engine} costs {cost}: with any layout it takes {best}.")
    lines.append(_memory_sentence(plan))
    if plan.cluster:
        if plan.host_bytes:
            lines.append(f"Offloading takes {HostUse(plan.cluster, plan.host_bytes)}.")
        lines.append(network_sentence(plan.cluster))
        lines += unmeasured_sentences(plan.cluster.device, plan.calibrated)
    if plan.flow:
        state = "calibrated" if plan.calibrated else "not calibrated; see `mw calibrate`"
        lines.append(f"The estimates are {state}.")
    return lines


def _proof_sentence(plan: Plan) -> str:
    """Say what the search has proved, and over what."""
    if not plan.optimal:
        bound = format_seconds(plan.lower_bound_us / plan.iterations / 1e6)
        return (
            f"Not proved optimal: no plan takes under {bound}, so the best is at most "
            f"{plan.gap:.2%} faster. A longer --time-limit may find it."
        )
    if plan.traded_us:
        longer = plan.traded_us / (plan.makespan_us - plan.traded_us)
        share = f"{longer:.2%}" if longer >= _LEAST_SHOWN else f"under {_LEAST_SHOWN:.2%}"
        gain = "is simpler or needs less memory" if plan.phases else "needs less memory"
        return (
            f"Proved optimal to within 1%: it takes {share} longer than the fastest plan "
            f"searched, and {gain}."
        )
    if plan.is_one_step:
        return "Proved optimal: no other searched layout that fits is faster."
    if plan.phases:
        return "Proved optimal: no other searched layouts or split make this regime faster."
    if plan.flow:
        return "Proved optimal: no other placement of the searched layouts is faster."
    return "Proved optimal: no other choice from the table is faster."


def _untraded_s(plan: Plan) -> float:
    """Return an iteration's time in the fastest plan found, before time was traded for memory."""
    return (plan.makespan_us - plan.traded_us) / plan.iterations / 1e6


def _memory_sentence(plan: Plan) -> str:
    peak, limit = format_bytes(plan.fullest_bytes), format_bytes(plan.memory_bytes)
    held = f"The fullest GPU holds {peak} of {limit}"
    if plan.verdict == "fits":
        return f"{held}, so it fits."
    if plan.verdict == "does_not_fit":
        return f"{held}, so it does NOT fit."
    return (
        f"{held}, so it is tight: that is within the estimate's error, and it may run out of "
        "memory. To be safe, take more GPUs, loosen any pins or shorten the sequences."
    )


def candidates_text(plan: Plan, table: CostTable) -> str:
    totals = {call.name: len(call.rows) for call in table.fitting.calls}
    which = "fit or are tight" if plan.verdict == "tight" else "fit"
    header = ["GPUs", *_COSTS]
    # Memory between turns means nothing where there are no turns.
    shown = [at for at, name in enumerate(header) if name != "resident" or not plan.is_one_step]
    parts = []
    for name, placements in candidates(table, SHOWN_CANDIDATES).items():
        budget = plan.flow.call(name).token_budget if plan.flow else 0
        rows = [[str(each.layout.gpus), *_costs(plan, each)] for each in placements]
        listing = Table([header[at] for at in shown], [[row[at] for at in shown] for row in rows])
        count = f"the fastest {len(rows)} of {totals[name]:,} layouts that {which}"
        if budget:
            count += f", with micro-batches of up to {budget:,} tokens per GPU"
        parts.append(f"{plain(name)}: {count}\n{listing.text()}")
    return "\n\n".join(parts)
