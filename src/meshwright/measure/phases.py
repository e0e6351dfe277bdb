"""The phases of an RL step and the lengths of its samples, whichever engine logged them."""

from collections.abc import Callable, Mapping

import numpy as np

from meshwright.measure.columns import Columns, Floats

MAIN_PHASES = ("generate_s", "logprob_s", "reference_s", "train_s", "sync_s")
"""Every RL report has these, with None for one that the log does not time."""
PHASES = (
    "generate_s",
    "reward_s",
    "logprob_s",
    "reference_s",
    "critic_score_s",
    "critic_train_s",
    "train_s",
    "sync_s",
    "offload_s",
)
"""In the order of a step. Where generation overlaps training, the column `wait_s` also gives the
time for which the trainer waited for samples."""
LENGTHS: dict[str, Callable[[Floats], np.floating]] = {
    "mean_prompt_len": np.mean,
    "max_prompt_len": np.max,
    "mean_response_len": np.mean,
    "min_response_len": np.min,
    "max_response_len": np.max,
    "clip_ratio": np.mean,
}
"""Each length's column, and how its steps are combined."""
NOTABLE_WAIT = 0.1
"""A trainer that waits for this share of the step is held back by generation."""


def is_rl(steps: Columns) -> bool:
    return "generate_s" in steps or "wait_s" in steps


def with_derived_figures(steps: Columns) -> Columns:
    """Add the lengths, the batch and the GPU count that follow from what an RL engine printed."""
    if not is_rl(steps):
        return steps
    with np.errstate(divide="ignore", invalid="ignore"):
        steps = steps.filled(generate_s=steps.get("wait_s"))
        prompt, response = steps.get("mean_prompt_len"), steps.get("mean_response_len")
        steps = steps.filled(mean_total_len=prompt + response)
        length = steps.get("mean_total_len")
        steps = steps.filled(mean_prompt_len=length - response, mean_response_len=length - prompt)
        step_s = steps.get("step_s")
        steps = steps.filled(tokens=steps.get("global_batch") * length)
        steps = steps.filled(tokens=steps.get("tokens_per_s") * step_s)
        tokens = steps.get("tokens")
        gpus = tokens / step_s / steps.get("tokens_per_gpu_s")
        steps = steps.filled(global_batch=_counts(tokens / length), gpus=_counts(gpus))
    return steps.without("mean_total_len")


def _counts(ratios: Floats) -> Floats:
    """Return the ratios that are whole numbers but for the rounding of printed figures."""
    whole = np.round(ratios)
    return np.where((whole >= 1) & (abs(ratios - whole) <= 0.002 * whole + 0.02), whole, np.nan)


def phases_on_path_s(steps: Columns) -> Floats:
    """Return the seconds of each step that its phases explain, counting no second twice."""
    names = [name for name in PHASES if name in steps]
    if "wait_s" in steps:
        names = ["wait_s", *(name for name in names if name != "generate_s")]
    if "generate_includes_sync" in steps:
        names = [name for name in names if name != "sync_s"]
    return sum((np.nan_to_num(steps[name]) for name in names), np.zeros(len(steps)))


def mean_phases(steps: Columns) -> dict[str, float | None]:
    """Return each phase's mean seconds in a step, or nothing for a job that is not RL."""
    if not is_rl(steps) or not len(steps):
        return {}
    timed = np.isfinite(steps.get("step_s"))
    steps = steps.take(timed) if timed.any() else steps
    phases: dict[str, float | None] = {}
    for name in (*PHASES, "wait_s"):
        if len(times := steps.known(name)):
            phases[name] = float(times.mean())
        elif name in MAIN_PHASES:
            phases[name] = None
    if timed.any():
        phases["other_s"] = max(0.0, float((steps["step_s"] - phases_on_path_s(steps)).mean()))
    return phases


def combined_lengths(steps: Columns) -> dict[str, float]:
    """Return the lengths that the log gives, in tokens, over all of these steps."""
    logged = ((name, steps.known(name)) for name in LENGTHS)
    return {name: float(LENGTHS[name](values)) for name, values in logged if len(values)}


def find_bottleneck(phases: Mapping[str, float | None], step_s: float | None) -> str | None:
    """Return the phase, without its `_s`, that holds the step back most."""
    times = {name: time for name, time in phases.items() if time}
    if "wait_s" in phases:
        # The two sides run at once, so the slower side sets the pace, whatever its phases.
        if step_s and times.get("wait_s", 0) >= NOTABLE_WAIT * step_s:
            return "generate"
        times = {name: time for name, time in times.items() if name not in ("generate_s", "wait_s")}
    return max(times, key=times.__getitem__).removesuffix("_s") if times else None
