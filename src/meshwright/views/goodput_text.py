"""Where a job's time went, and remarks on its loss spikes and slowdowns."""

from meshwright.base.units import format_seconds
from meshwright.measure.metrics import Summary
from meshwright.views.table import Table

PART_NAMES = {
    "steps_s": "productive steps",
    "startup_s": "start-up",
    "saving_s": "saving",
    "validation_s": "validation",
    "lost_steps_s": "lost steps",
    "hangs_s": "hangs",
    "waiting_s": "waiting",
}
_LEAST_SHARE = 0.005
_COSTLY_SAVING = 0.1


def time_parts(summary: Summary) -> dict[str, float]:
    """Return the seconds of the parts that are worth showing, by name; none if all is steps."""
    whole_s = sum(summary.time_spent.values())
    parts = {
        PART_NAMES[key]: seconds
        for key, seconds in summary.time_spent.items()
        if seconds >= _LEAST_SHARE * whole_s
    }
    return parts if parts.keys() - {PART_NAMES["steps_s"]} else {}


def time_table(summary: Summary) -> Table:
    whole_s = sum(summary.time_spent.values())
    rows = [
        (name, format_seconds(seconds), f"{seconds / whole_s:.1%}")
        for name, seconds in time_parts(summary).items()
    ]
    return Table(("time spent", format_seconds(whole_s), ""), rows)


def remarks(summary: Summary) -> list[str]:
    found, spent = [], summary.time_spent
    if spent and (share := spent["saving_s"] / sum(spent.values())) >= _COSTLY_SAVING:
        found.append(
            f"Checkpoints take {share:.0%} of the time. Save less often, or asynchronously."
        )
    for spike in summary.loss_spikes:
        back = spike["back_at_step"]
        after = "has not come back" if back is None else f"is back by step {back}"
        found.append(
            f"Loss spike at step {spike['step']}: from {spike['before']:.4g} to "
            f"{spike['loss']:.4g}. It {after}."
        )
    if slow := summary.slowdown:
        lasts = slow["last_step"] >= (summary.used_last_step or 0) * 0.9999
        until = "on" if lasts else f"to {slow['last_step']}"
        found.append(
            f"Slowdown from step {slow['first_step']} {until}: a step takes "
            f"{format_seconds(slow['step_s'])}, {slow['step_s'] / slow['before_s'] - 1:.0%} longer "
            f"than the {format_seconds(slow['before_s'])} before."
        )
    return found
