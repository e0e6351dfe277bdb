"""An RL step's phases, its bottleneck and its lengths, in words."""

from collections.abc import Sequence
from functools import partial

from meshwright.base.units import format_seconds
from meshwright.measure.metrics import Summary
from meshwright.views.table import Table, number, share_rows

PHASE_NAMES = {
    "generate_s": "generation",
    "wait_s": "waiting for samples",
    "reward_s": "reward",
    "logprob_s": "actor log-probabilities",
    "reference_s": "reference log-probabilities",
    "critic_score_s": "critic values",
    "critic_train_s": "critic training",
    "train_s": "actor training",
    "sync_s": "weight sync",
    "offload_s": "offloading and reloading",
    "other_s": "other",
}
_LEAST_PHASE_SHARE = 0.0005
_LONG_TAIL = 3
"""The longest response is a long tail from this multiple of the mean."""
_MANY_CLIPPED = 0.1


def step_parts(summary: Summary) -> dict[str, float]:
    """Return the seconds of the phases that follow each other, by their keys in `PHASE_NAMES`."""
    inner = "generate_s" if "wait_s" in summary.phases else ""
    if summary.generate_includes_sync:
        inner = "sync_s"
    times = ((key, summary.phases.get(key)) for key in PHASE_NAMES if key != inner)
    return {key: time for key, time in times if time}


def whole_step_s(summary: Summary) -> float:
    return summary.mean_step_s or sum(step_parts(summary).values())


def notable_parts(summary: Summary) -> dict[str, float]:
    """Return those of `step_parts` that are long enough to be shown."""
    least_s = _LEAST_PHASE_SHARE * whole_step_s(summary)
    return {key: time for key, time in step_parts(summary).items() if time >= least_s}


def phase_name(summary: Summary, key: str) -> str:
    if key == "logprob_s" and summary.logprob_includes_reference:
        return "actor and reference log-probabilities"
    if key == "generate_s" and summary.generate_includes_sync:
        return "generation, with weight sync"
    return PHASE_NAMES[key]


def inner_phases(summary: Summary) -> list[tuple[str, str]]:
    """Return the name and time of the phases that run inside or beside the others."""
    phases, rows = summary.phases, []
    if summary.generate_includes_sync and (sync_s := phases.get("sync_s")):
        rows.append(("weight sync, as part of generation", format_seconds(sync_s)))
    whole_s = phases.get("generate_s")
    if "wait_s" in phases and whole_s and whole_s != phases["wait_s"]:
        rows.append(("generation, in the background", format_seconds(whole_s)))
    return rows


def phases_table(summary: Summary) -> Table:
    name_of = partial(phase_name, summary)
    rows = share_rows(notable_parts(summary), name_of, format_seconds, whole_step_s(summary))
    rows += [(name, time, "") for name, time in inner_phases(summary)]
    return Table(("phase", "per step", "share"), rows)


def phases_text(summary: Summary) -> list[str]:
    """Return the table of phases and the remarks on it; nothing for a job that is not RL."""
    table = phases_table(summary)
    return [table.text() if table.rows else "", "\n".join(phase_remarks(summary))]


def phase_remarks(summary: Summary) -> list[str]:
    """Name the bottleneck, and what the lengths say about it."""
    remarks = [_bottleneck(summary)] if summary.bottleneck else []
    lengths = summary.lengths
    mean, longest = lengths.get("mean_response_len"), lengths.get("max_response_len")
    waits = summary.bottleneck == "generate" and "wait_s" not in summary.phases
    if waits and mean and longest and longest >= _LONG_TAIL * mean:
        remarks.append(
            f"The longest response is {longest / mean:.1f} times the mean, and a synchronous step "
            "waits for it. Partial rollout or an asynchronous regime would hide that tail."
        )
    if (clipped := lengths.get("clip_ratio", 0)) >= _MANY_CLIPPED:
        remarks.append(f"{clipped:.0%} of the responses are cut off at the length cap.")
    if summary.generate_includes_sync and (summary.reserved_bytes or summary.peak_bytes):
        remarks.append(
            "This verl's memory figures can exceed the device, since they count the rollout "
            "engine's pool even while it sleeps."
        )
    if sum(step_parts(summary).values()) > 1.05 * (summary.mean_step_s or float("inf")):
        remarks.append("The phases add up to more than the step, since some run at the same time.")
    return remarks


def _bottleneck(summary: Summary) -> str:
    key, step_s = f"{summary.bottleneck}_s", whole_step_s(summary)
    waited = step_parts(summary).get("wait_s", 0) / step_s
    if key == "generate_s" and "wait_s" in summary.phases:
        return f"The bottleneck is generation: the trainer waits for {waited:.0%} of the step."
    share = (summary.phases[key] or 0) / step_s
    if key == "other_s":
        return f"The bottleneck lies outside the timed phases: {share:.0%} of the step is in none."
    name = "generation" if key == "generate_s" else phase_name(summary, key)
    text = f"The bottleneck is {name}, with {share:.0%} of the step."
    if "wait_s" in summary.phases:
        text += f" Generation keeps up: the trainer waits for only {waited:.0%}."
    return text


def length_rows(summary: Summary) -> list[tuple[str, str]]:
    rows, lengths = [], summary.lengths
    for kind in ("prompt", "response"):
        if mean := lengths.get(f"mean_{kind}_len"):
            words = {f"min_{kind}_len": "shortest", f"max_{kind}_len": "longest"}
            more = [
                f"{word} {number(lengths[key])}" for key, word in words.items() if key in lengths
            ]
            if kind == "response" and "clip_ratio" in lengths:
                more.append(f"{lengths['clip_ratio']:.1%} at the cap")
            detail = f"  ({', '.join(more)})" if more else ""
            rows.append((f"{kind} length", f"{number(mean)}{detail}"))
    return rows


def comparison_rows(summaries: Sequence[Summary]) -> list[list[str]]:
    """Return a row for each phase and mean length that any of the reports has."""
    rows = []
    for key, name in PHASE_NAMES.items():
        if any(times := [summary.phases.get(key) for summary in summaries]):
            rows.append([name, *(format_seconds(time) if time else "-" for time in times)])
    for kind in ("prompt", "response"):
        if any(means := [summary.lengths.get(f"mean_{kind}_len") for summary in summaries]):
            rows.append([f"{kind} length", *(number(mean) if mean else "-" for mean in means)])
    return rows
