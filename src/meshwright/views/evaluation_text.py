"""What reports say of evaluations on held-out data, and of each reward function."""

from meshwright.measure.metrics import Summary


def evaluation_rows(summary: Summary) -> list[tuple[str, str]]:
    rows = [
        (name, f"{each['first']:.4g} to {each['last']:.4g}")
        for name, each in summary.reward_parts.items()
    ]
    for figure in ("eval_reward", "eval_loss"):
        found = {each["step"]: each[figure] for each in summary.evaluations if figure in each}
        if not found:
            continue
        values = list(found.values())
        text = f"{values[0]:.4g} to {values[-1]:.4g}" if len(values) > 1 else f"{values[0]:.4g}"
        best = getattr(summary, f"best_{figure}")
        if best is not None and len(values) > 1:
            text += f"  (best {best:.4g}, at step {summary.best_eval_step})"
        rows.append((figure.replace("_", " "), text))
    return rows


def decline_remarks(summary: Summary) -> list[str]:
    if not (decline := summary.eval_decline):
        return []
    name = decline.figure.removeprefix("eval_")
    worse, better = ("fell", "rose") if name == "reward" else ("rose", "fell")
    text = (
        f"The held-out {name} {worse} from {decline.best:.4g} at step {decline.best_step} to "
        f"{decline.last:.4g} at step {decline.last_step}, which is more than noise"
    )
    if not decline.training:
        return [f"{text}."]
    cause = "overfitting its data"
    if name == "reward":
        cause = "overfitting its prompts or exploiting the reward"
    first, last = decline.training
    return [
        f"{text}, while the training {name} {better} from {first:.4g} to {last:.4g}. "
        f"The model may be {cause}."
    ]
