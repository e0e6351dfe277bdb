"""One record per RL step, for the engines that spread a step over several kinds of line."""

from collections.abc import Mapping

import numpy as np

from meshwright.measure.columns import Columns, Floats, timed_rows
from meshwright.measure.phases import phases_on_path_s


def verl_records(rows: Mapping[str, Columns]) -> Columns:
    """Return verl's steps, with its timers under the meaning that they have in each regime."""
    steps = timed_rows(rows["step"])
    if any(name in steps for name in ("overlapped_s", "split_sync_s", "wait_s", "version")):
        # Generation has GPUs of its own, and `gen` times only the trainer's wait for it.
        steps = steps.filled(wait_s=steps.get("generate_s"), sync_s=steps.get("split_sync_s"))
        steps = steps.without("generate_s").filled(generate_s=steps.get("overlapped_s"))
        steps = steps.filled(generate_s=steps.get("engine_s"))
        steps = _with_late_sync(steps, rows["sync"])
    elif "generate_s" in steps and "sync_s" not in steps:
        # Before the rollout became a server, `gen` began by giving it the new weights.
        steps = _flagged(steps.filled(sync_s=steps.get("reshard_s")), "generate_includes_sync")
    return steps.without("overlapped_s", "split_sync_s", "engine_s", "reshard_s", "version")


def _with_late_sync(steps: Columns, syncs: Columns) -> Columns:
    """Add the fully asynchronous trainer's weight sync, which its step's timer may leave out."""
    if not len(syncs) or "step_s" not in steps:
        return steps
    told = _by_step(steps, syncs)
    sync_s, step_s = told.get("sync_s"), steps["step_s"]
    outside = step_s - phases_on_path_s(steps) < 0.9 * sync_s
    steps = steps.with_(step_s=np.where(outside, step_s + sync_s, step_s))
    steps = steps.filled(sync_s=sync_s, validation_s=told.get("validation_s"))
    # The printed throughput is over the time without the sync.
    return steps.with_(tokens_per_gpu_s=steps.get("tokens_per_gpu_s") * step_s / steps["step_s"])


def slime_records(rows: Mapping[str, Columns]) -> Columns:
    """Return slime's rollouts. The optimizer's updates are numbered by their rollout."""
    timed, updates = rows["perf"], rows["step"]
    if len(timed) and len(updates):
        following = timed["position"].searchsorted(updates["position"])
        seen = following < len(timed)
        if seen.any():
            last = seen.nonzero()[0][-1]
            per_rollout = (updates["step"][last] + 1) / (timed["step"][following[last]] + 1)
            if per_rollout >= 2 and per_rollout % 1 == 0:
                updates = updates.with_(step=updates["step"] // per_rollout)
    if len(timed):
        for kind in ("generation", "samples"):
            told = _by_step(timed, rows[kind])
            timed = timed.filled(**{name: told[name] for name in told})
        timed = timed.filled(tokens=timed.get("train_tokens_per_s") * timed.get("train_s"))
        timed = _with_slime_wait(timed, rows["validation"])
    records = Columns.join([timed, updates]).in_order()
    return records.without("train_tokens_per_s", "idle_s")


def _with_slime_wait(steps: Columns, validations: Columns) -> Columns:
    """Divide the time in which slime's trainer is idle: all but its own passes over the batch."""
    if "idle_s" not in steps:
        return steps
    own_s = sum(np.nan_to_num(steps.get(name)) for name in ("sync_s", "offload_s", "save_s"))
    waited_s = (steps["idle_s"] - own_s).clip(0)
    generate_s = steps.get("generate_s")
    # A rollout that outlasts the trainer's idle time must have begun during training.
    overlapped = not (generate_s <= steps["idle_s"]).mean() > 0.5
    # Evaluation has no timer, so it is what makes its step wait longer than the others.
    validated = np.zeros(len(steps) + 1, bool)
    validated[steps["position"].searchsorted(validations.get("position"))] = True
    validated = validated[:-1]
    extra_s = waited_s if overlapped else waited_s - generate_s
    if (~validated).any() or not overlapped:
        usual_s = np.nanmedian(extra_s[~validated]) if np.isfinite(extra_s[~validated]).any() else 0
        steps = steps.filled(validation_s=np.where(validated, (extra_s - usual_s).clip(0), np.nan))
    if overlapped:
        steps = steps.with_(wait_s=waited_s - np.nan_to_num(steps.get("validation_s")))
    return steps


def nemo_rl_records(rows: Mapping[str, Columns]) -> Columns:
    """Return NeMo RL's steps, numbered by their headings, which count from 1 in each epoch."""
    steps, headings, epochs = rows["time"], rows["heading"], rows["epoch"]
    if not len(steps):
        return steps
    results = rows["results"]
    loss_at = np.where(np.isnan(results.get("loss")), np.nan, results.get("position"))
    told = _since_last(steps, results.with_(loss_at=loss_at))
    steps = steps.with_(**{name: told[name] for name in told.without("loss_at")})
    # A record stands where its loss does, which is the line to quote if that is not finite.
    steps = steps.with_(position=np.fmin(steps["position"], told["loss_at"]))
    if len(rows["logprobs"]):
        steps = _flagged(steps, "logprob_includes_reference")
    if not len(headings):
        return steps
    if len(epochs):
        epoch = epochs.take((epochs["position"].searchsorted(headings["position"]) - 1).clip(0))
        per_epoch = headings["total_steps"]
        total = per_epoch * epoch["epochs"]
        limit = rows["limit"].known("max_steps")
        headings = headings.with_(
            step=headings["step"] + (epoch["epoch"] - 1) * per_epoch,
            total_steps=np.where(
                epoch["epochs"] > 1, np.minimum(total, limit[0] if len(limit) else np.nan), total
            ),
        )
    told = _since_last(steps, headings)
    number = told["step"].copy()
    if np.isnan(number[0]) and len(number) > 1:
        number[0] = number[1] - 1  # An excerpt may begin after its first heading.
    return steps.with_(step=number).filled(total_steps=told["total_steps"])


def _flagged(steps: Columns, name: str) -> Columns:
    return steps.with_(**{name: np.broadcast_to(1.0, len(steps))})


def _by_step(steps: Columns, lines: Columns) -> Columns:
    """Return, for each step, the values of the last of the lines that bear its number."""
    if not len(lines):
        return Columns(step=steps["step"])
    order = lines["step"].argsort(kind="stable")
    nearest = order[(lines["step"][order].searchsorted(steps["step"], "right") - 1).clip(0)]
    found, same = lines.take(nearest), lines["step"][nearest] == steps["step"]
    names = found.without("position", "rank", "clock_s")
    return Columns(**{name: np.where(same, found[name], np.nan) for name in names})


def _since_last(steps: Columns, lines: Columns) -> Columns:
    """Return, for each step, the last values that were printed since the step before it."""
    owners = steps["position"].searchsorted(lines.get("position"))
    columns: dict[str, Floats] = {}
    for name in lines.without("position", "rank", "clock_s"):
        told = ~np.isnan(lines[name])
        column = np.full(len(steps) + 1, np.nan)
        column[owners[told]] = lines[name][told]
        columns[name] = column[:-1]
    return Columns(**columns)
