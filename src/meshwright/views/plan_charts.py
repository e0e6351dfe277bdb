"""Pictures of plans: their time, their memory against the device's limit, and their timeline."""

from collections.abc import Mapping

from markupsafe import Markup

from meshwright.base.units import format_bytes, format_seconds
from meshwright.cost.rl.regimes import ROLLOUT_PHASES
from meshwright.spec.placement import Event, Plan
from meshwright.views import plan_text as text
from meshwright.views.breakdown import (
    MEMORY,
    TIME,
    Sizes,
    compared_table,
    part_colours,
    parts_table,
    stacked_bars,
)
from meshwright.views.page import PagePart
from meshwright.views.part_names import part_name, phase_name, task_name
from meshwright.views.svg import GREY, Box, Lane, box_chart
from meshwright.views.table import Table

_SYNC = phase_name("sync_s")
_TIMELINE_PX, _LEAST_LANE_PX = 130, 24
_RESIDENT, _WORKING = "resident", "added while it runs"


def _times(plan: Plan) -> Sizes:
    if plan.phases:
        return {phase_name(phase): seconds for phase, seconds in plan.phases.items()}
    if plan.time_parts:
        return {part_name(part): seconds for part, seconds in plan.time_parts.items()}
    return {task_name(name): plan.calls[name].time_us / 1e6 for name in plan.order}


def _sizes(plan: Plan) -> Sizes:
    return {part_name(part): size for part, size in plan.memory_parts.items()}


def _overlaps(plan: Plan) -> bool:
    """Whether parts of a step may run at the same time, so that they do not add up to it."""
    if plan.phases and plan.flow:
        return plan.flow.asynchronous
    return len(plan.calls) > 1


def _limit_sentence(plan: Plan) -> str:
    return f"The dashed line is a GPU's usable memory, {format_bytes(plan.memory_bytes)}."


def time_table(plan: Plan) -> Table:
    heading = "phase" if plan.phases else "step time"
    in_turn = not _overlaps(plan)
    return parts_table(heading, _times(plan), TIME, whole=plan.iteration_s, in_turn=in_turn)


def memory_parts(plan: Plan) -> list[PagePart]:
    """Return the parts of a plan's peak against the limit or, for several calls, their peaks."""
    if not plan.memory_parts:
        return [memory_chart({"": plan})]
    limit = plan.memory_bytes
    table = parts_table("peak memory", _sizes(plan), MEMORY, whole=plan.fullest_bytes, limit=limit)
    return [table, _limit_sentence(plan) if len(table.rows) > 1 else ""]


def time_bars(plans: Mapping[str, Plan], *, legend: bool = False) -> Markup:
    """Return a bar for each plan's step, or two where the rollout runs beside the trainer."""
    bars: dict[str, Sizes] = {}
    rollout = [phase_name(phase) for phase in ROLLOUT_PHASES]
    for name, plan in plans.items():
        label, times = f"{name}: {format_seconds(plan.iteration_s)}", _times(plan)
        if not _overlaps(plan):
            bars[label] = times
        elif plan.phases:
            bars[f"{label}, the trainer's side"] = {
                phase: seconds for phase, seconds in times.items() if phase not in rollout
            }
            bars[f"{label}, the rollout's side"] = {
                phase: seconds for phase, seconds in times.items() if phase in (*rollout, _SYNC)
            }
        else:
            bars[label] = {"all tasks": plan.iteration_s}
    colours = None if legend else part_colours({name: _times(x) for name, x in plans.items()})
    return stacked_bars(bars, TIME, colours=colours)


def compared_times(plans: Mapping[str, Plan]) -> list[PagePart]:
    if any(_overlaps(plan) and not plan.phases for plan in plans.values()):
        return [time_bars(plans, legend=True)]
    return [time_bars(plans), compared_table({n: _times(x) for n, x in plans.items()}, TIME)]


def compared_memory(plans: Mapping[str, Plan]) -> list[PagePart]:
    if not all(plan.memory_parts for plan in plans.values()):
        return [memory_chart(plans)]
    sizes, last = {name: _sizes(plan) for name, plan in plans.items()}, [*plans.values()][-1]
    bars = {f"{name}: {format_bytes(x.fullest_bytes)}": sizes[name] for name, x in plans.items()}
    chart = stacked_bars(bars, MEMORY, colours=part_colours(sizes), limit=last.memory_bytes)
    return [chart, compared_table(sizes, MEMORY), _limit_sentence(last)]


def memory_chart(plans: Mapping[str, Plan]) -> Markup:
    """Return a bar for each call of each plan: what its fullest GPU holds while it runs."""
    bars, last = {}, [*plans.values()][-1]
    for call in dict.fromkeys(call for plan in plans.values() for call in plan.order):
        for name, plan in plans.items():
            if placed := plan.calls.get(call):
                kept = max(
                    sum(
                        each.static_bytes for each in plan.calls.values() if gpus.start in each.span
                    )
                    for gpus in plan.stretches()
                    if gpus.start in placed.span
                )
                label = ", ".join(filter(None, [task_name(call), name]))
                label += f": {format_bytes(kept + placed.active_bytes)}"
                bars[label] = {_RESIDENT: kept, _WORKING: placed.active_bytes}
    caption = f"Resident is what all the GPU's tasks keep between turns. {_limit_sentence(last)}"
    return stacked_bars(bars, MEMORY, limit=last.memory_bytes, caption=caption)


def timeline_chart(plan: Plan, caption: str = "") -> Markup:
    """Return a row for each range of GPUs or, if all calls share the same GPUs, for each call."""
    events = [event for event in text.shown_events(plan) if event.end_us > event.start_us]
    colours = {task_name(name): index % GREY for index, name in enumerate(plan.order)}
    if any(event.moved_from for event in events):
        colours[_SYNC] = GREY

    def label(event: Event) -> str:
        return _SYNC if event.moved_from else task_name(event.call)

    def box(event: Event) -> Box:
        name, start_s, end_s = label(event), event.start_us / 1e6, event.end_us / 1e6
        return Box(
            name, start_s, end_s, colours[name], f"{name}: {format_seconds(end_s - start_s)}"
        )

    if len({placed.span for placed in plan.calls.values()}) == 1:
        lanes = [Lane(name, [box(e) for e in events if label(e) == name]) for name in colours]
        return box_chart(lanes, x_label="seconds", caption=caption)
    lanes = []
    for gpus in plan.stretches():
        here = [e for e in events if any(gpus.start in span for span in text.event_spans(plan, e))]
        height = max(_TIMELINE_PX * len(gpus) // plan.gpus, _LEAST_LANE_PX)
        name = f"{'GPUs' if len(gpus) > 1 else 'GPU'} {text.span_text(gpus)}"
        lanes.append(Lane(name if here else f"{name}, unused", list(map(box, here)), height))
    return box_chart(lanes, x_label="seconds", colours=colours, caption=caption)
