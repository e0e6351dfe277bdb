"""The parts of a one-call plan, in a pretrainer's words: layout, time, memory and options."""

from meshwright.base.units import format_bytes, format_seconds
from meshwright.runs.tuning import NOTABLE, free_options
from meshwright.spec.layout import Layout
from meshwright.spec.placement import Plan
from meshwright.views.part_names import part_name
from meshwright.views.table import Table, counted, share_rows

_FREE_OPTIONS = {
    "fused_loss": "fused loss",
    "compile": "torch.compile",
    "packing": "sequence packing",
    "tp_overlap": "tp overlap",
    "dp_overlap": "dp overlap",
    "ep_overlap": "all-to-all overlap",
    "training_graphs": "CUDA graphs",
    "dispatcher": "the {} dispatcher",
    "fp8_param_gather": "fp8 parameter gather",
}


def layout_sentences(plan: Plan) -> list[str]:
    x = plan.calls[plan.order[0]].layout
    lines = [f"Layout: {x}"]
    if plan.flow and (call := plan.flow.calls[0]).kind == "train":
        count = call.global_batch // (call.minibatches * x.dp * x.micro_batch)
        batches = f"Micro-batches: {count:,} of {counted(x.micro_batch, 'sequence')} per step"
        if call.token_budget:
            batches = f"Micro-batches: up to {call.token_budget:,} tokens per GPU"
        lines.append(f"{batches}. Activation checkpointing: {_checkpointing(x)}.")
    if x.gpus < plan.gpus:
        lines.append(f"It uses {x.gpus:,} of the {plan.gpus:,} GPUs.")
    if free := free_options(plan):
        names = ", ".join(_FREE_OPTIONS[name].format(value) for name, value in free.items())
        lines.append(f"Switched on, with the same numerics: {names}.")
    return lines


def _checkpointing(x: Layout) -> str:
    if x.recompute_layers:
        where = " of each pipeline chunk" if x.pp > 1 else ""
        return f"{counted(x.recompute_layers, 'layer')}{where}"
    return x.recompute


def time_table(plan: Plan) -> Table:
    rows = share_rows(plan.time_parts, part_name, format_seconds)
    return Table(("step time", format_seconds(plan.iteration_s), ""), rows)


def memory_table(plan: Plan) -> Table:
    rows = share_rows(plan.memory_parts, part_name, format_bytes)
    return Table(("peak memory", format_bytes(plan.fullest_bytes), ""), rows)


def numerics_table(plan: Plan) -> Table:
    rows = []
    for each in plan.numerics_options:
        flag = f"--{each.option.replace('_', '-')}"
        change = each.iteration_s / plan.iteration_s - 1
        more_bytes = each.peak_bytes - plan.fullest_bytes
        memory = f"{'+' if more_bytes > 0 else '-'}{format_bytes(abs(more_bytes))}"
        rows.append(
            (
                flag if each.value is True else f"{flag} {each.value}",
                f"{change:+.1%}" if abs(change) >= NOTABLE else "-",
                memory if abs(more_bytes) >= NOTABLE * plan.fullest_bytes else "-",
            )
        )
    return Table(("off, as it changes the numerics", "step time", "memory"), rows)
